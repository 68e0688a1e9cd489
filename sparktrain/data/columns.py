"""Which columns make a network's inputs, its labels and the rows' weights."""

from __future__ import annotations

import copy
from collections.abc import Collection, KeysView, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain._util.described import Described, from_json, to_json
from sparktrain._util.groups import grouped
from sparktrain.data.arrow import integer_dtype, numpy_dtype, refuse_nulls, to_numpy
from sparktrain.data.collation import Collation
from sparktrain.data.hashed import HashedIds, stored_dtype
from sparktrain.data.id_dropout import IdDropout
from sparktrain.data.in_memory import arrow_column, arrow_columns, as_input, by_columns, is_table
from sparktrain.data.ragged import is_list, is_text
from sparktrain.data.schema import Schema
from sparktrain.data.time_zones import Clock, on_clocks
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ConfigurationError, DataError

Input: TypeAlias = Array | SparseBatch | pa.Array
Table: TypeAlias = Mapping[str, pa.Array]

# As the user writes them and as a network takes them, a lone input or label has no name.
Features: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Label: TypeAlias = str | Mapping[str, str] | None
Inputs: TypeAlias = Input | dict[str, Input]
Labels: TypeAlias = Any  # an array, a dict of them, or None. Until collated, some are in Arrow.
# In between, `by_name` gives them all one form, in which a lone one is named None. Files and the
# seeds of hidden ids hold that name.
Name: TypeAlias = str | None
Named: TypeAlias = dict[Name, Any]
FieldName: TypeAlias = tuple[Literal["input", "label", "weight"], Name]
Fields: TypeAlias = dict[FieldName, Any]
# What gives ids the numbers of a table's rows. Both have `len`, `on`, `numbered`, `begins_with`,
# `are_integers` and `dropout`.
Numbering: TypeAlias = KnownIds | HashedIds
# These are of the package `tabular`, which lies above this one.
TableFeatures: TypeAlias = Any  # a `FeatureEncoding`
Unknown: TypeAlias = Any  # an `UnknownValues`, which counts what a table's training never saw


class Batch(NamedTuple):
    """Some rows of one step on one worker."""

    inputs: Inputs
    labels: Labels
    weights: Array | None = None
    collated_rows: int | None = None  # what `collate` makes need not have a first axis of rows
    group_sizes: Array | None = None  # if each row is a group, whose rows the inputs list in turn

    @property
    def size(self) -> int:
        return row_count(self.inputs) if self.collated_rows is None else self.collated_rows

    @property
    def weight(self) -> float:
        return self.size if self.weights is None else float(self.weights.sum())

    def rows(self, part: slice) -> Batch:
        weights = None if self.weights is None else self.weights[part]
        labels = None if self.labels is None else input_rows(self.labels, part)
        return Batch(input_rows(self.inputs, part), labels, weights)

    def fields(self) -> Fields:
        """Each array, by its role and its name."""
        fields: Fields = {}
        fields |= {("input", name): x for name, x in by_name(self.inputs).items()}
        fields |= {("label", name): x for name, x in by_name(self.labels).items()}
        if self.weights is not None:
            fields["weight", None] = self.weights
        return fields


def by_name(values: Any) -> dict[Any, Any]:
    """One form for none, one or several inputs or labels."""
    if values is None:
        return {}
    return dict(values) if isinstance(values, Mapping) else {None: values}


def from_names(named: dict[Any, Any]) -> Any:
    """The inverse of `by_name`."""
    return named.get(None, named or None)


def lone_name(columns: Sequence[str]) -> str:
    """The name of a lone input of ids, where it needs one."""
    return "_x_".join(columns)


def keeps_numbers(earlier: Numbering, later: Numbering) -> bool:
    """Whether each id has the number that it had."""
    return type(later) is type(earlier) and later.begins_with(cast(Any, earlier))


def input_rows(inputs: Inputs, part: slice) -> Inputs:
    if isinstance(inputs, dict):
        return {name: value[part] for name, value in inputs.items()}
    return inputs[part]


def row_count(inputs: Inputs | Fields) -> int:
    return len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)


class Encoding(Described):
    """Turns a table's columns into a network's inputs and labels. This one takes them as they are.

    A column or a list of columns makes one input, of the run's dtype. A mapping makes named
    inputs, whose integers stay integers.

    Attributes:
        vocabularies: The numberings of the inputs that are made of ids, by name.
        tables: The encodings of raw tables, by name. Each makes a group of inputs.
    """

    vocabularies: Mapping[Any, Numbering] = {}
    tables: Mapping[Any, TableFeatures] = {}

    def __init__(self, features: Features) -> None:
        named = by_name(features)
        self.sources: dict[Any, list[str]] = {
            name: list(columns) if isinstance(columns, list | tuple) else [columns]
            for name, columns in named.items()
        }
        self._joined = {name for name, columns in named.items() if not isinstance(columns, str)}
        names = [*self.columns, *(features if isinstance(features, Mapping) else ())]
        if not (named and all(self.sources.values()) and all(isinstance(x, str) for x in names)):
            raise ConfigurationError(
                "features must be a column's name, a list of names, a Vocabulary, a Hashed or a "
                f"TableEncoder, or a mapping from input names to those, not {features!r}."
            )
        if type(self) is Encoding:  # what is saved must not follow changes to the user's list
            self._arguments = (self.features,), {}

    @property
    def features(self) -> Any:
        """Its columns, as `features=` would name them."""
        sources = self.sources.items()
        return from_names({name: [*x] if name in self._joined else x[0] for name, x in sources})

    @property
    def is_lone(self) -> bool:
        """Whether the network takes one input, which has no name."""
        return None in self.sources

    @property
    def columns(self) -> list[str]:
        """Each column once, though several inputs may read it."""
        return list(dict.fromkeys(x for columns in self.sources.values() for x in columns))

    @property
    def never_null(self) -> list[str]:
        """The columns in which a null is an error."""
        return [*self.numeric, *(x for table in self.tables.values() for x in table.never_null)]

    @property
    def numeric(self) -> list[str]:
        """The columns that must hold numbers, since they reach the network as they are."""
        plain = (x for x in self.sources if x not in self.vocabularies and x not in self.tables)
        return [column for name in plain for column in self.sources[name]]

    def with_tables(self, tables: Mapping[Any, TableFeatures]) -> Encoding:
        """A copy with those that are for its inputs, which then read its columns."""
        if not tables:  # even an empty mapping would show in the fingerprint
            return self
        other, sources = copy.copy(self), self.sources
        other.tables = {x: one.renamed(sources[x]) for x, one in tables.items() if x in sources}
        return other

    def without_tables(self) -> Encoding | None:
        """The encoding of its other inputs, if it has any."""
        if not self.tables:
            return self
        if self.tables.keys() == self.sources.keys():
            return None
        others = {name: x for name, x in self.features.items() if name not in self.tables}
        return type(self)(others).with_vocabularies(self.vocabularies)

    def with_vocabularies(self, vocabularies: Mapping[Any, Numbering]) -> Encoding:
        """A copy with those that are for its inputs, and no others."""
        other = copy.copy(self)
        other.vocabularies = {name: x for name, x in vocabularies.items() if name in self.sources}
        for name, ids in other.vocabularies.items():
            if isinstance(ids, HashedIds):
                ids.require_columns(self.sources[name])
            elif len(self.sources[name]) > 1:
                raise ConfigurationError(
                    f"A vocabulary reads one column, not {self.sources[name]}."
                )
        return other

    def on(self, schema: Schema) -> Encoding:
        """Adapt it to a frame. Ids of a wrong type raise here, and not late in a task."""
        adapted = {
            name: ids.on(*(schema[column] for column in self.sources[name]))
            for name, ids in self.vocabularies.items()
        }
        _require_same_collations(self.vocabularies, adapted)
        encoding = self if adapted == self.vocabularies else self.with_vocabularies(adapted)
        return encoding.with_tables({name: x.on(schema) for name, x in self.tables.items()})

    def in_order_of(self, old: Encoding) -> Encoding:
        """A torch module or a collate may take named inputs in the order in which they come."""
        is_in_order = list(old.sources) == list(self.sources)
        if is_in_order or old.sources.keys() != self.sources.keys():
            return self
        is_plain = type(self) in (Encoding, RawEncoding)  # a table's estimator matches its own
        return self.reading_from({x: self.features[x] for x in old.sources}) if is_plain else self

    def id_dropouts(self, *, has_label: bool) -> dict[Any, IdDropout]:
        """How training hides some ids, for each input that has any."""
        known = {name: x for name, x in self.vocabularies.items() if isinstance(x, KnownIds)}
        dropouts = {
            name: ids.id_dropout(len(known), may_be_label=not has_label)
            for name, ids in known.items()
            if ids.dropout != 0
        }
        for name, table in self.tables.items():
            dropouts |= grouped(name, table.id_dropouts(has_label=has_label))
        return dropouts

    def clocks(self) -> dict[str, Clock]:
        """The clock of each column whose time of day it reads."""
        return {x: one for table in self.tables.values() for x, one in table.clocks().items()}

    def only(self, names: Collection[str]) -> Encoding:
        """The encoding of some of its named inputs."""
        return self.reading_from({name: x for name, x in self.features.items() if name in names})

    def reading(self, column: str) -> Encoding:
        """This encoding of one column, with another column in its place."""
        return self.reading_from(column)

    def reading_from(self, features: Features) -> Encoding:
        """An encoding that makes a fitted model's inputs of other columns."""
        other = Encoding(features).with_vocabularies(self.vocabularies)
        if (self.vocabularies or self.tables) and not other.sources.keys() <= self.sources.keys():
            raise ConfigurationError(
                f"This model has {'vocabularies' if self.vocabularies else 'a TableEncoder'}, so "
                "features= must have the form and the names that it had in the fit: "
                f"{self.features!r}."
            )
        return other.with_tables(self.tables)

    def for_scoring(self) -> Encoding:
        """What the fitted model keeps, for an encoding that reads more columns in training."""
        return self

    def inputs(self, table: Table, dtype: np.dtype, unknown: Unknown = None) -> Inputs:
        inputs: Named = {}
        for name in self.sources:
            if name in self.tables:
                inputs |= grouped(name, self.tables[name].inputs(table, dtype, unknown))
            else:
                inputs[name] = self._make_input(name, table, dtype)
        return cast(Inputs, from_names(inputs))

    def _make_input(self, name: Name, table: Table, dtype: np.dtype) -> Input:
        if name not in self.vocabularies:
            return self._input(name, table, dtype)
        first, *crossed = columns = self.sources[name]
        values = table[first]
        if crossed:
            values = pa.StructArray.from_arrays([table[x] for x in columns], columns)
        return self.vocabularies[name].numbered(values, first)

    def _input(self, name: Name, table: Table, dtype: np.dtype) -> Input:
        columns = self.sources[name]
        keep = name is not None and _common_integer_dtype(table, columns) is not None
        parts = [to_numpy(table[one], one, dtype, keep_integers=keep) for one in columns]
        return side_by_side(parts, dtype) if name in self._joined or name is None else parts[0]

    def own_dtypes(self, table: Table, label: Label) -> dict[FieldName, np.dtype]:
        """The type of each field that is only a cast of integers, and so can be stored as those."""
        sources: dict[FieldName, list[str]] = {}
        sources |= {("label", name): [column] for name, column in by_name(label).items()}
        sources |= {("input", x): own for x, own in self.sources.items() if x not in self.tables}
        found = {name: _common_integer_dtype(table, columns) for name, columns in sources.items()}
        found |= {("input", name): stored_dtype(len(x)) for name, x in self.vocabularies.items()}
        return {name: dtype for name, dtype in found.items() if dtype is not None}

    def labels(self, column: pa.Array, name: str, dtype: np.dtype) -> Array | pa.Array:
        """Strings stay as they are until all of them are known, and can be numbered."""
        if is_text(column.type):
            refuse_nulls(column, name)
            return column
        labels = to_numpy(column, name, dtype, keep_integers=True)
        return labels.to_dense() if isinstance(labels, SparseBatch) else labels

    def in_memory(self, x: Any, dtype: np.dtype) -> Inputs:
        """Inputs from arrays in the form of `features`, or from records or a table."""
        x = by_columns(x, self.names)
        of_tables = {name: table.in_memory(x, dtype) for name, table in self.tables.items()}
        return self.beside_tables(of_tables, x, dtype) if of_tables else self._in_memory(x, dtype)

    def beside_tables(self, of_tables: Mapping[Any, Any], x: Any, dtype: np.dtype) -> Inputs:
        """All inputs, given those of each table. The others are made of `x`, as by `in_memory`."""
        inputs: Named = {}
        if others := self.without_tables():
            if isinstance(x, Mapping):  # a table's column may have the name of another input
                taken = {*self.columns} - {*others.columns}
                x = {name: one for name, one in x.items() if name not in taken}
            inputs = by_name(others.in_memory(x, dtype))
        for name, group in of_tables.items():
            inputs |= grouped(name, group)
        return _of_one_length(inputs)

    def _in_memory(self, x: Any, dtype: np.dtype) -> Inputs:
        if self.is_lone and self.vocabularies and not (is_table(x) or isinstance(x, Mapping)):
            x = self._as_lone_column(x)
        has_columns = isinstance(x, Mapping) and (self.is_lone or {*self.columns} <= {*x})
        # A cross's column may have the name of an input that reads another.
        is_of_columns = has_columns and any(map(self._is_cross, self.sources))
        if isinstance(x, Mapping) and self._input_keys <= x.keys() and not is_of_columns:
            return self._of_named_arrays(x, dtype)
        if is_table(x) or has_columns:
            return self.inputs(arrow_columns(x, self.columns), dtype)
        if not self.is_lone:
            raise DataError(f"This model takes a mapping with the inputs {[*self._input_keys]}.")
        return as_input(x, "x", dtype, keep_integers=False)

    @property
    def names(self) -> list[str]:
        """The names of its inputs and its columns. A mapping of values may use either."""
        return [*filter(None, self.sources), *self.columns]

    @property
    def _input_keys(self) -> KeysView[Name]:
        """What a mapping of inputs holds. A cross has no values but those of its columns."""
        each = (columns if self._is_cross(x) else [x] for x, columns in self.sources.items())
        return dict.fromkeys(key for keys in each for key in keys).keys()

    def _is_cross(self, name: Name) -> bool:
        return name in self.vocabularies and len(self.sources[name]) > 1

    def _as_lone_column(self, values: Any) -> dict[str, Any]:
        if len(self.columns) > 1:
            raise DataError(f"This model takes a table with the columns {self.columns}.")
        return {self.columns[0]: values}

    def _of_named_arrays(self, x: Mapping[str, Any], dtype: np.dtype) -> Inputs:
        named = {}
        for name, columns in self.sources.items():
            if self._is_cross(name):
                named[name] = self._make_input(name, arrow_columns(x, columns), dtype)
            elif name in self.vocabularies:
                named[name] = self.vocabularies[name].numbered(arrow_column(x[name], name), name)
            else:
                named[name] = as_input(x[name], name, dtype, keep_integers=True)
        return _of_one_length(named)


class RawEncoding(Encoding):
    """Each column as it is, for `collate`: numbers in numpy, and all else in Arrow."""

    def __init__(self, features: Features) -> None:
        super().__init__(features)
        if not isinstance(features, Mapping):
            features = {column: column for column in self.columns}
        super().__init__(features)
        self._arguments = (self.features,), {}

    def on(self, schema: Schema) -> Encoding:
        for name in self._joined - self.vocabularies.keys() - self.tables.keys():
            raise ConfigurationError(
                f"collate gets each column by itself, but the input {name!r} joins "
                f"{self.sources[name]}. List them in features=, and join them in collate."
            )
        return super().on(schema)

    def reading_from(self, features: Features) -> Encoding:
        """`collate` knows the columns by their old names, so a list takes those in order."""
        other = RawEncoding(features)
        if set(other.sources) == set(self.sources):
            return other.with_vocabularies(self.vocabularies).with_tables(self.tables)
        if len(self.sources) == 1 and self._joined and not isinstance(features, Mapping):
            return self.reading_from(dict.fromkeys(self.sources, features))  # a lone cross
        if isinstance(features, Mapping) or len(other.sources) != len(self.sources):
            raise ConfigurationError(
                f"This model's collate takes {list(self.sources)}. Map each of those to a column."
            )
        return self.reading_from(dict(zip(self.sources, other.columns, strict=True)))

    @property
    def numeric(self) -> list[str]:
        return []  # that depends on their types, and on collate

    def _input(self, name: Name, table: Table, dtype: np.dtype) -> Input:
        (column,) = self.sources[name]
        return _as_it_is(table[column], column, dtype)

    def labels(self, column: pa.Array, name: str, dtype: np.dtype) -> Array | pa.Array:
        if is_list(column.type):
            return _as_it_is(column, name, dtype)
        return super().labels(column, name, dtype)

    def _in_memory(self, x: Any, dtype: np.dtype) -> Inputs:
        """It also takes the plain values of a lone feature, such as a list of texts."""
        if not (is_table(x) or isinstance(x, Mapping)):
            x = self._as_lone_column(x)
        if isinstance(x, Mapping):
            named = (name for name in self.sources if name in x and not self._is_cross(name))
            x = {self.sources[name][0]: x[name] for name in named} | {**x}
        return self.inputs(arrow_columns(x, self.columns), dtype)


class InputFacts(NamedTuple):
    """The type and the shape of one row's input. Arrays of ids are padded to at least that."""

    name: Name
    dtype: str
    shape: Sequence[int]


@dataclass(frozen=True)
class ColumnFacts:
    """What a fit learned of its columns from all their rows. Its model reads them alike.

    Attributes:
        classes: For each column of string labels, its values in the order of their numbers.
        booleans: The named inputs that hold booleans.
        raw: The columns of text, bytes or arrays that only a `collate` reads.
        even: Those of them whose rows are arrays of one shape.
        inputs: What a row of each input is like. One that is raw has Arrow's name for its type.
        collations: Of the columns of string labels, where it is not the binary one.
        time_zones: For each raw column of timestamps, the zone in which `collate` gets them.
        doubles: The inputs, by name or "", whose values vary in digits that float32 lacks.
        element_names: Those of each Vector's elements, by its column's name in lower case.
    """

    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    booleans: Sequence[str] = ()
    raw: Sequence[str] = ()
    even: Sequence[str] = ()
    inputs: Sequence[InputFacts] = ()
    collations: Mapping[str, Collation] = field(default_factory=dict)
    time_zones: Mapping[str, str] = field(default_factory=dict)
    doubles: Sequence[str] = ()
    element_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> ColumnFacts:
        inputs: Any = [InputFacts(*one) for one in data.get("inputs", ())]
        collations: Any = {name: Collation(*x) for name, x in data.get("collations", {}).items()}
        return cls(**data | {"inputs": inputs, "collations": collations})


@dataclass(frozen=True)
class Columns:
    """The columns that a fit reads: its features, its labels and its row weight.

    Attributes:
        made: The labels that are no columns, since `collate` makes them.
        collations: Those that its labels have in the DataFrame, where not the binary one.
        label_vocabularies: For the labels that are ids, by name.
        group: A column whose rows with the same value are staged, weighed and judged as one.
    """

    encoding: Encoding
    label: Label
    weight: str | None = None
    made: Sequence[str] = ()
    facts: ColumnFacts = ColumnFacts()
    collations: Mapping[str, Collation] | None = None
    label_vocabularies: Mapping[Name, KnownIds] = field(default_factory=dict)
    group: str | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Columns:
        encoding = from_json(data["encoding"])
        if hashed := {name: HashedIds.from_json(**x) for name, x in data.get("hashed", ())}:
            encoding = encoding.with_vocabularies(hashed)
        encoding = encoding.with_tables({name: from_json(x) for name, x in data.get("tables", ())})
        facts = ColumnFacts.from_json(data.get("facts", {}))
        made, group = data.get("made", ()), data.get("group")
        return cls(encoding, data["label"], data["weight"], made, facts, group=group)

    def to_json(self) -> dict[str, Any]:
        """All that a model keeps but its `known_ids`, which have files."""
        numberings = self.encoding.vocabularies.items()
        hashed = [[name, asdict(x)] for name, x in numberings if isinstance(x, HashedIds)]
        own = self.encoding.tables.items()
        tables = [[name, to_json(x)] for name, x in own if x is not self.encoding]
        optional = {"hashed": hashed, "tables": tables, "group": self.group}
        return {
            "encoding": to_json(self.encoding),
            "label": self.label,
            "weight": self.weight,
            "made": self.made,
            "facts": asdict(self.facts),
        } | {key: x for key, x in optional.items() if x}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"label_vocabularies": {}} | state)  # which earlier releases lack

    def known_ids(self) -> dict[FieldName, KnownIds]:
        """The vocabularies of the inputs and the labels. Several may be the same object."""
        found: dict[FieldName, Numbering] = {}
        found |= {("input", name): x for name, x in self.encoding.vocabularies.items()}
        found |= {("label", name): x for name, x in self.label_vocabularies.items()}
        return {name: ids for name, ids in found.items() if isinstance(ids, KnownIds)}

    def with_known_ids(self, known: Mapping[FieldName, KnownIds]) -> Columns:
        """A copy with these vocabularies, in addition to its own or in their places."""
        inputs = {name: ids for (role, name), ids in known.items() if role == "input"}
        labels = {name: ids for (role, name), ids in known.items() if role == "label"}
        encoding = self.encoding
        if inputs:
            encoding = encoding.with_vocabularies({**encoding.vocabularies, **inputs})
        labels = {**self.label_vocabularies, **labels}
        return replace(self, encoding=encoding, label_vocabularies=labels)

    def on(self, schema: Schema) -> Columns:
        """Adapt its inputs and its labels to a frame."""
        labels = {}
        for name, known in self.label_vocabularies.items():
            if (column := schema[self.labels[name]]).depth:
                raise DataError(
                    f"A label is one id, but column {column.name!r} has arrays. Explode it, or "
                    "list it in features= and have collate make the label."
                )
            labels[name] = known.on(column)
        return replace(self, encoding=self.encoding.on(schema), label_vocabularies=labels)

    @cached_property
    def labels(self) -> dict[Any, str]:
        """The column of each label, by its name."""
        return by_name(self.label)

    @cached_property
    def label_columns(self) -> dict[Any, str]:
        """The column of each label that is read, and not made by `collate`."""
        return {name: x for name, x in self.labels.items() if x not in self.made}

    @property
    def names(self) -> list[str]:
        others = [name for name in (self.weight, self.group) if name is not None]
        return list(dict.fromkeys([*self.encoding.columns, *self.label_columns.values(), *others]))

    def sources(self, role: str, name: Name) -> list[str]:
        """The columns of one input or label."""
        return [self.label_columns[name]] if role == "label" else self.encoding.sources[name]

    def facts_for(self, other: Columns) -> ColumnFacts:
        """These facts, of the columns that have the same roles in `other`."""
        renamed = {x: other.label_columns.get(name) for name, x in self.label_columns.items()}
        for name, columns in self.encoding.sources.items():
            renamed |= zip(columns, other.encoding.sources.get(name, ()), strict=False)
        facts = self.facts
        return replace(
            facts,
            classes={renamed.get(x) or x: values for x, values in facts.classes.items()},
            raw=[renamed.get(column) or column for column in facts.raw],
            even=[renamed.get(column) or column for column in facts.even],
            collations={renamed.get(x) or x: one for x, one in facts.collations.items()},
            time_zones={renamed.get(x) or x: zone for x, zone in facts.time_zones.items()},
        )

    def on_clocks(self, x: Any) -> Any:
        """Rows in memory, with a time zone for each `datetime` that needs one."""
        clocks, zones = self.encoding.clocks(), self.facts.time_zones
        if not (clocks or zones):
            return x
        clocks |= {column: Clock(zone) for column, zone in zones.items()}
        sources = self.encoding.sources.items()
        clocks |= {name: clocks[own[0]] for name, own in sources if name and own[0] in zones}
        return on_clocks(x, clocks)

    def read(
        self,
        table: Table,
        dtype: np.dtype,
        label_dtype: np.dtype | None = None,
        unknown: Unknown = None,
    ) -> Batch:
        label_dtype = dtype if label_dtype is None else label_dtype
        inputs = self.encoding.inputs(table, dtype, unknown)
        labels = {
            name: self._label(name, table[column], column, label_dtype)
            for name, column in self.label_columns.items()
        }
        weights = None if self.weight is None else row_weights(table[self.weight], self.weight)
        return Batch(inputs, from_names(labels), weights)

    def own_dtypes(self, table: Table) -> dict[FieldName, np.dtype]:
        """As `Encoding.own_dtypes`. A label's number may be larger than its id."""
        dtypes = self.encoding.own_dtypes(table, self.label_columns)
        numbered = self.label_vocabularies.items()
        return dtypes | {("label", name): stored_dtype(len(known)) for name, known in numbered}

    def _label(self, name: Name, values: pa.Array, column: str, dtype: np.dtype) -> Labels:
        if name not in self.label_vocabularies:
            return self.encoding.labels(values, column, dtype)
        if pa.types.is_floating(values.type):  # pandas writes a gap among integers as NaN
            values = pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
        refuse_nulls(values, column)
        return self.label_vocabularies[name].numbered(values, column)


def label_key(columns: Columns, name: Name) -> str:
    """What `Model.vocabularies` calls a label's: its column, unless an input has that name."""
    column, encoding = columns.labels[name], columns.encoding
    taken = {x or lone_name(encoding.sources[x]) for x in encoding.vocabularies}
    return f"label {column}" if column in taken else column


def _require_same_collations(given: Mapping[Any, Numbering], adapted: Mapping[Any, Any]) -> None:
    """Inputs that `Hashed.reading` has made of one another must give an id the same bucket."""
    first_names: dict[int, Any] = {}
    for name, ids in given.items():
        first = first_names.setdefault(id(ids), name)
        if isinstance(ids, HashedIds) and adapted[name].collations != adapted[first].collations:
            raise DataError(
                f"The inputs {first!r} and {name!r} are to be hashed alike, but their columns have "
                f"the collations {adapted[first].collations} and {adapted[name].collations}. Give "
                "them the same."
            )


def _of_one_length(inputs: Named) -> Inputs:
    if len({len(value) for value in inputs.values()}) > 1:
        lengths = {name: len(value) for name, value in inputs.items()}
        raise DataError(f"The inputs have different numbers of rows: {lengths}.")
    return cast(Inputs, from_names(inputs))


def _as_it_is(column: pa.Array, name: str, dtype: np.dtype) -> Input:
    kind = column.type
    if (own := integer_dtype(kind)) is not None and not is_list(kind):
        return cast(Array, to_numpy(column, name, dtype, keep_integers=True)).astype(own)
    if pa.types.is_floating(kind):
        return to_numpy(column, name, numpy_dtype(kind), keep_integers=False)
    if pa.types.is_decimal(kind):
        return to_numpy(column, name, np.dtype(np.float64), keep_integers=False)
    if pa.types.is_struct(kind):  # a Vector
        return to_numpy(column, name, dtype, keep_integers=False)
    while is_list(kind):
        kind = kind.value_type
    if pa.types.is_nested(kind):
        raise DataError(f"Column {name!r} has arrays of {kind}. Make each field a column.")
    return column


def _common_integer_dtype(table: Table, columns: Sequence[str]) -> np.dtype | None:
    dtypes = [integer_dtype(table[name].type) for name in columns]
    whole = [dtype for dtype in dtypes if dtype is not None]
    return np.result_type(*set(whole)) if len(whole) == len(dtypes) else None


def side_by_side(parts: list[Input], dtype: np.dtype) -> Input:
    if len(parts) == 1 and len(parts[0].shape) > 1:
        return parts[0]
    flat = [
        part if isinstance(part, SparseBatch) else part.reshape(len(part), -1) for part in parts
    ]
    dense = [part for part in flat if isinstance(part, np.ndarray)]
    if len(dense) < len(flat):
        return _join_sparse(flat, dtype)
    mixed = any(part.dtype.kind == "f" for part in dense)
    return np.concatenate(dense, axis=1, dtype=dtype if mixed else np.int64)


def _join_sparse(parts: list[Input], dtype: np.dtype) -> SparseBatch:
    sparse = [one if isinstance(one, SparseBatch) else SparseBatch.from_dense(one) for one in parts]
    offsets = np.cumsum([0, *(part.width for part in sparse)])
    order = np.argsort(np.concatenate([part.row_numbers() for part in sparse]), kind="stable")
    return SparseBatch(
        np.sum([part.counts for part in sparse], axis=0),
        np.concatenate([part.columns + at for part, at in zip(sparse, offsets, strict=False)])[
            order
        ],
        np.concatenate([part.values for part in sparse], dtype=dtype)[order],
        int(offsets[-1]),
    )


def row_weights(column: pa.Array, name: str) -> Array:
    weights = to_numpy(column, name, np.dtype(np.float64), keep_integers=False)
    if isinstance(weights, SparseBatch) or weights.ndim != 1:
        raise DataError(f"Column {name!r} has arrays, but a row's weight is one number.")
    if weights.min() < 0:
        raise DataError(f"Column {name!r} has the weight {weights.min():g}. None may be negative.")
    return weights
