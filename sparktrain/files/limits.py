"""Refusing a local text file that would kill Spark's JVM, before Spark reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sparktrain.errors import DataError
from sparktrain.files.lines import chunks_of

MOST_LINE_BYTES = 32 * 2**20
MOST_JSON_DEPTH = 100
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')


def check_text_file(file: Path, *, is_json: bool) -> None:
    for number, line in enumerate(_lines(file), 1):
        if len(line) > MOST_LINE_BYTES:
            raise DataError(
                f"Line {number} of {file} is over {MOST_LINE_BYTES // 2**20} MiB long, which is "
                "the limit. End each row with a line feed, or use Parquet."
            )
        if is_json:
            check_depth(line, f"Line {number} of {file}")


def check_depth(json: bytes, place: str) -> None:
    if json.count(b"[") + json.count(b"{") <= MOST_JSON_DEPTH:
        return
    characters = np.frombuffer(_JSON_STRING.sub(b"", json), np.uint8)
    opened, closed = (np.isin(characters, list(both)) for both in (b"[{", b"]}"))
    depths = np.cumsum(opened.astype(np.int8) - closed, dtype=np.int32)
    if depths.max(initial=0) > MOST_JSON_DEPTH:
        raise DataError(
            f"{place} nests values more than {MOST_JSON_DEPTH} deep, which is the limit. "
            "Flatten it."
        )


def _lines(file: Path) -> Iterator[bytes]:
    """It ends early, with the start of a line that is too long."""
    rest = b""
    for chunk in chunks_of(file):
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
        if len(rest) > MOST_LINE_BYTES:
            break
    yield rest
