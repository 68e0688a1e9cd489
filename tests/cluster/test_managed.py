"""What managed platforms do: share a context between notebooks, and keep an older numpy."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn
from sparktrain.cli.doctor import examine
from sparktrain.ml import NeuralClassifier
from tests.cli.test_paths import ROWS, run_command, scored_rows, write_model, write_rows
from tests.cluster.sessions import HOME, own_session
from tests.cluster.standalone import Standalone
from tests.conftest import ROOT
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

SECOND_PROCESS = """
import sys
from py4j.java_gateway import GatewayParameters, JavaGateway, java_import
from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession
import sparktrain as st

port, token = sys.stdin.read().split()
parameters = GatewayParameters(port=int(port), auth_token=token, auto_convert=True)
gateway = JavaGateway(gateway_parameters=parameters)
for package in ("", ".api.java", ".api.python", ".sql", ".sql.api.python", ".sql.classic"):
    java_import(gateway.jvm, f"org.apache.spark{package}.*")
shared = gateway.jvm.org.apache.spark.SparkContext.getOrCreate()
conf = SparkConf(_jvm=gateway.jvm, _jconf=shared.getConf())
context = SparkContext(gateway=gateway, jsc=gateway.jvm.JavaSparkContext(shared), conf=conf)
print(st.run(SparkSession(context), lambda group: group.rank, workers=2))
"""
OWN_MACHINE = """
spark=$1 packages=$2 python=$3 checkout=$4 scratch=$5
shift 5
mount -t tmpfs none /mnt
mkdir /mnt/spark
mount --rbind "$spark" /mnt/spark
"$python" -m venv --without-pip /mnt/python
for path in "$packages"/numpy* "$packages"/pyarrow*; do
  there=$(echo /mnt/python/lib/*/site-packages)/$(basename "$path")
  mkdir "$there"
  mount --rbind "$path" "$there"
done
cd /mnt
mount -t tmpfs none "$checkout"
mount -t tmpfs none "$scratch"
exec "$@"
"""


def test_a_second_python_process_can_share_the_context():
    with own_session("local-cluster[1,2,1024]") as spark:  # local mode serves no files
        assert st.run(spark, lambda group: group.rank, workers=2) == [0, 1]
        gateway = spark.sparkContext._gateway.gateway_parameters
        printed = subprocess.check_output(
            [sys.executable, "-c", SECOND_PROCESS],
            input=f"{gateway.port} {gateway.auth_token}",
            text=True,
            timeout=120,
        )
        assert printed.splitlines()[-1] == "[0, 1]"


@pytest.fixture(scope="module")
def far_away(tmp_path_factory):
    """A session whose executor has Spark, numpy 1.26 and pyarrow, and none of our folders."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("needs mount namespaces")
    (oldest,) = Path(sys.prefix).glob("oldest/lib/*/site-packages")  # see the Makefile
    python = os.path.realpath(sys.executable)
    hidden = [ROOT, Path(tempfile.gettempdir())]
    wrapper = [*unshare, "sh", "-ec", OWN_MACHINE, "sh", HOME, oldest, python, *hidden]
    with contextlib.ExitStack() as stack:
        cluster = Standalone(
            stack, tmp_path_factory.mktemp("far"), workers=0, python="/mnt/python/bin/python"
        )
        cluster.start_worker(*wrapper, home=Path("/mnt/spark"), folder=Path("/mnt"))
        yield stack.enter_context(cluster.session())


def test_executors_with_numpy_1_and_no_folder_in_common(far_away, tmp_path, monkeypatch):
    spark, table, ours = far_away, classes(120), [str(ROOT / "README.md"), str(tmp_path)]

    def surroundings(group):
        import pyspark

        return np.__version__, pyspark.__file__, list(map(os.path.exists, ours)), np.arange(3)

    ((version, origin, seen, _),) = st.run(spark, surroundings, workers=1)
    assert (np.__version__[:2], version[:5], seen) == ("2.", "1.26.", [False, False])
    assert "/pyspark.zip/" in origin
    monkeypatch.chdir(tmp_path)
    report = examine(spark)
    assert (report["problems"], report["shared_folder"]) == ([], False)
    assert "executors have 1.26." in report["text"]

    df = frame(spark, table)
    ring, dist_belief = (
        trainer(mlp(nn.Dropout(0.2)), strategy=strategy, dtype="float64").fit(
            df, batch_size=40, validation=df, checkpoint=strategy.name, verbose=False
        )
        for strategy in (st.RingAllReduce(workers=2), st.DistBelief(workers=2, local_steps=1))
    )
    expected = ring.predict(table["features"])
    np.testing.assert_allclose(dist_belief.predict(table["features"]), expected, atol=1e-9)
    scored = [row.prediction for row in ring.transform(df).collect()]
    np.testing.assert_allclose(scored, expected, atol=1e-9)
    assert ring.evaluate(df)["loss"] == pytest.approx(ring.history[-1]["val_loss"])

    fitted = NeuralClassifier(featuresCols=["features"], hiddenLayers=[4], epochs=1).fit(df)
    predictions = [row.prediction for row in fitted.transform(df).collect()]
    assert predictions == fitted.predict({"features": table["features"]}).tolist()


def test_the_command_line_with_files_that_executors_do_not_see(far_away, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("model")
    for name in ("rows.parquet", "rows.csv"):
        write_rows(name)
    assert (
        run_command(f"evaluate model rows.parquet --master {far_away.sparkContext.master}")["rows"]
        == ROWS
    )
    run_command(f"predict model rows.parquet --out scored --master {far_away.sparkContext.master}")
    assert scored_rows(tmp_path / "scored") == ROWS

    far_away.range(ROWS).selectExpr("id / 2 AS x").createOrReplaceTempView("theirs")
    error = run_command("predict model theirs --out lost", status=2)["error"]
    assert re.match("--out lost is on this machine's disk, which the executor on .* not see", error)
    assert not (tmp_path / "lost").exists()
    monkeypatch.setattr("sparktrain.files.folders.MOST_DRIVER_BYTES", 0)
    for data in ("rows.parquet", "*.csv"):
        error = run_command(f"evaluate model {data}", status=2)["error"]
        assert error.startswith(f"{data} is on this machine's disk, which the executor on ")
