"""Embedding tables."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, all_below
from sparktrain._util.checks import number, one_of, whole
from sparktrain._util.described import Described
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.kernels.rows import (
    add_columns,
    add_rows,
    as_bytes,
    distinct_ids,
    gather_columns,
    gather_rows,
    spread_bags,
    sum_bags,
)
from sparktrain.nn.module import Parameter, describe_input
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, as_matrix

_EXACT_IDS = 2**24


@dataclass(frozen=True)
class Normal(Described):
    """First weights from a normal distribution around zero, but for the row `zero_row`."""

    std: float
    zero_row: int | None = None

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.draw_block(rng, shape, range(math.prod(shape))).reshape(shape)

    def draw_block(self, rng: np.random.Generator, shape: tuple[int, ...], block: range) -> Array:
        """Draw these elements of the flattened array."""
        values = rng.standard_normal(len(block), np.float32)
        values *= self.std
        if self.zero_row is not None:
            width = math.prod(shape[1:])
            start = range(shape[0])[self.zero_row] * width - block.start
            values[max(start, 0) : max(start + width, 0)] = 0
        return values


class RowGradient(NamedTuple):
    """The gradient of a small table, and for each row whether it has one at all, as 0 or 1."""

    total: Array
    is_used: Array


class RowSource(ABC):
    """Takes the place of the `value` of a table that this process doesn't hold.

    Attributes:
        stack: If it has one, all sources with that stack give a batch the same small table.
    """

    dtype: np.dtype
    stack: object = None

    @abstractmethod
    def find(self, ids: Array) -> tuple[Array, Array]:
        """A small table with the rows of these flat ids, and the place of each id in that."""

    def gradient(self) -> RowGradient:
        """That of the small table, for layers to add to. Only a trained table has one."""
        raise NotImplementedError


class _Pass:
    """What a layer keeps of a forward pass. The sizes may differ from step to step."""

    places: Array  # of the ids that count, in the table that was read
    counts: Array  # of those, for each bag
    is_largest: Array  # in its bag, for each value of each of those


class _Table(BuiltIn):
    """A layer that looks up rows of `weight` by their numbers."""

    looks_up_rows = True
    sharded: bool | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = True,
        std: float = 1.0,
        sharded: bool | None = None,
    ) -> None:
        shape = whole("num_embeddings", num_embeddings), whole("embedding_dim", embedding_dim)
        if padding_idx is not None and padding_idx not in range(-shape[0], shape[0]):
            raise ConfigurationError(f"padding_idx must be below {shape[0]}, not {padding_idx!r}.")
        self.padding_idx = None if padding_idx is None else padding_idx % shape[0]
        self.weight = Parameter(shape, Normal(number("std", std), self.padding_idx), sparse=sparse)
        self.sharded = one_of("sharded", sharded, (None, True, False))

    def table_names(self) -> list[str]:
        return ["weight"]

    def _require_array(self, x: object) -> None:
        if not isinstance(x, np.ndarray):
            raise DataError(f"{self!r} takes ids, but got {describe_input(x)}. See nn.Branches.")

    def find_rows(self, given: Array, ids: Array) -> tuple[Array, Array]:
        """As `RowSource.find`. `ids` are the `given` ones as flat integers."""
        self._check_ids(given, ids)
        value = self.weight.value
        return value.find(ids) if isinstance(value, RowSource) else (value, ids)

    def _counted(self, ids: Array) -> Array:
        """Which of the ids are no padding."""
        counted: Array = ids != (-1 if self.padding_idx is None else self.padding_idx)
        return counted

    def _give(self, places: Array, owners: Array, rows: Array) -> None:
        """Give the table's row at each place the gradient in its owner's row."""
        weight = self.weight
        if isinstance(weight.value, RowSource):
            total, is_used = weight.value.gradient()
            is_used[places] = 1
        elif weight.sparse:
            distinct, places = distinct_ids(places)
            total = np.zeros((len(distinct), rows.shape[1]), rows.dtype)
            weight.grad = SparseRows(distinct, total)
        else:
            (total := weight.grad).fill(0)
        spread_bags(total, places, owners, rows)

    def _check_ids(self, given: Array, ids: Array) -> None:
        count = self.weight.shape[0]
        if given.dtype.kind == "i" and all_below(ids, count):
            return
        given = given.ravel()
        if given.dtype == np.float32 and count > _EXACT_IDS and (given >= _EXACT_IDS).any():
            raise DataError(
                f"{self!r} got its ids as float32, which rounds those from {_EXACT_IDS:,} on. Keep "
                "them integers, in a named input such as features={'id': ...}."
            )
        if (wrong := given[(ids != given) | (ids < 0) | (ids >= count)]).size:
            raise DataError(
                f"{self!r} takes whole numbers from 0 to {count - 1}, but got {wrong[0]}. Renumber "
                "the ids, or enlarge the table."
            )


class Embedding(_Table):
    """Looks up a row of `weight` for each id, which adds a last axis of `embedding_dim`.

    Args:
        padding_idx: An id whose row starts at zero and is never trained.
        sparse: Whether a step sends and updates only the rows that it touched.
        std: Of the first weights. PyTorch's 1 is often too large.
        sharded: Whether each worker holds only its own part of the rows. By default, large tables
            are sharded where they can be.
    """

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        self._require_array(x)
        table, width = self.weight.value, self.weight.shape[1]
        ids, found = recorder.packed(x, np.dtype(np.int64)).ravel(), _Pass()
        y = recorder.array((*x.shape, width), table.dtype)
        if isinstance(table, RowSource):
            recorder.call(self._gather, x, ids, found, as_matrix(y))
        else:  # a bound call, which counts where a model serves single rows
            recorder.call(self._check_ids, x, ids)
            recorder.call(gather_rows, as_bytes(table), ids, as_bytes(as_matrix(y)))

        def backward(grad: Array) -> None:
            if not self.weight.trainable:
                return
            rows = recorder.packed(grad, table.dtype).reshape(len(ids), width)
            if isinstance(table, RowSource):
                recorder.call(self._give_borrowed, ids, found, rows)
                return
            if self.weight.sparse:
                recorder.call(self._give_touched, ids, rows)
                return
            recorder.call(self.weight.grad.fill, 0)
            recorder.call(add_rows, self.weight.grad, ids, rows)
            if self.padding_idx is not None:
                recorder.call(self.weight.grad[self.padding_idx].fill, 0)

        return y, backward

    def _gather(self, given: Array, ids: Array, found: _Pass, gathered: Array) -> None:
        table, found.places = self.find_rows(given, ids)
        # The small table is in the cache, so a kernel gains nothing.
        table.take(found.places, 0, gathered, "clip")

    def _give_borrowed(self, ids: Array, found: _Pass, rows: Array) -> None:
        kept = np.flatnonzero(self._counted(ids))
        self._give(found.places[kept], kept, rows)

    def _give_touched(self, ids: Array, rows: Array) -> None:
        """They are copies, since the next micro-batch may fill the same arrays."""
        if self.padding_idx is None:
            self.weight.grad = SparseRows(ids.copy(), rows.copy())
        else:
            kept = ids != self.padding_idx
            self.weight.grad = SparseRows(ids[kept], rows[kept])


class EmbeddingBag(_Table):
    """One vector for each row of ids: the "mean", the "sum" or the "max" of their embeddings.

    The other arguments are those of `Embedding`.

    Args:
        padding_idx: An id that doesn't count. A row with no other gives zeros.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        sparse: bool = True,
        std: float = 1.0,
        sharded: bool | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, sparse=sparse, std=std, sharded=sharded
        )
        self.mode = one_of("mode", mode, ("mean", "sum", "max"))

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        self._require_array(x)
        if x.ndim > 2:
            raise DataError(f"{self!r} takes a row of ids, but got {describe_input(x)}.")
        ids = recorder.packed(x, np.dtype(np.int64))
        y = recorder.array((len(x), self.weight.shape[1]), self.weight.value.dtype)
        bags = _Pass()
        recorder.call(self._pool, x, ids.reshape(len(x), -1), bags, y)

        def backward(grad: Array) -> None:
            if self.weight.trainable:
                recorder.call(self._spread, bags, grad)

        return y, backward

    def _pool(self, given: Array, ids: Array, bags: _Pass, y: Array) -> None:
        table, places = self.find_rows(given, ids.ravel())
        places = places.reshape(ids.shape)
        counted = self._counted(ids)
        bags.places, bags.counts = places[counted], counted.sum(axis=1)
        if self.mode == "max":
            self._pool_largest(table.take(bags.places, axis=0), bags, y)
            return
        sum_bags(table, places, counted.view(np.uint8), y)
        if self.mode == "mean":
            y *= _shares(bags.counts, y.dtype)

    def _pool_largest(self, rows: Array, bags: _Pass, y: Array) -> None:
        filled = bags.counts > 0
        starts = (np.cumsum(bags.counts) - bags.counts)[filled]
        y.fill(0)
        y[filled] = np.maximum.reduceat(rows, starts)
        # Of equal values, the first gets the gradient.
        positions = np.arange(len(rows))[:, None]
        largest = np.where(rows == y.repeat(bags.counts, axis=0), positions, len(rows))
        firsts = np.minimum.reduceat(largest, starts)
        bags.is_largest = positions == firsts.repeat(bags.counts[filled], axis=0)

    def _spread(self, bags: _Pass, grad: Array) -> None:
        dtype = self.weight.value.dtype
        rows, owners = np.ascontiguousarray(grad, dtype), np.arange(len(grad)).repeat(bags.counts)
        if self.mode == "mean":
            rows = rows * _shares(bags.counts, dtype)
        elif self.mode == "max":
            rows, owners = rows[owners] * bags.is_largest, np.arange(len(owners))
        self._give(bags.places, owners, rows)


class JoinedLookups:
    """Branches that look up one id for each row in one small table, and whose rows are joined.

    A click model has dozens. One call writes all their rows where the concatenation has them, and
    one takes their gradient from there, which spares each of them five copies and two calls.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._branches: dict[int, tuple[Embedding, Array, Array]] = {}  # by their positions

    def __contains__(self, position: int) -> bool:
        return position in self._branches

    def __bool__(self) -> bool:
        return bool(self._branches)

    def take(self, position: int, layer: object, x: Any) -> Array | None:
        """If a branch is one of them, stand in for its passes, and return its outputs' shape."""
        if not (isinstance(layer, Embedding) and isinstance(layer.weight.value, RowSource)):
            return None
        source = layer.weight.value
        if layer.padding_idx is not None or not isinstance(x, np.ndarray) or x.ndim != 1:
            return None
        if source.stack is None or (self and source.stack is not self._weight.value.stack):
            return None
        self._weight: Any = layer.weight
        self._branches[position] = layer, x, self._recorder.packed(x, np.dtype(np.int64))
        return np.broadcast_to(source.dtype.type(0), (len(x), layer.weight.shape[1]))

    def record_forward(self, joined: Array, edges: Sequence[int]) -> None:
        self._starts = np.array([edges[position] for position in self._branches], np.int64)
        self._places = self._recorder.array((len(self._starts), len(joined)), np.dtype(np.int64))
        self._recorder.call(self._gather, joined)

    def record_backward(self, grad: Array) -> None:
        if self._branches and self._weight.trainable:
            self._recorder.call(self._add, self._recorder.packed(grad, self._weight.value.dtype))

    def _gather(self, joined: Array) -> None:
        for places, (layer, given, ids) in zip(self._places, self._branches.values(), strict=True):
            table, places[:] = layer.find_rows(given, ids)
        gather_columns(table, self._places, self._starts, joined)

    def _add(self, grad: Array) -> None:
        add_columns(*self._weight.value.gradient(), self._places, self._starts, grad)


def _shares(counts: Array, dtype: np.dtype) -> Array:
    """Of each id in the mean of its bag."""
    shares: Array = (1 / np.maximum(counts, 1)).astype(dtype)[:, None]
    return shares
