"""`st.run`: a user's own function on every rank of a group."""

from __future__ import annotations

import pickle
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sparktrain._util.checks import optional_whole
from sparktrain.collective import Group
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.jobs import Deadlines
from sparktrain.runtime.ranks import RankJob, ShortOfSlots
from sparktrain.runtime.slots import obtain_slots, require_slots
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")


def run(
    spark: SparkSession, function: Callable[[Group], T], *, workers: int | None = None
) -> list[T]:
    """Call `function(group)` on `workers` ranks at once, and return the results by rank.

    `workers` defaults to the task slots. The first error on any rank ends all, and is raised here.
    """
    if not callable(function):
        raise ConfigurationError(f"st.run needs a function of one Group, not {function!r}.")
    runtime = SparkRuntime(spark)
    is_dynamic, asked = runtime.platform.allocates_dynamically, optional_whole("workers", workers)
    workers = require_slots(runtime, "st.run", asked, None)
    limit, source = runtime.result_limit()
    name, linked = getattr(function, "__name__", "a function"), runtime.platform.can_link
    began = time.monotonic()
    queued = Deadlines(runtime.settings, runtime.notify, "st.run", began, slots=workers)
    are_slots_sure = (runtime.slots() or 0) >= workers
    with runtime.supervised():
        while True:
            try:
                if not are_slots_sure and linked:
                    patience = runtime.settings.slot_timeout
                    workers = obtain_slots(runtime, workers, asked or 1, patience)
                job = RankJob(
                    runtime=runtime,
                    workers=workers,
                    description=f"{name} on {workers} workers",
                    work=_Call(function, limit // workers, source),
                    linked=linked,
                )
                return [pickle.loads(result) for result in job.run()]  # they came through Spark
            except ShortOfSlots:
                queued.check_queued(time.monotonic() - began)
                require_slots(runtime, "st.run", workers, None)
                are_slots_sure = not is_dynamic
            except DriverLinkError as error:  # raised only before the function has begun
                if is_dynamic and asked != 1:
                    raise
                warnings.warn(f"{error}. The ranks will meet through Spark instead.", stacklevel=2)
                linked = False


@dataclass(frozen=True)
class _Call:
    """The work of `run`'s job: call the user's function, and pickle its result."""

    function: Callable[[Group], Any]
    most_bytes: int
    limited_by: str

    def __call__(self, task: Task, group: Group) -> bytes:
        from pyspark import cloudpickle

        result: bytes = cloudpickle.dumps(self.function(group))
        if len(result) > self.most_bytes:
            raise ConfigurationError(
                f"Rank {group.rank} returned {len(result) / 2**20:.1f} MiB, but "
                f"{self.limited_by} allows {self.most_bytes / 2**20:.1f} MiB a rank. Raise that, "
                "or write the result to storage."
            )
        return result
