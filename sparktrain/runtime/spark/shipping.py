"""Getting our code, files and a task's arguments to executors, which may have none of them."""

from __future__ import annotations

import contextlib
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparktrain._util import version as _version
from sparktrain._util.logging import swallowed
from sparktrain._util.scratch import temporary_folder
from sparktrain.errors import StorageError
from sparktrain.kernels.library import compiled_files
from sparktrain.runtime.failures import MARKER
from sparktrain.runtime.spark.tasks import DriverFacts
from sparktrain.storage.folder import Chunks

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)

_shipping = threading.Lock()
_shipped_to: weakref.WeakSet[Any] = weakref.WeakSet()
_sharing = threading.Lock()
_shared_with: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def bootstrap(payload: Any, facts: DriverFacts) -> Callable[..., Any]:
    """Return a function that makes sure of the driver's sparktrain, and then runs `payload`."""
    digest = _version.source_digest()
    version = _version.__version__
    archive = archive_name()
    marker, token, plain_facts = facts.failure_tag + MARKER, uuid.uuid4().hex, tuple(facts)

    # This function travels by value, so it may use nothing of ours until it has checked.
    def run(*arguments: Any) -> Any:
        import importlib
        import json
        import socket
        import sys

        def found() -> tuple[str, str]:
            try:
                module = importlib.import_module("sparktrain._util.version")
                return module.source_digest(), module.__version__
            except (ImportError, AttributeError) as error:
                return "", f"none ({error})"

        def fail(kind: str, text: str) -> RuntimeError:
            host = socket.gethostname()
            text = f"{sys.executable} on {host} {text}"
            failure = {"kind": kind, "message": text, "rank": -1, "host": host}
            return RuntimeError(f"{text}\n{marker}{json.dumps(failure).encode().hex()}")

        if found()[0] != digest:  # a reused worker keeps the modules of earlier jobs
            for name in [name for name in sys.modules if name.split(".")[0] == "sparktrain"]:
                del sys.modules[name]
            sys.path.sort(key=lambda entry: not entry.endswith(archive))
            importlib.invalidate_caches()
        if found()[0] != digest:
            raise fail(
                "ConfigurationError",
                f"has sparktrain {found()[1]} [{found()[0]}], and could not import the driver's "
                f"{version} [{digest}]. Install the driver's version there.",
            )
        tasks = importlib.import_module("sparktrain.runtime.spark.tasks")
        try:
            work = tasks.load(token, payload, plain_facts)
        except ImportError as error:
            raise fail(
                "ConfigurationError",
                f"could not load the job: {error}. Install that on the executors, or send it with "
                "--py-files or cloudpickle.register_pickle_by_value.",
            ) from None
        return work(*arguments)

    return run


@functools.cache
def archive_name() -> str:
    return f"sparktrain-{_version.source_digest()}.zip"


def ship(spark: SparkSession, *, is_connect: bool) -> None:
    """Put our source and kernels on the path of every Python worker, now and later."""
    holder = spark if is_connect else spark.sparkContext
    with _shipping:
        if holder in _shipped_to:
            return
        if is_connect:
            with tempfile.TemporaryDirectory() as folder:
                spark.addArtifacts(str(_write(Path(folder))), pyfile=True)
        else:
            spark.sparkContext.addPyFile(str(_path_in_context()))
        _shipped_to.add(holder)


def add_file(spark: SparkSession, name: str, chunks: Chunks, *, is_local: bool) -> str | None:
    """As `Runtime.share`. The file lies where Spark would put a copy of it, so Spark makes none."""
    from pyspark import SparkFiles

    root = SparkFiles.getRootDirectory()
    path = Path(root, name)
    with _sharing:
        if name not in (added := _shared_with.setdefault(spark.sparkContext, set())):
            with folder_in_context() as draft:
                _write_chunks(draft / name, chunks).replace(path)
            if not is_local:
                spark.sparkContext.addFile(path.as_uri())
            added.add(name)
    return str(path) if is_local else None


def add_artifact(spark: SparkSession, name: str, chunks: Chunks) -> None:
    """As `Runtime.share`, under Spark Connect."""
    with _sharing:
        if name not in (added := _shared_with.setdefault(spark, set())):
            with temporary_folder() as folder:
                spark.addArtifacts(str(_write_chunks(folder / name, chunks)), file=True)
            added.add(name)


@contextlib.contextmanager
def folder_in_context() -> Iterator[Path]:
    """Make a folder under spark.local.dir, where Spark removes it if this process is killed."""
    from pyspark import SparkFiles

    folder = Path(tempfile.mkdtemp("", "sparktrain-", SparkFiles.getRootDirectory()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_chunks(path: Path, chunks: Chunks) -> Path:
    try:
        with path.open("wb") as file:
            file.writelines(chunks())
    except OSError as error:
        raise StorageError(
            f"Could not write a file for the executors to {path.parent}: {error.strerror}. "
            "Give the driver's spark.local.dir (under Spark Connect, TMPDIR) more room."
        ) from None
    return path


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
    path.write_bytes(_zip_package())
    return path


@functools.cache
def _zip_package() -> bytes:
    """Zip the package with its bytecode, since Python can't cache what it compiles from a zip."""
    unchecked = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for library in compiled_files():
            name = f"sparktrain/kernels/{library.name}"
            archive.writestr(zipfile.ZipInfo(name), library.read_bytes())
        for name, (source, origin) in _version.sources().items():
            archive.writestr(zipfile.ZipInfo(name), source)
            if not name.endswith(".py"):
                continue
            # We may be running from a zip ourselves.
            with swallowed(logger, f"compiling {name}", OSError, level=logging.DEBUG):
                code = importlib.machinery.SourceFileLoader(name, origin).get_code(name)
                archive.writestr(zipfile.ZipInfo(f"{name}c"), unchecked + marshal.dumps(code))
    return file.getvalue()
