"""A classifier's label: its classes, and the loss and the metrics that suit them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain.data.keys import UNKNOWN
from sparktrain.data.kinds import changed_kind
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.tabular.columns.base import Graph, Observed, Summary
from sparktrain.tabular.columns.keys import KeyedColumn
from sparktrain.tabular.columns.labels.base import BaseLabel

_IMBALANCED_SHARE = 0.75
_NUMBERS = "number", "integer", "decimal"  # the kinds of labels, by the longest that they hold
_WIDER = ("integer", "number"), ("decimal", "number"), ("decimal", "integer")
_ARROW_TYPES = {
    "number": pa.float64(),
    "integer": pa.int64(),
    "decimal": pa.decimal128(38, 0),
    "boolean": pa.bool_(),
    "date": pa.date32(),
}
_ONNX_TYPES = {"number": np.float64, "integer": np.int64, "boolean": np.bool_}


@dataclass(frozen=True, kw_only=True)
class ClassLabel(KeyedColumn, BaseLabel):
    """A classifier's label. Its `values` are sorted, so that 0, 1 and 2 are their own numbers.

    With `thresholds`, the class with the greatest probability over its threshold is predicted.
    """

    role = "class"
    METRICS, default_metric = ("loss", "accuracy", "roc_auc", "pr_auc", "f1"), "accuracy"
    _FIRST_KEYS = ("name", "role", "type", "collation", "missing", "classes", "counts", "commonest")
    _KEY_OF_FIELD: ClassVar = {"kind": "type", "values": "classes"}

    counts: Sequence[int] = ()
    commonest: int = 0
    thresholds: list[float] | None = None
    metric: str | None = None

    @property
    def arrow_type(self) -> pa.DataType:
        return _ARROW_TYPES.get(self.kind or "number", pa.string())

    @cached_property
    def classes(self) -> pa.Array:
        return pa.array(self.values, pa.string()).cast(self.arrow_type)

    @property
    def output_count(self) -> int:
        return len(self.values)

    @property
    def is_imbalanced(self) -> bool:
        """Whether always giving the same answer is so often right that accuracy says little."""
        return bool(self.counts) and max(self.counts) >= _IMBALANCED_SHARE * sum(self.counts)

    @property
    def text_kind(self) -> str | None:
        return self.kind if self.kind in ("number", "date") else "category"

    def with_thresholds(self, thresholds: Sequence[float] | None) -> ClassLabel:
        if thresholds is None:
            return replace(self, thresholds=None)
        checked = [number("Each of thresholds", one) for one in thresholds]
        if len(checked) != len(self.values) or checked.count(0) > 1:
            raise ConfigurationError(
                f"thresholds must have a number for each of the {len(self.values)} classes "
                f"{self.values[:20]}, and at most one zero, but it is {checked}."
            )
        return replace(self, thresholds=checked)

    def is_new(self, values: pa.Array, name: str) -> Array:
        """Which of the values it can't encode, since training never had them."""
        return self.places(self._read_present(values, name)) < 0

    def encode(self, values: pa.Array, name: str, dtype: np.dtype) -> Array:
        found = self.places(self._read_present(values, name))
        if UNKNOWN in found:
            raise unknown_labels(self, name, pc.filter(values, found < 0).unique().to_pylist())
        return found

    def predictions(self, outputs: Array) -> pa.Array:
        return self.classes.take(apply_thresholds(outputs, self.thresholds).argmax(axis=1))

    def scores(self, outputs: Array) -> Array:
        return outputs.astype(np.float64)

    def to_onnx(self, graph: Graph, outputs: str) -> None:
        dtype: Any = _ONNX_TYPES.get(self.kind or "", object)
        classes = np.array(self.values if dtype is object else self.classes.to_pylist(), dtype)
        offsets = apply_thresholds(np.zeros(len(classes)), self.thresholds).astype(np.float32)
        best = graph.op("ArgMax", graph.op("Add", outputs, offsets), axis=1, keepdims=0)
        graph.output("prediction", graph.op("Gather", classes, best), dtype, [])
        shares = graph.op("Softmax", outputs, axis=1)
        graph.output("probability", shares, np.float32, [len(classes)])

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return nn.CrossEntropyLoss(self._class_weights(class_weight) if class_weight else None)

    def metrics(self, most_auc_classes: int) -> list[Any]:
        scores = [metrics.Accuracy(), CommonestClassAccuracy(self.commonest)]
        needs_auc = self.is_imbalanced and len(self.values) <= most_auc_classes
        if len(self.values) == 2 or self.metric == "roc_auc" or needs_auc:
            scores.append(metrics.ROCAUC())
        return scores + [x for x in (metrics.PRAUC(), metrics.F1()) if x.name == self.metric]

    def fit(self, observed: Observed) -> ClassLabel:
        kind, counts = self.kind, observed.counts
        ordered = sorted(counts, key=lambda x: Decimal(x.key) if kind == "number" else x.key)
        are_whole = kind == "number" and all(x.key.lstrip("-").isdigit() for x in counts)
        largest = max(abs(int(x.key)) for x in counts) if are_whole else 0
        if self.rules.exact and largest > 2**53:  # a double would round it
            kind = "integer" if largest < 2**63 else "decimal"
        return replace(
            self,
            kind=kind,
            values=[count.spelling or count.key for count in ordered],
            counts=[count.rows for count in ordered],
            commonest=ordered.index(counts[0]),
        )

    def warning(self, observed: Observed) -> str | None:
        """Only folding leaves a spelling that is no class by the column's collation."""
        if self.kind != "string" or not self.rules.fold:
            return None
        keys, classes, sample = self.collation.keys, pa.array(self.values), observed.sample
        others = sample.filter(pc.invert(pc.is_in(keys(sample), keys(classes)))).unique().sort()
        if not len(others):
            return None
        return (
            f"has the labels {self.values[self.places(others)[0]]!r} and {others[0].as_py()!r}, "
            "which are taken for one class. To keep them apart, turn on caseSensitive."
        )

    def grow(self, summary: Summary) -> Any:
        new = summary.fitted
        keys = pa.array(new.values, pa.string())
        if new.kind == "number" and self.kind not in _NUMBERS:
            keys = keys.cast(pa.float64())
        places = self.places(keys)
        if (places < 0).any() and self.kind != new.kind and (self.kind, new.kind) not in _WIDER:
            problem = "and labels that training didn't have"
            raise changed_kind(self.name, self.kind or self.role, new.kind, problem)
        counts = dict.fromkeys(self.values, 0)
        for place, name, rows in zip(places, new.values, new.counts, strict=True):
            own = self.values[place] if place >= 0 else name
            counts[own] = counts.get(own, 0) + rows
        values = self.values
        if len(counts) > len(values):
            values = sorted(counts, key=lambda x: Decimal(x) if self.kind in _NUMBERS else x)
        rows = [counts[name] for name in values]
        commonest = int(np.argmax(rows))
        return self._for_new_fit(new.name, values=values, counts=rows, commonest=commonest)

    def carry_over(self, array: Array, grown: Any) -> Array:
        """A new class starts with zeros."""
        rows = dict(zip(self.values, array, strict=True))
        return np.array([rows.get(name, np.zeros_like(array[0])) for name in grown.values])

    def _stored_spellings(self, spellings: pa.Array, keys: pa.Array) -> pa.Array:
        """Labels come back as they went in."""
        return spellings

    def _class_weights(self, given: str | Mapping[Any, float]) -> list[float]:
        counts = np.maximum(self.counts, 1)  # a class of `initial` may have no rows now
        if isinstance(given, str):
            return list(counts.mean() / counts)
        weights = [1.0] * len(counts)
        for label, weight in given.items():
            (at,) = self.places(pa.array([label]))
            if at < 0:
                raise ConfigurationError(
                    f"classWeight has the label {label!r}, but the classes are "
                    f"{self.values[:20]}. Spell it as one of those."
                )
            weights[at] = number(f"The classWeight of {label!r}", weight)
        return weights


class CommonestClassAccuracy(metrics.Metric):
    """The accuracy of always predicting the commonest class: the baseline to beat."""

    name = "baseline_accuracy"

    def __init__(self, commonest: int) -> None:
        self.commonest = commonest

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ (labels == self.commonest), weights.sum()


def unknown_labels(label: BaseLabel, name: str, found: list[Any]) -> DataError:
    return DataError(
        f"Column {name!r} has the labels {found[:5]}, but the model knows only "
        f"{label.values[:20]}. Spell them as in training."
    )


def apply_thresholds(logits: Array, thresholds: list[float] | None) -> Array:
    """Logits whose largest is that of the greatest probability over threshold, as in Spark."""
    return logits - np.log(np.maximum(thresholds, 1e-300)) if thresholds else logits
