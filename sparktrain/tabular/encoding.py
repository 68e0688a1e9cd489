"""The encoding of a raw table, as fitted: part of the model, and plain JSON in its folder."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data import kinds
from sparktrain.data.arrow import to_numpy
from sparktrain.data.clocks import Clock
from sparktrain.data.collation import Collation
from sparktrain.data.columns import (
    Encoding,
    FieldName,
    Input,
    Inputs,
    Label,
    Table,
    side_by_side,
)
from sparktrain.data.id_dropout import IdDropout, usual_rate
from sparktrain.data.in_memory import arrow_columns, by_columns
from sparktrain.data.keys import MISSING, UNKNOWN, is_all_missing
from sparktrain.errors import DataError
from sparktrain.tabular import raw, words
from sparktrain.tabular.kinds import Spec, require_readable
from sparktrain.tabular.known import KnownValues, key_rule
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.unknown import UnknownValues

Parts: TypeAlias = dict[str, Input]  # one feature's share of each of the network's inputs
FIRST_KNOWN = 2  # a category's slots begin with those for unknown and for missing values
QUANTILE_ROLES = ("number", "date", "timestamp")
MOST_DEVIATIONS, SOFT_LIMIT = 6, 3
_LABEL_TYPES = {
    "number": pa.float64(),
    "integer": pa.int64(),
    "decimal": pa.decimal128(38, 0),
    "boolean": pa.bool_(),
    "date": pa.date32(),
}


class TableEncoding(Encoding):
    """Makes up to five inputs of `features`, each of which has a "name", a "role" and a "type".

    - "quantiles": for a number, date or timestamp, each value's place among its "edges", or -1.
    - "scaled": a vector or a number, less its "center" and over its "scale".
    - "sparse": wide vectors, as they are.
    - "categories": for each category's "values" and each number's "levels", the slot in one table
      that all of them share.
    - "words": the hashed words of a text in its "buckets", and the "values" of tags.

    `label` has the "type" and "classes" of a classifier, or a regressor's "center" and "scale".
    A column that came from a text file has the "spelling" that it was read by. One of strings
    may have a "collation", and one of timestamps says whether they were "zoned".

    Args:
        exact: As `as_text` takes it.
    """

    exact = False  # in a pickle from the time of format 1

    def __init__(
        self,
        features: list[Spec],
        label: Spec,
        *,
        time_zone: str = "UTC",
        fold: bool = False,
        strict: bool = False,
        exact: bool = False,
    ) -> None:
        super().__init__([feature["name"] for feature in features if feature["role"] != "ignored"])
        self.features, self.label = features, label
        self.time_zone, self.fold, self.strict, self.exact = time_zone, fold, strict, exact

    @property
    def used(self) -> list[Spec]:
        return [feature for feature in self.features if feature["role"] != "ignored"]

    @property
    def embedded(self) -> list[Spec]:
        """The features that have slots in "categories"."""
        return [one for one in self.used if one["role"] == "category" or "levels" in one]

    @property
    def never_null(self) -> list[str]:
        features = self.used if self.strict else self.with_role("vector", "sparse")
        return [feature["name"] for feature in features]

    def with_role(self, *roles: str) -> list[Spec]:
        return [feature for feature in self.features if feature["role"] in roles]

    @cached_property
    def classes(self) -> pa.Array | None:
        if "classes" not in self.label:
            return None
        names = pa.array(self.label["classes"], pa.string())
        return names.cast(_LABEL_TYPES.get(self.label["type"], pa.string()))

    def changed(self, changes: Mapping[str, Spec]) -> TableEncoding:
        """A copy in which the named columns' specs have these entries."""
        *features, label = (x | changes.get(x["name"], {}) for x in [*self.features, self.label])
        return TableEncoding(features, label, **self._arguments[1])

    def reading(self, column: str) -> TableEncoding:
        (feature,) = self.features
        return self.changed({feature["name"]: {"name": column}})

    def check_type(self, spec: Spec, kind: str) -> None:
        """Raise if a feature or the label can't be read exactly from a column of this kind."""
        require_readable(spec, kind)
        if spec["role"] in ("category", "class"):
            self.known(spec).require_readable(kind, spec["name"])

    def read_as(self, collations: Mapping[str, Collation]) -> TableEncoding:
        changes = {
            spec["name"]: {"read_as": list(today)}
            for spec in [*self.with_role("category", "tags"), self.label]
            if (today := collations.get(spec["name"])) and list(today) != spec.get("collation")
        }
        return self.changed(changes) if changes else self

    def id_dropouts(self, *, has_label: bool) -> dict[Any, IdDropout]:
        """Rare values have trained a category's slot for unknown ones already, if there are any."""
        categories = self.with_role("category")
        rates = {
            one["name"]: usual_rate(len(one["values"]), len(categories)) - one["rare_share"]
            for one in categories
        }
        if max(rates.values(), default=0) <= 0:
            return {}
        slots = self.first_slots
        return {"categories": IdDropout([rates.get(x, 0) for x in slots], list(slots.values()))}

    def clocks(self) -> dict[str, Clock]:
        """A text file's times have no zone. Before "zoned" was stored, others may have had one."""
        return {
            one["name"]: Clock(self.time_zone, is_sure="zoned" in one)
            for one in self.with_role("timestamp")
            if one.get("zoned", True) and "spelling" not in one
        }

    def inputs(self, table: Table, dtype: np.dtype) -> Inputs:
        return joined(self.parts(table, dtype), dtype)

    def parts(
        self, table: Table, dtype: np.dtype, unknown: UnknownValues | None = None
    ) -> list[Parts]:
        """For each of the features that are `used`. What was never seen is added to `unknown`."""
        return [self.parts_of(x, table[x["name"]], dtype, unknown) for x in self.used]

    def parts_of(
        self, feature: Spec, column: pa.Array, dtype: np.dtype, unknown: UnknownValues | None
    ) -> Parts:
        name, role = feature["name"], feature["role"]
        if role in QUANTILE_ROLES:
            return self._number_parts(feature, self.numbers_of(feature, column, unknown), dtype)
        column = self._read(feature, column)
        if role == "vector":
            return {"scaled": _scaled(column, feature, dtype)}
        if role == "sparse":
            return {"sparse": Encoding([name]).inputs({name: column}, dtype)}
        if role == "category":
            return {"categories": self._slots(feature, column, unknown)[:, None]}
        self._check_present(feature, column.null_count)
        if role == "text":
            return {"words": words.hashed_words(column, feature["buckets"], dtype)}
        rows, tags = raw.tags(column)
        slots = self._found(feature, tags, unknown) + FIRST_KNOWN
        return {"words": words.as_sets(rows, slots, (len(column), slot_count(feature)), dtype)}

    def numbers_of(self, feature: Spec, column: pa.Array, unknown: UnknownValues | None) -> Array:
        """As `raw.numbers` gives them."""
        column = self._read(feature, column)
        values = raw.numbers(column, feature["name"], feature["role"], self.time_zone)
        self._note_gaps(feature, int(np.isnan(values[:, 0]).sum()), unknown)
        return values

    def own_dtypes(self, table: Table, label: Label) -> dict[FieldName, np.dtype]:
        return {}

    def labels(self, column: pa.Array, name: str, dtype: np.dtype) -> Array:
        if self.classes is None:
            values = to_numpy(self._label(column, name), name, np.dtype(float), keep_integers=False)
            return ((values - self.label["center"]) / self.label["scale"]).astype(dtype)
        found = self.class_numbers(column, name)
        if UNKNOWN in found:
            raise self.unknown_labels(name, pc.filter(column, found < 0).unique().to_pylist())
        return found

    def class_numbers(self, column: pa.Array, name: str) -> Array:
        """`UNKNOWN` stands for a label that is none of the classes."""
        return self.known(self.label).numbers(self._label(column, name))

    def unknown_labels(self, name: str, labels: list[Any]) -> DataError:
        return DataError(
            f"Column {name!r} has the labels {labels[:5]}, but the model knows only "
            f"{self.label['classes'][:20]}. Spell them as in training."
        )

    def in_memory(self, x: Any, dtype: np.dtype) -> Inputs:
        x = by_columns(x, self.columns)
        if not (isinstance(x, Mapping | pa.Table | pa.RecordBatch) or hasattr(x, "columns")):
            if len(self.features) > 1:
                raise DataError(f"This model takes a table with the columns {self.columns}.")
            x = {self.columns[0]: x}
        unknown = UnknownValues()
        parts = self.parts(arrow_columns(x, self.columns), dtype, unknown)
        self.warn_of(unknown)
        return joined(parts, dtype)

    def warn_of(self, unknown: UnknownValues) -> bool:
        """Whether there was anything to say."""
        for message in (messages := unknown.messages(self.used)):
            warnings.warn(message, stacklevel=6)
        return bool(messages)

    def predictions(self, outputs: Array) -> pa.Array:
        if self.classes is not None:
            return self.classes.take(favoured(outputs, self.label.get("thresholds")).argmax(axis=1))
        return pa.array(
            outputs[:, 0].astype(np.float64) * self.label["scale"] + self.label["center"]
        )

    def known(self, spec: Spec) -> KnownValues:
        if (name := spec["name"]) not in self._known_values:
            values = spec["classes" if spec is self.label else "values"]
            rule = key_rule(spec, fold=self.fold, exact=self.exact, time_zone=self.time_zone)
            self._known_values[name] = KnownValues(spec, values, rule)
        return self._known_values[name]

    def _label(self, column: pa.Array, name: str) -> pa.Array:
        column = self._read(self.label, column)
        if pc.any(column.is_null(nan_is_null=True)).as_py():
            raise missing_label(name)
        return column

    def _read(self, spec: Spec, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if spec["role"] not in ("vector", "sparse") and is_all_missing(column):
            return pa.nulls(len(column))  # pandas gives such a column any type
        require_readable(spec, kinds.of_arrow(column.type))
        if "spelling" not in spec:
            return column
        return Spelling(**spec["spelling"]).read(column, spec["name"], self.time_zone)

    def _number_parts(self, feature: Spec, values: Array, dtype: np.dtype) -> Parts:
        missing = np.isnan(values[:, 0])
        # A model that never saw a gap has learned nothing about one, so it gets the median.
        places = [
            np.where(
                missing,
                -1.0 if feature["missing"] else (len(edges) - 1) / 2,
                np.interp(one, edges, range(len(edges))),
            )
            for one, edges in zip(values.T, feature["edges"], strict=True)
        ]
        parts: Parts = {"quantiles": np.stack(places, axis=1, dtype=dtype)}
        if "center" in feature:
            scaled = softly_scaled(values, feature["center"], feature["scale"], *feature["range"])
            parts["scaled"] = scaled.astype(dtype)
        if "levels" in feature:
            # As floats, so that a column which has been through them keeps its levels.
            levels, given = np.float32(feature["levels"]), values.astype(np.float32)
            at = np.minimum(np.searchsorted(levels, given), np.size(levels) - 1)
            slots = np.where(np.take(levels, at) == given, at + FIRST_KNOWN, 0)
            parts["categories"] = slots + self.first_slots[feature["name"]]
        return parts

    def _slots(self, feature: Spec, column: pa.Array, unknown: UnknownValues | None) -> Array:
        found = self._found(feature, column, unknown)
        missing = found == MISSING
        self._note_gaps(feature, int(missing.sum()), unknown)
        if not feature["missing"]:
            found[missing] = UNKNOWN
        return found + FIRST_KNOWN + self.first_slots[feature["name"]]

    def _found(self, feature: Spec, column: pa.Array, unknown: UnknownValues | None) -> Array:
        values = self.known(feature)
        found = values.numbers(column)
        if unknown and UNKNOWN not in found:
            unknown.count(feature["name"], len(column) - column.null_count, [], [])
        elif unknown:
            strangers = values.keys_of(pc.filter(column, found == UNKNOWN))
            unknown.count(feature["name"], len(column) - column.null_count, strangers, values.keys)
        return found

    def _note_gaps(self, feature: Spec, gaps: int, unknown: UnknownValues | None) -> None:
        self._check_present(feature, gaps)
        if unknown and gaps and not feature["missing"]:
            unknown.count_missing(feature["name"], gaps)

    def _check_present(self, feature: Spec, gaps: int) -> None:
        if gaps and self.strict:
            raise DataError(
                f"Column {feature['name']!r} has a missing value. Fill it, or set handleInvalid to "
                '"keep" or "skip".'
            )

    @cached_property
    def _known_values(self) -> dict[str, KnownValues]:
        return {}

    @cached_property
    def first_slots(self) -> dict[str, int]:
        firsts = np.cumsum([0, *map(slot_count, self.embedded)]).tolist()
        return {one["name"]: first for one, first in zip(self.embedded, firsts, strict=False)}


def joined(parts: Iterable[Parts], dtype: np.dtype) -> dict[str, Input]:
    order = "quantiles", "scaled", "sparse", "categories", "words"
    by_input: dict[str, list[Input]] = {name: [] for name in order}
    for of_feature in parts:
        for name, part in of_feature.items():
            by_input[name].append(part)
    return {name: side_by_side(some, dtype) for name, some in by_input.items() if some}


def slot_count(feature: Spec) -> int:
    return FIRST_KNOWN + len(feature["levels" if "levels" in feature else "values"])


def softly_scaled(values: Array, center: Any, scale: Any, least: Any, most: Any) -> Array:
    """A missing value gives 0, and no value more than `SOFT_LIMIT`."""
    scaled = (np.minimum(np.maximum(values, least), most) - center) / scale
    scaled[np.isnan(scaled)] = 0
    return scaled / np.hypot(1, scaled / SOFT_LIMIT)


def favoured(logits: Array, thresholds: list[float] | None) -> Array:
    """Logits whose largest is that of the greatest probability over threshold, as in Spark."""
    return logits - np.log(np.maximum(thresholds, 1e-300)) if thresholds else logits


def missing_label(name: str) -> DataError:
    return DataError(
        f'Column {name!r} has a missing label. Drop such rows, or set handleInvalid to "skip".'
    )


def _scaled(column: pa.Array, feature: Spec, dtype: np.dtype) -> Array:
    name, width = feature["name"], len(feature["center"])
    values = to_numpy(column, name, np.dtype(np.float64), keep_integers=False)
    values = values.to_dense() if isinstance(values, SparseBatch) else values
    if values[0].size != width:
        raise DataError(f"Column {name!r} has {values[0].size} values a row, not {width}.")
    scaled = (values.reshape(-1, width) - np.array(feature["center"])).astype(dtype)
    scaled /= np.array(feature["scale"], dtype)
    return np.clip(scaled, -MOST_DEVIATIONS, MOST_DEVIATIONS, out=scaled)
