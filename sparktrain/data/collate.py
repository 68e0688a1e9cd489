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
from sparktrain.data.clocks import Clock
from sparktrain.data.columns import Batch, Columns, Inputs, Labels, by_name, from_names
from sparktrain.data.facts import class_numbers, known_classes
from sparktrain.data.id_dropout import IdDropout
from sparktrain.data.keys import KnownKeys
from sparktrain.data.ragged import common_shape, holds_numbers, is_list, is_text, lengths
from sparktrain.data.time_zones import with_arrow_zone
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
    id_dropouts: Mapping[Any, IdDropout] | None = None

    def __call__(self, batch: Batch, stream: tuple[int, ...], *, training: bool = False) -> Batch:
        """`stream` names the batch, for its random numbers.

        In training it ends with the place of the batch's first row among all rows of the step.
        """
        if self._named_dtypes and not training:
            batch = batch._replace(inputs=self._as_in_training(batch.inputs))
        if self._changes_nothing and not isinstance(batch.labels, pa.Array | dict):
            return batch
        batch = batch._replace(labels=self.numbered(batch.labels))
        if self._widths:
            batch = batch._replace(inputs=self._padded(batch.inputs))
        if not (training and self._id_dropouts):
            return self._finished(batch, stream, training)
        hidden = self._finished(self._with_ids_hidden(batch, stream), stream, training)
        if not self.columns.made:
            return hidden
        # `collate` may make labels of ids, and those must be the true ones.
        true = self._finished(batch, stream, training)
        are_alike = _shapes(true) == _shapes(hidden)
        return hidden._replace(labels=true.labels) if are_alike else true

    def labelled(self, batch: Batch, stream: tuple[int, ...], *, training: bool = False) -> Batch:
        """The same, for a batch whose loss is wanted."""
        batch = self(batch, stream, training=training)
        for name, column in by_name(self.columns.label).items() if self.columns.made else ():
            if name not in by_name(batch.labels):
                raise DataError(
                    f"The label {column!r} is no column, and collate didn't return it either. "
                    "Check its spelling, or pass label=None."
                )
        return batch

    def for_workers(self) -> Collator:
        """A fit's rows are numbered when they are read, so its workers need none of the ids."""
        encoding = self.columns.encoding
        emptied = dict.fromkeys(encoding.vocabularies, KnownIds.empty(of_integers=True))
        columns = replace(self.columns, encoding=encoding.with_vocabularies(emptied))
        return replace(self, columns=columns, id_dropouts=self._id_dropouts)

    def numbered(self, labels: Labels) -> Labels:
        """With class numbers in place of strings, or of what stands for those now."""
        named = by_name(labels)
        for name, values in named.items():
            column = self.columns.label_columns[name]
            if column in self._known_classes:
                named[name] = self._class_numbers(values, column)
            elif isinstance(values, pa.Array) and is_text(values.type):
                raise DataError(
                    f"Column {column!r} has strings, but the model's labels are numbers."
                )
        return from_names(named)

    def _finished(self, batch: Batch, stream: tuple[int, ...], training: bool) -> Batch:
        if self.function:
            return self._collated(self.function, batch, stream, training)
        inputs = by_name(batch.inputs)
        inputs |= {
            name: _booleans(inputs[name], name) for name in self._boolean_inputs if name in inputs
        }
        return batch._replace(inputs=from_names(inputs))

    @functools.cached_property
    def _named_dtypes(self) -> dict[str, np.dtype]:
        """Of the named inputs that held numbers in training."""
        numbers = (one for one in self.columns.facts.inputs if one.dtype in _NUMBER_TYPES)
        sources = self.columns.encoding.sources
        return {x.name: np.dtype(x.dtype) for x in numbers if x.name and x.name in sources}

    def _as_in_training(self, inputs: Inputs) -> Inputs:
        """Integers may come as decimals or whole floats now, and those as integers."""
        named = by_name(inputs)
        for name in self._named_dtypes.keys() & named.keys():
            if isinstance(named[name], np.ndarray):
                named[name] = _of_kind(named[name], self._named_dtypes[name])
        return from_names(named)

    @functools.cached_property
    def _id_dropouts(self) -> Mapping[Any, IdDropout]:
        if self.id_dropouts is not None:
            return self.id_dropouts
        encoding = self.columns.encoding.for_scoring()
        return encoding.id_dropouts(has_label=self.columns.label is not None)

    def _with_ids_hidden(self, batch: Batch, stream: tuple[int, ...]) -> Batch:
        *step, first_place = stream
        inputs = by_name(batch.inputs)
        for name, dropout in self._id_dropouts.items():
            own = *step, zlib.crc32(str(name).encode())
            inputs[name] = dropout(inputs[name], own, first_place)
        return batch._replace(inputs=from_names(inputs))

    @functools.cached_property
    def _boolean_inputs(self) -> list[str]:
        return [x for x in self.columns.facts.booleans if x in self.columns.encoding.sources]

    @functools.cached_property
    def _changes_nothing(self) -> bool:
        changes = self.function, self._boolean_inputs, self._widths, self._id_dropouts
        return not (any(changes) or self._known_classes)

    @functools.cached_property
    def _widths(self) -> dict[str | None, int]:
        """Of the inputs that are made of ids. Only arrays have one above 0."""
        shapes = {one.name: one.shape for one in self.columns.facts.inputs}
        return {name: sum(shapes.get(name, ())) for name in self.columns.encoding.vocabularies}

    def _padded(self, inputs: Inputs) -> Inputs:
        named = by_name(inputs)
        for name in self._widths.keys() & named.keys():
            width, is_array = self._widths[name], isinstance(named[name], pa.Array)
            if is_array and width:
                named[name] = padded(named[name], width)
            elif width and (named[name] == UNKNOWN).all():  # a column of nulls has no type
                named[name] = np.full((len(named[name]), width), PADDING)
            elif is_array or width:
                raise DataError(
                    f"Column {self.columns.sources('input', name)[0]!r} held "
                    f"{'arrays of ids' if width else 'single ids'} in training. Give it those."
                )
        return from_names(named)

    @functools.cached_property
    def _known_classes(self) -> dict[str, KnownKeys]:
        facts, read_as = self.columns.facts, self.columns.collations or {}
        return {x: known_classes(x, facts, read_as.get(x)) for x in facts.classes}

    def _class_numbers(self, labels: Array | pa.Array, column: str) -> Array:
        if isinstance(labels, np.ndarray):
            labels = pa.array(labels if labels.ndim == 1 else labels.tolist())
        return class_numbers(labels, column, self._known_classes[column])

    def _collated(
        self,
        function: Callable[[RawBatch], Any],
        raw: Batch,
        stream: tuple[int, ...],
        training: bool,
    ) -> Batch:
        had_torch = "torch" in sys.modules
        seeds = np.random.SeedSequence(stream)
        batch = self._raw_batch(raw, np.random.default_rng(seeds), training)
        with _seeded(seeds.spawn(1)[0]):
            made = function(batch)
        if not had_torch and "torch" in sys.modules:  # it came too late to be seeded
            return self._collated(function, raw, stream, training)

        arrays = {name: self._array(value, name) for name, value in by_name(made).items()}
        if not arrays:
            raise DataError("collate returned nothing. It must return the network's input.")
        labels = self._take_labels(arrays, raw)
        if not arrays:
            raise DataError("collate returned only labels. It must return the network's input too.")
        return Batch(from_names(arrays), labels, raw.weights, raw.size)

    def _raw_batch(self, raw: Batch, rng: np.random.Generator, training: bool) -> RawBatch:
        sources, even = self.columns.encoding.sources, self.columns.facts.even
        features = {x: _plain(v, sources[x][0] in even) for x, v in by_name(raw.inputs).items()}
        for name, (column,) in sources.items():
            if zone := self.columns.facts.time_zones.get(column):
                features[name] = Clock(zone).show(features[name])
        stored = {self.columns.label_columns[name]: x for name, x in by_name(raw.labels).items()}
        labels = {column: _plain(values, column in even) for column, values in stored.items()}
        return RawBatch(features, labels, rng, training=training)

    def _take_labels(self, arrays: dict[Any, Array], raw: Batch) -> Labels:
        """What `collate` returned under a label's name is that label, and no input."""
        stored, labels = by_name(raw.labels), {}
        made = {
            column: arrays.pop(column)
            for column in by_name(self.columns.label).values()
            if column in arrays and column not in self.columns.encoding.sources
        }
        for name, column in by_name(self.columns.label).items():
            if column in made:
                labels[name] = made[column]
            elif name in stored:
                labels[name] = self._stored_label(stored[name], column)
        return from_names(labels)

    def _stored_label(self, values: Array | pa.Array, column: str) -> Array:
        if not isinstance(values, pa.Array):
            return values
        if not common_shape(values):
            raise DataError(
                f"The labels in column {column!r} are no numbers of one shape. Have collate pad "
                f"them, and return them as {column!r}."
            )
        return self._array(_plain(values, True), column)

    def _array(self, value: Any, name: str | None) -> Array:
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
        return np.asarray(array, self.dtype if array.dtype.kind == "f" else None, order="C")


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


def _booleans(values: Array, name: str) -> Array:
    if ((flags := values.astype(bool)) != values).any():
        raise DataError(f"The input {name!r} held booleans in training, but has other numbers now.")
    return flags


def _plain(values: Array | SparseBatch | pa.Array, even: bool) -> Any:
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
