"""What a user sees of a fit, and does with its model."""

import os

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

import sparktrain as st
from sparktrain import triggers
from tests.problems import assert_close, bits, classes, mlp, scores
from tests.runtime.fits import Recorder, arrow_table, frame, trainer
from tests.spies import WaitsForFile

TABLE = classes(60)
ROWS = arrow_table(TABLE)


def test_an_epoch_is_shown_while_the_fit_runs(spark, tmp_path, capsys):
    """Step 3 can't end until the driver has heard of epoch 1."""
    heard, recorder = tmp_path / "heard", Recorder()
    model = trainer(mlp(WaitsForFile(0, 3, heard))).fit(
        frame(spark, TABLE), epochs=3, batch_size=30, callbacks=[recorder, lambda _: heard.touch()]
    )
    assert recorder.entries == list(model.history)
    assert [(entry["epoch"], entry["step"]) for entry in model.history] == [(1, 2), (2, 4), (3, 6)]
    assert recorder.steps == sorted(recorder.steps)
    assert (recorder.steps[-1], recorder.settings["total_steps"]) == (6, 6)
    assert recorder.ended == [model]
    shown = capsys.readouterr().err
    assert "Training on 60 rows with 2 workers." in shown
    assert "epoch 3  step 6  loss" in shown


@pytest.fixture(scope="module")
def fitting():
    return trainer(workers=1, dtype="float64")


@pytest.fixture(scope="module")
def model(fitting):
    return fitting.fit(ROWS, weight="weight", epochs=3, verbose=False)


def test_a_trainer_can_be_used_again_and_leaves_nothing_cached(spark, fitting, model):
    def cached():
        return set(spark.sparkContext._jsc.getPersistentRDDs().keys())

    before = cached()
    again = fitting.fit(frame(spark, TABLE), weight="weight", epochs=3, verbose=False)
    assert bits(again.weights) == bits(model.weights)
    assert cached() <= before


def test_a_fit_starts_from_an_initial_model(fitting, model):
    further = fitting.fit(ROWS, weight="weight", initial=model, verbose=False)
    expected = scores(model.predict(TABLE["features"]), TABLE["label"], TABLE["weight"])
    assert further.history[0]["loss"] == pytest.approx(expected["loss"], abs=1e-12)


def test_evaluate_scores_all_rows_with_or_without_their_weights(spark, model):
    df, outputs = frame(spark, TABLE), model.predict(TABLE["features"])
    assert_close(model.evaluate(df), scores(outputs, TABLE["label"], TABLE["weight"]), 1e-12)
    assert_close(model.evaluate(df, weight=None), scores(outputs, TABLE["label"]), 1e-12)


def test_evaluate_refuses_bad_rows(spark, model):
    df = frame(spark, TABLE)
    with pytest.raises(st.DataError, match="no rows"):
        model.evaluate(df.where("label < 0"))
    with pytest.raises(st.DataError, match=r"In column 'label', the label \d+ is out of range"):
        model.evaluate(df.withColumn("label", df.label + 10))


def test_transform_keeps_vectors_and_odd_names(spark, model):
    x = TABLE["features"][:4]
    rows = [(at, Vectors.dense(row), Vectors.sparse(9, {at: 1.0})) for at, row in enumerate(x)]
    df = spark.createDataFrame(rows, ["row.id", "a `b`, c", "kept; --"])
    scored = model.transform(df, features="a `b`, c", output="out.put")
    assert scored.schema.fields[:-1] == df.schema.fields
    assert scored.columns[-1] == "out.put"
    collected = scored.collect()
    assert [tuple(row[:-1]) for row in collected] == rows
    np.testing.assert_allclose([row[-1] for row in collected], model.predict(x), atol=1e-12)


def test_transform_joins_plain_columns(spark, model):
    df = spark.sql("SELECT 1 AS a, 2.5 AS b, true AS c, array(3F, 4F) AS d")
    (row,) = model.transform(df, features=["a", "B", "c", "d"]).collect()
    np.testing.assert_allclose(row.prediction, model.predict([[1, 2.5, 1, 3, 4]])[0], atol=1e-12)


def test_transform_is_lazy_and_overwrites_no_column(spark, model):
    failing = frame(spark, TABLE).where("assert_true(label < 0) IS NULL")
    scored = model.transform(failing)
    with pytest.raises(st.DataError, match="already has a column 'prediction'"):
        model.transform(scored)


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [({"micro_batch_size": 8}, "with micro_batch_size"), ({}, "the whole gradient is one pack")],
)
def test_overlap_that_cannot_happen_gets_a_warning(options, obstacle):
    fitting = trainer(strategy=st.RingAllReduce(workers=1, overlap=True), **options)
    with pytest.warns(UserWarning, match=f"overlap=True has no effect on this fit: {obstacle}"):
        fitting.fit(ROWS, verbose=False)


class FiresOnWorkers(triggers.Trigger):
    def __init__(self):
        self.driver = os.getpid()

    def fires(self, position):
        return os.getpid() != self.driver


def test_a_trigger_that_the_driver_judges_otherwise_is_an_error_and_no_endless_loop(spark):
    with pytest.raises(st.ConfigurationError, match="fires on the workers at step 0, but not"):
        trainer().fit(frame(spark, TABLE), until=FiresOnWorkers(), verbose=False)
