"""Every job has a deadline, is tried again after a loss, and is left alone while it is healthy."""

import contextlib
import signal
import time

import pyarrow as pa
import pytest
from pyspark.sql.functions import udf

import sparktrain as st
from sparktrain import nn
from sparktrain.inference.predictor import _ROWS as ROWS_AT_ONCE
from sparktrain.ml import NeuralClassifier
from sparktrain.runtime.link.driver_client import HEARTBEAT_CREDENTIALS, DriverClient
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import TaskRunner
from sparktrain.tabular.fitting import spark_rows
from tests.problems import bits, classes, mlp
from tests.runtime.fits import Recorder, another_job, arrow_table, frame, trainer
from tests.spies import Freezes, Identity, Paced, signal_once

ROWS = arrow_table(classes(100))


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(100))


@pytest.fixture(scope="module")
def calm(train):
    return trainer().fit(train, verbose=False)


def disturbed(df, disturb):
    """The same rows, by a UDF in a worker of its own, and then a shuffle."""

    @udf("long")
    def same(label):
        disturb()
        return label

    return df.coalesce(1).withColumn("label", same("label")).repartition(2)


def test_a_fit_that_finds_every_slot_taken_says_so_and_has_a_limit(
    spark, train, configured, tmp_path, monkeypatch
):
    monkeypatch.setattr("sparktrain.runtime.jobs._QUEUE_NOTICE_SECONDS", 0)
    recorder = Recorder()
    with (
        another_job(spark, tmp_path, 4),
        configured(queueTimeout="2s"),
        pytest.raises(st.ClusterError, match="No task slot was free within 2 s"),
    ):
        trainer().fit(train, callbacks=[recorder], verbose=False)
    assert recorder.notices == ["Queued: waiting for a task slot."]


@pytest.mark.slow
def test_a_worker_that_freezes_while_the_data_is_read(train, calm, store, configured, tmp_path):
    df = disturbed(train, lambda: signal_once(tmp_path / "fired", signal.SIGSTOP))
    with configured(timeout="2s"):
        model = trainer().fit(df, verbose=False)
    (event,) = model.history.events
    assert "is frozen" in event["message"]
    assert bits(model.weights) == bits(calm.weights)


@pytest.mark.slow
def test_a_udf_that_hangs_meets_the_long_deadline_and_a_slow_one_does_not(
    train, calm, configured, tmp_path, monkeypatch
):
    def hangs_and_then_is_slow():
        for name, seconds in (("hung", 3600), ("slow", 3.5)):
            if not (tmp_path / name).exists():
                (tmp_path / name).touch()
                return time.sleep(seconds)

    monkeypatch.setattr("sparktrain.runtime.jobs._LEAST_QUIET_SECONDS", 0)
    monkeypatch.setattr("sparktrain.runtime.jobs._QUIET_TIMEOUTS", 4)
    df = disturbed(train, hangs_and_then_is_slow)
    with configured(timeout="2s"), pytest.warns(UserWarning, match="Restarting") as seen:
        scores = calm.evaluate(df)
    (warning,) = (str(one.message) for one in seen if "Restarting" in str(one.message))
    assert "no sign of life for 8 s" in warning
    assert (tmp_path / "slow").exists()
    assert scores == pytest.approx(calm.evaluate(train))


@pytest.mark.parametrize("linked", [True, False], ids=["by heartbeat", "by search"])
@pytest.mark.slow
def test_a_worker_that_freezes_in_the_first_round(train, configured, tmp_path, monkeypatch, linked):
    def fit(layer):
        return trainer(mlp(layer), strategy=st.DistBelief(workers=2)).fit(train, verbose=False)

    if linked:  # or the two would race
        monkeypatch.setattr(SparkRuntime, "find_frozen_worker", lambda *_: None)
    fired = tmp_path / "fired"
    with configured(timeout="2s", driverLink=linked):
        # A task dials beside its work, and one that freezes before that is only found by search.
        model = fit(nn.Sequential(Paced(0.5, fired), Freezes(1, 1, fired)))
    (event,) = model.history.events
    assert ("was silent for 2 s" if linked else "has stopped its process") in event["message"]
    assert bits(model.weights) == bits(fit(Identity()).weights)


def test_a_link_that_outlives_its_task_ends_no_job(spark, configured):
    """As that of a host which has vanished, and whose task Spark has run elsewhere."""
    slow = spark.sparkContext.parallelize([3], 1).map(time.sleep)
    with configured(timeout="1s"):
        runtime = SparkRuntime(spark)
        with runtime.hear_heartbeats() as server:
            link = DriverClient(server.address, HEARTBEAT_CREDENTIALS, 10**9, 10**9, 10)
            with contextlib.closing(link), runtime.submit("sleeping", slow.count) as job:
                link.connect()
                assert 10**9 in server.tasks
                assert runtime.watch(job, server).wait() == 1
                assert not server.tasks  # it was found silent


def test_two_maps_in_one_task_are_heard_apart(spark, tmp_path):
    """As one they would keep taking each other's link, and each new link counts as progress."""

    def wait(task):
        while not (tmp_path / "heard").exists():
            time.sleep(0.05)

    runtime, nothing = SparkRuntime(spark), pa.schema([])
    with (
        runtime.lazy_map(runtime.empty_partitions(1), wait, nothing) as first,
        runtime.lazy_map(first, wait, nothing) as second,
        runtime.hear_heartbeats() as server,
        runtime.submit("waiting", second.collect, server.address) as job,
    ):
        deadline = time.monotonic() + 30
        while (heard := len(server.tasks)) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        (tmp_path / "heard").touch()
        runtime.watch(job, server).wait()
    assert heard == 2


@pytest.mark.slow
def test_a_rank_that_freezes_before_it_dials_while_the_others_hold_every_slot(
    train, configured, tmp_path, monkeypatch
):
    class Freezing(TaskRunner):
        def run(self, task):
            signal_once(tmp_path / "fired", signal.SIGSTOP)
            return TaskRunner.run(self, task)

    expected = trainer(workers=4).fit(train, verbose=False)
    monkeypatch.setattr("sparktrain.runtime.ranks.TaskRunner", Freezing)
    monkeypatch.setattr("sparktrain.runtime.ranks._LEAST_DIAL_SECONDS", 0)
    with configured(timeout="3s"):
        model = trainer(workers=4).fit(train, verbose=False)
    (event,) = model.history.events
    assert "was silent for 3 s" in event["message"]
    assert bits(model.weights) == bits(expected.weights)


@pytest.mark.slow
def test_an_evaluation_that_advances_outlasts_every_deadline(
    train, configured, tmp_path, monkeypatch
):
    (quick := tmp_path / "quick").touch()
    model = trainer(mlp(Paced(0.3, quick)), workers=1).fit(ROWS, verbose=False)
    expected = model.evaluate(train)
    quick.unlink()
    rows = train.crossJoin(train.sparkSession.range(ROWS_AT_ONCE // 5)).coalesce(1)  # 20 batches
    monkeypatch.setattr("sparktrain.runtime.jobs._LEAST_QUIET_SECONDS", 0)
    monkeypatch.setattr("sparktrain.runtime.jobs._QUIET_TIMEOUTS", 1.5)
    began = time.monotonic()
    with configured(timeout="2s", maxRestarts=0):
        assert model.evaluate(rows) == pytest.approx(expected, rel=1e-4)
    assert time.monotonic() - began > 6


class DiesInEvaluation(Identity):
    def __init__(self, path):
        self.path = str(path)

    def forward(self, x):
        if not self.training and len(x) > 2:
            signal_once(self.path, signal.SIGKILL)
        return x


def test_a_worker_that_is_killed_in_an_evaluation(train, tmp_path):
    (fired := tmp_path / "fired").touch()  # the fit runs in this process
    model = trainer(mlp(DiesInEvaluation(fired)), workers=1).fit(ROWS, verbose=False)
    fired.unlink()
    with pytest.warns(UserWarning, match="Restarting the job for evaluating"):
        scores = model.evaluate(train)
    assert scores == model.evaluate(train)


@pytest.mark.parametrize("job", ["counting rows", "fitting the columns' encoding"])
@pytest.mark.slow
def test_a_worker_that_is_killed_in_an_estimators_pass(train, tmp_path, monkeypatch, job):
    def fit(df):
        estimator = NeuralClassifier(featuresCols=["weight"], hiddenLayers=[4], epochs=1)
        return bits(estimator.fit(df).model.weights)

    def die():
        signal_once(tmp_path / "fired", signal.SIGKILL)

    expected, work = fit(train), spark_rows._summarize_all
    if job == "counting rows":
        train = disturbed(train, die)
    else:
        monkeypatch.setattr(spark_rows, "_summarize_all", lambda *x: die() or work(*x))
    with pytest.warns(UserWarning, match=f"Restarting the job for {job}"):
        assert fit(train) == expected
