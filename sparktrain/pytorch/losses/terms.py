"""The terms of an objective that torch computes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.labels import check_classes, check_targets
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Module
from sparktrain.objective.outputs import IGNORED, class_axis, required_main_output
from sparktrain.objective.terms import NOTHING, LossInputs, Part, Term
from sparktrain.pytorch import links
from sparktrain.pytorch.losses.functions import FunctionTerm, by_row, part_of
from sparktrain.pytorch.losses.loss import (
    ModelLoss,
    TorchLoss,
    copy_of,
    counts_labels,
    fitted_labels,
    is_torchs_own,
    label_shares,
)
from sparktrain.pytorch.losses.twins import HAVE_TWINS, TwinTerm
from sparktrain.pytorch.module import TorchModule, is_torch_module


def torch_term(loss: Loss, network: Module, state: Any) -> Term | None:
    """For a bound network, and the bound `state` of a loss module that has any."""
    if type(loss) in HAVE_TWINS and isinstance(network, TorchModule):
        return TwinTerm(loss)
    if isinstance(loss, ModelLoss):
        return _ModelTerm(loss)
    if not isinstance(loss, TorchLoss) or type(loss).__call__ is not TorchLoss.__call__:
        return None
    if state:
        return FunctionTerm(state.bound.module, has_parameters=True, has_state=True)
    if loss._linked:
        return FunctionTerm(links.loads(loss._linked, network), has_parameters=True)
    function = copy_of(loss._function) if is_torch_module(loss._function) else loss._function
    return _StandardTerm(function) if is_torchs_own(function) else FunctionTerm(function)


class _StandardTerm(Term):
    """One of torch's own losses. Its reduction is known, so its parts add up exactly."""

    has_label_for_each_row = True

    def __init__(self, function: Any) -> None:
        self._function, self._reduction = function, function.reduction
        self._name = type(function).__name__
        function.reduction = "none"

    def infer_signature(self, judged: LossInputs) -> dict[str, Any]:
        if counts_labels(self._function):
            return {"ignored": self._function.ignore_index, "usual_class_axis": 1}
        return {"takes_probabilities": self._name == "BCELoss"}

    def viewed(self, outputs: Any) -> Any:
        return required_main_output(outputs, self._name)

    def check(self, labels: Any, output_shape: tuple[int, ...]) -> None:
        if not counts_labels(self._function):
            if "Multi" not in self._name:
                check_targets(labels, output_shape, self._name)
        elif output_shape and labels.shape[1:] != output_shape:
            classes = output_shape[0 if self._class_axis(output_shape, labels) == 1 else -1]
            check_classes(labels[labels != self.ignored_label], classes, self._name)

    def part(self, judged: LossInputs) -> Part:
        import torch

        function, labels = self._function, judged.labels
        outputs = judged.forward.tensor(self.viewed(judged.outputs))
        if counts_labels(function) and outputs.ndim > 2 and labels.shape != outputs.shape:
            outputs = outputs.movedim(self._class_axis(outputs.shape[1:], labels), 1)
        wanted = fitted_labels(function, outputs, torch.tensor(labels, device=outputs.device))
        if function._buffers:
            function.to(outputs.device, outputs.dtype)
        losses = function(outputs, wanted)

        total = by_row(losses, judged.weights).sum()
        if self._reduction == "sum":
            return part_of(judged, total, judged.count_of_a_sum, counts_rows=judged.weights is None)
        if self._reduction == "mean" and counts_labels(function) and not wanted.is_floating_point():
            shares = label_shares(function, labels).reshape(len(labels), -1).sum(axis=1)
            count = shares.sum() if judged.weights is None else judged.weights @ shares
            return part_of(judged, total, count, counts_rows=bool((shares == 1).all()))
        rows = len(losses) if judged.weights is None else judged.weight
        each = 1 if self._reduction == "batchmean" else losses[0].numel()
        # `collate` may pad each part to a length of its own.
        return part_of(judged, total, rows * each, counts_rows=each == 1 or not judged.is_collated)

    def _class_axis(self, output_shape: tuple[int, ...], labels: Any) -> int:
        return class_axis(output_shape, labels.shape[1:]) or self.form.get("class_axis") or 1


class _ModelTerm(Term):
    """The mean loss that the module returned, times its count."""

    reads_all_outputs = True

    def __init__(self, loss: ModelLoss) -> None:
        self._count = loss.count

    def part(self, judged: LossInputs) -> Part:
        import torch

        loss = judged.forward.tensor(_loss_among(judged.outputs))
        if loss.numel() != 1 and self._count is None:
            losses = by_row(loss, judged.weights).reshape(len(loss), -1).mean(1)
            return part_of(
                judged, losses.sum(), len(loss) if judged.weights is None else judged.weight
            )
        if loss.numel() != 1:
            raise DataError("With count=, the module must return its mean loss, as one number.")
        if judged.weights is not None and len(np.unique(judged.weights)) > 1:
            raise ConfigurationError(
                "The module returns a mean, in which weight= can't weigh the rows. Have it return "
                "one loss per row."
            )
        if self._count:
            count = float(self._count(trees.mapped(torch.tensor, judged.inputs)))
        else:
            count = judged.rows
            _refuse_ignored_labels(judged.inputs)
        count *= judged.weight / judged.rows
        if not count:  # the mean of nothing is NaN
            return NOTHING
        return part_of(judged, loss.reshape(()) * count, count, counts_rows=not self._count)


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
