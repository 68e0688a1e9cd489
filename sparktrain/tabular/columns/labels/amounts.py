"""A regressor's label, as it is learned by the squared error."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain.data.arrow import to_numpy
from sparktrain.tabular.columns.base import Graph, Observed, Summary
from sparktrain.tabular.columns.labels.base import BaseLabel
from sparktrain.tabular.columns.vectors import as_matrix


@dataclass(frozen=True, kw_only=True)
class AmountLabel(BaseLabel):
    """A regressor's label, which the network learns less its `center` and over its `scale`."""

    role, text_kind = "target", "number"
    METRICS, default_metric = ("loss", "rmse", "mae", "r2"), "rmse"
    _FIRST_KEYS = ("name", "role", "type", "missing", "center", "scale")
    arrow_type, output_count = pa.float64(), 1
    classes, thresholds, is_imbalanced = None, None, False

    center: float = 0.0
    scale: float = 1.0
    metric: str | None = None

    def is_new(self, values: pa.Array, name: str) -> Array:
        return np.zeros(len(values), bool)

    def encode(self, values: pa.Array, name: str, dtype: np.dtype) -> Array:
        values = self._read_present(values, name)
        amounts = np.asarray(to_numpy(values, name, np.dtype(float), keep_integers=False))
        return ((amounts - self.center) / self.scale).astype(dtype)

    def scores(self, outputs: Array) -> Array:
        """A row of float64 for each row, on the link's scale."""
        return outputs.astype(np.float64) * self.scale + self.center

    def predictions(self, outputs: Array) -> pa.Array:
        return pa.array(self.scores(outputs)[:, 0])

    def to_onnx(self, graph: Graph, outputs: str) -> None:
        scaled = graph.op("Mul", graph.cast(outputs, np.float64), self.scale)
        amounts = graph.op("Squeeze", graph.op("Add", scaled, self.center), [1])
        graph.output("prediction", amounts, np.float64, [])

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return nn.MSELoss()

    def metrics(self, most_auc_classes: int) -> list[Any]:
        errors = [LabelUnitsRMSE, *[LabelUnitsMAE] * (self.metric == "mae")]
        pairs = (kind(self.scale, baseline=one) for kind in errors for one in (False, True))
        return [*pairs, metrics.R2()]

    def fit(self, observed: Observed) -> AmountLabel:
        values = np.sort(as_matrix(self.read(observed.sample), self.name)[:, 0])
        return replace(self, center=float(values.mean()), scale=float(values.std()) or 1.0)

    def grow(self, summary: Summary) -> Any:
        new = summary.fitted
        # Both the old answers and the new labels must stay within a few units of the center.
        scale = max(self.scale, new.scale, abs(new.center - self.center) / 2)
        return self._for_new_fit(new.name, center=new.center, scale=scale)

    def carry_over(self, array: Array, grown: Any) -> Array:
        """The weight or the bias with which an output layer gives its old answers for `grown`."""
        shift = self.center - grown.center if array.ndim == 1 else 0
        return (array * self.scale + shift) / grown.scale


class LabelUnitsRMSE(metrics.Metric):
    """For labels that were divided by `scale`. The `baseline` always predicts their mean."""

    def __init__(self, scale: float, *, baseline: bool = False) -> None:
        self.scale, self.baseline = scale, baseline

    @cached_property
    def name(self) -> str:
        return "baseline_rmse" if self.baseline else "rmse"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ np.square(labels - (0 if self.baseline else outputs[:, 0])), weights.sum()

    def result(self, totals: Array) -> float:
        return self.scale * math.sqrt(totals[0] / totals[1])


class LabelUnitsMAE(LabelUnitsRMSE):
    """The mean absolute error, in the same way."""

    @cached_property
    def name(self) -> str:
        return "baseline_mae" if self.baseline else "mae"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ np.abs(labels - (0 if self.baseline else outputs[:, 0])), weights.sum()

    def result(self, totals: Array) -> float:
        return self.scale * float(totals[0] / totals[1])
