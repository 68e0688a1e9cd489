"""What categories, tags and classes share: their values are counted, and looked up, as keys."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.keys import Form, KeyRule, KnownKeys, as_text, folded
from sparktrain.tabular.columns.base import Column

# Only spaces and widths. Unicode's NFKC would also take a superscript for a digit.
_UNUSUAL = re.compile(
    "[\u00a0\u2000-\u200a\u202f\u205f\u3000\uff01-\uff9f\uffe0-\uffe2\uffe4-\uffe6]"
)


@dataclass(frozen=True, kw_only=True)
class KeyedColumn(Column):
    """A column that knows the frequent `values` of training."""

    @cached_property
    def key_rule(self) -> KeyRule:
        kind = "double" if self.kind == "number" else self.kind
        rules = self.rules
        return KeyRule(kind, self.collation, rules.time_zone, fold=rules.fold, exact=rules.exact)

    def places(self, values: pa.Array) -> Array:
        """Each value's place among the known ones, or `UNKNOWN` or `MISSING`."""
        return self._known.places(values, self.name)

    def check_kind(self, kind: str) -> None:
        super().check_kind(kind)
        if not self.is_array:
            self._known.require_readable(kind, self.name)

    def count(self, values: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
        """The keys, spellings and rows of its `Count`s. A key may have several spellings."""
        given = as_text(values, exact=self.rules.exact)
        spellings, rows = given.drop_null().value_counts().flatten()
        keys = self.keys_of(spellings)
        return keys, self._stored_spellings(spellings, keys), rows

    def keys_of(self, text: pa.Array) -> pa.Array:
        """Strings that are the same where the fit takes these for one value."""
        folds_widths = self.rules.fold and self.rules.fold_widths
        return self.key_rule.keys(usual_widths(text) if folds_widths else text)

    def for_new_rows(self, name: str, kind: str) -> Column:
        """New values are told apart as the known ones were."""
        return type(self)(name=name, kind=kind, chosen=True, collation=self.collation)

    def _stored_spellings(self, spellings: pa.Array, keys: pa.Array) -> pa.Array:
        """A null where the key itself will do."""
        if not self.collation.is_binary:
            return spellings
        shown = self._readable_keys(spellings)
        return pc.if_else(pc.equal(shown, keys), None, shown)

    def _readable_keys(self, values: pa.Array) -> pa.Array:
        """Their keys without the collation, whose keys are not fit to be shown."""
        text = self.key_rule.text(values).cast(pa.string())
        return folded(text) if self.rules.fold else text

    @cached_property
    def _known(self) -> _KnownValues:
        return _KnownValues(self)


class _KnownValues(KnownKeys):
    """A table may have been through other programs, so this also finds what those respell."""

    def __init__(self, column: KeyedColumn) -> None:
        values = pa.array(column.values, pa.string())
        super().__init__(values, column.key_rule, read_as=column.read_as)
        self._column = column

    def _other_forms(self, kind: str) -> Iterator[Form]:
        if kind == "string":
            yield self._decomposed
        yield from super()._other_forms(kind)
        if self._column.spelling:  # saving a text file again turns 7 into 7.0, or 007 into 7
            yield self._meanings_of

    def _decomposed(self, text: pa.Array) -> pa.Array:
        """A Mac may save an accent as a character of its own."""
        return pc.utf8_normalize(self._column.keys_of(text), "NFD")


def usual_widths(text: pa.Array) -> pa.Array:
    """Make a plain space of any other, and a usual letter of a full-width or half-width one."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    is_unusual = pc.match_substring_regex(text, _UNUSUAL.pattern).fill_null(False)
    usual = [
        _UNUSUAL.sub(lambda found: unicodedata.normalize("NFKC", found[0]), one)
        for one in text.filter(is_unusual).to_pylist()
    ]
    return pc.replace_with_mask(text, is_unusual, pa.array(usual, text.type))
