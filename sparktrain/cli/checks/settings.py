"""Settings that don't do what they seem to: core ones set too late, and the time zone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparktrain.cli.checks.findings import Findings
from sparktrain.data.time_zones import wall_clock
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.passes import run_job

# The core settings that bear on a fit, with Spark's defaults. None of them holds a secret.
_CORE_SETTINGS = {
    "spark.master": None,
    "spark.dynamicAllocation.enabled": "false",
    "spark.dynamicAllocation.minExecutors": "0",
    "spark.dynamicAllocation.maxExecutors": None,
    "spark.decommission.enabled": "false",
    "spark.cores.max": None,
    "spark.executor.instances": None,
    "spark.executor.cores": None,
    "spark.executor.memory": "1g",
    "spark.executor.memoryOverhead": None,
    "spark.executor.resource.gpu.amount": None,
    "spark.task.cpus": "1",
    "spark.task.resource.gpu.amount": None,
    "spark.driver.memory": "1g",
    "spark.driver.maxResultSize": "1g",
    "spark.local.dir": None,
    "spark.pyspark.python": None,
    "spark.io.encryption.enabled": "false",
    "spark.network.crypto.enabled": "false",
}
_WINTER_AND_SUMMER = 1_705_320_000, 1_721_044_800  # noon on 15 January and 15 July 2024, in UTC


def check_core_settings(findings: Findings, cluster: Cluster) -> None:
    """A running session accepts new values for them, which Spark's scheduler never reads."""
    if cluster.is_connect:  # it shows only the session's values
        return
    ignored = findings.facts["ignored_settings"] = {}
    for name, default in _CORE_SETTINGS.items():
        asked = cluster.spark.conf.get(name, None)
        in_force = cluster.conf.get(name, default)
        if asked is None or asked.strip().lower() == (in_force or "").strip().lower():
            continue
        ignored[name] = {"session": asked, "context": in_force}
        findings.notes.append(
            f"{name} is {asked} in the session, but Spark keeps what it started with, which is "
            f"{in_force or 'no value'}. Set it with --conf or in the cluster's own settings, and "
            "start Spark again."
        )


def time_zone(cluster: Cluster) -> str:
    return cluster.spark.conf.get("spark.sql.session.timeZone") or "UTC"


def check_time_zone(findings: Findings, cluster: Cluster, tasks: int) -> None:
    """Whether executors read a timestamp as Spark does. It takes the road of a fit's rows."""
    zone = time_zone(cluster)
    moments = cluster.spark.range(tasks, numPartitions=tasks).selectExpr(
        f"explode(array{_WINTER_AND_SUMMER}) AS seconds"
    )
    clocks = moments.selectExpr(
        "CAST(seconds AS BIGINT) AS seconds",
        "current_timezone() AS zone",
        "CAST(timestamp_seconds(seconds) AS STRING) AS clock",
    )
    with shipping.task(cluster, _misreadings) as task:
        misreadings = clocks.mapInArrow(task, "text string")
        rows = run_job(cluster, "checking the time zone", misreadings.collect)
    if rows:
        findings.problems.append(
            f"Executors can't read timestamps in the session's time zone, {zone}: {rows[0].text}. "
            "Set spark.sql.session.timeZone to a region such as Europe/Paris or an offset such as "
            "+08:00. A region needs the system's tzdata on the executors."
        )


def _misreadings(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for row in (row for batch in batches for row in batch.to_pylist()):
        moment = pa.array([row["seconds"]], pa.timestamp("s", "UTC"))
        try:
            clock = str(wall_clock(moment, row["zone"])[0].as_py())
        except pa.ArrowException as error:
            yield pa.record_batch([[str(error)]], ["text"])
            continue
        if clock != row["clock"]:
            yield pa.record_batch([[f"Spark's {row['clock']} is {clock} to Arrow"]], ["text"])
