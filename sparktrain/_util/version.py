"""The version, and a digest of the source by which a task knows that it runs the driver's code."""

from __future__ import annotations

import functools
import hashlib
from importlib import resources
from typing import Any

__version__ = "0.2.0"


def sources() -> dict[str, tuple[bytes, str]]:
    """Each source file's text and location, by its path in the package."""
    found = {}
    folders: list[tuple[str, Any]] = [("sparktrain", resources.files("sparktrain"))]
    for prefix, folder in folders:
        for entry in folder.iterdir():
            if entry.name.endswith((".py", ".c", ".h", ".gz")):
                found[f"{prefix}/{entry.name}"] = entry.read_bytes(), str(entry)
            elif entry.is_dir() and entry.name != "__pycache__":
                folders.append((f"{prefix}/{entry.name}", entry))
    return dict(sorted(found.items()))


@functools.cache
def source_digest() -> str:
    return hashlib.sha256(b"\0".join(text for text, _ in sources().values())).hexdigest()[:16]
