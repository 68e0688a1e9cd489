"""The state that a torch module keeps in plain attributes, and in buffers that aren't persistent.

Numbers, strings and tensors that keep their shape are state. A layer that changes anything else
keeps a cache, which its other attributes may describe, so all of them stay each replica's own.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.pytorch.tensors import (
    as_array,
    as_real,
    load_tree,
    storages,
    transient_buffers,
    tree_slices,
)
from sparktrain.state.training import Fill, Section, StateSlice

Changes: TypeAlias = dict[str, dict[str, Any]]  # by layer, and then by attribute

_PLAIN = bool, int, float, str, type(None)
_MOST_UNSEARCHED_STEPS = 256


class _Size(NamedTuple):
    """What is noted of a list, a dict or a set."""

    length: int


class Attributes:
    """Those of one module's layers, compared with what they were at first."""

    def __init__(self, module: Any, state: Sequence[Any]) -> None:
        """`state` has its parameters and persistent buffers, whose views are left out."""
        self.module, scripted = module, sys.modules["torch"].jit.ScriptModule
        self._layers = {
            x: one for x, one in module.named_modules() if not isinstance(one, scripted)
        }
        self._memory = storages(state)
        self._first = {
            prefix: {name: _noted(value) for name, value in self._of(prefix).items()}
            for prefix in self._layers
        }

    def changed_names(self) -> list[str]:
        """Of all that has changed, be it state, a cache or the layer's hooks."""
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
        set_attributes(
            self.module, {x: {name: self._first[x][name] for name in own} for x, own in now}
        )
        set_attributes(self.module, changes)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """What is done to them meanwhile is undone."""
        state = {
            x: {name: _noted(one) for name, one in own.items()} for x, own in self.changes().items()
        }
        before = [(one, dict(vars(one)), _transient(one)) for one in self._layers.values()]
        yield
        for layer, attributes, buffers in before:
            vars(layer).clear()
            vars(layer).update(attributes)
            for name in transient_buffers(layer):
                setattr(layer, name, buffers.get(name))
        self.restore(state)

    def _of(self, prefix: str) -> dict[str, Any]:
        layer = self._layers[prefix]
        # The old weight_norm, and pruning, compute an attribute from parameters before each pass.
        derived = {
            x.removesuffix("_v").removesuffix("_orig")
            for x, _ in layer.named_parameters(recurse=False)
        }
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in (vars(layer) | _transient(layer)).items()
            if name not in derived
            if not (_is_dense(value) and storages([value]) <= self._memory)
        }

    def _changed(self, prefix: str) -> dict[str, Any]:
        first, now = self._first[prefix], self._of(prefix)
        return {name: x for name, x in now.items() if name not in first or _differs(first[name], x)}


class ReplicaAttributes:
    """`StepAttributes`. Floats become the replicas' mean, as buffers do.

    Looking through all layers takes long, so it is done in the first steps and ever more rarely.
    In between, only the layers that were found to change are combined.

    Args:
        modules: By the name of each of the network's torch modules, each replica's `Attributes`.
    """

    def __init__(self, modules: Mapping[str, Sequence[Attributes]], group: Group) -> None:
        self.modules, self._group = modules, group
        self._changing: dict[str, list[str]] | None = None
        self._stored: set[str] = set()
        self._has_loaded = False

    def slices(self) -> Iterator[StateSlice]:
        for name, (first, *_) in self.modules.items():
            if (changes := first.changes()) or name in self._stored:
                yield from tree_slices(_key(name), changes, Section.WEIGHTS)

    def stored_slices(self, fill: Fill, section: Section) -> Iterator[StateSlice]:
        for name in self.modules:
            if changes := stored_changes(name, fill, section):
                yield from tree_slices(_key(name), changes, section)

    def load(self, fill: Fill) -> None:
        self._changing = None
        for name, replicas in self.modules.items():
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
            for one in (one for replicas in self.modules.values() for one in replicas):
                stack.enter_context(one.unchanged())
            yield

    def commit(self, rows: Sequence[int], step: int) -> None:
        searches = (step + 1).bit_count() == 1 or not step % _MOST_UNSEARCHED_STEPS
        everywhere: Mapping[str, list[str] | None] = dict.fromkeys(self.modules)
        wanted = everywhere if searches or self._changing is None else self._changing
        if not wanted or self._group.size == len(rows) == 1:
            return
        own = [
            (count, {x: _as_arrays(self.modules[x][at].changes(wanted[x])) for x in wanted})
            for at, count in enumerate(rows)
            if count
        ]
        everyone = [one for of_rank in all_gather_trees(self._group, own) for one in of_rank]
        self._changing = {}
        for name in wanted if everyone else ():
            parts = [(count, changes[name]) for count, changes in everyone]
            if layers := list(dict.fromkeys(x for _, changes in parts for x in changes)):
                self._changing[name] = layers
            combined = {x: _combined([(n, own.get(x, {})) for n, own in parts]) for x in layers}
            for one in self.modules[name]:
                set_attributes(one.module, combined)


def stored_changes(name: str, fill: Fill, section: Section = Section.WEIGHTS) -> Changes:
    """Those of the network's torch module of this name."""
    return load_tree(_key(name), fill, section) or {}


def set_attributes(module: Any, changes: Mapping[str, Mapping[str, Any]]) -> None:
    for prefix, values in changes.items():
        layer = module.get_submodule(prefix)
        buffers = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
        others = [x for name, x in (vars(layer) | buffers).items() if name not in values]
        for name, value in values.items():
            if type(value) not in _PLAIN:
                value = _written(getattr(layer, name), value, others, module)
            setattr(layer, name, value)


def _written(old: Any, value: Any, others: Sequence[Any], module: Any) -> Any:
    """In place, since a closure may hold it too, unless it is among the unchanged `others`."""
    import torch

    new = as_real(torch.as_tensor(value))
    if type(old) in _PLAIN:
        return new.to(next((one.device for one in module.parameters()), "cpu"), copy=True)
    if _is_dense(old) and as_real(old).shape == new.shape:  # or else it has become a cache here
        if old.grad_fn or not old.is_contiguous() or any(old is other for other in others):
            old = old.detach().clone(memory_format=torch.contiguous_format)
        as_real(old.data).copy_(new)
    return old


def _transient(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name, None) for name in transient_buffers(layer)}


def _key(name: str) -> str:
    return f"{name}#attributes"


def _as_arrays(changes: Changes) -> Changes:
    return {
        prefix: {name: as_array(x) if _is_dense(x) else x for name, x in values.items()}
        for prefix, values in changes.items()
    }


def _combined(parts: Sequence[tuple[int, Mapping[str, Any]]]) -> dict[str, Any]:
    """Of one layer. Nothing, unless the replicas agree on all that has no mean."""
    _, first = parts[0]
    if any(values.keys() != first.keys() for _, values in parts):
        return {}
    combined, all_rows = {}, sum(rows for rows, _ in parts)
    for name, value in first.items():
        others = [(rows, values[name]) for rows, values in parts[1:]]
        if all(np.array_equal(value, other) for _, other in others):
            combined[name] = value
        elif {_form(values[name]) for _, values in parts} == {("f", np.shape(value))}:
            combined[name] = value + sum((x - value) * (rows / all_rows) for rows, x in others)
        else:
            return {}
    return combined


def _form(value: Any) -> tuple[str, tuple[int, ...]]:
    return np.asarray(value).dtype.kind, np.shape(value)


def _is_dense(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_tensor = type(value) is torch.Tensor and value.layout == torch.strided
    return is_tensor and not (value.is_quantized or value.is_nested or value.is_meta)


def _is_alike(first: Any, value: Any) -> bool:
    if _is_dense(value) and type(first) in (int, float):  # a running mean that began as 0
        return value.is_floating_point() and value.ndim <= 1
    if _is_dense(value):
        return _is_dense(first) and (first.shape, first.dtype) == (value.shape, value.dtype)
    return type(value) in _PLAIN and type(first) in _PLAIN


def _noted(value: Any) -> Any:
    """What a later value is compared with."""
    if _is_dense(value):
        return value.detach().clone()
    return _Size(len(value)) if isinstance(value, dict | list | set) else value


def _differs(noted: Any, value: Any) -> bool:
    if _is_dense(value):
        if not (_is_dense(noted) and _is_alike(noted, value)):
            return True
        noted = noted.to(value.device)
        return not (
            noted.equal(value) or ((noted == value) | (noted.isnan() & value.isnan())).all()
        )
    value = _noted(value)
    return value is not noted and not (
        type(value) in (*_PLAIN, _Size) and repr(value) == repr(noted)
    )


@functools.cache
def _torchs_own() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module())) - {"training"}
