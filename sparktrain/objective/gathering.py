"""A loss of the whole batch, from the outputs and labels of the batch's parts.

Every rank joins the same pieces and evaluates the loss on them. Each then takes the gradient of
its own rows. Pieces that don't make the batch which one forward pass would give are refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.objective.objective import OutputSignature
from sparktrain.objective.outputs import IGNORED
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.terms import EXACT_FORM, NOTHING, LossInputs, Part, Term

# Outside training, a loss of the whole batch is given about this much at once.
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 32 * 2**20
_MOST_POOLED_BYTES = 8 * _CHUNK_BYTES


class Piece(NamedTuple):
    """What a part of the batch gives to the whole, in numpy."""

    outputs: Any
    labels: Any
    weights: Array | None
    rows: int

    @classmethod
    def of(cls, term: Term, judged: LossInputs) -> Piece:
        outputs = trees.mapped(judged.forward.array, term.viewed(judged.outputs))
        # A built-in layer may write its next outputs into the same array.
        return cls(trees.mapped(np.array, outputs), judged.labels, judged.weights, judged.rows)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in trees.leaves(self))

    def judged(self, batch_rows: int, device: Any) -> LossInputs:
        forward = ForwardPass(self.outputs, device=device)
        labels = dict(self.labels) if isinstance(self.labels, dict) else self.labels
        return LossInputs(forward, self.outputs, labels, self.weights, self.rows, batch_rows)


class _Joined(NamedTuple):
    """Several pieces' arrays as one."""

    array: Array
    own: Callable[[Array, int], Array]  # from its gradient and a piece's number, that piece's
    is_unknown: bool = False  # the parts don't tell what one pass would have returned


@dataclass(frozen=True)
class Share:
    """A piece's share of a whole."""

    whole: Piece
    fraction: float
    total: float
    count: float
    gradients: Sequence[Array]  # of the whole's total, for the leaves of this piece's outputs

    def part(self, term: Term, judged: LossInputs) -> Part:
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
    whole, joined = _whole(pieces, _neutral_padding(term, pieces, device), term.form.get("means"))
    judged = whole.judged(batch_rows, device)
    part = term.part(judged)
    named = zip(trees.named_leaves(whole.outputs), joined, strict=True)
    unknown = [name for (name, _), one in named if one.is_unknown]
    if unknown and not math.isfinite(part.total):
        raise ConfigurationError(
            f"The loss needs the outputs of the whole batch, but {unknown[0] or 'the output'!r} is "
            "computed on each part of it, and has no axis of rows to join them by. Have the "
            f"network return a value for each row, and combine those in the loss. {EXACT_FORM}"
        )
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

    def add(self, judged: LossInputs) -> Part:
        """The value of a chunk that this completes, if it does."""
        return self._value(self._add(Piece.of(self._term, judged)), judged.forward.device)

    def rest(self, device: Any, group: Group | None) -> Part:
        """All ranks call it. They pool their rest, or chunks would shrink with their number."""
        pieces = self._full + self._filling
        if group is None or group.size == 1:
            return self._value(pieces, device)
        if sum(all_gather_trees(group, sum(one.nbytes for one in pieces))) > _MOST_POOLED_BYTES:
            return self._value(pieces, device)
        pool, everyone = Chunks(self._term), all_gather_trees(group, pieces)
        chunks = [pool._add(Piece(*piece)) for own in everyone for piece in own]
        chunks = [*filter(None, chunks), pool._full + pool._filling]
        return _sum([self._value(chunk, device) for chunk in chunks[group.rank :: group.size]])

    def _add(self, piece: Piece) -> list[Piece]:
        """A full chunk is let go only once the next is full, since a rest would join it."""
        self._filling.append(piece)
        self._rows += piece.rows
        self._bytes += piece.nbytes
        if self._rows < _CHUNK_ROWS and self._bytes < _CHUNK_BYTES:
            return []
        ready, self._full, self._filling = self._full, self._filling, []
        self._rows = self._bytes = 0
        return ready

    def _value(self, pieces: Sequence[Piece], device: Any) -> Part:
        return _sum(shares(self._term, pieces, 0, device) if pieces else [])


def chunk_count(rows: int, signature: OutputSignature | None, dtype: np.dtype) -> int:
    """How many full chunks so many rows make, and at least one."""
    shapes = signature.shapes.values() if signature else ()
    row_bytes = dtype.itemsize * sum(math.prod(shape[1:]) for shape in shapes)
    return max(rows // _CHUNK_ROWS, rows * row_bytes // _CHUNK_BYTES, 1)


def _sum(parts: Sequence[Part | Share]) -> Part:
    return replace(NOTHING, total=sum(x.total for x in parts), count=sum(x.count for x in parts))


def _whole(
    pieces: Sequence[Piece], padding: int, means: Sequence[str] | None
) -> tuple[Piece, list[_Joined]]:
    """`means` names the outputs that are means over rows. Format 2 took every number for one."""
    if len({repr(trees.mapped(lambda _: None, piece.outputs)) for piece in pieces}) > 1:
        raise ConfigurationError(
            "The loss needs the outputs of the whole batch, but those of its parts differ in their "
            f"names or in plain numbers. Have the network return the same for each. {EXACT_FORM}"
        )
    rows = [piece.rows for piece in pieces]
    by_label = _by_leaf([piece.labels for piece in pieces])
    labels = [_join(arrays, _row_axis(arrays, rows), padding) for arrays in by_label]
    outputs = []
    names = [name for name, _ in trees.named_leaves(pieces[0].outputs)]
    for name, arrays in zip(names, _by_leaf([piece.outputs for piece in pieces]), strict=True):
        axis = _row_axis(arrays, rows)
        if len(pieces) == 1 or (axis is not None and _has_rows(arrays, axis, rows, by_label)):
            outputs.append(_join(arrays, axis, 0))
        elif axis is None and (means is None or name in means or _are_equal(arrays)):
            outputs.append(_averaged(arrays, np.divide(rows, sum(rows)).tolist()))
        else:
            outputs.append(_unknown(arrays))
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
        if _are_equal(arrays):
            return None
    return 0 if arrays[0].ndim else None  # tokens that are packed end to end


def _has_rows(
    arrays: Sequence[Array], axis: int, rows: Sequence[int], labels: Sequence[Sequence[Array]]
) -> bool:
    """Whether that axis has the parts' rows, or the packed tokens that a label has too."""
    lengths = [array.shape[axis] for array in arrays]
    return lengths in (rows, *([len(x) for x in label] for label in labels if label[0].ndim))


def _are_equal(arrays: Sequence[Array]) -> bool:
    return all(np.array_equal(array, arrays[0]) for array in arrays)


def _join(arrays: Sequence[Array], axis: int | None, padding: int) -> _Joined:
    if len(arrays) == 1 or (axis is None and _are_equal(arrays)):
        return _Joined(arrays[0], lambda gradient, number: gradient)
    if axis is None:
        return _unknown(arrays)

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
    if not _are_equal(arrays):
        mean = np.asarray(np.average(arrays, axis=0, weights=fractions), mean.dtype)
    return _Joined(mean, lambda gradient, number: np.asarray(gradient * fractions[number]))


def _unknown(arrays: Sequence[Array]) -> _Joined:
    """NaN, which reaches the loss only if that depends on it."""
    stand_in = np.full(arrays[0].shape, np.nan, np.result_type(arrays[0], np.float32))
    return _Joined(stand_in, lambda gradient, number: np.zeros_like(arrays[number]), True)


def _neutral_padding(term: Term, pieces: Sequence[Piece], device: Any) -> int:
    """The label to pad shorter parts with, which must not change their loss."""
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

    def is_neutral(label: int) -> bool:
        longer = ((piece, padded(at, label)) for at, piece in enumerate(pieces))
        before, after = np.transpose([(mean(old), mean(new)) for old, new in longer if new])
        return np.allclose(after, before, 1e-4, 1e-7, equal_nan=True)  # NaN is a divergence

    if not any(padded(at, 0) for at in range(len(pieces))):
        return 0
    for label in _padding_labels(term, pieces):
        with contextlib.suppress(IndexError, RuntimeError, ValueError):  # no class has that number
            if is_neutral(label):
                return label
    raise ConfigurationError(
        "The loss needs the whole batch, but its parts are padded to different lengths, and the "
        "loss changes with the padding. Have collate pad to one length, or have the loss leave "
        f"the padding out. {EXACT_FORM}"
    )


def _padding_labels(term: Term, pieces: Sequence[Piece]) -> list[int]:
    """The loss's own `ignore_index`, or else the usual ones and that which most rows end with."""
    if term.form.get("ignored", IGNORED) != IGNORED:
        return [term.ignored_label]
    ends = [x[:, -1].ravel() for one in pieces for x in trees.leaves(one.labels) if x.ndim > 1]
    values, counts = np.unique(np.concatenate([[IGNORED], *ends]), return_counts=True)
    return list(dict.fromkeys([IGNORED, int(values[counts.argmax()]), 0, -1]))
