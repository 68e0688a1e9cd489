"""What a Spark Connect server refuses, and what a fit then does."""

from __future__ import annotations

import contextlib

from sparktrain.cli.doctor.findings import Findings
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.spark.frames.batches import persist
from sparktrain.runtime.spark.runtime import SparkRuntime


def check_cache(findings: Findings, runtime: SparkRuntime) -> None:
    with contextlib.ExitStack() as resources:
        is_cached = persist(runtime, runtime.spark.range(1), 1, resources).is_cached
    findings.facts["cache"] = is_cached
    if not is_cached:
        findings.notes.append(
            "The server refuses to cache, so a fit reads its rows at least twice. If their query "
            "is slow, or gives other rows each time, write them to a table first."
        )


def check_relay(findings: Findings, runtime: SparkRuntime) -> bool:
    """Tell whether ranks can meet."""
    obstacle = _obstacle_to_relay(runtime)
    findings.facts["relay"] = not obstacle
    if obstacle:
        alone = ", and only one worker trains" * (not runtime.platform.has_barrier)
        findings.notes.append(
            f"Workers have no relay on the server, so progress comes only between rounds{alone}. "
            + obstacle
        )
    return not obstacle or runtime.platform.has_barrier


def _obstacle_to_relay(runtime: SparkRuntime) -> str:
    if not runtime.platform.can_link:
        return "A relay needs Spark 4, and spark.sparktrain.driverLink left on."
    try:
        runtime.serve(Credentials.create()).close()
    except DriverLinkError as error:
        return str(error)
    return ""
