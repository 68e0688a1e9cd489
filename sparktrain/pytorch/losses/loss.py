"""Losses in torch, as a user names them. Each makes the term that a replica evaluates."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance
from sparktrain._util.user_code import instructions, users_methods
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.losses import Loss, check_classes
from sparktrain.nn.module import Module
from sparktrain.objective.objective import Losses
from sparktrain.objective.terms import ArrayTerm, Term, TermLoss
from sparktrain.pytorch import links
from sparktrain.pytorch.losses.functions import FunctionTerm
from sparktrain.pytorch.losses.terms import (
    ModelTerm,
    StandardTerm,
    convert_labels,
    counts_labels,
    is_torchs_own,
    label_weights,
)
from sparktrain.pytorch.module import TorchModule, is_torch_module
from sparktrain.pytorch.template import Template

_CLASSES_OF_FUNCTIONS = {
    "binary_cross_entropy": "BCELoss",
    "binary_cross_entropy_with_logits": "BCEWithLogitsLoss",
    "cross_entropy": "CrossEntropyLoss",
    "huber_loss": "HuberLoss",
    "l1_loss": "L1Loss",
    "mse_loss": "MSELoss",
    "nll_loss": "NLLLoss",
    "smooth_l1_loss": "SmoothL1Loss",
}


class TorchLoss(TermLoss):
    """A loss of torch, or any function of tensors. `Trainer` wraps one in this by itself.

    A function takes the outputs and the labels. It returns one loss per row, a pair of a total
    and a count, or one number for the whole batch. A module's own parameters are trained.
    """

    _linked: links.Linked | None = None  # in place of a function that uses the network itself
    _state: TorchModule | None = None  # in place of a module that has state
    _shown: str  # the function as it was given, once `_linked` or `_state` has taken its place

    def __init__(self, function: Any) -> None:
        import torch

        if not callable(function):
            raise ConfigurationError(f"TorchLoss needs a function or a module, not {function!r}.")
        name = getattr(function, "__name__", "")
        if name in _CLASSES_OF_FUNCTIONS and function is getattr(torch.nn.functional, name):
            function = getattr(torch.nn, _CLASSES_OF_FUNCTIONS[name])()
        self._function = function

    def __repr__(self) -> str:
        return self._shown if self._linked or self._state else super().__repr__()

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """Serve a user's loss that builds on this one. A "sum" is one within each row."""
        import torch

        function, given = self._function, torch.tensor(outputs, requires_grad=True)
        if reduction := getattr(function, "reduction", None):
            function = _copy_of(function)
            function.reduction = "none"
        if is_torch_module(function):
            function.to("cpu", given.dtype)
        wanted = torch.tensor(labels)
        wanted = convert_labels(function, given, wanted) if is_torchs_own(function) else wanted
        with torch.enable_grad():
            losses = function(given, wanted)
            if losses.ndim and len(losses) != len(given):
                raise DataError(f"{function!r} must give one loss per row, or their mean.")
            losses = losses.reshape(len(given), -1) if losses.ndim else losses.expand(len(given), 1)
            losses = losses.sum(1) if reduction in ("sum", "batchmean") else losses.mean(1)
            losses.sum().backward()
        return losses.detach().numpy(), np.asarray(given.grad)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if counts_labels(self._function) and labels.ndim == 1 and output_shape:
            kept = labels[labels != self._function.ignore_index]
            check_classes(kept, output_shape[0], type(self._function).__name__)

    def denominator_weights(self, labels: Array) -> Array | None:
        function = self._function
        probabilities = labels.ndim > 1 and labels.dtype.kind == "f"
        if not counts_labels(function) or function.reduction != "mean" or probabilities:
            return None
        return np.asarray(label_weights(function, labels).mean(axis=1))

    @property
    def state(self) -> TorchModule | None:
        return self._state

    @property
    def wrapped(self) -> Any:
        return self if self._function is None else self._function

    def function_for(self, network: Module) -> Any:
        """The user's function, in which any reference to their network leads to `network`."""
        return links.loads(self._linked, network) if self._linked else self._function

    def make_term(self, network: Module, state: Any) -> Term:
        if type(self).__call__ is not TorchLoss.__call__:
            return ArrayTerm(self)
        if state:
            return FunctionTerm(state.bound.module, True, state.prepare)
        if self._linked:
            return FunctionTerm(self.function_for(network), True)
        function = _copy_of(self._function) if is_torch_module(self._function) else self._function
        return StandardTerm(function) if is_torchs_own(function) else FunctionTerm(function, False)

    def for_network(self, network: Module) -> Loss:
        if self._linked or self._state or type(self).__call__ is not TorchLoss.__call__:
            return self
        function, linked = self._function, links.dumps(self._function, network)
        trains = is_torch_module(function) and links.own_parameters(function, network)
        if trains and linked:
            raise ConfigurationError(
                "The loss has parameters of its own, and holds the network's too. Move its own "
                "into the network, or have the network return what the loss needs."
            )
        if not (trains or linked or _may_change(function)):
            return self
        device = network.device if isinstance(network, TorchModule) else "auto"
        state = None if linked else TorchModule(function, device=device)
        return copy.copy(self)._hold_as(linked, state)

    def _hold_as(self, linked: links.Linked | None, state: TorchModule | None) -> TorchLoss:
        """Put one of these in the place of the function."""
        self._shown, self._linked, self._state = repr(self), linked, state
        self._function, self._arguments = None, ((state or linked,), {})
        return self


class ModelLoss(TermLoss):
    """The loss that a torch module computes itself: it returns it, or something with `loss`.

    Args:
        count: A function of the inputs, as tensors, that gives the number which the module's
            loss is a mean over, such as the tokens that count. By default, that of the rows.
    """

    def __init__(self, count: Callable[[Any], Any] | None = None) -> None:
        if count is not None and not callable(count):
            raise ConfigurationError(f"count must be a function of the inputs, not {count!r}.")
        self.count = count

    def for_network(self, network: Module) -> Loss:
        if not isinstance(network, TorchModule):
            raise ConfigurationError("ModelLoss needs a torch module that computes its own loss.")
        return self

    def make_term(self, network: Module, state: Any) -> Term:
        return ModelTerm(self.count)


def checked_loss(loss: Any, network: Module) -> Losses:
    """The `loss` of a trainer, with torch's losses and plain functions wrapped in `TorchLoss`."""
    if not isinstance(loss, Mapping):
        return _one_loss(loss, network)
    if not (loss and all(isinstance(name, str) and name for name in loss)):
        raise ConfigurationError(f"loss must map outputs' names to losses, not {loss!r}.")
    return {name: _one_loss(one, network) for name, one in loss.items()}


def _one_loss(loss: Any, network: Module) -> Loss:
    is_function = callable(loss) and not isinstance(loss, Loss | type)
    of_torch = is_torch_module(loss) or getattr(loss, "__module__", "") == "torch.nn.functional"
    if of_torch or (is_function and isinstance(network, TorchModule)):
        loss = TorchLoss(loss)
    example = "st.TorchLoss(function)" if is_function else "nn.CrossEntropyLoss()"
    checked: Loss = instance("loss", loss, Loss, example)
    return checked.for_network(network) if isinstance(checked, TermLoss) else checked


def _may_change(function: Any) -> bool:
    """Whether a loss module may keep state, such as a running mean or a count of its calls."""
    if not is_torch_module(function) or is_torchs_own(function) or not function.training:
        return False
    layers = [x for x in function.modules() if x.training and not is_torchs_own(x)]
    methods = (one for layer in layers for one in users_methods(type(layer)).values())
    assigns = any(x.opname == "STORE_ATTR" for one in methods for x in instructions(one.__code__))
    return assigns or any(layer._buffers for layer in layers)


def _copy_of(function: Any) -> Any:
    """A loss module that may be changed and moved, with its hooks and closures."""
    return Template.of(function, {}).build({}) if is_torch_module(function) else copy.copy(function)
