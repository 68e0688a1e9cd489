import datetime
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit
from pyspark.sql.functions import expr

import sparktrain as st
from sparktrain import nn
from sparktrain.ml import NetworkEstimator, NetworkModel, NeuralClassifier, NeuralRegressor
from tests.conftest import ROOT
from tests.problems import bits
from tests.runtime.fits import trainer

RAW = ["income", "job.title", "member", "joined", "seen", "shop", "id", "same", "scores"]


@pytest.fixture(scope="module")
def people(spark):
    """The label needs a number, a category, an id and the day of the week."""
    df = spark.range(1500, numPartitions=2).selectExpr(
        "if(id % 11 = 0, null, exp(10 + randn(1))) as income",
        "element_at(array('cook', 'clerk', 'pilot', null), int(rand(2) * 4) + 1) as `job.title`",
        "rand(3) > 0.5 as member",
        "date_add('2020-01-01', int(rand(4) * 700)) as joined",
        "timestamp_seconds(1.6e9 + rand(5) * 1e7) as seen",
        "int(rand(6) * 6) * 1000 as shop",
        "concat('person ', id) as id",
        "1 as same",
        "array(rand(7), 1e6 * rand(8)) as scores",
    )
    score = "int(nvl(income, 1e9) > 22000) + int(`job.title` <=> 'pilot')"
    score += " + int(shop % 2000 = 0) + int(weekday(joined) > 4)"
    return df.selectExpr(
        "*", f"if({score} >= 2, 'yes', 'no') as label", f"1e9 + 1e3 * ({score}) as amount"
    ).localCheckpoint()


@pytest.fixture(scope="module")
def table(people):
    return people.toPandas()


def classifier(**params):
    return NeuralClassifier(featuresCols=RAW, categoricalCols=["shop"], hiddenLayers=[32], **params)


@pytest.fixture(scope="module")
def fitted(table):
    return classifier().fit(table)


def test_raw_columns_are_learned_and_described(fitted):
    summary = fitted.summary
    assert summary.columns == {
        "income": "number, some missing",
        "job.title": "category, 3 values, some missing",
        "member": "category, 2 values",
        "joined": "date",
        "seen": "timestamp",
        "shop": "category, 6 values",
        "id": "ignored: no value is frequent enough to learn from",
        "same": "ignored: it is the same in every row",
        "scores": "vector of 2",
    }
    assert summary.score > 0.9 > 0.65 > summary.baseline
    assert f"Held-out accuracy {summary.score:.4g} (always the same answer" in str(summary)


def test_transform_follows_sparks_conventions_and_equals_predict(people, fitted):
    scored = fitted.transform(people)
    assert scored.columns == [*people.columns, "rawPrediction", "probability", "prediction"]
    table = scored.toPandas()
    assert fitted.classes == ["no", "yes"]
    probabilities = np.array([one.toArray() for one in table["probability"]])
    assert (
        table["prediction"].tolist() == np.array(fitted.classes)[probabilities.argmax(1)].tolist()
    )
    raw = table[RAW]
    for x in (raw, pa.Table.from_pandas(raw), {name: raw[name].tolist() for name in RAW}):
        np.testing.assert_allclose(fitted.predictProbability(x), probabilities, atol=1e-5)
    assert fitted.predict(raw).tolist() == table["prediction"].tolist()
    auc = BinaryClassificationEvaluator(labelCol="y").evaluate(
        scored.withColumn("y", (scored.label == "yes").cast("double"))
    )
    assert auc == pytest.approx(fitted.model.evaluate(people)["roc_auc"], abs=1e-3)


@pytest.mark.slow
def test_order_and_partitioning_change_no_bit(people):
    first = classifier(epochs=3).fit(people)
    again = classifier(epochs=3).fit(people.repartitionByRange(5, "label"))
    assert bits(again.model.weights) == bits(first.model.weights)


@pytest.mark.slow
def test_a_regressor_works_in_the_labels_units(people, table):
    regressor = NeuralRegressor(
        featuresCols=RAW, categoricalCols=["shop"], labelCol="amount", epochs=20
    )
    model = regressor.fit(table)
    error = RegressionEvaluator(labelCol="amount").evaluate(model.transform(people))
    assert error == pytest.approx(model.model.evaluate(people)["rmse"], rel=1e-4)
    assert error < 0.5 * model.summary.baseline


@pytest.mark.parametrize(
    "labels", [[2, 3, 4, 5, 6], [-1, 1], [False, True], [datetime.date(2020, 1, n) for n in (1, 2)]]
)
@pytest.mark.slow
def test_labels_come_back_as_they_went_in(spark, tmp_path, labels):
    df = spark.createDataFrame(list(enumerate(labels)) * 30, ["x", "label"]).coalesce(1)
    model = NeuralClassifier(featuresCols=["x"], categoricalCols=["x"], epochs=30).fit(df)
    rows = model.transform(df.distinct()).orderBy("x").collect()
    assert [row.prediction for row in rows] == model.classes == labels
    assert type(rows[0].prediction) is {int: float}.get(type(labels[0]), type(labels[0]))
    model.model.save(tmp_path)
    assert st.load(tmp_path).predict({"x": range(len(labels))}).tolist() == labels


def test_categories_that_are_all_unknown_are_not_scored_quietly(people, fitted):
    rows = people.where("`job.title` is not null").limit(30).toPandas()
    with pytest.warns(UserWarning, match=r"'job.title'.*such as ' (\w+)'.*Training had '\1'"):
        fitted.predict(rows.assign(**{"job.title": " " + rows["job.title"]}))
    with pytest.warns(UserWarning, match="No value of column 'job.title'"):
        fitted.model.evaluate(people.withColumn("job.title", expr("' ' || `job.title`")))
    with pytest.warns(UserWarning, match="No value of column 'shop'"):
        fitted.predict(rows.assign(shop=7))


@pytest.mark.slow
def test_handle_invalid(people):
    gaps = people.selectExpr("income", "member", "if(shop = 0, null, label) as label")
    estimator = NeuralClassifier(featuresCols=["income", "member"], epochs=1, validationFraction=0)
    with pytest.raises(st.DataError, match="'label' has a missing label"):
        estimator.fit(gaps)
    with pytest.raises(st.DataError, match="'income' has a missing value"):
        estimator.setHandleInvalid("error").fit(people)
    model = estimator.setHandleInvalid("skip").fit(gaps)
    assert model.history[0]["rows"] == gaps.dropna().count()
    assert model.transform(gaps).count() == gaps.dropna(subset=["income"]).count()


@pytest.mark.slow
def test_weights_an_indicator_a_strategy_and_a_checkpoint(spark, tmp_path):
    df = spark.range(200).selectExpr(
        "id % 4 as x", "id % 2 as label", "id % 2 as w", "id < 50 as held"
    )
    estimator = NeuralRegressor(
        featuresCols=["x"], weightCol="w", validationIndicatorCol="held", epochs=2
    )
    estimator.setParams(strategy="DistBelief", numWorkers=2, checkpoint=str(tmp_path))
    model = estimator.fit(df)
    assert [entry["rows"] for entry in model.history] == [150, 150]
    assert model.summary.baseline == pytest.approx(0.5)
    with pytest.warns(UserWarning, match="Nothing was trained"):
        assert estimator.fit(df).history.events[0]["kind"] == "resume"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"hiddenlayers": [3]}, "Did you mean hiddenLayers"),
        ({"epochs": "many"}, "epochs"),
        ({"featuresCols": ["incom"]}, "Did you mean 'income'"),
        ({"featuresCols": ["label"]}, "is among the features"),
        ({"strategyOptions": {"replica": 2}}, "Did you mean 'replicas'"),
        (
            {"labelCol": "income", "featuresCols": ["shop"], "handleInvalid": "skip"},
            "NeuralRegressor",
        ),
        ({"featuresCols": ["same"]}, "No column can be learned from"),
    ],
)
def test_mistakes(table, params, message):
    with pytest.raises(st.SparkTrainError, match=message):
        NeuralClassifier(**{"featuresCols": ["member"]} | params).fit(table)


LOADER = """
import json, sys
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.tuning import CrossValidatorModel
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
df = spark.read.parquet("rows").coalesce(1).sortWithinPartitions("a")
tuned, fitted = CrossValidatorModel.load("tuned"), PipelineModel.load("fitted")
scored = [one.transform(df).collect() for one in (tuned, fitted)]
stages = Pipeline.load("pipeline").getStages()[1], fitted.stages[1]
print(json.dumps({
    "predictions": [[row.prediction for row in rows] for rows in scored],
    "params": [stage.explainParams() for stage in stages],
    "history": list(tuned.bestModel.stages[1].history),
}))
"""


@pytest.mark.cluster
@pytest.mark.timeout(400)
def test_tuning_in_parallel_and_loading_in_a_new_process(spark, tmp_path):
    df = spark.range(120, numPartitions=2).selectExpr("id as a", "sin(id) as b", "id / 50 as label")
    estimator = NeuralRegressor(numWorkers=4, hiddenLayers=[4], epochs=2, validationFraction=0)
    pipeline = Pipeline(
        stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), estimator]
    )
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-5, 0.1]).build()
    options = {
        "estimator": pipeline,
        "estimatorParamMaps": grid,
        "evaluator": RegressionEvaluator(),
        "seed": 0,
    }
    tuned, serial = (CrossValidator(numFolds=2, parallelism=n, **options).fit(df) for n in (2, 1))
    assert tuned.avgMetrics == serial.avgMetrics
    best = tuned.bestModel
    assert best.stages[1].getLearningRate() == 0.1

    df.write.parquet(str(tmp_path / "rows"))
    for name, stage in {"tuned": tuned, "fitted": best, "pipeline": pipeline}.items():
        stage.save(str(tmp_path / name))
    printed = subprocess.check_output([sys.executable, "-c", LOADER], cwd=tmp_path, timeout=150)
    # In the same batch, since how BLAS rounds a row depends on its place there.
    scored = best.transform(df.coalesce(1)).collect()
    assert json.loads(printed.splitlines()[-1]) == {
        "predictions": [[row.prediction for row in scored]] * 2,
        "params": [estimator.explainParams(), best.stages[1].explainParams()],
        "history": list(best.stages[1].history),
    }


def test_st_load_opens_a_stage_and_overwriting_is_asked_for(fitted, tmp_path):
    fitted.save(path := str(tmp_path / "model"))
    with pytest.raises(Exception, match="already exists"):
        fitted.save(path)
    fitted.write().overwrite().save(path)
    assert bits(st.load(path).weights) == bits(fitted.model.weights)


def test_format_version_1_of_a_stage_stays_readable(spark):
    from sparktrain.ml import NeuralClassificationModel

    stage = NeuralClassificationModel.load(str(ROOT / "tests/fixtures/stage-v1"))
    rows = pd.DataFrame(
        {"x": [0.1, 0.9, None], "kind": ["a", "b", "new"], "day": datetime.date(2020, 1, 5)}
    )
    expected = json.loads((ROOT / "tests/fixtures/stage-v1.json").read_text())
    np.testing.assert_allclose(stage.predictProbability(rows), expected, atol=1e-5)
    assert stage.getHiddenLayers() == [3]
    assert isinstance(
        NetworkEstimator.load(str(ROOT / "tests/fixtures/trainer-v1")).trainer, st.Trainer
    )


@pytest.mark.parametrize("library", ["built-in", "torch"])
@pytest.mark.slow
def test_a_network_of_ones_own(spark, configured, tmp_path, library):
    df = spark.range(200, numPartitions=2).selectExpr(
        "array(sin(id)) as features", "int(sin(id) > 0) as label"
    )
    network = (pytest.importorskip("torch").nn if library == "torch" else nn).Linear(1, 2)
    NetworkEstimator(trainer(network), epochs=3).save(path := str(tmp_path / "estimator"))
    if library == "torch":
        with pytest.raises(st.StorageError, match=r"spark\.sparktrain\.trust"):
            NetworkEstimator.load(path)
    with configured(trust=library == "torch"):
        estimator = NetworkEstimator.load(path)
        grid = [{estimator.learningRate: 0.5}]
        evaluator = BinaryClassificationEvaluator()
        tuned = TrainValidationSplit(
            estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator
        ).fit(df)
        tuned.bestModel.save(path := str(tmp_path / "model"))
        assert evaluator.evaluate(NetworkModel.load(path).transform(df)) > 0.99
