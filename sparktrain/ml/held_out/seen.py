"""A model's record of the rows that it was trained on.

A fit that goes on from a model may validate only on rows that no model before it was trained on. So
a model keeps a hash of the features of each row that was left out of its training, and of each row
whose hash is below a bound. That takes little room, and for a sample of any later rows it is
certain whether they are new. With a time column it is certain for all rows after the model's last.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sparktrain.data import kinds
from sparktrain.data.schema import Field, Schema

SEEN_ROWS = "seen_rows"  # the name of a model's part
HASHES, USES = 2**55, 256  # an entry is a hash and its use, as one integer
# Any other use is the number of the one member that left the row out.
HELD_OUT, TRAINED, NO_ENTRY = 254, 255, 256
SAMPLED_ROWS = 50_000


@dataclass(frozen=True)
class SeenRows:
    """What a model, and all that it went on from, made of their rows. By default none is known.

    Attributes:
        columns: Those that are hashed, each with how it is read, as `Rows.with_hashes` takes them.
        by_copy: Whether rows repeat by nature, and so differ by their label and their number.
        bound: Every row that was trained on has an entry, if its hash is below this.
        held_share: The share of the last fit's rows that were to be held out of all members.
        entries: As base64 of little-endian integers.
        time_column: The name and the reading of the time column, if all of the fits had that one.
        last_time: The latest time that was trained on, as `Rows.with_times` gives it.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    by_copy: bool = False
    bound: int = 0
    held_share: float = 0.0
    entries: str = ""
    time_column: str = ""
    last_time: float = 0

    @classmethod
    def none_yet(
        cls, schema: Schema, features: Sequence[str], ids: Sequence[str], *, by_copy: bool
    ) -> SeenRows:
        """Begin a fresh fit's record. `ids` are the features whose numbers must not be rounded."""
        return cls({x: hash_reading(schema[x], is_id=x in ids) for x in features}, by_copy, HASHES)

    def for_rows_of(self, schema: Schema) -> SeenRows:
        """Return itself if these columns hash as its own did. If not, only the time is kept."""
        are_alike = (
            name in schema
            and hash_reading(schema[name], is_id=reading in ("id", "codes")) == reading
            for name, reading in self.columns.items()
        )
        if all(are_alike):
            return self
        return SeenRows(time_column=self.time_column, last_time=self.last_time)

    def last_time_in(self, column: Field) -> float | None:
        """The latest time that was trained on, if that is known of this column."""
        return self.last_time if self.time_column == _time_key(column) else None

    def with_last_time(self, column: Field, time: float) -> SeenRows:
        return replace(self, time_column=_time_key(column), last_time=time)

    @property
    def uses(self) -> dict[int, int]:
        entries = np.frombuffer(base64.b64decode(self.entries), "<i8")
        return dict(divmod(entry, USES) for entry in entries.tolist())

    def with_uses(self, new: Mapping[int, int], bound: int) -> SeenRows:
        """Add one more fit, whose rows below `bound` are all among the `new`."""
        uses = self.uses
        for key, use in new.items():
            both = {use, uses.get(key, HELD_OUT)} - {HELD_OUT} or {HELD_OUT}
            uses[key] = both.pop() if len(both) == 1 else TRAINED
        sampled = sorted(key for key in uses if key < bound)
        bound = sampled[SAMPLED_ROWS] if len(sampled) > SAMPLED_ROWS else bound
        kept = (x for x in sorted(uses) if x < bound or (x in new and uses[x] != TRAINED))
        entries = np.array([key * USES + uses[key] for key in kept], "<i8")
        return replace(self, bound=bound, entries=base64.b64encode(entries.tobytes()).decode())


def hash_reading(field: Field, *, is_id: bool) -> str:
    """A value's hash must not change with its column's type, as far as a model takes another."""
    if field.is_vector or field.depth > 1:
        return "vectorudt" if field.is_vector else "array"
    if field.kind == "timestamp":
        return "timestamp" if field.is_zoned else "timestamp_ntz"
    if field.element_kind in kinds.DURATIONS:
        return field.element_kind
    is_amount = field.element_kind in (*kinds.NUMBERS, "boolean", "null") and not is_id
    if field.depth:
        return "numbers" if is_amount else "codes"
    return "number" if is_amount else "id"


def _time_key(column: Field) -> str:
    """It is equal for columns whose times can be compared."""
    unit = "date" if column.kind == "date" else hash_reading(column, is_id=False)
    return f"{column.name.lower()}: {unit}"
