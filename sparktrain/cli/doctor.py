"""`sparktrain doctor`: can this cluster train, and how?"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from sparktrain._util.version import __version__
from sparktrain.cli.checks import kernels, paths, pythons, settings
from sparktrain.cli.checks.findings import Findings
from sparktrain.cli.checks.pythons import Python
from sparktrain.cli.session import java_version
from sparktrain.collective import Group
from sparktrain.errors import SparkTrainError
from sparktrain.runtime.run import run
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.passes import run_job
from sparktrain.runtime.spark.slots import first_slots
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.ring.strategy import RingAllReduce

_PROBE_BYTES, _PROBE_CALLS, _MOST_RANKS = 8 * 2**20, 4, 16
_ONLY_IN_JSON = "bytes_per_second", "ignored_settings"


def examine(spark: SparkSession) -> dict[str, Any]:
    spark.conf.set("spark.sparktrain.timeout", "20s")
    spark.conf.set("spark.sparktrain.queueTimeout", "60s")
    cluster, driver = Cluster(spark), Python.here()
    slots = cluster.slots() if cluster.allocates_dynamically else first_slots(cluster, 1)
    report: dict[str, Any] = {
        "sparktrain": __version__,
        "java": "the server's" if cluster.is_connect else java_version(),
        "spark": spark.version,
        "master": cluster.conf.get("spark.master"),
        "slots": slots,
        "dynamic_allocation": cluster.allocates_dynamically,
    }
    findings = Findings(report)
    settings.check_core_settings(findings, cluster)
    paths.check_default_folders(findings, cluster)
    pythons.check_driver(findings, driver, spark.version, cluster.is_connect)
    report["time_zone"] = settings.time_zone(cluster)
    report["driver"] = str(driver)
    try:
        strategy, report["strategy"] = choose_strategy(cluster)
        if slots == 0 and not cluster.allocates_dynamically:
            raise SparkTrainError(
                "No executor has started. Check the cluster's free cores and memory."
            )
        _examine_executors(findings, cluster, driver, slots or 2)
        if findings.problems:  # the jobs below would only fail of the same causes
            return _reported(findings)
        settings.check_time_zone(findings, cluster, slots or 2)
        kernels.check_kernels(findings, cluster, slots or 2)
        if isinstance(strategy, RingAllReduce) and (ranks := min(slots or 2, _MOST_RANKS)) > 1:
            speeds, shared = zip(*run(spark, _bandwidth, workers=ranks), strict=True)
            way = "shared memory" if all(shared) else "TCP"
            report["links"] = f"{ranks} ranks all-reduce at {min(speeds) / 1e6:,.0f} MB/s, by {way}"
            report["bytes_per_second"] = min(speeds)
    except SparkTrainError as error:
        findings.problems.append(str(error))
    return _reported(findings)


def _examine_executors(findings: Findings, cluster: Cluster, driver: Python, tasks: int) -> None:
    with paths.marker(findings) as marker:
        try:
            described = pythons.descriptions(cluster.spark, tasks, marker)
            rows = run_job(cluster, "checking versions", described.collect)
        except Exception as error:  # Spark has no one class for a Python that does not start
            if not cluster.is_alive():
                raise
            findings.problems.append(pythons.explain_failed_start(error, driver))
            return
    executors = [Python.of(row.text) for row in rows]
    findings.facts["executors"] = sorted(set(map(str, executors)))
    pythons.check_executors(findings, driver, executors)
    if marker:
        paths.check_shared_folder(findings, executors)


def _reported(findings: Findings) -> dict[str, Any]:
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
