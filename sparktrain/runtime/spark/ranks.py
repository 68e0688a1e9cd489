"""Launching one job whose tasks run together as ranks, and watching it until its end or failure.

It is a barrier job wherever Spark allows one. Under dynamic allocation the ranks are ordinary
tasks, which wait for each other at the driver's listener.
"""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections.abc import Callable, Generator, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import ClusterError, SparkTrainError
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.link.driver_server import DriverServer, RankLink
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.rank_task import RESULT_SCHEMA, RankTask, Worker
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import SparkJob
from sparktrain.runtime.spark.waiting import JobWatch, frozen
from sparktrain.worker.timing import TimedSnapshot

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_CAUSE_SECONDS = 3.0  # how long the first cause may trail its effects
_WIND_DOWN_SECONDS = 0.5  # tasks that end by themselves free their slots sooner than killed ones
_LEAST_DIAL_SECONDS = 15.0  # a new Python worker imports before it dials
_REDIAL_SECONDS = 10.0  # also more than Spark takes to kill the copy of a task that has ended well


class ShortOfSlots(Exception):
    """The ranks did not all get a slot, so none has begun its work. It is no failure."""


@dataclass(frozen=True)
class RankResults:
    """How a job ended: each rank's result, and a failure that all of them stopped for."""

    results: list[bytes]
    error: SparkTrainError | None


@dataclass(frozen=True, kw_only=True)
class RankJob:
    """Runs `work` on each partition of `frame`, all at once.

    Attributes:
        linked: Whether the workers dial the driver, to meet there and to report as they go.
        must_advance: Whether `work` calls `Worker.tick`, and so can be told from a hang.
        may_shrink: Whether the caller would go on with fewer ranks rather than stay queued.
        unlinked_seconds: How long a job with no link may run.
        assembler: Serves and takes in snapshots over the link.
        recalls: Asked now and then while all ranks work, with the job and the number of its
            speculated tasks. Once it says so, the ranks end their round.
    """

    cluster: Cluster
    frame: DataFrame
    workers: int
    description: str
    work: Callable[[Worker], None]
    linked: bool
    must_advance: bool = False
    may_shrink: bool = False
    unlinked_seconds: float = math.inf
    assembler: SnapshotAssembler | None = None
    recalls: Callable[[SparkJob[Any], int], bool] = lambda job, copies: False

    def events(self) -> Generator[TimedSnapshot | Message | RankResults, None, None]:
        """Run the job, yielding what the workers send and, last, its result."""
        cluster, settings = self.cluster, self.cluster.settings
        credentials = Credentials.create(encrypted=settings.encryption)
        is_barrier = not cluster.allocates_dynamically
        with contextlib.ExitStack() as stack:
            server, address = None, None
            if self.linked:
                listening, address = cluster.listen()
                patience = min(settings.slot_timeout, settings.links.timeout)
                server = DriverServer(
                    listening, self.workers, credentials, self.assembler, patience
                )
                stack.callback(server.close)
            work = RankTask(
                work=self.work,
                workers=self.workers,
                is_barrier=is_barrier,
                credentials=credentials,
                settings=settings.links,
                driver=address,
                must_advance=self.must_advance,
            )
            task = stack.enter_context(shipping.task(cluster, work))
            # Not on the job's thread: Spark attaches the broadcasts that this thread has pickled.
            action = self.frame.mapInArrow(task, RESULT_SCHEMA, barrier=is_barrier).collect
            on_done = server.wake if server else None
            job = stack.enter_context(SparkJob(cluster, self.description, action, on_done))
            allowance = 0.0 if server else self.unlinked_seconds
            watch = JobWatch(cluster, job, slots=self.workers, allowance=allowance)
            if server:
                yield from _Follower(self, server, job, watch).events()
            else:
                watch.wait(lambda: _check_not_refused(self, watch))
            rows = sorted(job.result())
        failures = (Failure.find(row.failure) for row in rows)
        error = next((failure.to_error() for failure in failures if failure), None)
        yield RankResults([bytes(row.result) for row in rows], error)


class _Follower:
    """Follows a linked job: first while its ranks gather, and then by their heartbeats."""

    def __init__(
        self, spec: RankJob, server: DriverServer, job: SparkJob[Any], watch: JobWatch
    ) -> None:
        self._spec, self._server, self._job, self._watch = spec, server, job, watch
        self._cluster, self._settings = spec.cluster, spec.cluster.settings
        self._looked_at = time.monotonic()
        self._short_since: float | None = None
        self._awaited_since: float | None = None

    def events(self) -> Generator[TimedSnapshot | Message, None, None]:
        server, job = self._server, self._job
        failures: list[Failure] = []
        give_up_at = math.inf
        while not (job.done() and server.events.empty()) and time.monotonic() < give_up_at:
            try:
                event = server.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                event = None
            if isinstance(event, Failure):
                failures.append(event)
                grace = _WIND_DOWN_SECONDS if event.is_cause else _CAUSE_SECONDS
                give_up_at = min(give_up_at, time.monotonic() + grace)
            elif event is not None:
                yield event
                if isinstance(event, TimedSnapshot):
                    server.snapshot_taken()
            # What has arrived comes first, since it may say why a rank has gone.
            if server.events.empty() and not (failures or job.done()):
                self._look()
        if causes := [failure for failure in failures if failure.is_cause]:
            raise causes[0].to_error()
        if failures:
            if job.done():
                job.result()  # Spark knows best why a worker vanished
            raise failures[0].to_error()

    def _look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        links = dict(self._server.ranks)
        for rank, link in links.items():
            self._check_rank(f"Rank {rank} ({link.host})", link, now)
        has_gathered = len(links) == self._spec.workers
        if has_gathered and not all(link.is_finished for link in links.values()):
            self._watch.deadlines.saw_work(now)
            if not self._server.recalled and self._spec.recalls(
                self._job, len(self._server.copies)
            ):
                self._server.recalled = True
            return
        self._watch.check()
        if not has_gathered:
            self._check_gathering(len(links), now)
            self._check_absent(links.keys(), now)

    def _check_rank(self, name: str, link: RankLink, now: float) -> None:
        if link.dropped_at is not None:
            # Spark fails a barrier job that loses a task, but would only retry an ordinary one.
            copied = -math.inf if link.copied_at is None else link.copied_at - link.dropped_at
            if link.is_finished:
                is_lost = copied > _REDIAL_SECONDS
            else:
                is_lost = copied > 0 or now - link.dropped_at > _REDIAL_SECONDS
            if is_lost:
                raise ClusterError(f"Spark lost a worker: {name} is gone.")
        # Later than the workers' own deadlines, whose errors say more.
        limit = self._settings.links.timeout + 2 * _CAUSE_SECONDS
        if not link.is_finished and now - link.heard_at > limit:
            raise frozen(name, limit)

    def _check_gathering(self, arrived: int, now: float) -> None:
        spec, activity = self._spec, self._watch.activity
        _check_not_refused(spec, self._watch)
        holds_some = arrived > 0 and self._cluster.allocates_dynamically
        is_queued = activity is None or activity.is_queued
        has_all = activity is not None and activity.running >= spec.workers
        if has_all or not (holds_some or (is_queued and spec.may_shrink)):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        elif now - self._short_since > self._settings.slot_timeout:
            raise ShortOfSlots

    def _check_absent(self, arrived: Set[int], now: float) -> None:
        """The ranks may hold every slot, and then no search can find a worker that froze idle."""
        activity, workers = self._watch.activity, self._spec.workers
        limit = max(self._settings.links.timeout, _LEAST_DIAL_SECONDS)
        if not (arrived and activity and activity.running >= workers):
            self._awaited_since = None
        elif self._awaited_since is None:
            self._awaited_since = now
        elif now - self._awaited_since > limit:
            raise frozen(f"Rank {min(set(range(workers)) - arrived)}", limit)


def _check_not_refused(spec: RankJob, watch: JobWatch) -> None:
    """Spark would offer a barrier job to a cluster that has become too small for ten minutes."""
    cluster = spec.cluster
    if cluster.allocates_dynamically or (watch.activity and watch.activity.running):
        return
    if (slots := cluster.slots()) is not None and slots < spec.workers:
        raise ShortOfSlots
