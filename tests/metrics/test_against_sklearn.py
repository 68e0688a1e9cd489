"""Each metric, summed over batches with row weights, against scikit-learn."""

from functools import partial

import numpy as np
import pytest

from sparktrain import metrics

sk = pytest.importorskip("sklearn.metrics")
rng = np.random.default_rng(0)
WEIGHTS, CLASSES, FLAGS = (
    rng.uniform(0, 2, 3000),
    rng.integers(0, 4, 3000),
    rng.integers(0, 2, 3000),
)
LOGITS = rng.normal(size=(3000, 5)) + np.eye(5)[CLASSES]  # the last class is never the label
LOGIT, NUMBERS = rng.normal(size=(3000, 1)) + FLAGS[:, None], rng.normal(100, 1, (3000, 2))
GUESSES, RELEVANCE = NUMBERS + rng.normal(size=(3000, 2)), rng.integers(0, 3, (3000, 5))
SHARES = np.exp(LOGITS[:, :4]) / np.exp(LOGITS[:, :4]).sum(axis=1, keepdims=True)

# The metric, outputs and labels; scikit-learn's function and its two arguments; the tolerance.
CASES = [
    (metrics.Accuracy(), LOGITS, CLASSES, sk.accuracy_score, CLASSES, LOGITS.argmax(1), 1e-12),
    (metrics.MAE(), GUESSES, NUMBERS, sk.mean_absolute_error, NUMBERS, GUESSES, 1e-12),
    (metrics.RMSE(), GUESSES, NUMBERS, sk.root_mean_squared_error, NUMBERS, GUESSES, 1e-12),
    (metrics.R2(), GUESSES, NUMBERS, sk.r2_score, NUMBERS, GUESSES, 1e-9),
    (metrics.ROCAUC(), LOGIT, FLAGS, sk.roc_auc_score, FLAGS, LOGIT, 1e-12),
    (metrics.ROCAUC(), LOGIT * [-1, 1], FLAGS, sk.roc_auc_score, FLAGS, LOGIT, 1e-12),
    (metrics.ROCAUC(), LOGIT.round(), FLAGS, sk.roc_auc_score, FLAGS, LOGIT.round(), 1e-12),
    (metrics.ROCAUC(), LOGITS[:, :4], CLASSES, sk.roc_auc_score, np.eye(4)[CLASSES], SHARES, 1e-12),
    (metrics.PRAUC(), LOGIT, FLAGS, sk.average_precision_score, FLAGS, LOGIT, 1e-12),
    (
        metrics.PRAUC(),
        LOGIT.round(),
        FLAGS,
        sk.average_precision_score,
        FLAGS,
        LOGIT.round(),
        1e-12,
    ),
    (
        metrics.NDCG(3),
        LOGITS,
        CLASSES,
        partial(sk.ndcg_score, k=3),
        np.eye(5)[CLASSES],
        LOGITS,
        1e-12,
    ),
    (
        metrics.NDCG(3),
        LOGITS.round(),
        RELEVANCE,
        partial(sk.ndcg_score, k=3),
        RELEVANCE,
        LOGITS.round(),
        1e-12,
    ),
]
for kind in (metrics.TopKAccuracy, metrics.HitRatio):
    top_two = partial(sk.top_k_accuracy_score, k=2, labels=range(5))
    CASES.append((kind(2), LOGITS, CLASSES, top_two, CLASSES, LOGITS, 1e-12))
for kind in (metrics.Precision, metrics.Recall, metrics.F1):
    score = partial(getattr(sk, f"{kind.__name__.lower()}_score"), zero_division=0)
    CASES.append((kind(), LOGIT, FLAGS, score, FLAGS, LOGIT > 0, 1e-12))
    for average in (None, "micro", "weighted"):
        averaged = partial(score, average=average or "macro")
        CASES.append(
            (kind(average=average), LOGITS, CLASSES, averaged, CLASSES, LOGITS.argmax(1), 1e-12)
        )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_metric(case):
    metric, outputs, labels, oracle, actual, predicted, tolerance = case
    metric.check(labels, outputs.shape[1:])
    parts = np.split(np.arange(3000), [1, 700])
    totals = sum(np.ravel(metric.totals(outputs[at], labels[at], WEIGHTS[at])) for at in parts)
    expected = oracle(actual, predicted, sample_weight=WEIGHTS)
    assert metric.result(totals) == pytest.approx(expected, abs=tolerance)


def test_outputs_that_are_all_equal_earn_only_chance():
    metric = metrics.HitRatio(2)
    assert metric.result(
        metric.totals(np.zeros((3, 5)), np.arange(3), np.ones(3))
    ) == pytest.approx(0.4)
