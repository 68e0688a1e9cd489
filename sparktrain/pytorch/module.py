"""Any PyTorch module as a network. torch is imported only once one is made."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.collective import Group
from sparktrain.data.columns import row_count
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.fit.copies import original
from sparktrain.nn.module import Module
from sparktrain.objective.outputs import with_row_axis
from sparktrain.pytorch import devices, torch
from sparktrain.pytorch.attributes import ReplicaAttributes, stored_changes
from sparktrain.pytorch.blueprint import Blueprint, Dtypes, aliases_of, held_tensors, state_of
from sparktrain.pytorch.bound import BoundModule
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.template import Template
from sparktrain.pytorch.tensors import as_theirs, gradient_hooks, tensor_at
from sparktrain.state.training import TrainingState
from sparktrain.worker.resources import GpuOffer


class TorchModule(Module):
    """Trains a copy of `module`, as it is now, on sparktrain's buffers and optimizers.

    An input that has the name of an argument of `forward` goes there, and the others go in order.
    It may return a tensor, or tuples and dicts of them. Submodules that are in `eval()` stay so,
    unless all are. The copy has the module's hooks, closures and attributes. Its float32 or float64
    gets the fit's dtype, and other types stay. `Model.to_torch` gives the trained module back.

    Args:
        autocast: "bfloat16" or "float16" computes under `torch.autocast`, the second with loss
            scaling. The weights keep the fit's dtype.
        device: "auto" takes the task's GPU if it has one, or without a cluster the machine's. With
            "cuda", a fit that finds none is refused. "cpu" takes none.
    """

    bound: BoundModule  # only a copy that has been bound to values has it
    reports_layers = True

    def __init__(self, module: Any, *, autocast: str | None = None, device: str = "auto") -> None:
        if not is_torch_module(module):
            raise ConfigurationError(f"TorchModule needs a torch.nn.Module, not {module!r}.")
        self.autocast = one_of("autocast", autocast, (None, "bfloat16", "float16"))
        self.device = one_of("device", device, ("auto", "cpu", "cuda"))
        tensors = held_tensors(module)
        self.blueprint = Blueprint(
            Template.of(module, tensors),
            dtypes=Dtypes.of(module, tensors),
            aliases=aliases_of(module, tensors),
            has_gradient_hooks=any(any(gradient_hooks(one)) for one in module.parameters()),
            changes={},
            original=weakref.ref(module),
        )
        self._state = state_of(module, tensors, self.blueprint.dtypes)
        options = {"autocast": autocast, "device": None if device == "auto" else device}
        self._arguments = (self.blueprint.template.data,), {k: x for k, x in options.items() if x}

    def __getstate__(self) -> dict[str, Any]:
        """Use plain values, so that a stored model names none of our inner classes."""
        state = {name: x for name, x in vars(self).items() if name not in ("blueprint", "bound")}
        return state | {
            "_template": tuple(self.blueprint.template),
            "_dtypes": tuple(self.blueprint.dtypes),
            "_aliases": self.blueprint.aliases,
            "_has_gradient_hooks": self.blueprint.has_gradient_hooks,
            "_changes": self.blueprint.changes,
            "_counts_with_booleans": bool(self.blueprint.convert_flags),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`storage.migrations` has brought the state up to date."""
        self.blueprint = Blueprint(
            Template(*state.pop("_template")),
            dtypes=Dtypes(*state.pop("_dtypes")),
            aliases=state.pop("_aliases"),
            has_gradient_hooks=state.pop("_has_gradient_hooks"),
            changes=state.pop("_changes"),
            convert_flags=state.pop("_convert_flags"),
        )
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchModule:
        other = memo[id(self)] = object.__new__(type(self))
        state = {name: x for name, x in vars(self).items() if name != "bound"}
        vars(other).update(copy.deepcopy(state, memo))
        return other

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._arguments[1].items())
        return f"{type(self).__name__}({', '.join([repr(self.blueprint.module), *options])})"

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
        self.bound.outputs = trees.mapped(lambda leaf: leaf.to(self.bound.dtype), outputs)
        return trees.mapped(lambda leaf: np.array(leaf.numpy(force=True)), self.bound.outputs)

    def run(self, x: Any, method: str | None = None) -> Any:
        """Whatever the module returns, or one of its methods or submodules. The graph is kept."""
        return self.bound.run(x, method, input_gradient=self.needs_input_gradient)

    def prepare(self) -> Any:
        """Get a loss's module ready for its term to call it, and return its device."""
        return self.bound.prepare()

    def backward(self, grad: Any) -> Array | None:
        return self.bound.backward(grad)

    def has(self, method: str) -> bool:
        try:
            return callable(tensor_at(self.blueprint.module, method))
        except AttributeError:
            return False

    def original(self) -> Any:
        """The module that this was made of, or None outside the process that made it."""
        return self.blueprint.original()

    def trained_in_eval(self) -> list[str]:
        """The outermost submodules that stay in `eval()`, though they have weights to train."""
        trained = [name for name, one in self.named_parameters().items() if one.trainable]
        module = self.blueprint.module
        found: list[str] = []
        for name, layer in module.named_modules():
            inside = any(name.startswith(f"{outer}.") for outer in found)
            has_weights = any(one.startswith(f"{name}.") for one in trained)
            if module.training and not layer.training and has_weights and not inside:
                found.append(name)
        return found

    def trained_module(self, weights: Mapping[str, Array], *, as_fitted: bool = False) -> Any:
        """A module of the user's own classes or, `as_fitted`, of the fit's copies of them."""
        from torch.nn.utils.weight_norm import WeightNorm

        blueprint, kept = self.blueprint, self.blueprint.dtypes.kept
        if not as_fitted:
            data, shared = blueprint.template
            blueprint = replace(blueprint, template=Template(data, list(map(original, shared))))
        tensors = {
            name: as_theirs(as_tensor(weights[name]), kept.get(name), "cpu", copy=True)
            for name in self._state
        }
        converted = (x.dtype for name, x in tensors.items() if name not in kept)
        dtype = next((x for x in converted if x.is_floating_point), torch.float32)
        module = blueprint.build(tensors, dtype, torch.device("cpu"))
        for name, ours in self.named_parameters().items():
            tensor_at(module, name).requires_grad_(ours.trainable)
        for layer in module.modules():  # or its `weight` would be stale until a forward
            for hook in layer._forward_pre_hooks.values():
                if isinstance(hook, WeightNorm):
                    hook(layer, ())
        return module.eval()

    def on_bound(self) -> None:
        gpu = None if self.device == "cpu" else self.replica_context.gpu
        self.bound = BoundModule(
            self.blueprint, self._state, self.replica_context, self.autocast, gpu
        )

    def direct_members(self) -> Iterator[tuple[str, Any]]:
        return iter(self._state.items())

    def outline_titles(self, name: str) -> Iterator[tuple[str, str]]:
        for inner, module in self.blueprint.module.named_modules():
            title = f"{type(module).__name__}({module.extra_repr()})".removesuffix("()")
            yield ".".join(filter(None, (name, inner))), title if inner else f"TorchModule({title})"

    def takes_booleans(self) -> bool:
        return True

    def computes_in_float16(self) -> bool:
        return self.autocast == "float16"

    def tied_names(self) -> Mapping[str, str]:
        return self.blueprint.aliases

    def table_names(self) -> list[str]:
        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        layers = self.blueprint.module.named_modules()
        return [f"{name}.weight".lstrip(".") for name, one in layers if isinstance(one, kinds)]

    def later_names(self) -> list[str]:
        return [name for name, one in self.named_buffers().items() if one.value.dtype == bool]

    def shed_first_values(self) -> None:
        for one in self.named_parameters().values():
            one.shed_first_value()

    def keep_fitted(self, name: str, weights: Mapping[str, Array]) -> None:
        changes = dict(self.blueprint.changes)
        for layer, values in stored_changes(name, TrainingState(dict(weights)).fill).items():
            changes[layer] = changes.get(layer, {}) | values
        self.blueprint = replace(self.blueprint, changes=changes)


def is_torch_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, torch.nn.Module)


def named_torch_modules(network: Module) -> dict[str, TorchModule]:
    return {name: one for name, one in network.named_modules() if isinstance(one, TorchModule)}


def torch_modules(network: Module) -> list[TorchModule]:
    return list(named_torch_modules(network).values())


def names_in_torch(network: Module) -> set[str]:
    """The names of the parameters that a torch module holds."""
    held = {id(x) for module in torch_modules(network) for x in module.named_parameters().values()}
    return {name for name, one in network.named_parameters().items() if id(one) in held}


def gpu_for(network: Module, offer: GpuOffer) -> Any:
    """The GPU that the network's torch modules compute on, or None."""
    wanted = any(module.device != "cpu" for module in torch_modules(network))
    return devices.find_gpu(offer) if wanted else None


def replica_attributes(networks: Sequence[Module], group: Group) -> ReplicaAttributes | None:
    """The state in plain attributes of a worker's bound networks, if they have torch modules."""
    replicas = [named_torch_modules(network) for network in networks]
    modules = {name: [x[name].bound.watch_attributes() for x in replicas] for name in replicas[0]}
    return ReplicaAttributes(modules, group) if modules else None
