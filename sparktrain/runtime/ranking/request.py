"""What a call of `top_k` asks for: its two sides, its result's columns and its exclusions' keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sparktrain.data import kinds
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.runtime.frame import Frame

RANK, SCORE = "rank", "score"
_ROLES = "query", "candidate"
_NOT_SINGLE = "array", "map", "struct", "mixed", "null", "variant", "geometry", "geography"

# It gives a frame's `data` with each row's vector in a last column.
Tower: TypeAlias = Callable[[Frame], Any]


class Key(NamedTuple):
    """A column by which exclusions are matched: its place in its frame, and its name in theirs."""

    place: int
    excluded: str


@dataclass(frozen=True)
class Side:
    """The queries or the candidates.

    Attributes:
        names: Those that its columns have in the result.
    """

    frame: Frame
    tower: Tower
    names: list[str]
    keys: list[Key]

    def with_vectors(self) -> Any:
        return self.tower(self.frame)

    @property
    def sortable(self) -> list[int]:
        """The places of its columns of single values."""
        return [at for at, field in enumerate(self.frame.schema) if _is_single(field)]


@dataclass(frozen=True)
class Request:
    """The checked arguments of `Model.top_k`.

    Attributes:
        vector_bytes: About how large a tower's vector is.
    """

    queries: Side
    candidates: Side
    exclude: Frame | None
    k: int
    vector_bytes: int


def sides_of(
    frames: Sequence[Frame], towers: Sequence[Tower], exclude: Frame | None, on: Any
) -> list[Side]:
    """`frames` and `towers` are the queries' and then the candidates'."""
    if len({one.is_local for one in (*frames, exclude) if one is not None}) > 1:
        raise ConfigurationError(
            "top_k takes only Spark DataFrames, or only pandas frames and Arrow tables, but got "
            "both kinds. Convert the others with spark.createDataFrame."
        )
    names = _result_names(frames)
    keys = [[], []] if exclude is None else _exclusion_keys(frames, names, exclude, on)
    return list(map(Side, frames, towers, names, keys))


def _result_names(frames: Sequence[Frame]) -> list[list[str]]:
    """A name that the result would have twice gets its role as a prefix."""

    def repeated(names: Sequence[Sequence[str]]) -> set[str]:
        counts = Counter(name.lower() for some in (*names, [RANK, SCORE]) for name in some)
        return {name for name, count in counts.items() if count > 1}

    names = [frame.schema.names for frame in frames]
    clashing = repeated(names)
    names = [
        [f"{role}_{name}" if name.lower() in clashing else name for name in own]
        for role, own in zip(_ROLES, names, strict=True)
    ]
    if twice := repeated(names):
        raise DataError(f"The result would have several columns {min(twice)!r}. Rename them.")
    return names


def _exclusion_keys(
    frames: Sequence[Frame], names: Sequence[Sequence[str]], exclude: Frame, on: Any
) -> list[list[Key]]:
    """Each side's columns of single values that `exclude` has too, by their names in the result."""
    if not (on is None or isinstance(on, list | tuple)):
        raise ConfigurationError(
            f"exclude_on must be a list of columns, such as ['user', 'item'], not {on!r}."
        )
    offered = exclude.schema if on is None else Schema({x: exclude.schema[x] for x in on}.values())
    sides = []
    for role, frame, own in zip(_ROLES, frames, names, strict=True):
        fields = list(frame.schema)
        single = [at for at, x in enumerate(fields) if _is_single(x) or x.kind == "null"]
        keys = [Key(at, offered[own[at]].name) for at in single if own[at] in offered]
        if not keys:
            raise DataError(
                f"exclude must have a column that says which {role} a row is about, but it has "
                f"{offered.names[:30]}. Give it one of {[own[at] for at in single][:30]}."
            )
        if not (frame.is_local and 0 in (frame.count(), exclude.count())):  # which has any type
            for key in keys:
                _require_comparable(fields[key.place], offered[key.excluded], role)
        sides.append(keys)
    shared = [key.excluded for keys in sides for key in keys]
    if on is None and len(shared) > 2:
        raise DataError(
            f"exclude shares the columns {shared} with the queries and the candidates, and some "
            "may be alike only in name. List those that a pair is matched by in exclude_on=."
        )
    if on is not None and (unused := [name for name in offered.names if name not in shared]):
        raise DataError(
            f"exclude_on lists {unused[0]!r}, but the result has no column of single values with "
            "that name. Leave it out, or rename it."
        )
    return sides


def _require_comparable(own: Field, excluded: Field, role: str) -> None:
    both = {own.kind, excluded.kind} - {"null"}
    if len(both) > 1 and not both <= {*kinds.NUMBERS}:
        raise DataError(
            f"Exclusions are matched by value, but {excluded.name!r} is a {excluded.type_name} in "
            f"exclude, and a {role}'s is a {own.type_name}. Cast them to one type."
        )


def _is_single(field: Field) -> bool:
    return field.kind not in _NOT_SINGLE
