"""Scoring reads a column as training did, or says why it can't."""

import datetime
import json
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from tests.conftest import ROOT
from tests.tabular.tables import encoding_of, model_of, summaries_of

FLOAT = np.dtype("f4")
DAYS = [datetime.date(2024, 1, 30), datetime.date(2024, 1, 31)]
IDS = [1_500_000_000_000_000_001, 1_500_000_000_000_000_002]


def category_of(values):
    column = pa.concat_arrays([values if isinstance(values, pa.Array) else pa.array(values)] * 20)
    return encoding_of({"x": column, "y": np.arange(len(column)) % 2}, x="category")


def slots(encoding, values):
    return encoding.in_memory({"x": values}, FLOAT)["categories"].ravel().tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        (["02134", "10001"], [2134, 10001]),
        (["02134", "10001"], [2134.0, 10001.0]),
        ([7, 8], ["007", "8.0"]),
        ([True, False], [1, 0]),
        ([1, 0], [True, False]),
        ([True, False], ["TRUE", "False"]),
        (DAYS, ["2024-01-30", "2024-01-31"]),
        (["2024-01-30", "2024-01-31"], DAYS),
        (DAYS, np.array(DAYS, "datetime64[us]")),
        (IDS, list(map(Decimal, IDS))),
        (list(map(Decimal, IDS)), IDS),
        ([Decimal("1.50"), Decimal("2.00")], [1.5, 2.0]),
        (pa.array([0.1, 0.2], pa.float32()), [0.1, 0.2]),
        (["K\u00f6ln", "Sa\u0303o"], ["Ko\u0308ln", "S\u00e3o"]),
        (["a", "b"], pa.array(["a", "b"]).dictionary_encode()),
    ],
)
def test_a_changed_type_is_converted_where_that_is_exact(trained, scored):
    encoding = category_of(trained)
    assert sorted(slots(encoding, trained)) == [2, 3]
    assert slots(encoding, scored) == slots(encoding, trained)


@pytest.mark.parametrize(
    ("trained", "scored", "problem"),
    [
        (["007", "7"], [7], "in which '007' and '7' are the same"),
        (["north", "south"], [1], "can't hold 'north'"),
        (IDS, [1.5e18], "which rounds 1500000000000000002"),
        ([2**24 + 1, 5], np.float32([5]), "which rounds 16777217"),
        (DAYS, [19_752], "can't hold '2024-01-30'"),
    ],
)
def test_any_other_change_of_type_is_an_error(trained, scored, problem):
    with pytest.raises(st.DataError, match=f"'x' had the type .* in training.*{problem}"):
        slots(category_of(trained), scored)


def test_integers_are_no_timestamps():
    encoding = encoding_of({"x": np.arange(40).astype("datetime64[s]"), "y": [0, 1] * 20})
    with pytest.raises(st.DataError, match=r"type timestamp in training.*the type integer"):
        encoding.in_memory({"x": [5]}, FLOAT)


def test_strings_are_no_tags():
    encoding = encoding_of({"x": [["a"], ["b"]] * 20, "y": [0, 1] * 20})
    with pytest.raises(st.DataError, match=r"type array in training.*the type string"):
        encoding.in_memory({"x": ["a"]}, FLOAT)


@pytest.fixture(scope="module")
def cars():
    kinds = ["EV", "diesel", "petrol", "hybrid"] * 50
    noise = np.random.default_rng(0).normal(size=200)
    labels = ["clean" if kind == "EV" else "dirty" for kind in kinds]
    return model_of({"kind": kinds, "noise": noise, "same": [1] * 200, "y": labels})


@pytest.mark.parametrize("stranger", ["ev", "EV.", " EV", "\uff25\uff36"])
def test_an_unknown_value_is_named_and_scored_alike_beside_any_rows(cars, stranger):
    with pytest.warns(UserWarning, match=f"column 'kind'.*such as '{stranger}'.*had 'EV'"):
        alone = cars.predict_proba({"kind": [stranger], "noise": [0.0]})
    rows = {"kind": [stranger, *["diesel"] * 99], "noise": [0.0] * 100, "y": ["dirty"] * 100}
    with pytest.warns(UserWarning, match=f"1 of 100 values.*such as '{stranger}'"):
        np.testing.assert_allclose(cars.predict_proba(rows)[:1], alone, atol=1e-6)
    with pytest.warns(UserWarning, match="column 'kind', 1 of 100 values"):
        cars.evaluate(rows)


def test_a_gap_that_training_never_had_is_named(cars):
    with pytest.warns(UserWarning, match="'noise' is missing in 1 rows, and never was") as seen:
        cars.predict({"kind": ["EV", "EV"], "noise": [None, 1.0]})
    assert seen[0].filename == __file__


def test_new_names_in_a_column_of_names_are_no_news():
    names = [f"name {n}" for n in range(100)] + ["a", "b"] * 50
    encoding = encoding_of({"x": names, "y": [0, 1] * 100})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert slots(encoding, ["a", "other"] * 20) == [2, 0] * 20


def test_evaluate_counts_a_few_unseen_labels_as_misses(cars):
    rows = {"kind": ["EV"] * 100, "noise": [0.0] * 100, "y": ["clean"] * 98 + ["new"] * 2}
    with pytest.warns(UserWarning, match="In 2 of 100 rows.*such as 'new'.*as misses") as seen:
        assert cars.evaluate(rows)["accuracy"] == pytest.approx(0.98)
    assert seen[0].filename == __file__
    with pytest.raises(st.DataError, match=r"\['clean.'\], but the model knows only"):
        cars.evaluate(rows | {"y": ["clean."] * 100})


def test_misses_count_by_their_weights(cars):
    rows = {"kind": ["EV"] * 4, "noise": [0.0] * 4, "y": ["new", "clean", "dirty", "clean"]}
    with pytest.warns(UserWarning, match="In 1 of 4 rows"):
        scores = cars.evaluate(rows | {"w": [4.0, 2.0, 1.0, 3.0]}, weight="w")
    assert scores["accuracy"] == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore:.*never was in training")
def test_an_empty_pandas_column_may_have_any_type(cars):
    rows = pd.DataFrame({"kind": np.nan, "noise": [0.0, 1.0], "y": "dirty"})
    assert cars.evaluate(rows) == cars.evaluate(rows.assign(kind=None))
    assert cars.importances(rows)["kind"] == 0


def test_importances_are_the_rise_of_the_loss(cars):
    rows = {"kind": ["EV", "diesel"] * 500, "noise": np.linspace(-1, 1, 1000)}
    rows["y"] = ["clean", "dirty"] * 500
    rises, loss = cars.importances(rows), cars.evaluate(rows)["loss"]
    half_wrong = cars.evaluate(rows | {"kind": ["EV", "diesel", "diesel", "EV"] * 250})["loss"]
    assert next(iter(rises)) == "kind"
    assert rises["kind"] == pytest.approx(half_wrong - loss, rel=0.1)
    assert abs(rises["noise"]) < 0.01
    assert rises["same"] == 0


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["NA", "null"], IDS, [Decimal(10**20), Decimal(10**20 + 1)]]
)
def test_labels_keep_their_identity(labels, tmp_path):
    kinds = list(map(str, range(len(labels))))
    model_of({"x": kinds * 20, "y": labels * 20}).save(tmp_path)
    assert st.load(tmp_path).predict({"x": kinds}).tolist() == labels


def test_labels_that_only_folding_merges_are_named():
    *_, label = summaries_of({"x": range(30), "y": ["AA", "AA", "aa", "b", "b"] * 6}, fold=True)
    assert label.column.values == ["AA", "b"]
    assert "'AA' and 'aa', which are taken for one class" in label.warning


@pytest.mark.parametrize(
    ("name", "values", "warning"),
    [
        ("n", list(range(1, 201)), "looks like a row number"),
        ("shop_id", [n % 40 for n in range(200)], "is named like a code"),
        ("note", [f"called again about order {n} today" for n in range(200)], "like free text"),
        ("price", [f"{n % 50}.5" for n in range(200)], "holds numbers as strings"),
        ("sold", [f"201410{n % 28 + 1:02}T000000" for n in range(200)], "as strings"),
        ("age", [18 + n % 50 for n in range(200)], None),
        ("paid", [n * 997 for n in range(200)], None),
        ("zip", [f"0{2100 + n % 40}" for n in range(200)], None),
        ("job", ["cook in a small hotel", "clerk"] * 100, None),
    ],
)
def test_a_column_that_may_have_the_wrong_role_is_named(name, values, warning):
    feature, _ = summaries_of({name: values, "y": [0, 1] * 100})
    if warning:
        assert feature.warning.startswith(f"Column {name!r}")
        assert warning in feature.warning
    else:
        assert feature.warning is None


def test_a_stored_model_of_format_2_scores_as_when_it_was_saved():
    """It has two members, and a column of each role that format 1 lacked."""
    model = st.load(ROOT / "tests/fixtures/table-v2")
    stored = json.loads((ROOT / "tests/fixtures/table-v2.json").read_text())
    np.testing.assert_allclose(model.predict_proba(stored["rows"]), stored["shares"], atol=1e-5)
