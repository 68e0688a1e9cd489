"""Columns whose values suggest another role than their type gives them."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.keys import folded
from sparktrain.data.ragged import is_text
from sparktrain.tabular import raw
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.known import key_rule
from sparktrain.tabular.spelling import guess_kind
from sparktrain.tabular.text.numbers import matches
from sparktrain.tabular.text.profiles import WORDY

SHOWN_CHARACTERS = 200  # as much of a string as is looked at
_LEAST_ROWS = 30
_FEW_VALUES = 20  # so few numbers are learned as well as categories
_MOST_EXAMINED = 1000
_NAME_OF_CODE = re.compile(r"(?i:(^|[\W_])(id|code|zip|(zip|post)code))$|[a-z](Id|ID|Code)$")


def of_column(spec: Spec, sample: pa.Array, rows: int) -> Spec:
    """A "doubt" for the column's spec, or nothing."""
    if spec["role"] == "number":
        doubt = _of_numbers(spec, sample, rows)
    elif spec["role"] in ("category", "ignored") and is_text(sample.type):
        doubt = None if spec.get("chosen") else _of_strings(spec, sample)
    elif spec["role"] == "class" and spec["type"] == "string":
        doubt = _of_labels(spec, sample)
    else:
        doubt = None
    return {"doubt": f"Column {spec['name']!r} {doubt}"} if doubt else {}


def _of_numbers(spec: Spec, sample: pa.Array, rows: int) -> str | None:
    values = raw.numbers(sample, spec["name"], "number")[:, 0]
    values = values[np.isfinite(values)]
    if len(values) < _LEAST_ROWS or (values % 1).any():
        return None
    distinct = len(np.unique(values))
    if distinct == len(sample) and spec["most"][0] - spec["least"][0] < 4 * rows:
        return (
            "looks like a row number. If the rows were sorted, it gives away the label, and the "
            "scores are too good. Leave it out of featuresCols."
        )
    if distinct > 2 and _NAME_OF_CODE.search(spec["name"]):
        return "is named like a code, but is taken for an amount. List a code in categoricalCols."
    return None


def _of_strings(spec: Spec, sample: pa.Array) -> str | None:
    values = pc.utf8_slice_codeunits(sample.drop_null(), 0, SHOWN_CHARACTERS).unique().sort()
    if not len(values):
        return None
    examined = values[:: len(values) // _MOST_EXAMINED + 1]
    example, kind = examined[len(examined) // 2].as_py()[:60], guess_kind(examined)
    if kind and len(values) > _FEW_VALUES:
        return (
            f"holds {kind}s as strings, such as {example!r}, so they have no order. Cast it to "
            "that type or, if they are codes, list it in categoricalCols."
        )
    if spec.get("rare_share", 1) > 0.5 and matches(examined, WORDY).mean() > 0.5:
        return f"looks like free text, such as {example!r}. To learn from it, list it in textCols."
    return None


def _of_labels(spec: Spec, sample: pa.Array) -> str | None:
    """Only `caseSensitive=False` leaves a spelling that is no class by the column's collation."""
    keys, classes = key_rule(spec).keys, pa.array(spec["classes"])
    others = sample.filter(pc.invert(pc.is_in(keys(sample), keys(classes)))).unique().sort()
    if not len(others):
        return None
    at = pc.index(keys(folded(classes)), keys(folded(others))[0]).as_py()
    return (
        f"has the labels {spec['classes'][at]!r} and {others[0].as_py()!r}, which are taken for "
        "one class. To keep them apart, turn on caseSensitive."
    )
