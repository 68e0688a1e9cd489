"""The one number of a row that its contributions add up to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.stage_columns import output_name
from sparktrain.objective.outputs import as_logits, label_named, select_output
from sparktrain.objective.terms import unwrap
from sparktrain.tabular.columns.labels import QuantileLabel, apply_thresholds

_OF_CLASSES = "CrossEntropyLoss", "NLLLoss"


@dataclass(frozen=True)
class Score:
    """One of the values that a network gives for a row or, for classes, the log-odds of one.

    Attributes:
        values: Makes a row of float64 of each row's outputs.
        at: The place of the value. None means the predicted class, or else the only value.
    """

    values: Callable[[Any], Array]
    at: int | None
    are_logits: bool = False
    thresholds: list[float] | None = None

    @classmethod
    def of(cls, fitted: FittedNetwork, which: Any, select: str | None) -> Score:
        """`which` is a class, a quantile or an output's number."""
        if not fitted.table:
            name = output_name(fitted, select)
            loss, classes = (
                label_named(x, name) for x in (fitted.parts.get("loss"), fitted.classes)
            )
            at = _place(which, classes) if isinstance(classes, list) else which
            are_logits = type(unwrap(loss)).__name__ in _OF_CLASSES
            squashed_by = fitted.squashed_by(select) if are_logits else None
            return cls(partial(_flat, select, squashed_by), at, are_logits)
        label = fitted.table.label
        if label.classes is not None:
            return cls(label.scores, _place(which, fitted.classes), True, label.thresholds)
        if not isinstance(label, QuantileLabel):
            return cls(label.scores, _place(which, []))
        if which is None:
            return cls(partial(_point, label), None)
        return cls(label.scores, _place(which, list(label.quantiles)))

    def place_for(self, values: Array) -> int:
        """Which of one row's values is explained."""
        if self.at is None and self.are_logits and len(values) > 1:
            return (
                1 if len(values) == 2 else int(apply_thresholds(values, self.thresholds).argmax())
            )
        if self.at is None and len(values) == 1:
            return 0
        if self.at is None or self.at not in range(len(values)):
            raise ConfigurationError(
                f"Contributions explain one number, and the network gives {len(values)} for each "
                f"row. Choose it with of=, from 0 to {len(values) - 1}, not {self.at!r}."
            )
        return int(self.at)

    def __call__(self, values: Array, at: int) -> Array:
        if not self.are_logits:
            return values[:, at]
        return values[:, at] - np.logaddexp.reduce(np.delete(values, at, axis=1), axis=1)


def _flat(select: str | None, squashed_by: str | None, outputs: Any) -> Array:
    chosen = as_logits(select_output(outputs, select), squashed_by)
    return chosen.reshape(len(chosen), -1).astype(np.float64)


def _point(label: QuantileLabel, outputs: Array) -> Array:
    return np.asarray(label.point_predictions(outputs))[:, None]


def _place(which: Any, choices: list[Any]) -> int | None:
    if which is not None and which not in choices:
        way_out = (
            f"Choose one of {choices[:20]}." if choices else "It has one score, so leave it out."
        )
        raise ConfigurationError(f"of={which!r} is no class or quantile of this model. {way_out}")
    return None if which is None else choices.index(which)
