"""The estimators and their fitted stages: three for raw tables, and one for a `Trainer`."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparktrain import triggers
from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance, number
from sparktrain._util.described import NotBuiltInError, as_it_is, from_json
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.ml.base import BaseEstimator, BaseModel
from sparktrain.ml.fit import feature_fields, initial_model, read_rows
from sparktrain.ml.options import Options
from sparktrain.ml.params import ClassParams, RankingParams, RegressionParams, TableParams
from sparktrain.ml.table_fit import fit_table
from sparktrain.ml.trials import SharedRows
from sparktrain.model import Model, with_fitted
from sparktrain.nn import ties
from sparktrain.optim import Optimizer
from sparktrain.storage import pickling
from sparktrain.storage.folder import Folder
from sparktrain.trainer import Trainer

_FORMAT_VERSION = 1
_CODE = "code.pkl"
_CROSS_ENTROPIES = ("CrossEntropyLoss", "NLLLoss", "BCEWithLogitsLoss", "BCELoss")
_STRATEGY_PARAMS = {"numWorkers", "strategy", "strategyOptions"}


class _TableModel(BaseModel, TableParams):
    """A stage whose model encodes raw columns."""

    def importances(self, df: Any) -> dict[str, float]:
        """`Model.importances`: how much the loss on `df` rises when each column is shuffled."""
        return self.model.importances(df)

    def contributions(self, x: Any, **options: Any) -> Any:
        """`Model.contributions`: each column's share of each row's score."""
        return self.model.contributions(x, **options)


class NeuralClassificationModel(_TableModel, ClassParams):
    """Adds `rawPrediction`, `probability` and `prediction`, which has the label's type."""

    @property
    def model(self) -> Model:
        """The same model without Spark ML, as `st.load` would open it."""
        model = vars(self)["model"]
        self.model = model = with_fitted(model, model.fitted.with_thresholds(self.getThresholds()))
        return model

    @model.setter
    def model(self, model: Model) -> None:
        vars(self)["model"] = model

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of `probability`."""
        return self.model.classes or []

    @property
    def numClasses(self) -> int:
        return len(self.classes)

    def predictProbability(self, x: Any) -> Array:
        """Like `predict`, with a column for each of `classes`."""
        return self.model.predict_proba(x)


class NeuralRegressionModel(_TableModel, RegressionParams):
    """Adds `prediction`, in the label's units. Several `quantiles` have their median there."""

    def _output_names(self) -> dict[str, str]:
        return super()._output_names() | {"quantiles": self.getQuantilesCol()}


class NeuralRankingModel(_TableModel, RankingParams):
    """Adds `prediction`, a score: the higher, the earlier the row should come in its group."""

    def evaluate(self, df: Any) -> dict[str, float]:
        """`Model.evaluate`: the loss and the NDCG over the groups of `df`."""
        return self.model.evaluate(df)


class _TableEstimator(BaseEstimator, TableParams):
    """An estimator that encodes raw columns, and builds its own network."""

    _has_files = False
    _stage_kind: type[_TableModel]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit_stage(self, rows: SharedRows, options: Options) -> BaseModel:
        stage = self._stage_kind()
        stage.model = fit_table(rows, options, classifies=isinstance(self, ClassParams))
        if options.initial is not None:  # it has said which columns these are
            table = stage.model.fitted.table
            stage.setParams(labelCol=table.label.name, **table.label.params)
            if not (options.featuresCols or "featuresCol" in options.given):
                stage.setFeaturesCols([one.name for one in table.all_features])
        return stage


class NeuralClassifier(_TableEstimator, ClassParams):
    """Learns labels of any type from raw columns. `explainParams()` lists the keywords."""

    _stage_kind = NeuralClassificationModel


class NeuralRegressor(_TableEstimator, RegressionParams):
    """Learns a number from raw columns. `explainParams()` lists the keywords."""

    _stage_kind = NeuralRegressionModel


class NeuralRanker(_TableEstimator, RankingParams):
    """Learns to order the rows of each group by relevance. `explainParams()` lists the keywords."""

    _stage_kind = NeuralRankingModel

    def _fit_stage(self, rows: SharedRows, options: Options) -> BaseModel:
        if not options.groupCol:
            raise ConfigurationError("A ranker needs groupCol. Name the column of a row's query.")
        stage = super()._fit_stage(rows, options)
        return stage.setParams(groupCol=stage.model.fitted.columns.group)


class NetworkModel(BaseModel):
    """Adds `prediction` and, if the loss is a cross-entropy, `probability` and `rawPrediction`."""

    def _has_logits(self) -> bool:
        loss = self.model.fitted.part("loss")
        return type(getattr(loss, "wrapped", loss)).__name__ in _CROSS_ENTROPIES


class NetworkEstimator(BaseEstimator):
    """Fits `trainer`, built-in or torch, on numeric columns as they are.

    `learningRate`, `seed` and the strategy's Params replace the trainer's own where they are set.
    With held-out rows it stops early. `epochs` is 10 by default.
    """

    def __init__(self, trainer: Trainer | None = None, **params: Any) -> None:
        super().__init__()
        self.trainer = trainer
        self._setDefault(epochs=10, patience=3)
        self.setParams(**params)

    def _fit_stage(self, rows: SharedRows, options: Options) -> NetworkModel:
        features = [field.name for field in feature_fields(rows.frame.schema, options)]
        trainer, initial = copy.copy(self._checked_trainer()), initial_model(rows.frame, options)
        spec = trainer.spec
        if options.learningRate is not None:
            spec = replace(spec, optimizer=_at_rate(spec.optimizer, options.learningRate))
        trainer.spec = replace(spec, seed=options.given_or("seed", spec.seed))
        stage, stop = NetworkModel(), triggers.EarlyStopping(patience=options.patience)
        with read_rows(rows, options, features, builds=False) as fit:
            if trainer.strategy is None or options.given & _STRATEGY_PARAMS:
                trainer.strategy = fit.strategy
            split = fit.split(features, initial)
            stage.model = fit.train(
                trainer,
                split,
                features if options.featuresCols else features[0],
                epochs=options.epochs,
                initial=initial,
                until=None if split.validation is None else stop,
            )
        return stage

    def _checked_trainer(self) -> Trainer:
        return instance("trainer", self.trainer, Trainer, "st.Trainer(network, ...)")  # type: ignore[return-value]

    def _save_files(self, folder: Path) -> None:
        trainer = self._checked_trainer()
        spec = trainer.spec
        arguments = {name: getattr(spec, name) for name in spec.__dataclass_fields__}
        arguments = {name: given for name, given in arguments.items() if given is not None}
        arguments |= {"dtype": spec.dtype.name, "strategy": trainer.strategy}
        try:
            content, files = {"arguments": as_it_is(arguments, first_values=True)}, {}
            if aliases := ties.aliases(spec.network):
                content["ties"] = aliases
        except NotBuiltInError:
            content, files = {}, {_CODE: pickling.dumps(arguments)}
        Folder(f"file://{folder}").write("trainer", _FORMAT_VERSION, content, files)

    def _load_files(self, folder: Path, *, trust: bool) -> None:
        manifest = Folder(f"file://{folder}").manifest("trainer", _FORMAT_VERSION)
        if "arguments" in manifest:
            arguments = from_json(manifest["arguments"])
            ties.tie(arguments["network"], manifest.get("ties", {}))
            self.trainer = Trainer(**arguments)
        elif trust:
            self.trainer = Trainer(**pickle.loads(Folder(f"file://{folder}").read(manifest, _CODE)))
        else:
            raise StorageError(
                "This estimator holds its author's own code, and loading runs it. If you trust the "
                "source, set spark.sparktrain.trust to true."
            )


def _at_rate(optimizer: Optimizer | Mapping[str, Optimizer], rate: float) -> Any:
    if isinstance(optimizer, Mapping):
        return {name: _at_rate(one, rate) for name, one in optimizer.items()}
    if optimizer.is_foreign:
        raise ConfigurationError(
            "learningRate can't reach into a TorchOptimizer. Leave it unset, and give the rate in "
            "the optimizer's function."
        )
    changed = copy.copy(optimizer)
    changed.lr = number("learningRate", rate)
    return changed
