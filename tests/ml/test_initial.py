"""`initial=` in the estimators and on the command line."""

import datetime
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli.app import app
from sparktrain.ml import NetworkEstimator, NeuralClassifier, NeuralRegressor
from tests.conftest import ROOT
from tests.problems import bits


def sales(first_shop, shops):
    x, shop = np.random.default_rng(1).random(400), first_shop + np.arange(400) % shops
    return pd.DataFrame({"x": x, "shop": shop, "price": x + shop % 2})


@pytest.mark.slow
def test_known_shops_are_remembered_and_new_ones_are_learned(spark, tmp_path):
    options = {"featuresCols": ["x"], "categoricalCols": ["shop"], "labelCol": "price"}
    estimator = NeuralRegressor(**options, hiddenLayers=[16], members=2, epochs=20)
    yesterday = estimator.fit(sales(0, 4))
    NeuralRegressor(initial=yesterday, epochs=20, numWorkers=2).save(str(tmp_path / "saved"))
    today = NeuralRegressor.load(str(tmp_path / "saved")).fit(sales(2, 4))
    assert today.summary.columns["shop"] == "category, 6 values"
    assert today.getInitial() is None
    prices = today.predict([{"x": 0.5, "shop": shop} for shop in range(6)])
    assert prices[2:].tolist() == pytest.approx([0.5, 1.5] * 2, abs=0.2)
    assert prices[0] < 1 < prices[1]
    before, after = (
        x.model.weights["smooth.inputs.categories.0.weight"] for x in (yesterday, today)
    )
    assert (before[2:] == after[2:6]).all(axis=1).tolist() == [True, True, False, False]
    assert today.transform(spark.createDataFrame(sales(0, 4))).first().prediction is not None

    refusals = {
        "hiddenLayers is": {"hiddenLayers": [8]},
        "'x' is a feature of only one": {"featuresCols": ["shop"]},
        "categoricalCols is": {"categoricalCols": ["shop", "x"]},
    }
    for message, params in refusals.items():
        with pytest.raises(st.ConfigurationError, match=message):
            estimator.copy().setParams(initial=yesterday, **params).fit(sales(0, 4))
    with pytest.raises(st.ConfigurationError, match="must be a model of a NeuralClassifier"):
        NeuralClassifier(initial=yesterday).fit(sales(0, 4))


def test_a_model_of_the_release_goes_on():
    old = st.load(path := ROOT / "tests/fixtures/stage-v1")
    label = old.fitted.table.label.name
    columns = {"x": NOISE[:200], "kind": ["a", "new"] * 100, "day": datetime.date(2020, 1, 5)}
    df = pd.DataFrame(columns | {label: [old.classes[0], "third"] * 100})
    new = NeuralClassifier(initial=path, epochs=20).fit(df)
    assert new.classes == sorted([*old.classes, "third"])
    assert new.model.evaluate(df)["accuracy"] == 1
    assert "val_loss" not in new.history[-1]  # it may have been trained on any of these rows


def readings(label, **columns):
    rng = np.random.default_rng(len(columns))
    table = pd.DataFrame({"a": rng.normal(size=500), "b": rng.normal(size=500), "c": 1.0} | columns)
    return table.assign(label=label(table))


@pytest.fixture(scope="module")
def of_sums():
    estimator = NeuralRegressor(featuresCols=["a", "b", "c"], members=2, epochs=20)
    return estimator.fit(readings(lambda t: t.a + t.b))


NOISE = np.random.default_rng(9).normal(size=500)
OUTGROWN = {
    "a constant varies": readings(lambda t: t.a + t.b + 3 * t.c, c=NOISE),
    "far numbers": readings(lambda t: t.a + t.b, a=30 + 5 * NOISE),
    "gaps": readings(lambda t: (t.a + t.b).fillna(9), a=np.where(NOISE > 1, np.nan, NOISE)),
    "a larger label": readings(lambda t: 4000 + 1000 * (t.a + t.b)),
    "a smaller label": readings(lambda t: (t.a + t.b) / 1000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTGROWN)
def test_rows_that_have_outgrown_the_encoding_are_learned(of_sums, name):
    table = OUTGROWN[name]
    new = NeuralRegressor(initial=of_sums, epochs=40).fit(table)
    assert np.sqrt(np.mean((new.predict(table) - table.label) ** 2)) < 0.1 * table.label.std()


@pytest.mark.slow
def test_a_checkpoint_of_format_2_goes_on_as_it_began(spark, tmp_path):
    """The fixture's fit had one epoch, and went on from `stage-v1` with these rows."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v2-initial", tmp_path / "run")
    old = st.load(path := ROOT / "tests/fixtures/stage-v1")
    columns = "id / 50 AS x", "if(id % 2 = 0, 'a', 'new') AS kind", "date'2021-01-05' AS day"
    label = f"if(id % 2 = 0, '{old.classes[0]}', 'third') AS {old.fitted.table.label.name}"
    estimator = NeuralClassifier(initial=path, epochs=2, checkpoint=str(tmp_path / "run"))
    history = estimator.fit(spark.range(200).selectExpr(*columns, label)).history
    assert ([one["kind"] for one in history.events], len(history)) == (["resume"], 2)


def test_a_label_of_strings_gains_a_class():
    def fit(classes, labels, **options):
        df = pd.DataFrame({"features": np.arange(60) / 60, "label": list(labels) * 20})
        loss, still = nn.CrossEntropyLoss(), optim.SGD(0.0)
        return st.Trainer(nn.Linear(1, classes), loss=loss, optimizer=still).fit(df, **options)

    old = fit(2, "zmm")
    new = fit(3, "zaa", initial=old)
    assert new.classes == ["m", "z", "a"]
    assert new.weights["bias"][:2].tolist() == old.weights["bias"].tolist()


def test_a_network_of_ones_own_goes_on():
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    estimator = NetworkEstimator(trainer, featuresCols=["x"], labelCol="price", epochs=1)
    first = estimator.fit(sales(0, 1))
    second = estimator.setParams(initial=first, learningRate=0).fit(sales(0, 1))
    assert bits(second.model.weights) == bits(first.model.weights)


@pytest.mark.slow
def test_the_command_reads_the_new_file_as_the_model_says(spark, tmp_path):
    def run(words):
        return CliRunner().invoke(app, words.format(tmp_path).split())

    old = [f"0{n % 2};{n % 9},5;{'ab'[n % 2]};7" for n in range(120)]
    new = [f"{'ABC'[n % 3]};{n % 3};1,250;x;{n % 5}" for n in range(120)]  # saved by a spreadsheet
    (tmp_path / "old.csv").write_text("\n".join(["zip;size;kind;floor", *old]))
    (tmp_path / "new.csv").write_text("\n".join(["Kind;ZIP;size;extra;floor", *new]))
    assert run("train {0}/old.csv --label kind --epochs 10 --out {0}/model").exit_code == 0
    going_on = "train {0}/new.csv --initial {0}/model --out {0}/model --overwrite --epochs 40"
    refused = run(going_on + " --categorical size")
    assert (refused.exit_code, "takes it for a number" in refused.stderr) == (2, True)
    result = run(going_on + " --json")
    assert "lacks column 'extra'" in result.stderr
    summary = json.loads(result.stdout)
    assert (summary["columns"]["zip"], summary["score"]) == ("category, 3 values", 1)
    assert summary["columns"]["floor"] == "number"
    rows = [{"zip": code, "size": "2,5", "floor": 2} for code in ("00", "01", "2")]
    assert st.load(tmp_path / "model").predict(rows).tolist() == ["a", "b", "C"]


def test_a_vector_that_has_outgrown_its_scale_is_learned():
    def table(center, scale):
        values = np.random.default_rng(scale).normal([0, center, 0], [1, scale, 1], (500, 3))
        return pd.DataFrame({"features": values.tolist(), "label": values.sum(axis=1)})

    old = NeuralRegressor(members=1, epochs=20).fit(table(0, 1))
    new = NeuralRegressor(initial=old, epochs=40).fit(rows := table(40, 15))
    assert np.sqrt(np.mean((new.predict(rows) - rows.label) ** 2)) < 0.1 * rows.label.std()
