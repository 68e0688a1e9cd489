"""The folder that `predict` writes. Only earlier predictions in it are ever replaced."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from sparktrain.cli.job import JobConfig
from sparktrain.errors import StorageError
from sparktrain.files import writers
from sparktrain.files.paths import format_of
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.folders import DRAFT, open_folder
from sparktrain.storage.locations import escaped, local_path
from sparktrain.storage.modes import Modes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_PART = re.compile(r"part-\d+-(?P<write>[0-9a-f-]{36})[-.][\w.-]+")
_PREDICTION = re.compile(r'(^|[,\t{])"?prediction"?([,\t:]|$)')  # in a header, or a line of JSON
_SUCCESS = "_SUCCESS"


class Output:
    """Written by Spark. It claims `job.out` when it is made, so a refusal comes before the work."""

    def __init__(self, spark: SparkSession, job: JobConfig) -> None:
        self._spark, self._path = spark, job.out.rstrip("/")
        self._folder = open_folder(Cluster(spark), job.out)
        self._outdated = _outdated(job, self._folder.names(), self._are_predictions)

    def write(self, frame: DataFrame, input_format: str) -> None:
        """In the format that the folder's name says, or else in that of the input."""
        kind = format_of(self._path) or input_format
        self._folder.replace(self._outdated, lambda *place: writers.by_spark(frame, kind, *place))

    def _are_predictions(self, parts: list[str]) -> bool:
        paths = [f"{escaped(self._path)}/{name}" for name in parts]
        if format_of(parts[0]) == "parquet":
            return "prediction" in self._spark.read.parquet(paths[0]).columns
        first = self._spark.read.text(paths).head()
        return first is None or bool(_PREDICTION.search(first.value))


class LocalOutput:
    """The same folder, written by the driver."""

    def __init__(self, job: JobConfig) -> None:
        self._out, self._path = job.out, Path(local_path(job.out) or "")
        with self._reporting():
            if self._path.is_file() and self._path.stat().st_size:
                raise StorageError(f"{job.out} is a file, but --out is a folder. Name another.")
            listed = self._path.iterdir() if self._path.is_dir() else ()
            self._outdated = _outdated(job, sorted(x.name for x in listed), self._are_predictions)

    def write(self, table: pa.Table, input_format: str) -> None:
        kind = format_of(self._out.rstrip("/")) or input_format
        name = f"part-00000-{uuid.uuid4()}-c000{writers.SUFFIXES[kind]}"
        with self._reporting():
            if self._path.is_file():  # an empty file, as mktemp leaves
                self._path.unlink()
            self._path.mkdir(parents=True, exist_ok=True)
            modes = Modes()
            modes.adopt(str(self._path), (str(self._path / old) for old in self._outdated))
            with tempfile.TemporaryDirectory(prefix=DRAFT, dir=self._path) as draft:
                with modes.create(f"{draft}/{name}"):
                    writers.by_driver(table, kind, Path(draft, name))
                Path(draft, name).rename(self._path / name)
            self._clear()
            with modes.create(str(self._path / _SUCCESS)):
                pass

    def _clear(self) -> None:
        for name in self._outdated:
            (self._path / name).unlink(missing_ok=True)
            (self._path / f".{name}.crc").unlink(missing_ok=True)  # Hadoop's checksum
        for left in self._path.glob(f"{DRAFT}*"):  # by a process that was killed
            shutil.rmtree(left, ignore_errors=True)

    def _are_predictions(self, parts: list[str]) -> bool:
        import pyarrow.parquet as pq

        if format_of(parts[0]) == "parquet":
            return "prediction" in pq.read_schema(self._path / parts[0]).names
        for name in parts:
            with (self._path / name).open(encoding="utf-8", errors="replace") as file:
                if first := file.readline():
                    return bool(_PREDICTION.search(first))
        return True

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Could not write to {self._out}: {error}") from None


def _outdated(
    job: JobConfig, names: list[str], are_predictions: Callable[[list[str]], bool]
) -> list[str]:
    """Those of a folder's `names` that new predictions replace."""
    if not (job.overwrite or all(name.startswith(DRAFT) for name in names)):
        raise StorageError(f"{job.out} is not empty. Give --overwrite, or another --out.")
    writes: dict[str, list[str]] = {}
    for part in filter(None, map(_PART.fullmatch, names)):
        writes.setdefault(part["write"], []).append(part[0])
    for parts in writes.values():
        if not are_predictions(parts):
            raise StorageError(
                f"{job.out} holds a table that is not predictions ({parts[0]}), and --overwrite "
                "replaces only those. Name another --out."
            )
    return [name for name in names if name == _SUCCESS or _PART.fullmatch(name)]
