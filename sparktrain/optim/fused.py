"""Which optimizers the kernels can take a step of, and with what numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.kernels import library
from sparktrain.kernels.optimizers import (
    Rule,
    Settings,
    bind_row_update,
    bind_rowwise_adagrad,
    bind_update,
)
from sparktrain.optim.adagrad import Adagrad, RMSprop
from sparktrain.optim.adam import Adam, AdamW
from sparktrain.optim.optimizer import Optimizer, Slots, Step
from sparktrain.optim.schedule_free import AdamWScheduleFree, coefficients
from sparktrain.optim.sgd import SGD

# Steps on a multiple of the gradient, and returns whether the weights stayed finite.
Update: TypeAlias = Callable[[float, Step], bool]
RowUpdate: TypeAlias = Callable[[SparseRows, float, Step], bool]


class _Fused(NamedTuple):
    """One pass that does what an optimizer's `update` does. Its slots are in the same order."""

    rule: Rule
    settings: Callable[[Any, Step], Settings]  # of the optimizer


def bind_fused(
    optimizer: Optimizer, weights: Array, state: Slots, gradient: Array
) -> Update | None:
    """As `bind_update`. None where only the optimizer's own `update` will do, as on a GPU."""
    if not (fused := _find_fused(optimizer, weights)):
        return None
    update = bind_update(fused.rule, weights, list(state.values()), gradient)
    return lambda factor, step: update(factor, fused.settings(optimizer, step))


def bind_fused_rows(optimizer: Optimizer, table: Array, state: Slots) -> RowUpdate | None:
    """As `bind_row_update`, or None."""
    if not (fused := _find_fused(optimizer, table)):
        return None
    if optimizer.row_slots:
        update = bind_rowwise_adagrad(table, state["sum"])
    else:
        update = bind_row_update(fused.rule, table, list(state.values()))
    return lambda rows, factor, step: update(rows, factor, fused.settings(optimizer, step))


def _find_fused(optimizer: Optimizer, weights: Array) -> _Fused | None:
    """A subclass may do anything."""
    if not (library.active() and isinstance(weights, np.ndarray) and weights.size):
        return None
    if type(optimizer) in (Adam, AdamW):
        return _Fused(Rule.ADAM, _adam)
    if type(optimizer) is AdamWScheduleFree:
        return _Fused(Rule.SCHEDULE_FREE, _schedule_free)
    if type(optimizer) is Adagrad:
        return _Fused(Rule.ADAGRAD, _adagrad)
    if type(optimizer) is SGD:
        with_momentum = Rule.NESTEROV if optimizer.nesterov else Rule.MOMENTUM
        return _Fused(with_momentum if optimizer.momentum else Rule.SGD, _sgd)
    if type(optimizer) is RMSprop and not optimizer.centered:
        return _Fused(Rule.RMSPROP_MOMENTUM if optimizer.momentum else Rule.RMSPROP, _rmsprop)
    return None


def _adam(adam: Adam, step: Step) -> Settings:
    beta1, beta2 = adam.betas
    root = math.sqrt(1 - beta2**step.number)
    is_decoupled = isinstance(adam, AdamW)
    return Settings(
        decay=0 if is_decoupled else adam.weight_decay,
        rate=step.lr * root / (1 - beta1**step.number),
        eps=adam.eps if step.row_wise else adam.eps * root,
        shrink=1 - step.lr * adam.weight_decay if is_decoupled else 1,
        keep_first=beta1,
        take_first=1 - beta1,
        keep_second=beta2,
        take_second=1 - beta2,
    )


def _schedule_free(optimizer: AdamWScheduleFree, step: Step) -> Settings:
    beta1, beta2 = optimizer.betas
    lr, root, kept = coefficients(optimizer, step)
    return Settings(
        decay=optimizer.l2,
        rate=lr * root,
        eps=optimizer.eps * root,
        shrink=1 - lr * optimizer.weight_decay,
        keep_first=kept,
        take_first=-beta1 * kept,
        keep_second=beta2,
        take_second=1 - beta2,
    )


def _adagrad(adagrad: Adagrad, step: Step) -> Settings:
    rate = step.lr / (1 + (step.number - 1) * adagrad.lr_decay)
    return Settings(adagrad.weight_decay, rate, adagrad.eps)


def _sgd(sgd: SGD, step: Step) -> Settings:
    share = 1 - sgd.dampening if step.number > 1 else 1
    return Settings(sgd.weight_decay, step.lr, keep_first=sgd.momentum, take_first=share)


def _rmsprop(rmsprop: RMSprop, step: Step) -> Settings:
    return Settings(
        decay=rmsprop.weight_decay,
        rate=step.lr,
        eps=rmsprop.eps,
        keep_first=rmsprop.alpha,
        take_first=1 - rmsprop.alpha,
        keep_second=rmsprop.momentum,
    )
