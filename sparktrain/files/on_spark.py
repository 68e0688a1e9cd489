"""Files that the driver doesn't read by itself, and Arrow tables that Spark is to work on."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.errors import DataError
from sparktrain.files.delimited import Delimited, Say
from sparktrain.files.json_objects import not_an_object
from sparktrain.files.layout import HEAD_LINES
from sparktrain.files.options import ReadOptions
from sparktrain.runtime.failures import failure_report, read_report
from sparktrain.runtime.link.heartbeats import beating, ticking
from sparktrain.runtime.outbox import after_input
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.frames.batches import (
    BATCH_BYTES,
    cached,
    in_bounded_batches,
    real_rows,
    slices,
)
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.passes import collect
from sparktrain.storage.locations import escaped

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

    from sparktrain.cli.session import LazySpark

_BROKEN = "sparktrain broken line"
_MOST_NOTICES = 20
# A quoted value may hold line breaks, so no file may be split between tasks.
_WHOLE_FILES = dict.fromkeys(
    ("spark.sql.files.maxPartitionBytes", "spark.sql.files.openCostInBytes"), str(2**42)
)


def read_delimited(
    spark: LazySpark, path: str, given: ReadOptions, wanted: Sequence[str], say: Say
) -> tuple[DataFrame, Delimited]:
    from pyspark.sql import functions as F

    def lines(path: str) -> DataFrame:
        text = spark.session.read.text(path, lineSep="\n")  # which leaves the bytes as they are
        return text.select(F.input_file_name(), F.col("value").cast("binary"))

    def head(file: str) -> list[bytes]:
        return [b"\n".join(row[1] for row in lines(escaped(file)).head(HEAD_LINES))]

    spark.configure(_WHOLE_FILES)
    cluster, every_line = spark.cluster, lines(path)
    files = sorted(map(unquote, every_line.inputFiles()))
    reader = Delimited.of(((file, head(file)) for file in files), given, wanted)
    task = spark.resources.enter_context(shipping.task(cluster, _Parsing(reader)))
    schema = ", ".join(f"c{at} string" for at in range(len(reader.names) + 1))
    parsed = in_bounded_batches(cluster, every_line).mapInArrow(task, schema)
    parsed = cached(cluster, parsed, spark.resources)
    reports = collect(cluster, "reading", parsed.where("c0 != ''").select("c0").distinct())
    notices = sorted({notice for (report,) in reports for notice in read_report(report)})
    for notice in notices[:_MOST_NOTICES]:
        say(notice)
    return parsed.where("c0 = ''").drop("c0").toDF(*reader.names), reader


def read_json(spark: LazySpark, path: str, given: ReadOptions) -> DataFrame:
    options = {"columnNameOfCorruptRecord": _BROKEN, "encoding": given.encoding, "lineSep": "\n"}
    frame = spark.session.read.options(**options).json(path).cache()
    spark.resources.callback(frame.unpersist)
    broken = frame.select(quoted(_BROKEN)).dropna().head(1) if _BROKEN in frame.columns else []
    for (line,) in broken:
        way_out = "In a large or remote file, write each object on one line."
        raise DataError(f"{not_an_object(given.data, line)}. {way_out}")
    return frame


def as_frame(spark: LazySpark, table: pa.Table) -> DataFrame:
    """By one task that carries the rows: only Spark 4 takes an Arrow table as it is."""
    plain = table.rename_columns([f"c{at}" for at in range(table.num_columns)]).combine_chunks()
    stream, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(stream, plain.schema, options=options) as writer:
        for batch in plain.to_batches():
            for part in slices(batch, BATCH_BYTES):
                writer.write_batch(part)
    carrying = shipping.task(spark.cluster, _Carrying(stream.getvalue().to_pybytes()))
    task, one_row = spark.resources.enter_context(carrying), spark.session.range(1, numPartitions=1)
    return one_row.mapInArrow(task, spark_schema(plain.schema)).toDF(*table.column_names)


def spark_schema(schema: pa.Schema) -> StructType:
    """A time with no zone stays one, so that the session's zone can't shift it."""
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    kinds = (from_arrow_type(kind, prefer_timestamp_ntz=True) for kind in schema.types)
    return StructType(list(map(StructField, schema.names, kinds)))


@dataclass(frozen=True)
class _Carrying:
    """The task that gives the batches of an Arrow stream."""

    stream: bytes

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _ in batches:
            yield from pa.ipc.open_stream(self.stream)


@dataclass(frozen=True)
class _Parsing:
    """The task that turns whole files' lines into rows.

    Its first column is empty for a row of data. The last row has the notices there, or the error.
    """

    reader: Delimited

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        notices: list[str] = []
        try:
            with beating() as tick:
                yield from after_input(self._rows(ticking(real_rows(batches), tick), notices))
            report = json.dumps(notices)
        except Exception as error:
            report = failure_report(error)
        for _ in batches:
            pass
        yield _numbered([pa.array([report]), *[pa.nulls(1, pa.string())] * len(self.reader.names)])

    def _rows(
        self, batches: Iterable[pa.RecordBatch], notices: list[str]
    ) -> Iterator[pa.RecordBatch]:
        pieces = itertools.chain.from_iterable(map(_by_file, batches))
        for file, of_file in itertools.groupby(pieces, lambda piece: piece[0]):
            # A line feed goes only between lines, since in UTF-16 it is half a character.
            chunks = (b"\n" + x if at else x for at, (_, x) in enumerate(of_file))
            for batch in self.reader.batches(file, chunks, notices.append):
                yield _numbered([pa.repeat("", len(batch)), *batch.columns])


def _by_file(batch: pa.RecordBatch) -> Iterator[tuple[str, bytes]]:
    files, lines = batch.columns
    changes = np.flatnonzero(pc.not_equal(files[1:], files[:-1])) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(files)]):
        yield unquote(files[start].as_py()), b"\n".join(lines[start:stop].to_pylist())


def _numbered(columns: list[pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(columns, [f"c{at}" for at in range(len(columns))])
