"""Installed outside the checkout, the README's example runs. So does the demo."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.cluster.sessions import HOME
from tests.conftest import QUICK_JVM, ROOT
from tests.test_docs import examples

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]
BIN = Path(sys.executable).parent
LAUNCHERS = {
    "python": [sys.executable],
    "spark-submit": [BIN / "spark-submit", "--properties-file", ROOT / "conf" / "local.properties"],
}


def run(*command, cwd, **variables):
    """As from a shell in which the environment is active, and the tests' own settings are not."""
    ours = ("PYTHONPATH", "PYSPARK_PYTHON")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


ON_EXECUTORS = f"""
from pyspark.sql import SparkSession
import sparktrain as st
from sparktrain import nn, optim

class Tells(nn.Identity):
    def forward(self, x):
        from sparktrain.kernels import library
        self.seen.value[:] = bool(library.active()), ".zip" in library.__file__
        return super().forward(x)

tells = Tells()
tells.seen = nn.Buffer([0.0, 0.0], aggregation="MEAN")
spark.stop()
builder = SparkSession.builder.config("spark.executor.extraJavaOptions", "{QUICK_JVM}")
spark = builder.master("local-cluster[2,1,1024]").getOrCreate()
rows = spark.range(64).selectExpr("array(id / 64) AS features", "id / 32 AS label")
network = nn.Sequential(nn.Linear(1, 1), tells)
ring = st.RingAllReduce(workers=2)
model = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD(), strategy=ring).fit(rows)
print("compiled, and from the driver:", *model.weights["1.seen"].round(3))
"""


def as_wheel(source, **variables):
    """On what looks like a machine with no C compiler."""
    build = sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", "."
    run(*build, cwd=source, **{"PATH": str(BIN), "CC": ""} | variables)
    (wheel,) = (source / "dist").glob("sparktrain-*-py3-none-any.whl")
    return wheel


def as_git_url(source):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "commit", "--no-gpg-sign", "--message=Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture
def source(tmp_path_factory):
    """A copy of the working tree, with nothing compiled."""
    source = tmp_path_factory.mktemp("source")
    compiled = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "sparktrain", source / "sparktrain", ignore=compiled)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.fixture
def site(request, source, tmp_path_factory):
    """A folder with sparktrain installed from `source`, which is then deleted."""
    site = tmp_path_factory.mktemp("site")
    install = sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}"
    run(*install, request.param(source), cwd=site)
    shutil.rmtree(source)
    return site


@pytest.mark.parametrize(
    ("site", "launcher"),
    # Without a C compiler, Zig builds the kernels for each kind of executor, which takes long.
    [pytest.param(as_wheel, "spark-submit", marks=pytest.mark.soak), (as_git_url, "python")],
    indirect=["site"],
)
def test_the_readmes_example(site, launcher, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("".join(examples(ROOT / "README.md")) + "print(st.__file__)\n" + ON_EXECUTORS)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = {"PYTHONPATH": str(site), "SPARK_HOME": str(HOME)}
    printed = run(*LAUNCHERS[launcher], script, cwd=tmp_path, **variables).stdout
    assert "compiled, and from the driver: 1.0 1.0" in printed
    assert str(site / "sparktrain" / "__init__.py") in printed
    assert float(re.search(r"^accuracy (\S+)", printed, re.MULTILINE)[1]) > 0.95
    assert "['Gentoo']" in printed
    assert "[1 0]" in printed
    assert (site / "sparktrain" / "py.typed").exists()
    if launcher == "spark-submit":  # Zig built that wheel, for any executor
        assert list(site.glob("sparktrain/kernels/kernels.linux-aarch64-*.so"))


def test_a_wheel_is_built_even_if_the_compiler_fails(source):
    names = zipfile.ZipFile(as_wheel(source, CC="false")).namelist()
    assert "sparktrain/kernels/c/library.c" in names
    assert not [name for name in names if name.endswith(".so")]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_demo_learns_the_digits(tmp_path, launcher):
    command = [
        *LAUNCHERS[launcher],
        run(BIN / "sparktrain", "submit-file", cwd=tmp_path).stdout.strip(),
    ]
    command = [BIN / "sparktrain"] if launcher == "python" else command
    job = "train", "--config", ROOT / "conf/digits.toml", "--out", "model"
    done = run(*command, *job, cwd=tmp_path)
    assert float(re.search(r"Held-out accuracy (\S+)", done.stdout)[1]) > 0.95
    assert "epoch 1 " in done.stdout + done.stderr
    if launcher == "python":
        lines = done.stderr.splitlines()
        assert [line for line in lines if not line.startswith(("epoch ", "sparktrain: "))] == []
        screen = lines + done.stdout.splitlines()
        assert len(screen) <= 24
