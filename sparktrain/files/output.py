"""The folder that `predict` writes. Only earlier predictions in it are ever replaced.

Its files are alike whether Spark or the driver writes them.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import datetime
import json
import math
import os
import re
import shutil
import tempfile
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pyarrow as pa

from sparktrain.data.ragged import is_text
from sparktrain.errors import StorageError
from sparktrain.files.folders import format_of
from sparktrain.files.text import FORMULA, NUMBER, guard_formulas
from sparktrain.runtime.spark.frames.batches import configured
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.folders import DRAFT, open_folder
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage.locations import escape_pattern, local_path
from sparktrain.storage.spark_defaults import resolve
from sparktrain.storage.systems.modes import Modes

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession
    from pyspark.sql.types import StructField

_PART = re.compile(r"part-\d+-(?P<write>[0-9a-f-]{36})[-.][\w.-]+")
_PREDICTION = re.compile(r'(^|[,\t{])"?prediction"?([,\t:]|$)')  # in a header, or a line of JSON
_SUCCESS = "_SUCCESS"
_SUFFIXES = {"csv": ".csv", "tsv": ".csv", "jsonl": ".json"}
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_AS_THEY_ARE = {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
_BATCH_ROWS = 10_000


class SparkOutput:
    """The folder as Spark writes it. It is checked at once, so a refusal comes before the work."""

    def __init__(self, spark: SparkSession, out: str, *, overwrite: bool) -> None:
        self._spark, self._path = spark, out.rstrip("/")
        runtime = SparkRuntime(spark)
        self._folder = open_folder(runtime, out)
        is_on_a_disk = local_path(resolve(out).location) is not None
        self._may_scatter = is_on_a_disk and not runtime.platform.is_local
        self._outdated = _find_outdated(out, overwrite, self._folder.names(), self._are_predictions)

    def write(self, frame: DataFrame, input_format: str, rows: int = 0) -> None:
        """Write in the format that the folder's name says, or else in that of the input."""
        kind = format_of(self._path) or input_format

        def write(path: str, mode: str) -> None:
            _write_by_spark(frame, kind, path, mode)
            if self._may_scatter and (found := self._count(kind, path)) < rows:
                raise StorageError(
                    f"Only {found:,} of {rows:,} predictions have arrived in {self._path}, since "
                    "some executors have a disk of their own. Give a URI that all of them reach, "
                    "such as hdfs:///scored or s3a://bucket/scored."
                )

        self._folder.replace(self._outdated, write)

    def _count(self, kind: str, path: str) -> int:
        """Count the rows that Spark's driver sees. Spark calls a write a success without them."""
        reader = self._spark.read.option("pathGlobFilter", "part-*").schema("anything string")
        if kind in _DELIMITERS:
            options: dict[str, Any] = {"header": True, "multiLine": True, "escape": '"'}
            return reader.csv(escape_pattern(path), sep=_DELIMITERS[kind], **options).count()
        return reader.load(escape_pattern(path), "text" if kind == "jsonl" else "parquet").count()

    def _are_predictions(self, parts: list[str]) -> bool:
        paths = [f"{escape_pattern(self._path)}/{name}" for name in parts]
        if format_of(parts[0]) == "parquet":
            return "prediction" in self._spark.read.parquet(paths[0]).columns
        first = self._spark.read.text(paths).head()
        return first is None or bool(_PREDICTION.search(first.value))


class LocalOutput:
    """The same folder, written by the driver."""

    def __init__(self, out: str, *, overwrite: bool) -> None:
        self._out, self._path = out, Path(local_path(out) or "")
        with self._reporting():
            if self._path.is_file() and self._path.stat().st_size:
                raise StorageError(f"{out} is a file, but --out is a folder. Name another.")
            names = sorted(os.listdir(self._path)) if self._path.is_dir() else []
            self._outdated = _find_outdated(out, overwrite, names, self._are_predictions)

    def write(self, table: pa.Table, input_format: str) -> None:
        kind = format_of(self._out.rstrip("/")) or input_format
        name = f"part-00000-{uuid.uuid4()}-c000{_SUFFIXES.get(kind, '.snappy.parquet')}"
        with self._reporting():
            if self._path.is_file():  # an empty file, as mktemp leaves
                self._path.unlink()
            self._path.mkdir(parents=True, exist_ok=True)
            modes = Modes()
            modes.adopt(str(self._path), (str(self._path / old) for old in self._outdated))
            with tempfile.TemporaryDirectory(prefix=DRAFT, dir=self._path) as draft:
                with modes.create(f"{draft}/{name}"):
                    _write_by_driver(table, kind, Path(draft, name))
                Path(draft, name).rename(self._path / name)
            self._clear()
            with modes.create(str(self._path / _SUCCESS)):
                pass

    def _clear(self) -> None:
        for name in self._outdated:
            (self._path / name).unlink(missing_ok=True)
            (self._path / f".{name}.crc").unlink(missing_ok=True)  # Hadoop's checksum
        for left in self._path.glob(f"{DRAFT}*"):  # by a process that was killed
            shutil.rmtree(left, ignore_errors=True)

    def _are_predictions(self, parts: list[str]) -> bool:
        import pyarrow.parquet as pq

        if format_of(parts[0]) == "parquet":
            return "prediction" in pq.read_schema(self._path / parts[0]).names
        for name in parts:
            with (self._path / name).open(encoding="utf-8", errors="replace") as file:
                if first := file.readline():
                    return bool(_PREDICTION.search(first))
        return True

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Could not write to {self._out}: {error}") from None


def _find_outdated(
    out: str, overwrite: bool, names: list[str], are_predictions: Callable[[list[str]], bool]
) -> list[str]:
    """Find those of a folder's `names` that new predictions replace."""
    if not (overwrite or all(name.startswith(DRAFT) for name in names)):
        raise StorageError(f"{out} is not empty. Give --overwrite, or another --out.")
    writes: dict[str, list[str]] = {}
    for part in filter(None, map(_PART.fullmatch, names)):
        writes.setdefault(part["write"], []).append(part[0])
    for parts in writes.values():
        if not are_predictions(parts):
            raise StorageError(
                f"{out} holds a table that is not predictions ({parts[0]}), and --overwrite "
                "replaces only those. Name another --out."
            )
    return [name for name in names if name == _SUCCESS or _PART.fullmatch(name)]


def _write_by_spark(frame: DataFrame, kind: str, path: str, mode: str) -> None:
    # The classes AA and Aa each have a column.
    with configured(SparkRuntime(frame.sparkSession), {"spark.sql.caseSensitive": "true"}):
        if kind in _DELIMITERS:
            cells = frame.select(*map(_as_cells, frame.schema)).toDF(*_header(frame.columns))
            writer = cells.write.mode(mode).options(**_AS_THEY_ARE)
            writer.csv(path, sep=_DELIMITERS[kind], header=True, escape='"')
        else:
            frame.write.mode(mode).format("json" if kind == "jsonl" else "parquet").save(path)


def _write_by_driver(table: pa.Table, kind: str, path: Path) -> None:
    if kind not in (*_DELIMITERS, "jsonl"):
        import pyarrow.parquet as pq

        pq.write_table(table, path)
        return
    for at, field in enumerate(table.schema):
        if pa.types.is_float32(field.type):  # or 0.1 would be written as 0.10000000149011612
            table = table.set_column(at, field.name, table[at].cast("string").cast("double"))
    with path.open("w", encoding="utf-8", newline="") as file:
        if kind in _DELIMITERS:
            _write_delimited(table, file, _DELIMITERS[kind])
        else:
            batches = table.to_batches(_BATCH_ROWS)
            file.writelines(f"{_as_json(row)}\n" for x in batches for row in x.to_pylist())


def _write_delimited(table: pa.Table, file: TextIO, delimiter: str) -> None:
    # The writer quotes only the line breaks that it ends its own lines with.
    lines = types.SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n"))
    writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(_header(table.column_names))
    for batch in table.to_batches(_BATCH_ROWS):
        writer.writerows(zip(*map(_cells, batch.columns), strict=True))


def _cells(column: pa.Array) -> Iterator[Any]:
    if is_text(column.type):
        return iter(guard_formulas(column).to_pylist())
    if pa.types.is_nested(column.type) or pa.types.is_boolean(column.type):
        return (None if value is None else _as_json(value) for value in column.to_pylist())
    return map(_plain_value, column.to_pylist())


def _plain_value(value: Any) -> Any:
    """Give a value that JSON can hold, in the form in which Spark's JSON has it."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case float() | int() | str() | None:
            return value
        case list() | tuple():
            return list(map(_plain_value, value))
        case dict():
            return {key: _plain_value(item) for key, item in value.items() if item is not None}
        case datetime.datetime():
            return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)


def _as_cells(field: StructField) -> Column:
    from pyspark.sql import functions as F

    column, kind = F.col(quoted(field.name)), field.dataType.typeName()
    if kind == "string":
        return F.regexp_replace(column, f"^(?={FORMULA})(?!{NUMBER})", "'")
    return F.to_json(column) if kind in ("array", "map", "struct") else column


def _header(names: list[str]) -> list[str]:
    return list(guard_formulas(pa.array(names, pa.string())).to_pylist())


def _as_json(value: Any) -> str:
    return json.dumps(_plain_value(value), separators=(",", ":"), ensure_ascii=False)
