"""A server that starts with no executor, has no cache, and whose Python has no sparktrain."""

import contextlib
import json
import os
import sys
from pathlib import Path

import cloudpickle
import pytest

import sparktrain as st
from tests import spies
from tests.cluster.kernel import started
from tests.cluster.standalone import bare_python
from tests.conftest import ROOT
from tests.connect.servers import Gateway, connect, start_server
from tests.problems import assert_close, classes, mlp
from tests.runtime.fits import Recorder, arrow_table, frame, trainer
from tests.test_docs import examples

pytestmark = [pytest.mark.connect, pytest.mark.timeout(500)]
TABLE = classes(3000)
THIN_CLIENT = Path(sys.prefix, "client")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamic")
    settings = {
        "spark.executor.cores": 1,
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.maxExecutors": 3,
        "spark.dynamicAllocation.executorAllocationRatio": 0.25,
    }
    python = bare_python(folder / "environment")
    with contextlib.ExitStack() as stack:
        address = start_server(
            stack, folder, "local-cluster[3,1,1024]", settings, PYSPARK_PYTHON=python
        )
        yield Gateway(stack, address, "cache")


@pytest.fixture(scope="module")
def spark(gateway):
    cloudpickle.register_pickle_by_value(spies)
    with connect(gateway.address) as session:
        yield session
    cloudpickle.unregister_pickle_by_value(spies)


def fit(rows, layer, strategy, *callbacks):
    fitting = trainer(mlp(layer), strategy=strategy, dtype="float64")
    return fitting.fit(rows, epochs=3, batch_size=100, callbacks=callbacks, verbose=False)


@pytest.fixture(scope="module")
def calm():
    return fit(arrow_table(TABLE), spies.Identity(), None).weights


def kinds(model):
    return [event["kind"] for event in model.history.events]


def test_a_ring_gets_its_executors_and_shows_progress_within_a_round(
    spark, gateway, calm, tmp_path
):
    gate = tmp_path / "gate"  # the fit can't pass step 35, in epoch 2, until it exists

    class Opens(Recorder):
        def on_epoch(self, entry):
            gate.touch()

    ring, opens = st.RingAllReduce(workers=3, min_workers=3), Opens()
    model = fit(frame(spark, TABLE), spies.WaitsForFile(2, 35, gate), ring, opens)
    assert (opens.settings["workers"], kinds(model), gateway.refused) == (3, [], {"cache"})
    assert_close(model.weights, calm, 1e-10)
    assert spark.sql("SHOW VIEWS").collect() == []


def test_with_no_workers_given_a_lost_worker_is_a_restart(spark, calm, tmp_path):
    recorder = Recorder()
    model = fit(frame(spark, TABLE), spies.Dies(1, 40, tmp_path / "fired"), None, recorder)
    assert (tmp_path / "fired").exists()
    assert (recorder.settings["workers"], kinds(model)) == (3, ["restart"])
    assert_close(model.weights, calm, 1e-10)


def test_one_worker_trains_where_the_ranks_cannot_meet(spark, gateway, calm, monkeypatch):
    monkeypatch.setattr(gateway, "refuses", {"cache", "python"})
    with pytest.warns(UserWarning, match=r"could not run a relay.*No python here"):
        model = fit(frame(spark, TABLE), spies.Identity(), None)
    assert "Going on with one worker" in model.history.events[1]["message"]
    assert_close(model.weights, calm, 1e-10)


def test_the_readme_and_a_notebook_run_from_a_client_with_no_jvm(gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [THIN_CLIENT, ROOT])))
    monkeypatch.setenv("SPARK_REMOTE", f"sc://{gateway.address}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (folder := tmp_path / "notebooks").mkdir()
    with started(folder) as kernel:
        for block in examples(ROOT / "README.md"):
            kernel.run(block.replace('"examples/', f'"{ROOT}/examples/'))
        assert kernel.value("fitted.predict(record).tolist()") == "['Gentoo']"
        assert kernel.value("model.predict([[1.0, 2.0], [-1.0, 2.0]]).argmax(1)") == "array([1, 0])"
        kernel.run("model.save('model'); saved = st.load('model')")
        assert kernel.value("saved.history[-1] == model.history[-1]") == "True"
        kernel.run("resumed = trainer.fit(points, features=['x', 'y'], checkpoint='run')")
        assert list((folder / "run").iterdir())
        notebook = json.loads((ROOT / "notebooks/1-first-fit.ipynb").read_text())
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                kernel.run("".join(cell["source"]))
        assert kernel.value("bool(model.evaluate(test)['accuracy'] > 0.95)") == "True"
        assert kernel.value("import pyspark; hasattr(pyspark, 'SparkContext')") == "False"
