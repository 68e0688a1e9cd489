"""Imports numpy and pyarrow before anything else does, and deals with their versions.

pyarrow's requirements don't say which numpy it takes, so pip installs pairs that can't work.
"""

import importlib
import sys

import numpy as np

try:
    import pyarrow  # noqa: F401
except ModuleNotFoundError:
    raise
except ImportError as error:
    if "numpy" not in str(error).lower():
        raise
    from importlib.metadata import version

    suitable = "pyarrow<26" if np.__version__.startswith("1.") else "pyarrow>=16"
    raise ImportError(
        f"pyarrow {version('pyarrow')} does not work with numpy {np.__version__} ({error}). "
        f"Run `pip install '{suitable}'`."
    ) from None

# An executor with numpy 1.26 must read the pickles of a driver with numpy 2, which renamed `core`.
# 1.26 knows the new name, but not for the module of array buffers.
if np.__version__.startswith("1."):
    for name in ("multiarray", "numeric"):
        sys.modules.setdefault(f"numpy._core.{name}", importlib.import_module(f"numpy.core.{name}"))
