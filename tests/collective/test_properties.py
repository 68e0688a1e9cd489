"""Every algorithm, transport, packer, dtype and reduction, against numpy."""

import itertools

import numpy as np
import pytest

import sparktrain as st
from sparktrain.collective.algorithms import ALGORITHMS, Topology, choose
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.collective.transport.links import SharedMemoryLink, SocketLink
from tests.ranks import run_ranks

HINTS = ("auto", *ALGORITHMS)
DTYPES = ("float16", "float32", "float64", "int32", "int64")
ORACLES = {"SUM": np.sum, "MEAN": np.mean, "MIN": np.min, "MAX": np.max, "PRODUCT": np.prod}
KINDS = [pair for pair in itertools.product(DTYPES, ORACLES) if pair[0][:3] + pair[1] != "intMEAN"]
PACKERS = (
    st.NoPacking(),
    st.ConcatenateAndSplit(3),
    st.AggregateSmallTensors(200, 2),
    st.BucketByBytes(512),
)
TRANSPORTS = {
    "tcp": lambda size: {"shared_memory": False},
    "tls": lambda size: {"shared_memory": False, "credentials": Credentials.create(encrypted=True)},
    "shared": lambda size: {},
    "mixed": lambda size: {"hosts": [rank * rank % 5 for rank in range(1, size + 1)]},
}
everywhere = pytest.mark.parametrize(
    ("size", "transport"),
    [
        (1, "tcp"),
        *itertools.product((2, 3, 4, 7), TRANSPORTS),
        *(pytest.param(16, transport, marks=pytest.mark.slow) for transport in TRANSPORTS),
    ],
)


def run(size, transport, work):
    return run_ranks(size, work, segment_bytes=64, **TRANSPORTS[transport](size))


def values(rng, dtype, *shape):
    if dtype.startswith("int"):
        return rng.choice([-2, -1, 1, 2, 3], shape).astype(dtype)
    return (rng.uniform(0.7, 1.3, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def assert_reduced(result, inputs, reduction):
    assert (result.dtype, result.shape) == (inputs.dtype, inputs.shape[1:])
    if inputs.dtype.kind == "i":
        np.testing.assert_array_equal(result, ORACLES[reduction](inputs, axis=0))
        return
    error = 2 * len(inputs) * float(np.finfo(inputs.dtype).eps) * (reduction not in ("MIN", "MAX"))
    expected = ORACLES[reduction](inputs.astype(np.float64), axis=0)
    np.testing.assert_allclose(result, expected, rtol=error, atol=error)


def placed(group, array, born_shared):
    copy = (group.zeros if born_shared else np.zeros)(array.shape, array.dtype)
    copy[...] = array
    return copy


def cases(size, transport):
    """Each algorithm on each length and kind of memory, with dtypes and reductions dealt round."""
    rng = np.random.default_rng([size, len(transport), ord(transport[1])])
    lengths = (0, 1, size - 1, 17 * size + 3, 33 * size - 1)
    kinds = itertools.cycle(rng.permutation(KINDS).tolist())
    grid = list(itertools.product(HINTS, lengths, (False, True)))
    if size > 4:  # short arrays travel inline wherever they were born
        grid = [case for case in grid if case[1] > size or not case[2]]
    if size > 7:  # each transport takes a different third
        grid = grid[list(TRANSPORTS).index(transport) % 3 :: 3]
    return [
        (st.AllReduceOptions(communication_hint=hint), born_shared, reduction, inputs)
        for (hint, length, born_shared), (dtype, reduction) in zip(grid, kinds, strict=False)
        for inputs in [values(rng, dtype, size, length)]
    ]


@everywhere
def test_all_reduce_and_its_halves(size, transport):
    trials = cases(size, transport)

    def work(group):
        results = []
        for options, born_shared, reduction, inputs in trials:
            x = placed(group, inputs[group.rank], born_shared)
            assert group.all_reduce(x, reduction, options=options) is x
            whole = x.copy()
            x[:] = inputs[group.rank]  # a peer that still read it would go wrong
            own = group.reduce_scatter(x, reduction, options=options)
            assert len(own) == len(x) * (group.rank + 1) // size - len(x) * group.rank // size
            results.append((whole, group.all_gather(own, options=options)))
        return results, {type(link) for link in group.engine.mesh.links.values()}

    results, links = zip(*run(size, transport, work), strict=True)
    for (*_, reduction, inputs), by_rank in zip(trials, zip(*results, strict=True), strict=True):
        for copies in zip(*by_rank, strict=True):
            assert_reduced(copies[0], inputs, reduction)
            assert len({copy.tobytes() for copy in copies}) == 1
    if size > 2:
        expected = {"shared": {SharedMemoryLink}, "mixed": {SharedMemoryLink, SocketLink}}
        assert set().union(*links) == expected.get(transport, {SocketLink})


@everywhere
def test_packers(size, transport):
    rng = np.random.default_rng(size)
    shapes = [(), (0,), (3, 5), (7,), (20 * size,), (2,)]
    grid = list(itertools.product(PACKERS, HINTS))[:: 5 if size > 4 else 1]
    trials = []
    for (packer, algorithm), reduction in zip(grid, itertools.cycle(ORACLES)):
        dtypes = rng.choice(DTYPES[: 3 if reduction == "MEAN" else 5], 2).tolist()
        batch = [values(rng, dtypes[at % 2], 2 * size, *shape) for at, shape in enumerate(shapes)]
        trials.append((packer, algorithm, reduction, batch))

    def work(group):
        results = []
        for packer, algorithm, reduction, batch in trials:
            ops = st.AllReduceCrossTowerOps(group, algorithm=algorithm, packer=packer)
            own = [st.PerDevice(inputs[group.rank :: size]) for inputs in batch]
            results += [one.value for one in ops.batch_all_reduce(reduction, own)]
        return results

    expected = [(inputs, reduction) for *_, reduction, batch in trials for inputs in batch]
    by_value = zip(*run(size, transport, work), strict=True)
    for (inputs, reduction), copies in zip(expected, by_value, strict=True):
        assert_reduced(copies[0], inputs, reduction)
        assert len({copy.tobytes() for copy in copies}) == 1


@everywhere
def test_broadcast_gather_and_barrier(size, transport):
    inputs, arrived = values(np.random.default_rng(size), "float64", size, 30, 3), []

    def work(group):
        for root, rows in zip(range(size)[::-2], itertools.cycle((30, 0, 1))):
            for born_shared in (False, True):
                x = placed(group, inputs[group.rank, :rows], born_shared)
                np.testing.assert_array_equal(group.broadcast(x, root), inputs[root, :rows])
        gathered = group.all_gather(inputs[group.rank, : group.rank * 7 % 11] > 0)
        parts = [inputs[rank, : rank * 7 % 11] > 0 for rank in range(size)]
        np.testing.assert_array_equal(gathered, np.concatenate(parts))
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert run(size, transport, work) == [size] * size


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_arrays_larger_than_every_buffer(transport):
    inputs = np.random.default_rng(0).integers(-9, 9, (3, 2_000_003)).astype(np.float32)
    total = inputs.sum(axis=0)

    def work(group):
        for hint, born_shared in itertools.product(ALGORITHMS, (False, True)):
            x = placed(group, inputs[group.rank], born_shared)
            group.all_reduce(x, options=st.AllReduceOptions(communication_hint=hint))
            assert np.array_equal(x, total)

    run_ranks(3, work, **TRANSPORTS[transport](3))


@pytest.mark.parametrize("shared_memory", [False, True])
def test_lengths_around_the_thresholds_of_small_arrays(shared_memory):
    lengths = [2**power + off for power in range(5, 18) for off in (-1, 0, 1)]

    def work(group):
        born_shared = group.zeros(lengths[-1] + 1)[1:]
        for length in lengths:
            for x in (np.empty(length, np.float32), born_shared[:length]):
                x[:] = np.arange(length) + group.rank
                assert np.array_equal(group.all_reduce(x), 2 * np.arange(length) + 1)

    run_ranks(2, work, shared_memory=shared_memory)


def test_strided_arrays_and_scalars_are_reduced_in_place():
    def work(group):
        table, scalar = np.arange(12.0).reshape(3, 4), np.array(2.0)
        group.all_reduce(table[:, ::2])
        group.all_reduce(table.T, "MEAN")
        return table, group.all_reduce(scalar, "PRODUCT")

    for table, scalar in run_ranks(3, work):
        np.testing.assert_array_equal(table, np.arange(12.0).reshape(3, 4) * [3, 1, 3, 1])
        assert scalar == 8


def test_auto_picks_by_size_and_placement():
    two_hosts, one_host = Topology(0, ((0, 1), (2, 3))), Topology(0, ((0, 1, 2, 3),))
    assert choose(1024, two_hosts, by_placement=True) == "halving_doubling"
    assert choose(2**26, two_hosts, by_placement=True) == "hierarchical"
    assert choose(2**26, two_hosts, by_placement=False) == "ring"
    assert choose(2**26, one_host, by_placement=True) == "ring"


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_lanes_change_no_bit(monkeypatch, size, shared_memory):
    ring = st.AllReduceOptions(communication_hint="ring")

    def work(group):
        x = np.random.default_rng(group.rank).random(100_003, np.float32)
        (shared := group.zeros(x.size))[:] = x
        sums = [group.all_reduce(one, options=ring).tobytes() for one in (x, shared)]
        return sums, sum(link.frames_sent for link in group.engine.mesh.links.values())

    plain = run_ranks(size, work, shared_memory=shared_memory, segment_bytes=1024)
    monkeypatch.setattr("sparktrain.collective.engine._PASS_LENGTH", 8000)
    laned = run_ranks(size, work, shared_memory=shared_memory, segment_bytes=1024)
    assert [sums for sums, _ in laned] == [sums for sums, _ in plain]
    assert laned[0][1] >= 6 * plain[0][1]
