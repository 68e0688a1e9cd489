"""Getting a raw table ready for a fit: roles, missing values and the held-out part."""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from sparktrain.errors import DataError
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import cached, varying_bytes
from sparktrain.runtime.spark.frames.dataframes import (
    fields_named,
    is_sql_name,
    plain_struct,
    quoted,
)
from sparktrain.runtime.spark.passes import run_job, with_restarts
from sparktrain.tabular.columns import Feature
from sparktrain.tabular.defaults import LEAST_ROWS_TO_VALIDATE

_KEY, _FEATURES_KEY = "sparktrain row key", "sparktrain features key"
_HAS_GAP = "sparktrain gap"
_DRAWS = 2**30
_MOST_PUSHED_COLUMNS = 50
_MOST_STEPS = 64  # a number with more values is an amount
_PARTITION_ROWS, _PARTITION_BYTES = 50_000, 32 * 2**20


def complete_rows(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """As one flat condition, since Spark walks a chain of them by recursion."""

    def is_missing(field: StructField) -> str:
        name, is_float = quoted(field.name), field.dataType.typeName() in ("float", "double")
        return f"{name} IS NULL" + f" OR isnan({name})" * is_float

    fields = fields_named(frame, names)
    if others := [quoted(field.name) for field in fields if not is_sql_name(field.name)]:
        frame = frame.dropna(subset=others)
    gaps = ["false", *(is_missing(field) for field in fields if is_sql_name(field.name))]
    if len(gaps) > _MOST_PUSHED_COLUMNS:
        # Spark moves no filter below a column with this in it. Below the query that makes the
        # columns, it would compile all their expressions into one method, and run out of heap.
        gaps.append("spark_partition_id() < 0")
    marked = frame.withColumn(_HAS_GAP, F.expr(f"array_contains(array({', '.join(gaps)}), true)"))
    return marked.where(~F.col(_HAS_GAP)).drop(_HAS_GAP)


@dataclass(frozen=True)
class KeyedRows:
    """A cached frame whose rows can be drawn at random, whatever their order or partitioning.

    Attributes:
        distinct_features: About how many rows differ in their features.
        fingerprint: It tells these rows from others.
    """

    frame: DataFrame
    count: int
    distinct_features: int
    varying_bytes: int
    fingerprint: int

    @staticmethod
    def draw(stream: int, *, copies_alike: bool = False) -> Column:
        """Uniform from 0 to 1. With `copies_alike`, rows with the same features draw the same."""
        key = F.col(_FEATURES_KEY if copies_alike else _KEY)
        return F.pmod(F.xxhash64(key, F.lit(stream)), F.lit(_DRAWS)) / _DRAWS

    def repeats_by_nature(self, features: Sequence[Feature]) -> bool:
        """Whether rows with the same features are many observations, and no copies of one.

        That is so if the features allow only a few kinds of row. Each then has to be trained on.
        """
        if self.distinct_features < LEAST_ROWS_TO_VALIDATE:
            return True
        choices = [feature.choices for feature in features]
        are_discrete = bool(choices) and math.inf not in choices
        are_few = math.prod(choices) <= self.count or 4 * self.distinct_features <= self.count
        return are_discrete and are_few


@contextlib.contextmanager
def keyed_rows(
    cluster: Cluster, frame: DataFrame, features: int, seed: int, *, numbers_copies: bool = False
) -> Iterator[KeyedRows]:
    """Cached, so that all passes see the same rows and the lineage runs once.

    Args:
        features: How many of the first columns are features.
        numbers_copies: Whether the keys are those of format 1, which count the copies in a
            small table even if it has next to none.
    """
    precision = 0.02 if numbers_copies else 0.05  # the finer one takes Spark seconds to compile
    with contextlib.ExitStack() as stack:

        def kept(rows: DataFrame) -> DataFrame:
            # A plan of its own, or Spark would share the cache with a fit that runs beside this.
            return cached(cluster, rows.where(F.lit(uuid.uuid4().hex) != ""), stack)

        def counted() -> tuple[DataFrame, Row]:
            """A new try takes a new cache, since a cache's plan remembers a stage that failed."""
            keyed = kept(_with_keys(frame, features, seed))
            keys = (F.approx_count_distinct(key, precision) for key in (_KEY, _FEATURES_KEY))
            sums = F.sum(varying_bytes(frame)), F.sum(F.col(_KEY) % _DRAWS)
            totals = keyed.agg(F.count("*"), *keys, *sums)
            return keyed, run_job(cluster, "counting rows", totals.collect)[0]

        keyed, totals = with_restarts(cluster, "counting rows", counted)
        count, distinct, distinct_features, nbytes, fingerprint = totals
        if not count:
            raise DataError("The training DataFrame has no rows. Check the filters that made it.")
        partitions = max(count // _PARTITION_ROWS, nbytes // _PARTITION_BYTES) + 1
        if distinct < 0.9 * count or (numbers_copies and count < 100_000):
            copy = F.row_number().over(Window.partitionBy(_KEY).orderBy(_KEY))
            spread = keyed.repartition(partitions, _KEY)
            keyed = kept(spread.withColumn(_KEY, F.xxhash64(F.col(_KEY), copy)))
        elif partitions == 1:  # tasks would cost more than they share out
            keyed = keyed.coalesce(1)
        yield KeyedRows(keyed, count, distinct_features, nbytes, fingerprint)


def _with_keys(frame: DataFrame, features: int, seed: int) -> DataFrame:
    salt = F.lit(str(seed))
    return frame.select(
        F.xxhash64(plain_struct(frame, frame.columns), salt).alias(_KEY),
        F.xxhash64(plain_struct(frame, frame.columns[:features]), salt).alias(_FEATURES_KEY),
        "*",
    )
