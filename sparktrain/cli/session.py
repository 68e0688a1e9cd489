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
from sparktrain.cli import site
from sparktrain.cli.job import JobConfig
from sparktrain.errors import ClusterError, ConfigurationError
from sparktrain.files.on_spark import SparkReader
from sparktrain.runtime.frame import is_spark
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.runtime.spark.conf import is_local_master
from sparktrain.runtime.spark.installation import require_pyspark
from sparktrain.runtime.spark.runtime import SparkRuntime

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


class LazySpark:
    """A session that starts when it is first needed, since its JVM takes seconds.

    Attributes:
        is_elsewhere: Whether a path with no scheme may mean another file system than this one.
    """

    def __init__(self, job: JobConfig, resources: contextlib.ExitStack) -> None:
        self._job, self._resources, settings = job, resources, job.settings()
        master = {"spark.master": job.master} if job.master else {}
        self.is_elsewhere = site.is_elsewhere(settings | master)
        is_dist_belief = str(job.strategy.get("name")).lower() == "distbelief"
        # A cluster's manager counts a job that never starts its session as failed.
        is_wanted = bool(self.is_elsewhere or job.master or settings or is_dist_belief)
        self.reader = SparkReader(lambda: self.session, resources, is_wanted)

    @cached_property
    def session(self) -> SparkSession:
        require_pyspark("This command")
        from pyspark.sql import SparkSession

        job, spark = self._job, SparkSession.getActiveSession()
        if not spark:
            spark = _start(job.master, job.settings(), log=job.verbose)
            self._resources.callback(_stop, spark)
        for name, value in _FOR_READING.items():
            with swallowed(logger, f"setting {name}, which a server may refuse", Exception):
                spark.conf.set(name, value)
        if not job.verbose:
            for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
                logging.getLogger(name).disabled = True
            # Py4J logs a traceback for each call to a JVM that has died, and on the root logger.
            logging.getLogger().addHandler(logging.NullHandler())
        self._resources.enter_context(SparkRuntime(spark).supervised())
        return spark

    def place(self, rows: Any, time_zone: str) -> Any:
        """Give the rows in the form for the runtime that is to work on them."""
        if is_spark(rows):
            return rows
        if self.reader.is_wanted:
            return self.reader.frame_of(rows)
        return LocalFrame(rows, time_zone, keeps_clocks=True)  # a file's times have no zone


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


def _stop(spark: SparkSession) -> None:
    with swallowed(logger, "stopping Spark, which may have died", Exception):
        spark.stop()


def _start(master: str, settings: Mapping[str, Any], *, log: bool) -> SparkSession:
    remote = settings.get("spark.remote") or os.environ.get("SPARK_REMOTE")
    if (named := master or remote or settings.get("spark.master", "")).startswith("sc://"):
        return _connect(named, settings)
    return _start_jvm(master, settings, log=log)


def _connect(remote: str, settings: Mapping[str, Any]) -> SparkSession:
    from pyspark.sql import SparkSession

    others = {x: y for x, y in settings.items() if x not in ("spark.master", "spark.remote")}
    return (
        SparkSession.builder.appName("sparktrain").remote(remote).config(map=others).getOrCreate()
    )


def _start_jvm(master: str, settings: Mapping[str, Any], *, log: bool) -> SparkSession:
    import pyspark
    from pyspark.sql import SparkSession

    if not hasattr(pyspark, "SparkContext"):
        raise ConfigurationError(
            "This PySpark is only a client for Spark Connect. Name the server with SPARK_REMOTE or "
            "--master, as in sc://host:15002."
        )
    builder = SparkSession.builder.appName("sparktrain")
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
                spark = builder.config(map=ours | dict(settings)).getOrCreate()
        except Exception as error:
            noise.seek(0)
            said = noise.read().decode(errors="replace") + str(error)
            cause = re.findall(r"(?:Exception|Error): (.+)", said) or said.splitlines()
            raise ClusterError(
                f"Spark did not start: {cause[-1]} (--verbose shows its log)"
            ) from None
    _choose_python(spark)
    return spark


def _choose_python(spark: Any) -> None:
    """Give executors the Python that spark-submit would. PySpark alone overlooks the site's."""
    context = vars(spark).get("_sc")  # a server that PySpark starts for itself has none
    # In local mode the workers keep this command's own Python, which has all that they need.
    if context and not is_local_master(context.master):
        of_site = context._jvm.System.getenv("PYSPARK_PYTHON")  # after spark-env.sh
        named = context.getConf().get("spark.pyspark.python")
        context.pythonExec = named or of_site or context.pythonExec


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
