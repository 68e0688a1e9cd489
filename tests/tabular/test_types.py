"""Every type that a feature may have means the same in Spark, Arrow, pandas, a record and ONNX."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.ml import NeuralRegressor
from sparktrain.ml.options import Options
from sparktrain.ml.table_fit import fit_table
from sparktrain.tabular.columns.durations import in_units
from tests.tabular.test_encoder import fit, linear, stored, transformed

COUNT = 48
IN_SQL = {
    "wait": "if(id = 5, null, make_dt_interval(id % 3, 0, 0, id / 4))",
    "tenure": "if(id = 6, null, cast(id % 7 AS interval year))",
    "laps": "array(make_dt_interval(0, 0, id), make_dt_interval(0, id % 2))",
    "tiny": "tinyint(id % 9)",
    "price": "cast(id / 8 AS decimal(30, 3))",
    "home": "if(id = 7, null, named_struct('city', if(id % 2 = 0, 'Oslo', 'Rome'), "
    "'lease', named_struct('since', date_add(date'2020-01-01', int(id)), "
    "'term', make_ym_interval(0, id % 5))))",
    "y": "double(id % 2 + id % 3)",
}
TIME_IN_SQL = "make_time(int(id % 24), 30, 1.5)"


def record(at):
    lease = {"since": dt.date(2020, 1, 1) + dt.timedelta(at), "term": pd.DateOffset(months=at % 5)}
    return {
        "wait": None if at == 5 else dt.timedelta(at % 3, at / 4),
        "tenure": None if at == 6 else pd.DateOffset(years=at % 7),
        "laps": [dt.timedelta(minutes=at), dt.timedelta(hours=at % 2)],
        "tiny": at % 9,
        "price": Decimal(at) / 8,
        "home": None if at == 7 else {"city": "Rome" if at % 2 else "Oslo", "lease": lease},
        "opens": dt.time(at % 24, 30, 1, 500_000),
        "y": float(at % 2 + at % 3),
    }


RECORDS = list(map(record, range(COUNT)))
ROWS = pd.DataFrame(RECORDS)
FEATURES = list(ROWS.columns.drop("y"))


@pytest.fixture(scope="module", params=["a Trainer", "an estimator"])
def model(request):
    if request.param == "a Trainer":
        table = st.TableEncoder.fit(ROWS, FEATURES)
        return fit(linear(table), table, ROWS, epochs=2)
    return estimated(ROWS)


def estimated(rows, features=FEATURES, **more):
    options = {"labelCol": "y", "epochs": 1, "members": 1, "verbose": False} | more
    return fit_table(rows, Options.of(featuresCols=features, **options), classifies=False)


def test_each_type_has_its_role(model):
    assert {name: x.split(",")[0] for name, x in model.encoders["table"].columns.items()} == {
        "wait": "duration",
        "tenure": "number",
        "laps": "vector of 2",
        "tiny": "number",
        "price": "number",
        "home.city": "category",
        "home.lease.since": "date",
        "home.lease.term": "number",
        "opens": "time",
    }


def test_all_forms_of_the_rows_get_the_same_scores(model):
    wanted, arrow = model.predict(ROWS), pa.table(ROWS)
    assert len(np.unique(wanted)) == COUNT
    coarse = arrow.set_column(0, "wait", arrow["wait"].cast(pa.duration("ms")))
    coarse = coarse.set_column(6, "opens", arrow["opens"].cast(pa.time32("ms")))
    forms = RECORDS, ROWS.to_dict("list"), coarse, arrow.flatten(), arrow.flatten().flatten()
    for rows in forms:
        np.testing.assert_array_equal(model.predict(rows), wanted)
    for rows in (ROWS, ROWS[7:8]):  # where the struct has no type
        np.testing.assert_allclose(transformed(model, rows), wanted[rows.index], atol=1e-5)
    for ones in (RECORDS, [row for _, row in ROWS.iterrows()]):
        np.testing.assert_allclose([model.predict(x)[0] for x in ones[:9]], wanted[:9], atol=1e-5)
    assert model.evaluate(RECORDS) == model.evaluate(ROWS)
    explained = [model.contributions(rows)["score"] for rows in (ROWS[7:9], RECORDS[7:9])]
    np.testing.assert_allclose(explained, [wanted[7:9].ravel()] * 2, atol=1e-5)
    in_numpy = RECORDS[0] | {"wait": np.timedelta64(2, "D")}
    assert model.predict(in_numpy) == model.predict(in_numpy | {"wait": dt.timedelta(2)})
    as_json = {"wait": "P1DT0.25S", "opens": "01:30:01.5", "tenure": 12, "laps": ["PT1M", "PT1H"]}
    np.testing.assert_allclose(model.predict(RECORDS[1] | as_json), wanted[1:2], atol=1e-5)


def test_onnx_takes_seconds_hours_months_and_fields(model, tmp_path):
    runtime, at = pytest.importorskip("onnxruntime"), np.arange(5.0)
    model.to_onnx(tmp_path / "model.onnx")
    feed = {
        "wait": at % 3 * 86_400 + at / 4,
        "tenure": at * 12,
        "laps": np.column_stack([at * 60, at % 2 * 3600]),
        "tiny": at,
        "price": at / 8,
        "home.city": np.array(["Oslo", "Rome"] * 3, object)[:5],
        "home.lease.since": 18_262 + at,
        "home.lease.term": at,
        "opens": at + 1801.5 / 3600,
    }
    outputs = runtime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(outputs[0], model.predict(ROWS[:5]), atol=1e-4)


def test_an_estimator_goes_on_from_these_types():
    first = estimated(ROWS)
    longer = estimated(ROWS.assign(wait=ROWS.wait * 2), initial=first)
    before, after = (x.fitted.table.used[0].edges[0][-1] for x in (first, longer))
    assert after == 2 * before


def test_a_stage_takes_a_struct_as_its_one_feature():
    stage = NeuralRegressor(featuresCol="home", labelCol="y", epochs=1, members=1, verbose=False)
    fitted = stage.fit(ROWS)
    np.testing.assert_array_equal(fitted.transform(ROWS).prediction, fitted.predict(RECORDS))


@pytest.mark.parametrize("seconds", [0, 0.25, -1, 5400, -93_600.5, 3 * 86_400, 1e8 + 1e-6])
def test_a_duration_is_read_as_python_and_pandas_write_it(seconds):
    given = dt.timedelta(seconds=seconds)
    texts = [str(given), str(pd.Timedelta(given)), pd.Timedelta(given).isoformat(), None]
    np.testing.assert_array_equal(
        in_units(pa.array(texts), "duration", ""), [seconds] * 3 + [np.nan]
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"wait": 90}, "'wait' had the type duration.*integer"),
        ({"wait": "P1M"}, "no duration. Write it as"),
        ({"wait": ""}, "no duration. Write it as"),
        ({"laps": [1.0, 2.0]}, "'laps' had the type duration"),
        ({"opens": "25:00"}, "no time. Write it as"),
        ({"opens": dt.timedelta(hours=1)}, "'opens' had the type time"),
        ({"home": {"town": "Oslo"}}, "needs the column 'home.city'"),
        ({"home": "Oslo"}, "needs the column 'home.city'"),
    ],
)
def test_a_value_whose_meaning_is_unclear_is_refused(model, change, problem):
    with pytest.raises(st.DataError, match=problem):
        model.predict(RECORDS[0] | change)


@pytest.mark.parametrize(
    ("values", "way_out"),
    [
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), "map_keys"),
        (pa.array([b"\xff"]), "hex"),
        (pa.array([[dt.date(2020, 1, 1)]]), "array of numbers or of strings"),
        (pa.array([[{"a": 1}]]), "array of numbers or of strings"),
        (pa.array([{"a": 1, "b": b"\xff"}]), "name the struct's other fields"),
        (pa.array([pd.DateOffset(months=1, days=1)]), "one column of its months"),
    ],
)
def test_other_types_are_refused_with_the_way_out(values, way_out):
    with pytest.raises(st.DataError, match=f"Column 'x(.b)?' is a .*{way_out}"):
        st.TableEncoder.fit(pa.table({"x": values}), "x")


def test_a_column_may_not_hide_a_structs_field():
    with pytest.raises(st.DataError, match=r"'home\.city' is both a column's"):
        st.TableEncoder.fit(ROWS.assign(**{"home.city": ROWS.y}), "home")


@pytest.mark.parametrize("dtype", ["Int8", "UInt64", "Float32", "category", "int16[pyarrow]"])
def test_pandas_own_types_are_their_values(dtype):
    plain = pd.DataFrame({"n": [1, 2, 2, 5, None] * 4, "s": ["a", "b", None, "a"] * 5})
    own = plain.astype({"n": dtype, "s": "category" if dtype == "category" else "string"})
    tables = [st.TableEncoder.fit(rows, ["n", "s"]) for rows in (plain, own)]
    assert [x | {"type": ""} for x in stored(tables[0])] == [
        x | {"type": ""} for x in stored(tables[1])
    ]
    model = fit(linear(tables[1]), tables[1], own.assign(y=1.0), epochs=1)
    np.testing.assert_array_equal(model.predict(own), model.predict(plain))


def test_any_feature_may_be_a_structs_field():
    cities = st.Vocabulary.fit(ROWS, "home.city")
    assert sorted(cities.values) == ["Oslo", "Rome"]
    model = fit(st.nn.Embedding(len(cities), 1), cities, ROWS, epochs=1)
    np.testing.assert_array_equal(model.predict(RECORDS), transformed(model, ROWS))
    with pytest.raises(st.DataError, match=r"Did you mean 'home\.city'"):
        st.Vocabulary.fit(ROWS, "home.cty")


def in_spark(spark):
    """The rows in Spark's own types, and the features among them that this release has."""
    in_sql = dict(IN_SQL)
    if tuple(map(int, spark.version.split(".")[:2])) >= (4, 1):
        spark.conf.set("spark.sql.timeType.enabled", "true")
        in_sql["opens"] = TIME_IN_SQL
    df = spark.range(0, COUNT, 1, 1).selectExpr("id", *(f"{x} AS {n}" for n, x in in_sql.items()))
    return df, [name for name in FEATURES if name in in_sql]


def check_on_spark(spark):
    df, features = in_spark(spark)
    table = st.TableEncoder.fit(df, features)
    assert stored(table) == stored(st.TableEncoder.fit(ROWS, features))
    model = fit(linear(table), table, df, epochs=1, strategy=st.RingAllReduce(workers=1))
    scored = model.transform(df).where("tenure IS NULL OR tenure = make_ym_interval(id % 7)")
    assert scored.dtypes[:-1] == df.dtypes
    scored = [row.prediction for row in scored.select("prediction").collect()]
    here = fit(linear(table), table, ROWS, epochs=1)
    np.testing.assert_allclose(scored, here.predict(ROWS), atol=1e-5)


@pytest.mark.slow
def test_sparks_types_are_read_alike(spark):
    check_on_spark(spark)
