"""A user's torch module without its weights, from which any number of copies are built."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Buffer, Parameter
from sparktrain.pytorch import torch
from sparktrain.pytorch.attributes import Changes, set_attributes
from sparktrain.pytorch.template import Template
from sparktrain.pytorch.tensors import as_array, byte_span, dtype_name, transient_buffers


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
    def of(cls, module: Any, tensors: Mapping[str, Any]) -> Dtypes:
        floats = [one for one in module.parameters() if one.is_floating_point()]
        full = [one for one in floats if one.element_size() >= 4]
        deciding = [one for one in full if one.requires_grad] or full
        without_any = ["float32"] if floats else ["float32", "float64"]  # as in a loss
        converted = sorted(set(map(dtype_name, deciding))) or without_any
        kept = {
            x: dtype_name(one) for x, one in tensors.items() if dtype_name(one) not in converted
        }
        is_half = set(map(dtype_name, floats)) in ({"float16"}, {"bfloat16"})
        return cls(tuple(converted), kept, dtype_name(floats[0]) if is_half else None)


@dataclass(frozen=True, eq=False)
class Blueprint:
    """It never changes, so the copies of a `TorchModule` share it.

    Attributes:
        aliases: For each further name of a tied tensor, its first name.
        changes: Those that its fit made to plain attributes.
        convert_flags: What a module of an old model needs done to a boolean input.
        original: Gives the user's own module, in the process that wrapped it.
    """

    template: Template
    dtypes: Dtypes
    aliases: Mapping[str, str]
    has_gradient_hooks: bool
    changes: Changes
    convert_flags: Callable[[Any], Any] | None = None
    original: Callable[[], Any] = lambda: None

    def __deepcopy__(self, memo: object) -> Blueprint:
        return self

    @functools.cached_property
    def module(self) -> Any:
        """A copy with empty weights, to look at."""
        module = self.template.build({})
        set_attributes(module, self.changes)
        return module

    @property
    def constant_bytes(self) -> int:
        """The size of the tensors that are neither parameters nor persistent buffers."""
        tensors = (x for x in self.template.shared if torch.is_tensor(x) and not x.is_sparse)
        return sum(one.numel() * max(one.element_size(), 4) for one in tensors)

    def build(self, tensors: Mapping[str, Any], dtype: Any, device: Any) -> Any:
        """A module on `tensors`, whose other buffers follow them to the type and the device."""
        module = self.template.build(tensors, device)
        for name, buffer in module.named_buffers():
            if name not in tensors:
                wanted = dtype if dtype_name(buffer) in self.dtypes.converted else buffer.dtype
                if (buffer.dtype, buffer.device.type) != (wanted, device.type):
                    buffer.data = buffer.to(device, wanted)
        set_attributes(module, self.changes)
        return module


def held_tensors(module: Any) -> dict[str, Any]:
    """Its parameters and persistent buffers, each under its first name."""
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ConfigurationError("The module has lazy parameters. Call it on a batch first.")
    persistent = {
        id(one)
        for layer in module.modules()
        for name, one in layer.named_buffers(recurse=False)
        if name not in transient_buffers(layer) and one.layout == torch.strided
    }
    tensors = dict(module.named_parameters())
    tensors |= {name: one for name, one in module.named_buffers() if id(one) in persistent}
    _check_apart(tensors)
    return tensors


def aliases_of(module: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    first_names = {id(one): name for name, one in tensors.items()}
    return {
        name: first_names[id(one)]
        for listed in (module.named_parameters, module.named_buffers)
        for name, one in listed(remove_duplicate=False)
        if first_names.get(id(one), name) != name
    }


def state_of(
    module: Any, tensors: Mapping[str, Any], dtypes: Dtypes
) -> dict[str, Parameter | Buffer]:
    """A parameter or a buffer of ours for each of the tensors, which starts at its value."""
    parameters = dict(module.named_parameters())
    tables = {id(one.weight) for one in module.modules() if getattr(one, "sparse", 0) is True}
    state: dict[str, Parameter | Buffer] = {}
    for name, one in tensors.items():
        value = as_array(one)
        if name in parameters:
            learns = one.requires_grad
            state[name] = Parameter(value.shape, value, sparse=id(one) in tables, trainable=learns)
        else:
            rule = "MEAN" if value.dtype.kind == "f" else "ONLY_FIRST_REPLICA"
            state[name] = Buffer(value, aggregation=rule)
        if name in dtypes.kept and not one.requires_grad:
            state[name].dtype = value.dtype
    return state


def _check_apart(tensors: Mapping[str, Any]) -> None:
    """Each gets memory of its own, and so would stop following the other."""
    spans = [(*byte_span(one), name) for name, one in tensors.items() if one.numel()]
    whole = sorted(x for x in spans if x[1] - x[0] == tensors[x[2]].nbytes)
    for (_, end, first), (start, _, second) in itertools.pairwise(whole):
        if start < end and (tensors[first].requires_grad or tensors[second].requires_grad):
            raise ConfigurationError(
                f"{first!r} and {second!r} are two tensors on the same memory. To tie them, use "
                "one Parameter in both places. Otherwise clone() one of them."
            )
