"""An estimator that goes on from a model holds out only rows that no model has been trained on."""

from types import SimpleNamespace

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NetworkEstimator, NeuralRegressor
from sparktrain.tabular.members import FOLD


@pytest.fixture
def fits(monkeypatch):
    """For each fit, the pairs of a member and a row's label that it trains on and validates on.

    Nothing is trained, since only the split is of interest.
    """
    found = []

    def pairs(frame, members):
        rows = [] if frame is None else frame.select(*{"label", FOLD} & {*frame.columns}).collect()
        return [(x.label, x[FOLD] if FOLD in x and 0 <= x[FOLD] < members else None) for x in rows]

    def fit(trainer, df, *, features, label, validation, **_):
        spec, members = trainer._spec, getattr(trainer._spec.network, "_count", 1)
        train, held_out, everyone = pairs(df, members), pairs(validation, members), range(members)
        found.append(
            SimpleNamespace(
                trained={(at, y) for y, fold in train for at in everyone if at != fold},
                scored={(at, y) for y, fold in held_out for at in everyone if fold in (at, None)},
                held_out={y for y, _ in held_out},
            )
        )
        columns = st.trainer.rows_to_stage(trainer, df, features=features, label=label).columns
        columns = type(columns)(columns.encoding.for_scoring(), label)
        parts = {"network": spec.network, "loss": spec.loss, "metrics": []}
        weights = spec.first_snapshot().final_weights
        return st.Model(parts, weights, spec.dtype, columns, st.History([]))

    monkeypatch.setattr(st.Trainer, "fit", fit)
    return found


def rows(spark, stop, start=0, x="double(2 * id * id)"):
    """A row's label is its number."""
    return spark.range(start, stop, 1, 1).selectExpr(
        f"{x} AS x", "concat('k', id % 3) AS kind", "double(id) AS label", "id % 10 = 0 AS marked"
    )


def assert_unseen(fits):
    trained = set()
    for one in fits:
        trained |= one.trained
        assert not one.scored & trained


@pytest.mark.slow
def test_over_a_chain_with_other_seeds_fractions_and_types(spark, fits, tmp_path):
    estimator = NeuralRegressor(featuresCols=["x", "kind"], members=1, validationFraction=0.2)
    estimator.fit(rows(spark, 400)).model.save(tmp_path / "first")
    model = st.load(tmp_path / "first")
    model = NeuralRegressor(initial=model, seed=1).fit(rows(spark, 400, x="int(2 * id * id)"))
    model = NeuralRegressor(initial=model, seed=2, validationFraction=0.4).fit(
        rows(spark, 600, 200)
    )
    NeuralRegressor(initial=model, seed=3, validationFraction=0.4).fit(rows(spark, 600))
    assert_unseen(fits)
    first, second, third, fourth = (one.held_out for one in fits)
    assert len(second) == pytest.approx(60, abs=20) and second < first
    assert len(third - second) == pytest.approx(80, abs=25)
    assert fourth == second | third


@pytest.mark.slow
def test_each_member_keeps_its_fold(spark, fits):
    model = NeuralRegressor(featuresCols=["x", "kind"], members=5).fit(rows(spark, 200))
    model = NeuralRegressor(initial=model, seed=1).fit(rows(spark, 300))
    NeuralRegressor(initial=model, validationFraction=0.2).fit(rows(spark, 300))
    assert_unseen(fits)
    assert [len(one.scored) for one in fits] == [200, 300, 300]


def test_marked_rows_score_only_if_they_are_new(spark, fits):
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    model = NetworkEstimator(trainer, featuresCols=["x"]).fit(rows(spark, 200))
    going_on = NetworkEstimator(trainer, featuresCols=["x"], initial=model)
    going_on.setValidationIndicatorCol("marked").fit(rows(spark, 300))
    assert fits[1].held_out == set(range(200, 300, 10))
    with pytest.raises(st.ConfigurationError, match="nearly all that column 'marked' holds out"):
        going_on.fit(rows(spark, 200))


@pytest.mark.slow
def test_a_large_table_is_known_by_a_sample(spark, fits, monkeypatch):
    monkeypatch.setattr("sparktrain.ml.held_out._SAMPLED_ROWS", 300)
    model = NeuralRegressor(featuresCols=["x"], members=1).fit(rows(spark, 1500))
    for seed, stop in ((1, 2500), (2, 3000)):
        model = NeuralRegressor(initial=model, seed=seed).fit(rows(spark, stop))
    assert_unseen(fits)
    assert [len(one.held_out) for one in fits] == pytest.approx([150, 250, 300], rel=0.25)
    assert len(model.model.fitted.parts["seen_rows"]["entries"]) < 11 * 600


@pytest.mark.slow
def test_rows_that_repeat_by_nature_differ_by_their_labels(spark, fits):
    model = NeuralRegressor(featuresCols=["kind"], members=1).fit(rows(spark, 200))
    NeuralRegressor(initial=model, seed=1).fit(rows(spark, 400))
    assert_unseen(fits)
    assert fits[0].held_out < fits[1].held_out


@pytest.mark.slow
def test_a_model_with_no_record_may_have_seen_any_row(spark, fits, caplog):
    model = NeuralRegressor(featuresCols=["x"], members=1).fit(rows(spark, 200)).model
    del model.fitted.parts["seen_rows"]
    later = NeuralRegressor(initial=model).fit(rows(spark, 300))
    assert (fits[1].held_out, "No rows are held out" in caplog.text) == (set(), True)
    with pytest.raises(st.ConfigurationError, match="Mark new rows with validationIndicatorCol"):
        NeuralRegressor(initial=later, validationFraction=0.2).fit(rows(spark, 300))


@pytest.mark.slow
def test_noise_that_was_learned_by_heart_gets_no_good_score(spark):
    values = np.random.default_rng(0).normal(size=(200, 9)).tolist()
    old, noise = (
        spark.createDataFrame([(x[:8], x[8]) for x in some], "features array<double>, label double")
        for some in (values[:120], values)
    )
    network = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 1))
    trainer = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.Adam(0.01))
    estimator = NetworkEstimator(trainer, validationFraction=0.2, epochs=60)
    first = estimator.copy().setParams(validationFraction=0).fit(old)
    assert first.history[-1]["loss"] < 0.05
    second = estimator.setParams(initial=first, epochs=1, learningRate=0).fit(noise)
    assert second.history[0]["val_loss"] > 0.9
