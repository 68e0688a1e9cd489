"""Bounding in bytes the batches that Spark counts in rows.

Spark hands Python 10,000 rows at a time, and caches as many together, whatever their size. Only
newer versions have a limit in bytes, and it can't be set for one lazy query. So each large row is
followed by *fillers*: null rows, one for every so many of its bytes, which make the count fair.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparktrain._util.logging import swallowed
from sparktrain.runtime.frame_batches import BATCH_BYTES, FILLED_ROW
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.runtime import SparkRuntime

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import DataType

logger = logging.getLogger(__name__)

_WIDTHS = {"boolean": 1, "byte": 1, "short": 2, "integer": 4, "float": 4, "date": 4, "decimal": 16}
_FILLER_BYTES_PER_COLUMN = 16  # at the least, since a filler costs a null in every column
_LEAST_FILLER_BYTES = 128

# Java's serializer holds on to the last 100 batches that a task wrote to or read from the disk.
_CACHED_BATCH_BYTES = 256 * 1024
_CACHED_BATCH_ROWS = 512
_session_settings = threading.Lock()


def in_bounded_batches(runtime: SparkRuntime, frame: DataFrame) -> DataFrame:
    """`frame` as the input of a `mapInArrow` whose function reads it through `real_rows`."""
    filler_bytes = max(BATCH_BYTES // runtime.arrow_batch_rows, _LEAST_FILLER_BYTES)
    return _with_fillers(frame, filler_bytes)


def cached(runtime: SparkRuntime, frame: DataFrame, resources: contextlib.ExitStack) -> DataFrame:
    """`frame`, on the executors' disks until `resources` close. Its first column is never null."""
    from pyspark.sql import functions

    rows = min(_CACHED_BATCH_ROWS, _CACHED_BATCH_BYTES // (8 * len(frame.columns)) + 1)
    padded = _with_fillers(frame, _CACHED_BATCH_BYTES // rows)
    if padded is not frame:
        padded = padded.select(f"{FILLED_ROW}.*")
    kept = persist(runtime, padded, rows, resources).frame
    return kept.where(functions.col(quoted(frame.columns[0])).isNotNull())


class Persisted(NamedTuple):
    """The frame to read from now on. If the server refused a cache, each job computes it again."""

    frame: DataFrame
    is_cached: bool


def persist(
    runtime: SparkRuntime, frame: DataFrame, batch_rows: int, resources: contextlib.ExitStack
) -> Persisted:
    """Cache `frame` on disk, in batches of at most this many rows, until `resources` close."""
    from pyspark import StorageLevel
    from pyspark.errors import PySparkException

    settings = {
        "spark.sql.inMemoryColumnarStorage.batchSize": str(batch_rows),
        # Spark switches this off for a cache, and to do so gives it a copy of all the settings.
        "spark.sql.sources.bucketing.autoBucketedScan.enabled": "true",
    }
    # Servers refuse in many words. If the query is at fault, its first job will say so.
    refusals = (PySparkException,) if runtime.is_connect else ()
    with swallowed(logger, "asking the server for a cache", *refusals):
        if runtime.is_connect:
            frame = _pin_plan(frame, resources)
        with _session_settings, contextlib.ExitStack() as undo:
            with swallowed(logger, "setting the size of a cache's batches", *refusals):
                undo.enter_context(configured(runtime, settings))
            resources.callback(frame.persist(StorageLevel.DISK_ONLY).unpersist)
        return Persisted(frame, is_cached=True)
    return Persisted(frame, is_cached=False)


def _pin_plan(frame: DataFrame, resources: contextlib.ExitStack) -> DataFrame:
    """Put a frame behind a view, whose plan the server keeps.

    Otherwise Connect plans it anew for each action, with new seeds for rand(), a new listing of its
    files, and partitions for the executors of the moment. It then has other rows, and no cache.
    """
    spark, name = frame.sparkSession, f"sparktrain_{uuid.uuid4().hex}"
    frame.createTempView(name)
    resources.callback(spark.catalog.dropTempView, name)
    return spark.table(name)


@contextlib.contextmanager
def configured(runtime: SparkRuntime, settings: Mapping[str, str]) -> Iterator[None]:
    conf = runtime.spark.conf
    with contextlib.ExitStack() as undo:
        for name, value in settings.items():
            if (before := conf.get(name)) != value and before is not None:
                if conf.get(name, None) is None:
                    undo.callback(conf.unset, name)
                else:
                    undo.callback(conf.set, name, before)
                conf.set(name, value)
        yield


def varying_bytes(frame: DataFrame) -> Column:
    """About how many bytes a row has in the columns whose size varies."""
    from pyspark.sql import functions as F

    varying = (field for field in frame.schema if _width(field.dataType) is None)
    return _sum([F.lit(0), *(_bytes_in(F.col(quoted(x.name)), x.dataType) for x in varying)])


def _with_fillers(frame: DataFrame, filler_bytes: int) -> DataFrame:
    """One column that holds each row as a struct, or `frame` itself if its rows can't be large."""
    from pyspark.sql import functions as F

    if all(_width(field.dataType) for field in frame.schema):
        return frame
    filler_bytes = max(filler_bytes, _FILLER_BYTES_PER_COLUMN * len(frame.columns))
    fillers = F.array_repeat(F.lit(None), (varying_bytes(frame) / filler_bytes).cast("int"))
    return frame.select(F.explode(F.concat(F.array(F.struct("*")), fillers)).alias(FILLED_ROW))


def _width(kind: DataType) -> int | None:
    """The bytes of one value, or None if they vary."""
    name = kind.typeName()
    if name in ("array", "map", "struct", "string", "binary") or hasattr(kind, "sqlType"):
        return None
    return _WIDTHS.get(name, 8)


def _bytes_in(value: Column, kind: Any) -> Column:
    from pyspark.sql import functions as F

    def counted(count: Column) -> Column:
        return F.greatest(count, F.lit(0)).cast("long")  # for a null, it is null or -1

    if (width := _width(kind)) is not None:
        return F.lit(width)
    if hasattr(kind, "sqlType"):
        return _bytes_in(F.unwrap_udt(value), kind.sqlType())
    if kind.typeName() == "struct":
        return _sum([F.lit(0), *(_bytes_in(value[one.name], one.dataType) for one in kind)])
    if kind.typeName() in ("string", "binary"):
        return counted(F.octet_length(value))

    def elements(array: Column, kind: Any) -> Column:
        if (width := _width(kind)) is not None:
            return counted(F.size(array)) * width
        start = F.lit(0).cast("long")
        return counted(F.aggregate(array, start, lambda total, x: total + _bytes_in(x, kind) + 4))

    if kind.typeName() == "array":
        return elements(value, kind.elementType)
    return elements(F.map_keys(value), kind.keyType) + elements(F.map_values(value), kind.valueType)


def _sum(terms: Sequence[Column]) -> Column:
    """Add them as a balanced tree, since Spark walks an expression by recursion."""
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]
