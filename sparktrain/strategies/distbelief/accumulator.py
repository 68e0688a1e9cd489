"""`WeightAccumulator`: summing lists of arrays through Spark's accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from pyspark import AccumulatorParam

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import CollectiveMismatchError
from sparktrain.kernels.rows import merge_rows


class WeightAccumulator(AccumulatorParam):
    """Adds lists of arrays, element by element: `sc.accumulator(arrays, WeightAccumulator())`.

    An item of the list may also be `SparseRows`. `DistBelief` sums its workers' updates with it.

    It never raises while adding, which on the driver would break every later accumulator of the
    context. After an update that doesn't fit, reading the value's arrays raises instead.
    """

    def zero(self, value: Any) -> Any:
        """The identity: zeros shaped like `value`. They travel to tasks as their shapes alone."""
        if isinstance(value, _Spoiled):
            return value
        return _Sum(map(_zero, value))

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        """Add `value2` into `value1`, and return `value1`."""
        for value in (value1, value2):
            if isinstance(value, _Spoiled):
                return value
        try:
            totals = [_writable(one) for one in value1]
            terms = [one if isinstance(one, SparseRows) else np.asarray(one) for one in value2]
            _check_alike(totals, terms)
            for at, term in enumerate(terms):
                if isinstance(term, SparseRows):
                    totals[at] = merge_rows([totals[at], term])
                else:
                    totals[at] += term
            if isinstance(value1, list):
                value1[:] = totals
        except Exception as error:
            return _Spoiled(str(error))
        return value1


def _zero(like: Any) -> Array | SparseRows:
    if isinstance(like, SparseRows):
        return SparseRows(like.indices[:0], like.rows[:0])
    return np.zeros(np.shape(like), np.asarray(like).dtype)


def _writable(total: Any) -> Any:
    return total if isinstance(total, SparseRows) else np.require(total, requirements="W")


def _check_alike(totals: Sequence[Any], terms: Sequence[Any]) -> None:
    if len(terms) != len(totals):
        raise ValueError(f"an update has {len(terms)} arrays, but the sum has {len(totals)}")
    for at, (total, term) in enumerate(zip(totals, terms, strict=True)):
        if isinstance(total, SparseRows) != isinstance(term, SparseRows):
            raise ValueError(f"array {at} is sparse in only one of an update and the sum")
        if isinstance(total, SparseRows):
            continue
        if total.shape != term.shape or not np.can_cast(term.dtype, total.dtype, "same_kind"):
            raise ValueError(
                f"array {at} of an update is {term.dtype} of shape {term.shape}, but the sum's is "
                f"{total.dtype} of shape {total.shape}"
            )


class _Sum(list[Any]):
    """A list of arrays that is pickled as their shapes while they are all zero."""

    def __reduce__(self) -> tuple[Any, ...]:
        if any(isinstance(one, SparseRows) or one.any() for one in self):
            return list, (list(self),)
        return _zeros, ([(array.shape, array.dtype.str) for array in self],)


def _zeros(layout: list[tuple[tuple[int, ...], str]]) -> _Sum:
    return _Sum(np.zeros(shape, dtype) for shape, dtype in layout)


class _Spoiled(Sequence[Array]):
    """What a sum becomes after an update that doesn't fit. Reading it raises."""

    def __init__(self, reason: str) -> None:
        self._message = f"The WeightAccumulator's sum is lost: {reason}. Give all the same shapes."

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def __getitem__(self, index: Any) -> NoReturn:
        raise CollectiveMismatchError(self._message)

    def __len__(self) -> NoReturn:
        raise CollectiveMismatchError(self._message)
