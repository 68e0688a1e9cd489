"""From a regressor's options to its objective's label, and the check of all rows for its range."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.data.columns import Table, row_weights
from sparktrain.data.kinds import NUMBERS
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.fit import EstimatorFit
from sparktrain.ml.options import Options
from sparktrain.tabular.columns import Column, OffsetColumn, label_for
from sparktrain.tabular.columns.labels import OBJECTIVES, AmountLabel, LabelSample
from sparktrain.tabular.fitting.rows import KEY

_DRAW = "sparktrain draw"
_SAMPLE_ROWS = 50_000
_SHOWN_FEATURES, _SHOWN_CHARACTERS = 6, 40


def objective_of(options: Options) -> type[AmountLabel]:
    """The class of the label. A Param of another objective is refused, since it has no effect."""
    kind = OBJECTIVES[one_of("loss", options.loss, OBJECTIVES)]
    for param in sorted(options.given - kind.PARAMS.keys()):
        owners = [repr(x) for x, other in OBJECTIVES.items() if param in other.PARAMS]
        if owners and getattr(options, param) not in ("", None):  # which name no column
            raise ConfigurationError(
                f"{param} is for the loss {' or '.join(owners)}, but the loss is "
                f"{kind.objective!r}. Choose that loss, or leave {param} unset."
            )
    return kind


def with_objective(columns: Sequence[Column], schema: Schema, options: Options) -> list[Any]:
    """Give the offset its role among the features, and add the label."""
    kind, plain = objective_of(options), label_for(schema[options.labelCol], classifies=False)
    own = {field: getattr(options, x) for x, field in kind.PARAMS.items() if x in options.given}
    own.pop("offset", None)
    if options.offsetCol:
        offset = _offset_for(schema[options.offsetCol])
        columns = [*(one for one in columns if one.name != offset.name), offset]
        if len(columns) == 1:
            raise ConfigurationError(
                f"Nothing is learned from the offset {offset.name!r}, and there is no other "
                "feature. Name some in featuresCols."
            )
        own["offset"] = offset.name
    return [*columns, kind(name=plain.name, kind=plain.kind, **own)]


def _offset_for(field: Field) -> OffsetColumn:
    if field.kind not in NUMBERS:
        raise DataError(f"The offset {field.name!r} is a {field.type_name}. Cast it to a number.")
    return OffsetColumn(name=field.name, kind=field.kind)


def survey(fit: EstimatorFit, columns: Sequence[Any]) -> Any:
    """Refuse rows that the last of `columns` can't learn from, and fit that label to the others.

    It takes a pass of its own, since it reads the label, the offset and the weight together.
    """
    label, rows, schema = columns[-1], fit.keyed.rows, fit.shared.frame.schema
    if not label.surveys_rows:
        return label
    offset = next((one for one in columns if isinstance(one, OffsetColumn)), None)
    weight = schema[fit.options.weightCol].name if fit.options.weightCol else None
    checked = [label, offset] if offset else [label]
    names = list(dict.fromkeys([*(one.name for one in checked), *filter(None, [weight])]))
    frame = rows.with_column(_DRAW, rows.draw(KEY, 0)).frame
    work = partial(_survey, label, offset, weight, _SAMPLE_ROWS / fit.keyed.count)
    found = frame.map([*names, _DRAW], work, "checking the labels")
    wrong: Counter[str] = sum((counts for counts, _ in found), Counter())
    for column in checked:
        if count := wrong[column.name]:
            shown = [*(one.name for one in columns[:-1][:_SHOWN_FEATURES]), *names]
            find = partial(_first_wrong_row, column)
            _, row = min(frame.map([*dict.fromkeys(shown), KEY], find, "finding a wrong label"))
            raise DataError(
                f"In {count:,} of {fit.keyed.count:,} rows, column {column.name!r} is out of "
                f"range, such as {row}. {column.range_rule}"
            )
    sample = np.concatenate([part for _, parts in found for part in parts], axis=1)
    sample = sample[:, np.lexsort(sample)]  # so that sums don't depend on the partitioning
    if not sample[1].any():  # all weights are 0, which staging refuses if it holds for all rows
        sample[1] = 1
    return label.fit_to(LabelSample(*sample[:, sample[1] > 0]))


def _survey(
    label: AmountLabel,
    offset: OffsetColumn | None,
    weight: str | None,
    share: float,
    tables: Iterator[Table],
    tick: Callable[[], None],
) -> tuple[Counter[str], list[Array]]:
    """Count each column's wrong values, and draw a `share` of the rows as a `LabelSample`."""
    wrong: Counter[str] = Counter()
    parts = []
    for table in tables:
        amounts = label.numbers(table[label.name])
        wrong[label.name] += int(label.out_of_range(amounts).sum())
        offsets = np.zeros(len(amounts))
        if offset:
            offsets = offset.numbers(table[offset.name])
            wrong[offset.name] += int(offset.out_of_range(offsets).sum())
        weights = row_weights(table[weight], weight) if weight else np.ones(len(amounts))
        parts.append(np.array([amounts, weights, offsets])[:, table[_DRAW].to_numpy() < share])
    return wrong, parts


def _first_wrong_row(
    column: AmountLabel | OffsetColumn, tables: Iterator[Table], tick: Callable[[], None]
) -> tuple[float, str]:
    """The one with the least key, so that the same row is named in any partitioning."""
    first = np.inf, ""
    for table in tables:
        if len(places := np.flatnonzero(column.out_of_range(column.numbers(table[column.name])))):
            at = places[table[KEY].to_numpy()[places].argmin()]
            values = (f"{name}={_shown(x[at])}" for name, x in table.items() if name != KEY)
            first = min(first, (table[KEY][at].as_py(), f"[{', '.join(values)}]"))
    return first


def _shown(value: pa.Scalar) -> str:
    text = repr(plain) if isinstance(plain := value.as_py(), str) else str(plain)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
