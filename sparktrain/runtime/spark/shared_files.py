"""Weights and vocabularies on their way to executors: as files, which each gets once and maps."""

from __future__ import annotations

import contextlib
import contextvars
import copyreg
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from sparktrain._util.arrays import Array
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import StorageError
from sparktrain.state.files import StateFile
from sparktrain.state.safetensors import Layout, list_arrays
from sparktrain.state.weights import content_name, model_weights, references

# As `Runtime.share`.
Share: TypeAlias = Callable[[str, Callable[[], Iterable[memoryview]]], str | None]

_PICKLED_IDS_BYTES = 512 * 1024

_sharing: contextvars.ContextVar[tuple[Share, int] | None]
_sharing = contextvars.ContextVar("sharing", default=None)


@contextlib.contextmanager
def sharing_weights(share: Share, above_bytes: int) -> Iterator[None]:
    """Go around the pickling of a job, to leave larger weights and vocabularies out of it."""
    token = _sharing.set((share, above_bytes))
    try:
        yield
    finally:
        _sharing.reset(token)


def for_pickle(weights: Mapping[str, Array]) -> Any:
    """What is to be pickled in the place of a model's weights."""
    arrays, sharing = references(weights), _sharing.get()
    if sharing is None or sum(array.nbytes for array in arrays.values()) <= sharing[1]:
        return dict(weights)
    name, layout = f"sparktrain-{content_name(arrays)}.safetensors", Layout(arrays)
    return _SharedWeights(name, layout.size, sharing[0](name, layout.chunks))


def find_shared(name: str) -> str | None:
    """Where a file would lie on this executor, if the driver has shared it."""
    if "pyspark" not in sys.modules:
        return None
    from pyspark import SparkFiles, TaskContext

    return str(SparkFiles.get(name)) if TaskContext.get() else None


@dataclass(frozen=True)
class _SharedWeights:
    """It is unpickled as the weights."""

    name: str
    size: int
    path: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_shared, (self.name, self.size, self.path)


def _map_shared(name: str, size: int, path: str | None) -> Mapping[str, Array]:
    return model_weights(list_arrays(_open_shared(name, size, path, "The model's weights have")))


def _open_shared(name: str, size: int, path: str | None, subject: str) -> StateFile:
    file = StateFile(name, size, name, path or find_shared(name))
    if not file.is_at(file.path):
        raise StorageError(
            f"{subject} not reached this executor: {file.path} is missing or cut "
            "off. If the DataFrame was made in another session, call transform again."
        )
    file.is_verified = True  # the driver has done that, as it wrote the file
    return file


def _reduce_ids(known: KnownIds) -> tuple[Any, ...]:
    sharing, file = _sharing.get(), known.table.file
    if sharing is None or not (file or known.table.nbytes > _PICKLED_IDS_BYTES):
        return known.__reduce__()
    if not file:
        data = known.to_bytes()
        file = StateFile.in_memory("", data, hashlib.sha256(data).hexdigest(), "A vocabulary")
    name = f"sparktrain-{file.sha256[:32]}.arrow"
    shared = name, file.size, sharing[0](name, file.chunks)
    return _map_ids, (*shared, known.min_count, json.dumps(known.header))


@functools.lru_cache(maxsize=128)  # so that a worker checks a file once, and not in each task
def _map_ids(name: str, size: int, path: str | None, min_count: int, header: str) -> KnownIds:
    file = _open_shared(name, size, path, "A vocabulary has")
    file.hold()  # the worker may outlast the session whose file it is
    return KnownIds.from_file(file, min_count, json.loads(header))


copyreg.pickle(KnownIds, _reduce_ids)  # wherever one lies in a job. Outside, nothing changes
