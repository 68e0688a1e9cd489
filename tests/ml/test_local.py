"""The estimators on pandas and Arrow: no JVM, and the same result as on Spark."""

import datetime
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import (
    NetworkEstimator,
    NeuralClassificationModel,
    NeuralClassifier,
    NeuralRegressor,
)
from sparktrain.ml.trials import SharedRows
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.defaults import Defaults
from sparktrain.tabular.fitting.rows import FEATURES_KEY, KEY, LocalRows
from sparktrain.tabular.fitting.spark_rows import SparkRows
from tests.conftest import ROOT
from tests.problems import assert_close, bits
from tests.tabular import test_types

TEXTS = ["", " True ", "007", "7.0", "3d", "1e23", "NaN", "-inf", "1_0", "\xc9t\xe9", "x" * 31]
TYPES = {
    "tinyint": [-3, 0, 127],
    "int": [-(2**31), 7],
    "bigint": [2**62 + 1, -1, 7],
    "boolean": [True, False],
    "float": [0.1, -0.0, float("nan"), 3.0],
    "double": [0.1, -0.0, float("nan"), 1e300],
    "decimal(9, 2)": [Decimal("-1.50"), Decimal("7.00")],
    "decimal(38, 1)": [Decimal(x) for x in ("-12.8", "12.8", "0.0", "9" * 37 + ".5")],
    "string": [*TEXTS, *("some words " * n for n in (3, 4, 7, 30))],
    "date": [datetime.date(1969, 12, 31), datetime.date(2024, 2, 29)],
    "timestamp": [datetime.datetime(2024, 2, 29, 1, 2, 3, 4, datetime.timezone.utc)],
    "array<double>": [[], [1.5, None, 2.0], [0.1]],
    "array<int>": [[1, 2], [3]],
    "array<string>": [["a", None, "bc" * 20], []],
    "array<array<bigint>>": [[[1], [2, 3]], [[]]],
}
READINGS = {
    "number": ["tinyint", "bigint", "boolean", "float", "double", "decimal(9, 2)"],
    "id": [name for name in TYPES if not name.startswith(("array", "timestamp"))],
    "numbers": ["array<double>", "array<int>"],
    "codes": ["array<int>", "array<string>"],
    "timestamp": ["timestamp"],
}


@pytest.mark.slow
def test_rows_of_every_type_hash_as_in_spark(spark):
    cycles = [[*values, None] for values in TYPES.values()]
    records = [(at, *(one[at % len(one)] for one in cycles)) for at in range(16)]
    schema = ", ".join(["at int", *(f"`{name}` {name}" for name in TYPES)])
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), None, Vectors.dense(0, 0)] * 4
    df = spark.createDataFrame(records, schema)
    df = df.join(spark.createDataFrame(list(enumerate(vectors)), ["at", "vector"]), "at")
    frame = frame_of(df.coalesce(1).sortWithinPartitions("at"))
    names = frame.schema.names
    table = arrow_of(frame.data.drop("vector"))
    table = table.append_column("vector", frame_of(pd.DataFrame({"v": vectors})).data["v"])

    def hashes(rows):
        with SharedRows(table).in_use() as shared:
            keyed = shared.once("keyed", lambda held: rows.with_keys(names, 9, 5, held))
            keyed = shared.once("prepared", lambda held: keyed.prepare(Defaults(16), held))
            rows = keyed.rows.with_column("draw", keyed.rows.draw(KEY, 1))
            for reading, columns in READINGS.items():
                rows = rows.with_hashes(f"as {reading}", dict.fromkeys(columns, reading))
            wanted = [KEY, FEATURES_KEY, "draw", *(f"as {reading}" for reading in READINGS)]
            found = rows.frame.data.select(wanted)
            found = found if isinstance(found, pa.Table) else arrow_of(found)
            return found.to_pydict(), {**vars(keyed), "rows": None}

    assert hashes(LocalRows(frame_of(table))) == hashes(SparkRows(frame.data))


def arrow_of(df):
    return pa.Table.from_batches(df._collect_as_arrow())


def shops(count, first=0):
    """A third of the rows are copies."""
    at = np.arange(first, first + count) % (first + 2 * count // 3)
    x = np.sin(at)
    return pd.DataFrame(
        {
            "x": np.where(at % 11 == 0, np.nan, x),
            "town": [f"town {n % 5}" for n in at],
            "shop": at % 7 * 1000,
            "weight": 1.0 + at % 3,
            "marked": at % 4 == 0,
            "amount": x + at % 7,
            "label": np.where(x + at % 7 > 3, "high", "low"),
        }
    )


def assert_same(local, on_spark):
    assert local.model.fitted.parts["seen_rows"] == on_spark.model.fitted.parts["seen_rows"]
    assert [one["rows"] for one in local.history] == [one["rows"] for one in on_spark.history]
    assert local.summary.score == pytest.approx(on_spark.summary.score, abs=1e-5)
    assert_close(local.model.weights, on_spark.model.weights, 1e-5)


RAW = {"featuresCols": ["x", "town"], "categoricalCols": ["shop"], "hiddenLayers": [4]}
LINE = st.Trainer(nn.Linear(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.01))
NUMBERS = {"featuresCols": ["x", "weight"], "labelCol": "amount", "handleInvalid": "skip"}
ESTIMATORS = {
    "members": NeuralClassifier(**RAW, members=3, weightCol="weight"),
    "held out": NeuralRegressor(**RAW, labelCol="amount", validationFraction=0.3, seed=3),
    "marked": NeuralClassifier(**RAW, members=1, validationIndicatorCol="marked"),
    "few kinds of row": NeuralClassifier(featuresCols=["town"], members=1),
    "own network": NetworkEstimator(LINE, **NUMBERS, validationFraction=0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_fit_and_a_warm_start_give_the_weights_that_spark_gives(spark, name):
    estimator = ESTIMATORS[name].copy().setParams(epochs=2, verbose=False)
    for table in (shops(300), shops(450, first=100)):
        local, on_spark = estimator.fit(table), estimator.fit(spark.createDataFrame(table))
        assert_same(local, on_spark)
        assert "val_loss" in local.history[-1]
        estimator.setParams(initial=on_spark, seed=1)


@pytest.mark.slow
def test_a_large_table_is_sampled_as_on_spark(spark, monkeypatch):
    monkeypatch.setattr("sparktrain.tabular.fitting.rows._SAMPLE_ROWS", 200)
    monkeypatch.setattr("sparktrain.tabular.fitting.rows._COUNTED_ROWS", 300)
    table, estimator = shops(900), NeuralClassifier(**RAW, epochs=1, members=1)
    df = spark.createDataFrame(table)
    assert_same(estimator.fit(pa.Table.from_pandas(table)), estimator.fit(df))


@pytest.mark.parametrize("kinds", [3, 59, 60, 5000, 20_000])
def test_a_large_tables_distinct_rows_are_estimated_and_few_are_counted(kinds, monkeypatch):
    monkeypatch.setattr("sparktrain.tabular.fitting.rows._COUNTED_ROWS", 2000)
    rows = LocalRows(frame_of(pa.table({"x": np.arange(20_000) % kinds, "y": range(20_000)})))
    keyed = rows.with_keys(["x", "y"], 1, 0, None)
    prepared = keyed.prepare(Defaults(20_000), None)
    assert prepared.distinct_features == pytest.approx(kinds, rel=0.15 * (kinds > 60))
    assert prepared.rows is keyed.rows  # none is a copy


def test_params_take_what_pandas_and_pathlib_give_and_a_stage_can_be_pickled(tmp_path):
    table, unset = shops(90), dict.fromkeys(["hiddenLayers", "strategy"])
    estimator = NeuralClassifier(featuresCols=table.columns[:2], checkpoint=tmp_path, **unset)
    fitted = pickle.loads(pickle.dumps(estimator.setEpochs(1))).fit(table)
    again = pickle.loads(pickle.dumps(fitted))
    assert (again.getFeaturesCols(), again.getCheckpoint()) == (["x", "town"], str(tmp_path))
    assert (again.predictProbability(table) == fitted.predictProbability(table)).all()


WITHOUT_JVM = """
import sys
import numpy as np, pyarrow as pa
import sparktrain as st
from sparktrain.ml.options import Options
from sparktrain.ml.table_fit import fit_table

table = pa.table({"x": np.arange(90.0), "label": ["a", "b", "c"] * 30})
fit_table(table, Options.of(featuresCols=["x"], epochs=1), classifies=True)
assert "pyspark" not in sys.modules

from pyspark import SparkContext
from sparktrain.ml import NeuralClassificationModel, NeuralClassifier

fitted = NeuralClassifier(featuresCols=["x"], epochs=1).fit(table)
NeuralClassificationModel.load(sys.argv[1]).save("stage")
try:
    fitted.save("stage")
    sys.exit("It was overwritten.")
except st.StorageError:
    fitted.setPredictionCol("new").write().overwrite().save("stage")
loaded = NeuralClassificationModel.load("stage")
assert (loaded.predictProbability(table) == fitted.predictProbability(table)).all()
NeuralClassifier(initial=loaded, epochs=1).save("estimator")
NeuralClassifier.load("estimator").fit(table)
assert SparkContext._gateway is None
"""


@pytest.mark.slow
def test_a_stage_is_fitted_saved_and_loaded_with_no_jvm_and_spark_opens_it(spark, tmp_path):
    command = [sys.executable, "-c", WITHOUT_JVM, str(ROOT / "tests/fixtures/stage-v2")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert sorted(one.name[:4] for one in (tmp_path / "stage").iterdir()) == ["data", "meta"]
    stage = NeuralClassificationModel.load(str(tmp_path / "stage"))
    assert (stage.getPredictionCol(), stage.classes) == ("new", ["a", "b", "c"])
    assert bits(stage.model.weights) == bits(st.load(tmp_path / "stage").weights)


@pytest.mark.parametrize("form", [pd.DataFrame, pa.Table.from_pandas])
def test_transform_gives_a_table_the_columns_that_a_dataframe_gets(form):
    table = shops(90)
    fitted = NeuralClassifier(**RAW, epochs=1, handleInvalid="skip").fit(form(table))
    scored, complete = fitted.transform(form(table)), table.dropna()
    assert type(scored) is type(form(table))
    scored = scored.to_pandas() if isinstance(scored, pa.Table) else scored
    assert list(scored) == [*table, "rawPrediction", "probability", "prediction"]
    assert scored.prediction.tolist() == fitted.predict(complete).tolist()
    np.testing.assert_allclose(np.stack(scored.probability), fitted.predictProbability(complete))


def test_a_callback_gets_the_model_with_its_seen_rows():
    class Keeps(st.Callback):
        def on_end(self, model):
            self.parts = dict(model.fitted.parts)

    fitted = NeuralClassifier(**RAW, epochs=1, callbacks=[keeps := Keeps()]).fit(shops(90))
    assert keeps.parts["seen_rows"] == fitted.model.fitted.parts["seen_rows"]


@pytest.mark.soak
def test_durations_and_structs_are_hashed_as_in_spark(spark):
    df, features = test_types.in_spark(spark)
    there, here = (
        test_types.estimated(rows, features, handleInvalid="skip", numWorkers=1)
        for rows in (df, test_types.ROWS)
    )
    assert there.fitted.parts["seen_rows"] == here.fitted.parts["seen_rows"]
    assert st.Vocabulary.fit(df, "home.lease.term").values == [0, 1, 2, 3, 4]
