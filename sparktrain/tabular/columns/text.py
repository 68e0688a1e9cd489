"""Free text as hashed words and pairs of words, which need no vocabulary and no tokenizer."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.errors import ConfigurationError
from sparktrain.tabular.columns.base import Feature, Graph, Observed, Parts
from sparktrain.tabular.unknown import UnknownValues

# Symbols, and the characters of scripts that leave no spaces, are each a word.
_BY_ITSELF = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Sc}\p{So}!?])"
_BETWEEN_WORDS = r"[^\pL\pM\pN\p{Sc}\p{So}!?]+"
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SPACINGS: dict[int, str] = {}  # by code point


@dataclass(frozen=True, kw_only=True)
class TextColumn(Feature):
    """A column of free text, whose words are hashed into `buckets`."""

    role = text_kind = "text"
    needs_sample = False
    _READABLE = ("string",)

    buckets: int = 0

    @property
    def sizes(self) -> dict[str, int]:
        return {"words": self.buckets}

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        values = self.read(values)
        self._note_gaps(values.null_count, None)
        return {"words": hashed_words(values, self.buckets, dtype)}

    def fit(self, observed: Observed) -> TextColumn:
        buckets = int(2 ** np.clip(round(math.log2(16 * observed.rows)), 10, 17))
        return replace(self, missing=observed.totals.gaps > 0, buckets=buckets)

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        raise ConfigurationError(
            f"ONNX can't express the hashed words of the text column {self.name!r}. Fit without "
            "that column, or serve the model with predict or MLflow."
        )


def hashed_words(text: pa.Array, buckets: int, dtype: np.dtype) -> SparseBatch:
    """A model's weights depend on every detail of this, so it must never change."""
    plain = pc.utf8_lower(pc.utf8_normalize(text.cast(pa.string()).fill_null(""), "NFKD"))
    if len(plain) == 1:
        return _of_one_text(plain[0].as_py(), buckets, dtype)
    lists = pc.split_pattern(_space_words(plain), " ")
    is_word = pc.not_equal(lists.flatten(), "")
    rows = pc.list_parent_indices(lists).filter(is_word).to_numpy()
    words = lists.flatten().filter(is_word).dictionary_encode()
    distinct = words.dictionary.cast(pa.binary()).to_pylist()
    hashes = np.array(list(map(zlib.crc32, distinct)), np.uint64)[words.indices.to_numpy()]
    return _with_pairs(rows, hashes, (len(text), buckets), dtype)


def _of_one_text(text: str, buckets: int, dtype: np.dtype) -> SparseBatch:
    """Arrow takes milliseconds to compile the patterns, so their effect is kept by character."""
    if new := {character for character in text if ord(character) not in _SPACINGS}:
        characters = list(new | set(map(chr, range(128))))
        spaced = _space_words(pa.array(characters)).to_pylist()
        _SPACINGS.update(zip(map(ord, characters), spaced, strict=True))
    words = filter(None, text.translate(_SPACINGS).encode().split(b" "))
    hashes = np.array(list(map(zlib.crc32, words)), np.uint64)
    return _with_pairs(np.zeros(len(hashes), np.int64), hashes, (1, buckets), dtype)


def _space_words(text: pa.Array) -> pa.Array:
    apart = pc.replace_substring_regex(text, _BY_ITSELF, r" \1 ")
    return pc.replace_substring_regex(apart, _BETWEEN_WORDS, " ")


def _with_pairs(rows: Array, hashes: Array, shape: tuple[int, int], dtype: np.dtype) -> SparseBatch:
    adjacent = rows[1:] == rows[:-1]
    pairs = ((hashes[:-1] * _MIXER + hashes[1:]) * _MIXER) >> np.uint64(32)
    rows = np.concatenate([rows, rows[1:][adjacent]])
    columns = np.concatenate([hashes, pairs[adjacent]]).astype(np.int64) % shape[1]
    return as_sets(rows, columns, shape, dtype)


def as_sets(rows: Array, columns: Array, shape: tuple[int, int], dtype: np.dtype) -> SparseBatch:
    """Each row has each of its columns once, and a length of 1."""
    rows, columns = np.divmod(np.unique(rows.astype(np.int64) * shape[1] + columns), shape[1])
    counts = np.bincount(rows, minlength=shape[0])
    return SparseBatch(counts, columns, (counts[rows] ** -0.5).astype(dtype), shape[1])
