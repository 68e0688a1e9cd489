"""Calibrating a model's quantiles on its held-out rows, as a network's intervals are too narrow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Columns, Table
from sparktrain.inference.dataframes import predict_in_task
from sparktrain.inference.predictor import Predictor
from sparktrain.model import Model, with_fitted
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns.labels import Label, QuantileLabel
from sparktrain.tabular.members import member_count, metrics_for

_MOST_ROWS = 50_000


def calibration_for(label: Label, held_out: Frame | None, features: Any) -> Calibration | None:
    if held_out is None or not isinstance(label, QuantileLabel):
        return None
    return Calibration(held_out, features)


@dataclass
class Calibration:
    """Gives each model that it is called with the shifts that it has measured on the first.

    A later one has gone on to train on the `held_out` rows, and so would look too good on them.

    Attributes:
        features: The fit's own encoding, with which a row is scored by the member that left it out.
    """

    held_out: Frame
    features: Any
    _calibrated: QuantileLabel | None = None

    def __call__(self, model: Model) -> Model:
        fitted: Any = model.fitted
        label = self._calibrated = self._calibrated or self._measure(fitted)
        table = fitted.table.with_label(label)
        return with_fitted(model, fitted.with_table(table, metrics=metrics_for(label, 0)))

    def _measure(self, fitted: Any) -> QuantileLabel:
        label: QuantileLabel = fitted.table.label
        columns = replace(fitted.columns, encoding=self.features)
        work = partial(_score, fitted.new_predictor(columns), columns)
        rows = self.held_out.sample(columns.names, _MOST_ROWS)
        parts = [part for found in rows.map(columns.names, work, "calibrating") for part in found]
        if not parts:
            return label
        outputs, labels, weights, peers = map(np.concatenate, zip(*parts, strict=True))
        if not weights.any():
            return label
        calibrated: QuantileLabel = label.calibrate(outputs, label.decode(labels), weights, peers)
        return calibrated


def _score(
    predictor: Predictor, columns: Columns, tables: Iterator[Table], tick: Callable[[], None]
) -> list[tuple[Array, Array, Array, Array]]:
    """For each batch: the outputs, the encoded labels, the weights and the peers' outputs."""
    members, parts = member_count(predictor.network), []

    def predict(inputs: Any) -> Array:
        tick()
        return np.concatenate(list(predict_in_task(predictor, inputs)))

    for table in tables:
        batch = columns.read(table, predictor.dtype, np.dtype(np.float64))
        inputs: Any = batch.inputs
        outputs, folds = predict(inputs), inputs.get("fold", np.array([-1]))
        peers = np.empty((batch.size, members - 1 if folds[0] >= 0 else 0, outputs.shape[1]))
        for at in range(peers.shape[1]):
            peers[:, at] = predict(inputs | {"fold": (folds + at + 1) % members})
        weights = np.ones(batch.size) if batch.weights is None else batch.weights
        parts.append((outputs, batch.labels, weights, peers))
    return parts
