"""Categories and sets of tags. Each frequent value has a row in an embedding table."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.keys import MISSING, UNKNOWN
from sparktrain.data.kinds import MOMENTS, NUMBERS
from sparktrain.data.ragged import is_text, lengths
from sparktrain.errors import ConfigurationError
from sparktrain.tabular.columns.base import (
    FIRST_KNOWN,
    MISSING_SLOT,
    TYPICAL_ROWS,
    UNKNOWN_SLOT,
    ColumnTotals,
    Feature,
    Graph,
    Observed,
    Parts,
    Summary,
    typical_places,
)
from sparktrain.tabular.columns.keys import KeyedColumn
from sparktrain.tabular.columns.text import as_sets
from sparktrain.tabular.spelling import WORDY, guess_kind
from sparktrain.tabular.unknown import UnknownValues

SAMPLED_CHARACTERS = 200  # as much of a string as a warning looks at
MOST_PLAIN_VALUES = 40
_FEW_VALUES = 20  # so few numbers are learned as well as categories
_MOST_EXAMINED = 1000
_OF_KEYS = {"integer": pa.int64(), "float": pa.float32(), "double": pa.float64()}
_PADDING = -1


@dataclass(frozen=True, kw_only=True)
class EmbeddedColumn(KeyedColumn, Feature):
    """A feature of known values. The others had the `rare_share` in training."""

    rare_share: float = 1.0

    def describe(self) -> str:
        return f"{self.role}, {len(self.values):,} values" + ", some missing" * self.missing

    def fit(self, observed: Observed) -> EmbeddedColumn:
        totals, counts = observed.totals, observed.counts
        present = totals.tags or observed.rows - totals.gaps
        return replace(
            self,
            missing=totals.gaps > 0,
            values=[count.spelling or count.key for count in counts],
            rare_share=1 - sum(count.rows for count in counts) / max(present, 1),
        )

    def or_ignored(self) -> Feature:
        return self if self.values else self._ignored("no value is frequent enough to learn from")

    def grow(self, new: Summary, most_categories: int) -> Feature:
        values = [*self.values, *itertools.compress(new.fitted.values, self._places_of(new) < 0)]
        kept = values[: max(most_categories, len(self.values))]
        return replace(self, values=kept, missing=self.missing or new.fitted.missing)

    def lacks_values(self, new: Summary) -> bool:
        """Whether some known value is rare in the new rows, or not there at all."""
        found = self._places_of(new)
        return len(np.unique(found[found >= 0])) < len(self.values)

    def _places_of(self, new: Summary) -> Array:
        """Numbers are looked up as numbers, so that 7 finds the "007" that it once was."""
        keys = pa.array(new.fitted.values, pa.string())
        return self.places(keys.cast(_OF_KEYS.get(new.fitted.kind, pa.string())))

    def _look_up(self, values: pa.Array, unknown: UnknownValues | None) -> Array:
        found = self.places(values)
        if unknown:
            unknown.values[self.name] += (present := len(values) - values.null_count)
            unknown.expected[self.name] += present * self.rare_share
            if UNKNOWN in found:
                unseen = self._readable_keys(pc.filter(values, found == UNKNOWN))
                unknown.count_unseen(self.name, unseen, self._readable_values)
        return found

    @cached_property
    def _readable_values(self) -> pa.Array:
        return self._readable_keys(pa.array(self.values, pa.string()))


@dataclass(frozen=True, kw_only=True)
class CategoryColumn(EmbeddedColumn):
    """A column with one value in each row, which reaches the network as its slot."""

    role = text_kind = "category"
    _READABLE = (*NUMBERS, *MOMENTS, "boolean", "string", "binary")

    @property
    def sizes(self) -> dict[str, int]:
        return {"categories": FIRST_KNOWN + len(self.values)}

    @property
    def choices(self) -> float:
        return len(self.values) + self.missing

    @property
    def is_id(self) -> bool:
        """Whether it has so many values that a network could learn rows by heart from them."""
        return len(self.values) > MOST_PLAIN_VALUES

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        found = self._look_up(self.read(values), unknown)
        is_gap = found == MISSING
        self._note_gaps(int(is_gap.sum()), unknown)
        if not self.missing:
            found[is_gap] = UNKNOWN
        return {"categories": (found + FIRST_KNOWN)[:, None]}

    def typical_parts(self, dtype: np.dtype) -> Parts:
        """`typical` has slots. Without it, the commonest value stands for all."""
        slots = self.typical or [FIRST_KNOWN] * TYPICAL_ROWS
        return {"categories": np.array(slots, np.int64)[:, None]}

    def fit(self, observed: Observed) -> EmbeddedColumn:
        known, gaps = [count.rows for count in observed.counts], observed.totals.gaps
        ends = np.cumsum([observed.rows - gaps - sum(known), gaps, *known])  # of each slot's rows
        slots = np.searchsorted(ends, typical_places(observed.rows), side="right")
        return replace(super().fit(observed), typical=slots.tolist())

    def grow(self, new: Summary, most_categories: int) -> Feature:
        grown: Any = super().grow(new, most_categories)
        slots = np.array([UNKNOWN_SLOT, MISSING_SLOT, *(grown._places_of(new) + FIRST_KNOWN)])
        return replace(grown, typical=slots[new.fitted.typical].tolist())

    def warning(self, observed: Observed) -> str | None:
        if not is_text(observed.sample.type):
            return None
        cut = pc.utf8_slice_codeunits(observed.sample.drop_null(), 0, SAMPLED_CHARACTERS)
        if not len(values := cut.unique().sort()):
            return None
        examined = values[:: len(values) // _MOST_EXAMINED + 1]
        example, kind = examined[len(examined) // 2].as_py()[:60], guess_kind(examined)
        if kind and len(values) > _FEW_VALUES:
            return (
                f"holds {kind}s as strings, such as {example!r}, so they have no order. Cast it "
                "to that type or, if they are codes, list it in categoricalCols."
            )
        is_wordy = pc.mean(pc.match_substring_regex(examined, WORDY)).as_py() > 0.5
        if self.rare_share > 0.5 and is_wordy:
            advice = "To learn from it, list it in textCols."
            return f"looks like free text, such as {example!r}. {advice}"
        return None

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        examples = {"boolean": "true", "date": "2024-01-31", "string": None, "binary": None}
        example = examples.get(self.kind or "string", self.values[0])
        known = graph.known_texts(self)
        gaps = {} if known.has("") else {"": MISSING_SLOT}
        about = f"As text, such as {example!r}. " * bool(example)
        about += "The empty string is a missing value." * bool(gaps)
        slots = known.found(graph, text := graph.input(self.name, object, [], about), gaps)
        if self.spelling:
            slots = graph.where_among(text, ["", *self.spelling.missing], MISSING_SLOT, slots)
        is_gap = graph.op("Equal", slots, MISSING_SLOT)
        if self.rules.strict:
            slots = graph.unless(is_gap, f"Column {self.name!r} has a missing value", slots, int)
        if not self.missing:
            slots = graph.op("Where", is_gap, UNKNOWN_SLOT, slots)
        return {"categories": graph.with_axis(slots)}


@dataclass(frozen=True, kw_only=True)
class TagsColumn(EmbeddedColumn):
    """A column with a set of values in each row, which reach the network as words do."""

    role = "tags"
    is_array, needs_sample = True, False
    _READABLE = ("array",)
    _FIRST_KEYS = ("name", "type", "role")

    @property
    def sizes(self) -> dict[str, int]:
        return {"words": FIRST_KNOWN + len(self.values)}

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        values = self.read(values)
        self._note_gaps(values.null_count, None)
        rows, tags = _tags(values)
        slots = self._look_up(tags, unknown) + FIRST_KNOWN
        return {"words": as_sets(rows, slots, (len(values), self.sizes["words"]), dtype)}

    def measure(self, values: pa.Array) -> ColumnTotals:
        return ColumnTotals(gaps=values.null_count, tags=len(_tags(values)[1]))

    def count(self, values: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
        return super().count(_tags(values)[1])

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        """It gives each tag's slot, and its factor. Copies of a tag share one factor."""
        op, name, known = graph.op, self.name, graph.known_texts(self)
        if known.has(""):
            raise ConfigurationError(
                f"In ONNX, '' pads the arrays of {name!r}, but the model knows that as a tag. "
                "Remove it from the arrays before the fit."
            )
        text = graph.input(name, object, [f"{name}_length"], "Tags, padded with the empty string.")
        slots = known.found(graph, text, {"": _PADDING})
        are_alike = op("Equal", graph.with_axis(slots, 1), graph.with_axis(slots, 2))
        copies = graph.summed(graph.cast(are_alike, np.float32), 2)
        shares = op("Div", graph.cast(op("Greater", slots, _PADDING), np.float32), copies)
        length = op("Sqrt", op("Max", graph.summed(shares, 1, keep=True), np.float32(1)))
        return {"words": (op("Max", slots, 0), op("Div", shares, length))}


def _tags(values: pa.Array) -> tuple[Array, pa.Array]:
    """The elements of all arrays that aren't null, after the number of each one's row."""
    if pa.types.is_null(values.type):
        return np.zeros(0, np.int64), pa.array([], pa.string())
    elements = values.flatten()
    rows = np.repeat(np.arange(len(values)), lengths(values))
    return rows[elements.is_valid().to_numpy(zero_copy_only=False)], elements.drop_null()
