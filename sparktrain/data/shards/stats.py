"""What is known of a data set after one pass: its format, its size, and where its keys lie."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.arrow import uneven_rows
from sparktrain.data.columns import Columns
from sparktrain.data.shards.rows import RowFormat, Rows
from sparktrain.errors import DataError

T = TypeVar("T")
MOST_CLASSES = 2**16  # every task reports those that it saw
_CHECKSUM_MODULUS = 2**16  # every task reports every bucket, so these are kept short


@dataclass(eq=False)
class BucketTotals:
    """The rows of each *bucket*, which is one of some equal ranges of keys, and their checksum."""

    rows: Array
    checksums: Array

    @classmethod
    def zeros(cls, buckets: int) -> BucketTotals:
        return cls(np.zeros(buckets, np.int64), np.zeros(buckets, np.int64))

    @classmethod
    def from_bytes(cls, data: bytes) -> BucketTotals:
        return cls(*np.frombuffer(zlib.decompress(data), "<i8").reshape(2, -1).copy())

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors may have another numpy, and every task reports every bucket."""
        numbers = np.stack([self.rows, self.checksums]).astype("<i8")
        return BucketTotals.from_bytes, (zlib.compress(numbers.tobytes()),)

    def __len__(self) -> int:
        return len(self.rows)

    def __eq__(self, other: Any) -> bool:
        return bool((self.rows == other.rows).all() and (self.checksums == other.checksums).all())

    def __add__(self, other: BucketTotals) -> BucketTotals:
        checksums = (self.checksums + other.checksums) % _CHECKSUM_MODULUS
        return BucketTotals(self.rows + other.rows, checksums)

    def count(self, bucket: int, piece: Rows) -> None:
        copies = piece.column("copies")
        checksum = int(self.checksums[bucket]) + int(piece.column("key") @ copies)
        self.rows[bucket] += int(copies.sum())
        self.checksums[bucket] = checksum % _CHECKSUM_MODULUS

    def holding(self, ordinals: range) -> range:
        """The buckets that have the rows at these places in the order of the keys."""
        if not ordinals:
            return range(0)
        first, last = np.searchsorted(np.cumsum(self.rows), [ordinals[0], ordinals[-1]], "right")
        return range(first, last + 1)

    def only(self, buckets: range) -> BucketTotals:
        kept = np.zeros(len(self), bool)
        kept[buckets.start : buckets.stop] = True
        return BucketTotals(self.rows * kept, self.checksums * kept)


@dataclass
class DatasetStats:
    """Totals of a data set.

    Attributes:
        fingerprint: It depends on the rows and the seed alone. Checkpoints hold it.
        nominal_bytes: The rows' size, whatever their types, for the batch plan.
        records: Those that are stored, where identical rows may share one.
        stored_bytes: The size of those.
        classes: The values of each column of string labels.
        shapes: For each column that is stored raw, the shape of its rows, or None if they vary.
        longest: For each input of arrays of ids, by its name or "", the most that a row has.
        ranges: For each input of doubles, by its name or "", each element's least and greatest.
    """

    buckets: BucketTotals
    format: RowFormat | None = None
    has_weight: bool = False
    fingerprint: int = 0
    nominal_bytes: int = 0
    records: int = 0
    stored_bytes: int = 0
    classes: dict[str, list[str]] = field(default_factory=dict)
    shapes: dict[str, list[int] | None] = field(default_factory=dict)
    longest: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, list[list[float]]] = field(default_factory=dict)

    @classmethod
    def empty(cls, buckets: int) -> DatasetStats:
        return cls(BucketTotals.zeros(buckets))

    @property
    def rows(self) -> int:
        return int(self.buckets.rows.sum())

    @property
    def row_bytes(self) -> int:
        return self.nominal_bytes // self.rows

    @property
    def bytes_per_record(self) -> int:
        return -(-self.stored_bytes // self.records)

    @property
    def row_format(self) -> RowFormat:
        if self.format is None:
            raise DataError("There are no rows.")
        return self.format

    def has_rows_of(self, other: DatasetStats) -> bool:
        return (self.rows, self.fingerprint) == (other.rows, other.fingerprint)

    def include(self, other: DatasetStats, columns: Columns) -> None:
        self.adopt_format(other.format, columns)
        self.buckets += other.buckets
        self.has_weight |= other.has_weight
        self.fingerprint = (self.fingerprint + other.fingerprint) % 2**64
        self.nominal_bytes += other.nominal_bytes
        self.records += other.records
        self.stored_bytes += other.stored_bytes
        _merge(self.classes, other.classes, lambda ours, theirs: sorted({*ours, *theirs}))
        _merge(self.shapes, other.shapes, lambda ours, theirs: ours if ours == theirs else None)
        _merge(self.longest, other.longest, max)
        _merge(self.ranges, other.ranges, lambda ours, theirs: ends(np.array([*ours, *theirs])))
        for column, classes in self.classes.items():
            if len(classes) > MOST_CLASSES:
                raise DataError(
                    f"Column {column!r} has more than {MOST_CLASSES:,} different strings, which is "
                    "too many classes. Number them yourself or, if it is text for collate, list it "
                    "in features=."
                )

    def adopt_format(self, row_format: RowFormat | None, columns: Columns) -> None:
        if self.format and row_format:
            for ours, theirs in zip(self.format.fields, row_format.fields, strict=True):
                if ours.shape != theirs.shape:
                    names = columns.sources(ours.role, ours.name)
                    lengths = sorted(math.prod(one.shape) for one in (ours, theirs))
                    raise uneven_rows(", ".join(names), *lengths)
        self.format = self.format or row_format

    def require_rows(self, what: str, columns: Columns) -> None:
        if not self.rows:
            raise DataError(f"The {what} DataFrame has no rows. Check the filters that made it.")
        if not self.has_weight:
            raise DataError(f"Column {columns.weight!r} is zero in every {what} row.")


def ends(rows: Array) -> list[list[float]]:
    """The least and the greatest value in each column of a matrix."""
    return [rows.min(axis=0).tolist(), rows.max(axis=0).tolist()]


def _merge(ours: dict[str, T], theirs: dict[str, T], both: Callable[[T, T], T]) -> None:
    ours |= {name: both(ours[name], x) if name in ours else x for name, x in theirs.items()}
