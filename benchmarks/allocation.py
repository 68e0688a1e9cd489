"""The ring without a barrier beside the barrier ring: `python -m benchmarks.allocation`.

Each run of the reference job has a cluster of its own, with two executors that stay.
"""

from __future__ import annotations

import argparse
import os
from functools import partial
from pathlib import Path

import pyspark

import sparktrain as st
from benchmarks import fashion, harness, reference
from benchmarks.harness import Figures
from sparktrain.runtime.spark.runtime import SparkRuntime

CONTENDERS = {"in a barrier job": False, "under dynamic allocation": True}


def measure(is_dynamic: bool, epochs: int, seed: int) -> Figures:
    settings = {
        "spark.executor.memory": "2g",
        "spark.dynamicAllocation.enabled": str(is_dynamic).lower(),
        "spark.dynamicAllocation.minExecutors": "2",
    }
    with (
        harness.session("local-cluster[2,1,2048]", settings=settings) as spark,
        harness.cached(spark, *fashion.load("train")) as frame,
    ):
        if SparkRuntime(spark).platform.allocates_dynamically != is_dynamic:
            raise SystemExit("This run's session has kept the settings of an earlier one.")
        ring = st.RingAllReduce(workers=2, min_workers=2)
        test = fashion.load("test")
        return reference.fit(frame, harness.mlp(), test, ring, epochs=epochs, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    # Executors of a local cluster are started by Spark's scripts, which need these.
    os.environ.update(SPARK_HOME=str(Path(pyspark.__file__).parent), SPARK_SCALA_VERSION="2.13")
    measures = {
        name: reference.seeded(partial(measure, is_dynamic, arguments.epochs))
        for name, is_dynamic in CONTENDERS.items()
    }
    reference.report(harness.alternate(measures, arguments.runs))


if __name__ == "__main__":
    main()
