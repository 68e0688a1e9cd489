"""A planned step computes what the layers do one call at a time, whatever lies around it."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

from sparktrain import nn
from sparktrain._util import trees
from sparktrain._util.arrays import SparseBatch, SparseRows
from sparktrain.errors import DataError
from sparktrain.nn import plans
from sparktrain.nn.binding import TrainableNetwork, bind, first_values
from sparktrain.nn.module import Context, run_forward
from sparktrain.tabular.layers import PiecewiseLinear
from tests.problems import assert_close

FLOAT64 = np.dtype("float64")


class Echo(nn.Module):
    """Keeps its input and its gradient from one step to the next, without a copy."""

    def forward(self, x):
        before, self.x = getattr(self, "x", x), x
        return x + before.mean()

    def backward(self, grad):
        before, self.grad = getattr(self, "grad", grad), grad
        return grad + before.mean()


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)

    def backward(self, grad):
        return super().backward(2 * grad)


class Annealed(nn.Module):
    """Changes a built-in layer between steps."""

    def __init__(self):
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.6))

    def forward(self, x):
        self.body._children["1"].p /= 2
        return self.body.forward(x)

    def backward(self, grad):
        return self.body.backward(grad)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(0.3))


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def images():
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 3, 3, padding=1), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.ReLU()),
        nn.Residual(nn.Sequential(nn.Conv2d(3, 3, 2, padding="same"), nn.BatchNorm2d(3))),
        *(nn.Dropout(0.2), nn.Conv2d(3, 2, 1, stride=2), nn.AvgPool2d(2), nn.Flatten()),
    )


def towers(join):
    branches = {
        "ids": nn.Sequential(nn.Embedding(7, 2, 0, sparse=False), nn.Flatten()),
        "more": nn.Sequential(nn.Embedding(7, 2, 1), nn.Flatten(), nn.Sigmoid()),
        "x": nn.Branches({"a": nn.Linear(4, 4), "b": nn.Tanh(), "c": Block()}, join="sum"),
    }
    return nn.Branches(branches, join=join)


def table():
    branches = {"x": PiecewiseLinear([2, 1, 3, 2], [True, False, False, True]), "y": Block()}
    return nn.Sequential(nn.Branches(branches), nn.Sequential(nn.Linear(14, 3), nn.ReLU()))


def numbers(*shape):
    return lambda rng, rows: rng.normal(size=(rows, *shape))


def named(rng, rows):
    ids = {name: rng.integers(7, size=(rows, 2)) for name in ("ids", "more")}
    return ids | {"x": rng.normal(size=(rows, 4)), "y": rng.normal(size=(rows, 4))}


def sparse(rng, rows):
    return SparseBatch.from_dense(np.eye(50)[rng.integers(50, size=rows)])


# A network, its input, and how many plans make up a step.
CASES = {
    "one layer": (lambda: nn.Linear(4, 2), numbers(4), 1),
    "blocks": (lambda: nn.Sequential(Block(), nn.Residual(Block(), Block())), numbers(3, 4), 1),
    "batch norm": (lambda: nn.Sequential(Block(), nn.BatchNorm1d(4), nn.ReLU()), numbers(4), 1),
    "crosses": (lambda: nn.Sequential(nn.CrossNetwork(4), nn.CrossNetwork(4, 1)), numbers(4), 1),
    "tied": (tied, numbers(4), 1),
    "images": (images, numbers(64), 1),
    "concat": (lambda: towers("concat"), named, 1),
    "product": (lambda: towers("product"), named, 1),
    "several outputs": (lambda: towers(None), named, 1),
    "table": (table, named, 1),
    "a user's layer": (lambda: nn.Sequential(Block(), nn.Tanh(), Echo(), Block()), numbers(4), 2),
    "a user's branch": (lambda: nn.Sequential(Block(), nn.Residual(Echo())), numbers(4), 2),
    "a user's subclass": (lambda: nn.Sequential(Block(), Doubled(4, 4), Block()), numbers(4), 2),
    "a user's parent": (lambda: nn.Sequential(Block(), Annealed()), numbers(4), 1),
    "sparse input": (lambda: nn.Sequential(nn.Linear(50, 4), nn.ReLU(), Block()), sparse, 1),
}


class Stepper:
    def __init__(self, described, dtype=FLOAT64):
        self.values = first_values(described, 0, dtype)
        gradients = {
            name: None if one.sparse else np.full(one.shape, np.nan, dtype)
            for name, one in described.named_parameters().items()
            if name in self.values
        }
        self.context = Context(dtype)
        self.context.training = True
        self.network = TrainableNetwork(described, self.context, self.values, gradients)

    def step(self, draw, number, rows):
        """Everything that a step gives, uncopied but for the flat gradient."""
        rng = np.random.default_rng(number)
        self.context.step_stream, self.context.places = (number,), range(5, 5 + rows)
        y = run_forward(self.network.module, draw(rng, rows))
        self.network.backward(trees.mapped(lambda one: rng.normal(size=one.shape), y))
        found = dict(trees.named_leaves(y, "y"))
        for name, parameter in self.network.parameters.items():
            if isinstance(parameter.grad, SparseRows):
                found |= {f"{name} ids": parameter.grad.indices, name: parameter.grad.rows}
            else:
                found[name] = parameter.grad.copy()
                parameter.value -= 0.01 * parameter.grad
        return found | {f"{name} after": value.copy() for name, value in self.values.items()}


@pytest.fixture
def plans_run(monkeypatch):
    seen, forward = [], plans._Plan.forward
    monkeypatch.setattr(plans._Plan, "forward", lambda *x: seen.append(x[0]) or forward(*x))
    return seen


@pytest.mark.parametrize("case", CASES)
def test_plans_compute_what_the_layers_do(case, plans_run, monkeypatch):
    build, draw, plans_a_step = CASES[case]
    sizes = [6, 6, 9, 6, 1, 2, 9, 6]
    stepper = Stepper(build())
    planned = [stepper.step(draw, *one) for one in enumerate(sizes)]
    assert len(plans_run) == plans_a_step * len(sizes)
    assert plans_run[-1] is plans_run[4 * plans_a_step - 1]

    monkeypatch.setattr(plans.BuiltIn, "plan_steps", lambda self: None)
    stepper, plans_run[:] = Stepper(build()), []
    for found, one in zip(planned, enumerate(sizes), strict=True):
        assert_close(found, stepper.step(draw, *one), 1e-10)
    assert not plans_run


@pytest.mark.parametrize("case", CASES)
def test_plans_in_float32_follow_those_in_float64(case):
    """Only float32 has products of our own."""
    build, draw, _ = CASES[case]
    single, double = Stepper(build(), np.dtype("float32")), Stepper(build())
    for one in enumerate([7, 3, 7]):
        assert_close(single.step(draw, *one), double.step(draw, *one), 1e-3)


def test_each_layer_is_told_of_once_its_gradient_is_final():
    stepper, told = Stepper(nn.Sequential(Block(), nn.Linear(4, 2), nn.ReLU())), {}
    stepper.step(numbers(4), 0, 6)
    stepper.context.between_layers = lambda final: told.update(
        {one: one.grad.copy() for one in final if one not in told}
    )
    found = stepper.step(numbers(4), 1, 6)
    names = {one: name for name, one in stepper.network.parameters.items()}
    assert [names[one] for one in told][::2] == ["1.weight", "0.1.weight", "0.0.weight"]
    for parameter, gradient in told.items():
        np.testing.assert_array_equal(gradient, found[names[parameter]])


def test_a_plan_checks_the_ids_of_every_step():
    stepper = Stepper(nn.Sequential(nn.Embedding(7, 2), nn.Flatten()))
    for ids in ([[1], [6]], [[1.0], [6.0]]):
        stepper.network.module.forward(np.array(ids))
    for ids, wrong in (([[1], [7]], "7"), ([[-1], [0]], "-1"), ([[1.0], [2.5]], "2.5")):
        with pytest.raises(DataError, match=f"from 0 to 6, but got {wrong}"):
            stepper.network.module.forward(np.array(ids))


def test_plans_for_many_shapes_share_their_memory():
    stepper = Stepper(nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 1)))
    tracemalloc.start()
    try:
        for rows in [*range(100, 200, 2), *range(199, 100, -2)]:
            stepper.step(numbers(4), 0, rows)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 3 * 200 * 2000 * 8  # the hidden layer, and its gradient


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.GELU(), nn.Flatten(), nn.AvgPool2d(2)], ids=repr)
def test_a_layer_without_parameters_runs_by_itself_and_can_then_be_pickled(layer):
    x = np.arange(8).reshape(2, 1, 2, 2)
    y = layer.forward(x)
    assert layer.backward(np.ones(y.shape, int)).shape == x.shape
    np.testing.assert_allclose(pickle.loads(pickle.dumps(layer)).forward(x * 1.0), y)


def test_a_network_that_only_predicts_is_freed_at_once():
    values = first_values(Block(), 0, FLOAT64)
    network, weight = bind(Block(), Context(FLOAT64), values), weakref.ref(values["0.weight"])
    gc.disable()
    try:
        network.forward(np.ones((2, 4)))
        del network, values
        assert weight() is None
    finally:
        gc.enable()
