"""What an estimator of tables takes over from the model in its Param `initial`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.types import StructField

from sparktrain.data import kinds
from sparktrain.data.columns import Columns
from sparktrain.errors import ConfigurationError
from sparktrain.inference import dataframes as inference
from sparktrain.model import Model, with_fitted
from sparktrain.report.history import History
from sparktrain.runtime.spark.frames.dataframes import collations_of, fields_named
from sparktrain.tabular import networks, warm_start, widening
from sparktrain.tabular.encoding import QUANTILE_ROLES, TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.members import members_of
from sparktrain.tabular.predictions import check_types
from sparktrain.tabular.roles import feature_spec, label_type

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
        names = [one["name"] for one in self.table.features]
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

    def specs(self, dataset: DataFrame, given: Sequence[str], label: str) -> list[Spec]:
        """For summarizing the new rows. A column that the model ignores gets another chance."""
        check_types(dataset, self.table, label)
        self.table = self.table.read_as(collations_of(dataset, self.table.columns))
        names = {name.lower() for name in given}
        features = [one for one in self.table.features if one["name"].lower() in names]
        *fields, of_label = fields_named(dataset, [*(x["name"] for x in features), label])
        specs = list(map(_to_summarize, features, fields))
        if self.table.classes is None:
            return [*specs, _to_summarize(self.table.label, of_label)]
        spec = {"name": of_label.name, "role": "class", "type": label_type(of_label)}
        return [*specs, spec | _collation(self.table.label)]

    def widened(self, counted: Sequence[Spec], most: int) -> tuple[list[Spec], Spec]:
        """Its features and its label, with room for what was `counted` in the new rows."""
        features = widening.widened(self.table, self._by_name(counted), most)
        label = widening.widened_label(self.table, counted[-1])
        return features, label | {"name": counted[-1]["name"]}

    def of_values_only(self, counted: Sequence[Spec]) -> list[Spec]:
        """What was counted of categories, tags and classes, and nothing that would widen more."""
        found = self._by_name(counted)
        features = [found[one["name"]] for one in self.table.with_role("category", "tags")]
        label = counted[-1]
        if self.table.classes is None:
            label = self.table.label | {"name": label["name"]}
        return [*features, label]

    def in_units_of(self, label: Spec, rows: DataFrame) -> Initial:
        """Itself or, if the summarized `label` is in other units, the same weights for those.

        Its answers then are so far from the labels that only their order is worth keeping.
        """
        if self.table.classes is not None:
            return self
        far = _HOPELESS * label["scale"]
        if widening.widened_label(self.table, label)["scale"] <= far:
            return self
        columns = replace(self.model.fitted.reading(None, label["name"]), weight=None)
        scores = inference.evaluate(
            rows, self.model.fitted.predictor, columns, self.model.fitted.objective
        )
        if scores["rmse"] <= far:
            return self
        units = {self.table.label["name"]: {key: label[key] for key in ("center", "scale")}}
        return Initial(
            with_fitted(self.model, self.model.fitted.with_table(self.table.changed(units))),
            classifies=False,
        )

    def lacks_values(self, counted: Sequence[Spec]) -> bool:
        return widening.lacks_values(self.table, self._by_name(counted))

    def grown(self, encoding: TableEncoding, *, sparse: bool = False) -> Model:
        model, old = self.model, self.table
        network, weights = warm_start.grown(
            model.network, model.weights, old, encoding, sparse=sparse
        )
        # Its other parts say which rows it has seen.
        columns = Columns(encoding, encoding.label["name"])
        return Model(
            model.fitted.parts | {"network": network},
            weights,
            model.fitted.dtype,
            columns,
            History([]),
        )

    def _by_name(self, counted: Sequence[Spec]) -> dict[str, Spec]:
        """The features, under the model's own names. Like Spark, it overlooks letter case."""
        features = counted[:-1]
        given = {one["name"].lower(): one for one in features} | {x["name"]: x for x in features}
        names = (one["name"] for one in self.table.features)
        return {name: one for name in names if (one := given.get(name) or given.get(name.lower()))}

    def _settled(self, estimator: Any) -> dict[str, Any]:
        shape = networks.shape_of(self.members[0])
        roles = {one["name"].lower(): one["role"] for one in self.table.features}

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


def _collation(old: Spec) -> Spec:
    """New values are told apart as the model's own were."""
    return {"collation": old["collation"]} if "collation" in old else {}


def _to_summarize(old: Spec, field: StructField) -> Spec:
    role = old["role"]
    if role == "ignored":
        return feature_spec(field, categorical=old.get("chosen", False))
    kind = kinds.of_spark(getattr(field.dataType, "elementType", field.dataType))
    spec = {"name": field.name, "role": role, "type": kind, "chosen": True} | _collation(old)
    if role in (*QUANTILE_ROLES, "target") and "spelling" in old:
        return spec | {"spelling": old["spelling"]}
    return spec | {"role": "ignored"} if role in ("text", "sparse") else spec
