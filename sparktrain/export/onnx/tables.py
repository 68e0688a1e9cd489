"""A table's model in the graph. Each of its columns adds its own operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparktrain._util.arrays import SparseBatch
from sparktrain.data.keys import KeyRule
from sparktrain.export.onnx.graph import FLOAT, SAMPLE_ROWS, Bag, Graph, Value, floats
from sparktrain.export.onnx.keys import KnownTexts, spellings
from sparktrain.tabular.columns.base import FIRST_KNOWN, INPUTS, UNKNOWN_SLOT
from sparktrain.tabular.columns.keys import KeyedColumn
from sparktrain.tabular.encoding import FeatureEncoding


class TableGraph(Graph):
    """A graph with what a table's columns need."""

    def known_texts(self, column: KeyedColumn) -> KnownTexts:
        return KnownTexts(
            column.name,
            list(column.values),
            column.key_rule,
            lambda texts: column.places(texts) + FIRST_KNOWN,
            UNKNOWN_SLOT,
            decomposes=True,
            is_of_file=column.spelling is not None,
        )

    def where_among(self, text: str, words: Sequence[str], number: int, otherwise: str) -> str:
        """Give `number` for a text that is one of the words, whatever its case and outer spaces."""
        folded = spellings(KeyRule(fold=True), trims=True, decomposes=False)
        return folded.found(self, text, folded.patterns(dict.fromkeys(words, number)), otherwise)

    def table_inputs(self, encoding: FeatureEncoding) -> dict[str, Any]:
        """Add the network's inputs, as `FeatureEncoding.inputs` makes them."""
        in_order = sorted(encoding.used, key=lambda one: min(map(INPUTS.index, one.sizes)))
        tensors = {one.name: one.to_onnx(self) for one in in_order}
        parts = defaultdict(list)
        for one in encoding.used:
            for name, tensor in tensors[one.name].items():
                parts[name].append(tensor)
        return {name: self._input(encoding, name, parts[name]) for name in INPUTS if name in parts}

    def _input(self, encoding: FeatureEncoding, name: str, parts: list[Any]) -> Value | Bag:
        sizes = list(encoding.sizes(name).values())
        if name == "words":
            slots, factors = zip(*parts, strict=True)
            rows = [self.op("Add", one, sum(sizes[:at])) for at, one in enumerate(slots)]
            ones = np.ones(SAMPLE_ROWS, np.int64)
            sample = SparseBatch(ones, 0 * ones, floats(ones), sum(sizes))
            return Bag(self.joined(rows), self.joined(factors), sample)
        joined = self.joined(parts)
        if name == "categories":
            joined = self.op("Add", joined, encoding.first_slots)
            return Value(joined, np.zeros((SAMPLE_ROWS, len(sizes)), np.int64))
        if name == "quantiles":
            joined = encoding.bins().to_onnx(self, joined)
        return Value(joined, np.zeros((SAMPLE_ROWS, sum(sizes)), FLOAT))
