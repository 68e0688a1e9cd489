"""A Spark session that keeps its log to itself."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparktrain._util.logging import swallowed
from sparktrain.errors import ClusterError
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import supervised

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)

_FOR_READING = {
    # With a filter on all columns, this takes time exponential in the columns that are renamed.
    "spark.sql.constraintPropagation.enabled": "false",
    # Beyond this, the code for all columns is too long for one Java method.
    "spark.sql.codegen.maxFields": "24",
    "spark.sql.legacy.javaCharsets": "true",
}

# With little to compute, the JVM's optimizing compiler and concurrent collector take more of the
# cores than they give back. Naming a collector would clash with one that the user names.
_FOR_FEW_ROWS = {
    "spark.driver.defaultJavaOptions": (
        "-XX:+IgnoreUnrecognizedVMOptions -XX:+NeverActAsServerClassMachine "
        "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"
    ),
    "spark.sql.codegen.wholeStage": "false",
    "spark.ui.enabled": "false",
}
_SIGNS_OF_A_CLUSTER = "PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "HADOOP_CONF_DIR"


class LazySpark:
    """A session that starts when it is first needed, since its JVM takes seconds.

    Attributes:
        resources: What is to be given back when the command ends. The session is among them.
    """

    def __init__(
        self,
        master: str,
        settings: Mapping[str, str],
        resources: contextlib.ExitStack,
        *,
        log: bool,
    ) -> None:
        self._master, self._settings, self._log = master, settings, log
        self.resources = resources

    @property
    def is_elsewhere(self) -> bool:
        """Whether a path with no scheme may mean another file system than this machine's."""
        master = self._master or self._settings.get("spark.master", "local")
        if not master.startswith("local") or "spark.hadoop.fs.defaultFS" in self._settings:
            return True
        return any(map(os.environ.get, _SIGNS_OF_A_CLUSTER))

    @cached_property
    def session(self) -> SparkSession:
        return self.resources.enter_context(session(self._master, self._settings, log=self._log))

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self.session)

    def expect_few_rows(self) -> None:
        """A local session that has not started yet will start sooner, and work more slowly."""
        if not self.is_elsewhere:
            self._settings = {**_FOR_FEW_ROWS, **self._settings}

    def configure(self, settings: Mapping[str, str]) -> None:
        """Until the command ends."""
        self.resources.enter_context(configured(self.session, settings))


@contextlib.contextmanager
def configured(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in settings.items():
            if (before := spark.conf.get(name, None)) is None:
                undo.callback(spark.conf.unset, name)
            else:
                undo.callback(spark.conf.set, name, before)
            spark.conf.set(name, value)
        yield


def java_version() -> str:
    home = os.environ.get("JAVA_HOME")
    java = str(Path(home, "bin", "java")) if home else "java"
    try:
        done = subprocess.run(
            [java, "-version"], capture_output=True, text=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        raise ClusterError(
            f"Spark needs Java 17, but {java!r} does not run. Install it, or set JAVA_HOME."
        ) from None
    return found[1] if (found := re.search(r'version "(.+?)"', done.stderr)) else "unknown"


@contextlib.contextmanager
def session(
    master: str | None, settings: Mapping[str, Any], *, log: bool
) -> Iterator[SparkSession]:
    from pyspark.sql import SparkSession

    running = SparkSession.getActiveSession()
    spark = running or _start(master, settings, log=log)
    for name in () if log else ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        logging.getLogger(name).disabled = True
    for name, value in _FOR_READING.items():
        spark.conf.set(name, value)
    if not log:
        # Py4J logs a traceback for each call to a JVM that has died, and on the root logger.
        logging.getLogger().addHandler(logging.NullHandler())
    try:
        with supervised(Cluster(spark)):
            yield spark
    finally:
        if not running:
            with swallowed(logger, "stopping Spark, which may have died", Exception):
                spark.stop()


def _start(master: str | None, settings: Mapping[str, Any], *, log: bool) -> SparkSession:
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.appName("sparktrain")
    if master and master.startswith("sc://"):
        return builder.remote(master).config(map=dict(settings)).getOrCreate()
    ours = {
        "spark.ui.showConsoleProgress": "false",
        # Or each use of a column tells the JVM which line of ours it came from.
        "spark.python.sql.dataFrameDebugging.enabled": "false",
    }
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # or spark-submit has decided all this
        java_version()
        if (master or "local").startswith("local"):
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        settings = {**settings, "spark.master": master} if master else settings
        ours |= {"spark.sql.shuffle.partitions": str(os.cpu_count())} if not master else {}
    else:
        settings = {name: value for name, value in settings.items() if name != "spark.master"}
        ours |= {} if log else {"spark.log.level": "OFF"}
    with tempfile.TemporaryFile() as noise:
        try:
            with contextlib.nullcontext() if log else _standard_error_to(noise.fileno()):
                return builder.config(map=ours | dict(settings)).getOrCreate()
        except Exception as error:
            noise.seek(0)
            said = noise.read().decode(errors="replace") + str(error)
            cause = re.findall(r"(?:Exception|Error): (.+)", said) or said.splitlines()
            raise ClusterError(
                f"Spark did not start: {cause[-1]} (--verbose shows its log)"
            ) from None


@contextlib.contextmanager
def _standard_error_to(descriptor: int) -> Iterator[None]:
    """A JVM that starts meanwhile inherits it for good."""
    saved = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
