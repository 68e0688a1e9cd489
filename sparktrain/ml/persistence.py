"""Saving and loading stages, at any path that Spark can write, and with no Spark too."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.ml.util import DefaultParamsReader, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from sparktrain.errors import StorageError
from sparktrain.ml.params import FitParams
from sparktrain.model import Model, load
from sparktrain.runtime.local.runtime import LocalRuntime
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage import stage_format
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import local_path, redact
from sparktrain.storage.spark_defaults import resolve
from sparktrain.storage.stage_files import read_rows, unpack_folder
from sparktrain.storage.stage_format import DATA, INITIAL, METADATA, subfolder

_PATHS = "checkpoint", INITIAL
# With one of these, a path means what it means to a Spark that has yet to start.
_SIGNS_OF_SPARK = {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "SPARK_CONF_DIR", "HADOOP_CONF_DIR"}

Contents: TypeAlias = tuple[dict[str, Any], dict[str, Path]]


class Persistent(FitParams, MLWritable, MLReadable):
    """A stage's Params go to `metadata`, its own files to `data`, and a model to `initial`."""

    _has_files = True

    def write(self) -> MLWriter:
        return _Writer(self._contents)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls, cls._restore)

    @contextlib.contextmanager
    def _contents(self) -> Iterator[Contents]:
        """The metadata as Spark ML's own writers give it, and the files of each subfolder."""
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            files = {}
            if self._has_files:
                files[DATA] = Path(folder, DATA)
                self._save_files(files[DATA])
            if isinstance(initial := self.getInitial(), Model):
                files[INITIAL] = Path(folder, INITIAL)
                initial.save(f"file://{files[INITIAL]}")
            yield self._metadata(files), files

    def _metadata(self, files: dict[str, Path]) -> dict[str, Any]:
        kind = type(self)
        # Callbacks are code, and belong to one run. A password stays out of what is handed on.
        given = {
            param.name: redact(value) if param.name in _PATHS and value else value
            for param, value in self._paramMap.items()
            if param.name not in ("callbacks", *files)
        }
        module = "sparktrain.ml" if kind.__module__.startswith("sparktrain.") else kind.__module__
        return {
            "class": f"{module}.{kind.__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": pyspark.__version__,
            "uid": self.uid,
            "paramMap": given,
            "defaultParamMap": {x.name: value for x, value in self._defaultParamMap.items()},
            INITIAL: INITIAL in files,
        }

    def _restore(self, metadata: dict[str, Any], stage: Folder, trust: bool) -> None:
        self._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(self, metadata)
        if self._has_files:
            with unpack_folder(read_rows(stage.child(subfolder(DATA, metadata)))) as folder:
                self._load_files(folder, trust=trust)
        if metadata.get(INITIAL):
            with unpack_folder(read_rows(stage.child(subfolder(INITIAL, metadata)))) as folder:
                self.setInitial(load(f"file://{folder}", trust=trust))

    def _save_files(self, folder: Path) -> None:
        raise NotImplementedError

    def _load_files(self, folder: Path, *, trust: bool) -> None:
        raise NotImplementedError


class _Writer(MLWriter):
    """Saves what `contents` gives."""

    def __init__(self, contents: Callable[[], AbstractContextManager[Contents]]) -> None:
        super().__init__()
        self._contents = contents

    def save(self, path: str) -> None:
        path = str(path)
        spark = self.sparkSession if self._sparkSession or _needs_spark(path) else None
        resolve(path).require_lasting()
        with self._contents() as contents:
            stage_format.write_stage(_open(path, spark), *contents, overwrite=self.shouldOverwrite)


class _Reader(MLReader):
    """Loads what `_Writer` saved, by having `restore` fill a new stage of this `kind`."""

    def __init__(self, kind: type, restore: Callable[..., None]) -> None:
        super().__init__()
        self._kind, self._restore = kind, restore

    def load(self, path: str) -> Any:
        """It starts again if the stage is overwritten meanwhile."""
        path = str(path)
        spark = self.sparkSession if self._sparkSession or _needs_spark(path) else None
        folder = _open(path, spark)
        trust = (SparkRuntime(spark) if spark else LocalRuntime()).settings.trust
        return folder.child(METADATA).read_consistently(lambda: self._stage(path, folder, trust))

    def _stage(self, path: str, folder: Folder, trust: bool) -> Any:
        metadata = stage_format.read_metadata(folder)
        if not metadata:
            raise StorageError(
                f"{redact(path)} holds no Spark ML stage: it has no {METADATA}. What Model.save "
                "wrote is opened by st.load."
            )
        kind, saved = self._kind.__name__, metadata["class"].rpartition(".")[2]
        if saved != kind:
            raise StorageError(f"{redact(path)} holds a {saved}, not a {kind}. Use {saved}.load.")
        self._restore(stage := self._kind(), metadata, folder, trust)
        return stage


def _needs_spark(path: str) -> bool:
    """Whether the path is on another file system, or a Spark is there to say what it means."""
    try:
        return bool(SparkSession.active())
    except PySparkRuntimeError:
        return local_path(path) is None or not _SIGNS_OF_SPARK.isdisjoint(os.environ)


def _open(path: str, spark: SparkSession | None) -> Folder:
    """A pipeline's own files are written by Spark, so a stage's must be where Spark puts them."""
    if spark is None:
        return Folder(path)
    folder = Folder.on_spark(spark, path)
    is_here = not folder.uses_jobs and local_path(folder.spark_path) is not None
    return Folder(folder.spark_path) if is_here else folder
