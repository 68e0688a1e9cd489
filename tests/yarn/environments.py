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
        for name in names:
            for file in importlib.metadata.files(name):
                if not {"..", "tests", "include"} & set(file.parts) and file.locate().exists():
                    archive.add(file.locate(), f"{_PACKAGES}/{file}")
        if with_sparktrain:
            archive.add(ROOT / "sparktrain", f"{_PACKAGES}/sparktrain")
    return path


def _needs(name):
    listed = map(Requirement, importlib.metadata.requires(name) or ())
    direct = {x.name for x in listed if not x.marker or x.marker.evaluate({"extra": ""})}
    direct.discard("pyspark")
    return direct.union(*map(_needs, direct))
