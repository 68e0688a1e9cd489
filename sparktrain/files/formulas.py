"""Keeping a cell such as =1+1 from being run by a spreadsheet, with an apostrophe in front."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.tabular.text.numbers import matches

GUARD = "'"
# Arrow and Java both read these.
_FORMULA = r"\s*[=+\-@]"
_NUMBER = r"\s*[+-]\p{Sc}?[.,]?\d[\d.,'\x{2019}\p{Zs}]*([eE][+-]?\d+)?[%\p{Sc}]?\s*$"
# For Spark's regexp_replace: the place at which a guard belongs.
PLACE_OF_GUARD = f"^(?={_FORMULA})(?!{_NUMBER})"


def guarded(cells: pa.Array) -> pa.Array:
    at_risk = matches(cells, f"^{_FORMULA}") & ~matches(cells, f"^{_NUMBER}")
    return pc.if_else(at_risk, pc.utf8_replace_slice(cells, 0, 0, GUARD), cells)


def unguarded(cells: pa.Array) -> pa.Array:
    """The reverse of `guarded`."""
    if not pc.any(pc.starts_with(cells, GUARD)).as_py():
        return cells
    has_guard = matches(cells, f"^{GUARD}{_FORMULA}") & ~matches(cells, f"^{GUARD}{_NUMBER}")
    return pc.if_else(has_guard, pc.utf8_replace_slice(cells, 0, 1, ""), cells)
