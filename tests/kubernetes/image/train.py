"""The user's program: `train.py SCENARIO...` fits once for each, and prints what happens.

A fit crawls until /signals has a file of its scenario's name, so that a test has time to strike.
"""

import json
import os
import sys
import time

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain import nn, optim

VOLUME = "file:///mnt/runs"


def say(scenario, **facts):
    os.write(2, f"\n@{scenario} {json.dumps(facts)}\n".encode())


def await_signal(name, seconds):
    deadline = time.monotonic() + seconds
    while not os.path.exists(f"/signals/{name}") and time.monotonic() < deadline:
        time.sleep(0.05)


class Crawls(nn.Module):
    def __init__(self, scenario):
        self.scenario = scenario

    def forward(self, x):
        return x

    def backward(self, grad):
        step, rank = self.replica_context.stream[2:4]
        if self.scenario:
            say(self.scenario, rank=int(rank))
            await_signal(self.scenario, 0.05 * step)  # minutes in all, yet an early first epoch
        return grad


class Tells(st.Callback):
    def __init__(self, scenario):
        self.scenario = scenario

    def on_start(self, settings):
        say(self.scenario, workers=settings["workers"])

    def on_epoch(self, entry):
        say(self.scenario, epoch=entry["epoch"])

    def on_notice(self, message):
        say(self.scenario, notice=message)


def rows():
    features = np.random.default_rng(0).normal(size=(200, 4))
    return pa.table({"features": list(features), "label": np.sin(features).sum(axis=1)})


def fit(data, scenario=None, strategy=None, **options):
    network = nn.Sequential(
        nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), Crawls(scenario), nn.Linear(16, 1)
    )
    trainer = st.Trainer(
        network, loss=nn.MSELoss(), optimizer=optim.Adam(0.01), strategy=strategy, dtype="float64"
    )
    return trainer.fit(data, epochs=20, batch_size=40, verbose=False, **options)


def play(spark, scenario):
    strategy, options = st.RingAllReduce(workers=4), {"callbacks": [Tells(scenario)]}
    match scenario:
        case "growth":  # more than one executor has slots for
            strategy = st.RingAllReduce(workers=5)
        case "resume":
            strategy = st.RingAllReduce(workers=2)
            options["checkpoint"] = f"{VOLUME}/checkpoint"
        case "no-scheme":
            options["checkpoint"] = "checkpoint"
    spark.conf.set("spark.sparktrain.maxRestarts", "0" if scenario == "memory" else "3")
    model = fit(spark.createDataFrame(rows()).coalesce(2), scenario, strategy, **options)
    if scenario == "resume":
        model.save(f"{VOLUME}/model")
    return model


def main():
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.getOrCreate()
    say("start", settings=dict(spark.sparkContext.getConf().getAll()))
    for scenario in sys.argv[1:]:
        try:
            model = play(spark, scenario)
        except st.SparkTrainError as error:
            say(scenario, outcome={"error": f"{type(error).__name__}: {error}"})
        else:
            weights = {name: array.tolist() for name, array in model.weights.items()}
            say(scenario, outcome={"weights": weights, "events": model.history.events})
    await_signal("stop", 600)
    spark.stop()


if __name__ == "__main__":
    main()
