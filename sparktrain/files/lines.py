"""A text file's lines, from its bytes in pieces of any size."""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from sparktrain.errors import DataError

_CHUNK_BYTES = 4 * 2**20


def chunks_of(file: Path) -> Iterator[bytes]:
    """Decompressed, if the name ends like a compressed file's."""
    try:
        with pa.input_stream(str(file)) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise DataError(f"Could not read {file}: {error}") from None


def decoded_lines(chunks: Iterable[bytes], encoding: str, file: str) -> Iterator[str]:
    """With their line ends, and without a byte-order mark."""
    decoder, rest = codecs.getincrementaldecoder(encoding)(), ""
    # Spark doesn't say whether a file ends with a line break, so every file is given one more.
    for number, chunk in enumerate(itertools.chain(chunks, [b"\n"])):
        try:
            text = rest + decoder.decode(chunk)
        except UnicodeError as error:
            raise _garbled(file, encoding, _surroundings(error)) from None
        if number == 0:
            text = text.removeprefix("\ufeff")
            if "\0" in text[:200]:
                raise _garbled(file, encoding, repr(text[:30]))
        *lines, rest = io.StringIO(text, newline="").readlines() or [""]
        yield from lines
    yield rest


def _surroundings(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return "no byte-order mark"
    return repr(error.object[max(error.start - 20, 0) : error.end + 20])[1:]


def _garbled(file: str, encoding: str, found: str) -> DataError:
    return DataError(
        f"{file} is not {encoding} text: it has {found}. Give --encoding, such as windows-1252 or "
        "utf-16, or --format if it isn't text."
    )
