"""What a fit minimizes and measures, as totals that add up over batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sparktrain.metrics.metric import Metric
from sparktrain.nn.in_batch import InBatchSoftmaxLoss
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Module
from sparktrain.objective.terms import TermLoss
from sparktrain.objective.totals import Totals

Losses: TypeAlias = Loss | Mapping[str, Loss]
Metrics: TypeAlias = Sequence[Metric] | Mapping[str, Sequence[Metric]]

LOSS, WEIGHT, FIRST_TERM = range(3)  # places in the losses' totals


class SplitBatchError(Exception):
    """The objective needs the whole batch, of which this worker knows only a part."""


@dataclass(frozen=True, kw_only=True)
class OutputSignature:
    """What a fit learns from its first batch, since a network is never run on a made-up one.

    Models and checkpoints store it under the names of its fields.

    Attributes:
        shapes: Of each output in that batch, by its name. A lone output has the name "".
        probabilities: The outputs that are no logits, each with "sigmoid" or "softmax".
        class_axis: Where outputs for tokens have their classes, if their shape doesn't tell.
        forms: For each term, what its loss is given and what it returns.
        judged_shapes: For each term and then each group of metrics, the shape of a row's outputs.
        metric_sizes: Only `storage.migrations` reads it.
    """

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    probabilities: Mapping[str, str] = field(default_factory=dict)
    class_axis: int | None = None
    forms: Sequence[Mapping[str, Any]] = ()
    judged_shapes: Sequence[Sequence[int] | None] = ()
    metric_sizes: Sequence[int] = ()


class Objective:
    """The weighted sum of one or more *terms*, each the total of a loss over a count.

    The totals are the loss and its weight, then each term's total and count if they have names,
    and then each metric's own.

    Attributes:
        losses: By the name of their output and label. A lone loss has the name "".
        metrics: Likewise.
    """

    def __init__(
        self, loss: Losses, metrics: Metrics = (), weights: Mapping[str, float] | None = None
    ) -> None:
        self.has_terms = isinstance(loss, Mapping)
        self.losses = dict(loss) if isinstance(loss, Mapping) else {"": loss}
        self.weights = [(weights or {}).get(name, 1.0) for name in self.losses]
        groups = metrics if isinstance(metrics, Mapping) else {"": metrics}
        self.metrics = {name: group for name, group in groups.items() if group}

    @property
    def all_metrics(self) -> list[Metric]:
        return [metric for group in self.metrics.values() for metric in group]

    @property
    def metric_names(self) -> list[str]:
        named = ((name, metric) for name, group in self.metrics.items() for metric in group)
        return [f"{name}_{metric.name}" if name else metric.name for name, metric in named]

    @property
    def names(self) -> list[str]:
        """The keys that the objective has in the history."""
        return ["loss", *(f"{name}_loss" for name in self.losses if name), *self.metric_names]

    def attach_to(self, network: Module) -> Module:
        """Return `network`, joined with any parameters that the losses have of their own."""
        named = self.losses.items()
        states = {name: x.state for name, x in named if isinstance(x, TermLoss) and x.state}
        return NetworkAndLosses(network, states) if states else network

    def couples_rows(self, signature: OutputSignature | None) -> bool:
        """Whether a loss is given the outputs of many forward passes at once."""
        forms = signature.forms if signature else ()
        gathers = (form.get("returns", "pair") != "pair" for form in forms)
        return any(gathers) or any(isinstance(x, InBatchSoftmaxLoss) for x in self.losses.values())

    def zeros(self) -> Totals:
        return Totals(np.zeros(FIRST_TERM + 2 * len(self.losses) * self.has_terms))

    def results(self, totals: Totals) -> dict[str, float]:
        losses = totals.losses
        if self.has_terms:
            terms = [_mean(*pair) for pair in losses[FIRST_TERM:].reshape(-1, 2)]
            weighted = float(np.nansum(np.multiply(self.weights, terms)))
            values = [weighted if np.isfinite(losses).all() else math.nan, *terms]
        else:
            values = [_mean(losses[LOSS], losses[WEIGHT])]
        with np.errstate(invalid="ignore", divide="ignore"):
            measured = zip(self.all_metrics, totals.metrics, strict=False)  # none without rows
            values += [float(metric.result(own)) for metric, own in measured]
        return dict.fromkeys(self.names, math.nan) | dict(zip(self.names, values, strict=False))


class NetworkAndLosses(Module):
    """Gives the losses' own parameters names beside the network's, which begin with "loss"."""

    def __init__(self, network: Module, states: Mapping[str, Module]) -> None:
        self.network, self.states = network, dict(states)

    def backward(self, grad: Any) -> None:
        self.network.backward(grad)
        for state in self.states.values():
            state.backward(None)

    def named_modules(self, prefix: str = "") -> Any:
        yield from self.network.named_modules(prefix)
        for name, state in self.states.items():
            yield from state.named_modules(f"loss.{name}" if name else "loss")

    def mark_as_first(self) -> None:
        self.network.mark_as_first()

    def plan_steps(self) -> None:
        self.network.plan_steps()


def _mean(total: float, count: float) -> float:
    """Outside training, a loss that is a sum has a total but no count."""
    return float(total / count) if count else float(total) or math.nan
