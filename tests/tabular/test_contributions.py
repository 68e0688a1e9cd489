"""Contributions are Shapley values against the model's reference rows, and add up to the score."""

import functools
import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NeuralClassifier, NeuralRanker, NeuralRegressor
from sparktrain.tabular.contributions import explainer
from sparktrain.tabular.contributions.shapley import AllCoalitions, AntitheticOrders
from tests.conftest import ROOT

SMALL = {"hiddenLayers": [8], "members": 2, "epochs": 2, "verbose": False}


def brute_force(score, row, references):
    """The mean of the steps of every order, from every reference row."""
    shares, orders = np.zeros(len(row)), list(itertools.permutations(range(len(row))))

    @functools.cache
    def mean(own):
        return score(np.where(np.isin(range(len(row)), list(own)), row, references)).mean()

    for order in orders:
        for taken, at in enumerate(order):
            shares[at] += mean(frozenset(order[: taken + 1])) - mean(frozenset(order[:taken]))
    return shares / len(orders)


def total(why):
    return why["base"] + sum(why["columns"].values())


@pytest.mark.parametrize(
    ("kind", "score", "is_exact"),
    [
        (AllCoalitions, lambda x: np.tanh(x.prod(axis=1) + x[:, 0]), True),
        (AntitheticOrders, lambda x: np.abs(x[:, 0] - x[:, 3]) + x[:, 1] * x[:, 2] ** 2, True),
        (AntitheticOrders, lambda x: np.tanh(x.prod(axis=1) + x[:, 0]), False),
    ],
)
def test_a_plan_gives_shapley_values(kind, score, is_exact):
    row, *references = np.random.default_rng(0).normal(size=(4, 4))
    plan, references = kind(4, 3), np.array(references)
    references[0, :2], references[1, 3] = row[:2], row[3]
    numbers, is_own = plan.blends(np.arange(3 * plan.each))
    blends = np.where(is_own, row, references[numbers])
    stand_ins = plan.stand_ins(references != row)
    assert (blends[0] == row).all() and (blends[stand_ins] == blends).all()
    assert len(set(stand_ins)) <= len(blends) - 4
    base, shares = plan.shares(score(blends))
    assert (base, base + shares.sum()) == pytest.approx(
        (score(references).mean(), *score(row[None]))
    )
    assert np.allclose(shares, brute_force(score, row, references)) == is_exact


@pytest.fixture(scope="module")
def rows():
    rng, at = np.random.default_rng(0), np.arange(320)
    table = {
        "x": np.where(at % 4 == 0, np.nan, rng.normal(size=320)),
        "kind": np.where(at % 8 == 1, "rare", "usual"),
        "day": pd.date_range("2024-01-01", periods=320).date,
        "same": 1,
        "vector": list(rng.normal(size=(320, 3))),
        "tags": [["a", "b", "c"][: n % 4] for n in at],
        "note": [f"private {'late' if n % 3 else 'fine'}" for n in at],
        "z": rng.normal(size=320),
    }
    return pd.DataFrame(table).assign(label=lambda x: x.z * (x.kind == "rare") + at % 3)


@pytest.fixture(scope="module")
def stage(rows):
    return NeuralRegressor(featuresCols=list(rows)[:-1], textCols=["note"], **SMALL).fit(rows)


def test_a_models_values_are_those_of_brute_force_on_raw_rows(rows):
    """The reference rows are rebuilt of raw values, and all blends go through `predict`."""
    names = ["x", "z", "kind", "note"]
    model = NeuralRegressor(featuresCols=names, textCols=["note"], **SMALL).fit(rows).model
    x, z, kind, _ = model.fitted.table.used
    typical = [*x.typical, *z.typical, [kind.values[n - 2] for n in kind.typical], [""] * 16]
    assert (typical[0].count(None), typical[2].count("rare")) == (4, 2)
    orders = explainer.fixed_orders(4, 16, seed=1)
    references = np.take_along_axis(np.array(typical, object), orders, 1).T

    def score(blends):
        return model.predict(dict(zip(names, blends.T.tolist(), strict=True)))

    why = model.contributions(rows[1:2])
    expected = brute_force(score, rows[names].to_numpy()[1], references)
    np.testing.assert_allclose([why["columns"][name][0] for name in names], expected, atol=1e-5)
    assert why["base"] == pytest.approx(score(references).mean(), abs=1e-5)


def test_a_linear_truth_is_found():
    x = np.random.default_rng(0).normal(size=(1500, 8)) + np.arange(8)
    slopes = np.array([3, -2, 1, 0, 0, 0, 0.5, 0])
    table = pd.DataFrame(x, columns=list("abcdefgh")).assign(label=x @ slopes + 100)
    model = NeuralRegressor(featuresCols=list("abcdefgh"), **SMALL | {"epochs": 15}).fit(table)
    why = model.contributions(table[:30])
    errors = pd.DataFrame(why["columns"]).to_numpy() - ((x - x.mean(axis=0)) * slopes)[:30]
    assert np.abs(errors).mean() < 0.2 and abs(why["base"][0] - table.label.mean()) < 0.4


def test_each_kind_of_column_has_one_share_that_no_other_row_changes(rows, stage, tmp_path):
    why = stage.contributions(rows[:6])
    assert list(why["columns"]) == list(rows)[:-1]
    assert [name for name, one in why["columns"].items() if not one.any()] == ["same"]
    np.testing.assert_allclose([total(why), why["score"]], [stage.predict(rows[:6])] * 2, atol=1e-5)
    stage.copy().setContributionsCol("why").save(path := str(tmp_path / "stage"))
    alone = st.load(path).contributions(rows.iloc[5].to_dict())
    expected = {name: one[5] for name, one in why["columns"].items()}
    assert {name: one[0] for name, one in alone["columns"].items()} == expected
    loaded = type(stage).load(path)
    assert loaded.transform(rows[4:6]).why[5]["columns"] == expected
    assert (
        loaded.transform(pa.Table.from_pandas(rows[5:6]))["why"][0].as_py()["columns"] == expected
    )
    assert loaded.transform(rows[:0]).why.empty
    assert "private" not in repr(stage.model.fitted.table)


def test_long_rows_are_blended_a_few_at_a_time(rows, stage, monkeypatch):
    whole = pd.DataFrame(stage.contributions(rows[:2])["columns"])
    monkeypatch.setattr(explainer, "_MOST_VALUES", 200)
    np.testing.assert_allclose(
        pd.DataFrame(stage.contributions(rows[:2])["columns"]), whole, atol=1e-5
    )


@pytest.mark.parametrize("count", [2, 3])
def test_a_classifiers_score_is_the_log_odds(rows, count):
    rows = rows.assign(label=np.array(list("abc"))[np.arange(320) % count])
    stage = NeuralClassifier(featuresCols=["x", "z"], **SMALL).fit(rows)
    rows, log_odds = rows[:9], np.log(1 / (1 / stage.predictProbability(rows[:9]) - 1))
    stage.setThresholds([0.5, 0.5, 0.01][:count])
    assert count == 2 or set(stage.predict(rows)) == {"c"}
    np.testing.assert_allclose(total(stage.contributions(rows)), log_odds[:, -1], atol=1e-5)
    np.testing.assert_allclose(total(stage.contributions(rows, of="a")), log_odds[:, 0], atol=1e-5)
    with pytest.raises(st.ConfigurationError, match=r"of='z' is no class .* \['a', 'b'"):
        stage.contributions(rows, of="z")


def test_the_scores_of_other_objectives(rows):
    rows = rows.assign(label=np.arange(320) % 3, query=np.arange(320) // 4)
    some, given = rows[:4], {"featuresCols": ["x", "kind"], **SMALL}
    counts = NeuralRegressor(loss="poisson", offsetCol="z", **given).fit(rows)
    why = counts.contributions(some)
    np.testing.assert_allclose(total(why), np.log(counts.predict(some)), atol=1e-5)
    np.testing.assert_allclose(why["columns"]["z"], some.z, atol=1e-5)
    bands = NeuralRegressor(loss="quantile", quantiles=[0.1, 0.9], contributionsCol="why", **given)
    scored = (bands := bands.fit(rows)).transform(some)
    np.testing.assert_allclose(list(map(total, scored.why)), scored.prediction, atol=1e-5)
    upper = np.stack(bands.predict(some))[:, 1]
    np.testing.assert_allclose(total(bands.contributions(some, of=0.9)), upper, atol=1e-5)
    ranker = NeuralRanker(groupCol="query", **given).fit(rows)
    np.testing.assert_allclose(total(ranker.contributions(some)), ranker.predict(some), atol=1e-5)


def test_a_trainers_other_inputs_count_in_the_base_value(rows):
    table = st.TableEncoder.fit(rows, ["x", "kind"])
    inputs = nn.Branches({"table": table.layer(), "more": nn.Identity()})
    network = nn.Sequential(inputs, nn.Linear(table.width + 3, 2))
    trainer = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD(0.01))
    rows = rows.assign(pair=[[one, -one] for one in rows.z])
    model = trainer.fit(
        rows,
        features={"table": table, "more": "note"},
        collate=lambda batch: np.array([[len(x), "late" in x, 1] for x in batch["more"]], float),
        label="pair",
        verbose=False,
    )
    why = model.contributions(rows[:3], of=1)
    np.testing.assert_allclose(total(why), model.predict(rows[:3])[:, 1], atol=1e-5)
    assert (
        list(why["columns"]) == ["x", "kind"] and why["base"][0] != why["base"][1] == why["base"][2]
    )
    with pytest.raises(st.ConfigurationError, match="Choose it with of=, from 0 to 1"):
        model.contributions(rows[:3])


@pytest.mark.parametrize("head", ["named", "softmax"])
def test_a_trainers_classes_have_the_log_odds_of_predict_proba(rows, head):
    table, loss, label = st.TableEncoder.fit(rows, "x"), nn.CrossEntropyLoss(), "kind"
    if head == "named":
        last = nn.Branches({"k": nn.Identity()}, join=None)
        loss, label = {"k": loss}, {"k": label}
    else:
        last = st.TorchModule(pytest.importorskip("torch").nn.Softmax(dim=1))
    network = nn.Sequential(table.layer(), nn.Linear(table.width, 2), last)
    trainer = st.Trainer(network, loss=loss, optimizer=optim.SGD(0.01))
    model = trainer.fit(rows, features=table, label=label, verbose=False)
    classes = model.classes["k"] if head == "named" else model.classes
    first, second = model.predict_proba(rows[:3]).T
    why = model.contributions(rows[:3], of=classes[0])
    np.testing.assert_allclose(total(why), np.log(first / second), atol=1e-5)


def test_a_model_of_plain_numbers_is_refused():
    with pytest.raises(st.ConfigurationError, match="need a model of raw columns"):
        st.load(ROOT / "tests/fixtures/model-v2").contributions(np.zeros((1, 2)))


def test_a_released_model_has_one_typical_row():
    model = st.load(ROOT / "tests/fixtures/table-v2")
    stored = json.loads((ROOT / "tests/fixtures/table-v2.json").read_text())
    why, shares = model.contributions(stored["rows"]), np.array(stored["shares"])
    np.testing.assert_allclose(total(why), np.log(shares[:, 1] / shares[:, 0]), atol=1e-5)
    assert why["base"][0] == pytest.approx(why["base"][1]) and why["columns"]["x"].all()


def check_contributions_on_spark(spark):
    df = spark.range(0, 100, numPartitions=3).selectExpr(
        "date_from_unix_date(int(id / 5)) AS day", "id % 7 AS `a.b`", "1 AS base", "id AS label"
    )
    given = {"featuresCols": ["day", "a.b", "base"], "timeCol": "day", "contributionsCol": "why"}
    stage = NeuralRegressor(**given, **SMALL).fit(df)
    assert "the latest 15 rows by 'day'" in repr(stage.summary)
    scored = stage.transform(df).collect()
    local = stage.transform(df.toPandas())
    for row, why in zip(scored, local.why, strict=True):
        assert row.why.columns == pytest.approx(why["columns"], abs=1e-4)
        assert [row.why.score, total(row.why)] == pytest.approx([row.prediction] * 2, abs=1e-4)
    return df, stage


@pytest.mark.slow
def test_on_spark_and_in_a_stream(spark, tmp_path):
    df, stage = check_contributions_on_spark(spark)
    df.limit(4).write.parquet(path := str(tmp_path / "rows"))
    explained = stage.model.contributions(spark.readStream.schema(df.schema).parquet(path))
    shares = explained.selectExpr("explode(contributions.columns)").writeStream.format("memory")
    shares.queryName("shares").trigger(availableNow=True).start().awaitTermination()
    assert [row.key for row in spark.table("shares").collect()] == ["day", "a.b", "base"] * 4
