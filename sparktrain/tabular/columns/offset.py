"""An offset: a column that is added to the score as it is, and that nothing is learned from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data import kinds
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Feature, Graph, Parts
from sparktrain.tabular.unknown import UnknownValues

_MOST = 50.0  # beyond it, the column surely holds exposures, and not their logarithms


@dataclass(frozen=True, kw_only=True)
class OffsetColumn(Feature):
    """The logarithm of each row's exposure. It feeds the input "offset"."""

    role, text_kind, needs_sample = "offset", "number", False
    _READABLE = kinds.NUMBERS
    range_rule = (
        f"An offset is the logarithm of an exposure, from {-_MOST:g} to {_MOST:g}. Take the "
        "logarithm, and drop the rows that have no exposure."
    )

    @property
    def sizes(self) -> dict[str, int]:
        return {"offset": 1}

    @property
    def choices(self) -> float:
        """Rows that differ only in it are of one kind, since nothing is learned from it."""
        return 1

    def numbers(self, values: pa.Array) -> Array:
        """A missing one is NaN."""
        return np.asarray(self.read(values).cast(pa.float64(), safe=False))

    def out_of_range(self, offsets: Array) -> Array:
        return ~(np.abs(offsets) <= _MOST)

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        offsets = self.numbers(values)
        for wrong in offsets[self.out_of_range(offsets)][:1]:
            found = "a missing offset" if np.isnan(wrong) else f"the offset {wrong:g}"
            raise DataError(f"Column {self.name!r} has {found}. {self.range_rule}")
        return {"offset": offsets.astype(dtype)[:, None]}

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        given = graph.input(self.name, np.float64, [], "The logarithm of the exposure.")
        is_bad = graph.op("Not", graph.op("LessOrEqual", graph.op("Abs", given), _MOST))
        problem = f"Column {self.name!r} has an offset that is missing or out of range"
        offsets = graph.unless(is_bad, problem, given, np.float64)
        return {"offset": graph.with_axis(graph.cast(offsets, np.float32))}
