"""Going away."""

from typing import Any

from sparktrain.runtime.spark.runtime import replanned as replanned


def run_job(cluster: Any, description: str, action: Any) -> Any:
    return cluster.run(description, action)


def collect(cluster: Any, description: str, frame: Any) -> Any:
    return cluster.collect(description, frame)


def with_restarts(cluster: Any, description: str, attempt: Any) -> Any:
    return cluster.retrying(description, attempt)
