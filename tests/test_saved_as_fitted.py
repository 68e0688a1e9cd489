"""What is saved is what was fitted, whatever the user changes in their objects before or after."""

import json
import pickle

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain._util.described import as_it_is, from_json
from sparktrain.ml import NetworkEstimator
from tests.problems import bits, classes
from tests.runtime.fits import arrow_table, frame, trainer

X = classes(60)["features"]


@pytest.fixture(scope="module")
def train():
    return arrow_table(classes(60))


def changed_parts():
    """A trainer's arguments, each of which is no longer what its constructor made."""
    sizes, weights = [2, 4], np.array([1.0, 2, 3])
    first, norm, bend = nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU()
    first.bias, norm.eps, bend.approximate = None, 0.5, "tanh"
    norm.weight.trainable = False
    norm.bias = nn.Parameter(8, np.arange(8.0))
    branches = {"a": nn.Linear(8, 3), "b": nn.Linear(8, 3)}
    head = nn.Branches(branches, join="sum")
    head.join = "product"
    layers = {"first": first, "norm": norm, "bend": bend, "drop": nn.Dropout(0.5)}
    layers |= {"split": nn.Unflatten(1, sizes), "flat": nn.Flatten(), "head": head}
    network, loss = nn.Sequential(layers), nn.CrossEntropyLoss(weights)
    dict(network.named_modules())["drop"].p = 0.1
    loss.label_smoothing = 0.2
    metric, optimizer = metrics.TopKAccuracy(1), optim.Adam(0.5)
    metric.k, optimizer.lr, optimizer.betas = 2, 0.01, (0.5, 0.6)
    # These come too late to reach what was made of them.
    layers["bend"], branches["b"], sizes[0], weights[0], norm.eps = nn.Tanh(), nn.ReLU(), 3, 9, 9
    return {"network": network, "loss": loss, "metrics": [metric], "optimizer": optimizer}


def test_changed_built_in_parts_are_saved_as_they_were_fitted_without_pickle(train, tmp_path):
    parts = changed_parts()
    model = trainer(**parts, workers=1).fit(train, verbose=False)
    outputs, scores = model.predict(X), model.evaluate(train)
    parts["loss"].weight[1], parts["metrics"][0].k = 50, 3
    dict(parts["network"].named_modules())["head"].join = "sum"
    model.save(tmp_path)
    loaded = st.load(tmp_path)
    np.testing.assert_array_equal(loaded.predict(X), outputs)
    assert loaded.evaluate(train) == scores
    layers = dict(loaded.network.named_modules())
    assert (layers["drop"].p, layers["norm"].weight.trainable) == (0.1, False)


@pytest.mark.slow
def test_a_saved_estimator_fits_as_the_one_with_changed_parts_does(spark, tmp_path):
    train = frame(spark, classes(60))
    estimator = NetworkEstimator(trainer(**changed_parts(), workers=1), epochs=2)
    estimator.save(str(tmp_path / "stage"))
    fits = (one.fit(train) for one in (estimator, NetworkEstimator.load(str(tmp_path / "stage"))))
    first, second = (bits(one.model.weights) for one in fits)
    assert first == second


NOTEBOOK = """
import functools, numpy as np, torch
SHIFT, order = 1.0, [0, 1, 2, 3, 4]

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + SHIFT

class Scaled:
    factor = 2.0
    @functools.cached_property
    def column(self):
        return "features"
    def __call__(self, batch):
        return batch[self.column][:, order] * self.factor

collate, net = Scaled(), Net(5, 3)
"""


def test_code_is_saved_with_the_globals_and_state_of_its_fit(train, tmp_path):
    torch = pytest.importorskip("torch")
    exec(NOTEBOOK, cells := {"__name__": "__main__"})
    fitting = trainer(cells["net"], workers=1)
    model = fitting.fit(train, features=["features"], collate=cells["collate"], verbose=False)
    right = 2 * X @ model.weights["weight"].T + model.weights["bias"] + 1

    cells["SHIFT"], cells["collate"].factor = 7.0, 3.0
    cells["order"].reverse()
    model.save(tmp_path)
    for one in (model, st.load(tmp_path, trust=True), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(one.predict({"features": X}), right, atol=1e-5)
    assert type(model.to_torch()) is cells["Net"]
    # The user's own class still reads the user's own globals.
    assert torch.equal(cells["net"](torch.zeros(5)), cells["net"].bias + 7)


def test_a_network_that_is_wrapped_again_and_again_grows_by_each_layer():
    network, sizes = nn.Linear(2, 2), []
    for _ in range(14):
        network = nn.Sequential(network, nn.Linear(2, 2))
        sizes.append(len(pickle.dumps(network)))
    assert sizes[13] < 2.2 * sizes[6]


def test_a_file_can_change_nothing_but_its_own_parts():
    described = json.loads(json.dumps(as_it_is(nn.BatchNorm1d(2))))
    described["changes"] = [[["running_mean", "aggregation", "_value_"], 9]]
    with pytest.raises(st.StorageError, match="VariableAggregation, which is no part of it"):
        from_json(described)


def test_an_error_in_copied_code_names_the_users_file(spark):
    train = frame(spark, classes(60))

    def collate(batch):
        raise ValueError("no rows today")

    with pytest.raises(st.SparkTrainError, match=r"no rows today\n.*test_saved_as_fitted\.py line"):
        trainer().fit(train, features=["features"], collate=collate, verbose=False)
