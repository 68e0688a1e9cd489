"""Rows in memory, in a form where moving, joining and gathering them is copying bytes."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data import ragged as ragged_columns
from sparktrain.data.columns import Batch, FieldName, Fields, Labels, Name, Named, from_names
from sparktrain.kernels.rows import as_bytes, gather_rows

_HEADER = struct.Struct("<q")  # the number of records


class RowField(NamedTuple):
    """One value of a row."""

    role: Literal["input", "label", "weight"]
    name: Name
    kind: Literal["dense", "sparse", "groups", "raw"]
    dtype: str = ""  # as a batch has it
    stored_dtype: str = ""  # the column's own type, if that is smaller
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class RowFormat:
    """The fields of a row. Each is stored under its number, in the record or in a ragged column."""

    fields: tuple[RowField, ...]
    ragged: pa.Schema

    @classmethod
    def of_parts(cls, fields: tuple[RowField, ...], ragged: bytes) -> RowFormat:
        return cls(fields, pa.ipc.read_schema(pa.py_buffer(ragged)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors may have another numpy, and another pyarrow."""
        return RowFormat.of_parts, (self.fields, self.ragged.serialize().to_pybytes())

    @functools.cached_property
    def record(self) -> np.dtype:
        """Identical rows may share one record, which then says how many `copies` there are."""
        parts = [
            (str(at), field.stored_dtype, field.shape)
            for at, field in enumerate(self.fields)
            if field.kind == "dense"
        ]
        return np.dtype([("key", "u8", ()), ("copies", "u4", ()), *parts], align=True)

    @functools.cached_property
    def by_role(self) -> dict[str, list[tuple[str, RowField]]]:
        """The fields of each role, with the keys that they are stored under."""
        keyed = [(str(at), field) for at, field in enumerate(self.fields)]
        roles = "input", "label", "weight"
        return {role: [(key, x) for key, x in keyed if x.role == role] for role in roles}

    @property
    def nominal_record_bytes(self) -> int:
        numbers = sum(math.prod(field.shape) for field in self.fields if field.kind == "dense")
        return numbers * ragged_columns.NOMINAL_BYTES


@dataclass
class Rows:
    """A record for each row, and beside them the columns whose rows vary in length."""

    format: RowFormat
    records: Array
    ragged: list[pa.Array]
    order: Array | None = None  # the record at each position, if this is a view

    def __len__(self) -> int:
        return len(self.records if self.order is None else self.order)

    @property
    def nbytes(self) -> int:
        return int(self.records.nbytes + sum(column.nbytes for column in self.ragged))

    @classmethod
    def empty(cls, row_format: RowFormat) -> Rows:
        ragged = [pa.array([], kind) for kind in row_format.ragged.types]
        return cls(row_format, np.empty(0, row_format.record), ragged)

    @classmethod
    def from_fields(
        cls, values: Fields, keys: Array, own_dtypes: Mapping[FieldName, np.dtype]
    ) -> Rows:
        """`own_dtypes` has the integer type that a field had in its columns, if it had one."""
        fields, dense, ragged = [], {}, {}
        for at, (name, value) in enumerate(values.items()):
            if isinstance(value, SparseBatch):
                fields.append(RowField(*name, "sparse", shape=(value.width,)))
                ragged[str(at)] = ragged_columns.from_sparse(value)
            elif isinstance(value, ragged_columns.Groups):
                fields.append(RowField(*name, "groups", shape=value.rows.shape[1:]))
                ragged[str(at)] = ragged_columns.from_groups(value)
            elif isinstance(value, np.ndarray):
                own = own_dtypes.get(name, value.dtype)
                stored = own if own.itemsize < value.itemsize else value.dtype
                dtypes = value.dtype.name, stored.name
                fields.append(RowField(*name, "dense", *dtypes, value.shape[1:]))
                dense[str(at)] = value
            else:
                fields.append(RowField(*name, "raw"))
                ragged[str(at)] = value.cast(ragged_columns.with_large_offsets(value.type))
        schema = pa.schema({key: column.type for key, column in ragged.items()})
        row_format = RowFormat(tuple(fields), schema)
        records = np.empty(len(keys), row_format.record)
        for key, value in {"key": keys, "copies": 1, **dense}.items():
            records[key] = value
        return cls(row_format, records, list(ragged.values()))

    @classmethod
    def from_bytes(cls, row_format: RowFormat, data: Any) -> Rows:
        """The inverse of `to_bytes`, without a copy."""
        (count,) = _HEADER.unpack_from(data)
        records = np.frombuffer(data, row_format.record, count, _HEADER.size)
        if not row_format.ragged:
            return cls(row_format, records, [])
        rest = pa.py_buffer(data).slice(_HEADER.size + records.nbytes)
        return cls(row_format, records, pa.ipc.read_record_batch(rest, row_format.ragged).columns)

    @classmethod
    def joined(cls, row_format: RowFormat, parts: Sequence[Rows]) -> Rows:
        """Views of the same records join without a copy."""
        if len(parts) == 1:
            return parts[0]
        orders = [x.order for x in parts if x.order is not None and x.records is parts[0].records]
        if parts and len(orders) == len(parts):
            return replace(parts[0], order=np.concatenate(orders))
        buffer = RowBuffer(row_format, sum(map(len, parts)))
        for part in parts:
            buffer.add(part)
        return buffer.drain()

    def to_bytes(self) -> list[memoryview]:
        """The parts of one run of bytes."""
        rows = self.compact()
        parts = [memoryview(_HEADER.pack(len(rows))), rows.records.view(np.uint8).data]
        if rows.ragged:
            batch = pa.record_batch(rows.ragged, schema=self.format.ragged)
            parts.append(memoryview(batch.serialize()))
        return parts

    def view(self, positions: Array) -> Rows:
        return replace(self, order=positions if self.order is None else self.order.take(positions))

    def take(self, positions: Array) -> Rows:
        """A copy of the rows at `positions`."""
        positions = positions if self.order is None else self.order.take(positions)
        ragged = [column.take(positions) for column in self.ragged]
        return Rows(self.format, _gather(self.records, positions), ragged)

    def compact(self) -> Rows:
        return self if self.order is None else self.take(np.arange(len(self)))

    def sorted(self) -> Rows:
        """A view in the order of the keys."""
        return self.view(np.argsort(self.column("key")))

    def column(self, name: str) -> Array:
        """One field of the records."""
        return self.records[name] if self.order is None else self.records[name][self.order]

    def labels(self) -> Labels:
        return from_names(self.values("label"))

    def batch(self) -> Batch:
        rows = self.compact()
        return Batch(*(from_names(rows.values(role)) for role in ("input", "label", "weight")))

    def values(self, role: str) -> Named:
        """The fields that have this role, by name."""
        values: Named = {}
        for key, field in self.format.by_role[role]:
            if field.kind == "dense":
                order: Any = "K" if role == "input" else "C"
                values[field.name] = self.column(key).astype(field.dtype, order, copy=False)
                continue
            column = self.ragged[self.format.ragged.get_field_index(key)]
            column = column if self.order is None else column.take(self.order)
            if field.kind == "sparse":
                column = ragged_columns.to_sparse(column, *field.shape)
            elif field.kind == "groups":
                column = ragged_columns.to_groups(column, field.shape)
            values[field.name] = column
        return values


class RowBuffer:
    """Collects up to `capacity` rows. Memory that no row has reached costs nothing."""

    def __init__(self, row_format: RowFormat, capacity: int) -> None:
        self._format = row_format
        self._records = np.empty(capacity, row_format.record)
        self._ragged: list[list[pa.Array]] = []
        self.rows = 0
        self.nbytes = 0

    def add(self, rows: Rows) -> None:
        rows = rows.compact()
        _opaque(self._records)[self.rows : self.rows + len(rows)] = _opaque(rows.records)
        if rows.ragged:
            self._ragged.append(rows.ragged)
        self.rows += len(rows)
        self.nbytes += rows.nbytes

    def drain(self) -> Rows:
        """The rows so far, which the next `add` overwrites."""
        if not self.rows:
            return Rows.empty(self._format)
        ragged = [pa.concat_arrays(parts) for parts in zip(*self._ragged, strict=True)]
        rows = Rows(self._format, self._records[: self.rows], ragged)
        self._ragged = []
        self.rows = 0
        self.nbytes = 0
        return rows


def _gather(records: Array, positions: Array) -> Array:
    gathered = np.empty(len(positions), records.dtype)
    gather_rows(as_bytes(records), np.ascontiguousarray(positions, np.int64), as_bytes(gathered))
    return gathered


def _opaque(records: Array) -> Array:
    """numpy copies a record field by field, unless it can't see the fields."""
    return records.view(f"V{records.itemsize}")
