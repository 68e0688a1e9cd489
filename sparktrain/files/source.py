"""A command's table, in each format: an Arrow table if its files are small, or else a DataFrame."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from sparktrain.errors import DataError
from sparktrain.files import folders, sharing, text
from sparktrain.files.delimited import Delimited
from sparktrain.files.on_spark import SparkReader
from sparktrain.files.options import TableOptions, name_key, no_column, say
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.storage.locations import escape_pattern, has_scheme, local_path
from sparktrain.storage.spark_defaults import resolve

Rows: TypeAlias = Any  # an Arrow table, or a DataFrame


@dataclass(frozen=True)
class Source:
    """Rows as they are in the file, with the options that were given or found out."""

    rows: Rows
    options: TableOptions

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Each column's type. A struct's fields take its place."""
        return {x.name: x.kind for field in frame_of(self.rows).schema for x in field.leaves()}

    @property
    def has_types(self) -> bool:
        """Whether a string in it was meant as a string."""
        return self.options.format not in ("csv", "tsv", "jsonl")

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its letter case and spacing."""
        if name in self.kinds:
            return name
        for column in self.kinds:
            if name_key(column) == name_key(name):
                return column
        names = list(self.kinds)
        raise no_column(self.options.data, name, names, f"It has {names[:30]}.")


def read(spark: SparkReader, given: TableOptions, wanted: Sequence[str], width: int = 0) -> Source:
    """`wanted` are columns that a header should have. `width` is that of libsvm's vectors."""
    location = local_path(given.data)
    if given.format == "table" or not (location and Path(location).exists()):
        return _read_by_name(spark, given, wanted, width)
    _say_which_disk(given.data)
    listed = folders.files_in(path := Path(location).absolute())
    if not (files := folders.without_subfolders(path, listed, given.own_folders())):
        raise DataError(f"{given.data} has no rows.")
    given = replace(given, format=given.format or folders.format_of_files(given.data, files))
    for file in files if given.format != "parquet" else ():
        text.check_limits(file, is_json=given.format == "jsonl")
    # Spark is given a small file's rows, since its executors may not see the driver's disk.
    is_sparks = spark.is_wanted and given.format == "parquet" and sharing.runs_here(spark.runtime)
    if (
        folders.suit_driver(files)
        and not is_sparks
        and (source := _read_here(path, files, given, wanted))
    ):
        return source
    if files != listed or not folders.suit_hadoop(path, files):
        path = folders.link_files(path, files, spark.resources)
        files = folders.files_in(path)
    _require_shared(spark, given, files)
    return Source(*spark.read(f"file://{escape_pattern(path)}", given, wanted, width))


def _read_by_name(
    spark: SparkReader, given: TableOptions, wanted: Sequence[str], width: int
) -> Source:
    """Read a pattern, a catalog's table, or a path that this machine does not have."""
    location = given.format != "table" and local_path(given.data)
    if location and (matches := glob.glob(location)):
        _say_which_disk(given.data)
        _require_shared(spark, given, [x for one in matches for x in folders.files_in(Path(one))])
        start = "" if os.path.isabs(location) else f"{escape_pattern(os.getcwd())}/"
        pattern = f"file://{start}{location}"
        given = replace(given, format=spark.format_of(replace(given, data=pattern)))
        return Source(*spark.read(pattern, given, wanted, width))
    # Spark may know of other paths, but only if it has settings of its own.
    has_settings = spark.is_wanted or os.environ.keys() & {"SPARK_HOME", "SPARK_CONF_DIR"}
    is_plain = location and not set(location) & set("*?[{\\")
    if is_plain and folders.format_of(location) and not has_settings:
        raise DataError(f"{given.data} does not exist.")
    given = replace(given, format=spark.format_of(given))
    return Source(*spark.read(given.data, given, wanted, width))


def _say_which_disk(data: str) -> None:
    """Spark's default file system may have other rows under the same path."""
    if not has_scheme(data) and has_scheme(uri := resolve(data).location):
        say(f"Reading {data} from this machine's disk. For Spark's file system, write {uri}.")


def _require_shared(spark: SparkReader, given: TableOptions, files: list[Path]) -> None:
    if host := sharing.host_without(spark.runtime, files):
        raise DataError(
            f"{given.data} is on this machine's disk, which the executor on {host} does not see. "
            "Only small files of CSV, JSON or plain Parquet can be sent to executors. Copy it to "
            "storage that they reach, and give its URI, such as hdfs:///data or s3a://bucket/data."
        )


def _read_here(
    path: Path, files: list[Path], given: TableOptions, wanted: Sequence[str]
) -> Source | None:
    """Give None for what only Spark knows the meaning of."""
    if given.format in ("csv", "tsv"):
        reader = Delimited.of(((str(x), text.chunks_of(x)) for x in files), given, wanted)
        batches = (x for one in files for x in reader.batches(str(one), text.chunks_of(one), say))
        table = pa.Table.from_batches(batches, pa.schema(dict.fromkeys(reader.names, pa.string())))
        return Source(table, replace(given, delimiter=reader.layout.separator))
    # Spark infers the types of partition columns, and keeps a log of the files that a stream wrote.
    is_partitioned = any(folders.partition_values(str(file), given.data) for file in files)
    if is_partitioned or (path / "_spark_metadata").exists():
        return None
    if given.format == "jsonl":
        return Source(text.read_json(files, given.encoding), given)
    table = _read_parquet(files) if given.format == "parquet" else None
    return None if table is None else Source(table, given)


def _read_parquet(files: list[Path]) -> pa.Table | None:
    import pyarrow.parquet as pq

    tables = []
    for file in files:
        try:
            tables.append(pq.ParquetFile(file).read())
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"Could not read {file} as Parquet: {error}") from None
    # Arrow overlooks what Spark notes of Vectors, collations and the zones of timestamps.
    noted = (tables[0].schema.metadata or {}).get(b"org.apache.spark.sql.parquet.row.metadata", b"")
    if any(word in noted for word in (b'"udt"', b"__COLLATIONS", b'"timestamp"', b"char(")):
        return None
    if any(table.schema != tables[0].schema for table in tables):
        return None
    frame = LocalFrame(pa.concat_tables(tables), keeps_clocks=True)  # with Spark's types
    return None if any(field.kind == "mixed" for field in frame.schema) else frame.data
