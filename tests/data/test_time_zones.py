"""Timestamps under each way in which Spark can name a time zone, with Spark as the oracle."""

import contextlib

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.time_zones import with_arrow_zone
from sparktrain.ml import NeuralRegressor
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.tabular.columns import Rules, TimestampColumn
from tests.problems import bits

OFFSETS = "GMT+8", "GMT-08:00", "UTC+05:30", "UT-3", "+8", "-0330", "+5:45", "+08:0", "+010000"
OTHERS = "Z", "UT", "UTC", "GMT", "Etc/GMT+8", "Europe/Berlin"
SECONDS = [1_610_000_000, 1_626_000_000]  # in January and in July


@contextlib.contextmanager
def session_zone(spark, zone):
    name = "spark.sql.session.timeZone"
    before = spark.conf.get(name)
    spark.conf.set(name, zone)
    try:
        yield
    finally:
        spark.conf.set(name, before)


@pytest.fixture(scope="module")
def events(spark):
    return spark.range(96, numPartitions=2).selectExpr(
        "timestamp_seconds(1.6e9 + id * 3600) AS seen", "double(id % 24) AS label"
    )


def test_each_name_of_a_zone_gives_the_local_time_that_spark_gives(spark):
    zones = [*spark._jvm.java.time.ZoneId.SHORT_IDS, *OFFSETS, *OTHERS]
    local = [f"from_utc_timestamp(timestamp_seconds({x}), zone)" for x in SECONDS]
    rows = spark.sql(f"SELECT explode(array{tuple(zones)}) AS zone")
    for zone, *seconds in rows.selectExpr("zone", *map("unix_seconds({})".format, local)).collect():
        column = pa.array([x * 10**6 for x in SECONDS]).cast(pa.timestamp("us", zone))
        days = TimestampColumn(name="seen", rules=Rules(zone)).numbers(column)[:, 0]
        np.testing.assert_allclose(days * 86_400, seconds, rtol=0, atol=1e-3, err_msg=zone)
        (moments,) = with_arrow_zone(pa.ListArray.from_arrays([0, 2], column)).to_pylist()
        assert [x.timestamp() + x.utcoffset().total_seconds() for x in moments] == seconds, zone


@pytest.mark.slow
@pytest.mark.oldest
def test_an_estimator_learns_and_scores_in_the_sessions_zone(spark, events):
    with session_zone(spark, "GMT+8"):
        fitted = NeuralRegressor(featuresCols=["seen"], hiddenLayers=[4], epochs=1).fit(events)
        rows = fitted.transform(events).selectExpr("string(seen)", "prediction").collect()
    on_the_clock = np.array([seen for seen, _ in rows], "datetime64[us]")
    predicted = fitted.predict({"seen": on_the_clock})
    np.testing.assert_allclose(predicted, [prediction for _, prediction in rows], atol=1e-4)


def test_collate_gets_local_times_and_the_batches_do_not_depend_on_the_zone(spark, events):
    def fit(rows, offset):
        def collate(batch):
            assert {x.utcoffset().total_seconds() for x in batch["seen"]} == {offset * 3600}
            return np.array([[x.timestamp() / 3600 % 24] for x in batch["seen"]])

        trainer = st.Trainer(
            nn.Linear(1, 1),
            loss=nn.MSELoss(),
            optimizer=optim.SGD(1e-3),
            strategy=st.RingAllReduce(workers=1),
        )
        return trainer.fit(rows, features=["seen"], collate=collate, batch_size=16, verbose=False)

    with session_zone(spark, "PST"):
        pacific = fit(events, -7)
    hours = np.arange(96)
    seen = pa.array(1_600_000_000 + hours * 3600, pa.timestamp("s", "UTC"))
    in_utc = LocalFrame(pa.table({"seen": seen, "label": hours % 24.0}), "UTC")
    assert bits(pacific.weights) == bits(fit(in_utc, 0).weights)
