"""A lazy column that Python computes, and whose warnings reach the driver."""

from __future__ import annotations

import logging
import typing
import uuid
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from sparktrain._util.logging import swallowed
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Table
from sparktrain.runtime.frame_batches import BATCH_BYTES, real_rows, slices
from sparktrain.runtime.spark.frames.batches import in_bounded_batches
from sparktrain.runtime.spark.frames.dataframes import plain_struct, quoted, schema_of
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.spark.versions import arrow_calls
from sparktrain.runtime.task import warn_once

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)

# It is given some rows' columns by name, and gives the new column in consecutive parts.
Compute: TypeAlias = Callable[[Table], Iterator[pa.Array]]
_Function: TypeAlias = Callable[[Any], Iterator[Any]]

# Spark never frees an accumulator, so a context has only one.
_accumulators: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@arrow_calls()
def with_column(
    frame: DataFrame, output: str, kind: Any, sources: Sequence[str], compute: Compute
) -> DataFrame:
    """`kind` is a type of Arrow or of Spark. A worker loads `compute` once. It takes streams."""
    from pyspark.sql import functions
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    schema_of(frame).require_absent(output)
    kind = from_arrow_type(kind) if isinstance(kind, pa.DataType) else kind
    runtime, inputs = SparkRuntime(frame.sparkSession), plain_struct(frame, sources)
    task = _with_warnings_relayed(runtime, runtime.function(_Computer(list(sources), compute)))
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
    # It refuses year-month intervals, so those go through as their months.
    casts = {x.name: steps for x in joined.schema if (steps := _casts_to_months(x.dataType))}
    joined = _cast(joined, {name: steps[1:] for name, steps in casts.items()})
    schema = StructType([*joined.schema.fields[:-1], StructField("output", kind)])
    scored = in_bounded_batches(runtime, joined).mapInArrow(task, schema)
    scored = _cast(scored, {name: steps[1::-1] for name, steps in casts.items()})
    return scored.toDF(*frame.columns, output)


def _casts_to_months(kind: Any) -> list[Any]:
    """A type that has year-month intervals, the same in intervals of months, and in integers."""
    from pyspark.sql import types as T

    def replaced(kind: Any, new: Any) -> Any:
        if isinstance(kind, T.ArrayType):
            return T.ArrayType(replaced(kind.elementType, new), kind.containsNull)
        if isinstance(kind, T.MapType):
            return T.MapType(kind.keyType, replaced(kind.valueType, new), kind.valueContainsNull)
        if isinstance(kind, T.StructType):
            own = ((x.name, replaced(x.dataType, new), x.nullable, x.metadata) for x in kind)
            return T.StructType([T.StructField(*one) for one in own])
        return new if isinstance(kind, T.YearMonthIntervalType) else kind

    months = T.YearMonthIntervalType(T.YearMonthIntervalType.MONTH)
    integers = replaced(kind, T.IntegerType())
    return [] if integers == kind else [kind, replaced(kind, months), integers]


def _cast(frame: DataFrame, steps: Mapping[str, Sequence[Any]]) -> DataFrame:
    for name, kinds in steps.items():
        frame = frame.withColumn(name, reduce(lambda x, kind: x.cast(kind), kinds, frame[name]))
    return frame


def with_fields(
    frame: DataFrame, struct: str, columns: Mapping[str, str], vectors: Collection[str]
) -> DataFrame:
    """Replace a struct with `columns`, which name its fields. The `vectors` become Spark ML's."""
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import functions as F

    for field, name in columns.items():
        value = F.col(quoted(struct))[field]
        if field in vectors:  # Spark's conversion fails on a null
            value = F.when(value.isNotNull(), array_to_vector(value))
        frame = frame.withColumn(name, value)
    return frame.drop(struct)


def like_label(frame: DataFrame, prediction: str, label: str, collation: Collation) -> DataFrame:
    """Give predicted strings the label's collation and padding, so that Spark can compare them.

    If the frame has no such label, they get `collation`, which is that of training.
    """
    from pyspark.sql import functions as F

    text = F.col(quoted(prediction))
    fields = [
        x for x in schema_of(frame) if x.name.lower() == label.lower() and x.name != prediction
    ]
    if len(fields) == 1:
        text, collation = F.rtrim(text) if collation.padded else text, fields[0].collation
        if length := fields[0].char_length:
            text = F.when(F.length(text) < length, F.rpad(text, length, " ")).otherwise(text)
    is_collated = collation.name != Collation().name and hasattr(F, "collate")  # from Spark 4
    return frame.withColumn(prediction, F.collate(text, collation.name) if is_collated else text)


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


class _Announcer:
    """The accumulator's value on the driver. Spark adds to it whenever a task has ended."""

    def __init__(self) -> None:
        self._warned: defaultdict[str, set[str]] = defaultdict(set)

    def __iadd__(self, heard: Iterable[tuple[str, str]]) -> _Announcer:
        for column, message in heard:
            # A filter may make a warning raise, which would break the context's accumulators.
            with swallowed(logger, "warning", Exception, level=logging.WARNING):
                warn_once([message], self._warned[column])
        return self


def _with_warnings_relayed(runtime: SparkRuntime, task: _Function) -> _Function:
    """Spark Connect has no way back from a task, so there they stay in the executor's log."""
    if runtime.is_connect:
        return task
    accumulator, column = _accumulator(runtime.spark.sparkContext), uuid.uuid4().hex

    # This function travels by value, and runs before `task` has made sure of our version.
    def relaying(given: Any) -> Iterator[Any]:
        parts = None
        relayed: set[str] = set()
        while True:
            # Not across a yield, since the tasks of several columns take turns in one thread.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("default", UserWarning)
                part = next(parts := parts or task(given), None)
            for one in caught:
                warnings.showwarning(one.message, one.category, one.filename, one.lineno)
            new = {str(one.message) for one in caught if one.category is UserWarning} - relayed
            accumulator.add([(column, message) for message in sorted(new)])
            relayed |= new
            if part is None:
                return
            yield part

    return relaying


def _accumulator(context: Any) -> Any:
    from pyspark.accumulators import AddingAccumulatorParam

    if context not in _accumulators:
        param: Any = AddingAccumulatorParam([])
        _accumulators[context] = context.accumulator(_Announcer(), param)
    return _accumulators[context]
