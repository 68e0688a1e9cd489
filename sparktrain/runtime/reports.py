"""What an ordinary task tells the driver, as one string: its result and warnings, or its error."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sparktrain.runtime.failures import failure_report, read_report
from sparktrain.runtime.link.heartbeats import beating
from sparktrain.runtime.task import warn_once as warn_once

_MOST_WARNINGS = 20


def report_of(work: Callable[[Callable[[], None]], object], batches: Iterable[object]) -> str:
    """Run `work`. It raises nothing, and leaves none of the task's `batches` unread.

    Spark would run again a task that raised, and would discard a worker that left input unread.
    `work` is given a function to call whenever it has advanced.
    """
    try:
        with beating() as tick, heard_warnings() as take:
            result = work(tick)
    except Exception as error:
        report = failure_report(error)
    else:
        report = json.dumps({"result": result, "warnings": take()})
    for _ in batches:
        pass
    return report


def read_reports(reports: Iterable[str], warned: set[str]) -> Iterator[Any]:
    """Each task's result, on the driver. It gives those warnings that aren't in `warned` yet."""
    for report in map(read_report, reports):
        warn_once(report["warnings"], warned)
        yield report["result"]


@contextlib.contextmanager
def heard_warnings() -> Iterator[Callable[[], list[str]]]:
    """On a worker, whose log few read. It yields what takes the user's warnings given so far."""

    def take() -> list[str]:
        messages = sorted({str(one.message) for one in caught if one.category is UserWarning})
        caught.clear()
        return messages[:_MOST_WARNINGS]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        yield take
