"""An optimizer's step in one pass. The twin is the optimizer's own `update`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.kernels.calls import NativeFunction


class Rule(enum.IntEnum):
    """The numbers are those in c/optimizers.c."""

    SGD = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAM = 3
    ADAGRAD = 4
    RMSPROP = 5
    RMSPROP_MOMENTUM = 6
    SCHEDULE_FREE = 7


class Settings(NamedTuple):
    """The numbers of one step. A slot's running average is `keep * average + take * sample`."""

    decay: float  # of the weights, added to the gradient
    rate: float
    eps: float = 0.0
    shrink: float = 1.0  # of the weights, before the step
    keep_first: float = 0.0
    take_first: float = 0.0
    keep_second: float = 0.0
    take_second: float = 0.0


_TABLE = "out real[table_rows, width]"
_update_weights = NativeFunction(
    "update_weights",
    {
        "rule": "int",
        "settings": "float64[9]",
        "weights": _TABLE,
        "first": _TABLE,
        "second": _TABLE,
        "gradient": "out real[count, width]",
        "rows": "int64[count] < table_rows",
    },
    "int",
)
_update_rowwise_adagrad = NativeFunction(
    "update_rowwise_adagrad",
    {
        "settings": "float64[9]",
        "weights": _TABLE,
        "sums": "out real[table_rows, 1]",
        "gradient": "out real[count, width]",
        "rows": "int64[count] < table_rows",
    },
    "int",
)
RowUpdate: TypeAlias = Callable[[SparseRows, float, Settings], bool]


def bind_update(
    rule: Rule, weights: Array, slots: Sequence[Array], gradient: Array
) -> Callable[[float, Settings], bool]:
    """A step on a multiple of `gradient`.

    It leaves the old weights in `gradient`, and returns whether the new ones stayed finite.
    """
    numbers = np.empty(1 + len(Settings._fields))
    tables = _as_tables(weights, slots, rows=1)
    call = _update_weights.bind(
        rule, numbers, *tables, gradient.reshape(1, -1), np.zeros(1, np.int64)
    )

    def update(factor: float, settings: Settings) -> bool:
        numbers[:] = factor, *settings
        return bool(call())

    return update


def bind_row_update(rule: Rule, table: Array, slots: Sequence[Array]) -> RowUpdate:
    """As `bind_update`, for any rows. An index outside the table raises before anything changes."""
    numbers = np.empty(1 + len(Settings._fields))
    call = _update_weights.partial(rule, numbers, *_as_tables(table, slots, len(table)))
    return _on_rows(call, numbers, table)


def bind_rowwise_adagrad(table: Array, sums: Array) -> RowUpdate:
    """As `bind_row_update`, with one sum of squares for each row."""
    numbers = np.empty(1 + len(Settings._fields))
    call = _update_rowwise_adagrad.partial(numbers, table.reshape(len(table), -1), sums)
    return _on_rows(call, numbers, table)


def _on_rows(call: Callable[[Array, Array], int], numbers: Array, table: Array) -> RowUpdate:
    width = table.size // len(table)

    def update(gradient: SparseRows, factor: float, settings: Settings) -> bool:
        numbers[:] = factor, *settings
        return bool(call(gradient.rows.reshape(-1, width), gradient.indices))

    return update


def _as_tables(weights: Array, slots: Sequence[Array], rows: int) -> list[Array]:
    """The weights stand in for the slots that a rule doesn't have, and never touches."""
    return [one.reshape(rows, -1) for one in [weights, *slots, weights, weights][:3]]
