"""Passes over a source's columns, on the driver or in tasks: one looks, and one converts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_columns
from sparktrain.files.on_spark import spark_schema
from sparktrain.files.source import Rows
from sparktrain.inference.dataframes import with_column
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.summaries import is_spark, summaries
from sparktrain.tabular.spelling import TYPES, Spelling
from sparktrain.tabular.text.profiles import Profile

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

_TYPED = "sparktrain typed"


def profiles_of(rows: Rows, missing: Mapping[str, Sequence[str]]) -> dict[str, Profile]:
    """Of the text columns that `missing` has the words for."""
    totals = {name: Profile() for name in missing}
    reports = summaries(rows, list(missing), _Profiling(missing), "reading") if missing else []
    for report in reports:
        for name, profile in report.items():
            totals[name].add(Profile(**profile))
    return totals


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
        """Of the file."""
        return list(dict.fromkeys(self.sources.values()))

    def only(self, *names: str) -> Conversion:
        spellings = {name: self.spellings[name] for name in names if name in self.spellings}
        return Conversion({name: self.sources[name] for name in names}, spellings, self.time_zone)

    def of_batch(self, table: Table) -> dict[str, pa.Array]:
        given = {name: table[source] for name, source in self.sources.items()}
        spelled = self.spellings.items()
        return given | {name: x.read(given[name], name, self.time_zone) for name, x in spelled}

    def of_rows(self, rows: Rows) -> Rows:
        if is_spark(rows):
            return self.of_frame(rows)
        return pa.table(self.of_batch(arrow_columns(rows, self.columns)))

    def of_frame(self, frame: DataFrame, *kept: Column) -> DataFrame:
        """Lazily, and after the `kept` columns."""
        from pyspark.sql import functions as F

        scope = frame
        places = {name: quoted(source) for name, source in self.sources.items()}
        if self.spellings:
            read = self.only(*self.spellings)
            scope = with_column(
                frame, _TYPED, read._struct_type(frame), read.columns, read._structs
            )
            places |= {name: f"`{_TYPED}`.c{at}" for at, name in enumerate(read.sources)}
        return scope.select(*kept, *(F.col(place).alias(name) for name, place in places.items()))

    def _struct_type(self, frame: DataFrame) -> Any:
        kinds = [(f"c{at}", TYPES[x.kind]) for at, x in enumerate(self.spellings.values())]
        struct = spark_schema(pa.schema(kinds))
        given = {field.name: field.dataType for field in frame.schema}
        for field, source in zip(struct, self.sources.values(), strict=True):
            if given[source].typeName() != "string":  # it only loses its missing numbers
                field.dataType = given[source]
        return struct

    def _structs(self, table: dict[str, pa.Array]) -> Iterator[pa.Array]:
        columns = list(self.of_batch(table).values())
        yield pa.StructArray.from_arrays(columns, [f"c{at}" for at in range(len(columns))])


@dataclass(frozen=True)
class _Profiling:
    missing: Mapping[str, Sequence[str]]

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, Any]:
        totals = {name: Profile() for name in self.missing}
        for table in tables:
            for name, words in self.missing.items():
                totals[name].add(Profile.of(table[name], words))
        return {name: asdict(profile) for name, profile in totals.items()}
