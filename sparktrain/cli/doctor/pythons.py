"""The driver's Python and its libraries, against the executors'."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparktrain.cli.doctor.findings import Findings, cause_of
from sparktrain.runtime.spark.installation import numbers_of
from sparktrain.runtime.spark.versions import driver_problems

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

NEEDED_ON_EXECUTORS = {"numpy": "1.26", "pyarrow": "14"}


@dataclass(frozen=True)
class Python:
    """One interpreter, as it describes itself.

    Attributes:
        versions: Of "Python", and of each library that can be imported.
        failures: Why each other library can't be.
        sees_marker: Whether it sees the file that the driver put in its working folder.
        has_torch: It is not imported, which would take seconds.
    """

    host: str
    executable: str
    versions: dict[str, str]
    failures: dict[str, str]
    sees_marker: bool
    has_torch: bool = False

    @classmethod
    def here(cls) -> Python:
        return cls.of(_describer(None)())

    @classmethod
    def of(cls, description: str) -> Python:
        return cls(**json.loads(description))

    def __str__(self) -> str:
        listed = [f"{name} {version}" for name, version in self.versions.items()]
        listed += [f"no {name}" for name in self.failures]
        return f"{self.host}: {', '.join(listed)}"


def descriptions(spark: SparkSession, tasks: int, marker: str | None) -> DataFrame:
    """A row for `Python.of` from each task. It needs neither Arrow nor sparktrain on executors."""
    from pyspark.sql import functions as F

    describe = F.udf(_describer(marker), "string", useArrow=False)
    return spark.range(tasks, numPartitions=tasks).select(describe("id").alias("text"))


def explain_failed_start(error: Exception, driver: Python) -> str:
    """For the error of a job that asked nothing of executors but to run Python."""
    wanted = ".".join(map(str, numbers_of(driver.versions["Python"])))
    return (
        f"The executors could not run a Python task: {cause_of(error)}. They need Python {wanted}, "
        "as on the driver. Name it with spark.pyspark.python or PYSPARK_PYTHON."
    )


def check_driver(findings: Findings, driver: Python, spark_version: str, is_connect: bool) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FutureWarning)
        findings.problems += driver_problems()
    findings.notes += [
        f"{warning.message} sparktrain passes no rows through pandas, but your own code may."
        for warning in caught
        if warning.category is FutureWarning
    ]
    pyspark = driver.versions["pyspark"]
    if numbers_of(pyspark) != numbers_of(spark_version):
        release = ".".join(map(str, numbers_of(spark_version)))
        # A Connect client may differ from its server, though the functions that it sends may not.
        (findings.notes if is_connect else findings.problems).append(
            f"The driver has PySpark {pyspark}, but Spark is {spark_version}. Use the cluster's "
            f"own PySpark, or run `pip install 'pyspark=={release}.*'`."
        )


def check_executors(findings: Findings, driver: Python, executors: Sequence[Python]) -> None:
    for library, least in NEEDED_ON_EXECUTORS.items():
        for fault, hosts in _hosts_by_fault(executors, library, least).items():
            findings.problems.append(
                f"On {_name_hosts(hosts)}, {fault}. Install {library} {least} or later there, or "
                "name another Python with spark.pyspark.python."
            )
    if driver.has_torch and (hosts := {one.host for one in executors if not one.has_torch}):
        findings.notes.append(
            f"The driver has torch, but the executors' Python on {_name_hosts(hosts)} has not. "
            "Install it there before you train a TorchModule."
        )
    # Pickles pass between the two sides, and the rest of Python's version is Spark's to check.
    for library, digits in (("numpy", 1), ("pyarrow", 1), ("pandas", 1), ("pyspark", 2)):
        ours = driver.versions.get(library)
        theirs = sorted({one.versions[library] for one in executors if library in one.versions})
        if ours and any(numbers_of(one, digits) != numbers_of(ours, digits) for one in theirs):
            findings.notes.append(
                f"The driver has {library} {ours}, and executors have {' and '.join(theirs)}. If "
                "code of yours fails only on executors, install the same version on both sides."
            )


def _hosts_by_fault(executors: Sequence[Python], library: str, least: str) -> dict[str, set[str]]:
    hosts: dict[str, set[str]] = {}
    for one in executors:
        if library in one.failures:
            fault = f"can't import {library} ({one.failures[library]})"
        elif numbers_of(one.versions[library]) < numbers_of(least):
            fault = f"has {library} {one.versions[library]}"
        else:
            continue
        hosts.setdefault(f"{one.executable} {fault}", set()).add(one.host)
    return hosts


def _name_hosts(hosts: set[str]) -> str:
    first, *others = sorted(hosts)
    return f"{first} and {len(others)} more" if others else first


def _describer(marker: str | None) -> Callable[..., str]:
    # This function travels by value, so it may use nothing of ours.
    def describe(*_: object) -> str:
        import importlib.util
        import json
        import os
        import platform
        import socket
        import sys

        versions, failures = {"Python": platform.python_version()}, {}
        for name in ("numpy", "pyarrow", "pandas", "pyspark"):
            try:
                versions[name] = importlib.import_module(name).__version__
            except Exception as error:  # one built for another numpy may raise anything
                failures[name] = str(error).strip().partition("\n")[0]
        description = {
            "host": socket.gethostname(),
            "executable": sys.executable,
            "versions": versions,
            "failures": failures,
            "sees_marker": marker is not None and os.path.exists(marker),
            "has_torch": importlib.util.find_spec("torch") is not None,
        }
        return json.dumps(description)

    return describe
