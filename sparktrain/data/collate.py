"""From stored rows to what a network takes: class numbers, padding, and the user's `collate`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain._util.forks import renew_in_children
from sparktrain._util.groups import group_of, grouped
from sparktrain.data.columns import Batch, Columns, Input, Labels, Name, Named, by_name, from_names
from sparktrain.data.facts import class_numbers, known_classes
from sparktrain.data.id_dropout import IdDropout
from sparktrain.data.keys import KnownKeys
from sparktrain.data.ragged import (
    MOST_GROUP_ROWS,
    Groups,
    common_shape,
    holds_numbers,
    is_list,
    is_text,
    lengths,
)
from sparktrain.data.time_zones import Clock, with_arrow_zone
from sparktrain.data.vocabulary import PADDING, UNKNOWN, KnownIds, padded
from sparktrain.errors import DataError


class _GlobalGenerators:
    """Guards the generators of `random`, numpy and torch, which one batch at a time seeds."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        renew_in_children(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()


_GLOBAL_GENERATORS = _GlobalGenerators()
_NUMBER_TYPES = "int8", "int16", "int32", "int64", "float32", "float64"


class RawBatch(Mapping[str, Any]):
    """What `collate` is given: the features by name. Where there is a label, it can be looked up.

    Attributes:
        training: Whether a step trains on these rows. If not, they are validated or scored.
        rng: A generator that is seeded anew for each batch.
    """

    def __init__(
        self,
        features: dict[str, Any],
        labels: dict[str, Any],
        rng: np.random.Generator,
        *,
        training: bool,
    ) -> None:
        self._features, self._labels = features, labels
        self.training, self.rng = training, rng

    def __getitem__(self, name: str) -> Any:
        found = self._labels | self._features
        if name not in found:
            raise KeyError(
                f"The batch has {list(found)}, but no {name!r}. List it in features=. A label is "
                "there only in a fit and in evaluate, so ask for it with `if name in batch`."
            )
        return found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


@dataclass(frozen=True)
class Collator:
    """Makes one batch ready for the network. Training, validation and scoring all go through it.

    Attributes:
        function: The user's `collate`, if there is one.
        rows_at_once: The most rows to give it outside training, where one may be large.
        id_dropouts: Those of the encoding, if that has been stripped of its ids.
    """

    columns: Columns
    dtype: np.dtype
    function: Callable[[RawBatch], Any] | None = None
    rows_at_once: int | None = None
    id_dropouts: Mapping[Name, IdDropout] | None = None

    def __call__(self, batch: Batch, stream: tuple[int, ...], *, training: bool = False) -> Batch:
        """`stream` names the batch, for its random numbers.

        In training it ends with the place of the batch's first row among all rows of the step.
        """
        if isinstance(batch.labels, Groups):
            return self._of_groups(batch, stream, training)
        has_types = training or not self._dtypes
        if has_types and self._changes_nothing and not isinstance(batch.labels, pa.Array | dict):
            return batch
        labels = by_name(self.numbered(batch.labels))
        inputs = {
            name: self._prepare(name, values, training)
            for name, values in by_name(batch.inputs).items()
        }

        def finish(inputs: Named) -> Batch:
            if not self.function:
                return Batch(from_names(inputs), from_names(labels), batch.weights)
            tables = self.columns.encoding.tables
            encoded = {name: x for name, x in inputs.items() if group_of(name) in tables}
            raw = {name: x for name, x in inputs.items() if name not in encoded}
            made = self._collate(self.function, raw, labels, stream, training)
            inputs, own_labels = self._split(self._beside(encoded, made, list(raw)), labels)
            return Batch(from_names(inputs), from_names(own_labels), batch.weights, batch.size)

        if not (training and self._id_dropouts):
            return finish(inputs)
        hidden = finish(self._hide_ids(inputs, stream[:-1], stream[-1]))
        given = by_name(hidden.labels)
        replaces_ids = any(given[x] is not labels[x] for x in self.columns.label_vocabularies)
        if not (self.columns.made or replaces_ids):
            return hidden
        # `collate` may make labels of ids, and those must be the true ones.
        true = finish(inputs)
        return hidden._replace(labels=true.labels) if _shapes(true) == _shapes(hidden) else true

    def labelled(self, batch: Batch, stream: tuple[int, ...], *, training: bool = False) -> Batch:
        """Collate a batch whose loss is wanted, and so must have all its labels."""
        batch = self(batch, stream, training=training)
        for name, column in self.columns.labels.items() if self.columns.made else ():
            if name not in by_name(batch.labels):
                raise DataError(
                    f"The label {column!r} is no column, and collate didn't return it either. "
                    "Check its spelling, or pass label=None."
                )
        return batch

    def for_workers(self) -> Collator:
        """A fit's rows are numbered when they are read, so its workers need none of the ids."""
        emptied = dict.fromkeys(self.columns.known_ids(), KnownIds.empty(of_integers=True))
        columns = self.columns.with_known_ids(emptied)
        return replace(self, columns=columns, id_dropouts=self._id_dropouts)

    def numbered(self, labels: Labels) -> Labels:
        """Put class numbers in the place of strings, or of what stands for those now."""
        named = by_name(labels)
        for name, values in named.items():
            column = self.columns.label_columns[name]
            if column in self._classes and name not in self.columns.label_vocabularies:
                if isinstance(values, np.ndarray):
                    values = pa.array(values if values.ndim == 1 else values.tolist())
                named[name] = class_numbers(values, column, self._classes[column])
            elif isinstance(values, pa.Array) and is_text(values.type):
                raise DataError(
                    f"Column {column!r} has strings, but the model's labels are numbers."
                )
        return from_names(named)

    @functools.cached_property
    def _changes_nothing(self) -> bool:
        facts = self.columns.facts
        changes = self.function, facts.booleans, facts.classes, self._widths, self._id_dropouts
        return not any(changes)

    @functools.cached_property
    def _dtypes(self) -> dict[Name, np.dtype]:
        """The types of the named inputs that held numbers in training."""
        numbers = (one for one in self.columns.facts.inputs if one.dtype in _NUMBER_TYPES)
        sources = self.columns.encoding.sources
        return {x.name: np.dtype(x.dtype) for x in numbers if x.name and x.name in sources}

    @functools.cached_property
    def _widths(self) -> dict[Name, int]:
        """The padded widths of the inputs that are made of ids. Single ids have 0."""
        shapes = {one.name: one.shape for one in self.columns.facts.inputs}
        return {name: sum(shapes.get(name, ())) for name in self.columns.encoding.vocabularies}

    @functools.cached_property
    def _classes(self) -> dict[str, KnownKeys]:
        facts, read_as = self.columns.facts, self.columns.collations or {}
        return {x: known_classes(x, facts, read_as.get(x)) for x in facts.classes}

    @functools.cached_property
    def _id_dropouts(self) -> Mapping[Name, IdDropout]:
        if self.id_dropouts is not None:
            return self.id_dropouts
        encoding = self.columns.encoding.for_scoring()
        return encoding.id_dropouts(has_label=bool(self.columns.labels))

    def _prepare(self, name: Name, values: Input, training: bool) -> Input:
        """One input, with the type and the padding that it had in training."""
        if not training and name in self._dtypes and isinstance(values, np.ndarray):
            values = _of_kind(values, self._dtypes[name])
        if name in self._widths:
            return self._pad(name, values)
        is_boolean = name in self.columns.facts.booleans and name in self.columns.encoding.sources
        return _booleans(values, name) if is_boolean and not self.function else values

    def _pad(self, name: Name, ids: Array | pa.Array) -> Array:
        width, is_array = self._widths[name], isinstance(ids, pa.Array)
        if is_array == bool(width):
            return padded(ids, width) if width else ids
        if width and (ids == UNKNOWN).all():  # a column of nulls has no type
            return np.full((len(ids), width), PADDING)
        raise DataError(
            f"Column {self.columns.sources('input', name)[0]!r} held "
            f"{'arrays of ids' if width else 'single ids'} in training. Give it those."
        )

    def _of_groups(self, batch: Batch, stream: tuple[int, ...], training: bool) -> Batch:
        """The network takes the groups' rows one after another. A label has a row for a group."""
        labels = batch.labels
        inputs = {name: one.rows for name, one in by_name(batch.inputs).items()}
        if training:
            of_groups = (stream[-1] + np.arange(len(labels))) * MOST_GROUP_ROWS
            places = of_groups.repeat(labels.sizes) + labels.places()
            inputs = self._hide_ids(inputs, stream[:-1], places)
            # Layers plan their work for each shape, so the last row is repeated up to a usual one.
            filled = np.minimum(np.arange(_rounded_up(len(places))), len(places) - 1)
            inputs = {name: one[filled] for name, one in inputs.items()}
        return Batch(from_names(inputs), labels.padded(), batch.weights, len(labels), labels.sizes)

    def _hide_ids(self, inputs: Named, step: tuple[int, ...], places: int | Array) -> Named:
        return inputs | {
            name: dropout(inputs[name], (*step, zlib.crc32(str(name).encode())), places)
            for name, dropout in self._id_dropouts.items()
        }

    def _collate(
        self,
        function: Callable[[RawBatch], Any],
        inputs: Mapping[Any, Input],
        labels: Named,
        stream: tuple[int, ...],
        training: bool,
    ) -> Named:
        """Call the user's function, and return the arrays that it made."""
        had_torch = "torch" in sys.modules
        seeds, columns = np.random.SeedSequence(stream), self.columns
        features = {x: self._plain(v, columns.encoding.sources[x][0]) for x, v in inputs.items()}
        stored = {columns.labels[x]: self._plain(v, columns.labels[x]) for x, v in labels.items()}
        batch = RawBatch(features, stored, np.random.default_rng(seeds), training=training)
        with _seeded(seeds.spawn(1)[0]):
            made = function(batch)
        if not had_torch and "torch" in sys.modules:  # it came too late to be seeded
            return self._collate(function, inputs, labels, stream, training)
        named: Named = {}
        for name, value in by_name(made).items():
            named |= grouped(name, value) if isinstance(value, Mapping) else {name: value}
        if not named:
            raise DataError("collate returned nothing. It must return the network's input.")
        return {name: self._array(value, name) for name, value in named.items()}

    def _beside(self, encoded: Named, made: Named, raw: list[Name]) -> Named:
        """Add the tables' inputs, which bypass `collate`. Beside them, each input needs a name."""
        if not encoded:
            return made
        if None in made and len(raw) > 1:
            raise DataError(
                f"collate made one array of {raw}, and beside a TableEncoder it needs a name. "
                "Return a dict, with the name of the branch that takes it."
            )
        for name in {group_of(x) or x for x in made} & self.columns.encoding.tables.keys():
            raise DataError(
                f"collate returned {name!r}, which is the name of a TableEncoder in features=. "
                "Give it another name."
            )
        return encoded | {raw[0] if name is None else name: x for name, x in made.items()}

    def _plain(self, values: Input, column: str) -> Any:
        facts = self.columns.facts
        plain = _plain(values, column in facts.even)
        return Clock(facts.time_zones[column]).show(plain) if column in facts.time_zones else plain

    def _split(self, made: Named, stored: Named) -> tuple[Named, Named]:
        """The inputs and the labels. What `collate` returned under a label's name is that label."""
        inputs, labels = dict(made), {}
        for name, column in self.columns.labels.items():
            if column in made and column not in self.columns.encoding.sources:
                labels[name] = made[column]
                inputs.pop(column, None)
            elif name in stored:
                labels[name] = self._stored_label(stored[name], column)
        if not inputs:
            raise DataError("collate returned only labels. It must return the network's input too.")
        return inputs, labels

    def _stored_label(self, values: Array | pa.Array, column: str) -> Array:
        if not isinstance(values, pa.Array):
            return values
        if not common_shape(values):
            raise DataError(
                f"The labels in column {column!r} are no numbers of one shape. Have collate pad "
                f"them, and return them as {column!r}."
            )
        return self._array(_plain(values, True), column)

    def _array(self, value: Any, name: Name) -> Array:
        """Floats get the fit's dtype. Integers and booleans keep their own."""
        what = "collate returned" if name is None else f"For {name!r}, collate returned"
        if isinstance(value, tuple) and name is None:
            raise DataError(f"{what} a tuple. Return a dict, with a name for each input.")
        try:
            array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
        except ValueError:
            raise DataError(f"{what} rows of different lengths. Pad them to one.") from None
        if array.dtype.kind not in "biuf":
            raise DataError(f"{what} {array.dtype} values. A network takes arrays of numbers.")
        # A copy, since `collate` may fill the same array again before this batch is computed on.
        return np.array(array, self.dtype if array.dtype.kind == "f" else None, order="C")


def _of_kind(values: Array, dtype: np.dtype) -> Array:
    """A float stays one unless it is surely whole: a large one may have been rounded."""
    if values.dtype.kind == "i" and dtype.kind == "f":
        return values.astype(dtype)
    if values.dtype.kind != "f" or dtype.kind != "i":
        return values
    is_whole = (values % 1 == 0) & (np.abs(values) < 2 ** (np.finfo(values.dtype).nmant + 1))
    return values.astype(np.int64) if is_whole.all() else values


def _shapes(batch: Batch) -> dict[Any, tuple[int, ...]]:
    return {name: values.shape for name, values in batch.fields().items()}


def _booleans(values: Any, name: Name) -> Array:
    if ((flags := values.astype(bool)) != values).any():
        raise DataError(f"The input {name!r} held booleans in training, but has other numbers now.")
    return flags


def _plain(values: Input, even: bool) -> Any:
    """A column as `collate` gets it. It is a copy, which may be changed."""
    if isinstance(values, SparseBatch):
        return values.to_dense()
    if isinstance(values, np.ndarray):
        return values.astype(np.int64 if values.dtype.kind == "i" else values.dtype)
    if even and (shape := common_shape(values)):
        for _ in shape:
            values = values.flatten()
        return _numbers(values).reshape(-1, *shape)
    if not is_list(values.type) or values.null_count or not holds_numbers(values.flatten()):
        return with_arrow_zone(values).to_pylist()
    numbers = _numbers(values.flatten())
    edges = itertools.pairwise([0, *np.cumsum(lengths(values)).tolist()])
    return [numbers[start:stop] for start, stop in edges]


def _numbers(values: pa.Array) -> Array:
    """Spark's integers become int64, as torch wants ids and classes."""
    numbers: Array = values.to_numpy(zero_copy_only=False)
    return numbers.astype(np.int64 if numbers.dtype.kind == "i" else numbers.dtype)


@contextlib.contextmanager
def _seeded(seeds: np.random.SeedSequence) -> Iterator[None]:
    """Augmentation draws from the global generators. Their states are put back afterward."""
    for_random, for_numpy, for_torch = seeds.generate_state(3).tolist()
    with _GLOBAL_GENERATORS.lock, contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(for_random)
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed(for_numpy)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(for_torch)
        yield


def _rounded_up(rows: int) -> int:
    """It grows by less than an eighth, to one of eight numbers between two powers of two."""
    unit = 2 ** max(rows.bit_length() - 4, 0)
    return -(-rows // unit) * unit
