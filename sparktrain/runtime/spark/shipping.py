"""Getting our code, and a task's arguments, to executors that may have neither."""

from __future__ import annotations

import contextlib
import functools
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from sparktrain._util import version as _version
from sparktrain._util.logging import PACKAGE_LOGGER
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.failures import MARKER, TAG
from sparktrain.runtime.link.heartbeats import SECRET
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.source_archive import archive_name, ship

# Spark turns a closure of over 1 MiB into a broadcast that it never destroys.
_CLOSURE_BYTES = 512 * 1024


@contextlib.contextmanager
def task(cluster: Cluster, work: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`work` as a function for Spark to run, valid inside the `with`."""
    payload = serialize(work)
    if cluster.is_connect or len(payload) < _CLOSURE_BYTES:
        yield bootstrap(cluster, payload)
    else:
        with broadcast(cluster, payload) as shared:
            yield bootstrap(cluster, shared)


@contextlib.contextmanager
def broadcast(cluster: Cluster, value: Any) -> Iterator[Any]:
    shared = cluster.spark.sparkContext.broadcast(value)
    try:
        yield shared
    finally:
        shared.destroy()


def serialize(value: Any) -> bytes:
    import cloudpickle
    from pyspark import cloudpickle as spark_pickle  # executors have only this copy

    ours, theirs = (
        module.cloudpickle._PICKLE_BY_VALUE_MODULES for module in (spark_pickle, cloudpickle)
    )
    borrowed = theirs - ours
    ours |= borrowed
    try:
        return bytes(spark_pickle.dumps(value))
    except Exception as error:
        raise ConfigurationError(
            f"{_unsendable(value, spark_pickle.dumps)} can't be sent to the workers: "
            f"{str(error).splitlines()[0][:200]} Keep sessions, DataFrames, locks and open files "
            "out of code that runs there."
        ) from None
    finally:
        ours -= borrowed


def bootstrap(cluster: Cluster, payload: Any) -> Callable[..., Any]:
    """A function that makes sure of the driver's version of sparktrain, then runs `payload`."""
    ship(cluster)
    digest = _version.source_digest()
    version = _version.__version__
    archive = archive_name()
    marker, token = TAG + MARKER, uuid.uuid4().hex
    log_level = PACKAGE_LOGGER.getEffectiveLevel()
    is_local, secret = cluster.is_local, SECRET
    uses_kernels, encrypts_disks = cluster.uses_kernels, cluster.encrypts_disks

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
        importlib.import_module("sparktrain._util.logging").log_to_standard_error(log_level)
        importlib.import_module("sparktrain.runtime.resources").note_mode(is_local=is_local)
        importlib.import_module("sparktrain.runtime.outbox").note_encryption(encrypts_disks)
        importlib.import_module("sparktrain.runtime.link.heartbeats").note_secret(secret)
        importlib.import_module("sparktrain.kernels.library").prefer(uses_kernels)
        try:
            work = importlib.import_module("sparktrain.runtime.spark.payloads").unpack(
                token, payload
            )
        except ImportError as error:
            raise fail(
                "ConfigurationError",
                f"could not load the job: {error}. Install that on the executors, or send it with "
                "--py-files or cloudpickle.register_pickle_by_value.",
            ) from None
        return work(*arguments)

    return run


def _unsendable(value: Any, dumps: Callable[[Any], bytes]) -> str:
    """Follow attributes, closures and globals down to the object that can't be pickled."""
    seen, holder, name = {id(value)}, "The job", ""
    while not type(value).__module__.startswith(("pyspark", "py4j")):
        for label, part in _parts(value):
            if id(part) not in seen and not _picklable(part, dumps):
                seen.add(id(part))
                if not isinstance(value, dict | list | tuple):
                    holder = getattr(value, "__qualname__", type(value).__qualname__)
                    name = label
                value = part
                break
        else:
            break
    holder = re.sub(r".*<locals>\.", "", holder)
    return f"{holder} refers to {name!r}, a {type(value).__name__}, which"


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [("", item) for item in value]
    if isinstance(value, functools.partial):
        return [("function", value.func), ("arguments", value.args)]
    if code := getattr(value, "__code__", None):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        used = [(name, value.__globals__.get(name)) for name in code.co_names]
        return [*zip(code.co_freevars, cells, strict=True), *used]
    return [*getattr(value, "__dict__", {}).items(), ("class", type(value))]


def _picklable(value: Any, dumps: Callable[[Any], bytes]) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
