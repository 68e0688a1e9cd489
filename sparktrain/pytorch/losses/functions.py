"""A user's function of tensors as a term. The type of its result decides how parts combine.

A pair of a total and a count adds up over the parts of a batch. Any other result may depend on all
of its rows, so the function is then given the whole batch.

The term's *form* is what its first call showed:
    view: What it gets of the outputs: "main" (the logits), "tree" (tensors in tuples and dicts) or
        "live" (objects, which can't be gathered).
    returns: "pair", "sum" (one number, which is a sum over the rows), or anything else.
    by_row: Whether a pair has a total and a count for each row.
    reads_activations: Whether it reads what the forward pass computed besides its outputs.
    means: The outputs that are one number, and a mean over the rows.
    ignored, takes_probabilities: What it passed to torch's own losses.
    changes: Only in models of format 2. For each label, the axes to add at its end and its type.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.objective.outputs import main_output
from sparktrain.objective.terms import EXACT_FORM, NOTHING, LossInputs, Term, Value
from sparktrain.pytorch.losses import weighing
from sparktrain.pytorch.losses.graphs import other_sources, reduction_over_rows
from sparktrain.pytorch.losses.labels import LabelFitter, class_numbers
from sparktrain.pytorch.losses.terms import value_of, weigh_rows
from sparktrain.pytorch.module import is_torch_module


class FunctionTerm(Term):
    """A function or a loss module, of the outputs and the labels."""

    def __init__(
        self, function: Any, has_parameters: bool, prepare: Callable[[], Any] | None = None
    ) -> None:
        self._function, self.has_parameters, self.prepare = function, has_parameters, prepare
        self._seen: dict[str, Any] = {}
        self._rewind: Callable[[], None] | None = None
        self._obstacle: str | None = None  # to giving it other rows than those of one forward pass

    def begin_step(self) -> None:
        self._rewind = None

    def adopt(self, form: Mapping[str, Any]) -> None:
        self.form, self._obstacle = form, None
        if form["view"] == "live":
            self._obstacle = "the network returns an object that is no tensor, tuple or dict"
        elif form.get("reads_activations"):
            self._obstacle = "it reads a tensor that the network computed but didn't return"
        self.couples_rows = form["returns"] != "pair" and not self._obstacle

    def infer_form(self, given: LossInputs) -> dict[str, Any]:
        import torch

        self.form = {"view": _view_of(given.outputs)}
        outputs, labels = self._arguments(given)
        numbers = {name: leaf for name, leaf in trees.named_leaves(outputs) if not leaf.ndim}
        means = [x for x in numbers if reduction_over_rows(numbers[x], given.rows) == "mean"]
        rewind = _save_state(self._function)
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            if self.form["view"] != "live":
                outputs = trees.mapped(torch.clone, weighing.detach(outputs))
            began = (torch.zeros((), requires_grad=True) + 0).grad_fn
            result = self._call(outputs, labels)
        rewind()
        returned: dict[str, Any] = {"returns": _kind_of(result, given.rows)}
        if returned["returns"] == "pair":
            returned["by_row"] = result[0].ndim > 0 and np.ndim(result[1]) > 0
        elif not result.ndim and reduction_over_rows(result, given.rows) == "sum":
            returned["returns"] = "sum"
        if self.form["view"] != "live":
            parameters, returned["reads_activations"] = other_sources(result, outputs, began)
            if parameters and not self.has_parameters:
                _warn_of_untrained(parameters[0])
        return {**self.form, **returned, **self._seen, "means": means}

    def select(self, outputs: Any) -> Any:
        if self.form["view"] != "main":
            return outputs
        others = {x: one for x, one in (trees.members(outputs) or {}).items() if trees.is_leaf(one)}
        return trees.Named(others, logits=main_output(outputs))

    def value(self, given: LossInputs) -> Value:
        outputs, labels = self._arguments(given)
        if self.form["returns"] == "pair":
            return self._pair(given, outputs, labels)
        if self._obstacle and given.rows < given.batch_rows:
            raise ConfigurationError(
                f"The loss needs the whole batch, which can't be gathered: {self._obstacle}. Have "
                f"the network return the tensors that the loss needs. {EXACT_FORM}"
            )
        if given.weights is not None and not given.weights.any():
            return NOTHING
        if self.prepare and given.batch_rows:
            # Each part of a step gives it the whole batch again, and only one call may count.
            self._rewind = self._rewind or _save_state(self._function)
            self._rewind()
        result = self._result(outputs, labels, given.rows)
        if _kind_of(result, given.rows) == "rows":
            losses = result.reshape(given.rows, -1).mean(1)
            return value_of(given, weigh_rows(losses, given.weights).sum(), given.weight, True)
        return self._number(given, result.reshape(()), outputs, labels)

    def _pair(self, given: LossInputs, outputs: Any, labels: Any) -> Value:
        import torch

        if given.weights is None or self.form["by_row"]:
            total, count = self._result(outputs, labels, given.rows)
            counts = weigh_rows(torch.as_tensor(count).double(), given.weights)
            total, count = weigh_rows(total, given.weights).sum(), counts.sum().item()
        else:
            self._require_rows_apart()
            total = count = 0
            for weight, rows in weighing.groups_of(given.weights):
                own_outputs, own_labels = weighing.rows_of((outputs, labels), rows, given.rows)
                own_total, own_count = self._result(own_outputs, own_labels, len(rows))
                total += weight * own_total.sum()
                count += weight * torch.as_tensor(own_count).sum().item()
        return value_of(given, total, count, False) if count else NOTHING

    def _number(self, given: LossInputs, value: Any, outputs: Any, labels: Any) -> Value:
        is_sum = self.form["returns"] == "sum"
        if given.weights is not None and (given.weights != 1).any():
            self._require_rows_apart()
            value, is_sum = weighing.weighted_value(
                self._call_for_number, (outputs, labels), given.weights
            )
        if not value.isfinite() and self._is_mean_of_nothing(outputs, labels):
            return NOTHING
        if is_sum:
            return value_of(given, value, given.count_of_a_sum, given.weights is None)
        count = self._count(given)
        return value_of(given, value * count, count, True)

    def _require_rows_apart(self) -> None:
        if self._obstacle:
            raise ConfigurationError(
                f"weight= can't weigh the rows of this loss: {self._obstacle}. "
                "Have the loss return (total, count) with a value for each row in both."
            )

    def _count(self, given: LossInputs) -> float:
        """Weighs this value against those of other batches. A mean over tokens then stays one."""
        labels = given.labels
        if "ignored" not in self.form or not isinstance(labels, np.ndarray):
            return given.weight
        counted = (labels != self.ignored_label).reshape(len(labels), -1).sum(axis=1)
        return float(counted.sum() if given.weights is None else given.weights @ counted) or 1.0

    def _is_mean_of_nothing(self, outputs: Any, labels: Any) -> bool:
        """A mean over no token is NaN, with a gradient of zero. A divergence has NaN in both."""
        if self.form["view"] == "live":
            return False
        if not all(leaf.isfinite().all() for leaf in trees.leaves(outputs)):
            return False
        value, gradient = weighing.value_and_gradients(
            lambda x: self._call_for_number(x, labels), outputs
        )
        return math.isnan(value) and not any(one.any() for one in gradient)

    def _arguments(self, given: LossInputs) -> tuple[Any, Any]:
        """The outputs and the labels, as tensors."""
        import torch

        outputs, device = self.select(given.outputs), given.forward.device
        if self.form["view"] != "live":
            outputs = trees.mapped(given.forward.tensor, outputs)
        if not self.has_parameters and is_torch_module(self._function) and trees.leaves(outputs):
            self._function.to(device, _dtype(outputs))  # its constants, such as class weights
        labels = [torch.tensor(label, device=device) for label in trees.leaves(given.labels)]
        for at, (axes, kind) in enumerate(self.form.get("changes", ())):
            label = labels[at].unsqueeze(-1) if axes > 0 else labels[at]
            label = label.squeeze(-1) if axes < 0 else label
            label = label.to(_dtype(outputs)) if kind == "float" else label
            labels[at] = class_numbers(label) if kind == "long" else label
        return outputs, trees.with_leaves(given.labels, labels)

    def _call_for_number(self, outputs: Any, labels: Any) -> Any:
        return self._call(outputs, labels).reshape(())

    def _result(self, outputs: Any, labels: Any, rows: int) -> Any:
        result = self._call(outputs, labels)
        if (_kind_of(result, rows) == "pair") != (self.form["returns"] == "pair"):
            raise DataError(
                "The loss returned a pair for one batch and a tensor for another. Have it return "
                "the same kind of result every time."
            )
        return result

    def _call(self, outputs: Any, labels: Any) -> Any:
        leaves, dtype, function = trees.leaves(outputs), _dtype(outputs), self._function
        if self.form["view"] == "main":
            leaves.append(outputs := _logits_with_members(outputs))
        fitter = LabelFitter(leaves, labels, dtype, opaque=self.form["view"] == "live")
        self._seen = fitter.seen
        if labels is None and not _takes_two(function):
            return fitter.call(function, outputs)
        return fitter.call(function, outputs, labels)


def _kind_of(result: Any, rows: int) -> str:
    import torch

    match result:
        case (torch.Tensor(), Real() | np.ndarray() | torch.Tensor(requires_grad=False)):
            return "pair"
        case torch.Tensor() if result.shape[:1] == (rows,):
            return "rows"
        case torch.Tensor() if result.numel() == 1:
            return "number"
    what = f"shape {tuple(result.shape)}" if trees.is_leaf(result) else type(result).__name__
    raise DataError(
        "The loss must give one loss per row, a pair of a total and a count, or one number for the "
        f"batch, but it gave {what}."
    )


def _view_of(outputs: Any) -> str:
    import torch

    def is_tree(value: Any) -> bool:
        if trees.is_leaf(value) or isinstance(value, int | float | None):
            return True
        return (members := trees.members(value)) is not None and all(map(is_tree, members.values()))

    if isinstance(outputs, torch.distributions.Distribution):
        return "live"
    if trees.is_leaf(getattr(outputs, "logits", None)):
        return "main"
    return "tree" if is_tree(outputs) else "live"


def _logits_with_members(members: Any) -> Any:
    """Code for plain PyTorch reads `out.logits`, so the tensor has its object's attributes."""
    logits = members.logits.view_as(members.logits)
    vars(logits).update({x: one for x, one in members.items() if not hasattr(logits, str(x))})
    return logits


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None, None)
    except TypeError:
        return False
    return True


def _dtype(outputs: Any) -> Any:
    import torch

    floats = (leaf.dtype for leaf in trees.leaves(outputs) if leaf.is_floating_point())
    return next(floats, torch.get_default_dtype())


def _save_state(function: Any) -> Callable[[], None]:
    """Return a function that restores the buffers and attributes which a module has now."""
    import torch

    layers = function.modules() if is_torch_module(function) else ()
    layers = (one for one in layers if not isinstance(one, torch.jit.ScriptModule))
    places = [(place, dict(place)) for one in layers for place in (vars(one), one._buffers)]
    tensors = (x for _, held in places for x in held.values() if torch.is_tensor(x))
    values = [(one, one.clone()) for one in tensors if _may_be_written(one)]

    def rewind() -> None:
        for place, held in places:
            place.clear()
            place.update(held)
        for tensor, value in values:
            tensor.data.copy_(value)

    return rewind


def _may_be_written(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and tensor.is_leaf and tensor.is_contiguous()


def _warn_of_untrained(parameter: Any) -> None:
    warnings.warn(
        f"The loss uses a parameter of shape {tuple(parameter.shape)} that belongs neither to the "
        "network nor to a loss module, so it is not trained. Make the loss a torch.nn.Module that "
        "holds it.",
        stacklevel=1,
    )
