"""Checking a hand-written `backward` against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import ConfigurationError
from sparktrain.nn.binding import TrainableNetwork, first_values
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Context, Module
from sparktrain.nn.ties import sparse_parameters

_STEP, _PLACES = 1e-6, 30
_FLOAT64 = np.dtype(np.float64)


def check_gradient(
    subject: Module | Loss, x: Any, labels: ArrayLike | None = None, *, tolerance: float = 1e-5
) -> float:
    """Raise unless a layer's or a loss's gradients match finite differences. Returns the worst gap.

    `x` is a small batch: a layer's input, or the outputs that a loss gets beside `labels`. It runs
    in float64, at up to 30 places of each array.
    """
    if isinstance(subject, Loss):
        outputs, wanted = np.array(x, _FLOAT64), np.asarray(labels)
        pairs = {"the outputs": (outputs, subject(outputs, wanted)[1])}
        return _compare(subject, pairs, lambda: subject(outputs, wanted)[0].sum(), tolerance)

    x = {name: _batch(one) for name, one in x.items()} if isinstance(x, dict) else _batch(x)
    values = first_values(subject, 0, _FLOAT64)
    context = Context(_FLOAT64)
    sparse = sparse_parameters(subject)
    unwritten = {
        name: None if name in sparse else np.full(parameter.shape, np.nan)
        for name, parameter in subject.named_parameters().items()
        if parameter.trainable and name in values
    }
    context.training = True
    network = TrainableNetwork(subject, context, values, unwritten)
    layer = network.module
    for _, module in layer.named_modules():
        module.needs_input_gradient = True

    def forward() -> Array:
        context.reseed(0)
        return np.asarray(layer.forward(x))

    mixture = np.random.default_rng(0).normal(size=forward().shape)
    below = network.backward(mixture)
    pairs = {repr(name): (values[name], one.grad) for name, one in network.parameters.items()}
    if isinstance(x, np.ndarray) and x.dtype == _FLOAT64:
        pairs["the input"] = x, below
    return _compare(subject, pairs, lambda: (forward() * mixture).sum(), tolerance)


def _batch(x: ArrayLike) -> Array:
    array = np.array(x)
    return array.astype(_FLOAT64) if array.dtype.kind == "f" else array


def _compare(
    subject: object, pairs: dict[str, Any], total: Callable[[], float], tolerance: float
) -> float:
    worst = 0.0
    for name, (value, gradient) in pairs.items():
        if isinstance(gradient, SparseRows):
            touched, gradient = gradient, np.zeros_like(value)
            np.add.at(gradient, touched.indices, touched.rows)
        if np.shape(gradient) != value.shape:
            raise ConfigurationError(
                f"{subject!r} must give {name} a gradient of shape {value.shape}, not {gradient!r}."
            )
        for place in np.random.default_rng(0).permutation(value.size)[:_PLACES]:
            at = np.unravel_index(place, value.shape)
            kept, totals = value[at], []
            for shift in (_STEP, -_STEP):
                value[at] = kept + shift
                totals.append(total())
            value[at], slope = kept, (totals[0] - totals[1]) / (2 * _STEP)
            if not (gap := abs(gradient[at] - slope) / max(1, abs(slope))) <= tolerance:
                raise ConfigurationError(
                    f"{subject!r} gives {name} the gradient {gradient[at]:.6g} at "
                    f"{tuple(map(int, at))}, but finite differences give {slope:.6g}."
                )
            worst = max(worst, float(gap))
    return worst
