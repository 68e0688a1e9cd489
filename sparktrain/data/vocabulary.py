"""Ids as the numbers of a table's rows, for up to tens of millions of them."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, ragged_positions
from sparktrain.data import keys, kinds
from sparktrain.data.collation import Collation
from sparktrain.data.id_dropout import IdDropout, usual_rate
from sparktrain.data.keys import Index, KeyRule, KnownKeys
from sparktrain.data.ragged import is_list, lengths
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import DataError, StorageError

PADDING, UNKNOWN, FIRST_ID = range(3)
MOST_IDS = 50_000_000
_TELLING_IDS = 20
_SETTINGS = b"sparktrain"  # their key in the file's metadata


@dataclass(frozen=True, eq=False)
class KnownIds:
    """Integers, or other ids as text, each with its number.

    They are kept in the order of their keys, so that a process can search them with no index.

    Attributes:
        min_count: How often an id had to occur.
        rule: For ids that are text.
        as_read: As `KnownKeys` takes it.
        dropout: The share of ids that training hides, if that was given.
    """

    ids: pa.Array
    numbers: pa.Array
    min_count: int = 1
    rule: KeyRule = KeyRule()  # noqa: RUF009 (it is frozen)
    as_read: Collation | None = None
    dropout: float | None = None

    @classmethod
    def empty(cls, *, of_integers: bool, **settings: Any) -> KnownIds:
        kind = pa.int64() if of_integers else pa.large_string()
        return cls(pa.array([], kind), pa.array([], pa.int32()), **settings)

    @classmethod
    def from_bytes(cls, data: bytes, min_count: int) -> KnownIds:
        """Arrow trusts a file's offsets, and reads outside its memory if they are wrong."""
        try:
            batch = pa.ipc.open_file(data).get_batch(0)
            batch.validate(full=True)
            stored = json.loads((batch.schema.metadata or {}).get(_SETTINGS, "{}"))
            ids, numbers = batch.columns
            known = cls(ids, numbers, min_count, **_from_json(**stored))
            _validate(known)
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise StorageError(f"A vocabulary's file is damaged: {error}") from None
        return known

    def to_bytes(self) -> bytes:
        """An Arrow file with the columns "id" and "number". Its metadata has any rare settings."""
        given, usual = _settings(self), _settings(KnownIds(self.ids, self.numbers))
        batch = pa.record_batch([self.ids, self.numbers], ["id", "number"])
        if settings := {name: x for name, x in given.items() if x != usual[name]}:
            batch = batch.replace_schema_metadata({_SETTINGS: json.dumps(settings)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors may have another pyarrow."""
        return KnownIds.from_bytes, (self.to_bytes(), self.min_count)

    def __len__(self) -> int:
        """The rows that a table needs, with those for padding and for unknown ids."""
        return FIRST_ID + len(self.ids)

    @property
    def are_integers(self) -> bool:
        return bool(self.ids.type == pa.int64())

    @property
    def collation(self) -> Collation:
        return self.rule.collation

    def on(self, *fields: Field) -> KnownIds:
        """Adapt it to the one column that it reads. Ids of a wrong type raise."""
        (field,) = fields
        self.require_readable(field.id_kind, field.name)
        return self.read_as(Schema(fields).collations([field.name]).get(field.name))

    def read_as(self, collation: Collation | None) -> KnownIds:
        """Adapt these ids to a column that has this collation now."""
        is_new = collation not in (None, self.collation, self.as_read) and not self.are_integers
        return replace(self, as_read=collation) if is_new else self

    def require_readable(self, kind: str, column: str) -> None:
        """Whether a column's values are whole numbers shows only when they are read."""
        if not self.are_integers:
            self._known.require_readable(kind, column)
        elif kind not in keys.WHOLE_KINDS:
            raise kinds.changed_kind(column, "integer", kind, "which has no exact reading as that")

    def id_dropout(self, columns: int, *, may_be_label: bool) -> IdDropout:
        usual = usual_rate(len(self.ids), columns, may_be_label=may_be_label)
        return IdDropout([usual if self.dropout is None else self.dropout], [UNKNOWN], PADDING)

    def in_order(self) -> pa.Array:
        """The ids, by their numbers."""
        places = np.empty(len(self.ids), np.int64)
        places[self.numbers.to_numpy() - FIRST_ID] = np.arange(len(self.ids))
        return self.ids.take(places)

    def extended(self, ids: pa.Array, counts: Array, column: str) -> KnownIds:
        """Add the ids that are new. They get the next numbers, the most frequent first."""
        is_new = self._places(ids, column) == keys.UNKNOWN
        new, counts = self.merged(self._as_kept(pc.filter(ids, is_new), column), counts[is_new])
        joined = pa.concat_arrays([self.ids, new])
        order = pc.sort_indices(self._keys(joined)).to_numpy().astype(np.int64)
        # Equally frequent ids are numbered in sorted order, whatever order they came in.
        added = order[order >= len(self.ids)]
        added = added[np.argsort(-counts[added - len(self.ids)], kind="stable")]
        numbers = np.empty(len(joined), np.int32)
        numbers[: len(self.ids)] = self.numbers.to_numpy()
        numbers[added] = np.arange(len(self), len(self) + len(added))
        return replace(self, ids=joined.take(order), numbers=pa.array(numbers[order]))

    def merged(self, ids: pa.Array, counts: Array) -> tuple[pa.Array, Array]:
        """The first spelling of each key in binary order, and how often all of them occur."""
        found = self._keys(ids).dictionary_encode()
        if len(found.dictionary) == len(ids):
            return ids, counts
        order = pc.sort_indices(ids).to_numpy()
        groups = found.indices.to_numpy()
        firsts = order[np.unique(groups[order], return_index=True)[1]]
        return ids.take(firsts), np.bincount(groups, counts)

    def begins_with(self, earlier: KnownIds) -> bool:
        """Whether all of the earlier ids have the same numbers here."""
        kept = pc.less(self.numbers, len(earlier))
        ids, numbers = self.ids.filter(kept), self.numbers.filter(kept)
        return bool(ids.equals(earlier.ids) and numbers.equals(earlier.numbers))

    def numbered(self, values: pa.Array, column: str) -> Array | pa.Array:
        """A null id is unknown. Arrays give arrays of numbers, without their null elements."""
        if not is_list(values.type):
            return self._numbers(self._places(values, column), column)
        places = self._places(values.flatten(), column)
        is_there = places != keys.MISSING
        rows = np.repeat(np.arange(len(values)), lengths(values))[is_there]
        offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=len(values))))
        numbers = self._numbers(places[is_there], column).astype(np.int32)
        return pa.LargeListArray.from_arrays(offsets, numbers)

    def _numbers(self, places: Array, column: str) -> Array:
        is_known = places >= 0
        if not is_known.any() and (places == keys.UNKNOWN).sum() >= _TELLING_IDS:
            warnings.warn(
                f"A whole batch of column {column!r} has no id that its vocabulary knows. If they "
                f"aren't all new, spell them as in training, which had {self.ids[0].as_py()!r}.",
                stacklevel=2,
            )
        numbers = np.full(len(places), UNKNOWN, np.int64)
        numbers[is_known] = self.numbers.to_numpy()[places[is_known]]
        return numbers

    def _places(self, values: pa.Array, column: str) -> Array:
        if not self.are_integers:
            return self._known.places(values, column)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        integers = keys.whole_numbers(values, column)
        places = self._integers.places(integers)
        if integers.null_count > values.null_count:  # one that is too large is only unknown
            is_gap = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
            places[(places == keys.MISSING) & ~is_gap] = keys.UNKNOWN
        return places

    def _as_kept(self, new: pa.Array, column: str) -> pa.Array:
        """New ids, written as the known ones are."""
        if self.are_integers:
            if (integers := keys.whole_numbers(new, column)).null_count:
                raise DataError(
                    f"Column {column!r} has an id that int64 can't hold, but its vocabulary has "
                    "integers. Fit a new one, on decimals or strings."
                )
            return integers
        return self._known.spelled(new, column).cast(self.ids.type)

    def _keys(self, ids: pa.Array) -> pa.Array:
        return ids if self.are_integers else self.rule.keys(ids)

    @cached_property
    def _integers(self) -> Index:
        return Index(self.ids, is_sorted=True)

    @cached_property
    def _known(self) -> KnownKeys:
        """The order of a collation's keys may differ between versions of Unicode."""
        is_sorted = self.collation.is_binary
        return KnownKeys(self.ids, self.rule, read_as=self.as_read, is_sorted=is_sorted)


def _settings(known: KnownIds) -> dict[str, Any]:
    rule = {name: getattr(known.rule, name) for name in ("kind", "collation", "time_zone")}
    return rule | {"as_read": known.as_read, "dropout": known.dropout}


def _validate(known: KnownIds) -> None:
    ids, numbers = known.ids, known.numbers
    if ids.type not in (pa.int64(), pa.large_string()) or numbers.type != pa.int32():
        raise TypeError(f"it has columns of {ids.type} and {numbers.type}.")
    places = numbers.to_numpy() - FIRST_ID  # which refuses a null
    if ids.null_count or ((places < 0) | (places >= len(ids))).any():
        raise ValueError("it has a null, or a number outside its table.")
    if not np.bincount(places, minlength=len(ids)).all():
        raise ValueError("two of its ids have one number.")
    if not all(one.is_supported for one in (known.collation, known.as_read) if one):
        raise ValueError("it names an unknown collation.")


def _from_json(
    collation: Any = (), as_read: Any = None, dropout: float | None = None, **rule: Any
) -> dict[str, Any]:
    return {
        "rule": KeyRule(collation=Collation(*collation), **rule),
        "as_read": as_read and Collation(*as_read),
        "dropout": dropout,
    }


def require_few_ids(count: int, column: str) -> None:
    if count > MOST_IDS:
        raise DataError(
            f"Column {column!r} has more than {MOST_IDS:,} ids, which is the most that a "
            "vocabulary holds. Raise min_count, or hash the ids."
        )


def padded(lists: pa.Array, least_width: int) -> Array:
    """Arrays of numbers as the rows of a matrix."""
    counts = lengths(lists)
    width = max(least_width, int(counts.max(initial=1)))
    rows = np.full((len(lists), width), PADDING, np.int64)
    places = ragged_positions(np.arange(len(lists)) * width, counts)
    rows.reshape(-1)[places] = lists.flatten().to_numpy()
    return rows
