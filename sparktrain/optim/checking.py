"""Trying out a user's optimizer on the driver, for the mistakes that no fit would show."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError
from sparktrain.optim.layerwise import LayerwiseOptimizer
from sparktrain.optim.optimizer import Optimizer, Step, fresh_state

_LENGTH, _STEPS = 8, 64
_TINY_RATE = 1e-6


def check_optimizer(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if not hasattr(optimizer, "schedule"):
        raise ConfigurationError(f"{name}.__init__ must call super().__init__(lr, schedule).")
    if type(optimizer).update is Optimizer.update:
        raise ConfigurationError(f"{name} must define update(weights, grad, state, step).")
    for slot in optimizer.slots():
        if not str(slot).isidentifier():
            raise ConfigurationError(f"{name} has the slot {slot!r}. Name it like a variable.")
    if not _is_users_rule(optimizer):
        return
    start, *gradients = np.random.default_rng(0).normal(size=(1 + _STEPS, _LENGTH))
    whole = _run_steps(optimizer, start, gradients, slice(None))
    if np.array_equal(whole, start):
        raise ConfigurationError(
            f"{name}.update left the weights as they were. Change them in place, as "
            "`weights -= step.lr * grad` does."
        )
    part = slice(_LENGTH // 2, None)
    if not np.allclose(_run_steps(optimizer, start, gradients, part), whole[part], 1e-9, 0, True):
        raise ConfigurationError(
            f"What {name}.update does to a weight depends on other weights, on chance or on "
            "earlier calls. It gets any span of the weights, so the fit would depend on the worker "
            "count. Keep state in slots and use no norm or mean, or use st.TorchOptimizer."
        )


def require_keeps_weights(optimizer: Optimizer) -> None:
    """Refuse an optimizer that computes the weights from a state which knows nothing of them."""
    if not _is_users_rule(optimizer):
        return
    weights = (start := np.linspace(1, 2, _LENGTH) / 4).copy()
    state = fresh_state(optimizer, weights)
    state.update(optimizer.slots_for_weights(weights))
    step = Step(1, _TINY_RATE, np.empty_like(weights))
    optimizer.update(weights, np.full(_LENGTH, _TINY_RATE), state, step)
    if (np.abs(weights) < start / 100).all():
        raise ConfigurationError(
            f"{type(optimizer).__name__}.update makes the weights of its slots alone, so its first "
            "step would wipe out those of initial=. Have it set the slots from the weights when "
            "step.number is 1, or fit without initial."
        )


def _is_users_rule(optimizer: Optimizer) -> bool:
    """Whether it updates element by element, in code that isn't ours."""
    is_ours = type(optimizer).update.__module__.startswith("sparktrain.")
    return not (is_ours or optimizer.is_foreign or isinstance(optimizer, LayerwiseOptimizer))


def _run_steps(optimizer: Optimizer, start: Array, gradients: list[Array], part: slice) -> Array:
    weights = start[part].copy()
    state = fresh_state(optimizer, weights)
    for number, gradient in enumerate(gradients, 1):
        step = Step(number, 0.1, np.empty_like(weights))
        optimizer.update(weights, gradient[part].copy(), state, step)
    return weights
