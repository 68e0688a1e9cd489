"""Dynamic allocation on a cluster that has the executors which it asks for."""

import time
import tracemalloc

import psutil
import pytest
from pyspark.sql import SparkSession

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.cluster.sessions import own_session
from tests.cluster.standalone import kill_tree, wait_until
from tests.problems import assert_close, bits, classes, mlp
from tests.runtime.fits import Recorder, arrow_table, frame, trainer
from tests.spies import Counts, Dies, Identity

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def spark():
    settings = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.minExecutors": "2",
        "spark.dynamicAllocation.executorAllocationRatio": "0.25",
    }
    with own_session("local-cluster[3,1,1024]", settings) as session:
        yield session


def fit(spark, layer):
    strategy = st.DistBelief(workers=2, local_steps=4)
    return trainer(mlp(Counts(), layer), strategy=strategy).fit(
        frame(spark, classes(240)), epochs=2, batch_size=20, verbose=False
    )


@pytest.fixture(scope="module")
def undisturbed(spark):
    return fit(spark, Identity())


def test_a_ring_gets_its_executors_at_any_allocation_ratio(spark):
    recorder, ring, table = Recorder(), st.RingAllReduce(workers=3, min_workers=3), classes(240)
    assert SparkRuntime(spark).slots() < 3
    fitting = trainer(strategy=ring, dtype="float64")
    model = fitting.fit(frame(spark, table).coalesce(1), callbacks=[recorder])
    assert recorder.settings["workers"] == 3
    calm = trainer(workers=1, dtype="float64").fit(arrow_table(table))
    assert_close(model.weights, calm.weights, 1e-10)


def test_left_to_choose_it_takes_the_ring_and_says_why(spark):
    recorder = Recorder()
    model = trainer(strategy=None).fit(frame(spark, classes(240)), epochs=3, callbacks=[recorder])
    assert recorder.settings["strategy"] == "RingAllReduce"
    assert "under dynamic allocation" in recorder.notices[0]
    assert model.history[-1]["loss"] < model.history[0]["loss"]


def test_switching_dynamic_allocation_off_on_a_running_session_is_not_believed(spark):
    name, recorder = "spark.dynamicAllocation.enabled", Recorder()
    assert SparkSession.builder.config(name, "false").getOrCreate().conf.get(name) == "false"
    try:
        trainer(strategy=None).fit(frame(spark, classes(40)), callbacks=[recorder])
    finally:
        SparkSession.builder.config(name, "true").getOrCreate()
    assert "under dynamic allocation" in recorder.notices[0]  # and no barrier job was refused


@pytest.mark.parametrize("executor", [False, True], ids=["worker", "executor"])
def test_a_task_that_is_killed_and_retried_counts_once(spark, undisturbed, tmp_path, executor):
    model = fit(spark, Dies(1, 15, tmp_path / "fired", executor))
    assert (tmp_path / "fired").exists()
    assert model.weights["2.rows"] == 480
    assert bits(model.weights) == bits(undisturbed.weights)


@pytest.mark.soak
def test_an_executor_that_goes_before_the_ranks_start_is_replaced(spark, configured):
    class Kills(Recorder):
        def on_start(self, settings):
            super().on_start(settings)
            time.sleep(2)  # in which Spark lowers its aim to two executors
            kill_tree(self.executors()[-1])
            wait_until(lambda: SparkRuntime(spark).slots() == 2)

        def executors(self):
            processes = psutil.Process().children(recursive=True)
            javas = (one for one in processes if one.name() == "java")
            return [one for one in javas if "--executor-id" in one.cmdline()]

    with configured(slotTimeout="1h"):
        fitting = trainer(workers=3)
        model = fitting.fit(frame(spark, classes(240)).coalesce(1), callbacks=[kills := Kills()])
    assert (kills.settings["workers"], len(kills.executors())) == (3, 3)
    assert "resize" not in [event["kind"] for event in model.history.events]


@pytest.mark.soak
def test_the_driver_holds_a_few_updates_however_many_partitions_and_rounds(spark):
    network = nn.Sequential(nn.Linear(5, 1000), nn.Linear(1000, 500), nn.Linear(500, 3))
    update, peaks = 4 * sum(one.size for one in network.named_parameters().values()), []

    class Measures(st.Callback):
        def on_progress(self, step, loss):
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.reset_peak()

    df = frame(spark, classes(800)).repartition(64)
    strategy = st.DistBelief(workers=4, local_steps=2)
    tracemalloc.start()
    try:
        trainer(network, optimizer=optim.SGD(0.01), strategy=strategy).fit(
            df, until=triggers.MaxSteps(100), batch_size=8, callbacks=[Measures()], verbose=False
        )
    finally:
        tracemalloc.stop()
    assert len(peaks) == 50
    assert update > 2e6
    assert max(peaks[1:]) < (4 + 6) * update
    assert min(peaks[-10:]) < min(peaks[1:11]) + update / 2
