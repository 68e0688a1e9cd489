"""What an estimator of tables takes over from the model in its Param `initial`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from sparktrain.data.columns import Columns
from sparktrain.errors import ConfigurationError
from sparktrain.inference import dataframes as inference
from sparktrain.model import Model, with_fitted
from sparktrain.report.history import History
from sparktrain.runtime.spark.frames.dataframes import schema_of
from sparktrain.tabular import networks, warm_start
from sparktrain.tabular.columns import (
    CategoryColumn,
    Column,
    Feature,
    IgnoredColumn,
    Label,
    TagsColumn,
    feature_for,
    label_for,
)
from sparktrain.tabular.columns.base import Summary
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import members_of

_HOPELESS = 10  # an error of so many deviations is more than a fit can make up for


class Initial:
    """It settles the columns, their roles and the network's shape. A Param may repeat them."""

    def __init__(self, model: Model, *, classifies: bool) -> None:
        table = model.fitted.table
        if table is None or (table.classes is not None) != classifies:
            kind = "NeuralClassifier" if classifies else "NeuralRegressor"
            found = "a model of a Trainer" if table is None else "one of the other kind"
            raise ConfigurationError(
                f"initial must be a model of a {kind}, but it is {found}. Go on from it with "
                "what fitted it, or fit without initial."
            )
        self.model, self.table = model, table
        self.members = members_of(model.network)

    def check(self, estimator: Any, features: Sequence[str]) -> None:
        names = [one.name for one in self.table.features]
        given, known, used = (
            {x.lower() for x in some} for some in (features, names, self.table.columns)
        )
        for name in sorted((given - known) | (used - given)):
            raise ConfigurationError(
                f"Column {name!r} is a feature of only one of this fit and its initial model, "
                f"which has {names[:30]}. Keep those, or fit without initial."
            )
        for name, own in self._settled(estimator).items():
            if estimator.isSet(name) and (given := estimator.getOrDefault(name)) not in (own, None):
                raise ConfigurationError(
                    f"{name} is {given!r}, but the initial model has {own!r}. Leave it unset, or "
                    "fit without initial."
                )

    def to_summarize(self, dataset: DataFrame, given: Sequence[str], label: str) -> list[Column]:
        """For summarizing the new rows. A column that the model ignores gets another chance."""
        self.table.for_schema(schema := schema_of(dataset), label)
        self.table = self.table.read_as(schema.collations(self.table.columns))
        names = {name.lower() for name in given}
        features = [one for one in self.table.features if one.name.lower() in names]
        columns = [
            feature_for(field, categorical=old.chosen)
            if isinstance(old, IgnoredColumn)
            else old.for_new_rows(field.name, field.element_kind)
            for old, field in zip(features, schema.readable(x.name for x in features), strict=True)
        ]
        field = schema[label]
        kind = label_for(field, classifies=True).kind if self.table.classes else field.kind
        return [*columns, self.table.label.for_new_rows(field.name, kind)]

    def widened(self, counted: Sequence[Summary], most: int) -> tuple[list[Feature], Label]:
        """Its features and its label, with room for what was `counted` in the new rows."""
        found = self._by_name(counted)
        features = [
            x.grown(found[x.name], most) if x.name in found else x for x in self.table.features
        ]
        return features, self.table.label.grown(counted[-1])

    def of_values_only(self, counted: Sequence[Summary]) -> list[Summary]:
        """What was counted of categories, tags and classes, and nothing that would widen more."""
        found = self._by_name(counted)
        features = [found[one.name] for one in self.table.of_role(CategoryColumn, TagsColumn)]
        label = counted[-1]
        if self.table.classes is None:
            label = label._replace(fitted=replace(self.table.label, name=label.fitted.name))
        return [*features, label]

    def in_units_of(self, summary: Summary, rows: DataFrame) -> Initial:
        """Itself or, if the summarized `label` is in other units, the same weights for those.

        Its answers then are so far from the labels that only their order is worth keeping.
        """
        if self.table.classes is not None:
            return self
        far = _HOPELESS * (label := summary.fitted).scale
        if self.table.label.grown(summary).scale <= far:
            return self
        columns = replace(self.model.fitted.reading(None, label.name), weight=None)
        scores = inference.evaluate(
            rows, self.model.fitted.predictor, columns, self.model.fitted.objective
        )
        if scores["rmse"] <= far:
            return self
        units = replace(self.table.label, center=label.center, scale=label.scale)
        return Initial(
            with_fitted(self.model, self.model.fitted.with_table(self.table.with_label(units))),
            classifies=False,
        )

    def lacks_values(self, counted: Sequence[Summary]) -> bool:
        found = self._by_name(counted)
        return any(x.lacks_values(found[x.name]) for x in self.table.of_role(CategoryColumn))

    def grown(self, encoding: TableEncoding, *, sparse: bool = False) -> Model:
        model, old = self.model, self.table
        network, weights = warm_start.grown(
            model.network, model.weights, old, encoding, sparse=sparse
        )
        # Its other parts say which rows it has seen.
        columns = Columns(encoding, encoding.label.name)
        return Model(
            model.fitted.parts | {"network": network},
            weights,
            model.fitted.dtype,
            columns,
            History([]),
        )

    def _by_name(self, counted: Sequence[Summary]) -> dict[str, Summary]:
        """The features, under the model's own names. Like Spark, it overlooks letter case."""
        features = counted[:-1]
        given = {x.fitted.name.lower(): x for x in features} | {x.fitted.name: x for x in features}
        names = (one.name for one in self.table.features)
        return {name: one for name in names if (one := given.get(name) or given.get(name.lower()))}

    def _settled(self, estimator: Any) -> dict[str, Any]:
        shape = networks.shape_of(self.members[0])
        roles = {one.name.lower(): one.role for one in self.table.features}

        def having(names: Sequence[str] | None, *wanted: str) -> list[str]:
            return [x for x in names or () if roles.get(x.lower()) in (*wanted, "ignored")]

        return {
            "members": len(self.members),
            "hiddenLayers": shape.hidden,
            "dropout": shape.dropout,
            "caseSensitive": not self.table.fold,
            "categoricalCols": having(estimator.getCategoricalCols(), "category", "tags"),
            "textCols": having(estimator.getTextCols(), "text"),
        }
