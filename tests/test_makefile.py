import os
import shutil
import subprocess

import pytest

from tests.conftest import ROOT


def make(*arguments, **variables):
    outer = ("JAVA_HOME", "MAKEFLAGS", "MAKELEVEL", "MFLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in outer}
    return subprocess.run(
        [shutil.which("make"), *arguments],
        cwd=ROOT,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize("target", ["demo", "test", "test-cluster"])
@pytest.mark.parametrize("variable", ["PATH", "JAVA_HOME"])
def test_a_missing_java_is_one_line_before_anything_is_installed(tmp_path, target, variable):
    done = make(target, f"VENV={tmp_path}/venv", **{variable: str(tmp_path)})
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert "Spark needs Java 17" in line
    assert not list(tmp_path.iterdir())


def test_only_the_tests_install_torch(tmp_path):
    demo, test = (
        make("--dry-run", target, f"VENV={tmp_path}/venv", "JAVA=true").stdout
        for target in ("demo", "test")
    )
    assert "--editable '.[spark]'" in demo
    assert "torch==" not in demo
    assert test.index("torch==") < test.index("[test]")
