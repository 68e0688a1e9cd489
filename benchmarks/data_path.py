"""The way from a DataFrame to a batch: `python -m benchmarks.data_path`."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar
from unittest import mock

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

import sparktrain as st
from benchmarks import fashion, harness
from benchmarks.harness import Figures
from sparktrain import nn, optim, triggers
from sparktrain.runtime.base import Platform

T = TypeVar("T")
STORES = ["files", "cache"]
WIDTH = harness.REFERENCE_WIDTHS[0]


def timed(action: Callable[[], object]) -> Figures:
    began = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - began}


def trainer(strategy: st.RingAllReduce | st.DistBelief) -> st.Trainer:
    options = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam(), "strategy": strategy}
    return st.Trainer(harness.mlp(), **options)


def in_store(store: str, action: Callable[[], T]) -> T:
    """A local Spark stages rows in "files". In the "cache" they go as they do on a cluster."""
    with mock.patch.object(Platform, "shares_disk", store == "files"):
        return action()


def noise(spark: SparkSession, rows: int, width: int, partitions: int) -> DataFrame:
    """Rows that don't compress, made as they are read."""
    values = f"transform(sequence(1, {width}), at -> float(hash(id, at) / 2e9)) AS features"
    return spark.range(rows, numPartitions=partitions).selectExpr(values, "id % 10 AS label")


def first_step(arguments: argparse.Namespace) -> None:
    """A warm fit of one step on the reference job's data, beside Spark's handing it to Python."""

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([[sum(map(len, batches))]], ["rows"])

    with harness.session() as spark, harness.cached(spark, *fashion.load("train")) as frame:
        ring = trainer(st.RingAllReduce(workers=2))
        fit = partial(ring.fit, frame, until=triggers.MaxSteps(1), verbose=False)
        actions = {
            "mapInArrow, counting rows": lambda: frame.mapInArrow(count, "rows long").collect(),
            **{f"one step, {store}": partial(in_store, store, fit) for store in arguments.stores},
        }
        contenders = {name: partial(timed, action) for name, action in actions.items()}
        harness.alternate(contenders, 2)  # warms the JVM and the Python workers
        results = harness.alternate(contenders, arguments.runs)
    least = next(iter(results.values()))["seconds"]
    rows = [
        (name, f"{x['seconds']:.2f}", f"{x['seconds'] / least:.2f}") for name, x in results.items()
    ]
    harness.print_table(["", "s", "ratio"], rows)


def large(arguments: argparse.Namespace) -> None:
    """An epoch on `local[4]`, with Spark's default heap and a budget of 256 MiB."""
    table = []
    with harness.session("local[4]", "1g") as spark:
        spark.conf.set("spark.sparktrain.memory", "256m")
        rows = round(arguments.gigabytes * 1e9 / (4 * WIDTH))
        for name, store in itertools.product(arguments.strategies, arguments.stores):
            fit = partial(trainer(getattr(st, name)(workers=4)).fit, noise(spark, rows, WIDTH, 8))
            began = time.perf_counter()
            with harness.worker_memory() as peak:
                (epoch,) = in_store(store, partial(fit, verbose=False)).history
            if epoch["rows"] != rows:
                raise SystemExit(f"{name} trained on {epoch['rows']} of {rows} rows.")
            seconds = f"{time.perf_counter() - began:.0f}", f"{epoch['seconds']:.0f}"
            table.append(
                (
                    f"{name}, {store}",
                    spark.version,
                    f"{rows:,}",
                    *seconds,
                    f"{peak['resident']:.0f}",
                )
            )
    header = ["", "Spark", "rows", "whole fit, s", "loop, s", "a worker's peak resident MiB"]
    harness.print_table(header, table)


def stagings(arguments: argparse.Namespace) -> None:
    """Many in a row, of wide rows. A stall would be an error after a minute's silence."""
    with harness.session("local[2]", "1g") as spark:
        spark.conf.set("spark.sparktrain.timeout", "60s")
        frame = noise(spark, 1000, 16_384, 2).cache()
        trainer = st.Trainer(nn.Linear(16_384, 1), loss=nn.MSELoss(), optimizer=optim.SGD())

        def stage() -> None:
            with trainer.stage(frame) as rows:
                _, (stats,) = rows.read(rows.frames[0].runtime, 2)
            if stats.rows != frame.count():
                raise SystemExit("A staging lost rows.")

        stage_in_cache = partial(in_store, "cache", stage)  # only there do rows go back to the JVM
        stage_in_cache()
        seconds = [timed(stage_in_cache)["seconds"] for _ in range(arguments.stagings)]
    row = len(seconds), f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"
    harness.print_table(["stagings of 66 MB", "median, s", "longest, s"], [row])


def main() -> None:
    parts = {part.__name__: part for part in (first_step, large, stagings)}
    strategies = ["RingAllReduce", "DistBelief"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=7, help="of first_step")
    parser.add_argument("--gigabytes", type=float, default=4, help="of large")
    parser.add_argument("--strategies", nargs="+", choices=strategies, default=strategies)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--stagings", type=int, default=200)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()
