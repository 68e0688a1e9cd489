"""The `spark.sparktrain.*` settings, read at each fit."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparktrain.collective.rendezvous.join import LinkSettings
from sparktrain.errors import ConfigurationError

PREFIX = "spark.sparktrain."
_SPARK_ENCRYPTION = (
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A session's `spark.sparktrain.*` settings."""

    links: LinkSettings
    encryption: bool
    driver_link: bool
    max_restarts: int
    slot_timeout: float
    queue_timeout: float
    snapshot_interval: float
    memory: int
    kernels: bool
    trust: bool

    @classmethod
    def read(cls, conf: Mapping[str, str]) -> Settings:
        known = []

        def setting(name: str, parse: Callable[[str], Any], default: Any) -> Any:
            known.append(name)
            if (text := conf.get(PREFIX + name)) is None:
                return default
            try:
                return parse(text.strip())
            except ValueError as error:
                raise ConfigurationError(f"{PREFIX}{name} must be {error}, not {text!r}.") from None

        settings = cls(
            links=LinkSettings(
                timeout=setting("timeout", _seconds, 300.0),
                shared_memory=setting("sharedMemory", _boolean, True),
                ports=setting("portRange", _ports, None),
                interface=setting("interface", str, None),
            ),
            encryption=setting(
                "encryption", _boolean, any(is_on(conf, x) for x in _SPARK_ENCRYPTION)
            ),
            driver_link=setting("driverLink", _boolean, True),
            max_restarts=setting("maxRestarts", _count, 3),
            slot_timeout=setting("slotTimeout", _seconds, 60.0),
            queue_timeout=setting("queueTimeout", _seconds, 3600.0),
            snapshot_interval=setting("snapshotInterval", _seconds, 3.0),
            memory=setting("memory", _budget, 2**30),
            kernels=setting("kernels", _boolean, True),
            trust=setting("trust", _boolean, False),
        )
        for key in conf:
            if key.startswith(PREFIX) and (name := key.removeprefix(PREFIX)) not in known:
                nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
                raise ConfigurationError(f"{key} is not a setting. Did you mean {PREFIX}{nearest}?")
        return settings


def is_on(conf: Mapping[str, str], key: str) -> bool:
    return conf.get(key, "").strip().lower() == "true"


def parse_bytes(text: str, unit: int = 1) -> int:
    """Parse a size as Spark writes it. A bare number is in `unit`s."""
    if not (match := re.fullmatch(r"(\d+)\s*([kmgtp]?)(b?)", text.strip().lower())):
        raise ValueError("a size such as 512m or 2g")
    scale = 1024 ** (" kmgtp".index(match[2] or " ")) if match[2] or match[3] else unit
    return int(int(match[1]) * scale)


def _budget(text: str) -> int:
    if (size := parse_bytes(text, 2**20)) < 2**20:
        raise ValueError("at least 1m")
    return size


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a whole number from 0 up")
    return int(text)


def _seconds(text: str) -> float:
    units = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.lower())
    if not match or match[2] not in units or not float(match[1]):
        raise ValueError("a time above zero, such as 90s or 5min")
    return float(match[1]) * units[match[2]]


def _ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)\s*[-:]\s*(\d+)", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError("a range of ports such as 40000-40100")
    return int(match[1]), int(match[2])
