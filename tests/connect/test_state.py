"""L5: large states under Spark Connect, whose executors don't see the client's disk."""

import tracemalloc

import numpy as np
import pytest

import sparktrain as st
from sparktrain import optim
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.problems import assert_close
from tests.state.fits import COLUMNS, count_loads, frame, hide_store, network, rows, trainer

pytestmark = [pytest.mark.connect, pytest.mark.timeout(400)]


@pytest.fixture
def shared(monkeypatch):
    """The name of each file that is sent to the executors."""
    hide_store(monkeypatch)
    names, share = [], SparkRuntime.share
    monkeypatch.setattr(SparkRuntime, "share", lambda *x: (names.append(x[1]), share(*x))[1])
    return names


def test_164_megabytes_of_frozen_weights_are_sent_once(spark, shared, tmp_path, monkeypatch):
    ids, noted = 164 * 10**6 // 64, count_loads(monkeypatch, tmp_path)
    layers, table = network(ids=ids), rows(ids=ids)
    fitting = trainer(layers, workers=2, steps_per_round=3, frozen=["0.user"])
    model = fitting.fit(frame(spark, table), **COLUMNS)
    assert (len(shared), noted("sorted"), len(noted("scanned"))) == (1, ["0", "1"], 2)
    calm = trainer(layers, frozen=["0.user"]).fit(table, **COLUMNS)
    assert_close(model.weights, calm.weights, 1e-10)


@pytest.mark.parametrize("megabytes", [110, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_large_sharded_state_trains_and_is_scored(spark, shared, tmp_path, megabytes):
    ids = megabytes * 10**6 // 2 // 64
    table = rows(ids=ids)
    df, options = frame(spark, table), {"layers": network(ids=ids), "optimizer": optim.Adagrad(0.1)}
    tracemalloc.start()
    try:
        model = trainer(workers=2, steps_per_round=8, **options).fit(df, epochs=2, **COLUMNS)
        # The second round found the state where the first had left it.
        assert [name.rpartition("-")[2] for name in shared] == ["first.safetensors"]
        model.save(tmp_path / "model")
        scored = st.load(tmp_path / "model").transform(df).collect()
        loss, (_, peak) = model.evaluate(df)["loss"], tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200 * 2**20
    calm = trainer(**options).fit(table, epochs=2, **COLUMNS)
    np.testing.assert_allclose([row.prediction for row in scored], calm.predict(table), atol=1e-10)
    assert loss == pytest.approx(calm.evaluate(table)["loss"])
