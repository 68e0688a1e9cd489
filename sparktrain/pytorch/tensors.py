"""How the tensors of a torch module are joined to our parameters and buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Buffer, Parameter
from sparktrain.pytorch.device_array import as_tensor, pinned_zeros
from sparktrain.pytorch.template import Template, memory_of, tensor_at

_LARGE_TABLE = 2**20  # elements


class Dtypes(NamedTuple):
    """Which of a module's tensors get the fit's dtype, as `module.to(dtype)` would give it them.

    Attributes:
        converted: The names of those dtypes: float32 or float64, as its trained parameters have.
        kept: The dtype of each parameter and buffer that has another.
        of_inputs: For a module that is all in half precision, that type.
    """

    converted: tuple[str, ...]
    kept: dict[str, str]
    of_inputs: str | None

    @classmethod
    def of(cls, parameters: Mapping[str, Any], buffers: Mapping[str, Any]) -> Dtypes:
        floats = [one for one in parameters.values() if one.is_floating_point()]
        full = [one for one in floats if one.element_size() >= 4]
        deciding = [one for one in full if one.requires_grad] or full
        without_any = ["float32"] if floats else ["float32", "float64"]  # as in a loss
        converted = sorted({_name(one.dtype) for one in deciding}) or without_any
        named = {name: _name(one.dtype) for name, one in {**parameters, **buffers}.items()}
        kept = {name: dtype for name, dtype in named.items() if dtype not in converted}
        is_half = {_name(one.dtype) for one in floats} in ({"float16"}, {"bfloat16"})
        return cls(tuple(converted), kept, _name(floats[0].dtype) if is_half else None)


def described_state(module: Any) -> tuple[dict[str, Any], dict[str, Parameter | Buffer], Dtypes]:
    """The tensors that a fit keeps, ours for each of them, and their types."""
    import torch

    parameters = dict(module.named_parameters())
    if any(map(torch.nn.parameter.is_lazy, (*parameters.values(), *module.buffers()))):
        raise ConfigurationError("The module has lazy parameters. Call it on a batch first.")
    saved = {
        id(one)
        for layer in module.modules()
        for name, one in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set and one.layout == torch.strided
    }
    buffers = {name: one for name, one in module.named_buffers() if id(one) in saved}
    _check_apart(parameters | buffers)
    dtypes = Dtypes.of(parameters, buffers)
    tables = {id(one.weight) for one in module.modules() if getattr(one, "sparse", 0) is True}
    state: dict[str, Parameter | Buffer] = {}
    for name, one in (parameters | buffers).items():
        value = as_array(one)
        if name in parameters:
            learns = one.requires_grad
            state[name] = Parameter(value.shape, value, sparse=id(one) in tables, trainable=learns)
        else:
            rule = "MEAN" if value.dtype.kind == "f" else "ONLY_FIRST_REPLICA"
            state[name] = Buffer(value, aggregation=rule)
        if name in dtypes.kept and not one.requires_grad:
            state[name].dtype = value.dtype
    return parameters | buffers, state, dtypes


def as_array(tensor: Any) -> Array:
    """A copy in a type that can be summed and stored: float32 for less, and pairs for complex."""
    tensor = as_real(tensor.detach().cpu())
    half = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if half else tensor).numpy())


def as_real(tensor: Any) -> Any:
    import torch

    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_theirs(home: Any, dtype: str | None, device: Any, *, copy: bool = False) -> Any:
    """`home` itself, unless the module's tensor has another type or device."""
    import torch

    wanted = getattr(torch, dtype) if dtype else home.dtype
    if wanted.is_complex:
        return torch.view_as_complex(home.to(device, wanted.to_real(), copy=True))
    return home.to(device, wanted, copy=copy)


def built(
    template: Template, tensors: Mapping[str, Any], dtypes: Dtypes, dtype: Any, device: Any
) -> Any:
    """A module on `tensors`, whose other buffers have followed them to the type and the device."""
    module = template.build(tensors, device)
    for name, buffer in module.named_buffers():
        if name not in tensors:
            wanted = dtype if _name(buffer.dtype) in dtypes.converted else buffer.dtype
            if (buffer.dtype, buffer.device.type) != (wanted, getattr(device, "type", device)):
                buffer.data = buffer.to(device, wanted)
    return module


class Tracked(NamedTuple):
    """A parameter: ours, the module's, and a tensor on the memory of our value."""

    name: str
    ours: Parameter
    theirs: Any
    home: Any
    is_copy: bool  # whether the module's has memory of its own

    def bring_home(self) -> None:
        """After the module's has changed."""
        if self.theirs.data_ptr() != self.home.data_ptr():  # a copy, or `.data` was assigned
            self.home.copy_(_fitting(self.name, self.theirs, self.home))
            if not self.is_copy:
                self.theirs.data = self.home


class BoundTensors:
    """Builds a module that computes on our values. A tensor's *home* is the memory of our value.

    As a rule the tensor is a view of its home. It is a copy, made anew before each pass, in three
    cases: it has another type, the module is on a GPU and the homes are on the host, or cuDNN needs
    an RNN's weights in a block of their own.

    Attributes:
        trained: Each parameter that is trained: ours, and the module's.
        tracked: All parameters.
    """

    def __init__(
        self,
        template: Template,
        state: Mapping[str, Parameter | Buffer],
        dtypes: Dtypes,
        dtype: np.dtype,
        gpu: Any,
    ) -> None:
        import torch

        self.device = torch.device("cpu") if gpu is None else gpu
        self._homes = {name: as_tensor(ours.value) for name, ours in state.items()}
        self._buffers = [name for name, ours in state.items() if isinstance(ours, Buffer)]
        on_host = [name for name, ours in state.items() if isinstance(ours.value, np.ndarray)]
        away = set(on_host if gpu is not None else ())
        given = {
            name: as_theirs(home, dtypes.kept.get(name), self.device, copy=name in away)
            for name, home in self._homes.items()
        }
        self.module = built(template, given, dtypes, getattr(torch, dtype.name), self.device)
        self._copies = {name for name, one in given.items() if one is not self._homes[name]}
        for prefix, layer in self.module.named_modules() if gpu is not None else ():
            if isinstance(layer, torch.nn.RNNBase):
                for name, weight in layer.named_parameters(prefix, recurse=False):
                    weight.data = weight.detach().clone()
                    self._copies.add(name)
                layer.flatten_parameters()

        self.tracked = [
            Tracked(
                name, ours, tensor_at(self.module, name), self._homes[name], name in self._copies
            )
            for name, ours in state.items()
            if isinstance(ours, Parameter)
        ]
        for one in self.tracked:
            one.theirs.requires_grad_(one.ours.trainable)
        self.trained = [(one.ours, one.theirs) for one in self.tracked if one.ours.trainable]
        by_id = {id(one.theirs): one for one in self.tracked}
        self._holders = [
            (layer._parameters, key, by_id[id(theirs)])
            for layer in self.module.modules()
            if not isinstance(layer, torch.jit.ScriptModule)
            for key, theirs in layer._parameters.items()
            if id(theirs) in by_id
        ]
        _spare_dense_gradients(self.module)

        self._frozen_copies = [x for x in self.tracked if x.is_copy and not x.ours.trainable]
        self._changing = self._copies - {one.name for one in self._frozen_copies}
        self._stale = self._copies  # frozen weights are loaded after this
        self._pinned = None
        if away:
            largest = max(state[name].value.size for name in away)
            self._pinned = as_tensor(pinned_zeros(largest, dtype))

    def refresh(self, has_changed: Callable[[Array], bool]) -> None:
        """Bring the copies up to date. `has_changed` tells of a frozen parameter's value."""
        edited = {one.name for one in self._frozen_copies if has_changed(one.ours.value)}
        for name in self._stale | edited:
            as_real(tensor_at(self.module, name).data).copy_(
                self._through_pinned(self._homes[name])
            )
        self._stale = self._changing

    def keep_buffers(self) -> None:
        """Bring home the buffers that are copies, and those that the module has replaced."""
        for held, key, one in self._holders:
            if held.get(key) is not one.theirs:
                raise ConfigurationError(
                    f"The module has replaced its parameter {one.name!r}, which a fit can't "
                    "follow. Change it in place, or assign to its .data."
                )
        for name in self._buffers:
            home, theirs = self._homes[name], tensor_at(self.module, name)
            if theirs is None or theirs.data_ptr() != home.data_ptr():
                home.copy_(self._through_pinned(_fitting(name, theirs, home)))
                if name not in self._copies:
                    _set_tensor(self.module, name, home)
                elif theirs.requires_grad or not theirs.is_contiguous():  # `refresh` writes to it
                    _set_tensor(self.module, name, theirs.detach().contiguous())

    def drop_replaced_buffers(self) -> None:
        """Those that were never kept, since no backward followed, as in validation."""
        for name in self._buffers:
            home, theirs = self._homes[name], tensor_at(self.module, name)
            if name not in self._copies and theirs.data_ptr() != home.data_ptr():
                _set_tensor(self.module, name, home)

    def store(self, parameter: Parameter, gradient: Any) -> None:
        """Write torch's gradient into ours. A sparse parameter's rows go to the host."""
        parameter.used = gradient is not None
        if parameter.sparse:
            if gradient is not None:
                parameter.grad = as_rows(gradient)
            return
        target = as_tensor(parameter.grad)
        if gradient is None:
            target.zero_()
        elif gradient.is_sparse and gradient.sparse_dim() == 1:
            # On a GPU, index_add_ would sum a row that repeats in any order.
            rows = (gradient.coalesce() if target.is_cuda else gradient).to(target)
            target.zero_().index_add_(0, rows._indices()[0], rows._values())
        else:
            target.copy_(self._through_pinned(as_real(gradient.to_dense())))

    def _through_pinned(self, value: Any) -> Any:
        if self._pinned is None or value.dtype != self._pinned.dtype:
            return value
        return self._pinned[: value.numel()].view(value.shape).copy_(value)


def as_rows(gradient: Any) -> SparseRows:
    rows = (gradient if gradient.is_sparse else gradient.to_sparse(1)).cpu()
    values = rows._values()
    return SparseRows(
        rows._indices()[0].numpy(),
        values.numpy() if values.element_size() > 2 else as_array(values),
    )


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _fitting(name: str, theirs: Any, home: Any) -> Any:
    value = None if theirs is None else as_real(theirs.detach())
    if value is None or value.shape != home.shape:
        raise ConfigurationError(
            f"A parameter or a persistent buffer must keep its shape, but {name!r} went from "
            f"{list(home.shape)} to {value if value is None else list(value.shape)}. Give it its "
            "final shape from the start, or register it with persistent=False."
        )
    return value


def _check_apart(tensors: Mapping[str, Any]) -> None:
    """Each gets memory of its own, and so would stop following the other."""
    spans = [(*memory_of(one), name) for name, one in tensors.items() if one.numel()]
    whole = sorted(x for x in spans if x[1] - x[0] == tensors[x[2]].nbytes)
    for (_, end, first), (start, _, second) in itertools.pairwise(whole):
        if start < end and (tensors[first].requires_grad or tensors[second].requires_grad):
            raise ConfigurationError(
                f"{first!r} and {second!r} are two tensors on the same memory. To tie them, use "
                "one Parameter in both places. Otherwise clone() one of them."
            )


def _set_tensor(module: Any, name: str, tensor: Any) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(tensor_at(module, owner) if owner else module, attribute, tensor)


def _spare_dense_gradients(module: Any) -> None:
    """Have large tables give only the touched rows, which `store` adds into the flat gradient.

    torch would otherwise allocate, zero and hand over a whole table in every pass.
    """
    import torch

    for layer in module.modules():
        if type(layer) is torch.nn.Embedding and not layer.scale_grad_by_freq:
            is_plain = isinstance(layer.weight, torch.nn.Parameter) and layer.weight.itemsize > 2
            layer.sparse |= is_plain and layer.weight.numel() >= _LARGE_TABLE
