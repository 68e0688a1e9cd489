"""The objectives with a logarithm for their link: Poisson's for counts, and Tweedie's for costs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain.tabular.columns.base import Graph, Json, Summary
from sparktrain.tabular.columns.labels.amounts import HOPELESS, AmountLabel, LabelSample

_MOST_SCORE = 300.0  # so that a prediction, its inverse and its square are finite


@dataclass(frozen=True, kw_only=True)
class TweedieLabel(AmountLabel):
    """A label from 0 up, whose mean is `exp(output + offset)` times the base rate.

    The network learns it over its mean, the `scale`.

    Attributes:
        offset: The name of that column.
        usual_offset: The logarithm of the mean exposure.
    """

    role, objective, default_metric = "tweedie", "tweedie", "tweedie_deviance"
    surveys_rows, needs_sample = True, False
    PARAMS: ClassVar = {"variancePower": "power", "offsetCol": "offset"}
    METRICS: ClassVar = (*AmountLabel.METRICS, "tweedie_deviance")

    power: float = 1.5
    offset: str | None = None
    usual_offset: float = 0.0

    def __post_init__(self) -> None:
        number("variancePower", self.power, 1, most=2)

    @property
    def origins(self) -> Array:
        """The logarithm of the base rate."""
        return np.array([math.log(self.scale) - self.usual_offset])

    @property
    def has_offset(self) -> bool:
        return bool(self.offset)

    @property
    def range_rule(self) -> str:
        needed = "above 0 if the power is 2" if self.power == 2 else "from 0 up"
        return (
            f"The {self.objective} loss takes finite labels {needed}. Drop or correct such rows, "
            "or choose another loss."
        )

    def out_of_range(self, amounts: Array) -> Array:
        return super().out_of_range(amounts) | (amounts <= 0 if self.power == 2 else amounts < 0)

    def scores(self, outputs: Array) -> Array:
        scores = outputs.astype(np.float64)
        if self.offset:
            scores = scores[:, :-1].mean(axis=1, keepdims=True) + scores[:, -1:]
        return np.asarray(np.clip(scores + self.origins, -_MOST_SCORE, _MOST_SCORE))

    def amounts(self, outputs: Array) -> Array:
        return np.exp(self.scores(outputs))

    def baseline_amounts(self, outputs: Array) -> Array:
        unlearned = np.zeros_like(outputs)
        if self.offset:
            unlearned[:, -1] = outputs[:, -1]
        return self.amounts(unlearned)

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return nn.TweedieLoss(self.power)

    def with_offset(self, loss: nn.Loss) -> nn.Loss:
        return AtOffset(loss, self.usual_offset) if self.offset else loss

    def metrics(self, most_auc_classes: int) -> list[Any]:
        return self._beside_baselines(metrics.TweedieDeviance(self.power, log_input=False))

    def fit_to(self, sample: LabelSample) -> Any:
        exposure = np.average(np.exp(sample.offsets), weights=sample.weights)
        mean = float(np.average(sample.amounts, weights=sample.weights))
        scale = mean or 0.5 / len(sample.amounts)  # a sample may have missed all of a few events
        return replace(self, scale=scale, usual_offset=math.log(exposure))

    def grow(self, summary: Summary) -> Any:
        return self._for_new_fit(summary.fitted.name, **summary.fitted._statistics())

    def carry_over(self, array: Array, grown: Any) -> Array:
        return array + self.origins - grown.origins if array.ndim == 1 else array

    def is_in_other_units(self, summary: Summary, evaluate: Callable[[], Json]) -> bool:
        """Rows that only have a high or a low risk differ too, but the model knows that of them."""
        if abs(self.origins - summary.fitted.origins)[0] <= math.log(HOPELESS):
            return False
        scores = evaluate()
        return bool(scores[self.default_metric] > scores[f"baseline_{self.default_metric}"] / 2)

    def _statistics(self) -> Json:
        return {"scale": self.scale, "usual_offset": self.usual_offset}

    def _amounts_in_onnx(self, graph: Graph, outputs: str) -> str:
        summed = graph.summed(graph.cast(outputs, np.float64), 1, keep=True)  # with any offset
        scores = graph.op("Add", summed, self.origins)
        return str(graph.op("Exp", graph.op("Clip", scores, -_MOST_SCORE, _MOST_SCORE)))


@dataclass(frozen=True, kw_only=True)
class PoissonLabel(TweedieLabel):
    """A count, or a rate: Tweedie's objective with the power 1."""

    role, objective, default_metric = "poisson", "poisson", "poisson_deviance"
    PARAMS: ClassVar = {"offsetCol": "offset"}
    METRICS: ClassVar = (*AmountLabel.METRICS, "poisson_deviance")

    power: float = 1.0

    def metrics(self, most_auc_classes: int) -> list[Any]:
        return self._beside_baselines(metrics.PoissonDeviance(log_input=False))


class AtOffset(nn.Loss):
    """`loss` of all outputs but the last, to each of which that one is added, less the `usual`."""

    def __init__(self, loss: nn.Loss, usual: float) -> None:
        self.loss, self.usual = loss, usual

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        gradient = np.zeros_like(outputs)  # nothing is learned of the offset
        scores = outputs[:, :-1] + (outputs[:, -1:] - self.usual)
        losses, gradient[:, :-1] = self.loss(scores, labels)
        return losses, gradient

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        self.loss.check(labels, (output_shape[0] - 1,))
