"""The fitted model, and its folder."""

from __future__ import annotations

import pickle
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util import html
from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance, one_of, whole
from sparktrain._util.forks import delaying_forks
from sparktrain.data.columns import Columns, Features, Label, by_name
from sparktrain.data.in_memory import arrow_columns, as_records, is_table
from sparktrain.errors import ConfigurationError
from sparktrain.inference.dataframes import append_column
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.stage_columns import with_probabilities
from sparktrain.inference.struct_fields import with_struct_fields
from sparktrain.inference.towers import towers_of, vector_bytes
from sparktrain.nn import Module
from sparktrain.objective.objective import OutputSignature
from sparktrain.pytorch.module import TorchModule
from sparktrain.report.history import History, charts, describe
from sparktrain.report.timeline import Timeline
from sparktrain.runtime.frame import Frame, frame_of, is_spark
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.runtime.pickling import serialize
from sparktrain.runtime.ranking.local import top_k_locally
from sparktrain.runtime.ranking.request import Request, sides_of
from sparktrain.runtime.spark.frames.frame import SparkFrame
from sparktrain.runtime.spark.frames.top_k import top_k_on_spark
from sparktrain.runtime.staging.ids import vocabularies_of
from sparktrain.runtime.vocabularies import Vocabulary
from sparktrain.state.arrays import AnyArray
from sparktrain.state.weights import model_weights
from sparktrain.storage import migrations
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import Location
from sparktrain.storage.model_format import ModelContents, read_model, write_model
from sparktrain.tabular import layers as _layers  # noqa: F401 (a stored model names them)
from sparktrain.tabular.contributions.explainer import contributions_of, with_contributions
from sparktrain.tabular.encoder import TableEncoder, encoders_of
from sparktrain.tabular.fitted import FittedTable

_AS_FITTED: Any = object()
_NOT_LOADED = "Its network is not loaded: that needs trust=True."


class Model:
    """A fitted network. `Trainer.fit` and `st.load` make one.

    Attributes:
        weights: Each parameter and buffer, by name. The arrays are read-only. Those of a large
            model lie in files, and are mapped when they are asked for.
        history: What happened in each epoch.
        timeline: Where the fit's time went.
        fitted: The internals, which may change in any release.
    """

    def __init__(
        self,
        parts: dict[str, Any],
        weights: Mapping[str, AnyArray],
        dtype: np.dtype,
        columns: Columns,
        history: History,
        timeline: Timeline | None = None,
        *,
        signature: OutputSignature | None = None,
        rows_at_once: int | None = None,
    ) -> None:
        self.weights = model_weights(weights)
        self.history, self.timeline = history, timeline or Timeline()
        kind = FittedTable if columns.encoding.tables else FittedNetwork
        self.fitted = kind(parts, self.weights, dtype, columns, signature, rows_at_once)

    @property
    def network(self) -> Module:
        """The description of the network. The trained values are in `weights`."""
        return self.fitted.network

    @delaying_forks()
    def predict(self, x: Any, *, method: str | None = None) -> Any:
        """The network's outputs for `x`, with no Spark: an array, or a dict or tuple of several.

        `x` is an array with one row per example, or a mapping of them for named inputs. One
        record, a list of records, a pandas frame or an Arrow table with the feature columns will
        do too. One record gives one row. A model with a `collate` or a `TableEncoder` takes raw
        rows. One from `NeuralClassifier` or `NeuralRegressor` gives labels, or a column for each
        of several quantiles, and one from `NeuralRanker` gives scores.

        Args:
            method: Another method of the network, or a submodule, to call in its place.
        """
        return self.fitted.predict(x) if method is None else self.fitted.outputs_of(method, x)

    @delaying_forks()
    def predict_proba(self, x: Any, *, select: str | None = None) -> Array:
        """Each class's probability, from outputs that are logits or probabilities.

        Args:
            select: The name of one of several outputs.
        """
        return self.fitted.probabilities(x, select)

    @property
    def classes(self) -> Any:
        """The labels in the order of their probabilities, or None if they were numbers.

        Several labels give a dict of such lists. A `NeuralClassifier` has them for any type.
        With a vocabulary as the label they are its ids, after a None for the numbers 0 and 1.
        """
        return self.fitted.classes

    @property
    def vocabularies(self) -> dict[str, Any]:
        """Each `Vocabulary` and `Hashed` of the fit, by its input's name.

        A lone input and a label have their column's name.
        """
        return vocabularies_of(self.fitted.columns)

    @property
    def encoders(self) -> dict[str, TableEncoder]:
        """Each `TableEncoder` of the fit, by its input's name. A lone one is named "table"."""
        return encoders_of(self.fitted.columns.encoding)

    def transform(
        self,
        df: Any,
        *,
        features: Features | None = None,
        output: str = "prediction",
        method: str | None = None,
        select: str | None = None,
        on_invalid: str = "error",
        probabilities: bool = False,
    ) -> Any:
        """`df` with the network's outputs as an array, or its label, in `output`.

        Several outputs make a struct of arrays. On Spark it is lazy, and `df` may be a stream. A
        pandas frame or an Arrow table gives one of its own kind, with no JVM.

        Args:
            method: Another method of the network, or a submodule, to call in its place. Then `df`
                needs only the columns of that part.
            select: The name of one of several outputs. A `method` that gives several needs it.
            on_invalid: For a row that can't be scored, "error" ends the query, and "null" gives
                a null.
            probabilities: Add what Spark's evaluators read of a classifier: "rawPrediction",
                "probability", and in `output` the predicted class as a number. Labels that are no
                numbers also get "predictedLabel" and, if `df` has them, "indexedLabel".
        """
        instance("output", output, str, "'prediction'")
        one_of("on_invalid", on_invalid, ("error", "null"))
        frame = frame_to_score(df)
        if one_of("probabilities", probabilities, (True, False)):
            _require_whole_network(method)
            return with_probabilities(df, frame, self.fitted, features, output, select, on_invalid)
        scored = self.fitted.transform(frame, features, output, method, select, on_invalid)
        return append_column(df, output, scored.columns[-1]) if is_table(df) else scored

    def top_k(
        self,
        queries: Any,
        candidates: Any,
        k: int = 10,
        *,
        exclude: Any = None,
        exclude_on: Sequence[str] | None = None,
        towers: Sequence[str] | None = None,
    ) -> Any:
        """Each query's best `k` candidates, by the dot product of two towers' vectors. It is exact.

        The result has the query's columns, the candidate's, "rank" from 1, and "score". A name
        that would occur twice gets the prefix "query_" or "candidate_". Equal scores rank in the
        order of the candidates' columns. Spark DataFrames give a lazy one, and no row passes
        through the driver. pandas frames and Arrow tables need no JVM.

        Args:
            exclude: Pairs that are left out before the cut, such as what each user has seen. They
                are matched by the two columns that this frame shares with the result.
            exclude_on: The columns to match them by, if it shares more than two.
            towers: The methods or submodules that give a query's vector and a candidate's. By
                default they are the two branches of a network that is `Branches(..., join=None)`.
        """
        frames = [
            frame_to_score(queries, "queries", streams=False),
            frame_to_score(candidates, "candidates", streams=False),
        ]
        pairs = None if exclude is None else frame_to_score(exclude, "exclude", streams=False)
        first, second = sides_of(frames, towers_of(self.fitted, towers), pairs, exclude_on)
        request = Request(first, second, pairs, whole("k", k), vector_bytes(self.fitted))
        if is_table(queries):
            return top_k_locally(request, queries, candidates)
        return top_k_on_spark(request)

    def evaluate(
        self,
        df: Any,
        *,
        features: Features | None = None,
        label: Label | Vocabulary | Mapping[str, Any] = None,
        weight: str | None = _AS_FITTED,
    ) -> dict[str, float]:
        """The loss and the metrics over all of `df`. Columns default to those of the fit.

        `df` may also be a pandas frame, an Arrow table, records or columns, which need no JVM.
        """
        return self.fitted.evaluate(*_with_labels(df, self.fitted.reading(features, label), weight))

    def importances(self, df: Any, *, weight: str | None = _AS_FITTED) -> dict[str, float]:
        """For a model of a raw table: how much the loss rises when each column is shuffled.

        `df` is what `evaluate` takes, at best rows that were not trained on. Up to 5,000 are used.
        """
        return self.fitted.importances(*_with_labels(df, self.fitted.columns, weight))

    @delaying_forks()
    def contributions(
        self, x: Any, *, of: Any = None, select: str | None = None, output: str = "contributions"
    ) -> Any:
        """For a model of raw columns: why each row got its score, as Shapley values.

        `x` is what `predict` takes. The result has an array for "score" and for "base", and in
        "columns" one for each column's name. A row's base and contributions add up to its score.
        A Spark DataFrame, which may be a stream, gets the same lazily, as a struct in `output`.

        Args:
            of: The class, the quantile or the number of the output to explain. By default it is the
                second of two classes, the predicted one of more, or the median.
            select: The name of one of several outputs.
        """
        if not is_spark(x):
            return contributions_of(self.fitted, x, of, select)
        instance("output", output, str, "'why'")
        encoding = self.fitted.columns.encoding
        return with_contributions(frame_to_score(x), self.fitted, encoding, output, of, select)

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
        from sparktrain.export.onnx.models import export_onnx  # which no executor needs

        export_onnx(self.fitted, path, method, example, overwrite=overwrite)

    def save(
        self,
        path: Location,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder at a path or URI. A failed save leaves what was there as it was."""
        folder, parts = Folder(path, storage_options), self.fitted.all_parts()
        contents = replace(self.fitted, parts=parts)
        write_model(folder, contents, self.history, self.history.events, overwrite=overwrite)

    def __getstate__(self) -> dict[str, Any]:
        """The fit's copies of a script's code can't be imported, so they travel by value."""
        fitted = self.fitted
        parts: Any = fitted.parts
        try:
            pickle.dumps(parts)
        except (pickle.PicklingError, AttributeError, TypeError):
            parts = serialize(parts)
        return {
            "weights": dict(self.weights),
            "history": self.history,
            "timeline": self.timeline,
            "_parts": parts,
            "_dtype": fitted.dtype,
            "_columns": fitted.columns,
            "_traits": fitted.signature,
            "_rows_at_once": fitted.rows_at_once,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.model_state(state)
        parts = state["_parts"]
        Model.__init__(
            self,
            pickle.loads(parts) if isinstance(parts, bytes) else parts,
            *(state[name] for name in ("weights", "_dtype", "_columns", "history", "timeline")),
            signature=state["_traits"],
            rows_at_once=state["_rows_at_once"],
        )

    def __repr__(self) -> str:
        return "\n".join([*self._facts(), str(self.fitted.parts.get("network", _NOT_LOADED))])

    def _repr_html_(self) -> str:
        network = self.fitted.parts.get("network")
        layers = network._repr_html_() if network else html.paragraph(_NOT_LOADED)
        return "".join([*map(html.paragraph, self._facts()), charts(self.history), layers])

    def _facts(self) -> list[str]:
        features = textwrap.shorten(", ".join(self.fitted.columns.encoding.columns), 400)
        labels = ", ".join(by_name(self.fitted.columns.label).values())
        title = f"Model{labels and f' of {labels}'} from {features}, in {self.fitted.dtype.name}"
        return [title, *map(describe, self.history[-1:])]


def with_fitted(model: Model, fitted: FittedNetwork) -> Model:
    """`model`'s history and timeline, with other internals. It is `model` if they are its own."""
    return model if fitted is model.fitted else _model_of(fitted, model.history, model.timeline)


def load(
    path: Location, *, trust: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Model:
    """Open a saved model. It starts no JVM, and reads large weights only when they are needed.

    Args:
        trust: Whether to unpickle the author's own layers, losses, metrics and collate, which
            runs their code. The weights and the history load without it.
        storage_options: Passed to fsspec's file system.
    """
    contents, entries, events = read_model(Folder(path, storage_options), trust=trust)
    return _model_of(contents, History(entries, events), None)


def _model_of(contents: ModelContents, history: History, timeline: Timeline | None) -> Model:
    given = {field.name: getattr(contents, field.name) for field in fields(contents)}
    return Model(**given, history=history, timeline=timeline)


def frame_to_score(data: Any, argument: str = "The data", *, streams: bool = True) -> Frame:
    """As in `predict`, a timestamp without a zone is on the clock of training."""
    if streams and is_spark(data):
        return SparkFrame(data)
    return LocalFrame(data, keeps_clocks=True) if is_table(data) else frame_of(data, argument)


def _require_whole_network(method: str | None) -> None:
    if method is not None:
        raise ConfigurationError(
            f"Only the network's own outputs are known to be those of classes, and method= is "
            f"{method!r}. Leave it out with probabilities=True, and name an output in select=."
        )


def _with_labels(data: Any, columns: Columns, weight: str | None) -> tuple[Frame, Columns]:
    """The rows that `evaluate` is given, and how their labels and weights are read."""
    columns = columns if weight is _AS_FITTED else replace(columns, weight=weight)
    data = data if is_table(data) or is_spark(data) else with_struct_fields(data, columns.names)
    if isinstance(data, Mapping) or as_records(data, columns.names):
        data = pa.table(arrow_columns(columns.on_clocks(data), columns.names))
    frame = frame_to_score(data, streams=False)
    collations = frame.schema.collations(columns.label_columns.values())
    return frame, replace(columns, collations=collations)
