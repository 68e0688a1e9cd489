"""`Frame`: the user's rows, whether Spark, pandas or Arrow holds them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pyarrow as pa

from sparktrain.data.in_memory import is_table
from sparktrain.data.schema import Field, Schema
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.base import Partitions, Runtime
from sparktrain.runtime.frame_batches import Work
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.runtime.spark.frames.frame import SparkFrame


class Frame(Protocol):
    """Rows with named columns, and the runtime that computes on them."""

    @property
    def data(self) -> Any:
        """The Spark DataFrame, or the Arrow table with the types that Spark would give it."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def is_local(self) -> bool:
        """Whether its rows are in this process, and no JVM is needed."""

    @property
    def schema(self) -> Schema: ...

    @property
    def time_zone(self) -> str:
        """The zone by whose clock its timestamps are read."""

    def count(self) -> int: ...

    def sample(self, columns: Sequence[str], rows: int) -> Frame:
        """One partition of at least so many rows, if it has them, drawn by these columns."""

    def grouped(self, column: str) -> Frame:
        """The rows with the same value in this column, one after another in one partition."""

    def partitions(self, columns: Sequence[str]) -> Partitions:
        """The named columns as the input of `Runtime.map`, whose tasks read it by `as_tables`."""

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        """Run `work` on the named columns of each partition, and return its results.

        The warnings and the errors of `work` reach the caller. A lost task is run again.
        """

    def count_ids(
        self, fields: Sequence[Field], known: Sequence[KnownIds]
    ) -> Sequence[Iterable[pa.RecordBatch]]:
        """For each field, the ids that its vocabulary lacks, from one pass over the rows.

        They are as `KnownIds.sort_counts` gives them, and can be read any number of times.
        """


def frame_of(data: Any, argument: str = "The data", *, time_zone: str | None = None) -> Frame:
    """`data` is a Spark DataFrame, a pandas frame, an Arrow table, or a `Frame` already.

    `time_zone` is as `LocalFrame` takes it. A DataFrame has that of its session.
    """
    if isinstance(data, SparkFrame | LocalFrame):
        return data
    if is_spark(data):
        if data.isStreaming:
            raise ConfigurationError(f"{argument} is a stream. Use spark.read, not readStream.")
        return SparkFrame(data)
    if is_table(data):
        return LocalFrame(data, time_zone)
    raise ConfigurationError(
        f"{argument} must be a Spark DataFrame, a pandas frame or an Arrow table, not "
        f"{type(data).__name__}."
    )


def is_spark(data: Any) -> bool:
    """Whether it is a Spark DataFrame, classic or of Connect."""
    return hasattr(type(data), "mapInArrow")
