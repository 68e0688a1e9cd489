"""CSV and TSV as batches of text columns, on the driver or in a task.

Arrow parses the rows. We find the separator and the header, and keep from Arrow what it would
misread in silence: a quote that is never closed, and spaces before a quote.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparktrain.errors import DataError
from sparktrain.files.folders import partition_values
from sparktrain.files.options import TableOptions, name_key, no_column, require_distinct
from sparktrain.files.text import CHUNK_BYTES, MOST_LINE_BYTES, lines_of, remove_guards

Say = Callable[[str], None]
HEAD_LINES = 200
_MOST_TITLES = 20
_SEPARATORS = ",;\t|"
_SPACES = " "  # as a separator, any run of spaces and tabs
_UNIT_SEPARATOR = "\x1f"  # it stands in for a separator outside ASCII, which Arrow refuses
_INSIDE_QUOTES = r'[^"]*(?:""[^"]*)*'


class Layout(NamedTuple):
    """What a file's first lines say of it.

    Attributes:
        names: One for each cell of a row. It is empty for a column that is empty throughout.
        titles: The number of lines above the header.
        start: The number of lines above the first row of data.
        named: How many of the columns that were looked for are among the `names`.
        regularity: The share of the first rows that have a cell for each name.
    """

    separator: str
    names: list[str]
    titles: int
    start: int
    named: int
    regularity: float


@dataclass(frozen=True)
class Delimited:
    """The reader of a table that has the columns of its `first` file."""

    given: TableOptions
    first: str
    layout: Layout

    @classmethod
    def of(
        cls,
        files: Iterable[tuple[str, Iterable[bytes]]],
        given: TableOptions,
        wanted: Sequence[str],
    ) -> Delimited:
        """It reads the start of each of the `files`, until one has a row."""
        for file, chunks in files:
            head = _head(lines_of(chunks, given.encoding, file))
            in_folders = set(map(name_key, partition_values(file, given.data)))
            in_file = [name for name in wanted if name_key(name) not in in_folders]
            if layout := _find_layout(file, head, given, in_file):
                return cls(given, file, layout)
        raise DataError(f"{given.data} has no rows.")

    @property
    def names(self) -> list[str]:
        return self._names_in(self.first, self.layout)

    def batches(self, file: str, chunks: Iterable[bytes], say: Say) -> Iterator[pa.RecordBatch]:
        """Read one file's rows, by its own header. An empty cell is null."""
        lines = lines_of(chunks, self.given.encoding, file)
        head, layout = _head(lines), self.layout
        if file != self.first:
            if not (own := _find_layout(file, head, self.given, list(filter(None, layout.names)))):
                return
            layout = own
        theirs, names = self._names_in(file, layout), self.names
        for name in sorted(set(map(name_key, theirs)) ^ set(map(name_key, names))):
            raise DataError(
                f"Only one of {self.first} and {file} has the column {name!r}. Give all files of a "
                "folder the same columns, or move one away."
            )
        for title in filter(None, (x.strip().rstrip(_SEPARATORS) for x in head[: layout.titles])):
            say(f"Skipped a line above the data: {title[:80]!r}")
        for block in _blocks(file, head, lines, layout, say):
            in_folders = partition_values(file, self.given.data).items()
            columns = {name_key(x): pa.array([y] * len(block), pa.string()) for x, y in in_folders}
            columns |= zip(map(name_key, layout.names), _parse(file, block, layout), strict=True)
            yield pa.record_batch([columns[name_key(name)] for name in names], names)

    def _names_in(self, file: str, layout: Layout) -> list[str]:
        own = set(map(name_key, layout.names))
        in_folders = (x for x in partition_values(file, self.given.data) if name_key(x) not in own)
        return [*filter(None, layout.names), *in_folders]


def _head(lines: Iterator[str]) -> list[str]:
    return [line.lstrip("\ufeff") for line in itertools.islice(lines, HEAD_LINES)]


def _find_layout(
    file: str, head: list[str], given: TableOptions, wanted: Sequence[str]
) -> Layout | None:
    """Choose the separator whose header names most of `wanted`. No rows give None."""
    layouts = [_layout(head, one, given.columns, wanted) for one in given.delimiter or _SEPARATORS]
    if not all(layouts):
        return None
    best = max(filter(None, layouts), key=lambda x: (x.named, x.regularity, len(x.names)))
    # Most files have spaces inside their values, so spaces separate only if nothing else does.
    if not (given.delimiter or best.named):
        aligned = _layout(head, _SPACES, given.columns, wanted)
        if aligned and aligned.named and not set("".join(aligned.names)) & set(_SEPARATORS):
            best = aligned if aligned.regularity >= 0.9 else best
    if given.columns and not best.named:
        raise DataError(
            f"--columns has {len(given.columns)} names, but the rows of {file} have "
            f"{len(best.names)} values."
        )
    if wanted and not best.named:
        hint = f"Its first line is {best.names[:20]}. If it has no header, give --columns."
        raise no_column(file, wanted[0], best.names, hint)
    require_distinct(best.names, "Rename one, or give --columns.")
    return best


def _layout(
    head: list[str], separator: str, columns: list[str], wanted: Sequence[str]
) -> Layout | None:
    """The header is the first of the lines that name most of `wanted`, and are no title."""
    csv.field_size_limit(MOST_LINE_BYTES)
    lines = map(_with_plain_spaces, head) if separator == _SPACES else head
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records = [([cell.strip() for cell in cells], reader.line_num) for cells in reader]
    if not (rows := [cells for cells, _ in records if any(cells)]):
        return None
    spelled = {name_key(name): name for name in columns or wanted}
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]  # titles come first

    def rank(cells: list[str]) -> tuple[int, bool, bool]:
        # A title is narrower than the table, or has been padded with empty cells.
        is_filled = 2 * sum(map(bool, cells)) > min(width, 4)
        named = len(spelled.keys() & map(name_key, cells))
        is_header = not columns or 2 * named > len(columns)
        return named * is_header, is_filled, len(cells) >= width

    header = max(rows[:_MOST_TITLES], key=rank)
    at = next(at for at, (cells, _) in enumerate(records) if cells is header)
    titles, start, named = records[at - 1][1] if at else 0, records[at][1], rank(header)[0]
    if columns and not named:
        start = titles
    below = [cells for cells, end in records if any(cells) and end > start] or [header]
    width = Counter(map(len, below)).most_common(1)[0][0]
    names = remove_guards(pa.array(header, pa.string())).to_pylist()
    if columns:
        # A header with these very names may have them in another order.
        names = [spelled.get(name_key(x), "") for x in names] if named == len(columns) else columns
        is_whole = len(columns) <= width and not any(any(x[len(names) :]) for x in below[:1])
        names, named = (names, len(columns)) if is_whole else (header, 0)
    # A separator may end the header and not the rows, or the rows and not the header.
    if not any(any(cells[min(width, len(names)) :]) for cells in (names, *below)):
        names = [*names, *[""] * width][:width]
    regularity = sum(len(cells) == len(names) for cells in below) / len(below)
    return Layout(separator, _fill_names(names, below), titles, start, named, round(regularity, 1))


def _fill_names(names: list[str], rows: list[list[str]]) -> list[str]:
    """Make up a name for each column that has values and none, such as the index of pandas."""
    filled = list(names)
    for at, name in enumerate(names):
        if not name and any(any(cells[at : at + 1]) for cells in rows):
            filled[at] = f"column_{at + 1}"
            while filled[at] in map(name_key, names):
                filled[at] += "_"
    return filled


def _with_plain_spaces(line: str) -> str:
    return line.strip().replace("\t", " ") + "\n"


class _Record(NamedTuple):
    """The text of one row, with the number of its first line."""

    number: int
    text: str
    lines: int = 1

    @property
    def start(self) -> str:
        return self.text.strip().splitlines()[0][:200]

    def error(self, file: str, problem: str) -> DataError:
        return DataError(f"In {file}:{self.number}, the line {self.start!r} {problem}")


def _records(file: str, lines: Iterable[str], layout: Layout) -> Iterator[_Record]:
    """Join the lines of each row, and remove the spaces that follow a separator."""
    separator, between = layout.separator, re.escape(layout.separator)
    quotes = re.compile(f'(?:^|{between}) *"{_INSIDE_QUOTES}("?)')  # the group is the closing one
    well_closed = re.compile(rf'{_INSIDE_QUOTES}("\s*($|{between})|$)')
    padded = re.compile(f'(^|{between}) *("{_INSIDE_QUOTES}")?')
    numbered = enumerate(lines, layout.start + 1)
    for number, line in numbered:
        parts, size = [_with_plain_spaces(line) if separator == _SPACES else line], 0
        is_open = '"' in line and "" in quotes.findall(parts[0])
        while is_open:
            _, line = next(numbered, (0, ""))
            size += len(line)
            if not (line and well_closed.match(line)) or size > MOST_LINE_BYTES:
                raise _Record(number, parts[0]).error(
                    file,
                    "opens a quote that is not closed, so the rows after it would be read as one "
                    'value. Close it, or write a quote inside a value as "".',
                )
            parts.append(line)
            is_open = "" in quotes.findall(f'"{line}')
        text = "".join(parts)
        is_padded = text.startswith(" ") or f"{separator} " in text
        yield _Record(number, padded.sub(r"\1\2", text) if is_padded else text, len(parts))


def _blocks(
    file: str, head: list[str], rest: Iterable[str], layout: Layout, say: Say
) -> Iterator[list[_Record]]:
    """Give the rows of data, a few megabytes at a time."""
    blank = re.compile(rf'(?:[\s\ufeff{re.escape(layout.separator)}]|"\s*"(?!"))*')
    # Files that were joined end to end repeat their titles and their header.
    has_words = len(layout.names) > 1 and any(map(str.isalpha, "".join(layout.names)))
    above = head[: layout.start if has_words else layout.titles]
    repeated = set(map(_without_padding, above))
    longest = max(map(len, above), default=0) + 3 * len(layout.names)  # with quotes and spaces
    block, size, has_warned = [], 0, False
    for record in _records(file, itertools.chain(head[layout.start :], rest), layout):
        text = record.text
        if (len(text) <= longest and _without_padding(text) in repeated) or blank.fullmatch(text):
            continue
        if record.lines > 1 and not has_warned:
            fewest = min(line.count(layout.separator) for line in text.splitlines())
            if has_warned := fewest >= len(layout.names) - 1 > 0:
                say(
                    f"In {file}, a quoted value from the line {record.start!r} on holds lines that "
                    "look like rows. Check it."
                )
        block.append(record)
        if (size := size + len(text)) >= CHUNK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def _without_padding(line: str) -> str:
    return "".join(line.lstrip("\ufeff").replace('"', "").lower().split())


def _parse(file: str, block: list[_Record], layout: Layout) -> list[pa.Array]:
    """Give a column for each of the layout's names."""
    separator = layout.separator if layout.separator.isascii() else _UNIT_SEPARATOR
    data = "".join(record.text for record in block).replace(layout.separator, separator).encode()
    places = list(map(str, range(len(layout.names))))
    invalid: list[pyarrow.csv.InvalidRow] = []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        invalid.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=places),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, invalid_row_handler=note
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    if invalid:
        raise block[invalid[0].number - 1].error(
            file,
            f"doesn't have {len(places)} values like the others. Correct it, or put quotes around "
            "a value that holds the separator.",
        )
    columns = [remove_guards(column.combine_chunks()) for column in table.columns]
    if separator != layout.separator:
        columns = [pc.replace_substring(x, separator, layout.separator) for x in columns]
    for name, column in zip(layout.names, columns, strict=True):
        if not name and (at := pc.index(column.is_valid(), True).as_py()) >= 0:
            raise block[at].error(file, "has a value in a column with no name. Name it.")
    # Two values, such as home and away, may well be the names of their columns. More are not.
    keys = sorted(map(name_key, layout.names))
    if len(keys) > 2 and any(map(str.isalpha, "".join(keys))):
        first = pc.utf8_lower(pc.utf8_trim(columns[0], " \ufeff"))
        for at in pc.indices_nonzero(pc.is_in(first, pa.array(keys))).to_pylist():
            if sorted(name_key((x[at].as_py() or "").lstrip("\ufeff")) for x in columns) == keys:
                raise block[at].error(file, "is another header. Put each table in its own file.")
    return columns
