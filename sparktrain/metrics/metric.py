"""What a metric is: totals that add up over batches and workers, and a result drawn from them."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from sparktrain._util.arrays import Array
from sparktrain._util.described import Described
from sparktrain.nn.losses import check_classes


class Metric(Described):
    """The base of metrics. A subclass defines `totals`, and `result` unless it is a mean."""

    @cached_property
    def name(self) -> str:
        """Its key in the history. By default the class's name, in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def totals(self, outputs: Array, labels: Array, weights: Array) -> Any:
        """Numbers that can be summed over batches, as many for one batch as for any other.

        Some built-in metrics return an object instead, which adds up too, and which their `result`
        takes.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define totals(outputs, labels, weights)."
        )

    def result(self, totals: Any) -> float:
        """The metric, from the flat float64 sum of all totals. By default, first over second."""
        return float(totals[0] / totals[1])

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        """Raise `st.DataError` if labels don't suit outputs with this shape a row."""


class ClassMetric(Metric):
    """It takes logits and a class for each row, and so is given tokens as rows."""

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        check_classes(labels, max((*output_shape, 2)), type(self).__name__)
