"""What the estimators share: from Params to a `Trainer`'s fit, and from its model to columns."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pyspark.ml import Estimator
from pyspark.ml import Model as SparkModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, one_of, optional_whole, whole
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml import trials
from sparktrain.ml.params import TableParams
from sparktrain.ml.persistence import Persistent
from sparktrain.ml.summary import Summary
from sparktrain.ml.trials import EstimatorRun, active_run_id
from sparktrain.model import Model, load
from sparktrain.pyfunc import MLflow
from sparktrain.report.history import measured
from sparktrain.report.notebook import in_notebook
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.dataframes import fields_named, quoted, resolve
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.storage.checkpoints import stored_fingerprint
from sparktrain.storage.locations import Location
from sparktrain.strategies.base import Strategy
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.distbelief.strategy import DistBelief
from sparktrain.strategies.ring.strategy import RingAllReduce
from sparktrain.strategies.workers import default_workers
from sparktrain.tabular.defaults import BATCH_ROWS_PER_WORKER, Defaults, FirstDefaults
from sparktrain.tabular.predictions import with_predictions
from sparktrain.tabular.roles import KeyedRows, complete_rows, keyed_rows
from sparktrain.trainer import Trainer

_STRATEGIES = {"ringallreduce": RingAllReduce, "ring": RingAllReduce, "distbelief": DistBelief}


class Split(NamedTuple):
    """The rows to train on, and those to stop early on."""

    train: DataFrame
    validation: DataFrame | None


class BaseEstimator(Estimator, Persistent):
    """What the Spark ML estimators share: finding their columns, and running the fit."""

    _has_own_folder = False
    _tuner_run: str | None = None  # MLflow's active run belongs to a thread

    def copy(self, extra: Any = None) -> Any:
        other = super().copy(extra)
        other._has_own_folder = self._has_own_folder or self.checkpoint in (extra or {})
        if trials.is_being_handed_out():
            other._tuner_run = active_run_id(self.getCallbacks() or ())
        return other

    def _fit(self, dataset: DataFrame) -> Any:
        return self._fit_by(self._recipe(), dataset)

    def _recipe(self) -> type[Defaults]:
        """A fit that began with checkpoints of format 1 goes on with the defaults of that time."""
        stored = stored_fingerprint(folder) if (folder := self.getCheckpoint()) else None
        if stored and stored.first_format == 2 and isinstance(self, TableParams):
            # Format 2 doesn't say how its fit began, but only later networks have gates.
            return Defaults if "Gates" in stored.outline["network"] else FirstDefaults
        return FirstDefaults if stored and stored.first_format == 1 else Defaults

    def _fit_by(self, recipe: type[Defaults], dataset: DataFrame) -> BaseModel:
        raise NotImplementedError

    def _initial_model(self, dataset: DataFrame) -> Model | None:
        if isinstance(given := self.getInitial(), str):
            return load(given, trust=Cluster.of(dataset).settings.trust)
        return given

    def _features(self, dataset: DataFrame, more: Sequence[str] = ()) -> list[StructField]:
        names = self.getFeaturesCols() or [self.getFeaturesCol()]
        if more and not self.getFeaturesCols() and not self.isSet("featuresCol"):
            names = [name for name in dataset.columns if name.lower() == names[0].lower()]
        fields = {field.name: field for field in fields_named(dataset, [*names, *more])}
        if (label := resolve(dataset, self.getLabelCol())) in fields:
            raise ConfigurationError(f"The label {label!r} is among the features. Leave it out.")
        return list(fields.values())

    @contextlib.contextmanager
    def _rows(
        self, dataset: DataFrame, features: Sequence[str], recipe: type[Defaults]
    ) -> Iterator[KeyedRows]:
        cluster = Cluster.of(dataset)
        self._check_params(cluster)
        optional = self.getLabelCol(), self.getWeightCol(), self.getValidationIndicatorCol()
        names = list(dict.fromkeys([*features, *(resolve(dataset, x) for x in optional if x)]))
        frame = dataset.select(*map(quoted, names))
        if self.getHandleInvalid() == "skip":
            frame = complete_rows(frame, names)
        numbers_copies = not recipe.keeps_copies_together
        keyed = keyed_rows(
            cluster, frame, len(features), self.getSeed(), numbers_copies=numbers_copies
        )
        with supervised(cluster), keyed as rows:
            yield rows

    def _check_params(self, cluster: Cluster) -> None:
        one_of("handleInvalid", self.getHandleInvalid(), ("keep", "skip", "error"))
        for name in ("epochs", "batchSize", "numWorkers", "patience"):
            optional_whole(name, self.getOrDefault(name))
        whole("seed", self.getSeed(), 0)
        number("validationFraction", self.getValidationFraction() or 0, below=1)
        self._strategy(cluster, 1)

    def _batch_size(self, rows: KeyedRows) -> int:
        return self.getBatchSize() or Defaults(rows.count).batch_size()

    def _strategy(self, cluster: Cluster, batch_size: int) -> Strategy:
        name = one_of("strategy", self.getStrategy().lower(), ("auto", *_STRATEGIES))
        options = self.getStrategyOptions() or {}
        kind = _STRATEGIES.get(name) or type(choose_strategy(cluster)[0])
        # Under dynamic allocation, programs count on "auto" to take DistBelief's options.
        own_options = _option_names(DistBelief) - _option_names(RingAllReduce)
        drops_ranks = options.get("stragglers") and options.get("replicas", 1) == 1
        needs_dist_belief = drops_ranks or own_options & options.keys()
        if name == "auto" and cluster.allocates_dynamically and needs_dist_belief:
            kind = DistBelief
        workers = self.getNumWorkers() or default_workers(
            cluster.platform,
            cluster.offered_slots(),
            batch_size,
            batch_rows_per_worker=BATCH_ROWS_PER_WORKER,
        )
        return built(kind, {"workers": workers} | options)

    def _has_given_split(self) -> bool:
        return bool(self.getValidationIndicatorCol()) or self.getValidationFraction() is not None

    def _split(self, frame: DataFrame, draw: Column, fraction: float) -> Split:
        """`fraction` holds unless a Param says otherwise."""
        given = self.getValidationFraction()
        if indicator := self.getValidationIndicatorCol():
            if frame.schema[name := resolve(frame, indicator)].dataType.typeName() != "boolean":
                raise DataError(f"Column {name!r} must be a boolean, true for held-out rows.")
            held_out = F.coalesce(F.col(quoted(name)), F.lit(False))
        elif (fraction := fraction if given is None else given) == 0:
            return Split(frame, None)
        else:
            held_out = draw < fraction
        return Split(frame.where(~held_out), frame.where(held_out))

    def _train(self, trainer: Trainer, rows: KeyedRows, split: Split, **options: Any) -> Model:
        weight = self.getWeightCol()
        with self._checkpoint_folder(rows) as checkpoint:
            return trainer.fit(
                split.train,
                label=resolve(split.train, self.getLabelCol()),
                weight=resolve(split.train, weight) if weight else None,
                batch_size=self._batch_size(rows),
                validation=split.validation,
                checkpoint=checkpoint,
                callbacks=self._callbacks(),
                verbose=self._shows_progress(),
                **options,
            )

    def _callbacks(self) -> list[Any]:
        """MLflow hears of the Params too, and of the scores of the weights that are kept."""
        left_out = "callbacks", "verbose", "initial"
        values = {param.name: x for param, x in self.extractParamMap().items() if x is not None}
        params = {name: x for name, x in values.items() if name not in left_out}
        params["estimator"] = type(self).__name__
        return [
            EstimatorRun(
                one, params, _kept_scores, is_trial=trials.is_trial(), parent=self._tuner_run
            )
            if isinstance(one, MLflow)
            else one
            for one in self.getCallbacks() or ()
        ]

    def _checkpoint_folder(self, rows: KeyedRows) -> contextlib.AbstractContextManager[str | None]:
        folder = self.getCheckpoint()
        if not folder or self._has_own_folder or not trials.is_trial():
            return contextlib.nullcontext(folder)
        settings = {param.name: value for param, value in self.extractParamMap().items()}
        del settings["verbose"], settings["callbacks"], settings["checkpoint"]
        if isinstance(initial := settings["initial"], Model):
            settings["initial"] = [zlib.crc32(x.tobytes()) for x in initial.weights.values()]
        return trials.trial_folder(folder, settings | {"rows": rows.fingerprint})

    def _shows_progress(self) -> bool:
        """Spark's tuners fit on other threads, whose charts or bars would fill a screen."""
        if (verbose := self.getVerbose()) is not None:
            return bool(verbose)
        by_hand = threading.current_thread() is threading.main_thread()
        return by_hand or not (in_notebook() or sys.stderr.isatty())

    def _holding(self, fitted: BaseModel, model: Model) -> Any:
        fitted.model = model
        fitted._resetUid(self.uid)
        self._copyValues(fitted)
        fitted.clear(fitted.callbacks)
        fitted.clear(fitted.initial)  # or each day's model would hold all before it
        return fitted


class BaseModel(SparkModel, Persistent):
    """What the fitted Spark ML stages share. Each wraps a `Model`."""

    model: Model
    """The same model without Spark ML, as `st.load` would open it."""

    @property
    def history(self) -> Any:
        return self.model.history

    @property
    def summary(self) -> Summary:
        """Each column's role, the curves, and the score beside a constant baseline."""
        return Summary(self.model)

    def predict(self, x: Any) -> Array:
        """`Model.predict`: records, columns, a pandas frame or an Arrow table, with no Spark."""
        return self.model.predict(x)

    def to_onnx(self, path: Location, **options: Any) -> None:
        """`Model.to_onnx`."""
        self.model.to_onnx(path, **options)

    def _repr_html_(self) -> str:
        return self.summary._repr_html_()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        model, encoding = self.model, self.model.fitted.columns.encoding
        if self.isSet("featuresCol") and not self.getFeaturesCols():
            encoding = encoding.reading(self.getFeaturesCol())
        if self.getHandleInvalid() == "skip":
            dataset = complete_rows(dataset, encoding.columns)
        names = self.getPredictionCol(), self.getProbabilityCol(), self.getRawPredictionCol()
        return with_predictions(
            dataset,
            model.fitted.predictor,
            encoding,
            *names,
            logits=self._has_logits(),
            squashed_by=model.fitted.squashed_by(None),
            classes=None if model.fitted.table else model.classes,
        )

    def _has_logits(self) -> bool:
        return False

    def _save_files(self, folder: Any) -> None:
        self.model.save(f"file://{folder}")  # the scheme says that the driver's own disk is meant

    def _load_files(self, folder: Any, *, trust: bool) -> None:
        self.model = load(f"file://{folder}", trust=trust)


def _kept_scores(model: Model) -> dict[str, float]:
    return {f"best_{name}": value for name, value in measured(Summary(model).entry).items()}


def built(kind: type, options: Mapping[str, Any]) -> Any:
    """`kind(**options)`, with a suggestion for an unknown option."""
    known = _option_names(kind)
    for name in options.keys() - known:
        nearest = difflib.get_close_matches(name, known, 1, 0)[0]
        raise ConfigurationError(
            f"{kind.__name__} has no option {name!r}. Did you mean {nearest!r}?"
        )
    return kind(**options)


def _option_names(kind: type) -> set[str]:
    return set(list(inspect.signature(kind.__init__).parameters)[1:])  # type: ignore[misc]
