"""`Rows` in Spark SQL, and the passes over a DataFrame that summarize its columns."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparktrain.data.columns import Table
from sparktrain.data.schema import Field
from sparktrain.runtime.frame import Frame, frame_of
from sparktrain.runtime.frame_batches import real_rows
from sparktrain.runtime.outbox import hold_back
from sparktrain.runtime.spark.frames.batches import cached, in_bounded_batches, varying_bytes
from sparktrain.runtime.spark.frames.dataframes import (
    column_of,
    is_sql_name,
    plain_frame,
    plain_struct,
    quoted,
    schema_of,
    sql_name,
)
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task, read_reports
from sparktrain.tabular.columns.base import ColumnTotals, Count, Summary
from sparktrain.tabular.fitting.rows import (
    DRAWS,
    FEATURES_KEY,
    KEY,
    NO_TIME,
    KeyedRows,
    Rows,
    Values,
)
from sparktrain.tabular.fitting.summaries import Summarizer

_HAS_GAP, _VALUES = "sparktrain gap", "sparktrain values"
_MOST_PUSHED_COLUMNS = 50
_PARTITION_ROWS, _PARTITION_BYTES = 50_000, 32 * 2**20
_TEXT = "lower(trim(string({0})))"
# A cast that fails throws an exception within Spark, which takes far longer than this match.
_MAY_BE_NUMBER = f"{_TEXT} RLIKE '^[^!-~]*[-+]?([.0-9]|inf|nan)'"
_NUMBER = (
    f"CASE WHEN {_MAY_BE_NUMBER} THEN try_cast({_TEXT} AS double) "
    f"WHEN {_TEXT} = 'true' THEN 1D WHEN {_TEXT} = 'false' THEN 0D END"
)
_READINGS = {
    "number": "nanvl(try_cast({0} AS float), float(null))",
    "id": f"{_NUMBER}, if({_NUMBER} IS NULL, binary({_TEXT}), null)",
    "numbers": "cast({0} AS array<float>)",
    "codes": "cast({0} AS array<string>)",
}
_TIMES = {
    "date": "bigint(unix_date({0}))",
    "timestamp": "unix_micros({0})",
    # By its parts, since a cast would move the hour that the session's time zone skips.
    "timestamp_ntz": "(unix_date(date({0})) * 1440L + hour({0}) * 60 + minute({0})) * 60000000L"
    " + bigint(extract(SECOND FROM {0}) * 1000000)",
    "integer": "bigint({0})",
}
_FINITE = "if(abs(double({0})) < double('inf'), double({0}), null)"
_QUANTILE_ACCURACY = 10_000  # Spark's estimate is off by at most one in so many rows
_SUMMARIZING = "fitting the columns' encoding"
_COUNTS = pa.schema(
    {"at": pa.int32(), "key": pa.string(), "spelling": pa.string(), "rows": pa.int64()}
)
_REPORT = -1  # in place of a column's number


class SparkRows(Rows):
    """A DataFrame. `without_gaps` also works on a stream."""

    def __init__(self, data: DataFrame) -> None:
        self.data = data

    @cached_property
    def frame(self) -> Frame:  # type: ignore[override]
        return frame_of(self.data)

    def __getitem__(self, name: str) -> Values:
        return F.col(quoted(name))

    def choose(self, condition: Values, if_so: Values, otherwise: Values) -> Values:
        return F.when(condition, if_so).otherwise(otherwise)

    def floor(self, values: Values) -> Values:
        return F.floor(values)

    def rehash(self, hashes: Values, salt: int | str) -> Values:
        return F.xxhash64(hashes, F.lit(salt))

    def count(self) -> int:
        return int(self._aggregate("counting held-out rows", F.count("*"))[0])

    def count_distinct(self, columns: Sequence[Values], error: float = 0.0) -> list[int]:
        counts = (
            F.approx_count_distinct(x, error) if error else F.count_distinct(x) for x in columns
        )
        return list(self._aggregate("counting distinct rows", *counts))

    def lowest(self, values: Values, most: int) -> list[int]:
        lowest = self.data.select(values.alias("x")).orderBy("x").limit(most)
        listed = lowest.agg(F.collect_list("x"))
        return list(self._runtime.collect("noting which rows are trained on", listed)[0][0])

    def tally(self, name: str, *, near: float) -> dict[Any, int]:
        """An estimate brackets the quantile, and the few values in the bracket are counted."""
        value, rounded, about = self[name], self[name].cast("double"), "finding the latest rows"
        count, least, most = self._aggregate(about, F.count("*"), F.min(value), F.max(value))
        if not count:
            return {}
        margin = 2 / _QUANTILE_ACCURACY + 2 / count
        ends = [max(near - margin, 0.0), min(near + margin, 1.0)]
        ((low, high),) = self._aggregate(
            about, F.percentile_approx(rounded, ends, _QUANTILE_ACCURACY)
        )
        merged = F.when(rounded < low, least).when(rounded > high, most).otherwise(value)
        return dict(self._runtime.collect(about, self.data.groupBy(merged).count()))

    def greatest_in_group(self, values: Values, key: str) -> Values:
        return F.max(values).over(Window.partitionBy(key))

    def where(self, condition: Values) -> SparkRows:
        return SparkRows(self.data.where(condition))

    def without_gaps(self, names: Sequence[str]) -> SparkRows:
        """It is one flat condition, since Spark walks a chain of them by recursion."""
        data, schema, gaps = self.data, schema_of(self.data), ["false"]
        for field in (schema[name] for name in names):
            name, is_float = sql_name(field), field.kind in ("float", "double")
            if is_sql_name(field.name):
                gaps.append(f"{name} IS NULL" + f" OR isnan({name})" * is_float)
            else:
                data = data.dropna(subset=[name])
        if len(gaps) > _MOST_PUSHED_COLUMNS:
            # Spark moves no filter below a column with this in it. Below the query that makes the
            # columns, it would compile all their expressions into one method, and run out of heap.
            gaps.append("spark_partition_id() < 0")
        data = data.withColumn(_HAS_GAP, F.expr(f"array_contains(array({', '.join(gaps)}), true)"))
        return SparkRows(data.where(~F.col(_HAS_GAP)).drop(_HAS_GAP))

    def with_column(self, name: str, values: Values) -> SparkRows:
        return SparkRows(self.data.withColumn(name, F.lit(values)))

    def with_hashes(self, name: str, readings: Mapping[str, str]) -> Rows:
        values = (
            _READINGS.get(reading, "{0}").format(f"{quoted(_VALUES)}.c{at}")
            for at, reading in enumerate(readings.values())
        )
        data = self.data.withColumn(_VALUES, plain_struct(self.data, list(readings)))
        data = data.withColumn(name, F.expr(f"xxhash64({', '.join(values)})"))
        return SparkRows(data.drop(_VALUES))

    def with_times(self, name: str, source: str) -> Rows:
        field = self.frame.schema[source]
        kind = "timestamp_ntz" if field.kind == "timestamp" and not field.is_zoned else field.kind
        times = F.expr(_TIMES.get(kind, _FINITE).format(quoted(name)))
        copied = self.with_column(name, self[field.name])  # whose own name may not suit SQL
        return copied.with_column(name, F.coalesce(times, F.lit(NO_TIME)))

    def with_copies_apart(self, key: str, order: Values) -> SparkRows:
        place = F.row_number().over(Window.partitionBy(key).orderBy(order))
        return self.with_column(key, F.xxhash64(self[key], place))

    def with_entries(self, name: str, key: str, table: Mapping[int, int], default: int) -> Rows:
        """The table travels as one string, since each literal costs a call to the JVM."""
        listed = ",".join(str(one * 256 + value) for one, value in table.items()) or "-1"
        entries = self.data.sparkSession.range(1).select(F.explode(F.split(F.lit(listed), ",")))
        pairs = entries.selectExpr("bigint(col) div 256", "bigint(col) % 256").toDF(key, name)
        joined = SparkRows(self.data.join(F.broadcast(pairs), key, "left"))
        return joined.with_column(name, F.coalesce(self[name], F.lit(default)))

    def merge_copies(self, key: str, name: str, *, otherwise: int) -> Rows:
        value = F.when(F.min(name) == F.max(name), F.min(name)).otherwise(otherwise)
        return SparkRows(self.data.groupBy(key).agg(value.alias(name)))

    def with_keys(
        self, names: Sequence[str], features: int, seed: int, resources: contextlib.ExitStack
    ) -> KeyedRows:
        runtime, fields = self._runtime, map(schema_of(self.data).__getitem__, names)
        data = self.data.select(*(_as_column(*pair) for pair in zip(fields, names, strict=True)))
        keys = (
            F.xxhash64(plain_struct(data, some), F.lit(str(seed))).alias(key)
            for key, some in ((KEY, names), (FEATURES_KEY, names[:features]))
        )
        with_keys, nbytes = data.select(*keys, "*"), F.sum(varying_bytes(data))

        def attempt() -> KeyedRows:
            """A new try takes a new cache, since a cache's plan remembers a stage that failed."""
            rows = self._cache(with_keys, resources)
            totals = rows.data.agg(F.count("*"), nbytes, F.sum(F.col(KEY) % DRAWS))
            return KeyedRows(rows, *runtime.run("counting rows", totals.collect)[0])

        return runtime.retry("counting rows", attempt)

    def lay_out(self, keyed: KeyedRows, resources: contextlib.ExitStack, *, apart: bool) -> Rows:
        partitions = (
            max(keyed.count // _PARTITION_ROWS, keyed.varying_bytes // _PARTITION_BYTES) + 1
        )
        if apart:
            spread = SparkRows(self.data.repartition(partitions, KEY))
            return self._cache(spread.with_copies_apart(KEY, self[KEY]).data, resources)
        # On a small table, tasks would cost more than they share out.
        return SparkRows(self.data.coalesce(1)) if partitions == 1 else self

    def summarize(self, keyed: KeyedRows, summarizer: Summarizer) -> list[Summary]:
        """A small table takes one task. A larger one takes a pass that counts, and a sample."""
        names = [column.name for column in summarizer.columns]
        if keyed.is_small(len(names)):
            data, finish = self.data.coalesce(1), partial(summarizer.of_whole)
        else:
            totals, counts = self._count_values(names, summarizer)
            sample = keyed.sample(summarizer.sample_width(totals)).frame.data
            data = sample.select(*map(_cut, names, summarizer.sampled_characters(totals)))
            data, finish = data.repartition(1), partial(summarizer.finish, totals, counts)
        (found,) = frame_of(data).map(names, partial(_summarize_all, names, finish), _SUMMARIZING)
        return list(found)

    @property
    def _runtime(self) -> SparkRuntime:
        return SparkRuntime(self.data.sparkSession)

    def _aggregate(self, description: str, *totals: Column) -> Any:
        return self._runtime.collect(description, self.data.agg(*totals))[0]

    def _cache(self, data: DataFrame, resources: contextlib.ExitStack) -> SparkRows:
        # A plan of its own, or Spark would share the cache with a fit that runs beside this.
        return SparkRows(
            cached(self._runtime, data.where(F.lit(uuid.uuid4().hex) != ""), resources)
        )

    def _count_values(
        self, names: Sequence[str], summarizer: Summarizer
    ) -> tuple[list[ColumnTotals], list[Count]]:
        runtime = self._runtime
        selected = in_bounded_batches(runtime, plain_frame(self.data, names))
        with runtime.lazy_map(selected, partial(_count, summarizer), _COUNTS) as counts:
            found = runtime.collect(_SUMMARIZING, _most_frequent(summarizer, counts))
        # Equal reports have been merged, and counted as rows are.
        reports = (bytes.fromhex(x.key) for x in found if x.at == _REPORT for _ in range(x.rows))
        totals = reduce(summarizer.merge, filter(None, read_reports(reports)))
        return totals, [Count(*map(x.__getitem__, Count._fields)) for x in found if x.at != _REPORT]


def _as_column(field: Field, name: str) -> Column | str:
    """A name is far cheaper than a `Column`, and keeps the column's metadata."""
    return column_of(field).alias(name) if field.path or field.is_months else quoted(name)


def _cut(name: str, characters: int | None) -> Column:
    column = F.col(quoted(name))
    if characters is None:
        return column
    return (F.substring(column, 1, characters) if characters else F.lit(0)).alias(name)


def _summarize_all(
    names: Sequence[str],
    finish: Callable[[list[pa.Array]], list[Summary]],
    tables: Iterator[Table],
    tick: Callable[[], None],
) -> list[Summary]:
    parts = list(tables)
    arrays = [pa.concat_arrays([part[name] for part in parts]) for name in names]
    return finish(arrays)


def _count(summarizer: Summarizer, task: Task) -> list[ColumnTotals]:
    """Output the counts of each batch's values, and return the partition's totals."""
    totals: list[ColumnTotals] = []

    def counts() -> Iterator[pa.RecordBatch]:
        for batch in real_rows(task.batches):
            new = summarizer.totals(batch.columns)
            totals[:] = summarizer.merge(totals, new) if totals else new
            for at, *fields in summarizer.counts(batch.columns):
                numbers = pa.array(np.full(len(fields[0]), at, np.int32))
                yield pa.record_batch([numbers, *fields], schema=_COUNTS)

    task.output = hold_back(counts())
    return totals


def _most_frequent(summarizer: Summarizer, counts: DataFrame) -> DataFrame:
    """Each task's report goes along as a key of the column number `_REPORT`."""
    counts = counts.withColumn("key", F.coalesce("key", F.hex("report")))
    counts = counts.fillna({"at": _REPORT, "rows": 1})
    is_report = F.col("at") == _REPORT
    is_label = F.col("at").isin(summarizer.label_places)
    limits = zip(summarizer.limits(label=True), summarizer.limits(label=False), strict=True)
    least, most = (F.when(is_label, of_label).otherwise(other) for of_label, other in limits)
    spelled = counts.groupBy("at", "key", "spelling").agg(F.sum("rows").alias("rows"))
    usual = F.max(F.struct("rows", "spelling"))["spelling"].alias("spelling")
    totals = spelled.groupBy("at", "key").agg(usual, F.sum("rows").alias("rows"))
    place = F.row_number().over(Window.partitionBy("at").orderBy(F.desc("rows"), "key"))
    # A rare value is never learned, and may be a long text that the driver has no room for.
    totals = totals.where((F.col("rows") >= least) | is_report)
    return totals.withColumn("place", place).where((F.col("place") <= most) | is_report)
