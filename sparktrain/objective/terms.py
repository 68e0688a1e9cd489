"""One term of an objective, on some rows: a total, a count, and the total's gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array, shared_ones
from sparktrain.errors import DataError
from sparktrain.nn.in_batch import InBatchSoftmaxLoss
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Module
from sparktrain.objective.outputs import IGNORED, main_output, no_row_axis, required_main_output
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
    network_inputs: Any = None
    is_collated: bool = False

    @property
    def weight(self) -> float:
        return self.rows if self.weights is None else float(self.weights.sum())

    @property
    def count_of_a_sum(self) -> float:
        """The counts of a step's parts add up to 1, so that a sum is not divided."""
        return self.rows / self.batch_rows if self.batch_rows else 0.0


class Value(NamedTuple):
    """A term's value on some rows."""

    total: float
    count: float  # type: ignore[assignment]
    descend: Callable[[float], None] = lambda factor: None  # adds factor * gradient to the pass
    counts_rows: bool = False  # whether the count is in proportion to the rows' weight


NOTHING = Value(0.0, 0.0)


class Term:
    """The base of terms. Each replica has its own.

    Attributes:
        form: What `infer_form` returned, on whichever worker.
        couples_rows: Whether it must see the whole batch at once.
        has_parameters: Whether the loss reaches parameters other than through the outputs.
        reads_all_outputs: Whether its name need be that of no output.
        prepare: For a loss with tensors of its own. It readies them, and returns their device.
    """

    form: Mapping[str, Any] = {}
    couples_rows = has_parameters = reads_all_outputs = has_label_for_each_row = False
    prepare: Callable[[], Any] | None = None

    @property
    def ignored_label(self) -> int:
        return int(self.form.get("ignored", IGNORED))

    def infer_form(self, given: LossInputs) -> dict[str, Any]:
        """Describe the loss's form as JSON, and leave the loss unchanged."""
        return {}

    def adopt(self, form: Mapping[str, Any]) -> None:
        self.form = form

    def begin_step(self) -> None:
        """Keep what the loss has changed in itself so far."""

    def select(self, outputs: Any) -> Any:
        """Pick the outputs that the loss is given."""
        return outputs

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        """Raise `DataError` if labels don't suit outputs with this shape a row."""

    def value(self, given: LossInputs) -> Value:
        raise NotImplementedError


class TermLoss(Loss):
    """A loss that makes its own term, as those of torch do. Its members are internal."""

    @property
    def state(self) -> Module | None:
        """Holds the loss's own parameters and buffers, if it has any."""
        return None

    @property
    def wrapped(self) -> Any:
        """The user's function or module, if this stands for one."""
        return self

    def for_network(self, network: Module) -> Loss:
        """The loss as a trainer of `network` keeps it."""
        raise NotImplementedError

    def make_term(self, network: Module, state: Any) -> Term:
        """Make a replica's term, given its bound network and its bound copy of `state`."""
        raise NotImplementedError


def unwrap(loss: object) -> Any:
    """Return the loss as its user gave it."""
    return loss.wrapped if isinstance(loss, TermLoss) else loss


class ArrayTerm(Term):
    """An `nn.Loss`, which gives each row's loss and its gradient in numpy."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._is_built_in = self.has_label_for_each_row = type(loss).__module__ == Loss.__module__

    def select(self, outputs: Any) -> Any:
        if self._is_built_in:
            return required_main_output(outputs, self._loss)
        return outputs if (main := main_output(outputs)) is None else main

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        self._loss.check(labels, output_shape)

    def value(self, given: LossInputs) -> Value:
        forward, selected, labels, weights = given[:4]
        if isinstance(selected, np.ndarray):
            losses, gradient = self._loss(selected, labels)
            leaves: list[tuple[Any, ...]] = [(selected, selected, gradient)]
        else:
            selected = self.select(selected)
            outputs = trees.mapped(forward.array, selected)
            losses, gradient = self._loss(outputs, labels)
            arrays, found = dict(trees.named_leaves(outputs)), dict(trees.named_leaves(gradient))
            found = {"": gradient} | found
            leaves = [
                (x, arrays[name], found.get(name)) for name, x in trees.named_leaves(selected)
            ]
        for _, array, own in leaves:
            if np.shape(losses) != array.shape[:1] or np.shape(own) != array.shape:
                raise DataError(
                    f"{self._loss!r} must return one loss per row, and a gradient shaped like the "
                    f"outputs {array.shape}, but returned shapes {np.shape(losses)} and "
                    f"{np.shape(own)}."
                )
        if weights is not None and len(weights) != len(losses):
            raise no_row_axis(len(losses), len(weights))

        def descend(factor: float) -> None:
            for leaf, array, own in leaves:
                if weights is not None:
                    own = own * weights.astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1))
                if array.dtype.kind == "f":
                    forward.add_gradient(leaf, np.multiply(own, factor, dtype=array.dtype))

        count, counts_rows = self._count(labels, weights, len(losses))
        return Value(_or_ones(weights, len(losses)) @ losses, count, descend, counts_rows)

    def _count(self, labels: Any, weights: Array | None, rows: int) -> tuple[float, bool]:
        """What the total is divided by, and whether that is the rows' own weight."""
        if (of_labels := self._loss.denominator_weights(labels)) is not None:
            return _or_ones(weights, rows) @ of_labels, False
        return rows if weights is None else weights.sum(), True


class InBatchTerm(Term):
    """An `InBatchSoftmaxLoss`. A row's weight is that of its query, so it goes into the loss."""

    couples_rows = True

    def __init__(self, loss: InBatchSoftmaxLoss) -> None:
        self._loss = loss

    def value(self, given: LossInputs) -> Value:
        forward, outputs, labels, weights = given[:4]
        losses, gradients = self._loss(trees.mapped(forward.array, outputs), labels, weights)

        def descend(factor: float) -> None:
            for leaf, own in zip(trees.leaves(outputs), trees.leaves(gradients), strict=True):
                forward.add_gradient(leaf, np.multiply(own, factor, dtype=own.dtype))

        return Value(_or_ones(weights, len(losses)) @ losses, given.weight, descend, True)


def _or_ones(weights: Array | None, rows: int) -> Any:
    return shared_ones(rows, _FLOAT64) if weights is None else weights
