"""`TableEncoder` is the estimators' encoding, as a feature of any `Trainer`."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.ml.options import Options
from sparktrain.ml.table_fit import fit_table


def people(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    age, job = rng.uniform(18, 70, rows), rng.choice(["cook", "clerk", "nurse"], rows)
    note, user = rng.choice(["is late", "is fine"], rows), rng.integers(100, 106, rows)
    return pd.DataFrame(
        {
            "age": np.where(rng.random(rows) < 0.1, np.nan, age),
            "job": job,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "h"),
            "note": note,
            "user": user,
            "noise": rng.normal(size=rows),
            "y": 2.0 * (job == "cook") + (note == "is late") + (user % 2),
        }
    )


ROWS, LATER = people(), people(20, seed=1)
TABLE = st.TableEncoder.fit(ROWS, ["age", "job", "day"])
WORDY = st.TableEncoder.fit(ROWS, ["age", "job", "day"], categorical="user", text="note")
NOTES = st.Vocabulary.fit(ROWS, "note")
MIXED = {"table": TABLE, "note": NOTES, "user": st.Hashed("user", buckets=500), "x": ["noise"]}


def fit(network, features, rows=ROWS, *, loss=None, strategy=None, **options):
    trainer = st.Trainer(
        network, loss=loss or nn.MSELoss(), optimizer=optim.Adam(0.03), strategy=strategy
    )
    options = {"label": "y", "epochs": 8, "batch_size": 50, "verbose": False} | options
    return trainer.fit(rows, features=features, **options)


def linear(table, outputs=1):
    return nn.Sequential(table.layer(), nn.Linear(table.width, outputs))


def mixed_network():
    ids = {"note": nn.Embedding(len(NOTES), 2), "user": nn.Embedding(500, 2)}
    branches = nn.Branches({"table": TABLE.layer(), **ids, "x": nn.Identity()})
    return nn.Sequential(branches, nn.Linear(TABLE.width + 5, 1))


@pytest.fixture(scope="module")
def lone():
    return fit(linear(WORDY), WORDY)


@pytest.fixture(scope="module")
def mixed():
    return fit(mixed_network(), MIXED)


@pytest.fixture(params=["lone", "mixed"])
def model(request):
    return request.getfixturevalue(request.param)


def transformed(model, rows, **options):
    return np.stack(model.transform(rows, **options)["prediction"])


def stored(table):
    return [one.to_json() for one in table.encoding.all_features]


@pytest.fixture(scope="module")
def estimated():
    options = {"categoricalCols": ["user"], "textCols": ["note"], "epochs": 1, "members": 1}
    options = Options.of(featuresCols=["age", "job", "day"], labelCol="y", verbose=False, **options)
    return fit_table(ROWS, options, classifies=False)


def test_it_is_the_estimators_encoding(estimated):
    assert stored(estimated.encoders["table"]) == stored(WORDY)
    assert stored(st.TableEncoder.fit(pa.table(ROWS[::-1]), ROWS.columns[:3])) == stored(TABLE)
    assert TABLE.columns["job"] == "category, 3 values"


def test_the_model_learns_and_takes_raw_rows_in_every_form(model):
    wanted = transformed(model, LATER)
    assert np.square(wanted[:, 0] - LATER.y).mean() < 0.3 * LATER.y.var()
    records = LATER.to_dict("records")
    for rows in (LATER, pa.table(LATER), records, LATER.to_dict("list")):
        np.testing.assert_allclose(model.predict(rows), wanted, atol=1e-5)
    np.testing.assert_allclose([model.predict(x)[0] for x in records], wanted, atol=1e-5)
    loss = np.square(wanted[:, 0] - LATER.y).mean()
    assert model.evaluate(LATER)["loss"] == pytest.approx(loss, rel=1e-4)


def test_another_input_may_have_the_name_of_one_of_its_columns():
    branches = nn.Branches({"table": TABLE.layer(), "age": nn.Identity()})
    network = nn.Sequential(branches, nn.Linear(TABLE.width + 1, 1))
    model, row = fit(network, {"table": TABLE, "age": "noise"}, epochs=1), LATER.dropna()[:1]
    for form in (row.to_dict("list"), row.iloc[0].to_dict()):
        np.testing.assert_allclose(model.predict(form), transformed(model, row), atol=1e-5)


def test_it_is_saved_as_plain_data(model, tmp_path):
    model.save(tmp_path / "model")
    assert not list(tmp_path.rglob("*.pkl"))
    assert "cook" in json.dumps(json.loads((tmp_path / "model/model.json").read_text())["columns"])
    for again in (st.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again.predict(LATER), model.predict(LATER))


def test_unknown_values_get_the_estimators_warning(model):
    odd = LATER.assign(job="Cook")
    for score in (model.predict, model.transform, model.evaluate):
        with pytest.warns(UserWarning, match="No value of column 'job'.*Training had 'cook'"):
            score(odd)
    with pytest.warns(UserWarning, match="'job' is missing in 1 rows"):
        model.predict(LATER.iloc[0].to_dict() | {"job": None})
    with pytest.raises(st.DataError, match="'day' had the type timestamp"):
        model.transform(LATER.assign(day=1), on_invalid="null")


def test_importances_cover_all_inputs(model):
    rises = model.importances(people(200, seed=2))
    assert set(list(rises)[:3]) == {"job", "note", "user"} and "age" in rises


@pytest.mark.parametrize("fixture", ["lone", "estimated"])
def test_other_columns_take_the_places_of_its_own(fixture, request):
    lone = request.getfixturevalue(fixture)
    names = {name: name.upper() + "2" for name in WORDY.columns}
    scores = transformed(lone, LATER.rename(columns=names), features=list(names.values()))
    np.testing.assert_array_equal(scores, transformed(lone, LATER))
    assert lone.evaluate(LATER, features=WORDY) == lone.evaluate(LATER)
    for features, problem in [(["age"], "List a column for each"), (TABLE, "has another")]:
        with pytest.raises(st.ConfigurationError, match=problem):
            lone.transform(LATER, features=features)


@pytest.mark.parametrize("label", ["note", NOTES], ids=type)
def test_the_label_is_read_as_by_any_trainer(label):
    rows = ROWS.assign(note=np.where(ROWS.job == "cook", "is late", "is fine"), w=2.0)
    network = linear(TABLE, 2 if label == "note" else len(label))
    model = fit(network, TABLE, rows, loss=nn.CrossEntropyLoss(), label=label, weight="w")
    assert [model.classes[at] for at in model.predict_proba(rows).argmax(1)] == list(rows.note)
    assert list(model.transform(rows, probabilities=True).predictedLabel) == list(rows.note)


def test_a_checkpoint_knows_its_encoder(tmp_path):
    fit(mixed_network(), MIXED, epochs=1, checkpoint=tmp_path)
    resumed = fit(mixed_network(), MIXED, epochs=2, checkpoint=tmp_path)
    whole = fit(mixed_network(), MIXED, epochs=2)
    np.testing.assert_array_equal(resumed.predict(LATER), whole.predict(LATER))
    folding = st.TableEncoder.fit(ROWS, ["age", "job", "day"], case_sensitive=False)
    with pytest.raises(st.ConfigurationError, match=r"features differ at encoding\.tables"):
        fit(mixed_network(), MIXED | {"table": folding}, epochs=3, checkpoint=tmp_path)


def test_a_fit_goes_on_only_with_the_same_encoder(lone, tmp_path):
    lone.save(tmp_path / "model")
    table = (first := st.load(tmp_path / "model")).encoders["table"]
    again = fit(linear(table), table, initial=first, epochs=None, until=triggers.MaxSteps(1))
    assert again.history[0]["loss"] < 0.3
    other = st.TableEncoder.fit(ROWS[1:], ["age", "job", "day"], categorical="user", text="note")
    with pytest.raises(st.ConfigurationError, match=r"initial.encoders\['table'\]"):
        fit(linear(other), other, initial=first)


def lengths(batch):
    assert list(batch) == ["note"]
    return np.array([[text.count("late")] for text in batch["note"]], float)


@pytest.mark.parametrize(
    "collate",
    [lengths, lambda x: {"late": lengths(x)}, lambda x: {"note": {"late": lengths(x)}}],
    ids=["an array", "a dict", "a group"],
)
def test_collate_makes_the_inputs_beside_it(collate):
    text = nn.Identity() if collate is lengths else nn.Branches({"late": nn.Identity()})
    branches = nn.Branches({"table": TABLE.layer(), "note": text})
    network = nn.Sequential(branches, nn.Linear(TABLE.width + 1, 1))
    model = fit(network, {"table": TABLE, "note": "note"}, collate=collate, validation=LATER)
    late, fine = (model.predict(LATER.assign(note=x)) for x in ("is late", "is fine"))
    assert (late - fine).mean() > 0.5
    record = LATER.iloc[0].to_dict() | {"note": "is late"}
    np.testing.assert_allclose(model.predict(record), late[:1], atol=1e-5)
    assert model.importances(ROWS)["note"] > 0.1


def test_towers_read_encoders():
    notes = st.TableEncoder.fit(ROWS, ["noise"], text="note")
    towers = nn.Branches({"who": linear(TABLE, 4), "what": linear(notes, 4)}, join=None)
    features = {"who": TABLE, "what": notes}
    model = fit(towers, features, loss=nn.InBatchSoftmaxLoss(), label=None, epochs=1)
    who, what = LATER[["age", "job", "day"]][:3], LATER[["noise", "note"]]
    scores = model.predict(who, method="who") @ model.predict(what, method="what").T
    np.testing.assert_allclose(model.top_k(who, what, k=1).score, scores.max(axis=1), atol=1e-5)


def test_onnx_takes_the_raw_columns(mixed, lone, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    mixed.to_onnx(tmp_path / "model.onnx")
    feed = {
        "age": LATER.age.to_numpy(),
        "job": LATER.job.to_numpy(object),
        "day": (LATER.day - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "user": LATER.user.to_numpy(),
        "note": LATER.note.to_numpy(object),
        "x": LATER[["noise"]].to_numpy("f4"),
    }
    (outputs,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(outputs, mixed.predict(LATER), atol=1e-4)
    with pytest.raises(st.ConfigurationError, match="text column 'note'"):
        lone.to_onnx(tmp_path / "text.onnx")


@pytest.mark.parametrize(
    ("network", "features", "options", "problem"),
    [
        (nn.Linear(3, 1), TABLE, {}, "lacks its layer"),
        (linear(WORDY), TABLE, {}, "doesn't get that encoder's columns"),
        (linear(TABLE), {"table": TABLE}, {}, "under the name of the layer's branch"),
        (linear(TABLE), ["age"], {}, "Pass the same encoder"),
        (linear(TABLE), [TABLE, "noise"], {}, "a mapping from input names"),
        (linear(TABLE), TABLE, {"collate": lengths}, "bypass collate"),
    ],
)
def test_a_fit_that_would_misread_the_table_is_refused(network, features, options, problem):
    with pytest.raises(st.ConfigurationError, match=problem):
        fit(network, features, **options)


@pytest.mark.parametrize(
    ("rows", "options", "problem"),
    [
        (ROWS, {}, "Name the columns"),
        (ROWS, {"columns": [1]}, "list of names"),
        (ROWS, {"columns": "jobs"}, "Did you mean 'job'"),
        (ROWS, {"text": "age"}, "text= takes strings"),
        (ROWS, {"columns": "age", "handle_invalid": "skip"}, "handle_invalid must be"),
        (ROWS[:0], {"columns": "age"}, "no rows"),
        (ROWS.assign(age=1), {"columns": "age"}, "No column can be learned from"),
    ],
)
def test_bad_arguments_are_refused(rows, options, problem):
    with pytest.raises(st.SparkTrainError, match=problem):
        st.TableEncoder.fit(rows, **options)


def test_its_options_are_the_estimators():
    rows = ROWS.assign(job=ROWS.job.where(ROWS.index % 2 == 0, ROWS.job.str.upper()), id=ROWS.index)
    with pytest.warns(UserWarning, match="row number.*Leave it out of columns"):
        table = st.TableEncoder.fit(rows, ["job", "id"], case_sensitive=False, max_categories=2)
    assert table.columns["job"] == "category, 2 values"
    strict = st.TableEncoder.fit(ROWS, "age", handle_invalid="error")
    with pytest.raises(st.DataError, match="'age' has a missing value"):
        fit(linear(strict), strict)


def test_times_without_a_zone_are_on_the_encoders_clock(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    table = st.TableEncoder.fit(ROWS, "day")
    there = fit(linear(table), table, epochs=1)
    monkeypatch.setenv("TZ", "UTC")
    here = fit(linear(table), table, epochs=1)
    np.testing.assert_array_equal(here.predict(LATER), there.predict(LATER))


@pytest.mark.slow
def test_it_needs_no_pyspark():
    script = """
import sys
sys.modules["pyspark"] = None
import pyarrow as pa, sparktrain as st
rows = pa.table({"x": ["a", "b"] * 9, "label": [0.0, 1.0] * 9})
table = st.TableEncoder.fit(rows, ["x"])
network = st.nn.Sequential(table.layer(), st.nn.Linear(table.width, 1))
trainer = st.Trainer(network, loss=st.nn.MSELoss(), optimizer=st.optim.SGD())
assert trainer.fit(rows, features=table, verbose=False).predict({"x": "a"}).shape == (1, 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
