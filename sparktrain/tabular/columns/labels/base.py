"""What the labels of all objectives have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Column, ColumnTotals, Json, Summary


@dataclass(frozen=True, kw_only=True)
class BaseLabel(Column):
    """What the network learns to predict. Its `metric`, one of `METRICS`, picks the best weights.

    In its methods, `name` is that of the column which the values came from.

    Attributes:
        surveys_rows: Whether it is fitted by `fit_to`, after all rows are checked for its range.
    """

    surveys_rows: ClassVar[bool] = False

    @property
    def params(self) -> Json:
        """The estimator's Params that make such a label, and that a warm start must keep."""
        return {}

    @property
    def has_offset(self) -> bool:
        """Whether the network's outputs are those of all its members, and then an offset."""
        return False

    def predictions(self, outputs: Array) -> pa.Array:
        raise NotImplementedError

    def predict(self, outputs: Array) -> Array:
        return np.asarray(self.predictions(outputs).to_numpy(zero_copy_only=False))

    def point_predictions(self, outputs: Array) -> pa.Array:
        """One value a row, as Spark's evaluators need it."""
        return self.predictions(outputs)

    def with_offset(self, loss: nn.Loss) -> nn.Loss:
        """The loss of the whole network, given that of its members."""
        return loss

    def is_in_other_units(self, summary: Summary, evaluate: Callable[[], Json]) -> bool:
        """Whether its model's answers are so far from new labels that only their order is of use.

        `evaluate` gives that model's scores on the new rows.
        """
        return False

    def measure(self, values: pa.Array) -> ColumnTotals:
        self._read_present(values, self.name)
        return ColumnTotals()

    def _read_present(self, values: pa.Array, name: str) -> pa.Array:
        values = self.read(values)
        if pc.any(values.is_null(nan_is_null=True)).as_py():
            advice = 'Drop such rows, or set handleInvalid to "skip".'
            raise DataError(f"Column {name!r} has a missing label. {advice}")
        return values

    def _for_new_fit(self, name: str, **changes: Any) -> Any:
        """Each fit has its own Params, so a warm start's label has none of the old ones."""
        params: Json = {key: None for key in ("thresholds", "metric") if key in vars(self)}
        keys = [key for key in self.stored_keys if key not in params]
        return replace(self, name=name, stored_keys=keys, **params, **changes)
