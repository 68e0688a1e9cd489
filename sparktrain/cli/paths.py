"""Which file system a command's paths are on, where Spark's default is not this machine's disk."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparktrain.cli.job import JobConfig
from sparktrain.files.options import say
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import has_scheme, local_path
from sparktrain.storage.spark_defaults import require_lasting, resolve


def pin_to_disk(job: JobConfig) -> JobConfig:
    """Give file:// to the paths that mean this machine's disk. `files.source` sees to the data."""
    pinned: dict[str, Any] = {}
    for name in ("model", "initial", "out", "checkpoint"):
        path, is_input = getattr(job, name), name in ("model", "initial")
        if not path or has_scheme(path) or not has_scheme(resolve(path).location):
            continue
        if name in job.beside_job and not is_input:
            require_lasting(path)
        if name in job.beside_job or (is_input and _is_only_here(path)):
            pinned[name] = f"file://{os.path.abspath(path)}"
    return replace(job, **pinned)


def holds(outer: str, inner: str) -> bool:
    """Whether `inner` is `outer`, or lies in it."""
    return _comparable(inner).is_relative_to(_comparable(outer))


def _comparable(location: str) -> Path:
    local = local_path(location := resolve(location).location)
    return Path(location) if local is None else Path(local).resolve()


def _is_only_here(model: str) -> bool:
    """The default file system comes first, since that is where `train --out` puts a model."""
    if not os.path.isdir(model):
        return False
    if Folder(model).is_free():
        return True
    here = f"file://{os.path.abspath(model)}"
    say(f"Reading the model at {resolve(model).location}. For this machine's, write {here}.")
    return False
