"""The encoding of a raw table, as fitted: part of the model, and plain JSON in its folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding, Features, FieldName, Input, Table, side_by_side
from sparktrain.data.id_dropout import IdDropout, usual_rate
from sparktrain.data.in_memory import arrow_columns, by_columns
from sparktrain.data.schema import Schema
from sparktrain.data.time_zones import Clock
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.tabular.columns.base import INPUTS, Column, Feature, Json, Parts, Rules
from sparktrain.tabular.columns.bins import Bins
from sparktrain.tabular.columns.categories import CategoryColumn
from sparktrain.tabular.columns.keys import KeyedColumn
from sparktrain.tabular.columns.labels import Label
from sparktrain.tabular.columns.numbers import QuantileColumn, TimestampColumn
from sparktrain.tabular.columns.vectors import ArrayColumn
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.unknown import UnknownValues

if TYPE_CHECKING:
    from typing_extensions import Self

_SHORT_LIST, _FOR_SHORT_LISTS = 10, 0.15
_Role = TypeVar("_Role", bound=Feature)


class FeatureEncoding(Encoding):
    """Joins what its features give into up to six inputs.

    - "quantiles": each number's place among its bins.
    - "scaled": vectors and numbers, standardized.
    - "sparse": wide vectors, as they are.
    - "categories": the slots of categories and of numbers' levels, in one table for all of them.
    - "words": the hashed words of texts, and tags.
    - "offset": what a regressor adds to its score.

    Its arguments are what a model stores: the columns' JSON, and their `Rules`. A fit's fingerprint
    covers plain attributes, so what is derived from them is a cached property. The features'
    `typical` values shape no fit, so they are an argument of their own, which it leaves out.
    """

    _typical: Mapping[str, Any] = {}  # as in the pickles of earlier releases

    def __init__(
        self,
        features: list[Json],
        *,
        time_zone: str = "UTC",
        fold: bool = False,
        strict: bool = False,
        exact: bool = False,
        typical: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__([x["name"] for x in features if Column.from_json(x, Rules()).sizes])
        self.time_zone, self.fold, self.strict, self.exact = time_zone, fold, strict, exact
        self._stored_features, self._typical = features, typical or {}

    @staticmethod
    def of_features(features: Sequence[Column], rules: Rules) -> FeatureEncoding:
        encoding = FeatureEncoding([one.to_json() for one in features], **_stored(features, rules))
        encoding.rules = rules
        return encoding

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.time_zone, self.fold, self.strict, self.exact)

    @cached_property
    def all_features(self) -> list[Feature]:
        """With those that are ignored."""
        features = (Column.from_json(one, self.rules) for one in self._stored_features)
        return [replace(one, typical=self._typical.get(one.name, ())) for one in features]

    @cached_property
    def used(self) -> list[Feature]:
        """The features that are not ignored."""
        return [one for one in self.all_features if one.sizes]

    @property
    def tables(self) -> Mapping[Any, FeatureEncoding]:  # type: ignore[override]
        """As an estimator's encoding, it is its own lone table."""
        return {None: self}

    @property
    def never_null(self) -> list[str]:
        return self.columns if self.strict else [one.name for one in self.of_role(ArrayColumn)]

    def of_role(self, *roles: type[_Role]) -> list[_Role]:
        return [one for one in self.all_features if isinstance(one, roles)]

    def sizes(self, input_name: str) -> dict[str, int]:
        """The size of each feature that feeds this input, by name."""
        return {x.name: x.sizes[input_name] for x in self.used if input_name in x.sizes}

    @cached_property
    def first_slots(self) -> Array:
        """Where each feature's rows begin in the table of "categories"."""
        return np.cumsum([0, *self.sizes("categories").values()], dtype=np.int64)[:-1]

    def bins(self) -> Bins:
        pairs = [(x, one.gap_place(x)) for one in self.of_role(QuantileColumn) for x in one.edges]
        return Bins([edges for edges, _ in pairs], [place for _, place in pairs])

    def with_spellings(self, spellings: Mapping[str, Spelling]) -> Self:
        return self._changed(lambda x: replace(x, spelling=spellings.get(x.name, x.spelling)))

    def reading(self, column: str) -> Self:
        feature = self.all_features[0]  # any others are ids, texts or an offset
        if feature.name.lower().startswith(f"{column.lower()}."):  # it is that struct's field
            return self
        return self._changed(lambda x: replace(x, name=column) if x is feature else x)

    def reading_from(self, features: Features) -> Encoding:
        """A mapping names the network's own inputs, which then bypass the encoding."""
        other = Encoding(features)
        return self.renamed(other.sources[None]) if other.is_lone else other

    def renamed(self, columns: Sequence[str]) -> Self:
        """The encoding of other columns, which take the places of its own in order."""
        if list(columns) == self.columns:
            return self
        if not len(columns) == len(set(columns)) == len(self.columns):
            raise ConfigurationError(
                f"This model encodes {self.columns[:30]}, but features= has "
                f"{list(columns)[:30]}. List a column for each, in that order."
            )
        names = dict(zip(self.columns, columns, strict=True))
        return self._changed(lambda x: replace(x, name=names.get(x.name, x.name)))

    def encodes_like(self, other: FeatureEncoding) -> bool:
        """Whether both make the same inputs, whichever frames they have been adapted to."""
        ours, theirs = (
            [replace(x, read_as=None).to_json() for x in one.used] for one in (self, other)
        )
        return (ours, self.time_zone, self.fold) == (theirs, other.time_zone, other.fold)

    def read_as(self, collations: Mapping[str, Collation]) -> Self:
        def adapt(column: Column) -> Column:
            today = collations.get(column.name, column.collation)
            has_changed = isinstance(column, KeyedColumn) and today != column.collation
            return replace(column, read_as=today) if has_changed else column

        return self._changed(adapt)

    def on(self, schema: Schema) -> Self:
        """The encoding for these columns' collations. It checks their types before any job."""
        for feature, field in zip(self.used, schema.readable(self.columns), strict=True):
            feature.check_kind(field.kind)
        return self.read_as(schema.collations(self.columns))

    def id_dropouts(self, *, has_label: bool) -> dict[Any, IdDropout]:
        """Rare values have trained a category's slot for unknown ones already, if there are any."""
        categories = self.of_role(CategoryColumn)
        rates = {x.name: _hidden_share(x, len(categories)) - x.rare_share for x in categories}
        if max(rates.values(), default=0) <= 0:
            return {}
        of_all = [rates.get(name, 0) for name in self.sizes("categories")]
        return {"categories": IdDropout(of_all, self.first_slots.tolist())}

    def clocks(self) -> dict[str, Clock]:
        """A text file's times have no zone. Where `zoned` is unknown, others may have had one."""
        return {
            one.name: Clock(self.time_zone, is_sure=bool(one.zoned))
            for one in self.of_role(TimestampColumn)
            if one.zoned is not False and not one.spelling
        }

    def inputs(self, table: Table, dtype: np.dtype, unknown: UnknownValues | None = None) -> Parts:
        """What training never saw is added to `unknown`."""
        return self.join(self.parts(table, dtype, unknown), dtype)

    def parts(
        self, table: Table, dtype: np.dtype, unknown: UnknownValues | None = None
    ) -> list[Parts]:
        return [one.encode(table[one.name], dtype, unknown) for one in self.used]

    def join(self, parts: Iterable[Parts], dtype: np.dtype) -> Parts:
        by_input: dict[str, list[Input]] = {name: [] for name in INPUTS}
        for of_feature in parts:
            for name, part in of_feature.items():
                by_input[name].append(part)
        inputs = {name: side_by_side(some, dtype) for name, some in by_input.items() if some}
        if "categories" in inputs:
            inputs["categories"] = self.first_slots + inputs["categories"]
        return inputs

    def own_dtypes(self, table: Table, label: Any) -> dict[FieldName, np.dtype]:
        return {}

    def in_memory(self, x: Any, dtype: np.dtype) -> Parts:
        x = by_columns(x, self.columns)
        if not (isinstance(x, Mapping | pa.Table | pa.RecordBatch) or hasattr(x, "columns")):
            if len(self.all_features) > 1:
                raise DataError(f"This model takes a table with the columns {self.columns}.")
            x = {self.columns[0]: x}
        inputs = self.inputs(arrow_columns(x, self.columns), dtype, unknown := UnknownValues())
        self.warn_of(unknown)
        return inputs

    def warn_of(self, unknown: UnknownValues) -> bool:
        """Warn of what training never saw, and return whether there was anything to say."""
        return unknown.warn(self.columns)

    def _changed(self, change: Callable[[Column], Column]) -> Any:
        """A copy with each column changed, or itself if none is."""
        features = list(map(change, self.all_features))
        return self if features == self.all_features else self.of_features(features, self.rules)


class TableEncoding(FeatureEncoding):
    """An estimator's encoding: that of the features, and the `label` that it has fitted too.

    Released models and checkpoints hold its name and its arguments.
    """

    def __init__(
        self,
        features: list[Json],
        label: Json,
        *,
        time_zone: str = "UTC",
        fold: bool = False,
        strict: bool = False,
        exact: bool = False,
        typical: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            features, time_zone=time_zone, fold=fold, strict=strict, exact=exact, typical=typical
        )
        self._stored_label = label

    @classmethod
    def of(cls, features: Sequence[Column], label: Column, rules: Rules) -> TableEncoding:
        encoding = cls(
            [one.to_json() for one in features], label.to_json(), **_stored(features, rules)
        )
        encoding.rules = rules
        return encoding

    @cached_property
    def label(self) -> Label:
        return Column.from_json(self._stored_label, self.rules)

    @property
    def classes(self) -> pa.Array | None:
        return self.label.classes

    def with_label(self, label: Label) -> TableEncoding:
        return self.of(self.all_features, label, self.rules)

    def on(self, schema: Schema, label: str | None = None) -> Self:
        """`label` is the label's column, if that is to be read too."""
        encoding = super().on(schema)
        if not label:
            return encoding
        self.label.check_kind(schema.readable([label])[0].kind)
        return encoding.read_as(schema.collations([label]))

    def labels(self, column: pa.Array, name: str, dtype: np.dtype) -> Array:
        return self.label.encode(column, name, dtype)

    def _changed(self, change: Callable[[Column], Column]) -> Any:
        *features, label = changed = list(map(change, columns := [*self.all_features, self.label]))
        return self if changed == columns else self.of(features, label, self.rules)


def _stored(features: Sequence[Any], rules: Rules) -> dict[str, Any]:
    stored = {name: x for name, x in rules._asdict().items() if name != "fold_widths"}
    typical = {one.name: one.typical for one in features if one.typical}
    return stored | ({"typical": typical} if typical else {})


def _hidden_share(column: CategoryColumn, categories: int) -> float:
    """A short list seldom gains a value, and to hide one of its telling values spoils the row."""
    count = len(column.values)
    return usual_rate(count, categories) * (_FOR_SHORT_LISTS if count <= _SHORT_LIST else 1)
