"""Large states on two real executors with the default heap, which don't see the driver's disk."""

import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

import sparktrain as st
from sparktrain import optim
from tests.cluster import kills
from tests.cluster.sessions import HOME, own_session
from tests.problems import assert_close
from tests.state.fits import COLUMNS, count_loads, frame, hide_store, network, rows, trainer
from tests.state.test_memory import unreadable

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def spark():
    with own_session("local-cluster[2,1,1024]", {"spark.executor.memory": "1g"}) as session:
        yield session


def mapped_weights():
    """The files of weights that Python workers have mapped, and the bytes that they copied."""
    workers = [one for one in psutil.Process().children(recursive=True) if "python" in one.name()]
    maps = [one for worker in workers for one in worker.memory_maps() if ".safetensors" in one.path]
    return {one.path for one in maps}, sum(one.anonymous for one in maps)


@pytest.mark.soak
def test_a_table_of_a_gigabyte_is_fitted_and_scored_by_a_driver_that_never_holds_it(
    spark, tmp_path, monkeypatch
):
    """L1, L2 and L3."""
    hide_store(monkeypatch)
    ids, checkpoint = 10**9 // 64, tmp_path / "run"
    table = rows(ids=ids)
    df, layers = frame(spark, table), network(ids=ids, width=16)
    fitting = trainer(layers, workers=2, optimizer=optim.Adagrad(0.1), dtype="float32")
    tracemalloc.start()
    try:
        fitting.fit(df, epochs=3, checkpoint=checkpoint, **COLUMNS).save(tmp_path / "model")
        model = st.load(tmp_path / "model")
        scored = [[row.prediction for row in model.transform(df).collect()] for _ in range(3)]
        files, copied = mapped_weights()
        loss, (_, peak) = model.evaluate(df)["loss"], tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * 2**20
    assert 2e9 < sum(path.stat().st_size for path in (checkpoint / "slices").iterdir()) < 2.01e9
    np.testing.assert_allclose(scored, [model.predict(table)] * 3, atol=1e-5)
    assert loss == pytest.approx(model.evaluate(table)["loss"], rel=1e-4)
    assert loss < model.history[0]["loss"] / 3
    on_executors = {str(path) for path in Path(HOME, "work").rglob("*.safetensors")}
    assert (len(on_executors), copied) == (2, 0)
    assert files and files <= on_executors


@pytest.mark.parametrize("has_link", [True, False])
def test_short_rounds_find_their_shards_wherever_spark_puts_their_tasks(
    spark, tmp_path, monkeypatch, has_link
):
    """L7."""
    noted = count_loads(monkeypatch, tmp_path)
    spark.conf.set("spark.sparktrain.driverLink", str(has_link))
    try:
        model = trainer(workers=2, steps_per_round=1 if has_link else 3).fit(
            frame(spark), **COLUMNS
        )
    finally:
        spark.conf.unset("spark.sparktrain.driverLink")
    assert (noted("sorted"), len(noted("scanned"))) == (["0", "1"], 2)
    assert_close(model.weights, trainer().fit(rows(), **COLUMNS).weights, 1e-10)


def test_executors_on_one_machine_share_its_memory(spark):
    """L4: one worker would fit, and two don't."""
    ids = int(0.6 * psutil.virtual_memory().total) // 64
    fitting = trainer(network(ids=ids, sharded=False), workers=2, optimizer=optim.SGD(0.1))
    with pytest.raises(st.ConfigurationError, match="for 2 workers"):
        fitting.fit(unreadable(spark), **COLUMNS)


def test_a_worker_that_is_killed_as_it_writes_changes_no_bit(spark):
    assert kills.survive_all(range(2), spark) == {kills.WORKER: 2}
