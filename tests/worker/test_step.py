"""The step, in whole fits on ranks that are threads."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import TrainingSpec
from sparktrain.inference.predictor import Predictor
from tests.offline import arrays, errors_offline, fit_offline, step_on
from tests.problems import assert_close, bits, classes, mlp, scores, torch_fit
from tests.ranks import run_ranks
from tests.spies import Identity, Poisons

TABLE = classes(90)


def spec(network=None, optimizer=None, dtype="float64"):
    return TrainingSpec(
        network=network or mlp(),
        loss=nn.CrossEntropyLoss(),
        optimizer=optimizer or optim.Adam(0.01),
        metrics=(metrics.Accuracy(),),
        dtype=np.dtype(dtype),
    )


START = spec().first_snapshot().state.weights


def fitted(*args, **options):
    return fit_offline(*args, **options).state.weights


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shared memory", "tcp"])
def test_one_to_four_workers_agree(shared_memory):
    first, *others = (
        fitted(spec(), TABLE, workers=workers, epochs=15, shared_memory=shared_memory)
        for workers in (1, 2, 3, 4)
    )
    assert np.abs(first["0.weight"] - START["0.weight"]).max() > 0.1
    for weights in others:
        assert_close(weights, first, 1e-10)


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("optimizer", "weight"), [(optim.AdamW(0.01), None), (optim.SGD(0.1, 0.9), "weight")]
)
def test_full_batch_training_equals_pytorchs(workers, optimizer, weight):
    expected = torch_fit(START, TABLE, optimizer, 15, weighted=bool(weight))
    weights = fitted(spec(optimizer=optimizer), TABLE, workers=workers, weight=weight, epochs=15)
    assert_close(weights, expected, 1e-10)


@pytest.mark.parametrize("cut", [31, 32])
def test_a_step_on_uneven_shards_is_the_mean_over_all_rows(cut):
    table, described = classes(32), replace(spec(optimizer=optim.SGD(1.0)), metrics=())
    batch = Batch(table["features"], table["label"])

    def step(group):
        rows = batch.rows(slice(cut, 32) if group.rank else slice(cut))
        return described.views(step_on(group, described, rows, 1 / 32).parameters.weights.copy())

    expected = torch_fit(START, table, optim.SGD(1.0), 1)
    for weights in run_ranks(2, step):
        assert_close(weights, expected, 1e-12)


def test_a_weight_counts_as_that_many_copies_of_the_row():
    counts = np.arange(90) % 4
    weighted = fit_offline(spec(), TABLE | {"weight": counts}, workers=3, weight="weight", epochs=5)
    copies = {name: np.repeat(column, counts, axis=0) for name, column in TABLE.items()}
    repeated = fit_offline(spec(), copies, workers=2, epochs=5)
    assert_close(weighted.state.weights, repeated.state.weights, 1e-10)
    for name in ("loss", "accuracy"):
        expected = repeated.progress.history[-1][name]
        assert weighted.progress.history[-1][name] == pytest.approx(expected, abs=1e-12)


def test_a_batch_of_no_weight_changes_nothing():
    table = TABLE | {"weight": np.arange(90) == 7}
    only_row = {name: column[7:8] for name, column in TABLE.items()}
    plain = spec(optimizer=optim.SGD(0.1))
    weights = fitted(plain, table, workers=2, weight="weight", batch_size=10)
    assert_close(weights, fitted(plain, only_row), 1e-12)


@pytest.mark.parametrize(("rows", "workers"), [(101, 1), (101, 2), (101, 3), (101, 4), (2, 4)])
def test_validation_scores_do_not_depend_on_the_workers(rows, workers):
    held_out, described = classes(rows, seed=1), spec(mlp(nn.Dropout(0.5)))
    last = fit_offline(described, TABLE, workers=workers, validation=held_out)
    predictor = Predictor(described.network, last.state.weights, described.dtype)
    expected = scores(predictor(held_out["features"]), held_out["label"])
    entry = last.progress.history[-1]
    assert_close({name: entry[f"val_{name}"] for name in expected}, expected, 1e-12)


def test_the_network_sees_each_row_once_an_epoch():
    seen, lock = [], threading.Lock()

    class Notes(Identity):
        def forward(self, x):
            with lock:
                seen.extend(x[:, 0].tolist() * self.training)
            return x

    last = fit_offline(
        spec(nn.Sequential(Notes(), mlp())), TABLE, workers=3, batch_size=32, epochs=2
    )
    assert sorted(seen[:90]) == sorted(seen[90:]) == sorted(TABLE["features"][:, 0])
    history = [(entry["step"], entry["rows"]) for entry in last.progress.history]
    assert history == [(3, 90), (6, 90)]


def test_rounds_and_the_order_of_rows_change_no_bit():
    described = spec(mlp(nn.Dropout(0.2)), dtype="float32")
    options = {"workers": 3, "batch_size": 20, "epochs": 2}
    whole = fit_offline(described, TABLE, **options)
    backwards, snapshot = {name: column[::-1] for name, column in TABLE.items()}, None
    for _ in range(4):
        snapshot = fit_offline(
            described, backwards, start=snapshot, limits={"most_steps": 3}, **options
        )
    assert bits(arrays(snapshot)) == bits(arrays(whole))
    for name in ("step", "loss", "accuracy"):
        assert [entry[name] for entry in snapshot.progress.history] == [
            entry[name] for entry in whole.progress.history
        ]


def test_all_ranks_stop_at_a_gradient_that_is_not_finite_with_good_state():
    options = {"workers": 3, "batch_size": 20}
    errors, last = errors_offline(spec(mlp(Poisons(rank=1, step=3))), TABLE, **options)
    assert [type(error) for error in errors] == [st.DivergenceError] * 3
    assert all("gradient was not finite at step 3" in str(error) for error in errors)
    two_steps = fit_offline(spec(mlp(Identity())), TABLE, limits={"most_steps": 2}, **options)
    assert last.progress.step == 2
    assert bits(arrays(last)) == bits(arrays(two_steps))


def test_features_of_another_width_are_refused():
    with pytest.raises(st.DataError, match=r"takes rows of 4 values, but got rows of shape \(5,\)"):
        fit_offline(spec(nn.Linear(4, 3)), TABLE)
