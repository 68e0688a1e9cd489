"""`Vocabulary`: a column's ids, counted on the cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain._util.checks import instance, number, whole
from sparktrain.data import kinds
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding
from sparktrain.data.keys import KeyRule
from sparktrain.data.ragged import with_large_offsets
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.runtime.link.heartbeats import beating, ticking
from sparktrain.runtime.outbox import after_input
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import persist, slices
from sparktrain.runtime.spark.frames.dataframes import (
    blob_array,
    collations_of,
    fields_named,
    quoted,
)
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.runtime.spark.passes import run_job, with_restarts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row
    from pyspark.sql.types import StructField

MOST_IDS = 50_000_000
_BLOB_BYTES, _FETCHED_BYTES = 256 * 1024, 8 * 2**20
_OF_INTEGERS = "integer", "float", "double"  # pandas makes floats of integers that have gaps


class Vocabulary:
    """Numbers a column's ids for an embedding table. `Vocabulary.fit` makes one.

    Number 0 is padding, and 1 is any id that is unknown or null. `len` counts those two, so it is
    the rows that a table needs. In `features=`, a vocabulary stands for its column's numbers.

    Attributes:
        column: The column that it reads, of ids or of arrays of them.
    """

    def __init__(self, column: str, known: KnownIds) -> None:
        self.column, self._known = column, known

    @classmethod
    def fit(
        cls, df: DataFrame, column: str, *, min_count: int = 1, dropout: float | None = None
    ) -> Vocabulary:
        """Number the ids that occur `min_count` times, the most frequent first.

        Args:
            dropout: The share of ids that a fit takes for unknown, so that it learns what to make
                of new ones. By default it is up to 0.05, and less for many ids.
        """
        zone = Cluster.of(df).spark.conf.get("spark.sql.session.timeZone") or "UTC"
        (field,) = fields_named(df, [instance("column", column, str, "'user_id'")])
        least, kind = whole("min_count", min_count), _kind(field)
        of_integers, collation = kind in _OF_INTEGERS, Collation.of(field).checked(field.name)
        rule = KeyRule(kind, collation, zone if kind == "date" else "UTC")
        empty = KnownIds.empty(
            of_integers=of_integers,
            min_count=least,
            rule=KeyRule() if of_integers else rule,
            dropout=None if dropout is None else number("dropout", dropout, below=1),
        )
        fitted = cls(column, empty).extend(df)
        if not len(fitted._known.ids):
            raise DataError(
                f"No id occurs {least} or more times in column {column!r}. Lower min_count, or "
                "check the filters that made the DataFrame."
            )
        return fitted

    def extend(self, df: DataFrame) -> Vocabulary:
        """A new vocabulary: these ids keep their numbers, and the new ones of `df` follow."""
        cluster = Cluster.of(df)
        (field,) = fields_named(df, [self.column])
        known = self._known.read_as(collations_of(df, [self.column]).get(self.column))
        known.require_readable(_element_kind(field), self.column)
        with supervised(cluster):
            counts = _collected(cluster, _counts(df, field, known), self.column)
        if not counts:
            return self
        ids, rows = (x.combine_chunks() for x in pa.Table.from_batches(counts).columns)
        return Vocabulary(self.column, known.extended(ids, rows.to_numpy(), self.column))

    def reading(self, column: str) -> Vocabulary:
        """The same numbers for another column, such as an array of the items that a user saw."""
        return Vocabulary(instance("column", column, str, "'history'"), self._known)

    @cached_property
    def values(self) -> list[Any]:
        """The known ids in order: `values[0]` has the number 2."""
        return list(self._known.in_order().to_pylist())

    def __len__(self) -> int:
        return len(self._known)

    def __repr__(self) -> str:
        return f"Vocabulary({self.column!r}, {len(self._known.ids):,} ids)"


def taken_apart(features: Any) -> tuple[Any, dict[str | None, KnownIds]]:
    """`features` with columns in the place of vocabularies, and their ids by the inputs' names."""
    if isinstance(features, Vocabulary):
        return features.column, {None: features._known}
    if not isinstance(features, Mapping):
        return features, {}
    found = {name: one for name, one in features.items() if isinstance(one, Vocabulary)}
    columns = {**features, **{name: one.column for name, one in found.items()}}
    return columns, {name: one._known for name, one in found.items()}


def require_own(vocabularies: Mapping[Any, KnownIds], fitted: Encoding) -> None:
    for name, known in vocabularies.items():
        own = fitted.vocabularies.get(name)
        if own is None or not own.begins_with(known) or len(own) != len(known):
            raise ConfigurationError(
                "A model numbers ids with the vocabularies of its fit, and features= has another. "
                "Name only the column."
            )


def require_readable_ids(frame: DataFrame, encoding: Encoding) -> None:
    """On the driver, since a task's error comes late."""
    for name, known in encoding.vocabularies.items():
        (field,) = fields_named(frame, encoding.sources[name])
        known.require_readable(_element_kind(field), field.name)


def _element_kind(field: StructField) -> str:
    return kinds.of_spark(getattr(field.dataType, "elementType", field.dataType))


def _kind(field: StructField) -> str:
    if (kind := _element_kind(field)) not in (*kinds.NUMBERS, "string", "boolean", "date"):
        raise DataError(
            f"Column {field.name!r} is a {field.dataType.simpleString()}, but a vocabulary takes "
            "strings, numbers, booleans, dates, or arrays of those. Cast it."
        )
    return kind


def _counts(frame: DataFrame, field: StructField, known: KnownIds) -> DataFrame:
    """By the vocabulary's collation. Of an id's spellings, the first in binary order is kept."""
    from pyspark.sql import functions as F

    ids = F.col(quoted(field.name))
    if field.dataType.typeName() == "array":
        ids = F.explode(ids)
    found, ids, rows = frame.select(ids.alias("id")).dropna(), F.col("id"), F.count("*")
    are_binary = Collation.of(field).is_binary and known.collation.is_binary
    if are_binary or _element_kind(field) != "string":
        counts = found.groupBy(ids).agg(rows)
    else:
        key = ids.cast("binary").cast("string")
        key = F.rtrim(key) if known.collation.padded else key
        if (name := known.collation.name) != Collation().name:
            key = F.collate(key, name)
        first = F.min(ids.cast("binary")).cast("string")
        counts = found.groupBy(key.alias("key")).agg(first, rows).drop("key")
    return counts.toDF("id", "rows").where(F.col("rows") >= known.min_count)


def _collected(cluster: Cluster, counts: DataFrame, column: str) -> list[pa.RecordBatch]:
    """In large values and a small partition at a time, so that the JVM's heap holds little."""
    what = f"counting the ids of {column!r}"

    def fetch(blobs: DataFrame) -> list[Row]:
        ids, nbytes = blobs.selectExpr("sum(ids)", "sum(length(data))").collect()[0]
        if (ids or 0) > MOST_IDS:
            raise DataError(
                f"Column {column!r} has more than {MOST_IDS:,} ids, which is the most that a "
                "vocabulary holds. Raise min_count, or hash the ids."
            )
        if (nbytes or 0) <= _FETCHED_BYTES:
            return blobs.collect()
        return list(blobs.repartition(nbytes // _FETCHED_BYTES + 1).toLocalIterator())

    def attempt(task: Any) -> list[Row]:
        blobs = persist(cluster, counts.mapInArrow(task, "ids long, data binary"), batch_rows=1)
        try:
            return run_job(cluster, what, lambda: fetch(blobs))
        finally:
            blobs.unpersist()

    with shipping.task(cluster, _as_blobs) as task:
        rows = with_restarts(cluster, what, lambda: attempt(task))
    return [pa.ipc.open_stream(pa.py_buffer(row.data)).read_next_batch() for row in rows]


def _as_blobs(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    def blob(batch: pa.RecordBatch) -> pa.RecordBatch:
        ids, rows = batch.columns
        ids = ids.cast(with_large_offsets(ids.type))
        batch, sink = pa.record_batch([ids, rows], ["id", "rows"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return pa.record_batch(
            [pa.array([len(ids)]), blob_array([sink.getvalue()])], ["ids", "data"]
        )

    with beating() as tick:
        parts = (part for batch in ticking(batches, tick) for part in slices(batch, _BLOB_BYTES))
        yield from after_input(map(blob, parts))
