"""What the first lines of a delimited file say of it: the separator, the header and any titles."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from sparktrain.errors import DataError
from sparktrain.files.limits import MOST_LINE_BYTES
from sparktrain.files.names import folded, require_distinct
from sparktrain.files.options import ReadOptions

HEAD_LINES = 200
_MOST_TITLES = 20
_DELIMITERS = ",;\t|"
SPACES = " "  # as a delimiter, any run of spaces and tabs


@dataclass(frozen=True)
class Layout:
    """Of one file.

    Attributes:
        names: One for each cell of a row. It is empty where the header is.
        above: The titles and the like, which come before the header.
        named: How many of the columns that were looked for are among the `names`.
        regularity: The share of the first rows that have a cell for each name.
    """

    delimiter: str
    names: list[str]
    above: list[list[str]]
    has_header: bool
    named: int
    regularity: float

    @property
    def fitness(self) -> tuple[int, float]:
        return self.named, round(self.regularity, 1)


def split(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    """Each record's cells."""
    csv.field_size_limit(MOST_LINE_BYTES)
    if delimiter == SPACES:
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_layout(
    head: Sequence[str], given: ReadOptions, wanted: Collection[str], file: str
) -> Layout | None:
    """The header is the line that names the most of `wanted`. A file with no rows gives None."""
    names = set(map(folded, wanted))

    def tried(delimiter: str) -> Layout | None:
        records = ([cell.strip() for cell in cells] for cells in split(head, delimiter))
        if not (rows := list(filter(any, records))):
            return None
        if given.columns:
            return _with_names(rows, delimiter, given.columns)
        return _with_header(rows, delimiter, names)

    layouts = list(map(tried, given.delimiter or _DELIMITERS))
    if not all(layouts):
        return None
    best = max(filter(None, layouts), key=lambda one: (one.fitness, len(one.names)))
    # Most files have spaces inside their values, so spaces separate only if nothing else does.
    if not given.delimiter and (not best.named or best.regularity < 0.5):
        aligned = tried(SPACES)
        if aligned and aligned.fitness > best.fitness and _is_plausible(aligned):
            best = aligned
    if given.columns and not best.named:
        raise DataError(
            f"--columns has {len(given.columns)} names, but the rows of {file} have "
            f"{len(best.names)} values."
        )
    if best.named:
        require_distinct(best.names, "Rename one, or give --columns.")
    return best


def _with_header(rows: list[list[str]], delimiter: str, wanted: set[str]) -> Layout:
    width = _commonest_width(rows)

    def promise(at: int) -> tuple[int, bool, bool]:
        return _named(rows[at], wanted), _is_filled(rows[at], width), len(rows[at]) >= width

    at = max(range(min(len(rows), _MOST_TITLES)), key=promise)
    names, below = rows[at], rows[at + 1 :] or [rows[at]]
    # A separator may end the header and not the rows, or the rows and not the header.
    width = _commonest_width(below)
    if not any(any(cells[min(width, len(names)) :]) for cells in (names, *below)):
        names = [*names, *[""] * width][:width]
    regularity = _share_of_width(below, len(names))
    return Layout(delimiter, names, rows[:at], True, _named(names, wanted), regularity)


def _with_names(rows: list[list[str]], delimiter: str, names: list[str]) -> Layout:
    width, wanted = _commonest_width(rows), set(map(folded, names))
    full = (at for at, cells in enumerate(rows) if len(cells) >= width and _is_filled(cells, width))
    at = next(full, 0)
    layout = Layout(delimiter, rows[at], rows[:at], False, 0, _share_of_width(rows[at:], width))
    if width < len(names) or any(any(x[len(names) :]) for x in rows[at:] if len(x) == width):
        return replace(layout, regularity=layout.regularity * (width > 1))
    named, spelled = _named(rows[at], wanted), {folded(name): name for name in names}
    if named == len(names):  # a header with these very names may have them in another order
        names = [spelled.get(folded(cell), "") for cell in rows[at]]
    names = [*names, *[""] * width][:width]
    return replace(layout, names=names, has_header=2 * named > len(wanted), named=len(wanted))


def _is_plausible(aligned: Layout) -> bool:
    return aligned.regularity >= 0.9 and not set("".join(aligned.names)) & set(_DELIMITERS)


def _is_filled(cells: list[str], width: int) -> bool:
    """A title is narrower than the table, or has been padded with empty cells."""
    return 2 * sum(map(bool, cells)) > min(width, 4)


def _named(cells: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, cells)))


def _commonest_width(rows: list[list[str]]) -> int:
    """Among equals the last, since titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _share_of_width(rows: list[list[str]], width: int) -> float:
    return sum(len(cells) == width for cells in rows) / len(rows)
