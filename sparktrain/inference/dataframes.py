"""Predictions as a new column of a Spark DataFrame, a pandas frame or an Arrow table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain._util.blas import blas_threads
from sparktrain.data.columns import Inputs, Table, input_rows, row_count
from sparktrain.inference.predictor import Predictor
from sparktrain.objective.outputs import select_output
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.frame_batches import BATCH_BYTES
from sparktrain.runtime.spark.frames.new_columns import Compute, with_column
from sparktrain.runtime.task import current_resources

_FIRST_ROWS = 64
_OUTPUT_BYTES = BATCH_BYTES // 4  # a classifier gives two columns of doubles


def add_column(
    frame: Frame, name: str, kind: pa.DataType, sources: Sequence[str], compute: Compute
) -> Any:
    """The frame's `data`, with the column that `compute` makes of the `sources`."""
    frame.schema.require_absent(name)
    if not frame.is_local:
        return with_column(frame.data, name, kind, sources, compute)

    def work(tables: Iterator[Table], tick: Callable[[], None]) -> list[pa.Array]:
        return [part.cast(kind) for table in tables for part in compute(table)]

    (parts,) = frame.map(sources, work, "predicting")
    return frame.data.append_column(name, pa.chunked_array(parts, kind))


def append_column(table: Any, name: str, column: pa.ChunkedArray) -> Any:
    """Copy the user's pandas frame, Arrow table or record batch, with one more column."""
    if isinstance(table, pa.Table):
        return table.append_column(name, column)
    if isinstance(table, pa.RecordBatch):
        schema = table.schema.append(pa.field(name, column.type))
        return pa.record_batch([*table.columns, column.combine_chunks()], schema=schema)
    table = table.copy()
    table[name] = column.to_pandas(integer_object_nulls=True).array
    return table


def predict_column(
    predictor: Predictor,
    read: Callable[[Table], Inputs],
    convert: Callable[[Any], pa.Array],
    table: Table,
) -> Iterator[pa.Array]:
    """Read the inputs of some rows, and convert the network's outputs to parts of a column."""
    return map(convert, predict_in_task(predictor, read(table)))


def predict_in_task(predictor: Predictor, inputs: Inputs) -> Iterator[Any]:
    """The outputs of some of the rows at a time, which have about `_OUTPUT_BYTES`."""
    cpus, gpu = current_resources().cpus, current_resources().gpu()
    start, rows = 0, _FIRST_ROWS  # until there are outputs, their size is unknown
    while start < row_count(inputs):
        stop = start + rows + (start + rows + 1 == row_count(inputs))  # leaves no row by itself
        with blas_threads(cpus):
            outputs = predictor(input_rows(inputs, slice(start, stop)), threads=cpus, gpu=gpu)
        yield outputs
        row_bytes = sum(leaf[0].nbytes for leaf in trees.leaves(outputs))
        start, rows = stop, max(1, _OUTPUT_BYTES // max(row_bytes, 1))


@dataclass(frozen=True)
class FlatOutputs:
    """Gives each row's outputs as a flat array, or as a struct with these `fields` of them."""

    dtype: np.dtype
    select: str | None
    fields: list[str] | None

    @property
    def kind(self) -> pa.DataType:
        kind = pa.list_(pa.from_numpy_dtype(self.dtype))
        return pa.struct([(name, kind) for name in self.fields]) if self.fields else kind

    def __call__(self, outputs: Any) -> pa.Array:
        if not self.fields:
            return as_lists(select_output(outputs, self.select), self.dtype)
        named = dict(trees.named_leaves(outputs))
        arrays = [as_lists(named[name], self.dtype) for name in self.fields]
        return pa.StructArray.from_arrays(arrays, self.fields)


def as_lists(rows: Array, dtype: Any) -> pa.Array:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows[0].size
    return pa.ListArray.from_arrays(offsets, rows.astype(dtype, copy=False).reshape(-1))
