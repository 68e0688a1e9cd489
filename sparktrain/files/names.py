"""The names of a file's columns, in which letter case and spacing don't count."""

from __future__ import annotations

import difflib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from sparktrain.errors import DataError


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def require_distinct(names: Iterable[str], way_out: str) -> None:
    for name, count in Counter(map(folded, filter(None, names))).items():
        if count > 1:
            raise DataError(f"{count} columns are named {name!r}. {way_out}")


def no_column(file: str, name: str, names: Sequence[str], otherwise: str) -> DataError:
    spelled = {folded(one): one for one in names}
    nearest = difflib.get_close_matches(folded(name), spelled, 1)
    hint = f"Did you mean {spelled[nearest[0]]!r}?" if nearest else otherwise
    return DataError(f"{file} has no column {name!r}. {hint}")
