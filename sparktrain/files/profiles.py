"""What the values of a column of text look like, in figures that add up over batches and tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Table
from sparktrain.data.keys import as_text
from sparktrain.files.source import Rows
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.spelling import MISSING, WORDY, present
from sparktrain.tabular.text import dates, numbers

# It takes the distinct values and how often each occurs, and gives a mask for each trait.
Traits = Callable[[pa.Array, Array], dict[str, Array]]
_MOST_VALUES, _MOST_EXAMPLES = 100, 4
_OFTEN = 5
_MEASURE = r"^-?\d+[.,]\d+ ?[a-zA-Z°µ/²³]+$|^-?\d+ [a-zA-Z°µ/²³]{1,4}$"
# A number that a double is sure to keep, and that is written back as it was read, but for a ".0".
_ROUND_TRIPS = r"^-?(0|[1-9]\d*)([.,](0|\d*[1-9]))?$"
_MOST_CHARACTERS = 15
_SERIAL = r"^[2-4]\d{4}([.,]\d+)?$"


@dataclass
class Profile:
    """How many values have each trait, and the first few of those in sorted order."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def __getitem__(self, trait: str) -> int:
        return self.counts.get(trait, 0)

    def add(self, trait: str, count: int, examples: list[str]) -> None:
        self.counts[trait] = self[trait] + count
        both = sorted({*self.examples.get(trait, ()), *examples})
        self.examples[trait] = both[: _examples_of(trait)]

    def example(self, *traits: str) -> str:
        """A value with one of these traits, or the empty text."""
        return next((self.examples[trait][0] for trait in traits if self[trait]), "")

    def all_are(self, trait: str) -> bool:
        return self[trait] == self["value"] > 0


def feature_traits(values: pa.Array, rows: Array) -> dict[str, Array]:
    """The traits that tell what a column holds, and how it is spelled.

    - "value": any that is not missing.
    - "number", "date" and "time", and "no number", "no date" and "no time".
    - "weak number" and "weak date": one that may as well be a name, such as 3B or 2011-12.
    - "code": digits that a double would not keep.
    - "has ." and "has ,": a number with that mark in it.
    - "only ." and "only ,": a number only if that is the decimal mark.
    - "only dmy" and "only mdy": a date only in that order.
    - "either number" and "either date": one with two readings that differ.
    - "date with /" and so on: a date that needs an order, and has that separator.
    - "short year": a date whose year has two digits.
    - "impossible": it has the form of a date, but is none.
    - "serial": a number that a spreadsheet would store for a date from 1954 to 2036.
    - "timed": a date with a time.
    - "measure": a number with a unit, such as 12.5 kg.
    - "prose": many words that seldom come again in the same batch, unlike a category's name.
    """
    none = np.zeros(len(values), bool)
    traits = {"value": ~none, "date": none, "time": none, **_number_traits(values)}
    if not traits["number"].all():
        traits["prose"] = numbers.matches(values, WORDY) & (rows < _OFTEN)
        # Most columns are all numbers or all words, and need none of the work on dates.
        if (~traits["number"] & numbers.matches(values, r"\p{Nd}")).any():
            traits["measure"] = numbers.matches(values, _MEASURE)
            traits |= _date_traits(values) | {"time": _is_valid(dates.parse_times(values))}
    return traits | {f"no {kind}": ~traits[kind] for kind in ("number", "date", "time")}


def label_traits(values: pa.Array, rows: Array) -> dict[str, Array]:
    """The traits that tell classes from amounts.

    - "label": any that is not missing. It has more examples than there can be guessed classes.
    - "odd": one that is no number as a number is written back.
    - "code": digits that a double would not keep.
    - "word": one that often stands for a missing value.
    """
    is_short = pc.utf8_length(values).to_numpy() <= _MOST_CHARACTERS
    return {
        "label": np.ones(len(values), bool),
        "odd": ~(numbers.matches(values, _ROUND_TRIPS) & is_short),
        "code": numbers.matches(values, numbers.CODE),
        "word": _is_valid(pc.index_in(pc.utf8_lower(values), pa.array(MISSING))),
    }


def profiles_of(
    rows: Rows, missing: Mapping[str, Sequence[str]], traits: Traits = feature_traits
) -> dict[str, Profile]:
    """Profile the columns for which `missing` has the words, in one pass."""
    totals = {name: Profile() for name in missing}
    work = partial(_profile_part, missing, traits)
    for part in frame_of(rows).map(list(missing), work, "reading") if missing else ():
        for name, profile in part.items():
            for trait, count in profile.counts.items():
                totals[name].add(trait, count, profile.examples[trait])
    return totals


def _profile_part(
    missing: Mapping[str, Sequence[str]], traits: Traits, tables: Iterator[Table], _: object
) -> dict[str, Profile]:
    totals = {name: Profile() for name in missing}
    for table in tables:
        for name, words in missing.items():
            counted = present(as_text(table[name]), words).drop_null().value_counts()
            values, rows = counted.take(pc.sort_indices(counted.field(0))).flatten()
            rows = rows.to_numpy()
            for trait, mask in traits(values, rows).items():
                if len(places := np.flatnonzero(mask)):
                    examples = [values[at].as_py()[:80] for at in places[: _examples_of(trait)]]
                    totals[name].add(trait, int(rows[places].sum()), examples)
    return totals


def _examples_of(trait: str) -> int:
    return _MOST_VALUES if trait == "label" else _MOST_EXAMPLES


def _number_traits(values: pa.Array) -> dict[str, Array]:
    text = numbers.bare(values)
    readable = {mark: numbers.readable(text, mark) for mark in numbers.MARKS}
    traits = {"number": readable["."] | readable[","], "code": numbers.matches(text, numbers.CODE)}
    for mark, other in numbers.OTHER_MARK.items():
        traits[f"has {mark}"] = traits["number"] & numbers.matches(text, f"[{mark}]")
        traits[f"only {mark}"] = readable[mark] & ~readable[other]
    traits["either number"] = readable["."] & readable[","] & (traits["has ."] | traits["has ,"])
    traits["serial"] = numbers.matches(values, _SERIAL)
    return traits | {"weak number": traits["number"] & numbers.matches(values, numbers.LETTERED)}


def _date_traits(values: pa.Array) -> dict[str, Array]:
    if not (is_date := dates.resemble_dates(values)).any():
        return {}
    day_first, month_first = (dates.parse(values, order) for order in dates.ORDERS)
    differ = pc.not_equal(day_first, month_first).fill_null(False).to_numpy(zero_copy_only=False)
    traits = {
        "date": is_date,
        "weak date": is_date & numbers.matches(values, dates.TWO_NUMBERS),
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
