"""Reading numpy 2's pickles in numpy 1.26, since the driver and the executors may differ."""

from __future__ import annotations

import importlib
import sys

import numpy as np


def accept_numpy_2() -> None:
    """numpy 2 renamed `core`. 1.26 knows the new name, but not for the module of array buffers."""
    if np.__version__.startswith("1."):
        for name in ("multiarray", "numeric"):
            module = importlib.import_module(f"numpy.core.{name}")
            sys.modules.setdefault(f"numpy._core.{name}", module)
