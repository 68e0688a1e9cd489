"""N workers compute what one would, and the same rows give the same bits."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.nn.binding import first_values
from tests.problems import assert_close, bits, classes, mlp, scores, torch_fit
from tests.runtime.fits import arrow_table, frame, trainer
from tests.spies import Counts

TABLE, HELD_OUT = classes(90), classes(101, seed=1)


@pytest.fixture(scope="module")
def full_batch_models(spark, strategy):
    train, validation = frame(spark, TABLE), frame(spark, HELD_OUT)
    return [
        trainer(strategy=strategy(workers=workers), dtype="float64").fit(
            train,
            weight="weight",
            epochs=10,
            batch_size=90,
            validation=validation,
            validate=triggers.EveryEpoch(10),
            verbose=False,
        )
        for workers in (1, 2, 3, 4)
    ]


def test_one_to_four_workers_give_the_same_weights(full_batch_models):
    first, *others = full_batch_models
    assert first.history[-1]["loss"] < 0.95 * first.history[0]["loss"]
    for model in others:
        assert_close(model.weights, first.weights, 1e-10)


def test_one_to_four_workers_give_pytorchs_weights(full_batch_models):
    start = first_values(mlp(), 0, np.dtype("float64"))
    expected = torch_fit(start, TABLE, optim.Adam(0.01), 10, weighted=True)
    for model in full_batch_models:
        assert_close(model.weights, expected, 1e-10)


def test_validation_scores_are_global(full_batch_models):
    for model in full_batch_models:
        outputs = model.predict(HELD_OUT["features"])
        expected = scores(outputs, HELD_OUT["label"], HELD_OUT["weight"])
        assert_close({name: model.history[-1][f"val_{name}"] for name in expected}, expected, 1e-12)


def mini_batch_fit(df, steps_per_round=None, workers=2):
    """Six steps, with dropout, Adam and a short last batch: all that a fit must reproduce."""
    fitting = trainer(
        mlp(nn.Dropout(0.2)), workers=workers, steps_per_round=steps_per_round, seed=7
    )
    model = fitting.fit(df, epochs=2, batch_size=33, verbose=False)
    history = [(entry["step"], entry["rows"], entry["loss"]) for entry in model.history]
    return bits(model.weights), history, [entry["accuracy"] for entry in model.history]


@pytest.fixture(scope="module")
def reference(spark):
    return mini_batch_fit(frame(spark, TABLE))


def test_rounds_change_no_bit(spark, reference):
    assert mini_batch_fit(frame(spark, TABLE), 4) == reference
    rows = arrow_table(TABLE)
    assert mini_batch_fit(rows, 1, workers=1) == mini_batch_fit(rows, workers=1)


def test_order_and_partitioning_change_no_bit(spark, reference):
    by_label = frame(spark, TABLE).repartitionByRange(3, "label").sortWithinPartitions("weight")
    assert mini_batch_fit(by_label) == reference


def test_a_fit_without_the_driver_link_gives_the_same_bits(spark, configured, reference):
    with configured(driverLink=False):
        assert mini_batch_fit(frame(spark, TABLE), steps_per_round=4) == reference


def test_two_replicas_match_one(spark, strategy):
    def fit(df, chosen):
        fitting = trainer(strategy=chosen, dtype="float64")
        return fitting.fit(df, weight="weight", batch_size=31, verbose=False)

    one = fit(arrow_table(TABLE), st.RingAllReduce(workers=1))
    two = fit(frame(spark, TABLE), strategy(workers=2, replicas=2))
    assert_close(two.weights, one.weights, 1e-10)


def test_dist_belief_with_one_local_step_is_the_rings_fit(spark):
    ring, dist_belief = (
        trainer(
            mlp(Counts(), nn.Dropout(0.2)), strategy=strategy, dtype="float64", clip_norm=0.3
        ).fit(frame(spark, TABLE), weight="weight", epochs=2, batch_size=33, verbose=False)
        for strategy in (st.RingAllReduce(workers=3), st.DistBelief(workers=3, local_steps=1))
    )
    assert ring.weights["2.rows"] == 180
    assert_close(dist_belief.weights, ring.weights, 1e-10)
    for ours, theirs in zip(dist_belief.history, ring.history, strict=True):
        assert ours.keys() == theirs.keys()
        for key in ("epoch", "step", "rows", "loss", "accuracy"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-10)
