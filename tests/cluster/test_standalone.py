"""Real executors, which have neither sparktrain nor these tests."""

import contextlib
import sys
import time

import cloudpickle
import numpy as np
import pytest

import sparktrain as st
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.staged import StagedRows
from tests import spies
from tests.cluster.sessions import HOME
from tests.cluster.standalone import Standalone, kill_tree, launch, wait_until
from tests.conftest import QUICK_JVM, ROOT
from tests.problems import bits, classes, mlp
from tests.runtime.fits import Recorder, frame, trainer

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]
TABLE = classes(200)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cloudpickle.register_pickle_by_value(spies)
        stack.callback(cloudpickle.unregister_pickle_by_value, spies)
        yield Standalone(stack, tmp_path_factory.mktemp("standalone"))


@pytest.mark.soak
def test_a_driver_that_is_killed_resumes_to_the_same_bits(cluster, tmp_path):
    def submit(stack, *arguments):
        command = [HOME / "bin/spark-submit", "--master", cluster.url, "--executor-memory", "512m"]
        command += ["--properties-file", ROOT / "conf/standalone.properties"]
        for name in ("driver", "executor"):
            command += ["--conf", f"spark.{name}.extraJavaOptions={QUICK_JVM}"]
        command += ["--conf", "spark.executor.cores=2", ROOT / "tests/cluster/job.py", *arguments]
        pythons = {"PYSPARK_PYTHON": cluster.python, "PYSPARK_DRIVER_PYTHON": sys.executable}
        return launch(stack, command, tmp_path / "driver.log", PYTHONPATH=str(ROOT), **pythons)

    (tmp_path / "hold").touch()
    with contextlib.ExitStack() as stack:
        submit(stack, "run", "never")
        wait_until((tmp_path / "run/step-000000000020/checkpoint.json").exists)
    (tmp_path / "hold").unlink()
    with contextlib.ExitStack() as stack:
        code = submit(stack, "run", "resumed", "whole").wait(200)
    assert code == 0, (tmp_path / "driver.log").read_text()[-3000:]
    resumed, whole = st.load(tmp_path / "resumed"), st.load(tmp_path / "whole")
    assert not (tmp_path / "never").exists()
    assert [(event["kind"], event["step"]) for event in resumed.history.events] == [("resume", 20)]
    assert bits(resumed.weights) == bits(whole.weights)


@pytest.mark.soak
def test_a_speculated_task_counts_once(cluster, tmp_path):
    settings = {
        "spark.speculation": "true",
        "spark.speculation.quantile": "0.5",
        "spark.speculation.minTaskRuntime": "6s",
    }
    with cluster.session(settings) as spark:
        undisturbed, speculated = (
            trainer(
                mlp(spies.Counts(), layer), strategy=st.DistBelief(workers=2, local_steps=4)
            ).fit(frame(spark, TABLE), batch_size=20, verbose=False)
            for layer in (spies.Identity(), spies.WaitsForItsCopy(tmp_path))
        )
    assert len(list(tmp_path.iterdir())) == 2
    assert speculated.weights["2.rows"] == 200
    assert bits(speculated.weights) == bits(undisturbed.weights)


@pytest.mark.soak
def test_a_fit_waits_for_executors_that_register_slowly(cluster):
    class StartsAWorker(Recorder):
        def on_notice(self, message):
            super().on_notice(message)
            if message.startswith("Waiting up to"):
                cluster.start_worker()

    recorder = StartsAWorker()
    try:
        with cluster.session({"spark.cores.max": "6"}) as spark:
            model = trainer(strategy=None).fit(frame(spark, classes(6000)), callbacks=[recorder])
    finally:
        for worker in cluster.workers[2:]:
            kill_tree(worker)
    assert (recorder.settings["workers"], model.history.events) == (6, [])


class TestOneApplication:
    @pytest.fixture(scope="class")
    @classmethod
    def spark(cls, cluster):
        with cluster.session({"spark.sparktrain.snapshotInterval": "1ms"}) as session:
            yield session

    def fit(self, spark, layer, strategy, **options):
        return trainer(mlp(layer), strategy=strategy).fit(
            frame(spark, TABLE), epochs=3, batch_size=40, verbose=False, **options
        )

    def test_it_ships_itself_past_an_old_version(self, spark, cluster):
        def installed(_):
            from importlib.util import find_spec

            return [name for name in ("sparktrain", "pandas", "cloudpickle") if find_spec(name)]

        def import_an_old_version(_):
            import sys
            import types

            sys.modules["sparktrain"] = types.ModuleType("sparktrain")

        tasks = spark.sparkContext.parallelize(range(8), 8)
        assert tasks.flatMap(installed).collect() == []
        tasks.foreach(import_an_old_version)
        for kind in (st.RingAllReduce, st.DistBelief):
            model = self.fit(spark, spies.Identity(), kind(workers=4))
            rows = model.transform(frame(spark, TABLE)).collect()
            expected = model.predict([row.features for row in rows])
            np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)
            assert model.evaluate(frame(spark, TABLE))["loss"] < model.history[0]["loss"]

    @pytest.mark.parametrize("executor", [False, True], ids=["worker", "executor"])
    def test_a_kill_in_the_second_epoch(self, spark, tmp_path, executor):
        ring, fired, heard = st.RingAllReduce(workers=4), tmp_path / "fired", []
        layer = spies.Dies(1, 8, fired, executor)
        model = self.fit(spark, layer, ring, callbacks=[lambda _: heard.append(time.time())])
        print(f"Training went on after {heard[1] - float(fired.read_text()):.1f} s.")
        assert {event["kind"] for event in model.history.events} == {"restart"}
        assert bits(model.weights) == bits(self.fit(spark, spies.Identity(), ring).weights)

    def test_an_executor_that_is_lost_while_the_data_is_read(
        self, spark, cluster, configured, monkeypatch
    ):
        def lose_a_host(*arguments):
            if len(cluster.executors()) == 3:
                kill_tree(cluster.workers[-1])
            return read(*arguments)

        cluster.start_worker()
        wait_until(lambda: SparkRuntime(spark).slots() == 6)
        read, recorder = StagedRows.read, Recorder()
        monkeypatch.setattr(StagedRows, "read", lose_a_host)
        with configured(slotTimeout="2s"):
            model = self.fit(
                spark, spies.Identity(), st.RingAllReduce(workers=6), callbacks=[recorder]
            )
        assert recorder.settings["workers"] == 4
        assert model.history.events[-1]["message"].startswith("Starting with 4 of 6 workers.")
        assert [entry["rows"] for entry in model.history] == [200] * 3

    def test_a_host_that_stays_away(self, spark, cluster, configured, tmp_path):
        class LosesAHost(Recorder):
            def on_epoch(self, entry):
                if entry["epoch"] == 1:
                    kill_tree(cluster.workers[1])
                    (tmp_path / "gone").touch()

        layer, recorder = spies.WaitsForFile(0, 8, tmp_path / "gone"), LosesAHost()
        with configured(slotTimeout="3s"):
            model = self.fit(spark, layer, st.RingAllReduce(workers=4), callbacks=[recorder])
            with pytest.raises(st.ConfigurationError, match="needs 4 task slots"):
                self.fit(spark, layer, st.RingAllReduce(workers=4, min_workers=4))
        assert "Going on with 2 workers instead of 4." in recorder.notices
        assert any(notice.startswith("Waiting up to 3 s") for notice in recorder.notices)
        assert [entry["rows"] for entry in model.history][-1] == 200
        assert model.history[-1]["epoch"] == 3

    def test_too_few_workers_are_left(self, spark, cluster, configured, tmp_path):
        def lose_the_last_host(entry):
            kill_tree(cluster.workers[0])

        layer, ring = spies.Sleeps(0, 8), st.RingAllReduce(workers=2, min_workers=2)
        with configured(slotTimeout="2s"), pytest.raises(st.ClusterError) as caught:
            self.fit(spark, layer, ring, callbacks=[lose_the_last_host])
        assert caught.match("Only 0 task slots came back in time, and min_workers is 2")
        assert caught.value.model is not None
