"""Which rows a fit trains on, and which it validates on."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.held_out.seen import (
    HASHES,
    HELD_OUT,
    NO_ENTRY,
    SAMPLED_ROWS,
    SEEN_ROWS,
    TRAINED,
    USES,
    SeenRows,
    hash_reading,
)
from sparktrain.ml.held_out.times import LEAST_ROWS, Times
from sparktrain.ml.options import Options
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.fitting.rows import FEATURES_KEY, KEY, KeyedRows, Rows, Values, remainder
from sparktrain.tabular.members import FOLD

logger = logging.getLogger(__name__)

_HASH, _USE = "sparktrain hash", "sparktrain use"
_GROUP, _MARK = "sparktrain group", "sparktrain mark"


class Split(NamedTuple):
    """The rows of a fit. Both frames have the column `FOLD`.

    Attributes:
        parts: What the model keeps of this split.
        gave_up: Whether rows were to be held out, but none is surely unseen.
        all_rows: What to go on with afterwards, if the model must learn from the held-out rows too.
        held_out: In that case, which rows those are, in words.
    """

    train: Frame
    validation: Frame | None
    parts: dict[str, Any]
    gave_up: bool
    all_rows: Split | None = None
    held_out: str = ""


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
        group: A column whose rows with the same value stay on one side of every split.
    """

    keyed: KeyedRows
    options: Options
    seen: SeenRows
    goes_on: bool
    copies_alike: bool
    fraction: float
    members: int
    fold_share: float
    group: str | None = None

    def split(self) -> Split:
        rows = self.keyed.rows.with_column(FOLD, -1)
        if self.group:
            rows = rows.with_hashes(_GROUP, {self.group: "exact"})
        if self.options.timeCol:
            return self._split_by_time(rows, self.options.timeCol)
        if indicator := self.options.validationIndicatorCol:
            choice = self._by_indicator(rows, indicator)
        elif not self.fraction:
            choice = _Choice(rows)
        else:
            choice = self._among_unseen(rows) if self.goes_on else self._at_random(rows)
        return self._split(choice, self._record(choice, 0 if indicator else self.fraction))

    def _split(self, choice: _Choice, seen: SeenRows) -> Split:
        rows, validates, is_held_out = choice
        return Split(
            train=(rows if is_held_out is None else rows.where(~is_held_out)).frame,
            validation=None if validates is None else rows.where(validates).frame,
            parts={SEEN_ROWS: asdict(seen)} if seen.bound or seen.time_column else {},
            gave_up=validates is None and self.fraction > 0,
        )

    def _split_by_time(self, rows: Rows, column: str) -> Split:
        """No member leaves out a fold, and in the end all have been trained on all rows."""
        strict = self.options.handleInvalid == "error"
        times = Times.of(rows, column, self.fraction, self.group and _GROUP, strict=strict)
        choice = self._latest(times) if self.fraction else _Choice(rows)
        seen = self._record(_Choice(rows), 0)
        # An earlier fit that noted no time may have been trained on later rows than these.
        before = self.seen.last_time_in(times.column) if self.goes_on else times.last
        if before is not None and times.last is not None:
            seen = seen.with_last_time(times.column, max(before, times.last))
        split = self._split(choice, seen)
        if choice.validates is None:
            return split
        count, name = choice.rows.where(choice.validates).count(), times.column.name
        which = f"the latest {count:,} rows by {name!r}"
        if times.is_late is None:
            which = f"{count:,} rows drawn at random (all have the same {name!r})"
        return split._replace(all_rows=Split(rows.frame, None, split.parts, False), held_out=which)

    def _latest(self, times: Times) -> _Choice:
        rows, is_late = times.rows, times.is_late
        if is_late is None:
            if times.last is None or not self.goes_on:
                raise times.no_cut()
            is_late = self._draw(rows) < self.fraction  # a daily fit may be given just one day
        if not self.goes_on:
            return _Choice(rows, is_late, is_late)
        return self._first_with_enough(rows, self._unseen_and_late(times, is_late))

    def _unseen_and_late(self, times: Times, is_late: Values) -> Iterator[_Choice]:
        """The time tells of all rows whether they are new, and the hashes only of a sample."""
        if (last := self.seen.last_time_in(times.column)) is not None:
            yield _Choice(times.rows, is_new := is_late & times.is_after(last), is_new)
        if self.seen.bound:
            known = self._with_uses(times.rows)
            yield _Choice(known, is_late & self._is_unseen(known), is_late)

    def _draw(self, rows: Rows) -> Values:
        if self.group:
            return rows.draw(_GROUP, str(self.options.seed))
        return rows.draw(FEATURES_KEY if self.copies_alike else KEY, 1)

    def _at_random(self, rows: Rows) -> _Choice:
        """Unless an option holds rows out of the whole fit, each member leaves out a fold."""
        draw = self._draw(rows)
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
        if self.group:  # one marked row marks its group
            rows = rows.with_column(_MARK, rows.greatest_in_group(is_marked, _GROUP))
            is_marked = rows[_MARK]
        if self.goes_on and self.seen.bound and not self.seen.by_copy:  # copies can't be told apart
            known = self._with_uses(rows)
            was_trained_on = (known[_USE] != HELD_OUT) & (known[_USE] != NO_ENTRY)
            if known.where(is_marked & was_trained_on).count():
                choice = _Choice(known, is_marked & self._is_unseen(known), is_marked)
                if not _has_enough(choice, rows.where(is_marked).count()):
                    raise _all_seen(f"column {marker.name!r}")
                return choice
        return _Choice(rows, is_marked, is_marked)

    def _among_unseen(self, rows: Rows) -> _Choice:
        is_asked_for = self.options.validationFraction is not None
        choices = self._unseen_choices(rows)[:: -1 if is_asked_for else 1]
        return self._first_with_enough(rows, choices)

    def _first_with_enough(self, rows: Rows, choices: Iterable[_Choice]) -> _Choice:
        for choice in choices:
            if _has_enough(choice, self.fraction * self.keyed.count):
                return choice
        if self.options.validationFraction is not None:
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
        known_share = rows.choose(use == HELD_OUT, self.seen.held_share, self.seen.bound / HASHES)
        is_held_out = is_unseen & (draw * known_share < self.fraction)
        in_two = _Choice(rows, is_held_out, is_held_out)
        if self.members == 1:
            return [in_two]
        count = known_share / self.fold_share
        drawn = rows.floor(draw * rows.choose(count > self.members, count, self.members))
        keeps_its_fold = use < min(self.members, HELD_OUT)
        folds = rows.choose(keeps_its_fold, use, rows.choose(is_unseen, drawn, -1))
        return [self._in_folds(rows, folds), in_two]

    def _is_unseen(self, rows: Rows) -> Values:
        is_new = (rows[_USE] == NO_ENTRY) & (rows[_HASH] < self.seen.bound)
        return is_new | (rows[_USE] == HELD_OUT)

    def _record(self, choice: _Choice, held_share: float) -> SeenRows:
        """Add this fit's rows to those that have been seen. Marked rows get no entry.

        The last time is dropped, since these rows may have been later.
        """
        if not self.seen.bound:
            return SeenRows()
        rows, _, is_held_out = choice
        use = rows.choose(self._is_in_a_fold(rows) & (rows[FOLD] < HELD_OUT), rows[FOLD], TRAINED)
        if is_held_out is not None:
            use = rows.choose(is_held_out, HELD_OUT, use)
        rows = rows.with_column(_USE, use)
        if self.options.validationIndicatorCol:
            rows = rows.where(rows[_USE] != HELD_OUT)
        rows = rows if _HASH in rows.frame.schema else self._with_hashes(rows)
        bound = min(self.seen.bound, HASHES * SAMPLED_ROWS // self.keyed.count)
        uses = rows.merge_copies(_HASH, _USE, otherwise=TRAINED)
        kept = uses.where((uses[_HASH] < bound) | (uses[_USE] != TRAINED))
        entries = kept.lowest(kept[_HASH] * USES + kept[_USE], 2 * SAMPLED_ROWS)
        seen = self.seen.with_uses(dict(divmod(entry, USES) for entry in entries), bound)
        return replace(seen, held_share=held_share, time_column="", last_time=0)

    def _with_hashes(self, rows: Rows) -> Rows:
        readings = dict(self.seen.columns)
        if self.seen.by_copy:
            label = rows.frame.schema[self.options.labelCol]
            readings[label.name] = hash_reading(label, is_id=True)
        rows = rows.with_hashes(_HASH, readings)
        if self.seen.by_copy:
            rows = rows.with_copies_apart(_HASH, rows.draw(KEY, 2))
        return rows.with_column(_HASH, remainder(rows[_HASH], HASHES))

    def _with_uses(self, rows: Rows) -> Rows:
        return self._with_hashes(rows).with_entries(_USE, _HASH, self.seen.uses, NO_ENTRY)


def _has_enough(choice: _Choice, wanted: float) -> bool:
    return choice.rows.where(choice.validates).count() >= min(wanted / 2, LEAST_ROWS)


def _all_seen(asked_by: str) -> ConfigurationError:
    return ConfigurationError(
        "Held-out rows must be new to the initial model, but it may have been trained on nearly "
        f"all that {asked_by} holds out. Mark new rows with validationIndicatorCol, or hold out "
        "none with validationFraction=0."
    )
