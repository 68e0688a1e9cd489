"""`TableEncoder`: the estimators' encoding of raw columns, for a network of the user's own."""

from __future__ import annotations

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sparktrain import nn
from sparktrain._util.checks import one_of, whole
from sparktrain._util.groups import grouped, input_of_branch
from sparktrain.data.columns import Encoding, by_name
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.plans import is_as_built
from sparktrain.runtime.frame import Frame, frame_of
from sparktrain.tabular import networks
from sparktrain.tabular.columns import Feature, QuantileColumn, Rules
from sparktrain.tabular.columns.base import INPUTS, Summary
from sparktrain.tabular.defaults import Defaults
from sparktrain.tabular.encoding import FeatureEncoding
from sparktrain.tabular.fitting.features import features_to_fit, require_some_use, rows_of
from sparktrain.tabular.fitting.summaries import Summarizer

# The columns' messages name the estimators' Params.
_ARGUMENTS = {"featuresCols": "columns", "categoricalCols": "categorical=", "textCols": "text="}


class TableEncoder:
    """Encodes raw columns for any network, as the estimators do. `TableEncoder.fit` makes one.

    In `features=` it stands for its columns, and the network reads them with `layer()`. The model
    keeps it, and so takes raw records.
    """

    def __init__(self, encoding: FeatureEncoding) -> None:
        self._encoding = encoding

    @classmethod
    def fit(
        cls,
        df: Any,
        columns: str | Sequence[str] = (),
        *,
        categorical: str | Sequence[str] = (),
        text: str | Sequence[str] = (),
        max_categories: int = 50_000,
        case_sensitive: bool = True,
        handle_invalid: str = "keep",
        seed: int = 0,
    ) -> TableEncoder:
        """Learn how to encode each column, from counts of all rows and from a sample.

        Args:
            df: A Spark DataFrame, a pandas frame or an Arrow table.
            columns: Their types give them their roles. A struct stands for all of its fields.
            categorical: Numbers that are ids. They are encoded even if `columns` lacks them.
            text: Free text, which becomes hashed words. It need not be in `columns` either.
            max_categories: The most values of one column that get an embedding of their own.
            case_sensitive: If false, categories are the same whatever their case and outer spaces.
            handle_invalid: "keep" learns from a missing value, and "error" refuses it.
            seed: Draws the sample of a large table.
        """
        given = {"columns": columns, "categorical": categorical, "text": text}
        names = [_column_names(*pair) for pair in given.items()]
        if not any(names):
            raise ConfigurationError("Name the columns to encode, such as ['age', 'job'].")
        frame, most = frame_of(df), whole("max_categories", max_categories)
        fold = not one_of("case_sensitive", case_sensitive, (True, False))
        strict = one_of("handle_invalid", handle_invalid, ("keep", "error")) == "error"
        rules = Rules(frame.time_zone, fold, strict)
        try:
            unfitted = features_to_fit(frame.schema, *names)
        except DataError as error:
            raise DataError(_with_own_arguments(str(error))) from None
        summaries = _summarize(frame, unfitted, rules, most, whole("seed", seed, 0))
        for warning in filter(None, (one.warning for one in summaries)):
            warnings.warn(_with_own_arguments(warning), stacklevel=2)
        require_some_use(features := [one.column for one in summaries])
        return cls(FeatureEncoding.of_features(features, rules))

    @property
    def encoding(self) -> FeatureEncoding:
        """The internals, which may change in any release."""
        return self._encoding

    @property
    def columns(self) -> dict[str, str]:
        """What each column is taken for. One that is ignored need not be there later."""
        return {one.name: one.describe() for one in self._encoding.all_features}

    @property
    def width(self) -> int:
        """How many values `layer()` gives for each row."""
        return networks.input_width(self._encoding)

    def layer(self) -> nn.Module:
        """A new first layer for these columns, with embeddings that the fit will learn."""
        return TableLayer(networks.input_layer(self._encoding), _layout(self._encoding))

    def __repr__(self) -> str:
        return f"TableEncoder({self.columns}, width={self.width})"


class TableLayer(nn.Sequential):
    """What `TableEncoder.layer` gives. Its `layout` says which encoders it can read."""

    def __init__(self, layer: nn.Module, layout: int) -> None:
        super().__init__(layer)
        self.layout = layout


def split_tables(features: Any) -> tuple[Any, dict[Any, FeatureEncoding]]:
    """`features` with columns in the place of encoders, and their encodings by input name."""
    named = by_name(features)
    tables = {name: x.encoding for name, x in named.items() if isinstance(x, TableEncoder)}
    named |= {name: one.columns for name, one in tables.items()}
    return named if isinstance(features, Mapping) else named.get(None), tables


def encoders_of(encoding: Encoding) -> dict[str, TableEncoder]:
    """Without the label and the offset, which an estimator's encoding has too."""
    found = {}
    for name, table in encoding.tables.items():
        features = [one for one in table.all_features if "offset" not in one.sizes]
        found[name or "table"] = TableEncoder(FeatureEncoding.of_features(features, table.rules))
    return found


def require_own_layers(network: nn.Module, encoding: Encoding) -> None:
    """Each table must reach a layer that was made for it. Another might run, and misread it."""
    if isinstance(encoding.for_scoring(), FeatureEncoding):  # an estimator makes its own network
        return
    layouts = {name: _layout(one) for name, one in encoding.tables.items()}
    owners: dict[Any, Any] = {}
    for name in layouts:
        owners |= grouped(name, dict.fromkeys(INPUTS, name))
    unread = set(layouts)
    for layer, x in _table_layers(network, owners):
        given = list(layouts) if x is None else [x[one] for one in INPUTS if one in x]
        if not (suitable := {name for name in given if layouts[name] == layer.layout}):
            raise ConfigurationError(
                "The network has a TableEncoder's layer() that doesn't get that encoder's columns. "
                "Pass the same encoder as features=table or, in a mapping, under the name of the "
                "layer's branch: features={'table': table} for nn.Branches({'table': ...})."
            )
        unread -= suitable
    for name in unread:
        start = "nn.Sequential(table.layer(), ...)"
        start = start if name is None else f"nn.Branches({{{name!r}: table.layer(), ...}})"
        raise ConfigurationError(
            f"features= has a TableEncoder, but the network lacks its layer. Start it with {start}."
        )


def _table_layers(module: nn.Module, x: Any) -> Iterator[tuple[TableLayer, Any]]:
    """Each with the part of `x` that it gets, or with None where a user's code decides that."""
    if isinstance(module, TableLayer):
        yield module, x
        return
    children = {name: one for name, one in module.direct_members() if isinstance(one, nn.Module)}
    for at, (name, child) in enumerate(children.items()):
        own = None
        if is_as_built(module) and isinstance(module, nn.Branches):
            own = input_of_branch(x, name, children)
        elif is_as_built(module) and at == 0:
            own = x
        yield from _table_layers(child, own if isinstance(own, dict) else None)


def _layout(encoding: FeatureEncoding) -> int:
    """A checksum of all that the shape of its layer depends on."""
    bins = [(list(map(len, x.edges)), x.missing) for x in encoding.of_role(QuantileColumn)]
    return zlib.crc32(repr([[one.sizes for one in encoding.used], bins]).encode())


def _summarize(
    frame: Frame, features: Sequence[Feature], rules: Rules, most_categories: int, seed: int
) -> list[Summary]:
    names = [one.name for one in frame.schema.readable(one.name for one in features)]
    with frame.runtime.supervised(), contextlib.ExitStack() as resources:
        keyed = rows_of(frame).with_keys(names, len(names), seed, resources)
        if not keyed.count:
            raise DataError("The DataFrame has no rows. Check the filters that made it.")
        defaults = Defaults(keyed.count)
        if not keyed.is_small(len(names)):  # copies of a row must be drawn singly
            keyed = keyed.prepare(defaults, resources)
        return keyed.rows.summarize(keyed, Summarizer(features, rules, defaults, most_categories))


def _column_names(argument: str, given: Any) -> list[str]:
    """It takes any collection of names, such as a pandas frame's `columns`."""
    names = [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)
    if isinstance(given, set | frozenset):  # whose order differs from process to process
        names.sort(key=str)
    if not all(isinstance(name, str) for name in names):
        raise ConfigurationError(
            f"{argument} must be a list of names, such as ['age', 'job'], not {given!r}."
        )
    return names


def _with_own_arguments(message: str) -> str:
    return re.sub("|".join(_ARGUMENTS), lambda found: _ARGUMENTS[found[0]], message)
