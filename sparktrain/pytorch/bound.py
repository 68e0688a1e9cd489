"""A copy of the user's torch module that runs on our parameters and buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Buffer, Context, Parameter
from sparktrain.pytorch import devices, torch
from sparktrain.pytorch.attributes import Attributes
from sparktrain.pytorch.blueprint import Blueprint
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.hooks import EditWatcher, LayerHooks, defer_hooks
from sparktrain.pytorch.inputs import Routing, routing
from sparktrain.pytorch.tensors import BoundParameter, as_real, as_theirs, copy_back, tensor_at

_LARGE_TABLE = 2**20  # elements


class BoundModule:
    """Builds the module, runs its passes, and keeps its tensors and our values in step.

    As a rule a tensor is a view of our value. It is a copy, made anew before each pass, in three
    cases: it has another type, the module is on a GPU and our values are on the host, or cuDNN
    needs an RNN's weights in a block of their own.

    Attributes:
        dtype: The fit's, as torch names it.
        outputs: Those that `TorchModule.forward` has kept for `backward`.
    """

    @devices.default_modes()
    def __init__(
        self,
        blueprint: Blueprint,
        state: Mapping[str, Parameter | Buffer],
        context: Context,
        autocast: str | None,
        gpu: Any,
    ) -> None:
        self.context, self.device = context, torch.device("cpu") if gpu is None else gpu
        self.dtype = getattr(torch, context.dtype.name)
        self.outputs: Any = None
        self._blueprint, self._autocast = blueprint, autocast and getattr(torch, autocast)
        self._storage = {name: as_tensor(ours.value) for name, ours in state.items()}
        given = {}
        for name, storage in self._storage.items():
            is_away = gpu is not None and isinstance(state[name].value, np.ndarray)
            kept = blueprint.dtypes.kept.get(name)
            given[name] = as_theirs(storage, kept, self.device, copy=is_away)
        module = self.module = blueprint.build(given, self.dtype, self.device)
        self._copies = {name for name, one in given.items() if one is not self._storage[name]}
        if gpu is not None:
            self._copies.update(_flatten_recurrent_weights(module))
        self._stale = set(self._copies)  # frozen weights are loaded after this

        self._buffers = [name for name, ours in state.items() if isinstance(ours, Buffer)]
        self.parameters = [
            BoundParameter(x, ours, tensor_at(module, x), self._storage[x], x in self._copies)
            for x, ours in state.items()
            if isinstance(ours, Parameter)
        ]
        self._trained = [one for one in self.parameters if one.ours.trainable]
        self._frozen_copies = [x for x in self.parameters if x.is_copy and not x.ours.trainable]
        for one in self.parameters:
            one.theirs.requires_grad_(one.ours.trainable)
        self._places = _places_of(module, self.parameters)
        defer_hooks(one.theirs for one in self._trained)
        _spare_dense_gradients(module)
        if not module.training:
            module.train()

        bounded = [layer for layer in module.modules() if getattr(layer, "max_norm", None)]
        rescaled = {id(one) for layer in bounded for one in layer.parameters(recurse=False)}
        suspects = [one.name for one in self.parameters if id(one.theirs) in rescaled]
        self._watcher = EditWatcher(self.parameters, context, suspects)
        self._layer_hooks = LayerHooks(module, self._trained, context)
        self._routings: dict[tuple[str | None, ...], Routing] = {}
        self._in_eval: list[Any] = []
        self._input: Any = None

    def run(self, x: Any, method: str | None, *, input_gradient: bool) -> Any:
        """Run a forward pass. With `input_gradient`, `backward` will return the input's."""
        context = self.context
        if context.threads not in (0, torch.get_num_threads()):
            torch.set_num_threads(context.threads)
        self._layer_hooks.attach_if_asked()
        with self.running(self._watcher), contextlib.ExitStack() as modes:
            if context.training:
                devices.reseed(self.device, context.next_seed())
            else:
                modes.enter_context(torch.no_grad())
                # Back again at once, since a module's own `train` may move weights to and fro.
                self._set_mode(training=False)
                modes.callback(self._set_mode, training=True)
            if self._autocast:
                modes.enter_context(torch.autocast(self.device.type, self._autocast))
            return self._call(x, method, input_gradient and context.training)

    def prepare(self) -> Any:
        """Bring the module up to date for a caller that runs it itself, and return its device."""
        for name in self._buffers:  # one that was replaced with no backward since is not kept
            if name not in self._copies and not self._lies_on_storage(name):
                self._set_buffer(name, self._storage[name])
        self._refresh_copies()
        self._set_mode(training=self.context.training)
        return self.device

    def backward(self, grad: Any) -> Array | None:
        """`grad` is that of `outputs`, a scalar from what `run` returned, or None for no loss."""
        outputs, self.outputs = self.outputs, None
        if grad is not None and not isinstance(grad, torch.Tensor):
            pairs = zip(trees.leaves(outputs), trees.leaves(grad), strict=True)
            terms = [weighted_sum(leaf, own) for leaf, own in pairs if leaf.requires_grad]
            grad = sum(terms[1:], terms[0]) if terms else None
        with self._layer_hooks.storing_gradients():
            if grad is not None:
                with devices.flushing_denormals():
                    grad.backward()
        self._keep_buffers()  # a loss may have changed some
        below = getattr(self._input, "grad", None)
        return None if below is None else np.asarray(below.to(self.dtype).cpu().numpy())

    @contextlib.contextmanager
    def running(self, watcher: EditWatcher | None = None) -> Iterator[None]:
        """The user's code meanwhile sees our values, and what it changes reaches them."""
        devices.make_current(self.device)
        with devices.default_modes():
            self._refresh_copies()
            with watcher.watching() if watcher else contextlib.nullcontext():
                yield
            self._keep_buffers()

    def watch_attributes(self) -> Attributes:
        return Attributes(self.module, [tensor_at(self.module, name) for name in self._storage])

    def _call(self, x: Any, method: str | None, input_gradient: bool) -> Any:
        function, self._input = tensor_at(self.module, method or ""), None
        if not isinstance(x, dict):
            if not (input_gradient and x.dtype.kind == "f"):
                return function(self._as_input(x))
            self._input = self._as_input(x).requires_grad_()
            return function(self._input.clone())  # it may work in place
        if (key := (method, *x)) not in self._routings:
            self._routings[key] = routing(function, list(x), method)
        return self._routings[key].call(function, trees.mapped(self._as_input, x))

    def _as_input(self, array: Array) -> Any:
        tensor = torch.from_numpy(np.array(array, order="C")).to(self.device)
        if (half := self._blueprint.dtypes.of_inputs) and tensor.is_floating_point():
            return tensor.to(getattr(torch, half))
        if self._blueprint.convert_flags and array.dtype == bool:
            return self._blueprint.convert_flags(tensor)
        return tensor

    def _set_mode(self, *, training: bool) -> None:
        if self.module.training != training:
            if not training:
                self._in_eval = [one for one in self.module.modules() if not one.training]
            self.module.train(training)
            for layer in self._in_eval:
                layer.training = False

    def _refresh_copies(self) -> None:
        """The copy of a frozen parameter is made once, unless its value ever changes."""
        for name in self._stale:
            as_real(tensor_at(self.module, name).data).copy_(self._storage[name])
        edits = self.context.edits
        for one in self._frozen_copies:
            if one.name in self._stale:
                self._stale.remove(one.name)
            elif edits and edits.has_changed(one.ours.value):
                as_real(one.theirs.data).copy_(one.storage)

    def _keep_buffers(self) -> None:
        """Write back the buffers that are copies, and those that the module has replaced."""
        for holder, key, one in self._places:
            if holder.get(key) is not one.theirs:
                raise ConfigurationError(
                    f"The module has replaced its parameter {one.name!r}, which a fit can't "
                    "follow. Change it in place, or assign to its .data."
                )
        for name in self._buffers:
            if not self._lies_on_storage(name):
                copy_back(name, theirs := tensor_at(self.module, name), self._storage[name])
                if name not in self._copies:
                    self._set_buffer(name, self._storage[name])
                elif theirs.requires_grad or not theirs.is_contiguous():  # it will be written to
                    self._set_buffer(name, theirs.detach().contiguous())

    def _lies_on_storage(self, name: str) -> bool:
        theirs = tensor_at(self.module, name)
        return theirs is not None and theirs.data_ptr() == self._storage[name].data_ptr()

    def _set_buffer(self, name: str, tensor: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(tensor_at(self.module, owner), attribute, tensor)


def weighted_sum(tensor: Any, factors: Array) -> Any:
    """Its gradient is `factors`. `tensor.backward(factors)` would first import sympy, slowly."""
    return tensor.reshape(-1).dot(tensor.new_tensor(np.ascontiguousarray(factors)).reshape(-1))


def _places_of(module: Any, parameters: Iterable[BoundParameter]) -> list[tuple[Any, ...]]:
    """Each dict of a layer that holds one of the parameters, with its key and the parameter."""
    by_id = {id(one.theirs): one for one in parameters}
    holders = [x._parameters for x in module.modules() if not isinstance(x, torch.jit.ScriptModule)]
    return [(x, key, by_id[id(one)]) for x in holders for key, one in x.items() if id(one) in by_id]


def _flatten_recurrent_weights(module: Any) -> Iterator[str]:
    """Give each RNN's weights the block that cuDNN needs, and yield their names."""
    for prefix, layer in module.named_modules():
        if isinstance(layer, torch.nn.RNNBase):
            for name, weight in layer.named_parameters(prefix, recurse=False):
                weight.data = weight.detach().clone()
                yield name
            layer.flatten_parameters()


def _spare_dense_gradients(module: Any) -> None:
    """Have large tables give only the touched rows, which are added into the flat gradient.

    torch would otherwise allocate, zero and hand over a whole table in every pass.
    """
    for layer in module.modules():
        if type(layer) is torch.nn.Embedding and not layer.scale_grad_by_freq:
            is_plain = isinstance(layer.weight, torch.nn.Parameter) and layer.weight.itemsize > 2
            layer.sparse |= is_plain and layer.weight.numel() >= _LARGE_TABLE
