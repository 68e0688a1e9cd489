"""`transform` and `evaluate` on pandas frames and Arrow tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from tests.conftest import ROOT

X = np.linspace(-1, 1, 150)
ROWS = pd.DataFrame({"x": X, "y": 2 * X, "kind": pd.Categorical(["a", "b", "c"] * 50)})
ROWS.index = [7, 7, *range(148)]


def fitted(network, loss, **options):
    trainer = st.Trainer(network, loss=loss, optimizer=optim.SGD(0.1), dtype="float64", **options)
    return trainer.fit(ROWS, features="x", label="y", validation=ROWS, verbose=False)


@pytest.fixture(scope="module")
def model():
    return fitted(nn.Linear(1, 1), nn.MSELoss(), metrics=[metrics.R2()])


def test_a_pandas_frame_comes_back_as_it_was_with_one_more_column(model):
    scored = model.transform(ROWS, output="guess")
    pd.testing.assert_frame_equal(scored.drop(columns="guess"), ROWS)
    np.testing.assert_allclose(np.stack(scored["guess"].tolist()), model.predict(ROWS))
    assert "guess" not in ROWS
    assert list(model.transform(ROWS[:0])) == [*ROWS, "prediction"]
    with pytest.raises(st.DataError, match="already has a column 'y'"):
        model.transform(ROWS, output="y")


def test_an_arrow_table_gets_a_struct_of_several_outputs():
    heads = nn.Branches({"p": nn.Linear(1, 1), "q": nn.Linear(1, 2)}, join=None)
    model, table = fitted(heads, {"p": nn.MSELoss()}), pa.table(ROWS.reset_index(drop=True))
    scored = model.transform(table)
    assert scored.select(table.column_names).equals(table)
    structs, wanted = scored["prediction"].to_pylist(), model.predict(table)["q"]
    np.testing.assert_allclose([one["q"] for one in structs], wanted)
    np.testing.assert_allclose(model.transform(table, select="q")[-1].to_pylist(), wanted)


@pytest.mark.parametrize("rows", [0, 150])
@pytest.mark.parametrize("kind", [pa.Table, pa.RecordBatch])
def test_arrow_keeps_its_kind_and_its_schema(model, kind, rows):
    given = kind.from_pandas(ROWS)[:rows]
    scored = model.transform(given)
    assert type(scored) is kind
    assert scored.schema.remove(given.num_columns).equals(given.schema, check_metadata=True)
    assert scored.to_pandas().index.tolist() == ROWS.index[:rows].tolist()


def test_the_other_columns_may_have_any_names_and_values(model):
    others = pd.DataFrame([[object(), 1j, 2]] * 150, ROWS.index, [0, "twice", "twice"])
    rows = pd.concat([ROWS.convert_dtypes(), others], axis=1).set_index("kind", append=True)
    scored = model.transform(rows)
    pd.testing.assert_frame_equal(scored.iloc[:, :-1], rows)
    np.testing.assert_allclose(np.stack(scored["prediction"].tolist()), model.predict(ROWS))
    with pytest.raises(st.ConfigurationError, match="output must be"):
        model.transform(ROWS, output=1)


def test_an_invalid_row_raises_or_gets_a_null(model):
    rows = pd.DataFrame({"x": [1.0, None, 2.0]})
    with pytest.raises(st.DataError, match="'x' has a null"):
        model.transform(rows)
    scored = model.transform(rows, on_invalid="null")["prediction"]
    assert scored.isna().tolist() == [False, True, False]


def test_a_model_of_a_table_gives_labels():
    model = st.load(ROOT / "tests/fixtures/table-v2")
    rows = pd.DataFrame(
        {"x": ["0,5", "1,5"], "zip": "02130", "tags": [["web"]] * 2, "note": "fine"}
    )
    for given in (rows, rows.assign(tags=np.nan, note=np.nan)):
        assert model.transform(given)["prediction"].tolist() == model.predict(given).tolist()
    with pytest.raises(st.DataError, match="'tags' had the type array"):
        model.transform(rows.assign(tags=[0.5, np.nan]), on_invalid="null")


@pytest.mark.parametrize(
    "rows", [ROWS, pa.table(ROWS), ROWS.to_dict("list"), ROWS.to_dict("records")], ids=type
)
def test_evaluate_gives_the_scores_of_validation(model, rows):
    last = model.history[-1]
    assert model.evaluate(rows) == pytest.approx({"loss": last["val_loss"], "r2": last["val_r2"]})


def test_what_holds_no_rows_is_refused(model):
    with pytest.raises(st.DataError, match="has no rows"):
        model.evaluate(ROWS[:0])
    for score in (model.evaluate, model.transform):
        with pytest.raises(st.ConfigurationError, match="a pandas frame or an Arrow table, not"):
            score(X)
