"""`Trainer.stage` reads the rows once, for fits that give what they would give alone."""

import dataclasses
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.runtime.staging.store import SplitTask
from tests.problems import assert_close, bits, classes, mlp
from tests.runtime.fits import Recorder, frame, trainer

TABLE = classes(60)
ROWS = pa.table(TABLE | {"features": list(TABLE["features"])})


def fit(df, rate=0.01, workers=1, batch_size=16, **options):
    fitting = trainer(optimizer=optim.Adam(rate), workers=workers, dtype="float64")
    return fitting.fit(df, batch_size=batch_size, epochs=2, verbose=False, **options)


def stage(df, **options):
    return trainer(dtype="float64").stage(df, **options)


@pytest.fixture
def reads(monkeypatch):
    """The part of each local read so far: 0 for training, and 1 for validation."""
    parts, run = [], SplitTask.run

    def noted(split, task, part, keep):
        parts.append(part)
        return run(split, task, part, keep)

    monkeypatch.setattr(SplitTask, "run", noted)
    return parts


def test_spark_computes_each_frame_once_for_fits_side_by_side(spark, store, tmp_path):
    def noted(batches):
        Path(tmp_path, uuid.uuid4().hex).touch()
        yield from batches

    df = frame(spark, TABLE).coalesce(1)
    df = df.mapInArrow(noted, df.schema)
    settings = [(0.01, 2, 16), (0.1, 1, 7), (0.1, 1, 7)]
    with stage(df, weight="weight", validation=df.limit(20)) as rows, ThreadPoolExecutor(3) as pool:
        assert len(os.listdir(tmp_path)) == 2
        models = list(pool.map(lambda own: fit(rows, *own), settings))
    assert len(os.listdir(tmp_path)) == 2
    for model, (rate, _, batch_size) in zip(models, settings, strict=True):
        alone = fit(ROWS, rate, 1, batch_size, weight="weight", validation=ROWS[:20])
        assert_close(model.weights, alone.weights, 1e-9)
        assert model.history[-1]["val_loss"] == pytest.approx(alone.history[-1]["val_loss"])


def test_a_table_is_read_once_and_its_copy_ends_with_the_block(reads, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with stage(ROWS, validation=ROWS[:20]) as rows:
        first = fit(rows)
        second = fit(rows, 0.1, batch_size=7, initial=first)
        assert reads == [0, 1]
    assert not list(tmp_path.iterdir())
    assert bits(second.weights) == bits(fit(ROWS, 0.1, batch_size=7, initial=fit(ROWS)).weights)
    with pytest.raises(st.ConfigurationError, match="removed at the end of their `with` block"):
        fit(rows)


def test_a_copy_that_was_removed_is_made_again(reads, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with stage(ROWS) as rows:
        for path in tmp_path.glob("*/*"):
            path.unlink()
        models = [fit(rows), fit(rows)]
    assert reads == [0, 0]
    assert [len(model.history.events) for model in models] == [1, 0]
    assert bits(models[0].weights) == bits(models[1].weights)


def test_new_classes_are_found_with_no_read_of_their_own(reads):
    def fit_labels(labels, **options):
        table = pa.table({"features": np.arange(4.0), "label": labels})
        return trainer(nn.Linear(1, len(set(labels))), workers=1).fit(table, **options)

    model = fit_labels(["b", "c", "a", "a"], initial=fit_labels(["b", "c", "b", "b"]))
    assert (model.classes, reads) == (["b", "c", "a"], [0, 0])


def test_collate_and_model_parts_come_with_the_rows():
    def doubled(batch):
        return batch["features"] * 2

    recorder = Recorder()
    with stage(ROWS, collate=lambda batch: batch["features"]) as rows:
        noted = dataclasses.replace(rows, model_parts={"note": 1})
        plain, other = fit(noted, callbacks=[recorder]), fit(rows, collate=doubled)
    assert recorder.ended[0].fitted.parts["note"] == 1
    assert bits(other.weights) == bits(fit(ROWS, collate=doubled).weights) != bits(plain.weights)


@pytest.mark.parametrize(
    ("of_trainer", "of_fit", "message"),
    [
        ({"seed": 1}, {}, "staged with seed=0 .* this trainer has seed=1"),
        ({"dtype": "float32"}, {}, "dtype='float64', but .* dtype='float32'"),
        ({}, {"features": "features"}, "features= can't be chosen"),
        ({}, {"label": None}, "label= can't be chosen"),
        ({}, {"weight": "weight"}, "weight= can't be chosen"),
        ({}, {"validation": ROWS}, "validation= can't be chosen"),
        ({}, {"collate": len}, "collate= can't be chosen"),
    ],
)
def test_a_fit_that_does_not_suit_the_rows_is_refused(of_trainer, of_fit, message):
    with stage(ROWS) as rows, pytest.raises(st.ConfigurationError, match=message):
        trainer(mlp(), **{"dtype": "float64"} | of_trainer).fit(rows, **of_fit)


def test_named_inputs_must_be_staged_in_the_order_of_initial():
    network = nn.Branches({"x": nn.Linear(5, 3), "w": nn.Linear(1, 3)}, join="sum")
    fitting, features = trainer(network, workers=1), {"x": "features", "w": ["weight"]}
    model, backward = fitting.fit(ROWS, features=features), dict(reversed(features.items()))
    with (
        fitting.stage(ROWS, features=backward) as rows,
        pytest.raises(st.ConfigurationError, match=r"in the order \['x', 'w'\]"),
    ):
        fitting.fit(rows, initial=model)
