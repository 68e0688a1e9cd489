"""What the columns of all roles have in common.

A column starts with a name and a type. `measure` summarizes each batch of the training rows, and
`fit` makes the finished column of those summaries, the counts of its values and a sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data import kinds
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Input
from sparktrain.data.keys import is_all_missing
from sparktrain.errors import DataError, StorageError
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.unknown import UnknownValues

Json: TypeAlias = dict[str, Any]
Parts: TypeAlias = dict[str, Input]  # one feature's share of each of the network's inputs
Graph: TypeAlias = Any  # a `TableGraph` of the ONNX export, which lies above this package

INPUTS = "quantiles", "scaled", "sparse", "categories", "words", "offset"
UNKNOWN_SLOT, MISSING_SLOT, FIRST_KNOWN = range(3)  # a column's first rows in an embedding table
TYPICAL_ROWS = 16  # so many values stand for a column's distribution
_BY_ROLE: dict[str, type[Column]] = {}  # each class that names a role enters itself


class Rules(NamedTuple):
    """How all columns of a table are read.

    Attributes:
        fold: Whether letter case and outer spaces are overlooked.
        strict: Whether a missing value is an error.
        exact: As `as_text` takes it.
        fold_widths: Whether `fold` also overlooks unusual spaces and widths. It is not stored.
    """

    time_zone: str = "UTC"
    fold: bool = False
    strict: bool = False
    exact: bool = True
    fold_widths: bool = True


class ColumnTotals(NamedTuple):
    """What some rows of a column add up to."""

    gaps: int = 0
    tags: int = 0
    least: Sequence[float] = ()
    most: Sequence[float] = ()
    width: int = 1
    sparse: bool = False


class Count(NamedTuple):
    """How often one value of the column with the number `at` occurs."""

    at: int
    key: str
    spelling: str | None  # the commonest that has this key, where the key is not fit to be stored
    rows: int


class Observed(NamedTuple):
    """What a column is fitted from. The commonest of the `counts` comes first."""

    totals: ColumnTotals
    counts: Sequence[Count]
    sample: pa.Array
    rows: int
    bins: int
    scales_numbers: bool
    embeds_levels: bool


class Summary(NamedTuple):
    """What a fit found of one column. `fitted` has its role even if it says nothing."""

    fitted: Any
    totals: ColumnTotals
    warning: str | None

    @property
    def column(self) -> Any:
        return self.fitted.or_ignored()


@dataclass(frozen=True, kw_only=True)
class Column:
    """A feature or the label of a table.

    Attributes:
        kind: Its type in training, or that of its elements, if the model stores one.
        zoned: Whether its timestamps had a time zone, if the model stores that.
        chosen: Whether the user chose its role, so that no warning questions it.
        missing: Whether training had gaps in it.
        values: The known categories, tags or classes, as text.
        spelling: How it was read, if it came from a text file.
        read_as: The collation that it has now, if that is another.
        stored_keys: Those of the JSON that it came from. A fit's fingerprint covers their order.
    """

    role: ClassVar[str]
    text_kind: ClassVar[Any] = None  # that of the `Spelling` by which a text file gives it
    is_array: ClassVar[bool] = False
    needs_sample: ClassVar[bool] = True
    _READABLE: ClassVar[Sequence[str]] = ()  # the kinds that it can be read from, unless all
    _FIRST_KEYS: ClassVar[Sequence[str]] = ("name", "type", "collation", "zoned", "role")
    _KEY_OF_FIELD: ClassVar[dict[str, str | None]] = {"kind": "type"}

    name: str
    kind: str | None = None
    collation: Collation = Collation()  # noqa: RUF009 (it is a tuple)
    zoned: bool | None = None
    chosen: bool = False
    missing: bool = False
    values: Sequence[str] = ()
    spelling: Spelling | None = None
    read_as: Collation | None = None
    rules: Rules = field(default=Rules(), compare=False)
    stored_keys: Sequence[str] = field(default=(), compare=False)

    def __init_subclass__(cls) -> None:
        if "role" in vars(cls):
            _BY_ROLE[cls.role] = cls

    @staticmethod
    def from_json(stored: Json, rules: Rules) -> Any:
        if (cls := _BY_ROLE.get(stored["role"])) is None:
            raise StorageError(
                f"The model has a column of the role {stored['role']!r}, which this sparktrain "
                "lacks. Upgrade it."
            )
        names = {key: name for name, key in cls._KEY_OF_FIELD.items()}
        given = {names.get(key, key): value for key, value in stored.items() if key != "role"}
        given |= {key: Collation(*stored[key]) for key in stored.keys() & {"collation", "read_as"}}
        spelling = given.pop("spelling", None)
        return cls(
            **given, spelling=spelling and Spelling(**spelling), rules=rules, stored_keys=[*stored]
        )

    def to_json(self) -> Json:
        keys = {one.name: self._KEY_OF_FIELD.get(one.name, one.name) for one in fields(self)}
        entries = {key: getattr(self, name) for name, key in keys.items() if key} | {
            "role": self.role,
            "collation": None if self.collation.is_binary else list(self.collation),
            "chosen": self.chosen or None,
            "spelling": self.spelling and asdict(self.spelling),
            "read_as": self.read_as and list(self.read_as),
        }
        for apart in ("rules", "stored_keys", "typical"):
            entries.pop(apart, None)
        order = *self.stored_keys, *self._FIRST_KEYS, *entries
        return {key: entries[key] for key in order if entries.get(key) not in (None, ())}

    def check_kind(self, kind: str) -> None:
        """Raise if it can't be read exactly from a column of this kind."""
        if self._READABLE and kind not in ("null", *self._READABLE):
            before = "array" if self.is_array else self.kind or self.role
            raise kinds.changed_kind(self.name, before, kind, "which has no exact reading as that")

    def read(self, values: pa.Array) -> pa.Array:
        """Check the values' type, and apply the spelling."""
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if is_all_missing(values):
            return pa.nulls(len(values))  # pandas gives such a column any type
        Column.check_kind(self, kinds.of_arrow(values.type))
        if self.spelling is None:
            return values
        return self.spelling.read(values, self.name, self.rules.time_zone)

    def measure(self, values: pa.Array) -> ColumnTotals:
        is_gap = self.read(values).is_null(nan_is_null=True)
        return ColumnTotals(gaps=pc.sum(is_gap, min_count=0).as_py())

    def fit(self, observed: Observed) -> Column:
        return replace(self, missing=observed.totals.gaps > 0)

    def warning(self, observed: Observed) -> str | None:
        """What suggests that a fitted column has the wrong role. It follows the column's name."""
        return None

    def or_ignored(self) -> Column:
        """The fitted column, or an ignored one if nothing can be learned from it."""
        return self

    def for_new_rows(self, name: str, kind: str) -> Column:
        """The column to fit on a warm start's rows, so that this one can grow by its summary."""
        return type(self)(name=name, kind=kind, chosen=True, spelling=self.spelling)


@dataclass(frozen=True, kw_only=True)
class Feature(Column):
    """A column that the network reads.

    Attributes:
        typical: Evenly spaced quantiles of its values, in its role's own form, for contributions
            to be measured against. Models of earlier releases have none.
    """

    typical: Sequence[Any] = field(default=(), compare=False)

    @property
    def sizes(self) -> dict[str, int]:
        """Its columns in each of the `INPUTS` that it feeds, or its rows in that input's table."""
        return {}

    @property
    def choices(self) -> float:
        """How many values it takes, or infinity if they are too many to learn one by one."""
        return math.inf

    def describe(self) -> str:
        return self.role + ", some missing" * self.missing

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        """What training never saw is added to `unknown`."""
        raise NotImplementedError

    def typical_parts(self, dtype: np.dtype) -> Parts:
        """What `encode` gives for the typical values. By default zeros, and no words at all."""
        dense = (name for name in self.sizes if name not in ("sparse", "words"))
        return {name: np.zeros((TYPICAL_ROWS, self.sizes[name]), dtype) for name in dense}

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        """Add its input to the graph, and return the tensors of what `encode` gives."""
        raise NotImplementedError

    def grow(self, new: Summary, most_categories: int) -> Feature:
        """The feature with room for what the new rows have."""
        return self

    def _ignored(self, why: str) -> IgnoredColumn:
        shared = {one.name: getattr(self, one.name) for one in fields(Column)}
        return replace(IgnoredColumn(**shared), values=(), stored_keys=self._FIRST_KEYS, why=why)

    def _note_gaps(self, gaps: int, unknown: UnknownValues | None) -> None:
        if gaps and self.rules.strict:
            raise DataError(
                f"Column {self.name!r} has a missing value. Fill it, or set handleInvalid to "
                '"keep" or "skip". A TableEncoder takes handle_invalid="keep".'
            )
        if unknown and gaps and not self.missing:
            unknown.missing[self.name] += gaps


@dataclass(frozen=True, kw_only=True)
class IgnoredColumn(Feature):
    """A column that nothing could be learned from. A warm start gives it another chance."""

    role = "ignored"
    needs_sample = False

    why: str = ""

    def describe(self) -> str:
        return f"ignored: {self.why}"

    def grow(self, new: Summary, most_categories: int) -> Feature:
        return replace(new.fitted, name=self.name) if new.column is new.fitted else self


def least_count(rows: int) -> int:
    """Rarer values share a slot, which so learns what to make of values never seen."""
    return 2 if rows < 2000 else 5


def typical_places(rows: int) -> Array:
    """Where the typical values lie among so many sorted ones."""
    return (2 * np.arange(TYPICAL_ROWS) + 1) * rows // (2 * TYPICAL_ROWS)
