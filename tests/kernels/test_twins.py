"""Each kernel does what its numpy twin does, and all instruction sets give the same bits."""

import importlib
import math
import pkgutil
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as s

from sparktrain import kernels, optim
from sparktrain._util.arrays import SparseRows, stayed_finite
from sparktrain.kernels import library
from sparktrain.kernels.activations import Activation, activate, drop_out
from sparktrain.kernels.calls import Kernel
from sparktrain.kernels.losses import ErrorLoss
from sparktrain.optim.fused import bind_fused, bind_fused_rows
from sparktrain.optim.optimizer import Slots, Step
from tests.conftest import ROOT

KERNELS = {
    one.name: one
    for module in pkgutil.iter_modules(kernels.__path__, "sparktrain.kernels.")
    for one in vars(importlib.import_module(module.name)).values()
    if isinstance(one, Kernel)
}
EXACT = {"drop_out", "fill_bins", "from_bfloat16", "gather_rows", "hash_rows", "to_bfloat16"}
EXACT |= {"find_distinct", "gather_columns", "scatter_rows"}
PRODUCTS = {name for name in KERNELS if name.startswith("linear_")}
DTYPES = np.dtype("float32"), np.dtype("float64")
LENGTHS = s.sampled_from([0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 33, 67])
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]
SCALARS = {
    "activate.kind": s.sampled_from(Activation),
    "activation_gradient.kind": s.sampled_from(Activation),
    "error_loss.kind": s.sampled_from(ErrorLoss),
    "adds": s.booleans(),
    "delta": s.sampled_from([0.0, 0.5, 2.0]),
    "eps": s.sampled_from([1e-2, 1.0]),
    "p": s.sampled_from([0.0, 0.1, 0.5, 1.0]),
    "smoothing": s.sampled_from([0.0, 0.1, 1.0]),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def placed(values, offset):
    """A copy that starts `offset` bytes into its memory and ends with it, as a sanitizer needs."""
    memory = np.empty(offset + values.nbytes, np.uint8)
    array = memory[offset:].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def reals(rng, shape, dtype, special):
    values = rng.normal(size=shape) * rng.choice([1e-3, 1, 4])
    return np.where(rng.random(shape) < special, rng.choice(SPECIAL, shape), values).astype(dtype)


def draw_arguments(data, kernel, real):
    rng = np.random.default_rng(data.draw(s.integers(0, 2**32)))
    special = data.draw(s.sampled_from([0, 0, 0.01, 0.3]))
    arrays = [one for one in kernel.parameters.values() if isinstance(one, tuple)]
    axes = dict.fromkeys(axis for one in arrays for axis in one.axes)
    lengths = {axis: int(axis) if axis.isdecimal() else data.draw(LENGTHS) for axis in axes}
    for indexed in (one.indexes for one in arrays if one.indexes):
        lengths[indexed] += 1
    if kernel.name in PRODUCTS:  # past a panel's depth, and into each size of tile
        long_axis = data.draw(s.sampled_from(["rows", "inputs", "outputs"]))
        lengths[long_axis] = data.draw(s.sampled_from([0, 5, 49, 64, 100, 129, 1030]))
    if kernel.name == "fill_bins":
        bins = rng.integers(1, 20, lengths["columns"])
        lengths["bins"] = int(bins.sum())

    def argument(name, parameter):
        if not isinstance(parameter, tuple):
            return data.draw(SCALARS.get(name, SCALARS.get(f"{kernel.name}.{name}")))
        if parameter.is_optional and data.draw(s.booleans()):
            return None
        shape = [lengths[axis] for axis in parameter.axes]
        if name == "panel":
            return np.full(shape, np.nan, real)
        if name == "counted":
            return rng.integers(2, size=shape, dtype=np.uint8)
        if name == "last_bins":
            return np.cumsum(bins) - 1
        if name == "stream":
            return np.array([rng.integers(2**63), rng.integers(999), data.draw(LENGTHS)], "u8")
        if parameter.indexes:
            return rng.integers(lengths[parameter.indexes], size=shape)
        if name == "ids":  # with repeats, from all over the range
            reach = data.draw(s.sampled_from([2, 300, 2**20, 2**63]))
            return rng.choice(rng.integers(-reach, reach, 20), shape)
        if parameter.dtype is not None:
            return rng.integers(np.iinfo(parameter.dtype).max, size=shape, dtype=parameter.dtype)
        if name.endswith("weight") and "entropy" in kernel.name:  # a loss checks its own
            return rng.random(shape).astype(real)
        return reals(rng, shape, real, special)

    return {name: argument(name, one) for name, one in kernel.parameters.items()}


def outcome(call, arguments, offset):
    """The result, and every array afterward."""
    own = {k: placed(x, offset) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    result = call(*own.values())
    own = {name: x for name, x in own.items() if name not in ("scratch", "panel")}
    return {name: x for name, x in own.items() if isinstance(x, np.ndarray)} | {"": result or 0}


def assert_close(actual, expected, name=""):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = 200 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=name)


def test_every_c_function_has_a_twin():
    assert set(KERNELS) > EXACT
    sources = "".join(x.read_text() for x in (ROOT / "sparktrain/kernels/c").glob("*.c"))
    with_other_twins = {"update_weights", "update_rowwise_adagrad", "swap_frames", "vector_level"}
    assert set(KERNELS) | with_other_twins == set(re.findall(r"KERNEL\((\w+)\)", sources))


@pytest.mark.parametrize(
    ("name", "real"),
    [(name, real) for name in KERNELS for real in DTYPES[: 1 if name in PRODUCTS else 2]],
    ids=str,
)
@settings(max_examples=60)
@given(data=s.data(), offset=s.sampled_from([0, 1, 4, 8]))
def test_a_kernel_equals_its_twin(libraries, name, real, data, offset):
    kernel = KERNELS[name]
    if name in PRODUCTS and not (libraries := libraries[1:]):
        pytest.skip("only BLAS multiplies on this processor")
    arguments = draw_arguments(data, kernel, real)
    library.use(None)
    expected = outcome(kernel.twin, arguments, 0)
    found = []
    for one in libraries:
        library.use(one)
        found.append(outcome(lambda *given: kernel.bind(*given)(), arguments, offset))

    for key, wanted in expected.items():
        for other in found[1:]:
            np.testing.assert_array_equal(other[key], found[0][key], err_msg=key)
        if name in EXACT or np.asarray(wanted).dtype.kind != "f":
            np.testing.assert_array_equal(found[0][key], wanted, err_msg=key)
        else:
            assert_close(found[0][key], wanted, key)


OPTIMIZERS = [
    optim.SGD(),
    optim.SGD(momentum=0.9, dampening=0.2, weight_decay=0.1),
    optim.SGD(momentum=0.8, nesterov=True),
    optim.Adam(eps=1e-3),
    optim.Adam(betas=(0.5, 0.9), weight_decay=0.1),
    optim.AdamW(weight_decay=0.3),
    optim.AdamWScheduleFree(eps=1e-3, warmup_steps=5),
    optim.AdamWScheduleFree(betas=(0.5, 0.9), weight_decay=0.3, l2=0.2),
    optim.Adagrad(lr_decay=0.1, weight_decay=0.1),
    optim.RMSprop(alpha=0.7, weight_decay=0.1),
    optim.RMSprop(momentum=0.5),
]


@pytest.mark.parametrize("real", DTYPES, ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@settings(max_examples=25)
@given(
    shape=s.tuples(LENGTHS.filter(bool), LENGTHS.filter(bool)),
    seed=s.integers(0, 2**32),
    special=s.sampled_from([0, 0, 0.02]),
    row_wise=s.booleans(),
    number=s.sampled_from([1, 2, 500]),
    offset=s.sampled_from([0, 1, 4]),
)
def test_a_fused_step_equals_update(
    libraries, optimizer, real, shape, seed, special, row_wise, number, offset
):
    rng = np.random.default_rng(seed)
    weights = reals(rng, shape, real, special)
    state = {slot: np.abs(reals(rng, shape, real, 0)) + 0.1 for slot in optimizer.slots()}
    rows = np.flatnonzero(rng.random(shape[0]) < (0.5 if row_wise else 1))
    gradient = reals(rng, (len(rows), shape[1]), real, special)
    step = Step(number, 0.1, np.empty(gradient.size, real), row_wise)

    before = weights[rows].ravel()
    after, slots = before.copy(), Slots({slot: x[rows].ravel() for slot, x in state.items()})
    optimizer.update(after, gradient.ravel() * real.type(0.3), slots, step)
    expected = [weights.copy(), *(x.copy() for x in state.values())]
    for table, changed in zip(expected, [after, *slots.values()], strict=True):
        table[rows] = changed.reshape(gradient.shape)

    found = []
    for one in libraries:
        library.use(one)
        own, spent = placed(weights, offset), placed(gradient, offset)
        own_state = Slots({slot: placed(x, offset) for slot, x in state.items()})
        if row_wise:
            update = partial(bind_fused_rows(optimizer, own, own_state), SparseRows(rows, spent))
        else:
            update = bind_fused(optimizer, own, own_state, spent)
        assert update(0.3, step) == stayed_finite(before, after)
        np.testing.assert_array_equal(spent.ravel(), before)
        found.append([own, *own_state.values()])
    np.testing.assert_array_equal(found, [found[0]] * len(found))
    for actual, wanted in zip(found[0], expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("kind", "exact"),
    [
        (Activation.TANH, np.tanh),
        (Activation.SIGMOID, lambda x: 1 / (1 + np.exp(-np.maximum(x, -40)))),
    ],
)
def test_the_series_are_as_precise_as_float32(kind, exact):
    sizes = np.geomspace(1e-30, 1e30, 200_001)
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[None]
    y = np.empty_like(x)
    activate.bind(kind, x, None, y, y)()
    np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=4e-7)


def test_dropout_has_no_pattern():
    """Between neighbours, rows or keys, masks agree only as often as chance has it."""
    rows, width = 512, 509

    def kept(key):
        y = np.ones(rows * width, np.float32)
        drop_out.bind(y, y, np.array([key, 0, width], np.uint64), 0.5)()
        return y.reshape(rows, width) - 1

    mask = kept(0)
    products = [mask, mask * kept(1), mask[1:] * mask[:-1]]
    products += [mask[:, lag:] * mask[:, :-lag] for lag in (1, 2, 3, 16, 64)]
    for product in products:
        assert abs(product.mean()) < 4 / math.sqrt(product.size)
    between_columns = (mask.T @ mask)[np.triu_indices(width, 1)] / math.sqrt(rows)
    assert between_columns.std() == pytest.approx(1, abs=0.02)
