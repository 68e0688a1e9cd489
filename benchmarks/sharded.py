"""The memory of workers that share tables which none of them could hold.

    python -m benchmarks.sharded --gigabytes 6

Four tables, which take so much together with Adagrad's state, are fitted on four real executors
with checkpoints, resumed, saved and scored. They are then scored again in a session whose workers
may address less than the model's size.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyspark
from pyspark.sql import DataFrame, SparkSession

import sparktrain as st
from benchmarks.harness import print_table, session, worker_memory
from sparktrain import nn, optim, triggers

WORKERS, WIDTH, ROWS, DISTINCT = 4, 16, 800_000, 200_000
COLUMNS = "user", "item", "shop", "query"
MASTER = f"local-cluster[{WORKERS},1,1024]"


def log_of(spark: SparkSession) -> DataFrame:
    """Its string ids are spread over all of each table by their hashes."""
    ids = (f"concat('{name}', id % {DISTINCT}) AS {name}" for name in COLUMNS)
    return spark.range(ROWS, numPartitions=WORKERS).selectExpr(*ids, f"sin(id % {DISTINCT}) label")


def error_of(model: st.Model, df: DataFrame) -> float:
    return model.transform(df).selectExpr("avg(pow(prediction[0] - label, 2))").first()[0]


def measure(gigabytes: float, folder: Path) -> list[tuple[str, ...]]:
    buckets, rows = int(gigabytes * 1e9) // (2 * 4 * WIDTH * len(COLUMNS)), []

    @contextlib.contextmanager
    def watched(name: str) -> Iterator[None]:
        began = time.perf_counter()
        with worker_memory() as peak:
            yield
        sizes = (f"{peak[kind] * 2**20 / 1e9:.2f} GB" for kind in ("with_shared", "resident"))
        rows.append((name, f"{time.perf_counter() - began:.0f} s", *sizes))

    tables = nn.Branches({name: nn.Embedding(buckets, WIDTH, std=0.01) for name in COLUMNS})
    trainer = st.Trainer(
        nn.Sequential(tables, nn.Linear(WIDTH * len(COLUMNS), 1)),
        loss=nn.MSELoss(),
        optimizer=optim.Adagrad(0.05),
        strategy=st.RingAllReduce(workers=WORKERS),
    )
    options = {
        "features": {name: st.Hashed(name, buckets=buckets) for name in COLUMNS},
        "checkpoint": st.Checkpoint(folder / "run", every=triggers.EverySteps(60)),
        "batch_size": 4096,
        "verbose": False,
    }
    with session(MASTER, "1g") as spark:
        df = log_of(spark)
        with watched("fit"):
            trainer.fit(df, epochs=1, **options)
        with watched("resume"):
            model = trainer.fit(df, epochs=2, **options)
        assert [event["kind"] for event in model.history.events] == ["resume"]
        with watched("save"):
            model.save(folder / "model")
        shutil.rmtree(folder / "run")
        model = st.load(folder / "model")
        with watched("transform"):
            error = error_of(model, df)
    assert error < 0.05, error  # of 0.5 at first

    megabytes = int(gigabytes * 1000 / 3)
    limit = {"spark.executor.pyspark.memory": f"{megabytes}m"}
    name = f"transform, with {megabytes} MiB of addresses"
    with session("local-cluster[1,1,1024]", "1g", limit) as spark, watched(name):
        assert abs(error_of(model, log_of(spark)) - error) < 1e-9
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6)
    home = Path(pyspark.__file__).parent
    os.environ.update(SPARK_HOME=str(home), SPARK_SCALA_VERSION="2.13")
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(parser.parse_args().gigabytes, Path(folder))
    shutil.rmtree(home / "work", ignore_errors=True)
    print_table(["", "time", "a worker's own memory, at most", "with mapped files"], rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"\nThe driver's Python peaked at {peak:.0f} MiB.")


if __name__ == "__main__":
    main()
