"""A fitted network's loss and metrics over a frame, as totals that each partition sums."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparktrain.data.columns import Batch, Columns, RawEncoding, Table, Unknown
from sparktrain.data.shards.groups import as_groups, whole_groups
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor
from sparktrain.objective.gathering import chunk_count
from sparktrain.objective.objective import Objective
from sparktrain.objective.totals import Totals
from sparktrain.runtime.frame import Frame, frame_of
from sparktrain.runtime.frame_batches import Work
from sparktrain.runtime.task import current_resources

_MOST_TASKS = 1024


@dataclass(frozen=True)
class Evaluation:
    """Sums the losses and the metrics of some rows. The totals of no rows are None."""

    predictor: Predictor
    columns: Columns
    objective: Objective

    def run(self, frame: Frame) -> dict[str, float]:
        return self.scores(self.map(frame, self.totals_of_tables))

    def map(self, frame: Frame, work: Work) -> list[Any]:
        """Run `work` on partitions that suit the loss. No table that it gets cuts a group."""
        signature = self.predictor.signature
        if self.objective.couples_rows(signature) and not frame.is_local:
            # A task gives the loss only its own rows, so none may have just a few.
            chunks = chunk_count(frame.count(), signature, self.predictor.dtype)
            frame = frame_of(frame.data.repartition(min(chunks, _MOST_TASKS)))
        if group := self.columns.group:
            frame, work = frame.grouped(group), partial(_on_whole_groups, work, group)
        return frame.map(self.columns.names, work, "evaluating")

    def totals(self, rows: Iterator[Batch], tick: Callable[[], None]) -> Totals | None:
        if (first := next(rows, None)) is None:
            return None
        resources, rows = current_resources(), itertools.chain([first], rows)
        return self.predictor.totals(
            self.objective, rows, tick, threads=resources.cpus, gpu=resources.gpu()
        )

    def scores(self, totals: Iterable[Totals | None]) -> dict[str, float]:
        if not (some := list(filter(None, totals))):
            raise DataError(
                "The DataFrame to evaluate has no rows. Check the filters that made it."
            )
        return self.objective.results(sum(some, Totals()))

    def totals_of_tables(
        self, tables: Iterator[Table], tick: Callable[[], None], unknown: Unknown = None
    ) -> Totals | None:
        # The metrics get labels that aren't rounded, unless a collate must see them as in training.
        dtype, collates = self.predictor.dtype, isinstance(self.columns.encoding, RawEncoding)
        of_labels = dtype if collates else np.dtype(np.float64)
        columns = self.columns
        batches = (
            as_groups(columns.read(x, dtype, of_labels, unknown), x, columns) for x in tables
        )
        return self.totals(batches, tick)


def _on_whole_groups(
    work: Work, group: str, tables: Iterator[Table], tick: Callable[[], None]
) -> Any:
    return work(whole_groups(tables, group), tick)
