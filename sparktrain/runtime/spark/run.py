"""`st.run`: a user's own function on every rank of a group."""

from __future__ import annotations

import pickle
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    workers = require_slots(runtime, "st.run", optional_whole("workers", workers), None)
    limit, source = runtime.result_limit()

    job = RankJob(
        runtime=runtime,
        workers=workers,
        description=f"{getattr(function, '__name__', 'a function')} on {workers} workers",
        work=_Call(function, limit // workers, source),
        linked=runtime.platform.can_link,
    )
    began = time.monotonic()
    queued = Deadlines(runtime.settings, runtime.notify, "st.run", began, slots=workers)
    with runtime.supervised():
        while True:
            try:
                return [pickle.loads(result) for result in job.run()]  # they came through Spark
            except ShortOfSlots:
                queued.check_queued(time.monotonic() - began)
                if runtime.platform.allocates_dynamically:
                    obtain_slots(runtime, workers, workers, 0.0)
                else:
                    require_slots(runtime, "st.run", workers, None)
            except DriverLinkError as error:  # raised only before the function has begun
                if runtime.platform.allocates_dynamically:
                    raise
                warnings.warn(f"{error}. The ranks will meet through Spark instead.", stacklevel=2)
                job = replace(job, linked=False)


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
