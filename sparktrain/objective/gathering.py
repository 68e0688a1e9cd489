"""A loss of the whole batch, from the outputs and labels of the batch's parts.

Every rank joins the same pieces and evaluates the loss on them. Each then takes the gradient of
its own rows. Pieces that don't make the batch which one forward pass would give are refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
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
from sparktrain.objective.terms import EXACT_FORM, LossInputs, Term, Value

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
    def of(cls, term: Term, given: LossInputs) -> Piece:
        outputs = trees.mapped(given.forward.array, term.select(given.outputs))
        # A built-in layer may write its next outputs into the same array.
        return cls(trees.mapped(np.array, outputs), given.labels, given.weights, given.rows)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in trees.leaves(self))

    def as_inputs(self, batch_rows: int, device: Any) -> LossInputs:
        forward = ForwardPass(self.outputs, device)
        labels = dict(self.labels) if isinstance(self.labels, dict) else self.labels
        return LossInputs(forward, self.outputs, labels, self.weights, self.rows, batch_rows)


class _Leaf:
    """One output or label, as each piece has it.

    Attributes:
        axis: That of its rows, or None if it has none.
        is_known: Whether the pieces tell what one forward pass would have returned.
    """

    def __init__(self, arrays: Sequence[Array], rows: Sequence[int]) -> None:
        self.arrays, self._fractions = arrays, np.divide(rows, sum(rows)).tolist()
        self.axis, self.is_known = _row_axis(arrays, rows), True
        shapes = np.array([array.shape for array in arrays], int)
        self._room = (shapes.max(axis=0) - shapes) * (self.axis is not None)
        if self.axis is not None:
            self.lengths = shapes[:, self.axis].tolist()
            self._room[:, self.axis] = 0

    def is_short(self, part: int) -> bool:
        return bool(self._room[part].any())

    def pad(self, part: int, padding: int) -> Array:
        """One piece's array, as long in all but its rows as the longest."""
        array, room = self.arrays[part], [(0, more) for more in self._room[part]]
        filler = np.array(padding).astype(array.dtype)
        return np.pad(array, room, constant_values=filler) if self.is_short(part) else array

    def join(self, padding: int) -> Array:
        """What is unknown becomes NaN, which reaches the loss only if that depends on it."""
        first = self.arrays[0]
        if not self.is_known:
            return np.full(first.shape, np.nan, np.result_type(first, np.float32))
        if self.axis is not None:
            parts = [self.pad(part, padding) for part in range(len(self.arrays))]
            return np.concatenate(parts, self.axis)
        if _are_equal(self.arrays):
            return first
        return np.asarray(np.average(self.arrays, axis=0, weights=self._fractions), first.dtype)

    def own_gradient(self, part: int, gradient: Array) -> Array:
        """Cut one piece's gradient from that of the joined array."""
        if not self.is_known:
            return np.zeros_like(self.arrays[part])
        if self.axis is None:
            return np.asarray(gradient * self._fractions[part])
        place = [slice(length) for length in self.arrays[part].shape]
        place[self.axis] = slice(sum(self.lengths[:part]), sum(self.lengths[: part + 1]))
        return gradient[tuple(place)]


class WholeBatch:
    """A term's value on some pieces. Outside training, `batch_rows` is 0 and it has no gradient."""

    def __init__(self, term: Term, pieces: Sequence[Piece], batch_rows: int, device: Any) -> None:
        self._term, self._pieces, self._device = term, pieces, device
        self._labels = _leaves(pieces, [piece.labels for piece in pieces])
        self._outputs = _leaves(pieces, [piece.outputs for piece in pieces])
        unknown = self._mark_unknown()
        padding = self._neutral_padding()
        weights = [piece.weights for piece in pieces if piece.weights is not None]
        self._whole = Piece(
            trees.with_leaves(pieces[0].outputs, [one.join(0) for one in self._outputs]),
            trees.with_leaves(pieces[0].labels, [one.join(padding) for one in self._labels]),
            np.concatenate(weights) if weights else None,
            sum(piece.rows for piece in pieces),
        )
        given = self._whole.as_inputs(batch_rows, device)
        self.total, self.count, descend, _ = term.value(given)
        if unknown and not math.isfinite(self.total):
            raise ConfigurationError(
                f"The loss needs the outputs of the whole batch, but {unknown[0] or 'the output'!r}"
                " is computed on each part of it, and has no axis of rows to join them by. Have the"
                f" network return a value for each row, and combine those in the loss. {EXACT_FORM}"
            )
        if batch_rows:
            descend(1.0)
            self._gradients = trees.leaves(given.forward.gradients())

    def value(self, term: Term, part: int, given: LossInputs) -> Value:
        """One piece's fraction of the whole, with the gradient for that piece's own outputs.

        A worker's replicas share the whole, so `term` is that of the replica which has the piece.
        """
        forward, fraction = given.forward, given.rows / self._whole.rows
        direct = None
        if term.has_parameters:  # those of this replica, which the outputs' gradient misses
            again = self._whole.as_inputs(given.batch_rows, forward.device)
            direct = term.value(again)

        def descend(factor: float) -> None:
            leaves = trees.leaves(term.select(given.outputs))
            for leaf, output, gradient in zip(leaves, self._outputs, self._gradients, strict=True):
                if output.arrays[part].dtype.kind == "f":
                    own = output.own_gradient(part, gradient)
                    forward.add_gradient(leaf, own * own.dtype.type(factor))
            if direct:
                direct.descend(factor * fraction)
                forward.scalars += again.forward.scalars

        return Value((direct or self).total * fraction, self.count * fraction, descend)

    def _mark_unknown(self) -> list[str]:
        """Mark the outputs and labels that can't be joined, and return those outputs' names."""
        if len({repr(trees.mapped(lambda _: None, one.outputs)) for one in self._pieces}) > 1:
            raise ConfigurationError(
                "The loss needs the outputs of the whole batch, but those of its parts differ in "
                "their names or in plain numbers. Have the network return the same for each. "
                f"{EXACT_FORM}"
            )
        # An output has the parts' rows, or the packed tokens that a label has too.
        lengths = [list(map(len, one.arrays)) for one in self._labels if one.arrays[0].ndim]
        lengths.append([piece.rows for piece in self._pieces])
        names = [name for name, _ in trees.named_leaves(self._pieces[0].outputs)]
        means = self._term.form.get("means", names)
        for name, output in zip(names, self._outputs, strict=True):
            if output.axis is None:
                output.is_known = name in means or _are_equal(output.arrays)
            else:
                output.is_known = output.lengths in lengths
        for label in self._labels:
            label.is_known = label.axis is not None or _are_equal(label.arrays)
        return [name for name, one in zip(names, self._outputs, strict=True) if not one.is_known]

    def _neutral_padding(self) -> int:
        """The label to pad shorter parts with, which must not change their loss."""
        leaves, parts = [*self._outputs, *self._labels], range(len(self._pieces))
        if not (short := [part for part in parts if any(x.is_short(part) for x in leaves)]):
            return 0
        for padding in self._paddings():
            with contextlib.suppress(IndexError, RuntimeError, ValueError):  # no such class
                before = [self._mean(self._pieces[part]) for part in short]
                after = [self._mean(self._pad_piece(part, padding)) for part in short]
                if np.allclose(after, before, 1e-4, 1e-7, equal_nan=True):  # NaN is a divergence
                    return padding
        raise ConfigurationError(
            "The loss needs the whole batch, but its parts are padded to different lengths, and "
            "the loss changes with the padding. Have collate pad to one length, or have the loss "
            f"leave the padding out. {EXACT_FORM}"
        )

    def _paddings(self) -> list[int]:
        """The loss's own `ignore_index`, or else the usual ones and that which ends most rows."""
        if self._term.ignored_label != IGNORED:
            return [self._term.ignored_label]
        ends = [x[:, -1].ravel() for label in self._labels for x in label.arrays if x.ndim > 1]
        values, counts = np.unique(np.concatenate([[IGNORED], *ends]), return_counts=True)
        return list(dict.fromkeys([IGNORED, int(values[counts.argmax()]), 0, -1]))

    def _pad_piece(self, part: int, padding: int) -> Piece:
        piece = self._pieces[part]
        outputs = trees.with_leaves(piece.outputs, [x.pad(part, 0) for x in self._outputs])
        labels = trees.with_leaves(piece.labels, [x.pad(part, padding) for x in self._labels])
        return Piece(outputs, labels, None, piece.rows)

    def _mean(self, piece: Piece) -> float:
        value = self._term.value(piece._replace(weights=None).as_inputs(piece.rows, self._device))
        return value.total / value.count if value.count else 0.0


class Chunks:
    """Gives a loss of the whole batch many validation rows at once, and never only a few."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._full: list[Piece] = []
        self._filling: list[Piece] = []
        self._rows = self._bytes = 0

    def add(self, given: LossInputs) -> Value:
        """Add some rows, and return the value of any chunk that they complete."""
        return self._value([self._add(Piece.of(self._term, given))], given.forward.device)

    def rest(self, device: Any, group: Group | None) -> Value:
        """All ranks call it. They pool their rest, or chunks would shrink with their number."""
        pieces = self._take()
        if group is None or group.size == 1:
            return self._value([pieces], device)
        if sum(all_gather_trees(group, sum(one.nbytes for one in pieces))) > _MOST_POOLED_BYTES:
            return self._value([pieces], device)
        chunks = [self._add(Piece(*x)) for own in all_gather_trees(group, pieces) for x in own]
        return self._value([*filter(None, chunks), self._take()][group.rank :: group.size], device)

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

    def _take(self) -> list[Piece]:
        pieces, self._full, self._filling = self._full + self._filling, [], []
        self._rows = self._bytes = 0
        return pieces

    def _value(self, chunks: Sequence[Sequence[Piece]], device: Any) -> Value:
        wholes = [WholeBatch(self._term, pieces, 0, device) for pieces in chunks if pieces]
        return Value(sum(one.total for one in wholes), sum(one.count for one in wholes))


def chunk_count(rows: int, signature: OutputSignature | None, dtype: np.dtype) -> int:
    """How many full chunks so many rows make, and at least one."""
    shapes = signature.shapes.values() if signature else ()
    row_bytes = dtype.itemsize * sum(math.prod(shape[1:]) for shape in shapes)
    return max(rows // _CHUNK_ROWS, rows * row_bytes // _CHUNK_BYTES, 1)


def _leaves(pieces: Sequence[Piece], given: Sequence[Any]) -> list[_Leaf]:
    """Group the leaves of `given`, which has a tree for each piece, by their place in it."""
    by_piece = [trees.leaves(tree) for tree in given]
    if len({tuple(leaf.ndim for leaf in own) for own in by_piece}) > 1:
        shapes = [[leaf.shape for leaf in own] for own in by_piece]
        raise DataError(f"The parts of a batch can't be joined: they have {shapes}. {EXACT_FORM}")
    rows = [piece.rows for piece in pieces]
    return [_Leaf(arrays, rows) for arrays in zip(*by_piece, strict=True)]


def _row_axis(arrays: Sequence[Array], rows: Sequence[int]) -> int | None:
    """Find the axis of the rows. It is None for what has none, such as a temperature."""
    for axis in range(min(arrays[0].ndim, 2)):
        if all(array.shape[axis] == count for array, count in zip(arrays, rows, strict=True)):
            return axis
        if _are_equal(arrays):
            return None
    return 0 if arrays[0].ndim else None  # tokens that are packed end to end


def _are_equal(arrays: Sequence[Array]) -> bool:
    return all(np.array_equal(array, arrays[0]) for array in arrays[1:])
