"""The terms whose reduction is known, so that their values on a batch's parts add up exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain import nn
from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.losses import check_classes, check_targets, class_numbers
from sparktrain.objective.outputs import IGNORED, class_axis, no_row_axis, required_main_output
from sparktrain.objective.terms import NOTHING, ArrayTerm, LossInputs, Term, Value


class StandardTerm(Term):
    """One of torch's own losses."""

    has_label_for_each_row = True

    def __init__(self, function: Any) -> None:
        self._function, self._reduction = function, function.reduction
        self._name, self._counts_labels = type(function).__name__, counts_labels(function)
        self._has_buffers = bool(list(function.buffers()))
        function.reduction = "none"

    def infer_form(self, given: LossInputs) -> dict[str, Any]:
        if self._counts_labels:
            return {"ignored": self._function.ignore_index, "usual_class_axis": 1}
        return {"takes_probabilities": self._name == "BCELoss"}

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        if not self._counts_labels:
            if "Multi" not in self._name:
                check_targets(labels, output_shape, self._name)
        elif output_shape and labels.shape[1:] != output_shape:
            classes = output_shape[0 if self._class_axis(output_shape, labels) == 1 else -1]
            check_classes(labels[labels != self.ignored_label], classes, self._name)

    def value(self, given: LossInputs) -> Value:
        import torch

        function, labels, weights = self._function, given.labels, given.weights
        outputs = given.forward.tensor(required_main_output(given.outputs, self._name))
        if self._counts_labels and outputs.ndim > 2 and labels.shape != outputs.shape:
            outputs = outputs.movedim(self._class_axis(outputs.shape[1:], labels), 1)
        wanted = convert_labels(function, outputs, torch.tensor(labels, device=outputs.device))
        if self._has_buffers:
            function.to(outputs.device, outputs.dtype)
        losses = function(outputs, wanted)

        total = weigh_rows(losses, weights).sum()
        if self._reduction == "sum":
            return value_of(given, total, given.count_of_a_sum, weights is None)
        if self._reduction == "mean" and self._counts_labels and not wanted.is_floating_point():
            counts = label_weights(function, labels).sum(axis=1)
            count = counts.sum() if weights is None else weights @ counts
            return value_of(given, total, count, bool((counts == 1).all()))
        rows = len(losses) if weights is None else given.weight
        each = 1 if self._reduction == "batchmean" else losses[0].numel()
        # `collate` may pad each part to a length of its own.
        return value_of(given, total, rows * each, each == 1 or not given.is_collated)

    def _class_axis(self, output_shape: tuple[int, ...], labels: Any) -> int:
        return class_axis(output_shape, labels.shape[1:]) or self.form.get("class_axis") or 1


class BuiltInTerm(ArrayTerm):
    """A built-in loss, computed in torch. It checks labels and counts rows as the loss does."""

    LOSSES = nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, nn.HuberLoss, nn.L1Loss, nn.MSELoss

    def value(self, given: LossInputs) -> Value:
        losses = self._losses(given.forward.tensor(self.select(given.outputs)), given.labels)
        total = weigh_rows(losses, given.weights).sum()
        return value_of(given, total, *self._count(given.labels, given.weights, len(losses)))

    def _losses(self, outputs: Any, labels: Array) -> Any:
        import torch
        from torch.nn import functional as F

        def tensor(values: Array | None) -> Any:
            return None if values is None else outputs.new_tensor(values)

        if isinstance(loss := self._loss, nn.CrossEntropyLoss):
            classes = torch.tensor(class_numbers(labels), device=outputs.device)
            options = {"weight": tensor(loss.weight), "label_smoothing": loss.label_smoothing}
            return F.cross_entropy(outputs, classes, reduction="none", **options)
        wanted = outputs.new_tensor(labels).reshape(outputs.shape)
        if isinstance(loss, nn.BCEWithLogitsLoss):
            options = {"weight": tensor(loss.weight), "pos_weight": tensor(loss.pos_weight)}
            each = F.binary_cross_entropy_with_logits(outputs, wanted, reduction="none", **options)
        elif isinstance(loss, nn.HuberLoss):
            each = F.huber_loss(outputs, wanted, reduction="none", delta=loss.delta)
        else:
            errors = outputs - wanted
            each = errors.abs() if isinstance(loss, nn.L1Loss) else errors.square()
        return each.reshape(len(each), -1).mean(1)


class ModelTerm(Term):
    """The mean loss that the module returned, times its count."""

    reads_all_outputs = True

    def __init__(self, count: Callable[[Any], Any] | None) -> None:
        self._count = count

    def value(self, given: LossInputs) -> Value:
        import torch

        loss, weights = given.forward.tensor(_loss_among(given.outputs)), given.weights
        if loss.numel() != 1 and self._count is None:
            total = weigh_rows(loss, weights).reshape(len(loss), -1).mean(1).sum()
            return value_of(given, total, len(loss) if weights is None else given.weight, True)
        if loss.numel() != 1:
            raise DataError("With count=, the module must return its mean loss, as one number.")
        if weights is not None and len(np.unique(weights)) > 1:
            raise ConfigurationError(
                "The module returns a mean, in which weight= can't weigh the rows. Have it return "
                "one loss per row."
            )
        if self._count:
            count = float(self._count(trees.mapped(torch.tensor, given.network_inputs)))
        else:
            count = given.rows
            _refuse_ignored_labels(given.network_inputs)
        count *= given.weight / given.rows
        if not count:  # the mean of nothing is NaN
            return NOTHING
        return value_of(given, loss.reshape(()) * count, count, not self._count)


def value_of(given: LossInputs, total: Any, count: float, counts_rows: bool) -> Value:
    """Make a `Value` of a total that is a tensor."""

    def descend(factor: float) -> None:
        if total.requires_grad:
            given.forward.scalars.append(total * factor)

    return Value(total.item(), float(count), descend, counts_rows)


def weigh_rows(losses: Any, weights: Array | None) -> Any:
    """Multiply each row's losses by its weight."""
    if weights is None:
        return losses
    if len(losses) != len(weights):
        raise no_row_axis(len(losses), len(weights))
    return losses * losses.new_tensor(weights).reshape(-1, *[1] * (losses.ndim - 1))


def is_torchs_own(function: Any) -> bool:
    return type(function).__module__ == "torch.nn.modules.loss"


def counts_labels(function: Any) -> bool:
    """Whether its mean is over the weights of the classes that are not ignored."""
    return is_torchs_own(function) and type(function).__name__ in ("CrossEntropyLoss", "NLLLoss")


def label_weights(function: Any, labels: Array) -> Array:
    """By row, what each label adds to the denominator of a loss that `counts_labels`."""
    classes = labels.astype(np.int64).reshape(len(labels), -1)
    weights = (classes != function.ignore_index).astype(np.float64)
    if function.weight is not None:
        weights *= function.weight.numpy(force=True)[np.where(weights, classes, 0)]
    return weights


def convert_labels(function: Any, outputs: Any, labels: Any) -> Any:
    """Give the labels the type and the shape that one of torch's own losses wants."""
    alike, name = labels.numel() == outputs.numel(), type(function).__name__
    if name == "MultiLabelMarginLoss":
        return labels.long()
    if name == "MultiMarginLoss" or (counts_labels(function) and not alike):
        return (labels.squeeze(-1) if labels.ndim == outputs.ndim else labels).long()
    return labels.to(outputs.dtype).reshape(outputs.shape) if alike else labels


def _loss_among(outputs: Any) -> Any:
    members = trees.members(outputs) or {}
    loss = getattr(outputs, "loss", members.get("loss", members.get(0, outputs)))
    if not trees.is_leaf(loss):
        raise DataError(
            "ModelLoss needs a module that returns its loss, or something with `loss`, but it "
            f"returned {list(members) or type(outputs).__name__}. A Hugging Face model gives one "
            'only if its inputs have "labels".'
        )
    return loss


def _refuse_ignored_labels(inputs: Any) -> None:
    if isinstance(inputs, dict) and "labels" in inputs and (inputs["labels"] == IGNORED).any():
        raise ConfigurationError(
            "The labels hold -100, so the module's loss is no mean over rows, which ModelLoss() "
            "takes it for. Give it a count= of the labels that the mean is over, such as "
            'lambda inputs: (inputs["labels"] != -100).sum().'
        )
