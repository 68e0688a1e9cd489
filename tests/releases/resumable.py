"""Fits whose checkpoints are stored in each format version, in public names alone.

    python -m tests.releases.resumable FOLDER

writes those of the sparktrain that is imported, and what each fit is to end with.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.ml import NetworkEstimator, NeuralClassifier
from tests.releases import programs

STORED_EPOCHS, ALL_EPOCHS = 2, 3


def built_in(df, path, epochs):
    kinds = st.Vocabulary.fit(df, "weight")
    inputs = nn.Branches({"x": nn.Linear(3, 2), "kind": nn.Embedding(len(kinds), 2)})
    network = nn.Sequential(inputs, nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 2))
    optimizer = optim.Adam(0.05, schedule=optim.StepLR(1, 0.5))
    strategy = st.RingAllReduce(workers=1)
    trainer = programs.trainer(network, optimizer=optimizer, frozen=["0.x"], strategy=strategy)
    return trainer.fit(
        df.selectExpr("*", "if(label = 1, 'yes', 'no') AS answer"),
        features={"x": "features", "kind": kinds},
        label="answer",
        epochs=epochs,
        until=triggers.EarlyStopping(patience=9),
        validation=df.selectExpr("*", "if(is_second, 'yes', 'no') AS answer"),
        checkpoint=st.Checkpoint(path, keep=1),
        verbose=False,
    )


def of_torch(df, path, epochs, bend="Tanh"):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 2), getattr(torch.nn, bend)(), torch.nn.Linear(2, 2)
    module = torch.nn.Sequential(*layers)
    for at, parameter in enumerate(module.parameters()):  # the same bits on every platform
        parameter.data = (torch.arange(parameter.numel()) - at).reshape(parameter.shape) / 8
    strategy = st.RingAllReduce(workers=1)
    loss = torch.nn.CrossEntropyLoss()
    trainer = programs.trainer(module, loss=loss, frozen=["0"], strategy=strategy)
    checkpoint = st.Checkpoint(path, keep=1, frozen=False)
    return trainer.fit(df, epochs=epochs, checkpoint=checkpoint, verbose=False)


def table(df, path, epochs):
    columns = "features[0] AS x", "string(weight) AS kind", "label"
    estimator = NeuralClassifier(featuresCols=["x", "kind"], hiddenLayers=[3], members=2)
    estimator.setParams(epochs=epochs, checkpoint=str(path), numWorkers=1)
    return estimator.fit(df.selectExpr(*columns)).model


def network_estimator(df, path, epochs):
    estimator = NetworkEstimator(programs.trainer(), validationFraction=0.2, numWorkers=1)
    return estimator.setParams(epochs=epochs, checkpoint=str(path)).fit(df).model


FITS = {one.__name__: one for one in (built_in, of_torch, table, network_estimator)}


def rows(spark):
    return programs.rows(spark).selectExpr("*", "weight = 2 AS is_second")


def record(spark, folder):
    weights = {}
    for name, fit in FITS.items():
        fit(rows(spark), folder / name, STORED_EPOCHS)
        for older in sorted((folder / name).glob("step-*"))[:-1]:
            shutil.rmtree(older)
        with tempfile.TemporaryDirectory() as scratch:
            model = fit(rows(spark), shutil.copytree(folder / name, f"{scratch}/run"), ALL_EPOCHS)
        weights[name] = {key: np.round(x, 7).tolist() for key, x in model.weights.items()}
    (folder / "weights.json").write_text(json.dumps(weights))


if __name__ == "__main__":
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[2]").config("spark.sql.shuffle.partitions", "2")
    record(builder.getOrCreate(), Path(sys.argv[1]).absolute())
