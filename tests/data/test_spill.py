"""A shard that is larger than its worker's memory budget."""

import os
import resource
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.data.columns import Columns, Encoding
from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import BatchReader
from sparktrain.data.shards.spill import Space, SpillFile
from sparktrain.data.shards.splitting import Splitter

BUDGET = 24 * 2**20


def split():
    """The statistics fill as the pieces are made."""

    def tables():
        for seed in range(128):
            x = np.random.default_rng(seed).random(1024 * 256, np.float32)
            yield {"x": pa.FixedSizeListArray.from_arrays(x, 256), "y": pa.array([0] * 1024)}

    splitter = Splitter(Columns(Encoding("x"), "y"), 0, np.dtype("float32"), 32)
    pieces = splitter.pieces(tables())
    return splitter.stats, (Piece(at, b"".join(rows.to_bytes())) for at, rows in pieces)


@pytest.fixture(scope="module")
def layout():
    stats, pieces = split()
    for _ in pieces:
        pass
    return DataLayout([stats], BatchPlan(stats.rows, stats.row_bytes, 256, 0), 1)


def epoch(layout, space):
    (shard,) = layout.load(0, split()[1], space, lambda: None)
    reader = BatchReader(layout.training_shares[0], shard)
    return [hash(reader.rows(0, at).batch().inputs.tobytes()) for at in range(layout.plan.steps)]


@pytest.mark.slow
def test_five_times_the_budget_gives_the_same_batches_within_it(layout, tmp_path):
    tracemalloc.start()
    try:
        spilled = epoch(layout, Space(BUDGET, str(tmp_path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert layout.stats[0].stored_bytes > 5 * BUDGET > 5 * peak
    assert spilled == epoch(layout, Space(2**30))
    assert os.listdir(tmp_path) == []


def test_a_disk_with_no_room_is_a_clear_error(layout, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BUDGET, before[1]))
    try:
        with pytest.raises(st.StorageError, match=r"spill rows .* too large.* spark.local.dir"):
            epoch(layout, Space(BUDGET, str(tmp_path)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_an_encrypted_file_gives_back_any_range_and_shows_none(tmp_path, is_encrypted):
    rng = np.random.default_rng(0)
    parts = [b"a secret row" + rng.bytes(size) for size in (0, 2**17 - 24, 700_001, 5, 2**18)]
    file, whole = SpillFile(Space(0, str(tmp_path), is_encrypted)), b""
    for part in parts:
        assert file.append([memoryview(part), memoryview(b"")]) == (len(whole), len(part))
        whole += part
        for start, stop in [(0, len(whole)), *np.sort(rng.integers(0, len(whole), (20, 2)))]:
            assert file.read(start, stop - start) == whole[start:stop]
    stored = os.pread(file._file.fileno(), 2**21, 0)
    assert len(stored) > 2**20
    assert (b"a secret row" in stored) != is_encrypted
