"""Planned steps: built-in layers allocate and bind once for a shape of input, and then repeat."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array, SparseBatch, aligned_empty
from sparktrain.kernels import products
from sparktrain.kernels.calls import Call, Kernel, SignatureError
from sparktrain.nn.module import Context, Module, Parameter
from sparktrain.nn.recorder import AT_ONCE, Backward, Recorder

logger = logging.getLogger(__name__)

_MOST_PLANS = 64  # of one module. They share their arrays


class BuiltIn(Module):
    """A layer that defines `record_passes`. Its `forward`, `backward` and plans follow from it."""

    _plans: _Plans | None = None
    goes_backward = True  # if not, it keeps nothing of a pass

    def forward(self, x: Any) -> Any:
        if (
            self._plans
            and self.replica_context.follows_plans
            and (plan := self._plans.for_input(x))
        ):
            self._backward: Backward = plan.backward
            return plan.forward(x)
        y, backward = self.record_passes(AT_ONCE, x)
        if self.goes_backward:
            self._backward = backward
        return y

    def backward(self, grad: Any) -> Any:
        return self._backward(grad)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the last pass and the plans, which are bound to this very layer."""
        return {key: x for key, x in vars(self).items() if key not in ("_backward", "_plans")}

    def record_passes(self, recorder: Recorder, x: Any) -> tuple[Any, Backward]:
        raise NotImplementedError

    def plan_steps(self) -> None:
        if can_plan(self):
            self._plans = _Plans(self)


def is_as_built(module: Module) -> bool:
    """False for a user's own layer, and for one of ours whose passes a user has replaced."""
    passes = (getattr(one, "__func__", None) for one in (module.forward, module.backward))
    return tuple(passes) == (BuiltIn.forward, BuiltIn.backward)


def can_plan(module: Module) -> bool:
    return all(is_as_built(one) for _, one in module.named_modules())


def is_trained(module: Module) -> bool:
    return any(parameter.trainable for parameter in module.named_parameters().values())


class _Plans:
    """One module's plans, by the shapes of its input."""

    def __init__(self, module: BuiltIn) -> None:
        self._module = module
        self._known: dict[Hashable, _Plan | None] = {}
        self._memory: list[Array] = []

    def for_input(self, x: Any) -> _Plan | None:
        if type(x) is dict:
            key: Hashable = tuple((name, _signature(one)) for name, one in x.items())
        else:
            key = _signature(x)
        if key not in self._known:
            plan = self._make_plan(x)
            if len(self._known) == _MOST_PLANS:
                del self._known[next(iter(self._known))]
            self._known[key] = plan
        return self._known[key]

    def _make_plan(self, x: Any) -> _Plan | None:
        inputs = x.values() if type(x) is dict else [x]
        if not all(map(self._can_bind, inputs)):
            return None
        planner = _Planner(self._module.replica_context, self._memory)
        try:
            return _Plan(planner, self._module, x)
        except SignatureError as error:
            logger.debug("%r runs without a plan: %s", self._module, error)
            return None
        finally:
            if planner.has_outgrown:  # the earlier plans would keep the smaller arrays alive
                self._known.clear()

    def _can_bind(self, x: Any) -> bool:
        if isinstance(x, SparseBatch):
            return self._module.replica_context.serves  # where all batches have one row
        return bool(_signature(x) and x.size and x.dtype.kind in "fiu")


class _SparseInput(SparseBatch):
    """Each pass fills it with its own arrays, so a layer may read it only in its calls."""

    def __init__(self, like: SparseBatch) -> None:
        vars(self).update(vars(like))

    def to_dense(self) -> Array:
        raise SignatureError("A sparse input can't be made dense in a plan.")


class _Plan:
    """The calls of one pass. What goes in and comes out is copied, so a caller may keep it."""

    def __init__(self, planner: _Planner, module: BuiltIn, x: Any) -> None:
        def like(array: Array | SparseBatch) -> Array | SparseBatch:
            if isinstance(array, SparseBatch):
                return _SparseInput(array)
            return planner.array(array.shape, array.dtype)

        self._context = module.replica_context
        self._x = {name: like(one) for name, one in x.items()} if type(x) is dict else like(x)
        self._y, backward = module.record_passes(planner, self._x)
        self._forward = planner.take()
        if self._context.serves:
            return
        self._grad = trees.mapped(like, self._y)
        self._below = backward(self._grad)
        self._backward = planner.take()

    def forward(self, x: Any) -> Any:
        _copy_into(self._x, x)
        self._forward.run(self._context)
        return _copy_of(self._y)

    def backward(self, grad: Any) -> Any:
        _copy_into(self._grad, grad)
        self._backward.run(self._context)
        return _copy_of(self._below)


class _Calls:
    """A list of calls, with and without those that tell of each layer's end."""

    def __init__(self) -> None:
        self.plain: list[Call] = []
        self.watched: list[Call] = []

    def run(self, context: Context) -> None:
        for call in self.watched if context.between_layers else self.plain:
            call()


class _Planner(Recorder):
    """Binds the calls. Its n-th array lies where the n-th of the module's other plans does."""

    plans = True

    def __init__(self, context: Context, memory: list[Array]) -> None:
        self._context, self._memory = context, memory
        self._arrays = 0
        self._calls = _Calls()
        self.has_outgrown = False

    def take(self) -> _Calls:
        calls, self._calls = self._calls, _Calls()
        return calls

    def array(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        at, nbytes = self._arrays, math.prod(shape) * dtype.itemsize
        self._arrays += 1
        if at == len(self._memory):
            self._memory.append(aligned_empty([nbytes], np.dtype(np.uint8)))
        elif len(self._memory[at]) < nbytes:
            self._memory[at], self.has_outgrown = aligned_empty([nbytes], np.dtype(np.uint8)), True
        return self._memory[at][:nbytes].view(dtype).reshape(shape)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        if isinstance(function, Kernel):
            call = function.bind(*arguments)
        else:
            call = functools.partial(function, *arguments)
        self._calls.plain.append(call)
        self._calls.watched.append(call)

    def multiply(self, product: Kernel, weight: Array, *arrays: Array) -> None:
        if products.beat_blas(weight, len(arrays[0]), self._context.threads):
            self.call(product, *arrays, self._panel)
        else:
            super().multiply(product, weight, *arrays)

    @functools.cached_property
    def _panel(self) -> Array:
        return self.array((products.PANEL_VALUES,), self._context.dtype)

    def layer(self, module: Module, x: Any) -> tuple[Any, Backward]:
        assert isinstance(module, BuiltIn)  # as `can_plan` has seen
        y, backward = module.record_passes(self, x)
        is_needed = module.needs_input_gradient or is_trained(module)
        return y, backward if is_needed else lambda grad: None

    def between_layers(self, network: Module, finished: Module | None = None) -> None:
        parameters = list(finished.named_parameters().values()) if finished else []
        self._calls.watched.append(functools.partial(_tell, self._context, parameters))

    def overwritable(self, grad: Array, dtype: np.dtype) -> Array:
        return self.packed(grad, dtype)

    def lent(self, grad: Array) -> Array:
        return self.copy(grad)


def _tell(context: Context, finished: list[Parameter]) -> None:
    assert context.between_layers
    context.between_layers(finished)


def _signature(x: Any) -> Hashable:
    if type(x) is np.ndarray:
        return x.shape, x.dtype
    return x.width if isinstance(x, SparseBatch) else None


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, dict):
        for name, one in target.items():
            _copy_into(one, source[name])
    elif isinstance(target, SparseBatch):
        vars(target).update(vars(source))
    else:
        target[...] = source.reshape(target.shape)


def _copy_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy_of(one) for name, one in value.items()}
    return None if value is None else value.copy("K")
