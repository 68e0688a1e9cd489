"""bfloat16, held in uint16: the upper half of a float32, rounded to nearest, ties to even."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.kernels.bfloat16 import from_bfloat16, to_bfloat16


def check_compression(compression: str | None) -> str | None:
    return one_of("compression", compression, (None, "bfloat16"))


def encode(values: Array) -> Array:
    encoded = np.empty(values.size, np.uint16)
    to_bfloat16(values.reshape(-1), encoded)
    return encoded.reshape(values.shape)


def decode(encoded: Array) -> Array:
    values = np.empty(encoded.size, np.float32)
    decode_into(values, encoded.reshape(-1))
    return values.reshape(encoded.shape)


def decode_into(flat: Array, encoded: Array, *, adds: bool = False) -> None:
    from_bfloat16(encoded, flat, adds)


def round_in_place(flat: Array) -> None:
    decode_into(flat, encode(flat))
