import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.files.output import SparkOutput
from sparktrain.ml import NeuralClassifier, NeuralRegressor
from sparktrain.nn.binding import first_values
from tests.data.ids.large import check_large_vocabularies
from tests.inference.test_probabilities import check_evaluators
from tests.inference.test_top_k import check_on_spark
from tests.problems import assert_close, bits, classes, mlp, scores, torch_fit
from tests.runtime.fits import arrow_table, frame, trainer
from tests.tabular import test_types
from tests.tabular.test_contributions import check_contributions_on_spark

pytestmark = pytest.mark.connect
TABLE = classes(90)


def test_fit_transform_evaluate_save_and_load(spark, tmp_path):
    df = frame(spark, TABLE)
    fitting = trainer(dtype="float64", steps_per_round=3)
    model = fitting.fit(df, epochs=5, validation=df, verbose=False)
    start = first_values(mlp(), 0, np.dtype("float64"))
    assert_close(model.weights, torch_fit(start, TABLE, optim.Adam(0.01), 5), 1e-10)
    model.save(tmp_path / "model")
    loaded = st.load(tmp_path / "model")
    assert bits(loaded.weights) == bits(model.weights)
    rows = loaded.transform(df).collect()
    expected = model.predict([row.features for row in rows])
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-12)
    expected = scores(model.predict(TABLE["features"]), TABLE["label"])
    assert_close(loaded.evaluate(df), expected, 1e-12)


@pytest.mark.soak
def test_a_table_encoder_reads_sparks_types(spark):
    test_types.check_on_spark(spark)


def test_a_torch_optimizer_keeps_its_state_from_round_to_round(spark):
    from tests.pytorch.modules import RECIPES, network, plain_loop, trainer_of

    recipe, strategy = RECIPES["AdamW"], st.RingAllReduce(workers=2, steps_per_round=3)
    fitting = trainer_of(network(), recipe, strategy=strategy)
    model = fitting.fit(frame(spark, TABLE), epochs=7, verbose=False)
    assert_close(model.weights, plain_loop(network(), recipe, 7, table=TABLE), 1e-9)


def test_a_local_checkpoint_resumes_on_staged_rows(spark, tmp_path):
    from tests.pytorch.modules import grouped_adamw, network, trainer_of

    optimizer = st.TorchOptimizer(grouped_adamw)  # a schedule would follow each fit's length

    def fit(rows, workers, epochs, **options):
        fitting = trainer_of(network(), optimizer, strategy=st.RingAllReduce(workers=workers))
        return fitting.fit(rows, epochs=epochs, batch_size=32, verbose=False, **options)

    expected = fit(arrow_table(TABLE), 1, 4, weight="weight")
    fit(arrow_table(TABLE), 1, 2, weight="weight", checkpoint=tmp_path)
    staging = trainer_of(network(), optimizer)
    with staging.stage(frame(spark, TABLE), weight="weight") as rows:
        resumed, whole = fit(rows, 2, 4, checkpoint=tmp_path), fit(rows, 3, 4)
    assert [event["kind"] for event in resumed.history.events] == ["resume"]
    assert_close(resumed.weights, expected.weights, 1e-9)
    assert_close(whole.weights, expected.weights, 1e-9)


def test_a_loop_of_ones_own_and_its_error(spark):
    assert st.run(spark, lambda group: group.all_reduce(np.ones(1)).item()) == [4] * 4
    with pytest.raises(st.WorkerError, match="ZeroDivisionError"):
        st.run(spark, lambda group: 1 / group.rank, workers=2)


def test_what_connect_cannot_do_is_refused(spark):
    with pytest.raises(st.ConfigurationError, match="which Spark Connect lacks"):
        trainer(strategy=st.DistBelief()).fit(frame(spark, TABLE))


def test_an_estimator_in_a_pipeline_saves_and_loads(spark, tmp_path):
    df = spark.range(100).selectExpr("id as x", "if(id < 50, 'low', 'high') as label")
    fitted = Pipeline(stages=[NeuralClassifier(featuresCols=["x"], epochs=20)]).fit(df)
    fitted.save(path := str(tmp_path / "pipeline"))
    rows = PipelineModel.load(path).transform(df).collect()
    assert np.mean([row.prediction == row.label for row in rows]) > 0.9
    assert len(rows[0].probability) == 2
    fitted.stages[0].write().overwrite().save(path)
    assert st.load(path).predict({"x": [0]}).tolist() == ["low"]


@pytest.mark.soak
def test_a_regressor_checks_its_labels_and_calibrates_its_quantiles(spark):
    df = spark.range(300, numPartitions=2).selectExpr("id / 7 as x", "id + 30 * sin(id) as label")
    stage = NeuralRegressor(featuresCols=["x"], loss="quantile", members=3, epochs=5).fit(df)
    rows = stage.transform(df).collect()
    assert 0.7 < np.mean([row.quantiles[0] <= row.label <= row.quantiles[2] for row in rows]) < 0.9
    with pytest.raises(st.DataError, match="of 300 rows, column 'label' is out of range"):
        NeuralRegressor(featuresCols=["x"], loss="poisson").fit(df)


def test_predictions_replace_only_earlier_ones(spark, tmp_path):
    path = str(out := tmp_path / "scored here")
    for count in (3, 5):
        SparkOutput(spark, path, overwrite=True).write(
            spark.range(count).selectExpr("id AS prediction"), "parquet"
        )
    with pytest.MonkeyPatch.context() as patched, pytest.raises(st.StorageError, match="4 of 9"):
        patched.setattr("sparktrain.runtime.base.Platform.is_local", False)
        SparkOutput(spark, path, overwrite=True).write(
            spark.range(4).selectExpr("id AS prediction"), "parquet", 9
        )
    assert spark.read.parquet(path).count() == 5
    with pytest.raises(Exception, match="on purpose"):
        failing = spark.range(1).selectExpr("string(raise_error('on purpose')) AS prediction")
        SparkOutput(spark, path, overwrite=True).write(failing, "parquet")
    assert spark.read.parquet(path).count() == 5
    (out / "notes.txt").write_text("mine")
    with pytest.raises(st.StorageError, match=r"also holds notes\.txt"):
        SparkOutput(spark, path, overwrite=True).write(
            spark.range(1).selectExpr("id AS prediction"), "parquet"
        )
    with pytest.raises(st.StorageError, match="is a file"):
        SparkOutput(spark, str(out / "notes.txt"), overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_raw_rows_and_several_outputs(spark):
    df = spark.range(60).selectExpr(
        "repeat('a', id % 6) AS text", "if(id % 6 > 2, 'long', 'short') AS kind"
    )
    heads = nn.Branches({"kind": nn.Linear(1, 2), "spare": nn.Linear(1, 1)}, join=None)
    fitting = trainer(
        heads,
        loss={"kind": nn.CrossEntropyLoss()},
        metrics={"kind": [metrics.Accuracy()]},
        optimizer=optim.SGD(1.0),
    )

    def collate(batch):
        return np.array([[len(text) - 2.5] for text in batch["text"]])

    model = fitting.fit(
        df, features=["text"], label="kind", collate=collate, epochs=9, verbose=False
    )
    assert model.evaluate(df)["kind_accuracy"] == 1
    rows = model.transform(df).collect()
    assert [model.classes[np.argmax(row.prediction.kind)] for row in rows] == [
        row.kind for row in rows
    ]


def test_large_vocabularies(spark, monkeypatch, tmp_path):
    check_large_vocabularies(spark, monkeypatch, tmp_path)


def test_a_vocabulary_is_counted_trained_on_and_scored_with(spark):
    df = spark.range(90).selectExpr(
        "concat('u', id % 3) AS user", "id / 90 AS x", "double(id % 3) AS label"
    )
    users = st.Vocabulary.fit(df, "user")
    network = nn.Branches({"user": nn.Embedding(len(users), 1)})
    fitting = trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD(0.9), metrics=[])
    model = fitting.fit(
        df, features={"user": users, "x": "x"}, epochs=4, batch_size=10, verbose=False
    )
    rows = spark.createDataFrame([("u2", 0.0), ("u1", None)], "user string, x double")
    scored = model.transform(rows, on_invalid="null").collect()
    assert [row.prediction for row in scored] == [[pytest.approx(2, abs=0.01)], None]


def test_top_k(spark, monkeypatch):
    check_on_spark(spark, monkeypatch)


def test_sparks_evaluators_read_probabilities(spark):
    check_evaluators(spark)


@pytest.mark.soak
def test_the_latest_rows_and_contributions(spark):
    check_contributions_on_spark(spark)
