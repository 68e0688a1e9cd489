"""Which rows a model has been trained on, so that a fit which goes on from it holds out others.

A row is known by a hash of its features. The model keeps the hashes of the rows that were left out
of its training, and of all rows whose hash is below a bound. So it takes little room, and for a
sample of any later rows it is certain whether they are new.
"""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparktrain.data import kinds
from sparktrain.errors import ConfigurationError
from sparktrain.ml.base import Split
from sparktrain.ml.params import FitParams
from sparktrain.model import Model
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.dataframes import (
    fields_named,
    has_column,
    plain_struct,
    quoted,
    resolve,
)
from sparktrain.runtime.spark.passes import collect
from sparktrain.storage.checkpoints import stored_fingerprint
from sparktrain.tabular.members import FOLD
from sparktrain.tabular.roles import KeyedRows

logger = logging.getLogger(__name__)

_PART = "seen_rows"  # of a model
_HASH, _USE, _VALUES = "sparktrain hash", "sparktrain use", "sparktrain values"
_HASHES, _USES = 2**55, 256  # an entry is a hash and its use, as one integer
_TRAINED, _HELD_OUT = 255, 254  # any other use is the number of the one member that left it out
_SAMPLED_ROWS = 50_000
_LEAST_ROWS = 10  # fewer can't say when to stop
# A value's hash must not change with its column's type, as far as a model takes another type.
_TEXT = "lower(trim(string({0})))"
_READERS = {
    "number": "nanvl(try_cast({0} AS float), float(null))",
    "code": f"binary(CASE {_TEXT} WHEN 'true' THEN '1.0' WHEN 'false' THEN '0.0' "
    f"ELSE coalesce(string(try_cast({_TEXT} AS double)), {_TEXT}) END)",
    "numbers": "cast({0} AS array<float>)",
    "codes": "cast({0} AS array<string>)",
}


@dataclass(frozen=True)
class SeenRows:
    """What a model, and all that it went on from, made of their rows.

    Attributes:
        columns: Those that are hashed, each with its key in `_READERS` or else its type.
        by_copy: Whether rows repeat by nature, and so differ by their label and their number.
        bound: Every row that was trained on has an entry, if its hash is below this.
        held_share: Of the last fit's rows, how many were to be held out of all members.
        entries: As base64 of little-endian integers.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    by_copy: bool = False
    bound: int = 0
    held_share: float = 0.0
    entries: str = ""

    @property
    def uses(self) -> dict[int, int]:
        entries = np.frombuffer(base64.b64decode(self.entries), "<i8")
        return dict(divmod(entry, _USES) for entry in entries.tolist())

    def with_uses(self, new: Mapping[int, int], bound: int) -> SeenRows:
        """After one more fit, whose rows below `bound` are all among the `new`."""
        uses = self.uses
        for key, use in new.items():
            both = {use, uses.get(key, _HELD_OUT)} - {_HELD_OUT} or {_HELD_OUT}
            uses[key] = both.pop() if len(both) == 1 else _TRAINED
        sampled = sorted(key for key in uses if key < bound)
        bound = sampled[_SAMPLED_ROWS] if len(sampled) > _SAMPLED_ROWS else bound
        kept = (x for x in sorted(uses) if x < bound or (x in new and uses[x] != _TRAINED))
        entries = np.array([key * _USES + uses[key] for key in kept], "<i8")
        return replace(self, bound=bound, entries=base64.b64encode(entries.tobytes()).decode())


class Wanted(NamedTuple):
    """What a fresh fit would leave out, unless a Param says otherwise."""

    fraction: float
    members: int = 1
    fold_share: float = 0.0  # for each member


class HoldOut:
    """The split of one fit's rows, and the record of it that its model keeps."""

    def __init__(
        self,
        params: FitParams,
        rows: KeyedRows,
        features: Sequence[str],
        initial: Model | None,
        *,
        by_copy: bool,
        codes: Sequence[str] = (),
    ) -> None:
        """`codes` are the features whose numbers are ids, and so must not be rounded."""
        self._params, self._rows, self._cluster = params, rows, Cluster.of(rows.frame)
        self._seen = SeenRows(_readers(rows.frame, features, codes), by_copy, _HASHES)
        self._goes_on, self._held_share = initial is not None and not resumes_format_2(params), 0.0
        if initial is not None:
            self._seen = _seen_by(initial, rows.frame) if self._goes_on else SeenRows()

    def unseen(self, usual: Split, wanted: Wanted) -> Split:
        """The `usual` split of a fresh fit, or else one whose held-out rows no model has seen."""
        given, indicator = self._params.getValidationFraction(), self._indicator()
        fraction = wanted.fraction if given is None else given
        self._held_share = 0 if indicator else fraction
        if not self._goes_on or usual.validation is None:
            return usual
        if indicator:
            return self._of_marked(usual, indicator)
        ways = [self._in_folds] * (wanted.members > 1)
        ways = [*ways, self._in_two] if given is None else [self._in_two, *ways]
        for way in ways if self._seen.bound else ():
            split = way(self._with_uses(self._rows.frame), wanted._replace(fraction=fraction))
            if self._has_enough(split.validation, fraction * self._rows.count):
                return split
        if given is not None:
            raise _all_seen("validationFraction")
        logger.warning("No rows are held out, since the initial model may have seen them all.")
        return Split(self._rows.frame.withColumn(FOLD, F.lit(-1)), None)

    def record(self, split: Split, members: int = 1) -> dict[str, Any]:
        """The parts that the model gets, once it has been trained on this split."""
        if not self._seen.bound:
            return {}
        fold = F.col(FOLD) if FOLD in split.train.columns else F.lit(-1)
        is_fold = (fold >= 0) & (fold < min(members, _HELD_OUT))
        frame = split.train.withColumn(_USE, F.when(is_fold, fold).otherwise(_TRAINED))
        if split.validation is not None and not self._indicator():
            held_out = split.validation.where(~is_fold).withColumn(_USE, F.lit(_HELD_OUT))
            frame = frame.unionByName(held_out)
        frame = frame if _HASH in frame.columns else self._hashed(frame)
        bound = min(self._seen.bound, _HASHES * _SAMPLED_ROWS // self._rows.count)
        use = F.when(F.min(_USE) == F.max(_USE), F.min(_USE)).otherwise(_TRAINED)
        uses = frame.groupBy(_HASH).agg(use.alias(_USE))
        kept = uses.where((F.col(_HASH) < bound) | (F.col(_USE) != _TRAINED))
        lowest = kept.orderBy(_HASH).limit(2 * _SAMPLED_ROWS)
        entries = lowest.agg(F.collect_list(F.col(_HASH) * _USES + F.col(_USE)))
        ((found,),) = collect(self._cluster, "noting which rows are trained on", entries)
        seen = self._seen.with_uses(dict(divmod(entry, _USES) for entry in found), bound)
        return {_PART: asdict(replace(seen, held_share=self._held_share))}

    def _in_two(self, frame: DataFrame, wanted: Wanted) -> Split:
        is_held_out = F.coalesce(self._draw() * self._density() < wanted.fraction, F.lit(False))
        frame = frame.withColumn(FOLD, F.lit(-1))
        return Split(frame.where(~is_held_out), frame.where(is_held_out))

    def _in_folds(self, frame: DataFrame, wanted: Wanted) -> Split:
        """A row that one member has left out stays in that member's fold."""
        drawn = self._draw() * F.greatest(
            self._density() / wanted.fold_share, F.lit(wanted.members)
        )
        fold = (
            F.when(F.col(_USE) < min(wanted.members, _HELD_OUT), F.col(_USE))
            .when(self._density().isNotNull(), F.floor(drawn))
            .otherwise(-1)
        )
        frame = frame.withColumn(FOLD, fold)
        return Split(frame, frame.where(F.col(FOLD).between(0, wanted.members - 1)))

    def _of_marked(self, usual: Split, indicator: str) -> Split:
        """Marked rows are not trained on. If some have been before, only the new ones score."""
        assert usual.validation is not None
        if not self._seen.bound or self._seen.by_copy:  # nothing tells them from earlier rows
            return usual
        marked = self._with_uses(usual.validation)
        if not self._count(marked.where(F.col(_USE) != _HELD_OUT)):
            return usual
        unseen = marked.where(self._density().isNotNull()).drop(_HASH, _USE)
        if not self._has_enough(unseen, self._count(usual.validation)):
            raise _all_seen(f"column {indicator!r}")
        return Split(usual.train, unseen)

    def _density(self) -> Column:
        """For a row that is surely unseen, the share of its like of which we know. Else null."""
        is_new = F.col(_USE).isNull() & (F.col(_HASH) < self._seen.bound)
        held_out = F.when(F.col(_USE) == _HELD_OUT, self._seen.held_share)
        return held_out.when(is_new, self._seen.bound / _HASHES)

    def _draw(self) -> Column:
        """Uniform from 0 to 1, and alike for a row's copies."""
        bits = F.xxhash64(F.col(_HASH), F.lit(str(self._params.getSeed())))
        return F.pmod(bits, F.lit(2**30)) / 2**30

    def _hashed(self, frame: DataFrame) -> DataFrame:
        readers = dict(self._seen.columns)
        if self._seen.by_copy:
            readers |= _readers(frame, [label := self._params.getLabelCol()], [label])
        values = (
            _READERS.get(reader, "{0}").format(f"{quoted(_VALUES)}.c{at}")
            for at, reader in enumerate(readers.values())
        )
        frame = frame.withColumn(_VALUES, plain_struct(frame, list(readers)))
        frame = frame.withColumn(_HASH, F.expr(f"xxhash64({', '.join(values)})")).drop(_VALUES)
        if self._seen.by_copy:
            copy = F.row_number().over(Window.partitionBy(_HASH).orderBy(self._rows.draw(2)))
            frame = frame.withColumn(_HASH, F.xxhash64(F.col(_HASH), copy))
        return frame.withColumn(_HASH, F.pmod(F.col(_HASH), F.lit(_HASHES)))

    def _with_uses(self, frame: DataFrame) -> DataFrame:
        """With each row's hash, and its earlier use or a null."""
        listed = ",".join(str(key * _USES + use) for key, use in self._seen.uses.items()) or "-1"
        entries = self._cluster.spark.range(1).select(F.explode(F.split(F.lit(listed), ",")))
        uses = entries.selectExpr(f"bigint(col) div {_USES}", f"bigint(col) % {_USES}")
        return self._hashed(frame).join(F.broadcast(uses.toDF(_HASH, _USE)), _HASH, "left")

    def _has_enough(self, rows: DataFrame | None, usual: float) -> bool:
        return rows is not None and self._count(rows) >= min(usual / 2, _LEAST_ROWS)

    def _count(self, rows: DataFrame) -> int:
        ((count,),) = collect(self._cluster, "counting held-out rows", rows.agg(F.count("*")))
        return int(count)

    def _indicator(self) -> str | None:
        given = self._params.getValidationIndicatorCol()
        return resolve(self._rows.frame, given) if given else None


def resumes_format_2(params: FitParams) -> bool:
    """Such a fit from an initial model split its rows as a fresh one does, and widened nothing."""
    stored = stored_fingerprint(folder) if (folder := params.getCheckpoint()) else None
    return stored is not None and stored.first_format == 2


def _seen_by(model: Model, frame: DataFrame) -> SeenRows:
    """Without a record that these columns can be compared with, any row may have been seen."""
    seen = SeenRows(**model.fitted.parts.get(_PART, {}))
    if not all(has_column(frame, name) for name in seen.columns):
        return SeenRows()
    codes = [name for name, reader in seen.columns.items() if reader in ("code", "codes")]
    return seen if _readers(frame, list(seen.columns), codes) == seen.columns else SeenRows()


def _readers(frame: DataFrame, names: Sequence[str], codes: Sequence[str]) -> dict[str, str]:
    def reader(name: str, kind: Any) -> str:
        element = kinds.of_spark(getattr(kind, "elementType", kind))
        is_number = element in (*kinds.NUMBERS, "boolean", "null")
        if kind.typeName() == "array" and element != "array":
            return "numbers" if is_number and name not in codes else "codes"
        if element in ("array", "timestamp"):
            return str(kind.typeName())
        return "number" if is_number and name not in codes else "code"

    fields = fields_named(frame, names)
    return {name: reader(name, one.dataType) for name, one in zip(names, fields, strict=True)}


def _all_seen(asked_by: str) -> ConfigurationError:
    return ConfigurationError(
        "Held-out rows must be new to the initial model, but it may have been trained on nearly "
        f"all that {asked_by} holds out. Mark new rows with validationIndicatorCol, or hold out "
        "none with validationFraction=0."
    )
