"""What the fit of a table takes over from the model in its option `initial`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sparktrain.data.columns import ColumnFacts, Columns
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError
from sparktrain.ml.fit import feature_fields
from sparktrain.ml.options import Options
from sparktrain.model import Model, with_fitted
from sparktrain.runtime.frame import Frame
from sparktrain.tabular import networks, warm_start
from sparktrain.tabular.columns import (
    CategoryColumn,
    Feature,
    IgnoredColumn,
    TagsColumn,
    TextColumn,
    feature_for,
    label_for,
)
from sparktrain.tabular.columns.base import Summary
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import SCORE, beside_offset, member_count, parts_of, without_offset


class Initial:
    """It settles the columns, their roles and the network's shape. An option may repeat them."""

    def __init__(self, model: Model, *, classifies: bool, ranks: bool = False) -> None:
        table, group = model.fitted.table, model.fitted.columns.group
        if table is None or (table.classes is not None, bool(group)) != (classifies, ranks):
            kind = (
                "NeuralClassifier" if classifies else "NeuralRanker" if ranks else "NeuralRegressor"
            )
            found = "a model of a Trainer" if table is None else "one of another kind"
            raise ConfigurationError(
                f"initial must be a model of a {kind}, but it is {found}. Go on from it with "
                "what fitted it, or fit without initial."
            )
        self.model, self.table, self._classifies = model, table, classifies

    def complete(self, options: Options, schema: Schema) -> Options:
        """Name the model's columns and its objective, where the options name none."""
        if not (options.featuresCols or "featuresCol" in options.given):
            present = [x.name for x in self.table.of_role(IgnoredColumn) if x.name in schema]
            options = options.set(featuresCols=[*self.table.columns, *present])
        if group := self.model.fitted.columns.group:
            options = options.set(groupCol=options.given_or("groupCol", group))
        label = self.table.label
        unset = {x: own for x, own in label.params.items() if own and x not in options.given}
        offset = label.params.get("offsetCol")
        if "offsetCol" in options.given and _is_same_column(options.offsetCol, offset):
            unset["offsetCol"] = offset
        return options.set(labelCol=options.given_or("labelCol", label.name), **unset)

    def columns_to_fit(self, schema: Schema, options: Options) -> list[Any]:
        """Check the options and the types. A column that the model ignores gets another chance."""
        given = {field.name.lower() for field in feature_fields(schema, options)}
        self._check(options, given)
        self.table.on(schema, options.labelCol)
        self.table = self.table.read_as(schema.collations(self.table.columns))
        features = (one for one in self.table.all_features if one.name.lower() in given)
        label = schema[options.labelCol]
        kind = label_for(label, classifies=True).kind if self._classifies else label.kind
        return [
            *(_for_new_rows(one, schema[one.name]) for one in features),
            self.table.label.for_new_rows(label.name, kind),
        ]

    def of_values_only(
        self, summaries: Sequence[Summary], label: Summary
    ) -> tuple[list[Summary], Summary]:
        """Keep what was found of categories, tags and classes, so that nothing else grows."""
        kept = [new for _, new in self._pairs(summaries, CategoryColumn, TagsColumn) if new]
        if self._classifies:
            return kept, label
        return kept, label._replace(fitted=replace(self.table.label, name=label.fitted.name))

    def in_units_of(self, summary: Summary, rows: Frame) -> Initial:
        """Return itself or, if the label is in other units, the same weights for those.

        Its answers then are so far from the labels that only their order is worth keeping.
        """
        old, new = self.table.label, summary.fitted
        evaluate = partial(self.model.evaluate, rows.data, label=new.name, weight=None)
        if not old.is_in_other_units(summary, evaluate):
            return self
        table = self.table.with_label(old.in_units_of(new))
        fitted: Any = self.model.fitted
        return Initial(with_fitted(self.model, fitted.with_table(table)), classifies=False)

    def grown_features(self, summaries: Sequence[Summary], most_categories: int) -> list[Feature]:
        pairs = self._pairs(summaries, Feature)
        return [old.grow(new, most_categories) if new else old for old, new in pairs]

    def lacks_values(self, summaries: Sequence[Summary]) -> bool:
        return any(old.lacks_values(new) for old, new in self._pairs(summaries, CategoryColumn))

    def grown(self, encoding: TableEncoding, *, sparse: bool = False) -> Model:
        """The model with room for all that `encoding` has, and with its record of seen rows."""
        model = self.model
        prefix = f"{SCORE}." * encoding.label.has_offset
        weights: Any = {name.removeprefix(prefix): x for name, x in model.weights.items()}
        network, weights = warm_start.grow(
            without_offset(model.network), weights, self.table, encoding, sparse=sparse
        )
        weights = {prefix + name: x for name, x in weights.items()}
        parts = model.fitted.parts | {"network": beside_offset(network, encoding.label)}
        facts = ColumnFacts(element_names=model.fitted.columns.facts.element_names)
        columns = Columns(encoding, encoding.label.name, facts=facts)
        return with_fitted(
            model, replace(model.fitted, parts=parts, weights=weights, columns=columns)
        )

    def _pairs(
        self, summaries: Sequence[Summary], *roles: type
    ) -> Iterator[tuple[Any, Summary | None]]:
        """Each feature of these roles with its summary. Like Spark, it overlooks letter case."""
        found = {x.fitted.name.lower(): x for x in summaries} | {
            x.fitted.name: x for x in summaries
        }
        for old in self.table.of_role(*roles):
            yield old, found.get(old.name) or found.get(old.name.lower())

    def _check(self, options: Options, features: set[str]) -> None:
        names = [one.name for one in self.table.all_features]
        known, used = ({name.lower() for name in some} for some in (names, self.table.columns))
        for name in sorted((features - known) | (used - features)):
            raise ConfigurationError(
                f"Column {name!r} is a feature of only one of this fit and its initial model, "
                f"which has {names[:30]}. Keep those, or fit without initial."
            )

        def having(given: Sequence[str] | None, *roles: type) -> list[str]:
            suitable = {one.name.lower() for one in self.table.of_role(IgnoredColumn, *roles)}
            return [name for name in given or () if name.lower() in suitable]

        network = without_offset(self.model.network)
        shape, *others = (networks.shape_of(x, self.table) for x in parts_of(network).values())
        is_by_view = any(one.hidden != shape.hidden for one in others)
        settled = self.table.label.params | {
            "members": member_count(network),
            "hiddenLayers": "those of each view" if is_by_view else shape.hidden,
            "dropout": shape.dropout,
            "caseSensitive": not self.table.fold,
            "categoricalCols": having(options.categoricalCols, CategoryColumn, TagsColumn),
            "textCols": having(options.textCols, TextColumn),
        }
        for name, own in settled.items():
            if (given := options.given_or(name, own)) != own:
                raise ConfigurationError(
                    f"{name} is {given!r}, but the initial model has {own!r}. Leave it unset, or "
                    "fit without initial."
                )


def _is_same_column(one: str | None, other: str | None) -> bool:
    """As in Spark, letter case doesn't count, and the empty name means none."""
    return (one or "").lower() == (other or "").lower()


def _for_new_rows(old: Feature, field: Field) -> Any:
    if isinstance(old, IgnoredColumn):
        return feature_for(field, categorical=old.chosen)
    return old.for_new_rows(field.name, field.element_kind)
