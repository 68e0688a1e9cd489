"""The estimators' Params. One that is None is chosen from the data."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters

from sparktrain.errors import ConfigurationError
from sparktrain.model import Model
from sparktrain.tabular.defaults import Defaults

P = TypeVar("P", bound="FitParams")


def _param(name: str, doc: str, convert: Callable[[Any], Any]) -> Param:
    return Param(
        Params._dummy(), name, doc, lambda value: None if value is None else convert(value)
    )


def _to_class_weight(value: Any) -> str | dict[Any, float]:
    """A stage's Params are saved as JSON, whose keys can't be dates or numpy's numbers."""
    if isinstance(value, Mapping):
        plain = (str, int, float, bool)
        return {x if type(x) in plain else str(x): float(weight) for x, weight in value.items()}
    if value != "balanced":
        raise TypeError(f"It must be 'balanced' or a dict from labels to weights, not {value!r}.")
    return "balanced"


def _to_initial(value: Any) -> Model | str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if not isinstance(model := getattr(value, "model", value), Model):
        raise TypeError(f"It must be a fitted stage, an st.Model or its path, not {value!r}.")
    return model


def _accessors(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def getter(self: Params) -> Any:
        return self.getOrDefault(name)

    def setter(self: FitParams, value: Any) -> Any:
        return self.setParams(**{name: value})

    return getter, setter


class FitParams(Params):
    """What all of our estimators and their models have."""

    featuresCol = _param(
        "featuresCol",
        "a Vector or array column; used unless featuresCols is set",
        TypeConverters.toString,
    )
    getFeaturesCol, setFeaturesCol = _accessors("featuresCol")

    featuresCols = _param("featuresCols", "the feature columns", TypeConverters.toListString)
    getFeaturesCols, setFeaturesCols = _accessors("featuresCols")

    labelCol = _param("labelCol", "the label column", TypeConverters.toString)
    getLabelCol, setLabelCol = _accessors("labelCol")

    weightCol = _param("weightCol", "a column of row weights", TypeConverters.toString)
    getWeightCol, setWeightCol = _accessors("weightCol")

    predictionCol = _param("predictionCol", "the column of predictions", TypeConverters.toString)
    getPredictionCol, setPredictionCol = _accessors("predictionCol")

    probabilityCol = _param(
        "probabilityCol",
        "a classifier's column of probabilities, or '' for none",
        TypeConverters.toString,
    )
    getProbabilityCol, setProbabilityCol = _accessors("probabilityCol")

    rawPredictionCol = _param(
        "rawPredictionCol",
        "a classifier's column of logits, or '' for none",
        TypeConverters.toString,
    )
    getRawPredictionCol, setRawPredictionCol = _accessors("rawPredictionCol")

    validationFraction = _param(
        "validationFraction",
        "the share of rows held out to stop early on; 0 for none",
        TypeConverters.toFloat,
    )
    getValidationFraction, setValidationFraction = _accessors("validationFraction")

    validationIndicatorCol = _param(
        "validationIndicatorCol",
        "a boolean column that is true for held-out rows",
        TypeConverters.toString,
    )
    getValidationIndicatorCol, setValidationIndicatorCol = _accessors("validationIndicatorCol")

    handleInvalid = _param(
        "handleInvalid",
        "for missing values: 'keep' learns them, 'skip' drops rows, 'error'",
        TypeConverters.toString,
    )
    getHandleInvalid, setHandleInvalid = _accessors("handleInvalid")

    epochs = _param("epochs", "the most passes over the rows", TypeConverters.toInt)
    getEpochs, setEpochs = _accessors("epochs")

    patience = _param(
        "patience", "validations without improvement before the fit stops", TypeConverters.toInt
    )
    getPatience, setPatience = _accessors("patience")

    batchSize = _param("batchSize", "the rows of one step, over all workers", TypeConverters.toInt)
    getBatchSize, setBatchSize = _accessors("batchSize")

    learningRate = _param("learningRate", "the optimizer's rate", TypeConverters.toFloat)
    getLearningRate, setLearningRate = _accessors("learningRate")

    numWorkers = _param("numWorkers", "the workers", TypeConverters.toInt)
    getNumWorkers, setNumWorkers = _accessors("numWorkers")

    strategy = _param(
        "strategy", "'auto', 'RingAllReduce' or 'DistBelief'", TypeConverters.toString
    )
    getStrategy, setStrategy = _accessors("strategy")

    strategyOptions = _param(
        "strategyOptions", "the strategy's other arguments, such as {'local_steps': 32}", dict
    )
    getStrategyOptions, setStrategyOptions = _accessors("strategyOptions")

    checkpoint = _param(
        "checkpoint",
        "a path or URI to write checkpoints to, and to resume from",
        TypeConverters.toString,
    )
    getCheckpoint, setCheckpoint = _accessors("checkpoint")

    initial = _param(
        "initial", "a fitted stage, an st.Model or a saved one's path, to go on from", _to_initial
    )
    getInitial, setInitial = _accessors("initial")

    seed = _param(
        "seed",
        "sets the first weights, the held-out rows, their order and dropout",
        TypeConverters.toInt,
    )
    getSeed, setSeed = _accessors("seed")

    verbose = _param(
        "verbose", "whether to show progress; true by default", TypeConverters.toBoolean
    )
    getVerbose, setVerbose = _accessors("verbose")

    callbacks = _param("callbacks", "as Trainer.fit takes them; they are not saved", list)
    getCallbacks, setCallbacks = _accessors("callbacks")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**dict.fromkeys(param.name for param in self.params))
        self._setDefault(
            featuresCol="features",
            labelCol="label",
            predictionCol="prediction",
            probabilityCol="probability",
            rawPredictionCol="rawPrediction",
            handleInvalid="keep",
            strategy="auto",
            seed=0,
            verbose=None,
        )

    def setParams(self: P, **params: Any) -> P:
        """Set Params by name."""
        for name, value in params.items():
            if not self.hasParam(name):
                nearest = difflib.get_close_matches(name, [one.name for one in self.params], 1, 0)
                raise ConfigurationError(f"{name} is not a Param. Did you mean {nearest[0]}?")
            try:
                self._set(**{name: value})
            except TypeError as error:
                raise ConfigurationError(str(error)) from None
        return self


class TableParams(FitParams):
    """What `NeuralClassifier` and `NeuralRegressor` add."""

    categoricalCols = _param(
        "categoricalCols", "numeric columns that are ids, not amounts", TypeConverters.toListString
    )
    getCategoricalCols, setCategoricalCols = _accessors("categoricalCols")

    textCols = _param("textCols", "columns of free text", TypeConverters.toListString)
    getTextCols, setTextCols = _accessors("textCols")

    metric = _param(
        "metric", "the held-out score to stop on; by default, the loss", TypeConverters.toString
    )
    getMetric, setMetric = _accessors("metric")

    members = _param("members", "how many networks are trained and averaged", TypeConverters.toInt)
    getMembers, setMembers = _accessors("members")

    maxCategories = _param(
        "maxCategories",
        "the most values of one column that get an embedding of their own",
        TypeConverters.toInt,
    )
    getMaxCategories, setMaxCategories = _accessors("maxCategories")

    caseSensitive = _param(
        "caseSensitive",
        "whether case and outer spaces tell categories and labels apart",
        TypeConverters.toBoolean,
    )
    getCaseSensitive, setCaseSensitive = _accessors("caseSensitive")

    hiddenLayers = _param(
        "hiddenLayers", "the widths of the hidden layers", TypeConverters.toListInt
    )
    getHiddenLayers, setHiddenLayers = _accessors("hiddenLayers")

    dropout = _param(
        "dropout", "the share of hidden values dropped in training", TypeConverters.toFloat
    )
    getDropout, setDropout = _accessors("dropout")

    optimizer = _param(
        "optimizer", "the name of an optimizer in sparktrain.optim", TypeConverters.toString
    )
    getOptimizer, setOptimizer = _accessors("optimizer")

    optimizerOptions = _param(
        "optimizerOptions", "the optimizer's other arguments, such as {'weight_decay': 0.1}", dict
    )
    getOptimizerOptions, setOptimizerOptions = _accessors("optimizerOptions")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            maxCategories=50_000,
            caseSensitive=True,
            hiddenLayers=list(Defaults.hidden),
            patience=Defaults.patience,
            optimizer=Defaults.optimizer,
        )


class ClassParams(TableParams):
    """What `NeuralClassifier` adds to those."""

    classWeight = _param(
        "classWeight", "'balanced', or a dict from labels to their rows' weights", _to_class_weight
    )
    getClassWeight, setClassWeight = _accessors("classWeight")

    thresholds = _param(
        "thresholds",
        "one for each class; the greatest probability over its threshold is predicted",
        TypeConverters.toListFloat,
    )
    getThresholds, setThresholds = _accessors("thresholds")
