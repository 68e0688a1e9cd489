"""`on_invalid="null"`, on DataFrames and on streams."""

import json

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.inference.invalid_rows import NullIfInvalid
from tests.conftest import ROOT
from tests.offline import model_offline


@pytest.mark.parametrize("values", [[1, 0, None, 2, 4, 0, 5, None], [0, None], [4, 2, 1]])
def test_only_the_rows_that_raise_get_nulls(values):
    def inverses(table):
        given = table["x"].to_pylist()
        for start in range(0, len(given), 2):  # it may raise after some parts
            yield pa.array([1 / x for x in given[start : start + 2]])

    compute = NullIfInvalid(inverses, pa.float64(), ["x"], has_warned=True)
    parts = list(compute({"x": pa.array(values)}))
    assert pa.concat_arrays(parts).to_pylist() == [1 / x if x else None for x in values]


def test_a_missing_library_is_no_fault_of_a_row():
    def compute(table):
        raise ImportError("no tokenizers")

    with pytest.raises(ImportError):
        list(NullIfInvalid(compute, pa.float64(), [])({"x": pa.array([1, 2])}))


def nulled(compute, values):
    parts = NullIfInvalid(compute, pa.int64(), [], has_warned=True)({"x": pa.array(values)})
    return pa.concat_arrays(list(parts)).to_pylist()


@pytest.mark.parametrize(
    ("error", "rows"), [(RuntimeError("CUDA error: out of memory"), 1), (ValueError("a bug"), 10)]
)
def test_if_every_call_fails_so_does_the_task(error, rows):
    def compute(table):
        raise error

    with pytest.raises(st.DataError, match=f"failed on every row.*{error}"):
        nulled(compute, range(rows))


def test_a_row_that_spoils_the_device_does_not_make_all_later_ones_null():
    asserted = []

    def compute(table):
        for x in table["x"].to_pylist():
            asserted.extend([x] * (x < 0))
            if asserted:
                raise RuntimeError("CUDA error: device-side assert triggered")
            yield pa.array([x])

    with pytest.raises(RuntimeError, match="device-side assert"):
        nulled(compute, [1, 2, -1, 3, 4])


def test_a_failure_that_passes_gives_no_null():
    outage = [OSError("no memory")]

    def compute(table):
        for x in table["x"].to_pylist():
            if x == 2 and outage:
                raise outage.pop()
            yield pa.array([x])

    assert nulled(compute, [1, 2]) == [1, 2]
    assert not outage


class Picky(nn.Linear):
    is_broken = False

    def forward(self, x):
        if self.is_broken or x.min() < 0:
            raise RuntimeError("no kernel")
        return super().forward(x)


def test_a_lone_bad_row_is_told_from_a_broken_network(monkeypatch):
    spec = st.Trainer(Picky(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD()).spec
    model = model_offline(spec, {"features": np.eye(2), "label": np.ones(2)})
    df = pa.table({"features": [[0, -1]]})
    with pytest.warns(UserWarning, match="A row gets a null: RuntimeError: no kernel"):
        assert model.transform(df, on_invalid="null")["prediction"].to_pylist() == [None]
    monkeypatch.setattr(Picky, "is_broken", True)
    with pytest.raises(RuntimeError, match="no kernel"):
        model.transform(df, on_invalid="null")


@pytest.fixture(scope="module")
def model():
    spec = st.Trainer(nn.Linear(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD()).spec
    return model_offline(spec, {"features": np.eye(2), "label": np.ones(2)})


@pytest.mark.slow
@pytest.mark.oldest
def test_a_stream_goes_on_past_invalid_rows(spark, model, tmp_path):
    from pyspark.errors import StreamingQueryException

    features = [[1, 2], None, [1, None], [1, 2, 3], ["NaN", 0], [3, 4]]
    lines = (json.dumps({"id": at, "features": one}) for at, one in enumerate(features))
    (tmp_path / "rows.json").write_text("\n".join(lines))
    stream = spark.readStream.schema("id int, features array<double>").json(str(tmp_path))

    def scored(**options):
        writer = model.transform(stream, **options).writeStream.format("memory").queryName("scored")
        writer.trigger(availableNow=True).start().awaitTermination(120)
        return [row.prediction for row in spark.table("scored").orderBy("id").collect()]

    first, *invalid, last = scored(on_invalid="null")
    np.testing.assert_allclose([first, last], model.predict([[1, 2], [3, 4]]), rtol=1e-6)
    assert invalid == [None] * 4
    with pytest.raises(StreamingQueryException, match="'features' has a null"):
        scored()


def test_a_table_gives_a_null_label_and_a_wrong_type_is_still_an_error(model):
    table = st.load(ROOT / "tests/fixtures/table-v2")
    rows = [{"x": x, "zip": "02130", "tags": ["web"], "note": "fine"} for x in ("0,5", "much")]
    df = pa.Table.from_pylist(rows)
    with pytest.warns(UserWarning, match="A row gets a null"):
        labels = table.transform(df, on_invalid="null")["prediction"].to_pylist()
    assert labels == [table.predict(rows[0])[0], None]
    with pytest.raises(st.DataError, match="'x' is a string"):
        model.transform(df, features="x", on_invalid="null")
    with pytest.raises(st.ConfigurationError, match="on_invalid must be one of"):
        model.transform(df, on_invalid="skip")
