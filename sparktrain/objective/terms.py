"""One term of an objective, on some rows: a total, a count, and the total's gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array, shared_ones
from sparktrain.errors import DataError
from sparktrain.nn.in_batch import InBatchSoftmaxLoss
from sparktrain.nn.losses import Loss
from sparktrain.objective.outputs import IGNORED, main_output, required_main_output
from sparktrain.objective.passes import ForwardPass

_FLOAT64 = np.dtype(np.float64)
EXACT_FORM = (
    "If the loss adds up over rows, have it return (total, count), which needs no gathering."
)


class LossInputs(NamedTuple):
    """Some rows, as one term sees them."""

    forward: ForwardPass
    outputs: Any  # those of `forward` that the term is for
    labels: Any
    weights: Array | None
    rows: int
    batch_rows: int  # of the step's whole batch, or 0 outside training
    inputs: Any = None
    is_collated: bool = False

    @property
    def weight(self) -> float:
        return self.rows if self.weights is None else float(self.weights.sum())

    @property
    def count_of_a_sum(self) -> float:
        """The counts of a step's parts add up to 1, so that a sum is not divided."""
        return self.rows / self.batch_rows if self.batch_rows else 0.0


@dataclass(slots=True)
class Part:
    """A term's value on some rows."""

    total: float
    count: float
    descend: Callable[[float], None]  # adds that multiple of the total's gradient to the pass
    counts_rows: bool = True  # whether the count is in proportion to the rows' weight


NOTHING = Part(0.0, 0.0, lambda factor: None, counts_rows=False)


class Term:
    """The base of terms. Each replica has its own.

    Attributes:
        form: What `infer_signature` returned, on whichever worker.
        has_parameters: Whether the loss reaches parameters other than through the outputs.
        reads_all_outputs: Whether its name need be that of no output.
    """

    form: Mapping[str, Any] = {}
    has_parameters = False
    reads_all_outputs = False
    has_label_for_each_row = False

    @property
    def couples_rows(self) -> bool:
        """Whether it must see the whole batch at once."""
        return False

    @property
    def ignored_label(self) -> int:
        return int(self.form.get("ignored", IGNORED))

    def infer_signature(self, judged: LossInputs) -> dict[str, Any]:
        """The loss's form, as JSON. It changes nothing."""
        return {}

    def begin_step(self) -> None:
        """What the loss has changed in itself so far is to stay."""

    def viewed(self, outputs: Any) -> Any:
        """Those of its outputs that the loss is given."""
        return outputs

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        """Raise `DataError` if labels don't suit outputs with this shape a row."""

    def part(self, judged: LossInputs) -> Part:
        raise NotImplementedError


class ArrayTerm(Term):
    """An `nn.Loss`, which gives each row's loss and its gradient in numpy."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._is_built_in = type(loss).__module__ == Loss.__module__
        self.has_label_for_each_row = self._is_built_in

    def viewed(self, outputs: Any) -> Any:
        if self._is_built_in:
            return required_main_output(outputs, self._loss)
        return outputs if (main := main_output(outputs)) is None else main

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        self._loss.check(labels, output_shape)

    def part(self, judged: LossInputs) -> Part:
        forward, viewed, labels, weights = judged[:4]
        if isinstance(viewed, np.ndarray):
            leaves, outputs = [viewed], viewed
        else:
            viewed = self.viewed(viewed)
            leaves, outputs = trees.leaves(viewed), trees.mapped(forward.array, viewed)
        losses, gradient = self._loss(outputs, labels)
        pairs = self._paired(outputs, losses, gradient)
        if weights is not None and len(weights) != len(losses):
            raise no_row_axis(len(losses), len(weights))

        def descend(factor: float) -> None:
            for leaf, (array, own) in zip(leaves, pairs, strict=True):
                if weights is not None:
                    own = own * weights.astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1))
                if array.dtype.kind == "f":
                    forward.add_gradient(leaf, np.multiply(own, factor, dtype=array.dtype))

        count, counts_rows = self._count(labels, weights, len(losses))
        return Part(_or_ones(weights, len(losses)) @ losses, count, descend, counts_rows)

    def _count(self, labels: Any, weights: Array | None, rows: int) -> tuple[float, bool]:
        """What the total is divided by, and whether that is the rows' own weight."""
        if (shares := self._loss._row_weights(labels)) is not None:
            return _or_ones(weights, rows) @ shares, False
        return rows if weights is None else weights.sum(), True

    def _paired(self, outputs: Any, losses: Any, gradient: Any) -> list[tuple[Array, Any]]:
        """Each output, with its gradient."""
        if isinstance(outputs, np.ndarray):
            pairs = [(outputs, gradient)]
        else:
            found = dict(trees.named_leaves(gradient))
            pairs = [(x, found.get(name)) for name, x in trees.named_leaves(outputs)]
        for array, own in pairs:
            if np.shape(losses) != array.shape[:1] or np.shape(own) != array.shape:
                raise DataError(
                    f"{self._loss!r} must return one loss per row, and a gradient shaped like the "
                    f"outputs {array.shape}, but returned shapes {np.shape(losses)} and "
                    f"{np.shape(own)}."
                )
        return pairs


class InBatchTerm(Term):
    """An `InBatchSoftmaxLoss`. A row's weight is that of its query, so it goes into the loss."""

    def __init__(self, loss: InBatchSoftmaxLoss) -> None:
        self._loss = loss

    @property
    def couples_rows(self) -> bool:
        return True

    def part(self, judged: LossInputs) -> Part:
        forward, outputs, labels, weights = judged[:4]
        losses, gradients = self._loss(trees.mapped(forward.array, outputs), labels, weights)

        def descend(factor: float) -> None:
            for leaf, own in zip(trees.leaves(outputs), trees.leaves(gradients), strict=True):
                forward.add_gradient(leaf, np.multiply(own, factor, dtype=own.dtype))

        return Part(_or_ones(weights, len(losses)) @ losses, judged.weight, descend)


def array_term(loss: Loss) -> Term:
    return InBatchTerm(loss) if isinstance(loss, InBatchSoftmaxLoss) else ArrayTerm(loss)


def no_row_axis(length: int, rows: int) -> DataError:
    return DataError(
        f"weight= gives each of {rows} rows a weight, but the outputs' first axis has length "
        f"{length}. Keep the rows on that axis, or weigh them in the loss."
    )


def _or_ones(weights: Array | None, rows: int) -> Any:
    return shared_ones(rows, _FLOAT64) if weights is None else weights
