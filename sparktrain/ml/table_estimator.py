"""What `NeuralClassifier` and `NeuralRegressor` share: a network that is made for the table."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain import nn, optim, triggers
from sparktrain._util.checks import number, one_of, optional_whole, whole
from sparktrain.errors import DataError
from sparktrain.ml.base import BaseEstimator, BaseModel, Split, built
from sparktrain.ml.held_out import HoldOut, Wanted, resumes_format_2
from sparktrain.ml.initial import Initial
from sparktrain.ml.params import ClassParams, TableParams
from sparktrain.model import Model
from sparktrain.optim.layerwise import LayerwiseOptimizer
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.dataframes import has_column, schema_of
from sparktrain.tabular import networks
from sparktrain.tabular.columns import (
    CategoryColumn,
    Column,
    Feature,
    IgnoredColumn,
    Label,
    Rules,
    TagsColumn,
    feature_for,
    label_for,
)
from sparktrain.tabular.defaults import (
    Defaults,
    FirstDefaults,
    WarmDefaults,
    embedding_options,
    limit,
    optimizer_options,
    steps_a_check,
)
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.fitting import summarize
from sparktrain.tabular.members import FOLD, Members, WithFolds, loss_for, members_of, metrics_for
from sparktrain.tabular.roles import KeyedRows
from sparktrain.tabular.summaries import Summarizer
from sparktrain.trainer import Trainer

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
_METRIC_ALIASES = {"auc": "roc_auc", "areaunderroc": "roc_auc", "areaunderpr": "pr_auc"}


class TableEstimator(BaseEstimator, TableParams):
    """An estimator that encodes raw columns, and builds its own network."""

    _has_files = False
    _model: type[BaseModel]
    _metrics: tuple[str, ...]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit_by(self, recipe: type[Defaults], dataset: DataFrame) -> Any:
        if (given := self._initial_model(dataset)) is not None:
            initial = Initial(given, classifies=isinstance(self, ClassParams))
            return self._with_columns_of(initial, dataset)._go_on(initial, dataset)
        cluster, specs = Cluster.of(dataset), self._specs(dataset)
        with self._rows(dataset, [spec.name for spec in specs[:-1]], recipe) as rows:
            defaults = recipe(rows.count)
            encoding = self._encoding(cluster, specs, rows, defaults)
            model = self._fit_network(
                cluster, self._network(encoding, defaults), encoding, rows, defaults
            )
        return self._holding(self._model(), model)

    def _with_columns_of(self, initial: Initial, dataset: DataFrame) -> TableEstimator:
        has_features = self.isSet("featuresCol") or self.getFeaturesCols()
        other: TableEstimator = self.copy()
        if not has_features:
            ignored = (one.name for one in initial.table.of_role(IgnoredColumn))
            present = [name for name in ignored if has_column(dataset, name)]
            other.setFeaturesCols([*initial.table.columns, *present])
        return other if self.isSet("labelCol") else other.setLabelCol(initial.table.label.name)

    def _go_on(self, initial: Initial, dataset: DataFrame) -> Any:
        cluster, table = Cluster.of(dataset), initial.table
        more = [*(self.getCategoricalCols() or ()), *(self.getTextCols() or ())]
        initial.check(self, names := [field.name for field in self._features(dataset, more)])
        specs = initial.to_summarize(dataset, names, self.getLabelCol())
        with self._rows(dataset, [spec.name for spec in specs[:-1]], Defaults) as rows:
            defaults, most = WarmDefaults(rows.count), self.getMaxCategories()
            summarizer = Summarizer(
                specs,
                table.rules._replace(strict=self.getHandleInvalid() == "error"),
                defaults if table.exact else FirstDefaults(rows.count),
                most,
            )
            counted = summarize(cluster, rows, summarizer)
            if resumes_format_2(self):
                counted = initial.of_values_only(counted)
            initial = initial.in_units_of(counted[-1], rows.frame)
            for one in counted:
                if one.warning and one.column is one.fitted:
                    warnings.warn(one.warning, stacklevel=5)
            encoding = self._table_encoding(*initial.widened(counted, most), summarizer)
            # In a dense table, weight decay would wear away the rows of the values that are absent.
            may_be_sparse = not issubclass(self._optimizer_kind(defaults), LayerwiseOptimizer)
            start = initial.grown(encoding, sparse=may_be_sparse and initial.lacks_values(counted))
            model = self._fit_network(cluster, start.network, encoding, rows, defaults, start)
        return self._holding(self._model(), model)

    def _network(self, encoding: TableEncoding, defaults: Defaults) -> nn.Module:
        shape = self._shape(defaults)
        count = self.getMembers() or defaults.members(networks.size(encoding, shape))
        members = [networks.network(encoding, shape) for _ in range(count)]
        return Members(members) if count > 1 else members[0]

    def _fit_network(
        self,
        cluster: Cluster,
        network: nn.Module,
        encoding: TableEncoding,
        rows: KeyedRows,
        defaults: Defaults,
        initial: Model | None = None,
    ) -> Model:
        count = len(members_of(network))
        by_copy = rows.repeats_by_nature(encoding.used)
        codes = [one.name for one in encoding.of_role(CategoryColumn, TagsColumn)]
        hold_out = HoldOut(self, rows, encoding.columns, initial, by_copy=by_copy, codes=codes)
        usual = self._split_for(count, encoding, rows, defaults)
        wanted = Wanted(defaults.held_out_fraction(), count, defaults.fold_share(count))
        split = hold_out.unseen(usual, wanted)
        validated, batch = split.validation is not None, self._batch_size(rows)
        trainer = Trainer(
            network,
            loss=loss_for(encoding.label, count, self._class_weight()),
            metrics=metrics_for(encoding.label, defaults.most_auc_classes),
            optimizer=self._optimizer(
                defaults, encoding.of_role(CategoryColumn), validated=validated
            ),
            strategy=self._strategy(cluster, batch),
            seed=self.getSeed(),
        )
        share = 1 - defaults.held_out_fraction() if count == 1 else 1
        validate, steps = steps_a_check(round(rows.count * share), batch)
        if not validated and usual.validation is not None:  # the weights are nearly right already
            steps //= 3
        until = limit(self.getEpochs(), steps, validated=validated)
        if validated:
            until |= triggers.EarlyStopping(
                f"val_{self._metric()}", patience=self._patience(defaults)
            )
        features = WithFolds(encoding) if count > 1 else encoding
        seen = hold_out.record(split, count)
        model = self._train(
            trainer, rows, split, features=features, until=until, validate=validate, initial=initial
        )
        model.fitted.parts.update(seen)
        return model

    def _check_params(self, cluster: Cluster) -> None:
        super()._check_params(cluster)
        whole("maxCategories", self.getMaxCategories())
        optional_whole("members", self.getMembers())
        number("dropout", self.getDropout() or 0, below=1)
        for width in self.getHiddenLayers():
            whole("Each of hiddenLayers", width)
        self._optimizer(Defaults(1), [], validated=False)
        self._metric()

    def _specs(self, dataset: DataFrame) -> list[Column]:
        schema = schema_of(dataset)
        ids, texts = (
            [field.name for field in schema.readable(names or ())]
            for names in (self.getCategoricalCols(), self.getTextCols())
        )
        fields = [schema[one.name] for one in self._features(dataset, [*ids, *texts])]
        features = [feature_for(x, categorical=x.name in ids, text=x.name in texts) for x in fields]
        classifies = isinstance(self, ClassParams)
        return [*features, label_for(schema[self.getLabelCol()], classifies=classifies)]

    def _encoding(
        self, cluster: Cluster, specs: list[Column], rows: KeyedRows, defaults: Defaults
    ) -> TableEncoding:
        zone = cluster.spark.conf.get("spark.sql.session.timeZone") or "UTC"
        strict = self.getHandleInvalid() == "error"
        rules = Rules(zone, not self.getCaseSensitive(), strict, defaults.exact_keys)
        summarizer = Summarizer(specs, rules, defaults, self.getMaxCategories())
        summaries = summarize(cluster, rows, summarizer)
        *features, label = (one.column for one in summaries)
        if all(isinstance(feature, IgnoredColumn) for feature in features):
            reasons = "; ".join(f"in {one.name!r}, {one.why}" for one in features[:5])
            raise DataError(f"No column can be learned from: {reasons}.")
        for message in filter(None, (one.warning for one in summaries)):
            warnings.warn(message, stacklevel=5)
        return self._table_encoding(features, label, summarizer)

    def _table_encoding(
        self, features: list[Feature], label: Label, read_by: Summarizer
    ) -> TableEncoding:
        label = replace(self._completed(label), metric=self._metric() if self.getMetric() else None)
        return TableEncoding.of(features, label, read_by.rules)

    def _split_for(
        self, members: int, encoding: TableEncoding, rows: KeyedRows, defaults: Defaults
    ) -> Split:
        """Unless a Param holds rows out of the whole fit, each member leaves out a fold."""
        copies_alike = defaults.keeps_copies_together and not rows.repeats_by_nature(encoding.used)
        draw, fraction = rows.draw(1, copies_alike=copies_alike), defaults.held_out_fraction()
        if members == 1:
            return self._split(rows.frame, draw, fraction)
        if self._has_given_split() or not fraction:
            return self._split(rows.frame.withColumn(FOLD, F.lit(-1)), draw, 0)
        frame = rows.frame.withColumn(FOLD, F.floor(draw / defaults.fold_share(members)))
        return Split(frame, frame.where(F.col(FOLD) < members))

    def _shape(self, defaults: Defaults) -> networks.Shape:
        shape = defaults.shape()
        if self.isSet("hiddenLayers"):
            shape = shape._replace(hidden=self.getHiddenLayers())
        return shape if self.getDropout() is None else shape._replace(dropout=self.getDropout())

    def _optimizer(
        self, defaults: Defaults, features: list[CategoryColumn], *, validated: bool
    ) -> optim.Optimizer | dict[str, optim.Optimizer]:
        kind = self._optimizer_kind(defaults)
        options = optimizer_options(kind, self._patience(defaults) if validated else None)
        if "lr" in options:
            options["lr"] *= defaults.rate_factor
        given = dict(self.getOptimizerOptions() or {})
        if self.getLearningRate() is not None:
            given["lr"] = self.getLearningRate()
        usual = built(kind, options | given)
        if not (special := embedding_options(kind, features)):
            return usual
        return {networks.EMBEDDINGS: built(kind, options | special | given), "*": usual}

    def _optimizer_kind(self, defaults: Defaults) -> type:
        name = self.getOptimizer() if self.isSet("optimizer") else defaults.optimizer
        return _OPTIMIZERS[one_of("optimizer", name.lower(), _OPTIMIZERS)]

    def _patience(self, defaults: Defaults) -> int:
        return (self.isSet("patience") and self.getPatience()) or defaults.patience

    def _metric(self) -> str:
        name = (self.getMetric() or "loss").lower()
        return one_of("metric", _METRIC_ALIASES.get(name, name), self._metrics)

    def _class_weight(self) -> Any:
        return None

    def _completed(self, label: Any) -> Any:
        """The label's fitted spec, checked, with what the Params add to it."""
        return label
