"""Encoding one record quickly. A call of Arrow's takes as long for one row as for a thousand."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.in_memory import arrow_column, require_columns
from sparktrain.tabular.columns.base import Feature, Parts
from sparktrain.tabular.columns.categories import CategoryColumn
from sparktrain.tabular.columns.numbers import NumberColumn, QuantileColumn, scale_softly
from sparktrain.tabular.encoding import FeatureEncoding
from sparktrain.tabular.unknown import UnknownValues

_MOST_REMEMBERED, _MOST_BYTES = 100_000, 200  # values, and the size of one
_MOST_EXAMINED = 10
_PLAIN_VALUES = str, int, float, bool, type(None)


class RecordEncoder:
    """Gives what `FeatureEncoding.inputs` gives for one row.

    It places and scales all numbers at once, and remembers the categories' slots. It examines only
    a column's first unknown or missing values for something to warn of, since that takes longer
    than all else.
    """

    def __init__(self, encoding: FeatureEncoding, dtype: np.dtype) -> None:
        self._encoding, self._dtype, self._names = encoding, dtype, encoding.columns
        self._numbers, self._bins = encoding.of_role(QuantileColumn), encoding.bins()
        owners = [one.name for one in self._numbers for _ in one.edges]
        self._number_at = {name: at for at, name in enumerate(owners)}
        scaled = [one for one in encoding.of_role(NumberColumn) if one.center]
        self._scaled_at = np.array([self._number_at[one.name] for one in scaled], int)
        self._scaling = list(np.array([[*x.center, *x.scale, *x.range] for x in scaled]).T)
        self._embedded: list[Any] = [x for x in encoding.used if "categories" in x.sizes]
        quick = QuantileColumn, CategoryColumn
        self._others = [one for one in encoding.used if not isinstance(one, quick)]
        self._slots: dict[tuple[str, type, Any], int] = {}
        self._examined: Counter[str] = Counter()
        # The numbers' share of "scaled" is made first, and the vectors' after it.
        widths = encoding.sizes("scaled")
        is_vector = np.repeat([x not in self._number_at for x in widths], list(widths.values()))
        self._scaled_order = np.argsort(np.argsort(is_vector, kind="stable"))

    def inputs(self, record: Mapping[str, Any]) -> Parts:
        require_columns(record, self._names)
        unknown, dtype = UnknownValues(), self._dtype
        own: Parts = {}
        if len(numbers := self._read_numbers(record, unknown)):
            own["quantiles"] = self._bins.places(numbers).astype(dtype)[None]
        if self._scaling:
            scaled = scale_softly(numbers[self._scaled_at], *self._scaling)
            own["scaled"] = scaled.astype(dtype)[None]
        if self._embedded:
            slots = [self._slot(one, record, numbers, unknown) for one in self._embedded]
            own["categories"] = np.array([slots], np.int64)
        others = [self._encode(one, record[one.name], unknown) for one in self._others]
        if unknown.unknown or unknown.missing:
            self._examined.update({*unknown.unknown, *unknown.missing})
            self._encoding.warn_of(unknown)
        inputs = self._encoding.join([own, *others], dtype)
        if others and "scaled" in inputs:
            inputs["scaled"] = np.asarray(inputs["scaled"]).take(self._scaled_order, axis=1)
        return inputs

    def _read_numbers(self, record: Mapping[str, Any], unknown: UnknownValues) -> Array:
        numbers: list[float] = []
        for feature in self._numbers:
            if (own := feature.plain_numbers(record[feature.name])) is None:
                values = arrow_column([record[feature.name]], feature.name)
                own = feature.checked_numbers(values, self._counts_for(feature, unknown))[
                    0
                ].tolist()
            numbers += own
        return np.array(numbers, np.float64)

    def _slot(
        self, feature: Any, record: Mapping[str, Any], numbers: Array, unknown: UnknownValues
    ) -> int:
        name, value = feature.name, record[feature.name]
        if name in self._number_at:
            return feature.level_slot(numbers[self._number_at[name]])
        key, is_plain = (name, type(value), value), type(value) in _PLAIN_VALUES
        if is_plain and (slot := self._slots.get(key)) is not None:
            return slot
        slot = int(np.asarray(self._encode(feature, value, unknown)["categories"])[0, 0])
        has_warning = name in unknown.unknown or name in unknown.missing
        has_room = len(self._slots) < _MOST_REMEMBERED and sys.getsizeof(value) <= _MOST_BYTES
        if is_plain and value == value and has_room and not has_warning:
            self._slots[key] = slot
        return slot

    def _encode(self, feature: Feature, value: Any, unknown: UnknownValues) -> Parts:
        values = arrow_column([value], feature.name)
        return feature.encode(values, self._dtype, self._counts_for(feature, unknown))

    def _counts_for(self, feature: Feature, unknown: UnknownValues) -> UnknownValues | None:
        return unknown if self._examined[feature.name] < _MOST_EXAMINED else None
