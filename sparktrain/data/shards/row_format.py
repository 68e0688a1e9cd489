"""How a row is stored: a record of fixed size, and Arrow columns for what varies in length."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

NOMINAL_BYTES = 4  # of any number, where a size must not depend on types


class Field(NamedTuple):
    """One value of a row."""

    role: Literal["input", "label", "weight"]
    name: str | None
    kind: Literal["dense", "sparse", "raw"]
    dtype: str = ""  # as a batch has it
    stored_dtype: str = ""  # the column's own type, if that is smaller
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class RowFormat:
    """The fields of a row. Each is stored under its number, in the record or in a ragged column."""

    fields: tuple[Field, ...]
    ragged: pa.Schema

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors may have another numpy, and another pyarrow."""
        return _unpickled, (self.fields, self.ragged.serialize().to_pybytes())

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
    def by_role(self) -> dict[str, list[tuple[str, Field]]]:
        """The fields of each role, with the keys that they are stored under."""
        keyed = [(str(at), field) for at, field in enumerate(self.fields)]
        roles = "input", "label", "weight"
        return {role: [(key, x) for key, x in keyed if x.role == role] for role in roles}

    @property
    def nominal_record_bytes(self) -> int:
        numbers = sum(math.prod(field.shape) for field in self.fields if field.kind == "dense")
        return numbers * NOMINAL_BYTES


def _unpickled(fields: tuple[Field, ...], ragged: bytes) -> RowFormat:
    return RowFormat(fields, pa.ipc.read_schema(pa.py_buffer(ragged)))
