"""Starting from a fitted model: which of its inputs and weights are which of this fit's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain.data.columns import (
    Columns,
    Encoding,
    RawEncoding,
    keeps_numbers,
    label_key,
    lone_name,
)
from sparktrain.data.hashed import HashedIds
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.objective.terms import unwrap
from sparktrain.optim.checking import require_keeps_weights
from sparktrain.state.arrays import (
    AnyArray,
    ContinuedArray,
    DerivedArray,
    Reference,
    chunks_of,
    load,
    spans,
)

Growth: TypeAlias = tuple[int, int]  # the length of an axis, then and now

_OF_CLASSES = "CrossEntropyLoss", "NLLLoss"


class NewRows(NamedTuple):
    """What may be asked of the rows of the new fit.

    Attributes:
        new_labels: Of a column, its known labels and a limit: so many of the others, sorted.
    """

    has_column: Callable[[str], bool]
    new_labels: Callable[[str, Sequence[str], int], list[str]]


def carry_over(
    spec: TrainingSpec,
    columns: Columns,
    rows: NewRows,
    old_columns: Columns,
    old_weights: Mapping[str, AnyArray],
) -> tuple[Columns, dict[str, AnyArray]]:
    """The fit's columns and its first weights, with which it answers as the old model does."""
    for optimizer in spec.distinct_optimizers:
        require_keeps_weights(optimizer)
    vocabularies = []
    if type(columns.encoding) in (Encoding, RawEncoding):  # a table's estimator matches its own
        _require_same_roles("label", old_columns.label_columns, columns.label_columns)
        old = old_columns.encoding
        new = columns.encoding.in_order_of(old)
        columns = replace(columns, encoding=new)
        for then, now in _paired_inputs(old, new):
            _require_same_table(old.tables.get(then), new.tables.get(now), then)
            vocabularies += _vocabulary_growth(old, then, new, now)
            _require_same_columns(old.sources[then], new.sources[now], now, rows)
    facts = old_columns.facts_for(columns)
    shapes = _shapes(spec, old_weights)
    of_ids = {*vocabularies, *_grown_tables(spec, shapes, old_weights, vocabularies)}
    of_ids |= {*_label_growth(old_columns, columns)}
    outputs = _grown_outputs(spec, shapes, old_weights, of_ids, facts.classes)
    classes = _with_new_classes(facts.classes, outputs, of_ids, rows)
    first = {x: _first_value(spec, x, old_weights.get(x)) for x in spec.parameters | spec.buffers}
    return replace(columns, facts=replace(facts, classes=classes)), first


def _require_same_roles(role: str, old: Mapping[Any, str], new: Mapping[Any, str]) -> None:
    """A named input or label may read a new column, but not one that another name had."""
    for name in old.keys() & new.keys():
        if new[name] != old[name] and new[name] in old.values():
            raise ConfigurationError(
                f"The {role} {name!r} reads {new[name]!r}, but in initial= that column was another "
                f"{role}: it has {dict(old)}. Keep each column in its role, or fit without initial."
            )


def _paired_inputs(old: Encoding, new: Encoding) -> list[tuple[Any, Any]]:
    """Each input's name, then and now. A lone input needs none, and a collate's are columns."""
    if len(old.sources) == len(new.sources) == 1:
        return [(*old.sources, *new.sources)]
    if type(old) is not type(new) and set(old.columns) == set(new.columns):
        names = {tuple(columns): name for name, columns in new.sources.items()}
        then = {name: tuple(columns) for name, columns in old.sources.items()}
        return [(name, names[columns]) for name, columns in then.items() if columns in names]
    if old.sources.keys() - new.sources.keys() and new.sources.keys() - old.sources.keys():
        raise ConfigurationError(
            f"Inputs are matched by name, but initial= has {_inputs(old)} and this fit has "
            f"{_inputs(new)}. Give them the names that they had, or fit without initial."
        )
    read = ({name: ", ".join(x) for name, x in one.sources.items()} for one in (old, new))
    _require_same_roles("input", *read)
    return [(name, name) for name in old.sources if name in new.sources]


def _inputs(encoding: Encoding) -> list[str]:
    return encoding.sources.get(None) or list(encoding.sources)


def _require_same_table(before: Any, after: Any, name: str | None) -> None:
    """Weights learned for one encoder's bins and categories mean nothing for another's."""
    if before is None and after is not None:
        raise ConfigurationError(
            "initial= took these columns as they are, and features= has a TableEncoder for them. "
            "Name the columns themselves, or fit without initial."
        )
    if before is not None and not (after is not None and after.encodes_like(before)):
        raise ConfigurationError(
            "initial= encoded its table otherwise, so its weights would misread the columns. Use "
            f"initial.encoders[{name or 'table'!r}] in features=, or fit without initial."
        )


def _vocabulary_growth(old: Encoding, then: Any, new: Encoding, now: Any) -> list[Growth]:
    """Find how a vocabulary grew. It raises unless the old ids keep their numbers."""
    before, after = old.vocabularies.get(then), new.vocabularies.get(now)
    key = then or lone_name(old.columns)
    if before is None and after is None:
        return []
    if before is None:
        raise ConfigurationError(
            f"initial= took the numbers of {key!r} as they are, and a vocabulary would give them "
            "each other's rows. Name the column itself in features=, or fit without initial."
        )
    if after is None or not keeps_numbers(before, after):
        extend = "" if isinstance(before, HashedIds) else ".extend(df)"
        raise ConfigurationError(
            f"The ids of {key!r} have other numbers than in initial=, so they would get each "
            f"other's rows. Use initial.vocabularies[{key!r}]{extend} in features=."
        )
    return [(len(before), len(after))]


def _label_growth(old: Columns, new: Columns) -> Iterator[Growth]:
    """Find how the labels' vocabularies grew. It raises unless the old ids keep their outputs."""
    are_lone = len(old.labels) == len(new.labels) == 1
    pairs = [(*old.labels, *new.labels)] if are_lone else [(x, x) for x in old.labels]
    for then, now in (pair for pair in pairs if pair[1] in new.labels):
        before, after = old.label_vocabularies.get(then), new.label_vocabularies.get(now)
        column = old.labels[then]
        if before is None and after is not None:
            raise ConfigurationError(
                f"initial= had no vocabulary for the label {column!r}, and one would give its "
                "classes each other's outputs. Name the column itself in label=, or fit without "
                "initial."
            )
        if before is None:
            continue
        if after is None or not keeps_numbers(before, after):
            raise ConfigurationError(
                f"The ids of the label {column!r} have other numbers than in initial=, so they "
                f"would get each other's outputs. In label=, use "
                f"initial.vocabularies[{label_key(old, then)!r}].extend(df)."
            )
        yield len(before), len(after)


def _require_same_columns(old: list[str], new: list[str], name: str | None, rows: NewRows) -> None:
    """Weights follow an input's columns by their places. A lone column may have been renamed."""
    before, after = ([column.lower() for column in one] for one in (old, new))  # as Spark does
    is_renamed = len(old) == len(new) == 1 and (name is not None or not rows.has_column(old[0]))
    if before == after or is_renamed:
        return
    if sorted(before) == sorted(after):
        raise ConfigurationError(
            f"initial= read the columns in the order {old[:20]}, and its weights follow them. List "
            "them in that order."
        )
    raise ConfigurationError(
        f"Columns are matched by name, but initial= read {old[:20]} where this fit reads "
        f"{new[:20]}. Give them the names that they had, or fit without initial."
    )


def _shapes(spec: TrainingSpec, old: Mapping[str, AnyArray]) -> dict[str, tuple[int, ...]]:
    """Give the shape of each array that both networks have. Only a loss's may be in just one."""
    own = {name: one.shape for name, one in spec.parameters.items()}
    own |= {name: one.value.shape for name, one in spec.buffers.items()}
    shapes = {name: own[owner] for name, owner in spec.owners.items()}
    for name in shapes.keys() - old.keys() - spec.later_names:
        raise _mismatch_error(name, None, shapes[name])
    for name in old.keys() - shapes.keys():
        if not name.startswith("loss."):
            raise _mismatch_error(name, old[name].shape, None)
    for name, owner in spec.owners.items():
        is_now_tied = name != owner and name in old and owner in old
        if is_now_tied and not _are_equal(old[name], old[owner]):
            raise ConfigurationError(
                f"{name!r} is tied to {owner!r}, but in initial= they differ. Untie them, or fit "
                "without initial."
            )
    return {name: shape for name, shape in shapes.items() if name in old}


def _grown_outputs(
    spec: TrainingSpec,
    shapes: Mapping[str, tuple[int, ...]],
    old: Mapping[str, AnyArray],
    of_ids: Collection[Growth],
    classes: Mapping[str, Sequence[str]],
) -> set[Growth]:
    """How layers may have grown for new classes. It raises for a change that has no reason."""
    losses = map(unwrap, spec.objective.losses.values())
    numbers_classes = not classes and any(type(one).__name__ in _OF_CLASSES for one in losses)
    outputs = set()
    for name, shape in shapes.items():
        if len(shape) != len(old[name].shape):
            raise _mismatch_error(name, old[name].shape, shape)
        for axis, (then, now) in enumerate(zip(old[name].shape, shape, strict=True)):
            # A hidden layer grows along its first axis too, but then the next one along its second.
            had_classes = then > 1 if numbers_classes else then in map(len, classes.values())
            if had_classes and axis == 0 and now > then:
                outputs.add((then, now))
            elif then != now and (then, now) not in of_ids:
                raise _mismatch_error(name, old[name].shape, shape)
    return outputs


def _grown_tables(
    spec: TrainingSpec,
    shapes: Mapping[str, tuple[int, ...]],
    old: Mapping[str, AnyArray],
    vocabularies: Sequence[Growth],
) -> Iterator[Growth]:
    """An id is its row's number, so an embedding table may always get more rows at its end."""
    groups = [*itertools.combinations(vocabularies, 2), vocabularies]
    shared = {tuple(np.sum(some, axis=0)) for some in groups if len(some) > 1} - {*vocabularies}
    for prefix, module in spec.network.named_modules():
        for name in (f"{prefix}.{own}".lstrip(".") for own in module.table_names()):
            if name not in shapes or old[name].shape[0] >= shapes[name][0]:
                continue
            if (growth := (old[name].shape[0], shapes[name][0])) in shared:
                raise ConfigurationError(
                    f"{name!r} holds the rows of several vocabularies, so its old rows may have "
                    "moved. Give each vocabulary a table of its own, or fit without initial."
                )
            yield growth


def _with_new_classes(
    classes: Mapping[str, Sequence[str]],
    outputs: Collection[Growth],
    of_ids: Collection[Growth],
    rows: NewRows,
) -> dict[str, Sequence[str]]:
    """Known labels keep their numbers, and new ones get those of the outputs that were added."""
    extended = dict(classes)
    for then, now in outputs if classes else ():
        columns = [name for name, known in classes.items() if len(known) == then]
        found = {name: rows.new_labels(name, classes[name], now - then + 1) for name in columns}
        fitting = [name for name in columns if then + len(found[name]) == now]
        if not fitting and (then, now) not in of_ids:
            raise ConfigurationError(
                f"An output layer has grown from {then} classes in initial= to {now}, but the new "
                f"labels are {found}. Give it one more output for each new label."
            )
        extended |= {name: [*classes[name], *found[name]] for name in fitting}
    return extended


def _are_equal(one: AnyArray, other: AnyArray) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    bounds = spans(0, one.size, one.dtype.itemsize)
    pairs = ([np.concatenate([*chunks_of(x, *span)]) for x in (one, other)] for span in bounds)
    return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)


def _first_value(spec: TrainingSpec, name: str, old: AnyArray | None) -> AnyArray:
    """Start from the old array. Any rows that it has gained start as in a fresh fit."""
    if old is not None and name in spec.parameters and old.shape == spec.parameters[name].shape:
        dtype = np.dtype(spec.parameters[name].dtype or spec.dtype)
        if not isinstance(old, Reference):
            return old.astype(dtype)
        return old if old.dtype == dtype else DerivedArray(old, np.asarray, dtype)
    first = spec.first_value(name)
    if old is None:
        return first
    if isinstance(first, Reference) and old.shape[1:] == first.shape[1:]:
        return ContinuedArray(old, first)
    first = load(first)
    first[tuple(map(slice, old.shape))] = load(old)
    return first


def _mismatch_error(name: str, then: object, now: object) -> ConfigurationError:
    return ConfigurationError(
        f"initial= is another network: {name!r} has shape {then} there and {now} here. A layer may "
        "grow only with a vocabulary, an embedding table or the classes."
    )
