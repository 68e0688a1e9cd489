"""Which strings Spark takes for equal, worked out with no JVM."""

from __future__ import annotations

import functools
import gzip
import json
import pkgutil
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.errors import DataError

TABLE = "collation.json.gz"  # made of ICU's root collation, by `python -m tests.data.ids.collation`
_BINARY = "UTF8_BINARY"
# The languages are those for which ICU has no rules of their own.
_NAME = re.compile(r"(UTF8_BINARY|UTF8_LCASE|UNICODE|de|en|fr|it|nl|pt)((?:_CI)?(?:_AI)?)(_RTRIM)?")


class Collation(NamedTuple):
    """One of Spark's collations. It is stored as a list.

    Attributes:
        padded: Whether the column is a char(n), which Spark fills up with spaces.
    """

    name: str = _BINARY
    padded: bool = False

    @property
    def is_binary(self) -> bool:
        return self == Collation()

    @property
    def is_supported(self) -> bool:
        return bool(_NAME.fullmatch(self.name))

    @property
    def trims(self) -> bool:
        """Whether spaces at the end don't count."""
        return self.padded or self.name.endswith("_RTRIM")

    def over(self, other: Collation) -> Collation:
        """This one, with what the other overlooks of spaces, or of letters if it overlooks none."""
        name = other.name if self.name.startswith(_BINARY) else self.name
        return Collation(name, padded=self.trims or other.trims)

    def checked(self, column: str) -> Collation:
        if not self.is_supported:
            raise DataError(
                f"Column {column!r} has the collation {self.name}, whose rules are not known "
                "outside the JVM. Give it UTF8_BINARY, UTF8_LCASE or a UNICODE one, with collate()."
            )
        return self

    def keys(self, text: pa.Array) -> pa.Array:
        """Strings that are the same where Spark takes these for equal."""
        parts = _NAME.fullmatch(self.name)
        assert parts, self.name
        family, strength, _ = parts.groups()
        text = pc.utf8_rtrim(text, " ") if self.trims else text
        if family == _BINARY:
            return text
        if family == "UTF8_LCASE":  # Spark keeps the dot of this I, and has only one small sigma
            lowered = pc.utf8_lower(pc.replace_substring(text, "\u0130", "i\u0307"))
            return pc.replace_substring(lowered, "\u03c2", "\u03c3")
        distinct = text.dictionary_encode()
        keys = map(_icu_key(f"UNICODE{strength}"), distinct.dictionary.to_pylist())
        return pa.array(list(keys), text.type).take(distinct.indices)

    def distinct(self, spellings: Sequence[str]) -> list[str]:
        """The first spelling of each key."""
        firsts: dict[str, str] = {}
        keys = self.keys(pa.array(spellings, pa.string())).to_pylist()
        for key, spelling in zip(keys, spellings, strict=True):
            firsts.setdefault(key, spelling)
        return list(firsts.values())


@functools.cache
def _icu_key(name: str) -> Callable[[str], str]:
    """A *contraction* is several characters that count as one, such as a Cyrillic short i."""
    table = json.loads(gzip.decompress(pkgutil.get_data(__name__, TABLE) or b""))[name]
    characters = {ord(unit): key for unit, key in table.items() if len(unit) == 1}
    contractions = sorted((unit for unit in table if len(unit) > 1), key=len, reverse=True)
    around_contractions = re.compile(f"({'|'.join(map(re.escape, contractions))})")

    def key(text: str) -> str:
        if text.isascii():
            return text.translate(characters)
        parts = around_contractions.split(unicodedata.normalize("NFD", text))
        return "".join(table.get(part, part.translate(characters)) for part in parts)

    return key
