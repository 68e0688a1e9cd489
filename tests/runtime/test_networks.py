"""Real networks under both strategies, through snapshots and in a saved model."""

import os
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml.feature import HashingTF

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from tests.problems import assert_close, bits
from tests.runtime.fits import trainer
from tests.spies import Identity


def everything():
    image = nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 2, 3, padding="same"),
        nn.BatchNorm2d(2),
        nn.GELU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )
    inputs = nn.Branches({"user": nn.Embedding(50, 4), "image": image})
    head = nn.Sequential(nn.Residual(nn.Linear(12, 12)), nn.LayerNorm(12), nn.Linear(12, 1))
    return nn.Sequential(inputs=inputs, head=head)


@pytest.fixture(scope="module")
def df(spark):
    image = "transform(sequence(1, 16), at -> sin(id * at)) as image"
    return spark.range(80, numPartitions=2).selectExpr("id % 20 as user", image, "id % 2 as label")


def fit(df, strategy, **options):
    schedule = optim.CosineAnnealingLR(10, unit="step")
    fitting = st.Trainer(
        everything(),
        loss=nn.BCEWithLogitsLoss(pos_weight=[2]),
        optimizer={
            "inputs.user": optim.Adagrad(0.3),
            "inputs.image": optim.LAMB(0.01, eps=1e-3),
            "head": optim.RMSprop(0.01, eps=1e-3, schedule=schedule),
        },
        metrics=[metrics.ROCAUC(), metrics.F1()],
        strategy=strategy,
        dtype="float64",
        clip_norm=1,
    )
    features = {"user": "user", "image": "image"}
    return fitting.fit(
        df, features=features, batch_size=40, validation=df, verbose=False, **options
    )


@pytest.mark.slow
def test_a_fit_that_changes_strategy_at_a_checkpoint_is_the_same_fit(df, tmp_path):
    ring, until = st.RingAllReduce(workers=2), triggers.EarlyStopping()
    whole = fit(df, ring, epochs=3, until=until)
    fit(df, ring, epochs=1, until=until, checkpoint=tmp_path / "run")
    exact = st.DistBelief(workers=2, local_steps=1)
    mixed = fit(df, exact, epochs=3, until=until, checkpoint=tmp_path / "run")
    assert_close(mixed.weights, whole.weights, 1e-10)
    assert mixed.history[-1]["val_roc_auc"] == pytest.approx(whole.history[-1]["val_roc_auc"])

    whole.save(tmp_path / "model")
    assert sorted(os.listdir(tmp_path / "model")) == ["model.json", "weights.safetensors"]
    loaded, x = st.load(tmp_path / "model"), {"user": [1, 2], "image": np.ones((2, 16))}
    assert bits({"y": loaded.predict(x)}) == bits({"y": whole.predict(x)})
    best = min(entry["val_loss"] for entry in whole.history)
    assert loaded.evaluate(df)["loss"] == pytest.approx(best)


@pytest.mark.slow
def test_local_steps_learn_and_restore_the_best(df):
    model = fit(
        df, st.DistBelief(workers=2), epochs=4, until=triggers.EarlyStopping("val_loss", mode="max")
    )
    losses = [entry["val_loss"] for entry in model.history]
    assert losses[-1] < losses[0]
    assert model.evaluate(df)["loss"] == pytest.approx(max(losses))


class LogsMemory(Identity):
    def __init__(self, folder):
        self.folder = str(folder)

    def forward(self, x):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        with open(f"{self.folder}/{os.getpid()}", "a") as log:
            print(pages * os.sysconf("SC_PAGE_SIZE"), file=log)
        return x


@pytest.mark.slow
def test_wide_vectors_stay_sparse(spark, tmp_path):
    words = "transform(sequence(0, 9), at -> string(if(at = 0, id % 2, hash(id, at)))) as words"
    df = spark.range(20_000, numPartitions=2).selectExpr(words, "id % 2 as label")
    df = HashingTF(numFeatures=100_000, inputCol="words", outputCol="features").transform(df)
    network = nn.Sequential(nn.Linear(100_000, 2), LogsMemory(tmp_path))
    model = trainer(network, optimizer=optim.Adam(0.05)).fit(df, verbose=False)
    assert model.evaluate(df)["accuracy"] > 0.99
    for log in tmp_path.iterdir():
        assert max(map(int, log.read_text().split())) < 1e9  # dense, a shard would take 4 GB
