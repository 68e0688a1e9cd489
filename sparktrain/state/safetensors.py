"""The layout of a safetensors file, which is written and read here a chunk at a time.

That format's own library holds a whole file in memory, and executors don't have it.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sparktrain.state.arrays import AnyArray, Extent, StoredArray, bytes_of
from sparktrain.state.files import StateFile

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_MOST_HEADER_BYTES = 100 * 10**6  # as the format says
_TYPES = {"BOOL": np.dtype(bool), "C64": np.dtype(np.complex64)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


class Layout:
    """Where each of some arrays lies in a file of them.

    Attributes:
        offsets: Of each array, in bytes.
        size: Of the file.
        header: What its header says, for a manifest to repeat.
    """

    def __init__(self, arrays: Mapping[str, AnyArray]) -> None:
        # With the widest types first, every array is aligned, and can be mapped.
        names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
        self._arrays = {name: arrays[name] for name in names}
        entries, starts, end = {}, {}, 0
        for name, array in self._arrays.items():
            starts[name], end = end, end + array.nbytes
            entries[name] = {
                "dtype": _CODES[array.dtype],
                "shape": list(array.shape),
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(entries).encode()
        text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
        self._header = _LENGTH.pack(len(text)) + text
        self.header = {"bytes": len(self._header), "arrays": entries}
        self.offsets = {name: len(self._header) + start for name, start in starts.items()}
        self.size = len(self._header) + end

    def chunks(self) -> Iterator[memoryview]:
        """The file's bytes. Each chunk is valid until the next is asked for."""
        yield memoryview(self._header)
        for array in self._arrays.values():
            yield from bytes_of(array)

    def stored_in(self, file: StateFile) -> dict[str, StoredArray]:
        return {
            name: _whole(file, self.offsets[name], array.shape, array.dtype)
            for name, array in self._arrays.items()
        }


def list_arrays(file: StateFile, header: Mapping[str, Any] | None = None) -> dict[str, StoredArray]:
    """Read at most the header. The checksum covers it, and is compared before any value is used."""
    try:
        header = header or _read_header(file)
        entries = (one for one in header["arrays"].items() if one[0] != "__metadata__")
        return {name: _listed(file, header["bytes"], entry) for name, entry in entries}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise file.damaged() from None


def _read_header(file: StateFile) -> dict[str, Any]:
    file.peek(0, prefix := memoryview(bytearray(_LENGTH.size)))
    (length,) = _LENGTH.unpack(prefix)
    if length > min(file.size, _MOST_HEADER_BYTES):
        raise file.damaged()
    file.peek(_LENGTH.size, memoryview(text := bytearray(length)))
    return {"bytes": _LENGTH.size + length, "arrays": json.loads(text)}


def _listed(file: StateFile, base: int, entry: Mapping[str, Any]) -> StoredArray:
    start, stop = entry["data_offsets"]
    array = _whole(file, base + start, tuple(entry["shape"]), _TYPES[entry["dtype"]])
    if not 0 <= start <= stop == start + array.nbytes <= file.size - base:
        raise ValueError("the array lies outside the file")
    return array


def _whole(file: StateFile, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> StoredArray:
    return StoredArray(shape, dtype, (Extent(file, offset, 0, math.prod(shape)),))
