"""Launching one job whose tasks run together as ranks, and watching it until its end or failure.

It is a barrier job wherever Spark allows one. Under dynamic allocation, and without Spark, the
ranks are ordinary tasks, which wait for each other at the driver's listener, or at its relay.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import queue
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

from sparktrain.collective import Group
from sparktrain.collective.group import alone
from sparktrain.collective.rendezvous.join import LinkSettings, join
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import ClusterError
from sparktrain.runtime.base import Output, Partitions, Runtime
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.jobs import Job, JobWatch, frozen_error
from sparktrain.runtime.link.driver_client import Address, DriverClient
from sparktrain.runtime.link.linked_tasks import LinkedTasks, TaskState
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import DirectLink, SnapshotAssembler
from sparktrain.runtime.task import Task, TaskRunner, read_reports
from sparktrain.worker.timing import TimedSnapshot

OnEvent: TypeAlias = Callable[[TimedSnapshot | Message], None]

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_CAUSE_SECONDS = 3.0  # how long the first cause may trail its effects
_IN_VAIN_SECONDS = 5.0  # more than a task waits for the executor that it prefers
_NEWS_SECONDS = 5.0  # Connect tells of running tasks only every two seconds, and we look later
_WIND_DOWN_SECONDS = 0.5  # tasks that end by themselves free their slots sooner than killed ones
_LEAST_DIAL_SECONDS = 15.0  # a new Python worker imports before it dials
_REDIAL_SECONDS = 10.0  # also more than Spark takes to kill the copy of a task that has ended well


class ShortOfSlots(Exception):
    """The ranks did not all get a slot, so none has begun its work. It is no failure."""

    def __init__(self, *, has_waited: bool = True) -> None:
        self.has_waited = has_waited  # as long as executors may take to come


@dataclass(frozen=True, kw_only=True)
class RankJob:
    """Runs `work` on `workers` ranks at once.

    Attributes:
        partitions: One for each rank, if the ranks have any input.
        linked: Whether the workers dial the driver, to meet there and to report as they go.
        must_advance: Whether `work` calls `Task.tick`, and so can be told from a hang.
        may_shrink: Whether the caller would go on with fewer ranks rather than stay queued.
        unlinked_seconds: How long a job with no link may run.
        assembler: Serves and takes in snapshots. With no link, or with a relay, they are the
            ranks' results.
        claims: Run in each task, it gives the ranks whose rows that executor has kept. The tasks
            then take those ranks, and not their partitions' numbers.
        output: Where Spark is to write the rows that the ranks leave in `Task.output`.
        recalls: Asked now and then while all ranks work, with the job and the number of its
            speculated tasks. Once it says so, the ranks end their round.
    """

    runtime: Runtime
    partitions: Partitions | None = None
    workers: int
    description: str
    work: Callable[[Task, Group], Any]
    linked: bool
    must_advance: bool = False
    may_shrink: bool = False
    unlinked_seconds: float = math.inf
    assembler: SnapshotAssembler | None = None
    claims: Callable[[], list[int]] | None = None
    output: Output | None = None
    recalls: Callable[[Job[Any], int], bool] = lambda job, copies: False

    def run(self, on_event: OnEvent = lambda event: None) -> list[Any]:
        """Return the ranks' results. `on_event` gets their progress and snapshots meanwhile."""
        runtime, settings, partitions = self.runtime, self.runtime.settings, self.partitions
        with runtime.rank_in_driver(self.workers) as task:
            if task:
                task.link = DirectLink(self.assembler, on_event) if self.assembler else None
                with alone() as group:
                    return [self.work(task, group)]

        partitions = runtime.empty_partitions(self.workers) if partitions is None else partitions
        credentials = Credentials.create(encrypted=settings.encryption)
        with contextlib.ExitStack() as stack:
            server = None
            if self.linked:
                patience = min(settings.slot_timeout, settings.links.timeout)
                server = runtime.serve(
                    credentials, ranks=self.workers, assembler=self.assembler, patience=patience
                )
                stack.enter_context(server)
            rank = _Rank(
                work=self.work,
                workers=self.workers,
                credentials=credentials,
                settings=settings.links,
                driver=server.address if server else None,
                is_relayed=runtime.platform.has_relay,
                claims=self.claims,
            )
            runner = TaskRunner(rank, settings.links.timeout, self.must_advance, is_rank=True)
            wake = server.wake if server else None
            job = runtime.start(partitions, runner, self.description, None, wake, self.output)
            stack.enter_context(job)
            allowance = 0.0 if self.linked else self.unlinked_seconds
            watch = runtime.watch(job, slots=self.workers, allowance=allowance)
            if server:
                _Follower(self, server, watch).follow(on_event)
            reports = watch.wait(lambda: _check_not_refused(self, watch))
        if self.assembler and (runtime.platform.has_relay or not self.linked):
            for report in reports:
                is_snapshot = isinstance(report.result, bytes)
                if is_snapshot and (snapshot := self.assembler.add(report.result)):
                    on_event(snapshot)
        return read_reports(reports)


@dataclass(frozen=True, kw_only=True)
class _Rank:
    """The work of a rank's task: meet the others, at the driver or else through Spark."""

    work: Callable[[Task, Group], Any]
    workers: int
    credentials: Credentials
    settings: LinkSettings
    driver: Address | None
    is_relayed: bool
    claims: Callable[[], list[int]] | None

    def __call__(self, task: Task) -> Any:
        credentials, settings = self.credentials, self.settings
        host, all_gather = task.barrier or ("", lambda text: [text])

        def swap(topic: str, info: Message) -> list[Message]:
            info = info | {"rank": task.index}
            if self.driver:
                infos = link.swap(topic, info)
            else:
                infos = list(map(json.loads, all_gather(json.dumps(info))))
            return sorted(infos, key=lambda one: one["rank"])

        if self.driver:
            link = DriverClient(
                self.driver, credentials, task.index, task.attempt, settings.timeout
            )
            link.connect()
            task.link, task.is_relayed, host = link, self.is_relayed, host or link.host
        if self.claims:
            claims = [one["claims"] for one in swap("claims", {"claims": self.claims()})]
            task.index = assign_ranks(claims)[task.index]
        meet = functools.partial(swap, "peers")
        with join(task.index, self.workers, host, credentials, settings, meet) as task.group:
            result = self.work(task, task.group)
        task.group = None  # it is closed, and ticks must not reach it
        return result


def assign_ranks(claims: Sequence[Sequence[int]]) -> list[int]:
    """Give each task a rank that it claims, where one is left, and the others to the rest."""
    free = list(range(len(claims)))
    ranks: dict[int, int] = {}
    for task in sorted(free, key=lambda task: len(claims[task])):
        if claimed := [rank for rank in claims[task] if rank in free]:
            ranks[task] = task if task in claimed else claimed[0]
            free.remove(ranks[task])
    return [ranks[task] if task in ranks else free.pop(0) for task in range(len(claims))]


class _Follower:
    """Follows a linked job: first while its ranks gather, and then by their heartbeats."""

    def __init__(self, spec: RankJob, server: LinkedTasks, watch: JobWatch[Any]) -> None:
        self._spec, self._server, self._job, self._watch = spec, server, watch.job, watch
        self._settings = spec.runtime.settings
        self._looked_at = time.monotonic()
        self._short_since: float | None = None
        self._awaited_since: float | None = None

    def follow(self, on_event: OnEvent) -> None:
        server, job = self._server, self._job
        failures: list[Failure] = []
        give_up_at = math.inf
        while not (job.done() and server.is_drained()) and time.monotonic() < give_up_at:
            try:
                event = server.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                event = None
            if isinstance(event, Failure):
                failures.append(event)
                grace = _WIND_DOWN_SECONDS if event.is_cause else _CAUSE_SECONDS
                give_up_at = min(give_up_at, time.monotonic() + grace)
            elif event is not None:
                on_event(event)
                if isinstance(event, TimedSnapshot):
                    server.snapshot_taken()
            # What has arrived comes first, since it may say why a rank has gone.
            if server.events.empty() and not (failures or job.done()):
                self._look()
        if causes := [failure for failure in failures if failure.is_cause]:
            raise causes[0].to_error()
        if failures:
            if job.done():
                job.result()  # the runtime knows best why a worker vanished
            raise failures[0].to_error()

    def _look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        links = dict(self._server.tasks)
        for rank, link in links.items():
            self._check_rank(f"Rank {rank} ({link.host})", link, now)
        has_gathered = len(links) == self._spec.workers
        if has_gathered and not all(link.is_finished for link in links.values()):
            self._watch.deadlines.saw_work(now)
            copies = self._server.count_copies()
            if not self._server.recalled and self._spec.recalls(self._job, copies):
                self._server.recalled = True
            return
        self._watch.check()
        if not has_gathered:
            self._check_gathering(len(links), now)
            self._check_absent(links.keys(), now)

    def _check_rank(self, name: str, link: TaskState, now: float) -> None:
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
            raise frozen_error(name, limit)

    def _check_gathering(self, arrived: int, now: float) -> None:
        spec, runtime, activity = self._spec, self._spec.runtime, self._watch.activity
        _check_not_refused(spec, self._watch)
        holds_some = arrived > 0 and runtime.platform.allocates_dynamically
        is_queued = activity is None or activity.is_queued
        has_all = activity is not None and activity.running >= spec.workers
        if has_all or not (holds_some or (is_queued and spec.may_shrink)):
            self._short_since = None
            return
        self._short_since = self._short_since or now
        waited = now - self._short_since - (_NEWS_SECONDS if runtime.platform.has_relay else 0)
        if waited > self._settings.slot_timeout:
            raise ShortOfSlots
        # Spark asks for executors for only a share of the ranks, and so needs standbys again.
        is_unasked = waited > _IN_VAIN_SECONDS and runtime.allocation_ratio() < 1
        if is_unasked and (runtime.slots() or 0) < spec.workers:
            raise ShortOfSlots(has_waited=False)

    def _check_absent(self, arrived: Set[int], now: float) -> None:
        """Raise if a rank has a slot but never dials. No slot may be free for a search."""
        activity, workers = self._watch.activity, self._spec.workers
        limit = max(self._settings.links.timeout, _LEAST_DIAL_SECONDS)
        if not (arrived and activity and activity.running >= workers):
            self._awaited_since = None
        elif self._awaited_since is None:
            self._awaited_since = now
        elif now - self._awaited_since > limit:
            raise frozen_error(f"Rank {min(set(range(workers)) - arrived)}", limit)


def _check_not_refused(spec: RankJob, watch: JobWatch[Any]) -> None:
    """Raise if the cluster has become too small. Spark would go on trying for ten minutes."""
    runtime = spec.runtime
    if not runtime.platform.has_barrier or (watch.activity and watch.activity.running):
        return
    if (slots := runtime.slots()) is not None and slots < spec.workers:
        raise ShortOfSlots
