"""Which files a path means, and in which format."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from sparktrain.errors import DataError
from sparktrain.storage.locations import local_path

MOST_DRIVER_BYTES = 32 * 2**20
_COMPRESSED, _INFLATION = (".gz", ".bz2", ".zst", ".parquet", ".pq"), 8
_ONLY_FOR_SPARK = ".deflate", ".lz4", ".snappy"  # Hadoop frames these in its own way
_FORMATS = {
    "csv": [".csv"],
    "tsv": [".tsv"],
    "parquet": [".parquet", ".pq"],
    "jsonl": [".json", ".jsonl", ".ndjson"],
    "libsvm": [".libsvm", ".svm"],
}
_OTHER_FORMATS = {
    "a spreadsheet": [".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"],
    "an archive": [".zip", ".7z", ".rar", ".tar", ".tgz", ".xz"],
    "an ORC file": [".orc"],
    "an Avro file": [".avro"],
    "an Arrow file": [".arrow", ".feather"],
    "a database": [".db", ".sqlite", ".duckdb"],
    "a file of SPSS, Stata or SAS": [".sav", ".dta", ".sas7bdat"],
    "a pickle": [".pkl", ".pickle"],
    "an HDF5 file": [".h5", ".hdf5"],
    "XML or HTML": [".xml", ".html"],
}
# The folder of such a table also holds rows that were deleted. Only its log says which.
LOGS = "{_delta_log/*,.hoodie/hoodie.properties,metadata/*.metadata.json}"  # for Hadoop
_LOGS = {"Delta": "/_delta_log/", "Hudi": r"/\.hoodie/", "Iceberg": r"/metadata/.*\.metadata\.json"}


def format_of(path: object) -> str | None:
    """The format that a name shows, if any."""
    suffixes = reversed(PurePosixPath(str(path).lower()).suffixes)
    return next((name for x in suffixes for name, own in _FORMATS.items() if x in own), None)


def format_of_files(data: str, files: Sequence[object], otherwise: str = "csv") -> str:
    """The format that the names show of a file, or of a folder and its files."""
    for file in files:
        suffixes = PurePosixPath(str(file).lower()).suffixes[-2:]
        for name, own in _OTHER_FORMATS.items():
            if set(suffixes) & set(own) and (suffixes[-1] in own or not format_of(file)):
                raise DataError(
                    f"{file} is {name}, which can't be read. Save the table as CSV or Parquet."
                )
    return next(filter(None, map(format_of, [data, *files])), otherwise)


def refuse_logged_table(data: str, files: Iterable[object]) -> None:
    for file in map(str, files):
        for name, pattern in _LOGS.items():
            if re.search(pattern, file):
                raise DataError(
                    f"{data} is a table in the {name} format, whose files also hold rows that are "
                    "no longer in it. Give its name in Spark's catalog, or write it as Parquet."
                )


def files_in(path: Path) -> list[Path]:
    """A folder's files, also in subfolders, without such as _SUCCESS. Or the file itself."""

    def is_data(file: Path) -> bool:
        *folders, name = file.relative_to(path).parts
        is_aside = name.startswith(".") or (name.startswith("_") and not format_of(name))
        return not (is_aside or any(x[0] == "." or (x[0] == "_" and "=" not in x) for x in folders))

    if not path.is_dir():
        return [path]
    found = sorted(
        Path(x, name) for x, _, names in os.walk(path, followlinks=True) for name in names
    )
    above = (log for x in path.parents for log in x.glob("_delta_log/*"))  # it may be a partition
    refuse_logged_table(str(path), [*found, *above])
    return list(filter(is_data, found))


def without_subfolders(path: Path, files: list[Path], locations: Iterable[str]) -> list[Path]:
    """Leave out the `files` of those `locations` that lie inside `path`."""
    resolved = (Path(local).resolve() for local in map(local_path, locations) if local)
    inside = {folder for folder in resolved if path.resolve() in folder.parents}
    return [x for x in files if inside.isdisjoint(x.resolve().parents)] if inside else files


def partition_values(file: str, data: str) -> dict[str, str | None]:
    """The columns that a file has from the names of its folders below `data`, as in year=2024."""
    above = Path(local_path(data) or data).absolute().parts
    pairs = (x.split("=", 1) for x in PurePosixPath(file).parts[:-1] if "=" in x and x not in above)
    return {unquote(x): None if y == "__HIVE_DEFAULT_PARTITION__" else unquote(y) for x, y in pairs}


def suit_driver(files: list[Path]) -> bool:
    sizes = (x.stat().st_size * (_INFLATION if x.suffix in _COMPRESSED else 1) for x in files)
    return sum(sizes) <= MOST_DRIVER_BYTES and not any(x.suffix in _ONLY_FOR_SPARK for x in files)


def suit_hadoop(path: Path, files: list[Path]) -> bool:
    """Whether it would neither pass over one of these names, nor take one for a URI."""
    return not any(x.name[0] in "._" or ":" in x.name for x in files) and ":" not in path.name


def link_files(path: Path, files: list[Path], resources: contextlib.ExitStack) -> Path:
    """Make a temporary folder like `path` that has only these files, under plain names."""
    links = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="sparktrain-")))
    for at, file in enumerate(files):
        folder = links / file.relative_to(path).parent
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{at:05}-{file.name.replace(':', '-')}").symlink_to(file)
    return links
