"""A fit that can't go on stops, names the first cause, and leaves Spark usable."""

import os
import signal
import uuid

import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PythonException
from pyspark.sql import functions as F
from pyspark.sql.functions import udf

import sparktrain as st
from sparktrain import triggers
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.spark.end_reasons import translate
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.problems import bits, classes, mlp
from tests.runtime.fits import Recorder, frame, trainer
from tests.spies import Identity, Poisons, Raises, Sleeps


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(200))


def assert_every_slot_works(spark):
    assert st.run(spark, lambda group: group.rank, workers=4) == [0, 1, 2, 3]


def test_a_gradient_that_is_not_finite_stops_the_fit_and_keeps_the_last_good_model(train, strategy):
    two = strategy(workers=2)
    with pytest.raises(st.DivergenceError, match="gradient was not finite at step 3") as caught:
        trainer(mlp(Poisons(rank=1, step=3)), strategy=two).fit(train, batch_size=20, verbose=False)
    two_steps = trainer(mlp(Identity()), strategy=two).fit(
        train, batch_size=20, until=triggers.MaxSteps(2), verbose=False
    )
    assert bits(caught.value.model.weights) == bits(two_steps.weights)


def test_more_workers_than_slots(train):
    with pytest.raises(st.ConfigurationError, match=r"needs 8 task slots at once, .* has 4"):
        trainer(workers=8).fit(train)


@pytest.mark.parametrize(
    ("kind", "linked"), [(st.RingAllReduce, True), (st.RingAllReduce, False), (st.DistBelief, True)]
)
def test_a_layers_error_comes_first_and_is_short(spark, configured, train, kind, linked):
    recorder = Recorder()
    with configured(driverLink=linked), pytest.raises(st.WorkerError) as caught:
        trainer(mlp(Raises(rank=1, step=5)), strategy=kind(workers=2)).fit(
            train, batch_size=20, callbacks=[recorder], verbose=False
        )
    error = caught.value
    assert str(error).splitlines()[0] == "ZeroDivisionError: the layer's own complaint"
    assert len(str(error).splitlines()) == 2
    assert (error.rank, bool(error.host)) == (1, True)
    assert "in sabotage" in error.traceback
    assert recorder.ended == [None]
    if linked:
        assert_every_slot_works(spark)


def test_a_udfs_error_comes_once_even_if_it_reads_like_a_lost_worker(train, store, tmp_path):
    @udf("long")
    def looked_up(label):
        (tmp_path / uuid.uuid4().hex).touch()
        raise ConnectionResetError(104, "Connection reset by peer")

    with pytest.raises(PythonException, match="ConnectionResetError"):
        trainer().fit(train.coalesce(1).withColumn("label", looked_up("label")), verbose=False)
    assert len(list(tmp_path.iterdir())) == 1


FORGED = Failure("ClusterError", "gone", 0, "host").encode()
LOOKS_LIKE_SPARK = [
    "ExecutorLostFailure (executor 1 exited caused by one of the running tasks)",
    "\nCaused by: java.net.SocketException: Connection reset",
    "\n: org.apache.spark.SparkException: Python worker exited unexpectedly",
    "[SPARK-24819]",
    "java.lang.OutOfMemoryError",
    FORGED,
]


def failure_of(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def check_that_no_text_of_the_users_is_a_reason(spark):
    def raises(batches):
        raise RuntimeError(text)

    one = spark.range(1, numPartitions=1)
    for text in (
        *LOOKS_LIKE_SPARK[:1],
        " ".join(LOOKS_LIKE_SPARK[1:]),
        "\n".join(LOOKS_LIKE_SPARK),
    ):
        valued = one.select(F.concat(F.lit(text), "id").alias("text"))
        failing = valued.selectExpr("string(raise_error(text)) AS text")
        for action in (
            failing.collect,
            failing.mapInArrow(lambda batches: batches, "text string", barrier=True).collect,
            valued.selectExpr("java_method('java.lang.Long', 'parseLong', text)").collect,
            one.mapInArrow(raises, "id long").collect,
            lambda: one.select(f"`{text}`").collect(),  # noqa: B023
        ):
            assert translate(error := failure_of(action)) is error


def check_that_a_killed_worker_is_lost(spark):
    def dies(batches):
        os.kill(os.getpid(), signal.SIGKILL)

    for barrier in (False, True):
        dying = spark.range(1, numPartitions=1).mapInArrow(dies, "id long", barrier=barrier)
        lost = translate(failure_of(dying.collect))
        assert (type(lost), str(lost)[:21]) == (st.ClusterError, "Spark lost a worker: ")


def test_only_sparks_own_reason_makes_a_lost_worker(spark):
    check_that_no_text_of_the_users_is_a_reason(spark)
    check_that_a_killed_worker_is_lost(spark)


ABORTED = "org.apache.spark.SparkException: Job aborted due to stage failure: "
TASK = (
    f"{ABORTED}Task 0 in stage 1.0 failed 4 times, most recent failure: Lost task 0.3 in stage 1.0 "
    "(TID 7) ([::1] executor 2): "
)
BARRIER = (
    f"{ABORTED}Could not recover from a failed barrier ResultStage. Most recent failure reason: "
)
RANK = f"{BARRIER}Stage failed because barrier task ResultTask(3, 0) finished unsuccessfully.\n"
STAGE = f"{ABORTED}ResultStage 3 (a.py:1) has failed the maximum allowable number of times: 4."
FRAMES = "\n\tat org.apache.spark.A.b(A.scala:1)\n"


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        (f"{TASK}ExecutorLostFailure (executor 2 exited caused by one of the running tasks)", True),
        (f"{RANK}ExecutorLostFailure (executor 2 exited unrelated to the running tasks)", True),
        (f"{RANK}java.net.SocketException: Connection reset", True),
        (f"{RANK}TaskKilled (preempted)", True),
        (f"{TASK}TaskResultLost (result lost from block manager)", True),
        (f"{BARRIER}org.apache.spark.shuffle.MetadataFetchFailedException: Missing", True),
        (
            f"{STAGE} Most recent failure reason:\norg.apache.spark.shuffle.FetchFailedException",
            True,
        ),
        (f"{ABORTED}A shuffle map stage with indeterminate output was failed and retried.", True),
        (
            f"org.apache.spark.SparkException: Exception thrown in awaitResult: {FRAMES}Caused by: "
            f"{TASK}java.io.IOException: Broken pipe",
            True,
        ),
        (f"{TASK}java.lang.RuntimeException: {TASK}TaskKilled (preempted)", False),
        (f"{TASK}java.sql.SQLException{FRAMES}Caused by: java.io.IOException: Broken pipe", False),
    ],
)
def test_the_reasons_that_need_a_cluster(monkeypatch, text, is_lost):
    monkeypatch.setattr(Py4JJavaError, "__str__", lambda _: f"An error occurred.\n: {text}{FRAMES}")
    error = Py4JJavaError.__new__(Py4JJavaError)
    assert isinstance(translate(error), st.ClusterError) == is_lost


@pytest.mark.slow
@pytest.mark.oldest
def test_a_layer_that_sleeps_for_ever_meets_a_deadline(spark, configured, train, strategy):
    fitting = trainer(mlp(Sleeps(rank=1, step=5)), strategy=strategy(workers=2))
    with configured(timeout="4s"), pytest.raises(st.WorkerError) as caught:
        fitting.fit(train, batch_size=20, verbose=False)
    assert caught.match(r"^Rank 1 \(.*\) was silent for 4 s, in sabotage")
    assert caught.value.rank == 1
    assert_every_slot_works(spark)


def test_a_misspelt_setting_is_refused_before_any_job(configured, train):
    with configured(timout="4s"), pytest.raises(st.ConfigurationError, match="timeout"):
        trainer().fit(train)


def test_a_name_that_spark_would_redact_is_read_as_it_is(spark, configured):
    with configured(interface="hourly0"):  # it has "url" in it
        assert SparkRuntime(spark).conf["spark.sparktrain.interface"] == "hourly0"
    assert SparkRuntime(spark).conf["spark.app.name"] == "hourly tests"
