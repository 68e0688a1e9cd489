"""What the values of a column of text look like, in figures that add up over batches and tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.tabular.text import dates, numbers

MISSING = "na", "n/a", "#n/a", "?", "nan", "null"
# These are missing among numbers and dates, but values in a category.
NO_AMOUNT = "none", "-", "--", "\u2013", "\u2014"
MOST_EXAMPLES = 4
_OFTEN = 5
# Five words, or as much of a script that leaves no spaces.
WORDY = r"(\S+\s+){4}\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{10}"


def present(text: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Trimmed, with a null for an empty value or one of the lower-case words in `missing`."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(["", *missing])), None, text)


@dataclass
class Profile:
    """How many values have each trait, and the first few of those in sorted order.

    - "value": any that is not missing.
    - "number", "date" and "time", and "no number", "no date" and "no time".
    - "code": digits that a double would not keep.
    - "has ." and "has ,": a number with that mark in it.
    - "only ." and "only ,": a number only if that is the decimal mark.
    - "only dmy" and "only mdy": a date only in that order.
    - "either ." and "either ,": a number with that mark, and two readings that differ.
    - "either date": a date with two readings that differ.
    - "date with /" and so on: a date that needs an order, and has that separator.
    - "short year": a date whose year has two digits.
    - "impossible": it has the form of a date, but is none.
    - "timed": a date with a time.
    - "prose": many words that seldom come again in the same batch, unlike a category's name.
    """

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, text: pa.Array, missing: Sequence[str] = MISSING) -> Profile:
        values, rows = present(text, [*missing, *NO_AMOUNT]).drop_null().value_counts().flatten()
        order = pc.sort_indices(values)
        values, rows = values.take(order), rows.take(order).to_numpy()
        profile = cls()
        traits = _traits(values)
        if traits["no number"].any():
            traits["prose"] = numbers.matches(values, WORDY) & (rows < _OFTEN)
        for trait, mask in traits.items():
            if len(places := np.flatnonzero(mask)):
                profile.counts[trait] = int(rows[places].sum())
                profile.examples[trait] = [values[x].as_py()[:80] for x in places[:MOST_EXAMPLES]]
        return profile

    def __getitem__(self, trait: str) -> int:
        return self.counts.get(trait, 0)

    def add(self, other: Profile) -> None:
        for trait, count in other.counts.items():
            self.counts[trait] = self[trait] + count
            both = {*self.examples.get(trait, ()), *other.examples[trait]}
            self.examples[trait] = sorted(both)[:MOST_EXAMPLES]

    def example(self, *traits: str) -> str:
        """A value with one of these traits, or the empty text."""
        return next((self.examples[trait][0] for trait in traits if self[trait]), "")

    def all_are(self, trait: str) -> bool:
        return self[trait] == self["value"] > 0


def _traits(values: pa.Array) -> dict[str, Array]:
    traits = {"value": np.ones(len(values), bool), **_number_traits(values)}
    is_date = is_time = np.zeros(len(values), bool)
    # Most columns are all numbers or all words, and need none of the work on dates.
    if (~traits["number"] & numbers.matches(values, r"\p{Nd}")).any():
        is_date = dates.resemble_dates(values)
        is_time = _is_valid(dates.parse_times(values))
    if is_date.any():
        traits |= _date_traits(values, is_date)
    traits |= {"date": is_date, "time": is_time}
    return traits | {f"no {kind}": ~traits[kind] for kind in ("number", "date", "time")}


def _number_traits(values: pa.Array) -> dict[str, Array]:
    text = numbers.bare(values)
    readable = {mark: numbers.readable(text, mark) for mark in numbers.MARKS}
    traits = {"number": readable["."] | readable[","], "code": numbers.matches(text, numbers.CODE)}
    for mark, other in numbers.OTHER_MARK.items():
        traits[f"has {mark}"] = traits["number"] & numbers.matches(text, f"[{mark}]")
        traits[f"only {mark}"] = readable[mark] & ~readable[other]
        traits[f"either {mark}"] = traits[f"has {mark}"] & readable[mark] & readable[other]
    return traits


def _date_traits(values: pa.Array, is_date: Array) -> dict[str, Array]:
    day_first, month_first = (dates.parse(values, order) for order in dates.ORDERS)
    differ = pc.not_equal(day_first, month_first).fill_null(False).to_numpy(zero_copy_only=False)
    traits = {
        "only dmy": _is_valid(day_first) & ~_is_valid(month_first),
        "only mdy": _is_valid(month_first) & ~_is_valid(day_first),
        "impossible": is_date & ~_is_valid(day_first) & ~_is_valid(month_first),
        "timed": is_date & numbers.matches(values, dates.WITH_TIME),
        "either date": differ,
        "short year": dates.have_short_years(values),
    }
    needs_order = differ | traits["only dmy"] | traits["only mdy"]
    for separator in dates.SEPARATORS:
        traits[f"date with {separator}"] = needs_order & dates.have_separator(values, separator)
    return traits


def _is_valid(values: pa.Array) -> Array:
    return values.is_valid().to_numpy(zero_copy_only=False)
