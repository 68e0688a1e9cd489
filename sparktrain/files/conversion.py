"""From a file's columns to those that a model takes, on the driver or in tasks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_columns
from sparktrain.errors import DataError
from sparktrain.files.on_spark import plain_names, spark_schema
from sparktrain.files.options import say
from sparktrain.files.source import Rows, Source
from sparktrain.inference.struct_fields import with_struct_fields
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.runtime.spark.frames.dataframes import column_of, quoted, schema_of, sql_name
from sparktrain.runtime.spark.frames.new_columns import with_column
from sparktrain.tabular.spelling import TYPES, Spelling, present

_TYPED = "sparktrain typed"
_SHOWN_VALUES = 8


@dataclass(frozen=True)
class Conversion:
    """Makes the columns that a model takes of those that a file has.

    Attributes:
        sources: For each of the model's columns, the file's.
        spellings: For those that are read. The others pass as they are.
        time_zone: The one to which a time with an offset is converted.
    """

    sources: dict[str, str]
    spellings: dict[str, Spelling]
    time_zone: str

    @property
    def columns(self) -> list[str]:
        """The file's columns that it reads."""
        return list(dict.fromkeys(self.sources.values()))

    def only(self, *names: str) -> Conversion:
        spellings = {name: self.spellings[name] for name in names if name in self.spellings}
        return Conversion({name: self.sources[name] for name in names}, spellings, self.time_zone)

    def with_ids(self, name: str, source: Source) -> Conversion:
        """Also pass on a column of ids. Only a blank or a word of --missing is none."""
        if name in self.sources:
            return self
        sources, spellings = self.sources | {name: source.find(name)}, dict(self.spellings)
        if source.kinds[sources[name]] == "string":
            spellings[name] = Spelling("category", missing=source.options.missing)
        return Conversion(sources, spellings, self.time_zone)

    def of_batch(self, table: Table) -> dict[str, pa.Array]:
        given = {name: table[source] for name, source in self.sources.items()}
        spelled = self.spellings.items()
        return given | {name: x.read(given[name], name, self.time_zone) for name, x in spelled}

    def of_rows(self, rows: Rows, *kept: Any) -> Rows:
        """A DataFrame is converted lazily, and keeps the `kept` columns in front."""
        if not is_spark(rows):
            rows = with_struct_fields(rows, self.columns)
            return pa.table(self.of_batch(arrow_columns(rows, self.columns)))
        from pyspark.sql import functions as F

        schema = schema_of(rows)
        places = {name: sql_name(schema[source]) for name, source in self.sources.items()}
        if self.spellings:
            read = self.only(*self.spellings)
            kinds = [TYPES[one.kind] for one in self.spellings.values()]
            struct = spark_schema(pa.schema(zip(plain_names(len(kinds)), kinds, strict=True)))
            for field, (name, source) in zip(struct, read.sources.items(), strict=True):
                places[name] = f"`{_TYPED}`.{field.name}"
                if schema[source].kind != "string":  # it only loses its missing numbers
                    field.dataType = rows.select(column_of(schema[source])).schema[0].dataType
            compute = functools.partial(_converted_struct, read)
            rows = with_column(rows, _TYPED, struct, read.columns, compute)
        return rows.select(*kept, *(F.col(place).alias(name) for name, place in places.items()))


def as_struct(columns: Sequence[pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(columns, plain_names(len(columns)))


def _converted_struct(conversion: Conversion, table: Table) -> Iterator[pa.Array]:
    yield as_struct(list(conversion.of_batch(table).values()))


def labelled_rows(source: Source, conversion: Conversion, labels: list[str]) -> tuple[Rows, int]:
    """Give the converted rows that have all `labels`, and how many they are."""
    rows, of_labels = conversion.of_rows(source.rows), conversion.only(*labels)
    work = functools.partial(_count_gaps, of_labels)
    parts = frame_of(source.rows).map(of_labels.columns, work, "counting labels")
    count, gaps = sum(x[0] for x in parts), sum(x[1] for x in parts)
    data, name = source.options.data, " or ".join(map(repr, labels))
    if not count:
        raise DataError(f"{data} has no rows.")
    if not gaps:
        return rows, count
    if gaps == count:
        raise DataError(f"No row of {data} has a {name}. Fill it in.")
    word = max(x[2] for x in parts)
    hint = f" If {word!r} is a class, train with --categorical {name}." if word else ""
    is_gap = _gaps_on_spark(rows, labels) if is_spark(rows) else _gaps(rows, labels)
    if not source.options.skip_unlabelled:
        some = rows.filter(is_gap)
        row = some.head() if is_spark(rows) else some[:1].to_pylist()[0].values()
        raise DataError(
            f"{gaps:,} rows have no {name}, such as {list(row)[:_SHOWN_VALUES]}. Fill it in, or "
            f"give --skip-unlabelled.{hint}"
        )
    say(f"Skipped {gaps:,} rows that have no {name}.{hint}")
    return rows.filter(~is_gap if is_spark(rows) else pc.invert(is_gap)), count - gaps


def _count_gaps(
    conversion: Conversion, tables: Iterator[Table], tick: Callable[[], None]
) -> tuple[int, int, str]:
    """Count the rows and the gaps, and find a word that was taken for a gap among classes."""
    rows, gaps, words = 0, 0, [""]
    for table in tables:
        labels = conversion.of_batch(table)
        is_gap = _gaps(labels, list(labels))
        rows, gaps = rows + len(is_gap), gaps + pc.sum(is_gap, min_count=0).as_py()
        for name in (name for name, x in conversion.spellings.items() if x.kind == "category"):
            given = table[conversion.sources[name]].filter(labels[name].is_null())
            words += present(given, ()).drop_null()[:1].to_pylist()
    return rows, gaps, max(words)


def _gaps(table: Any, labels: list[str]) -> pa.Array:
    return functools.reduce(pc.or_, (table[name].is_null(nan_is_null=True) for name in labels))


def _gaps_on_spark(frame: Any, labels: list[str]) -> Any:
    from pyspark.sql import functions as F

    floats = [name for name in labels if dict(frame.dtypes)[name] in ("float", "double")]
    gaps = [*(F.isnull(quoted(x)) for x in labels), *(F.isnan(quoted(x)) for x in floats)]
    return functools.reduce(operator.or_, gaps)
