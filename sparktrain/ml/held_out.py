"""Which rows a fit holds out, and its model's record of that.

A fit that goes on from a model may validate only on rows that no model before it was trained on. So
a model keeps a hash of the features of each row that was left out of its training, and of each row
whose hash is below a bound. That takes little room, and for a sample of any later rows it is
certain whether they are new.
"""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sparktrain.data import kinds
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.options import Options
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.fitting.rows import FEATURES_KEY, KEY, KeyedRows, Rows, Values, remainder
from sparktrain.tabular.members import FOLD

logger = logging.getLogger(__name__)

SEEN_ROWS = "seen_rows"  # the name of a model's part
_HASH, _USE = "sparktrain hash", "sparktrain use"
_HASHES, _USES = 2**55, 256  # an entry is a hash and its use, as one integer
# Any other use is the number of the one member that left the row out.
_HELD_OUT, _TRAINED, _NO_ENTRY = 254, 255, 256
_SAMPLED_ROWS = 50_000
_LEAST_ROWS = 10  # fewer can't say when to stop


@dataclass(frozen=True)
class SeenRows:
    """What a model, and all that it went on from, made of their rows. By default none is known.

    Attributes:
        columns: Those that are hashed, each with how it is read, as `Rows.with_hashes` takes them.
        by_copy: Whether rows repeat by nature, and so differ by their label and their number.
        bound: Every row that was trained on has an entry, if its hash is below this.
        held_share: The share of the last fit's rows that were to be held out of all members.
        entries: As base64 of little-endian integers.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    by_copy: bool = False
    bound: int = 0
    held_share: float = 0.0
    entries: str = ""

    @classmethod
    def none_yet(
        cls, schema: Schema, features: Sequence[str], ids: Sequence[str], *, by_copy: bool
    ) -> SeenRows:
        """Begin a fresh fit's record. `ids` are the features whose numbers must not be rounded."""
        return cls({x: _reading(schema[x], is_id=x in ids) for x in features}, by_copy, _HASHES)

    def for_rows_of(self, schema: Schema) -> SeenRows:
        """Return itself if these columns hash as its own did. If not, no row is known as new."""
        are_alike = (
            name in schema and _reading(schema[name], is_id=reading in ("id", "codes")) == reading
            for name, reading in self.columns.items()
        )
        return self if all(are_alike) else SeenRows()

    @property
    def uses(self) -> dict[int, int]:
        entries = np.frombuffer(base64.b64decode(self.entries), "<i8")
        return dict(divmod(entry, _USES) for entry in entries.tolist())

    def with_uses(self, new: Mapping[int, int], bound: int) -> SeenRows:
        """Add one more fit, whose rows below `bound` are all among the `new`."""
        uses = self.uses
        for key, use in new.items():
            both = {use, uses.get(key, _HELD_OUT)} - {_HELD_OUT} or {_HELD_OUT}
            uses[key] = both.pop() if len(both) == 1 else _TRAINED
        sampled = sorted(key for key in uses if key < bound)
        bound = sampled[_SAMPLED_ROWS] if len(sampled) > _SAMPLED_ROWS else bound
        kept = (x for x in sorted(uses) if x < bound or (x in new and uses[x] != _TRAINED))
        entries = np.array([key * _USES + uses[key] for key in kept], "<i8")
        return replace(self, bound=bound, entries=base64.b64encode(entries.tobytes()).decode())


class Split(NamedTuple):
    """The rows of a fit. Both frames have the column `FOLD`.

    Attributes:
        parts: What the model keeps of this split.
        gave_up: Whether rows were to be held out, but none is surely unseen.
    """

    train: Frame
    validation: Frame | None
    parts: dict[str, Any]
    gave_up: bool


class _Choice(NamedTuple):
    """All rows, which of them are validated on, and which are not trained on. None means none."""

    rows: Rows
    validates: Values | None = None
    is_held_out: Values | None = None


@dataclass(frozen=True, kw_only=True)
class HoldOut:
    """How one fit splits its rows.

    Attributes:
        goes_on: Whether it may validate only on rows that are not among the `seen`.
        copies_alike: Whether rows with the same features stay on one side of a fresh split.
        fraction: The share to hold out, unless a column marks the rows.
        fold_share: The share that each of several members leaves out in its place.
    """

    keyed: KeyedRows
    options: Options
    seen: SeenRows
    goes_on: bool
    copies_alike: bool
    fraction: float
    members: int
    fold_share: float

    def split(self) -> Split:
        rows = self.keyed.rows.with_column(FOLD, -1)
        if indicator := self.options.validationIndicatorCol:
            choice = self._by_indicator(rows, indicator)
        elif not self.fraction:
            choice = _Choice(rows)
        else:
            choice = self._among_unseen(rows) if self.goes_on else self._at_random(rows)
        rows, validates, is_held_out = choice
        return Split(
            train=(rows if is_held_out is None else rows.where(~is_held_out)).frame,
            validation=None if validates is None else rows.where(validates).frame,
            parts={SEEN_ROWS: asdict(self._record(choice))} if self.seen.bound else {},
            gave_up=validates is None and self.fraction > 0,
        )

    def _at_random(self, rows: Rows) -> _Choice:
        """Unless an option holds rows out of the whole fit, each member leaves out a fold."""
        draw = rows.draw(FEATURES_KEY if self.copies_alike else KEY, 1)
        if self.members > 1 and self.options.validationFraction is None:
            return self._in_folds(rows, rows.floor(draw / self.fold_share))
        return _Choice(rows, is_held_out := draw < self.fraction, is_held_out)

    def _in_folds(self, rows: Rows, folds: Values) -> _Choice:
        rows = rows.with_column(FOLD, folds)
        return _Choice(rows, self._is_in_a_fold(rows))

    def _is_in_a_fold(self, rows: Rows) -> Values:
        return (rows[FOLD] >= 0) & (rows[FOLD] < self.members)

    def _by_indicator(self, rows: Rows, indicator: str) -> _Choice:
        """Marked rows are not trained on. If some have been before, only the new ones score."""
        marker = rows.frame.schema[indicator]
        if marker.kind != "boolean":
            raise DataError(f"Column {marker.name!r} must be a boolean, true for held-out rows.")
        is_marked = rows.choose(rows[marker.name], True, False)
        if self.goes_on and self.seen.bound and not self.seen.by_copy:  # copies can't be told apart
            known = self._with_uses(rows)
            was_trained_on = (known[_USE] != _HELD_OUT) & (known[_USE] != _NO_ENTRY)
            if known.where(is_marked & was_trained_on).count():
                choice = _Choice(known, is_marked & self._is_unseen(known), is_marked)
                if not _has_enough(choice, rows.where(is_marked).count()):
                    raise _all_seen(f"column {marker.name!r}")
                return choice
        return _Choice(rows, is_marked, is_marked)

    def _among_unseen(self, rows: Rows) -> _Choice:
        is_asked_for = self.options.validationFraction is not None
        for choice in self._unseen_choices(rows)[:: -1 if is_asked_for else 1]:
            if _has_enough(choice, self.fraction * self.keyed.count):
                return choice
        if is_asked_for:
            raise _all_seen("validationFraction")
        logger.warning("No rows are held out, since the initial model may have seen them all.")
        return _Choice(rows)

    def _unseen_choices(self, rows: Rows) -> list[_Choice]:
        """Return the split into folds, if there are members, and the split in two."""
        if not self.seen.bound:
            return []
        rows = self._with_uses(rows)
        use, is_unseen = rows[_USE], self._is_unseen(rows)
        draw = rows.draw(_HASH, str(self.options.seed))
        # The record knows only this share of such rows, so each stands for several.
        known_share = rows.choose(use == _HELD_OUT, self.seen.held_share, self.seen.bound / _HASHES)
        is_held_out = is_unseen & (draw * known_share < self.fraction)
        in_two = _Choice(rows, is_held_out, is_held_out)
        if self.members == 1:
            return [in_two]
        count = known_share / self.fold_share
        drawn = rows.floor(draw * rows.choose(count > self.members, count, self.members))
        keeps_its_fold = use < min(self.members, _HELD_OUT)
        folds = rows.choose(keeps_its_fold, use, rows.choose(is_unseen, drawn, -1))
        return [self._in_folds(rows, folds), in_two]

    def _is_unseen(self, rows: Rows) -> Values:
        is_new = (rows[_USE] == _NO_ENTRY) & (rows[_HASH] < self.seen.bound)
        return is_new | (rows[_USE] == _HELD_OUT)

    def _record(self, choice: _Choice) -> SeenRows:
        """Add this fit's rows to those that have been seen. Marked rows get no entry."""
        rows, _, is_held_out = choice
        use = rows.choose(self._is_in_a_fold(rows) & (rows[FOLD] < _HELD_OUT), rows[FOLD], _TRAINED)
        if is_held_out is not None:
            use = rows.choose(is_held_out, _HELD_OUT, use)
        rows = rows.with_column(_USE, use)
        if indicator := self.options.validationIndicatorCol:
            rows = rows.where(rows[_USE] != _HELD_OUT)
        rows = rows if _HASH in rows.frame.schema else self._with_hashes(rows)
        bound = min(self.seen.bound, _HASHES * _SAMPLED_ROWS // self.keyed.count)
        uses = rows.merge_copies(_HASH, _USE, otherwise=_TRAINED)
        kept = uses.where((uses[_HASH] < bound) | (uses[_USE] != _TRAINED))
        entries = kept.lowest(kept[_HASH] * _USES + kept[_USE], 2 * _SAMPLED_ROWS)
        seen = self.seen.with_uses(dict(divmod(entry, _USES) for entry in entries), bound)
        return replace(seen, held_share=0 if indicator else self.fraction)

    def _with_hashes(self, rows: Rows) -> Rows:
        readings = dict(self.seen.columns)
        if self.seen.by_copy:
            label = rows.frame.schema[self.options.labelCol]
            readings[label.name] = _reading(label, is_id=True)
        rows = rows.with_hashes(_HASH, readings)
        if self.seen.by_copy:
            rows = rows.with_copies_apart(_HASH, rows.draw(KEY, 2))
        return rows.with_column(_HASH, remainder(rows[_HASH], _HASHES))

    def _with_uses(self, rows: Rows) -> Rows:
        return self._with_hashes(rows).with_entries(_USE, _HASH, self.seen.uses, _NO_ENTRY)


def _has_enough(choice: _Choice, wanted: float) -> bool:
    return choice.rows.where(choice.validates).count() >= min(wanted / 2, _LEAST_ROWS)


def _reading(field: Field, *, is_id: bool) -> str:
    """A value's hash must not change with its column's type, as far as a model takes another."""
    if field.is_vector or field.depth > 1:
        return "vectorudt" if field.is_vector else "array"
    if field.kind == "timestamp":
        return "timestamp" if field.is_zoned else "timestamp_ntz"
    is_amount = field.element_kind in (*kinds.NUMBERS, "boolean", "null") and not is_id
    if field.depth:
        return "numbers" if is_amount else "codes"
    return "number" if is_amount else "id"


def _all_seen(asked_by: str) -> ConfigurationError:
    return ConfigurationError(
        "Held-out rows must be new to the initial model, but it may have been trained on nearly "
        f"all that {asked_by} holds out. Mark new rows with validationIndicatorCol, or hold out "
        "none with validationFraction=0."
    )
