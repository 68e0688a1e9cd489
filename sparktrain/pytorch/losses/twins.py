"""The built-in losses in torch, so that a torch module's outputs need not pass through numpy."""

from __future__ import annotations

from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.nn import losses
from sparktrain.nn.labels import class_numbers
from sparktrain.objective.passes import TorchPass
from sparktrain.objective.terms import ArrayTerm, LossInputs, Part
from sparktrain.pytorch.losses.functions import by_row, part_of

HAVE_TWINS = (
    losses.BCEWithLogitsLoss,
    losses.CrossEntropyLoss,
    losses.HuberLoss,
    losses.L1Loss,
    losses.MSELoss,
)


class TwinTerm(ArrayTerm):
    """One of `HAVE_TWINS`. It checks labels and counts rows as the loss itself does."""

    def part(self, judged: LossInputs) -> Part:
        if not isinstance(judged.forward, TorchPass):
            return super().part(judged)
        outputs = judged.forward.tensor(self.viewed(judged.outputs))
        each = _by_row(self._loss, outputs, judged.labels)
        total = by_row(each, judged.weights).sum()
        count, counts_rows = self._count(judged.labels, judged.weights, len(each))
        return part_of(judged, total, count, counts_rows=counts_rows)


def _by_row(loss: Any, outputs: Any, labels: Array) -> Any:
    import torch
    from torch.nn import functional

    def setting(name: str) -> Any:
        values = getattr(loss, name)
        return None if values is None else outputs.new_tensor(values)

    if isinstance(loss, losses.CrossEntropyLoss):
        classes = torch.tensor(class_numbers(labels), device=outputs.device)
        return functional.cross_entropy(
            outputs,
            classes,
            setting("weight"),
            reduction="none",
            label_smoothing=loss.label_smoothing,
        )
    wanted = outputs.new_tensor(labels).reshape(outputs.shape)
    if isinstance(loss, losses.BCEWithLogitsLoss):
        each = functional.binary_cross_entropy_with_logits(
            outputs, wanted, setting("weight"), reduction="none", pos_weight=setting("pos_weight")
        )
    elif isinstance(loss, losses.HuberLoss):
        each = functional.huber_loss(outputs, wanted, reduction="none", delta=loss.delta)
    elif isinstance(loss, losses.L1Loss):
        each = (outputs - wanted).abs()
    else:
        each = (outputs - wanted).square()
    return each.reshape(len(each), -1).mean(1)
