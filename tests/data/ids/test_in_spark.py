"""Vocabularies on the cluster, from counting to tomorrow's fit."""

import numpy as np
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli.app import app

pytestmark = pytest.mark.slow


def views(spark, users):
    """A user likes the items of one of three genres."""
    df = spark.range(600, numPartitions=2).selectExpr(f"id % {users} AS u", "int(id / 7) % 4 AS at")
    return df.selectExpr(
        "concat('u', u) AS `user id`",
        "u % 3 + 3 * at AS item",
        "array_repeat(concat('genre', u % 3), int(at)) AS tags",
    )


def fit(df, users, items, tags, **options):
    bag = nn.EmbeddingBag(len(tags), 4, padding_idx=0, std=0.1)
    movie = nn.Branches({"item": nn.Embedding(len(items), 4, std=0.1), "tags": bag}, join="sum")
    trainer = st.Trainer(
        nn.Branches({"user": nn.Embedding(len(users), 4, std=0.1), "movie": movie}, join=None),
        loss=nn.InBatchSoftmaxLoss(),
        optimizer=optim.Adam(0.05),
        strategy=st.RingAllReduce(workers=2),
    )
    options = {"label": None, "epochs": 4, "batch_size": 50, "verbose": False} | options
    return trainer.fit(df, features={"user": users, "item": items, "tags": tags}, **options)


def test_two_towers_from_raw_ids_to_vectors_and_on_to_the_next_day(spark, tmp_path):
    df, later = views(spark, 12), views(spark, 15).where("`user id` != 'u0'")
    ids = [st.Vocabulary.fit(df, name) for name in ("user id", "item", "tags")]
    fit(df, *ids).save(tmp_path)
    model = st.load(tmp_path)
    movies = model.transform(df.select("item", "tags").distinct(), method="movie").collect()
    for user in range(12):
        (taste,) = model.predict({"user id": f"u{user}"}, method="user")
        assert max(movies, key=lambda movie: taste @ movie.prediction).item % 3 == user % 3
    assert model.evaluate(df.limit(50))["loss"] < np.log(50) - 0.8

    users = model.vocabularies["user"].extend(later)
    assert users.values == [*ids[0].values, "u12", "u13", "u14"]
    tomorrow = fit(later, users, *ids[1:], initial=model, epochs=1)
    before, after = (x.predict({"user": ["u0", "u1"]}, method="user") for x in (model, tomorrow))
    assert (before == after).all(axis=1).tolist() == [True, False]
    with pytest.raises(st.ConfigurationError, match="other numbers than in initial"):
        fit(later, st.Vocabulary.fit(later, "user id"), *ids[1:], initial=model)
    with pytest.raises(st.ConfigurationError, match="label=None"):
        fit(df, *ids, label="item")
    with pytest.raises(st.DataError, match=r"'user id' had the type string.*can't hold 'u0'"):
        model.transform(df.withColumn("user id", df.item))


def test_counting_and_its_refusals(spark, monkeypatch):
    df = spark.range(10).selectExpr(
        "if(id < 9, cast(id % 4 AS decimal(30)), NULL) AS d", "id / 2 AS x"
    )
    assert st.Vocabulary.fit(df, "D", min_count=3).values == ["0"]
    with pytest.raises(st.DataError, match="No id occurs 4 or more times"):
        st.Vocabulary.fit(df, "d", min_count=4)
    with pytest.raises(st.DataError, match="'x' must hold whole numbers"):
        st.Vocabulary.fit(df, "x")
    monkeypatch.setattr("sparktrain.data.vocabulary.MOST_IDS", 3)
    with pytest.raises(st.DataError, match="more than 3 ids"):
        st.Vocabulary.fit(df, "d")


def test_a_lone_vocabulary_under_dist_belief_scores_a_file(spark, tmp_path):
    df = spark.range(90).selectExpr("concat('00', id % 3) AS code", "double(id % 3) AS label")
    codes = st.Vocabulary.fit(df, "code")
    strategy = st.DistBelief(workers=2, local_steps=1)
    trainer = st.Trainer(
        nn.Embedding(len(codes), 1), loss=nn.MSELoss(), optimizer=optim.SGD(1.5), strategy=strategy
    )
    model = trainer.fit(df, features=codes, epochs=8, batch_size=90, verbose=False)
    np.testing.assert_allclose(model.predict(["002", "001"])[:, 0], [2, 1], atol=0.01)
    model.save(tmp_path / "model")
    (tmp_path / "rows.csv").write_text("code,label\n002,2\n001,1\n")
    result = CliRunner().invoke(app, ["evaluate", f"{tmp_path}/model", f"{tmp_path}/rows.csv"])
    assert result.stdout.split() == ["loss", "0.0000"], result.stderr
