"""What `train` takes beside the start of Spark: `python -m benchmarks.command_line`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures

ROWS, COLUMNS = 3000, 80
BARE_SESSION = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[2]").getOrCreate()
spark.range(10, numPartitions=1).mapInArrow(lambda batches: batches, "id long").collect()
spark.stop()
"""


def write_table(path: Path, rows: int, columns: int) -> Path:
    """Of each ten columns, seven are numbers, two are categories and one is a date."""
    rng = np.random.default_rng(0)

    def column(at: int) -> np.ndarray:
        if at % 10 < 7:
            return rng.normal(size=rows).round(3)
        if at % 10 < 9:
            return rng.choice(["north", "south", "east", "west", "NA"], rows)
        return np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)

    table = {f"x{at}": column(at) for at in range(columns - 1)}
    table["y"] = np.where(table["x0"] + table["x1"] > 0, "yes", "no")
    lines = zip(*([name, *values.astype(str)] for name, values in table.items()), strict=True)
    path.write_text("".join(f"{','.join(cells)}\n" for cells in lines))
    return path


def timed(*words: object) -> Figures:
    """A whole Python process."""
    variables = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return {"seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        data = write_table(Path(folder, "table.csv"), ROWS, COLUMNS)
        flags = "--label", "y", "--epochs", 5, "--out", Path(folder, "model"), "--overwrite"
        contenders = {
            "starting Spark and running one Python task": partial(timed, "-c", BARE_SESSION),
            "train --epochs 5": partial(timed, "-m", "sparktrain", "train", data, *flags),
        }
        seconds = {name: x["seconds"] for name, x in harness.alternate(contenders, runs).items()}
    bare = next(iter(seconds.values()))
    harness.print_table(
        (f"{ROWS:,} rows of {COLUMNS} columns", "seconds", "times Spark's start"),
        [(name, f"{taken:.1f}", f"{taken / bare:.2f}") for name, taken in seconds.items()],
    )


if __name__ == "__main__":
    main()
