"""A scheduler that preempts kills a task, and leaves its executor alone. That is a restart."""

import contextlib
import os
import threading
import time

import pytest
from pyspark.sql.functions import udf

import sparktrain as st
from tests.problems import bits, classes, mlp
from tests.runtime.fits import frame, trainer
from tests.spies import Identity, Saboteur


def await_preemption(path):
    """The first task to come here leaves its number in `path`, and waits to be killed."""
    from pyspark import TaskContext

    with contextlib.suppress(FileExistsError):
        os.symlink(str(TaskContext.get().taskAttemptId()), path)
        time.sleep(120)


class AwaitsPreemption(Saboteur):
    def __init__(self, path):
        super().__init__(rank=1, step=8)
        self.path = str(path)

    def sabotage(self, grad):
        await_preemption(self.path)
        return grad


@contextlib.contextmanager
def preempting(spark, path, reason):
    """Kills the task that names itself in `path`, and fails unless Spark had it running."""
    ended, killed = threading.Event(), []

    def preempt():
        while not (killed or ended.wait(0.05)):
            if path.is_symlink():
                task = int(os.readlink(path))
                killed.append(spark.sparkContext._jsc.sc().killTaskAttempt(task, True, reason))

    thread = threading.Thread(target=preempt)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    assert killed == [True]


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(100))


def fit(df, layer, strategy):
    fitting = trainer(mlp(layer), strategy=strategy(workers=2))
    return fitting.fit(df, epochs=3, batch_size=20, verbose=False)


@pytest.fixture(scope="module")
def calm(train):
    return bits(fit(train, Identity(), st.RingAllReduce).weights)


@pytest.mark.parametrize(
    ("in_barrier", "reason"),
    [(True, "preempted by scheduler"), (False, "killed via SparkContext.killTaskAttempt")],
)
def test_a_preempted_rank(spark, train, calm, tmp_path, monkeypatch, in_barrier, reason):
    monkeypatch.setattr("sparktrain.runtime.base.Platform.has_barrier", in_barrier)
    with preempting(spark, tmp_path / "task", reason):
        model = fit(train, AwaitsPreemption(tmp_path / "task"), st.RingAllReduce)
    assert [event["kind"] for event in model.history.events] == ["restart"]
    assert bits(model.weights) == calm


def test_a_preempted_task_of_staging_is_run_again(spark, train, calm, store, tmp_path):
    path = str(tmp_path / "task")

    @udf("long")
    def held_up(label):
        await_preemption(path)
        return label

    with preempting(spark, tmp_path / "task", "preempted by scheduler"):
        model = fit(train.withColumn("label", held_up("label")), Identity(), st.RingAllReduce)
    assert bits(model.weights) == calm
