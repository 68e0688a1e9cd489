"""A library is loaded only if it was compiled from today's sources, for this machine."""

import os
import shutil
import subprocess
import sys

import pytest

from sparktrain.kernels.build import Target, library_name
from tests.conftest import ROOT

PROBE = "from sparktrain.kernels import library; print(library.obstacle())"


@pytest.fixture
def package(tmp_path):
    shutil.copytree(ROOT / "sparktrain", tmp_path / "sparktrain")
    return tmp_path / "sparktrain" / "kernels"


def python(package, *arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=package.parent.parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.slow
def test_a_library_of_other_sources_is_not_loaded(package):
    assert python(package, "-c", PROBE).stdout == "None\n"
    with (package / "c" / "common.h").open("a") as source:
        source.write("\n")
    assert "no kernels were compiled" in python(package, "-c", PROBE).stdout


def test_a_damaged_library_is_an_obstacle_and_no_error(package):
    (package / library_name(package, Target.here())).write_text("not a library")
    assert "can't load the kernels" in python(package, "-c", PROBE).stdout


@pytest.mark.slow
def test_a_compiler_that_fails_leaves_the_library_as_it_was(package):
    done = python(package, "-m", "sparktrain.kernels", CC="false")
    assert done.returncode == 1
    assert "Install a C compiler" in done.stderr
    assert python(package, "-c", PROBE).stdout == "None\n"
