"""Scores of a model of a table, with word of the values and labels that it has never seen."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow.compute as pc

from sparktrain.data.columns import Batch, Table, row_weights
from sparktrain.inference.evaluation import Evaluation
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns import ClassLabel
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.unknown import UnknownValues

# Beyond both, the labels are more likely spelled otherwise than new.
_FEW_ROWS, _SMALL_SHARE = 3, 0.1


@dataclass
class _Misses:
    """The rows whose label is none of the classes, beside all rows."""

    rows: int = 0
    weight: float = 0.0
    all_rows: int = 0
    all_weight: float = 0.0
    labels: list[str] = field(default_factory=list)

    def add(self, other: _Misses) -> None:
        self.rows += other.rows
        self.weight += other.weight
        self.all_rows += other.all_rows
        self.all_weight += other.all_weight
        self.labels = sorted({*self.labels, *other.labels})[:5]


def evaluate(frame: Frame, evaluation: Evaluation) -> dict[str, float]:
    columns = evaluation.columns
    encoding, label = columns.encoding, columns.label_columns[None]
    assert isinstance(encoding, TableEncoding)
    encoding = encoding.for_schema(frame.schema, label)
    reports = frame.map(columns.names, _Evaluation(evaluation, encoding, label), "evaluating")
    misses = _Misses()
    for report in reports:
        misses.add(_Misses(**report["misses"]))
    if misses.rows > min(max(_FEW_ROWS, _SMALL_SHARE * misses.all_rows), misses.all_rows - 1) >= 0:
        assert isinstance(encoding.label, ClassLabel)
        raise encoding.label.unknown_labels(label, misses.labels)

    scores = evaluation.scores([report["totals"] for report in reports])
    encoding.warn_of(UnknownValues.total(report["unknown"] for report in reports))
    if misses.rows:
        warnings.warn(
            f"In {misses.rows:,} of {misses.all_rows:,} rows, column {label!r} has a label that "
            f"training lacked, such as {misses.labels[0]!r}. The accuracy counts them as misses, "
            "and the other scores leave them out.",
            stacklevel=3,
        )
        for name in ("accuracy", "baseline_accuracy"):
            scores[name] *= 1 - misses.weight / misses.all_weight
    return scores


@dataclass(frozen=True)
class _Evaluation:
    """`Totals` of the rows with a known label, and what was unknown."""

    evaluation: Evaluation
    encoding: TableEncoding
    label: str

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, Any]:
        unknown, misses = UnknownValues(), _Misses()
        known = (self._with_known_labels(table, misses) for table in tables)
        batches = (self._batch(table, unknown) for table in known if len(table[self.label]))
        totals = self.evaluation.totals(batches, tick)
        return {"totals": totals, "unknown": asdict(unknown), "misses": asdict(misses)}

    def _with_known_labels(self, table: Table, misses: _Misses) -> Table:
        if not isinstance(self.encoding.label, ClassLabel):
            return table
        is_new = self.encoding.label.class_numbers(table[self.label], self.label) < 0
        weights = self._weights(table)
        weights = is_new | True if weights is None else weights
        labels = list(map(str, pc.filter(table[self.label], is_new).unique().to_pylist()))
        new_rows, new_weight = int(is_new.sum()), float(weights[is_new].sum())
        misses.add(_Misses(new_rows, new_weight, len(is_new), float(weights.sum()), labels))
        return {name: pc.filter(x, ~is_new) for name, x in table.items()} if labels else table

    def _batch(self, table: Table, unknown: UnknownValues) -> Batch:
        dtype = self.evaluation.predictor.dtype
        inputs = self.encoding.inputs(table, dtype, unknown)
        labels = self.encoding.labels(table[self.label], self.label, dtype)
        return Batch(inputs, labels, self._weights(table))

    def _weights(self, table: Table) -> Any:
        name = self.evaluation.columns.weight
        return None if name is None else row_weights(table[name], name)
