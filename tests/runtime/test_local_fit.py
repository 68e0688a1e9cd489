"""A fit on a pandas frame or an Arrow table starts no JVM, and gives the weights of Spark's."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from tests.problems import assert_close, bits, classes, mlp
from tests.runtime.fits import Recorder, trainer
from tests.spies import Dies, Identity

OPTIONS = {"weight": "weight", "batch_size": 25, "epochs": 3, "verbose": False}
SCRIPT = """
import pickle, sys
import pandas as pd, psutil
import sparktrain as st
from sparktrain import nn, optim

rows = pd.read_pickle(sys.argv[1])
network = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))
options = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam(0.01), "dtype": "float64"}
"""


def table_of(rows, seed=0):
    table = classes(rows, seed)
    return pd.DataFrame(table | {"features": list(table["features"])})


def on_spark(spark, table):
    return spark.createDataFrame(pa.table(table).to_pylist()).repartition(3)


def fit(df, workers=1, layer=None, **options):
    network = mlp(nn.Dropout(0.3), *filter(None, [layer]))
    return trainer(network, workers=workers, dtype="float64").fit(df, **OPTIONS | options)


def script(folder, table, code):
    """The command of a fresh process, which finds `table` in `rows`."""
    table.to_pickle(folder / "rows")
    return [sys.executable, "-c", SCRIPT + textwrap.dedent(code), str(folder / "rows")]


@pytest.fixture(scope="module")
def table():
    return table_of(103)


@pytest.fixture(scope="module")
def ring_of_two(spark, table):
    return fit(on_spark(spark, table), 2, validation=on_spark(spark, table_of(30, 1)))


def test_a_fresh_process_starts_no_jvm_and_agrees_with_a_ring_of_two(table, ring_of_two, tmp_path):
    code = """
        model = st.Trainer(network, **options).fit(rows, weight="weight", batch_size=25, epochs=3)
        st.Vocabulary.fit(rows, "label").extend(rows)
        assert not [name for name in sys.modules if name.startswith(("pyspark", "py4j"))]
        assert not psutil.Process().children()
        pickle.dump(model.weights, open(sys.argv[1], "wb"))
    """
    done = subprocess.run(script(tmp_path, table, code), capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert "loss" in done.stdout + done.stderr  # the progress
    assert_close(pickle.loads((tmp_path / "rows").read_bytes()), ring_of_two.weights, 1e-9)


@pytest.mark.parametrize("workers", [1, 2])
def test_any_local_workers_give_sparks_weights_and_scores(table, ring_of_two, workers):
    recorder = Recorder()
    model = fit(pa.table(table), workers, validation=table_of(30, 1), callbacks=[recorder])
    assert_close(model.weights, ring_of_two.weights, 1e-9)
    for ours, theirs in zip(recorder.entries, ring_of_two.history, strict=True):
        for name in ("rows", "loss", "accuracy", "val_loss", "val_accuracy"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-9)
    assert (recorder.settings["workers"], recorder.steps[-1]) == (workers, 15)


def test_a_checkpoint_goes_from_a_table_to_spark_and_back(spark, table, ring_of_two, tmp_path):
    fit(table, until=triggers.MaxSteps(3), checkpoint=tmp_path)
    fit(on_spark(spark, table), 2, until=triggers.MaxSteps(8), checkpoint=tmp_path)
    model = fit(table, checkpoint=tmp_path)
    assert [(x["kind"], x["step"]) for x in model.history.events] == [("resume", 3), ("resume", 8)]
    assert_close(model.weights, ring_of_two.weights, 1e-9)


def test_torch_with_vocabularies_and_string_labels(spark):
    torch = pytest.importorskip("torch")

    class Tagged(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.tags = torch.nn.Embedding(9, 3), torch.nn.EmbeddingBag(6, 3)

        def forward(self, user, tags, age):
            return self.user(user) + self.tags(tags) * age[:, None]

    at = np.arange(60)
    table = pd.DataFrame(
        {
            "user": pd.Categorical([f"u{x % 7}" if x % 9 else None for x in at]),
            "tags": [np.arange(x % 4) * 10 + x % 2 * 10 for x in at],
            "age": at / 60,
            "label": pd.Categorical(
                np.array(["yes", "no", "maybe"])[at % 3], ["yes", "no", "maybe"]
            ),
        }
    )
    fitting = trainer(Tagged(), workers=1, dtype="float64")

    def fitted(df):
        ids = {name: st.Vocabulary.fit(df, name, min_count=2) for name in ("user", "tags")}
        model = fitting.fit(df, features=ids | {"age": "age"}, batch_size=16, verbose=False)
        return model, [one.values for one in ids.values()]

    (ours, our_ids), (theirs, their_ids) = fitted(table), fitted(on_spark(spark, table))
    assert our_ids == their_ids
    assert ours.classes == theirs.classes == ["maybe", "no", "yes"]
    assert_close(ours.weights, theirs.weights, 1e-9)


def test_a_vocabulary_is_extended_by_a_table():
    users = st.Vocabulary.fit(pd.DataFrame({"id": [7, 7, np.nan, 3, 5, 5, 5]}), "ID", min_count=2)
    assert users.values == [5, 7]
    assert users.extend(pa.table({"id": ["9", "9", "7", "1"]})).values == [5, 7, 9]
    assert users.extend(pa.table({"id": pa.nulls(2)})).values == [5, 7]


def test_a_lone_worker_is_the_calling_process(table):
    class NotesProcess(Identity):
        def forward(self, x):
            raise KeyError(os.getpid())

    with pytest.raises(KeyError, match=str(os.getpid())):
        fit(table, layer=NotesProcess())


def test_a_killed_local_worker_costs_a_restart(table, tmp_path):
    model = fit(table, 2, Dies(1, 8, tmp_path / "fired"))
    assert (tmp_path / "fired").exists()
    assert [event["kind"] for event in model.history.events] == ["restart"]
    assert_close(model.weights, fit(table, layer=Identity()).weights, 1e-9)


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_leaves_the_model_and_nothing_else(table, tmp_path, workers):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trainer = st.Trainer(network, strategy=st.RingAllReduce(workers={workers}), **options)
        tell = lambda entry: entry["epoch"] == 50 and print("training", flush=True)
        try:
            trainer.fit(rows, epochs=10**9, callbacks=[tell], verbose=False)
        except KeyboardInterrupt as error:
            assert not psutil.Process().children()
            print(len(error.model.history))
    """
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch), "SPARKTRAIN_SETTINGS": "snapshotInterval=1ms"}
    command = script(tmp_path, table, code)
    with subprocess.Popen(command, stdout=-1, text=True, env=env, start_new_session=True) as child:
        try:
            assert child.stdout.readline() == "training\n"
            os.killpg(child.pid, signal.SIGINT)  # as a terminal does
            epochs, _ = child.communicate(timeout=30)
        finally:
            child.kill()
    assert child.returncode == 0
    assert int(epochs) > 0
    assert not list(scratch.iterdir())


def test_the_index_the_order_and_the_chunks_of_a_table_do_not_count(table):
    shuffled = table.sample(frac=1, random_state=0).assign(unread=[object()] * len(table))
    chunked = pa.concat_tables([pa.table(table)[:40], pa.table(table)[40:]])
    assert bits(fit(shuffled).weights) == bits(fit(chunked).weights) == bits(fit(table).weights)


def test_what_needs_spark_is_refused(spark, table):
    for df, validation in [(table, on_spark(spark, table)), (on_spark(spark, table), table)]:
        with pytest.raises(st.ConfigurationError, match="must both be Spark DataFrames, or both"):
            fit(df, validation=validation)
    fitting = st.Trainer(mlp(), loss=nn.MSELoss(), optimizer=optim.SGD(), strategy=st.DistBelief())
    with pytest.raises(st.ConfigurationError, match="DistBelief"):
        fitting.fit(table)
