"""Categories and ids that are text, found in the graph by the rule that made their keys."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.keys import KeyRule
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import Graph
from sparktrain.export.onnx.patterns import Spellings

_MOST_PATTERNS = 200_000  # each takes some hundred bytes of the file, and time in every call
_TRUTHS = "true", "false", "True", "False", "TRUE", "FALSE", "1", "0"
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])0*([0-9]*)(?:\.(?=[0-9])([0-9]*?)0*)?")


class KnownTexts(NamedTuple):
    """A column's known values.

    Attributes:
        numbers: What `predict` makes of some texts. Only that decides what is known.
        decomposes: Whether an accent may also be a character of its own.
        is_of_file: Whether its values were trimmed, and 007 may have been saved again as 7.
    """

    column: str
    values: list[str]
    rule: KeyRule
    numbers: Callable[[pa.Array], Array]
    unknown: int
    decomposes: bool = False
    is_of_file: bool = False

    def has(self, text: str) -> bool:
        return bool(self._answers([text]))

    def found(self, graph: Graph, text: str, special: dict[str, int]) -> str:
        """Each text's number. What is looked for later takes precedence."""
        known = self._answers([*self.values, *self._aliases()])
        found = graph.look_up(text, known | special, self.unknown)
        if self.is_of_file or self.rule.kind in ("decimal", "float", "double"):
            spaced = spellings(KeyRule(), trims=True, decomposes=False)
            found = spaced.found(graph, text, dict(self._number_patterns()), found)
        if self.rule.kind not in (None, "string", "binary"):
            return found
        if self.rule.collation.is_binary and not self.decomposes:
            return found
        self._require_patterns()
        loose = spellings(self.rule, trims=self.is_of_file, decomposes=self.decomposes)
        varied = {one: number for one, number in known.items() if loose.has_others(one)}
        found = loose.found(graph, text, patterns := loose.patterns(varied), found)
        reached = set(patterns.values())
        if shadowed := {one: number for one, number in varied.items() if number not in reached}:
            exact = spellings(self.rule, trims=self.is_of_file, decomposes=False)
            found = exact.found(graph, text, exact.patterns(shadowed), found)  # of two forms of é
        return found

    def _answers(self, texts: Iterable[str]) -> dict[str, int]:
        numbers = self.numbers(pa.array(texts := list(texts), pa.string())).tolist()
        return {
            x: number for x, number in zip(texts, numbers, strict=True) if number != self.unknown
        }

    def _aliases(self) -> Iterator[str]:
        """How programs commonly write a value that was no text in training."""
        yield from _TRUTHS
        if self.rule.kind in (None, "integer"):
            yield from (f"{one}.0" for one in self.values if one.lstrip("-").isdecimal())
        if self.rule.kind == "timestamp":
            short = [re.sub(r"\.0+$", "", one) for one in self.values]
            yield from (*short, *(one.replace(" ", "T") for one in short))

    def _number_patterns(self) -> Iterator[tuple[str, int]]:
        """All ways to write each number that only one of the values means."""
        parts = [found.groups("") for found in map(_NUMBER.fullmatch, self.values) if found]
        others = {
            f"{sign or '+'}0{whole}.{rest}0": (sign, whole, rest) for sign, whole, rest in parts
        }
        for other, number in self._answers(others).items():
            sign, whole, rest = others[other]
            fraction = rf"\.{rest}0*" if rest else r"(?:\.0+)?"
            yield (
                f"{sign or '[+]?'}0*{whole}{fraction}" if whole or rest else r"[+-]?0*\.?0+",
                number,
            )

    def _require_patterns(self) -> None:
        name = self.rule.collation.name
        if not name.startswith("UTF8_"):
            problem = f"the collation {name} of column {self.column!r}"
        elif len(self.values) > _MOST_PATTERNS and not self.rule.collation.is_binary:
            problem = f"the collation or padding of {len(self.values):,} values of {self.column!r}"
        else:
            return
        raise ConfigurationError(
            f"ONNX can't express {problem}. Fit on a plain string, such as lower(rtrim(...)) "
            "gives, or serve the model with predict or MLflow."
        )


@functools.cache
def spellings(rule: KeyRule, *, trims: bool, decomposes: bool) -> Spellings:
    def key(text: pa.Array) -> pa.Array:
        return rule.keys(pc.utf8_trim_whitespace(text) if trims else text)

    return Spellings(key, decomposes=decomposes, folds_widths=decomposes and rule.fold)
