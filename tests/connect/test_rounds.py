"""What a fit can't ask of a Connect server, and how it does without."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import functions

import sparktrain as st
from sparktrain import triggers
from sparktrain.runtime.base import Platform
from sparktrain.runtime.spark.capacity import Capacity
from tests.cluster.standalone import wait_until
from tests.connect.servers import Gateway, connect
from tests.problems import assert_close, classes, mlp
from tests.runtime.fits import Recorder, arrow_table, frame, trainer
from tests.spies import Firewalled, Identity, Paced, Poisons

pytestmark = pytest.mark.connect
TABLE = classes(8000)
QUIET = {"verbose": False, "batch_size": 1000}


def test_rows_with_unseeded_random_numbers_are_read_once(spark):
    df = spark.range(200).selectExpr("array(rand(), 1, 2, 3, 4) AS features", "id % 3 AS label")
    assert trainer().fit(df, verbose=False).history.events == []
    assert spark.sql("SHOW VIEWS").collect() == []
    assert [one for one in threading.enumerate() if one.name.startswith("sparktrain")] == []


def test_with_no_cache_rows_that_change_are_named_as_the_cause(address):
    with contextlib.ExitStack() as stack:
        spark = stack.enter_context(connect(Gateway(stack, address, "cache").address))
        spark.conf.set("spark.sparktrain.maxRestarts", "0")
        draw = functions.udf(lambda: [random.SystemRandom().random()] * 5, "array<double>")
        df = spark.range(200).select(draw().alias("features"), functions.expr("id % 3 AS label"))
        with pytest.raises(st.ClusterError, match=r"refuses to cache .* write them to a table"):
            trainer().fit(df, verbose=False)


def test_a_divergence_leaves_the_last_good_weights(spark):
    with pytest.raises(st.DivergenceError) as caught:
        trainer(mlp(Poisons(1, 3)), dtype="float64").fit(frame(spark, TABLE), **QUIET)
    calm = trainer(mlp(Identity()), workers=1, dtype="float64")
    expected = calm.fit(arrow_table(TABLE), until=triggers.MaxSteps(2), **QUIET)
    assert_close(caught.value.model.weights, expected.weights, 1e-10)


def test_slots_that_no_setting_gives_are_found_by_holding_them(spark, monkeypatch):
    monkeypatch.setattr(Capacity, "of_local_master", lambda self: None)
    monkeypatch.setattr(Platform, "can_grow", True)
    spark.conf.set("spark.sql.leafNodeDefaultParallelism", "6")
    try:
        trainer(strategy=None).fit(frame(spark, TABLE), callbacks=[told := Recorder()], **QUIET)
        assert st.run(spark, lambda group: group.size) == [4] * 4
    finally:
        spark.conf.unset("spark.sql.leafNodeDefaultParallelism")
    assert told.settings["workers"] == 4


def test_one_worker_trains_where_ranks_cannot_reach_each_other(spark, tmp_path):
    (wall := tmp_path / "wall").touch()
    fitting = trainer(mlp(Firewalled(wall)), strategy=None, dtype="float64")
    try:
        model = fitting.fit(frame(spark, TABLE), **QUIET)
    finally:
        wall.unlink()
    assert [event["kind"] for event in model.history.events] == ["restart", "strategy", "resize"]
    assert "could not reach rank" in model.history.events[1]["message"]
    assert_close(model.weights, fitting.fit(arrow_table(TABLE), **QUIET).weights, 1e-10)


def test_a_ring_grows_when_another_job_frees_its_slots(spark, configured, tmp_path):
    freed, grown = tmp_path / "freed", tmp_path / "grown"

    def hold(batches):
        (tmp_path / f"holding-{os.getpid()}").touch()
        while not freed.exists():
            time.sleep(0.05)
        yield from batches

    class Frees(Recorder):
        def on_progress(self, step, loss):
            freed.touch()

        def on_notice(self, message):
            if message.startswith("Going on with 4 workers"):
                grown.touch()

    fitting = trainer(mlp(Paced(0.1, grown)), workers=4, dtype="float64")
    options = QUIET | {"epochs": 60}
    with ThreadPoolExecutor() as pool, configured(slotTimeout="1s"):
        other = pool.submit(spark.range(2, numPartitions=2).mapInArrow(hold, "id long").count)
        wait_until(lambda: len(list(tmp_path.glob("holding-*"))) == 2)
        model = fitting.fit(frame(spark, TABLE), callbacks=[Frees()], **options)
    assert other.result() == 2
    assert {event["kind"] for event in model.history.events} == {"resize"}
    assert model.history.events[-1]["message"].startswith("Going on with 4 workers")
    assert 0 < model.history.events[-1]["step"] < 480
    calm = trainer(mlp(Identity()), workers=1, dtype="float64").fit(arrow_table(TABLE), **options)
    assert_close(model.weights, calm.weights, 1e-9)
