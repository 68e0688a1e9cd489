"""The ranker, against PyTorch's gradient and scikit-learn's NDCG, and in any order of its rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.ragged import MOST_GROUP_ROWS
from sparktrain.data.shards.groups import whole_groups
from sparktrain.ml import NDCGEvaluator, NeuralRanker, NeuralRankingModel, NeuralRegressor
from sparktrain.tabular.columns.labels.relevance import ListwiseSoftmaxLoss
from sparktrain.tabular.members import EachMember
from sparktrain.trainer import rows_to_stage

FEATURES = ["price", "taste", "brand", "noise", "mood"]


def searches(groups=60, seed=0):
    """Each user prefers high or low prices by their taste. Their mood lifts all their grades."""
    rng = np.random.default_rng(seed)
    query = np.repeat(np.arange(groups), rng.integers(1, 12, groups))
    taste, mood = rng.choice([-1.0, 1.0], groups)[query], rng.normal(size=groups)[query]
    price, noise = rng.normal(size=(2, len(query)))
    brand = rng.integers(0, 4, len(query))
    relevance = np.clip(np.round(taste * price + (brand == 2) + mood / 2), 0, 3)
    columns = {
        "price": price,
        "taste": taste,
        "brand": brand.astype(str),
        "noise": noise,
        "mood": mood,
    }
    others = {
        "query": [f"q{seed} {x}" for x in query],
        "relevance": relevance,
        "trust": query % 3 + 0.5,
    }
    return pd.DataFrame(columns | others).sample(frac=1, random_state=seed, ignore_index=True)


def ranker(**params):
    usual = {
        "featuresCols": FEATURES,
        "labelCol": "relevance",
        "groupCol": "query",
        "verbose": False,
    }
    return NeuralRanker(**usual | {"hiddenLayers": [16], "members": 2, "epochs": 2} | params)


def sklearns_ndcg(rows, scores, k, weight=None):
    ndcg_score = pytest.importorskip("sklearn.metrics").ndcg_score
    groups = [x for _, x in rows.assign(score=scores).groupby("query") if x.relevance.any()]
    each = [ndcg_score([x.relevance], [x.score], k=k) if len(x) > 1 else 1 for x in groups]
    return np.average(each, weights=[x[weight].iloc[0] for x in groups] if weight else None)


def assert_same_weights(one, other, tolerance=0.0):
    for name, array in one.model.weights.items():
        np.testing.assert_allclose(other.model.weights[name], array, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def fitted():
    return ranker(epochs=12, k=3, weightCol="trust", learningRate=0.02).fit(searches(200))


@pytest.mark.parametrize(
    ("workers", "members", "micro_batch"),
    [(1, 1, None), (1, 2, 7), pytest.param(3, 2, None, marks=pytest.mark.slow)],
)
def test_the_loss_and_its_gradient_are_pytorchs(workers, members, micro_batch):
    torch = pytest.importorskip("torch")
    rows, names, loss = searches(30), ["price", "taste", "noise"], ListwiseSoftmaxLoss()

    def after_a_step(rate):
        trainer = st.Trainer(
            nn.Linear(3, members, bias=False),
            loss=loss if members == 1 else EachMember(loss, None),
            optimizer=optim.SGD(rate),
            strategy=st.RingAllReduce(workers=workers if rate else 1),
            dtype="float64",
            micro_batch_size=micro_batch,
        )
        columns = {"features": names, "label": "relevance", "weight": "trust", "group": "query"}
        staged = rows_to_stage(trainer, rows, **columns)
        try:
            return trainer.fit(staged, batch_size=30, verbose=False)
        finally:
            staged.close()

    before, after = after_a_step(0), after_a_step(1)
    weight = torch.tensor(before.weights["weight"], requires_grad=True)
    total = count = 0
    for _, group in rows.groupby("query"):
        if (gains := torch.tensor(group.relevance.to_numpy())).any():
            scores = weight @ torch.tensor(group[names].to_numpy()).T
            shares = (gains / gains.sum()).expand_as(scores)
            divergence = torch.nn.functional.kl_div(scores.log_softmax(1), shares, reduction="sum")
            own = divergence + 1e-3 * scores.mean(1).square().sum()
            total, count = total + group.trust.iloc[0] * own, count + group.trust.iloc[0]
    (total / count).backward()  # each member has the gradient of its own loss
    assert after.history[0]["loss"] == pytest.approx(total.item() / count / members, rel=1e-12)
    step = before.weights["weight"] - after.weights["weight"]
    np.testing.assert_allclose(step, weight.grad, atol=1e-12)


def test_it_learns_and_measures_as_scikit_learn_does(fitted):
    rows = searches(seed=1)
    scores, found = fitted.predict(rows[FEATURES]), fitted.evaluate(rows)
    assert found["ndcg"] == pytest.approx(sklearns_ndcg(rows, scores, 3, "trust"))
    assert found["baseline_ndcg"] == pytest.approx(sklearns_ndcg(rows, 0, 3, "trust"))
    evaluator = NDCGEvaluator(groupCol="query", labelCol="relevance").setK(3).setWeightCol("trust")
    for table in (rows.assign(prediction=scores), rows.assign(prediction=scores.round())):
        expected = sklearns_ndcg(table, table.prediction, 3, "trust")
        assert evaluator.evaluate(pa.Table.from_pandas(table)) == pytest.approx(expected)

    summary = fitted.summary
    assert summary.metric == "ndcg" and summary.score > summary.baseline + 0.2
    assert f"Held-out NDCG@3 {summary.score:.4g} (in random order: " in repr(summary)


def test_importances_credit_no_column_that_only_lifts_a_group(fitted):
    rises = fitted.importances(searches(200, seed=1))
    assert {*list(rises)[:2]} == {"price", "taste"}
    assert max(rises["mood"], rises["noise"]) < rises["taste"] / 4
    with pytest.raises(st.DataError, match="named by a single value"):
        fitted.importances(searches(3).assign(query=lambda x: [[1]] * len(x)))


def test_it_scores_rows_without_groups_wherever_it_goes(fitted, tmp_path):
    rows = searches(5, seed=2)
    scores = fitted.transform(rows[FEATURES]).prediction.to_numpy()
    fitted.save(path := str(tmp_path / "stage"))
    loaded = NeuralRankingModel.load(path)
    assert loaded.evaluate(rows) == fitted.evaluate(rows) and loaded.getK() == 3
    assert st.load(path).predict(rows[FEATURES].iloc[0].to_dict()) == pytest.approx(
        scores[:1], 1e-4
    )

    why = loaded.setContributionsCol("why").transform(rows[FEATURES]).why
    totals = [one["base"] + sum(one["columns"].values()) for one in why]
    np.testing.assert_allclose(totals, scores, atol=1e-4)

    onnxruntime = pytest.importorskip("onnxruntime")
    fitted.to_onnx(tmp_path / "ranker.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "ranker.onnx")
    (served,) = session.run(None, {x.name: rows[x.name].to_numpy() for x in session.get_inputs()})
    np.testing.assert_allclose(served, scores, atol=1e-4)


def with_words(rows):
    """Sparse inputs, and a category with so many values that some are hidden."""
    return rows.assign(note="about " + rows.brand, shop=(rows.price * 8).round().astype(str))


WORDY = {"textCols": ["note"], "categoricalCols": ["shop"], "weightCol": "trust", "dropout": 0.3}
WORDY |= {"batchSize": 16}


def test_the_order_of_rows_changes_no_bit_and_a_resume_none(tmp_path):
    rows = with_words(searches())
    whole = ranker(**WORDY, validationFraction=0).fit(rows)
    going_on = ranker(**WORDY, validationFraction=0, checkpoint=str(tmp_path))
    going_on.fit(rows[::-1], {going_on.epochs: 1})
    resumed = going_on.fit(rows.sort_values("noise"))
    assert [event["kind"] for event in resumed.history.events] == ["resume"]
    assert_same_weights(whole, resumed)


@pytest.mark.slow
def test_three_workers_compute_what_one_does():
    """Two of them have no held-out group, and none of an epoch's last batch."""
    rows = with_words(searches(50)).assign(mark=lambda x: x["query"] == "q0 0")
    estimator = ranker(**WORDY, validationIndicatorCol="mark")
    one, three = (estimator.setNumWorkers(count).fit(rows) for count in (1, 3))
    assert len(three.model.timeline.ranks) == 3
    assert_same_weights(one, three, 1e-5)


@pytest.mark.slow
def test_spark_gives_the_same_model(spark):
    check_on_spark(spark, workers=1)


def check_on_spark(spark, workers):
    rows = with_words(searches())
    df = spark.createDataFrame(rows).repartition(3)
    local = ranker(**WORDY).fit(rows)
    on_spark = Pipeline(stages=[ranker(**WORDY, numWorkers=workers)]).fit(df).stages[0]
    assert_same_weights(local, on_spark, 1e-5)
    assert on_spark.evaluate(df) == pytest.approx(local.evaluate(rows), abs=1e-4)


@pytest.mark.soak
def test_a_cross_validator_picks_by_ndcg(spark, tmp_path):
    check_tuning(spark, tmp_path)


def check_tuning(spark, tmp_path):
    df = spark.createDataFrame(searches(200)).selectExpr("*", "pmod(hash(query), 2) AS fold")
    estimator = ranker(epochs=10, numWorkers=1)
    tuner = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=[{estimator.learningRate: rate} for rate in (1e-9, 0.02)],
        evaluator=NDCGEvaluator(groupCol="query", labelCol="relevance", k=3),
        numFolds=2,
        foldCol="fold",
    )
    tuner.fit(df).save(path := str(tmp_path / "tuned"))
    tuned = CrossValidatorModel.load(path)
    assert tuned.bestModel.getLearningRate() == 0.02
    scored = tuned.transform(df)
    expected = sklearns_ndcg(rows := scored.toPandas(), rows.prediction, 3)
    assert tuned.getEvaluator().evaluate(scored) == pytest.approx(expected)
    assert {*list(tuned.bestModel.importances(df))[:2]} == {"price", "taste"}


@pytest.mark.soak
def test_distbelief_learns_to_rank(spark):
    estimator = ranker(strategy="DistBelief", numWorkers=2, epochs=20, learningRate=0.02, k=3)
    summary = estimator.fit(spark.createDataFrame(searches(200))).summary
    assert summary.score > summary.baseline + 0.1


def test_a_group_is_whole_across_tables():
    parts = ([1, 1], [1], [1, 2, 2], [3], [3, 4])
    tables = whole_groups(({"id": pa.array(part)} for part in parts), "id")
    assert [x["id"].to_pylist() for x in tables] == [[1, 1, 1, 1], [2, 2], [3, 3], [4]]


def test_a_marked_row_holds_out_its_group_and_no_other(capsys):
    rows = searches()
    rows["group"] = 2**62 + rows["query"].str[3:].astype(int)  # as doubles, they are all equal
    is_held_out = rows.group < 2**62 + 20
    rows["mark"] = is_held_out & ~rows.group.duplicated()
    estimator = ranker(validationIndicatorCol="mark", verbose=True)
    estimator.clear(estimator.groupCol)
    fitted = estimator.fit(rows)
    assert fitted.summary.score == pytest.approx(fitted.evaluate(rows[is_held_out])["ndcg"])
    assert "Training on 40 groups" in capsys.readouterr().err


def test_no_group_of_another_column_is_surely_unseen(fitted, caplog):
    rows = searches(200).assign(visit=lambda x: x.index // 5)
    params = {"groupCol": "visit", "epochs": 1, "verbose": False}
    assert "val_loss" not in NeuralRanker(initial=fitted, **params).fit(rows).history[-1]
    assert "No rows are held out" in caplog.text


def test_it_goes_on_from_a_ranker_and_by_time(fitted):
    rows = searches(seed=3).assign(clicked=lambda x: x.relevance > 0)
    rows["day"] = rows["query"].str[3:].astype(int)
    params = {
        "labelCol": "clicked",
        "timeCol": "day",
        "epochs": 1,
        "learningRate": 1e-9,
        "verbose": False,
    }
    updated = NeuralRanker(initial=fitted, **params).fit(rows)
    assert updated.getGroupCol() == "query" and "Held-out NDCG@10" in repr(updated.summary)
    np.testing.assert_allclose(updated.predict(rows), fitted.predict(rows), atol=1e-3)
    with pytest.raises(st.ConfigurationError, match="must be a model of a NeuralRegressor"):
        NeuralRegressor(initial=fitted).fit(rows)


def test_a_few_large_groups_are_all_trained_on():
    rows = searches(300).assign(query=lambda x: x.index % 3)
    rows.loc[:4, ["query", "relevance"]] = np.nan, 1
    fitted = ranker(handleInvalid="skip").fit(rows)
    assert fitted.history[-1]["rows"] == 3 and "Training NDCG@10" in repr(fitted.summary)


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        ({"query": lambda x: x["query"].where(x.index > 0)}, {}, "Every row needs a group"),
        ({"query": None}, {}, "Every row needs a group"),
        ({"query": lambda x: [[1]] * len(x)}, {}, "named by a single value"),
        ({"query": lambda x: x.index}, {}, "none of the 3.. in column 'query'"),
        ({"relevance": 0}, {}, "none of the 60 in column 'query'"),
        ({"relevance": lambda x: x.relevance - (x.index == 9) * 9}, {}, "In 1 of .* from 0 up"),
        ({"relevance": "good"}, {}, "Cast it to a number"),
        ({"trust": lambda x: x.index}, {"weightCol": "trust"}, "that of a whole group"),
        ({"mark": True}, {"validationIndicatorCol": "mark"}, "No training group"),
        ({"mark": False}, {"validationIndicatorCol": "mark"}, "No held-out group"),
        ({}, {"groupCol": "relevance"}, "both groupCol and labelCol"),
        ({}, {"groupCol": ""}, "needs groupCol"),
        ({}, {"k": 0}, "k must be"),
    ],
)
def test_bad_input_is_refused(change, params, message):
    with pytest.raises((st.DataError, st.ConfigurationError), match=message):
        ranker(**params).fit(searches().assign(**change))


def test_one_large_group_takes_little_room_among_small_ones():
    at = np.arange(MOST_GROUP_ROWS + 1000)
    rows = pd.DataFrame({"query": np.minimum(at // 2, 500), "x": at % 7, "relevance": at % 2})
    tracemalloc.start()
    try:
        stage = ranker(featuresCols=["x"], members=1, epochs=1, batchSize=501).fit(rows)
        scores = stage.evaluate(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * 8 * 501 * MOST_GROUP_ROWS  # with all groups padded at once, it is over 10
    evaluator = NDCGEvaluator(groupCol="query", labelCol="relevance")
    assert scores["ndcg"] == pytest.approx(evaluator.evaluate(stage.transform(rows)), abs=1e-3)


def test_a_group_has_a_limit(fitted):
    rows = searches().sample(MOST_GROUP_ROWS + 1, replace=True, random_state=0).assign(trust=1)
    assert fitted.evaluate(rows[1:].assign(query="all"))["ndcg"] > 0.5
    with pytest.raises(st.DataError, match="up to 10,000 rows, but all in column 'query' has more"):
        ranker().fit(rows.assign(query="all"))
