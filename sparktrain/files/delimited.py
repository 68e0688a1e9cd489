"""CSV and TSV as people save them, as batches of text columns, on the driver or in a task."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.errors import DataError
from sparktrain.files.formulas import unguarded
from sparktrain.files.layout import HEAD_LINES, Layout, find_layout, split
from sparktrain.files.lines import decoded_lines
from sparktrain.files.names import folded, no_column
from sparktrain.files.options import ReadOptions

Say = Callable[[str], None]
_BATCH_CHARACTERS = 4 * 2**20


@dataclass(frozen=True)
class Delimited:
    """The reader of a table whose columns are those of its `first` file."""

    given: ReadOptions
    first: str
    layout: Layout

    @classmethod
    def of(
        cls, files: Iterable[tuple[str, Iterable[bytes]]], given: ReadOptions, wanted: Sequence[str]
    ) -> Delimited:
        """It needs the start of each of the `files`, until one has a row."""
        for file, chunks in files:
            head = list(itertools.islice(decoded_lines(chunks, given.encoding, file), HEAD_LINES))
            if not (layout := find_layout(head, given, wanted, file)):
                continue
            if not layout.named:
                hint = (
                    f"Its first line is {layout.names[:20]}. If it has no header, give --columns."
                )
                raise no_column(file, wanted[0], layout.names, hint)
            return cls(given, file, layout)
        raise DataError(f"{given.data} has no rows.")

    @property
    def names(self) -> list[str]:
        return _filled(self.layout.names)

    @property
    def unnamed(self) -> list[str]:
        return [name for name, own in zip(self.names, self.layout.names, strict=True) if not own]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, pa.string()) for name in self.names])

    def batches(self, file: str, chunks: Iterable[bytes], say: Say) -> Iterator[pa.RecordBatch]:
        """One file's rows, by its own header. An empty cell is null."""
        lines = decoded_lines(chunks, self.given.encoding, file)
        head = list(itertools.islice(lines, HEAD_LINES))
        if not (layout := self._layout_of(file, head, say)):
            return
        for cells in layout.above:
            title = layout.delimiter.join(cells).rstrip(layout.delimiter)
            say(f"Skipped a line above the data: {title[:80]!r}")
        rows = _Rows(file, layout, say).of(itertools.chain(head, lines))
        for cells in _in_batches(rows):
            yield self._batch(file, layout, cells)

    def _layout_of(self, file: str, head: list[str], say: Say) -> Layout | None:
        if file == self.first:
            return self.layout
        ours = {folded(name): name for name in self.layout.names if name}
        if not (layout := find_layout(head, self.given, ours, file)):
            return None
        if not layout.named:
            start = next(filter(str.strip, head)).strip()[:80]
            say(
                f"{file} has no header, so it is taken to have the columns of {self.first}. Its "
                f"first row is {start!r}."
            )
            return Layout(self.layout.delimiter, self.layout.names, [], False, 0, 0)
        theirs = {folded(name): name for name in layout.names if name}
        for key in sorted(ours.keys() ^ theirs.keys()):
            raise self._differing(file, (ours | theirs)[key])
        return layout

    def _batch(self, file: str, layout: Layout, cells: list[str]) -> pa.RecordBatch:
        flat, width = unguarded(pa.array(cells, pa.string())), len(layout.names)
        flat, starts = pc.if_else(pc.equal(flat, ""), None, flat), np.arange(0, len(flat), width)
        found = {folded(x): flat.take(starts + at) for at, x in enumerate(_filled(layout.names))}
        empty = pa.nulls(len(starts), pa.string())
        columns = [found.pop(folded(name), empty) for name in self.names]
        for name, column in found.items():
            if column.null_count < len(column):
                raise self._differing(file, name)
        return pa.record_batch(columns, self.names)

    def _differing(self, file: str, name: str) -> DataError:
        return DataError(
            f"Only one of {self.first} and {file} has the column {name!r}. Give all files of a "
            "folder the same columns, or move one away."
        )


class _Rows:
    """Gives the cells of each row of data in one file, and the characters that they took."""

    def __init__(self, file: str, layout: Layout, say: Say) -> None:
        self._file, self._layout, self._say = file, layout, say
        self._record: list[str] = []  # the lines of the row at hand
        self._number = 1  # of the first of those
        self._has_doubted = False
        self._keys = list(map(folded, layout.names))
        # A header such as 0,1 can't be told from a row.
        is_distinct = len(self._keys) > 1 and any(map(str.isalpha, "".join(self._keys)))
        self._starts_of_header = set(self._keys) if is_distinct else set()
        self._titles = set(map(_signature, layout.above))

    def of(self, lines: Iterable[str]) -> Iterator[tuple[list[str], int]]:
        layout, order = self._layout, None
        width, skipped = len(layout.names), len(layout.above) + layout.has_header
        for cells in itertools.islice(self._records(lines), skipped, None):
            # Files that were joined end to end repeat their titles and their header.
            if self._titles and _signature(cells) in self._titles:
                continue
            if len(cells) != width:
                raise self._problem(
                    f"doesn't have {width} values like the others. Correct it, or put quotes "
                    "around a value that holds the separator."
                )
            if header := self._as_header(cells):
                order = None if header == self._keys else list(map(header.index, self._keys))
                continue
            yield [cells[at] for at in order] if order else cells, sum(map(len, self._record))

    def _records(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Those that aren't blank."""

        def remembered() -> Iterator[str]:
            # A quote that is still open at the end takes in the added line, which shows it.
            for line in itertools.chain(lines, ["\n"]):
                self._record.append(line)
                yield line

        try:
            for cells in split(remembered(), self._layout.delimiter):
                if len(self._record) > 1:
                    self._check_quotes()
                if any(map(str.strip, cells)):
                    yield cells
                self._number += len(self._record)
                self._record.clear()
        except csv.Error:
            raise self._problem(
                "opens a quote that is not closed, so the rows after it would be read as one "
                'value. Close it, or write a quote inside a value as "".'
            ) from None

    def _check_quotes(self) -> None:
        """Parse a row of several lines strictly. Within one line, a stray quote costs no row."""
        delimiter = self._layout.delimiter
        padding = re.compile(rf'" +(?={re.escape(delimiter)}|\s*$)')
        next(split((padding.sub('"', line) for line in self._record), delimiter, strict=True))
        separators = min(line.count(delimiter) for line in self._record)
        if separators >= len(self._keys) - 1 > 0 and not self._has_doubted:
            self._has_doubted = True
            self._say(
                f"In {self._file}, a quoted value from the line {self._record[0].strip()[:200]!r} "
                "on holds lines that look like rows. Check it."
            )

    def _as_header(self, cells: list[str]) -> list[str] | None:
        if folded(cells[0].lstrip("\ufeff")) not in self._starts_of_header:
            return None
        keys = [folded(cell.lstrip("\ufeff")) for cell in cells]
        return keys if sorted(keys) == sorted(self._keys) else None

    def _problem(self, text: str) -> DataError:
        line = self._record[0].strip()[:200]
        return DataError(f"In {self._file}:{self._number}, the line {line!r} {text}")


def _in_batches(rows: Iterable[tuple[list[str], int]]) -> Iterator[list[str]]:
    """The cells of many rows, one after another."""
    batch: list[str] = []
    size = 0
    for cells, characters in rows:
        batch += cells
        size += characters
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _filled(names: list[str]) -> list[str]:
    taken = set(map(folded, names))

    def made_up(at: int) -> str:
        candidates = (f"column_{at + 1}" + "_" * extra for extra in itertools.count())
        return next(name for name in candidates if name not in taken)

    own = unguarded(pa.array(names, pa.string())).to_pylist()
    return [name or made_up(at) for at, name in enumerate(own)]


def _signature(cells: list[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cells)))
