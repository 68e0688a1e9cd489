"""Pickling a job for its workers, and naming the part that can't be pickled."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from sparktrain._util.user_code import references
from sparktrain.errors import ConfigurationError


def serialize(value: Any) -> bytes:
    """Pickle by Spark's copy of cloudpickle if that is loaded, since executors have no other."""
    import cloudpickle

    pickler = sys.modules.get("pyspark.cloudpickle", cloudpickle)
    # Each copy has its own list of the modules that a user has registered.
    ours, theirs = (one.cloudpickle._PICKLE_BY_VALUE_MODULES for one in (pickler, cloudpickle))
    borrowed = theirs - ours
    ours |= borrowed
    try:
        return serialize_by(pickler.dumps, value)
    finally:
        ours -= borrowed


def serialize_by(dumps: Callable[[Any], bytes], value: Any) -> bytes:
    """Call `dumps`. If it fails, name the part of `value` that is at fault."""
    try:
        return dumps(value)
    except Exception as error:
        reason = str(error).partition("\n")[0][:200].rstrip(".")
        raise ConfigurationError(
            f"{_unsendable(value, dumps)} can't be sent to the workers: {reason}. Keep sessions, "
            "DataFrames, locks and open files out of code that runs there."
        ) from None


def _unsendable(value: Any, dumps: Callable[[Any], bytes]) -> str:
    """Follow attributes, closures and globals down to the object that can't be pickled."""
    seen, holder, name = {id(value)}, "The job", ""
    while not type(value).__module__.startswith(("pyspark", "py4j")):
        for label, part in references(value).items():
            if id(part) not in seen and not _picklable(part, dumps):
                seen.add(id(part))
                if not isinstance(value, dict | list | tuple):
                    holder = getattr(value, "__qualname__", type(value).__qualname__)
                    name = label
                value = part
                break
        else:
            break
    holder = re.sub(r".*<locals>\.", "", holder)
    return f"{holder} refers to {name!r}, a {type(value).__name__}, which"


def _picklable(value: Any, dumps: Callable[[Any], bytes]) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
