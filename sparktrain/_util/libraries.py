"""Imports numpy and pyarrow before anything else does, to explain a pair that can't work.

pyarrow's requirements don't say which numpy it takes, so pip installs such pairs.
"""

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
