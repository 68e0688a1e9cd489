"""Installed outside the checkout, with or without a Spark, and running the README and the demo."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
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


def run(*command, cwd, status=0, **variables):
    """As from a shell in which the environment is active, and the tests' own settings are not."""
    ours = ("PYTHONPATH", "PYSPARK_PYTHON", "SPARK_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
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


def copy_source(source):
    """Copy the working tree, with nothing compiled."""
    compiled = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "sparktrain", source / "sparktrain", ignore=compiled)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.fixture
def site(request, tmp_path_factory):
    """A folder with sparktrain installed from a source that is then deleted."""
    source, site = copy_source(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return as_wheel(copy_source(tmp_path_factory.mktemp("source")), CC="false")


def test_a_wheel_is_built_even_if_the_compiler_fails(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "sparktrain/kernels/c/library.c" in names
    assert not [name for name in names if name.endswith(".so")]


def install_beside(wheel, folder, *others):
    """Install with no index, where pip knows our libraries and `others`, but not pyspark."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    installed = Path(sysconfig.get_path("platlib")).iterdir()
    for path in [*others, *(x for x in installed if not re.search("spark|py4j", x.name))]:
        if path.name != "__pycache__":
            (packages / path.name).symlink_to(path)
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--no-index", "--no-compile", wheel, cwd=folder)
    return python.parent


@pytest.fixture(scope="module")
def without_spark(wheel, tmp_path_factory):
    """The programs of an environment that has no PySpark."""
    return install_beside(wheel, tmp_path_factory.mktemp("no-spark"))


WITHOUT_SPARK = """
import pandas as pd
import sparktrain as st
from sparktrain import nn, optim

rows = pd.DataFrame({"x": [0.0, 1.0] * 20, "y": [1.0, 3.0] * 20})
trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.3))
trainer.fit(rows, features=["x"], label="y", epochs=60, verbose=False).save("model")
print(st.load("model").predict([[2.0]]).round(1).item())
for line in ("from sparktrain.ml import NeuralClassifier", "st.WeightAccumulator"):
    try:
        exec(line)
    except st.ConfigurationError as error:
        print(isinstance(error, ImportError), error)
"""


def test_without_pyspark_a_trainer_fits_pandas_and_the_rest_says_what_to_do(
    without_spark, tmp_path
):
    options = {"cwd": tmp_path, "PATH": str(without_spark)}
    first, *errors = run("python", "-c", WITHOUT_SPARK, **options).stdout.splitlines()
    assert (first, [error.split()[0] for error in errors]) == ("5.0", ["True", "True"])
    for words in ("doctor", "evaluate model hdfs:///rows.csv"):
        errors += run("sparktrain", *words.split(), status=2, **options).stderr.splitlines()
    assert len(errors) == 4
    for error in errors:
        assert re.search("needs PySpark.* `pip install pyspark`.* SPARK_HOME", error)


def test_beside_the_client_for_connect_it_asks_for_a_server(wheel, tmp_path):
    client = Path(sys.prefix, "client").glob("pyspark*")  # see the Makefile
    programs = install_beside(wheel, tmp_path / "environment", *client)
    (line,) = run(programs / "sparktrain", "doctor", cwd=tmp_path, status=2).stderr.splitlines()
    assert "only a client for Spark Connect" in line


@pytest.mark.parametrize(
    "master", ["local[2]", pytest.param("local-cluster[1,2,1024]", marks=pytest.mark.soak)]
)
def test_doctor_finds_a_spark_that_pip_does_not_know_and_follows_its_site(
    without_spark, tmp_path, master
):
    # Spark is to wait for its executor, or doctor might say that it does.
    waits = "spark.cores.max 2\nspark.scheduler.minRegisteredResourcesRatio 1\n"
    (tmp_path / "spark-defaults.conf").write_text(f"spark.master {master}\n{waits}")
    (python := tmp_path / "of-the-site").write_text(
        f'#!/bin/sh\ntouch "$0.ran"\nexec {without_spark}/python "$@"\n'
    )
    python.chmod(0o755)
    (tmp_path / "spark-env.sh").write_text(
        f"export PYSPARK_PYTHON={python} SPARK_SCALA_VERSION=2.13\n"
    )
    site = {"SPARK_HOME": str(HOME), "SPARK_CONF_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    words = without_spark / "sparktrain", "doctor", "--json"
    done = run(*words, cwd=tmp_path, PATH=f"{without_spark}:{os.environ['PATH']}", **site)
    report = json.loads(done.stdout)
    assert (done.stderr, report["slots"], report["problems"]) == ("", 2, [])
    assert (report["notes"], report["shared_folder"]) == ([], True)
    assert "RingAllReduce" in report["strategy"]
    assert report["bytes_per_second"] > 0
    assert "numpy" in report["executors"][0]
    assert (tmp_path / "of-the-site.ran").exists() == (master != "local[2]")
    (line,) = run(*words, cwd=tmp_path, status=1, JAVA_HOME="/nowhere", **site).stderr.splitlines()
    assert "Java 17" in line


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
