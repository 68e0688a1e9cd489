"""What numpy's own BLAS offers and numpy doesn't: a thread count, and a fused scaled sum."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array

# Below this, the call through ctypes costs more than the passes that it saves.
_FUSED_LENGTH = 8192
_first_byte: Any = ctypes.c_char.from_buffer


@contextlib.contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """An environment variable is read only once, and Spark reuses its Python workers."""
    read = _find("openblas_get_num_threads") or _find("MKL_Get_Max_Threads")
    write = _find("openblas_set_num_threads") or _find("MKL_Set_Num_Threads")
    with contextlib.ExitStack() as stack:
        if read and write:
            stack.callback(write, read())
            write(count)
        yield


def scaled_sum(target: Array, keep: float, source: Array, factor: float, scratch: Array) -> None:
    """`target = keep * target + factor * source`, on flat arrays. `scratch` may be `source`."""
    length, dtype = len(target), target.dtype
    if (
        len(source) == length >= _FUSED_LENGTH
        and source.dtype == dtype
        and (axpby := _axpby(dtype))
    ):
        try:  # the quickest way to an address, which also checks that the arrays are packed
            x, y = _first_byte(source), _first_byte(target)
        except TypeError:
            pass
        else:
            axpby(length, factor, ctypes.byref(x), 1, keep, ctypes.byref(y), 1)
            return
    if keep != 1:
        target *= keep
    target += source if factor == 1 else np.multiply(source, factor, out=scratch)


@functools.cache
def _axpby(dtype: np.dtype) -> Any:
    letter, real = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)
    # Only the builds with 64-bit integers, which numpy's wheels have, say so in the name.
    if function := _find(f"cblas_{letter}axpby", suffixes=("64_",)):
        count, address = ctypes.c_int64, ctypes.c_void_p
        function.argtypes = count, real, address, count, real, address, count
        function.restype = None
    return function


@functools.cache
def _find(name: str, suffixes: tuple[str, ...] = ("64_", "")) -> Any:
    core = sys.modules.get("numpy._core._multiarray_umath")
    # A look-up also searches the libraries that this one links to.
    library = ctypes.CDLL((core or sys.modules["numpy.core._multiarray_umath"]).__file__)
    names = (f"{prefix}{name}{suffix}" for prefix in ("scipy_", "") for suffix in suffixes)
    return next((getattr(library, one) for one in names if hasattr(library, one)), None)
