"""A pandas frame or an Arrow table means what it means after `spark.createDataFrame`."""

import datetime
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.local.frame import LocalFrame

ZONE = "Europe/Berlin"


def as_text(tables, tick):
    return [repr(row) for table in tables for row in pa.table(table).to_pylist()]


def rows_of(frame, columns=None):
    parts = frame.map(columns or frame.schema.names, as_text, "listing the rows")
    return [row for part in parts for row in part]


def test_both_forms_give_a_task_the_same_values(spark):
    times = pd.to_datetime(["2024-01-05 10:00", None, "2024-10-27 02:30"])
    table = pd.DataFrame(
        {
            "small": np.array([1, 2, 3], np.int8),
            "gaps": pd.array([1, None, 3], "Int64"),
            "real": np.array([0.1, np.nan, 2], np.float32),
            "flag": [True, False, True],
            "text": ["a", None, "c"],
            "category": pd.Categorical(["x", "y", None]),
            "money": [Decimal("1.50"), None, Decimal("2.25")],
            "day": [datetime.date(2024, 1, 5), None, datetime.date(1960, 1, 1)],
            "naive": times,
            "zoned": times.tz_localize("Asia/Tokyo"),
            "lists": [[1, 2], None, []],
            "arrays": list(np.arange(6.0).reshape(3, 2)),
            "bytes": [b"a", b"", None],
        }
    ).set_axis([7, 3, 5])
    settings = {
        "spark.sql.session.timeZone": ZONE,
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }
    session = spark.newSession()
    for name, value in settings.items():
        session.conf.set(name, value)
    local, remote = LocalFrame(table, ZONE), frame_of(session.createDataFrame(table))
    assert local.time_zone == remote.time_zone
    assert local.count() == remote.count() == 3
    for ours, theirs in zip(local.schema, remote.schema, strict=True):
        assert replace(ours, type_name="") == replace(theirs, type_name="")
    assert rows_of(local) == rows_of(remote)


def test_vectors_stay_vectors(spark):
    from pyspark.ml.linalg import Vectors

    df = spark.createDataFrame([(Vectors.dense(1, 2),), (Vectors.sparse(2, {1: 3}),)], ["v"])
    local, remote = frame_of(pd.DataFrame(df.collect(), columns=["v"])), frame_of(df)
    assert local.schema["V"] == remote.schema["V"]
    assert rows_of(local) == rows_of(remote)


def test_types_that_spark_lacks_become_its_own():
    table = pa.table(
        {
            "pixels": pa.array([[1, 255], None], pa.list_(pa.uint8(), 2)),
            "half": np.array([0.5, 2], np.float16),
            "tags": pa.array([["a"], ["b"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        }
    )
    frame = frame_of(table)
    kinds = [pa.large_list(pa.int16()), pa.float32(), pa.large_list(pa.string())]
    assert frame.data.schema.types == kinds
    assert frame.data["pixels"].to_pylist() == [[1, 255], None]
    assert rows_of(frame_of(table[:0])) == []


def test_images_keep_their_type_and_cells_may_differ_in_theirs():
    images = np.arange(12, dtype=np.uint8).reshape(2, 3, 2)
    table = {
        "images": list(images),
        "gaps": [images[0], None],
        "tags": [np.array([]), np.array(["a"])],  # numpy makes an empty array one of floats
        "sparse": pd.arrays.SparseArray([0, 1]),
    }
    data = frame_of(pd.DataFrame(table)).data
    assert data["images"].type == pa.large_list(pa.large_list(pa.int16()))
    assert data.to_pydict() == {
        "images": images.tolist(),
        "gaps": [images[0].tolist(), None],
        "tags": [[], ["a"]],
        "sparse": [0, 1],
    }


def fit(table, **options):
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(1e-5))
    return trainer.fit(table, **{"features": "0", "label": "y", "verbose": False} | options)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_collate_gets_the_same_integers_in_predict_as_in_the_fit(shape):
    """As uint8, they would wrap around below zero."""
    pixels = np.array([0, 200], np.uint8).reshape(2, *shape)
    table = pd.DataFrame({"0": list(pixels), "y": 1.0})
    model = fit(table, collate=lambda batch: np.reshape(batch["0"], (-1, 1)) - 128)
    np.testing.assert_array_equal(model.predict(table), model.predict({"0": pixels.tolist()}))


def test_predict_takes_the_table_that_the_fit_took():
    table = pd.DataFrame({0: pd.Categorical([3, 5]), "y": 1.0})
    model = fit(table)
    np.testing.assert_array_equal(model.predict(table), model.predict(np.array([3, 5])))
    for twice in (table[[0, 0]], pa.table([[1], [2]], ["0", "0"])):
        with pytest.raises(st.DataError, match="several columns named '0'"):
            model.predict(twice)
    with pytest.raises(st.ConfigurationError, match="weight"):
        fit(table, weight=["y"])


@pytest.mark.parametrize(
    ("ids", "message"), [([1, "a"], "has values that no one type"), ([None], "No id occurs")]
)
def test_a_vocabulary_says_what_is_wrong_with_a_column(ids, message):
    with pytest.raises(st.DataError, match=message):
        st.Vocabulary.fit(pd.DataFrame({"id": ids}), "id")


def test_a_column_of_no_one_type_is_refused_only_when_it_is_read():
    frame = frame_of(pd.DataFrame({0: [1, 2], "mixed": [1, "a"], "fields": [{"a": 1}, {"a": 2}]}))
    assert rows_of(frame, ["0"]) == ["{'0': 1}", "{'0': 2}"]
    with pytest.raises(st.DataError, match="'mixed' has values that no one type"):
        rows_of(frame, ["mixed"])
    with pytest.raises(st.DataError, match="'fields' is a struct"):
        rows_of(frame, ["fields"])
    with pytest.raises(st.ConfigurationError, match="pandas frame or an Arrow table, not list"):
        frame_of([1, 2])
