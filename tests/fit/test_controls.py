"""Clipping, freezing, micro-batches, buffers and triggers, on ranks without Spark."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from sparktrain.data.columns import Batch
from sparktrain.fit.schedule import FitSchedule
from tests.offline import arrays, fit_offline, step_on
from tests.problems import assert_close, bits, classes, mlp, torch_mlp
from tests.ranks import run_ranks

TABLE = classes(40)


def spec(network=None, **options):
    defaults = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.SGD(0.5), "dtype": "float64"}
    return st.Trainer(network or mlp(), **defaults | options).spec


@pytest.mark.parametrize(
    "options",
    [
        {"clip_value": 0.02},
        {"clip_norm": 0.1},
        {"clip_value": 0.05, "clip_norm": 0.1},
        {"frozen": ["0"]},
        {"micro_batch_size": 3},
        {"optimizer": {"0": optim.SGD(0.1), "2": optim.SGD(0.5)}},
    ],
    ids=str,
)
def test_three_ranks_equal_pytorch(options):
    torch = pytest.importorskip("torch")
    ours = spec(**options)
    theirs = torch_mlp(ours.first_snapshot().final_weights)
    theirs[0].requires_grad_("frozen" not in options)
    first = {"params": theirs[0].parameters(), "lr": 0.1 if "optimizer" in options else 0.5}
    optimizer = torch.optim.SGD([first, {"params": theirs[2].parameters()}], 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        outputs = theirs(torch.tensor(TABLE["features"]))
        torch.nn.functional.cross_entropy(outputs, torch.tensor(TABLE["label"])).backward()
        torch.nn.utils.clip_grad_value_(theirs.parameters(), options.get("clip_value", 1e9))
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), options.get("clip_norm", 1e9))
        optimizer.step()
    expected = {name: value.numpy() for name, value in theirs.state_dict().items()}
    assert_close(fit_offline(ours, TABLE, workers=3, epochs=4).final_weights, expected, 1e-10)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"0": optim.SGD()}, "No optimizer covers '2.weight'"),
        ({"0": optim.SGD(), "0.bias": optim.SGD(), "2": optim.SGD()}, "both cover '0.bias'"),
        ({"head": optim.SGD()}, "names 'head', which holds no parameter"),
    ],
)
def test_optimizers_must_cover_each_parameter_once(optimizer, message):
    with pytest.raises(st.ConfigurationError, match=message):
        spec(optimizer=optimizer)


@pytest.mark.parametrize("sizes", [(8, 8), (8, 8, 1, 0)], ids=str)
def test_batch_norm_has_the_same_finite_statistics_on_all_ranks(sizes):
    normalizing = spec(nn.BatchNorm1d(2, momentum=1), loss=nn.MSELoss())

    def work(group):
        x = np.resize([[1.0, 1.0], [-1.0, -1.0]], (sizes[group.rank], 2)) + (5, -5)[group.rank % 2]
        cache = step_on(group, normalizing, Batch(x, x), 1.0)
        return cache.buffers.views[0] | {"weights": cache.parameters.weights.copy()}

    first, *others = run_ranks(len(sizes), work)
    assert all(bits(other) == bits(first) for other in others)
    assert np.isfinite(first["weights"]).all()
    np.testing.assert_allclose(first["running_mean"], 0, atol=1e-12)
    np.testing.assert_allclose(first["running_var"], 1 + 16 / 7 / sum(sizes))


def test_shards_that_disagree_on_validation_loss_stop_at_one_step():
    """The weight climbs from 0 to 1. It passes one shard's best value first, then the mean's."""
    line = nn.Linear(1, 1, bias=False)
    line.weight = nn.Parameter((1, 1), 0.0)
    climbing = spec(line, loss=nn.MSELoss(), optimizer=optim.SGD(0.05))
    train = {"features": np.ones((4, 1)), "label": np.ones(4)}
    labels = np.array([0.0, 0.9])
    validation, ends = {"features": np.ones((2, 1)), "label": labels}, []
    workers = 2  # each has one of the validation rows
    schedule = FitSchedule(
        batch_size=4, until=triggers.EarlyStopping(patience=2) | triggers.MaxEpochs(50)
    )
    last = fit_offline(
        climbing,
        train,
        workers=workers,
        validation=validation,
        schedule=schedule,
        on_snapshot=lambda timed: ends.extend(times.steps for times in timed.times),
    )
    assert ends == [8] * workers
    assert last.state.best["weight"].item() == pytest.approx(1 - 0.9**6)


@pytest.mark.parametrize(
    ("until", "steps"),
    [
        (triggers.MaxSteps(7), 7),
        (triggers.MaxSteps(7) & triggers.EveryEpoch(), 8),
        (triggers.MaxEpochs(2) | triggers.EverySteps(5), 5),
        (triggers.MaxTime(0), 1),
        (triggers.MinLoss(100), 4),
        (triggers.MaxScore(0, monitor="accuracy") & triggers.MaxEpochs(3), 12),
    ],
    ids=repr,
)
def test_triggers(until, steps):
    schedule = FitSchedule(batch_size=10, until=until)
    last = fit_offline(spec(metrics=[metrics.Accuracy()]), TABLE, workers=2, schedule=schedule)
    assert last.progress.step == steps


def test_early_stopping_and_a_plateau_go_on_from_a_snapshot():
    plateau = optim.ReduceLROnPlateau(factor=0.5, patience=0)
    overshooting = spec(optimizer=optim.SGD(3, schedule=plateau))
    schedule = FitSchedule(batch_size=10, until=triggers.EarlyStopping(patience=4, min_delta=0.05))
    options = {"workers": 2, "schedule": schedule, "validation": classes(30, seed=1)}
    whole = fit_offline(overshooting, TABLE, **options)
    half = fit_offline(
        overshooting, TABLE, limits={"most_steps": whole.progress.step - 6}, **options
    )
    resumed = fit_offline(overshooting, TABLE, start=half, **options)
    assert bits(arrays(resumed)) == bits(arrays(whole))
