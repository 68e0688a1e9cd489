"""When two ids, categories or labels are the same, whatever types their columns have.

A value's *key* is its text, under its column's collation. If the type is not that of training, a
value is also known by its *meaning*: 2134 as "02134", 1 as true, and a date as its midnight.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data import kinds
from sparktrain.data.collation import Collation
from sparktrain.data.ragged import is_text
from sparktrain.data.time_zones import python_zone, wall_clock, with_arrow_zone
from sparktrain.errors import DataError

UNKNOWN, MISSING = -2, -1  # in place of a value's place among the known ones
WHOLE_KINDS = *kinds.NUMBERS, "boolean", "string", "null"  # those that may hold integers
Form: TypeAlias = Callable[[pa.Array], pa.Array]

# From these on, a float may stand for a neighbouring integer.
_FIRST_INEXACT: dict[str | None, int] = {"float": 2**24, "double": 2**53}
_NUMBER, _MOMENT = r"^[+-]?[0-9]*\.?[0-9]+$", r"^[0-9]{4}-[0-9][0-9]-[0-9][0-9]"
_MEANINGS = {"boolean": "^[01]$", **dict.fromkeys(kinds.MOMENTS, _MOMENT)}  # others are numbers
_TO_PLAIN_NUMBER = (
    (r"\.0*$|(\.[0-9]*[1-9])0+$", r"\1"),
    (r"^(?:\+|(-))?(.*)$", r"\10\2"),  # the groups 1 and 2, with a zero between them
    (r"^(-?)0+([0-9].*)$", r"\1\2"),
    (r"^-0$", "0"),
)
_HASHED_PER_GIVEN = 16  # with more known keys than that, hashing them costs more than searching
_ALWAYS_HASHED, _MOST_IN_DICT = 5000, 100_000


@dataclass(frozen=True)
class KeyRule:
    """How training made keys of a column.

    Attributes:
        kind: The column's, if that was stored.
        fold: Whether letter case and outer spaces are overlooked.
        exact: As `as_text` takes it.
    """

    kind: str | None = "string"
    collation: Collation = Collation()  # noqa: RUF009 (it is a tuple)
    time_zone: str = "UTC"
    fold: bool = False
    exact: bool = True

    def text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if self.exact and getattr(column.type, "tz", None):
            column = wall_clock(column, self.time_zone)
        return column if is_text(column.type) else as_text(column, exact=self.exact)

    def keys(self, text: pa.Array) -> pa.Array:
        return self.collation.keys(folded(text) if self.fold else text)


class KnownKeys:
    """Finds a column's values among those that training had.

    Args:
        values: As text.
        read_as: The collation that the column has now. It decides for what is otherwise unknown.
        is_sorted: Whether the values' keys are.
    """

    def __init__(
        self,
        values: pa.Array,
        rule: KeyRule,
        *,
        read_as: Collation | None = None,
        is_sorted: bool = False,
    ) -> None:
        self.rule, self.values, self._read_as = rule, values, read_as
        self._by_key = Index(rule.keys(values), is_sorted=is_sorted)
        self._by_form: dict[Form, Index] = {}
        self._problems: dict[str, str | None] = {}

    def places(self, column: pa.Array, name: str) -> Array:
        """Each value's place among the known ones, or `UNKNOWN` or `MISSING`."""
        if is_all_missing(column):  # pandas gives such a column any type
            return np.full(len(column), MISSING)
        self.require_readable(kind := kinds.of_arrow(column.type), name)
        text = self.rule.text(column)
        found = self._by_key.places(self.rule.keys(text))
        for form in self._other_forms(kind):
            if not (is_unknown := found == UNKNOWN).any():
                break
            if form not in self._by_form:
                self._by_form[form] = Index(form(self.values), unique=form == self._meanings_of)
            others = self._by_form[form].places(form(pc.filter(text, is_unknown)))
            found[is_unknown] = np.where(others == MISSING, UNKNOWN, others)
        return found

    def require_readable(self, kind: str, name: str) -> None:
        """Raise unless a column of this kind can tell the known values apart."""
        if kind not in self._problems:
            self._problems[kind] = self._problem(kind)
        if problem := self._problems[kind]:
            raise kinds.changed_kind(name, self.rule.kind or "category", kind, problem)

    def spelled(self, new: pa.Array, name: str) -> pa.Array:
        """Values that are not known yet, as text that would have been theirs in training."""
        text, kind = self.rule.text(new), kinds.of_arrow(new.type)
        if not (len(new) and self._has_changed(kind)) or kind == self.rule.kind:
            return pc.utf8_rtrim(text, " ") if self._read_as and self._read_as.padded else text
        if self.rule.kind == "string" and not self._are_plain:  # is 8 "8", where 7 was "007"?
            problem = "which doesn't show how a new id is spelled"
            raise kinds.changed_kind(name, self.rule.kind or "category", kind, problem)
        return pc.coalesce(self._meanings_of(text), text)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_form": {}}

    @cached_property
    def _are_plain(self) -> bool:
        return bool(pc.all(pc.equal(self._meanings_of(self.values), self.values)).as_py())

    def _other_forms(self, kind: str) -> Iterator[Form]:
        """The forms in which to look, in turn, for the values whose keys are unknown."""
        if self._read_as and kind == "string":
            yield self._keys_as_read
        if self._has_changed(kind):
            yield self._meanings_of

    def _keys_as_read(self, text: pa.Array) -> pa.Array:
        collation = (self._read_as or Collation()).over(self.rule.collation)
        return replace(self.rule, collation=collation).keys(text)

    def _meanings_of(self, text: pa.Array) -> pa.Array:
        return meanings(text, self.rule.time_zone)

    def _has_changed(self, kind: str) -> bool:
        """Numbers of all types have the same text."""
        before = self.rule.kind
        return not (before == kind == "string" or {before, kind} <= {*kinds.NUMBERS})

    def _problem(self, kind: str) -> str | None:
        before = self.rule.kind
        if kind in (before, "string", "binary", "null"):
            return None
        if kind not in (*kinds.NUMBERS, *kinds.MOMENTS, "boolean"):
            return "which has no exact reading as that"
        known = self._meanings_of(self.values)
        if self.rule.exact and kind in kinds.NUMBERS:
            largest = _largest_whole_part(known)
            if largest >= _FIRST_INEXACT.get(kind, math.inf) and before != "float":
                return f"which rounds {largest}"
            if largest >= _FIRST_INEXACT.get(before, math.inf) and kind not in _FIRST_INEXACT:
                return f"but training had ids such as {largest} only as rounded"
        if not (self._has_changed(kind) and len(known)):
            return None
        if not pc.any(pc.match_substring_regex(known, _MEANINGS.get(kind, _NUMBER))).as_py():
            return f"which can't hold {self.values[0].as_py()!r}"
        if len(shared := _repeated(known)):
            one, other, *_ = self.values.filter(pc.equal(known, shared[0])).to_pylist()
            return f"in which {one!r} and {other!r} are the same"
        return None


class Index:
    """Finds values among strings or integers. Of equal ones, the first counts.

    Args:
        unique: Whether none of several equal ones counts.
        is_sorted: Whether they are, so that a process needn't sort millions before its first row.
    """

    def __init__(self, keys: pa.Array, *, unique: bool = False, is_sorted: bool = False) -> None:
        self._keys = pc.if_else(pc.is_in(keys, _repeated(keys)), None, keys) if unique else keys
        self._is_sorted = is_sorted

    def places(self, given: pa.Array) -> Array:
        """Each value's place among the keys, or `UNKNOWN`, or `MISSING` for a null."""
        # Arrow hashes all keys anew at each call, which is too much for a few values.
        if len(given) == 1 and len(self._keys) <= _MOST_IN_DICT:
            return np.array([self._dict.get(given[0].as_py(), UNKNOWN)], np.int64)
        given = given.cast(self._keys.type)
        if len(self._keys) <= max(_HASHED_PER_GIVEN * len(given), _ALWAYS_HASHED):
            found = pc.index_in(given, self._keys)
        else:
            distinct = given.dictionary_encode()
            found = self._search(distinct.dictionary).take(distinct.indices)
        places = np.array(found.fill_null(UNKNOWN).to_numpy(), np.int64)
        if given.null_count:
            places[given.is_null().to_numpy(zero_copy_only=False)] = MISSING
        return places

    @cached_property
    def _dict(self) -> dict[Any, int]:
        places = {key: at for at, key in reversed(list(enumerate(self._keys.to_pylist())))}
        return places | {None: MISSING}

    @cached_property
    def _sorted(self) -> tuple[pa.Array, pa.Array | None]:
        """The keys with the nulls last, and the place of each."""
        if self._is_sorted:
            return self._keys, None
        order = pc.sort_indices(self._keys).cast(pa.int64())
        return self._keys.take(order), order

    def _search(self, given: pa.Array) -> pa.Array:
        """Each one's place or a null, by a binary search for all of them at once."""
        keys, order = self._sorted
        places, span = np.zeros(len(given), np.int64), len(keys) - keys.null_count
        while span > 1:
            half = span // 2
            is_after = pc.less(keys.take(places + half - 1), given)
            places += half * is_after.to_numpy(zero_copy_only=False)
            span -= half
        found = pc.if_else(pc.equal(keys.take(places), given), places, None)
        return found if order is None else order.take(found)


def as_text(column: pa.Array, *, exact: bool = True) -> pa.Array:
    """Write values as text, which is the same for 5 and 5.0, and a null for NaN.

    Without `exact`, decimals and floats go through doubles, as models of format 1 expect.
    """
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if exact and pa.types.is_decimal(column.type) and column.type.scale:
        distinct = column.dictionary_encode()
        texts = pa.array([f"{x:f}" for x in distinct.dictionary.to_pylist()], pa.string())
        return _plain_numbers(texts).take(distinct.indices)
    if pa.types.is_floating(column.type) or (pa.types.is_decimal(column.type) and not exact):
        is_short = exact and pa.types.is_float32(column.type)  # its 0.1 is no double's 0.1
        doubles = (column.cast(pa.string()) if is_short else column).cast(pa.float64(), safe=False)
        values = doubles.to_numpy(zero_copy_only=False)
        whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))
    return with_arrow_zone(column).cast(pa.string())


def whole_numbers(column: pa.Array, name: str) -> pa.Array:
    """What its values mean as int64. A null stands for one that is missing, or too large."""
    if pa.types.is_signed_integer(column.type):
        return column.cast(pa.int64())
    if is_all_missing(column):
        return pa.nulls(len(column), pa.int64())
    kind = kinds.of_arrow(column.type)
    if kind not in WHOLE_KINDS:
        raise kinds.changed_kind(name, "integer", kind, "which has no exact reading as that")
    text = as_text(column)
    meant = meanings(text, "UTC")
    is_whole = pc.match_substring_regex(meant, "^-?[0-9]+$").fill_null(False)
    for value in text.filter(pc.invert(is_whole)).drop_null()[:1].to_pylist():
        raise DataError(f"Column {name!r} must hold whole numbers, but has {value[:80]!r}.")
    if (largest := _largest_whole_part(meant)) >= _FIRST_INEXACT.get(kind, math.inf):
        raise DataError(
            f"Column {name!r} has the id {largest} as a {kind}, which may have rounded it. Read it "
            "as integers, such as pandas's Int64, or as text."
        )
    if largest >= 2**63:
        fits = [x is not None and -(2**63) <= Decimal(x) < 2**63 for x in meant.to_pylist()]
        meant = pc.if_else(fits, meant, None)
    return meant.cast(pa.int64())


def meanings(text: pa.Array, time_zone: str) -> pa.Array:
    """One spelling for each number, truth value and moment, and a null for any other text."""
    text = pc.utf8_trim_whitespace(text)
    numbers = _plain_numbers(pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None))
    if numbers.null_count == text.null_count:
        return numbers
    truths = pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"], text.type))
    dated = pc.if_else(pc.match_substring_regex(text, _MOMENT), text, None).dictionary_encode()
    moments = pa.array([_moment(x, time_zone) for x in dated.dictionary.to_pylist()], text.type)
    return pc.coalesce(numbers, truths.cast(text.type), moments.take(dated.indices))


def folded(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(text))


def is_all_missing(column: pa.Array) -> bool:
    if pa.types.is_floating(column.type):
        return bool(np.isnan(column.to_numpy(zero_copy_only=False)).all())
    return bool(column.null_count == len(column))


def _plain_numbers(text: pa.Array) -> pa.Array:
    """Strip a number's plus, and the zeros that say nothing."""
    if pc.all(pc.match_substring_regex(text, "^(0|-?[1-9][0-9]*)$"), min_count=0).as_py():
        return text
    for pattern, replacement in _TO_PLAIN_NUMBER:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _moment(text: str, time_zone: str) -> str | None:
    """Python 3.10 reads neither a Z, nor a fraction that has other than 3 or 6 digits."""
    text = re.sub(r"\.(\d+)", lambda found: f".{found[1]:0<6.6}", text).replace("Z", "+00:00")
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.datetime.fromisoformat(text)
        if moment.tzinfo:
            moment = moment.astimezone(python_zone(time_zone)).replace(tzinfo=None)
        return str(moment).removesuffix(" 00:00:00")
    return None


def _largest_whole_part(meant: pa.Array) -> Decimal:
    numbers = meant.filter(pc.match_substring_regex(meant, _NUMBER))
    digits = pc.replace_substring_regex(numbers, r"-|\..*", "")
    lengths = pc.binary_length(digits)
    return Decimal(pc.max(digits.filter(pc.equal(lengths, pc.max(lengths)))).as_py() or 0)


def _repeated(keys: pa.Array) -> pa.Array:
    values, counts = keys.drop_null().value_counts().flatten()
    return values.filter(pc.greater(counts, 1))
