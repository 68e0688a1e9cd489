"""A regressor's label. `AmountLabel` is learned by the squared error, and is the others' base."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain.data.arrow import to_numpy
from sparktrain.errors import DataError
from sparktrain.metrics import Metric
from sparktrain.tabular.columns.base import Column, Graph, Json, Observed, Rules, Summary
from sparktrain.tabular.columns.labels.base import BaseLabel
from sparktrain.tabular.columns.vectors import as_matrix

HOPELESS = 10  # an error of so many deviations is more than a fit can make up for
_MOST_ENCODED = 1e30  # so that an outlier is still a float32, and a sum of some too
_OF_ANY_AMOUNT = {"rmse": metrics.RMSE, "mae": metrics.MAE, "r2": metrics.R2}


class LabelSample(NamedTuple):
    """The labels of some rows, with their weights and offsets."""

    amounts: Array
    weights: Array
    offsets: Array


@dataclass(frozen=True, kw_only=True)
class AmountLabel(BaseLabel):
    """A regressor's label, which the network learns less its `center` and over its `scale`.

    Outputs of 0 stand for the constant that is best by the objective's loss: its baseline.

    Attributes:
        objective: What the Param `loss` calls it.
        PARAMS: The objective's own Params, each with the field that it sets.
    """

    role, text_kind = "target", "number"
    objective: ClassVar[str] = "mse"
    PARAMS: ClassVar[Mapping[str, str]] = {}
    METRICS: ClassVar[tuple[str, ...]] = ("loss", "rmse", "mae", "r2")
    default_metric = "rmse"
    _FIRST_KEYS = ("name", "role", "type", "missing", "center", "scale")
    classes, thresholds, is_imbalanced = None, None, False

    center: float = 0.0
    scale: float = 1.0
    metric: str | None = None

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.float64()

    @property
    def output_count(self) -> int:
        return 1

    @property
    def column_names(self) -> list[str]:
        """Those of the predictions in a file, which has one number in each column."""
        return ["prediction"]

    @property
    def origins(self) -> Array:
        """The scores that outputs of 0 stand for."""
        return np.array([self.center])

    @property
    def params(self) -> Json:
        return {"loss": self.objective} | {x: getattr(self, own) for x, own in self.PARAMS.items()}

    @property
    def range_rule(self) -> str:
        return "Labels must be finite. Drop or correct such rows."

    def out_of_range(self, amounts: Array) -> Array:
        return ~np.isfinite(amounts)

    def numbers(self, values: pa.Array) -> Array:
        """The labels as they are. None may be missing."""
        return np.asarray(self._read_present(values, self.name).cast(pa.float64(), safe=False))

    def is_new(self, values: pa.Array, name: str) -> Array:
        return np.zeros(len(values), bool)

    def encode(self, values: pa.Array, name: str, dtype: np.dtype) -> Array:
        values = self._read_present(values, name)
        amounts = np.asarray(to_numpy(values, name, np.dtype(float), keep_integers=False))
        for wrong in amounts[self.out_of_range(amounts)][:1]:
            raise DataError(f"Column {name!r} has the label {wrong:g}. {self.range_rule}")
        encoded = (amounts - self.center) / self.scale
        return encoded.clip(-_MOST_ENCODED, _MOST_ENCODED).astype(dtype)

    def decode(self, labels: Array) -> Array:
        return labels.astype(np.float64) * self.scale + self.center

    def scores(self, outputs: Array) -> Array:
        """A row of float64 for each row, on the link's scale."""
        return outputs.astype(np.float64) * self.scale + self.origins

    def amounts(self, outputs: Array) -> Array:
        """The same, in the label's units."""
        return self.scores(outputs)

    def baseline_amounts(self, outputs: Array) -> Array:
        return self.amounts(np.zeros_like(outputs))

    def predictions(self, outputs: Array) -> pa.Array:
        return pa.array(self.amounts(outputs)[:, 0])

    def columns(self, outputs: Array) -> list[pa.Array]:
        """The predictions under each of the `column_names`."""
        return [self.predictions(outputs)]

    def to_onnx(self, graph: Graph, outputs: str) -> None:
        amounts = graph.op("Squeeze", self._amounts_in_onnx(graph, outputs), [1])
        graph.output("prediction", amounts, np.float64, [])

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return nn.MSELoss()

    def metrics(self, most_auc_classes: int) -> list[Any]:
        errors = [LabelUnitsRMSE, *[LabelUnitsMAE] * (self.metric == "mae")]
        pairs = (kind(self.scale, baseline=one) for kind in errors for one in (False, True))
        return [*pairs, metrics.R2()]

    def fit(self, observed: Observed) -> AmountLabel:
        if self.surveys_rows:
            return self
        values = np.sort(as_matrix(self.read(observed.sample), self.name)[:, 0])
        return replace(self, center=float(values.mean()), scale=float(values.std()) or 1.0)

    def fit_to(self, sample: LabelSample) -> AmountLabel:
        raise NotImplementedError

    def for_new_rows(self, name: str, kind: str) -> Column:
        own = {field: getattr(self, field) for field in self.PARAMS.values()}
        return replace(super().for_new_rows(name, kind), **own)

    def grow(self, summary: Summary) -> Any:
        new = summary.fitted
        # Both the old answers and the new labels must stay within a few units of the center.
        scale = max(self.scale, new.scale, abs(new.center - self.center) / 2)
        return replace(self._for_new_fit(new.name), **new._statistics() | {"scale": scale})

    def carry_over(self, array: Array, grown: Any) -> Array:
        """The weight or the bias with which an output layer gives its old answers for `grown`."""
        shift = self.origins - grown.origins if array.ndim == 1 else 0
        return (array * self.scale + shift) / grown.scale

    def is_in_other_units(self, summary: Summary, evaluate: Callable[[], Json]) -> bool:
        most = HOPELESS * summary.fitted.scale
        return bool(self.grow(summary).scale > most and evaluate()[self.default_metric] > most)

    def in_units_of(self, new: AmountLabel) -> AmountLabel:
        return replace(self, **new._statistics())

    def _statistics(self) -> Json:
        """The fields that come from the rows."""
        return {"center": self.center, "scale": self.scale}

    def _amounts_in_onnx(self, graph: Graph, outputs: str) -> str:
        scaled = graph.op("Mul", graph.cast(outputs, np.float64), self.scale)
        return str(graph.op("Add", scaled, self.origins))

    def _beside_baselines(self, *own: Metric) -> list[Any]:
        """These metrics and the chosen one, in the label's units."""
        every = {name: kind() for name, kind in _OF_ANY_AMOUNT.items() if name == self.metric}
        every = {one.name: one for one in own} | every
        stored = {"name": "", "role": self.role, **self._fields_of_amounts()}
        return [InLabelUnits(x, stored, baseline=y) for x in every.values() for y in (False, True)]

    def _fields_of_amounts(self) -> Json:
        """Those that say what outputs and encoded labels stand for."""
        own = {field: getattr(self, field) for field in self.PARAMS.values()}
        return own | self._statistics()


class InLabelUnits(Metric):
    """`metric` of the amounts that a `label`, given as JSON, predicts or has for its `baseline`."""

    def __init__(self, metric: Metric, label: Json, *, baseline: bool = False) -> None:
        self.metric, self.label, self.baseline = metric, label, baseline

    @cached_property
    def name(self) -> str:
        return "baseline_" * self.baseline + self.metric.name

    def totals(self, outputs: Array, labels: Array, weights: Array) -> Any:
        label = self._label
        amounts = label.baseline_amounts(outputs) if self.baseline else label.amounts(outputs)
        return self.metric.totals(amounts, label.decode(labels), weights)

    def result(self, totals: Any) -> float:
        return self.metric.result(totals)

    @cached_property
    def _label(self) -> AmountLabel:
        label: AmountLabel = Column.from_json(self.label, Rules())
        return label


class LabelUnitsRMSE(Metric):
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
