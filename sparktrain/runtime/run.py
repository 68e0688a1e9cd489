"""`st.run`: a user's own function on every rank of a group."""

from __future__ import annotations

import contextlib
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
from sparktrain.runtime.rank_task import Worker
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.runtime.spark.ranks import RankJob, RankResults, ShortOfSlots
from sparktrain.runtime.spark.slots import obtain_slots, require_slots
from sparktrain.runtime.spark.waiting import Deadlines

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
    cluster = Cluster(spark)
    workers = require_slots(cluster, "st.run", optional_whole("workers", workers), None)
    limit, source = cluster.result_limit()

    def launch(linked: bool) -> list[T]:
        job = RankJob(
            cluster=cluster,
            frame=spark.range(workers, numPartitions=workers),
            workers=workers,
            description=f"{getattr(function, '__name__', 'a function')} on {workers} workers",
            work=_Call(function, limit // workers, source),
            linked=linked,
        )
        with contextlib.closing(job.events()) as events:
            ended = next(event for event in events if isinstance(event, RankResults))
        if ended.error:
            raise ended.error
        return [pickle.loads(result) for result in ended.results]  # they came through Spark

    linked, began = cluster.can_link, time.monotonic()
    queued = Deadlines(cluster.settings, cluster.notify, "st.run", began, slots=workers)
    with supervised(cluster):
        while True:
            try:
                return launch(linked)
            except ShortOfSlots:
                queued.check_queued(time.monotonic() - began)
                if cluster.allocates_dynamically:
                    obtain_slots(cluster, workers, workers, 0.0)
                else:
                    require_slots(cluster, "st.run", workers, None)
            except DriverLinkError as error:  # raised only before the function has begun
                if cluster.allocates_dynamically:
                    raise
                warnings.warn(f"{error}. The ranks will meet through Spark instead.", stacklevel=2)
                linked = False


@dataclass(frozen=True)
class _Call:
    """The work of `run`'s job: call the user's function, and pickle its result."""

    function: Callable[[Group], Any]
    most_bytes: int
    limited_by: str

    def __call__(self, worker: Worker) -> None:
        from pyspark import cloudpickle

        for _ in worker.batches:  # Spark discards a Python worker that leaves input unread
            pass
        result = cloudpickle.dumps(self.function(worker.group))
        if len(result) > self.most_bytes:
            raise ConfigurationError(
                f"Rank {worker.group.rank} returned {len(result) / 2**20:.1f} MiB, but "
                f"{self.limited_by} allows {self.most_bytes / 2**20:.1f} MiB a rank. Raise that, "
                "or write the result to storage."
            )
        worker.result = result
