"""Finding the Spark that runs in this process. It starts none, and imports no PySpark."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError

logger = logging.getLogger(__name__)

T = TypeVar("T")
ANSWER_SECONDS = 60.0
_LAST_SECONDS = 10.0

_chosen: contextvars.ContextVar[Any] = contextvars.ContextVar("session", default=None)


class RunningSpark(NamedTuple):
    """A Spark, as far as paths need it.

    Attributes:
        session: None under spark-submit, before the program has made one.
        classes: The JVM's package `org.apache`. None under Connect, or if its calls are refused.
        hadoop: Hadoop's configuration, if there are `classes`.
        in_cluster: Whether this is a driver in deploy mode cluster.
    """

    session: Any
    classes: Any = None
    hadoop: Any = None
    in_cluster: bool = False


def on_new_thread(call: Callable[[], T], seconds: float | None = None) -> T:
    """A thread of its own can be given up on.

    It also gets a new connection to the JVM, where a forked process would talk over its parent's.
    """
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, name="sparktrain-storage", daemon=True)
    thread.start()
    try:
        return answer.result(seconds)
    except KeyboardInterrupt:
        thread.join(_LAST_SECONDS)  # or its file would appear after the caller has cleared up
        raise


@contextlib.contextmanager
def using_session(session: Any) -> Iterator[None]:
    """Sessions of one process may have other file systems and credentials."""
    token = _chosen.set(session)
    try:
        yield
    finally:
        _chosen.reset(token)


def current_session() -> Any:
    """The session that is in use, or else this thread's active one, or None. It asks no JVM."""
    if chosen := _chosen.get():
        return chosen
    if connect := sys.modules.get("pyspark.sql.connect.session"):
        kind = connect.SparkSession
        if session := kind.getActiveSession() or kind._default_session:
            return session
    classic = sys.modules.get("pyspark.sql.session")
    return classic and (
        classic.SparkSession._activeSession or classic.SparkSession._instantiatedSession
    )


def find_spark(session: Any) -> RunningSpark | None:
    """`session` is the calling thread's `current_session`."""
    if is_connect(session):
        return RunningSpark(session)
    pyspark: Any = sys.modules.get("pyspark")
    if "py4j.protocol" not in sys.modules:  # the package pyspark-client has no JVM to talk to
        return None
    # The model of a fit whose JVM has died must still be saved somewhere.
    gone = sys.modules["py4j.protocol"].Py4JNetworkError, ConnectionError
    with swallowed(logger, "asking a JVM that has died about a path", *gone):
        if context := pyspark.SparkContext._active_spark_context:
            return _with_jvm(session, context._conf)
        if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit's JVM outlasts any session
            pyspark.SparkContext._ensure_initialized()
            return _with_jvm(None, pyspark.SparkConf())
    return None


def spark_of(session: Any) -> RunningSpark:
    if is_connect(session):
        return RunningSpark(session)
    return _with_jvm(session, session.sparkContext._conf)


def is_connect(session: Any) -> bool:
    connect = sys.modules.get("pyspark.sql.connect.session")
    return connect is not None and isinstance(session, connect.SparkSession)


def working_folder(session: Any) -> str:
    """Spark gives the full URI of a path that it misses. No other public call does."""
    name = f"sparktrain-{uuid.uuid4().hex}"
    try:
        session.read.format("binaryFile").load(name).inputFiles()
    except Exception as error:  # each file system has errors of its own
        if not (found := re.search(rf"Path does not exist: (.*)/{name}", str(error))):
            raise
        return f"{found[1]}/" if found[1].endswith(":") else found[1]
    raise StorageError(f"Spark did not miss {name}, which does not exist.")


def _with_jvm(session: Any, conf: Any) -> RunningSpark:
    in_cluster = (
        conf.get("spark.submit.deployMode", "") == "cluster"
        # There the driver's pod submits the job again, in client mode.
        or conf.get("spark.kubernetes.submitInDriver", "").lower() == "true"
    )
    classes = sys.modules["pyspark"].SparkContext._jvm.org.apache
    try:
        if session:
            hadoop = session._jsparkSession.sessionState().newHadoopConf()
        else:
            hadoop = classes.spark.deploy.SparkHadoopUtil.get().newConfiguration(conf._jconf)
        classes.hadoop.fs.FileSystem.getDefaultUri(hadoop)  # now is the time to learn of a refusal
    except sys.modules["py4j.protocol"].Py4JError as error:
        if not session or "Py4JSecurityException" not in str(error):  # a platform's allow-list
            raise
        return RunningSpark(session, in_cluster=in_cluster)
    return RunningSpark(session, classes, hadoop, in_cluster)
