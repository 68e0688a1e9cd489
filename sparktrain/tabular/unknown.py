"""Counting what a model was never trained on, to tell its user by column."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_MOST_COLUMNS = 10


@dataclass
class UnknownValues:
    """Counts by column, which add up over batches and tasks.

    Attributes:
        values: How many were looked up.
        expected: How many of those would be unknown at the rate of training.
        unknown: How many were not found.
        missing: The gaps in a column that had none in training.
        examples: An unknown value, and the known one that it resembles or else the empty text.
    """

    values: Counter[str] = field(default_factory=Counter)
    expected: Any = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def count_unseen(self, name: str, unseen: pa.Array, known: pa.Array) -> None:
        self.unknown[name] += len(unseen)
        self.offer_example(name, _example(unseen.unique(), known))

    @classmethod
    def total(cls, parts: Iterable[UnknownValues]) -> UnknownValues:
        whole = cls()
        for part in parts:
            for counts in ("values", "expected", "unknown", "missing"):
                getattr(whole, counts).update(getattr(part, counts))
            for name, example in part.examples.items():
                whole.offer_example(name, example)
        return whole

    def warn(self, names: Sequence[str]) -> bool:
        """Warn of these columns, and return whether there was anything to say."""
        for message in (messages := self.messages(names)):
            warnings.warn(message, stacklevel=8)
        return bool(messages)

    def messages(self, names: Sequence[str]) -> list[str]:
        found = [message for name in names for message in self._of_column(name)]
        if (more := len(found) - _MOST_COLUMNS) > 0:
            found[_MOST_COLUMNS:] = [f"{more:,} more columns have unknown or missing values."]
        return found

    def _of_column(self, name: str) -> Iterator[str]:
        if name in self.unknown and (self.examples[name][1] or self._exceeds_training(name)):
            example, alike = self.examples[name]
            share = f"{self.unknown[name]:,} of {self.values[name]:,} values"
            if self.unknown[name] == self.values[name]:
                opening = f"No value of column {name!r} is known from training"
            else:
                opening = f"In column {name!r}, {share} are not known from training"
            way_out = f" Training had {alike!r}: if that is meant, spell it so." if alike else ""
            yield f"{opening}, such as {example!r}. They count as rare values.{way_out}"
        if name in self.missing:
            yield (
                f"Column {name!r} is missing in {self.missing[name]:,} rows, and never was in "
                "training. Fill it, or train on rows that lack it too."
            )

    def _exceeds_training(self, name: str) -> bool:
        """A column of names or ids always has new values. Chance and time add a few more."""
        expected = self.expected[name]
        return self.unknown[name] > 1.25 * expected + 3 * math.sqrt(expected)

    def offer_example(self, name: str, example: list[str]) -> None:
        """Prefer an example that resembles a known value, since it says more."""
        both = self.examples.get(name, example), example
        self.examples[name] = min(both, key=lambda one: (not one[1], one))


def _example(unseen: pa.Array, known: pa.Array) -> list[str]:
    unseen = unseen.sort()
    places = pc.index_in(_skeletons(unseen), _skeletons(known))
    at = max(pc.index(places.is_valid(), True).as_py(), 0)
    return [unseen[at].as_py()[:80], (known.take(places[at : at + 1])[0].as_py() or "")[:80]]


def _skeletons(text: pa.Array) -> pa.Array:
    """Without what another export might change: case, accents, spaces, stops and leading zeros."""
    plain = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    return pc.replace_substring_regex(plain, r"^0+|\.0+$|[\pM\pZ\pC\s_\"']|[.,;]$", "")
