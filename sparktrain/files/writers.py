"""Rows as files of each format, which are alike whether Spark or the driver writes them."""

from __future__ import annotations

import csv
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pyarrow as pa

from sparktrain.cli.session import configured
from sparktrain.files import formulas
from sparktrain.runtime.spark.frames.dataframes import quoted

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import StructField

SUFFIXES = {"csv": ".csv", "tsv": ".csv", "jsonl": ".json"} | dict.fromkeys(
    ("parquet", "libsvm"), ".snappy.parquet"
)
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_AS_THEY_ARE = {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
_BATCH_ROWS = 10_000


def by_spark(frame: DataFrame, kind: str, path: str, mode: str) -> None:
    # The classes AA and Aa each have a column.
    with configured(frame.sparkSession, {"spark.sql.caseSensitive": "true"}):
        if kind in _DELIMITERS:
            cells = frame.select(*map(_as_cells, frame.schema)).toDF(*_header(frame.columns))
            writer = cells.write.mode(mode).options(**_AS_THEY_ARE)
            writer.csv(path, sep=_DELIMITERS[kind], header=True, escape='"')
        else:
            frame.write.mode(mode).format("json" if kind == "jsonl" else "parquet").save(path)


def by_driver(table: pa.Table, kind: str, path: Path) -> None:
    if kind not in (*_DELIMITERS, "jsonl"):
        import pyarrow.parquet as pq

        pq.write_table(table, path)
        return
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
    if pa.types.is_string(column.type):
        return iter(formulas.guarded(column).to_pylist())
    if pa.types.is_nested(column.type) or pa.types.is_boolean(column.type):
        return (None if value is None else _as_json(value) for value in column.to_pylist())
    return iter(column.to_pylist())


def _as_cells(field: StructField) -> Column:
    from pyspark.sql import functions as F

    column, kind = F.col(quoted(field.name)), field.dataType.typeName()
    if kind == "string":
        return F.regexp_replace(column, formulas.PLACE_OF_GUARD, formulas.GUARD)
    return F.to_json(column) if kind in ("array", "map", "struct") else column


def _header(names: list[str]) -> list[str]:
    return list(formulas.guarded(pa.array(names, pa.string())).to_pylist())


def _as_json(value: Any) -> str:
    return json.dumps(_without_nulls(value), separators=(",", ":"), ensure_ascii=False, default=str)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
