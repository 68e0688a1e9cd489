"""PySpark's daemon, with the libraries imported before it forks.

The tests kill and discard many Python workers, and each new one would spend seconds on these.
"""

import contextlib
import gc
import importlib
import sys

LIBRARIES = (
    *("numpy", "pandas", "pyarrow.compute", "pyspark.ml", "pyspark.sql", "pyspark.worker"),
    *("sparktrain", "torch", "torch._dynamo"),  # torch's optimizers import the last
)

if __name__ == "__main__":
    # The installed PySpark is the same code, and is compiled already.
    sys.path[:] = [entry for entry in sys.path if not entry.endswith("pyspark.zip")]
    for name in LIBRARIES:
        with contextlib.suppress(ModuleNotFoundError):  # the oldest environment has no torch
            importlib.import_module(name)
    gc.freeze()  # a worker collects its garbage after each task, and would walk through them all
    importlib.import_module("pyspark.daemon").manager()
