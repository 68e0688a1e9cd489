"""The pinball, Poisson and Tweedie losses, with row weights, against PyTorch and scikit-learn."""

from functools import partial

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn
from tests import oracle

torch = pytest.importorskip("torch")
sk = pytest.importorskip("sklearn.metrics")

rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(40, 3)), rng.uniform(0, 2, 40)
COUNTS, COSTS = rng.poisson(1.5, 40).astype(float), rng.gamma(2, 1, 40)
LEVELS = [0.1, 0.5, 0.8]


def pinball(outputs, labels):
    errors, levels = labels - outputs, torch.tensor(LEVELS, dtype=torch.float64)
    return torch.maximum(levels * errors, (levels - 1) * errors)


def deviance(power, outputs, y):
    mean = outputs.exp()
    if power == 1:
        return 2 * (torch.xlogy(y, y) - y * outputs - y + mean)
    if power == 2:
        return 2 * ((mean / y).log() + y / mean - 1)
    a, b = 1 - power, 2 - power
    return 2 * (y**b / (a * b) - y * mean**a / a + mean**b / b)


def poisson(**options):
    return nn.PoissonNLLLoss(**options), torch.nn.PoissonNLLLoss(reduction="none", **options)


# Our loss, its elements in torch, the labels and the number of outputs.
CASES = {
    "pinball": (nn.PinballLoss(LEVELS), pinball, COSTS, 3),
    "poisson": (*poisson(), COUNTS, 1),
    "poisson in full": (*poisson(full=True), COUNTS, 1),
    "poisson of means": (*poisson(log_input=False), COUNTS, 1),
    "tweedie 1": (nn.TweedieLoss(1), partial(deviance, 1), COUNTS, 1),
    "tweedie 1.3": (nn.TweedieLoss(1.3), partial(deviance, 1.3), COUNTS * COSTS, 1),
    "tweedie 2": (nn.TweedieLoss(2), partial(deviance, 2), COSTS, 1),
}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_steps_are_pytorchs(case, workers):
    loss, in_torch, labels, outputs = CASES[case]
    torch.manual_seed(0)
    module = torch.nn.Linear(3, outputs).double()
    module.bias.data += 3 * (case == "poisson of means")  # which must be above 0
    table = {"x": X, "label": labels, "w": WEIGHTS}
    x, y, w = oracle.tensors(table).values()
    wanted, losses = oracle.theirs(
        module, lambda m: w @ in_torch(m(x), y[:, None]).mean(1) / w.sum()
    )

    snapshot = oracle.ours(st.TorchModule(module), loss, table, weight="w", workers=workers)
    np.testing.assert_allclose(oracle.history_of(snapshot), losses, 1e-10)
    oracle.assert_same_weights(snapshot, wanted)


def mean_of(loss, metric, outputs, labels):
    metric.check(labels, outputs.shape[1:])
    totals = sum(
        np.ravel(metric.totals(outputs[at], labels[at], WEIGHTS[at]))
        for at in (slice(7), slice(7, None))
    )
    return np.average(loss(outputs, labels)[0], weights=WEIGHTS), metric.result(totals)


@pytest.mark.parametrize("power", [1, 1.01, 1.5, 2])
def test_deviances_are_scikit_learns(power):
    labels, outputs = COSTS * (COUNTS + (power == 2)), X[:, :1]
    wanted = sk.mean_tweedie_deviance(labels, np.exp(X[:, 0]), sample_weight=WEIGHTS, power=power)
    kind = metrics.PoissonDeviance if power == 1 else partial(metrics.TweedieDeviance, power)
    found = mean_of(nn.TweedieLoss(power), kind(), outputs, labels)
    of_means = mean_of(nn.MSELoss(), kind(log_input=False), np.exp(outputs), labels)[1]
    np.testing.assert_allclose([*found, of_means], wanted, 1e-10)


def test_pinball_is_scikit_learns_and_coverage_counts_both_ends():
    each = [
        sk.mean_pinball_loss(COSTS, own, sample_weight=WEIGHTS, alpha=level)
        for level, own in zip(LEVELS, X.T, strict=True)
    ]
    found = mean_of(nn.PinballLoss(LEVELS), metrics.Pinball(LEVELS), X, COSTS)
    np.testing.assert_allclose(found, np.mean(each), 1e-12)
    intervals, labels = np.array([[1.0, 2.0]] * 4), np.array([0, 1, 2, 3])
    assert metrics.Coverage().totals(intervals, labels, np.array([1, 2, 4, 8])) == (6, 15)


@pytest.mark.parametrize("loss", [nn.PoissonNLLLoss(), nn.TweedieLoss(1.5), nn.TweedieLoss(2)])
def test_wild_outputs_are_pushed_back_and_nothing_overflows(loss):
    losses, gradient = loss(np.array([[-1e4], [1e4]], np.float32), np.ones(2, np.float32))
    assert np.isfinite([losses, np.square(gradient[:, 0])]).all()
    assert gradient[0, 0] < 0 < gradient[1, 0]


def test_what_a_loss_cannot_take_is_refused():
    for user, label in ((nn.PoissonNLLLoss(), -1), (metrics.TweedieDeviance(2), 0)):
        with pytest.raises(st.DataError, match=f"the label {label} is out of range"):
            user.check(np.array([1.0, label]), (1,))
    with pytest.raises(st.DataError, match="1 labels and 2 outputs"):
        nn.PinballLoss(LEVELS).check(COSTS, (2,))
    for levels in ([], [0, 0.5], [0.9, 0.1], [0.5, 0.5], [10, 90]):
        with pytest.raises(st.ConfigurationError, match="quantiles must"):
            nn.PinballLoss(levels)
