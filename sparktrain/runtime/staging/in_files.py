"""Pieces in files, for a Spark whose tasks all run on the driver's machine.

The rows then cross from the JVM to Python once, and never go back.
"""

from __future__ import annotations

import array
import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.spill import explained_spill
from sparktrain.errors import StorageError
from sparktrain.runtime.failures import failure_report
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.passes import replanned, run_job
from sparktrain.runtime.staging.store import ShardedRows, ShardLoader

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row


class FileStore:
    """A `PieceStore`. Each task leaves a file of pieces, and then their index."""

    schema = "slot int, report string"

    def __init__(self, cluster: Cluster) -> None:
        from pyspark import SparkFiles

        self._cluster = cluster
        # Under spark.local.dir, where Spark removes it if this process is killed.
        self._folder = Path(tempfile.mkdtemp("", "sparktrain-", SparkFiles.getRootDirectory()))
        self._reports: list[Row] | None = None
        self.open_writer = functools.partial(_FileWriter, self._folder)

    def fill(self, written: DataFrame) -> list[Row]:
        if self._reports is None:
            for path in self._folder.iterdir():  # of an attempt that failed
                path.unlink()
            self._reports = run_job(self._cluster, "reading the data", replanned(written).collect)
        return self._reports

    def share_out(self, layout: DataLayout) -> ShardedRows:
        frame = self._cluster.spark.range(layout.workers, numPartitions=layout.workers)
        read = functools.partial(_read_pieces, self._folder)
        return ShardedRows(frame, ShardLoader(layout, read, self._cluster.settings.memory))

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class _FileWriter:
    """A `PieceWriter`."""

    def __init__(self, folder: Path, task: int) -> None:
        self._path = folder / f"{task}.pieces"
        self._index = array.array("q")  # each piece's slot, start and length

    def add(self, slot: int, piece: Rows) -> None:
        with explained_spill(str(self._path.parent)), self._path.open("ab") as file:
            extent = file.tell(), sum(map(file.write, piece.to_bytes()))
        self._index.extend((slot, *extent))

    def finish(self, slot: int, report: str) -> Iterator[pa.RecordBatch]:
        try:
            with explained_spill(str(self._path.parent)):
                self._path.touch()
                self._path.with_suffix(".index").write_bytes(self._index)
        except StorageError as error:
            report = failure_report(error)
        yield pa.record_batch([pa.array([slot], pa.int32()), [report]], ["slot", "report"])


def _read_pieces(
    folder: Path, batches: Iterable[pa.RecordBatch], rank: int, layout: DataLayout
) -> Iterator[Piece]:
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    wanted = np.array([rank in ranks for ranks in layout.readers()])
    try:
        for path in folder.glob("*.index"):
            index = np.frombuffer(path.read_bytes(), np.int64).reshape(-1, 3)
            with path.with_suffix(".pieces").open("rb") as file:
                for slot, start, length in index[wanted[index[:, 0]]].tolist():
                    file.seek(start)
                    yield Piece(slot, memoryview(file.read(length)))
    except FileNotFoundError:
        raise RowsChangedError(f"The staged rows in {folder} were removed.") from None
