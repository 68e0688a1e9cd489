"""JSON on the driver: one object on each line, objects over several lines, or an array of them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparktrain.errors import DataError
from sparktrain.files.limits import check_depth
from sparktrain.files.lines import chunks_of, decoded_lines
from sparktrain.files.names import require_distinct

_NEXT_VALUE = re.compile(r"[^\s,]")


def read_json(files: Sequence[Path], encoding: str) -> pa.Table:
    """As in Spark, the columns are in the order of their names, and one of mixed types is text."""
    rows = [row for file in files for row in _objects(file, encoding)]
    names = sorted({name for row in rows for name in row})
    require_distinct(names, "Spell the key in one way.")
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def not_an_object(file: object, line: str) -> DataError:
    return DataError(f"{file} has a line that is not one JSON object: {line.strip()[:200]!r}")


def _objects(file: Path, encoding: str) -> Iterator[dict[str, Any]]:
    text = "".join(decoded_lines(chunks_of(file), encoding, str(file)))
    check_depth(text.encode(), str(file))
    decoder, end = json.JSONDecoder(), 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = _line_at(text, min(error.pos, len(text.rstrip()) - 1))
            raise DataError(f"{not_an_object(file, line)}. {error}.") from None
        rows = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in rows):
            raise not_an_object(file, _line_at(text, start.start()))
        yield from rows


def _line_at(text: str, place: int) -> str:
    return text[text.rfind("\n", 0, place) + 1 :].partition("\n")[0]


def _column(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 or kinds == {int, float}:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            pass  # whole numbers too long for Arrow, or mixed types further in, are kept as text
    texts = (x if x is None or isinstance(x, str) else json.dumps(x) for x in values)
    return pa.array(texts, pa.string())
