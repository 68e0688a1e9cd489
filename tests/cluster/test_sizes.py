"""Real sizes on Spark's default heap of 1 GB, and a JVM that dies."""

import os
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest
from pyspark.sql import functions

import sparktrain as st
from benchmarks.harness import worker_memory
from sparktrain import nn, optim, triggers
from sparktrain.ml import NeuralClassifier
from tests.cluster.sessions import own_session
from tests.conftest import ROOT
from tests.problems import classes
from tests.runtime.fits import frame, trainer

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def session():
    settings = {"spark.sql.shuffle.partitions": "4"}
    # These jobs are long enough to repay the JVM's optimizing compiler.
    optimizing = mock.patch.dict(os.environ, SPARK_SUBMIT_OPTS="")
    with optimizing, own_session("local[4]", settings) as spark:
        assert spark._jvm.Runtime.getRuntime().maxMemory() <= 2**30
        spark.conf.set("spark.sparktrain.memory", "256m")
        yield spark


def rows_of(spark, rows, width):
    """The sign of a row's values tells its label."""
    values = f"array_repeat(float((id % 2 - 0.5) * (1 + id / {rows}) / sqrt({width})), {width})"
    return spark.range(rows, numPartitions=4).selectExpr(f"{values} AS features", "id % 2 AS label")


def fit(df, width, strategy, **options):
    fitting = trainer(nn.Linear(width, 2), strategy=strategy, optimizer=optim.SGD(1.0))
    return fitting.fit(df, verbose=False, **options)


def test_shards_of_600_mebibytes_train_near_a_budget_of_256(session, store):
    with worker_memory() as peak:
        model = fit(rows_of(session, 400_000, 784), 784, st.RingAllReduce(workers=2))
    assert model.history[0]["rows"] == 400_000
    assert model.history[0]["accuracy"] > 0.99
    assert 50 < peak["resident"] < 400


def test_rows_of_600_kilobytes_are_trained_on_and_scored(session, monkeypatch):
    """This is their longest way: as on a cluster, and on from the shards into blocks."""
    monkeypatch.setattr("sparktrain.runtime.base.Platform.shares_disk", False)
    df = rows_of(session, 2000, 150_528)
    with worker_memory() as peak:
        model = fit(df, 150_528, st.DistBelief(workers=4), batch_size=32)
        assert model.evaluate(df)["accuracy"] == 1
        right = model.transform(df).where("(prediction[1] > prediction[0]) = (label = 1)")
        assert right.count() == model.history[0]["rows"] == 2000
    assert 50 < peak["resident"] < 600


def test_an_estimator_passes_over_a_gigabyte_of_text(session):
    text = "repeat(md5(string(id)), 1600) AS text"
    df = session.range(20_000, numPartitions=4).selectExpr(
        text, "id % 10 AS x", "id % 10 > 4 AS label"
    )
    fitted = NeuralClassifier(featuresCols=["text", "x"], epochs=3).fit(df)
    assert fitted.transform(df).where("prediction = label AND length(text) > 0").count() == 20_000


def test_transform_with_ten_thousand_classes(session):
    df = rows_of(session, 10_000, 4).coalesce(1)
    model = trainer(nn.Linear(4, 10_000), workers=1).fit(df.limit(9), verbose=False)
    with worker_memory() as peak:
        total = model.transform(df).agg(functions.sum(functions.size("prediction"))).first()[0]
        assert np.isfinite(model.evaluate(df)["loss"])
    assert total == 10_000 * 10_000
    assert 50 < peak["resident"] < 400


def test_the_peak_is_that_of_the_python_workers_alone(session):
    def hold(batches):
        held = np.ones(500 * 2**20, np.uint8)
        time.sleep(1)
        del held
        yield from batches

    # It fills its buffer, and then waits for someone to read its output.
    command = "dd if=/dev/zero bs=1200M count=1 iflag=fullblock"
    other = session._jvm.Runtime.getRuntime().exec(command)
    try:
        assert other.getInputStream().read() == 0
        assert psutil.Process(other.pid()).memory_info().rss > 1200 * 2**20
        with worker_memory() as peak:
            session.range(1, numPartitions=1).mapInArrow(hold, "id long").collect()
    finally:
        other.destroy()
    assert 500 < peak["resident"] < 1200


def test_500_megabytes_come_home_past_a_heap_of_one_gigabyte(session, request):
    network = nn.Sequential(nn.Linear(5, 11_200), nn.Linear(11_200, 11_200), nn.Linear(11_200, 3))
    fitting, df = trainer(network, optimizer=optim.SGD(1e-4)), frame(session, classes(8))
    model = fitting.fit(df, until=triggers.MaxSteps(2), verbose=False)
    assert model.weights["1.weight"].nbytes > 500e6
    assert model.history[1]["loss"] < model.history[0]["loss"]
    assert np.isfinite(model.predict(np.ones((1, 5)))).all()
    session.conf.set("spark.sparktrain.driverLink", "false")
    request.addfinalizer(lambda: session.conf.unset("spark.sparktrain.driverLink"))
    unlinked = fitting.fit(df, until=triggers.MaxSteps(2), verbose=False)
    assert np.array_equal(unlinked.weights["1.weight"], model.weights["1.weight"])


def run(*command):
    return subprocess.run(
        [sys.executable, *command],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )


LARGE_NETWORK = """
import re, sys
import sparktrain as st
from sparktrain import nn, optim
from pyspark.sql import SparkSession

settings = dict(one.split("=") for one in sys.argv[1:])
builder = SparkSession.builder.master("local[2]").config(map=settings)
df = builder.getOrCreate().range(32).selectExpr("array(id / 32) AS features", "id % 2 AS label")
network = nn.Sequential(nn.Linear(1, 5000), nn.Linear(5000, 5000), nn.Linear(5000, 2))
options = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam(1e-5)}
try:
    st.Trainer(network, strategy=st.DistBelief(workers=2), **options).fit(df)
except st.ConfigurationError as error:
    print(*re.findall(r"spark[.\\w]+=\\d+g", str(error)))
    assert "RingAllReduce" in str(error) and "bfloat16" not in str(error), error
    st.Trainer(network, strategy=st.RingAllReduce(workers=2), **options).fit(df)
"""


def test_dist_belief_names_ways_that_train_25_million_weights():
    refused = run("-c", LARGE_NETWORK)
    assert (refused.returncode, refused.stdout.split()) == (0, ["spark.driver.memory=6g"]), (
        refused.stderr
    )
    trained = run("-c", LARGE_NETWORK, *refused.stdout.split())
    assert (trained.returncode, trained.stdout) == (0, ""), trained.stderr


DYING = """
import os, signal, sys
import sparktrain as st
from sparktrain import nn, optim
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[2]").getOrCreate()
spark.conf.set("spark.sparktrain.snapshotInterval", "1ms")
jvm = spark._jvm.java.lang.ProcessHandle.current().pid()
df = spark.range(64).selectExpr("array(id / 64) AS features", "id % 2 AS label")
if sys.argv[1] == "a huge row":
    df = df.where("length(repeat(string(id % 2), 900000000)) > id")
options = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.SGD(0.1)}
trainer = st.Trainer(nn.Linear(1, 2), strategy=st.RingAllReduce(workers=2), **options)
def kill(entry):
    if entry["epoch"] == 5:
        os.kill(jvm, signal.SIGKILL)
try:
    trainer.fit(df, epochs=10**7, callbacks=[kill], verbose=False)
except st.ClusterError as error:
    print(error, "Kept." if error.model else "")
"""


@pytest.mark.parametrize("cause", ["ring", "a huge row"])
def test_a_jvm_that_dies_is_told_of(cause):
    ended = run("-c", DYING, cause)
    assert ended.stdout.startswith("Spark's JVM died"), ended.stderr[-3000:]
    assert ("Kept." in ended.stdout) == (cause != "a huge row")
