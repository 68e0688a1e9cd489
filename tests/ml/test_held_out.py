"""An estimator that goes on from a model holds out only rows that no model has been trained on."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.ml import NetworkEstimator, NeuralRegressor
from sparktrain.tabular.members import FOLD, member_count


@pytest.fixture
def fits(monkeypatch):
    """For each fit, the pairs of a member and a row's label that it trains on and validates on."""
    found, real_fit = [], st.Trainer.fit

    def pairs(frame):
        return list(zip(frame.data["label"].to_pylist(), frame.data[FOLD].to_pylist(), strict=True))

    def fit(trainer, staged, **_):
        members = range(member_count(trainer.spec.network))
        train, held_out, *_ = *map(pairs, staged.frames), []
        scored = {(at, y) for y, fold in held_out for at in members if fold in (at, -1)}
        trained = {(at, y) for y, fold in train for at in members if at != fold}
        found.append(
            SimpleNamespace(trained=trained, scored=scored, held_out={y for y, _ in held_out})
        )
        return real_fit(trainer, staged, until=triggers.MaxSteps(1), verbose=False)

    monkeypatch.setattr(st.Trainer, "fit", fit)
    return found


def rows(stop, start=0, dtype=float):
    """A row's label is its number."""
    at = np.arange(start, stop)
    x, kinds = (2 * at * at).astype(dtype), [f"k{n % 3}" for n in at]
    return pd.DataFrame({"x": x, "kind": kinds, "label": at * 1.0, "marked": at % 10 == 0})


def assert_unseen(fits):
    trained = set()
    for one in fits:
        trained |= one.trained
        assert not one.scored & trained


def test_over_a_chain_with_other_seeds_fractions_and_types(fits, tmp_path):
    estimator = NeuralRegressor(featuresCols=["x", "kind"], members=1, validationFraction=0.2)
    estimator.fit(rows(400)).model.save(tmp_path / "first")
    model = st.load(tmp_path / "first")
    model = NeuralRegressor(initial=model, seed=1).fit(rows(400, dtype=np.int32))
    model = NeuralRegressor(initial=model, seed=2, validationFraction=0.4).fit(rows(600, 200))
    NeuralRegressor(initial=model, seed=3, validationFraction=0.4).fit(rows(600))
    assert_unseen(fits)
    first, second, third, fourth = (one.held_out for one in fits)
    assert len(second) == pytest.approx(60, abs=20) and second < first
    assert len(third - second) == pytest.approx(80, abs=25)
    assert fourth == second | third


@pytest.mark.slow
def test_each_member_keeps_its_fold(fits):
    model = NeuralRegressor(featuresCols=["x", "kind"], members=5).fit(rows(200))
    model = NeuralRegressor(initial=model, seed=1).fit(rows(300))
    NeuralRegressor(initial=model, validationFraction=0.2).fit(rows(300))
    assert_unseen(fits)
    assert [len(one.scored) for one in fits] == [200, 300, 300]


def test_marked_rows_score_only_if_they_are_new(fits):
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    model = NetworkEstimator(trainer, featuresCols=["x"]).fit(rows(200))
    going_on = NetworkEstimator(trainer, featuresCols=["x"], initial=model)
    going_on.setValidationIndicatorCol("marked").fit(rows(300))
    assert fits[1].held_out == set(range(200, 300, 10))
    with pytest.raises(st.ConfigurationError, match="nearly all that column 'marked' holds out"):
        going_on.fit(rows(200))


def test_a_large_table_is_known_by_a_sample(fits, monkeypatch):
    for module in ("seen", "split"):
        monkeypatch.setattr(f"sparktrain.ml.held_out.{module}.SAMPLED_ROWS", 300)
    model = NeuralRegressor(featuresCols=["x"], members=1).fit(rows(1500))
    for seed, stop in ((1, 2500), (2, 3000)):
        model = NeuralRegressor(initial=model, seed=seed).fit(rows(stop))
    assert_unseen(fits)
    assert [len(one.held_out) for one in fits] == pytest.approx([150, 250, 300], rel=0.25)
    assert len(model.model.fitted.parts["seen_rows"]["entries"]) < 11 * 600


def test_rows_that_repeat_by_nature_differ_by_their_labels(fits):
    model = NeuralRegressor(featuresCols=["kind"], members=1).fit(rows(200))
    NeuralRegressor(initial=model, seed=1).fit(rows(400))
    assert_unseen(fits)
    assert fits[0].held_out < fits[1].held_out


def test_a_model_with_no_record_may_have_seen_any_row(fits, caplog):
    model = NeuralRegressor(featuresCols=["x"], members=1).fit(rows(200)).model
    del model.fitted.parts["seen_rows"]
    later = NeuralRegressor(initial=model).fit(rows(300))
    assert (fits[1].held_out, "No rows are held out" in caplog.text) == (set(), True)
    with pytest.raises(st.ConfigurationError, match="Mark new rows with validationIndicatorCol"):
        NeuralRegressor(initial=later, validationFraction=0.2).fit(rows(300))


def test_noise_that_was_learned_by_heart_gets_no_good_score():
    values = np.random.default_rng(0).normal(size=(200, 9)).tolist()
    old, noise = (
        pd.DataFrame([(x[:8], x[8]) for x in some], columns=["features", "label"])
        for some in (values[:120], values)
    )
    network = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 1))
    trainer = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.Adam(0.01))
    estimator = NetworkEstimator(trainer, validationFraction=0.2, epochs=60)
    first = estimator.copy().setParams(validationFraction=0).fit(old)
    assert first.history[-1]["loss"] < 0.05
    second = estimator.setParams(initial=first, epochs=1, learningRate=0).fit(noise)
    assert second.history[0]["val_loss"] > 0.9
