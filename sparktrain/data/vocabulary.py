"""Ids as the numbers of a table's rows."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from sparktrain.data.id_table import FIRST_ID as FIRST_ID
from sparktrain.data.id_table import (
    IdFile,
    IdTable,
    MappedIdTable,
    id_schema,
    reporting_damage,
    write_batch,
)
from sparktrain.data.keys import Index, KeyRule, KnownKeys
from sparktrain.data.ragged import is_list, lengths
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import DataError

PADDING, UNKNOWN = range(FIRST_ID)
MOST_IDS = 2**31 - FIRST_ID  # since their numbers are int32
_TELLING_IDS = 20
_SETTINGS = b"sparktrain"  # their key in the file's metadata


@dataclass(frozen=True, eq=False)
class KnownIds:
    """Integers, or other ids as text, each with its number.

    They are kept in the order of their keys, so that a process can search them with no index.
    *Counts* are batches with the columns "id" and "rows", which says how often the id occurs.

    Attributes:
        min_count: How often an id had to occur.
        rule: For ids that are text.
        as_read: As `KnownKeys` takes it.
        dropout: The share of ids that training hides, if that was given.
    """

    table: IdTable
    min_count: int = 1
    rule: KeyRule = KeyRule()  # noqa: RUF009 (it is frozen)
    as_read: Collation | None = None
    dropout: float | None = None

    @classmethod
    def empty(cls, *, of_integers: bool, **settings: Any) -> KnownIds:
        return cls(IdTable.join([], id_schema(of_integers=of_integers)), **settings)

    @classmethod
    def from_bytes(
        cls, data: bytes, min_count: int, header: Mapping[str, Any] | None = None
    ) -> KnownIds:
        table = IdTable.from_bytes(data)
        with reporting_damage():
            stored = json.loads((table.batch.schema.metadata or {}).get(_SETTINGS, "{}"))
            return cls(table, min_count, **_from_json(**(header["settings"] if header else stored)))

    @classmethod
    def from_file(cls, file: IdFile, min_count: int, header: Mapping[str, Any]) -> KnownIds:
        """Nothing is read yet."""
        id_type = id_schema(of_integers=header["integers"]).field(0).type
        table = MappedIdTable(file, header["ids"], id_type)
        with reporting_damage():
            return cls(table, min_count, **_from_json(**header["settings"]))

    def to_bytes(self) -> bytes:
        """An Arrow file of its `schema`."""
        batch = pa.record_batch([self.ids, self.numbers], schema=self.schema)
        write_batch(sink := pa.BufferOutputStream(), batch)
        return bytes(sink.getvalue())

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors may have another pyarrow."""
        return KnownIds.from_bytes, (self.to_bytes(), self.min_count)

    def __deepcopy__(self, memo: Any) -> KnownIds:
        return self

    def __len__(self) -> int:
        """The rows that a table needs, with those for padding and for unknown ids."""
        return FIRST_ID + self.table.count

    @property
    def ids(self) -> pa.Array:
        return self.table.batch.column(0)

    @property
    def numbers(self) -> pa.Array:
        return self.table.batch.column(1)

    @property
    def header(self) -> dict[str, Any]:
        """All that `from_file` needs to know without reading. Its settings win over the file's."""
        given, usual = _settings(self), _settings(KnownIds(self.table))
        rare = {name: x for name, x in given.items() if x != usual[name]}
        return {"ids": self.table.count, "integers": self.are_integers, "settings": rare}

    @property
    def schema(self) -> pa.Schema:
        """The columns "id" and "number". Its metadata has any rare settings."""
        schema, settings = id_schema(of_integers=self.are_integers), self.header["settings"]
        return schema.with_metadata({_SETTINGS: json.dumps(settings)}) if settings else schema

    @property
    def least_spelling_count(self) -> int:
        """A rarer spelling can be left out before those of one key are added up."""
        return self.min_count if self.collation.is_binary else 1

    @property
    def are_integers(self) -> bool:
        return bool(self.table.id_type == pa.int64())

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

    def with_header(self, header: Mapping[str, Any]) -> KnownIds:
        """The same ids, as another input reads them."""
        with reporting_damage():
            return replace(self, **_from_json(**header["settings"]))

    def without_ids(self) -> KnownIds:
        return replace(self, table=IdTable.join([], self.schema))

    def require_readable(self, kind: str, column: str) -> None:
        """Whether a column's values are whole numbers shows only when they are read."""
        if not self.are_integers:
            if kind not in (self.rule.kind, "string"):  # which need no look at the ids
                self._known.require_readable(kind, column)
        elif kind not in keys.WHOLE_KINDS:
            raise kinds.changed_kind(column, "integer", kind, "which has no exact reading as that")

    def id_dropout(self, columns: int, *, may_be_label: bool) -> IdDropout:
        usual = usual_rate(self.table.count, columns, may_be_label=may_be_label)
        return IdDropout([usual if self.dropout is None else self.dropout], [UNKNOWN], PADDING)

    def in_order(self) -> pa.Array:
        """The ids, by their numbers."""
        places = np.empty(len(self.ids), np.int64)
        places[self.numbers.to_numpy() - FIRST_ID] = np.arange(len(self.ids))
        return self.ids.take(places)

    def keys(self, ids: pa.Array) -> pa.Array:
        return ids if self.are_integers else self.rule.keys(ids)

    def unseen(self, ids: pa.Array, rows: pa.Array, column: str) -> pa.RecordBatch:
        """The counts of those of a column's values that are new, written as the known ids are."""
        is_new = self._places(ids, column) == keys.UNKNOWN
        new = self._as_kept(pc.filter(ids, is_new), column)
        return pa.record_batch([new, pc.filter(rows, is_new).cast(pa.int64())], ["id", "rows"])

    def sort_counts(self, counts: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """Sort them by key, add up each key's spellings, and leave out the keys that are too rare.

        Of a key's spellings, the first in binary order is kept.
        """
        if not any(map(len, counts)):
            return []
        ids, rows = (x.combine_chunks() for x in pa.Table.from_batches(counts).columns)
        own = self.keys(ids)
        by = {"key": own} if self.collation.is_binary else {"key": own, "id": ids}
        order = pc.sort_indices(pa.table(by), [(name, "ascending") for name in by]).to_numpy()
        own = own.take(order)
        differs = pc.not_equal(own[1:], own[:-1]).to_numpy(zero_copy_only=False)
        firsts = np.flatnonzero(np.append(True, differs))
        totals = np.add.reduceat(rows.to_numpy()[order], firsts)
        kept = totals >= self.min_count
        return [pa.record_batch([ids.take(order[firsts[kept]]), totals[kept]], ["id", "rows"])]

    def pieces_with(self, new: Iterable[pa.RecordBatch], column: str) -> Iterator[pa.RecordBatch]:
        """The rows of a table that also has new ids, whose sorted counts are read twice.

        They get the next numbers, the most frequent first, and equally frequent ones in order.
        """
        numbering = _Numbering((batch["rows"].to_numpy() for batch in new), len(self))
        if numbering.stop - FIRST_ID > MOST_IDS:
            raise DataError(
                f"Column {column!r} has more than {MOST_IDS:,} ids, which is the most that a "
                "vocabulary holds. Raise min_count, or hash the ids."
            )
        numbered = ([x["id"], numbering.take(x["rows"].to_numpy())] for x in new if len(x))
        merged = self._merge((x.columns for x in self.table.pieces()), numbered)
        return (pa.record_batch(columns, schema=self.schema) for columns in merged)

    def begins_with(self, earlier: KnownIds) -> bool:
        """Whether all of the earlier ids have the same numbers here."""
        if not isinstance(earlier, KnownIds) or self.are_integers != earlier.are_integers:
            return False
        ours, theirs = self.table, earlier.table
        if ours is theirs or (ours.file and theirs.file and ours.file.sha256 == theirs.file.sha256):
            return True
        start = 0
        for piece in ours.pieces():
            kept = piece.filter(pc.less(piece["number"], len(earlier)))
            if not kept.equals(theirs.batch.slice(start, len(kept))):
                return False
            start += len(kept)
            theirs.release()
        return start == theirs.count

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
        return self._known.spelled(new, column).cast(self.table.id_type)

    def _merge(self, *sides: Iterator[list[pa.Array]]) -> Iterator[list[pa.Array]]:
        """Join sorted streams of ids and numbers. It holds one piece of each at a time."""
        streams = [
            (pa.table([self.keys(x[0]), *x], ["key", "id", "number"]) for x in one) for one in sides
        ]
        heads = {stream: head for stream in streams if (head := next(stream, None))}
        while heads:
            last = pc.min(pa.array([pc.max(head["key"]) for head in heads.values()]))
            ready = []
            for stream, head in list(heads.items()):
                is_ready = pc.less_equal(head["key"], last)
                ready.append(head.filter(is_ready))
                if rest := head.filter(pc.invert(is_ready)) or next(stream, None):
                    heads[stream] = rest
                else:
                    del heads[stream]
            rows = pa.concat_tables(ready).sort_by("key") if len(ready) > 1 else ready[0]
            yield [rows[name].combine_chunks() for name in ("id", "number")]

    @cached_property
    def _integers(self) -> Index:
        return Index(self.ids, is_sorted=True)

    @cached_property
    def _known(self) -> KnownKeys:
        """The order of a collation's keys may differ between versions of Unicode."""
        is_sorted = self.collation.is_binary
        return KnownKeys(self.ids, self.rule, read_as=self.as_read, is_sorted=is_sorted)


class _Numbering:
    """Numbers ids by falling count, as they pass in sorted order. It is a counting sort.

    Attributes:
        stop: The number after the last.
    """

    def __init__(self, counts: Iterable[Array], first: int) -> None:
        ids_by_count: Counter[int] = Counter()
        for some in counts:
            distinct, ids = np.unique(some, return_counts=True)
            ids_by_count.update(dict(zip(distinct.tolist(), ids.tolist(), strict=True)))
        self._counts = np.array(sorted(ids_by_count), np.int64)
        sizes = np.array([ids_by_count[count] for count in self._counts.tolist()], np.int64)
        self.stop = first + int(sizes.sum())
        self._next = self.stop - np.cumsum(sizes)  # for each count

    def take(self, counts: Array) -> pa.Array:
        groups = np.searchsorted(self._counts, counts)
        sizes = np.bincount(groups, minlength=len(self._counts))
        numbers = np.empty(len(counts), np.int32)
        numbers[np.argsort(groups, kind="stable")] = ragged_positions(self._next, sizes)
        self._next += sizes
        return pa.array(numbers)


def _settings(known: KnownIds) -> dict[str, Any]:
    rule = {name: getattr(known.rule, name) for name in ("kind", "collation", "time_zone")}
    return rule | {"as_read": known.as_read, "dropout": known.dropout}


def _from_json(
    collation: Any = (), as_read: Any = None, dropout: float | None = None, **rule: Any
) -> dict[str, Any]:
    collation, as_read = Collation(*collation), as_read and Collation(*as_read)
    if not all(one.is_supported for one in (collation, as_read) if one):
        raise ValueError("it names an unknown collation.")
    return {"rule": KeyRule(collation=collation, **rule), "as_read": as_read, "dropout": dropout}


def padded(lists: pa.Array, least_width: int) -> Array:
    """Arrays of numbers as the rows of a matrix."""
    counts = lengths(lists)
    width = max(least_width, int(counts.max(initial=1)))
    rows = np.full((len(lists), width), PADDING, np.int64)
    places = ragged_positions(np.arange(len(lists)) * width, counts)
    rows.reshape(-1)[places] = lists.flatten().to_numpy()
    return rows
