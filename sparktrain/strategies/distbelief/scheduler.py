"""DistBelief's rounds as Spark jobs: launching them, and judging when one has ended."""

from __future__ import annotations

import contextlib
import logging
import math
import pickle
import threading
import time
from dataclasses import dataclass
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.errors import CollectiveMismatchError
from sparktrain.objective.objective import OutputSignature
from sparktrain.runtime.jobs import JobWatch
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.strategies.distbelief.block_store import BlockStore
from sparktrain.strategies.distbelief.compression import Layer, MirroredState
from sparktrain.strategies.distbelief.local_round import LocalRoundSpec
from sparktrain.strategies.distbelief.task import RoundRequest, RoundTask
from sparktrain.strategies.distbelief.updates import RoundSum, RoundUpdates, UpdateDelivery
from sparktrain.strategies.stragglers import Deadline
from sparktrain.worker.timing import PhaseTimes

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RELEASE_SECONDS = 3.0
# Cancelling kills the task's Python worker, and a cold one would look like a straggler too.
_ABANDONED_SECONDS = 15.0


@dataclass(eq=False)
class RoundJob:
    """One round's Spark job."""

    spec: LocalRoundSpec | None
    total: RoundSum
    layers: list[Layer]
    watch: JobWatch[Any]


class SparkRoundScheduler:
    """Runs the rounds of one attempt. They share an accumulator, since Spark never frees one."""

    def __init__(self, runtime: SparkRuntime, store: BlockStore, task: RoundTask) -> None:
        self._runtime = runtime
        self._store, self._task = store, task
        self._news = threading.Event()
        self._updates = RoundUpdates(self._news.set)
        spark_context: Any = self._runtime.spark.sparkContext
        self._accumulator = spark_context.accumulator(self._updates, UpdateDelivery())
        self._resources = contextlib.ExitStack()
        self._shipped = self._resources.enter_context(runtime.shipped(task))
        self._heartbeats = self._resources.enter_context(runtime.hear_heartbeats())
        self._jobs: dict[int, RoundJob] = {}
        self._broadcasts: dict[Layer, Any] = {}
        self._resources.callback(self._destroy_broadcasts, everything=True)
        self._times: list[PhaseTimes] = []
        self._slowest_seconds = 0.0

    def launch(
        self,
        spec: LocalRoundSpec | None,
        mirrored: MirroredState,
        signature: OutputSignature | None,
    ) -> RoundSum:
        """Start a round, whose sum fills as updates arrive. One with no spec only validates."""
        blocks = self._task.blocks(spec, signature)
        # A plain tuple, since the closure is read before the task has made sure of our code.
        frozen = mirrored.frozen and self._broadcast(mirrored.frozen)
        shared = list(map(self._broadcast, mirrored.layers)), frozen
        partitions = self._store.regroup(blocks)
        total = self._updates.open(len(blocks))
        # As bytes, these are read only once the task has made sure of its sparktrain.
        pickled = pickle.dumps((self._accumulator, RoundRequest(total.number, spec, signature)))
        shipped = self._shipped  # the closure must not hold `self`
        rdd = partitions.mapPartitions(lambda blobs: shipped(blobs, pickled, shared))
        what = "a DistBelief round " + (f"from step {spec.step}" if spec else "of validation")
        job = self._runtime.submit(what, rdd.collect, self._heartbeats.address, self._news.set)
        job.resources.callback(self._updates.close, total)
        watch = self._runtime.watch(job, self._heartbeats, allowance=self._allowance(spec))
        self._jobs[total.number] = RoundJob(spec, total, mirrored.layers, watch)
        return total

    def prepare(self, spec: LocalRoundSpec) -> None:
        """Get ready for the next round, while the driver would be idle."""
        self._store.regroup(self._task.blocks(spec))

    def has_ended(self, total: RoundSum, deadline: Deadline) -> bool:
        """Return whether the sum is final, or raise the round's failure."""
        if total.ended < math.inf:
            return True
        job = self._jobs[total.number]
        done = job.watch.job.done()
        if total.error:
            raise total.error
        if done:
            job.watch.job.result()
        elif not self._may_abandon(job, deadline):
            job.watch.check()
            return False

        self._updates.close(total)
        if total.error:
            raise total.error
        if done and total.missing:
            raise CollectiveMismatchError(
                f"Rank {total.missing[0]} finished, but its update never reached the driver. An "
                "accumulator that raised in addInPlace breaks all later ones: restart Spark."
            )
        if total.missing:
            logger.info("Round %d goes without ranks %s.", total.number, total.missing)
        self._record_times(total)
        self._release_finished()
        return True

    def wait(self) -> None:
        self._news.wait(_POLL_SECONDS)
        self._news.clear()
        self._release_finished()

    def take_times(self) -> list[PhaseTimes]:
        times, self._times = self._times, []
        return times

    def close(self) -> None:
        with self._resources:
            for job in self._jobs.values():
                self._resources.push(job.watch.job)
            self._jobs.clear()

    def release_caches(self) -> None:
        """Spark takes idle Python workers in turn, so a task for each slot reaches them all."""

        def release(_: object) -> list[None]:  # travels by value, and imports nothing of ours
            import sys

            if tasks := sys.modules.get("sparktrain.runtime.spark.tasks"):
                tasks.forget()
            return []

        # The session may be gone, and that error came first.
        with swallowed(logger, "releasing the workers' Caches", Exception):
            context = self._runtime.spark.sparkContext
            slots = self._runtime.slots() or 1
            action = context.parallelize(range(0), slots).mapPartitions(release).collect
            with self._runtime.submit("releasing the workers' Caches", action) as job:
                job.done(_RELEASE_SECONDS)

    def _record_times(self, total: RoundSum) -> None:
        seconds = total.ended - total.began
        self._slowest_seconds = max(self._slowest_seconds, seconds)
        busiest = max((times.total for times in total.times), default=0)
        for times in total.times:
            times.fill_round(time.time() - seconds, seconds, busiest)
        self._times += total.times

    def _release_finished(self) -> None:
        for number, job in list(self._jobs.items()):
            since_end = time.monotonic() - job.total.ended
            if since_end >= 0 and (job.watch.job.done() or since_end > _ABANDONED_SECONDS):
                self._jobs.pop(number).watch.job.cancel()
        self._destroy_broadcasts()

    def _broadcast(self, layer: Layer) -> Any:
        if layer not in self._broadcasts:
            self._broadcasts[layer] = self._runtime.spark.sparkContext.broadcast(layer.arrays)
        return self._broadcasts[layer]

    def _destroy_broadcasts(self, *, everything: bool = False) -> None:
        in_use = {layer for job in self._jobs.values() for layer in job.layers}
        for layer in list(self._broadcasts):
            if everything or (layer.retired and layer not in in_use):
                self._broadcasts.pop(layer).destroy()

    def _may_abandon(self, job: RoundJob, deadline: Deadline) -> bool:
        """Whether the few tasks left have had time enough to give up by themselves."""
        total = job.total
        if not (job.spec and total.arrivals and total.missing):
            return False
        if not deadline.tolerates(total.late, total.workers):
            return False
        # A task may have started only when the last one to arrive gave up its slot.
        overhead = max(total.arrivals[0] - total.began - min(total.seconds.values()), 0)
        return time.monotonic() > total.arrivals[-1] + job.spec.patience + overhead

    def _allowance(self, spec: LocalRoundSpec | None) -> float:
        """The seconds that a healthy round may take, for tasks that can't send heartbeats."""
        steps = spec.steps if spec else self._task.layout.plan.steps
        return 10 * self._slowest_seconds or steps * self._runtime.settings.links.timeout
