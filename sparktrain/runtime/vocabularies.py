"""`Vocabulary`: a column's ids, counted where its rows are."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

from sparktrain._util.checks import instance, number, whole
from sparktrain.data import kinds
from sparktrain.data.keys import KeyRule
from sparktrain.data.schema import Field
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.runtime.frame import Frame, frame_of
from sparktrain.runtime.id_files import extend_ids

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

    @overload
    @classmethod
    def fit(
        cls, df: Any, column: str, *, min_count: int = 1, dropout: float | None = None
    ) -> Vocabulary: ...

    @overload
    @classmethod
    def fit(
        cls,
        df: Any,
        column: list[str] | tuple[str, ...],
        *,
        min_count: int = 1,
        dropout: float | None = None,
    ) -> dict[str, Vocabulary]: ...

    @classmethod
    def fit(
        cls,
        df: Any,
        column: str | Sequence[str],
        *,
        min_count: int = 1,
        dropout: float | None = None,
    ) -> Vocabulary | dict[str, Vocabulary]:
        """Number the ids that occur `min_count` times, the most frequent first.

        Args:
            df: A Spark DataFrame, a pandas frame or an Arrow table.
            column: A list of columns gives a dict of their vocabularies, from one pass over `df`.
            dropout: The share of ids that a fit takes for unknown, so that it learns what to make
                of new ones. By default it is up to 0.05, and less for many ids.
        """
        frame, names = frame_of(df), _column_names(column)
        fields, least = frame.schema.readable(names), whole("min_count", min_count)
        dropout = None if dropout is None else number("dropout", dropout, below=1)
        empty = [_empty_ids(x, frame.time_zone, min_count=least, dropout=dropout) for x in fields]
        fitted = dict(zip(names, map(cls, names, _extend(frame, fields, empty)), strict=True))
        for name, one in fitted.items():
            if not one.known.table.count:
                raise DataError(
                    f"No id occurs {least} or more times in column {name!r}. Lower min_count, or "
                    "check the filters that made the DataFrame."
                )
        return fitted[column] if isinstance(column, str) else fitted

    def extend(self, df: Any) -> Vocabulary:
        """A new vocabulary: these ids keep their numbers, and the new ones of `df` follow."""
        frame = frame_of(df)
        field = frame.schema[self.column]
        known = self._known.read_as(frame.schema.collations([self.column]).get(self.column))
        known.require_readable(field.id_kind, self.column)
        (extended,) = _extend(frame, [field], [known])
        return self if extended is known else Vocabulary(self.column, extended)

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
        return f"Vocabulary({self.column!r}, {self._known.table.count:,} ids)"


def _column_names(column: Any) -> list[str]:
    names = list(column) if isinstance(column, list | tuple) else [column]
    if not (names and all(isinstance(name, str) for name in names)):
        raise ConfigurationError(
            f"column must be a name or a list of names, such as ['user', 'item'], not {column!r}."
        )
    return list(dict.fromkeys(names))


def _empty_ids(field: Field, time_zone: str, **settings: Any) -> KnownIds:
    if (kind := field.id_kind) not in (*kinds.NUMBERS, "string", "boolean", "date", "null"):
        raise DataError(
            f"Column {field.name!r} is a {field.type_name}, but a vocabulary takes strings, "
            "numbers, booleans, dates, or arrays of those. Cast it."
        )
    if kind in _OF_INTEGERS:
        return KnownIds.empty(of_integers=True, **settings)
    rule = KeyRule(
        kind, field.collation.checked(field.name), time_zone if kind == "date" else "UTC"
    )
    return KnownIds.empty(of_integers=False, rule=rule, **settings)


def _extend(frame: Frame, fields: Sequence[Field], known: Sequence[KnownIds]) -> list[KnownIds]:
    found = zip(fields, known, frame.count_ids(fields, known), strict=True)
    return [extend_ids(ids, counts, field.name, frame.runtime) for field, ids, counts in found]
