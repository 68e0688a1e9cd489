"""`Vocabulary`: a column's ids, counted where its rows are."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pyarrow as pa

from sparktrain._util.checks import instance, number, whole
from sparktrain.data import kinds
from sparktrain.data.keys import KeyRule
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import DataError
from sparktrain.runtime.frame import frame_of

_OF_INTEGERS = "integer", "float", "double"  # pandas makes floats of integers that have gaps


class Vocabulary:
    """Numbers a column's ids for an embedding table. `Vocabulary.fit` makes one.

    Number 0 is padding, and 1 is any id that is unknown or null. `len` counts those two, so it is
    the rows that a table needs. In `features=`, a vocabulary stands for its column's numbers.

    Attributes:
        column: The column that it reads, of ids or of arrays of them.
    """

    def __init__(self, column: str, known: KnownIds) -> None:
        self.column, self._known = column, known

    @property
    def known(self) -> KnownIds:
        """The internals, which may change in any release."""
        return self._known

    @classmethod
    def fit(
        cls, df: Any, column: str, *, min_count: int = 1, dropout: float | None = None
    ) -> Vocabulary:
        """Number the ids that occur `min_count` times, the most frequent first.

        Args:
            df: A Spark DataFrame, a pandas frame or an Arrow table.
            dropout: The share of ids that a fit takes for unknown, so that it learns what to make
                of new ones. By default it is up to 0.05, and less for many ids.
        """
        frame = frame_of(df)
        (field,) = frame.schema.readable([instance("column", column, str, "'user_id'")])
        least, kind = whole("min_count", min_count), field.id_kind
        if kind not in (*kinds.NUMBERS, "string", "boolean", "date", "null"):
            raise DataError(
                f"Column {field.name!r} is a {field.type_name}, but a vocabulary takes strings, "
                "numbers, booleans, dates, or arrays of those. Cast it."
            )
        of_integers, collation = kind in _OF_INTEGERS, field.collation.checked(field.name)
        rule = KeyRule(kind, collation, frame.time_zone if kind == "date" else "UTC")
        empty = KnownIds.empty(
            of_integers=of_integers,
            min_count=least,
            rule=KeyRule() if of_integers else rule,
            dropout=None if dropout is None else number("dropout", dropout, below=1),
        )
        fitted = cls(column, empty).extend(frame)
        if not len(fitted.known.ids):
            raise DataError(
                f"No id occurs {least} or more times in column {column!r}. Lower min_count, or "
                "check the filters that made the DataFrame."
            )
        return fitted

    def extend(self, df: Any) -> Vocabulary:
        """A new vocabulary: these ids keep their numbers, and the new ones of `df` follow."""
        frame = frame_of(df)
        field = frame.schema[self.column]
        known = self._known.read_as(frame.schema.collations([self.column]).get(self.column))
        known.require_readable(field.id_kind, self.column)
        if not any(map(len, counts := frame.count_ids(field, known))):
            return self
        ids, rows = (x.combine_chunks() for x in pa.Table.from_batches(counts).columns)
        return Vocabulary(self.column, known.extended(ids, rows.to_numpy(), self.column))

    def reading(self, column: str) -> Vocabulary:
        """The same numbers for another column, such as an array of the items that a user saw."""
        return Vocabulary(instance("column", column, str, "'history'"), self._known)

    @cached_property
    def values(self) -> list[Any]:
        """The known ids in order: `values[0]` has the number 2."""
        return list(self._known.in_order().to_pylist())

    def __len__(self) -> int:
        return len(self._known)

    def __repr__(self) -> str:
        return f"Vocabulary({self.column!r}, {len(self._known.ids):,} ids)"
