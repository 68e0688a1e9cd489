"""A table's numbers, dates and vectors, encoded in the graph as `TableEncoding` does it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.export.onnx.graph import FLOAT, Graph, floats, integers
from sparktrain.tabular.encoding import FIRST_KNOWN, MOST_DEVIATIONS, SOFT_LIMIT, TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.number_arrays import NumberArrays, missing_codes

_DAYS_BEFORE_1970 = 719_162  # since January 1 of the year 1
_THURSDAY = 3  # which 1970 began with


class Numbers:
    """It computes in doubles, as the encoding does. Its methods give floats or slots."""

    def __init__(self, graph: Graph, encoding: TableEncoding) -> None:
        self._graph, self._encoding = graph, encoding
        self._arrays = NumberArrays(encoding)
        self._columns = {one["name"]: self._read(one) for one in self._arrays.features}

    def quantiles(self) -> str:
        graph, op, arrays = self._graph, self._graph.op, self._arrays
        values = graph.joined([x for columns in self._columns.values() for x in columns])
        within = op("Min", op("Max", values, arrays.least), arrays.most)
        shares = op("Div", op("Sub", graph.with_axis(within, 2), arrays.lows), arrays.widths)
        places = graph.summed(op("Clip", shares, _doubles(0), _doubles(1)), 2)
        return graph.cast(op("Where", op("IsNaN", values), arrays.gap_places, places), FLOAT)

    def scaled(self, feature: Spec) -> str:
        if feature["role"] == "vector":
            return self._vector(feature)
        op, (value,) = self._graph.op, self._columns[feature["name"]]
        within = op("Clip", value, *map(_doubles, feature["range"]))
        scaled = op(
            "Div", op("Sub", within, _doubles(feature["center"])), _doubles(feature["scale"])
        )
        scaled = op("Where", op("IsNaN", value), _doubles(0), scaled)
        ratio = op("Div", scaled, _doubles(SOFT_LIMIT))
        length = op("Sqrt", op("Add", op("Mul", ratio, ratio), _doubles(1)))
        return self._graph.cast(op("Div", scaled, length), FLOAT)

    def level(self, feature: Spec) -> str:
        graph, (value,) = self._graph, self._columns[feature["name"]]
        is_level = graph.op("Equal", graph.cast(value, FLOAT), floats(feature["levels"]))
        slots = FIRST_KNOWN + np.arange(len(feature["levels"]), dtype=np.int64)
        own = graph.summed(graph.op("Where", is_level, slots, integers(0)), 1, keep=True)
        return graph.op("Add", own, integers(self._encoding.first_slots[feature["name"]]))

    def finite(self, name: str, width: int) -> str:
        """The input for a column of vectors."""
        graph, values = self._graph, self._graph.input(name, float, [width], "")
        is_bad = graph.op("IsNaN", graph.op("Sub", values, values))
        return graph.unless(is_bad, f"Column {name!r} has a NaN or an infinity", values, float)

    def _vector(self, feature: Spec) -> str:
        graph = self._graph
        values = self.finite(feature["name"], len(feature["center"]))
        centered = graph.cast(graph.op("Sub", values, _doubles(feature["center"])), FLOAT)
        scaled = graph.op("Div", centered, floats(feature["scale"]))
        return graph.op("Clip", scaled, floats(-MOST_DEVIATIONS), floats(MOST_DEVIATIONS))

    def _read(self, feature: Spec) -> list[str]:
        """The columns that `raw.numbers` gives."""
        graph, op, role = self._graph, self._graph.op, feature["role"]
        about = f"{self._unit(feature)}NaN is a missing value."
        value = graph.with_axis(graph.input(feature["name"], float, [], about))
        for code in filter(math.isfinite, missing_codes(feature) if role == "number" else ()):
            value = op("Where", op("Equal", value, _doubles(code)), _doubles(np.nan), value)
        if self._encoding.strict:
            problem = f"Column {feature['name']!r} has a missing value"
            value = graph.unless(op("IsNaN", value), problem, value, float)
        if role == "number":
            return [value]
        days = value
        if role == "timestamp":  # through whole microseconds, so that it rounds as in training
            days = op("Div", op("Round", op("Mul", value, _doubles(1e6))), _doubles(86_400e6))
        whole = op("Floor", days)
        weekday = self._remainder(op("Add", whole, _doubles(_THURSDAY)), 7)
        columns = [days, weekday, self._day_of_year(whole)]
        hour = [op("Mul", op("Sub", days, whole), _doubles(24))] if role == "timestamp" else []
        return columns + hour

    def _unit(self, feature: Spec) -> str:
        if feature["role"] == "date":
            return "Days since 1970-01-01. "
        if feature["role"] == "timestamp":
            return (
                f"Seconds since 1970-01-01 00:00, both by a clock in {self._encoding.time_zone}. "
            )
        return "Hours since midnight. " * (feature.get("spelling", {}).get("kind") == "time")

    def _day_of_year(self, days: str) -> str:
        """It takes away whole cycles of 400, 100, 4 and 1 years. A cycle ends with its leap day."""
        op = self._graph.op
        left = self._remainder(op("Add", days, _doubles(_DAYS_BEFORE_1970)), 146_097)
        for length, most in ((36_524, 3), (1461, 24), (365, 3)):
            cycles = op("Min", op("Floor", op("Div", left, _doubles(length))), _doubles(most))
            left = op("Sub", left, op("Mul", cycles, _doubles(length)))
        return op("Add", left, _doubles(1))

    def _remainder(self, value: str, divisor: int) -> str:
        op = self._graph.op
        whole = op("Floor", op("Div", value, _doubles(divisor)))
        return op("Sub", value, op("Mul", whole, _doubles(divisor)))


def _doubles(values: Any) -> Array:
    return np.asarray(values, np.float64)
