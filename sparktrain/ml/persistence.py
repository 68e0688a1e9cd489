"""Saving and loading stages through DataFrames, which reach any path that Spark can write."""

from __future__ import annotations

import functools
import json
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

from pyspark.ml.util import DefaultParamsReader, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.model import Model, load
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.folders import SparkFolder, open_folder
from sparktrain.storage import stage_format
from sparktrain.storage.folder import packed, unpacked
from sparktrain.storage.locations import escaped, redacted
from sparktrain.storage.spark_defaults import resolved
from sparktrain.storage.stage_format import DATA, INITIAL, METADATA, generation_of, subfolder

logger = logging.getLogger(__name__)

_SCHEMA = "name string, offset long, data binary"
_MOST_READS = 10
_PATHS = "checkpoint", INITIAL


class Persistent(MLWritable, MLReadable):
    """A stage's Params go to `metadata`, its own files to `data`, and a model to `initial`."""

    _has_files = True

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)

    def _save_files(self, folder: Path) -> None:
        raise NotImplementedError

    def _load_files(self, folder: Path, *, trust: bool) -> None:
        raise NotImplementedError


class _Writer(MLWriter):
    """Saves a stage's params and its files through Spark."""

    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        stage, path, files = self._stage, str(path), {}
        if stage._has_files:
            with tempfile.TemporaryDirectory() as folder:
                stage._save_files(Path(folder))
                files[DATA] = packed(Path(folder))
        if isinstance(initial := stage.getInitial(), Model):
            with tempfile.TemporaryDirectory() as folder:
                initial.save(f"file://{folder}")
                files[INITIAL] = packed(Path(folder))
        metadata = self._metadata()
        if self.shouldOverwrite:
            self._overwrite(path, files, metadata)
            return
        resolved(path).require_lasting()
        # MLWriter's own way of claiming the path needs a JVM, which Spark Connect lacks.
        self.sparkSession.createDataFrame([], "unused string").write.mode("error").text(path)
        for part, rows in files.items():
            self._write_rows(rows, f"{path}/{part}", "error")
        self._write_metadata(metadata, f"{path}/{METADATA}", "error")

    def _overwrite(self, path: str, files: dict[str, list[Any]], metadata: dict[str, Any]) -> None:
        spark = self.sparkSession
        folder = open_folder(Cluster(spark), path)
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

    def _metadata(self) -> dict[str, Any]:
        """What Spark ML's own writers give, which has no way to add it to a folder."""
        stage, kind = self._stage, type(self._stage)
        module = "sparktrain.ml" if kind.__module__.startswith("sparktrain.") else kind.__module__
        has_model = isinstance(stage.getInitial(), Model)
        # Callbacks are code, and belong to one run. A password stays out of what is handed on.
        given = {
            param.name: redacted(value) if param.name in _PATHS and value else value
            for param, value in stage._paramMap.items()
            if param.name != "callbacks" and not (param.name == INITIAL and has_model)
        }
        return {
            "class": f"{module}.{kind.__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": self.sparkSession.version,
            "uid": stage.uid,
            "paramMap": given,
            "defaultParamMap": {x.name: value for x, value in stage._defaultParamMap.items()},
            INITIAL: has_model,
        }

    def _write_rows(self, rows: list[Any], path: str, mode: str) -> None:
        self.sparkSession.createDataFrame(rows, _SCHEMA).write.mode(mode).parquet(path)

    def _write_metadata(self, metadata: dict[str, Any], path: str, mode: str) -> None:
        line = self.sparkSession.createDataFrame([(json.dumps(metadata),)], "value string")
        line.coalesce(1).write.mode(mode).text(path)


class _Reader(MLReader):
    """Loads what `_Writer` saved."""

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        """It starts again if the stage is overwritten meanwhile."""
        path = str(path)
        metadata = self._newest(path)
        for _ in range(_MOST_READS):
            try:
                return self._load(path, metadata)
            except Exception:
                before, metadata = metadata, self._newest(path)
                if metadata == before:
                    raise
        return self._load(path, metadata)

    def _newest(self, path: str) -> dict[str, Any]:
        for _ in range(_MOST_READS):
            if found := _metadata_files(self.sparkSession, path):
                return max(found.values(), key=generation_of)
            if found is None:
                break
        raise StorageError(
            f"{redacted(path)} holds no Spark ML stage: it has no {METADATA}. What Model.save "
            "wrote is opened by st.load."
        )

    def _load(self, path: str, metadata: dict[str, Any]) -> Any:
        spark, stage, kind = self.sparkSession, self._kind(), self._kind.__name__
        if (saved := metadata["class"].rpartition(".")[2]) != kind:
            raise StorageError(f"{redacted(path)} holds a {saved}, not a {kind}. Use {saved}.load.")
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        trust = Cluster(spark).settings.trust

        def rows(part: str) -> list[Any]:
            place = escaped(f"{path}/{subfolder(part, metadata)}")
            return spark.read.schema(_SCHEMA).parquet(place).collect()

        if stage._has_files:
            with unpacked(rows(DATA)) as folder:
                stage._load_files(folder, trust=trust)
        if metadata.get(INITIAL):
            with unpacked(rows(INITIAL)) as folder:
                stage.setInitial(load(f"file://{folder}", trust=trust))
        return stage


def _metadata_files(spark: SparkSession, path: str) -> dict[str, dict[str, Any]] | None:
    """By the file's name. One that is removed meanwhile is left out. None if there is no folder."""
    from pyspark.errors import AnalysisException

    reader = spark.read.option("ignoreMissingFiles", "true")
    try:
        lines = reader.text(escaped(f"{path}/{METADATA}")).select("_metadata.file_name", "value")
        rows = lines.collect()
    except AnalysisException as error:
        if not str(error).startswith("[PATH_NOT_FOUND]"):
            raise
        return None
    return {name: found for name, line in rows if (found := stage_format.parsed(line))}


def _generations(spark: SparkSession, path: str) -> list[str]:
    return [generation_of(one) for one in (_metadata_files(spark, path) or {}).values()]


def _names(folder: SparkFolder) -> set[str]:
    return {name.partition("/")[0] for name in folder.names()}


def _remove_outdated(spark: SparkSession, folder: SparkFolder, path: str, written: str) -> None:
    """All but the newest generation, and later ones that are still being written."""
    files = _metadata_files(spark, path) or {}
    newest = max(map(generation_of, files.values()), default="")
    if newest < written:  # two of Spark's jobs that append to one folder can undo each other
        raise StorageError(f"Another save to {redacted(path)} has undone this one. Try again.")
    folder.remove("model.json")  # first, since st.load prefers it
    for name, metadata in files.items():
        if generation_of(metadata) < newest:
            folder.remove(f"{METADATA}/{name}")
    for name in _names(folder) - {METADATA}:
        if stage_format.generation_in(name) < newest:
            folder.remove(name)
