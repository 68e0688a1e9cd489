"""The fitted model, and its folder."""

from __future__ import annotations

import copy
import pickle
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain._util import html
from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain._util.forks import delaying_forks
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Columns, Encoding, Features, Label, RawEncoding, by_name
from sparktrain.data.in_memory import as_records, by_columns, column_names
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.inference import dataframes as inference
from sparktrain.inference.predictor import Predictor, inputs_of
from sparktrain.nn import Module
from sparktrain.objective.objective import Objective, Traits
from sparktrain.objective.outputs import as_logits, selected_output
from sparktrain.pytorch.module import TorchModule
from sparktrain.report.history import History, charts, describe
from sparktrain.report.timeline import Timeline
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.frames.dataframes import collations_of, has_column
from sparktrain.runtime.spark.frames.summaries import is_spark
from sparktrain.runtime.vocabularies import Vocabulary, require_own, taken_apart
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import Location
from sparktrain.storage.lock import in_turn
from sparktrain.storage.model_format import CODE, StoredModel, read_model, write_model
from sparktrain.tabular import evaluation, importances
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.objectives import as_predicted, checked_thresholds
from sparktrain.tabular.predictions import centered, softmax, with_predictions
from sparktrain.tabular.records import RecordScorer

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_AS_FITTED: Any = object()
_NOT_LOADED = "Its network is not loaded: that needs trust=True."


class Model:
    """A fitted network. `Trainer.fit` and `st.load` make one.

    Attributes:
        weights: Each parameter and buffer, by name. The arrays are read-only.
        history: What happened in each epoch.
        timeline: Where the fit's time went.
    """

    # A model that was pickled in the time of format 1 has none of these.
    _for_records: RecordScorer | None = None
    _traits: Traits | None = None
    _rows_at_once: int | None = None

    def __init__(
        self,
        parts: dict[str, Any],
        weights: Mapping[str, Array],
        dtype: np.dtype,
        columns: Columns,
        history: History,
        timeline: Timeline | None = None,
        *,
        traits: Traits | None = None,
        rows_at_once: int | None = None,
    ) -> None:
        self._traits, self._rows_at_once = traits, rows_at_once
        self.weights = {name: array.view() for name, array in weights.items()}
        for array in self.weights.values():
            array.flags.writeable = False
        self.history, self.timeline = history, timeline or Timeline()
        self._parts, self._dtype, self._columns = parts, dtype, columns
        self._ready: Predictor | None = None

    @property
    def network(self) -> Module:
        """The description of the network. The trained values are in `weights`."""
        network: Module = self._part("network")
        return network

    @delaying_forks()
    def predict(self, x: Any, *, method: str | None = None) -> Any:
        """The network's outputs for `x`, with no Spark: an array, or a dict or tuple of several.

        `x` is an array with one row per example, or a mapping of them for named inputs. One
        record, a list of records, a pandas frame or an Arrow table with the feature columns will
        do too. One record gives one row. A model with a `collate` takes raw rows. One from
        `NeuralClassifier` or `NeuralRegressor` gives labels.

        Args:
            method: Another method of the network, or a submodule, to call in its place.
        """
        if method is not None:
            x = by_columns(self._columns.on_clocks(x), self._columns.encoding.names)
            encoding = self._encoding_for(method, column_names(x))
            return self._method_predictor(method)(encoding.in_memory(x, self._dtype))
        outputs, table = self._outputs(x), self._table
        return table.predictions(outputs).to_numpy(zero_copy_only=False) if table else outputs

    @delaying_forks()
    def predict_proba(self, x: Any, *, select: str | None = None) -> Array:
        """Each class's probability, from outputs that are logits or probabilities.

        Args:
            select: The name of one of several outputs.
        """
        if self._table and self.classes is None:
            raise ConfigurationError("A regressor has no probabilities. Use predict.")
        outputs = selected_output(self._outputs(x), select)
        squashed_by = self._squashed_by(select)
        axis = self._traits.class_axis if self._traits and outputs.ndim > 2 else None
        if axis is None:
            return softmax(centered(as_logits(outputs, squashed_by)))
        tokens = np.moveaxis(outputs, axis, -1)
        logits = as_logits(tokens.reshape(-1, tokens.shape[-1]), squashed_by)
        return softmax(centered(logits)).reshape(*tokens.shape[:-1], -1)

    @property
    def classes(self) -> Any:
        """The labels in the order of their probabilities, or None if they were numbers.

        Several labels give a dict of such lists. A `NeuralClassifier` has them for any type.
        """
        if self._table:
            return None if self._table.classes is None else self._table.classes.to_pylist()
        known, labels = self._columns.facts.classes, self._columns.label_columns
        found = {name: list(known[column]) for name, column in labels.items() if column in known}
        return found.get(None, found or None)

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """Those of the fit, by their inputs' names. A lone input has its column's name."""
        encoding = self._columns.encoding
        columns = {name: encoding.sources[name][0] for name in encoding.vocabularies}
        known = encoding.vocabularies.items()
        return {name or columns[name]: Vocabulary(columns[name], ids) for name, ids in known}

    def transform(
        self,
        df: DataFrame,
        *,
        features: Features | None = None,
        output: str = "prediction",
        method: str | None = None,
        select: str | None = None,
        on_invalid: str = "error",
    ) -> DataFrame:
        """`df` with the network's outputs as an array, or its label, in `output`. It is lazy.

        Several outputs make a struct of arrays. `df` may be a stream.

        Args:
            method: Another method of the network, or a submodule, to call in its place. Then `df`
                needs only the columns of that part.
            select: The name of one of several outputs. A `method` that gives several needs it.
            on_invalid: For a row that can't be scored, "error" ends the query, and "null" gives
                a null.
        """
        one_of("on_invalid", on_invalid, ("error", "null"))
        if self._table and features is None and method is None:
            return with_predictions(df, self._predictor, self._table, output, on_invalid=on_invalid)
        columns = self._reading(features)
        if method is not None and features is None:
            present = [x for x in columns.encoding.columns if has_column(df, x)]
            columns = replace(columns, encoding=self._encoding_for(method, present))
        predictor = self._new_predictor(columns, method) if features or method else self._predictor
        return inference.transform(df, predictor, columns.encoding, output, select, on_invalid)

    def evaluate(
        self,
        df: DataFrame,
        *,
        features: Features | None = None,
        label: Label = None,
        weight: str | None = _AS_FITTED,
    ) -> dict[str, float]:
        """The loss and the metrics over all of `df`. Columns default to those of the fit.

        A model of a raw table also takes what its `predict` does, with the label and no Spark.
        """
        columns = self._reading(features, label)
        columns = columns if weight is _AS_FITTED else replace(columns, weight=weight)
        if is_spark(df):
            labels = list(columns.label_columns.values())
            columns = replace(columns, collations=collations_of(df, labels))
        evaluate = evaluation.evaluate if self._table and not features else inference.evaluate
        return evaluate(
            columns.on_clocks(df), self._new_predictor(columns), columns, self._objective()
        )

    def importances(self, df: Any, *, weight: str | None = _AS_FITTED) -> dict[str, float]:
        """For a model of a raw table: how much the loss rises when each column is shuffled.

        `df` is what `evaluate` takes, at best rows that were not trained on. Up to 5,000 are used.
        """
        if not self._table:
            raise ConfigurationError(
                "importances needs a model of a NeuralClassifier or a NeuralRegressor."
            )
        columns = self._columns if weight is _AS_FITTED else replace(self._columns, weight=weight)
        totals = inference.Totals(self._predictor, columns, self._objective())
        return importances.importances(columns.on_clocks(df), totals)

    def to_torch(self) -> Any:
        """A new copy of the trained torch module, on the CPU and in eval mode."""
        if not isinstance(network := self.network, TorchModule):
            raise ConfigurationError("to_torch needs a model of an st.TorchModule. Use `weights`.")
        return network.trained_module(self.weights)

    def to_onnx(
        self,
        path: Location,
        *,
        method: str | None = None,
        example: Any = None,
        overwrite: bool = False,
    ) -> None:
        """Write an ONNX file that computes what `predict` does, in float32.

        A model of a raw table takes its columns by name, and gives labels and probabilities.

        Args:
            method: A part of the network to write in its place, such as one tower.
            example: Some rows as `predict` takes them, for a model that was saved in format 1.
        """
        self._export(path, method, example, overwrite=overwrite)

    def save(
        self,
        path: Location,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder at a path or URI. A failed save leaves what was there as it was."""
        stored = StoredModel(
            parts={name: self._part(name) for name in self._part_names},
            weights=self.weights,
            dtype=self._dtype,
            columns=self._columns,
            history=self.history,
            events=self.history.events,
            traits=self._traits,
            rows_at_once=self._rows_at_once,
        )
        write_model(Folder(path, storage_options), stored, overwrite=overwrite)

    def __getstate__(self) -> dict[str, Any]:
        """The fit's copies of a script's code can't be imported, so they travel by value."""
        state: dict[str, Any] = dict(vars(self), _ready=None, _for_records=None, _by_method={})
        try:
            pickle.dumps(self._parts)
        except (pickle.PicklingError, AttributeError, TypeError):
            state["_parts"] = shipping.serialize(self._parts)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(parts := state["_parts"], bytes):
            self._parts = pickle.loads(parts)

    def __repr__(self) -> str:
        return "\n".join([*self._facts(), str(self._parts.get("network", _NOT_LOADED))])

    def _repr_html_(self) -> str:
        network = self._parts.get("network")
        layers = network._repr_html_() if network else html.paragraph(_NOT_LOADED)
        return "".join([*map(html.paragraph, self._facts()), charts(self.history), layers])

    def _export(
        self, path: Location, method: str | None, example: Any, *, overwrite: bool
    ) -> tuple[dict[str, str], list[str]]:
        """Returns what each of the file's inputs holds, and the names of its outputs."""
        from sparktrain.export.onnx.models import exported  # which no executor needs

        folder, name = Folder.of_file(path)
        columns = self._columns
        if method is not None:
            columns = replace(columns, encoding=self._encoding_for(method, columns.encoding.names))
        with in_turn(folder, name):
            if not overwrite and name in folder.names():
                raise StorageError(
                    f"{folder.location}/{name} exists already. Pass overwrite=True, or another "
                    "path."
                )
            found = exported(self._new_predictor(columns, method), columns, example, self.classes)
            folder.replace_file(name, found.data)
        return found.inputs, found.outputs

    def _facts(self) -> list[str]:
        features = textwrap.shorten(", ".join(self._columns.encoding.columns), 400)
        labels = ", ".join(by_name(self._columns.label).values())
        title = f"Model{labels and f' of {labels}'} from {features}, in {self._dtype.name}"
        return [title, *map(describe, self.history[-1:])]

    @property
    def _predictor(self) -> Predictor:
        self._ready = self._ready or self._new_predictor(self._columns)
        return self._ready

    @property
    def _table(self) -> TableEncoding | None:
        encoding = self._columns.encoding
        return encoding if isinstance(encoding, TableEncoding) else None

    @property
    def _part_names(self) -> list[str]:
        """Also those that are not loaded."""
        collate = ["collate"] if isinstance(self._columns.encoding, RawEncoding) else []
        return list(dict.fromkeys(["network", "loss", "metrics", *collate, *self._parts]))

    def _objective(self) -> Objective:
        return Objective(self._part("loss"), self._part("metrics"), self._parts.get("loss_weights"))

    def _with_table(self, encoding: TableEncoding, **parts: Any) -> Model:
        """The same weights, behind another encoding of the same inputs."""
        other = copy.copy(self)
        other._columns = replace(self._columns, encoding=encoding, label=encoding.label["name"])
        other._parts = self._parts | parts
        return other

    def _with_thresholds(self, thresholds: Sequence[float] | None) -> Model:
        """Of a table's classifier. None takes them away."""
        table = self._table
        assert table is not None
        if thresholds == table.label.get("thresholds"):
            return self
        checked = None if thresholds is None else checked_thresholds(thresholds, table.label)
        table = table.changed({table.label["name"]: {"thresholds": checked}})
        return self._with_table(table, metrics=as_predicted(self._part("metrics"), table))

    def _new_predictor(self, columns: Columns, method: str | None = None) -> Predictor:
        collate = self._part("collate") if "collate" in self._part_names else None
        collator = Collator(columns, self._dtype, collate, self._rows_at_once)
        return Predictor(self.network, self.weights, self._dtype, collator, self._traits, method)

    def _method_predictor(self, method: str) -> Predictor:
        by_method: dict[str, Predictor] = vars(self).setdefault("_by_method", {})
        if method not in by_method:
            by_method[method] = self._new_predictor(self._columns, method)
        return by_method[method]

    def _outputs(self, x: Any) -> Any:
        table, x = self._table, self._columns.on_clocks(x)
        if not (table and (records := as_records(x, table.columns)) and len(records) == 1):
            return self._predictor(self._columns.encoding.in_memory(x, self._dtype))
        if self._for_records is None:
            self._for_records = RecordScorer(table, self._new_predictor(self._columns))
        return self._for_records(records[0])

    def _encoding_for(self, method: str, given: Collection[str]) -> Encoding:
        """For the inputs that a part of the network reads or, if that is unclear, those `given`."""
        encoding = self._columns.encoding
        if type(encoding) is not Encoding or None in encoding.sources:
            return encoding
        names = inputs_of(self.network, method, list(encoding.sources)) or [
            name
            for name, columns in encoding.sources.items()
            if name in (*given, method) or all(column in given for column in columns)
        ]
        return encoding.only(names) if names else encoding

    def _squashed_by(self, select: str | None) -> str | None:
        """The function that made probabilities of an output, if one did."""
        if self._traits is None:  # format 1 kept none
            loss = getattr(self._parts.get("loss"), "_function", None)
            return "sigmoid" if type(loss).__name__ == "BCELoss" else None
        names = list(self._traits.shapes)
        name = str(select or ("logits" if "logits" in names or not names else names[0]))
        return self._traits.probabilities.get(name)

    def _reading(self, features: Features | None, label: Label = None) -> Columns:
        """The fit's columns, with others in the place of some. Those inherit their facts."""
        fitted = columns = self._columns
        if features is not None:
            features, vocabularies = taken_apart(features)
            columns = replace(columns, encoding=fitted.encoding.reading_from(features))
            require_own(vocabularies, fitted.encoding)
        if label is not None:
            columns = replace(columns, label=label)
        return replace(columns, facts=fitted.facts_for(columns))

    def _part(self, name: str) -> Any:
        if name not in self._parts:
            raise StorageError(
                f"This model's {name} is its author's own code, in {CODE}. Loading that runs "
                "it: if you trust the source, use st.load(path, trust=True), or in Spark ML set "
                "spark.sparktrain.trust to true."
            )
        return self._parts[name]


def load(
    path: Location, *, trust: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Model:
    """Open a saved model. It starts no JVM.

    Args:
        trust: Whether to unpickle the author's own layers, losses, metrics and collate, which
            runs their code. The weights and the history load without it.
        storage_options: Passed to fsspec's file system.
    """
    stored = read_model(Folder(path, storage_options), trust=trust)
    history = History(stored.history, stored.events)
    return Model(
        stored.parts,
        stored.weights,
        stored.dtype,
        stored.columns,
        history,
        traits=stored.traits,
        rows_at_once=stored.rows_at_once,
    )
