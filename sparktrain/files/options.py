"""What a user can say about a table and its columns, and what we say back."""

# ruff: noqa: RUF009 (`flag` makes a field)
from __future__ import annotations

import difflib
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparktrain.errors import DataError

FORMATS = "csv", "tsv", "parquet", "jsonl", "libsvm", "table"


def flag(default: Any, description: str) -> Any:
    """A field that the command line has a flag for."""
    return field(default_factory=lambda: default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Where a table is, how its text is spelled and what its columns are. Empty means unknown."""

    data: str = flag("", "A file, a folder or a catalog table.")
    format: str = flag("", f"{', '.join(FORMATS)}. By default, by the name.")
    columns: list[str] = flag([], "Names for a file with no header: a,b,c.")
    encoding: str = flag("utf-8", "Of a text file, if not UTF-8.")
    delimiter: str = flag("", "By default, whichever of , ; tab | space fits.")
    decimal: str = flag("", "The decimal mark, where it can't be told: . or ,")
    date_order: str = flag("", "dmy or mdy, where it can't be told.")
    missing: list[str] = flag([], "More words for a missing value: unknown,-999.")
    label: str = flag("", "The column to learn.")
    task: str = flag("", "classification or regression.")
    features: list[str] = flag([], "The columns to learn from. By default, all.")
    ignore: list[str] = flag([], "Columns to leave out.")
    categorical: list[str] = flag([], "Columns of ids that look like numbers.")
    numeric: list[str] = flag([], "Columns of amounts that look like codes.")
    text: list[str] = flag([], "Columns of free text, to learn from the words.")
    weight: str = flag("", "A column of row weights.")
    offset: str = flag("", "For poisson and tweedie, a column with the exposure's logarithm.")
    group: str = flag("", "A column of queries or users. Learn to rank the rows of each.")
    time: str = flag("", "A column of dates or numbers. The latest rows are held out.")
    skip_unlabelled: bool = flag(False, "Leave out rows with no label.")

    def own_folders(self) -> list[str]:
        """Those of the command's other inputs and outputs, which hold no rows of the table."""
        return []


def say(message: str) -> None:
    print(f"sparktrain: {message}", file=sys.stderr, flush=True)


def some_columns(names: list[str]) -> str:
    """Name many columns in one notice, so that a wide table doesn't flood the screen."""
    if len(names) == 1:
        return f"column {names[0]!r}"
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"the columns {', '.join(map(repr, names[:5]))}{more}"


def name_key(name: str) -> str:
    """A column's name in the form in which letter case and spacing don't count."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def require_distinct(names: Iterable[str], way_out: str) -> None:
    for name, count in Counter(map(name_key, filter(None, names))).items():
        if count > 1:
            raise DataError(f"{count} columns are named {name!r}. {way_out}")


def no_column(file: str, name: str, names: Sequence[str], otherwise: str) -> DataError:
    spelled = {name_key(one): one for one in names}
    nearest = difflib.get_close_matches(name_key(name), spelled, 1)
    hint = f"Did you mean {spelled[nearest[0]]!r}?" if nearest else otherwise
    return DataError(f"{file} has no column {name!r}. {hint}")
