"""The network that takes the inputs of a `TableEncoding`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain.tabular.columns.numbers import QuantileColumn
from sparktrain.tabular.encoding import FeatureEncoding, TableEncoding
from sparktrain.tabular.layers import (
    CoarseBins,
    ColumnDropout,
    Gates,
    OneHot,
    Pick,
    PiecewiseLinear,
    WordBag,
)
from sparktrain.tabular.stacks import Bypass, GatedLinear, StackedLinear

EMBEDDINGS = "*inputs.categories.*"  # the pattern of their parameters' names
_DENSE_TABLE_ROWS = 20_000  # up to here every row decays at every step, not only when touched
_SPARSE_WIDTH = 32
_WORD_WIDTHS = 4, 32
_SHARED_BRANCHES = "quantiles", "scaled", "one_hot"  # which learn nothing


class Run(NamedTuple):
    """Some of the head's inputs, which share a gate: those of one of a column's numbers."""

    branch: str
    column: str = ""  # where a branch mixes its columns, none
    at: int = 0


class Shape(NamedTuple):
    """What the encoding leaves open. A gain scales an input, and so how fast it is learned from.

    Attributes:
        members: Those of a stack. Without any, the network is a plain one, as in models of
            formats 1 and 2.
        strides: For a number whose bins are taken several at a time, how many.
        one_hot: The categories that have no embedding.
    """

    hidden: Sequence[int]
    dropout: float
    embedding_width: int = 8
    bin_gain: float = 1.0
    word_gain: float = 3.0
    gate_gain: float = 0.0  # for none
    has_shortcut: bool = False  # a linear one, from the inputs to the outputs. A stack has one
    word_width: int = 0  # for one that suits the outputs
    sparse_categories: bool = False  # also in a small table
    members: int = 0
    strides: Mapping[Run, int] = MappingProxyType({})
    one_hot: frozenset[str] = frozenset()
    column_dropout: float = 0.0
    is_smooth: bool = False  # with SiLU in the place of ReLU

    @property
    def has_dropout(self) -> bool:
        """A stack has the layers even at a rate of zero, so that a resume may change the rate."""
        return bool(self.dropout or self.members)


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


def input_layer(encoding: FeatureEncoding) -> nn.Module:
    """Turns the encoding's inputs into `input_width` values a row, for a network of the user's."""
    return nn.Branches({one.name: one.layer for one in _branches(encoding, _FOR_ANY_HEAD)})


def input_width(encoding: FeatureEncoding) -> int:
    return sum(runs(encoding, _FOR_ANY_HEAD).values())


def network(encoding: TableEncoding, shape: Shape) -> nn.Module:
    outputs = encoding.label.output_count
    shape = shape._replace(word_width=shape.word_width or int(np.clip(outputs, *_WORD_WIDTHS)))
    branches = list(_branches(encoding, shape))
    widths = [width for branch in branches for width in branch.widths.values()]
    stages: dict[str, nn.Module] = {"inputs": nn.Branches({x.name: x.layer for x in branches})}
    if shape.members:
        return nn.Sequential(stages | _stages_of_stack(branches, outputs, shape))
    if shape.gate_gain:
        stages["gates"] = Gates(widths, shape.gate_gain)
    stages["head"] = _head(sum(widths), outputs, shape)
    if shape.has_shortcut and shape.hidden:
        stages["head"] = nn.Residual(stages["head"], nn.Linear(sum(widths), outputs, bias=False))
    return nn.Sequential(**stages)


def runs(encoding: FeatureEncoding, shape: Shape) -> dict[Run, int]:
    """The head's inputs in order, as the width of each run."""
    return {run: x for branch in _branches(encoding, shape) for run, x in branch.widths.items()}


def bin_counts(encoding: FeatureEncoding) -> dict[Run, int]:
    """How many bins the encoding has for each number."""
    counts = (max(len(x) - 1, 1) for one in encoding.of_role(QuantileColumn) for x in one.edges)
    return dict(zip(_runs(encoding, "quantiles"), counts, strict=True))


def head_names(shape: Shape) -> HeadNames:
    last = len(shape.hidden) * (3 if shape.has_dropout else 2)
    has_shortcut = bool(shape.has_shortcut and shape.hidden)
    body = "head.body" if has_shortcut else "head"
    shortcut = {"head.shortcut.weight": f"{body}.{last}.bias"} if has_shortcut else {}
    first = {f"{body}.0.weight": f"{body}.0.bias"} | shortcut
    return HeadNames(first, [f"{body}.{last}.weight", f"{body}.{last}.bias", *shortcut])


def shape_of(network: nn.Module, encoding: FeatureEncoding) -> Shape:
    """The shape that the `network` was made with, for this encoding."""
    layers: dict[str, Any] = dict(network.named_modules())
    head = [x for name, x in layers.items() if name.startswith("head.") and name != "head.shortcut"]
    members = layers["first"].members if "first" in layers else 0
    if members:
        hidden = [one.weight.shape[2] for one in head if isinstance(one, StackedLinear)]
    else:
        hidden = [one.out_features for one in head if isinstance(one, nn.Linear)][:-1]
    found = {
        "hidden": hidden,
        "dropout": next((one.p for one in head if isinstance(one, nn.Dropout)), 0.0),
        "has_shortcut": bool(members) or "head.shortcut" in layers,
        "members": members,
        "is_smooth": any(isinstance(one, nn.SiLU) for one in head),
    }
    if gates := layers.get("gates") or layers.get("first"):
        found["gate_gain"] = gates.gain
    if table := layers.get("inputs.categories.0"):
        found["embedding_width"] = table.weight.shape[1] // (members or 1)
    if bins := layers.get("inputs.quantiles"):
        found["bin_gain"] = bins.gain
    if isinstance(bins, CoarseBins):
        found["strides"] = dict(zip(bin_counts(encoding), bins.strides, strict=True))
    if pick := layers.get("inputs.one_hot.pick"):
        names = list(encoding.sizes("categories"))
        found["one_hot"] = frozenset(names[at] for at in pick.columns)
    if bag := layers.get("inputs.words"):
        found |= {"word_width": bag.weight.shape[1] // (members or 1), "word_gain": bag.gain}
    if dropout := layers.get("columns.dropout"):
        found["column_dropout"] = dropout.p
    return Shape(**found)  # type: ignore[arg-type]


def _branches(encoding: FeatureEncoding, shape: Shape) -> Iterator[_Branch]:
    """The widths are those of one member. The branches that all members share come first."""
    members, slots = shape.members or 1, encoding.sizes("categories")
    if encoding.of_role(QuantileColumn):
        yield _of_bins(encoding, shape)
    if numbers := _runs(encoding, "scaled"):
        yield _Branch("scaled", nn.Identity(), dict.fromkeys(numbers, 1))
    if places := [at for at, name in enumerate(slots) if name in shape.one_hot]:
        widths = {Run("one_hot", name): x for name, x in slots.items() if name in shape.one_hot}
        first = encoding.first_slots[places].tolist()
        yield _Branch("one_hot", OneHot(places, first, list(widths.values())), widths)
    if count := sum(encoding.sizes("sparse").values()):
        layer = nn.Linear(count, members * _SPARSE_WIDTH, bias=False)
        yield _Branch("sparse", layer, {Run("sparse"): _SPARSE_WIDTH})
    if slots.keys() - shape.one_hot:
        yield _of_embeddings(slots, shape)
    if rows := sum(encoding.sizes("words").values()):
        bag = WordBag(rows, members * shape.word_width, shape.word_gain)
        yield _Branch("words", bag, {Run("words"): shape.word_width})


def _of_bins(encoding: FeatureEncoding, shape: Shape) -> _Branch:
    counts = bin_counts(encoding)
    strides = [shape.strides.get(run, 1) for run in counts]
    bins = [math.ceil(x / stride) for x, stride in zip(counts.values(), strides, strict=True)]
    gaps = [one.missing for one in encoding.of_role(QuantileColumn) for _ in one.edges]
    widths = {run: count + gap for run, count, gap in zip(counts, bins, gaps, strict=True)}
    if max(strides) > 1:
        return _Branch("quantiles", CoarseBins(bins, gaps, shape.bin_gain, strides), widths)
    return _Branch("quantiles", PiecewiseLinear(bins, gaps, shape.bin_gain), widths)


def _of_embeddings(slots: Mapping[str, int], shape: Shape) -> _Branch:
    """The table has rows for the one-hot categories too, so that all keep their slots."""
    rows, width = sum(slots.values()), shape.embedding_width
    sparse = shape.sparse_categories or rows > _DENSE_TABLE_ROWS
    table = nn.Embedding(rows, (shape.members or 1) * width, sparse=sparse, std=0.05)
    embedded = {at: name for at, name in enumerate(slots) if name not in shape.one_hot}
    layer = nn.Sequential(table, nn.Flatten())
    if len(embedded) < len(slots):
        layer = nn.Sequential({"pick": Pick(list(embedded)), **layer.named_layers})
    return _Branch("categories", layer, {Run("categories", x): width for x in embedded.values()})


def _runs(encoding: FeatureEncoding, branch: str) -> list[Run]:
    sizes = encoding.sizes(branch)
    return [Run(branch, name, at) for name, size in sizes.items() for at in range(size)]


def _head(width: int, outputs: int, shape: Shape) -> nn.Module:
    sizes = itertools.pairwise([width, *shape.hidden, outputs])
    return _in_sequence([nn.Linear(*pair) for pair in sizes], shape)


def _stages_of_stack(
    branches: Sequence[_Branch], outputs: int, shape: Shape
) -> dict[str, nn.Module]:
    widths = {run: width for branch in branches for run, width in branch.widths.items()}
    shared = [x for run, x in widths.items() if run.branch in _SHARED_BRANCHES]
    own = [x for run, x in widths.items() if run.branch not in _SHARED_BRANCHES]
    members, sizes = shape.members, [*shape.hidden, outputs]
    passed = outputs if shape.hidden else 0
    stages: dict[str, nn.Module] = {
        "first": GatedLinear(members, shared, own, sizes[0] + passed, shape.gate_gain, passed)
    }
    if shape.hidden:
        others = [StackedLinear(members, *pair) for pair in itertools.pairwise(sizes)]
        # With a stand-in for the first layer, the others have the names of a plain network's.
        stages["head"] = Bypass(_in_sequence([nn.Identity(), *others], shape), members, sizes[0])
    if not shape.column_dropout:
        return stages
    in_a_row = [*shared, *(members * width for width in own)]
    return {"columns": ColumnDropout(in_a_row, shape.column_dropout), **stages}


def _in_sequence(linear: Sequence[nn.Module], shape: Shape) -> nn.Module:
    layers: list[nn.Module] = []
    for hidden in linear[:-1]:
        layers += [hidden, nn.SiLU() if shape.is_smooth else nn.ReLU()]
        layers += [nn.Dropout(shape.dropout)] if shape.has_dropout else []
    return nn.Sequential(*layers, linear[-1])
