"""What a large state costs the driver, and what a checkpoint of it costs training.

    python -m benchmarks.state --gigabytes 1

One table with Adagrad is fitted, checkpointed, saved, loaded and scored on two real executors with
the default heap. Each epoch changes the same 1% of its rows. The peer of a write is a plain one of
as many bytes, with a flush to the disk.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyspark

import sparktrain as st
from benchmarks.harness import Figures, print_table, session
from sparktrain import nn, optim

WIDTH, REPEATS, LATER_EPOCHS = 16, 16, 6


def plain_write(path: Path, nbytes: int) -> float:
    chunk, began = os.urandom(2**23), time.perf_counter()
    with path.open("wb") as file:
        for _ in range(nbytes // len(chunk)):
            file.write(chunk)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return seconds


def added_bytes(folder: Path) -> list[int]:
    """What each checkpoint has written, its manifest included."""
    seen: set[str] = set()
    added = []
    for path in sorted(folder.glob("step-*/checkpoint.json")):
        files = json.loads(path.read_text())["index"]["files"]
        added.append(path.stat().st_size + sum(files[x]["size"] for x in files.keys() - seen))
        seen.update(files)
    return added


def snapshot_seconds(model: st.Model, path: Path) -> tuple[float, float]:
    """How long snapshots held the slower rank up during training, and after its last step."""
    model.timeline.save(path)
    events = [x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"]
    during, after = [], []
    for rank in {x["pid"] for x in events if x["name"] == "snapshots"}:
        own = [x for x in events if x["pid"] == rank]
        last_step = max(x["ts"] for x in own if x["name"] != "snapshots")
        spans = [(x["ts"], x["dur"] / 1e6) for x in own if x["name"] == "snapshots"]
        during.append(sum(seconds for at, seconds in spans if at < last_step))
        after.append(sum(seconds for at, seconds in spans if at > last_step))
    return max(during), max(after)


def measure(spark: pyspark.sql.SparkSession, gigabytes: float, folder: Path) -> Figures:
    ids, figures = int(gigabytes * 1e9) // (4 * WIDTH), {}
    used = f"id % {ids // 100} * 100"
    df = spark.range(ids // 100 * REPEATS).selectExpr(f"{used} AS item", f"sin({used}) AS label")
    table = nn.Branches({"item": nn.Embedding(ids, WIDTH, std=0.01)})
    network = nn.Sequential(table, nn.Linear(WIDTH, 1))
    strategy = st.RingAllReduce(workers=2)
    trainer = st.Trainer(
        network, loss=nn.MSELoss(), optimizer=optim.Adagrad(0.1), strategy=strategy
    )
    checkpoint = st.Checkpoint(folder / "run", keep=1 + LATER_EPOCHS)
    options = {"batch_size": 4096, "checkpoint": checkpoint, "verbose": False}
    options |= {"features": {"item": "item"}}

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        figures[f"{name}, s"] = time.perf_counter() - began

    with timed("fit of one epoch"):
        model = trainer.fit(df, epochs=1, **options)
    print(model.timeline, file=sys.stderr)
    _, whole_seconds = snapshot_seconds(model, folder / "timeline.json")
    with timed(f"resume, and {LATER_EPOCHS} more"):
        model = trainer.fit(df, epochs=1 + LATER_EPOCHS, **options)
    held_up, _ = snapshot_seconds(model, folder / "timeline.json")
    whole, *patches = added_bytes(folder / "run")
    with timed("save"):
        model.save(folder / "model")
    shutil.rmtree(folder / "run")
    with timed("load"):
        model = st.load(folder / "model")
    for name in ("first transform", "second transform"):
        with timed(name):
            (error,) = model.transform(df).selectExpr("avg(pow(prediction[0] - label, 2))").first()
    assert error < 0.05, error  # of 0.5 at first
    assert abs(model.evaluate(df)["loss"] - error) < 1e-6
    assert abs(model.predict({"item": [100]}).item() - df.where("id = 1").first().label) < 0.5
    return figures | {
        "whole checkpoint, MB": whole / 1e6,
        "later checkpoint, % of that": 100 * max(patches) / whole,
        "whole write, s": whole_seconds,
        "plain write, s": plain_write(folder / "plain", whole),
        "training waits for a later checkpoint, ms": 1e3 * held_up / (LATER_EPOCHS - 1),
        "that, % of a whole write": 100 * held_up / (LATER_EPOCHS - 1) / whole_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--runs", type=int, default=3)
    given, runs = parser.parse_args(), []
    home = Path(pyspark.__file__).parent
    os.environ.update(SPARK_HOME=str(home), SPARK_SCALA_VERSION="2.13")
    for _ in range(given.runs):
        with (
            session("local-cluster[2,1,1024]", "1g") as spark,
            tempfile.TemporaryDirectory() as folder,
        ):
            runs.append(measure(spark, given.gigabytes, Path(folder)))
        shutil.rmtree(home / "work", ignore_errors=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    medians = [(name, f"{statistics.median(x[name] for x in runs):.4g}") for name in runs[0]]
    title = f"a table of {given.gigabytes:g} GB"
    print_table(["", title], [("the driver's Python at its peak, MiB", f"{peak:.0f}"), *medians])


if __name__ == "__main__":
    main()
