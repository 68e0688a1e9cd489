"""Where a path with no scheme leads: for Spark, for the driver, and for executors."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence

from sparktrain.cli.checks.findings import Findings, cause_of
from sparktrain.cli.checks.pythons import Python
from sparktrain.errors import StorageError
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import local_path
from sparktrain.storage.spark_defaults import require_lasting, working_folder

_USE_A_URI = "Give a full URI, such as hdfs:///models/m or s3://bucket/m."


@contextlib.contextmanager
def marker(findings: Findings) -> Iterator[str | None]:
    """A file in the driver's working folder for executors to look for, if one can be made."""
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


def check_default_folders(findings: Findings, cluster: Cluster) -> None:
    ours = findings.facts["driver_folder"] = os.getcwd()
    sparks = findings.facts["spark_folder"] = _working_folder_of_spark(findings, cluster)
    if sparks is None:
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


def _working_folder_of_spark(findings: Findings, cluster: Cluster) -> str | None:
    try:
        return working_folder(cluster.spark)
    except Exception as error:  # each file system has errors of its own
        findings.notes.append(
            f"Spark could not look up a path with no scheme: {cause_of(error)}. {_USE_A_URI}"
        )
        return None
