"""`transform(probabilities=True)`, judged by Spark's evaluators."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NeuralClassifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=90)
ROWS = pd.DataFrame({"x": X, "label": (X + RNG.normal(size=90) > 0).astype(int)})
ROWS["animal"] = np.array(["cat", "ant", "bee"])[np.digitize(X + RNG.normal(size=90), [-0.5, 0.5])]
ADDED = ["rawPrediction", "probability", "prediction"]


def fitted(network, loss, label="label"):
    trainer = st.Trainer(network, loss=loss, optimizer=optim.SGD(0.5), dtype="float64")
    return trainer.fit(ROWS, features="x", label=label, epochs=3, verbose=False)


def click_model():
    return fitted(nn.Linear(1, 1), nn.BCEWithLogitsLoss())


def animal_model():
    return fitted(nn.Linear(1, 3), nn.CrossEntropyLoss(), "animal")


clicks = pytest.fixture(click_model, scope="module", name="clicks")
animals = pytest.fixture(animal_model, scope="module", name="animals")


def check_evaluators(spark):
    """The tests of Spark Connect call this too."""
    from pyspark.ml.evaluation import BinaryClassificationEvaluator as Binary
    from pyspark.ml.evaluation import MulticlassClassificationEvaluator as Multiclass

    clicks, animals = click_model(), animal_model()
    rows = [(None, 0, "yak"), *ROWS.itertuples(index=False)]
    df = spark.createDataFrame(rows, "x double, label int, animal string").coalesce(1)
    scored = clicks.transform(df, probabilities=True, on_invalid="null")
    assert scored.columns == [*ROWS, *ADDED]
    assert tuple(scored.first())[3:] == (None, None, None)
    logits, is_click = clicks.predict(ROWS), ROWS["label"] == 1
    auc = np.mean(logits[is_click] > logits[~is_click].T)
    assert Binary().evaluate(scored.dropna()) == pytest.approx(auc)

    scored = animals.transform(df.dropna(), probabilities=True)
    evaluator = Multiclass(labelCol="indexedLabel", metricName="logLoss")
    assert evaluator.evaluate(scored) == pytest.approx(animals.evaluate(ROWS)["loss"])


@pytest.mark.slow
@pytest.mark.oldest
def test_sparks_evaluators_read_the_columns(spark):
    check_evaluators(spark)


@pytest.mark.soak
def test_a_stream_gets_them(spark, animals, tmp_path):
    ROWS.to_parquet(tmp_path / "rows.parquet")
    stream = spark.readStream.schema("x double, animal string").parquet(str(tmp_path))
    writer = animals.transform(stream, probabilities=True).writeStream.format("memory")
    writer.queryName("probabilities").trigger(availableNow=True).start().awaitTermination()
    rows = spark.table("probabilities").collect()
    np.testing.assert_allclose([row.probability for row in rows], animals.predict_proba(ROWS))
    assert [animals.classes[int(row.indexedLabel)] for row in rows] == list(ROWS["animal"])


def test_strings_are_numbered_as_the_probabilities_are(animals):
    rows = pd.concat([ROWS, pd.DataFrame({"x": [0, 0], "animal": ["yak", None]})])
    scored, shares = animals.transform(rows, probabilities=True), animals.predict_proba(rows)
    assert list(scored) == [*ROWS, *ADDED, "predictedLabel", "indexedLabel"]
    np.testing.assert_allclose(np.stack(scored["probability"].tolist()), shares)
    assert scored["prediction"].tolist() == shares.argmax(axis=1).tolist()
    assert scored["predictedLabel"].tolist() == [animals.classes[x] for x in shares.argmax(axis=1)]
    places = [*map(animals.classes.index, ROWS["animal"]), np.nan, np.nan]
    np.testing.assert_array_equal(scored["indexedLabel"], places)
    unlabelled = animals.transform(pa.table({"x": X}), probabilities=True, output="class")
    assert unlabelled.column_names == ["x", *ADDED[:2], "class", "predictedLabel"]


def test_select_names_an_output_which_may_be_a_probability_already():
    heads = {"click": nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), "kind": nn.Linear(1, 3)}
    losses = {"click": nn.MSELoss(), "kind": nn.CrossEntropyLoss()}
    model = fitted(nn.Branches(heads, join=None), losses, {"click": "label", "kind": "animal"})
    scored = model.transform(ROWS, probabilities=True, select="click")
    assert list(scored) == [*ROWS, *ADDED]
    shares = np.stack(scored["probability"].tolist())
    np.testing.assert_allclose(shares[:, 1:], model.predict(ROWS)["click"])
    scored = model.transform(ROWS, probabilities=True, select="kind")
    assert [model.classes["kind"][int(x)] for x in scored["indexedLabel"]] == list(ROWS["animal"])
    with pytest.raises(st.DataError, match=r"\['click', 'kind'\], and select= is None"):
        model.transform(ROWS, probabilities=True)


@pytest.mark.filterwarnings("ignore:Column 'label' has the labels")
@pytest.mark.parametrize("classes", [(1.0, 2.0), (False, True)])
def test_a_model_of_a_table_keeps_its_labels_and_its_thresholds(classes):
    rows = ROWS.assign(label=np.array(classes)[ROWS["label"]])
    stage = NeuralClassifier(featuresCols=["x", "animal"], epochs=1, verbose=False).fit(rows)
    model = stage.setThresholds([0.6, 0.4]).model
    scored = model.transform(rows, probabilities=True, on_invalid="null")
    np.testing.assert_allclose(np.stack(scored["probability"].tolist()), model.predict_proba(rows))
    assert scored["prediction"].tolist() == model.predict(rows).astype(float).tolist()
    assert scored["prediction"].dtype == float
    assert scored["indexedLabel"].tolist() == ROWS["label"].tolist()


def test_booleans_are_numbered(clicks):
    scored = clicks.transform(ROWS.astype({"label": bool}), probabilities=True)
    assert scored["indexedLabel"].tolist() == ROWS["label"].tolist()


def test_what_has_no_classes_is_refused(clicks):
    with pytest.raises(st.ConfigurationError, match="fitted by MSELoss to amounts"):
        fitted(nn.Linear(1, 1), nn.MSELoss()).transform(ROWS, probabilities=True)
    tags = pa.table({"x": X, "label": [[0.0, 1.0]] * len(X)})
    trainer = st.Trainer(nn.Linear(1, 2), loss=nn.BCEWithLogitsLoss(), optimizer=optim.SGD(0.5))
    with pytest.raises(st.ConfigurationError, match="to 2 labels in each row"):
        trainer.fit(tags, features="x", verbose=False).transform(tags, probabilities=True)
    network = nn.Sequential(nn.Linear(1, 2), nn.Sigmoid())
    trainer = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD(0.5))
    with pytest.raises(st.ConfigurationError, match="2 independent probabilities"):
        trainer.fit(tags, features="x", verbose=False).transform(tags, probabilities=True)
    with pytest.raises(st.ConfigurationError, match="method= is 'forward'"):
        clicks.transform(ROWS, probabilities=True, method="forward")
    with pytest.raises(st.ConfigurationError, match="column 'probability' of its own"):
        clicks.transform(ROWS, probabilities=True, output="probability")
    with pytest.raises(st.DataError, match="already has a column 'probability'"):
        clicks.transform(ROWS.assign(probability=1), probabilities=True)
