"""A loss of the whole batch, from the outputs and labels of the batch's parts.

Every rank joins the same pieces and evaluates the loss on them. Each then takes the gradient of
its own rows.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparktrain import _trees as trees
from sparktrain._arrays import Array
from sparktrain.backends.passes import ForwardPass
from sparktrain.backends.terms import EXACT_FORM, NOTHING, Judged, Part, Term
from sparktrain.errors import DataError
from sparktrain.fit.objective import Traits

# Outside training, a loss of the whole batch is given about this much at once.
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 32 * 2**20


class Piece(NamedTuple):
    """What a part of the batch gives to the whole, in numpy."""

    outputs: Any
    labels: Any
    weights: Array | None
    rows: int

    @classmethod
    def of(cls, term: Term, judged: Judged) -> Piece:
        outputs = trees.mapped(judged.forward.array, term.viewed(judged.outputs))
        # A built-in layer may write its next outputs into the same array.
        return cls(trees.mapped(np.array, outputs), judged.labels, judged.weights, judged.rows)

    def judged(self, batch_rows: int, device: Any) -> Judged:
        forward = ForwardPass(self.outputs, device=device)
        labels = dict(self.labels) if isinstance(self.labels, dict) else self.labels
        return Judged(forward, self.outputs, labels, self.weights, self.rows, batch_rows)


class _Joined(NamedTuple):
    """Several pieces' arrays as one."""

    array: Array
    own: Callable[[Array, int], Array]  # from its gradient and a piece's number, that piece's


@dataclass(frozen=True)
class Share:
    """A piece's share of a whole."""

    whole: Piece
    fraction: float
    total: float
    count: float
    gradients: Sequence[Array]  # of the whole's total, for the leaves of this piece's outputs

    def part(self, term: Term, judged: Judged) -> Part:
        forward, total = judged.forward, self.total
        direct = None
        if term.has_parameters:
            again = self.whole.judged(judged.batch_rows, forward.device)
            direct = term.part(again)
            total = direct.total * self.fraction

        def descend(factor: float) -> None:
            leaves = trees.leaves(term.viewed(judged.outputs))
            for leaf, gradient in zip(leaves, self.gradients, strict=True):
                if gradient.dtype.kind == "f":
                    forward.add_gradient(leaf, gradient * gradient.dtype.type(factor))
            if direct:
                direct.descend(factor * self.fraction)
                forward.scalars += again.forward.scalars

        return Part(total, self.count, descend)


def shares(term: Term, pieces: Sequence[Piece], batch_rows: int, device: Any) -> list[Share]:
    """Outside training, where `batch_rows` is 0, they have no gradients."""
    padding = _neutral_padding(term, pieces, device)
    if padding is None:
        warnings.warn(
            "The parts of a batch were padded to different lengths, and the loss changes with "
            f"the padding. So it is the mean of the parts' losses. {EXACT_FORM}",
            stacklevel=1,
        )
        return [shares(term, [piece], batch_rows, device)[0] for piece in pieces]

    whole, joined = _whole(pieces, padding)
    judged = whole.judged(batch_rows, device)
    part = term.part(judged)
    gradients = []
    if batch_rows:
        part.descend(1.0)
        gradients = list(zip(joined, trees.leaves(judged.forward.gradients()), strict=True))
    found = []
    for number, piece in enumerate(pieces):
        fraction = piece.rows / whole.rows
        own = [one.own(gradient, number) for one, gradient in gradients]
        found.append(Share(whole, fraction, part.total * fraction, part.count * fraction, own))
    return found


class Chunks:
    """Gives a loss of the whole batch many validation rows at once, and never only a few."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._full: list[Piece] = []
        self._filling: list[Piece] = []
        self._rows = self._bytes = 0

    def add(self, judged: Judged) -> Part:
        """The value of a chunk that this completes, if it does."""
        self._filling.append(piece := Piece.of(self._term, judged))
        self._rows += piece.rows
        self._bytes += sum(leaf.nbytes for leaf in trees.leaves(piece))
        if self._rows < _CHUNK_ROWS and self._bytes < _CHUNK_BYTES:
            return NOTHING
        ready, self._full, self._filling = self._full, self._filling, []
        self._rows = self._bytes = 0
        return self._value(ready, judged.forward.device)

    def rest(self, device: Any) -> Part:
        return self._value(self._full + self._filling, device)

    def _value(self, pieces: Sequence[Piece], device: Any) -> Part:
        found = shares(self._term, pieces, 0, device) if pieces else []
        total, count = sum(one.total for one in found), sum(one.count for one in found)
        return replace(NOTHING, total=total, count=count)


def chunk_count(rows: int, traits: Traits | None, dtype: np.dtype) -> int:
    """How many full chunks so many rows make, and at least one."""
    shapes = traits.shapes.values() if traits else ()
    row_bytes = dtype.itemsize * sum(math.prod(shape[1:]) for shape in shapes)
    return max(rows // _CHUNK_ROWS, rows * row_bytes // _CHUNK_BYTES, 1)


def _whole(pieces: Sequence[Piece], padding: int) -> tuple[Piece, list[_Joined]]:
    rows = [piece.rows for piece in pieces]
    outputs = [_join(arrays, rows, 0) for arrays in _by_leaf([one.outputs for one in pieces])]
    labels = [_join(arrays, rows, padding) for arrays in _by_leaf([one.labels for one in pieces])]
    weights = [piece.weights for piece in pieces if piece.weights is not None]
    whole = Piece(
        trees.with_leaves(pieces[0].outputs, [one.array for one in outputs]),
        trees.with_leaves(pieces[0].labels, [one.array for one in labels]),
        np.concatenate(weights) if weights else None,
        sum(rows),
    )
    return whole, outputs


def _by_leaf(given: Sequence[Any]) -> list[tuple[Array, ...]]:
    leaves = [trees.leaves(tree) for tree in given]
    if len({tuple(leaf.ndim for leaf in own) for own in leaves}) > 1:
        shapes = [[leaf.shape for leaf in own] for own in leaves]
        raise DataError(f"The parts of a batch can't be joined: they have {shapes}. {EXACT_FORM}")
    return list(zip(*leaves, strict=True))


def _row_axis(arrays: Sequence[Array], rows: Sequence[int]) -> int | None:
    """None for what has no rows, such as a temperature."""
    for axis in range(min(arrays[0].ndim, 2)):
        if all(array.shape[axis] == count for array, count in zip(arrays, rows, strict=True)):
            return axis
        if all(np.array_equal(array, arrays[0]) for array in arrays):
            return None
    return 0 if arrays[0].ndim else None  # tokens that are packed end to end


def _join(arrays: Sequence[Array], rows: Sequence[int], padding: int) -> _Joined:
    if len(arrays) == 1:
        return _Joined(arrays[0], lambda gradient, number: gradient)
    if (axis := _row_axis(arrays, rows)) is None:
        return _averaged(arrays, np.divide(rows, sum(rows)).tolist())

    edges = np.cumsum([0, *(array.shape[axis] for array in arrays)])
    shape = np.max([array.shape for array in arrays], axis=0)
    shape[axis] = edges[-1]
    joined = np.full(shape, np.array(padding).astype(arrays[0].dtype))
    places = []
    for start, array in zip(edges, arrays, strict=False):
        place = [slice(length) for length in array.shape]
        place[axis] = slice(start, start + array.shape[axis])
        places.append(tuple(place))
        joined[places[-1]] = array
    return _Joined(joined, lambda gradient, number: gradient[places[number]])


def _averaged(arrays: Sequence[Array], fractions: Sequence[float]) -> _Joined:
    mean = arrays[0]
    if not all(np.array_equal(array, mean) for array in arrays):
        warnings.warn(
            "The network returns one number for a batch, which is taken for a mean over its rows. "
            "If it is anything else, return a number for each row, and combine them in the loss.",
            stacklevel=1,
        )
        mean = np.asarray(np.average(arrays, axis=0, weights=fractions), mean.dtype)
    return _Joined(mean, lambda gradient, number: np.asarray(gradient * fractions[number]))


def _neutral_padding(term: Term, pieces: Sequence[Piece], device: Any) -> int | None:
    """A label to pad with that changes no piece's loss, if there is one."""
    rows = [piece.rows for piece in pieces]
    leaves = _by_leaf([(piece.outputs, piece.labels) for piece in pieces])
    axes = [_row_axis(arrays, rows) for arrays in leaves]
    longest = [np.max([array.shape for array in arrays], axis=0) for arrays in leaves]

    def padded(number: int, label: int) -> Piece | None:
        """None if the piece has the greatest lengths already."""
        piece, arrays, grew = pieces[number], [], False
        outputs = len(trees.leaves(piece.outputs))
        for at, (own, axis) in enumerate(zip(leaves, axes, strict=True)):
            array = own[number]
            room = longest[at] - array.shape
            if axis is not None and np.delete(room, axis).any():
                room[axis], grew = 0, True
                value = np.array(0 if at < outputs else label).astype(array.dtype)
                array = np.pad(array, [(0, more) for more in room], constant_values=value)
            arrays.append(array)
        new_outputs, new_labels = trees.with_leaves((piece.outputs, piece.labels), arrays)
        return Piece(new_outputs, new_labels, None, piece.rows) if grew else None

    def mean(piece: Piece) -> float:
        part = term.part(piece._replace(weights=None).judged(piece.rows, device))
        return part.total / part.count if part.count else 0.0

    short = next((at for at in range(len(pieces)) if padded(at, 0)), None)
    if short is None:
        return 0
    wanted = mean(pieces[short])
    for label in dict.fromkeys([term.ignored_label, 0, -1]):
        try:
            if math.isclose(mean(padded(short, label) or pieces[short]), wanted, rel_tol=1e-5):
                return label
        except Exception:  # the loss takes no such label
            continue
    return None
