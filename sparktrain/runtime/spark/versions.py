"""Whether the driver's pandas and pyarrow suit its PySpark.

Each release of PySpark has least versions of its own, which one list of requirements can't express.
Its `sql` extra does, but on 3.5 that also rules out numpy 2. So PySpark's own checks are asked.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import warnings
from collections.abc import Iterator

from sparktrain.errors import ConfigurationError
from sparktrain.runtime.spark.installation import require_pyspark

_PANDAS_NOTICE = "PySpark does not yet fully support pandas"


@contextlib.contextmanager
def arrow_calls() -> Iterator[None]:
    """Go around our use of PySpark's Arrow API, which checks pandas and pyarrow at each call.

    A refusal becomes an error with the way out. Nothing is checked in advance, since some calls
    work with versions that others refuse. PySpark's warning about pandas 3 is left out, since no
    row of ours goes through pandas.
    """
    require_pyspark("A Spark job")
    # catch_warnings would also undo the filters that other threads and callbacks add meanwhile.
    ignore = ("ignore", re.compile(_PANDAS_NOTICE), FutureWarning, None, 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, ignore)
    try:
        yield
    except ImportError as error:
        refusals = _refusals()
        if str(error) not in map(str, refusals.values()):  # some other import failed
            raise
        raise ConfigurationError(" ".join(_explained(refusals))) from None
    finally:
        if ignore in filters:
            filters.remove(ignore)


def driver_problems() -> list[str]:
    """List what PySpark refuses in this Python, each with the way out."""
    return _explained(_refusals())


def _refusals() -> dict[str, Exception]:
    from pyspark.sql.pandas import utils

    refusals = {}
    for library in ("pandas", "pyarrow"):
        try:
            getattr(utils, f"require_minimum_{library}_version")()
        except Exception as error:  # one built for another numpy raises a ValueError
            refusals[library] = error
    return refusals


def _explained(refusals: dict[str, Exception]) -> list[str]:
    return list(dict.fromkeys(_explain(library, error) for library, error in refusals.items()))


def _explain(library: str, refusal: Exception) -> str:
    from pyspark import __version__ as release

    if isinstance(refusal, ImportError) and "distutils" in str(refusal):
        return (
            f"PySpark {release} needs distutils, which Python has not had since 3.12. Run "
            "`pip install setuptools` on the driver, which provides it."
        )
    if not (least := re.search(r">= ?(\d+(?:\.\d+)*)", str(refusal))):
        return (
            f"PySpark {release} can't use the driver's {library} ({refusal}). Run "
            f"`pip install --upgrade {library}` there."
        )
    try:
        found = f"has {library} {importlib.import_module(library).__version__}"
    except (ImportError, AttributeError) as error:
        found = f"can't import it ({error})"
    return (
        f"PySpark {release} needs {library} {least[1]} or later on the driver, which {found}. "
        f"Run `pip install '{library}>={least[1]}'` there."
    )
