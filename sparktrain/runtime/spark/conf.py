"""The settings that are in force for a session, and the `Platform` that they make."""

from __future__ import annotations

import re
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sparktrain.runtime.base import Platform
from sparktrain.runtime.settings import PREFIX, Settings, is_on
from sparktrain.runtime.spark.connect import runs_python_on_server
from sparktrain.storage.systems.sessions import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SESSION_PREFIXES = "spark.sql.", PREFIX
RECOVERY_MODE = "spark.kubernetes.allocation.recoveryMode.enabled"

# No other setting of a context changes, and reading them takes hundreds of calls to the JVM.
_context_confs: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def conf_in_force(spark: SparkSession) -> dict[str, str]:
    """Take Spark's core settings from the context, since its scheduler ignores the session's."""
    if is_connect(spark):  # which has no context, and refuses to change them
        return _session_conf(spark)
    context = spark.sparkContext
    if context not in _context_confs:
        _context_confs[context] = dict(context.getConf().getAll())
    of_context, of_session = _context_confs[context].items(), _session_conf(spark).items()
    core = {name: value for name, value in of_context if not name.startswith(_SESSION_PREFIXES)}
    return core | {name: value for name, value in of_session if name.startswith(_SESSION_PREFIXES)}


def find_platform(spark: SparkSession, conf: Mapping[str, str], settings: Settings) -> Platform:
    is_classic = not is_connect(spark)
    is_local = is_local_master(conf.get("spark.master", ""))
    is_dynamic = is_on(conf, "spark.dynamicAllocation.enabled") and not is_local
    encrypts_disks = is_on(conf, "spark.io.encryption.enabled")
    has_relay = not is_classic and runs_python_on_server(spark)
    return Platform(
        is_spark=True,
        is_local=is_local,
        can_grow=not is_local,
        allocates_dynamically=is_dynamic,
        can_link=settings.driver_link and (is_classic or has_relay),
        has_relay=has_relay,
        has_broadcasts=is_classic,
        shares_disk=is_local and is_classic and not encrypts_disks,
        encrypts_disks=encrypts_disks,
        least_rows_per_worker=1000,
    )


def is_local_master(master: str) -> bool:
    """Whether tasks run in the driver's own JVM, which those of local-cluster don't."""
    return bool(re.fullmatch(r"local(\[.*\])?", master))


def is_recovering(spark: SparkSession, conf: Mapping[str, str]) -> bool:
    """Whether Kubernetes' back end is in its recovery mode, which it may enter at any time."""
    if not conf.get("spark.master", "").startswith("k8s:"):
        return False
    live: Any = conf if is_connect(spark) else spark.sparkContext._conf
    return is_on(live, RECOVERY_MODE)


def _session_conf(spark: SparkSession) -> dict[str, str]:
    if everything := getattr(spark.conf, "getAll", None):  # new in Spark 4
        return dict(everything)
    # SET hides each value that has "url" or the like in it, as a host's name may.
    listed = dict(map(tuple, spark.sql("SET").collect()))
    hidden = (name for name, value in listed.items() if "(redacted)" in value)
    return listed | {name: str(spark.conf.get(name)) for name in hidden}
