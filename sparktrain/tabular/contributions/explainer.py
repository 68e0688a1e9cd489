"""The contributions of rows in memory, and as a new column of a frame."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch, even_spans
from sparktrain._util.blas import blas_threads
from sparktrain._util.groups import grouped
from sparktrain.data.columns import Encoding, Input, Inputs, Named, Table, input_rows, row_count
from sparktrain.errors import ConfigurationError
from sparktrain.inference.dataframes import add_column
from sparktrain.inference.fitted import FittedNetwork, schema_to_check
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.task import current_resources
from sparktrain.tabular.columns.base import INPUTS, TYPICAL_ROWS, Parts
from sparktrain.tabular.contributions.scores import Score
from sparktrain.tabular.contributions.shapley import fixed_orders, plan_for
from sparktrain.tabular.encoding import FeatureEncoding

_MOST_BLENDS, _MOST_VALUES = 512, 2**19  # that are scored at once
_PART_ROWS = 64
_MANY_COLUMNS = 32  # with more, half as many reference rows keep the cost down


class _Layout(NamedTuple):
    """One input of a table.

    Attributes:
        ends: Where each feature's part of a row ends.
        players: Each such feature's number in the plan.
        reference: None for an input that is empty in the reference rows.
    """

    ends: Array
    players: Array
    reference: Array | None

    def differences(self, row: Input) -> tuple[Any, Array]:
        """An index of the reference rows and the players in which this row has other values."""
        if isinstance(row, SparseBatch) or self.reference is None:
            return slice(None), self._owners(row)
        references, places = np.nonzero(row != self.reference)
        return references, self._owners(row)[places]

    def blend(self, row: Input, references: Array, is_own: Array) -> Input:
        """Make the input of each blend. `row` is a batch of one."""
        kept = is_own[:, self._owners(row)]
        if not isinstance(row, SparseBatch):
            return np.where(kept, row, 0 if self.reference is None else self.reference[references])
        at = np.nonzero(kept)[1]
        return SparseBatch(kept.sum(axis=1), row.columns[at], row.values[at], row.width)

    def _owners(self, row: Input) -> Array:
        """The player of each value that the row stores."""
        places = row.columns if isinstance(row, SparseBatch) else np.arange(row.shape[1])
        return np.asarray(self.players[np.searchsorted(self.ends, places, side="right")])


class Explainer:
    """Shares a row's score out among the columns of a model's tables.

    Each row goes through the network by itself, so that not even rounding depends on other rows.
    Inputs of no table stay as the row has them, and so count in its base value.
    """

    def __init__(
        self, fitted: FittedNetwork, encoding: Encoding, of: Any = None, select: str | None = None
    ) -> None:
        if not (tables := encoding.tables):
            raise ConfigurationError(
                "Contributions need a model of raw columns, which this one lacks. Fit an estimator "
                "such as NeuralClassifier, or pass a TableEncoder as a Trainer's features."
            )
        self.names = list(
            dict.fromkeys(x.name for one in tables.values() for x in one.all_features)
        )
        used = list(dict.fromkeys(name for one in tables.values() for name in one.columns))
        self._predictor, self._score = fitted.predictor, Score.of(fitted, of, select)
        references = TYPICAL_ROWS // (1 + (len(used) > _MANY_COLUMNS))
        self._plan = plan_for(len(used), references)
        self._places = list(map(self.names.index, used))
        self._layouts: dict[Any, _Layout] = {}
        for name, table in tables.items():
            self._layouts |= grouped(name, _layouts(table, used, references, fitted.dtype))

    def __call__(self, inputs: Inputs, **resources: Any) -> tuple[Array, Array, Array]:
        """The rows' scores, their base values, and a share for each row and each of `names`."""
        bases = np.zeros(row_count(inputs))
        shares = np.zeros((len(bases), len(self.names)))
        predict = partial(self._predictor, **resources)
        for at in range(len(bases)):
            scores = self._scores_of_blends(input_rows(inputs, slice(at, at + 1)), predict)
            bases[at], shares[at, self._places] = self._plan.shares(scores)
        return bases + shares.sum(axis=1), bases, shares

    def _scores_of_blends(self, row: Any, predict: Callable[[Inputs], Any]) -> Array:
        """Blends that are equal, as where the row has a reference's category, share one pass."""
        differs = np.zeros((self._plan.references, self._plan.columns), bool)
        for name, layout in self._layouts.items():
            differs[layout.differences(row[name])] = True
        distinct, places = np.unique(self._plan.stand_ins(differs), return_inverse=True)
        width = sum(_stored_values(row[name]) for name in self._layouts)
        size = int(np.clip(_MOST_VALUES // max(width, 1), 1, _MOST_BLENDS))
        scores = np.zeros(len(distinct))
        for start, stop in even_spans(0, len(distinct), size):
            references, is_own = self._plan.blends(distinct[start:stop])
            blends: Named = {
                name: self._layouts[name].blend(one, references, is_own)
                if name in self._layouts
                else _repeated(one, stop - start)
                for name, one in row.items()
            }
            values = self._score.values(predict(blends))
            if not start:
                at = self._score.place_for(values[0])
            scores[start:stop] = self._score(values, at)
        return scores[places]


def contributions_of(fitted: FittedNetwork, x: Any, of: Any, select: str | None) -> dict[str, Any]:
    encoding = fitted.columns.encoding
    explainer = Explainer(fitted, encoding, of, select)
    scores, bases, shares = explainer(encoding.in_memory(fitted.as_read(x), fitted.dtype))
    return {
        "score": scores,
        "base": bases,
        "columns": dict(zip(explainer.names, shares.T, strict=True)),
    }


def with_contributions(
    frame: Frame,
    fitted: FittedNetwork,
    encoding: Encoding,
    output: str,
    of: Any = None,
    select: str | None = None,
    *,
    warns: bool = True,
) -> Any:
    """The frame's `data`, with a struct of "score", "base" and "columns" in `output`.

    On Spark the last is a map, which can be exploded. Locally it is a struct, of which pandas makes
    a dict. `warns` is false if another column warns of the same rows' unknown values.
    """
    explainer, schema = Explainer(fitted, encoding, of, select), schema_to_check(frame, encoding)
    quietly = partial(encoding.on(schema).inputs, dtype=fitted.dtype)
    read = fitted.reader(encoding, schema) if warns else quietly
    number = pa.float64()
    by_name = pa.struct(dict.fromkeys(explainer.names, number))
    columns = by_name if frame.is_local else pa.map_(pa.string(), number)
    kind = pa.struct({"score": number, "base": number, "columns": columns})
    return add_column(
        frame, output, kind, encoding.columns, partial(_structs, explainer, read, kind)
    )


def explain_in_task(explainer: Explainer, inputs: Inputs) -> Iterator[tuple[Array, Array, Array]]:
    """What the explainer gives, for some of the rows at a time."""
    cpus, gpu = current_resources().cpus, current_resources().gpu()
    for start in range(0, row_count(inputs), _PART_ROWS):
        with blas_threads(cpus):
            part = explainer(
                input_rows(inputs, slice(start, start + _PART_ROWS)), threads=cpus, gpu=gpu
            )
        yield part


def _structs(
    explainer: Explainer, read: Callable[[Table], Inputs], kind: pa.StructType, table: Table
) -> Iterator[pa.Array]:
    names = explainer.names
    for scores, bases, shares in explain_in_task(explainer, read(table)):
        if pa.types.is_map(kind["columns"].type):
            starts = np.arange(0, shares.size + 1, len(names), dtype=np.int32)
            columns = pa.MapArray.from_arrays(starts, pa.array(names * len(shares)), shares.ravel())
        else:
            columns = pa.StructArray.from_arrays(list(map(pa.array, shares.T)), names)
        yield pa.StructArray.from_arrays([scores, bases, columns], fields=list(kind))


def reference_rows(table: FeatureEncoding, count: int, dtype: np.dtype) -> Parts:
    """Each column's typical values are shuffled apart, so these are no one's rows."""
    stride, parts = TYPICAL_ROWS // count, []
    for at, order in enumerate(fixed_orders(len(table.used), count, seed=1)):
        typical = table.used[at].typical_parts(dtype)
        parts.append({name: one[order * stride + at % stride] for name, one in typical.items()})
    return table.join(parts, dtype)


def _layouts(
    table: FeatureEncoding, players: list[str], references: int, dtype: np.dtype
) -> dict[str, _Layout]:
    reference: Any = reference_rows(table, references, dtype)
    layouts = {}
    for name in INPUTS:
        if sizes := table.sizes(name):
            widths = [1 if name == "categories" else size for size in sizes.values()]
            numbers = np.array(list(map(players.index, sizes)))
            layouts[name] = _Layout(np.cumsum(widths), numbers, reference.get(name))
    return layouts


def _repeated(row: Any, times: int) -> Input:
    """A column that is still to be collated may be Arrow's."""
    first = np.zeros(times, np.int64)
    return row.take(first) if isinstance(row, pa.Array) else row[first]


def _stored_values(row: Input) -> int:
    return len(row.columns) if isinstance(row, SparseBatch) else row.size
