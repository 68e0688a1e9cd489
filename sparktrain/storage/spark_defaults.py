"""What the Spark that runs in this process makes of a path with no scheme. It starts none."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Callable
from concurrent.futures import TimeoutError
from typing import Any, NamedTuple, TypeVar

from sparktrain.errors import StorageError
from sparktrain.storage.locations import Location, has_scheme, normalize, redact
from sparktrain.storage.systems.sessions import (
    ANSWER_SECONDS,
    RunningSpark,
    current_session,
    find_spark,
    on_new_thread,
    spark_of,
    working_folder,
)

T = TypeVar("T")
_DEFAULT_FS = "fs.defaultFS"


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
    session = current_session()

    def ask() -> Resolved:
        if not (spark := find_spark(session)):
            return Resolved(path)
        default = _default_system(spark)
        is_local = not has_scheme(default) or default.startswith("file:")
        return Resolved(path if is_local else _qualify(spark, default, path), spark.in_cluster)

    return _ask_about(path, ask)


def resolve_on(session: Any, location: Location) -> tuple[RunningSpark, Resolved]:
    """The URI that this session takes a location for, which may be on its server's disk."""
    path = normalize(location)

    def ask() -> tuple[RunningSpark, Resolved]:
        spark = spark_of(session)
        uri = path if has_scheme(path) else _qualify(spark, _default_system(spark), path)
        return spark, Resolved(uri)

    return _ask_about(path, ask)


def require_lasting(location: Location) -> None:
    """For what another library writes to this machine's disk, if it is given no scheme."""
    if not has_scheme(location):
        Resolved(os.fspath(location), resolve("/").in_cluster).require_lasting()


def _ask_about(path: str, ask: Callable[[], T]) -> T:
    try:
        return on_new_thread(ask, ANSWER_SECONDS)
    except Exception as error:
        why = "no answer" if isinstance(error, TimeoutError) else redact(str(error))[:300]
        raise StorageError(
            f"Spark could not say which file system {redact(path)} is on ({why}). Give a URI, such "
            f"as file://{os.path.abspath(redact(path))} for this machine's disk."
        ) from None


def _default_system(spark: RunningSpark) -> str:
    if spark.classes is not None:
        return str(spark.hadoop.get(_DEFAULT_FS))
    return str(spark.session.sql(f"SET {_DEFAULT_FS}").collect()[0][1])


def _qualify(spark: RunningSpark, default: str, path: str) -> str:
    if path.startswith("/"):
        start = default if has_scheme(default) else "file:///"
    elif spark.classes is not None:
        system = spark.classes.hadoop.fs.FileSystem.get(spark.hadoop)
        start = system.getWorkingDirectory().toString()
    else:
        start = working_folder(spark.session)
    scheme, _, rest = normalize(start).partition("://")
    host, _, folder = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', folder, path))}"
