"""Small jobs that try what a fit will need of executors."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
import pyarrow as pa

from sparktrain.cli.doctor.findings import Findings
from sparktrain.collective import Group
from sparktrain.data.time_zones import wall_clock
from sparktrain.kernels import library
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.spark.run import run
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task

_PROBE_BYTES, _PROBE_CALLS, _MOST_RANKS = 8 * 2**20, 4, 16
_WINTER_AND_SUMMER = 1_705_320_000, 1_721_044_800  # noon on 15 January and 15 July 2024, in UTC


def check_time_zone(findings: Findings, runtime: SparkRuntime, tasks: int) -> None:
    """Find out whether executors read a timestamp as Spark does, on the road of a fit's rows."""
    moments = runtime.spark.range(tasks, numPartitions=tasks).selectExpr(
        f"explode(array{_WINTER_AND_SUMMER}) AS seconds"
    )
    clocks = moments.selectExpr("seconds", "string(timestamp_seconds(seconds)) AS clock")
    zone = frame_of(clocks).time_zone
    found = runtime.map(clocks, partial(_misread_time, zone), "checking the time zone")
    if misreading := max(found):
        findings.problems.append(
            f"Executors can't read timestamps in the session's time zone, {zone}: {misreading}. "
            "Set spark.sql.session.timeZone to a region such as Europe/Paris or an offset such as "
            "+08:00. A region needs the system's tzdata on the executors."
        )


def check_kernels(findings: Findings, runtime: SparkRuntime, tasks: int) -> None:
    if not runtime.uses_kernels:
        findings.facts["kernels"] = "numpy, since spark.sparktrain.kernels is false"
        return
    found = [("", library.NOT_BUILT)]
    if any(library.compiled_files()):
        found = runtime.map(runtime.empty_partitions(tasks), _load_kernels, "checking the kernels")
    if obstacle := max(obstacle for _, obstacle in found):
        findings.facts["kernels"] = "numpy"
        findings.notes.append(library.fallback_notice(obstacle))
    else:
        findings.facts["kernels"] = f"compiled ({', '.join(sorted({name for name, _ in found}))})"


def check_links(findings: Findings, runtime: SparkRuntime, tasks: int) -> None:
    if (ranks := min(tasks, _MOST_RANKS)) > 1:
        speeds, shared = zip(*run(runtime.spark, _bandwidth, workers=ranks), strict=True)
        way, speed = "shared memory" if all(shared) else "TCP", min(speeds)
        findings.facts["links"] = f"{ranks} ranks all-reduce at {speed / 1e6:,.0f} MB/s, by {way}"
        findings.facts["bytes_per_second"] = speed


def _bandwidth(group: Group) -> tuple[float, bool]:
    """Bus bandwidth in bytes a second, and whether all of this rank's links share memory."""
    array = group.all_reduce(np.zeros(_PROBE_BYTES // 4, np.float32))
    began = time.perf_counter()
    for _ in range(_PROBE_CALLS):
        group.all_reduce(array)
    moved = _PROBE_CALLS * _PROBE_BYTES * 2 * (group.size - 1) / group.size
    return moved / (time.perf_counter() - began), len(group.engine.mesh.topology.hosts) == 1


def _load_kernels(task: Task) -> tuple[str, str]:
    """Give the instruction set of the kernels, and what keeps them from loading."""
    loaded = library.active()
    return loaded.instruction_set if loaded else "", library.obstacle() or ""


def _misread_time(zone: str, task: Task) -> str:
    for row in (row for batch in task.batches for row in batch.to_pylist()):
        moment = pa.array([row["seconds"]], pa.timestamp("s", "UTC"))
        try:
            clock = str(wall_clock(moment, zone)[0].as_py())
        except pa.ArrowException as error:
            return str(error)
        if clock != row["clock"]:
            return f"Spark's {row['clock']} is {clock} to Arrow"
    return ""
