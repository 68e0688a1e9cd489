"""The user's torch code that runs in an update: hooks on gradients, and torch's optimizers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, stayed_finite
from sparktrain.collective.group import Group, all_gather_trees
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.binding import TrainableNetwork
from sparktrain.nn.module import Context, Module
from sparktrain.pytorch import devices, tensors, torch
from sparktrain.pytorch.bound import BoundModule
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.hooks import EditWatcher, defer_hooks, deferred_hooks, run_deferred_hooks
from sparktrain.pytorch.module import named_torch_modules, torch_modules
from sparktrain.pytorch.optimizer import BoundOptimizer, TorchOptimizer
from sparktrain.state.training import Fill, StateSlice
from sparktrain.worker.dense import spans_by_optimizer
from sparktrain.worker.groups import FlatParameters, ParameterGroup, ReplicatedGroup, Update
from sparktrain.worker.step import ReplicaResult, StepSums
from sparktrain.worker.tables.sharded import ShardedTables
from sparktrain.worker.untrained import Untrained

_HOOK_STREAM = 1
_COMPARED_ELEMENTS = 16  # of each parameter
_FIXED_LAYOUT = "weights that are laid out beforehand"


def has_torch_update(spec: TrainingSpec) -> bool:
    hooked = any(module.blueprint.has_gradient_hooks for module in torch_modules(spec.root))
    return hooked or spec.has_torch_optimizer


class TorchGroup(ReplicatedGroup):
    """Every rank runs the user's code on the whole mean gradient, as one process would.

    Args:
        holders: The replicated groups that hold the weights, and that sum and clip the gradient.
        sharded: The group of the sharded tables, which the user's code never sees.
        replica: The bound network of a worker's only replica, which the user's code then shares
            with `forward`. Without one it gets a copy of its own, on the same weights.
        in_rounds: Whether this is DistBelief, whose rounds keep nothing but arrays.
    """

    runs_users_code = True

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        ranks: Group,
        holders: Sequence[ParameterGroup],
        untrained: Untrained,
        *,
        sharded: ShardedTables | None = None,
        replica: Module | None = None,
        gpu: Any = None,
        in_rounds: bool = False,
    ) -> None:
        super().__init__(ranks)
        self._spec, self._parameters, self._ranks, self._holders = spec, parameters, ranks, holders
        self._edits, self._values = untrained.edits, parameters.views | untrained.buffers.views[0]
        self._sharded = sharded
        self._replica, self._gpu, self._in_rounds = replica, gpu, in_rounds
        self._described = [x for x in spec.distinct_optimizers if isinstance(x, TorchOptimizer)]
        spans = spans_by_optimizer(spec, [(0, len(parameters.weights))])
        self._spans = [slice(start, stop) for start, stop, x in spans if x in self._described]
        self._tables = [name for name in spec.tables if spec.optimizers[name] in self._described]
        self._modules: list[BoundModule] = []
        self._optimizers: list[BoundOptimizer] = []
        self._hooked: list[str] = []
        self._before: list[tuple[Array, Array | slice, Array]] = []  # where, and the old weights
        self._steps = 0  # that this object has taken
        self._has_diverged = False

    def state(self) -> Iterator[StateSlice]:
        for number, optimizer in enumerate(self._optimizers):
            yield from tensors.tree_slices(str(number), optimizer.tree())

    def load(self, fill: Fill) -> None:
        # Only now are there weights, which an optimizer may copy as it is made.
        trees = [tensors.load_tree(str(number), fill) for number in range(len(self._described))]
        # A worker that only sends gradients loads in every round, and its optimizers stay new.
        reusable = all(trees) or all(one.state.is_new for one in self._optimizers)
        if not (self._modules and reusable):
            self._build(resumes=any(trees))
        self._restore(trees)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[bool]:
        """Meanwhile the weights are those of `eval()`, for optimizers that have it."""
        # After a divergence the optimizer's state is not finite, so only the weights are good.
        optimizers = [] if self._has_diverged else self._optimizers
        modal = [one for one in optimizers if one.has_modes and not one.state.is_new]
        kept = [(x.storage, x.storage.clone()) for one in modal for x in one.parameters.values()]
        self._set_mode(modal, training=False)
        try:
            yield bool(modal)
        finally:
            self._set_mode(modal, training=True)
            for storage, before in kept:  # there and back may round, and snapshots go by the clock
                storage.copy_(before)

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        self._before = []

    @property
    def has_gradient_hooks(self) -> bool:
        return bool(self._hooked)

    def run_hooks(self, sums: StepSums) -> StepSums:
        """The hooks see the mean gradient. One that they set to None counts as unused."""
        factor, tables = 1 / (sums.scale * sums.weight), self._parameters.row_gradients
        self._parameters.gradient *= factor
        for table in tables.values():
            table.rows *= factor
        dense, unused = self._spec.views(self._parameters.gradient), set(sums.unused)
        self._reseed(sums.step, _HOOK_STREAM)
        with self._running(self._all_watchers):
            for name in reversed(self._hooked):
                theirs, rows = self._bound[name].theirs, tables.get(name)
                given = _as_gradient(dense[name] if rows is None else rows, theirs)
                if given is None or name in unused:
                    continue
                left = run_deferred_hooks(theirs, given)
                if rows is not None:
                    tables[name] = _rows_like(left, rows)
                elif left is None:
                    dense[name].fill(0)
                    unused.add(name)
                else:
                    as_tensor(dense[name]).copy_(tensors.as_real(left.to_dense()))
        norm = sum(group.squared_norm() for group in self._holders)
        norm += self._sharded.scale_gradient(factor) if self._sharded else 0
        return sums._replace(scale=1 / sums.weight, squared_norm=norm, unused=frozenset(unused))

    def update(self, update: Update) -> bool:
        step, gradients = update.sums.step, self._take_gradients(update)
        if any(step < one.scheduled for one in self._optimizers):
            # A round of DistBelief is run again, or out of its turn, and schedulers can't go back.
            trees = [one.tree() for one in self._optimizers]
            self._build(resumes=True)
            self._restore(trees)
        with self._running(self._step_watchers):
            for optimizer in self._optimizers:
                for name, one in optimizer.parameters.items():
                    gradient = gradients.get(name) if one.theirs.requires_grad else None
                    one.theirs.grad = _as_gradient(gradient, one.theirs)
                self._reseed(step)
                optimizer.step(step, update.total_steps)
            for one in self._stepped:
                one.write_back()
        self._steps += 1
        self._check_step()
        return all(stayed_finite(old, weights[where]) for weights, where, old in self._before)

    def roll_back(self) -> None:
        self._has_diverged = True
        for weights, where, old in self._before:
            weights[where] = old

    def _take_gradients(self, update: Update) -> dict[str, Array | SparseRows]:
        """The clipped mean, in new memory, since an optimizer may keep what it is given.

        The spent gradient then keeps the weights for `roll_back`.
        """
        flat = self._parameters
        dense = self._spec.views(flat.gradient * update.factor) if self._spans else {}
        gradients: dict[str, Array | SparseRows] = {
            name: gradient for name, gradient in dense.items() if name not in update.sums.unused
        }
        self._before = [(flat.weights, span, flat.gradient[span]) for span in self._spans]
        for span in self._spans:
            flat.gradient[span] = flat.weights[span]
        for name in self._tables:
            table, touched = flat.views[name], flat.row_gradients[name]
            self._before.append((table, touched.indices, table.take(touched.indices, axis=0)))
            gradients[name] = SparseRows(touched.indices, touched.rows * update.factor)
        return gradients

    def _build(self, *, resumes: bool) -> None:
        """Run the user's functions that make the optimizers."""
        spec, root = self._spec, self._replica or self._bind_own_network()
        modules = {name: one.bound for name, one in named_torch_modules(root).items()}
        self._modules = list(modules.values())
        self._bound = {
            spec.owners[f"{prefix}.{one.name}".lstrip(".")]: one
            for prefix, module in modules.items()
            for one in module.parameters
        }
        self._attributes = [x.watch_attributes() for x in self._modules if not self._replica]
        self._all_watchers = self._make_watchers()
        # What the functions do to the weights was done when the fit began.
        changing = [*spec.optimizers, *spec.buffers, *self._edits.lasting]
        kept = {x: self._values[x].copy() for x in changing if resumes and x in self._values}
        names = self._tensor_names()
        with self._running(self._all_watchers):
            self._optimizers = [
                BoundOptimizer(one, spec, root, self._bound, self._values)
                for one in self._described
            ]
        self._check_built(added=self._tensor_names() - names)
        for name, value in kept.items():
            self._values[name][...] = value
        self._edits.accept(trained=spec.optimizers)
        # The optimizers' own parameters go unwatched, or torch would pass over its faster kernels.
        self._stepped = [x for one in self._optimizers for x in one.parameters.values()]
        self._step_watchers = self._make_watchers(but=self._stepped)
        trained = {x: one.theirs for x, one in self._bound.items() if one.ours.trainable}
        self._learning = {name for name, theirs in trained.items() if theirs.requires_grad}
        defer_hooks(trained.values())
        self._hooked = [name for name, theirs in trained.items() if any(deferred_hooks(theirs))]

    def _restore(self, trees: list[Any]) -> None:
        for optimizer, tree in zip(self._optimizers, trees, strict=True):
            if tree:
                optimizer.restore(tree)

    def _bind_own_network(self) -> Module:
        spec, context = self._spec, Context(self._spec.dtype, gpu=self._gpu)
        context.edits = self._edits
        gradients = {**spec.views(self._parameters.gradient), **dict.fromkeys(spec.tables)}
        return TrainableNetwork(spec.root, context, self._values, gradients).module

    def _make_watchers(self, but: Iterable[tensors.BoundParameter] = ()) -> list[EditWatcher]:
        """Make one for each module, which watches all its parameters `but` these."""
        skipped = {id(one.theirs) for one in but}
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

    def _set_mode(self, optimizers: Sequence[BoundOptimizer], *, training: bool) -> None:
        for one in optimizers:
            with self._running():
                one.set_mode(training=training)

    def _reseed(self, *stream: int) -> None:
        """All ranks must take the same step, also if the user's code draws random numbers."""
        devices.reseed(self._modules[0].device, hash((self._spec.seed, *stream)) % 2**63)

    def _tensor_names(self) -> set[str]:
        return {name for one in self._modules for name in one.module.state_dict(keep_vars=True)}

    # All of the user's code that can't give PyTorch's result is refused from here on.

    def _check_built(self, added: set[str]) -> None:
        if added:
            what = f"TorchOptimizer's function adds {min(added)!r} to the module"
            _refuse(what, _FIXED_LAYOUT, "the module's __init__ for that")
        if self._in_rounds and any(one.has_modes for one in self._optimizers):
            _refuse("The optimizer has train() and eval()", "DistBelief", "RingAllReduce")
        if self._in_rounds and (changed := self._edits.terms(1.0)):
            what = f"TorchOptimizer's function changes {min(changed)!r}"
            _refuse(what, "DistBelief", "RingAllReduce, or change it before the fit")

    def _check_step(self) -> None:
        if self._steps == 1:  # refuse now what the first snapshot would
            for number, optimizer in enumerate(self._optimizers):
                tensors.outline_of(optimizer.tree(), str(number), {})
        for name, one in self._bound.items():
            if one.theirs.requires_grad != (name in self._learning):
                what = f"The optimizer or a hook changes whether {name!r} needs a gradient"
                _refuse(what, _FIXED_LAYOUT, "a second fit, with initial=")
        if names := [name for one in self._attributes for name in one.changed_names()]:
            where = "DistBelief" if self._in_rounds else "several replicas in a worker"
            way = "a persistent buffer, or RingAllReduce with one replica"
            _refuse(f"The optimizer or a hook changes the module's {names[0]!r}", where, way)
        if self._steps.bit_count() == 1 and self._ranks.size > 1:
            self._check_ranks_agree()

    def _check_ranks_agree(self) -> None:
        """A hook that reads what `forward` left in the module gets another answer on each rank."""
        if not (self._hooked or any(one.has_hooks for one in self._optimizers)):
            return
        changing = [*self._spec.optimizers, *self._edits.lasting, *self._edits.names]
        samples = {name: _sample(self._values[name]) for name in changing if name in self._values}
        first, *others = all_gather_trees(self._ranks, samples)
        for name, sample in first.items():
            theirs = [one[name] for one in others if name in one]
            if theirs and not np.allclose(theirs, sample, 1e-4, 1e-6, equal_nan=True):
                what = f"A hook has given each worker another {name!r}, from that worker's own rows"
                way = "a persistent buffer for what it reads, or workers=1"
                _refuse(what, "several workers", way)


def _refuse(what: str, where: str, way: str) -> NoReturn:
    raise ConfigurationError(f"{what}, which can't be exact with {where}. Use {way}.")


def _sample(value: Array) -> Array:
    return np.array(value.reshape(-1)[:: value.size // _COMPARED_ELEMENTS + 1])


def _as_gradient(gradient: Array | SparseRows | None, parameter: Any) -> Any:
    """Convert our gradient to torch's. A table of which no row was used has none."""
    if gradient is None or (isinstance(gradient, SparseRows) and not len(gradient.indices)):
        return None
    if isinstance(gradient, SparseRows):
        indices = as_tensor(gradient.indices[None]).to(parameter.device)
        rows = as_tensor(gradient.rows).to(parameter)
        return torch.sparse_coo_tensor(
            indices, rows, parameter.shape, device=parameter.device, check_invariants=False
        )
    return tensors.as_theirs(as_tensor(gradient), tensors.dtype_name(parameter), parameter.device)


def _rows_like(gradient: Any, like: SparseRows) -> SparseRows:
    """A table's gradient as we have it, in the type and on the device of `like`."""
    if gradient is None:
        return SparseRows(like.indices[:0], like.rows[:0])
    found = tensors.as_rows(gradient.coalesce() if gradient.is_sparse else gradient)
    found.rows = np.asarray(found.rows.astype(like.rows.dtype), like=like.rows)
    return found
