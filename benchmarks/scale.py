"""Ten times the reference job's data, on a small memory budget: `python -m benchmarks.scale`."""

from __future__ import annotations

import argparse
from functools import partial

import sparktrain as st
from benchmarks import fashion, harness, reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--budget", type=int, default=256, help="in MiB")
    arguments = parser.parse_args()
    with harness.session() as spark, harness.cached(spark, *fashion.load("train")) as frame:
        spark.conf.set("spark.sparktrain.memory", f"{arguments.budget}m")
        options = harness.mlp(), fashion.load("test"), st.RingAllReduce(workers=2)
        reference.fit(frame, *options, epochs=1)  # warms the JVM, which would flatter the ratio

        def measure(copies: int) -> harness.Figures:
            rows = harness.repeated(frame, copies)
            return harness.with_memory(
                lambda: reference.fit(rows, *options, epochs=arguments.epochs)
            )

        sizes = {f"{copies} x 60,000 rows": partial(measure, copies) for copies in (1, 10)}
        results = harness.alternate(sizes, arguments.runs)
    least = min(one["seconds"] for one in results.values())
    harness.print_table(
        ["", "whole fit, s", "ratio", f"a worker's private MiB (budget {arguments.budget})"],
        [
            (
                name,
                f"{one['seconds']:.1f}",
                f"{one['seconds'] / least:.1f}",
                f"{one['private']:.0f}",
            )
            for name, one in results.items()
        ],
    )


if __name__ == "__main__":
    main()
