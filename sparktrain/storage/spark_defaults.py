"""What the Spark that runs in this process makes of a path with no scheme. It starts none."""

from __future__ import annotations

import logging
import os
import posixpath
import re
import sys
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any, NamedTuple

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.storage.locations import Location, has_scheme, normalize, redact

logger = logging.getLogger(__name__)

_DEFAULT_FS = "fs.defaultFS"
_ANSWER_SECONDS = 60.0


class Resolved(NamedTuple):
    """A location, which has a scheme unless it is on this machine's disk."""

    location: str
    in_cluster: bool = False  # whether this is a driver in deploy mode cluster

    def require_lasting(self) -> None:
        if self.in_cluster and not has_scheme(self.location):
            raise StorageError(
                f"{self.location} is on the driver's own disk, which in deploy mode cluster goes "
                "when the job ends. Use a URI such as hdfs:///models/m or s3://bucket/m. For a "
                f"mounted volume, write file://{os.path.abspath(self.location)}."
            )


def resolve(location: Location) -> Resolved:
    path = normalize(location)
    if has_scheme(path) or "pyspark" not in sys.modules:
        return Resolved(path)
    # A thread of its own can be given up on. It also gets a new connection to the JVM, where a
    # forked process would talk over its parent's.
    answer: Future[Resolved] = Future()

    def ask() -> None:
        try:
            answer.set_result(_by_spark(path))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="sparktrain-path", daemon=True).start()
    try:
        return answer.result(_ANSWER_SECONDS)
    except Exception as error:
        why = "no answer" if isinstance(error, TimeoutError) else redact(str(error))[:300]
        raise StorageError(
            f"Spark could not say which file system {path} is on ({why}). Give a URI, such as "
            f"file://{os.path.abspath(path)} for this machine's disk."
        ) from None


def require_lasting(location: Location) -> None:
    """For what another library writes to this machine's disk, if it is given no scheme."""
    if not has_scheme(location):
        Resolved(os.fspath(location), resolve("/").in_cluster).require_lasting()


def _by_spark(path: str) -> Resolved:
    connect = sys.modules.get("pyspark.sql.connect.session")
    if connect and (spark := connect.SparkSession._default_session):
        return Resolved(_by_sql(spark, path))
    # The model of a fit whose JVM has died must still be saved somewhere.
    if hasattr(pyspark := sys.modules["pyspark"], "SparkContext"):
        gone = sys.modules["py4j.protocol"].Py4JNetworkError, ConnectionError
        with swallowed(logger, "asking a JVM that has died about a path", *gone):
            return _by_jvm(pyspark, path)
    return Resolved(path)


def _by_jvm(pyspark: Any, path: str) -> Resolved:
    if context := pyspark.SparkContext._active_spark_context:
        conf, spark = context._conf, pyspark.sql.SparkSession._instantiatedSession
    elif "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit's JVM outlasts any session
        pyspark.SparkContext._ensure_initialized()
        conf, spark = pyspark.SparkConf(), None
    else:
        return Resolved(path)
    classes = pyspark.SparkContext._jvm.org.apache
    try:
        if spark:
            hadoop = spark._jsparkSession.sessionState().newHadoopConf()
        else:
            hadoop = classes.spark.deploy.SparkHadoopUtil.get().newConfiguration(conf._jconf)

        def home() -> str:
            return str(classes.hadoop.fs.FileSystem.get(hadoop).getWorkingDirectory().toString())

        location = _under(hadoop.get(_DEFAULT_FS), home, path)
    except sys.modules["py4j.protocol"].Py4JError as error:
        if not spark or "Py4JSecurityException" not in str(error):  # a platform's allow-list
            raise
        location = _by_sql(spark, path)
    in_cluster = (
        conf.get("spark.submit.deployMode", "") == "cluster"
        # There the driver's pod submits the job again, in client mode.
        or conf.get("spark.kubernetes.submitInDriver", "").lower() == "true"
    )
    return Resolved(location, in_cluster)


def _by_sql(spark: Any, path: str) -> str:
    default = spark.sql(f"SET {_DEFAULT_FS}").collect()[0][1]
    return _under(default, lambda: working_folder(spark), path)


def _under(default: str, home: Callable[[], str], path: str) -> str:
    if not has_scheme(default) or default.startswith("file:"):
        return path
    scheme, _, rest = normalize(default if path.startswith("/") else home()).partition("://")
    host, _, folder = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', folder, path))}"


def working_folder(spark: Any) -> str:
    """Spark gives the full URI of a path that it misses. No other public call does."""
    name = f"sparktrain-{uuid.uuid4().hex}"
    try:
        spark.read.format("binaryFile").load(name).inputFiles()
    except Exception as error:  # each file system has errors of its own
        if not (found := re.search(rf"Path does not exist: (.*)/{name}", str(error))):
            raise
        return f"{found[1]}/" if found[1].endswith(":") else found[1]
    raise StorageError(f"Spark did not miss {name}, which does not exist.")
