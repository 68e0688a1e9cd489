"""When a fit validates, and which weights it keeps as the best, under both strategies."""

import functools

import numpy as np
import pytest

from sparktrain import nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from sparktrain.state.progress import UNRECORDED
from tests.offline import dist_belief_offline, fit_offline
from tests.problems import spec_of

TRAIN = {"features": np.ones((4, 1)), "label": np.ones(4)}


@pytest.fixture(params=[fit_offline, functools.partial(dist_belief_offline, local_steps=1)])
def fit(request):
    """One weight climbs to 1 - 0.9**epoch. The validation rows want it to be `target`."""

    def climb(until, target=0.3, start=None, **schedule):
        line = nn.Linear(1, 1, bias=False)
        line.weight = nn.Parameter((1, 1), 0.0)
        spec = spec_of(line, loss=nn.MSELoss(), optimizer=optim.SGD(0.05))
        schedule = FitSchedule(batch_size=4, until=until, **schedule)
        notice = None
        if start:
            start, notice = schedule.resumed(start)
        validation = {"features": np.ones((1, 1)), "label": np.array([target])}
        options = {"workers": 2, "schedule": schedule, "validation": validation, "start": start}
        return request.param(spec, TRAIN, **options), notice

    return climb


def epoch_of(weights):
    return round(np.log(1 - weights["weight"].item()) / np.log(0.9), 6)


def test_a_fit_that_its_training_loss_ends_is_validated(fit):
    last, _ = fit(triggers.MinLoss(0.7), validate=triggers.EveryEpoch(5))
    *earlier, final = last.progress.history
    assert (final["epoch"], final["loss"]) == (3, pytest.approx(0.9**4))
    assert final["val_loss"] == pytest.approx((1 - 0.9**3 - 0.3) ** 2)
    assert not any("val_loss" in entry for entry in earlier)


def test_that_last_validation_can_be_the_best(fit):
    until = triggers.MinLoss(0.7) | triggers.EarlyStopping()
    last, _ = fit(until, validate=triggers.EveryEpoch(2))
    assert epoch_of(last.final_weights) == 3


def test_early_stopping_added_on_resuming_keeps_the_best_since_then(fit):
    first, _ = fit(triggers.MaxEpochs(6))
    last, notice = fit(triggers.EarlyStopping(patience=2), start=first)
    assert "looks only at step 6 and later" in notice
    assert (last.progress.epoch, epoch_of(last.final_weights)) == (8, 6)


def test_it_needs_no_notice_if_the_newest_weights_were_the_best(fit):
    first, _ = fit(triggers.MaxEpochs(2))
    last, notice = fit(triggers.EarlyStopping(patience=2), start=first)
    assert (notice, last.progress.epoch, epoch_of(last.final_weights)) == (None, 5, 3)


def test_the_same_rule_goes_on_with_its_best_weights(fit):
    first, _ = fit(triggers.EarlyStopping(patience=1))
    last, notice = fit(triggers.EarlyStopping(patience=4), start=first)
    assert (notice, last.progress.epoch, epoch_of(last.final_weights)) == (None, 7, 3)


def test_best_weights_of_format_version_1_are_taken_on_trust(fit):
    first, _ = fit(triggers.EarlyStopping(patience=1))
    first.progress.best_entry = UNRECORDED
    last, notice = fit(triggers.EarlyStopping(patience=4), start=first)
    assert (notice, epoch_of(last.final_weights)) == (None, 3)


def test_the_best_by_another_rule_is_not_kept(fit):
    first, _ = fit(triggers.EarlyStopping("loss") | triggers.MaxEpochs(5))
    last, notice = fit(triggers.EarlyStopping("val_loss", patience=1), start=first)
    assert notice
    assert epoch_of(last.final_weights) == 5


def test_best_weights_do_not_outlast_a_fit_that_kept_none(fit):
    first, _ = fit(triggers.EarlyStopping() | triggers.MaxEpochs(2))
    second, _ = fit(triggers.MaxEpochs(6), start=first)
    assert epoch_of(second.final_weights) == 6
    last, notice = fit(triggers.EarlyStopping(patience=1), start=second)
    assert notice
    assert epoch_of(last.final_weights) == 6
