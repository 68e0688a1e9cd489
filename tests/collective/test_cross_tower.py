import numpy as np
import pytest

import sparktrain as st
from sparktrain.collective.cross_tower.packers import concatenate
from sparktrain.collective.group import alone
from sparktrain.kernels import bfloat16
from tests.ranks import bytes_sent, run_ranks

both = pytest.mark.parametrize(
    "kind", [st.AllReduceCrossTowerOps, st.SingleDeviceReduceCrossTowerOps]
)


def replicas(group):
    """Two replicas a rank, holding their device's number from 1 up."""
    return st.PerDevice(np.full(5, 2.0 * group.rank + at) for at in (1, 2))


@both
def test_the_default_destination_is_every_device_and_inputs_are_kept(kind):
    def work(group):
        value = replicas(group)
        mean = kind(group).reduce("MEAN", value)
        assert mean.devices == tuple(st.Device(r, at) for r in range(3) for at in range(2))
        np.testing.assert_array_equal(value.values, replicas(group).values)
        return mean.value.tolist()

    assert run_ranks(3, work) == [[3.5] * 5] * 3


@both
def test_each_value_reaches_only_its_destination(kind):
    def work(group):
        ops, value = kind(group), replicas(group)
        destinations = [st.Device(2), [st.Device(1, 1), st.Device(0)], None]
        results = ops.batch_reduce("SUM", [(value, one) for one in destinations])
        results.append(ops.reduce("MAX", value, results[0]))
        results.append(ops.broadcast(value, st.Device(1)))
        return [None if one.value is None else one.value[0] for one in results]

    assert run_ranks(3, work) == [
        [None, 21, 21, None, None],
        [None, 21, 21, None, 1],
        [21, None, 21, 6, None],
    ]


@both
@pytest.mark.parametrize("size", [1, 4])
def test_sparse_rows_are_merged_beside_dense_values_and_never_made_dense(kind, size):
    rng = np.random.default_rng(0)
    indices = [rng.choice([0, 5, 7, 10**12], (3 * at + 2) % 5) for at in range(2 * size)]
    parts = [st.SparseRows(one, rng.normal(size=(len(one), 3))) for one in indices]
    every_index, every_row = np.concatenate(indices), np.concatenate([one.rows for one in parts])

    def work(group):
        pairs = [(st.PerDevice(parts[group.rank :: size]), None), (np.ones(2), None)]
        sparse, dense = kind(group).batch_reduce("MEAN", pairs)
        assert dense.value.tolist() == [1, 1]
        assert bytes_sent(group) < 4096
        first = kind(group).broadcast(parts[group.rank]).value
        np.testing.assert_array_equal(first.rows, parts[0].rows)
        return sparse.value

    results = run_ranks(size, work)
    assert len({one.rows.tobytes() for one in results}) == 1
    np.testing.assert_array_equal(results[0].indices, np.unique(every_index))
    sums = [every_row[every_index == index].sum(axis=0) for index in results[0].indices]
    np.testing.assert_allclose(results[0].rows, np.array(sums) / (2 * size))


@pytest.mark.parametrize(
    ("packer", "packs"),
    [
        (st.NoPacking(), [(0, 100), (100, 102), (102, 104), (104, 106), (106, 156)]),
        (st.ConcatenateAndSplit(2), [(0, 78), (78, 156)]),
        (st.AggregateSmallTensors(8, 2), [(0, 100), (100, 104), (104, 106), (106, 156)]),
        (st.BucketByBytes(256), [(100, 156), (0, 100)]),
    ],
)
def test_a_pack_is_one_operation(packer, packs):
    sizes = [100, 2, 2, 2, 50]
    assert packer.cut(sizes, 4) == packs

    def work(group):
        ops = st.AllReduceCrossTowerOps(group, packer=packer)
        ops.batch_all_reduce("SUM", [np.ones(size, np.float32) for size in sizes])
        return group.engine.mesh.links[1 - group.rank].frames_sent

    assert run_ranks(2, work) == [len(packs)] * 2


def test_adjacent_arrays_are_reduced_where_they_lie():
    def work(group):
        buffer = group.zeros(10_000)
        buffer[:] = group.rank + 1
        views = [buffer[:6000].reshape(60, 100), buffer[6000:]]
        results = st.AllReduceCrossTowerOps(group).batch_all_reduce("SUM", views, in_place=True)
        assert all(np.shares_memory(one.value, buffer) for one in results)
        return set(buffer.tolist())

    assert run_ranks(2, work) == [{3.0}] * 2


def test_arrays_with_a_gap_or_out_of_order_are_copied():
    buffer = np.arange(10.0)
    for views in ([buffer[:4], buffer[5:]], [buffer[5:], buffer[:5]], [buffer[::2]]):
        joined = concatenate(views, borrow=True)
        assert not np.shares_memory(joined, buffer)
        np.testing.assert_array_equal(joined, np.concatenate(views))


def test_bfloat16_rounds_as_torch_does():
    torch = pytest.importorskip("torch")
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (upper | lower).view(np.float32)
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(bfloat16.decode(bfloat16.encode(values)), expected)
        bfloat16.round_in_place(values.reshape(-1))
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("algorithm", ["auto", "ring", "halving_doubling", "hierarchical"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compression_halves_float32_traffic_and_leaves_integers_alone(algorithm, dtype):
    inputs = np.random.default_rng(0).uniform(1, 2, (3, 60_000)).astype(dtype)

    def work(group):
        ops = st.AllReduceCrossTowerOps(group, algorithm=algorithm, compression="bfloat16")
        total, sent = ops.reduce("SUM", inputs[group.rank]).value, bytes_sent(group)
        assert ops.reduce("SUM", np.array([1_000_001])).value == 3_000_003
        return total, sent

    totals, sent = zip(*run_ranks(3, work, hosts="aab", segment_bytes=4096), strict=True)
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0], inputs.sum(axis=0), rtol=2 * 2**-8)
    assert 4 * 60_000 * 2 <= sum(sent) <= 5 * 60_000 * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.reduce("MEAN", np.arange(3)), "MEAN of int64"),
        (lambda ops: ops.reduce("MEDIAN", np.ones(3)), "'MEDIAN' is not a Reduction"),
        (lambda ops: ops.reduce("SUM", np.ones(3, np.int8)), "not int8"),
        (lambda ops: ops.reduce("MAX", st.SparseRows([1], [[1.0]])), "SUM or MEAN, not MAX"),
        (lambda ops: ops.reduce("SUM", np.ones(3), st.Device(1)), "ranks below 1"),
        (lambda ops: st.PerDevice([np.ones(2), np.ones(3)]), r"\(2,\) and .*\(3,\)"),
        (lambda ops: st.AllReduceCrossTowerOps(ops.group, algorithm="star"), "star"),
        (lambda ops: st.AllReduceCrossTowerOps(ops.group, compression="float16"), "'float16'"),
        (lambda ops: st.AllReduceCrossTowerOps(ops.group, packer="none"), "packer"),
        (lambda ops: st.ConcatenateAndSplit(0), "num_packs"),
        (lambda ops: ops.group.all_reduce([1.0]), "writable numpy array, not list"),
        (lambda ops: ops.group.all_gather(["text"]), "Only numbers"),
        (lambda ops: ops.group.broadcast(np.ones(1), 1), "root must be a rank below 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(st.ConfigurationError, match=message):
        call(st.AllReduceCrossTowerOps(alone()))
