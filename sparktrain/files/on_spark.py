"""Files that the driver doesn't read by itself, and Arrow tables that Spark is to work on."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.logging import swallowed
from sparktrain.errors import DataError
from sparktrain.files import folders
from sparktrain.files.delimited import HEAD_LINES, Delimited
from sparktrain.files.options import TableOptions, say
from sparktrain.files.text import not_an_object
from sparktrain.runtime.frame_batches import BATCH_BYTES, real_rows, slices
from sparktrain.runtime.outbox import hold_back
from sparktrain.runtime.spark.frames.batches import cached, configured, in_bounded_batches
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task, read_reports
from sparktrain.storage.locations import escape_pattern
from sparktrain.storage.spark_defaults import resolve

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession
    from pyspark.sql.types import StructType

logger = logging.getLogger(__name__)

_BROKEN, _ABSENT = "sparktrain broken line", "sparktrain absent key"
_MOST_NOTICES = 20
# A quoted value may hold line breaks, so no file may be split between tasks.
_WHOLE_FILES = dict.fromkeys(
    ("spark.sql.files.maxPartitionBytes", "spark.sql.files.openCostInBytes"), str(2**42)
)


@dataclass(frozen=True)
class SparkReader:
    """Makes DataFrames that last until `resources` close. `session` is called only when needed.

    Attributes:
        is_wanted: Whether Spark is to do the work even for a small file.
    """

    session: Callable[[], SparkSession]
    resources: contextlib.ExitStack
    is_wanted: bool

    @property
    def runtime(self) -> SparkRuntime:
        return SparkRuntime(self.session())

    def format_of(self, given: TableOptions) -> str:
        """Find the format of what is not on this machine, or refuse it."""
        data, is_name = given.data, re.fullmatch(r"\w+(\.\w+){0,2}", given.data)
        named = given.format or folders.format_of(data)
        if named == "table" or (not named and is_name and self.session().catalog.tableExists(data)):
            return "table"
        named = given.format or folders.format_of_files(data, [data], "")
        self.session()  # before the import, since it finds PySpark
        from pyspark.errors import AnalysisException

        with contextlib.suppress(AnalysisException):  # there is no log
            folders.refuse_logged_table(data, self._files(f"{data.rstrip('/')}/{folders.LOGS}"))
        return named or folders.format_of_files(data, self._files(data))

    def read(
        self, path: str, given: TableOptions, wanted: Sequence[str], width: int
    ) -> tuple[DataFrame, TableOptions]:
        """Give the rows, and the options with what was found out."""
        if given.format == "table":
            return self.session().table(path), given
        files = self._files(path)
        for own in (resolve(x).location.rstrip("/") for x in given.own_folders()):
            is_inside = own.startswith(f"{resolve(path).location.rstrip('/')}/")
            if is_inside and any(f"{urlsplit(own).path}/" in file for file in files):
                raise DataError(f"{own} would be read as rows of {given.data}. Put it outside.")
        if given.format in ("csv", "tsv"):
            return self._read_delimited(path, files, given, wanted)
        # Spark looks either for partitions or for other subfolders, and skips the rest in silence.
        outside = [file for file in files if not folders.partition_values(file, given.data)]
        if (is_partitioned := len(outside) < len(files)) and outside:
            raise DataError(f"{outside[0]} is outside the partitions of its folder. Move it in.")
        reader = self.session().read.options(recursiveFileLookup=not is_partitioned)
        if given.format == "jsonl":
            return self._read_json(reader, path, given), given
        reader = reader.options(numFeatures=width) if width else reader
        return reader.format(given.format).load(path), given

    def frame_of(self, table: pa.Table) -> DataFrame:
        """Let one task carry the rows, since only Spark 4 takes an Arrow table as it is."""
        plain = table.rename_columns(plain_names(table.num_columns)).combine_chunks()
        stream, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(stream, plain.schema, options=options) as writer:
            for batch in plain.to_batches():
                for part in slices(batch, BATCH_BYTES):
                    writer.write_batch(part)
        carrying = partial(_carry, stream.getvalue().to_pybytes())
        task = self.resources.enter_context(self.runtime.shipped(carrying))
        one_row = self.session().range(1, numPartitions=1)
        return one_row.mapInArrow(task, spark_schema(plain.schema)).toDF(*table.column_names)

    def _files(self, path: str) -> list[str]:
        reader = self.session().read.format("binaryFile").options(recursiveFileLookup=True)
        return sorted(map(unquote, reader.load(path).inputFiles()))

    def _read_json(self, reader: DataFrameReader, path: str, given: TableOptions) -> DataFrame:
        options = {"columnNameOfCorruptRecord": _BROKEN, "encoding": given.encoding}
        frame = reader.options(lineSep="\n", **options).json(path)
        if _BROKEN in frame.columns:
            # Spark refuses a query of that column alone, so this one names a second.
            broken, absent = quoted(_BROKEN), quoted(_ABSENT)
            lines = reader.schema(f"{broken} STRING, {absent} STRING").json(path)
            found = lines.where(f"coalesce({broken}, {absent}) IS NOT NULL").head()
            way_out = "In a large or remote file, write each object on one line"
            raise not_an_object(given.data, found[0] if found else "", way_out)
        with swallowed(logger, "caching the rows, which a server may refuse", Exception):
            self.resources.callback(frame.cache().unpersist)
        return frame

    def _read_delimited(
        self, path: str, files: list[str], given: TableOptions, wanted: Sequence[str]
    ) -> tuple[DataFrame, TableOptions]:
        from pyspark.sql import functions as F

        def lines(path: str) -> DataFrame:  # with their bytes as they are
            text = self.session().read.text(path, lineSep="\n", recursiveFileLookup=True)
            return text.select(F.input_file_name(), F.col("value").cast("binary"))

        def head(file: str) -> list[bytes]:
            return [b"\n".join(row[1] for row in lines(escape_pattern(file)).head(HEAD_LINES))]

        runtime = self.runtime
        self.resources.enter_context(configured(runtime, _WHOLE_FILES))
        reader = Delimited.of(((file, head(file)) for file in files), given, wanted)
        places = plain_names(len(reader.names))
        schema = pa.schema(dict.fromkeys(places, pa.string()))
        work = partial(_parse, reader, places)
        parsing = runtime.lazy_map(in_bounded_batches(runtime, lines(path)), work, schema)
        parsed = self.resources.enter_context(parsing).select(F.lit(1).alias("present"), "*")
        parsed = cached(runtime, parsed, self.resources)
        reports = runtime.collect("reading", parsed.select("report").dropna())
        notices = {notice for some in read_reports(x.report for x in reports) for notice in some}
        for notice in sorted(notices)[:_MOST_NOTICES]:
            say(notice)
        frame = parsed.where("report IS NULL").select(places).toDF(*reader.names)
        return frame, replace(given, delimiter=reader.layout.separator)


def plain_names(count: int) -> list[str]:
    """Spark parses the names of a task's columns, so the user's don't pass through one."""
    return [f"c{at}" for at in range(count)]


def spark_schema(schema: pa.Schema) -> StructType:
    """A time with no zone stays one, so that the session's zone can't shift it."""
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    kinds = (from_arrow_type(kind, prefer_timestamp_ntz=True) for kind in schema.types)
    return StructType(list(map(StructField, schema.names, kinds)))


def _carry(stream: bytes, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        yield from pa.ipc.open_stream(stream)


def _parse(reader: Delimited, places: list[str], task: Task) -> list[str]:
    """Turn the lines of whole files into rows, and return the notices."""
    notices: list[str] = []

    def rows() -> Iterator[pa.RecordBatch]:
        pieces = itertools.chain.from_iterable(map(_by_file, real_rows(task.batches)))
        for file, of_file in itertools.groupby(pieces, lambda piece: piece[0]):
            # A line feed goes only between lines, since in UTF-16 it is half a character.
            chunks = (b"\n" + x if at else x for at, (_, x) in enumerate(of_file))
            for batch in reader.batches(file, chunks, notices.append):
                yield pa.record_batch(batch.columns, places)

    task.output = hold_back(rows())
    return notices


def _by_file(batch: pa.RecordBatch) -> Iterator[tuple[str, bytes]]:
    files, lines = batch.columns
    changes = np.flatnonzero(pc.not_equal(files[1:], files[:-1])) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(files)]):
        yield unquote(files[start].as_py()), b"\n".join(lines[start:stop].to_pylist())
