"""Metrics at any scale and offset, with padding, and on more rows than a summary keeps."""

import itertools

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.objective.totals import Totals, metric_totals
from tests.offline import dist_belief_offline, fit_offline, model_offline

sk = pytest.importorskip("sklearn.metrics")
RNG = np.random.default_rng(0)
FLAGS, WEIGHTS = RNG.integers(0, 2, 900), RNG.uniform(0, 2, 900)
SIGNAL = FLAGS + RNG.normal(size=900)
CURVES = [(metrics.ROCAUC(), sk.roc_auc_score), (metrics.PRAUC(), sk.average_precision_score)]


def summed(metric, outputs, labels, weights=None, *, workers=3, batch_size=256):
    """As a fit does: each worker adds up its batches, and sends the sum as an array."""
    weights, total = np.ones(len(labels)) if weights is None else weights, Totals()
    for shard in np.array_split(np.arange(len(labels)), workers):
        own = Totals()
        for rows in np.split(shard, range(batch_size, len(shard), batch_size)):
            part = metric_totals(metric.totals(outputs[rows], labels[rows], weights[rows]))
            own += Totals(np.zeros(2), [part])
        total += Totals.from_array(own.to_array())
    return total


def measured(metric, *rows, **options):
    return metric.result(summed(metric, *rows, **options).metrics[0])


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 500), (1e-9, -9), (1e-200, 0), (1e200, 0), (1e-3, 1e9)]
)
@pytest.mark.parametrize(("metric", "oracle"), CURVES)
def test_a_curve_depends_only_on_the_order_of_the_scores(metric, oracle, scale, offset):
    scores = scale * SIGNAL + offset
    wanted = oracle(FLAGS, scores, sample_weight=WEIGHTS)
    assert measured(metric, scores[:, None], FLAGS, WEIGHTS) == pytest.approx(wanted, abs=1e-12)


def test_classes_that_win_by_far_keep_their_order():
    classes = RNG.integers(0, 3, 900)
    logits = 1e4 * (RNG.normal(size=(900, 3)) + np.eye(3)[classes])
    margins = [logits[:, at] - np.delete(logits, at, 1).max(axis=1) for at in range(3)]
    wanted = np.mean([sk.roc_auc_score(classes == at, x) for at, x in enumerate(margins)])
    assert measured(metrics.ROCAUC(), logits, classes) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("order", ["shuffled", "by label", "by score"])
@pytest.mark.parametrize("kind", ["a narrow band among wide scores", "rare positives", "ties"])
def test_many_scores_take_bounded_room_and_lose_little(kind, order):
    rng, rows = np.random.default_rng(1), 120_000
    flags = rng.random(rows) < (0.001 if kind == "rare positives" else 0.3)
    scores = rng.normal(size=rows) + flags * (4 if kind == "rare positives" else 1)
    crowd = rng.random(rows) < 0.6
    if kind != "rare positives":
        scores[crowd] = 0.5 if kind == "ties" else 0.5 + 1e-9 * scores[crowd]
    at = np.argsort({"shuffled": 0 * scores, "by label": flags, "by score": scores}[order])
    totals = summed(metrics.ROCAUC(), scores[at, None], flags[at].astype(int), batch_size=4096)
    assert totals.to_array().nbytes < 400_000
    for metric, oracle in CURVES:
        assert metric.result(totals.metrics[0]) == pytest.approx(oracle(flags, scores), abs=1e-4)


@pytest.mark.parametrize("metric", [metrics.ROCAUC(), metrics.NDCG(2), metrics.HitRatio(1)])
def test_a_score_that_is_no_number_earns_nothing(metric):
    outputs = np.array([[0, 1], [np.nan, np.nan], [1, 0]])
    assert np.isnan(measured(metric, outputs, np.array([1, 1, 0])))


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e9), (1e-4, -1e6), (1e-12, 0), (1e90, 1e99)])
@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        (metrics.R2(), sk.r2_score),
        (metrics.MAE(), sk.mean_absolute_error),
        (metrics.RMSE(), sk.root_mean_squared_error),
    ],
)
def test_labels_may_lie_far_from_zero(metric, oracle, scale, offset):
    labels = np.sort(scale * SIGNAL + offset)
    outputs = labels + scale * RNG.normal(size=900) / 2
    wanted = oracle(labels, outputs, sample_weight=WEIGHTS)
    assert measured(metric, outputs[:, None], labels, WEIGHTS) == pytest.approx(wanted, 1e-9, 0)


@pytest.mark.parametrize(("error", "wanted"), [(0, 1), (1, 0)])
def test_r2_of_a_constant_label(error, wanted):
    labels = np.where(FLAGS, 0.1, 7)  # those that differ have no weight
    assert measured(metrics.R2(), labels[:, None] + error, labels, WEIGHTS * FLAGS) == wanted


@pytest.mark.parametrize("padding", [-1, -100])
def test_padded_candidates_take_no_place_whatever_their_scores(padding):
    relevance, scores = RNG.integers(0, 3, (60, 7)), RNG.integers(0, 4, (60, 7)) * 1.0
    lengths = RNG.choice([0, 2, 4, 7], 60)
    padded = np.where(np.arange(7) < lengths[:, None], relevance, padding)
    lists = [(x[:n], y[:n]) for x, y, n in zip(relevance, scores, lengths, strict=True) if n]
    wanted = np.mean([sk.ndcg_score([x], [y], k=3) for x, y in lists])
    assert measured(metrics.NDCG(3), scores, padded) == pytest.approx(wanted)

    def hits(relevance, scores):  # in every order that the ties allow
        cut = np.sort(scores)[-2]
        ahead, tied = relevance[scores > cut], relevance[scores == cut]
        chosen = itertools.combinations(tied, 2 - len(ahead))
        return np.mean([any([*ahead, *some]) for some in chosen])

    wanted = np.mean([hits(*one) for one in lists])
    assert measured(metrics.HitRatio(2), scores, padded) == pytest.approx(wanted)


class Flipped(metrics.Metric):
    """A user's metric that builds on ours."""

    inner = metrics.ROCAUC()

    def totals(self, outputs, labels, weights):
        return self.inner.totals(-outputs, labels, weights)

    def result(self, totals):
        return self.inner.result(totals)


@pytest.mark.parametrize("fit", [fit_offline, dist_belief_offline])
def test_a_fit_measures_narrow_scores_on_any_number_of_workers(fit):
    chosen = [metrics.ROCAUC(), metrics.R2(), Flipped()]
    options = {"optimizer": optim.SGD(0.0), "metrics": chosen, "dtype": "float64"}
    spec = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), **options).spec
    table = {"features": 1e3 + SIGNAL / 1e3, "label": FLAGS}
    snapshot = fit(spec, table, validation=table, workers=3)
    weights, (entry,) = snapshot.final_weights, snapshot.progress.history
    outputs = weights["weight"].item() * table["features"] + weights["bias"].item()
    area = sk.roc_auc_score(FLAGS, outputs)
    wanted = {"roc_auc": area, "r2": sk.r2_score(FLAGS, outputs), "flipped": 1 - area}
    for name, value in wanted.items():
        assert [entry[name], entry[f"val_{name}"]] == pytest.approx([value] * 2, 1e-9)


def test_evaluate_does_not_round_the_labels_of_a_float32_model():
    class InOneDtype(nn.MSELoss):
        def __call__(self, outputs, labels):
            assert labels.dtype == outputs.dtype
            return super().__call__(outputs, labels)

    network = nn.Linear(1, 1, bias=False)
    chosen = [metrics.R2(), metrics.MAE()]
    spec = st.Trainer(network, loss=InOneDtype(), optimizer=optim.SGD(0.0), metrics=chosen).spec
    labels = 1e8 + 10 * SIGNAL
    outputs = np.float32(labels + 4 * np.cos(np.arange(900))).astype(float)
    model = model_offline(spec, {"features": outputs, "label": labels})
    model.weights["weight"] = np.ones((1, 1), np.float32)
    scores = model.evaluate({"features": outputs, "label": labels})
    assert scores["r2"] == pytest.approx(sk.r2_score(labels, outputs))
    assert scores["mae"] == pytest.approx(sk.mean_absolute_error(labels, outputs))
