"""The state that a torch module keeps in plain attributes, and in buffers that aren't persistent.

Numbers, strings and tensors that keep their shape are state. A layer that changes anything else
keeps a cache, which its other attributes may describe, so all of them stay each replica's own.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sparktrain.collective.group import Group, all_gather_trees
from sparktrain.pytorch import tensors, torch
from sparktrain.state.training import Fill, Section, StateSlice

Changes: TypeAlias = dict[str, dict[str, Any]]  # by layer, and then by attribute

_PLAIN = bool, int, float, str, type(None)
_MOST_UNSEARCHED_STEPS = 256


class Attributes:
    """Compares the attributes of one module's layers with what they were at first.

    Args:
        held: Its parameters and persistent buffers, whose views are left out.
    """

    def __init__(self, module: Any, held: Iterable[Any]) -> None:
        self.module, self._held = module, tensors.storages(held)
        layers = module.named_modules()
        self._layers = {x: one for x, one in layers if not isinstance(one, torch.jit.ScriptModule)}
        self._first = {prefix: _record_all(self._values(prefix)) for prefix in self._layers}

    def changed_names(self) -> list[str]:
        """All that has changed, be it state, a cache or a layer's hooks."""
        return [f"{x}.{name}".lstrip(".") for x in self._layers for name in self._changed(x)]

    def changes(self, layers: Sequence[str] | None = None) -> Changes:
        """The state that has changed, in these layers or in all."""
        found = {}
        for prefix in self._layers if layers is None else layers:
            changed = {
                name: value
                for name, value in self._changed(prefix).items()
                if name not in _torchs_own() and getattr(value, "grad_fn", None) is None
            }
            first = self._first[prefix]
            if changed and all(x in first and _is_alike(first[x], changed[x]) for x in changed):
                found[prefix] = changed
        return found

    def restore(self, changes: Changes) -> None:
        """Undo all changes to the state, and make these."""
        now = self.changes().items()
        first = {x: {name: self._first[x][name] for name in own} for x, own in now}
        set_attributes(self.module, first)
        set_attributes(self.module, changes)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """What is done to them meanwhile is undone."""
        state = {prefix: _record_all(own) for prefix, own in self.changes().items()}
        before = [(one, dict(vars(one)), _transient(one)) for one in self._layers.values()]
        yield
        for layer, attributes, buffers in before:
            vars(layer).clear()
            vars(layer).update(attributes)
            for name in tensors.transient_buffers(layer):
                setattr(layer, name, buffers.get(name))
        self.restore(state)

    def _values(self, prefix: str) -> dict[str, Any]:
        layer = self._layers[prefix]
        # The old weight_norm, and pruning, compute an attribute from parameters before each pass.
        own = dict(layer.named_parameters(recurse=False))
        derived = {name.removesuffix("_v").removesuffix("_orig") for name in own}
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in (vars(layer) | _transient(layer)).items()
            if name not in derived
            if not (_is_dense(value) and tensors.storages([value]) <= self._held)
        }

    def _changed(self, prefix: str) -> dict[str, Any]:
        first, now = self._first[prefix], self._values(prefix)
        return {name: x for name, x in now.items() if name not in first or _differs(first[name], x)}


class ReplicaAttributes:
    """Keeps the attributes of all replicas alike. Floats become their mean, as buffers do.

    Looking through all layers takes long, so it is done in the first steps and ever more rarely.
    In between, only the layers that were found to change are combined.

    Args:
        modules: By the name of each of the network's torch modules, each replica's `Attributes`.
    """

    def __init__(self, modules: Mapping[str, Sequence[Attributes]], group: Group) -> None:
        self._modules, self._group = modules, group
        self._changing: Mapping[str, list[str] | None] = dict.fromkeys(modules)  # None for all
        self._stored: set[str] = set()
        self._has_loaded = False

    def slices(self) -> Iterator[StateSlice]:
        for name, (first, *_) in self._modules.items():
            if (changes := first.changes()) or name in self._stored:
                yield from tensors.tree_slices(_key(name), changes, Section.WEIGHTS)

    def stored_slices(self, fill: Fill, section: Section) -> Iterator[StateSlice]:
        for name in self._modules:
            if changes := stored_changes(name, fill, section):
                yield from tensors.tree_slices(_key(name), changes, section)

    def load(self, fill: Fill) -> None:
        self._changing = dict.fromkeys(self._modules)
        for name, replicas in self._modules.items():
            if changes := stored_changes(name, fill):
                self._stored.add(name)
            for one in replicas:
                # At first there is nothing to undo, but what a `TorchOptimizer` has set up.
                if self._has_loaded:
                    one.restore(changes)
                else:
                    set_attributes(one.module, changes)
        self._has_loaded = True

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for one in (one for replicas in self._modules.values() for one in replicas):
                stack.enter_context(one.unchanged())
            yield

    def commit(self, rows: Sequence[int], step: int) -> None:
        """Combine the state of all ranks' replicas. This rank's had these `rows`."""
        searches = (step + 1).bit_count() == 1 or not step % _MOST_UNSEARCHED_STEPS
        wanted = dict.fromkeys(self._modules) if searches else self._changing
        if not wanted or self._group.size == len(rows) == 1:
            return
        own = [
            (count, {x: _as_arrays(self._modules[x][at].changes(wanted[x])) for x in wanted})
            for at, count in enumerate(rows)
            if count
        ]
        everyone = [one for of_rank in all_gather_trees(self._group, own) for one in of_rank]
        self._changing = changing = {}
        for name in wanted:
            parts = [(count, changes[name]) for count, changes in everyone]
            if layers := list(dict.fromkeys(x for _, changes in parts for x in changes)):
                changing[name] = layers
            combined = {x: _combine([(n, own.get(x, {})) for n, own in parts]) for x in layers}
            for one in self._modules[name]:
                set_attributes(one.module, combined)


def stored_changes(name: str, fill: Fill, section: Section = Section.WEIGHTS) -> Changes:
    """The changes that a stored state has for the network's torch module of this name."""
    return tensors.load_tree(_key(name), fill, section) or {}


def set_attributes(module: Any, changes: Changes) -> None:
    for prefix, values in changes.items():
        layer = module.get_submodule(prefix)
        buffers = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
        others = [x for name, x in (vars(layer) | buffers).items() if name not in values]
        for name, value in values.items():
            if type(value) not in _PLAIN:
                value = _overwrite(getattr(layer, name), value, others, module)
            setattr(layer, name, value)


def _overwrite(old: Any, value: Any, others: Sequence[Any], module: Any) -> Any:
    """Write in place, since a closure may hold it too, unless one of `others` is the same."""
    new = tensors.as_real(torch.as_tensor(value, device="cpu"))
    if type(old) in _PLAIN:
        return new.to(next((one.device for one in module.parameters()), "cpu"), copy=True)
    if _is_dense(old) and tensors.as_real(old).shape == new.shape:  # or it has become a cache here
        if old.grad_fn or not old.is_contiguous() or any(old is other for other in others):
            old = old.detach().clone(memory_format=torch.contiguous_format)
        tensors.as_real(old.data).copy_(new)
    return old


def _key(name: str) -> str:
    return f"{name}#attributes"


def _transient(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name, None) for name in tensors.transient_buffers(layer)}


def _as_arrays(changes: Changes) -> Changes:
    return {
        prefix: {name: tensors.as_array(x) if _is_dense(x) else x for name, x in values.items()}
        for prefix, values in changes.items()
    }


def _combine(parts: Sequence[tuple[int, Mapping[str, Any]]]) -> dict[str, Any]:
    """One layer's state, of each replica's rows and changes. Nothing, if any but floats differ."""
    (_, first), *others = parts
    if any(values.keys() != first.keys() for _, values in others):
        return {}
    combined, all_rows = dict(first), sum(rows for rows, _ in parts)
    for name, value in first.items():
        if not all(np.array_equal(value, values[name]) for _, values in others):
            arrays = [np.asarray(values[name]) for _, values in parts]
            if any((one.dtype.kind, one.shape) != ("f", np.shape(value)) for one in arrays):
                return {}
            combined[name] = value + sum((x[name] - value) * (n / all_rows) for n, x in others)
    return combined


def _is_dense(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and value.layout == torch.strided
    return is_tensor and not (value.is_quantized or value.is_nested or value.is_meta)


def _is_alike(first: Any, value: Any) -> bool:
    if _is_dense(value) and type(first) in (int, float):  # a running mean that began as 0
        return value.is_floating_point() and value.ndim <= 1
    if _is_dense(value):
        return _is_dense(first) and (first.shape, first.dtype) == (value.shape, value.dtype)
    return type(value) in _PLAIN and type(first) in _PLAIN


def _record_all(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.detach().clone() if _is_dense(x) else _record(x) for name, x in values.items()}


def _record(value: Any) -> Any:
    """What a later value is compared with. Of a collection, only the length counts."""
    return range(len(value)) if isinstance(value, dict | list | set) else value


def _differs(recorded: Any, value: Any) -> bool:
    if _is_dense(value):
        if not (_is_dense(recorded) and _is_alike(recorded, value)):
            return True
        old = recorded.to(value.device)
        return not (old.equal(value) or ((old == value) | (old.isnan() & value.isnan())).all())
    value = _record(value)
    if value is recorded:
        return False
    return type(value) not in (*_PLAIN, range) or repr(value) != repr(recorded)  # NaN equals NaN


@functools.cache
def _torchs_own() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module())) - {"training"}
