"""The names that Spark ML's stages, such as `VectorAssembler`, give to a Vector's elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sparktrain.data.arrow import DENSE_WIDTH
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.spark.frames.dataframes import fields_named

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructField

PART = "vector_names"  # of a model


def checked(
    frame: DataFrame, columns: Sequence[str], initial: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[str]]:
    """By the column's name in lower case. It raises if one has left its place in `initial`."""
    found = dict(initial)
    for field in fields_named(frame, columns):
        if not (names := _names(field)):
            continue
        then = {name: at for at, name in enumerate(initial.get(field.name.lower(), ())) if name}
        for name, now in {name: at for at, name in enumerate(names)}.items():
            if then.get(name, now) != now:
                raise ConfigurationError(
                    f"In column {field.name!r}, the element {name!r} has the place {now}, but for "
                    f"initial it had {then[name]}. Assemble the Vector in that order and with the "
                    "same fitted stages, or fit without initial."
                )
        found[field.name.lower()] = names
    return found


def _names(field: StructField) -> list[str]:
    """Of a wide Vector, only the first. An element that has none gets the empty string."""
    groups = field.metadata.get("ml_attr", {}).get("attrs", {}).values()
    named = {one["idx"]: one["name"] for group in groups for one in group if "name" in one}
    return [named.get(at, "") for at in range(min(max(named, default=-1) + 1, DENSE_WIDTH))]
