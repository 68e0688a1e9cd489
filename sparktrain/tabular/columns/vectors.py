"""Vectors and arrays of numbers, whose rows are all as long and have no gaps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data.arrow import to_numpy
from sparktrain.data.columns import Encoding
from sparktrain.data.kinds import DURATIONS
from sparktrain.data.ragged import is_list, lengths
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import (
    Column,
    ColumnTotals,
    Feature,
    Graph,
    IgnoredColumn,
    Observed,
    Parts,
    Summary,
)
from sparktrain.tabular.columns.durations import UNITS, in_units
from sparktrain.tabular.unknown import UnknownValues

_USUAL_DEVIATIONS, _MOST_DEVIATIONS = 3, 6
_MOST_STRETCH = 100


@dataclass(frozen=True, kw_only=True)
class ArrayColumn(Feature):
    """A column with `width` numbers in each row."""

    is_array = True
    _KEY_OF_FIELD: ClassVar = {"kind": "type", "missing": None}

    width: int = 0

    def _onnx_input(self, graph: Graph) -> str:
        values = graph.input(self.name, float, [self.width], UNITS.get(self.kind or "", ""))
        is_bad = graph.op("IsNaN", graph.op("Sub", values, values))
        return graph.unless(is_bad, f"Column {self.name!r} has a NaN or an infinity", values, float)


@dataclass(frozen=True, kw_only=True)
class SparseColumn(ArrayColumn):
    """A wide vector, which reaches the network as it is."""

    role = "sparse"

    @property
    def sizes(self) -> dict[str, int]:
        return {"sparse": self.width}

    def describe(self) -> str:
        return f"sparse vector of {self.width:,}"

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        return {"sparse": Encoding([self.name]).inputs({self.name: values}, dtype)}

    def for_new_rows(self, name: str, kind: str) -> Column:
        return IgnoredColumn(name=name, kind=kind)

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        return {"sparse": graph.cast(self._onnx_input(graph), np.float32)}


@dataclass(frozen=True, kw_only=True)
class VectorColumn(ArrayColumn):
    """A vector whose elements are standardized. The fit makes a wide one a `SparseColumn`.

    Its `kind` is that of its elements, if those are durations or times.
    """

    role = "vector"

    center: Sequence[float] = ()
    scale: Sequence[float] = ()

    @property
    def sizes(self) -> dict[str, int]:
        return {"scaled": self.width}

    def describe(self) -> str:
        return f"vector of {self.width:,}"

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        rows = as_matrix(self._in_units(values), self.name)
        if (width := rows.shape[1]) != self.width:
            raise DataError(f"Column {self.name!r} has {width} values a row, not {self.width}.")
        scaled = (rows - np.array(self.center)).astype(dtype)
        scaled /= np.array(self.scale, dtype)
        return {"scaled": np.clip(scaled, -_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=scaled)}

    def measure(self, values: pa.Array) -> ColumnTotals:
        values = self._in_units(values)
        rows = to_numpy(values, self.name, np.dtype(np.float64), keep_integers=False)
        width = int(np.prod(rows.shape[1:]))
        return ColumnTotals(width=width, sparse=isinstance(rows, SparseBatch))

    def fit(self, observed: Observed) -> ArrayColumn:
        width = observed.totals.width
        if observed.totals.sparse:
            return SparseColumn(name=self.name, kind=self.kind, chosen=self.chosen, width=width)
        ordered = np.sort(as_matrix(self._in_units(observed.sample), self.name), axis=0)
        reach = ordered[-1] - ordered[0]
        # An element that is seldom set would otherwise be huge whenever it is.
        scale = np.where(reach, np.maximum(ordered.std(axis=0), reach / _MOST_DEVIATIONS), 1)
        center = ordered.mean(axis=0)
        return replace(self, width=width, center=center.tolist(), scale=scale.tolist())

    def grow(self, new: Summary, most_categories: int) -> Feature:
        """An element gets a larger scale where usual values would be clipped."""
        if new.totals.sparse or new.totals.width != self.width:
            return self
        scale, shift = np.array(self.scale), np.subtract(new.fitted.center, self.center)
        spread = np.where(np.equal(new.fitted.scale, 1), 0, new.fitted.scale)  # 1 is a constant's
        reach = np.abs(shift) + _USUAL_DEVIATIONS * spread
        wider = np.where(reach > _MOST_DEVIATIONS * scale, reach / _USUAL_DEVIATIONS, scale)
        stretch = np.where(scale == 1, 1, wider / scale)
        if stretch.max() > _MOST_STRETCH:
            raise DataError(
                f"Element {stretch.argmax()} of column {self.name!r} is {stretch.max():,.0f} "
                "times as large as for the initial model. Give it in the units that it had, or "
                "fit without initial."
            )
        return replace(self, scale=wider.tolist())

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        centered = graph.cast(graph.op("Sub", self._onnx_input(graph), self.center), np.float32)
        scaled = graph.op("Div", centered, np.array(self.scale, np.float32))
        most = np.float32(_MOST_DEVIATIONS)
        return {"scaled": graph.op("Clip", scaled, -most, most)}

    def _in_units(self, values: pa.Array) -> pa.Array:
        if self.kind not in DURATIONS or not is_list(values.type):
            return values
        numbers = pa.array(in_units(values.flatten(), self.kind, self.name), from_pandas=True)
        offsets = np.append(0, lengths(values).cumsum())
        return pa.LargeListArray.from_arrays(offsets, numbers, mask=values.is_null())


def as_matrix(values: pa.Array, name: str) -> Array:
    """Dense doubles with a row for each value, none of which may be missing."""
    rows = to_numpy(values, name, np.dtype(np.float64), keep_integers=False)
    return (rows.to_dense() if isinstance(rows, SparseBatch) else rows).reshape(len(values), -1)
