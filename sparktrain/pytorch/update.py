"""The user's torch code that runs in an update: hooks on gradients, and torch's optimizers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.binding import TrainableNetwork
from sparktrain.nn.module import Context, Module
from sparktrain.pytorch import devices
from sparktrain.pytorch.bound import BoundModule
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.hooks import EditWatcher, defer_hooks, deferred_hooks, run_deferred_hooks
from sparktrain.pytorch.module import named_torch_modules, torch_modules
from sparktrain.pytorch.optimizer import BoundOptimizer, TorchOptimizer
from sparktrain.pytorch.tensors import (
    BoundParameter,
    as_real,
    as_rows,
    as_theirs,
    dtype_name,
    load_tree,
    outline_of,
    tree_slices,
)
from sparktrain.state.training import Fill, StateSlice
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import Gradients

_HOOK_STREAM = 1
_COMPARED_ELEMENTS = 16  # of each parameter


def has_torch_update(spec: TrainingSpec) -> bool:
    hooked = any(module.blueprint.has_gradient_hooks for module in torch_modules(spec.root))
    return hooked or spec.has_torch_optimizer


class TorchUpdate:
    """A `ForeignUpdate`. Every rank runs it on the whole mean gradient, as one process would.

    Args:
        buffers: The memory of the network's buffers.
        replica: The bound network of a worker's only replica, which the user's code then shares
            with `forward`. Without one it gets a copy of its own, on the same weights.
        in_rounds: Whether this is DistBelief, whose rounds keep nothing but arrays.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        buffers: Mapping[str, Array],
        edits: ParameterEdits,
        group: Group,
        *,
        replica: Module | None = None,
        gpu: Any = None,
        in_rounds: bool = False,
    ) -> None:
        self._spec, self._edits, self._group = spec, edits, group
        self._parameters, self._values = parameters, parameters.views | dict(buffers)
        self._replica, self._gpu, self._in_rounds = replica, gpu, in_rounds
        self._modules: list[BoundModule] = []
        self._optimizers: list[BoundOptimizer] = []
        self._steps = 0  # that this object has taken
        self.has_gradient_hooks = False

    def load(self, fill: Fill) -> None:
        # Only now are there weights, which an optimizer may copy as it is made.
        stored = [load_tree(str(number), fill) for number in range(len(self._described))]
        # A worker that only sends gradients loads in every round, and its optimizers stay new.
        fits = all(stored) or all(one.state.is_new for one in self._optimizers)
        if not (self._modules and fits):
            self._build(resumes=any(stored))
        self._restore(stored)

    def state_slices(self) -> Iterator[StateSlice]:
        for number, tree in enumerate(self._trees()):
            yield from tree_slices(str(number), tree)

    def hook(self, gradients: Gradients, step: int) -> Gradients:
        """Dense gradients are changed in place. One that a hook has set to None is left out."""
        hooked = dict(gradients)
        self._reseed(step, _HOOK_STREAM)
        with self._running(self._watchers):
            for name in reversed([name for name in self._hooked if name in gradients]):
                theirs = self._bound[name].theirs
                gradient = run_deferred_hooks(theirs, _as_gradient(gradients[name], theirs))
                if gradient is None:
                    del hooked[name]
                elif isinstance(gradients[name], SparseRows):
                    hooked[name] = _rows_like(gradient, self._values[name])
                else:
                    as_tensor(gradients[name]).copy_(as_real(gradient.to_dense()))
        return hooked

    def step(self, gradients: Gradients, step: int, total_steps: int | None) -> None:
        if any(step < one.scheduled for one in self._optimizers):
            stored = self._trees()  # a round of DistBelief is run again, or out of its turn
            self._build(resumes=True)
            self._restore(stored)
        for optimizer, watchers in zip(self._optimizers, self._others_watchers, strict=True):
            with self._running(watchers):
                for name, one in optimizer.parameters.items():
                    gradient = gradients.get(name) if one.theirs.requires_grad else None
                    one.theirs.grad = _as_gradient(gradient, one.theirs)
                self._reseed(step)
                optimizer.step(step, total_steps)
        self._steps += 1
        if self._steps == 1:  # refuse now what the first snapshot would
            for number, tree in enumerate(self._trees()):
                outline_of(tree, str(number), {})
        self._check_same_are_trained()
        self._check_only_tensors_changed()
        if self._steps.bit_count() == 1:
            self._check_ranks_agree()

    @property
    def has_modes(self) -> bool:
        return any(one.has_modes and not one.state.is_new for one in self._optimizers)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Meanwhile the weights are those of the optimizers' `eval()`."""
        modal = [one for one in self._optimizers if one.has_modes]
        kept = [(x.storage, x.storage.clone()) for one in modal for x in one.parameters.values()]
        with self._running():
            for one in modal:
                one.set_mode(training=False)
        try:
            yield
        finally:
            with self._running():
                for one in modal:
                    one.set_mode(training=True)
            for storage, before in kept:  # there and back may round, and snapshots go by the clock
                storage.copy_(before)

    @property
    def _described(self) -> list[TorchOptimizer]:
        return [one for one in self._spec.distinct_optimizers if isinstance(one, TorchOptimizer)]

    def _build(self, *, resumes: bool) -> None:
        root = self._replica or self._own_network()
        modules = {name: one.bound for name, one in named_torch_modules(root).items()}
        self._modules = list(modules.values())
        self._bound = {
            self._spec.owners[f"{prefix}.{one.name}".lstrip(".")]: one
            for prefix, module in modules.items()
            for one in module.parameters
        }
        self._attributes = [x.watch_attributes() for x in self._modules if not self._replica]
        self._watchers = self._watchers_without({})
        # What the user's function does to the weights was done when the fit began.
        lasting = [*self._spec.optimizers, *self._spec.buffers, *self._edits.lasting]
        kept = {name: self._values[name].copy() for name in lasting if resumes}
        names = self._names_of_tensors()
        with self._running(self._watchers):
            self._optimizers = [
                BoundOptimizer(one, self._spec, root, self._bound, self._values)
                for one in self._described
            ]
        if added := sorted(self._names_of_tensors() - names):
            what = f"TorchOptimizer's function adds {added[0]!r} to the module"
            _refuse(what, "weights that are laid out beforehand", "the module's __init__ for that")
        self._learning = {
            x: one.ours.trainable and one.theirs.requires_grad for x, one in self._bound.items()
        }
        if self._in_rounds:
            self._check_fit_for_rounds()
        for name, value in kept.items():
            self._values[name][...] = value
        self._edits.accept(trained=self._spec.optimizers)
        # An optimizer's own parameters go unwatched, or torch would pass over its faster kernels.
        self._others_watchers = [self._watchers_without(x.parameters) for x in self._optimizers]
        trained = {x: one.theirs for x, one in self._bound.items() if one.ours.trainable}
        defer_hooks(trained.values())
        self._hooked = [name for name, theirs in trained.items() if any(deferred_hooks(theirs))]
        self.has_gradient_hooks = bool(self._hooked)

    def _reseed(self, *stream: int) -> None:
        """All ranks must take the same step, also if the user's code draws random numbers."""
        devices.reseed(self._modules[0].device, hash((self._spec.seed, *stream)) % 2**63)

    def _own_network(self) -> Module:
        spec = self._spec
        context = Context(spec.dtype, gpu=self._gpu)
        context.edits = self._edits
        gradients = {**spec.views(self._parameters.gradient), **dict.fromkeys(spec.tables)}
        return TrainableNetwork(spec.root, context, self._values, gradients).module

    def _watchers_without(self, left_out: Mapping[str, BoundParameter]) -> list[EditWatcher]:
        """One for each module."""
        skipped = {id(one.theirs) for one in left_out.values()}
        lasting = {id(self._values[name]) for name in self._edits.lasting}
        watchers = []
        for module in self._modules:
            watched = [one for one in module.parameters if id(one.theirs) not in skipped]
            suspects = [one.name for one in watched if id(one.ours.value) in lasting]
            watchers.append(EditWatcher(watched, module.context, suspects, in_update=True))
        return watchers

    @contextlib.contextmanager
    def _running(self, watchers: Sequence[EditWatcher] = ()) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for at, module in enumerate(self._modules):
                stack.enter_context(module.running(watchers[at] if watchers else None))
            yield

    def _trees(self) -> list[dict[str, Any]]:
        return [one.tree() for one in self._optimizers]

    def _restore(self, trees: list[Any]) -> None:
        for optimizer, tree in zip(self._optimizers, trees, strict=True):
            if tree:
                optimizer.restore(tree)

    def _names_of_tensors(self) -> set[str]:
        return {name for one in self._modules for name in one.module.state_dict(keep_vars=True)}

    def _check_same_are_trained(self) -> None:
        for name, one in self._bound.items():
            if one.theirs.requires_grad != self._learning[name]:
                what = f"The optimizer or a hook changes whether {name!r} needs a gradient"
                _refuse(what, "weights that are laid out beforehand", "a second fit, with initial=")

    def _check_fit_for_rounds(self) -> None:
        if any(one.has_modes for one in self._optimizers):
            _refuse("The optimizer has train() and eval()", "DistBelief", "RingAllReduce")
        if changed := list(self._edits.terms(1.0)):
            what = f"TorchOptimizer's function changes {changed[0]!r}"
            _refuse(what, "DistBelief", "RingAllReduce, or change it before the fit")

    def _check_only_tensors_changed(self) -> None:
        for name in (name for one in self._attributes for name in one.changed_names()):
            where = "DistBelief" if self._in_rounds else "several replicas in a worker"
            way = "a persistent buffer, or RingAllReduce with one replica"
            _refuse(f"The optimizer or a hook changes the module's {name!r}", where, way)

    def _check_ranks_agree(self) -> None:
        """A hook that reads what `forward` left in the module gets another answer on each rank."""
        has_hooks = self._hooked or any(one.has_hooks for one in self._optimizers)
        if self._group.size == 1 or not has_hooks:
            return
        changing = [*self._spec.optimizers, *self._edits.lasting, *self._edits.names]
        first, *others = all_gather_trees(
            self._group, {x: _sample(self._values[x]) for x in changing}
        )
        for name, sample in first.items():
            theirs = [one[name] for one in others if name in one]
            if theirs and not np.allclose(theirs, sample, 1e-4, 1e-6, equal_nan=True):
                what = f"A hook has given each worker another {name!r}, from that worker's own rows"
                way = "a persistent buffer for what it reads, or workers=1"
                _refuse(what, "several workers", way)


def _refuse(what: str, where: str, way: str) -> None:
    """All that can't give PyTorch's result ends here."""
    raise ConfigurationError(f"{what}, which can't be exact with {where}. Use {way}.")


def _sample(value: Array) -> Array:
    return np.array(value.reshape(-1)[:: value.size // _COMPARED_ELEMENTS + 1])


def _as_gradient(gradient: Array | SparseRows | None, parameter: Any) -> Any:
    import torch

    if gradient is None:
        return None
    if isinstance(gradient, SparseRows):
        indices = as_tensor(gradient.indices[None]).to(parameter.device)
        rows = as_tensor(gradient.rows).to(parameter)
        return torch.sparse_coo_tensor(indices, rows, parameter.shape, check_invariants=False)
    return as_theirs(as_tensor(gradient), dtype_name(parameter), parameter.device)


def _rows_like(gradient: Any, table: Array) -> SparseRows:
    found = as_rows(gradient.coalesce() if gradient.is_sparse else gradient)
    found.rows = np.asarray(found.rows.astype(table.dtype), like=table)
    return found
