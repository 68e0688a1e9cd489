"""What an estimator is asked to do, as plain data that needs no pyspark."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparktrain import optim
from sparktrain._util.checks import number, one_of, optional_whole, whole
from sparktrain.errors import ConfigurationError
from sparktrain.model import Model
from sparktrain.tabular.columns.labels import HuberLabel, TweedieLabel
from sparktrain.tabular.defaults import Defaults

# Fits that differ only in these options train on the same encoded rows.
_TRAINING_OPTIONS = {
    *("epochs", "patience", "batchSize", "learningRate", "optimizer", "optimizerOptions"),
    *("members", "hiddenLayers", "dropout", "classWeight"),
    *("numWorkers", "strategy", "strategyOptions"),
    *("checkpoint", "callbacks", "verbose", "given", "trial"),
}
_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The Params that shape a fit, under their own names. `params.py` says what each means.

    Attributes:
        given: The names of those that the user has set, to something other than None.
        trial: In a tuner's fit, all that sets it apart. Its checkpoints' folder is named after it.
    """

    featuresCol: str = "features"
    featuresCols: Sequence[str] | None = None
    categoricalCols: Sequence[str] | None = None
    textCols: Sequence[str] | None = None
    labelCol: str = "label"
    weightCol: str | None = None
    handleInvalid: str = "keep"
    maxCategories: int = 50_000
    caseSensitive: bool = True
    validationFraction: float | None = None
    validationIndicatorCol: str | None = None
    timeCol: str | None = None
    loss: str = "mse"
    quantiles: Sequence[float] | None = None
    epsilon: float = HuberLabel.epsilon
    variancePower: float = TweedieLabel.power
    offsetCol: str | None = None
    groupCol: str | None = None
    k: int = 10
    metric: str | None = None
    thresholds: Sequence[float] | None = None
    classWeight: str | Mapping[Any, float] | None = None
    members: int | None = None
    hiddenLayers: Sequence[int] | None = None
    dropout: float | None = None
    optimizer: str = Defaults.optimizer
    optimizerOptions: Mapping[str, Any] | None = None
    learningRate: float | None = None
    epochs: int | None = None
    patience: int = Defaults.patience
    batchSize: int | None = None
    numWorkers: int | None = None
    strategy: str = "auto"
    strategyOptions: Mapping[str, Any] | None = None
    checkpoint: str | None = None
    initial: Model | str | None = None
    seed: int = 0
    verbose: bool | None = None
    callbacks: Sequence[Any] | None = None

    given: frozenset[str] = frozenset()
    trial: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, **params: Any) -> Options:
        return cls().set(**{name: value for name, value in params.items() if value is not None})

    def set(self, **params: Any) -> Options:
        trial = self.trial and {**self.trial, **params}
        return replace(self, **params, given=self.given | params.keys(), trial=trial)

    def check(self) -> None:
        one_of("handleInvalid", self.handleInvalid, ("keep", "skip", "error"))
        for name in ("epochs", "batchSize", "numWorkers", "patience", "members"):
            optional_whole(name, getattr(self, name))
        whole("seed", self.seed, 0)
        whole("k", self.k)
        whole("maxCategories", self.maxCategories)
        number("validationFraction", self.validationFraction or 0, below=1)
        number("dropout", self.dropout or 0, below=1)
        for width in self.hiddenLayers or ():
            whole("Each of hiddenLayers", width)

    def given_or(self, name: str, default: Any) -> Any:
        return getattr(self, name) if name in self.given else default

    def optimizer_kind(self, defaults: Defaults) -> type:
        name = self.given_or("optimizer", defaults.optimizer)
        return _OPTIMIZERS[one_of("optimizer", name.lower(), _OPTIMIZERS)]

    def rows_key(self) -> Hashable:
        """It is equal for options that encode and split the rows alike, given the members."""
        shaping = {name: x for name, x in vars(self).items() if name not in _TRAINING_OPTIONS}
        initial = id(self.initial) if isinstance(self.initial, Model) else self.initial
        return repr(shaping | {"initial": initial})


def build(kind: type, options: Mapping[str, Any]) -> Any:
    """Return `kind(**options)`, and suggest a name for an unknown option."""
    known = option_names(kind)
    for name in options.keys() - known:
        nearest = difflib.get_close_matches(name, known, 1, 0)[0]
        raise ConfigurationError(
            f"{kind.__name__} has no option {name!r}. Did you mean {nearest!r}?"
        )
    return kind(**options)


def option_names(kind: type) -> set[str]:
    return set(list(inspect.signature(kind.__init__).parameters)[1:])  # type: ignore[misc]
