"""What the labels of all objectives have in common."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Column, ColumnTotals, Json


@dataclass(frozen=True, kw_only=True)
class BaseLabel(Column):
    """What the network learns to predict. Its `metric`, one of `METRICS`, picks the best weights.

    In its methods, `name` is that of the column which the values came from.
    """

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
