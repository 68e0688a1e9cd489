"""The staged rows, shuffled once more so that each block is a partition of its own.

A round's job then reads only the blocks that it draws from, however many there are. Spark
caches them, and makes lost ones again.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.data.collate import Collator
from sparktrain.data.shards.blobs import BlockId, encode_blocks
from sparktrain.data.shards.shard import Shard
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.binding import bind
from sparktrain.nn.module import Context
from sparktrain.objective.scorer import Scorer
from sparktrain.pytorch.module import torch_modules
from sparktrain.runtime.spark.frames.batches import persist
from sparktrain.runtime.spark.frames.dataframes import blob_array, partition_keys
from sparktrain.runtime.spark.jvm import CachedBlobs
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.store import ShardedRows, ShardLoader
from sparktrain.runtime.task import Task, read_reports

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

_REPORTS, _NOTHING, _FIRST_BLOCK = range(3)  # partitions
_SCHEMA = pa.schema([("key", pa.int32()), ("blob", pa.binary())])


class BlockStore:
    """Runs the job that cuts the blocks. Closing `resources` frees them.

    Attributes:
        labels_checked: Whether that job has checked all labels against the network's outputs.
    """

    def __init__(
        self,
        runtime: SparkRuntime,
        spec: TrainingSpec,
        data: ShardedRows,
        collator: Collator,
        resources: contextlib.ExitStack,
    ) -> None:
        self._latest: tuple[Any, Any] = None, None
        layout = data.layout
        self._firsts: dict[tuple[int, int], int] = {}  # the partition of each shard's first block
        partitions = _FIRST_BLOCK
        for part in range(len(layout.stats)):
            for rank, share in enumerate(layout.shares(part)):
                self._firsts[part, rank] = partitions
                partitions += share.blocks
        # A torch module sees no batch but those of the fit, and collate may make the labels.
        self.labels_checked = not (torch_modules(spec.root) or collator.function)
        cutter = _Cutter(
            spec=spec,
            load=data.load,
            firsts=self._firsts,
            partitions=partitions,
            collator=collator if self.labels_checked else None,
        )
        cut = resources.enter_context(runtime.lazy_map(data.frame, cutter, _SCHEMA))
        key = f"coalesce(key, {partition_keys(partitions)[_REPORTS]}) AS key"
        blobs = cut.selectExpr(key, "coalesce(blob, report) AS blob").repartition(partitions, "key")

        def fill() -> list[bytes]:
            cached = runtime.jvm.cache_blobs(blobs.select("blob"))
            self._blobs: CachedBlobs | _CachedFrame
            self._blobs = cached or _CachedFrame(runtime, blobs, partitions)
            resources.callback(self._blobs.close)
            self._blobs.fill()
            return self._blobs.regroup([[_REPORTS]]).collect()

        read_reports(runtime.run("cutting blocks", fill))

    def regroup(self, groups: Iterable[Sequence[BlockId]]) -> RDD[bytes]:
        """An RDD with the encoded blocks of each group as one partition. The latest is kept."""
        numbers = [
            [self._firsts[one.part, one.rank] + one.block for one in group] for group in groups
        ]
        if numbers != self._latest[0]:
            filled = [group or [_NOTHING] for group in numbers]
            self._latest = numbers, self._blobs.regroup(filled)
        return self._latest[1]


class _CachedFrame:
    """`CachedBlobs` by Spark's public calls alone. Each task then reads through all the blocks."""

    def __init__(self, runtime: SparkRuntime, keyed: DataFrame, partitions: int) -> None:
        self._context, self._keys = runtime.spark.sparkContext, partition_keys(partitions)
        self._cache = contextlib.ExitStack()
        self._frame = persist(runtime, keyed, 1, self._cache).frame

    def fill(self) -> None:
        self._frame.count()

    def regroup(self, groups: Sequence[Sequence[int]]) -> RDD[bytes]:
        parts = []
        for group in groups:
            kept = self._frame.where(self._frame["key"].isin([self._keys[at] for at in group]))
            parts.append(kept.select("blob").coalesce(1).rdd)
        return self._context.union(parts).map(operator.itemgetter(0)).map(bytes)

    def close(self) -> None:
        self._cache.close()


@dataclass(frozen=True, kw_only=True)
class _Cutter:
    """Checks a shard against the network, and sends each of its blocks to its own partition."""

    spec: TrainingSpec
    load: ShardLoader
    firsts: dict[tuple[int, int], int]
    partitions: int
    collator: Collator | None  # if the labels are to be checked

    def __call__(self, task: Task) -> None:
        shards = self.load(task.batches, task.index, task.tick)
        if self.collator:
            check_labels(self.spec, self.collator, shards)
        task.output = self._keyed_blocks(task.index, shards)

    def _keyed_blocks(self, rank: int, shards: list[Shard]) -> Iterator[pa.RecordBatch]:
        keys = partition_keys(self.partitions)
        for block, blob in encode_blocks(rank, shards):
            key = keys[self.firsts[block.part, rank] + block.block]
            yield pa.record_batch([pa.array([key], pa.int32()), blob_array([blob])], schema=_SCHEMA)


def check_labels(spec: TrainingSpec, collator: Collator, shards: Sequence[Shard]) -> None:
    """Try a built-in network on a few rows, and check all labels against its outputs."""
    if (rows := next((rows for shard in shards for rows in shard), None)) is None:
        return
    batch = collator(rows.take(np.arange(min(len(rows), 2))).batch(), ())
    values = {name: np.zeros(one.shape, spec.dtype) for name, one in spec.parameters.items()}
    values |= {name: one.first_value(spec.dtype) for name, one in spec.buffers.items()}
    network = bind(spec.root, Context(spec.dtype), values)
    scorer = Scorer(spec.objective, network, collator.columns.label_columns)
    with np.errstate(all="ignore"):
        signature = scorer.infer_signature(scorer.forward(batch), batch)
    for shard in shards:
        for rows in shard:
            scorer.check(collator.numbered(rows.labels()), signature.judged_shapes)
