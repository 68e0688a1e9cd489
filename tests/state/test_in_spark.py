"""Large states, short rounds and scoring, on Spark. The oldest Spark runs the slow ones too."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyspark import SparkFiles

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.problems import assert_close, bits
from tests.spies import Poisons
from tests.state.fits import (
    COLUMNS,
    count_loads,
    frame,
    hide_store,
    leftovers,
    network,
    rows,
    trainer,
)


def scratch_of(spark):
    return Path(spark.conf.get("spark.local.dir"))


def kept_folders(spark):
    return list(scratch_of(spark).rglob("sparktrain-kept-*"))


def warehouse(spark):
    return list(
        Path(spark.conf.get("spark.sql.warehouse.dir").removeprefix("file:")).glob("spark*")
    )


@pytest.mark.slow
def test_short_rounds_sort_each_shard_and_scan_its_labels_once(spark, store, tmp_path, monkeypatch):
    """L7."""
    noted, options = count_loads(monkeypatch, tmp_path), {"epochs": 1, **COLUMNS}
    in_rounds = trainer(workers=2, steps_per_round=3)
    model = in_rounds.fit(frame(spark), validation=frame(spark, rows(40)), **options)
    assert (noted("sorted"), len(noted("scanned")), kept_folders(spark)) == (["0", "1"], 2, [])
    calm = trainer().fit(rows(), validation=rows(40), **options)
    assert_close(model.weights, calm.weights, 1e-10)
    assert model.history[0]["val_loss"] == pytest.approx(calm.history[0]["val_loss"])


def test_a_shard_on_disk_is_kept_too_and_one_that_is_gone_is_loaded_again(tmp_path, monkeypatch):
    def remove_kept(entry):
        for path in (tmp_path / "scratch").rglob("rows-*") if entry["epoch"] == 2 else ():
            removed.append(path.unlink())

    monkeypatch.setenv("SPARKTRAIN_SETTINGS", "memory=1m")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    table, removed = rows(9000), []
    options = COLUMNS | {"epochs": 4, "batch_size": 3000, "callbacks": [remove_kept]}
    model = trainer(steps_per_round=2).fit(table, **options)
    assert len(removed) == 1
    assert bits(model.weights) == bits(trainer().fit(table, **options).weights)


@pytest.mark.slow
def test_a_fit_that_the_driver_ends_between_rounds_leaves_no_shard(spark, monkeypatch):
    def stop(entry):
        raise InterruptedError(len(kept_folders(spark)))

    monkeypatch.setattr("sparktrain.runtime.base.Platform.shares_disk", False)
    monkeypatch.setattr("sparktrain.runtime.base.Platform.can_link", False)
    with pytest.raises(InterruptedError, match="1"):
        trainer(steps_per_round=8).fit(frame(spark), epochs=2, callbacks=[stop], **COLUMNS)
    assert kept_folders(spark) == []


@pytest.mark.oldest
@pytest.mark.slow
def test_ranks_with_no_link_and_no_mount_let_spark_write_their_state(
    spark, configured, large, tmp_path, monkeypatch
):
    hide_store(monkeypatch)
    shared, share = [], SparkRuntime.share
    monkeypatch.setattr(SparkRuntime, "result_limit", lambda self: (0, "the test"))
    monkeypatch.setattr(SparkRuntime, "share", lambda *x: (shared.append(x[1]), share(*x))[1])
    monkeypatch.setattr("sparktrain.runtime.base.Platform.is_local", False)
    options = COLUMNS | {"validation": frame(spark, rows(64, seed=1))}
    options |= {"until": triggers.EarlyStopping(patience=9), "validate": triggers.EverySteps(3)}
    with configured(driverLink="false"):
        trainer(workers=2).fit(frame(spark), epochs=2, checkpoint=tmp_path, **options)
        # The ranks have kept all that they wrote.
        assert [name.rpartition("-")[2] for name in shared] == ["frozen.safetensors"]
        model = trainer(workers=3).fit(frame(spark), epochs=3, checkpoint=tmp_path, **options)
        with pytest.raises(st.DivergenceError) as caught:
            trainer(network(Poisons(0, 3)), workers=2).fit(frame(spark), **COLUMNS)
    assert (leftovers(tmp_path), warehouse(spark), kept_folders(spark)) == (set(), [], [])
    calm = trainer().fit(rows(), epochs=3, **options | {"validation": rows(64, seed=1)})
    assert_close(model.weights, calm.weights, 1e-10)
    calm = trainer(network(Poisons(0, 3))).fit(rows(), until=triggers.MaxSteps(2), **COLUMNS)
    assert_close(caught.value.model.weights, calm.weights, 1e-10)


@pytest.mark.slow
def test_a_written_checkpoint_resumes_under_dist_belief(spark, large, tmp_path):
    options = COLUMNS | {"checkpoint": tmp_path, "batch_size": 128}
    trainer(workers=2).fit(frame(spark), **options)
    strategy = st.DistBelief(workers=2, local_steps=1)
    model = trainer(strategy=strategy).fit(frame(spark), epochs=2, **options)
    calm = trainer().fit(rows(), epochs=2, **COLUMNS | {"batch_size": 128})
    assert (model.history.events[0]["step"], leftovers(tmp_path)) == (2, set())
    assert_close(model.weights, calm.weights, 1e-10)


@pytest.mark.slow
@pytest.mark.oldest
def test_repeated_scoring_adds_no_copy_and_workers_map_the_one_there_is(spark, tmp_path):
    """L2, with a model of 64 MB."""

    def megabytes():
        return sum(x.stat().st_size for x in scratch_of(spark).rglob("*") if x.is_file()) // 10**6

    table = rows(ids=10**6)
    trainer(network(ids=10**6), optimizer=optim.SGD(0.1)).fit(table, **COLUMNS).save(tmp_path)
    df, before, model = frame(spark, table), megabytes(), st.load(tmp_path)
    scored = [st.load(tmp_path).transform(df) for _ in range(5)]
    predicted = [row.prediction for row in scored[-1].collect()]
    assert model.evaluate(df) == pytest.approx(model.evaluate(table))
    assert np.allclose(predicted, model.predict(table))
    assert megabytes() - before in (63, 64, 65)
    largest = max(Path(SparkFiles.getRootDirectory()).iterdir(), key=lambda x: x.stat().st_size)
    largest.unlink()
    with pytest.raises(Exception, match="weights have not reached this executor"):
        model.transform(df).collect()


@pytest.mark.parametrize("kind", ["ours", "torch's", "edited"])
def test_a_torch_table_is_written_resumed_and_scored(large, tmp_path, kind):
    torch = pytest.importorskip("torch")

    def fit(**options):
        torch.manual_seed(0)
        table = torch.nn.Embedding(6000, 8, sparse=True, max_norm=2.0 if kind == "edited" else None)
        module = torch.nn.Sequential(table, torch.nn.Linear(8, 1))
        theirs = st.TorchOptimizer(lambda module: torch.optim.Adagrad(module.parameters(), 0.1))
        optimizer = theirs if kind == "torch's" else optim.Adagrad(0.1)
        fitting = st.Trainer(module, loss=nn.MSELoss(), optimizer=optimizer)
        return fitting.fit(
            rows(), features={"input": "user"}, batch_size=64, verbose=False, **options
        )

    fit(epochs=2, checkpoint=tmp_path)
    model = fit(epochs=3, checkpoint=tmp_path)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("sparktrain.strategies.ring.strategy.LARGE_BYTES", 2**40)
        calm = fit(epochs=3)
    unseen = pa.table({"user": np.arange(200)})
    assert np.array_equal(model.predict(unseen), calm.predict(unseen))
    assert bits(model.weights) == bits(calm.weights)  # though predicting rescales rows
    assert torch.equal(model.to_torch()[0].weight, calm.to_torch()[0].weight)
