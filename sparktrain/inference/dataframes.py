"""Scoring a DataFrame with a fitted network: predictions as a column, or metrics as totals."""

from __future__ import annotations

import functools
import itertools
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain._util.blas import blas_threads
from sparktrain.data.columns import (
    Batch,
    Columns,
    Encoding,
    Inputs,
    RawEncoding,
    Table,
    from_names,
    input_rows,
    row_count,
)
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.errors import DataError
from sparktrain.inference.invalid_rows import Compute, NullIfInvalid
from sparktrain.inference.lazy_warnings import with_warnings_relayed
from sparktrain.inference.predictor import Predictor
from sparktrain.objective import totals
from sparktrain.objective.gathering import chunk_count
from sparktrain.objective.objective import Objective
from sparktrain.objective.outputs import selected_output
from sparktrain.runtime.resources import resources_of
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import (
    BATCH_BYTES,
    in_bounded_batches,
    real_rows,
    slices,
)
from sparktrain.runtime.spark.frames.dataframes import (
    collations_of,
    fields_named,
    plain_struct,
    require_absent,
)
from sparktrain.runtime.spark.frames.summaries import is_spark, summaries
from sparktrain.runtime.spark.versions import arrow_calls
from sparktrain.runtime.vocabularies import require_readable_ids
from sparktrain.worker.resources import GpuOffer, Resources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

_MOST_EVALUATING_TASKS = 1024

_FIRST_ROWS = 64
_OUTPUT_BYTES = BATCH_BYTES // 4  # a classifier gives two columns of doubles


def transform(
    frame: DataFrame,
    predictor: Predictor,
    encoding: Encoding,
    output: str,
    select: str | None,
    on_invalid: str,
) -> DataFrame:
    """`frame` with a column of each row's outputs, flattened. Several make a struct."""
    from pyspark.sql.types import ArrayType, DoubleType, FloatType, StructField, StructType

    kind: DataType = ArrayType(FloatType() if predictor.dtype.itemsize == 4 else DoubleType())
    if names := None if select else predictor.output_names:
        kind = StructType([StructField(name, kind) for name in names])
    require_readable_ids(frame, encoding)
    encoding = encoding.read_as(collations_of(frame, encoding.columns))
    if select and on_invalid == "null":  # or a misspelt name would make every result null
        selected_output(dict.fromkeys(predictor.output_names or [select], np.zeros(0)), select)
    compute: Compute = _Outputs(predictor, encoding, select, names)
    if on_invalid == "null":
        _require_numbers(frame, encoding.never_null)
        compute = null_if_invalid(compute, kind, predictor, encoding)
    return with_column(frame, output, kind, encoding.columns, compute)


def null_if_invalid(
    compute: Compute, kind: DataType, predictor: Predictor, encoding: Encoding
) -> Compute:
    """A network that takes plain numbers has a control before it has seen a good row."""
    from pyspark.sql.pandas.types import to_arrow_type

    known = {x.name for x in predictor.collator.columns.facts.inputs} if predictor.collator else ()
    takes_zeros = type(encoding) is Encoding and encoding.sources.keys() <= set(known)
    control = functools.partial(_predict_zeros, predictor, encoding) if takes_zeros else None
    return NullIfInvalid(compute, to_arrow_type(kind), encoding.never_null, control)


def _predict_zeros(predictor: Predictor, encoding: Encoding) -> list[Any]:
    assert predictor.collator
    facts = (one for one in predictor.collator.columns.facts.inputs if one.name in encoding.sources)
    inputs = {one.name: np.zeros((1, *one.shape), one.dtype) for one in facts}
    inputs |= dict.fromkeys(encoding.vocabularies, np.full(1, UNKNOWN))
    return list(predict_in_task(predictor, from_names(inputs)))


def _require_numbers(frame: DataFrame, columns: Sequence[str]) -> None:
    """A wrong type is no fault of a row, and would make every result null."""
    for field in fields_named(frame, columns):
        kind = field.dataType
        while kind.typeName() == "array":
            kind = kind.elementType  # type: ignore[attr-defined]
        if kind.typeName() in ("string", "binary", "date", "timestamp", "timestamp_ntz"):
            raise DataError(
                f"Column {field.name!r} is a {field.dataType.simpleString()}. It must hold "
                "numbers, arrays of them or Vectors."
            )


@arrow_calls()
def with_column(
    frame: DataFrame,
    output: str,
    kind: DataType,
    sources: Sequence[str],
    compute: Compute,
) -> DataFrame:
    """Lazily add the column that `compute` makes of the `sources`. A worker loads it once."""
    from pyspark.sql import functions
    from pyspark.sql.types import StructField, StructType

    cluster = (
        Cluster(frame.sparkSession) if getattr(frame, "isStreaming", False) else Cluster.of(frame)
    )
    require_absent(frame, output)
    inputs = plain_struct(frame, sources)
    task = cluster.function(_Computer(list(sources), compute))
    task = with_warnings_relayed(cluster, task)
    if hasattr(functions, "arrow_udf"):  # from Spark 4.1, the other columns can stay in the JVM

        def sparktrain_predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            for rows in batches:
                yield from task(rows)

        # Spark reads the annotations, and would look for their names on the executors.
        arrays = typing.Iterator[pa.Array]
        sparktrain_predict.__annotations__ = {"batches": arrays, "return": arrays}
        udf = functions.arrow_udf(sparktrain_predict, kind)  # type: ignore[call-overload]
        return frame.withColumn(output, udf(inputs))

    # mapInArrow would parse the columns' names, so they go through under plain ones.
    names = [f"c{at}" for at in range(len(frame.columns) + 1)]
    joined = frame.select("*", inputs).toDF(*names)
    schema = StructType([*joined.schema.fields[:-1], StructField("output", kind)])
    scored = in_bounded_batches(cluster, joined).mapInArrow(task, schema)
    return scored.toDF(*frame.columns, output)


def evaluate(
    frame: DataFrame, predictor: Predictor, columns: Columns, objective: Objective
) -> dict[str, float]:
    if is_spark(frame):
        require_readable_ids(frame, columns.encoding)
        collations = collations_of(frame, columns.encoding.columns)
        columns = replace(columns, encoding=columns.encoding.read_as(collations))
        if objective.couples_rows(predictor.signature):
            # A task gives the loss only its own rows, so none may have just a few.
            chunks = chunk_count(frame.count(), predictor.signature, predictor.dtype)
            frame = frame.repartition(min(chunks, _MOST_EVALUATING_TASKS))
    reports = summaries(frame, columns.names, Totals(predictor, columns, objective), "evaluating")
    return scores_of(objective, reports)


def scores_of(objective: Objective, reports: Sequence[Any]) -> dict[str, float]:
    """Of the results of `Totals`."""
    if not (some := list(filter(None, reports))):
        raise DataError("The DataFrame to evaluate has no rows. Check the filters that made it.")
    parts = (totals.Totals.from_array(np.array(one)) for one in some)
    return objective.results(sum(parts, objective.zeros()))


def predict_in_task(predictor: Predictor, inputs: Inputs) -> Iterator[Any]:
    """The outputs of some of the rows at a time, which have about `_OUTPUT_BYTES`."""
    cpus, gpu = _task_resources()
    start, rows = 0, _FIRST_ROWS  # until there are outputs, their size is unknown
    while start < row_count(inputs):
        stop = start + rows + (start + rows + 1 == row_count(inputs))  # leaves no row by itself
        with blas_threads(cpus):
            outputs = predictor(input_rows(inputs, slice(start, stop)), threads=cpus, gpu=gpu)
        yield outputs
        row_bytes = sum(leaf[0].nbytes for leaf in trees.leaves(outputs))
        start, rows = stop, max(1, _OUTPUT_BYTES // max(row_bytes, 1))


def _task_resources() -> tuple[int, GpuOffer]:
    """Outside a task, as with no Spark at all, there is one core."""
    pyspark = sys.modules.get("pyspark")
    task = pyspark and pyspark.TaskContext.get()
    resources = resources_of(task) if task else Resources()
    return resources.cpus, resources.gpu()


def list_array(rows: Array) -> pa.Array:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows[0].size
    return pa.ListArray.from_arrays(offsets, rows.reshape(-1))


@dataclass(frozen=True)
class _Computer:
    """The task that computes a new column from a struct of the columns in `sources`."""

    sources: list[str]
    compute: Compute
    stays_loaded = True

    def __call__(self, given: Any) -> Iterator[Any]:
        """A UDF gives it an array of those structs, and `mapInArrow` batches that end with one."""
        if isinstance(given, pa.Array):
            yield from self._parts(given)
            return
        for batch in real_rows(given):
            start = 0
            for part in self._parts(batch.columns[-1]):
                kept = batch.slice(start, len(part)).columns[:-1]
                yield pa.record_batch([*kept, part], batch.schema.names)
                start += len(part)

    def _parts(self, rows: pa.StructArray) -> Iterator[pa.Array]:
        for some in slices(rows, 2 * BATCH_BYTES):
            yield from self.compute(dict(zip(self.sources, some.flatten(), strict=True)))


@dataclass(frozen=True)
class _Outputs:
    """Gives each row's outputs as a flat array."""

    predictor: Predictor
    encoding: Encoding
    select: str | None
    fields: list[str] | None  # of the struct, if there are several outputs

    def __call__(self, table: dict[str, pa.Array]) -> Iterator[pa.Array]:
        dtype = self.predictor.dtype
        for outputs in predict_in_task(self.predictor, self.encoding.inputs(table, dtype)):
            if self.fields:
                named = dict(trees.named_leaves(outputs))
                arrays = [list_array(named[name].astype(dtype, copy=False)) for name in self.fields]
                yield pa.StructArray.from_arrays(arrays, self.fields)
            else:
                yield list_array(selected_output(outputs, self.select).astype(dtype, copy=False))


@dataclass(frozen=True)
class Totals:
    """Sums the loss and the metrics of some rows."""

    predictor: Predictor
    columns: Columns
    objective: Objective

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> Any:
        # The metrics get labels that aren't rounded, unless a collate must see them as in training.
        dtype, collates = self.predictor.dtype, isinstance(self.columns.encoding, RawEncoding)
        of_labels = dtype if collates else np.dtype(np.float64)
        return self.of_batches((self.columns.read(x, dtype, of_labels) for x in tables), tick)

    def of_batches(self, rows: Iterator[Batch], tick: Callable[[], None]) -> Any:
        if (first := next(rows, None)) is None:
            return None
        cpus, gpu = _task_resources()
        with blas_threads(cpus):
            return self.predictor.totals(
                self.objective, itertools.chain([first], rows), tick, threads=cpus, gpu=gpu
            )
