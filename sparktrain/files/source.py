"""A command's table, in each format."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from sparktrain.cli.notices import say
from sparktrain.cli.session import LazySpark
from sparktrain.data import kinds
from sparktrain.errors import DataError
from sparktrain.files import on_spark, paths
from sparktrain.files.delimited import Delimited
from sparktrain.files.json_objects import read_json
from sparktrain.files.limits import check_text_file
from sparktrain.files.lines import chunks_of
from sparktrain.files.names import folded, no_column
from sparktrain.files.options import ReadOptions
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.summaries import is_spark
from sparktrain.storage.locations import escaped

Rows: TypeAlias = Any  # an Arrow table, or a DataFrame
_OF_OUR_READERS = "csv", "tsv", "jsonl"


@dataclass(frozen=True)
class Source:
    """Rows as they are in the file, with the options that were given or found out."""

    rows: Rows
    options: ReadOptions

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Each column's type."""
        of_type = kinds.of_spark if is_spark(self.rows) else kinds.of_arrow
        attribute = "dataType" if is_spark(self.rows) else "type"
        return {field.name: of_type(getattr(field, attribute)) for field in self.rows.schema}

    @property
    def has_types(self) -> bool:
        """Whether a string in it was meant as a string."""
        return self.options.format not in _OF_OUR_READERS

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its letter case and spacing."""
        if name in self.kinds:
            return name
        if folded(name) in self._spelled:
            return self._spelled[folded(name)]
        names = list(self.kinds)
        raise no_column(self.options.data, name, names, f"It has {names[:30]}.")

    def on(self, spark: LazySpark) -> Source:
        """With the rows in a DataFrame."""
        if is_spark(self.rows):
            return self
        return replace(self, rows=on_spark.as_frame(spark, self.rows))

    @cached_property
    def _spelled(self) -> dict[str, str]:
        return {folded(name): name for name in self.kinds}


def read(spark: LazySpark, given: ReadOptions, wanted: Sequence[str], width: int = 0) -> Source:
    """`wanted` are columns that a header should have. `width` is that of libsvm's vectors."""
    local = None if given.format == "table" else paths.on_this_machine(given.data)
    if not local:
        given = replace(given, format=given.format or _remote_format(spark, given.data))
        return _by_spark(spark, given.data, given, wanted, width)
    if not (files := paths.files_in(local)):
        raise DataError(f"{given.data} has no rows.")
    given = replace(given, format=given.format or paths.format_of_parts([local, *files]))
    for file in files if given.format != "parquet" else ():
        check_text_file(file, is_json=given.format == "jsonl")
    if given.format in _OF_OUR_READERS and paths.suits_driver(local, files):
        spark.expect_few_rows()
        return _by_driver(files, given, wanted)
    path = escaped(paths.reachable(local, files, spark.resources))
    return _by_spark(spark, path, given, wanted, width)


def _by_driver(files: list[Path], given: ReadOptions, wanted: Sequence[str]) -> Source:
    if given.format == "jsonl":
        return Source(read_json(files, given.encoding), given)
    reader = Delimited.of(((str(file), chunks_of(file)) for file in files), given, wanted)
    batches = [x for file in files for x in reader.batches(str(file), chunks_of(file), say)]
    table = pa.Table.from_batches(batches, reader.schema)
    unused = [name for name in reader.unnamed if table[name].null_count == len(table)]
    return Source(table.drop_columns(unused), replace(given, delimiter=reader.layout.delimiter))


def _by_spark(
    spark: LazySpark, path: str, given: ReadOptions, wanted: Sequence[str], width: int
) -> Source:
    if given.format in ("csv", "tsv"):
        frame, reader = on_spark.read_delimited(spark, path, given, wanted, say)
        unused = [name for name in reader.unnamed if frame.select(quoted(name)).dropna().isEmpty()]
        return Source(frame.drop(*unused), replace(given, delimiter=reader.layout.delimiter))
    if given.format == "jsonl":
        return Source(on_spark.read_json(spark, path, given), given)
    if given.format == "table":
        return Source(spark.session.table(path), given)
    options = {"numFeatures": width} if width and given.format == "libsvm" else {}
    return Source(spark.session.read.format(given.format).options(**options).load(path), given)


def _remote_format(spark: LazySpark, data: str) -> str:
    if named := paths.format_of(data):
        return named
    if re.fullmatch(r"\w+(\.\w+){0,2}", data) and spark.session.catalog.tableExists(data):
        return "table"
    return paths.format_of_parts(spark.session.read.format("binaryFile").load(data).inputFiles())
