"""Quantiles of a label, which never cross and are calibrated on held-out rows.

Each has an output of its own, and a row's outputs are sorted (Chernozhukov, Fernández-Val and
Galichon 2010). The calibration is a conformal shift (Romano, Patterson and Candès 2019).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain.nn.losses import checked_quantiles
from sparktrain.tabular.columns.base import Graph, Json
from sparktrain.tabular.columns.labels.amounts import AmountLabel, InLabelUnits, LabelSample
from sparktrain.tabular.columns.labels.robust import AbsoluteLabel, RobustLoss, weighted_quantiles

_MEDIAN = 0.5
_LEAST_BEYOND = 3  # fewer held-out rows beyond a quantile can't say where it is


@dataclass(frozen=True, kw_only=True)
class QuantileLabel(AbsoluteLabel):
    """A label whose `quantiles` are predicted. With several, the median is always learned too.

    Attributes:
        constants: The labels' own quantile at each of the `levels`.
        shifts: What is added to each. The unit is the row's own distance from its lowest quantile
            to its highest, so that narrow intervals stay narrow. A lone one has the label's unit.
    """

    role, objective, default_metric = "quantiles", "quantile", "pinball"
    PARAMS: ClassVar = {"quantiles": "quantiles"}
    METRICS: ClassVar = ("loss", "pinball")

    quantiles: Sequence[float] = (0.1, 0.5, 0.9)
    constants: Sequence[float] = ()
    shifts: Sequence[float] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantiles", checked_quantiles(self.quantiles))

    @cached_property
    def levels(self) -> list[float]:
        """Those of the outputs."""
        return sorted({*self.quantiles, _MEDIAN} if self.has_several else self.quantiles)

    @property
    def has_several(self) -> bool:
        return len(self.quantiles) > 1

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.float64()) if self.has_several else pa.float64()

    @property
    def output_count(self) -> int:
        return len(self.levels)

    @property
    def column_names(self) -> list[str]:
        return ["prediction", *(f"quantile_{x}" for x in self.quantiles if self.has_several)]

    @property
    def origins(self) -> Array:
        return np.array(self.constants)

    def scores(self, outputs: Array) -> Array:
        return self._at_all_levels(outputs)[:, self._asked_for]

    def baseline_amounts(self, outputs: Array) -> Array:
        return np.broadcast_to(self.origins[self._asked_for], (len(outputs), len(self.quantiles)))

    def predictions(self, outputs: Array) -> pa.Array:
        if not self.has_several:
            return super().predictions(outputs)
        amounts = self.amounts(outputs)
        starts = np.arange(0, amounts.size + 1, len(self.quantiles), dtype=np.int32)
        return pa.ListArray.from_arrays(starts, amounts.ravel())

    def predict(self, outputs: Array) -> Array:
        return self.amounts(outputs) if self.has_several else super().predict(outputs)

    def point_predictions(self, outputs: Array) -> pa.Array:
        at = self.levels.index(_MEDIAN) if self.has_several else 0
        return pa.array(self._at_all_levels(outputs)[:, at])

    def columns(self, outputs: Array) -> list[pa.Array]:
        each = self.amounts(outputs).T if self.has_several else ()
        return [self.point_predictions(outputs), *map(pa.array, each)]

    def to_onnx(self, graph: Graph, outputs: str) -> None:
        if not self.has_several:
            return super().to_onnx(graph, outputs)
        amounts = graph.op("Gather", self._amounts_in_onnx(graph, outputs), self._asked_for, axis=1)
        graph.output("prediction", amounts, np.float64, [len(self.quantiles)])

    def loss(self, class_weight: Any = None) -> nn.Loss:
        starts = (self.origins - self.center) / self.scale
        return RobustLoss(nn.PinballLoss(self.levels), starts.tolist())

    def metrics(self, most_auc_classes: int) -> list[Any]:
        pair = self._beside_baselines(metrics.Pinball(self.quantiles))
        return pair + [InLabelUnits(metrics.Coverage(), pair[0].label)] * self.has_several

    def fit_to(self, sample: LabelSample) -> Any:
        constants = weighted_quantiles(sample.amounts, sample.weights, self.levels)
        return replace(super().fit_to(sample), constants=constants.tolist())

    def calibrate(self, outputs: Array, amounts: Array, weights: Array, peers: Array) -> Any:
        """Return the label whose quantiles have their shares of these unseen rows below them.

        Args:
            peers: If the `outputs` are those of single members, the other members', on a second
                axis. Otherwise that axis is empty.
        """
        quantiles = self._sorted(outputs)
        units = np.maximum(self._units(quantiles), 1e-9 * self.scale)
        misses = (amounts[:, None] - quantiles) / units
        peers = self._sorted(peers) / units[:, None]
        rows = weights.sum() ** 2 / (weights @ weights)  # Kish's effective number
        shifts = list(self.shifts or [0.0] * len(self.levels))  # a warm start has its old ones
        for at, level in enumerate(self.levels):
            if rows * min(level, 1 - level) >= _LEAST_BEYOND:
                own = _as_of_the_mean(misses[:, at], peers[:, :, at], weights)
                # A new row falls below the kth of n others with a chance of k / (n + 1).
                rank = _MEDIAN + (level - _MEDIAN) * (rows + 1) / rows
                shifts[at] = float(weighted_quantiles(own, weights, rank))
        return replace(self, shifts=shifts)

    def in_units_of(self, new: AmountLabel) -> AmountLabel:
        shifts = self.shifts if self.has_several else ()
        return replace(self, **new._statistics(), shifts=shifts)

    @cached_property
    def _asked_for(self) -> Array:
        return np.searchsorted(self.levels, self.quantiles).astype(np.int64)

    def _sorted(self, outputs: Array) -> Array:
        return np.sort(super().scores(outputs), axis=-1)

    def _units(self, quantiles: Array) -> Array:
        """Those of the `shifts`."""
        return quantiles[:, -1:] - quantiles[:, :1] if self.has_several else np.ones((1, 1))

    def _at_all_levels(self, outputs: Array) -> Array:
        quantiles = self._sorted(outputs)
        if not self.shifts:
            return quantiles
        return np.sort(quantiles + self._units(quantiles) * self.shifts, axis=1)

    def _amounts_in_onnx(self, graph: Graph, outputs: str) -> str:
        def sort(rows: str) -> str:
            return str(graph.op_with_outputs(2, "TopK", rows, [self.output_count], largest=0)[0])

        quantiles = sort(super()._amounts_in_onnx(graph, outputs))
        shifts: Any = np.array(self.shifts or [0.0])
        if self.has_several:
            least, most = (graph.op("Gather", quantiles, [at], axis=1) for at in (0, -1))
            shifts = graph.op("Mul", graph.op("Sub", most, least), shifts)
        return sort(graph.op("Add", quantiles, shifts))

    def _statistics(self) -> Json:
        return super()._statistics() | {"constants": self.constants}

    def _fields_of_amounts(self) -> Json:
        return super()._fields_of_amounts() | {"shifts": list(self.shifts)}


def _as_of_the_mean(misses: Array, peers: Array, weights: Array) -> Array:
    """Narrow single members' `misses` by the variance that the mean of all members is free of.

    The `peers` were trained on these rows, and so agree more than on new ones. That errs on the
    side of wide intervals.
    """
    if (count := peers.shape[1]) < 2:
        return misses
    noise = (peers - peers.mean(axis=1, keepdims=True)) * math.sqrt(count / (count - 1))
    low, high = weighted_quantiles(noise.ravel(), weights.repeat(count), [0.1, 0.9])
    least, middle, most = weighted_quantiles(misses, weights, [0.1, _MEDIAN, 0.9])
    share = min((high - low) / (most - least or math.inf), 1) ** 2
    return np.asarray(middle + (misses - middle) * math.sqrt(1 - share * count / (count + 1)))
