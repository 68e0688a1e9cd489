"""The rows that lack a label."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.cli.columns.conversion import Conversion
from sparktrain.cli.job import JobConfig
from sparktrain.cli.notices import say
from sparktrain.data.columns import Table
from sparktrain.errors import DataError
from sparktrain.files.source import Rows, Source
from sparktrain.runtime.spark.frames.dataframes import fields_named, quoted
from sparktrain.runtime.spark.frames.summaries import is_spark, summaries
from sparktrain.tabular.text.profiles import present

_SHOWN_VALUES = 8


def labelled_rows(
    source: Source, conversion: Conversion, labels: list[str], job: JobConfig
) -> tuple[Rows, int]:
    """The converted rows that have all `labels`, and how many they are."""
    rows, counting = conversion.of_rows(source.rows), _Counting(conversion.only(*labels))
    reports = summaries(source.rows, counting.conversion.columns, counting, "counting labels")
    count, gaps = (sum(report[key] for report in reports) for key in ("rows", "gaps"))
    if not count:
        raise DataError(f"{job.data} has no rows.")
    if not gaps:
        return rows, count
    name = " or ".join(map(repr, labels))
    if gaps == count:
        raise DataError(f"No row of {job.data} has a {name}. Fill it in.")
    word = max(report["word"] for report in reports)
    hint = f" If {word!r} is a class, train with --categorical {name}." if word else ""
    if not job.skip_unlabelled:
        raise DataError(
            f"{gaps:,} rows have no {name}, such as {_example(rows, labels)[:_SHOWN_VALUES]}. "
            f"Fill it in, or give --skip-unlabelled.{hint}"
        )
    say(f"Skipped {gaps:,} rows that have no {name}.{hint}")
    if is_spark(rows):
        return rows.dropna(subset=list(map(quoted, labels))), count - gaps
    return rows.filter(pc.invert(_gaps(rows, labels))), count - gaps


def _example(rows: Rows, labels: list[str]) -> list[Any]:
    if is_spark(rows):
        return list(rows.where(_gaps_on_spark(rows, labels)).head())
    return [column[0].as_py() for column in rows.filter(_gaps(rows, labels)).columns]


def _gaps(table: Any, labels: list[str]) -> pa.Array:
    return functools.reduce(pc.or_, (table[name].is_null(nan_is_null=True) for name in labels))


def _gaps_on_spark(frame: Any, labels: list[str]) -> Any:
    from pyspark.sql import functions as F

    def is_gap(field: Any) -> Any:
        column = F.col(quoted(field.name))
        is_float = field.dataType.typeName() in ("float", "double")
        return column.isNull() | F.isnan(column) if is_float else column.isNull()

    return functools.reduce(operator.or_, map(is_gap, fields_named(frame, labels)))


@dataclass(frozen=True)
class _Counting:
    """Gives the rows, the gaps, and a word that was taken for a gap among classes."""

    conversion: Conversion

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, Any]:
        rows, gaps, words = 0, 0, [""]
        spelled = self.conversion.spellings.items()
        for table in tables:
            labels = self.conversion.of_batch(table)
            is_gap = _gaps(labels, list(labels))
            rows += len(is_gap)
            gaps += is_gap.true_count
            for name in (name for name, spelling in spelled if spelling.kind == "category"):
                given = table[self.conversion.sources[name]].filter(labels[name].is_null())
                words += present(given, ()).drop_null()[:1].to_pylist()
        return {"rows": rows, "gaps": gaps, "word": max(words)}
