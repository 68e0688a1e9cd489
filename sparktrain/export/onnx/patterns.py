"""Finding a text among known ones, whatever its case, its outer spaces or its form of accents.

ONNX changes case only by a locale of the machine, and can't normalize. So each known text becomes
a regular expression of all its spellings, and each bit of its number one match against many.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.export.onnx.graph import Graph, integers
from sparktrain.tabular.columns.keys import usual_widths

Key = Callable[[pa.Array], pa.Array]

_MOST_BYTES = 16_000  # with more, RE2 has no room for its fast matcher, and logs each match
_PATTERNS_AT_ONCE = 4096  # which bounds the memory that a row's matches take
_MOST_REORDERED_MARKS = 3
_SPECIAL = re.compile(r"[^\w\x80-\U0010ffff]")


class Spellings:
    """The texts that have the same `key`, which changes each character by itself, and may trim.

    Args:
        decomposes: Whether an accent may also be a character of its own, or be none.
        folds_widths: Whether unusual spaces and widths are overlooked too.
    """

    def __init__(self, key: Key, *, decomposes: bool, folds_widths: bool) -> None:
        self._key, self._decomposes, self._folds_widths = key, decomposes, folds_widths
        characters = _characters()
        keys = key(characters)
        is_trimmed = pc.equal(keys, "")
        trimmed = characters.filter(is_trimmed).to_pylist()
        keys = self._normal(pc.if_else(is_trimmed, characters, keys.cast(pa.string())))
        changes = pc.not_equal(keys, characters)
        self._sources: dict[str, list[str]] = defaultdict(list)
        for new, old in zip(
            *(x.filter(changes).to_pylist() for x in (keys, characters)), strict=True
        ):
            self._sources[new].append(old)
        self._changed = set(itertools.chain(*self._sources.values()))
        self._after = f"{_one_of(trimmed)}*" if trimmed else ""
        self._before = self._after if key(pa.array([" a"]))[0].as_py() == "a" else ""
        self._of_cluster = functools.cache(self._cluster)

    def keys(self, texts: list[str]) -> list[str]:
        return list(self._normal(self._key(pa.array(texts, pa.string()))).to_pylist())

    def has_others(self, text: str) -> bool:
        """False only if no other text has its key."""
        return bool(self._after) or not text.isascii() or any(x in self._sources for x in text)

    def patterns(self, numbers: Mapping[str, int]) -> dict[str, int]:
        """Of texts that have the same key, the first counts."""
        found: dict[str, int] = {}
        for key, number in zip(self.keys(list(numbers)), numbers.values(), strict=True):
            found.setdefault("".join(map(self._of_cluster, _clusters(key))), number)
        return found

    def found(self, graph: Graph, text: str, patterns: Mapping[str, int], otherwise: str) -> str:
        """The number of the pattern that each text matches. No text may match two."""
        ordered, texts = sorted(patterns), graph.with_axis(text, -1)
        for start in range(0, len(ordered), _PATTERNS_AT_ONCE):
            place = self._place(graph, texts, some := ordered[start : start + _PATTERNS_AT_ONCE])
            number = graph.op("Gather", integers(0, *map(patterns.__getitem__, some)), place)
            otherwise = graph.op("Where", graph.cast(place, bool), number, otherwise)
        return otherwise

    def _place(self, graph: Graph, texts: str, patterns: list[str]) -> str:
        """Counted from 1. The matches are added up together, since any node is as slow as one."""
        matches, bits, starts, start = [], [], [], 0
        for some in _in_chunks(patterns):
            for bit in (2**at for at in range(len(some).bit_length())):
                choices = "|".join(one for place, one in enumerate(some, 1) if place & bit)
                matches.append(graph.matches(texts, f"{self._before}(?:{choices}){self._after}"))
                bits.append(bit)
                starts.append(start)
            start += len(some)
        are_set = graph.cast(graph.joined(matches, -1), np.int32)
        in_chunk = graph.op("MatMul", are_set, np.array(bits, np.int32))
        of_chunks = graph.op("Mul", are_set, np.array(starts, np.int32))
        return graph.op("Add", in_chunk, graph.op("ReduceMax", of_chunks, integers(-1), keepdims=0))

    def _normal(self, texts: pa.Array) -> pa.Array:
        texts = usual_widths(texts) if self._folds_widths else texts
        return pc.utf8_normalize(texts, "NFD") if self._decomposes else texts

    def _cluster(self, letter: str) -> str:
        """Marks above and below a letter may come in any order."""
        orders = [letter]
        if self._decomposes and 2 <= len(letter) - 1 <= _MOST_REORDERED_MARKS:
            mixed = (letter[0] + "".join(marks) for marks in itertools.permutations(letter[1:]))
            orders = sorted({one for one in mixed if unicodedata.normalize("NFD", one) == letter})
        return _either([self._sequence(one) for one in orders])

    def _sequence(self, key: str) -> str:
        """One character may stand for several of a key's."""
        choices = []
        for length in range(1, len(key) + 1):
            itself = [key[0]] if length == 1 and key[0] not in self._changed else []
            if sources := itself + self._sources.get(key[:length], []):
                choices.append(_one_of(sources) + (key[length:] and self._sequence(key[length:])))
        return _either(choices)


@functools.cache
def _characters() -> pa.Array:
    points = np.r_[0:0xD800, 0xE000 : sys.maxunicode + 1].astype("<u4")
    return pa.array(list(points.tobytes().decode("utf-32-le")))


def _clusters(key: str) -> Iterator[str]:
    """Each letter with its marks, or with the other parts of its syllable."""
    start = 0
    for at in range(1, len(key)):
        is_jamo = "\u1161" <= key[at] <= "\u11c2"
        if not (is_jamo or unicodedata.category(key[at]).startswith("M")):
            yield key[start:at]
            start = at
    yield key[start:]


def _one_of(characters: list[str]) -> str:
    escaped = _SPECIAL.sub(lambda found: f"\\x{ord(found[0]):02x}", "".join(characters))
    return f"[{escaped}]" if len(characters) > 1 else escaped


def _either(choices: list[str]) -> str:
    return f"(?:{'|'.join(choices)})" if len(choices) > 1 else "".join(choices)


def _in_chunks(patterns: list[str]) -> Iterator[list[str]]:
    ends = np.cumsum([len(one.encode()) for one in patterns]) // _MOST_BYTES
    for _, group in itertools.groupby(zip(ends, patterns, strict=True), lambda pair: pair[0]):
        yield [pattern for _, pattern in group]
