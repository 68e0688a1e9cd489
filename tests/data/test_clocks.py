"""Timestamps without a zone in `predict`, on a machine whose zone is not that of training."""

import datetime
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import Row
from pyspark.sql.types import TimestampType

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.model import with_fitted
from tests.offline import model_offline
from tests.tabular.tables import edited, model_of

MOMENTS = pd.date_range("2024-01-01", periods=96, freq="h", tz="Asia/Tokyo")
NOON = MOMENTS[12]


@pytest.fixture(autouse=True)
def in_new_york(monkeypatch):
    monkeypatch.setenv("TZ", "America/New_York")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def collected():
    return TimestampType().fromInternal(NOON.value // 1000)


def of_table(**spec):
    model = model_of({"at": pa.array(MOMENTS), "y": MOMENTS.hour < 12}, epochs=2)
    encoding = edited(model.fitted.table, {"at": spec}, time_zone="Asia/Tokyo")
    return with_fitted(model, model.fitted.with_table(encoding)).predict_proba


def of_collate():
    spec = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.001)).spec
    table = {"at": pa.array(MOMENTS.as_unit("us")), "label": np.ones(96)}

    def hours(batch):
        return np.array([[moment.hour] for moment in batch["at"]], float)

    return model_offline(spec, table, features=["at"], collate=hours).predict


@pytest.mark.parametrize("fitted", [lambda: of_table(zoned=True), of_collate])
def test_each_form_of_a_moment_is_read_by_the_clock_of_training(fitted):
    score, on_the_clock = fitted(), NOON.tz_localize(None)
    wanted = score(pa.table({"at": [NOON]}))
    assert (score(pa.table({"at": [MOMENTS[22]]})) != wanted).all()
    for rows in (
        Row(at=collected()),
        [Row(at=collected())] * 2,
        {"at": collected().astimezone()},
        {"at": [collected().astimezone(), on_the_clock]},
        pd.DataFrame({"at": [on_the_clock]}),
        pd.DataFrame({"at": [NOON.tz_convert("Europe/Paris")]}),
    ):
        np.testing.assert_allclose(score(rows)[-1:], wanted, atol=1e-6, err_msg=str(rows))
    for rows in ({"at": collected()}, {"at": [collected()]}, [collected()]):
        with pytest.raises(st.DataError, match=r"'at'.*\(-0500\).*Asia/Tokyo.*astimezone"):
            score(rows)


def test_text_may_have_a_zone_or_none_in_one_column():
    score = of_table(zoned=True)
    texts = ["2024-01-01 12:00:00", "2024-01-01T03:00:00.000000000Z", "2024-01-01T04:00+01:00"]
    np.testing.assert_allclose(score({"at": texts}), score({"at": [NOON] * 3}))


def test_times_that_had_no_zone_in_training_are_taken_as_they_read():
    score = of_table(zoned=False)
    np.testing.assert_allclose(
        score(Row(at=datetime.datetime(2024, 1, 1, 12))), score({"at": NOON})
    )


def test_a_model_that_does_not_say_which_it_had_refuses_a_collected_row(monkeypatch):
    score = of_table()
    with pytest.raises(st.DataError, match="with no time zone"):
        score(Row(at=collected()))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    np.testing.assert_allclose(score(Row(at=collected())), score({"at": NOON}))
