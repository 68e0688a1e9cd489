"""Keeping numpy's BLAS to the CPUs that the task was given, with only the standard library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np  # noqa: F401  (loads the library that is looked into below)

_FUNCTIONS = (
    "scipy_openblas_{}_num_threads64_",
    "scipy_openblas_{}_num_threads",
    "openblas_{}_num_threads64_",
    "openblas_{}_num_threads",
)


@contextlib.contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """An environment variable is read only once, and Spark reuses its Python workers."""
    if controls := _controls():
        read, write = controls
        before = read()
        write(count)
        try:
            yield
        finally:
            write(before)
    else:
        yield


@functools.cache
def _controls() -> tuple[Any, Any] | None:
    core = sys.modules.get("numpy._core._multiarray_umath")
    library = ctypes.CDLL((core or sys.modules["numpy.core._multiarray_umath"]).__file__)
    pairs = [(name.format("get"), name.format("set")) for name in _FUNCTIONS]
    for read, write in (*pairs, ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads")):
        if hasattr(library, write):  # a look-up also searches the libraries that it links to
            return getattr(library, read), getattr(library, write)
    return None
