"""Optimizers, schedules and triggers of a user's own."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from tests.offline import dist_belief_offline, fit_offline
from tests.problems import assert_close, classes, spec_of, torch_fit

TABLE = classes(40)


class Momentum(optim.Optimizer):
    def slots(self):
        return {"velocity": 0.0}

    def update(self, weights, grad, state, step):
        state["velocity"] = 0.9 * state["velocity"] + grad  # assigned, and not changed in place
        weights -= step.lr * state["velocity"]


class Halving(optim.Schedule):
    def rate(self, base, position):
        return base / 2**position.step


class LossBelow(triggers.Trigger):
    def fires(self, position):
        return any(entry["loss"] < 1 for entry in position.history)


def one_local_step(*args, **options):
    return dist_belief_offline(*args, local_steps=1, **options)


@pytest.mark.parametrize("fit", [fit_offline, one_local_step])
def test_an_optimizer_equals_pytorchs(fit):
    spec = spec_of(optimizer=Momentum(0.1))
    expected = torch_fit(spec.first_snapshot().state.weights, TABLE, optim.SGD(0.1, 0.9), 5)
    assert_close(fit(spec, TABLE, workers=3, epochs=5).state.weights, expected, 1e-12)


def test_it_updates_a_sparse_table_and_can_be_the_outer_optimizer():
    table = {"features": np.arange(40) % 4, "label": TABLE["label"]}
    options = {"workers": 2, "batch_size": 10, "local_steps": 2, "epochs": 2}
    network = nn.Sequential(nn.Embedding(5, 3), nn.Flatten())
    ours, built_in = (
        dist_belief_offline(spec_of(network, optimizer=one), table, outer_optimizer=one, **options)
        for one in (Momentum(0.3), optim.SGD(0.3, 0.9))
    )
    assert_close(ours.state.weights, built_in.state.weights, 1e-12)


@pytest.mark.parametrize("fit", [fit_offline, dist_belief_offline])
def test_a_schedule_sets_the_rate_of_each_step(fit):
    ours, built_in = (
        fit(spec_of(optimizer=optim.SGD(0.5, schedule=schedule)), TABLE, workers=2, batch_size=10)
        for schedule in (Halving(), optim.ExponentialLR(0.5, unit="step"))
    )
    assert_close(ours.state.weights, built_in.state.weights, 1e-15)


@pytest.mark.parametrize("fit", [fit_offline, dist_belief_offline])
def test_a_trigger_stops_the_fit(fit):
    schedule = FitSchedule(batch_size=10, until=LossBelow() | triggers.MaxEpochs(50))
    *earlier, last = fit(spec_of(), TABLE, workers=2, schedule=schedule).progress.history
    assert last["loss"] < 1 <= min(entry["loss"] for entry in earlier)


class Rebinds(optim.Optimizer):
    def update(self, weights, grad, state, step):
        weights = weights - step.lr * grad


class Normalizes(optim.Optimizer):
    def update(self, weights, grad, state, step):
        weights -= step.lr * grad / np.linalg.norm(grad)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Rebinds, "left the weights as they were"), (Normalizes, "depend on the worker count")],
)
def test_mistakes_that_no_fit_would_show_are_refused(kind, message):
    with pytest.raises(st.ConfigurationError, match=message):
        spec_of(optimizer=kind(0.1))


def test_an_optimizer_without_an_update_is_refused():
    with pytest.raises(st.ConfigurationError, match="Optimizer must define update"):
        spec_of(optimizer=optim.Optimizer(0.1))
