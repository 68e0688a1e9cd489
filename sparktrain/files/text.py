"""Text files: their lines, the limits on them, JSON, and the guard against formulas."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.errors import DataError
from sparktrain.files.options import require_distinct
from sparktrain.tabular.text.numbers import matches

CHUNK_BYTES = 4 * 2**20
MOST_LINE_BYTES = 32 * 2**20
_MOST_JSON_DEPTH = 100
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_NEXT_JSON_VALUE = re.compile(r"[^\s,]")
# What a spreadsheet would run, unless it is a number. Arrow and Java both read these.
FORMULA = r"\s*[=+\-@]"
NUMBER = r"\s*[+-]\p{Sc}?[.,]?\d[\d.,'\x{2019}\p{Zs}]*([eE][+-]?\d+)?[%\p{Sc}]?\s*$"


def chunks_of(file: Path) -> Iterator[bytes]:
    """Read a file's bytes, decompressed if its name ends like a compressed file's."""
    try:
        with pa.input_stream(str(file)) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise DataError(f"Could not read {file}: {error}") from None


def lines_of(chunks: Iterable[bytes], encoding: str, file: str) -> Iterator[str]:
    """Decode chunks of any size into lines, which keep their line ends."""
    decoder, rest = codecs.getincrementaldecoder(encoding)(), ""
    try:
        # Spark doesn't say whether a file ends with a line break, so every file is given one more.
        for text in map(decoder.decode, itertools.chain(chunks, [b"\n"])):
            *lines, rest = io.StringIO(rest + text, newline="").readlines() or [""]
            yield from lines
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {encoding} text ({error}). Give --encoding, such as windows-1252 or "
            "utf-16, or --format if it isn't text."
        ) from None
    yield rest


def check_limits(file: Path, *, is_json: bool) -> None:
    """Refuse a line that would kill Spark's JVM."""
    number, rest = 0, b""
    for chunk in itertools.chain(chunks_of(file), [b"\n"]):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in [*lines, rest] if len(rest) > MOST_LINE_BYTES else lines:
            number += 1
            if len(line) > MOST_LINE_BYTES:
                raise DataError(
                    f"Line {number} of {file} is over {MOST_LINE_BYTES // 2**20} MiB long, which "
                    "is the limit. End each row with a line feed, or use Parquet."
                )
            if is_json:
                _check_depth(line, f"Line {number} of {file}")


def _check_depth(text: bytes, place: str) -> None:
    if text.count(b"[") + text.count(b"{") <= _MOST_JSON_DEPTH:
        return
    characters = np.frombuffer(_JSON_STRING.sub(b"", text), np.uint8)
    opened, closed = (np.isin(characters, list(both)) for both in (b"[{", b"]}"))
    depths = np.cumsum(opened.astype(np.int8) - closed, dtype=np.int32)
    if depths.max(initial=0) > _MOST_JSON_DEPTH:
        raise DataError(
            f"{place} nests values more than {_MOST_JSON_DEPTH} deep, which is the limit. "
            "Flatten it."
        )


def read_json(files: Sequence[Path], encoding: str) -> pa.Table:
    """As in Spark, the columns are in the order of their names, and one of mixed types is text."""
    rows = [row for file in files for row in _json_objects(file, encoding)]
    names = sorted({name for row in rows for name in row})
    require_distinct(names, "Spell the key in one way.")
    return pa.table({name: _json_column([row.get(name) for row in rows]) for name in names})


def not_an_object(file: object, line: str, way_out: str) -> DataError:
    shown = line.strip()[:200]
    return DataError(f"{file} has a line that is not one JSON object: {shown!r}. {way_out}.")


def _json_objects(file: Path, encoding: str) -> Iterator[dict[str, Any]]:
    """They may be one on each line, spread over several lines, or in an array."""
    text = "".join(lines_of(chunks_of(file), encoding, str(file))).lstrip("\ufeff").rstrip()
    _check_depth(text.encode(), str(file))
    decoder, end = json.JSONDecoder(), 0
    while start := _NEXT_JSON_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
            rows = value if isinstance(value, list) else [value]
            if not all(isinstance(row, dict) for row in rows):
                raise json.JSONDecodeError("Expecting an object", text, start.start())
        except json.JSONDecodeError as error:
            raise not_an_object(file, text.split("\n")[error.lineno - 1], str(error)) from None
        yield from rows


def _json_column(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 or kinds == {int, float}:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            pass  # whole numbers too long for Arrow, or mixed types further in, are kept as text
    texts = (x if x is None or isinstance(x, str) else json.dumps(x) for x in values)
    return pa.array(texts, pa.string())


def guard_formulas(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before each cell that a spreadsheet would run, such as =1+1."""
    at_risk = matches(cells, f"^{FORMULA}") & ~matches(cells, f"^{NUMBER}")
    return pc.if_else(at_risk, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def remove_guards(cells: pa.Array) -> pa.Array:
    """Undo `guard_formulas`."""
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    has_guard = matches(cells, f"^'{FORMULA}") & ~matches(cells, f"^'{NUMBER}")
    return pc.if_else(has_guard, pc.utf8_replace_slice(cells, 0, 1, ""), cells)
