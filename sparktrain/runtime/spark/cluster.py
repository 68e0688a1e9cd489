"""What we need to know of a session, classic or Connect."""

from __future__ import annotations

import copy
import functools
import math
import re
import socket
import time
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparktrain.collective.rendezvous import addresses
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.settings import PREFIX, Settings, is_on, parse_bytes
from sparktrain.runtime.spark.jvm import Jvm

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

DEFAULT_ARROW_BATCH_ROWS = 10_000
_CONNECT_MESSAGE_BYTES = 100 * 2**20  # under gRPC's 128 MiB
_HEAP, _RESULT_SIZE = "spark.driver.memory", "spark.driver.maxResultSize"
_HEAP_SHARE = 9  # a 1 GB heap carries results of 100 MB, and hangs on 200 MB
_DYNAMIC_SLOTS = 4  # what a fit asks of dynamic allocation, where there may be no executor yet
_SESSION_PREFIXES = "spark.sql.", PREFIX

# A context's settings never change, and reading them takes hundreds of calls to the JVM.
_context_confs: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


class Cluster:
    """A Spark session, and what a fit needs to know of it: slots, limits and settings.

    Attributes:
        notify: Tells the user of a wait or a restart.
        uses_kernels: Whether tasks do. A fit turns it off for good if one of its workers can't.
    """

    def __init__(self, spark: SparkSession) -> None:
        if not hasattr(spark, "createDataFrame"):
            raise ConfigurationError(f"Expected a SparkSession, not {type(spark).__name__}.")
        self.spark = spark
        self.is_connect = ".connect." in type(spark).__module__
        self.conf = _session_conf(spark) if self.is_connect else _conf_in_force(spark)
        self.settings = Settings.read(self.conf)
        self.jvm = Jvm(spark, is_absent=self.is_connect)
        self.notify: Callable[[str], None] = warnings.warn
        self.uses_kernels = self.settings.kernels

    @classmethod
    def of(cls, frame: DataFrame, argument: str = "The data") -> Cluster:
        if not hasattr(frame, "mapInArrow"):
            raise ConfigurationError(
                f"{argument} must be a Spark DataFrame, not {type(frame).__name__}. Convert it "
                "with spark.createDataFrame."
            )
        if frame.isStreaming:
            raise ConfigurationError(f"{argument} is a stream. Use spark.read, not readStream.")
        return cls(frame.sparkSession)

    def notifying(self, notify: Callable[[str], None]) -> Cluster:
        other = copy.copy(self)
        other.notify = notify
        return other

    @property
    def is_local(self) -> bool:
        return bool(re.fullmatch(r"local(\[.*\])?", self.conf.get("spark.master", "")))

    @property
    def shares_disk(self) -> bool:
        """Whether this process and all tasks may keep rows in the same plain files."""
        return self.is_local and not self.is_connect and not self.encrypts_disks

    @property
    def encrypts_disks(self) -> bool:
        return is_on(self.conf, "spark.io.encryption.enabled")

    @property
    def allocates_dynamically(self) -> bool:
        return is_on(self.conf, "spark.dynamicAllocation.enabled") and not self.is_local

    @property
    def can_link(self) -> bool:
        """Whether tasks may dial us. Spark doesn't know the address of a Connect client."""
        return self.settings.driver_link and not self.is_connect

    @property
    def arrow_batch_rows(self) -> int:
        """The most rows that Spark hands to Python at once."""
        name = "spark.sql.execution.arrow.maxRecordsPerBatch"
        rows = int(self.conf.get(name, DEFAULT_ARROW_BATCH_ROWS))
        return rows if rows > 0 else 2**31 - 1

    def slots(self) -> int | None:
        """How many tasks can run at once. Where the JVM can't be asked, it is a guess, or None."""
        if (slots := self.jvm.slots()) is not None:
            return slots
        if local := re.match(r"local\[(\d+)", self.conf.get("spark.master", "")):
            return int(local[1]) // self._task_cpus
        if self.is_connect:
            return self._slots_of("spark.executor.instances")
        return int(self._context.defaultParallelism) // self._task_cpus or 1

    def offered_slots(self) -> int:
        """The slots that are there, or that the settings say are on their way."""
        slots = self.slots() or 1
        if self.is_local or self.is_connect:  # where a ring can't start with fewer
            return slots
        if self.allocates_dynamically:
            most = self._slots_of("spark.dynamicAllocation.maxExecutors") or _DYNAMIC_SLOTS
            return max(slots, min(most, _DYNAMIC_SLOTS))
        cores = int(self.conf.get("spark.cores.max", 0))
        return max(slots, self._slots_of("spark.executor.instances") or cores // self._task_cpus)

    def age(self) -> float:
        """The seconds since the context started."""
        return math.inf if self.is_connect else time.time() - self._context.startTime / 1000

    def listen(self) -> tuple[socket.socket, tuple[str, int]]:
        """A socket on the driver for tasks to dial, and its address as they know it."""
        host = self.conf["spark.driver.host"].strip("[]")
        bound = self.conf.get("spark.driver.bindAddress", host).strip("[]")
        try:
            server = addresses.listen(bound, self.settings.links.ports)
        except OSError as error:
            raise DriverLinkError(f"The driver could not listen on {bound}: {error}") from None
        return server, (host, server.getsockname()[1])

    def result_limit(self) -> tuple[int, str]:
        """The bytes that one job may return, and what sets that."""
        return min((limit, source) for source, limit in self._result_limits.items())

    def check_result_size(self, nbytes: int, what: str, way_out: str) -> None:
        limit, source = self.result_limit()
        if nbytes <= limit:
            return
        needs = {_HEAP: nbytes * (_HEAP_SHARE + 1), _RESULT_SIZE: nbytes * 1.1}
        short = [name for name, allowed in self._result_limits.items() if nbytes > allowed]
        if needs.keys() >= set(short):
            settings = " and ".join(f"{name}={math.ceil(needs[name] / 2**30)}g" for name in short)
            executors = "" if self.is_local or _HEAP not in short else ", with executors as large"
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

    @functools.cached_property
    def _result_limits(self) -> dict[str, int]:
        heap = self.jvm.heap_bytes() or parse_bytes(self.conf.get(_HEAP, "1g"), 2**20)
        limits = {"Spark Connect's message size": _CONNECT_MESSAGE_BYTES} if self.is_connect else {}
        limits[_HEAP] = heap // _HEAP_SHARE
        if most := parse_bytes(self.conf.get(_RESULT_SIZE, "1g")):
            limits[_RESULT_SIZE] = most
        return limits

    def _slots_of(self, setting: str) -> int | None:
        """The slots of as many executors as a setting says, if it and their size are known."""
        if setting not in self.conf or "spark.executor.cores" not in self.conf:
            return None
        return int(self.conf[setting]) * (int(self.conf["spark.executor.cores"]) // self._task_cpus)

    @property
    def _task_cpus(self) -> int:
        return int(self.conf.get("spark.task.cpus", 1))

    @property
    def _context(self) -> Any:
        return self.spark.sparkContext


def _session_conf(spark: SparkSession) -> dict[str, str]:
    if everything := getattr(spark.conf, "getAll", None):  # new in Spark 4
        return dict(everything)
    # SET hides each value that has "url" or the like in it, as a host's name may.
    listed = dict(map(tuple, spark.sql("SET").collect()))
    hidden = (name for name, value in listed.items() if "(redacted)" in value)
    return listed | {name: str(spark.conf.get(name)) for name in hidden}


def _conf_in_force(spark: SparkSession) -> dict[str, str]:
    """A running session accepts any setting, but Spark's scheduler reads only the context's."""
    context = spark.sparkContext
    if context not in _context_confs:
        _context_confs[context] = dict(context.getConf().getAll())
    of_context, of_session = _context_confs[context].items(), _session_conf(spark).items()
    core = {name: value for name, value in of_context if not name.startswith(_SESSION_PREFIXES)}
    return core | {name: value for name, value in of_session if name.startswith(_SESSION_PREFIXES)}
