"""Bringing the warnings of a lazy column to the driver, where no call of ours waits for them."""

from __future__ import annotations

import logging
import uuid
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.runtime.reports import warn_once
from sparktrain.runtime.spark.cluster import Cluster

logger = logging.getLogger(__name__)

Task = Callable[[Any], Iterator[Any]]

# Spark never frees an accumulator, so a context has only one.
_accumulators: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Announcer:
    """The accumulator's value on the driver. Spark adds to it whenever a task has ended."""

    def __init__(self) -> None:
        self._warned: defaultdict[str, set[str]] = defaultdict(set)

    def __iadd__(self, heard: Iterable[tuple[str, str]]) -> _Announcer:
        for column, message in heard:
            # A filter may make a warning raise, which would break the context's accumulators.
            with swallowed(logger, "warning", Exception, level=logging.WARNING):
                warn_once([message], self._warned[column])
        return self


def with_warnings_relayed(cluster: Cluster, task: Task) -> Task:
    """Spark Connect has no way back from a task, so there they stay in the executor's log."""
    if cluster.is_connect:
        return task
    accumulator, column = _accumulator(cluster.spark.sparkContext), uuid.uuid4().hex

    # This function travels by value, and runs before `task` has made sure of our version.
    def relaying(given: Any) -> Iterator[Any]:
        parts = None
        relayed: set[str] = set()
        while True:
            # Not across a yield, since the tasks of several columns take turns in one thread.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("default", UserWarning)
                part = next(parts := parts or task(given), None)
            for one in caught:
                warnings.showwarning(one.message, one.category, one.filename, one.lineno)
            new = {str(one.message) for one in caught if one.category is UserWarning} - relayed
            accumulator.add([(column, message) for message in sorted(new)])
            relayed |= new
            if part is None:
                return
            yield part

    return relaying


def _accumulator(context: Any) -> Any:
    from pyspark.accumulators import AddingAccumulatorParam

    if context not in _accumulators:
        param: Any = AddingAccumulatorParam([])
        _accumulators[context] = context.accumulator(_Announcer(), param)
    return _accumulators[context]
