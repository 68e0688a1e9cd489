"""To bfloat16, held in uint16, and back."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels.calls import kernel

_BLOCK = 32 * 1024  # keeps the temporaries in the cache
_QUIET_NAN = 0x7FC0


@kernel(values="real[count]", encoded="out uint16[count]")
def to_bfloat16(values: Array, encoded: Array) -> None:
    """The upper half of a float32, rounded to nearest, ties to even."""
    for start in range(0, len(values), _BLOCK):
        block = np.ascontiguousarray(values[start : start + _BLOCK], np.float32)
        bits = block.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        if np.isnan(block.max()):  # the carry could turn a NaN into a number
            rounded[np.isnan(block)] = _QUIET_NAN
        encoded[start : start + _BLOCK] = rounded


@kernel(encoded="uint16[count]", values="out real[count]", adds="int")
def from_bfloat16(encoded: Array, values: Array, adds: bool) -> None:
    """Overwrite `values`, or add to them."""
    decoded = np.left_shift(encoded, 16, dtype=np.uint32).view(np.float32)
    if adds:
        values += decoded
    else:
        values[:] = decoded


def encode(values: Array) -> Array:
    encoded = np.empty(values.size, np.uint16)
    to_bfloat16(values.reshape(-1), encoded)
    return encoded.reshape(values.shape)


def decode(encoded: Array) -> Array:
    values = np.empty(encoded.size, np.float32)
    from_bfloat16(encoded.reshape(-1), values, False)
    return values.reshape(encoded.shape)


def round_in_place(flat: Array) -> None:
    from_bfloat16(encode(flat), flat, False)
