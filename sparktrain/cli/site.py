"""Whether Spark's settings point beyond this machine, as far as that shows before it starts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sparktrain.runtime.spark.installation import spark_home

_VARIABLES = "PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "HADOOP_CONF_DIR", "YARN_CONF_DIR"
_FILES = "spark-defaults.conf", "spark-env.sh", "core-site.xml"
_A_CLUSTER = re.compile(
    r"""(?m)^[^#\n]*(?:(?:spark\.|--)master[\s=:"']+(?![\s=:"']|local)|(?:spark\.|--)remote\b"""
    r"|fs\.defaultFS|(?:HADOOP|YARN)_CONF_DIR=)"
)


def is_elsewhere(settings: Mapping[str, str]) -> bool:
    """Whether a path with no scheme may mean another file system than this machine's."""
    ours = (f"{name} {value}" for name, value in settings.items())
    texts = *ours, os.environ.get("PYSPARK_SUBMIT_ARGS", ""), *_site_files()
    return any(map(os.environ.get, _VARIABLES)) or any(map(_A_CLUSTER.search, texts))


def _site_files() -> Iterator[str]:
    """Only Spark's own scripts read these, so the environment shows nothing of them."""
    folder = os.environ.get("SPARK_CONF_DIR") or ((home := spark_home()) and home / "conf")
    for name in _FILES if folder else ():
        with contextlib.suppress(OSError):  # most sites have only some of them
            yield Path(str(folder), name).read_text(errors="replace")
