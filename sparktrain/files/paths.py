"""Which files a path means, in which format, and how Spark must be told of them."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from sparktrain.storage.locations import local_path

MOST_DRIVER_BYTES = 32 * 2**20
_COMPRESSED, _INFLATION = (".gz", ".bz2", ".zst"), 8
_ONLY_FOR_SPARK = ".deflate", ".lz4", ".snappy"  # Hadoop frames these in its own way
_SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
}


def format_of(path: str) -> str | None:
    suffixes = PurePosixPath(path.lower()).suffixes
    return next((_SUFFIXES[one] for one in reversed(suffixes) if one in _SUFFIXES), None)


def format_of_parts(parts: Iterable[object]) -> str:
    return next(filter(None, map(format_of, map(str, parts))), "csv")


def on_this_machine(location: str) -> Path | None:
    """None for a pattern, for a catalog table, and for what lies on another file system."""
    local = local_path(location)
    return Path(local).absolute() if local and Path(local).exists() else None


def files_in(path: Path) -> list[Path]:
    """A folder's files, also in subfolders, without such as _SUCCESS. Or the file itself."""

    def is_data(file: Path) -> bool:
        *folders, name = file.relative_to(path).parts
        is_aside = name.startswith(".") or (name.startswith("_") and not format_of(name))
        return file.is_file() and not is_aside and not any(x[0] in "._" for x in folders)

    return sorted(filter(is_data, path.rglob("*"))) if path.is_dir() else [path]


def suits_driver(path: Path, files: list[Path]) -> bool:
    """Spark gives the names of subfolders a meaning, so it reads a folder that has any."""
    if any(path not in (file, file.parent) or file.suffix in _ONLY_FOR_SPARK for file in files):
        return False
    sizes = (x.stat().st_size * (_INFLATION if x.suffix in _COMPRESSED else 1) for x in files)
    return sum(sizes) <= MOST_DRIVER_BYTES


def reachable(path: Path, files: list[Path], resources: contextlib.ExitStack) -> Path:
    """`path`, or links to its files if Hadoop would pass over a name or take it for a URI."""
    own = [x for x in files if path in (x, x.parent)]
    if not any(x.name[0] in "._" or ":" in x.name for x in own) and ":" not in path.name:
        return path
    links = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="sparktrain-")))
    for at, part in enumerate(sorted({*own, *(x for x in path.glob("*=*") if x.is_dir())})):
        name = part.name if part.is_dir() else f"{at:05}-{part.name.replace(':', '-')}"
        (links / name).symlink_to(part)
    return links
