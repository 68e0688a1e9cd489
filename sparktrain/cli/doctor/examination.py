"""The order of the checks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sparktrain._util.version import __version__
from sparktrain.cli.doctor import connect, folders, pythons, settings, trials
from sparktrain.cli.doctor.findings import Findings
from sparktrain.cli.doctor.pythons import Python
from sparktrain.cli.session import java_version
from sparktrain.errors import SparkTrainError
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.slots import first_slots
from sparktrain.runtime.spark.installation import require_release
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.ring.strategy import RingAllReduce

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def examine(spark: SparkSession, **outputs: str) -> dict[str, Any]:
    """`outputs` are the paths that a fit is to write to."""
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
    settings.check_core_settings(findings, runtime)
    folders.check_default_folders(findings, runtime)
    pythons.check_driver(findings, driver, spark.version, runtime.is_connect)
    report["time_zone"] = frame_of(spark.range(0)).time_zone
    report["driver"] = str(driver)
    try:
        require_release("Spark", spark.version)
        strategy, report["strategy"] = choose_strategy(runtime)
        if slots == 0 and not runtime.platform.allocates_dynamically:
            raise SparkTrainError(
                "No executor has started. Check the cluster's free cores and memory."
            )
        if runtime.is_connect:
            connect.check_cache(findings, runtime)
        _examine_executors(findings, runtime, driver, slots or 2)
        if not findings.problems:  # or these jobs would only fail of the same causes
            trials.check_time_zone(findings, runtime, slots or 2)
            trials.check_kernels(findings, runtime, slots or 2)
            can_meet = not runtime.is_connect or connect.check_relay(findings, runtime)
            if can_meet and isinstance(strategy, RingAllReduce):
                trials.check_links(findings, runtime, strategy.workers or slots or 2)
    except SparkTrainError as error:
        findings.problems.append(str(error))
    settings.check_setup(findings, settings.setup_of(runtime))
    folders.check_outputs(findings, outputs)
    return findings.report()


def _examine_executors(
    findings: Findings, runtime: SparkRuntime, driver: Python, tasks: int
) -> None:
    with folders.marker_file(findings) as marker:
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
        folders.check_shared_folder(findings, executors)
