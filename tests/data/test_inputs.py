"""Any DataFrame trains, or is refused with the column and the problem."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

import sparktrain as st
from sparktrain import nn, optim
from tests.problems import bits, classes
from tests.runtime.fits import Recorder, frame, trainer


def rows_by_epoch(df, workers=4, strategy=st.RingAllReduce):
    model = trainer(strategy=strategy(workers=workers)).fit(
        df, epochs=2, batch_size=16, verbose=False
    )
    assert all(np.isfinite(entry["loss"]) for entry in model.history)
    return [entry["rows"] for entry in model.history]


def test_all_rows_in_one_of_fifty_partitions(spark):
    skewed = frame(spark, classes(60)).repartition(50, functions.lit(0))
    assert sorted(skewed.groupBy(functions.spark_partition_id()).count().collect())[0][1] == 60
    assert rows_by_epoch(skewed) == [60, 60]


def test_fewer_rows_than_workers(spark, store, strategy):
    assert rows_by_epoch(frame(spark, classes(3)), strategy=strategy) == [3, 3]


def test_no_rows(spark, store):
    with pytest.raises(st.DataError, match="The training DataFrame has no rows"):
        rows_by_epoch(frame(spark, classes(3)).where("label < 0"))


def test_no_rows_in_memory():
    with pytest.raises(st.DataError, match="The training DataFrame has no rows"):
        rows_by_epoch(pa.table({"features": [1.0], "label": [1]})[:0])


@pytest.mark.parametrize(
    ("derive", "rows"),
    [(lambda df: df.union(df), 80), (lambda df: df.coalesce(1), 40), (lambda df: df.limit(25), 25)],
    ids=["union", "coalesce", "limit"],
)
def test_lineages_that_a_barrier_stage_refuses(spark, store, derive, rows):
    assert rows_by_epoch(derive(frame(spark, classes(40))), workers=2) == [rows, rows]


def test_a_frame_that_changes_is_read_once(spark, store):
    noise = "cast(java_method('java.lang.Math', 'random') as double)"
    changing = spark.range(50, numPartitions=2).selectExpr(f"{noise} as features", "id as label")
    assert changing.collect() != changing.collect()
    standing_still = trainer(
        nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0), metrics=[], steps_per_round=1
    )
    model = standing_still.fit(changing, epochs=3, verbose=False)
    assert [entry["loss"] for entry in model.history] == pytest.approx(
        [model.history[0]["loss"]] * 3, rel=1e-6
    )


def test_dense_sparse_mixed_and_array_columns_are_the_same_rows(spark):
    table = classes(30)
    x = np.maximum(table["features"], 0)
    x[4] = 0
    rows = []
    for at, (row, label) in enumerate(zip(x, table["label"].tolist(), strict=True)):
        dense, sparse = Vectors.dense(row), Vectors.sparse(5, row.nonzero()[0], row[row != 0])
        rows.append((at, dense, sparse, dense if at % 2 else sparse, row.tolist(), label))
    forms = ["dense", "sparse", "mixed", "array"]
    df = spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), ["at", *forms, "label"])
    df = df.localCheckpoint()
    # One fit shows that Spark hands both kinds of Vector over as a table has them.
    in_memory = pd.DataFrame(rows, columns=df.columns)
    models = [
        trainer(workers=1).fit(
            df if one == "mixed" else in_memory, features=one, batch_size=8, verbose=False
        )
        for one in forms
    ]
    assert all(bits(model.weights) == bits(models[0].weights) for model in models)
    for form, model in zip(forms, models, strict=True):
        df = model.transform(df, output=f"from_{form}")
    scored = sorted(df.collect(), key=lambda row: row.at)
    for form in forms:
        np.testing.assert_array_equal([row[f"from_{form}"] for row in scored], models[0].predict(x))


GOOD = [0.0, 1.0, 2.0, 3.0, 4.0]


@pytest.mark.parametrize(
    ("features", "label", "message"),
    [
        (GOOD, None, "Column 'y' has a null"),
        (None, 0, "Column 'x' has a null"),
        ([*GOOD[1:], None], 0, "Column 'x' has a null element"),
        ([*GOOD[1:], float("nan")], 0, "Column 'x' has a NaN"),
        ([*GOOD[1:], float("inf")], 0, "Column 'x' has an infinity"),
        (GOOD[1:], 0, "Column 'x' has rows of different lengths, 4 and 5"),
        (GOOD, 3, "In column 'y', the label 3 is out of range"),
    ],
)
def test_a_bad_row_is_refused_by_column_and_problem(features, label, message):
    table = pa.table({"x": [GOOD, features], "y": [1, label]})
    with pytest.raises(st.DataError, match=message):
        trainer(workers=1).fit(table, features="x", label="y", verbose=False)


@pytest.mark.parametrize(
    ("features", "label", "message"),
    [
        (None, 0, "Column 'x' has a null"),
        (GOOD[1:], 0, "Column 'x' has rows of different lengths, 4 and 5"),
        (GOOD, 3, "In column 'y', the label 3 is out of range"),
    ],
    ids=["in a task", "on the driver", "in a rank"],
)
def test_a_refusal_comes_through_spark(spark, features, label, message):
    # Two partitions, so that the rows meet only on the driver.
    rows = spark.sparkContext.parallelize([(GOOD, 1), (features, label)], 2)
    df = spark.createDataFrame(rows, "x array<double>, y long")
    with pytest.raises(st.DataError, match=message):
        trainer().fit(df, features="x", label="y", verbose=False)


def test_dist_belief_checks_every_label_before_the_first_step(spark):
    table, recorder = classes(50), Recorder()
    table["label"][17] = 3
    with pytest.raises(st.DataError, match="the label 3 is out of range"):
        trainer(strategy=st.DistBelief(workers=2, local_steps=1)).fit(
            frame(spark, table), batch_size=2, callbacks=[recorder], verbose=False
        )
    assert recorder.steps == []


def test_a_null_vector_is_refused(spark):
    df = spark.createDataFrame([(Vectors.dense(GOOD), 0), (None, 1)], ["x", "label"])
    with pytest.raises(st.DataError, match="Column 'x' has a null"):
        trainer().fit(df, features="x", verbose=False)


def test_mistakes_that_need_no_job(spark):
    df = frame(spark, classes(3))
    with pytest.raises(st.DataError, match=r"no column 'labels'\. Did you mean 'label'"):
        trainer().fit(df, label="labels")
    with pytest.raises(st.DataError, match="Column 'both' is a struct"):
        trainer().fit(df.selectExpr("struct(label, weight) as both", "label"), features="both")
    with pytest.raises(st.ConfigurationError, match="or an Arrow table, not dict"):
        trainer().fit(classes(3))


def repeated(spark, rows, width, partitions):
    values = f"array_repeat(cast(id / {rows} as float), {width}) as features"
    return spark.range(rows, numPartitions=partitions).selectExpr(values, "id % 3 as label")


@pytest.mark.slow
@pytest.mark.oldest
def test_only_totals_of_the_validation_rows_reach_the_driver(spark, strategy):
    assert spark.conf.get("spark.driver.maxResultSize") == "4m"
    forty_megabytes = repeated(spark, 10_000, 1000, 2)
    model = trainer(nn.Linear(1000, 3), strategy=strategy(workers=2)).fit(
        repeated(spark, 20, 1000, 1), validation=forty_megabytes, verbose=False
    )
    evaluated = model.evaluate(forty_megabytes)
    assert model.history[-1]["val_loss"] == pytest.approx(evaluated["loss"])
    assert model.history[-1]["val_accuracy"] == pytest.approx(evaluated["accuracy"], abs=1e-3)


@pytest.mark.parametrize(("rows", "partitions", "workers"), [(100, 6, 1), (6000, 1, 4)])
def test_slots_and_rows_set_the_default_workers(spark, rows, partitions, workers):
    recorder = Recorder()
    df = repeated(spark, rows, 5, partitions)
    trainer(strategy=None).fit(df, callbacks=[recorder], verbose=False)
    assert (recorder.settings["workers"], recorder.settings["rows"]) == (workers, rows)
