"""`timeCol` holds out the latest rows, and the model then learns from them too."""

import contextlib
import datetime
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.ml import NeuralClassifier, NeuralRegressor
from sparktrain.ml.fit import read_rows
from sparktrain.ml.held_out.times import Times
from sparktrain.ml.options import Options
from sparktrain.ml.trials import SharedRows
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.fitting.rows import LocalRows
from sparktrain.tabular.fitting.spark_rows import SparkRows
from sparktrain.tabular.members import FOLD
from tests.problems import bits

SMALL = {"featuresCols": ["x"], "hiddenLayers": [8], "members": 2, "verbose": False}


def days(stop, start=0):
    """Ten rows a day. A row's label is its number."""
    at = np.arange(10 * start, 10 * stop)
    return pd.DataFrame({"day": at // 10, "x": np.sin(at), "label": at * 1.0})


def fit(rows, **params):
    return NeuralRegressor(**SMALL | {"timeCol": "day", "epochs": 1} | params).fit(rows)


@pytest.fixture
def phases(monkeypatch):
    """For each call of `Trainer.fit`, the labels that it trains on and those it validates on."""
    found, real_fit = [], st.Trainer.fit

    def spy(trainer, staged, **options):
        assert set(staged.frames[0].data[FOLD].to_pylist()) == {-1}
        found.append([*(set(one.data["label"].to_pylist()) for one in staged.frames), set()][:2])
        return real_fit(trainer, staged, **options)

    monkeypatch.setattr(st.Trainer, "fit", spy)
    return found


def late_rows(rows, column, share):
    times = Times.of(rows, column, share, None)
    late = times.rows.where(times.is_late)
    return sorted(late.lowest(late["id"], 10**6)), times.last


@pytest.mark.parametrize(
    ("counts", "share", "late"),
    [
        ([1] * 100, 0.2, 20),
        ([50, 30, 20], 0.3, 20),  # the nearer of the two cuts
        ([50, 30, 20], 0.4, 50),
        ([40, 58, 2], 0.1, 60),  # two rows can't say when to stop
        ([98, 2], 0.1, 2),
        ([1, 99], 0.999, 99),
    ],
)
def test_equal_times_stay_on_one_side(counts, share, late):
    table = pa.table({"id": range(100), "t": np.repeat(np.arange(len(counts)), counts)})
    assert late_rows(LocalRows(frame_of(table)), "t", share)[0] == list(range(100 - late, 100))


def check_the_cut_on_spark(spark):
    rng, count = np.random.default_rng(0), 300
    places = rng.permutation(count) // 3
    start = datetime.datetime(2024, 3, 10, 2, 59, 59, 999_950)  # an hour that New York skips
    moments = [start + datetime.timedelta(microseconds=int(at)) for at in places]
    columns = {
        "date": [datetime.date(1969, 10, 1) + datetime.timedelta(int(at)) for at in places],
        "timestamp": [one.replace(tzinfo=datetime.timezone.utc) for one in moments],
        "timestamp_ntz": moments,
        "bigint": [2**62 + int(at) for at in places],
        "float": [float("nan") if at == 0 else at / 4 for at in places.tolist()],
        "decimal(9, 2)": [Decimal(int(at)) / 100 for at in places],
    }
    columns = {f"a.{kind}": [None, *values[1:]] for kind, values in columns.items()}
    schema = ", ".join(["id long", *(f"`{name}` {name[2:]}" for name in columns)])
    df = spark.createDataFrame(list(zip(range(count), *columns.values(), strict=True)), schema)
    local = pa.table({"id": range(count)} | columns)
    local = LocalRows(st.model.frame_to_score(local))
    on_spark, zone = SparkRows(df), spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        timed = [on_spark, local]
        for name in columns:
            timed = [rows.with_times(name, name) for rows in timed]
        assert [row.asDict() for row in timed[0].data.collect()] == timed[1].frame.data.to_pylist()
    finally:
        spark.conf.set("spark.sql.session.timeZone", zone)
    expected = [at for at in range(1, count) if places[at] >= 80], 2**62 + 99
    assert late_rows(on_spark, "a.bigint", 0.2) == late_rows(local, "a.bigint", 0.2) == expected


@pytest.mark.slow
def test_every_type_is_cut_alike_on_spark(spark):
    check_the_cut_on_spark(spark)


@pytest.mark.slow
def test_the_cut_is_exact_where_sparks_quantile_is_not(spark):
    df = spark.range(0, 100_000, numPartitions=3).selectExpr("id", "id * 7919 % 100000 AS t")
    late, last = late_rows(SparkRows(df), "t", 0.01234)
    assert (sorted(at * 7919 % 100_000 for at in late), last) == ([*range(98_766, 100_000)], 99_999)


def test_the_score_is_the_latest_rows_and_the_model_has_learned_them():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"day": np.arange(1000) // 10, "x": rng.normal(size=1000)})
    rows["era"] = np.where(rows.day < 80, "old", "new")
    rows["label"] = rows.x + 3 * (rows.era == "new")
    heard = []

    class Listener(st.Callback):
        on_start = on_epoch = on_end = staticmethod(heard.append)

    params = {"featuresCols": ["x", "era"], "hiddenLayers": [32], "validationFraction": 0.2}
    stage = fit(rows, **params, epochs=8, learningRate=0.03, callbacks=[Listener()])
    summary, history = stage.summary, stage.history
    assert summary.score > 2 > 1.5 > stage.model.evaluate(rows[800:])["rmse"]
    assert "the latest 200 rows by 'day', before they were trained on" in repr(summary)
    assert heard == [heard[0], *history, stage.model]
    assert history[-1]["step"] <= heard[0]["total_steps"]
    assert (np.diff([entry["step"] for entry in history]) > 0).all()
    assert (history[-1]["rows"], "val_loss" in history[-1]) == (1000, False)
    assert stage.model.timeline.ranks[0]["rows"] == sum(entry["rows"] for entry in history)


def test_a_row_without_a_time_is_only_trained_on(phases):
    rows = days(10).astype({"day": float})
    rows.loc[90:, "day"] = np.nan
    fit(rows, validationFraction=0.1)
    assert phases == [[{*range(80), *range(90, 100)}, {*range(80, 90)}], [{*range(100)}, set()]]
    fit(rows, handleInvalid="skip")
    assert phases[-1][0] == {*range(90)}
    with pytest.raises(st.DataError, match="'day' gives no time for 10 rows"):
        fit(rows, handleInvalid="error")


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        ({"day": 3}, {}, "gives the same time for all rows"),
        ({"day": np.nan}, {}, "gives no time at all"),
        ({"day": "monday"}, {}, "must hold dates, timestamps or numbers"),
        ({"mark": True}, {"validationIndicatorCol": "mark"}, "both choose the held-out rows"),
        ({}, {"timeCol": "label"}, "timeCol is the label"),
    ],
)
def test_what_has_no_latest_rows_is_refused(change, params, message):
    with pytest.raises(st.SparkTrainError, match=message):
        fit(days(10).assign(**change), **params)


def test_daily_fits_validate_only_on_what_is_new(phases, tmp_path, monkeypatch, caplog):
    def held_out(rows, initial, **params):
        phases.clear()
        stage = fit(rows, initial=initial, members=1, **params)
        assert phases[-1][0] == set(rows.label) or "timeCol" in params
        return stage, phases[0][1]

    for module in ("seen", "split"):  # so that the hashes know only a sample
        monkeypatch.setattr(f"sparktrain.ml.held_out.{module}.SAMPLED_ROWS", 150)
    fit(days(30), members=1).save(path := str(tmp_path / "first"))
    second, scored = held_out(days(32), path)
    assert scored == {*range(300, 320)} and phases[0][0] == {*range(300)}
    assert held_out(days(32), second)[1] == set() and "No rows are held out" in caplog.text
    one_day, scored = held_out(days(40, 32).assign(day=32), second, validationFraction=0.3)
    assert 10 < len(scored) < 40 and "drawn at random" in repr(one_day.summary)
    # A fit without the time knows rows by their hashes, and so does the one after it.
    untimed, scored = held_out(days(36), second, timeCol=None, validationFraction=0.5)
    assert scored and min(scored) >= 320
    scored = held_out(days(44), untimed, validationFraction=0.5)[1]
    assert len(scored) > 10 and min(scored) >= 320


def test_a_fit_without_the_time_may_have_seen_later_rows(phases):
    untimed = fit(days(30), timeCol=None, members=1, validationFraction=0)
    backfill = fit(days(10), initial=untimed, members=1)
    fit(days(32), initial=backfill, members=1)
    assert phases[-2][1] == {*range(300, 320)}


def test_the_latest_rows_may_have_no_score():
    rows = days(10).assign(label=lambda x: (x.x > 0) & (x.day < 7))
    stage = NeuralClassifier(**SMALL, timeCol="day", metric="roc_auc", epochs=1).fit(rows)
    assert "Held-out AUC nan" in repr(stage.summary)


@pytest.mark.soak
def test_distbelief_goes_through_both_phases_and_finds_them_finished(spark, tmp_path):
    df = spark.createDataFrame(days(20).assign(label=lambda rows: rows.x))
    params = {"strategy": "DistBelief", "numWorkers": 2, "checkpoint": str(tmp_path), "epochs": 8}
    stage = fit(df, **params, learningRate=0.03)
    assert stage.summary.score < stage.summary.baseline / 2 and stage.history[-1]["rows"] == 200
    with pytest.warns(UserWarning, match="Nothing was trained"):
        assert bits(fit(df, **params, learningRate=0.03).model.weights) == bits(stage.model.weights)


class Killed(BaseException):
    pass


def test_a_fit_resumes_in_either_phase(tmp_path):
    rows = days(20).assign(label=lambda rows: rows.x > 0, weight=lambda rows: 1 + rows.day % 2)
    params = SMALL | {"timeCol": "day", "weightCol": "weight", "epochs": 8}
    estimator, heard = NeuralClassifier(**params), []
    whole = estimator.fit(rows)
    assert whole.history[-1]["epoch"] == 10

    epochs = []

    def kill(entry):
        epochs.append(entry["epoch"])
        if entry["epoch"] == last:
            raise Killed

    for last in (3, 9):  # noqa: B007 (`kill` reads it)
        with pytest.raises(Killed):
            estimator.setParams(checkpoint=str(tmp_path), callbacks=[kill]).fit(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed = estimator.setCallbacks([heard.append]).fit(rows)
    assert bits(resumed.model.weights) == bits(whole.model.weights)
    assert [one["loss"] for one in resumed.history] == [one["loss"] for one in whole.history]
    assert heard[0]["epoch"] in (9, 10) and heard[-1]["epoch"] == 10
    assert epochs.count(1) == 1  # the second run did not begin anew
    with pytest.warns(UserWarning, match="Nothing was trained"):
        estimator.fit(rows)
    assert estimator.setEpochs(16).fit(rows).history[-1]["epoch"] > 16
    assert len(list(tmp_path.glob("all-rows-*"))) == 1


@pytest.mark.parametrize(
    "params", [{"members": 3}, {}, {"timeCol": "day"}, {"validationIndicatorCol": "mark"}]
)
def test_groups_stay_whole(params):
    at = np.arange(400)
    rows = pd.DataFrame({"group": at % 40, "x": at, "label": at, "day": at, "mark": at < 8})
    options = Options.of(groupCol="group", **params)
    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(SharedRows(rows).in_use())
        split = stack.enter_context(read_rows(shared, options, ["x"], builds=True)).split(
            ["x"], None, usual_fraction=0.2, members=options.members or 1
        )
    held_out = split.validation.data.to_pandas()
    assert len(held_out) and set(held_out.groupby(["group", FOLD]).size()) == {10}
    assert "timeCol" not in params or set(held_out.group) == {*range(32, 40)}
