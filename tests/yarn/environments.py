"""Python environments for containers, packed as docs/yarn.md says, from what is installed here."""

import importlib.metadata
import sys
import tarfile
import venv

from packaging.requirements import Requirement

from tests.conftest import ROOT

_PACKAGES = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"


def pack(folder, *, with_sparktrain):
    """Return the archive of a new virtual environment. Spark brings PySpark to a container."""
    venv.create(folder / "environment", symlinks=True)
    names = {"numpy", "pyarrow"} | (_needs("sparktrain") if with_sparktrain else set())
    path = folder / "environment.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=0) as archive:
        archive.add(folder / "environment", ".")
        files = {x: x.locate() for name in names for x in importlib.metadata.files(name)}
        if with_sparktrain:
            files |= {x.relative_to(ROOT): x for x in (ROOT / "sparktrain").rglob("*")}
        for name, file in files.items():
            if _is_imported(name) and file.is_file():
                archive.add(file, f"{_PACKAGES}/{name}")
    return path


def _is_imported(file):
    """Without its native library, YARN starts a process for each file that it unpacks."""
    is_code = file.suffix == ".py" or file.parts[0] == "sparktrain"
    is_unused = {"..", "__pycache__", "f2py", "tests"} & set(file.parts)
    return (is_code or ".so" in file.suffixes or file.name == "METADATA") and not is_unused


def _needs(name):
    listed = map(Requirement, importlib.metadata.requires(name) or ())
    direct = {x.name for x in listed if not x.marker or x.marker.evaluate({"extra": ""})}
    direct -= {"pyspark", "typer"}  # the second is for the command line
    return direct.union(*map(_needs, direct))
