"""What a request to MLflow's server makes of each column, and how to get its values back.

JSON and CSV have no dates or bytes, and CSV has no arrays. MLflow also guesses the type of each
column of a CSV, which makes 7 of 007.
"""

from __future__ import annotations

import base64
import datetime
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Columns, InputFacts, RawEncoding
from sparktrain.data.hashed import HashedIds
from sparktrain.data.time_zones import arrow_zone
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import DataError
from sparktrain.tabular.columns import Feature


class RequestColumn(NamedTuple):
    """How a column travels.

    Attributes:
        is_text: Whether its values are strings in JSON too.
        is_verbatim: Whether a CSV's cells must stay as they are written.
        read: Gives the value that a text stands for, if that is no text.
    """

    is_text: bool = False
    is_verbatim: bool = False
    may_be_array: bool = False
    read: Callable[[str], Any] | None = None


def request_columns(columns: Columns) -> dict[str, RequestColumn]:
    encoding = columns.encoding
    facts = {one.name: one for one in columns.facts.inputs}
    found: dict[str, RequestColumn] = {}
    for name, sources in encoding.sources.items():
        if name in encoding.tables:
            for feature in encoding.tables[name].used:
                found.setdefault(feature.name, _of_feature(feature))
            continue
        if isinstance(ids := encoding.vocabularies.get(name), HashedIds):
            for source, one in zip(sources, ids.columns, strict=True):
                as_ids = RequestColumn(may_be_array=True) if one.is_array else _of_keys(one.kind)
                found.setdefault(source, as_ids)  # another input may be stricter about its type
            continue
        if ids is not None:
            column = _of_ids(ids, facts.get(name))
        elif isinstance(encoding, RawEncoding):
            column = _of_raw_column(facts.get(name))
        else:
            column = RequestColumn(may_be_array=True)
        found |= dict.fromkeys(sources, column)
    return found


def restore_values(data: Any, columns: Mapping[str, RequestColumn]) -> Any:
    """In records, columns or a frame, replace each text by the value that it stands for."""
    import pandas as pd

    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return [restore_values(record, columns) for record in data]
    if isinstance(data, Mapping):
        readers = {name: one.read for name, one in columns.items() if one.read and name in data}
        return {**data, **{name: _read(data[name], name, x) for name, x in readers.items()}}
    if not isinstance(data, pd.DataFrame):
        return data
    data = data.copy(deep=False)
    for name, column in columns.items():
        read = _array if column.may_be_array else column.read
        if read and name in data and data[name].dtype.kind == "O":
            data[name] = pd.Series(_read(data[name], name, read), data.index, object)
    return data


def _of_feature(feature: Feature) -> RequestColumn:
    if feature.is_array:
        return RequestColumn(may_be_array=True)
    if feature.text_kind in ("category", "text"):
        return _of_keys(feature.kind)
    has_decimal_comma = feature.spelling is not None and feature.spelling.mark == ","
    return RequestColumn(is_verbatim=has_decimal_comma)  # to pandas, 1.000 would be 1


def _of_ids(known: KnownIds, facts: InputFacts | None) -> RequestColumn:
    if facts and facts.shape:
        return RequestColumn(may_be_array=True)
    return _of_keys("integer" if known.are_integers else known.rule.kind)


def _of_keys(kind: str | None) -> RequestColumn:
    """Integers stay text too, since one gap would make doubles of them."""
    return RequestColumn(
        is_text=kind in ("string", "binary"),
        is_verbatim=kind not in ("float", "double"),
        read=_bytes if kind == "binary" else None,
    )


def _of_raw_column(facts: InputFacts | None) -> RequestColumn:
    """A model may have been saved without the type, which is Arrow's name for it."""
    kind = facts.dtype if facts else ""
    if kind.endswith(("string", "binary")):
        return _of_keys(kind.removeprefix("large_"))
    if kind.startswith("date"):
        return RequestColumn(read=lambda text: _moment(text, None).date())
    if moments := re.fullmatch(r"timestamp\[\w+(?:, tz=(.+))?\]", kind):
        return RequestColumn(read=partial(_moment, zone=moments[1] and arrow_zone(moments[1])))
    return RequestColumn(may_be_array=bool(kind))


def _read(values: Any, name: str, read: Callable[[str], Any]) -> Any:
    if isinstance(values, str):
        try:
            return read(values)
        except ValueError as error:
            raise DataError(f"Column {name!r} has {values[:80]!r}. {error}") from None
    if isinstance(values, list) or (np.ndim(values) == 1 and not isinstance(values, pa.Array)):
        return [_read(one, name, read) if isinstance(one, str) else one for one in values]
    return values


def _array(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith("[") else text
    except ValueError:
        raise ValueError('Write an array as JSON, such as [1, 2] or ["a", "b"].') from None


def _bytes(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("Send bytes in base64.") from None


def _moment(text: str, zone: str | None) -> datetime.datetime:
    """Read a moment as `collate` got it. One without a zone is read by the clock in `zone`."""
    import pandas as pd

    if not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError("Write it as in ISO 8601, such as 2024-01-31T18:30:00Z.")
    moment = pd.Timestamp(str(text))
    if zone and moment.tz:
        moment = moment.tz_convert(zone)
    else:
        moment = moment.tz_localize(zone, ambiguous=True, nonexistent=pd.Timedelta(hours=1))
    return moment.to_pydatetime(warn=False)
