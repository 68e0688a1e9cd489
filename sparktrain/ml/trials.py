"""Telling the fits of a tuner from others, and a checkpoint folder for each."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

_FOLDER_LOCKS: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def is_trial() -> bool:
    """Whether a tuner or `fitMultiple` is the caller. Spark doesn't tell a stage of a Pipeline."""
    return any(
        frame.f_globals.get("__name__") == "pyspark.ml.tuning"
        or frame.f_code.co_name == "fitSingleModel"
        for frame, _ in traceback.walk_stack(None)
    )


def is_being_handed_out() -> bool:
    """Whether `fitMultiple` is the caller. It runs on the tuner's thread, and the trials don't."""
    return any(frame.f_code.co_name == "fitMultiple" for frame, _ in traceback.walk_stack(None))


@contextlib.contextmanager
def trial_folder(folder: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """It is named after all that sets the trial apart, so a tuner that is run again resumes."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    path = f"{folder.rstrip('/')}/trial-{digest[:16]}"
    with _FOLDER_LOCKS[path]:  # trials that differ only in a later stage are one fit
        yield path
