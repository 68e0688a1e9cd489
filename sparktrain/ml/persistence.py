"""Saving and loading stages: through DataFrames, which reach any path that Spark can write.

A process that has no Spark session reads and writes the same layout on its own disk.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import pyspark
from pyspark.errors import AnalysisException, PySparkRuntimeError
from pyspark.ml.util import DefaultParamsReader, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.ml.params import FitParams
from sparktrain.model import Model, load
from sparktrain.runtime.local.runtime import LocalRuntime
from sparktrain.runtime.spark.frames.folders import SparkFolder, open_folder
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage import stage_format
from sparktrain.storage.folder import Folder, pack_folder, unpack_folder
from sparktrain.storage.locations import escape_pattern, local_path, redact
from sparktrain.storage.spark_defaults import resolve
from sparktrain.storage.stage_format import DATA, INITIAL, METADATA, generation_of, subfolder

logger = logging.getLogger(__name__)

_SCHEMA = "name string, offset long, data binary"
_MOST_READS = 10
_PATHS = "checkpoint", INITIAL
# With one of these, a path means what it means to a Spark that has yet to start.
_SIGNS_OF_SPARK = {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "SPARK_CONF_DIR", "HADOOP_CONF_DIR"}

Files: TypeAlias = list[Any]  # a folder's files, as rows of name, offset and bytes


class Persistent(FitParams, MLWritable, MLReadable):
    """A stage's Params go to `metadata`, its own files to `data`, and a model to `initial`."""

    _has_files = True

    def write(self) -> MLWriter:
        return _Writer(self._contents)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls, cls._restore)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Files]]:
        """The metadata as Spark ML's own writers give it, and the files of each subfolder."""
        kind, files = type(self), {DATA: _pack(self._save_files)} if self._has_files else {}
        if isinstance(initial := self.getInitial(), Model):
            files[INITIAL] = _pack(lambda folder: initial.save(f"file://{folder}"))
        # Callbacks are code, and belong to one run. A password stays out of what is handed on.
        given = {
            param.name: redact(value) if param.name in _PATHS and value else value
            for param, value in self._paramMap.items()
            if param.name not in ("callbacks", *files)
        }
        module = "sparktrain.ml" if kind.__module__.startswith("sparktrain.") else kind.__module__
        metadata = {
            "class": f"{module}.{kind.__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": pyspark.__version__,
            "uid": self.uid,
            "paramMap": given,
            "defaultParamMap": {x.name: value for x, value in self._defaultParamMap.items()},
            INITIAL: INITIAL in files,
        }
        return metadata, files

    def _restore(self, metadata: dict[str, Any], read: Callable[[str], Files], trust: bool) -> None:
        self._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(self, metadata)
        if self._has_files:
            with unpack_folder(read(subfolder(DATA, metadata))) as folder:
                self._load_files(folder, trust=trust)
        if metadata.get(INITIAL):
            with unpack_folder(read(subfolder(INITIAL, metadata))) as folder:
                self.setInitial(load(f"file://{folder}", trust=trust))

    def _save_files(self, folder: Path) -> None:
        raise NotImplementedError

    def _load_files(self, folder: Path, *, trust: bool) -> None:
        raise NotImplementedError


class _Writer(MLWriter):
    """Saves what `contents` gives."""

    def __init__(self, contents: Callable[[], tuple[dict[str, Any], dict[str, Files]]]) -> None:
        super().__init__()
        self._contents = contents

    def save(self, path: str) -> None:
        path, (metadata, files) = str(path), self._contents()
        if not (self._sparkSession or _needs_spark(path)):
            stage_format.write_stage(Folder(path), metadata, files, overwrite=self.shouldOverwrite)
        elif self.shouldOverwrite:
            self._overwrite(path, files, metadata)
        else:
            resolve(path).require_lasting()
            # MLWriter's own way of claiming the path needs a JVM, which Spark Connect lacks.
            self.sparkSession.createDataFrame([], "unused string").write.mode("error").text(path)
            for part, rows in files.items():
                self._write_rows(rows, f"{path}/{part}", "error")
            self._write_metadata(metadata, f"{path}/{METADATA}", "error")

    def _overwrite(self, path: str, files: dict[str, Files], metadata: dict[str, Any]) -> None:
        spark = self.sparkSession
        folder = open_folder(SparkRuntime(spark), path)
        generation = stage_format.next_generation([*_names(folder), *_generations(spark, path)])
        metadata = metadata | {"generation": generation}
        added = {subfolder(part, metadata): rows for part, rows in files.items()}
        try:
            for name, rows in added.items():
                folder.add(name, functools.partial(self._write_rows, rows), generation)
            folder.add(METADATA, functools.partial(self._write_metadata, metadata), generation)
        except Exception:
            # A later save that ends first removes what this one is writing, and so replaces it.
            if max(_generations(spark, path), default="") < generation:
                for name in added:
                    with swallowed(logger, "removing a failed save's files", Exception):
                        folder.remove(name)
                raise
        _remove_outdated(spark, folder, path, generation)

    def _write_rows(self, rows: Files, path: str, mode: str) -> None:
        self.sparkSession.createDataFrame(rows, _SCHEMA).write.mode(mode).parquet(path)

    def _write_metadata(self, metadata: dict[str, Any], path: str, mode: str) -> None:
        line = self.sparkSession.createDataFrame([(json.dumps(metadata),)], "value string")
        line.coalesce(1).write.mode(mode).text(path)


class _Reader(MLReader):
    """Loads what `_Writer` saved, by having `restore` fill a new stage of this `kind`."""

    def __init__(self, kind: type, restore: Callable[..., None]) -> None:
        super().__init__()
        self._kind, self._restore = kind, restore

    def load(self, path: str) -> Any:
        """It starts again if the stage is overwritten meanwhile."""
        path = str(path)
        if not (self._sparkSession or _needs_spark(path)):
            folder = Folder(path)
            read = functools.partial(stage_format.packed_files, folder)
            trust = LocalRuntime().settings.trust
            return folder.read_consistently(
                lambda: self._stage(path, stage_format.read_metadata(folder), read, trust)
            )
        spark, metadata = self.sparkSession, self._newest(path)
        trust = SparkRuntime(spark).settings.trust

        def read_by_spark(name: str) -> Files:
            return spark.read.schema(_SCHEMA).parquet(escape_pattern(f"{path}/{name}")).collect()

        for _ in range(_MOST_READS):
            try:
                return self._stage(path, metadata, read_by_spark, trust)
            except Exception:
                before, metadata = metadata, self._newest(path)
                if metadata == before:
                    raise
        return self._stage(path, metadata, read_by_spark, trust)

    def _newest(self, path: str) -> dict[str, Any]:
        for _ in range(_MOST_READS):
            if (found := _metadata_files(self.sparkSession, path)) != {}:
                break
        return max((found or {}).values(), key=generation_of, default={})

    def _stage(
        self, path: str, metadata: dict[str, Any], read: Callable[[str], Files], trust: bool
    ) -> Any:
        if not metadata:
            raise StorageError(
                f"{redact(path)} holds no Spark ML stage: it has no {METADATA}. What Model.save "
                "wrote is opened by st.load."
            )
        kind, saved = self._kind.__name__, metadata["class"].rpartition(".")[2]
        if saved != kind:
            raise StorageError(f"{redact(path)} holds a {saved}, not a {kind}. Use {saved}.load.")
        self._restore(stage := self._kind(), metadata, read, trust)
        return stage


def _needs_spark(path: str) -> bool:
    """Whether the path is on another file system, or a Spark is there to say what it means."""
    try:
        return bool(SparkSession.active())
    except PySparkRuntimeError:
        return local_path(path) is None or not _SIGNS_OF_SPARK.isdisjoint(os.environ)


def _pack(save: Callable[[Path], None]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        return pack_folder(Path(folder))


def _metadata_files(spark: SparkSession, path: str) -> dict[str, dict[str, Any]] | None:
    """Read each file that is not removed meanwhile, by name. Return None if there is no folder."""
    reader = spark.read.option("ignoreMissingFiles", "true")
    try:
        lines = reader.text(escape_pattern(f"{path}/{METADATA}")).select(
            "_metadata.file_name", "value"
        )
        rows = lines.collect()
    except AnalysisException as error:
        if not str(error).startswith("[PATH_NOT_FOUND]"):
            raise
        return None
    return {name: found for name, line in rows if (found := stage_format.parse_metadata(line))}


def _generations(spark: SparkSession, path: str) -> list[str]:
    return [generation_of(one) for one in (_metadata_files(spark, path) or {}).values()]


def _names(folder: SparkFolder) -> set[str]:
    return {name.partition("/")[0] for name in folder.names()}


def _remove_outdated(spark: SparkSession, folder: SparkFolder, path: str, written: str) -> None:
    """Keep only the newest generation, and later ones that are still being written."""
    files = _metadata_files(spark, path) or {}
    newest = max(map(generation_of, files.values()), default="")
    if newest < written:  # two of Spark's jobs that append to one folder can undo each other
        raise StorageError(f"Another save to {redact(path)} has undone this one. Try again.")
    folder.remove("model.json")  # first, since st.load prefers it
    for name, metadata in files.items():
        if generation_of(metadata) < newest:
            folder.remove(f"{METADATA}/{name}")
    for name in _names(folder) - {METADATA}:
        if stage_format.generation_in(name) < newest:
            folder.remove(name)
