"""`Frame.map` under its earlier name, until its callers use `frame_of`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from sparktrain.data.in_memory import arrow_columns
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.runtime.frame_batches import BATCH_BYTES, Work, slices
from sparktrain.runtime.spark.frames.dataframes import as_table

__all__ = ["is_spark", "summaries"]


def summaries(rows: Any, names: Sequence[str], summarize: Work, description: str) -> list[Any]:
    if not is_spark(rows):
        whole = pa.record_batch(list(arrow_columns(rows, names).values()), list(names))
        return [summarize((as_table(x, names) for x in slices(whole, BATCH_BYTES)), lambda: None)]
    return frame_of(rows).map(names, summarize, description)
