"""The operations on rows by which a table is sampled and split, and their local form.

Each row is drawn by a hash of its values, so the result doesn't depend on the rows' order or
partitioning. `spark_rows.py` has the same operations in Spark SQL, with the same results.
"""

from __future__ import annotations

import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.ragged import is_bytes, is_list
from sparktrain.data.xxhash import xxhash64
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.local.frame import LocalFrame, column_of
from sparktrain.tabular.columns.base import Summary
from sparktrain.tabular.defaults import LEAST_ROWS_TO_VALIDATE, Defaults
from sparktrain.tabular.fitting.summaries import Summarizer

# One value for each row: a Spark Column or a numpy array. Both have Python's operators.
Values: TypeAlias = Any

KEY, FEATURES_KEY = "sparktrain row key", "sparktrain features key"
DRAWS = 2**30
NO_TIME = -(2**63 - 1)
_SAMPLE_ROWS, _SAMPLE_VALUES = 50_000, 4_000_000
_COUNTED_ROWS = 100_000  # in a larger table, distinct keys are counted in a sample of this size
# What Spark casts to a double, in lower case.
_DOUBLE = re.compile(
    r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)[df]?|([+-]?inf(?:inity)?|nan)", re.A
)
_BLANKS = bytes(range(33)).decode()
_TRUTHS = {"true": "1", "false": "0"}


class Rows(ABC):
    """A table. Adding a column keeps the `Values` that were computed from the others valid."""

    frame: Frame

    def draw(self, key: str, salt: int | str) -> Values:
        """Draw uniformly from 0 to 1, and alike for rows with the same value in `key`."""
        return remainder(self.rehash(self[key], salt), DRAWS) / DRAWS

    @abstractmethod
    def __getitem__(self, name: str) -> Values: ...

    @abstractmethod
    def choose(self, condition: Values, if_so: Values, otherwise: Values) -> Values:
        """A condition that is null counts as false."""

    @abstractmethod
    def floor(self, values: Values) -> Values: ...

    @abstractmethod
    def rehash(self, hashes: Values, salt: int | str) -> Values: ...

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def count_distinct(self, columns: Sequence[Values], error: float = 0.0) -> list[int]:
        """Count each one's values. With an `error`, Spark estimates them, as old formats need."""

    @abstractmethod
    def lowest(self, values: Values, most: int) -> list[int]: ...

    @abstractmethod
    def tally(self, name: str, *, near: float) -> dict[Any, int]:
        """Count the rows of each value, in a column of numbers with no gaps.

        Values far below the quantile `near` may count as the least, and those far above it as the
        greatest, so that the result is small.
        """

    @abstractmethod
    def greatest_in_group(self, values: Values, key: str) -> Values:
        """For each row, the greatest value among the rows with its `key`. Put it in a column."""

    @abstractmethod
    def where(self, condition: Values) -> Rows: ...

    @abstractmethod
    def without_gaps(self, names: Sequence[str]) -> Rows:
        """The rows that have no null and no NaN in these columns."""

    @abstractmethod
    def with_column(self, name: str, values: Values) -> Rows: ...

    @abstractmethod
    def with_hashes(self, name: str, readings: Mapping[str, str]) -> Rows:
        """Add a hash of some columns, each read as its entry says.

        A "number" or "numbers" are rounded to float32, and "codes" become strings. An "id" is the
        number that its text means, or else that text in lower case. Others are hashed as they are.
        """

    @abstractmethod
    def with_times(self, name: str, source: str) -> Rows:
        """Add a column's dates as days, its timestamps as microseconds, or its numbers.

        Whole numbers stay exact. What is missing or not finite becomes `NO_TIME`.
        """

    @abstractmethod
    def with_copies_apart(self, key: str, order: Values) -> Rows:
        """Hash the column `key` again, with each row's place among those that have its value."""

    @abstractmethod
    def with_entries(self, name: str, key: str, table: Mapping[int, int], default: int) -> Rows:
        """Add each row's entry in `table`, whose keys are below 2**55 and its values below 256."""

    @abstractmethod
    def merge_copies(self, key: str, name: str, *, otherwise: int) -> Rows:
        """Keep one row for each `key`, with the value of `name` that all of its rows have."""

    @abstractmethod
    def with_keys(
        self, names: Sequence[str], features: int, seed: int, resources: contextlib.ExitStack
    ) -> KeyedRows:
        """Read the named columns once, and key the rows. The first so many are the `features`."""

    @abstractmethod
    def summarize(self, keyed: KeyedRows, summarizer: Summarizer) -> list[Summary]: ...

    def lay_out(self, keyed: KeyedRows, resources: contextlib.ExitStack, *, apart: bool) -> Rows:
        """Arrange the keyed rows for all later passes. `apart` gives copies different keys."""
        return self.with_copies_apart(KEY, self[KEY]) if apart else self


@dataclass(frozen=True)
class KeyedRows:
    """Rows with a hash of all their values in `KEY`, and one of their features in `FEATURES_KEY`.

    Attributes:
        varying_bytes: About how many bytes the columns have whose values vary in size.
        fingerprint: It tells these rows from others.
        distinct_features: About how many rows differ in their features. `prepare` sets it.
    """

    rows: Rows
    count: int
    varying_bytes: int
    fingerprint: int
    distinct_features: float = 0

    def prepare(self, defaults: Defaults, resources: contextlib.ExitStack) -> KeyedRows:
        """If many rows are copies, give each a key of its own, so that they can be drawn singly."""
        distinct, distinct_features = self._count_keys(defaults.counting_error)
        apart = distinct < 0.9 * self.count or self.count < defaults.always_apart_below
        rows = self.rows.lay_out(self, resources, apart=apart)
        return replace(self, rows=rows, distinct_features=distinct_features)

    def _count_keys(self, error: float) -> Sequence[float]:
        """Count the distinct values of both keys, without shuffling all rows of a large table.

        A key is drawn with all of its copies, so the sample has its share of the distinct ones.
        """
        rows, keys, share = self.rows, (KEY, FEATURES_KEY), _COUNTED_ROWS / self.count
        if error or share >= 1:
            return rows.count_distinct([rows[key] for key in keys], error)
        sampled = [rows.choose(rows.draw(key, 3) < share, rows[key], 0) for key in keys]
        distinct, distinct_features = rows.count_distinct(sampled)
        if distinct_features <= LEAST_ROWS_TO_VALIDATE:  # too few to scale up, and cheap to count
            return distinct / share, *rows.count_distinct([rows[FEATURES_KEY]])
        return distinct / share, distinct_features / share

    def is_small(self, columns: int) -> bool:
        """Whether the sample for the columns' statistics is the whole table."""
        values = self.count * columns + self.varying_bytes / 4
        return self.count <= _SAMPLE_ROWS and values <= _SAMPLE_VALUES

    def sample(self, width: int) -> Rows:
        """Draw the sample of a table that is not small, whose rows have so many values."""
        share = min(_SAMPLE_ROWS, _SAMPLE_VALUES / width) / self.count
        return self.rows.where(self.rows.draw(KEY, 0) < share)

    def repeats_by_nature(self, choices: Sequence[float]) -> bool:
        """Whether rows with the same features are many observations, and no copies of one.

        That is so if the features, which each have so many `choices`, allow only a few kinds of
        row. Each kind then has to be trained on.
        """
        if self.distinct_features < LEAST_ROWS_TO_VALIDATE:
            return True
        are_discrete = bool(choices) and math.inf not in choices
        are_few = math.prod(choices) <= self.count or 4 * self.distinct_features <= self.count
        return are_discrete and are_few


def remainder(values: Values, divisor: int) -> Values:
    """It is never negative, as the result of Spark's % can be."""
    return (values % divisor + divisor) % divisor


class LocalRows(Rows):
    """A local frame, or a `table` that was made of one. No operation reorders its rows."""

    def __init__(self, origin: Frame, table: pa.Table | None = None) -> None:
        self._origin, self._table = origin, origin.data if table is None else table

    @cached_property
    def frame(self) -> Frame:  # type: ignore[override]
        origin: Any = self._origin
        return LocalFrame(self._table, origin.time_zone, keeps_clocks=True, runtime=origin.runtime)

    def __getitem__(self, name: str) -> Values:
        return self._table[name].to_numpy()

    def choose(self, condition: Values, if_so: Values, otherwise: Values) -> Values:
        return np.where(condition, if_so, otherwise)

    def floor(self, values: Values) -> Values:
        return np.floor(values).astype(np.int64)

    def rehash(self, hashes: Values, salt: int | str) -> Values:
        return xxhash64([pa.array(hashes), self._literal(salt)])

    def count(self) -> int:
        return len(self._table)

    def count_distinct(self, columns: Sequence[Values], error: float = 0.0) -> list[int]:
        return [len(np.unique(one)) for one in columns]

    def lowest(self, values: Values, most: int) -> list[int]:
        return list(np.sort(values)[:most].tolist())

    def tally(self, name: str, *, near: float) -> dict[Any, int]:
        values = np.sort(self[name])
        at = int(near * len(values))
        around = values[max(at - 2, 0) : at + 3]
        if len(values):
            values[values < around[0]], values[values > around[-1]] = values[0], values[-1]
        distinct, counts = np.unique(values, return_counts=True)
        return dict(zip(distinct.tolist(), counts.tolist(), strict=True))

    def greatest_in_group(self, values: Values, key: str) -> Values:
        order = np.lexsort((values, keys := self[key]))
        return values[order][np.searchsorted(keys[order], keys, side="right") - 1]

    def where(self, condition: Values) -> LocalRows:
        return LocalRows(self._origin, self._table.filter(pa.array(condition)))

    def without_gaps(self, names: Sequence[str]) -> Rows:
        return self.where(self.is_complete(names))

    def is_complete(self, names: Sequence[str]) -> Values:
        gaps = (one.is_null(nan_is_null=True) for one in self.arrays(names))
        return ~np.any([one.to_numpy(zero_copy_only=False) for one in gaps], axis=0)

    def with_column(self, name: str, values: Values) -> Rows:
        table = self._table.drop_columns([name] if name in self._table.column_names else [])
        column = pa.array(np.broadcast_to(values, len(table)))
        return LocalRows(self._origin, table.append_column(name, column))

    def with_hashes(self, name: str, readings: Mapping[str, str]) -> Rows:
        columns = map(_read_as, readings.values(), self.arrays(list(readings)))
        return self.with_column(name, xxhash64(columns))

    def with_times(self, name: str, source: str) -> Rows:
        (times,), kind = self.arrays([source]), self.frame.schema[source].kind
        if kind == "date":
            times = times.cast(pa.date32()).cast(pa.int32())
        if kind in ("date", "timestamp", "integer"):
            return self.with_column(name, times.cast(pa.int64()).fill_null(NO_TIME).to_numpy())
        if kind == "decimal":  # Arrow's own cast may miss the nearest double, which Spark's finds
            times = times.cast(pa.string())
        numbers = times.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return self.with_column(name, np.where(np.isfinite(numbers), numbers, NO_TIME))

    def with_copies_apart(self, key: str, order: Values) -> Rows:
        keys, places = self[key], np.empty(self.count(), np.int32)
        by_key = np.lexsort((order, keys))
        places[by_key] = np.arange(1, len(keys) + 1) - np.searchsorted(keys[by_key], keys[by_key])
        return self.with_column(key, xxhash64([pa.array(keys), pa.array(places)]))

    def with_entries(self, name: str, key: str, table: Mapping[int, int], default: int) -> Rows:
        places = pc.index_in(self._table[key], pa.array(list(table), pa.int64()))
        found = pa.array(list(table.values()), pa.int64()).take(places)
        return self.with_column(name, found.fill_null(default).to_numpy())

    def merge_copies(self, key: str, name: str, *, otherwise: int) -> Rows:
        groups = self._table.group_by(key).aggregate([(name, "min"), (name, "max")])
        rows = LocalRows(self._origin, groups)
        least, most = rows[f"{name}_min"], rows[f"{name}_max"]
        return rows.with_column(name, np.where(least == most, least, otherwise))

    def with_keys(
        self, names: Sequence[str], features: int, seed: int, resources: contextlib.ExitStack
    ) -> KeyedRows:
        columns, salt = self.arrays(names), self._literal(str(seed))
        of_features = xxhash64(columns[:features])
        keys = xxhash64([*columns[features:], salt], of_features)
        features_keys = xxhash64([salt], of_features)
        table = pa.table([keys, features_keys, *columns], [KEY, FEATURES_KEY, *names])
        return KeyedRows(
            LocalRows(self._origin, table),
            count=len(table),
            varying_bytes=sum(_bytes_in(one) for one in columns if not _width(one.type)),
            fingerprint=int(np.fmod(keys, DRAWS).sum()),
        )

    def summarize(self, keyed: KeyedRows, summarizer: Summarizer) -> list[Summary]:
        names = [column.name for column in summarizer.columns]
        arrays = self.arrays(names)
        if keyed.is_small(len(names)):
            return summarizer.of_whole(arrays)
        sample = keyed.sample(summarizer.sample_width(summarizer.totals(arrays)))
        assert isinstance(sample, LocalRows)
        return summarizer.of_whole(arrays, sample.arrays(names))

    def arrays(self, names: Sequence[str]) -> list[pa.Array]:
        schema = self.frame.schema
        return [column_of(self._table, schema[name]).combine_chunks() for name in names]

    def _literal(self, value: int | str) -> pa.Array:
        kind = pa.string() if isinstance(value, str) else pa.int32()
        return pa.repeat(pa.scalar(value, kind), self.count())


def _read_as(reading: str, column: pa.Array) -> pa.Array:
    if pa.types.is_decimal(column.type) and reading == "number":
        column = column.cast(pa.string())  # Arrow's own cast may miss the float that Spark's finds
    if reading == "number":
        numbers = column.cast(pa.float32(), safe=False)
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if reading in ("numbers", "codes"):
        elements = pa.float32() if reading == "numbers" else pa.large_string()
        return column.cast(pa.large_list(elements), safe=False)
    if reading != "id" or column.null_count == len(column):
        return column
    is_float = pa.types.is_floating(column.type)  # a float32 means the number that it prints as
    distinct = (column.cast(pa.string()) if is_float else column).dictionary_encode()
    ids = [_number_or_text(str(one).strip(" ").lower()) for one in distinct.dictionary.to_pylist()]
    kind = pa.struct({"number": pa.float64(), "text": pa.large_string()})
    return pa.array(ids, kind).take(distinct.indices)


def _number_or_text(text: str) -> tuple[float | None, str | None]:
    found = _DOUBLE.fullmatch(_TRUTHS.get(text, text).strip(_BLANKS))
    return (float(found[1] or found[2]), None) if found else (None, text)


def _width(kind: pa.DataType) -> int:
    """The bytes of one value as `frames.batches.varying_bytes` counts them, or 0 if they vary."""
    if is_list(kind) or is_bytes(kind) or pa.types.is_struct(kind):
        return 0
    return 8 if pa.types.is_null(kind) else max(kind.bit_width // 8, 1)


def _bytes_in(column: pa.Array) -> int:
    if width := _width(column.type):
        return width * len(column)
    if pa.types.is_struct(column.type):
        return sum(map(_bytes_in, column.flatten()))
    if is_list(column.type):
        elements = column.flatten()
        return _bytes_in(elements) + (0 if _width(elements.type) else 4 * len(elements))
    return int(pc.sum(pc.binary_length(column)).as_py() or 0)
