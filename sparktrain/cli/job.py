"""What a command is asked to do: a TOML job file, with flags laid over it."""

# ruff: noqa: RUF009 (`flag` makes a field)
from __future__ import annotations

import codecs
import difflib
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from sparktrain._util.checks import number, one_of, whole
from sparktrain.errors import ConfigurationError
from sparktrain.files.options import FORMATS, TableOptions, flag
from sparktrain.storage.locations import has_scheme
from sparktrain.tabular.columns.labels import OBJECTIVES

_ONLY_FLAGS = {
    "config",
    "model",
    "method",
    "contributions",
    "trust",
    "json",
    "verbose",
    "beside_job",
}
_PATHS = "data", "out", "checkpoint", "initial", "tensorboard"
_OF_REGRESSION = "loss", "quantiles", "epsilon", "variance_power", "offset"
_CHOICES = {
    "task": ("classification", "regression"),
    "loss": tuple(OBJECTIVES),
    "format": FORMATS,
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy"),
}
_NETWORK_PARAMS = {
    "hidden_layers": "hiddenLayers",
    "dropout": "dropout",
    "max_categories": "maxCategories",
    "members": "members",
}
_KIND_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True, kw_only=True)
class JobConfig(TableOptions):
    """All that a command is told. Empty and zero mean "not given"."""

    model: str = flag("", "A saved model's folder.")
    out: str = flag("", "Where to write. For predictions, a name like x.parquet sets the format.")
    overwrite: bool = flag(False, "Replace our earlier output at --out.")
    config: str = flag("", "A TOML job file. Flags override it.")
    master: str = flag("", "Spark's master, or sc://host for Spark Connect.")
    case_sensitive: bool = flag(False, "Keep Aa and aa apart.")
    class_weight: Any = flag("", "balanced, or by label: yes=5,no=1.")
    loss: str = flag("", f"For an amount: {', '.join(OBJECTIVES)}.")
    quantiles: list[float] = flag([], "For --loss quantile. By default 0.1,0.5,0.9.")
    epsilon: float = flag(0.0, "For --loss huber: where it turns linear, in deviations.")
    variance_power: float = flag(0.0, "For --loss tweedie: from 1 to 2.")
    k: int = flag(0, "With --group, the places that count for NDCG. By default 10.")
    metric: str = flag("", "What picks the best epoch: roc_auc, mae, ...")
    thresholds: list[float] = flag([], "One for each class, in order: 0.8,0.2.")
    validation_fraction: float = flag(-1.0, "The share held out.")
    epochs: int = flag(0, "The most passes over the rows.")
    batch_size: int = flag(0, "The rows of one step.")
    workers: int = flag(0, "By default, by the data and the cluster.")
    seed: int = flag(0, "The same seed gives the same model.")
    checkpoint: str = flag("", "A folder to checkpoint to and resume from.")
    initial: str = flag("", "A saved model to go on from.")
    tensorboard: str = flag("", "A folder for TensorBoard's curves.")
    contributions: bool = flag(False, "Add each column's share of each row's score.")
    method: str = flag("", "A part of the network, such as one tower.")
    trust: bool = flag(False, "Run the code that the model's author saved in it.")
    json: bool = flag(False, "Print one JSON object on standard output.")
    verbose: bool = flag(False, "Show Spark's log and ours, and stack traces.")
    patience: int = 0
    network: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    strategy: dict[str, Any] = field(default_factory=dict)
    spark: dict[str, Any] = field(default_factory=dict)
    beside_job: frozenset[str] = frozenset()  # the paths that the job file gave relative to itself

    @classmethod
    def of(cls, config: Path | str | None = None, **flags: Any) -> JobConfig:
        values = _read(Path(config)) if config else {}
        _check_keys(values, KINDS.keys() - _ONLY_FLAGS, str(config))
        beside_job = _anchor_paths(values, Path(config).parent) if config else set()
        for name, value in flags.items():
            if value is not None and value is not False:
                beside_job.discard(name)
                listed = KINDS[name] is list
                values[name] = [one.strip() for one in value.split(",")] if listed else value
        for name, value in values.items():
            if KINDS[name] not in (Any, type(value)) and (type(value), KINDS[name]) != (int, float):
                kind = _KIND_NAMES[KINDS[name]]
                raise ConfigurationError(f"{name} must be {kind}, not {value!r}.")
            values[name] = _normalize(name, value)
        _check_keys(values.get("network", {}), _NETWORK_PARAMS, f"[network] of {config}")
        if not isinstance(layers := values.get("network", {}).get("hidden_layers", []), list):
            raise ConfigurationError(f"hidden_layers must be a list such as [64], not {layers!r}.")
        job = cls(**values, beside_job=frozenset(beside_job))
        if job.group and job.task:
            raise ConfigurationError("--group makes a ranker, so leave out --task.")
        if (told := job.objective_flags) and job.task == "classification":
            raise ConfigurationError(f"{told[0]} is for amounts. Leave it out, or else --task.")
        # A ranker's relevance is read as an amount is.
        return replace(job, task="regression") if told or job.group else job

    @property
    def objective_flags(self) -> list[str]:
        """Those of a regressor's objective that were given."""
        return [f"--{name.replace('_', '-')}" for name in _OF_REGRESSION if getattr(self, name)]

    def require(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name):
                way = "the data's path" if name == "data" else f"--{name}"
                raise ConfigurationError(f"Give {way}, or `{name}` in a job file.")

    def own_folders(self) -> list[str]:
        named = self.out, self.model, self.initial, self.checkpoint, self.tensorboard
        return list(filter(None, named))

    def settings(self) -> dict[str, str]:
        """`[spark]`, where TOML has made tables of any dotted names that weren't quoted."""
        found, tables = {}, [("", self.spark)]
        for prefix, table in tables:
            for key, value in table.items():
                if isinstance(value, dict):
                    tables.append((f"{prefix}{key}.", value))
                else:
                    text = str(value).lower() if isinstance(value, bool) else str(value)
                    found["spark." + f"{prefix}{key}".removeprefix("spark.")] = text
        return found

    def params(self) -> dict[str, Any]:
        """The estimator's Params."""
        given: dict[str, Any] = {
            "epochs": self.epochs,
            "patience": self.patience,
            "batchSize": self.batch_size,
            "numWorkers": self.workers,
            "seed": self.seed,
            "checkpoint": self.checkpoint,
            "classWeight": self.class_weight,
            "loss": self.loss,
            "quantiles": self.quantiles,
            "epsilon": self.epsilon,
            "variancePower": self.variance_power,
            "k": self.k,
            "metric": self.metric,
            "thresholds": self.thresholds,
        }
        for section in ("optimizer", "strategy"):
            options = dict(getattr(self, section))
            given |= {section: str(options.pop("name", "")), f"{section}Options": options}
        params = {name: value for name, value in given.items() if value}
        params |= {_NETWORK_PARAMS[key]: value for key, value in self.network.items()}
        if self.case_sensitive or not self.initial:  # or else it is the initial model's
            params["caseSensitive"] = self.case_sensitive
        if self.validation_fraction >= 0:
            params["validationFraction"] = self.validation_fraction
        return params


KINDS = {name: get_origin(hint) or hint for name, hint in get_type_hints(JobConfig).items()}


def _normalize(name: str, value: Any) -> Any:
    """Check a value of the right type, and put it in the one form that the commands take."""
    if name in _CHOICES:
        return one_of(name, value.lower(), _CHOICES[name])
    if name in _READERS:
        return _READERS[name](value)
    if name in ("epochs", "patience", "batch_size", "workers"):
        whole(name, value)
    if name == "validation_fraction":
        number(name, value, below=1)
    if name in ("epsilon", "variance_power") and not value:  # which would mean "not given"
        raise ConfigurationError(f"{name} must be above 0.")
    return list(map(str, value)) if isinstance(value, list) else value


def _class_weight(given: Any) -> str | dict[str, float]:
    if isinstance(given, str) and given.strip().lower() == "balanced":
        return "balanced"
    if isinstance(given, str) and all("=" in pair for pair in given.split(",")):
        pairs = (pair.rpartition("=") for pair in given.split(","))
        given = {label.strip(): weight for label, _, weight in pairs}
    if not isinstance(given, dict):
        raise ConfigurationError(
            f"class_weight must be balanced, or weights such as yes=5,no=1, not {given!r}."
        )
    return {label: _amount(f"The weight of {label!r}", x) for label, x in given.items()}


def _amount(name: str, given: Any) -> float:
    try:
        return number(name, float(given))
    except (TypeError, ValueError):
        raise ConfigurationError(f"{name} must be a number from 0 up, not {given!r}.") from None


def _encoding(given: str) -> str:
    try:
        "".encode(given)  # which, unlike the lookup, refuses such as base64
    except LookupError:
        raise ConfigurationError(f"--encoding {given} is unknown. Try windows-1252.") from None
    name = codecs.lookup(given).name.removesuffix("-sig")
    return name.replace("-le", "le").replace("-be", "be")  # as Java knows them too


def _delimiter(given: str) -> str:
    if len(character := given.replace("\\t", "\t")) != 1 or character in '"\r\n':
        raise ConfigurationError(f"--delimiter must be one character, or \\t, not {given!r}.")
    return character


_READERS: dict[str, Callable[[Any], Any]] = {
    "class_weight": _class_weight,
    "delimiter": _delimiter,
    "encoding": _encoding,
    "missing": lambda words: [str(word).strip().lower() for word in words],
    "quantiles": lambda given: [_amount("Each of quantiles", one) for one in given],
    "thresholds": lambda given: [_amount("Each of thresholds", one) for one in given],
}


def _read(config: Path) -> dict[str, Any]:
    # The doctor's tasks import this module, and executors may lack tomli.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        values: dict[str, Any] = tomllib.loads(config.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"Could not read the job file {config}: {error}") from None
    return values


def _anchor_paths(values: dict[str, Any], folder: Path) -> set[str]:
    """Make a job file's paths absolute, and name those that were not."""
    relative = set()
    for name in _PATHS:
        path = values.get(name)
        is_table = name == "data" and values.get("format") == "table"
        if isinstance(path, str) and not has_scheme(path) and not is_table:
            values[name] = str((folder / Path(path).expanduser()).resolve())
            relative |= set() if Path(path).is_absolute() else {name}
    return relative


def _check_keys(given: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in given.keys() - known:
        nearest = difflib.get_close_matches(key.lower(), list(known), 1, 0)[0]
        raise ConfigurationError(f"{where} has the unknown key {key!r}. Did you mean {nearest!r}?")
