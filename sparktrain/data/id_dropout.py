"""Training hides a few ids behind the number for unknown ones, so that its row is learned too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.shards.hashing import random_bits

_LEAST_RATE, _MOST_RATE = 0.01, 0.05
_MOST_IN_ALL = 0.1  # the sum of all columns' rates
_DRAWS_A_ROW = 2**24


def usual_rate(ids: int, columns: int, *, may_be_label: bool = False) -> float:
    """The share to hide in one of so many `columns`: twice that of an average id, within limits.

    Where the network may be learning to name these ids, the unknown one must not become commoner
    than an average one, or it would be named first.
    """
    rate = 1 / max(ids, 1) if may_be_label else max(2 / max(ids, 1), _LEAST_RATE)
    return min(rate, _MOST_RATE, _MOST_IN_ALL / columns)


class IdDropout(NamedTuple):
    """Hides ids in one input. Each of its columns has a rate, and a number for unknown ids.

    Attributes:
        padding: The number that is no id, if the input is one column of ids or of arrays of them.
    """

    rates: Sequence[float]
    unknown: Sequence[int]
    padding: int | None = None

    def __call__(self, ids: Array, stream: Sequence[int], places: int | Array) -> Array:
        """A row's draws depend on `stream` and on its place in the step's whole batch alone.

        `places` has each row's, or that of the first of consecutive rows.
        """
        rows, rates = ids.reshape(len(ids), -1), np.array(self.rates)
        each = places if isinstance(places, np.ndarray) else places + np.arange(len(rows))
        counters = each[:, None] * _DRAWS_A_ROW + np.arange(1 + rows.shape[1])
        draws = random_bits(stream, counters) / 2.0**64
        if self.padding is not None and ids.ndim > 1:  # all of an array may be new, or only some
            is_hidden = np.minimum(draws[:, :1], draws[:, 1:]) < rates / 2
            is_hidden &= rows != self.padding
        else:
            is_hidden = draws[:, 1:] < rates
        return np.where(is_hidden, np.array(self.unknown, ids.dtype), rows).reshape(ids.shape)
