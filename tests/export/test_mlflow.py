"""A logged model gives `predict`'s answer, however it is asked, and holds nothing private."""

import base64
import datetime
import importlib
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim, pyfunc
from sparktrain.ml import NeuralRegressor
from tests.conftest import ROOT
from tests.data.ids.views import FEATURES, IDS, VIEWS, known, towers
from tests.export.orders import order_model, orders
from tests.offline import model_offline
from tests.tabular.tables import model_of

# Importing MLflow and making its store take longer than the tests do.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(training|rare values)")]
STORED = ROOT / "tests/fixtures/mlflow-v2"
CODES = "007", "7", "1.1", "1.10", "2E3", "true", "True", "NA"
X = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture(scope="module")
def logged(mlflow):
    def log(model, **options):
        with mlflow.start_run():
            info = pyfunc.log_model(model, **options)
        return mlflow.artifacts.download_artifacts(info.model_uri)

    before = list(sys.path)  # which each load lengthens
    yield log
    sys.path[:] = before


@pytest.fixture(scope="module")
def served(mlflow, logged):
    return lambda model, **options: mlflow.pyfunc.load_model(logged(model, **options))


def post(server, body, **params):
    from mlflow.pyfunc.scoring_server import invocations

    is_csv = isinstance(body, str)
    body = body if is_csv else json.dumps(body | {"params": params})
    kind = "text/csv" if is_csv else "application/json"
    answer = invocations(body, kind, server, server.metadata.get_input_schema())
    return json.loads(answer.response)["predictions"]


def bodies(records):
    """The same records in each form that the server takes."""
    names = list(records[0])
    rows = [list(record.values()) for record in records]
    cells = [[json.dumps(x) if isinstance(x, list) else x for x in row] for row in rows]
    yield pd.DataFrame(cells, columns=names, dtype=object).to_csv(index=False)
    yield {"dataframe_records": records}
    yield {"dataframe_split": {"columns": names, "data": rows}}
    yield {"instances": records}
    yield {"inputs": records}
    yield {"inputs": {name: [record[name] for record in records] for name in names}}
    if len(records) == 1 and not all(isinstance(x, list) for x in rows[0]):
        yield {"inputs": records[0]}


def assert_served(server, sent, wanted, read=np.asarray):
    """All rows together, and each alone, where nothing else tells its columns' types."""
    for rows in (slice(None), *(slice(at, at + 1) for at in range(len(sent)))):
        for body in bodies(sent[rows]):
            np.testing.assert_allclose(
                read(post(server, body)), wanted[rows], 1e-5, 1e-6, True, str(body)
            )


def fitted(network, table, **options):
    spec = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD()).spec
    rows = len(next(iter(table.values())))
    return model_offline(spec, table | {"label": np.ones((rows, 2))}, **options)


@pytest.fixture(scope="module")
def table(served):
    """A regressor, whose every answer shows each value that it was given."""
    columns = orders()
    del columns["label"]
    columns["shop"] = pa.array([7, 2**60, 2**60 + 1] * 80)
    columns |= {"code": pa.array(CODES * 30), "label": pa.array(np.arange(240.0) % 8)}
    model = order_model(columns, label="target")
    return model, served(model)


ORDER = {
    "amount": 1,
    "shape": [0.5, -1],
    "count": 3,
    "city": "Oslo",
    "shop": 2**60 + 1,
    "member": True,
    "day": "2020-02-03",
    "at": "2020-02-03T21:00:00",
    "tags": ["a", "c"],
    "code": "007",
}


def test_a_table_keeps_its_codes_ids_and_gaps(table):
    model, server = table
    gaps = dict.fromkeys(["amount", "count", "city", "member", "day", "at", "code"])
    records = [ORDER | {"code": code} for code in CODES]
    records += [ORDER | gaps, ORDER | {"shop": 2**60, "member": False, "city": "12"}]
    wanted = model.predict(records)
    assert len(set(wanted)) == len(records)
    assert_served(server, records, wanted)
    records = [ORDER | {"shop": str(2**60 + 1)}, ORDER | {"shop": None}]
    assert_served(server, records, model.predict([ORDER, records[1]]))


def test_a_timestamp_may_have_any_zone(table):
    model, server = table
    texts = "2020-02-03 21:00:00", "2020-02-03T21:00:00.000Z", "2020-02-04T06:00:00+09:00"
    wanted = model.predict([ORDER] * 3)
    assert wanted[0] != model.predict(ORDER | {"at": "2020-02-04T06:00:00"})
    assert_served(server, [ORDER | {"at": text} for text in texts], wanted)


def test_a_decimal_comma_is_read_as_in_training_and_a_json_number_as_it_is(served):
    spelling = {"kind": "number", "decimal": ",", "thousands": "."}
    rows = {"x": np.arange(20.0) * 100, "label": np.arange(20.0)}
    model = model_of(rows, label="target", changes={"x": {"spelling": spelling}})
    server, (small, large) = served(model), model.predict({"x": [1.234, 1234]})
    assert post(server, "x\n1.234") == pytest.approx([large])
    assert post(server, {"inputs": {"x": [1.234]}}) == pytest.approx([small])


def test_in_python_it_takes_all_that_predict_takes(table):
    model, server = table
    frame = pd.DataFrame([ORDER | {"city": np.nan}]).astype({"code": "category"})
    for rows in (ORDER, [ORDER], pa.Table.from_pylist([ORDER]), frame):
        np.testing.assert_array_equal(server.predict(rows), model.predict(rows))


def test_vocabularies_keep_their_ids(served):
    spec = st.Trainer(towers(), loss=nn.InBatchSoftmaxLoss(), optimizer=optim.SGD()).spec
    codes = pa.array([CODES[-1 - at % 7] for at in range(len(VIEWS["user"]))])
    features = FEATURES.with_vocabularies(IDS | {"user": known(codes.to_pylist())})
    model = model_offline(spec, VIEWS | {"user": codes}, features=features, label=None)
    records = [{"user": code, "item": 104, "tags": ["a", "b"]} for code in CODES]
    records += [{"user": None, "item": None, "tags": ["z", "b"]}]
    wanted = np.hstack(list(model.predict(records).values()))
    assert_served(served(model), records, wanted, lambda towers: np.hstack(list(towers.values())))


def test_collate_gets_the_values_that_it_got_in_training(served):
    def collate(batch):
        columns = batch["text"], batch["file"], batch["at"], batch["day"], batch["ids"]
        rows = zip(*columns, strict=True)
        return [[len(a), sum(b) / 99, c.hour / 9, d.day / 9, sum(e)] for a, b, c, d, e in rows]

    moment = datetime.datetime(2020, 2, 3, 21, tzinfo=datetime.timezone.utc)
    rows = {
        "text": pa.array(["007", "1.10"]),
        "file": pa.array([b"\xff\x00", b"ab"]),
        "at": pa.array([moment] * 2, pa.timestamp("us", "Asia/Tokyo")),
        "day": pa.array([moment.date()] * 2),
        "ids": pa.array([[1, 2], [3]]),
    }
    model = fitted(nn.Linear(5, 2), rows, features=list(rows), collate=collate)
    rows = pa.table(rows | {"ids": [[1, 2], [0, 1]]})
    times = "2020-02-03T21:00:00Z", "2020-02-04T06:00:00"
    sent = [
        row | {"file": base64.b64encode(row["file"]).decode(), "at": at, "day": "2020-02-03"}
        for row, at in zip(rows.to_pylist(), times, strict=True)
    ]
    assert_served(served(model), sent, model.predict(rows))


@pytest.fixture(scope="module")
def plain(logged):
    model = fitted(nn.Linear(3, 2), {"features": X})
    return model, logged(model)


def test_a_plain_model_lists_its_inputs_and_still_takes_arrays(plain, mlflow):
    model, server = plain[0], mlflow.pyfunc.load_model(plain[1])
    signature, wanted = server.metadata.signature, model.predict(X)
    assert signature.outputs and signature.inputs.input_names() == ["features"]
    for rows in (X, np.float32(X), X.tolist(), {"features": X}, pa.table({"features": list(X)})):
        np.testing.assert_array_equal(server.predict(rows), wanted)
    np.testing.assert_array_equal(post(server, {"inputs": X.tolist()}), wanted)
    assert_served(server, [{"features": row} for row in X[:2].tolist()], wanted[:2])


def test_a_signature_of_the_users_own_is_enforced(plain, served, mlflow):
    server = served(plain[0], signature=mlflow.models.infer_signature(X, X[:, :2]))
    with pytest.raises(mlflow.MlflowException, match="does not match expected dtype"):
        server.predict(np.float32(X))


def test_spark_udf_gives_a_plain_models_outputs_and_any_models_probabilities(
    spark, mlflow, logged, plain
):
    def column(df, uri, **options):
        udf = mlflow.pyfunc.spark_udf(spark, uri, **options)
        return [row[0] for row in df.coalesce(1).select(udf(*df.columns)).collect()]

    model, uri = plain
    df, shares = spark.createDataFrame([(x,) for x in X.tolist()], ["x"]), {"probabilities": True}
    np.testing.assert_allclose(column(df, uri), model.predict(X), 1e-6)
    np.testing.assert_allclose(column(df, uri, params=shares), model.predict_proba(X), 1e-6)
    rows = {
        name: values for name, values in orders().items() if name in ("amount", "count", "label")
    }
    model, records = order_model(rows), [{"amount": 0.1, "count": 1}, {"amount": 3.0, "count": 2}]
    df, uri = spark.createDataFrame(records), logged(model)
    assert column(df, uri) == model.predict(records).tolist()
    found = column(df, uri, params=shares, result_type="array<double>")
    np.testing.assert_allclose(found, model.predict_proba(records), 1e-6)
    with pytest.raises(Exception, match='result_type="array<double>"'):
        column(df, uri, params=shares)


def test_quantiles_and_an_offset_are_served(served):
    rows = pd.DataFrame({"x": X.ravel(), "offset": X.T.ravel(), "label": np.arange(15.0)})
    records = rows[["x", "offset"]][:2].to_dict("records")
    for params in ({"loss": "quantile"}, {"loss": "poisson", "offsetCol": "offset"}):
        stage = NeuralRegressor(featuresCols=["x", "offset"], epochs=1, **params).fit(rows)
        assert_served(server := served(stage), records, stage.predict(records))
        kind = "Array(double)" if "quantile" in params.values() else "double"
        assert kind in str(server.metadata.get_output_schema())


def test_a_model_of_format_2_is_served_as_before(mlflow, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    server = mlflow.pyfunc.load_model(str(STORED))
    records, wanted = json.loads((STORED / "answers.json").read_text())
    for body in list(bodies(records))[:-1]:
        np.testing.assert_allclose(post(server, body), wanted, 1e-5)
    texts = {"city": ["Oslo", "Lima"], "amount": ["1", "2"]}
    np.testing.assert_array_equal(server.predict(texts), server.get_raw_model().predict(texts))


def test_only_source_files_are_uploaded(logged, tmp_path, monkeypatch):
    wanted = {"grocer/__init__.py", "grocer/prep.py", "grocer/later/rules.py", "zipped/__init__.py"}
    others = "grocer/.env", "grocer/later/rows.csv", "grocer/.venv/site.py", "private/keys.py"
    for name in (*wanted, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("import zipped\ndef collate(batch): return batch['x']")
    (tmp_path / "grocer/private").symlink_to(tmp_path / "private")
    (tmp_path / "grocer/keys.py").symlink_to(tmp_path / "private/keys.py")
    with zipfile.ZipFile(tmp_path / "files.zip", "w") as archive:
        archive.writestr("zipped/__init__.py", "")
        archive.writestr("zipped/token.txt", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "files.zip")
    collate = importlib.import_module("grocer.prep").collate
    code = Path(logged(fitted(nn.Linear(3, 2), {"x": X}, features=["x"], collate=collate)), "code")
    files = {one.relative_to(code).as_posix() for one in code.rglob("*") if one.is_file()}
    assert {name for name in files if not name.startswith("sparktrain/")} == wanted
    assert {Path(name).suffix for name in files} == {".py", ".c", ".h", ".gz"}  # our collations
