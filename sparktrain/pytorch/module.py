"""Any PyTorch module as a network. torch is imported only once one is made."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.data.columns import row_count
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.fit.copies import original
from sparktrain.nn.module import Module
from sparktrain.objective.outputs import with_row_axis
from sparktrain.pytorch import attributes, devices, old_pickles
from sparktrain.pytorch.edits import EditWatcher
from sparktrain.pytorch.hooks import LayerHooks, defer_hooks
from sparktrain.pytorch.inputs import Routing, routing
from sparktrain.pytorch.template import Template, tensor_at
from sparktrain.pytorch.tensors import (
    BoundTensors,
    Dtypes,
    as_theirs,
    built,
    described_state,
)
from sparktrain.state.training import TrainingState
from sparktrain.worker.resources import GpuOffer


class _Original:
    """A weak reference to the user's own module. Copies share it, and pickles lose it."""

    def __init__(self, module: Any = None) -> None:
        self.get: Any = (lambda: None) if module is None else weakref.ref(module)

    def __deepcopy__(self, memo: object) -> _Original:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class TorchModule(Module):
    """Trains a copy of `module`, as it is now, on sparktrain's buffers and optimizers.

    An input that has the name of an argument of `forward` goes there, and the others go in order.
    It may return a tensor, or tuples and dicts of them. Submodules that are in `eval()` stay so,
    unless all are. The copy has the module's hooks, closures and attributes. Its float32 or float64
    gets the fit's dtype, and other types stay. `Model.to_torch` gives the trained module back.

    Args:
        autocast: "bfloat16" or "float16" computes under `torch.autocast`, the second with loss
            scaling. The weights keep the fit's dtype.
        device: "auto" takes the task's GPU if it has one, or in local mode the machine's. With
            "cuda", a fit that finds none is refused. "cpu" takes none.
    """

    device = "auto"  # which the pickles of model format 1 lack
    _counts_with_booleans = False  # only a module of `old_pickles` does
    _has_gradient_hooks = False
    _changes: Mapping[str, dict[str, Any]] = {}  # that its fit made to plain attributes
    _reports_layers = True
    _hooks: LayerHooks | None = None  # set once a replica first asks to hear of the layers
    _original: _Original | None = None
    _aliases: Mapping[str, str] = {}  # the further names of what is tied

    def __init__(self, module: Any, *, autocast: str | None = None, device: str = "auto") -> None:
        if not is_torch_module(module):
            raise ConfigurationError(f"TorchModule needs a torch.nn.Module, not {module!r}.")
        self.autocast = one_of("autocast", autocast, (None, "bfloat16", "float16"))
        self.device = one_of("device", device, ("auto", "cpu", "cuda"))
        tensors, self._state, self._dtypes = described_state(module)
        self._template = Template.of(module, tensors)  # copying and shipping it costs little
        first_names = {id(one): name for name, one in tensors.items()}
        self._aliases = {
            name: first_names[id(one)]
            for listed in (module.named_parameters, module.named_buffers)
            for name, one in listed(remove_duplicate=False)
            if first_names.get(id(one), name) != name
        }
        self._has_gradient_hooks = any(
            one._backward_hooks or one._post_accumulate_grad_hooks for one in module.parameters()
        )
        self._original = _Original(module)
        options = {"autocast": autocast, "device": None if device == "auto" else device}
        self._arguments = (self._template.data,), {name: x for name, x in options.items() if x}

    def __getstate__(self) -> dict[str, Any]:
        """In plain tuples, so that a pickle names none of our private modules."""
        state = {name: x for name, x in vars(self).items() if name != "_module"}
        return state | {"_template": tuple(self._template), "_dtypes": tuple(self._dtypes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_template" in state else old_pickles.migrated(state))
        self._template, self._dtypes = Template(*self._template), Dtypes(*self._dtypes)

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchModule:
        other = memo[id(self)] = object.__new__(type(self))
        state = {name: x for name, x in vars(self).items() if name != "_module"}
        vars(other).update(copy.deepcopy(state, memo))
        return other

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._arguments[1].items())
        return f"{type(self).__name__}({', '.join([repr(self._module), *options])})"

    @functools.cached_property
    def _module(self) -> Any:
        """A copy with empty weights, to look at. Once this is bound, it is the one that runs."""
        module = self._template.build({})
        attributes.apply(module, self._changes)
        return module

    def forward(self, x: Any) -> Any:
        outputs = self.run(x)
        outputs = getattr(outputs, "logits", outputs)
        if not trees.leaves(outputs):
            raise DataError(
                f"The torch module returned a {type(outputs).__name__}. Wrap it in one whose "
                "forward returns tensors."
            )
        if row_count(x) == 1:
            outputs = with_row_axis(outputs, {})
        self._outputs = trees.mapped(lambda leaf: leaf.to(self._dtype), outputs)
        return trees.mapped(lambda leaf: np.array(leaf.numpy(force=True)), self._outputs)

    def run(self, x: Any, method: str | None = None) -> Any:
        """Whatever the module returns, or one of its methods or submodules. The graph is kept."""
        import torch

        devices.make_current(self._device)
        if self.training:
            devices.reseed(self._device, self._context.next_seed())
        self._hook_if_asked()
        self._refresh()
        if self._context.threads not in (0, torch.get_num_threads()):
            torch.set_num_threads(self._context.threads)
        with contextlib.ExitStack() as modes:
            modes.enter_context(self._watcher.watching())
            if not self.training:
                # Back again at once, since a module's own `train` may move weights to and fro.
                self._set_mode(training=False)
                modes.callback(self._set_mode, training=True)
            if torch.is_grad_enabled() != self.training:
                modes.enter_context(torch.set_grad_enabled(self.training))
            if self.autocast:
                lower = getattr(torch, self.autocast)
                modes.enter_context(torch.autocast(self._device.type, lower))
            outputs = self._call(x, method)
        self._tensors.keep_buffers()
        return outputs

    def prepare(self) -> Any:
        """For a loss's module, which its term calls. Returns its device."""
        self._tensors.drop_replaced_buffers()
        self._refresh()
        self._set_mode(training=self.training)
        return self._device

    def backward(self, grad: Any) -> Array | None:
        """`grad` may also be a scalar of torch, from the outputs of `run`, or None for no loss."""
        import torch

        outputs, self._outputs = self._outputs, None
        self._hook_if_asked()
        if self._hooks:
            self._hooks.begin_backward()
        try:
            if grad is not None and not isinstance(grad, torch.Tensor):
                pairs = zip(trees.leaves(outputs), trees.leaves(grad), strict=True)
                terms = [weighted_sum(leaf, own) for leaf, own in pairs if leaf.requires_grad]
                grad = sum(terms[1:], terms[0]) if terms else None
            if grad is not None:
                with devices.flushing_denormals():
                    grad.backward()
            for ours, theirs in self._trained:
                if not (self._hooks and ours in self._hooks.final):
                    self._tensors.store(ours, theirs.grad)
            if self._hooks:
                self._hooks.end_backward()
        finally:
            # Also after a pass that was given up, since torch adds to what it finds.
            for _, theirs in self._trained:
                theirs.grad = None
        self._tensors.keep_buffers()  # a loss may have changed some
        below = getattr(self._input, "grad", None)
        return None if below is None else np.asarray(below.to(self._dtype).cpu().numpy())

    def has(self, method: str) -> bool:
        try:
            return callable(tensor_at(self._module, method))
        except AttributeError:
            return False

    def original(self) -> Any:
        """The module that this was made of, in the process that made it."""
        return self._original and self._original.get()

    def trained_in_eval(self) -> list[str]:
        """The outermost submodules that stay in `eval()`, though they have weights to train."""
        trained = [name for name, one in self._state.items() if getattr(one, "trainable", False)]
        found: list[str] = []
        for name, layer in self._module.named_modules():
            inside = any(name.startswith(f"{outer}.") for outer in found)
            has_weights = any(one.startswith(f"{name}.") for one in trained)
            if self._module.training and not layer.training and has_weights and not inside:
                found.append(name)
        return found

    def _watched_attributes(self) -> attributes.Attributes:
        """Of the bound module, from now on."""
        return attributes.Attributes(
            self._module, [tensor_at(self._module, x) for x in self._state]
        )

    def _constant_bytes(self) -> int:
        """Of its tensors that are neither parameters nor persistent buffers."""
        is_tensor = sys.modules["torch"].is_tensor
        tensors = (x for x in self._template.shared if is_tensor(x) and not x.is_sparse)
        return sum(one.numel() * max(one.element_size(), 4) for one in tensors)

    def _refresh(self) -> None:
        edits = self._context.edits
        self._tensors.refresh(edits.has_changed if edits else lambda _: False)

    def _hook_if_asked(self) -> None:
        if self._context.between_layers and not self._hooks:
            self._hooks = LayerHooks(
                self._module, self._trained, self._context, self._tensors.store
            )

    def _members(self) -> Iterator[tuple[str, Any]]:
        return iter(self._state.items())

    def _titles(self, name: str) -> Iterator[tuple[str, str]]:
        for inner, module in self._module.named_modules():
            title = f"{type(module).__name__}({module.extra_repr()})".removesuffix("()")
            yield ".".join(filter(None, (name, inner))), title if inner else f"TorchModule({title})"

    def _takes_booleans(self) -> bool:
        return True

    def _computes_in_float16(self) -> bool:
        return self.autocast == "float16"

    def _other_names(self) -> Mapping[str, str]:
        return self._aliases

    def _table_names(self) -> list[str]:
        import torch

        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        tables = (name for name, one in self._module.named_modules() if isinstance(one, kinds))
        return [f"{name}.weight".lstrip(".") for name in tables]

    def _later_names(self) -> list[str]:
        buffers = self.named_buffers().items()
        return [name for name, one in buffers if one.value.dtype == bool]

    def _shed(self) -> None:
        for one in self.named_parameters().values():
            one._init = None

    def _keep_fitted(self, name: str, weights: Mapping[str, Array]) -> None:
        stored = attributes.stored_changes(name, TrainingState(dict(weights)).fill)
        self._changes = {
            x: {**self._changes.get(x, {}), **stored.get(x, {})} for x in (*self._changes, *stored)
        }

    def _bound(self) -> None:
        import torch

        gpu = None if self.device == "cpu" else self._context.gpu
        self._tensors = BoundTensors(
            self._template, self._state, self._dtypes, self._context.dtype, gpu
        )
        self._module = self._tensors.module
        attributes.apply(self._module, self._changes)
        defer_hooks(theirs for _, theirs in self._tensors.trained)
        self._device, self._trained = self._tensors.device, self._tensors.trained
        self._dtype = getattr(torch, self._context.dtype.name)
        self._input = self._outputs = None
        self._routings: dict[tuple[str | None, ...], Routing] = {}
        self._in_eval: list[Any] = []
        if not self._module.training:
            self._module.train()
        bounded = [x for x in self._module.modules() if getattr(x, "max_norm", None)]
        expected = [one for layer in bounded for one in layer.parameters(recurse=False)]
        self._watcher = EditWatcher(self._tensors.tracked, self._context, expected=expected)

    def trained_module(self, weights: Mapping[str, Array], *, as_fitted: bool = False) -> Any:
        """Of the user's own classes or, `as_fitted`, of the fit's copies of them."""
        import torch
        from torch.nn.utils.weight_norm import WeightNorm

        kept = self._dtypes.kept
        tensors = {x: as_theirs(torch.tensor(weights[x]), kept.get(x), "cpu") for x in self._state}
        converted = (x.dtype for name, x in tensors.items() if name not in kept)
        dtype = next((x for x in converted if x.is_floating_point), torch.float32)
        data, shared = self._template
        if not as_fitted:
            shared = list(map(original, shared))
        module = built(Template(data, shared), tensors, self._dtypes, dtype, "cpu")
        attributes.apply(module, self._changes)
        for name, ours in self.named_parameters().items():
            tensor_at(module, name).requires_grad_(ours.trainable)
        for layer in module.modules():  # or its `weight` would be stale until a forward
            for hook in layer._forward_pre_hooks.values():
                if isinstance(hook, WeightNorm):
                    hook(layer, ())
        return module.eval()

    def _set_mode(self, *, training: bool) -> None:
        if self._module.training != training:
            if not training:
                self._in_eval = [one for one in self._module.modules() if not one.training]
            self._module.train(training)
            for layer in self._in_eval:
                layer.training = False

    def _call(self, x: Any, method: str | None) -> Any:

        function = self._module if method is None else tensor_at(self._module, method)
        self._input = None
        floats = not isinstance(x, dict) and x.dtype.kind == "f"
        if floats and self.needs_input_gradient and self.training:
            self._input = self._as_input(x).requires_grad_()
            return function(self._input.clone())  # it may work in place
        named = x if isinstance(x, dict) else {"": x}
        if (key := (method, *named)) not in self._routings:
            self._routings[key] = (
                routing(function, list(x), method) if isinstance(x, dict) else Routing([""], {})
            )
        return self._routings[key].call(function, trees.mapped(self._as_input, named))

    def _as_input(self, array: Array) -> Any:
        import torch

        tensor = torch.from_numpy(np.array(array, order="C")).to(self._device)
        if self._dtypes.of_inputs and tensor.is_floating_point():
            return tensor.to(getattr(torch, self._dtypes.of_inputs))
        if self._counts_with_booleans and array.dtype == bool:
            return old_pickles.as_flags(tensor)
        return tensor


def is_torch_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def torch_modules(network: Module) -> list[TorchModule]:
    return [module for _, module in network.named_modules() if isinstance(module, TorchModule)]


def gpu_for(network: Module, offer: GpuOffer) -> Any:
    """The GPU that the network's torch modules compute on, or None."""
    wanted = any(module.device != "cpu" for module in torch_modules(network))
    return devices.find_gpu(offer) if wanted else None


def weighted_sum(tensor: Any, factors: Array) -> Any:
    """Its gradient is `factors`. `tensor.backward(factors)` would first import sympy, slowly."""
    return tensor.reshape(-1).dot(tensor.new_tensor(np.ascontiguousarray(factors)).reshape(-1))


def _gone(*_: object) -> NoReturn:
    """The first value of a fitted parameter, in the pickles of model format 1."""
    raise ConfigurationError("This network's weights are in its model. Wrap model.to_torch().")
