"""`sparktrain doctor`: can this cluster train, and how?"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain._util.version import __version__
from sparktrain.cli import pythons
from sparktrain.cli.pythons import Findings, Python, cause_of
from sparktrain.cli.session import java_version
from sparktrain.collective import Group
from sparktrain.data.time_zones import wall_clock
from sparktrain.errors import SparkTrainError, StorageError
from sparktrain.kernels import library
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.slots import first_slots
from sparktrain.runtime.spark.run import run
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import local_path
from sparktrain.storage.spark_defaults import require_lasting
from sparktrain.storage.systems.sessions import working_folder
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.ring.strategy import RingAllReduce

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_PROBE_BYTES, _PROBE_CALLS, _MOST_RANKS = 8 * 2**20, 4, 16
_ONLY_IN_JSON = "bytes_per_second", "ignored_settings"
_USE_A_URI = "Give a full URI, such as hdfs:///models/m or s3://bucket/m."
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


def examine(spark: SparkSession) -> dict[str, Any]:
    spark.conf.set("spark.sparktrain.timeout", "20s")
    spark.conf.set("spark.sparktrain.queueTimeout", "60s")
    runtime, driver = SparkRuntime(spark), Python.here()
    slots = runtime.slots() if runtime.platform.allocates_dynamically else first_slots(runtime, 1)
    report: dict[str, Any] = {
        "sparktrain": __version__,
        "java": "the server's" if runtime.is_connect else java_version(),
        "spark": spark.version,
        "master": runtime.conf.get("spark.master"),
        "slots": slots,
        "dynamic_allocation": runtime.platform.allocates_dynamically,
    }
    findings = Findings(report)
    check_core_settings(findings, runtime)
    check_default_folders(findings, runtime)
    pythons.check_driver(findings, driver, spark.version, runtime.is_connect)
    report["time_zone"] = frame_of(spark.range(0)).time_zone
    report["driver"] = str(driver)
    try:
        strategy, report["strategy"] = choose_strategy(runtime)
        if slots == 0 and not runtime.platform.allocates_dynamically:
            raise SparkTrainError(
                "No executor has started. Check the cluster's free cores and memory."
            )
        _examine_executors(findings, runtime, driver, slots or 2)
        if findings.problems:  # the jobs below would only fail of the same causes
            return _report(findings)
        check_time_zone(findings, runtime, slots or 2)
        check_kernels(findings, runtime, slots or 2)
        if isinstance(strategy, RingAllReduce) and (ranks := min(slots or 2, _MOST_RANKS)) > 1:
            speeds, shared = zip(*run(spark, _bandwidth, workers=ranks), strict=True)
            way = "shared memory" if all(shared) else "TCP"
            report["links"] = f"{ranks} ranks all-reduce at {min(speeds) / 1e6:,.0f} MB/s, by {way}"
            report["bytes_per_second"] = min(speeds)
    except SparkTrainError as error:
        findings.problems.append(str(error))
    return _report(findings)


def _examine_executors(
    findings: Findings, runtime: SparkRuntime, driver: Python, tasks: int
) -> None:
    with marker_file(findings) as marker:
        try:
            described = pythons.descriptions(runtime.spark, tasks, marker)
            rows = runtime.run("checking versions", described.collect)
        except Exception as error:  # Spark has no one class for a Python that does not start
            if not runtime.is_alive():
                raise
            findings.problems.append(pythons.explain_failed_start(error, driver))
            return
    executors = [Python.of(row.text) for row in rows]
    findings.facts["executors"] = sorted(set(map(str, executors)))
    pythons.check_executors(findings, driver, executors)
    if marker:
        check_shared_folder(findings, executors)


def check_core_settings(findings: Findings, runtime: SparkRuntime) -> None:
    """A running session accepts new values for them, which Spark's scheduler never reads."""
    if runtime.is_connect:  # it shows only the session's values
        return
    ignored = findings.facts["ignored_settings"] = {}
    for name, default in _CORE_SETTINGS.items():
        asked = runtime.spark.conf.get(name, None)
        in_force = runtime.conf.get(name, default)
        if asked is None or asked.strip().lower() == (in_force or "").strip().lower():
            continue
        ignored[name] = {"session": asked, "context": in_force}
        findings.notes.append(
            f"{name} is {asked} in the session, but Spark keeps what it started with, which is "
            f"{in_force or 'no value'}. Set it with --conf or in the cluster's own settings, and "
            "start Spark again."
        )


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


@contextlib.contextmanager
def marker_file(findings: Findings) -> Iterator[str | None]:
    """Make a file in the driver's working folder for executors to look for, if one can be."""
    with contextlib.ExitStack() as stack:
        path = None
        try:
            file = tempfile.NamedTemporaryFile(prefix=".sparktrain-", dir=os.getcwd())  # noqa: SIM115
            path = stack.enter_context(file).name
        except OSError as error:
            findings.notes.append(
                f"The driver can't write to {os.getcwd()} ({error.strerror}), so model.save and "
                f"checkpoint= will refuse a relative path. {_USE_A_URI}"
            )
        yield path


def check_default_folders(findings: Findings, runtime: SparkRuntime) -> None:
    ours = findings.facts["driver_folder"] = os.getcwd()
    findings.facts["spark_folder"] = None
    try:
        sparks = findings.facts["spark_folder"] = working_folder(runtime.spark)
    except Exception as error:  # each file system has errors of its own
        findings.notes.append(
            f"Spark could not look up a path with no scheme: {cause_of(error)}. {_USE_A_URI}"
        )
        return
    if local_path(sparks) not in (None, ours):
        findings.notes.append(
            f"Spark reads and writes a relative path under {sparks}, also for a Spark ML stage. "
            f"model.save, st.load and checkpoint= take it to be under {ours}, where this process "
            f"runs. {_USE_A_URI}"
        )
    try:
        Folder(sparks).names()
        if local_path(sparks) is not None:
            require_lasting(ours)
    except StorageError as error:
        findings.notes.append(
            f"model.save and checkpoint= will refuse a path with no scheme. {error}"
        )


def check_shared_folder(findings: Findings, executors: Sequence[Python]) -> None:
    """Only the driver touches models and checkpoints, so this matters for Spark's own files."""
    blind = sorted({one.host for one in executors if not one.sees_marker})
    findings.facts["shared_folder"] = not blind
    sparks = findings.facts["spark_folder"]
    if blind and (sparks is None or local_path(sparks) is not None):
        findings.notes.append(
            f"The executor on {blind[0]} does not see the driver's folder, {os.getcwd()}. Spark "
            "can't read data from there, and what it writes there would be spread over the "
            f"executors' disks. {_USE_A_URI}"
        )


def _report(findings: Findings) -> dict[str, Any]:
    report = findings.facts
    shown = {key: value for key, value in report.items() if key not in _ONLY_IN_JSON}
    shown["executors"] = "\n".ljust(21).join(report.get("executors", ["unknown"]))
    lines = [f"{key.replace('_', ' '):20}{value}" for key, value in shown.items()]
    lines += [f"Note: {one}" for one in findings.notes]
    lines += [f"Problem: {one}" for one in findings.problems] or ["No problem found."]
    text = "\n".join(lines)
    return {"text": text, **report, "notes": findings.notes, "problems": findings.problems}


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
