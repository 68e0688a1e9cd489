"""The values that a fit saw of a table's category, tags or label."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.collation import Collation
from sparktrain.data.keys import Form, Index, KeyRule, KnownKeys, folded
from sparktrain.tabular.kinds import Spec


def key_rule(spec: Spec, **options: Any) -> KeyRule:
    """A label of the type "number" is a double. Format 1 stored no type for a feature."""
    kind = "double" if spec.get("type") == "number" else spec.get("type")
    return KeyRule(kind, Collation(*spec.get("collation", ())), **options)


class KnownValues(KnownKeys):
    """A table may have been through other programs, so it also finds what those respell.

    Attributes:
        keys: The values, as `keys_of` shows others.
    """

    def __init__(self, spec: Spec, values: Sequence[str], rule: KeyRule) -> None:
        text = pa.array(values, pa.string())
        read_as = Collation(*spec["read_as"]) if "read_as" in spec else None
        super().__init__(text, rule, read_as=read_as)
        self._spec, self.keys = spec, self.keys_of(text)

    def keys_of(self, column: pa.Array) -> pa.Array:
        """Without the collation, whose keys are not fit to be shown."""
        text = self.rule.text(column).cast(pa.string())
        return folded(text) if self.rule.fold else text

    def numbers(self, column: pa.Array) -> Array:
        return self.places(column, self._spec["name"])

    def _other_forms(self, kind: str) -> Iterator[Form]:
        if kind == "string":
            yield self._decomposed
        yield from super()._other_forms(kind)
        if "spelling" in self._spec:  # saving a text file again turns 7 into 7.0, or 007 into 7
            yield self._meanings_of

    def _decomposed(self, text: pa.Array) -> pa.Array:
        """A Mac may save an accent as a character of its own."""
        return pc.utf8_normalize(self.rule.keys(text), "NFD")


_Index = Index  # its name in a pickled `Model` of format 2
