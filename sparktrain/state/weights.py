"""A model's weights, of which those that lie in files are mapped only when they are asked for."""

from __future__ import annotations

import hashlib
import mmap
import tempfile
import weakref
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.errors import StorageError
from sparktrain.state.arrays import AnyArray, Extent, Patch, Reference, StoredArray, bytes_of, load
from sparktrain.state.files import StateFile, write_at

_LEAST_MAPPED_BYTES = 2**16
_ALIGNMENT = 64


class LazyWeights(UserDict[str, Any]):
    """Read-only arrays by name. `data` has them as they were given, references included."""

    def __init__(self, arrays: Mapping[str, AnyArray]) -> None:
        self.data = dict(arrays)
        self._joined = _JoinedArrays([x for x in self.data.values() if _must_be_joined(x)])
        self._shared = _Maps(self._joined, private=False)
        self._arrays: dict[int, Array] = {}  # by the id of their references, which ties share

    def __getitem__(self, name: str) -> Array:
        """Two threads may both do this work, with the same result. So no fork can find a lock."""
        if not isinstance(array := self.data[name], Reference):
            return array
        if id(array) not in self._arrays:
            self._arrays.setdefault(id(array), read_only(self._shared.array(array)))
        return self._arrays[id(array)]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        arrays = (f"{name!r}: {x.dtype}{list(x.shape)}" for name, x in self.data.items())
        return f"{{{', '.join(arrays)}}}"

    def copy(self) -> LazyWeights:
        return LazyWeights(self.data)

    def writable(self) -> dict[str, Array]:
        """Copies, of which a mapped page takes memory of its own only once it is changed."""
        maps = _Maps(self._joined, private=True)
        given = self.data.items()
        return {x: maps.array(y) if isinstance(y, Reference) else y.copy() for x, y in given}


def model_weights(arrays: Mapping[str, AnyArray]) -> Mapping[str, Array]:
    """Read-only weights: a plain dict, unless some are references."""
    if isinstance(arrays, LazyWeights):
        return arrays
    given = {name: x if isinstance(x, Reference) else read_only(x) for name, x in arrays.items()}
    is_lazy = any(isinstance(one, Reference) for one in given.values())
    return LazyWeights(given) if is_lazy else {name: load(x) for name, x in given.items()}


def references(weights: Mapping[str, Array]) -> dict[str, AnyArray]:
    """A model's weights, without mapping any."""
    return dict(weights.data if isinstance(weights, LazyWeights) else weights)


def writable_copies(weights: Mapping[str, Array]) -> dict[str, Array]:
    if isinstance(weights, LazyWeights):
        return weights.writable()
    return {name: array.copy() for name, array in weights.items()}


def content_name(arrays: Mapping[str, AnyArray]) -> str:
    """No other weights have this name. Stored ones are known by their files' checksums."""
    checksum = hashlib.sha256()
    for name, array in arrays.items():
        checksum.update(repr((name, array.shape, array.dtype.name)).encode())
        if isinstance(array, StoredArray):
            parts: list[Extent | Patch] = [*array.extents, *array.patches]
            checksum.update(repr([(one.file.sha256, *one[1:]) for one in parts]).encode())
        else:
            for chunk in bytes_of(array):
                checksum.update(chunk)
    return checksum.hexdigest()[:32]


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _must_be_joined(array: AnyArray) -> bool:
    if not isinstance(array, Reference) or array.nbytes < _LEAST_MAPPED_BYTES:
        return False
    return not isinstance(array, StoredArray) or len(array.extents) > 1 or bool(array.patches)


class _JoinedArrays:
    """One unnamed file with a place for each array that lies in pieces, filled on first use."""

    def __init__(self, arrays: Iterable[AnyArray]) -> None:
        self.offsets: dict[int, int] = {}  # by each array's id
        self._size = 0
        for array in {id(one): one for one in arrays}.values():
            self.offsets[id(array)] = self._size
            self._size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._files: list[BinaryIO] = []  # the first counts, should two threads each make one
        self._written: set[int] = set()

    def write(self, array: Reference) -> None:
        if id(array) in self._written:
            return
        try:
            offset = self.offsets[id(array)]
            for chunk in bytes_of(array):
                offset = write_at(self._descriptor(), chunk, offset)
        except OSError as error:
            raise StorageError(
                f"Could not join the slices of the model's weights in {tempfile.gettempdir()}: "
                f"{error.strerror}. Give TMPDIR more room, or save the model and load it."
            ) from None
        self._written.add(id(array))

    def map(self, *, private: bool) -> mmap.mmap:
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        return mmap.mmap(self._descriptor(), self._size, access=access)

    def _descriptor(self) -> int:
        if not self._files:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.truncate(self._size)
            self._files.append(file)
        return self._files[0].fileno()


class _Maps:
    """Maps each file once, since every map takes a file descriptor."""

    def __init__(self, joined: _JoinedArrays, *, private: bool) -> None:
        self._joined, self._private = joined, private
        self._maps: dict[StateFile | _JoinedArrays, mmap.mmap] = {}

    def array(self, array: Reference) -> Array:
        source: StateFile | _JoinedArrays
        if id(array) in self._joined.offsets:
            self._joined.write(array)
            source, offset = self._joined, self._joined.offsets[id(array)]
        elif isinstance(array, StoredArray) and array.nbytes >= _LEAST_MAPPED_BYTES:
            ((source, offset, *_),) = array.extents
        else:
            return load(array)
        if isinstance(source, StateFile) and source.reader:  # it is in memory
            return load(array)
        if source not in self._maps:
            self._maps[source] = source.map(private=self._private)
        flat = np.frombuffer(self._maps[source], array.dtype, array.size, offset)
        return flat.reshape(array.shape)
