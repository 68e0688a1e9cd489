"""Any optimizer of torch, with its parameter groups and a scheduler."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError
from sparktrain.fit.names import listed
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.module import Module
from sparktrain.optim.optimizer import Optimizer
from sparktrain.pytorch import links, torch
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.module import named_torch_modules
from sparktrain.pytorch.optimizer_state import OptimizerState, parameter_ids, step_hooks
from sparktrain.pytorch.tensors import BoundParameter

_EXAMPLE = "st.TorchOptimizer(lambda module: torch.optim.AdamW(module.parameters()))"


class TorchOptimizer(Optimizer):
    """An optimizer of torch. Every worker makes one, and runs it on the whole mean gradient.

    Args:
        optimizer: Makes it, of the torch module that it is given.
        scheduler: Makes a scheduler, of that optimizer and the steps of the whole fit. Those are
            None if nothing limits them. It is stepped after each step.
    """

    is_foreign = True

    def __init__(
        self,
        optimizer: Callable[[Any], Any],
        *,
        scheduler: Callable[[Any, int | None], Any] | None = None,
    ) -> None:
        super().__init__(0.0)
        if not callable(optimizer) or isinstance(optimizer, type):
            raise ConfigurationError(
                "TorchOptimizer needs a function of the module, since each worker makes an "
                f"optimizer of its own. Write {_EXAMPLE}."
            )
        if scheduler is not None and (not callable(scheduler) or isinstance(scheduler, type)):
            raise ConfigurationError(
                f"scheduler must be a function of the optimizer and the total steps, not "
                f"{scheduler!r}. Write scheduler=lambda optimizer, total_steps: ..."
            )
        self.optimizer, self.scheduler = optimizer, scheduler

    def __repr__(self) -> str:
        return f"TorchOptimizer({getattr(self.optimizer, '__name__', '...')})"

    @property
    def slot_count(self) -> int:
        """A guess, since only a worker's first step shows it."""
        return 2


class BoundOptimizer:
    """A `TorchOptimizer`, made of a bound network's module.

    Its settings always come from the user's functions, and only what its steps have written is
    stored. The scheduler is a function of the step, so it is stepped up to there again.

    Args:
        bound: The parameters of the network's torch modules, by the fit's names.
        values: Those, and all others.

    Attributes:
        parameters: Those that it updates.
        has_modes: Whether it has `train()` and `eval()`, as schedule-free optimizers do.
        scheduled: The steps that its scheduler has taken.
    """

    def __init__(
        self,
        described: TorchOptimizer,
        spec: TrainingSpec,
        root: Module,
        bound: Mapping[str, BoundParameter],
        values: Mapping[str, Array],
    ) -> None:
        module = named_torch_modules(root)[holder_of(spec, described)].bound.module
        make, self._schedule = functions_of(described, root)
        optimizer = self._optimizer = make(module)
        _check_optimizer(optimizer, module)
        ours = {}
        for name in (name for name, one in spec.optimizers.items() if one is described):
            storage = as_tensor(values[name])
            ours[name] = bound.get(name) or BoundParameter(
                name, spec.parameters[name], torch.nn.Parameter(storage), storage
            )
        inside = set(map(id, module.parameters()))
        if outside := [one.theirs for one in ours.values() if id(one.theirs) not in inside]:
            optimizer.add_param_group({"params": outside})  # such as a loss's own

        taken = parameter_ids(optimizer)
        self.parameters = {name: one for name, one in ours.items() if id(one.theirs) in taken}
        if left_out := [name for name in ours if name not in self.parameters]:
            warnings.warn(
                f"The torch optimizer was not given {listed(left_out)}, which stay as they are. "
                "Add them to its groups, or to frozen=.",
                stacklevel=1,
            )
        self._scheduler: Any = None
        self.scheduled = 0
        self.has_modes = all(callable(getattr(optimizer, x, None)) for x in ("train", "eval"))
        if self.has_modes:
            self.set_mode(training=True)
        theirs = {name: one.theirs for name, one in self.parameters.items()}
        self.state = OptimizerState(optimizer, theirs, module)

    @property
    def has_hooks(self) -> bool:
        return bool(step_hooks(self._optimizer))

    def step(self, step: int, total_steps: int | None) -> None:
        """Step with the gradients that the parameters have been given, and clear those."""
        if self._schedule:
            if self._scheduler is None:
                self._scheduler = _make_scheduler(self._schedule, self._optimizer, total_steps)
            self._optimizer._opt_called = True  # or torch warns that the scheduler goes first
            while self.scheduled < step:
                self._scheduler.step()
                self.scheduled += 1
        self.state.step()
        for one in self.parameters.values():
            one.theirs.grad = None

    def tree(self) -> dict[str, Any]:
        """With modes, a snapshot's weights are those of `eval()`, so this has the others."""
        weights = {name: one.storage for name, one in self.parameters.items() if self.has_modes}
        return self.state.tree() | {"weights": weights}

    def restore(self, tree: Mapping[str, Any]) -> None:
        self.state.restore(tree)
        for name, weights in tree.get("weights", {}).items():
            self.parameters[name].storage.copy_(weights)

    def set_mode(self, *, training: bool) -> None:
        (self._optimizer.train if training else self._optimizer.eval)()
        for one in self.parameters.values():
            one.write_back()


def linked_to(
    network: Module, optimizer: Optimizer | Mapping[str, Optimizer]
) -> Optimizer | Mapping[str, Optimizer]:
    """Replace each `TorchOptimizer` whose functions hold the user's module with a linked copy."""
    if isinstance(optimizer, Mapping):
        distinct: dict[int, Any] = {id(x): linked_to(network, x) for x in optimizer.values()}
        return {key: distinct[id(one)] for key, one in optimizer.items()}
    if isinstance(optimizer, TorchOptimizer) and (
        linked := links.dumps((optimizer.optimizer, optimizer.scheduler), network)
    ):
        optimizer = copy.copy(optimizer)
        vars(optimizer).update(_linked=linked, optimizer=None, scheduler=None)
        optimizer._arguments = (linked,), {}
    return optimizer


def functions_of(optimizer: TorchOptimizer, network: Module) -> tuple[Any, Any]:
    """The functions that make the optimizer and the scheduler, for this copy of the network."""
    linked = vars(optimizer).get("_linked")
    return links.loads(linked, network) if linked else (optimizer.optimizer, optimizer.scheduler)


def holder_of(spec: TrainingSpec, optimizer: Optimizer) -> str:
    """The name of the torch module that a `TorchOptimizer` is given."""
    for name, module in named_torch_modules(spec.root).items():
        owners = (spec.owners[f"{name}.{inner}".lstrip(".")] for inner in module.named_parameters())
        if any(spec.optimizers.get(owner) is optimizer for owner in owners):
            return name
    raise ConfigurationError(
        "TorchOptimizer needs a torch module to train. For built-in layers, use sparktrain.optim."
    )


def _check_optimizer(optimizer: Any, module: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigurationError(
            f"TorchOptimizer's function must return an optimizer of torch, not a "
            f"{type(optimizer).__name__}. Write {_EXAMPLE}."
        )
    if parameter_ids(optimizer) - set(map(id, module.parameters())):
        raise ConfigurationError(
            "The torch optimizer has parameters of another module than the one that its function "
            f"was given, and those are never trained. Write {_EXAMPLE}."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ConfigurationError(
            f"{type(optimizer).__name__} evaluates the loss several times in a step, which a fit "
            "doesn't do. Choose an optimizer whose step needs no closure."
        )


def _make_scheduler(make: Callable[..., Any], optimizer: Any, total_steps: int | None) -> Any:
    try:
        scheduler = make(optimizer, total_steps)
    except (TypeError, ValueError) as error:
        if total_steps is not None:
            raise
        raise ConfigurationError(
            f"The scheduler could not be made: {error}. Its total_steps is None, since until= sets "
            "no last step. Add epochs=, or triggers.MaxSteps."
        ) from error
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise ConfigurationError(
            "torch's ReduceLROnPlateau needs a score, but a scheduler is stepped after each step "
            "without one. Use an optimizer of sparktrain.optim, with optim.ReduceLROnPlateau."
        )
    if (
        not hasattr(scheduler, "step")
        or getattr(scheduler, "optimizer", optimizer) is not optimizer
    ):
        raise ConfigurationError(
            "scheduler= must return a scheduler of the optimizer that it is given, not "
            f"{scheduler!r}."
        )
    return scheduler
