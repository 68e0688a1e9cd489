"""What a ranker's fit adds to that of any table: it counts groups where others count rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sparktrain.data.columns import Table, row_weights
from sparktrain.data.kinds import NUMBERS
from sparktrain.data.schema import Schema
from sparktrain.data.shards.groups import group_sizes, group_weights, whole_groups
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.fit import EstimatorFit
from sparktrain.ml.held_out.split import Split
from sparktrain.ml.options import Options
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns.labels import RelevanceLabel
from sparktrain.tabular.groups import GroupDefaults


class _Counts(NamedTuple):
    """So many groups. The `useful` ones have a weight, a relevant row and another row."""

    groups: int
    useful: int
    largest: int


def relevance_label(schema: Schema, options: Options) -> RelevanceLabel:
    """Check the types of the label and of the group. A boolean, such as a click, is 0 or 1."""
    label, group = schema[options.labelCol], schema[str(options.groupCol)]
    if label.kind not in (*NUMBERS, "boolean", "null"):
        raise DataError(f"The label {label.name!r} is a {label.type_name}. Cast it to a number.")
    if group.name == label.name:
        raise ConfigurationError(f"{group.name!r} is both groupCol and labelCol. Name another.")
    return RelevanceLabel(name=label.name, kind="number")


def with_group_defaults(fit: EstimatorFit, label: RelevanceLabel) -> EstimatorFit:
    """Check and count the groups, and have the batches and the held-out share suit them."""
    counts = _count(fit, fit.keyed.rows.frame, label)
    if not counts.useful:
        raise DataError(
            f"A ranker learns from groups that have two or more rows, a relevance above 0 and a "
            f"weight, but none of the {counts.groups:,} in column {fit.group!r} does. Check "
            "both groupCol and labelCol."
        )
    return replace(fit, defaults=GroupDefaults(fit.keyed.count, *counts))


def with_useful_groups(fit: EstimatorFit, split: Split, label: RelevanceLabel) -> Split:
    """Few groups may all fall on one side. Held-out ones that say nothing aren't validated on."""
    if split.validation is None:
        return split
    options = fit.options
    if not _count(fit, split.train, label).useful:
        raise _no_useful_group("training")
    if _count(fit, split.validation, label).useful:
        return split
    if options.validationFraction or options.validationIndicatorCol:
        raise _no_useful_group("held-out")
    return fit.shared.once(("unvalidated", id(split)), lambda _: _without_validation(split))


def _without_validation(split: Split) -> Split:
    return split.all_rows or split._replace(validation=None)


def _no_useful_group(which: str) -> DataError:
    return DataError(
        f"No {which} group has both a relevant row and another. Groups are held out whole, even "
        "if only one of their rows is marked. Hold out other groups, or set validationFraction=0."
    )


def _count(fit: EstimatorFit, frame: Frame, label: RelevanceLabel) -> _Counts:
    group, given = str(fit.group), fit.options.weightCol
    weight = frame.schema[given].name if given else None

    def count(_: object) -> tuple[Frame, _Counts]:
        names = list(dict.fromkeys(filter(None, (group, label.name, weight))))
        work = partial(_count_partition, group, label, weight)
        found = frame.grouped(group).map(names, work, "counting groups")
        groups, useful, largest = zip((0, 0, 0), *found, strict=True)
        return frame, _Counts(sum(groups), sum(useful), max(largest))

    # The frame is kept beside its counts, so that no other one gets its id.
    return fit.shared.once(("groups", id(frame), group, label.name, weight), count)[1]


def _count_partition(
    group: str,
    label: RelevanceLabel,
    weight: str | None,
    tables: Iterator[Table],
    tick: Callable[[], None],
) -> tuple[int, int, int]:
    groups = useful = largest = 0
    for table in whole_groups(tables, group):
        sizes = group_sizes(table[group], group)
        best = np.maximum.reduceat(label.numbers(table[label.name]), np.cumsum(sizes) - sizes)
        is_useful = (sizes > 1) & (best > 0)
        if weight:
            weights = row_weights(table[weight], weight)
            is_useful &= group_weights(weights, sizes, table[group], weight) > 0
        groups, useful = groups + len(sizes), useful + int(is_useful.sum())
        largest = max(largest, int(sizes.max()))
    return groups, useful, largest
