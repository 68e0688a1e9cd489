"""`SparkRuntime`: the runtime on a session of Spark, classic or Connect."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import pyarrow as pa

from sparktrain._util.logging import PACKAGE_LOGGER, swallowed
from sparktrain.collective.rendezvous import addresses
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.runtime.base import Output, Places, Runtime
from sparktrain.runtime.failures import TAG, DriverLinkError, SparkDiedError
from sparktrain.runtime.link.driver_client import HEARTBEAT_CREDENTIALS, Address
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.link.linked_tasks import LinkedTasks
from sparktrain.runtime.link.relay import Relay
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.pickling import serialize
from sparktrain.runtime.settings import Settings, parse_bytes
from sparktrain.runtime.spark import connect, shipping, tasks
from sparktrain.runtime.spark.capacity import Capacity, Count
from sparktrain.runtime.spark.conf import conf_in_force, find_platform, is_recovering
from sparktrain.runtime.spark.jobs import SparkJob, own_interrupts
from sparktrain.runtime.spark.jvm import Jvm
from sparktrain.runtime.spark.shared_files import sharing_weights
from sparktrain.runtime.spark.versions import arrow_calls
from sparktrain.runtime.task import Report, Task, TaskRunner, read_reports
from sparktrain.state.training import LARGE_BYTES
from sparktrain.storage.folder import Chunks, Folder
from sparktrain.storage.systems.packed import WRITER_OPTIONS
from sparktrain.storage.systems.sessions import is_connect, using_session

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row, SparkSession

logger = logging.getLogger(__name__)

T = TypeVar("T")
Listen: TypeAlias = Callable[[], tuple[socket.socket, Address]]
DEFAULT_ARROW_BATCH_ROWS = 10_000
_CONNECT_MESSAGE_BYTES = 100 * 2**20  # under gRPC's 128 MiB
_HEAP, _RESULT_SIZE = "spark.driver.memory", "spark.driver.maxResultSize"
_WAREHOUSE = "spark.sql.warehouse.dir"
_HEAP_SHARE = 9  # a 1 GB heap carries results of 100 MB, and hangs on 200 MB
_DYNAMIC_SLOTS = 4  # what a fit asks of dynamic allocation, where there may be no executor yet
_CLOSURE_BYTES = 512 * 1024  # Spark makes one of over 1 MiB a broadcast that it never destroys
_RECOUNT_SECONDS = 2.0  # under Connect, where each count is a query
_SEARCH_SECONDS = 10.0
_MOST_SEARCHING_TASKS = 256
# `in_bounded_batches` has done it already, and with any limit Spark weighs a batch after each row.
_UNWEIGHED_BATCHES = {"spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1)}

# A stopped worker may be another job's, and must not cost a slow one all of its restarts.
_reported_frozen: set[str] = set()


class SparkRuntime(Runtime):
    """Its partitions are DataFrames. It also has what only code for Spark needs."""

    def __init__(self, spark: SparkSession) -> None:
        if not hasattr(spark, "createDataFrame"):
            raise ConfigurationError(f"Expected a SparkSession, not {type(spark).__name__}.")
        self.spark = spark
        self.is_connect = is_connect(spark)
        self.conf = conf_in_force(spark)
        self.jvm = Jvm(spark, is_absent=self.is_connect)
        self._capacity = Capacity(self.conf)
        self._counted: tuple[float, int | None] = -math.inf, None
        settings = Settings.read(self.conf)
        super().__init__(settings, find_platform(spark, self.conf, settings))

    @property
    def arrow_batch_rows(self) -> int:
        """The most rows that Spark hands to Python at once."""
        name = "spark.sql.execution.arrow.maxRecordsPerBatch"
        rows = int(self.conf.get(name, DEFAULT_ARROW_BATCH_ROWS))
        return rows if rows > 0 else 2**31 - 1

    def slots(self) -> int | None:
        count = self._count_slots()
        return count.slots if count.is_exact else None

    def most_slots(self) -> int | None:
        return slots if (slots := self.slots()) is not None else self._count_slots().slots

    def offered_slots(self) -> int:
        capacity, slots = self._capacity, self.slots()
        if self.platform.allocates_dynamically:
            most = capacity.of_executors("spark.dynamicAllocation.maxExecutors") or _DYNAMIC_SLOTS
            return max(slots or 0, min(most, _DYNAMIC_SLOTS))
        return max(slots or 1, capacity.at_start() if self.platform.can_grow else 0)

    def allocation_ratio(self) -> float:
        if not self.platform.allocates_dynamically:
            return 1.0
        return self._capacity.allocation_ratio(is_recovering=is_recovering(self.spark, self.conf))

    def age(self) -> float:
        """A Connect server's clock may be ahead of ours."""
        return max(time.time() - int(self.conf.get("spark.app.startTime", 0)) / 1000, 0.0)

    def listen(self) -> tuple[socket.socket, Address]:
        return self._listener()()

    def serve(
        self,
        credentials: Credentials,
        *,
        assembler: SnapshotAssembler | None = None,
        **options: Any,
    ) -> LinkedTasks:
        if not self.platform.has_relay:
            return super().serve(credentials, assembler=assembler, **options)
        make_server = functools.partial(_serve_here, self._listener(), credentials, options)
        return Relay(self._call_on_server, make_server, self.settings.links.timeout)

    def places(self) -> Places | None:
        if self.platform.is_local or self.platform.allocates_dynamically:
            return super().places()
        hosts = self.jvm.hosts()
        return Places(len(set(hosts)), len(hosts)) if hosts else None

    def reading_paths(self) -> contextlib.AbstractContextManager[None]:
        return using_session(self.spark)

    def scratch_folder(self) -> contextlib.AbstractContextManager[Path]:
        return super().scratch_folder() if self.is_connect else shipping.folder_in_context()

    def warehouse_folder(self, name: str) -> Folder:
        """Spark's tables lie in its warehouse, so every machine of a cluster must reach that."""
        return Folder.on_spark(self.spark, str(self.spark.conf.get(_WAREHOUSE))).child(name)

    def share(self, name: str, chunks: Chunks) -> str | None:
        if self.is_connect:
            shipping.add_artifact(self.spark, name, chunks)
            return None
        return shipping.add_file(self.spark, name, chunks, is_local=self.platform.is_local)

    def empty_partitions(self, count: int) -> DataFrame:
        return self.spark.range(count, numPartitions=count)

    def start(
        self,
        partitions: DataFrame,
        runner: TaskRunner,
        description: str,
        heartbeats: Address | None = None,
        on_done: Callable[[], None] | None = None,
        output: Output | None = None,
    ) -> SparkJob[list[Report]]:
        in_barrier = runner.is_rank and self.platform.has_barrier
        with contextlib.ExitStack() as stack:
            task = tasks.ArrowTask(runner, output.schema if output else pa.schema([]), in_barrier)
            # Not on the job's thread: Spark attaches the broadcasts that this thread has pickled.
            rows = stack.enter_context(self._mapped(partitions, task))

            def collect() -> list[Report]:
                reports = _write(rows, output) if output else [x.report for x in rows.collect()]
                return list(map(pickle.loads, reports))

            job = self.submit(description, collect, heartbeats, on_done)
            job.resources.push(stack.pop_all())
        return job

    def map(
        self,
        partitions: DataFrame,
        work: Callable[[Task], T],
        description: str,
        *,
        restarts: bool = True,
    ) -> list[T]:
        runner = TaskRunner(work, self.settings.links.timeout)

        def attempt() -> list[T]:
            with (
                self.hear_heartbeats() as server,
                self.start(partitions, runner, description, server.address) as job,
            ):
                return read_reports(self.watch(job, server).wait())

        with self.supervised():
            return self.retry(description, attempt) if restarts else attempt()

    def submit(
        self,
        description: str,
        action: Callable[[], T],
        heartbeats: Address | None = None,
        on_done: Callable[[], None] | None = None,
    ) -> SparkJob[T]:
        """Start any action of Spark's as a job."""
        properties = {tasks.HEARTBEATS_PROPERTY: json.dumps(heartbeats) if heartbeats else ""}
        if self.arrow_batch_rows <= DEFAULT_ARROW_BATCH_ROWS:
            properties |= _UNWEIGHED_BATCHES
        return SparkJob(self.jvm, description, action, on_done, properties)

    def run(self, description: str, action: Callable[[], T]) -> T:
        """Try an action once, under the deadlines of every job."""
        with (
            self.hear_heartbeats() as server,
            self.submit(description, action, server.address) as job,
        ):
            return self.watch(job, server).wait()

    def collect(self, description: str, frame: DataFrame) -> list[Row]:
        """Return the frame's rows, by as many tries as it may take."""
        return self.retry(description, lambda: self.run(description, replan(frame).collect))

    def lazy_map(
        self, frame: DataFrame, work: Callable[[Task], Any], schema: pa.Schema
    ) -> contextlib.AbstractContextManager[DataFrame]:
        """Inside the `with`, give a frame of the rows that `work` leaves in `Task.output`.

        It has one more column, "report". That is null but for one more row of each task, whose
        other columns are null. `read_reports` takes its values.
        """
        runner = TaskRunner(work, self.settings.links.timeout)
        return self._mapped(frame, tasks.ArrowTask(runner, schema))

    def function(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """Return `work` as a function for a lazy query, which carries all that it needs."""
        with sharing_weights(self.share, _CLOSURE_BYTES):
            return self._bootstrap(serialize(work))

    @contextlib.contextmanager
    def shipped(self, work: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """Like `function`, but a large one is a broadcast, which ends with the `with`."""
        with sharing_weights(self.share, _CLOSURE_BYTES if self.is_connect else LARGE_BYTES):
            payload = serialize(work)
        if self.is_connect or len(payload) < _CLOSURE_BYTES:
            yield self._bootstrap(payload)
        else:
            with self.broadcast(payload) as shared:
                yield self._bootstrap(shared)

    @contextlib.contextmanager
    def broadcast(self, value: Any) -> Iterator[Any]:
        if self.is_connect:  # it has none, so the value travels with each task
            yield SimpleNamespace(value=value)
            return
        shared = self._context.broadcast(value)
        try:
            yield shared
        finally:
            shared.destroy()

    @contextlib.contextmanager
    def supervised(self) -> Iterator[None]:
        try:
            with own_interrupts(), arrow_calls():
                yield
        except Exception as error:
            # Once the JVM is gone, any call fails, each in a way of its own.
            if isinstance(error, SparkDiedError | DataError) or self.is_alive():
                raise
            raise SparkDiedError.of() from error

    def find_frozen_worker(self, is_needless: Callable[[], bool]) -> str | None:
        """Search from a free slot, since a worker that runs a UDF has no heartbeats to miss."""
        what, deadline = "looking for frozen workers", time.monotonic() + _SEARCH_SECONDS
        runner = TaskRunner(tasks.name_stopped_workers, self.settings.links.timeout)
        partitions = self.empty_partitions(min(self.slots() or 1, _MOST_SEARCHING_TASKS))
        found: set[str] = set()
        with swallowed(logger, what, Exception), self.start(partitions, runner, what) as job:
            while not job.done(0.1):
                if is_needless() or time.monotonic() > deadline:
                    return None
            found = {name for one in job.result() for name in one.result} - _reported_frozen
        _reported_frozen.update(found)
        return min(found, default=None)

    def result_limit(self) -> tuple[int, str]:
        return min((limit, source) for source, limit in self._result_limits.items())

    def check_result_size(self, nbytes: int, what: str, way_out: str) -> None:
        limit, source = self.result_limit()
        if nbytes <= limit:
            return
        needs = {_HEAP: nbytes * (_HEAP_SHARE + 1), _RESULT_SIZE: nbytes * 1.1}
        short = [name for name, allowed in self._result_limits.items() if nbytes > allowed]
        if needs.keys() >= set(short):
            settings = " and ".join(f"{name}={math.ceil(needs[name] / 2**30)}g" for name in short)
            on_executors = _HEAP in short and not self.platform.is_local
            executors = ", with executors as large" if on_executors else ""
            way_out = f"start Spark with {settings}{executors}, or {way_out}"
        raise ConfigurationError(
            f"{what} {nbytes / 2**20:.1f} MiB through Spark's results, but {source} allows "
            f"{limit / 2**20:.1f} MiB. To go on, {way_out}."
        )

    def is_alive(self) -> bool:
        """Whether the JVM answers, and its context runs. Connect has clear errors of its own."""
        try:
            return self.is_connect or self._context.defaultParallelism > 0
        except Exception:
            return False

    @contextlib.contextmanager
    def _mapped(self, frame: DataFrame, task: tasks.ArrowTask) -> Iterator[DataFrame]:
        from pyspark.sql.pandas.types import from_arrow_schema

        schema = from_arrow_schema(task.schema.append(tasks.REPORT))
        with self.shipped(task) as function:
            yield frame.mapInArrow(function, schema, barrier=task.in_barrier)

    def _bootstrap(self, payload: Any) -> Callable[..., Any]:
        shipping.ship(self.spark, is_connect=self.is_connect)
        facts = tasks.DriverFacts(
            log_level=PACKAGE_LOGGER.getEffectiveLevel(),
            is_local=self.platform.is_local,
            uses_kernels=self.uses_kernels,
            encrypts_disks=self.platform.encrypts_disks,
            secret=HEARTBEAT_CREDENTIALS.secret,
            failure_tag=TAG,
        )
        return shipping.bootstrap(payload, facts)

    @functools.cached_property
    def _result_limits(self) -> dict[str, int]:
        heap = self.jvm.heap_bytes() or parse_bytes(self.conf.get(_HEAP, "1g"), 2**20)
        limits = {"Spark Connect's message size": _CONNECT_MESSAGE_BYTES} if self.is_connect else {}
        limits[_HEAP] = heap // _HEAP_SHARE
        if most := parse_bytes(self.conf.get(_RESULT_SIZE, "1g")):
            limits[_RESULT_SIZE] = most
        return limits

    def _listener(self) -> Listen:
        """It is to be called on the machine of Spark's driver."""
        if (host := self.conf.get("spark.driver.host")) is None:
            raise DriverLinkError("The session does not say where its driver is")
        bound = self.conf.get("spark.driver.bindAddress", host)
        return functools.partial(
            _listen, host.strip("[]"), bound.strip("[]"), self.settings.links.ports
        )

    def _call_on_server(self, work: Callable[[], Any]) -> Any:
        # It is all our own code, and `serialize` is not for the relay's threads.
        return connect.call_on_server(self.spark, self._bootstrap(pickle.dumps(work)))

    def _count_slots(self) -> Count:
        """Ask the JVM, or else work them out from the cores."""
        if (slots := self.jvm.slots()) is None:
            slots = self._capacity.of_local_master()
        if slots is None:
            return self._capacity.of_parallelism(self._default_parallelism())
        return Count(slots, is_exact=True)

    def _default_parallelism(self) -> int:
        if not self.is_connect:
            return int(self._context.defaultParallelism)
        if time.monotonic() - self._counted[0] > _RECOUNT_SECONDS:
            self._counted = time.monotonic(), connect.default_parallelism(self.spark)
        return self._counted[1] or 1

    @property
    def _context(self) -> Any:
        return self.spark.sparkContext


def replan(frame: DataFrame) -> DataFrame:
    """Return the same rows. A query's plan remembers a stage that failed, and would fail again."""
    return frame.select("*")


def _write(rows: DataFrame, output: Output) -> list[bytes]:
    """Write the tasks' output, and return their reports. Those are pickles, so no file has them."""
    from pyspark.sql import Observation, functions

    observation, report = Observation(), tasks.REPORT.name
    # As one string, since PySpark 3.5 can't convert an observed list.
    listed = functions.expr(f"concat_ws(' ', collect_list(hex({report})))")
    rows = rows.observe(observation, listed.alias(report))
    writer = rows.where(f"{report} IS NULL").drop(report).write.options(**WRITER_OPTIONS)
    writer.partitionBy(output.schema.names[0]).mode("append").parquet(output.path)
    return list(map(bytes.fromhex, observation.get[report].split()))


def _listen(host: str, bound: str, ports: tuple[int, int] | None) -> tuple[socket.socket, Address]:
    try:
        server = addresses.listen(bound, ports)
    except OSError as error:
        raise DriverLinkError(f"The driver could not listen on {bound}: {error}") from None
    return server, (host, server.getsockname()[1])


def _serve_here(listen: Listen, credentials: Credentials, options: dict[str, Any]) -> DriverServer:
    return DriverServer(listen(), credentials, **options)
