"""The fits of a tuner share their rows, and end as separate fits do."""

import gc

import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import sparktrain as st
from sparktrain.ml import NeuralRegressor
from sparktrain.runtime.staging.store import FileStore
from sparktrain.tabular.fitting.rows import LocalRows
from sparktrain.tabular.fitting.spark_rows import SparkRows
from tests.ml.test_local import RAW, shops
from tests.problems import bits

PASSES = "with_keys", "summarize", "lowest", "__init__"  # the last two record the split, and stage


@pytest.fixture
def reads(monkeypatch):
    """The name of each pass over a fit's rows."""
    found = []

    def count(kind, name):
        original = getattr(kind, name)

        def counted(*arguments, **options):
            found.append(name)
            return original(*arguments, **options)

        monkeypatch.setattr(kind, name, counted)

    for name in PASSES[:-1]:
        count(LocalRows, name)
        count(SparkRows, name)
    count(FileStore, PASSES[-1])
    return found


def regressor():
    return NeuralRegressor(**RAW, labelCol="amount", epochs=2, members=2, verbose=False)


def cached_frames(spark):
    """Spark may drop an earlier test's at any time."""
    return set(spark.sparkContext._jsc.getPersistentRDDs().keys())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "passes"),
    [
        ("learningRate", [0.001, 0.1], [1, 1, 1, 1]),
        ("batchSize", [16, 64], [1, 1, 1, 1]),
        ("hiddenLayers", [[2], [3, 3]], [1, 1, 1, 1]),
        ("members", [1, 3], [1, 1, 2, 2]),
        ("validationFraction", [0.1, 0.3], [1, 1, 2, 2]),
        ("metric", ["mae", "r2"], [1, 1, 2, 2]),
        ("maxCategories", [2, 9], [1, 2, 2, 2]),
        ("caseSensitive", [True, False], [1, 2, 2, 2]),
        ("weightCol", [None, "weight"], [2, 2, 2, 2]),
        ("seed", [0, 1], [2, 2, 2, 2]),
    ],
)
def test_settings_share_the_passes_that_they_can(reads, name, values, passes):
    estimator, table = regressor(), shops(150)
    grid = [{estimator.getParam(name): value} for value in values]
    together = estimator.fit(table, grid)
    assert [reads.count(one) for one in PASSES] == passes
    for setting, fitted in zip(grid, together, strict=True):
        alone = estimator.fit(table, setting)
        assert bits(fitted.model.weights) == bits(alone.model.weights)
        assert fitted.summary.scores == alone.summary.scores


@pytest.mark.slow
def test_a_parallel_cross_validator_reads_each_fold_once(spark, reads):
    estimator, table = regressor(), shops(300).assign(fold=[0, 1] * 150)
    df, before = spark.createDataFrame(table), cached_frames(spark)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [0.001, 0.01, 0.1]).build()
    tuned = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(labelCol="amount"),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
        collectSubModels=True,
    ).fit(df)
    assert [reads.count(one) for one in PASSES] == [2 + 1] * 4  # two folds, and the final fit
    assert cached_frames(spark) <= before
    alone = estimator.fit(df.where("fold != 0"), grid[2])
    assert bits(tuned.subModels[0][2].model.weights) == bits(alone.model.weights)


@pytest.mark.slow
def test_nothing_stays_cached_after_a_failure_or_if_fits_are_left_over(spark):
    estimator, df, before = regressor(), spark.createDataFrame(shops(90)), cached_frames(spark)
    fits = estimator.fitMultiple(df, [{}, {estimator.epochs: 0}, {}])
    next(fits)
    assert cached_frames(spark) - before
    with pytest.raises(st.ConfigurationError, match="epochs"):
        next(fits)
    assert cached_frames(spark) <= before
    next(fits := estimator.fitMultiple(df, [{}, {}]))
    del fits
    gc.collect()
    assert cached_frames(spark) <= before
