import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.nn.binding import TrainableNetwork, first_values
from sparktrain.nn.module import Context
from tests.problems import assert_close, bits, mlp

FLOAT32 = np.dtype("float32")


def test_first_weights_come_from_the_seed_within_pytorchs_bounds():
    one, again, other = (first_values(nn.Linear(400, 50), seed, FLOAT32) for seed in (1, 1, 2))
    assert bits(one) == bits(again) != bits(other)
    assert 0.049 < np.abs(one["weight"]).max() <= np.float32(0.05)


def test_parameters_are_named_by_place_or_keyword():
    network = nn.Sequential(mlp(), head=nn.Linear(3, 1, bias=False))
    expected = ["0.0.weight", "0.0.bias", "0.2.weight", "0.2.bias", "head.weight"]
    assert list(network.named_parameters()) == expected


def test_dropout_keeps_the_mean_and_acts_only_in_training():
    context, x = Context(FLOAT32), np.ones((200, 100), FLOAT32)
    layer = TrainableNetwork(nn.Dropout(0.25), context, {}, {}).module
    np.testing.assert_array_equal(layer.forward(x), x)
    context.training = True
    y = layer.forward(x)
    np.testing.assert_array_equal(np.unique(y), np.float32([0, 4 / 3]))
    assert y.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(layer.backward(x), y)
    context.step_stream = (1,)
    assert (layer.forward(x) != y).any()


def test_mse_never_broadcasts_a_column_against_a_row():
    losses, gradient = nn.MSELoss()(np.array([[1.0], [2.0]]), np.array([1, 5]))
    assert (losses.tolist(), gradient.tolist()) == ([0, 9], [[0], [-6]])


def test_a_confident_softmax_makes_no_denormal_gradient():
    _, gradient = nn.CrossEntropyLoss()(np.float32([[0, -90, -100]]), np.array([0]))
    assert np.abs(gradient[gradient != 0]).min() > np.finfo(FLOAT32).tiny


@pytest.mark.parametrize(
    ("loss", "labels", "shape", "message"),
    [
        (nn.CrossEntropyLoss(), [0, 3], (3,), "label 3 is out of range"),
        (nn.CrossEntropyLoss(), [-1], (3,), "label -1 is out of range"),
        (nn.CrossEntropyLoss(), [0.5], (3,), "label 0.5 is out of range"),
        (nn.CrossEntropyLoss(), [[0, 1]], (2,), "one class number a row"),
        (nn.CrossEntropyLoss(), [0], (1,), "two or more classes"),
        (nn.MSELoss(), [0.5], (3,), "1 labels and 3 outputs"),
    ],
)
def test_labels_that_do_not_suit_the_outputs(loss, labels, shape, message):
    with pytest.raises(st.DataError, match=message):
        loss.check(np.array(labels), shape)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(0, 3), "in_features must be a whole number from 1 up, not 0"),
        (lambda: nn.Dropout(1.5), "at most 1, not 1.5"),
        (lambda: nn.Sequential(), "at least one layer"),
        (lambda: nn.Sequential(nn.ReLU), "Layer 0 of Sequential must be something like"),
        (lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2), "run once in a pass"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(st.ConfigurationError, match=message):
        build()


def test_a_first_layer_of_branches_gets_the_same_gradients_from_fewer_columns():
    branches = {"a": nn.Identity(), "b": nn.Linear(3, 2), "c": nn.Tanh(), "d": nn.Linear(3, 4)}
    head = nn.Sequential(nn.Linear(15, 2), nn.Tanh())
    network = nn.Sequential(nn.Branches(branches | {"e": nn.Identity()}), head)
    values, found = first_values(network, 0, np.dtype("float64")), []
    for spared in (True, False):
        gradients = {name: np.zeros_like(value) for name, value in values.items()}
        bound = TrainableNetwork(network, Context(np.dtype("float64")), values, gradients).module
        linear = dict(bound.named_modules())["1.0"]
        outputs = bound.forward(np.random.default_rng(0).normal(size=(6, 3)))
        assert linear._wanted() == slice(3, 12)
        linear._wanted = linear._wanted if spared else None
        bound.backward(outputs)
        found.append(gradients)
    assert all(gradient.all() for gradient in found[0].values())
    assert_close(*found, 1e-14)
    nn.check_gradient(network, np.random.default_rng(0).normal(size=(6, 3)))


def test_a_cross_network_learns_a_product_and_is_saved_without_pickle(tmp_path):
    x = np.random.default_rng(0).normal(size=(256, 2))
    rows = pa.table({"features": x.tolist(), "label": x[:, 0] * x[:, 1]})
    network = nn.Sequential(nn.CrossNetwork(2, layers=1), nn.Linear(2, 1))
    trainer = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.Adam(0.1))
    model = trainer.fit(rows, epochs=30, batch_size=64, verbose=False)
    assert model.history[-1]["loss"] < 0.01
    model.save(tmp_path)
    assert not (tmp_path / "code.pkl").exists()
    np.testing.assert_array_equal(st.load(tmp_path).predict(x), model.predict(x))
    with pytest.raises(st.DataError, match=r"takes rows of 2 values, but got rows of shape \(3,"):
        model.predict(np.zeros((1, 3)))
