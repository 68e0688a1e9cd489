"""The reference job beside TorchDistributor: `python -m benchmarks.reference`.

Fashion-MNIST, MLP 784-256-128-100-10, Adam 1e-3, global batch 256, 10 epochs, 2 workers of one
thread, from a cached DataFrame to a fitted model.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

import sparktrain as st
from benchmarks import ddp, fashion, harness
from benchmarks.harness import REFERENCE_WIDTHS, Figures
from sparktrain import nn, optim

PEER, LIMIT = "TorchDistributor, DDP", "the matrix products alone"


def fit(
    frame: DataFrame,
    network: nn.Module,
    test: tuple[np.ndarray, np.ndarray],
    strategy: Any,
    *,
    epochs: int,
    batch_size: int = 256,
    shared_memory: bool = True,
    seed: int = 0,
) -> Figures:
    frame.sparkSession.conf.set("spark.sparktrain.sharedMemory", shared_memory)
    trainer = st.Trainer(
        network,
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.Adam(1e-3),
        strategy=strategy,
        seed=seed,
    )
    began = time.perf_counter()
    model = trainer.fit(frame, epochs=epochs, batch_size=batch_size, verbose=False)
    seconds = time.perf_counter() - began
    accuracy = float((model.predict(test[0]).argmax(axis=1) == test[1]).mean())
    return {"seconds": seconds, "loop": harness.loop_speed(model), "accuracy": accuracy}


def products_alone(
    spark: SparkSession, widths: tuple[int, ...], rows: int = 128, workers: int = 2
) -> Figures:
    """The rate of workers that do a step's matrix products and nothing else: the limit."""

    def multiply(group: st.Group) -> float:
        rng = np.random.default_rng(0)
        values = [rng.random((rows, width), np.float32) for width in widths]
        weights = [rng.random((b, a), np.float32) for a, b in itertools.pairwise(widths)]
        gradients = [np.empty_like(weight) for weight in weights]
        group.barrier()
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < 4:
            for at, weight in enumerate(weights):
                values[at] @ weight.T
                np.matmul(values[at + 1].T, values[at], out=gradients[at])
                if at:
                    values[at + 1] @ weight
            steps += 1
        return steps * rows / (time.perf_counter() - began)

    return {"loop": sum(st.run(spark, multiply, workers=workers))}


def report(results: Mapping[str, Figures]) -> None:
    peer = results.get(PEER, next(iter(results.values())))
    rows = []
    for name, one in results.items():
        row = {"": name, "whole fit": "", "times faster": ""}
        if "seconds" in one:
            row["whole fit"] = f"{one['seconds']:.1f} s"
            row["times faster"] = f"{peer['seconds'] / one['seconds']:.2f}"
        row["loop, rows/s"] = f"{one['loop']:,.0f}"
        row["times the peer's"] = f"{one['loop'] / peer['loop']:.2f}"
        if LIMIT in results:
            row["of the limit"] = f"{one['loop'] / results[LIMIT]['loop']:.0%}"
        rows.append(row | {"test accuracy": f"{one['accuracy']:.4f}" if "accuracy" in one else ""})
    harness.print_table(list(rows[0]), [row.values() for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--local-steps", type=int, nargs="+", default=[])
    arguments = parser.parse_args()
    test = fashion.load("test")
    with harness.session() as spark, harness.cached(spark, *fashion.load("train")) as frame:

        def ours(strategy: Any, **options: Any) -> Callable[[], Figures]:
            options, seeds = options | {"epochs": arguments.epochs}, itertools.count()
            return lambda: fit(frame, harness.mlp(), test, strategy, seed=next(seeds), **options)

        contenders = {
            PEER: lambda: ddp.fit(frame, ddp.mlp(REFERENCE_WIDTHS), test, epochs=arguments.epochs),
            "ring, shared memory": ours(st.RingAllReduce(workers=2)),
            "ring, TCP": ours(st.RingAllReduce(workers=2), shared_memory=False),
            "ring, TorchModule": lambda: fit(
                frame,
                st.TorchModule(ddp.mlp(REFERENCE_WIDTHS)),
                test,
                st.RingAllReduce(workers=2),
                epochs=arguments.epochs,
            ),
            "DistBelief": ours(st.DistBelief(workers=2)),
            "DistBelief, staleness=1": ours(st.DistBelief(workers=2, staleness=1)),
            **{
                f"DistBelief, local_steps={steps}": ours(
                    st.DistBelief(workers=2, local_steps=steps)
                )
                for steps in arguments.local_steps
            },
            LIMIT: lambda: products_alone(spark, REFERENCE_WIDTHS),
        }
        wanted = (name for name in contenders if any(part in name for part in arguments.only))
        report(harness.alternate({name: contenders[name] for name in wanted}, arguments.runs))


if __name__ == "__main__":
    main()
