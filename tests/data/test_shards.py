"""From a table to pieces, and from those to each worker's blocks and batches."""

import datetime
import decimal
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain._util.arrays import SparseBatch
from sparktrain.data.columns import Columns, Encoding, RawEncoding
from sparktrain.data.shards import blobs
from sparktrain.data.shards.layout import Piece
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.spill import Space
from sparktrain.data.shards.splitting import Splitter
from sparktrain.data.shards.stats import DatasetStats
from tests.data.test_columns import forms
from tests.offline import readers_of, shared_out, staged

FLOAT32 = np.dtype("float32")
SPEC = SimpleNamespace(seed=0, dtype=FLOAT32)
PLAIN = Columns(Encoding("x"), "y")
ROWS = 300


def raw_table():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, ROWS)
    return {
        "text": pa.array([None if n == 8 else "é\0" * n for n in lengths]),
        "image": pa.array([rng.bytes(int(n) * 40) for n in lengths]),
        "tokens": pa.array([list(range(n)) for n in lengths], pa.list_(pa.int16())),
        "boxes": pa.array([[[0.5] * k for k in range(n)] + [None] for n in lengths]),
        "tags": pa.array([["a", None, "bc"][:n] for n in lengths]),
        "day": pa.array([datetime.date(2020, 1, 1 + n) for n in lengths]),
        "price": pa.array([decimal.Decimal(int(n)) / 4 for n in lengths]),
        "flag": pa.array(lengths > 3),
        "age": pa.array(lengths, pa.int8()),
    }


def sparse_table():
    x = np.zeros((ROWS, 5000), np.float32)
    x[:, ::1000] = np.maximum(np.random.default_rng(0).normal(size=(ROWS, 5)), 0)
    return {"x": forms(x)["sparse"]}


KINDS = {
    "dense": lambda: {"x": pa.array(np.random.default_rng(0).random((ROWS, 4), "f4").tolist())},
    "sparse": sparse_table,
    "raw": raw_table,
}


@pytest.fixture(scope="module", params=KINDS)
def data(request):
    table = KINDS[request.param]()
    encoding = RawEncoding(list(table)) if request.param == "raw" else Encoding("x")
    return table | {"y": pa.array(range(ROWS))}, Columns(encoding, "y")


def plain(batch):
    """Its rows, as Python's values."""

    def listed(x):
        if isinstance(x, SparseBatch):
            edges = np.cumsum(x.counts)[:-1]
            pairs = zip(np.split(x.columns, edges), np.split(x.values, edges), strict=True)
            return [(at.tolist(), values.tolist()) for at, values in pairs][: len(x)]
        return x.tolist()

    return list(zip(*map(listed, batch.fields().values()), strict=True))


def batches(rows, workers, batch_size=32, **options):
    layout, shards = shared_out([rows], workers, batch_size, **options)
    readers = readers_of(layout, shards)
    steps = range(layout.plan.steps)
    return [[row for x in readers for row in plain(x.rows(0, step).batch())] for step in steps]


def test_every_row_comes_back_as_it_was_whatever_the_order_and_the_workers(data):
    table, columns = data
    whole = batches(staged(table, columns, SPEC), 1)
    in_order = sorted((row for batch in whole for row in batch), key=lambda row: row[-1])
    assert in_order == plain(columns.read(table, FLOAT32))

    shuffled = {
        name: x.take(np.random.default_rng(1).permutation(ROWS)) for name, x in table.items()
    }
    total, pieces = DatasetStats.empty(64), []
    for start in range(0, ROWS, 70):  # as several tasks would
        splitter = Splitter(columns, 0, FLOAT32, 64)
        pieces += splitter.pieces([{name: x[start : start + 70] for name, x in shuffled.items()}])
        total.include(pickle.loads(pickle.dumps(splitter.stats)), columns)
    assert batches((total, pieces), 5) == whole
    assert total.nominal_bytes == staged(table, columns, SPEC)[0].nominal_bytes
    assert batches(staged(table, columns, SimpleNamespace(seed=1, dtype=FLOAT32)), 1) != whole


def test_spilled_shards_give_the_same_batches_and_leave_no_file(data, tmp_path):
    rows, tight = staged(*data, SPEC), Space(8000, str(tmp_path))
    assert all(own[0].file for own in shared_out([rows], 2, 32, space=tight)[1])
    assert not any(own[0].file for own in shared_out([rows], 2, 32)[1])
    assert batches(rows, 2, space=tight) == batches(rows, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", [2**30, 2000])
def test_blocks_survive_as_blobs(data, budget, monkeypatch):
    monkeypatch.setattr(blobs, "_BLOB_BYTES", 1000)
    layout, shards = shared_out([staged(*data, SPEC)], 2, 32)
    names, encoded = zip(*blobs.encode_blocks(1, shards[1]), strict=True)
    assert len(names) > len(set(names))
    fetched = blobs.fetched_shards(encoded, sorted(set(names)), layout, Space(budget))
    assert [plain(x.batch()) for x in fetched[1]] == [plain(x.batch()) for x in shards[1][0]]
    for damaged in (encoded[1:], encoded[:-1]):
        with pytest.raises(RowsChangedError):
            blobs.fetched_shards(damaged, sorted(set(names)), layout, Space(budget))


def test_raw_columns_keep_their_types_and_take_little_room():
    table = raw_table() | {"y": pa.array(range(ROWS))}
    rows = staged(table, Columns(RawEncoding(list(raw_table())), "y"), SPEC)
    inputs = readers_of(*shared_out([rows], 1, 32))[0].rows(0, 0).batch().inputs
    assert (inputs["age"].dtype, inputs["flag"].dtype) == (np.int8, bool)
    assert inputs["tokens"].type.value_type == pa.int16()
    assert rows[0].stored_bytes < 1.5 * sum(column.nbytes for column in table.values())


@pytest.mark.parametrize(
    "values",
    [
        ["", None, "a", "b", "ab", "ba", "a\0"],
        [[], None, [0], [0, 0], [1, 2], [2, 1], [None]],
        [[[1], [2]], [[1, 2]], [[], [1, 2]], [[1, 2], []], [[]], []],
        [["a", "b"], ["ab"], ["b", "a"], ["", "ab"]],
        [[1.0], [1.0 + 2**-50]],
    ],
)
def test_raw_values_that_differ_have_different_keys(values):
    table = {"x": pa.array(values * 2), "y": pa.array([0] * 2 * len(values))}
    stats, _ = staged(table, Columns(RawEncoding(["x"]), "y"), SPEC)
    assert (stats.records, stats.rows) == (len(values), 2 * len(values))


@pytest.mark.parametrize("kind", [pa.bool_(), pa.int8(), pa.int16()])
@pytest.mark.parametrize(("features", "dtype"), [("x", "float32"), ({"in": "x"}, "int64")])
def test_small_integers_are_stored_small_and_reach_the_network_wide(kind, features, dtype):
    x = np.random.default_rng(0).integers(0, 2, (40, 100))
    wide = {"x": pa.array(x.tolist()), "y": pa.array([0, 1] * 20)}
    small = {"x": wide["x"].cast(pa.list_(kind)), "y": wide["y"].cast(kind)}
    columns = Columns(Encoding(features), "y")
    rows = staged(small, columns, SPEC)
    assert rows[0].bytes_per_record < 101 * max(kind.bit_width // 8, 1) + 20
    batch = readers_of(*shared_out([rows], 1, 8))[0].rows(0, 0).batch()
    assert [value.dtype for value in batch.fields().values()] == [dtype, "int64"]
    assert batches(rows, 2, 8) == batches(staged(wide, columns, SPEC), 2, 8)


def test_identical_rows_are_stored_once_mixed_and_shared_evenly(tmp_path):
    labels = np.r_[np.zeros(9000), np.ones(900), 2 + np.arange(100)]
    rows = staged({"x": np.ones(10_000), "y": labels}, PLAIN, SPEC)
    assert rows[0].records == 102
    for space in (Space(2**30), Space(20_000, str(tmp_path))):
        layout, shards = shared_out([rows], 4, 100, space=space)
        readers = readers_of(layout, shards)
        steps = [[x.rows(0, step).labels() for x in readers] for step in range(100)]
        assert {len(own) for step in steps for own in step} == {25}
        assert all(87 <= (np.concatenate(step) == 0).sum() <= 93 for step in steps)
        np.testing.assert_array_equal(np.sort(np.ravel(steps)), labels)


def test_labels_that_float32_rounds_alike_stay_apart():
    labels = 2**40 + np.arange(10)
    with pytest.warns(UserWarning, match="Column 'y' has integers that float32 can't hold"):
        rows = staged({"x": np.ones(10), "y": labels}, PLAIN, SPEC)
    assert sorted(row[-1] for row in batches(rows, 3)[0]) == labels.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_round_numbers_get_distinct_keys_and_even_buckets(dtype):
    grid = np.indices((2,) * 12).reshape(12, -1).T.astype(dtype)
    spec = SimpleNamespace(seed=0, dtype=np.dtype(dtype))
    stats, _ = staged({"x": grid, "y": np.zeros(4096)}, PLAIN, spec)
    assert stats.records == 4096
    assert all(90 < rows < 170 for rows in stats.buckets.rows)


def test_keys_never_change_since_checkpoints_depend_on_them():
    table = {"x": np.float32([[0.5, -2], [0.0, 0.0], [-0.0, 0.0]]), "y": np.array([1, 0, 0])}
    stats, pieces = staged(table, PLAIN, SimpleNamespace(seed=3, dtype=FLOAT32))
    found = [(*rows.column("key").tolist(), *rows.column("copies")) for _, rows in pieces]
    assert found == [(0xBEB1411BFB12A3D5, 2), (0xE77F8CC9A941F808, 1)]
    assert stats.fingerprint == (2 * found[0][0] + found[1][0]) % 2**64


@pytest.mark.parametrize("labels", [[0, 2], [0], [0, 1, 2], [0, 1, 1]])
def test_rows_other_than_those_counted_are_noticed(labels):
    layout, _ = shared_out([staged({"x": np.ones(2), "y": np.array([0, 1])}, PLAIN, SPEC)], 1, 2)
    _, others = staged({"x": np.ones(len(labels)), "y": np.array(labels)}, PLAIN, SPEC)
    pieces = [Piece(bucket, b"".join(rows.to_bytes())) for bucket, rows in others]
    with pytest.raises(RowsChangedError):
        layout.load(0, pieces, Space(2**30), lambda: None)


def test_nowhere_to_spill(tmp_path):
    rows = staged({"x": np.ones(600), "y": np.arange(600)}, PLAIN, SPEC)
    with pytest.raises(st.StorageError, match=r"Could not spill .* spark.local.dir"):
        shared_out([rows], 1, 32, space=Space(999, str(tmp_path / "no")))


def test_a_layout_is_pickled_without_arrays_which_an_older_numpy_could_not_load(data):
    layout, _ = shared_out([staged(*data, SPEC)], 3, 32)
    assert b"numpy._core" not in pickle.dumps(layout)
    assert pickle.loads(pickle.dumps(layout)) == layout
