"""Where paths lead, who sees them, and whether what is written there lasts."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sparktrain.cli.doctor.findings import Findings, cause_of
from sparktrain.cli.doctor.pythons import Python
from sparktrain.errors import StorageError
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import local_path, redact
from sparktrain.storage.spark_defaults import require_lasting, resolve
from sparktrain.storage.systems.sessions import working_folder

_USE_A_URI = "Give a full URI, such as hdfs:///models/m or s3://bucket/m."


def check_outputs(findings: Findings, outputs: Mapping[str, str]) -> None:
    """Try each path that a fit is to write to, by the name of its flag."""
    for name, path in outputs.items():
        try:
            (place := resolve(path)).require_lasting()
            findings.facts[name] = redact(place.location)
            Folder(path).check_writable()
            local = local_path(place.location)
            if local and resolve("/").in_cluster and not _is_on_a_volume(Path(local)):
                findings.notes.append(
                    f"--{name} {path} seems to be on the driver's own disk, and not on a mounted "
                    f"volume. In deploy mode cluster it would go with the driver. {_USE_A_URI}"
                )
        except StorageError as error:
            findings.problems.append(f"--{name}: {error}")


def _is_on_a_volume(path: Path) -> bool:
    def mount_of(path: Path) -> Path:
        return next(one for one in (path, *path.parents) if one.is_mount())

    return mount_of(path.resolve()) not in (Path("/"), mount_of(Path.cwd()))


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
