"""The life of one rank's task: meet the others, do the work, and report how it ended."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparktrain._util.blas import blas_threads
from sparktrain._util.logging import swallowed
from sparktrain.collective import Group
from sparktrain.collective.rendezvous.addresses import host_of
from sparktrain.collective.rendezvous.join import LinkSettings, PeerInfo, join
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import DivergenceError
from sparktrain.pytorch.devices import release_memory
from sparktrain.runtime.failures import TAG, DriverLinkError, Failure, InputLostError
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.resources import resources_of
from sparktrain.runtime.spark.frames.dataframes import blob_array
from sparktrain.runtime.watchdog import Watchdog
from sparktrain.worker.resources import Resources

logger = logging.getLogger(__name__)

RESULT_SCHEMA = "rank int, result binary, failure string"
_CAUSE_FIRST_SECONDS = 2.0


class Worker:
    """What the work of a `RankJob` is given."""

    group: Group

    def __init__(
        self, batches: Iterable[pa.RecordBatch], resources: Resources, watchdog: Watchdog
    ) -> None:
        self.batches, self.resources, self.watchdog = batches, resources, watchdog
        self.client: DriverClient | None = None
        self.result = b""  # goes to the driver through Spark
        self._ticking = threading.Lock()

    def tick(self) -> None:
        """Show that the work is advancing, so that nobody takes it for a hang."""
        self.watchdog.tick()
        with self._ticking:
            self.group.engine.mesh.keep_alive()

    def is_waiting(self) -> bool:
        """Whether it is in a wait that has its own deadline."""
        with_peers = not hasattr(self, "group") or self.group.engine.mesh.busy  # or meeting them
        return with_peers or bool(self.client and self.client.in_use.locked())


@dataclass(frozen=True, kw_only=True)
class RankTask:
    """The function that Spark runs on each partition. It yields one row of `RESULT_SCHEMA`."""

    work: Callable[[Worker], None]
    workers: int
    is_barrier: bool  # if not, it has a `driver`
    credentials: Credentials
    settings: LinkSettings
    driver: tuple[str, int] | None
    must_advance: bool
    tag: str = TAG  # the driver's

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import BarrierTaskContext, TaskContext

        context: Any = (BarrierTaskContext if self.is_barrier else TaskContext).get()
        rank = context.partitionId()
        watchdog = Watchdog(rank, self.settings.timeout)
        worker = Worker(_from_spark(batches, rank), resources_of(context), watchdog)
        failure = None
        try:
            self._run(context, rank, worker)
        except (Exception, SystemExit) as error:
            failure = Failure.of(error, rank)
            logger.info("Rank %d failed: %s", rank, failure.message)
            # All ranks diverge together, so the job can end in peace, with its last snapshot.
            if not _reported(worker, failure) and not isinstance(error, DivergenceError):
                # Spark tells only of the first task to raise, which should be the cause.
                time.sleep(0 if failure.is_cause else _CAUSE_FIRST_SECONDS)
                raise failure.to_exception(self.tag) from None
        finally:
            if worker.client:
                worker.client.close()
        release_memory()  # only now is no traceback holding the work's tensors
        columns = [
            pa.array([rank], pa.int32()),
            blob_array([worker.result]),
            pa.array([failure.encode() if failure else ""]),
        ]
        yield pa.record_batch(columns, ["rank", "result", "failure"])

    def _run(self, context: Any, rank: int, worker: Worker) -> None:
        if self.driver:
            worker.client = DriverClient(
                self.driver, self.credentials, rank, context.taskAttemptId(), self.settings.timeout
            )
        if worker.client and not self.is_barrier:
            host = worker.client.host
        else:
            host = host_of(context.getTaskInfos()[rank].address)

        def swap_infos(info: PeerInfo) -> list[PeerInfo]:
            if worker.client:
                return worker.client.meet(info)
            peers = map(json.loads, context.allGather(json.dumps(info | {"rank": rank})))
            return sorted(peers, key=lambda one: one["rank"])

        with self._watched(worker), blas_threads(worker.resources.cpus):
            worker.group = join(
                rank, self.workers, host, self.credentials, self.settings, swap_infos
            )
            with worker.group:
                self.work(worker)
        if worker.client:
            with swallowed(logger, "telling the driver of the end", DriverLinkError):
                worker.client.ask("done")

    @contextlib.contextmanager
    def _watched(self, worker: Worker) -> Iterator[None]:
        ended, working = threading.Event(), threading.current_thread()

        def beat() -> None:
            if worker.is_waiting() or not self.must_advance:
                worker.watchdog.tick()
            if worker.client and not worker.client.in_use.locked():
                with swallowed(logger, "sending a heartbeat", DriverLinkError):
                    worker.client.ask("alive")

        def watch() -> None:
            if failure := worker.watchdog.watch(working, ended, beat):
                _give_up(worker, failure)

        watcher = threading.Thread(target=watch, name="sparktrain-watchdog", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


def _from_spark(batches: Iterable[pa.RecordBatch], rank: int) -> Iterator[pa.RecordBatch]:
    """A Python worker outlives its executor, or a failed fetch, and must not blame the user."""
    try:
        yield from batches
    except (EOFError, OSError, pa.ArrowInvalid) as error:
        raise InputLostError(f"Spark stopped sending rank {rank} its rows: {error!r}") from None


def _give_up(worker: Worker, failure: Failure) -> None:
    """Python can't stop a thread, so say where it is stuck and end the process."""
    print(failure.message, file=sys.stderr, flush=True)
    _reported(worker, failure)
    time.sleep(2 * _CAUSE_FIRST_SECONDS)  # with no link, the ranks that waited name this one
    os._exit(1)


def _reported(worker: Worker, failure: Failure) -> bool:
    if worker.client is None:
        return False
    with swallowed(logger, "telling the driver of a failure", DriverLinkError):
        worker.client.ask("failure", failure=failure.encode())
        return True
    return False
