"""Running an ordinary job, such as a pass over the data, by the rules for waiting and retrying."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from sparktrain.runtime.link.heartbeats import Heartbeats
from sparktrain.runtime.restarts import Restarts
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import SparkJob
from sparktrain.runtime.spark.waiting import JobWatch

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

T = TypeVar("T")


def run_job(cluster: Cluster, description: str, action: Callable[[], T]) -> T:
    """One try, for a caller that restarts by itself."""
    with (
        contextlib.closing(Heartbeats(cluster)) as heartbeats,
        SparkJob(cluster, description, action, properties=heartbeats.properties) as job,
    ):
        JobWatch(cluster, job, heartbeats).wait()
        return job.result()


def collect(cluster: Cluster, description: str, frame: DataFrame) -> list[Row]:
    """The frame's rows, by as many tries as it may take."""
    return with_restarts(
        cluster, description, lambda: run_job(cluster, description, replanned(frame).collect)
    )


def with_restarts(cluster: Cluster, description: str, attempt: Callable[[], T]) -> T:
    restarts = Restarts(cluster.settings, f"The job for {description}")
    while True:
        try:
            return attempt()
        except Exception as error:
            restarts.allow(error)
            cluster.notify(f"Restarting the job for {description}. {error}")


def replanned(frame: DataFrame) -> DataFrame:
    """The same rows. A query's plan remembers a stage that failed, and would fail again."""
    return frame.select("*")
