"""Scores of a model of a table, with word of the values and labels that it has never seen."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from sparktrain.data.columns import Batch, Table, row_weights
from sparktrain.data.shards.groups import as_groups
from sparktrain.inference.evaluation import Evaluation
from sparktrain.objective.totals import Totals
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns.labels import unknown_labels
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.unknown import UnknownValues

# Beyond both, the labels are more likely spelled otherwise than new.
_FEW_ROWS, _SMALL_SHARE = 3, 0.1


class _Report(NamedTuple):
    """What a partition found. Its `totals` leave out the *misses*, whose labels are no class."""

    totals: Totals | None
    unknown: UnknownValues
    sums: Counter[str]
    labels: list[str]


def evaluate_features(frame: Frame, evaluation: Evaluation) -> dict[str, float]:
    """For a `Trainer`'s model, which reads its labels as any other does."""
    reports = evaluation.map(frame, partial(_with_unknown, evaluation))
    scores = evaluation.scores(totals for totals, _ in reports)
    UnknownValues.total(unknown for _, unknown in reports).warn(evaluation.columns.encoding.columns)
    return scores


def _with_unknown(
    evaluation: Evaluation, tables: Iterator[Table], tick: Callable[[], None]
) -> tuple[Totals | None, UnknownValues]:
    unknown = UnknownValues()
    return evaluation.totals_of_tables(tables, tick, unknown), unknown


def evaluate(frame: Frame, evaluation: Evaluation, encoding: TableEncoding) -> dict[str, float]:
    name, work = evaluation.columns.label_columns[None], partial(_report, evaluation, encoding)
    reports = evaluation.map(frame, work)
    sums: Counter[str] = sum((one.sums for one in reports), Counter())
    labels = sorted({label for one in reports for label in one.labels})
    misses, rows = sums["misses"], sums["rows"]
    if misses and (misses == rows or misses > max(_FEW_ROWS, _SMALL_SHARE * rows)):
        raise unknown_labels(encoding.label, name, labels)

    scores = evaluation.scores(one.totals for one in reports)
    encoding.warn_of(UnknownValues.total(one.unknown for one in reports))
    if misses:
        warnings.warn(
            f"In {misses:,} of {rows:,} rows, column {name!r} has a label that training lacked, "
            f"such as {labels[0]!r}. The accuracy counts them as misses, and the other scores "
            "leave them out.",
            stacklevel=4,
        )
        for score in ("accuracy", "baseline_accuracy"):
            scores[score] *= 1 - sums["missed weight"] / sums["weight"]
    return scores


def _report(
    evaluation: Evaluation,
    encoding: TableEncoding,
    tables: Iterator[Table],
    tick: Callable[[], None],
) -> _Report:
    name, weight = evaluation.columns.label_columns[None], evaluation.columns.weight
    dtype, unknown = evaluation.predictor.dtype, UnknownValues()
    sums: Counter[Any] = Counter()
    labels: list[str] = []

    def batches() -> Iterator[Batch]:
        for table in tables:
            is_new = encoding.label.is_new(table[name], name)
            weights = row_weights(table[weight], weight) if weight else np.ones(len(is_new))
            sums.update({"rows": len(is_new), "weight": float(weights.sum())})
            if misses := int(is_new.sum()):
                sums.update({"misses": misses, "missed weight": float(weights[is_new].sum())})
                new = map(str, pc.filter(table[name], is_new).unique().to_pylist())
                labels[:] = sorted({*labels, *new})[:5]
                table = {column: pc.filter(values, ~is_new) for column, values in table.items()}
            if misses < len(is_new):
                inputs = encoding.inputs(table, dtype, unknown)
                known = encoding.labels(table[name], name, dtype)
                batch = Batch(inputs, known, weights[~is_new] if weight else None)
                yield as_groups(batch, table, evaluation.columns)

    return _Report(evaluation.totals(batches(), tick), unknown, sums, labels)
