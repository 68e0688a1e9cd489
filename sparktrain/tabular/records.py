"""Scoring one record quickly. A call of Arrow's takes as long for one row as for a thousand."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Input, side_by_side
from sparktrain.data.in_memory import arrow_column, require_columns
from sparktrain.inference.predictor import Predictor
from sparktrain.tabular.encoding import FIRST_KNOWN, TableEncoding, softly_scaled
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.number_arrays import NumberArrays, missing_codes
from sparktrain.tabular.unknown import UnknownValues

_MOST_REMEMBERED, _LARGEST_REMEMBERED = 100_000, 200  # values, and the bytes of one
_MOST_EXAMINED = 10
_PLAIN_NUMBERS = float, int, np.float64, np.float32, np.int64, np.int32
_LARGEST_PLAIN = 2.0**63  # the encoding reads NaN, and integers that Arrow has no type for
_PLAIN_VALUES = str, int, float, bool, type(None)


class RecordScorer:
    """A table's network on one record at a time. It takes over the `predictor`."""

    def __init__(self, encoding: TableEncoding, predictor: Predictor) -> None:
        self._encoding, self._predictor = encoding, predictor
        self._encoder = RecordEncoder(encoding, predictor.dtype)
        predictor.serves = True

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordScorer, (self._encoding, self._predictor)

    def __call__(self, record: Mapping[str, Any]) -> Any:
        return self._predictor(self._encoder.inputs(record))


class RecordEncoder:
    """Gives what `TableEncoding.inputs` gives for one row.

    It knows no rule of reading. Any value but a plain number goes to the encoding, whose answers
    for categories it remembers. It examines only a column's first unknown or missing values for
    something to warn of, since that takes longer than all else.
    """

    def __init__(self, encoding: TableEncoding, dtype: np.dtype) -> None:
        self._encoding, self._dtype = encoding, dtype
        self._arrays = arrays = NumberArrays(encoding)
        self._codes = [set(missing_codes(feature)) for feature in arrays.features]
        self._scaled_columns = np.array(list(arrays.scaled), int)
        self._levels = {one["name"]: (at, _level_slots(one)) for at, one in arrays.levelled.items()}
        self._embedded, self._columns = encoding.embedded, encoding.columns
        self._others = encoding.with_role("vector", "sparse", "text", "tags")
        self._slots: dict[tuple[str, type, Any], int] = {}
        self._examined: Counter[str] = Counter()
        # The numbers' share of "scaled" is made first, and the vectors' after it.
        scaled = [one for one in encoding.used if "center" in one]
        is_vector = [one["role"] == "vector" for one in scaled for _ in one["center"]]
        self._scaled_order = np.argsort(np.argsort(is_vector, kind="stable"))

    def inputs(self, record: Mapping[str, Any]) -> dict[str, Input]:
        require_columns(record, self._columns)
        unknown, parts = UnknownValues(), {}
        values = self._numbers(record, unknown)
        if len(values):
            parts["quantiles"] = [self._places(values)]
        if len(self._scaled_columns):
            parts["scaled"] = [self._scaled(values[self._scaled_columns])]
        if self._embedded:
            slots = [self._slot(one, record, values, unknown) for one in self._embedded]
            parts["categories"] = [np.array([slots], np.int64)]
        for feature in self._others:
            column = self._column(feature, record)
            for name, part in self._encoding.parts_of(
                feature, column, self._dtype, self._heeding(feature, unknown)
            ).items():
                parts.setdefault(name, []).append(part)
        if unknown.is_notable:
            self._examined.update({*unknown.unknown, *unknown.missing})
            self._encoding.warn_of(unknown)
        inputs = {name: side_by_side(some, self._dtype) for name, some in parts.items()}
        if "scaled" in inputs:
            inputs["scaled"] = np.asarray(inputs["scaled"]).take(self._scaled_order, axis=1)
        return inputs

    def _numbers(self, record: Mapping[str, Any], unknown: UnknownValues) -> Array:
        values: list[float] = []
        for feature, codes in zip(self._arrays.features, self._codes, strict=True):
            value = record[feature["name"]]
            is_number = type(value) in _PLAIN_NUMBERS and feature["role"] == "number"
            if is_number and -_LARGEST_PLAIN < value < _LARGEST_PLAIN and value not in codes:
                values.append(value)
            elif value is None and feature["missing"] and not self._encoding.strict:
                values += [math.nan] * len(feature["edges"])
            else:
                column = self._column(feature, record)
                values += self._encoding.numbers_of(
                    feature, column, self._heeding(feature, unknown)
                )[0].tolist()
        return np.array(values, np.float64)

    def _places(self, values: Array) -> Any:
        arrays = self._arrays
        within = np.minimum(np.maximum(values, arrays.least), arrays.most)
        shares = np.minimum(np.maximum((within[:, None] - arrays.lows) / arrays.widths, 0), 1)
        places = np.where(np.isnan(values), arrays.gap_places, shares.sum(axis=1))
        return places.astype(self._dtype)[None]

    def _scaled(self, values: Array) -> Array:
        arrays = self._arrays
        return softly_scaled(values, arrays.centers, arrays.scales, *arrays.ranges).astype(
            self._dtype
        )[None]

    def _slot(
        self, feature: Spec, record: Mapping[str, Any], numbers: Array, unknown: UnknownValues
    ) -> int:
        name = feature["name"]
        if name in self._levels:
            at, slots = self._levels[name]
            return self._encoding.first_slots[name] + slots.get(numbers[at].astype(np.float32), 0)
        value = record[name]
        key = name, type(value), value
        is_plain = type(value) in _PLAIN_VALUES and sys.getsizeof(value) <= _LARGEST_REMEMBERED
        if is_plain and key in self._slots:
            return self._slots[key]
        parts = self._encoding.parts_of(
            feature, self._column(feature, record), self._dtype, self._heeding(feature, unknown)
        )
        slot = int(np.asarray(parts["categories"])[0, 0])
        has_warning = name in unknown.unknown or name in unknown.missing
        if is_plain and value == value and not has_warning and len(self._slots) < _MOST_REMEMBERED:
            self._slots[key] = slot
        return slot

    def _heeding(self, feature: Spec, unknown: UnknownValues) -> UnknownValues | None:
        return unknown if self._examined[feature["name"]] < _MOST_EXAMINED else None

    def _column(self, feature: Spec, record: Mapping[str, Any]) -> pa.Array:
        return arrow_column([record[feature["name"]]], feature["name"])


def _level_slots(feature: Spec) -> dict[Any, int]:
    levels = np.array(feature["levels"], np.float32)
    return {level: FIRST_KNOWN + at for at, level in enumerate(levels)}
