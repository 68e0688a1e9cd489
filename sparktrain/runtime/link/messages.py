"""Messages between a worker and the driver: JSON, followed by the raw bytes of arrays."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.state.training import StateKey, StateSlice

Message: TypeAlias = dict[str, Any]
Reader: TypeAlias = Callable[[memoryview], object]

# Of a file, in one message. The driver holds so much for each rank, and other messages go between.
FILE_BYTES = 2**20
_LENGTH = struct.Struct("<I")
_MOST_JSON_BYTES = 64 * 2**20
_CHUNK_BYTES = 4 * 2**20  # a socket's time-out then bounds a stall, not a whole transfer


class BadMessageError(ConnectionError):
    """Bytes that are not one of our messages."""


def encode(message: Message, slices: Sequence[StateSlice] = ()) -> Iterator[memoryview]:
    listed = [
        (key, shape, start, len(values), values.dtype.name) for key, shape, start, values in slices
    ]
    text = json.dumps(message | {"slices": listed}).encode()
    yield memoryview(_LENGTH.pack(len(text)) + text)
    for one in slices:
        yield from chunks(one.values)


def chunks(values: Array) -> Iterator[memoryview]:
    data = values.view(np.uint8).data
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def read_message(read_into: Reader) -> Message:
    """Read the JSON part. The bytes of its "slices" are still to be read."""
    read_into(prefix := memoryview(bytearray(_LENGTH.size)))
    (length,) = _LENGTH.unpack(prefix)
    if length > _MOST_JSON_BYTES:
        raise BadMessageError(f"a message claims {length} bytes")
    read_into(memoryview(text := bytearray(length)))
    try:
        message = json.loads(text)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("slices"), list):
        raise BadMessageError("a message is not ours")
    return message


def place_slices(
    message: Message, arrays: dict[StateKey, Array], most_bytes: int
) -> list[memoryview]:
    """Find where a message's slices belong in `arrays`, which may grow to `most_bytes`."""
    places = []
    room = most_bytes - sum(array.nbytes for array in arrays.values())
    try:
        for place, shape, start, length, dtype_name in message["slices"]:
            key = StateKey.from_json(place)
            if not (str(dtype_name).isalnum() and all(type(size) is int for size in shape)):
                raise ValueError(f"{place} is {dtype_name} of shape {shape}")
            dtype = np.dtype(dtype_name)
            if key not in arrays:
                room -= math.prod(shape) * dtype.itemsize
                if room < 0 or dtype.kind not in "biuf":
                    raise ValueError(f"{place} is {dtype_name} of shape {shape}")
                arrays[key] = np.empty(shape, dtype)
            values = arrays[key].reshape(-1)[start : start + length]
            if start < 0 or len(values) != length or values.dtype != dtype:
                raise ValueError(f"a slice lies outside {place}")
            places.append(values.view(np.uint8).data)
    except (TypeError, ValueError) as error:
        raise BadMessageError(f"a message holds a bad array: {error}") from None
    return places
