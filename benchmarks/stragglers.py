"""Dropping stragglers when one task in ten stalls for 5 s: `python -m benchmarks.stragglers`."""

from __future__ import annotations

import argparse
import time
from functools import partial

import numpy as np

import sparktrain as st
from benchmarks import fashion, harness, reference
from sparktrain import nn


class Stalls(nn.Module):
    """Sleeps in every tenth task, on average. Both fits stall at the same steps and ranks."""

    def __init__(self, local_steps: int) -> None:
        self.local_steps = local_steps

    def forward(self, x: np.ndarray) -> np.ndarray:
        if self.training and self.rng.random() < 1 - 0.9 ** (1 / self.local_steps):
            time.sleep(5)
        return x

    def backward(self, grad: np.ndarray) -> np.ndarray:
        return grad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--local-steps", type=int, default=24)
    arguments = parser.parse_args()
    network = nn.Sequential(harness.mlp(), Stalls(arguments.local_steps))
    policies = {"waiting": None, "dropping": st.DropStragglers(fraction=0.15, max_fraction=0.5)}
    with (
        harness.session("local[12]") as spark,
        harness.cached(spark, *fashion.load("train")) as frame,
    ):
        fit = partial(reference.fit, frame, test=fashion.load("test"))
        strategy = partial(st.DistBelief, workers=4, local_steps=arguments.local_steps)
        fit(harness.mlp(), strategy=strategy(), epochs=1)  # starts the Python workers
        contenders = {
            name: partial(fit, network, strategy=strategy(stragglers=one), epochs=arguments.epochs)
            for name, one in policies.items()
        }
        reference.report(harness.alternate(contenders, arguments.runs))


if __name__ == "__main__":
    main()
