"""bfloat16, held in uint16: the upper half of a float32, rounded to nearest, ties to even."""

from __future__ import annotations

import numpy as np

from sparktrain._arrays import Array
from sparktrain._checks import one_of

_BLOCK = 32 * 1024  # keeps the temporaries in the cache
_QUIET_NAN = 0x7FC0


def check_compression(compression: str | None) -> str | None:
    return one_of("compression", compression, (None, "bfloat16"))


def encode(values: Array) -> Array:
    flat = values.reshape(-1)
    encoded = np.empty(flat.size, np.uint16)
    for start in range(0, flat.size, _BLOCK):
        block = np.ascontiguousarray(flat[start : start + _BLOCK], np.float32)
        bits = block.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        if np.isnan(block.max()):  # the carry could turn a NaN into a number
            rounded[np.isnan(block)] = _QUIET_NAN
        encoded[start : start + _BLOCK] = rounded
    return encoded.reshape(values.shape)


def decode(encoded: Array) -> Array:
    bits = encoded.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def decode_into(flat: Array, encoded: Array) -> None:
    if flat.itemsize == 4:
        np.left_shift(encoded, 16, out=flat.view(np.uint32), dtype=np.uint32)
    else:
        flat[:] = decode(encoded)


def round_in_place(flat: Array) -> None:
    decode_into(flat, encode(flat))
