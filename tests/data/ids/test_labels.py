"""A vocabulary as the label: its numbers, its unknown ids, its file, and its growth."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Batch

# After each item comes the next one. After "d" comes one of many that are too rare to be known.
SEEN = [*"abcd"] * 10
ROWS = pd.DataFrame(
    {
        "item": SEEN,
        "seen": [[one] for one in SEEN],
        "next": [f"rare{at}" if x == "d" else chr(ord(x) + 1) for at, x in enumerate(SEEN)],
        "trust": np.arange(40) % 3 + 1.0,
    }
)
ITEMS = st.Vocabulary.fit(ROWS, "item", dropout=0)


def fit(rows=ROWS, items=ITEMS, *, rate=0.3, loss=None, measured=(), **options):
    network = nn.Sequential(nn.EmbeddingBag(len(items), 4, padding_idx=0), nn.Linear(4, len(items)))
    loss = loss or nn.CrossEntropyLoss()
    trainer = st.Trainer(network, loss=loss, optimizer=optim.Adam(rate), metrics=measured)
    usual = {"features": items.reading("seen"), "label": items.reading("next"), "verbose": False}
    return trainer.fit(rows, **usual | options)


@pytest.fixture(scope="module")
def model():
    measured = [metrics.Accuracy(), metrics.F1(average="micro"), metrics.HitRatio(), metrics.NDCG()]
    return fit(measured=measured, epochs=30, validation=ROWS, weight="trust")


def test_an_unknown_label_is_learned_but_is_never_a_hit(model):
    assert model.classes == [None, None, *"abcd"]
    predicted = [model.classes[at] for at in model.predict(ROWS).argmax(axis=1)]
    assert predicted[:4] == [*"bcd", None]
    share = np.average(ROWS.next == predicted, weights=ROWS.trust)
    scores, last = model.evaluate(ROWS), model.history[-1]
    assert 0.7 < share < 0.8
    for name in "accuracy", "f1_micro", "hit_ratio_at_10", "ndcg_at_10":
        assert [scores[name], last[name], last[f"val_{name}"]] == pytest.approx([share] * 3)
    numbers = [model.classes.index(x) if x in model.classes else 1 for x in ROWS.next]
    shares = model.predict_proba(ROWS)[np.arange(len(ROWS)), numbers]
    loss = np.average(-np.log(shares), weights=ROWS.trust)
    assert scores["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_sparks_evaluators_count_the_same_misses(model, spark):
    from pyspark.ml.evaluation import MulticlassClassificationEvaluator

    scored = model.transform(spark.createDataFrame(ROWS).coalesce(1), probabilities=True)
    rows = spark.createDataFrame(scored.collect(), scored.schema)
    assert [row.predictedLabel for row in rows.take(4)] == [*"bcd", None]
    evaluator = MulticlassClassificationEvaluator(labelCol="indexedLabel", metricName="accuracy")
    assert evaluator.evaluate(rows) == model.evaluate(ROWS, weight=None)["accuracy"] == 0.75
    local = model.transform(ROWS[:4].assign(next=["b", None, "z", "a"]), probabilities=True)
    assert local.indexedLabel.fillna(-1).tolist() == [3, -1, 0, 2]


def test_it_is_saved_once_for_the_input_and_the_label(model, tmp_path):
    model.save(tmp_path)
    assert sorted(x.suffix for x in tmp_path.iterdir()) == [".arrow", ".json", ".safetensors"]
    loaded, renamed = st.load(tmp_path), ROWS.rename(columns={"next": "then"})
    assert loaded.classes == model.classes
    assert loaded.vocabularies["next"].known is loaded.vocabularies["seen"].known
    for label in "then", ITEMS.reading("then"):
        assert loaded.evaluate(renamed, label=label) == model.evaluate(ROWS)
    with pytest.raises(st.ConfigurationError, match="label= has another"):
        loaded.evaluate(ROWS, label=st.Vocabulary.fit(ROWS, "next"))
    with pytest.raises(st.ConfigurationError, match="must have the form"):
        loaded.evaluate(ROWS, label={"next": "next"})


def test_the_output_layer_grows_with_an_extended_vocabulary(model):
    later = ROWS.assign(next=ROWS.next.replace("b", "z"))
    more = model.vocabularies["next"].extend(later[later.next == "z"])
    grown = fit(later, more, rate=0, initial=model)
    assert grown.classes == [*model.classes, "z"]
    np.testing.assert_allclose(grown.predict(ROWS)[:, :-1], model.predict(ROWS), rtol=1e-5)
    anew = st.Vocabulary.fit(later, "next", min_count=2)
    for label in anew, "next":
        with pytest.raises(st.ConfigurationError, match=r"vocabularies\['next'\].extend"):
            fit(later, label=label, initial=model)
    with pytest.raises(st.ConfigurationError, match="had no vocabulary for the label"):
        fit(initial=fit(label="item"))


def test_one_of_several_labels_in_staged_rows():
    """Its ids are bytes, and there are more numbers than a byte holds."""
    ids = np.arange(-128, 128, dtype=np.int8)
    rows = pa.table({"id": ids, "odd": ids % 2})
    known = st.Vocabulary.fit(rows, "id", dropout=0)
    network = nn.Sequential(
        nn.Embedding(len(known), 16),
        nn.Branches({"same": nn.Linear(16, len(known)), "odd": nn.Linear(16, 2)}, join=None),
    )
    trainer = st.Trainer(
        network,
        loss=dict.fromkeys(["same", "odd"], nn.CrossEntropyLoss()),
        metrics={"same": [metrics.Accuracy()], "odd": [metrics.Accuracy()]},
        optimizer=optim.Adam(0.2),
    )
    with trainer.stage(rows, features=known, label={"same": known, "odd": "odd"}) as staged:
        model = trainer.fit(staged, epochs=30, verbose=False)
    best = model.predict(rows)["same"].argmax(axis=1)
    assert [model.classes["same"][at] for at in best] == ids.tolist()
    scored = model.transform(rows, select="same", probabilities=True)
    assert scored["predictedLabel"].to_pylist() == ids.tolist()
    assert model.evaluate(rows)["odd_accuracy"] == 1  # where 1 is a class like any other


def test_a_torch_loss_gives_the_same_fit():
    torch = pytest.importorskip("torch")
    ours, theirs = (fit(loss=x, epochs=3) for x in (None, torch.nn.CrossEntropyLoss()))
    np.testing.assert_allclose(theirs.predict(ROWS), ours.predict(ROWS), atol=1e-3)
    loss = torch.nn.CrossEntropyLoss(ignore_index=1)
    assert fit(loss=loss, measured=[metrics.Accuracy()], epochs=9).history[-1]["accuracy"] == 0.75


@pytest.mark.parametrize(
    "collate",
    [None, lambda batch: {"x": batch["x"]}, lambda batch: {"x": batch["x"], "item": batch["x"]}],
)
def test_hidden_ids_never_reach_the_label(collate):
    items = st.Vocabulary.fit(ROWS, "item", dropout=0.5)
    network = nn.Branches({"x": nn.Embedding(len(items), len(items))}, join="sum")
    trainer = st.Trainer(network, loss=nn.CrossEntropyLoss(), optimizer=optim.SGD())
    model = trainer.fit(ROWS, features={"x": items}, label=items, collate=collate, verbose=False)
    collator = Collator(model.fitted.columns, np.dtype("f4"), collate).for_workers()
    assert [len(one) for one in collator.columns.known_ids().values()] == [2, 2]
    numbers = np.arange(40) % 4 + 2
    batch = collator(Batch({"x": numbers.copy()}, numbers.copy()), (0, 0, 0), training=True)
    assert 10 < (batch.inputs["x"] == 1).sum() < 30
    assert batch.labels.tolist() == numbers.tolist()


def test_a_resume_needs_the_same_vocabulary(tmp_path):
    fit(epochs=1, checkpoint=tmp_path)
    with pytest.raises(st.SparkTrainError, match="label"):
        fit(epochs=2, checkpoint=tmp_path, label=st.Vocabulary.fit(ROWS, "next", min_count=2))
    resumed = fit(epochs=2, checkpoint=tmp_path)
    assert (resumed.predict(ROWS) == fit(epochs=2).predict(ROWS)).all()


def test_mistakes_are_named():
    for gaps in [None, "a"], [np.nan, 1.0]:
        rows = ROWS.assign(next=gaps * 20)
        with pytest.raises(st.DataError, match="'next' has a null"):
            fit(rows, label=st.Vocabulary.fit(rows, "next"))
    with pytest.raises(st.DataError, match="A label is one id"):
        fit(label=ITEMS.reading("seen"))
    with pytest.raises(st.DataError, match="no column 'nxt'"):
        fit(label=ITEMS.reading("nxt"), collate=lambda batch: batch["seen"])
    with pytest.raises(st.ConfigurationError, match="takes amounts"):
        fit(loss=nn.MSELoss())


def test_an_input_named_like_the_labels_column_does_not_hide_its_vocabulary():
    tables = nn.Branches({"next": nn.Embedding(len(ITEMS), len(ITEMS))})
    trainer = st.Trainer(tables, loss={"y": nn.CrossEntropyLoss()}, optimizer=optim.SGD(0.1))
    columns = {"features": {"next": ITEMS}, "label": {"y": ITEMS.reading("next")}}
    model = trainer.fit(ROWS, verbose=False, **columns)
    assert {x: y.column for x, y in model.vocabularies.items()} == {
        "next": "item",
        "label next": "next",
    }
    assert "predictedLabel" in model.transform(ROWS, probabilities=True)
