"""The columns of a frame, described in the same terms for Spark, pandas and Arrow."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sparktrain.data.collation import Collation
from sparktrain.errors import DataError


@dataclass(frozen=True)
class Field:
    """One column.

    Attributes:
        kind: One of the names in `data.kinds`. A Vector is an "array".
        type_name: Its type as the user knows it, for messages.
        element_kind: The kind of its innermost values, which is `kind` unless it has arrays.
        depth: How deeply its arrays are nested: 0 for single values, and 1 for a Vector.
        is_zoned: Whether its timestamps are moments, and not times without a zone.
        char_length: The n of a char(n), which Spark fills up with spaces.
        element_names: The names that Spark ML gave to a Vector's elements, or "" for none.
    """

    name: str
    kind: str
    type_name: str
    element_kind: str
    depth: int = 0
    is_vector: bool = False
    is_zoned: bool = False
    collation: Collation = Collation()  # noqa: RUF009 (it is a tuple)
    char_length: int | None = None
    element_names: Sequence[str] = ()

    @property
    def id_kind(self) -> str:
        """The kind of its ids, if a vocabulary reads it. Only a flat array holds ids."""
        return "array" if self.is_vector or self.depth > 1 else self.element_kind

    def require_readable(self) -> None:
        """Raise unless a task can be given this column."""
        if self.kind == "mixed":
            raise DataError(
                f"Column {self.name!r} has {self.type_name}. Give it values of one type."
            )
        if self.kind in ("struct", "map"):
            raise DataError(
                f"Column {self.name!r} is a {self.type_name}. Select the fields that you need as "
                "columns of their own."
            )


class Schema:
    """A frame's fields by name. Like Spark, it ignores letter case unless that makes a choice."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._fields = list(fields)
        self._by_lower_name: dict[str, list[Field]] = defaultdict(list)
        for field in self._fields:
            self._by_lower_name[field.name.lower()].append(field)

    def __iter__(self) -> Iterator[Field]:
        return iter(self._fields)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._by_lower_name

    def __getitem__(self, name: str) -> Field:
        similar = self._by_lower_name.get(str(name).lower(), [])
        matches = [field for field in similar if field.name == name] or similar
        if len(matches) > 1:
            raise DataError(
                f"The DataFrame has {len(matches)} columns named {name!r}. Rename them."
            )
        if not matches:
            nearest = difflib.get_close_matches(str(name), self.names, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {self.names[:30]}."
            raise DataError(f"The DataFrame has no column {name!r}. {hint}")
        return matches[0]

    @property
    def names(self) -> list[str]:
        return [field.name for field in self._fields]

    def readable(self, names: Iterable[str]) -> list[Field]:
        """The named fields. It raises for one that is missing, or that no task can be given."""
        fields = [self[name] for name in names]
        for field in fields:
            field.require_readable()
        return fields

    def collations(self, names: Iterable[str]) -> dict[str, Collation]:
        """The named columns' collations, leaving out the binary one and those of unknown rules."""
        found = {name: self[name].collation for name in names}
        return {name: one for name, one in found.items() if one.is_supported and not one.is_binary}

    def require_absent(self, name: str) -> None:
        if name in self:
            raise DataError(
                f"The DataFrame already has a column {name!r}. Drop it, or name another."
            )
