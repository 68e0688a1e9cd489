"""From a DataFrame to batches, through Spark: any workers, any kind of row, and bounded batches."""

import os
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.data.columns import Columns, Encoding, RawEncoding
from sparktrain.runtime.base import Platform
from sparktrain.runtime.frame_batches import BATCH_BYTES, real_rows
from sparktrain.runtime.spark.frames.batches import in_bounded_batches
from sparktrain.runtime.spark.frames.piece_cache import write_fragments
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.store import SplitTask
from sparktrain.runtime.task import Task
from sparktrain.strategies.ring.membership import Membership
from sparktrain.worker.resources import Resources
from tests.problems import assert_close, classes, mlp
from tests.runtime.fits import Recorder, frame, trainer
from tests.spies import Dies, Identity


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(103))


def fit(df, strategy, layer=None, **options):
    network = mlp(nn.Dropout(0.3), layer or Identity())
    fitting = trainer(network, strategy=strategy, dtype="float64", frozen=["0.bias"])
    return fitting.fit(df, **{"batch_size": 25, "epochs": 3, "verbose": False} | options)


@pytest.fixture(scope="module")
def in_memory():
    table = classes(103)
    return pa.table(table | {"features": list(table["features"])})


@pytest.fixture(scope="module")
def alone(in_memory):
    return fit(in_memory, st.RingAllReduce(workers=1))


@pytest.mark.parametrize(
    "strategy",
    [
        st.RingAllReduce(workers=2, steps_per_round=8),
        st.RingAllReduce(workers=4),
    ],
    ids=repr,
)
def test_mini_batches_with_dropout_agree_on_any_workers(train, alone, strategy):
    assert_close(fit(train.repartition(3), strategy).weights, alone.weights, 1e-9)


@pytest.mark.slow
def test_a_fit_resumes_in_mid_epoch_on_other_workers_and_another_strategy(train, alone, tmp_path):
    fit(train, st.RingAllReduce(workers=4), until=triggers.MaxSteps(12), checkpoint=tmp_path)
    model = fit(train, st.DistBelief(workers=3, local_steps=1), checkpoint=tmp_path)
    assert [(x["kind"], x["step"]) for x in model.history.events] == [("resume", 12)]
    assert_close(model.weights, alone.weights, 1e-9)


@pytest.mark.slow
@pytest.mark.oldest
def test_fewer_workers_go_on_from_the_staged_copy_which_is_the_only_reading(
    store, train, alone, tmp_path, configured, monkeypatch
):
    readings = tmp_path / "readings"
    readings.mkdir()

    def noted(batches):
        Path(readings, uuid.uuid4().hex).touch()
        yield from batches

    sizes = iter([3, 2])
    monkeypatch.setattr(Membership, "_obtain", lambda *_, **__: next(sizes, 1))
    df, layer = train.coalesce(1).mapInArrow(noted, train.schema), Dies(2, 8, tmp_path / "fired")
    with configured(snapshotInterval="1ms"):
        model = fit(df, st.RingAllReduce(workers=3), layer)
    assert [event["kind"] for event in model.history.events] == ["restart", "resize"]
    assert_close(model.weights, alone.weights, 1e-9)
    assert len(os.listdir(readings)) == 1
    fit(df, None, epochs=1)  # the default worker count needs the number of rows
    assert len(os.listdir(readings)) == 2


def test_one_job_reads_the_training_and_the_validation_rows(train, monkeypatch):
    jobs, submit = [], SparkRuntime.submit

    def noted(runtime, description, *arguments):
        jobs.append(description)
        return submit(runtime, description, *arguments)

    monkeypatch.setattr(SparkRuntime, "submit", noted)
    with trainer().stage(train.coalesce(1), validation=train.coalesce(1)):
        assert jobs == ["reading the data"]


def test_drop_last(train, in_memory):
    recorder = Recorder()
    options = {"batch_size": 2, "epochs": 1, "callbacks": [recorder], "drop_last": True}
    assert fit(train, st.RingAllReduce(workers=3), **options).history[0]["rows"] == 102
    assert recorder.notices == [
        "A batch of 2 rows keeps only 2 of 3 workers busy. Raise batch_size."
    ]
    with pytest.raises(st.ConfigurationError, match="drop_last=True leaves nothing to train on"):
        fit(in_memory, None, batch_size=200, drop_last=True)


class Lengths(nn.Module):
    def forward(self, x):
        text, blob, ids = (x[name].to_pylist() for name in ("text", "blob", "ids"))
        rows = zip(text, blob, ids, x["small"], strict=True)
        return np.array([[len(a) / 1e5, len(b) / 9, sum(c) / 99, d] for a, b, c, d in rows], float)

    def backward(self, grad):
        return None


@pytest.mark.slow
@pytest.mark.oldest
def test_strings_bytes_and_ragged_arrays_reach_the_workers_as_they_are(spark, store, configured):
    """Some rows are longer than a fragment, and the shards spill."""
    raw = {
        "text": "repeat('é', int(id % 9 * 40000))",
        "blob": "cast(repeat('b', int(id % 5)) as binary)",
        "ids": "array_repeat(int(id), int(id % 4))",
        "small": "tinyint(id % 2)",
    }
    df = spark.range(30, numPartitions=2).selectExpr(
        "id % 3 AS label", *(f"{x} AS {name}" for name, x in raw.items())
    )
    network = nn.Sequential(Lengths(), nn.Linear(4, 3))
    fitting = trainer(
        network,
        strategy=(
            st.DistBelief(workers=2, local_steps=1)
            if store == "cache"
            else st.RingAllReduce(workers=2)
        ),
        dtype="float64",
    )
    with configured(memory="4m"):
        model = fitting.fit(df, features=RawEncoding(list(raw)), epochs=2, verbose=False)
    numbers = [[at % 9 * 0.4, at % 5 / 9, at * (at % 4) / 99, at % 2] for at in range(30)]
    plain = pa.table({"features": numbers, "label": np.arange(30) % 3})
    fitting = trainer(nn.Sequential(Identity(), nn.Linear(4, 3)), workers=1, dtype="float64")
    expected = fitting.fit(plain, epochs=2, verbose=False)
    assert_close(model.weights, expected.weights, 1e-10)


def test_rounded_integers_are_told_of_once_on_the_driver(spark):
    df = spark.range(20, numPartitions=2).selectExpr("id + 20000001 AS user", "id % 2 AS label")
    fitting = trainer(nn.Linear(1, 2), workers=1)
    with pytest.warns(UserWarning, match="Column 'user' has integers that float32") as caught:
        model = fitting.fit(df, features="user", verbose=False)
    assert len([one for one in caught if "'user'" in str(one.message)]) == 1
    with pytest.warns(UserWarning, match="Column 'user' has integers that float32"):
        model.evaluate(df)


@pytest.mark.parametrize(
    "value",
    [
        "array_repeat(float(id), 100000)",
        "repeat(string(id % 10), 400000)",
        "array_repeat(array_repeat(double(id), 500), 100)",
        "named_struct('a', map(id, array(repeat('x', 400000))))",
    ],
)
def test_batches_are_bounded_in_bytes_whatever_the_rows_hold(spark, value):
    def weigh(batches):
        for batch in real_rows(batches):
            found = [[batch.nbytes], [sum(batch["id"].to_pylist())], [batch["x"].null_count]]
            yield pa.record_batch(found, ["nbytes", "ids", "nulls"])

    df = spark.range(100, numPartitions=1).selectExpr("id", f"IF(id % 4 = 0, NULL, {value}) AS x")
    weighed = in_bounded_batches(SparkRuntime(spark), df).mapInArrow(
        weigh, "nbytes long, ids long, nulls long"
    )
    nbytes, ids, nulls = np.array(weighed.collect()).T
    assert BATCH_BYTES / 2 < nbytes.max() < 1.1 * BATCH_BYTES
    assert (ids.sum(), nulls.sum()) == (4950, 25)


def test_large_rows_of_any_type_pass_through_transform_unchanged(spark, alone):
    rows = [
        ([0.5] * 5, Vectors.sparse(9, [1], [2.0]), "x" * 5000, {"k": [1, None]}, (None, "a")),
        ([1.0] * 5, None, None, None, None),
        ([2.0] * 5, Vectors.dense(range(900)), "", {}, ([[1.0], None], None)),
    ]
    df = spark.createDataFrame(rows, ["features", "vector", "the.text", "map", "pair"]).coalesce(1)
    scored = alone.transform(df).collect()
    assert [row[:-1] for row in scored] == [row[:] for row in df.collect()]
    np.testing.assert_allclose([row[-1] for row in scored], alone.predict([x[0] for x in rows]))


def test_a_task_writes_nothing_until_it_has_read_all():
    """Doing both at once can stall its connection to the JVM."""
    values = np.arange(3_000_000.0).reshape(30, -1)
    batches = (pa.record_batch([x, x], ["c0", "c1"]) for x in values)
    task = Task(0, batches, Resources())
    write_fragments(SplitTask(Columns(Encoding("x"), "y"), 0, np.dtype("f4"), 32), 0, task)
    assert next(batches, None) is None
    sizes = [batch.nbytes for batch in task.output]
    assert max(sizes) < BATCH_BYTES < sum(sizes)


class NotesLoads(Identity):
    """Leaves a file for each time that a process makes a network of it."""

    def __init__(self, folder):
        self.folder = str(folder)

    def forward(self, x):
        if not hasattr(self, "noted"):
            self.noted = Path(self.folder, f"{os.getpid()}-{uuid.uuid4().hex}")
            self.noted.touch()
        return x


def test_two_models_in_one_query_load_once_on_each_worker(spark, in_memory, tmp_path):
    model = trainer(mlp(NotesLoads(tmp_path)), workers=1).fit(in_memory, verbose=False)
    for path in tmp_path.iterdir():
        path.unlink()
    df = spark.range(60_000, numPartitions=1).selectExpr("array_repeat(id / 6e4, 5) AS features")
    both = model.transform(model.transform(df, output="a"), output="b")
    assert both.where(functions.col("a") == functions.col("b")).count() == 60_000
    assert len(list(tmp_path.iterdir())) == 2


def test_the_sessions_settings_are_left_as_they_were(spark, train, monkeypatch):
    monkeypatch.setattr(Platform, "shares_disk", False)
    name = "spark.sql.inMemoryColumnarStorage.batchSize"
    assert spark.conf.get(name, None) is None
    spark.conf.set(name, "777")
    try:
        trainer(optimizer=optim.SGD(0.1), workers=1).fit(train, verbose=False)
        assert spark.conf.get(name) == "777"
    finally:
        spark.conf.unset(name)
