"""PySpark's daemon, with the libraries imported before it forks.

The tests kill and discard many Python workers, and each new one would spend seconds on these.
"""

import importlib

from pyspark import daemon

if __name__ == "__main__":
    for name in ("numpy", "pandas", "pyarrow.compute", "pyspark.ml", "pyspark.sql"):
        importlib.import_module(name)
    daemon.manager()
