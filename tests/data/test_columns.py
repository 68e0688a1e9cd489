"""Arrow columns to arrays."""

import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain._util.arrays import SparseBatch
from sparktrain.data.arrow import DENSE_WIDTH, to_numpy
from sparktrain.data.columns import Columns, Encoding
from sparktrain.data.in_memory import arrow_columns
from sparktrain.data.shards.hashing import row_keys

FLOAT32 = np.dtype("float32")
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def dense(*values):
    return {"type": 1, "values": list(values)}


def sparse(*values):
    at = np.flatnonzero(values).tolist()
    return {"type": 0, "size": len(values), "indices": at, "values": [values[i] for i in at]}


def decode(column):
    return to_numpy(column, "x", FLOAT32, keep_integers=False)


def forms(x):
    return {
        "dense": pa.array([dense(*row) for row in x], VECTOR),
        "sparse": pa.array([sparse(*row) for row in x], VECTOR),
        "mixed": pa.array([(dense, sparse)[at % 2](*row) for at, row in enumerate(x)], VECTOR),
        "list": pa.array(x.tolist()),
        "large list": pa.array(x.tolist(), pa.large_list(pa.float32())),
        "fixed list": pa.array(x.tolist(), pa.list_(pa.float32(), x.shape[1])),
    }


@pytest.mark.parametrize("width", [5, DENSE_WIDTH + 1])
@pytest.mark.parametrize("first", [0, 2], ids=["whole", "sliced"])
def test_every_form_gives_the_same_values_and_keys(width, first):
    x = np.maximum(np.random.default_rng(0).normal(size=(6, width)), 0).astype(FLOAT32)
    x[3] = 0
    keys = set()
    for form, column in forms(x).items():
        table = {"x": column[first:], "y": pa.array(range(first, 6))}
        batch = Columns(Encoding("x"), "y").read(table, FLOAT32)
        stays_sparse = width > DENSE_WIDTH and "list" not in form
        assert isinstance(batch.inputs, SparseBatch) == stays_sparse
        values = batch.inputs.to_dense() if stays_sparse else batch.inputs
        np.testing.assert_array_equal(values, x[first:], strict=True)
        keys.add(row_keys(batch.fields().values(), len(batch.labels), 0).tobytes())
    assert len(keys) == 1


def test_nested_arrays_keep_their_shape():
    x = np.arange(24).reshape(2, 3, 4)
    np.testing.assert_array_equal(decode(pa.array(x.tolist())), x)


def test_a_list_of_columns_is_one_input_and_a_mapping_keeps_integers():
    table = {
        "a": pa.array([1, 2]),
        "b": pa.array([True, False]),
        "c": pa.array([Decimal("0.5"), Decimal("1.5")]),
        "d": pa.array([[7, 8], [9, 2**40 + 1]]),
    }
    joined = Encoding(["a", "b", "c"]).inputs(table, FLOAT32)
    np.testing.assert_array_equal(joined, np.float32([[1, 1, 0.5], [2, 0, 1.5]]), strict=True)
    named = Encoding({"ids": "d", "rest": ["a", "c"]}).inputs(table, FLOAT32)
    assert named["ids"].tolist() == [[7, 8], [9, 2**40 + 1]]
    assert named["rest"].dtype == FLOAT32


@pytest.mark.parametrize("features", ["id", ["id", "x"], {"both": ["x", "id"]}])
@pytest.mark.parametrize("kind", [pa.int32(), pa.int64(), pa.decimal128(20, 0)])
def test_a_cast_that_changes_an_integer_warns(features, kind):
    def read(value, dtype=FLOAT32):
        table = {"id": pa.array([1, value]).cast(kind), "x": pa.array([0.5, 1.5])}
        return Encoding(features).inputs(table, dtype)

    with pytest.warns(UserWarning, match="Column 'id' has integers that float32 can't hold"):
        read(2**24 + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read(2**30)
        read(2**24 + 1, np.dtype("float64"))


def test_a_wide_vector_joined_with_a_number_stays_sparse():
    x = np.eye(2, DENSE_WIDTH + 1, 3)
    table = {"n": pa.array([0, 5]), "v": forms(x)["sparse"]}
    joined = Encoding(["n", "v", "n"]).inputs(table, FLOAT32)
    np.testing.assert_array_equal(joined.to_dense(), np.c_[[0, 5], x, [0, 5]])


@pytest.mark.parametrize(
    ("column", "problem"),
    [
        (pa.array([1, None]), "a null\\."),
        (pa.array([[1.0], None]), "a null\\."),
        (pa.array([dense(1), None], VECTOR), "a null\\."),
        (pa.array([[1.0, None]]), "a null element"),
        (pa.array([[1.0, np.nan]]), "a NaN"),
        (pa.array([sparse(0, np.nan)], VECTOR), "a NaN"),
        (pa.array([-np.inf]), "an infinity"),
        (pa.array([dense(1e300)], VECTOR), "an infinity, or a value too large for float32"),
        (pa.array([[1], [1, 2]]), "rows of different lengths, 1 and 2"),
        (pa.array([dense(1, 2), sparse(1, 0, 0)], VECTOR), "rows of different lengths, 2 and 3"),
        (pa.array([sparse(0, 0, 1) | {"size": 2}], VECTOR), "a sparse index outside 0 to 1"),
        (pa.array([sparse(1, 1) | {"indices": [0]}], VECTOR), "a sparse Vector with"),
        (pa.array([[]], pa.list_(pa.float32())), "empty arrays"),
        (pa.array([], pa.list_(pa.float32())), "no rows"),
        (pa.array(["1"]), "string values"),
        (pa.array([{"a": 1}]), "struct<a: int64> values"),
    ],
)
def test_a_bad_column_is_refused_by_name_and_problem(column, problem):
    with pytest.raises(st.DataError, match=f"Column 'x' has {problem}"):
        decode(column)


@pytest.mark.parametrize(("weights", "problem"), [([-2], "the weight -2"), ([[1]], "arrays")])
def test_bad_weights(weights, problem):
    table = {"x": pa.array([1]), "w": pa.array(weights)}
    with pytest.raises(st.DataError, match=f"Column 'w' has {problem}"):
        Columns(Encoding("x"), "x", "w").read(table, FLOAT32)


@pytest.mark.parametrize("features", [[], {}, 3, ["a", 3], {"a": []}, {1: "a"}, {None: "a"}])
def test_bad_features(features):
    with pytest.raises(st.ConfigurationError, match="features must be a column's name"):
        Encoding(features)


def test_an_encoding_does_not_follow_later_changes_to_the_list():
    names = ["a", "b"]
    encoding = Encoding(names)
    names.append("c")
    assert (encoding.columns, repr(encoding)) == (["a", "b"], "Encoding(['a', 'b'])")


def test_nan_is_a_missing_string_as_pandas_3_lists_it_but_stays_a_number():
    given = {"text": [np.nan, "a", np.nan], "number": [1.0, np.nan, 2.0]}
    columns = arrow_columns(given, list(given))
    assert columns["text"].to_pylist() == [None, "a", None]
    assert columns["number"].null_count == 0
    with pytest.raises(st.DataError, match="one type"):
        arrow_columns({"text": ["a", 1.5]}, ["text"])


@pytest.mark.parametrize("seen", [[7], [7, 8]])
def test_an_array_in_a_record_is_one_row_at_any_length(seen):
    inputs = Encoding({"user": "user", "seen": "seen"}).in_memory(
        {"user": 3, "seen": seen}, FLOAT32
    )
    assert {name: x.tolist() for name, x in inputs.items()} == {"user": [3], "seen": [seen]}
