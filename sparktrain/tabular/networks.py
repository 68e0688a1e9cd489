"""The network that takes the inputs of a `TableEncoding`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain.tabular.columns.numbers import QuantileColumn
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.layers import Gates, PiecewiseLinear, WordBag

EMBEDDINGS = "*inputs.categories.*"  # the pattern of their parameters' names
_DENSE_TABLE_ROWS = 20_000  # up to here every row decays at every step, not only when touched
_SPARSE_WIDTH = 32
_WORD_WIDTHS = 4, 32


class Shape(NamedTuple):
    """What the encoding leaves open. A gain scales an input, and so how fast it is learned from."""

    hidden: Sequence[int]
    dropout: float
    embedding_width: int = 8
    bin_gain: float = 1.0
    word_gain: float = 3.0
    gate_gain: float = 0.0  # for none
    has_shortcut: bool = False  # a linear one, from the inputs to the outputs
    word_width: int = 0  # for one that suits the outputs
    sparse_categories: bool = False  # also in a small table


class Run(NamedTuple):
    """Some of the head's inputs, which share a gate: those of one of a column's numbers."""

    branch: str
    column: str = ""  # where a branch mixes its columns, none
    at: int = 0


class HeadNames(NamedTuple):
    """The arrays at the head's ends."""

    first: dict[str, str]  # each weight that takes its inputs, and the bias that is added to that
    last: list[str]  # those with a row for each output


class _Branch(NamedTuple):
    """The first layer for one input."""

    name: str
    layer: nn.Module
    widths: dict[Run, int]


_FOR_ANY_HEAD = Shape(hidden=(), dropout=0.0, bin_gain=0.7, word_width=16)


def input_layer(encoding: TableEncoding) -> nn.Module:
    """Turns the encoding's inputs into `input_width` values a row, for a network of the user's."""
    return nn.Branches({one.name: one.layer for one in _branches(encoding, _FOR_ANY_HEAD)})


def input_width(encoding: TableEncoding) -> int:
    return sum(runs(encoding, _FOR_ANY_HEAD).values())


def network(encoding: TableEncoding, shape: Shape) -> nn.Module:
    branches = list(_branches(encoding, shape))
    widths = [width for branch in branches for width in branch.widths.values()]
    stages: dict[str, nn.Module] = {"inputs": nn.Branches({x.name: x.layer for x in branches})}
    if shape.gate_gain:
        stages["gates"] = Gates(widths, shape.gate_gain)
    outputs = encoding.label.output_count
    stages["head"] = _head(sum(widths), outputs, shape)
    if shape.has_shortcut and shape.hidden:
        stages["head"] = nn.Residual(stages["head"], nn.Linear(sum(widths), outputs, bias=False))
    return nn.Sequential(**stages)


def size(encoding: TableEncoding, shape: Shape) -> int:
    """How many values the `network` learns."""
    return sum(math.prod(one.shape) for one in network(encoding, shape).named_parameters().values())


def runs(encoding: TableEncoding, shape: Shape) -> dict[Run, int]:
    """The head's inputs in order, as the width of each run."""
    return {run: x for branch in _branches(encoding, shape) for run, x in branch.widths.items()}


def head_names(shape: Shape) -> HeadNames:
    last = len(shape.hidden) * (3 if shape.dropout else 2)
    has_shortcut = bool(shape.has_shortcut and shape.hidden)
    body = "head.body" if has_shortcut else "head"
    shortcut = {"head.shortcut.weight": f"{body}.{last}.bias"} if has_shortcut else {}
    first = {f"{body}.0.weight": f"{body}.0.bias"} | shortcut
    return HeadNames(first, [f"{body}.{last}.weight", f"{body}.{last}.bias", *shortcut])


def shape_of(member: nn.Module) -> Shape:
    """The shape that the `network` was made with."""
    layers: dict[str, Any] = dict(member.named_modules())
    head = [x for _, x in (layers.get("head.body") or layers["head"]).named_modules()]
    found = {
        "hidden": [one.out_features for one in head if isinstance(one, nn.Linear)][:-1],
        "dropout": next((one.p for one in head if isinstance(one, nn.Dropout)), 0.0),
        "has_shortcut": "head.shortcut" in layers,
    }
    if table := layers.get("inputs.categories.0"):
        found["embedding_width"] = table.weight.shape[1]
    if bins := layers.get("inputs.quantiles"):
        found["bin_gain"] = bins.gain
    if bag := layers.get("inputs.words"):
        found |= {"word_width": bag.weight.shape[1], "word_gain": bag.gain}
    if gates := layers.get("gates"):
        found["gate_gain"] = gates.gain
    return Shape(**found)  # type: ignore[arg-type]


def _branches(encoding: TableEncoding, shape: Shape) -> Iterator[_Branch]:
    if features := encoding.of_role(QuantileColumn):
        bins = [max(len(edges) - 1, 1) for one in features for edges in one.edges]
        gaps = [one.missing for one in features for _ in one.edges]
        numbers = _runs(encoding, "quantiles")
        widths = {run: count + gap for run, count, gap in zip(numbers, bins, gaps, strict=True)}
        yield _Branch("quantiles", PiecewiseLinear(bins, gaps, shape.bin_gain), widths)
    if numbers := _runs(encoding, "scaled"):
        yield _Branch("scaled", nn.Identity(), dict.fromkeys(numbers, 1))
    if count := sum(encoding.sizes("sparse").values()):
        layer = nn.Linear(count, _SPARSE_WIDTH, bias=False)
        yield _Branch("sparse", layer, {Run("sparse"): _SPARSE_WIDTH})
    if slots := encoding.sizes("categories"):
        rows, width = sum(slots.values()), shape.embedding_width
        sparse = shape.sparse_categories or rows > _DENSE_TABLE_ROWS
        table = nn.Embedding(rows, width, sparse=sparse, std=0.05)
        widths = {Run("categories", name): width for name in slots}
        yield _Branch("categories", nn.Sequential(table, nn.Flatten()), widths)
    if rows := sum(encoding.sizes("words").values()):
        width = shape.word_width or int(np.clip(encoding.label.output_count, *_WORD_WIDTHS))
        yield _Branch("words", WordBag(rows, width, shape.word_gain), {Run("words"): width})


def _runs(encoding: TableEncoding, branch: str) -> list[Run]:
    sizes = encoding.sizes(branch)
    return [Run(branch, name, at) for name, size in sizes.items() for at in range(size)]


def _head(width: int, outputs: int, shape: Shape) -> nn.Module:
    layers: list[nn.Module] = []
    for size in shape.hidden:
        layers += [nn.Linear(width, size), nn.ReLU()]
        layers += [nn.Dropout(shape.dropout)] if shape.dropout else []
        width = size
    return nn.Sequential(*layers, nn.Linear(width, outputs))
