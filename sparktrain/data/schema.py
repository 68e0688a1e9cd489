"""The columns of a frame, described in the same terms for Spark, pandas and Arrow."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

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
        is_months: Whether it is a year-month interval, which is read as its integer of months.
        fields: Those of a struct, which are named as in "address.city".
        path: If it lies within a struct, the names of the column and of each field down to it.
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
    is_months: bool = False
    fields: Sequence[Field] = ()
    path: Sequence[str] = ()

    def with_fields(self, fields: Iterable[Field]) -> Field:
        """This struct with its fields, which are given under their own names."""
        return replace(self, fields=tuple(one._within(self.name) for one in fields))

    def _within(self, struct: str) -> Field:
        name, path = f"{struct}.{self.name}", (struct, *(self.path or [self.name]))
        fields = tuple(one._within(struct) for one in self.fields)
        return replace(self, name=name, path=path, fields=fields)

    def leaves(self) -> list[Field]:
        """Itself or, for a struct, all the fields within it that are no structs."""
        return [leaf for one in self.fields for leaf in one.leaves()] or [self]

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
        if self.fields:
            raise DataError(
                f"Column {self.name!r} is a {self.type_name}. Select the fields that you need as "
                f"columns of their own, or name them as in {self.leaves()[0].name!r}."
            )
        if self.kind in ("struct", "map"):
            raise DataError(
                f"Column {self.name!r} is a {self.type_name}. Select the fields that you need as "
                "columns of their own."
            )


class Schema:
    """A frame's fields by name. Like Spark, it ignores letter case unless that makes a choice.

    It finds a struct's fields too, unless a column has that very name.
    """

    def __init__(self, fields: Iterable[Field]) -> None:
        self._fields = list(fields)
        self._by_lower_name: dict[str, list[Field]] = defaultdict(list)
        for field in self._fields:
            self._by_lower_name[field.name.lower()].append(field)

    def __iter__(self) -> Iterator[Field]:
        return iter(self._fields)

    def __contains__(self, name: str) -> bool:
        return bool(self._similar(name))

    def __getitem__(self, name: str) -> Field:
        similar = self._similar(str(name))
        matches = [field for field in similar if field.name == name] or similar
        if len(matches) > 1:
            raise DataError(
                f"The DataFrame has {len(matches)} columns named {name!r}. Rename them."
            )
        if not matches:
            known = [*self.names, *(x.name for one in self if one.fields for x in one.leaves())]
            nearest = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {self.names[:30]}."
            raise DataError(f"The DataFrame has no column {name!r}. {hint}")
        return matches[0]

    def _similar(self, name: str) -> list[Field]:
        if found := self._by_lower_name.get(name.lower()):
            return found
        outer = (name[:at].lower() for at, letter in enumerate(name) if letter == ".")
        structs = (one for start in outer for one in self._by_lower_name.get(start, ()))
        return [field for struct in structs for field in _named_within(struct, name)]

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
        if name.lower() in self._by_lower_name:
            raise DataError(
                f"The DataFrame already has a column {name!r}. Drop it, or name another."
            )


def _named_within(struct: Field, name: str) -> list[Field]:
    """Where all rows of pandas lack a struct, it has no type, and any field of it is missing."""
    if struct.kind == "null":
        return [Field(name, "null", "void", "null", path=struct.path or (struct.name,))]
    outer = (one for one in struct.fields if name.lower().startswith(f"{one.name.lower()}."))
    found = [one for one in struct.fields if one.name.lower() == name.lower()]
    return found or [field for one in outer for field in _named_within(one, name)]
