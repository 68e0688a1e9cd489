"""Finding PySpark. pip installs it only with the extra `spark`, since platforms have their own."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

from sparktrain.errors import ConfigurationError

LEAST_RELEASE, FIRST_UNKNOWN_RELEASE = (3, 5), (5, 0)  # as the extra has them


class NoPySparkError(ConfigurationError, ImportError):
    """A program that can do without Spark may catch it as it would any failed import."""


def require_pyspark(what: str) -> None:
    """Make `import pyspark` work: by this Python's own, or else by that of the machine's Spark."""
    if not _can_import():
        if not (home := spark_home()) or not (archives := sorted(home.glob("python/lib/py*.zip"))):
            looked = f"{home} has none" if home else "SPARK_HOME is not set"
            raise NoPySparkError(
                f"{what} needs PySpark, but {sys.executable} can't import it, and {looked}. Run "
                "`pip install pyspark`, or `pip install pyspark-client` for Spark Connect. Where "
                "Spark is installed already, set SPARK_HOME to its folder."
            )
        os.environ["SPARK_HOME"] = str(home)  # from an archive, PySpark can't tell where it is
        sys.path += map(str, archives)  # PySpark and Py4J, as spark-submit gives them
    import pyspark

    require_release("PySpark", pyspark.__version__)


def require_release(name: str, version: str) -> None:
    if not LEAST_RELEASE <= numbers_of(version) < FIRST_UNKNOWN_RELEASE:
        raise ConfigurationError(
            f"sparktrain needs {name} 3.5 or 4, but this is {name} {version}. Use one of those "
            "releases, or a sparktrain that knows this one."
        )


def spark_home() -> Path | None:
    """The folder of the machine's Spark, if it has one."""
    if named := os.environ.get("SPARK_HOME"):
        return Path(named)
    launcher = shutil.which("spark-submit")
    home = Path(launcher).resolve().parent.parent if launcher else None
    return home if home and (home / "jars").is_dir() else None


def numbers_of(version: str, count: int = 2) -> tuple[int, ...]:
    """Vendors add to a version, as in 3.5.1-amzn-0."""
    return tuple(map(int, re.findall(r"\d+", version)[:count]))


def _can_import() -> bool:
    # A folder of that name with no code, as `pip uninstall` may leave, has no origin.
    return bool((spec := importlib.util.find_spec("pyspark")) and spec.origin)
