"""What a round costs, in Spark jobs: `python -m benchmarks.rounds`."""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from sklearn.datasets import load_digits

import sparktrain as st
from benchmarks import harness
from benchmarks.harness import Figures
from sparktrain import nn, optim, triggers


class Clock(st.Callback):
    """Notes when each step is first heard of."""

    def __init__(self) -> None:
        self.moments: dict[int, float] = {}

    def on_progress(self, step: int, loss: float) -> None:
        self.moments.setdefault(step, time.perf_counter())

    def median_gap(self) -> float:
        return float(np.median(np.diff(list(self.moments.values()))))


def empty_job(spark: SparkSession, jobs: int = 20) -> Figures:
    rdd, seconds = spark.sparkContext.parallelize(range(2), 2), []
    for _ in range(jobs):
        began = time.perf_counter()
        rdd.map(lambda _: None).collect()
        seconds.append(time.perf_counter() - began)
    return {"seconds": statistics.median(seconds)}


def ring_step(frame: DataFrame, steps: int = 20) -> Figures:
    trainer = st.Trainer(
        harness.mlp((64, 128, 10)),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.Adam(),
        strategy=st.RingAllReduce(workers=2, steps_per_round=1),
    )
    trainer.fit(frame, until=triggers.MaxSteps(steps), callbacks=[clock := Clock()], verbose=False)
    return {"seconds": clock.median_gap()}


def ring(spark: SparkSession, runs: int) -> None:
    x, y = load_digits(return_X_y=True)
    with harness.cached(spark, (x / 16).astype(np.float32), y) as frame:
        contenders = {
            "an empty job": lambda: empty_job(spark),
            "a step on the digits, steps_per_round=1": lambda: ring_step(frame),
        }
        results = harness.alternate(contenders, runs)
    empty = results["an empty job"]["seconds"]
    rows = [
        (name, f"{one['seconds'] * 1e3:.0f}", f"{one['seconds'] / empty:.2f}")
        for name, one in results.items()
    ]
    harness.print_table(["", "ms", "empty jobs"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with harness.session() as spark:
        ring(spark, arguments.runs)


if __name__ == "__main__":
    main()
