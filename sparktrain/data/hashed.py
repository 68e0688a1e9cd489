"""Ids as the numbers of a table's rows, by a hash and with no list of them.

Stored models depend on the hash, so it must never change. docs/recommenders.md defines it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, ragged_positions
from sparktrain._util.checks import whole
from sparktrain.data import keys, kinds
from sparktrain.data.collation import Collation
from sparktrain.data.ragged import is_list, lengths
from sparktrain.data.schema import Field
from sparktrain.data.vocabulary import FIRST_ID, UNKNOWN
from sparktrain.data.xxhash import SEED, xxhash64
from sparktrain.errors import ConfigurationError, DataError

NULL_ID = -(2**63)  # it counts as a null everywhere, so that ONNX has one
_MOST_BUCKETS = 2**62
_KINDS = *kinds.NUMBERS, "string", "boolean", "date", "null"
_TRUTHS = "[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee]"
_MIDNIGHT = r"([0-9]{4}-[0-9]{2}-[0-9]{2})[ Tt]00:00(?::00(?:\.0+)?)?"
_HAS_MEANING = rf"^(?:[+-]?[0-9]*\.?[0-9]+|{_TRUTHS}|{_MIDNIGHT})$"
_INT64_DIGITS = 19


class Hashed:
    """Hashes a column's ids, or those of several together, to the rows of an embedding table.

    In `features=`, it stands for those rows' numbers, as a `Vocabulary` does. It needs no pass over
    the data, but ids may share a row.

    Args:
        columns: A column of ids or of arrays of them, or a list of such columns to cross.
        buckets: The rows that the table needs, which `len` gives too. As in a vocabulary, number 0
            is padding and 1 is a null, so the ids have two fewer.

    Attributes:
        columns: Those that it reads, as a list.
        numbering: The internals, which may change in any release.
    """

    def __init__(self, columns: str | Sequence[str], *, buckets: int) -> None:
        self.columns = _checked_names(columns)
        if whole("buckets", buckets, FIRST_ID + 1) > _MOST_BUCKETS:
            raise ConfigurationError(f"buckets must be at most 2**62, not {buckets!r}.")
        self.numbering = HashedIds(int(buckets), (HashedColumn(),) * len(self.columns))

    @property
    def buckets(self) -> int:
        """The rows that a table needs."""
        return len(self.numbering)

    def reading(self, columns: str | Sequence[str]) -> Hashed:
        """The same numbers for other columns, such as an array of the items that a user saw."""
        return self.numbering.for_columns(_checked_names(columns))

    def __len__(self) -> int:
        return self.buckets

    def __repr__(self) -> str:
        columns = self.columns if len(self.columns) > 1 else self.columns[0]
        return f"Hashed({columns!r}, buckets={self.buckets})"


class HashedColumn(NamedTuple):
    """What a fit found of a column. Its kind is None until then. It is stored as a list."""

    kind: str | None = None
    is_array: bool = False
    collation: Collation = Collation()


@dataclass(frozen=True)
class HashedIds:
    """Numbers ids as `KnownIds` does. The ids of several columns come as the fields of a struct."""

    buckets: int
    columns: tuple[HashedColumn, ...]
    dropout: ClassVar[float] = 0.0  # no id is unknown, so training has none to imitate

    @classmethod
    def from_json(cls, buckets: int, columns: Sequence[Any]) -> HashedIds:
        read = (HashedColumn(kind, is_array, Collation(*x)) for kind, is_array, x in columns)
        return cls(buckets, tuple(read))

    def __len__(self) -> int:
        return self.buckets

    @property
    def are_integers(self) -> bool:
        return all(x.kind in ("integer", "float", "double", "boolean") for x in self.columns)

    @property
    def collations(self) -> list[str]:
        """Spaces at the end never count, so these are the names without that."""
        return [column.collation.name.removesuffix("_RTRIM") for column in self.columns]

    def for_columns(self, names: Sequence[str]) -> Hashed:
        """Its public form."""
        self.require_columns(names)
        hashed = Hashed(names, buckets=self.buckets)
        hashed.numbering = self
        return hashed

    def require_columns(self, names: Sequence[str]) -> None:
        if len(names) != len(self.columns):
            raise ConfigurationError(
                f"These ids are hashed from {len(self.columns)} column(s), so they can't be read "
                f"from {list(names)}. Name as many, in the same order."
            )

    def on(self, *fields: Field) -> HashedIds:
        """Adapt it to a frame. The first fit's collations stay, or the buckets would change."""
        found = []
        for field, column in zip(fields, self.columns, strict=True):
            is_wall_clock = field.id_kind == "timestamp" and not field.is_zoned
            if field.id_kind not in _KINDS and not is_wall_clock:
                raise _unhashable(field.name, field.type_name)
            if column.kind is None:
                column = HashedColumn(field.id_kind, False, field.collation.checked(field.name))
            if field.kind not in ("null", "double"):  # pandas makes doubles of a column of gaps
                column = column._replace(is_array=bool(field.depth))
            found.append(column)
        return replace(self, columns=tuple(found))

    def begins_with(self, earlier: HashedIds) -> bool:
        """Whether all ids have the same numbers here."""
        return (self.buckets, self.collations) == (earlier.buckets, earlier.collations)

    def numbered(self, values: pa.Array, column: str) -> Array | pa.Array:
        """Arrays give arrays of numbers, without their null elements."""
        is_cross = len(self.columns) > 1
        names = [field.name for field in values.type] if is_cross else [column]
        # Once there is an array: the row of each hash, and the place of the id that it takes next.
        rows: Array | None = None
        places: Array | None
        hashes = np.full(len(values), SEED)
        for name, part, facts in zip(
            names, values.flatten() if is_cross else [values], self.columns, strict=True
        ):
            if facts.is_array and not is_list(part.type) and keys.is_all_missing(part):
                part = pa.nulls(len(part), pa.list_(pa.int64()))
            if is_list(part.type):
                ids = _Ids.of(part.flatten(), name, facts.collation)
                rows, hashes, places = _with_each_element(rows, hashes, part, ~ids.is_null())
            else:
                ids, places = _Ids.of(part, name, facts.collation), rows
            hashes = ids.hashed(hashes, places)
        numbers = FIRST_ID + hashes % (self.buckets - FIRST_ID)
        if rows is None:
            return numbers if is_cross else np.where(ids.is_null(), UNKNOWN, numbers)
        offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=len(values))))
        return pa.LargeListArray.from_arrays(offsets, numbers.astype(stored_dtype(self.buckets)))


def stored_dtype(rows: int) -> np.dtype:
    """The type in which the numbers of a table's rows are staged."""
    return np.dtype(np.int32 if rows <= 2**31 else np.int64)


class _Ids(NamedTuple):
    """Each id in one form: as an integer if int64 holds what it means, and otherwise as text."""

    integers: pa.Array
    texts: pa.Array

    @classmethod
    def of(cls, values: pa.Array, name: str, collation: Collation) -> _Ids:
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        texts = pa.nulls(len(values), pa.large_string())
        if pa.types.is_signed_integer(values.type) or pa.types.is_boolean(values.type):
            integers = values.cast(pa.int64())
        elif pa.types.is_floating(values.type):
            integers = _of_floats(values, name)
        else:
            text = collation.keys(_as_text(values, name).cast(pa.large_string()))
            integers, texts = _by_meaning(pc.ascii_trim_whitespace(text))
        if pc.min(integers).as_py() == NULL_ID:
            integers = pc.if_else(pc.equal(integers, NULL_ID), None, integers)
        return cls(integers, texts)

    def is_null(self) -> Array:
        is_null: Array = np.zeros(len(self.texts), bool)
        if self._has_nulls:
            is_null = pc.and_(*(one.is_null() for one in self)).to_numpy(zero_copy_only=False)
        return is_null

    def hashed(self, seeds: Array, places: Array | None) -> Array:
        """`xxhash64` would skip a null, and so confuse (null, 7) with (7, null)."""
        integers, texts = self if places is None else (one.take(places) for one in self)
        if self._has_nulls:
            texts = pc.if_else(integers.is_null(), texts.fill_null(""), None)
        return xxhash64([integers, texts], seeds)

    @property
    def _has_nulls(self) -> bool:
        return bool(self.integers.null_count + self.texts.null_count > len(self.texts))


def _with_each_element(
    rows: Array | None, hashes: Array, lists: pa.Array, is_there: Array
) -> tuple[Array, Array, Array]:
    """Repeat each hash and its row for each element in that row, and give the elements' places."""
    all_rows = np.arange(len(lists))
    rows = all_rows if rows is None else rows
    counts = np.bincount(all_rows.repeat(lengths(lists))[is_there], minlength=len(lists))
    starts, copies = np.cumsum(counts) - counts, counts[rows]
    places = np.flatnonzero(is_there)[ragged_positions(starts[rows], copies)]
    return rows.repeat(copies), hashes.repeat(copies), places


def _of_floats(values: pa.Array, name: str) -> pa.Array:
    """pandas makes floats of integers that have gaps. This spares them the way through text."""
    floats = values.to_numpy(zero_copy_only=False)
    is_gap = np.isnan(floats)
    floats = np.where(is_gap, 0, floats)
    is_exact = np.abs(floats) < 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    if not (is_exact & (floats == np.floor(floats))).all():
        return keys.whole_numbers(values, name)  # which says what is wrong
    return pa.array(floats.astype(np.int64), mask=is_gap)


def _as_text(values: pa.Array, name: str) -> pa.Array:
    kind = kinds.of_arrow(values.type)
    if kind == "timestamp" and not values.type.tz:  # as pandas holds dates
        days = values.cast(pa.date32(), safe=False)
        if days.cast(values.type).equals(values):
            return days.cast(pa.string())
    if kind not in _KINDS:
        raise _unhashable(name, str(values.type))
    return keys.as_text(values)


def _by_meaning(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Split text into the integers that it means, and one spelling of all else."""
    integers = pa.nulls(len(text), pa.int64())
    is_digits = pc.and_(pc.ascii_is_decimal(text), pc.less(pc.binary_length(text), _INT64_DIGITS))
    if pc.any(is_digits).as_py():  # most numbers, found without a pattern
        integers = pc.if_else(is_digits, text, None).cast(pa.int64())
        text = pc.if_else(is_digits, None, text)
    has_meaning = pc.match_substring_regex(text, _HAS_MEANING).fill_null(False)
    if not pc.any(has_meaning).as_py():  # `true_count` crashes pyarrow 14
        return integers, text
    some = text.filter(has_meaning)
    is_date = pc.match_substring(some, ":")
    meant = keys.meanings(pc.if_else(is_date, None, some), "UTC")
    meant = pc.coalesce(meant, pc.utf8_slice_codeunits(some, 0, len("2024-01-31")))
    fits = _fits_int64(meant)
    return (
        pc.replace_with_mask(integers, has_meaning, pc.if_else(fits, meant, None).cast(pa.int64())),
        pc.replace_with_mask(text, has_meaning, pc.if_else(fits, None, meant)),
    )


def _fits_int64(plain: pa.Array) -> pa.Array:
    """Whole numbers of one length compare as their digits do."""
    digits = pc.ascii_ltrim(plain, "-")
    length = pc.binary_length(digits)
    is_below = pc.and_(pc.equal(length, _INT64_DIGITS), pc.less(digits, str(2**63)))
    fits = pc.or_(pc.less(length, _INT64_DIGITS), pc.or_(is_below, pc.equal(plain, str(NULL_ID))))
    return pc.and_(pc.ascii_is_decimal(digits), fits)


def _checked_names(columns: Any) -> list[str]:
    names = list(columns) if isinstance(columns, list | tuple) else [columns]
    if not (names and all(isinstance(name, str) for name in names)):
        raise ConfigurationError(
            f"Hashed takes a column's name, or a list of names to cross, not {columns!r}."
        )
    return names


def _unhashable(column: str, type_name: str) -> DataError:
    return DataError(
        f"Column {column!r} is a {type_name}, but Hashed takes strings, numbers, booleans, dates, "
        "or arrays of those. Cast it."
    )
