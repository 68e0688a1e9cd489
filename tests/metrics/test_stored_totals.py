"""A fit that resumes within an epoch still measures all of that epoch's rows."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from sparktrain.storage.migrations import checkpoint_totals
from tests.offline import dist_belief_offline, fit_offline

# What a checkpoint of format 2 holds after three steps of `fitted`.
FORMAT_2 = Path(__file__).parents[1] / "fixtures/totals-v2.json"
X = np.sin(np.arange(200.0))
TABLE = {"features": X, "label": (X + np.cos(np.arange(200.0) * 7) > 0).astype(int)}
FITS = [fit_offline, functools.partial(dist_belief_offline, local_steps=1)]


def spec():
    chosen = [metrics.R2(), metrics.ROCAUC(bins=128), metrics.Accuracy()]
    return st.Trainer(
        nn.Linear(1, 1),
        loss=nn.MSELoss(),
        optimizer=optim.SGD(0.1),
        metrics=chosen,
        dtype="float64",
    ).spec


def fitted(fit, **options):
    schedule = FitSchedule(batch_size=40, until=triggers.MaxSteps(5))
    return fit(spec(), TABLE, schedule=schedule, **options)


@pytest.mark.parametrize("of_format_2", [False, True])
@pytest.mark.parametrize("fit", FITS)
def test_the_totals_of_a_snapshot_count(fit, of_format_2):
    start = fitted(fit_offline, limits={"most_steps": 3})
    if of_format_2:
        stored = np.array(json.loads(FORMAT_2.read_text()))
        start = replace(start, state=replace(start.state, totals=stored))
        start.progress.signature = replace(start.progress.signature, metric_sizes=[4, 256, 2])
        migrated = checkpoint_totals(start, spec().objective)
        start = replace(start, state=replace(start.state, totals=migrated))
    (wanted,) = fitted(fit_offline).progress.history
    (entry,) = fitted(fit, start=start, workers=2).progress.history
    assert [entry["r2"], entry["accuracy"]] == pytest.approx([wanted["r2"], wanted["accuracy"]])
    assert entry["roc_auc"] == pytest.approx(wanted["roc_auc"], abs=0.005 if of_format_2 else 1e-12)
