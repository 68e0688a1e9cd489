"""A DistBelief task, in whichever Python worker Spark hands it to."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.blas import blas_threads
from sparktrain.collective.group import alone
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Batch
from sparktrain.data.shards.blobs import BlockId, fetched_shards
from sparktrain.data.shards.layout import TRAINING, VALIDATION, DataLayout
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.objective.objective import OutputSignature, SplitBatchError
from sparktrain.pytorch.devices import release_memory
from sparktrain.pytorch.placement import replica_gpus
from sparktrain.runtime.outbox import scratch_space
from sparktrain.runtime.spark import tasks
from sparktrain.runtime.task import Task, TaskRunner
from sparktrain.strategies.build import build_cache
from sparktrain.strategies.distbelief.compression import MirroredState, overlay, wire_bytes
from sparktrain.strategies.distbelief.local_round import LocalRound, LocalRoundSpec, load
from sparktrain.strategies.distbelief.updates import WorkerUpdate
from sparktrain.worker.cache import Cache
from sparktrain.worker.feeder import Feeder
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.timing import Stopwatch


class RoundRequest(NamedTuple):
    """What the tasks of one job are asked to do."""

    number: int
    spec: LocalRoundSpec | None  # None asks for the totals of the validation rows
    signature: OutputSignature | None = None  # once a round has found them


@dataclass(kw_only=True)
class RoundTask:
    """A Python worker keeps this, and its Cache, until the fit ends or another job needs room."""

    spec: TrainingSpec
    replicas: int
    layout: DataLayout
    collator: Collator
    labels_checked: bool = False
    memory: int
    timeout: float
    uses_kernels: bool
    most_update_bytes: float = math.inf

    stays_loaded = True
    _loaded: tuple[Feeder, Cache] | None = None
    _gpus: list[Any] | None = None  # those that the loaded Cache is on

    def blocks(
        self, round_spec: LocalRoundSpec | None, signature: OutputSignature | None = None
    ) -> list[list[BlockId]]:
        """The blocks that each rank needs for a round."""
        if round_spec:
            return round_spec.blocks(self.layout)
        by_rank = [
            [BlockId(VALIDATION, rank, block) for block in range(share.blocks)]
            for rank, share in enumerate(self.layout.shares(VALIDATION))
        ]
        alone = self.spec.objective.couples_rows(signature)
        return [list(itertools.chain(*by_rank))] if alone else by_rank

    def __call__(self, blobs: Iterator[bytes], pickled: bytes, broadcasts: Any) -> list[None]:
        """Run as a Spark task, and add the update to the accumulator."""
        accumulator, request = pickle.loads(pickled)  # it came through Spark
        task = tasks.current_task(blobs, self.timeout)
        update = self.run(request, MirroredState(*broadcasts), task)
        if update.failure:  # the Cache may be spoiled, or in use by a thread that is stuck
            tasks.forget()
        accumulator.add([update])
        return []

    def run(self, request: RoundRequest, shared: MirroredState, task: Task) -> WorkerUpdate:
        """Take a round. This never raises, or Spark would run the task again."""
        update = WorkerUpdate(request.number, task.index)

        def work(task: Task) -> None:
            threads = task.resources.threads_per_replica(self.replicas)
            try:
                # A step checks for non-finite values itself.
                with blas_threads(threads), np.errstate(all="ignore"):
                    self._work(request, update, shared, task)
            except SplitBatchError:
                update.needs_whole_batches = True

        report = TaskRunner(work, self.timeout, must_advance=True).run(task)
        if report.failure:
            return WorkerUpdate(request.number, task.index, failure=report.failure)
        update.warnings = list(report.warnings)
        return update

    def _work(
        self, request: RoundRequest, update: WorkerUpdate, shared: MirroredState, task: Task
    ) -> None:
        library.require(self.uses_kernels)
        round_spec, stopwatch = request.spec, Stopwatch(update.rank)
        feeder, cache = self._load_once(shared, task.resources)
        update.devices = cache.devices
        wanted = self.blocks(round_spec, request.signature)[update.rank]
        space = scratch_space(self.memory, update.rank)
        shards = fetched_shards(task.batches, wanted, self.layout, space)
        start = overlay(layer.value for layer in shared.layers)
        if request.signature:
            cache.replicas.adopt(request.signature)

        def validation_batches(replica: int, replicas: int) -> Iterator[Batch]:
            for shard in shards.values():
                yield from feeder.validation_batches(shard, replica, replicas)

        if round_spec is None:
            load(cache, start)
            update.totals = cache.validate(validation_batches, task.tick)
        elif shards:
            local_round = LocalRound(cache, feeder, start, round_spec, self.layout, stopwatch)
            local_round.run(update, round_spec.batches(self.layout, shards), task.tick)
            update.signature = None if request.signature else cache.replicas.signature
            self._check_size(update)
        stopwatch.interlude("validation" if round_spec is None else "communication")
        update.times = stopwatch.take()

    def _load_once(self, shared: MirroredState, resources: Resources) -> tuple[Feeder, Cache]:
        """Reuse the last task's Cache, unless Spark has given this task other GPUs."""
        gpus = replica_gpus(self.spec, resources, self.replicas)
        if self._loaded and gpus != self._gpus:
            self._loaded[0].close()
            self._loaded[1].close()
            self._loaded = None
            release_memory()
        self._gpus = gpus
        self._loaded = self._loaded or self._load(shared, resources)
        return self._loaded

    def _load(self, shared: MirroredState, resources: Resources) -> tuple[Feeder, Cache]:
        row_format = self.layout.stats[TRAINING].row_format
        feeder = Feeder(
            self.spec, self.collator, row_format, replicas=self.replicas, cpus=resources.cpus
        )
        comm, labels = CommConfig(replicas=self.replicas), self.collator.columns.label_columns
        cache = build_cache(self.spec, comm, alone(), resources, labels, in_rounds=True)
        if shared.frozen:
            cache.untrained.load_frozen(overlay([shared.frozen.value]).fill)
        if self.labels_checked:
            cache.replicas.check_labels(())
        return feeder, cache

    def _check_size(self, update: WorkerUpdate) -> None:
        """Only a worker knows how many rows of a table it has touched."""
        nbytes = sum(map(wire_bytes, update.terms.values()))
        if self.spec.tables and nbytes > self.most_update_bytes:
            raise ConfigurationError(
                f"Rank {update.rank} touched so many rows that it would return "
                f"{nbytes / 2**20:.1f} MiB through Spark's results, which have room for "
                f"{self.most_update_bytes / 2**20:.1f} MiB per worker. Lower local_steps, raise "
                "spark.driver.memory and spark.driver.maxResultSize, or use RingAllReduce."
            )
