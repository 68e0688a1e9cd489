"""Our source and kernels as a zip, which each Spark context or Connect session gets once."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import logging
import marshal
import shutil
import tempfile
import threading
import uuid
import weakref
import zipfile
from pathlib import Path
from typing import Any

from sparktrain._util import version
from sparktrain._util.logging import swallowed
from sparktrain.kernels.library import compiled_files
from sparktrain.runtime.spark.cluster import Cluster

logger = logging.getLogger(__name__)

_shipping = threading.Lock()
_shipped_to: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def archive_name() -> str:
    return f"sparktrain-{version.source_digest()}.zip"


def ship(cluster: Cluster) -> None:
    """Put the archive on the path of every Python worker, also of executors yet to start."""
    holder = cluster.spark if cluster.is_connect else cluster.spark.sparkContext
    with _shipping:
        if holder in _shipped_to:
            return
        if cluster.is_connect:
            with tempfile.TemporaryDirectory() as folder:
                cluster.spark.addArtifacts(str(_write(Path(folder))), pyfile=True)
        else:
            cluster.spark.sparkContext.addPyFile(str(_path_in_context()))
        _shipped_to.add(holder)


def _path_in_context() -> Path:
    """Python processes may share a context, which takes a file's name from one path only.

    New executors fetch the file from there, so it must outlive the process that wrote it, and
    never change.
    """
    from pyspark import SparkFiles

    root = Path(SparkFiles.getRootDirectory())
    path = root / Path(archive_name()).stem / archive_name()
    if not path.exists():
        draft = root / f"sparktrain-{uuid.uuid4().hex}"
        draft.mkdir()
        _write(draft)
        try:
            draft.rename(path.parent)
        except OSError:
            shutil.rmtree(draft)
            if not path.exists():  # otherwise another process came first
                raise
    return path


def _write(folder: Path) -> Path:
    path = folder / archive_name()
    path.write_bytes(_zipped())
    return path


@functools.cache
def _zipped() -> bytes:
    """With bytecode, since Python can't cache what it compiles from a zip."""
    unchecked = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for library in compiled_files():
            name = f"sparktrain/kernels/{library.name}"
            archive.writestr(zipfile.ZipInfo(name), library.read_bytes())
        for name, (source, origin) in version.sources().items():
            archive.writestr(zipfile.ZipInfo(name), source)
            if not name.endswith(".py"):
                continue
            # We may be running from a zip ourselves.
            with swallowed(logger, f"compiling {name}", OSError, level=logging.DEBUG):
                code = importlib.machinery.SourceFileLoader(name, origin).get_code(name)
                archive.writestr(zipfile.ZipInfo(f"{name}c"), unchecked + marshal.dumps(code))
    return file.getvalue()
