"""Row weights for a loss function that returns no value for each row.

The function is called on each group of rows that have one weight, and the results are weighed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError


class Group(NamedTuple):
    weight: float
    rows: Array


def groups_of(weights: Array) -> list[Group]:
    """Group the rows by their weight, and leave out those that weigh nothing."""
    order = np.argsort(weights, kind="stable")
    distinct, starts = np.unique(weights[order], return_index=True)
    found = zip(distinct.tolist(), np.split(order, starts[1:]), strict=True)
    return [Group(weight, rows) for weight, rows in found if weight]


def rows_of(tree: Any, chosen: Array, rows: int) -> Any:
    """Take the chosen rows of each leaf. A leaf with no axis of `rows` stays whole."""
    return trees.mapped(lambda x: x[chosen] if tuple(x.shape[:1]) == (rows,) else x, tree)


def weighted_value(
    value: Callable[[Any, Any], Any], given: tuple[Any, Any], weights: Array
) -> tuple[Any, bool]:
    """The weighted mean or sum that `value` of the outputs and labels stands for, and if a sum.

    A mean hides what it divides by, such as class weights or tokens. But a group's fraction of that
    is the ratio of its gradient within the batch to its gradient alone. Every batch is checked, so
    a function that is neither a mean nor a sum is refused.
    """
    groups = _two_or_more(groups_of(weights))
    edges = np.cumsum([0, *(len(group.rows) for group in groups)])
    outputs, labels = rows_of(given, np.concatenate([x.rows for x in groups]), len(weights))
    spans = [np.arange(*pair) for pair in itertools.pairwise(edges)]

    def apart(tree: Any) -> list[Any]:
        return [value(*rows_of((tree, labels), span, edges[-1])) for span in spans]

    values = apart(outputs)
    numbers = np.array([one.item() for one in values])
    whole, within = value_and_gradients(lambda tree: value(tree, labels), outputs)
    counted = np.isfinite(numbers)  # the mean of a group with no token is NaN
    if not (math.isfinite(whole) and counted.any()):
        return value(outputs, labels), False
    _, alone = value_and_gradients(
        lambda tree: sum(x for x in apart(tree) if x.isfinite()), outputs
    )
    in_whole, in_group = _by_row(within, edges[-1]), _by_row(alone, edges[-1])

    def explains(fractions: Array) -> bool:
        error = in_whole - fractions.repeat(np.diff(edges))[:, None] * in_group
        terms = (fractions * numbers)[counted]
        is_close = abs(terms.sum() - whole) <= 1e-3 * np.abs(terms).sum()
        return bool(is_close and np.vdot(error, error) <= 1e-6 * np.vdot(in_whole, in_whole))

    factors = np.array([group.weight for group in groups])
    fractions = _fractions(in_whole, in_group, spans, counted)
    is_mean = math.isclose(fractions.sum(), 1, rel_tol=1e-3) and explains(fractions)
    if is_mean:
        factors = factors * fractions / (factors @ fractions)
    elif not explains(np.ones(len(groups))):
        raise ConfigurationError(
            "weight= can't weigh the rows of this loss, which is neither a mean nor a sum over "
            "them. Have it return one loss per row, or give it the weights as one of its labels."
        )
    return sum(x * factor for x, factor in zip(values, factors, strict=True) if factor), not is_mean


def value_and_gradients(value: Callable[[Any], Any], outputs: Any) -> tuple[float, list[Array]]:
    """Differentiate by the outputs that are floats, outside the network's graph."""
    import torch

    free = detach(outputs)
    leaves = [leaf for leaf in trees.leaves(free) if leaf.requires_grad]
    with torch.enable_grad():
        result = value(trees.mapped(torch.clone, free))
    found: Any = [None] * len(leaves)
    if leaves and result.requires_grad:
        found = torch.autograd.grad(result, leaves, retain_graph=True, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return result.item(), [
        np.zeros(x.shape) if g is None else g.numpy(force=True) for g, x in pairs
    ]


def detach(outputs: Any) -> Any:
    return trees.mapped(lambda x: x.detach().requires_grad_(x.is_floating_point()), outputs)


def _two_or_more(groups: list[Group]) -> list[Group]:
    """On one group, a mean and a sum look alike. A lone row counts as two of half its weight."""
    if len(groups) > 1:
        return groups
    ((weight, rows),) = groups
    if len(rows) == 1:
        return [Group(weight / 2, rows)] * 2
    return [Group(weight, half) for half in np.array_split(rows, 2)]


def _by_row(gradients: list[Array], rows: int) -> Array:
    own = [x.reshape(rows, -1) for x in gradients if x.shape[:1] == (rows,)]
    return np.concatenate([np.empty((rows, 0)), *own], axis=1, dtype=np.float64)


def _fractions(within: Array, alone: Array, spans: list[Array], counted: Array) -> Array:
    fractions = np.zeros(len(spans))
    flat = np.zeros(len(spans))  # the rows of each group that has no gradient to tell by
    for at, span in enumerate(spans):
        if norm := np.vdot(alone[span], alone[span]):
            fractions[at] = np.vdot(within[span], alone[span]) / norm
        elif counted[at]:
            flat[at] = len(span)
    if flat.any():
        fractions += flat / flat.sum() * max(1 - fractions.sum(), 0)
    return fractions
