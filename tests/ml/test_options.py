"""What a real table needs of the estimators, through Spark."""

import os

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from sklearn import metrics

import sparktrain as st
from sparktrain.ml import NeuralClassificationModel, NeuralClassifier, NeuralRegressor
from tests.problems import bits

COLUMNS = {"featuresCols": ["x", "tags", "zip"], "textCols": ["note"], "hiddenLayers": [8]}


@pytest.fixture(scope="module")
def tickets(spark):
    """One in ten is late, which the note or a tag mostly tells."""
    df = spark.range(600, numPartitions=2).selectExpr("rand(1) AS x", "rand(2) < 0.1 AS late", "id")
    return df.selectExpr(
        "x",
        "concat('order ', id % 7, if(late AND x < 0.5, ' is stuck', ' is fine')) AS note",
        "array('web', if(late AND x > 0.6, 'abroad', 'home')) AS tags",
        "concat('0', 2130 + id % 3) AS zip",
        "if(late, 'late', 'prompt') AS label",
    ).localCheckpoint()


class Counts(st.Callback):
    epochs = 0

    def on_epoch(self, entry):
        self.epochs += 1


@pytest.fixture(scope="module")
def fitted(tickets):
    estimator = NeuralClassifier(**COLUMNS, epochs=12, classWeight="balanced", callbacks=[Counts()])
    fitted = estimator.fit(tickets.toPandas())
    assert estimator.getCallbacks()[0].epochs == len(fitted.history)
    return fitted


def test_the_summary_of_imbalanced_labels_leads_with_the_auc(fitted):
    summary = fitted.summary
    assert (summary.columns["note"], summary.columns["tags"]) == ("text", "tags, 3 values")
    assert list(summary.scores) == ["roc_auc", "accuracy"]
    assert summary.scores["roc_auc"] > 0.95
    assert str(summary).splitlines()[-1].startswith("Held-out AUC 0.9")


def test_scores_on_spark_equal_those_in_memory_and_scikit_learns(tickets, fitted):
    rows = tickets.toPandas()
    scores, late = fitted.model.evaluate(tickets), fitted.predictProbability(rows)[:, 0]
    assert scores == pytest.approx(fitted.model.evaluate(rows), abs=1e-5)
    auc = metrics.roc_auc_score(rows.label == "late", late)
    assert scores["roc_auc"] == pytest.approx(auc, abs=2e-3)
    assert set(list(fitted.importances(tickets))[:2]) == {"note", "tags"}


def test_thresholds_hold_wherever_the_model_predicts(tickets, fitted, tmp_path):
    rows, eager = tickets.toPandas(), fitted.copy({fitted.thresholds: [0.02, 0.98]})
    expected = np.where(fitted.predictProbability(rows)[:, 0] > 0.02, "late", "prompt")
    assert (expected != fitted.predict(rows)).any()
    eager.save(path := str(tmp_path / "stage"))
    loaded = NeuralClassificationModel.load(path)
    assert [row.prediction for row in loaded.transform(tickets).collect()] == expected.tolist()
    assert st.load(path).predict(rows).tolist() == expected.tolist()
    assert st.load(path).evaluate(rows)["accuracy"] == pytest.approx(
        (expected == rows.label).mean()
    )
    with pytest.raises(st.ConfigurationError, match="a number for each of the 2 classes"):
        fitted.copy({fitted.thresholds: [0.5]}).transform(tickets)


def test_a_changed_type_is_converted_or_refused_on_the_driver(tickets, fitted):
    def probabilities(df):
        return [row.probability[0] for row in fitted.transform(df).collect()]

    as_numbers = tickets.withColumn("zip", tickets["zip"].cast("int"))
    assert probabilities(as_numbers) == probabilities(tickets)
    with pytest.raises(st.DataError, match=r"'note' had the type string.*the type double"):
        fitted.transform(tickets.withColumn("note", tickets.x))


@pytest.mark.slow
def test_the_passes_for_a_large_table_fit_the_same_encoding(tickets, fitted, monkeypatch):
    monkeypatch.setattr("sparktrain.tabular.fitting.rows.KeyedRows.is_small", lambda *_: False)
    estimator = NeuralClassifier(**COLUMNS, epochs=6, metric="f1", members=2, numWorkers=2)
    other = estimator.setStrategy("DistBelief").fit(tickets)
    assert other.model.fitted.table.all_features == fitted.model.fitted.table.all_features
    assert other.summary.score == max(entry.get("val_f1", 0) for entry in other.history)


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 3])
def test_copies_of_a_row_stay_on_one_side_of_the_split(members):
    """The labels are noise, so only copies could make the held-out score good."""
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 6)), columns=list("abcdef"))
    rows = pd.concat([noise.assign(label=np.arange(300) % 2)] * 6)
    estimator = NeuralClassifier(featuresCols=list(noise), members=members, epochs=20, patience=20)
    last = estimator.setLearningRate(0.02).fit(rows).history[-1]
    assert last["accuracy"] > 0.9
    assert last["val_accuracy"] < 0.7


@pytest.mark.slow
def test_a_tuner_gives_each_trial_a_folder_and_resumes_in_it(spark, tmp_path):
    df = spark.range(200, numPartitions=1).selectExpr("sin(id) AS x", "2 * sin(id) AS label")
    stage = NeuralRegressor(featuresCols=["x"], epochs=8, members=2, checkpoint=str(tmp_path))
    tuner = TrainValidationSplit(
        estimator=Pipeline(stages=[stage]),
        estimatorParamMaps=[{stage.learningRate: rate} for rate in (1e-6, 1e-2)],
        evaluator=RegressionEvaluator(),
        seed=0,
    )
    tuned = tuner.fit(df)
    assert tuned.validationMetrics[0] > 3 * tuned.validationMetrics[1]
    assert [name[:6] for name in os.listdir(tmp_path)] == ["trial-"] * 3
    with pytest.warns(UserWarning, match="Nothing was trained"):
        again = tuner.fit(df)
    assert again.validationMetrics == tuned.validationMetrics
    assert bits(again.bestModel.stages[0].model.weights) == bits(
        tuned.bestModel.stages[0].model.weights
    )


@pytest.mark.soak
def test_a_thousand_columns_with_gaps_to_skip(spark):
    names = [f"x{at}" for at in range(1000)]
    columns = (f"if(id = {at}, null, sin(id + {at})) AS x{at}" for at in range(1000))
    df = spark.range(900, 1100, numPartitions=1).selectExpr(*columns, "id % 2 + 1 AS label")
    estimator = NeuralClassifier(featuresCols=names, handleInvalid="skip", epochs=1, members=1)
    with pytest.warns(UserWarning, match="labels 1, 2, but Spark's evaluators.*model.evaluate"):
        fitted = estimator.setValidationFraction(0).fit(df)
    assert fitted.history[0]["rows"] == 100
    assert len(str(fitted.summary).splitlines()) < 10


@pytest.mark.slow
def test_a_columns_name_stays_a_name(spark):
    names = ["net ${spark.app.name}", "a `b`.c", "\\' --"]
    df = spark.range(40).selectExpr("if(id < 5, null, id)", "id % 3", "sin(id)", "id % 2")
    df = df.toDF(*names, "label")
    fitted = NeuralClassifier(featuresCols=names, handleInvalid="skip", epochs=1).fit(df)
    assert fitted.history[0]["rows"] == len(fitted.transform(df).collect()) == 35
