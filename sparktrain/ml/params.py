"""The estimators' Params. One that is None is chosen from the data."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters

from sparktrain.errors import ConfigurationError
from sparktrain.ml.options import Options
from sparktrain.model import Model

P = TypeVar("P", bound="NamedParams")
Accessor: TypeAlias = Callable[..., Any]


def _param(name: str, doc: str, convert: Callable[[Any], Any]) -> tuple[Param, Accessor, Accessor]:
    """Return a Param that may also be None, with its getter and its setter."""

    def getter(self: Params) -> Any:
        return self.getOrDefault(name)

    def setter(self: NamedParams, value: Any) -> Any:
        return self.setParams(**{name: value})

    return Param(Params._dummy(), name, doc, partial(_convert, convert)), getter, setter


def _convert(convert: Callable[[Any], Any], value: Any) -> Any:
    """Also take a `Path` for a string, and the columns of a pandas frame for a list."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return None if value is None else convert(value)


def _to_class_weight(value: Any) -> str | dict[Any, float]:
    """A stage's Params are saved as JSON, whose keys can't be dates or numpy's numbers."""
    if isinstance(value, Mapping):
        plain = (str, int, float, bool)
        return {x if type(x) in plain else str(x): float(weight) for x, weight in value.items()}
    if value != "balanced":
        raise TypeError(f"It must be 'balanced' or a dict from labels to weights, not {value!r}.")
    return "balanced"


def _to_initial(value: Any) -> Model | str:
    if isinstance(value, str):
        return value
    if not isinstance(model := getattr(value, "model", value), Model):
        raise TypeError(f"It must be a fitted stage, an st.Model or its path, not {value!r}.")
    return model


class NamedParams(Params):
    """It has what the setters of `_param` need."""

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


class FitParams(NamedParams):
    """What all of our estimators and their models have."""

    featuresCol, getFeaturesCol, setFeaturesCol = _param(
        "featuresCol",
        "a Vector or array column; used unless featuresCols is set",
        TypeConverters.toString,
    )
    featuresCols, getFeaturesCols, setFeaturesCols = _param(
        "featuresCols", "the feature columns", TypeConverters.toListString
    )
    labelCol, getLabelCol, setLabelCol = _param(
        "labelCol", "the label column", TypeConverters.toString
    )
    weightCol, getWeightCol, setWeightCol = _param(
        "weightCol", "a column of row weights", TypeConverters.toString
    )
    predictionCol, getPredictionCol, setPredictionCol = _param(
        "predictionCol", "the column of predictions", TypeConverters.toString
    )
    probabilityCol, getProbabilityCol, setProbabilityCol = _param(
        "probabilityCol",
        "a classifier's column of probabilities, or '' for none",
        TypeConverters.toString,
    )
    rawPredictionCol, getRawPredictionCol, setRawPredictionCol = _param(
        "rawPredictionCol",
        "a classifier's column of logits, or '' for none",
        TypeConverters.toString,
    )
    validationFraction, getValidationFraction, setValidationFraction = _param(
        "validationFraction",
        "the share of rows held out to stop early on; 0 for none",
        TypeConverters.toFloat,
    )
    validationIndicatorCol, getValidationIndicatorCol, setValidationIndicatorCol = _param(
        "validationIndicatorCol",
        "a boolean column that is true for held-out rows",
        TypeConverters.toString,
    )
    handleInvalid, getHandleInvalid, setHandleInvalid = _param(
        "handleInvalid",
        "for missing values: 'keep' learns them, 'skip' drops rows, 'error'",
        TypeConverters.toString,
    )
    epochs, getEpochs, setEpochs = _param(
        "epochs", "the most passes over the rows", TypeConverters.toInt
    )
    patience, getPatience, setPatience = _param(
        "patience", "validations without improvement before the fit stops", TypeConverters.toInt
    )
    batchSize, getBatchSize, setBatchSize = _param(
        "batchSize",
        "the rows (a ranker's groups) of one step, over all workers",
        TypeConverters.toInt,
    )
    learningRate, getLearningRate, setLearningRate = _param(
        "learningRate", "the optimizer's rate", TypeConverters.toFloat
    )
    numWorkers, getNumWorkers, setNumWorkers = _param(
        "numWorkers", "the workers", TypeConverters.toInt
    )
    strategy, getStrategy, setStrategy = _param(
        "strategy", "'auto', 'RingAllReduce' or 'DistBelief'", TypeConverters.toString
    )
    strategyOptions, getStrategyOptions, setStrategyOptions = _param(
        "strategyOptions", "the strategy's other arguments, such as {'local_steps': 32}", dict
    )
    checkpoint, getCheckpoint, setCheckpoint = _param(
        "checkpoint",
        "a path or URI to write checkpoints to, and to resume from",
        TypeConverters.toString,
    )
    initial, getInitial, setInitial = _param(
        "initial", "a fitted stage, an st.Model or a saved one's path, to go on from", _to_initial
    )
    seed, getSeed, setSeed = _param(
        "seed",
        "sets the first weights, the held-out rows, their order and dropout",
        TypeConverters.toInt,
    )
    verbose, getVerbose, setVerbose = _param(
        "verbose", "whether to show progress; true by default", TypeConverters.toBoolean
    )
    callbacks, getCallbacks, setCallbacks = _param(
        "callbacks", "as Trainer.fit takes them; they are not saved", list
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**{one.name: getattr(Options, one.name, None) for one in self.params})
        self._setDefault(
            predictionCol="prediction",
            probabilityCol="probability",
            rawPredictionCol="rawPrediction",
        )


class TableParams(FitParams):
    """What the estimators of raw tables add."""

    categoricalCols, getCategoricalCols, setCategoricalCols = _param(
        "categoricalCols", "numeric columns that are ids, not amounts", TypeConverters.toListString
    )
    textCols, getTextCols, setTextCols = _param(
        "textCols", "columns of free text", TypeConverters.toListString
    )
    timeCol, getTimeCol, setTimeCol = _param(
        "timeCol",
        "the rows' time; the latest are held out, and learned from at the end",
        TypeConverters.toString,
    )
    contributionsCol, getContributionsCol, setContributionsCol = _param(
        "contributionsCol",
        "a column that says why each row got its score; by default there is none",
        TypeConverters.toString,
    )
    metric, getMetric, setMetric = _param(
        "metric", "the held-out score to stop on; by default, the loss", TypeConverters.toString
    )
    members, getMembers, setMembers = _param(
        "members", "how many networks are trained and averaged", TypeConverters.toInt
    )
    maxCategories, getMaxCategories, setMaxCategories = _param(
        "maxCategories",
        "the most values of one column that get an embedding of their own",
        TypeConverters.toInt,
    )
    caseSensitive, getCaseSensitive, setCaseSensitive = _param(
        "caseSensitive",
        "whether case and outer spaces tell categories and labels apart",
        TypeConverters.toBoolean,
    )
    hiddenLayers, getHiddenLayers, setHiddenLayers = _param(
        "hiddenLayers", "the widths of the hidden layers", TypeConverters.toListInt
    )
    dropout, getDropout, setDropout = _param(
        "dropout", "the share of hidden values dropped in training", TypeConverters.toFloat
    )
    optimizer, getOptimizer, setOptimizer = _param(
        "optimizer", "the name of an optimizer in sparktrain.optim", TypeConverters.toString
    )
    optimizerOptions, getOptimizerOptions, setOptimizerOptions = _param(
        "optimizerOptions", "the optimizer's other arguments, such as {'weight_decay': 0.1}", dict
    )


class RegressionParams(TableParams):
    """What `NeuralRegressor` adds to those. The names are those of Spark's own regressors."""

    loss, getLoss, setLoss = _param(
        "loss",
        "'mse', 'mae', 'huber', 'quantile', 'poisson' or 'tweedie'",
        TypeConverters.toString,
    )
    quantiles, getQuantiles, setQuantiles = _param(
        "quantiles",
        "the rising levels of the loss 'quantile'; by default [0.1, 0.5, 0.9]",
        TypeConverters.toListFloat,
    )
    quantilesCol, getQuantilesCol, setQuantilesCol = _param(
        "quantilesCol", "the column of several quantiles, or '' for none", TypeConverters.toString
    )
    epsilon, getEpsilon, setEpsilon = _param(
        "epsilon",
        "the error from which the loss 'huber' is linear, in robust deviations of the label",
        TypeConverters.toFloat,
    )
    variancePower, getVariancePower, setVariancePower = _param(
        "variancePower", "the power of the loss 'tweedie', from 1 to 2", TypeConverters.toFloat
    )
    offsetCol, getOffsetCol, setOffsetCol = _param(
        "offsetCol",
        "for the losses 'poisson' and 'tweedie', a column with the logarithm of the exposure",
        TypeConverters.toString,
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(quantilesCol="quantiles")


class GroupParams(NamedParams):
    """What a ranker and its evaluator have in common."""

    groupCol, getGroupCol, setGroupCol = _param(
        "groupCol",
        "the column that names a row's group, such as its query",
        TypeConverters.toString,
    )
    k, getK, setK = _param("k", "the places that count for NDCG", TypeConverters.toInt)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(groupCol="group")


class RankingParams(GroupParams, TableParams):
    """Those of `NeuralRanker`."""


class NDCGParams(GroupParams):
    """Those of `NDCGEvaluator`."""

    labelCol, getLabelCol, setLabelCol = _param(
        "labelCol", "the column of relevances", TypeConverters.toString
    )
    predictionCol, getPredictionCol, setPredictionCol = _param(
        "predictionCol", "the column of scores", TypeConverters.toString
    )
    weightCol, getWeightCol, setWeightCol = _param(
        "weightCol", "a column of the groups' weights", TypeConverters.toString
    )


class ClassParams(TableParams):
    """What `NeuralClassifier` adds to those."""

    classWeight, getClassWeight, setClassWeight = _param(
        "classWeight", "'balanced', or a dict from labels to their rows' weights", _to_class_weight
    )
    thresholds, getThresholds, setThresholds = _param(
        "thresholds",
        "one for each class; the greatest probability over its threshold is predicted",
        TypeConverters.toListFloat,
    )
