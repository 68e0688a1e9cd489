"""DistBelief's loop, its parameter server and its tasks, with no JVM."""

import itertools

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from sparktrain.strategies.distbelief.compression import compress_state
from tests.offline import (
    InlineScheduler,
    arrays,
    dist_belief_offline,
    dist_belief_snapshots,
    fit_offline,
)
from tests.problems import assert_close, bits, classes, mlp, spec_of
from tests.spies import Counts, Identity, Raises
from tests.strategies.local_sgd import averaged_replicas

TABLE = classes(240)


@pytest.mark.parametrize(
    ("inner", "outer", "weight"),
    [
        (optim.Adam(0.01), None, None),
        (optim.Adam(0.01), optim.Adagrad(0.05), "weight"),
        (optim.SGD(0.1, 0.9), optim.SGD(0.7, 0.9, nesterov=True), None),
        (optim.Adagrad(0.1), None, "weight"),
    ],
    ids=repr,
)
def test_several_local_steps_equal_averaged_pytorch_replicas(inner, outer, weight):
    """An epoch has rounds of 5, 5 and 2 steps."""
    spec = spec_of(optimizer=inner)
    options = {"workers": 3, "local_steps": 5, "batch_size": 20, "epochs": 2, "weight": weight}
    last = dist_belief_offline(spec, TABLE, outer_optimizer=outer, **options)
    assert_close(last.state.weights, averaged_replicas(spec, TABLE, outer=outer, **options), 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optim.LAMB(0.01), "clip_norm": 0.2},
        {"optimizer": optim.Adam(0.01, schedule=optim.StepLR(3, 0.5, unit="step"))},
        {"frozen": ["0"], "clip_value": 0.05, "micro_batch_size": 7},
    ],
    ids=str,
)
def test_one_local_step_is_the_rings_fit(options):
    spec = spec_of(mlp(Counts()), metrics=[metrics.Accuracy()], **options)
    common = {"workers": 3, "batch_size": 50, "epochs": 2, "validation": classes(30, seed=1)}
    ring = fit_offline(spec, TABLE, **common)
    last = dist_belief_offline(spec, TABLE, local_steps=1, **common)
    assert_close(arrays(last), arrays(ring), 1e-10)
    for ours, theirs in zip(last.progress.history, ring.progress.history, strict=True):
        for key in ("step", "rows", "loss", "accuracy", "val_loss", "val_accuracy"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-10)


def test_one_worker_with_local_steps_is_the_ring():
    spec = spec_of(mlp(Counts()))
    last = dist_belief_offline(spec, TABLE, local_steps=5, batch_size=20)
    assert_close(last.state.weights, fit_offline(spec, TABLE, batch_size=20).state.weights, 1e-10)


def test_bfloat16_changes_summed_gradients_only_by_rounding():
    options = {"workers": 2, "local_steps": 1, "batch_size": 60}
    exact, rounded = (
        dist_belief_offline(spec_of(nn.Linear(5, 3)), TABLE, compression=one, **options)
        for one in (None, "bfloat16")
    )
    assert bits(exact.state.weights) != bits(rounded.state.weights)
    assert_close(rounded.state.weights, exact.state.weights, 0.005)


def test_a_warm_start_trains_one_replica_on_whole_batches():
    schedule = FitSchedule(batch_size=20, until=triggers.MaxSteps(7))
    options = {"workers": 2, "schedule": schedule}
    warm = dist_belief_offline(spec_of(), TABLE, local_steps=4, warm_start_steps=7, **options)
    assert_close(warm.state.weights, fit_offline(spec_of(), TABLE, **options).state.weights, 1e-10)


def test_a_fit_goes_on_from_any_snapshot_with_the_same_bits():
    options = {"workers": 2, "local_steps": 5, "batch_size": 20, "epochs": 2}
    options |= {"outer_optimizer": optim.Adam(0.05), "compression": "bfloat16"}
    spec = spec_of(mlp(nn.Dropout(0.2)), metrics=[metrics.Accuracy()])
    *earlier, last = dist_belief_snapshots(spec, TABLE, **options)
    assert len(earlier) == 5
    for start in earlier:
        resumed = dist_belief_offline(spec, TABLE, start=start, **options)
        assert bits(arrays(resumed)) == bits(arrays(last))
        assert resumed.progress.history[-1]["accuracy"] == last.progress.history[-1]["accuracy"]


def test_the_weight_accumulator_does_the_adding(monkeypatch):
    """Made to add nothing but the totals, it leaves the weights where they were."""
    add = st.WeightAccumulator.addInPlace

    def add_only_the_totals(self, sums, terms):
        *others, totals = terms
        return add(self, sums, [*map(np.zeros_like, others), totals])

    monkeypatch.setattr(st.WeightAccumulator, "addInPlace", add_only_the_totals)
    last = dist_belief_offline(spec_of(), TABLE, workers=2, batch_size=60)
    assert last.progress.step == 4
    assert bits(last.state.weights) == bits(spec_of().first_snapshot().state.weights)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("staleness", [1, 2])
def test_staleness_is_bounded_in_whatever_order_rounds_end(staleness, newest_first):
    options = {"workers": 2, "local_steps": 3, "batch_size": 20, "epochs": 5}
    scheduler = InlineScheduler(newest_first=newest_first)
    spec = spec_of(mlp(Counts()))
    last = dist_belief_offline(spec, TABLE, staleness=staleness, scheduler=scheduler, **options)
    history = last.progress.history
    assert max(entry["staleness"] for entry in history) == staleness
    assert [entry["rows"] for entry in history] == [240] * 5
    assert (last.state.weights["2.rows"], last.state.weights["2.steps"]) == (1200, 60)
    assert all(later["loss"] < earlier["loss"] for earlier, later in itertools.pairwise(history))


def test_a_stale_rounds_change_is_divided_by_one_plus_its_staleness():
    """Far from its labels, the bias climbs by 0.3 in each of the four rounds."""
    spec = spec_of(nn.Linear(5, 1), loss=nn.L1Loss(), optimizer=optim.SGD(0.1))
    options = {"workers": 2, "local_steps": 3, "batch_size": 20, "staleness": 2}
    last = dist_belief_offline(spec, TABLE | {"label": np.full(240, 1e3)}, **options)
    climbed = last.state.weights["bias"] - spec.first_snapshot().state.weights["bias"]
    assert climbed.item() == pytest.approx(0.3 / 1 + 0.3 / 2 + 0.3 / 3 + 0.3 / 3)


def fit_losing(ranks):
    """The second round never hears from `ranks`. No replica is ever late by itself."""

    def loses(spec, rank):
        return spec.step == 4 and rank in ranks and len(scheduler.launched) == 2

    scheduler = InlineScheduler(loses=loses)
    policy = st.DropStragglers(max_fraction=0.25, warmup=100)
    options = {"workers": 4, "local_steps": 4, "batch_size": 20, "stragglers": policy}
    last = dist_belief_offline(spec_of(), TABLE, scheduler=scheduler, **options)
    return last, [spec.step for spec in scheduler.launched]


def test_a_round_goes_without_one_worker_but_is_redone_without_two():
    (whole, _), (dropped, steps), (redone, more_steps) = map(fit_losing, ([], [1], [1, 2]))
    assert (steps, more_steps) == ([0, 4, 8], [0, 4, 4, 8])
    (entry,) = dropped.progress.history
    assert 10 < entry["dropped_rows"] == 240 - entry["rows"] < 30
    assert bits(arrays(redone)) == bits(arrays(whole)) != bits(arrays(dropped))


def test_a_workers_error_ends_the_loop():
    with pytest.raises(st.WorkerError, match="the layer's own complaint") as caught:
        dist_belief_offline(spec_of(mlp(Raises(1, 3))), TABLE, workers=2, batch_size=20)
    assert caught.value.rank == 1


class Remembers(Identity):
    """Buffers of types that can't be summed as they are."""

    def __init__(self):
        self.mask = nn.Buffer([True, False, True])
        self.seen = nn.Buffer([False, True], aggregation="ONLY_FIRST_REPLICA")
        self.least = nn.Buffer(np.inf, aggregation="ONLY_FIRST_REPLICA")
        self.calls = nn.Buffer(np.uint8(200), aggregation="SUM")

    def forward(self, x):
        if self.training:
            self.seen.value[:] = True, False
            self.least.value[...] = 0.25
            self.calls.value -= np.uint8(1)
        return x


@pytest.mark.parametrize("options", [{"local_steps": 1}, {"local_steps": 3, "staleness": 1}])
def test_boolean_and_narrow_buffers_end_as_in_the_ring(options):
    spec, common = spec_of(mlp(Remembers())), {"workers": 2, "batch_size": 20}
    expected = {
        "2.mask": np.array([True, False, True]),
        "2.seen": np.array([True, False]),
        "2.least": np.array(0.25),
        "2.calls": np.array(200 - 24, np.uint8),
    }
    for last in (
        fit_offline(spec, TABLE, **common),
        dist_belief_offline(spec, TABLE, **common, **options),
    ):
        for name, value in expected.items():
            np.testing.assert_array_equal(last.state.weights[name], value, strict=True)


class Scribbles(Identity):
    def __init__(self):
        self.note = nn.Buffer(False)

    def forward(self, x):
        self.note.value |= self.training
        return x


@pytest.mark.parametrize("fit", [fit_offline, dist_belief_offline])
def test_only_a_lone_replica_may_change_a_buffer_that_has_no_aggregation(fit):
    spec = spec_of(mlp(Scribbles()))
    assert fit(spec, TABLE).state.weights["2.note"]
    with pytest.raises(st.ConfigurationError, match=r"'2.note' changed in a fit of 2 replicas"):
        fit(spec, TABLE, workers=2)


@pytest.mark.soak
def test_adagrads_sum_keeps_growing_under_bfloat16():
    """In the last rounds it grows by a thousandth, and bfloat16 shows no less than four."""
    spec = spec_of(nn.Linear(5, 3), optimizer=optim.Adagrad(1e-4), dtype="float32")
    options = {"workers": 2, "local_steps": 2, "batch_size": 10, "epochs": 40}
    exact, rounded = (
        dist_belief_offline(spec, classes(240), compression=compression, **options).state.optimizer
        for compression in (None, "bfloat16")
    )
    np.testing.assert_allclose(rounded["weight"]["sum"], exact["weight"]["sum"], rtol=0.02)


def test_compressed_state_that_falls_stays_positive():
    precise = np.random.default_rng(0).uniform(1, 2, 1000)
    rounded_start = compress_state(np.zeros(1000), precise, 1.0)[0].restore()
    after = rounded_start * np.logspace(-9, 1, 1000)
    remainder, kept = compress_state(rounded_start, after, 0.5)
    np.testing.assert_allclose(remainder.restore() + kept.restore() * precise, after / 2, rtol=0.02)


@pytest.mark.parametrize(("value", "aggregation"), [(True, "SUM"), (3, "MEAN")])
def test_a_buffer_whose_type_has_no_such_aggregation_is_refused(value, aggregation):
    layer = Identity()
    layer.note = nn.Buffer(value, aggregation=aggregation)
    with pytest.raises(st.ConfigurationError, match=f"'2.note' holds .* has no {aggregation}"):
        dist_belief_offline(spec_of(mlp(layer)), TABLE)


class Tempered(Identity):
    def __init__(self):
        self.temperature = nn.Parameter((), 1.0)

    def forward(self, x):
        self.x = x
        return x * self.temperature.value

    def backward(self, grad):
        self.temperature.grad[...] = np.vdot(grad, self.x)
        return grad * self.temperature.value


@pytest.mark.parametrize(
    "options", [{}, {"compression": "bfloat16", "outer_optimizer": optim.LAMB()}]
)
def test_a_parameter_with_no_axes(options):
    options = options | {"workers": 2, "local_steps": 6, "batch_size": 20}
    weights = dist_belief_offline(spec_of(mlp(Tempered())), TABLE, **options).state.weights
    assert weights["2.temperature"].shape == ()
    assert weights["2.temperature"] != 1
