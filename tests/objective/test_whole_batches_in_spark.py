"""A loss of the whole batch keeps its meaning on any strategy and any partitions."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score

import sparktrain as st
from sparktrain import metrics, optim
from tests.oracle import RATE, STEPS, theirs
from tests.strategies.test_membership import firewall  # noqa: F401

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(2)
X, FLAGS = RNG.normal(size=(2000, 2)), RNG.integers(0, 2, 2000)


def test_a_fit_that_falls_back_to_dist_belief_keeps_its_objective(spark, firewall):  # noqa: F811
    df = spark.createDataFrame(list(zip(X.tolist(), FLAGS.tolist(), strict=True)), ["x", "label"])
    module, chosen = torch.nn.Linear(2, 1).double(), [metrics.ROCAUC(), metrics.R2()]
    options = {"optimizer": optim.SGD(RATE), "metrics": chosen, "dtype": "float64"}
    trainer = st.Trainer(module, loss=lambda out, y: (out[:, 0] - y).std() + out.max(), **options)
    with pytest.warns(UserWarning, match="can't see each other's rows"):
        model = trainer.fit(
            df, features="x", epochs=STEPS, batch_size=2000, validation=df, verbose=False
        )
    assert "Going on by DistBelief" in model.history.events[-1]["message"]

    x, y = torch.tensor(X), torch.tensor(FLAGS)
    trained, _ = theirs(module, lambda net: (net(x)[:, 0] - y).std() + net(x).max())
    np.testing.assert_allclose(model.weights["weight"], trained.weight.detach(), 0, 1e-10)
    out = trained(x).detach()
    wanted = {
        "loss": ((out[:, 0] - y).std() + out.max()).item(),
        "roc_auc": roc_auc_score(FLAGS, out),
        "r2": r2_score(FLAGS, out),
    }
    assert {name: model.history[-1][f"val_{name}"] for name in wanted} == pytest.approx(wanted)
    assert model.evaluate(df.repartition(3)) == pytest.approx(wanted)
