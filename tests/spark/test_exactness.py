"""N workers compute what one would, and the same rows give the same bits."""

import numpy as np
import pytest

from sparktrain import nn, optim
from sparktrain.nn.module import first_values
from tests.problems import assert_close, bits, classes, mlp, scores, torch_fit
from tests.spark.fits import frame, trainer

TABLE, HELD_OUT = classes(90), classes(101, seed=1)


@pytest.fixture(scope="module")
def full_batch_models(spark):
    train, validation = frame(spark, TABLE), frame(spark, HELD_OUT)
    return [
        trainer(workers=workers, dtype="float64").fit(
            train, weight="weight", epochs=20, batch_size=90, validation=validation, verbose=False
        )
        for workers in (1, 2, 3, 4)
    ]


def test_one_to_four_workers_give_the_same_weights(full_batch_models):
    first, *others = full_batch_models
    assert first.history[-1]["loss"] < 0.8 * first.history[0]["loss"]
    for model in others:
        assert_close(model.weights, first.weights, 1e-10)


def test_one_to_four_workers_give_pytorchs_weights(full_batch_models):
    start = first_values(mlp(), 0, np.dtype("float64"))
    expected = torch_fit(start, TABLE, optim.Adam(0.01), 20, weighted=True)
    for model in full_batch_models:
        assert_close(model.weights, expected, 1e-10)


def test_validation_scores_are_global(full_batch_models):
    for model in full_batch_models:
        outputs = model.predict(HELD_OUT["features"])
        expected = scores(outputs, HELD_OUT["label"], HELD_OUT["weight"])
        assert_close({name: model.history[-1][f"val_{name}"] for name in expected}, expected, 1e-12)


def mini_batch_fit(df, steps_per_round=None):
    """Six steps, with dropout, Adam and a short last batch: all that a fit must reproduce."""
    fitting = trainer(mlp(nn.Dropout(0.2)), steps_per_round=steps_per_round, seed=7)
    model = fitting.fit(df, epochs=2, batch_size=33, verbose=False)
    history = [(entry["step"], entry["rows"], entry["loss"]) for entry in model.history]
    return bits(model.weights), history, [entry["accuracy"] for entry in model.history]


@pytest.fixture(scope="module")
def reference(spark):
    return mini_batch_fit(frame(spark, TABLE))


@pytest.mark.parametrize("steps_per_round", [1, 4])
def test_rounds_change_no_bit(spark, reference, steps_per_round):
    assert mini_batch_fit(frame(spark, TABLE), steps_per_round) == reference


def test_order_and_partitioning_change_no_bit(spark, reference):
    by_label = frame(spark, TABLE).repartitionByRange(3, "label").sortWithinPartitions("weight")
    assert mini_batch_fit(by_label) == reference


def test_a_fit_without_the_driver_link_gives_the_same_bits(spark, configured, reference):
    with configured(driverLink=False):
        assert mini_batch_fit(frame(spark, TABLE), steps_per_round=4) == reference
