"""`predict` on one record, and on a list of them."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from pyspark.sql import Row

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.tabular.columns.text import hashed_words
from tests.conftest import ROOT
from tests.export.orders import as_from_a_file, later_records, order_model
from tests.offline import model_offline

pytestmark = pytest.mark.filterwarnings("ignore:.*(training|rare values)")


@pytest.fixture(scope="module")
def model():
    return order_model()


@pytest.mark.parametrize(
    "changed", [lambda model: model, as_from_a_file], ids=["typed", "of a file"]
)
def test_a_record_gets_the_answer_of_its_row_in_a_table(model, changed):
    model, records = changed(model), later_records()
    wanted = model.predict_proba(pa.Table.from_pylist(records))
    np.testing.assert_array_equal(model.predict_proba(records), wanted)
    for _ in range(2):  # the second time from what it remembers
        alone = [model.predict_proba(record)[0] for record in records]
        np.testing.assert_allclose(alone, wanted, atol=1e-6)
    assert model.evaluate(records) == model.evaluate(pa.Table.from_pylist(records))
    copy = pickle.loads(pickle.dumps(model))
    for record in (Row(**records[1]), pd.Series(records[1]), [records[1]]):
        np.testing.assert_allclose(copy.predict_proba(record), wanted[1:2], atol=1e-6)


def test_members_with_words_answer_each_record_by_its_own_words():
    model = st.load(ROOT / "tests/fixtures/table-v2")
    notes = "IS STUCK!", None, "order 3 is fine", "stuck"
    records = [{"x": "0,5", "zip": 2130, "tags": ["web"], "note": note} for note in notes]
    alone = [model.predict_proba(record)[0] for record in records]
    np.testing.assert_allclose(alone, model.predict_proba(records), atol=1e-6)
    assert len(np.unique(alone)) == 8


@settings(max_examples=25)
@given(some.text(some.sampled_from("aZ9 .!$\u00e9\u4e2d\u0e01\u20ac\u2603\ufb01\u0130\n_")))
def test_one_text_has_the_words_that_it_has_among_others(text):
    alone, among = (hashed_words(pa.array([text] * n), 1024, np.dtype("f4"))[:1] for n in (1, 2))
    np.testing.assert_array_equal(alone.to_dense(), among.to_dense())


def test_a_record_is_told_what_is_wrong_with_it():
    model, record = order_model(), later_records()[0]
    with pytest.warns(UserWarning, match="Training had 'Oslo'"):
        model.predict(record | {"city": "oslo"})
    with pytest.raises(st.DataError, match="'amount' must hold a number"):
        model.predict(record | {"amount": "much"})
    without = {name: value for name, value in record.items() if name != "city"}
    for records in (without, [record, without]):
        with pytest.raises(st.DataError, match="'city'"):
            model.predict(records)


def test_any_model_takes_records():
    table = {"a": np.arange(4.0), "b": np.eye(4)[:, :2], "label": np.arange(4.0)}
    branches = nn.Sequential(nn.Branches({"a": nn.Identity(), "v": nn.Identity()}), nn.Linear(3, 1))
    for network, features in ((nn.Linear(3, 1), ["a", "b"]), (branches, {"a": "a", "v": "b"})):
        spec = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD()).spec
        model = model_offline(spec, table, features=features)
        wanted = model.predict(pd.DataFrame({"a": [2, 3], "b": [[1, 0], [0, 1]]}))
        records = [{"b": [1, 0], "a": 2, "other": "x"}, {"a": 3, "b": [0, 1]}]
        np.testing.assert_allclose(model.predict(records), wanted)
        np.testing.assert_allclose(model.predict(records[0]), wanted[:1], rtol=1e-6)
