"""The click job beside TorchRec: `PYTHONPATH=FOLDER python -m benchmarks.clicks`.

26 tables of 400,000 x 16, 13 numbers, MLP 429-256-128-1, Adagrad, global batch 4,096, 2 workers of
one thread. Ids follow Zipf's law, and the commonest come first, as a vocabulary numbers them.

Every run has a fresh process. Our whole fit goes from Parquet files to a fitted model, in a session
that one tiny fit has warmed. TorchRec runs with and without its pipeline, and the faster counts.

TorchRec asks for a GPU build of FBGEMM, so install it in a folder of its own, without that:

    pip install --no-deps --target FOLDER fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0 \\
        tensordict torchmetrics==1.0.3 lightning-utilities pyre-extensions typing-inspect \\
        mypy-extensions iopath portalocker pyvers orjson importlib-metadata zipp tqdm
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

import sparktrain as st
from benchmarks import commits, harness
from benchmarks.harness import Figures
from sparktrain import nn, optim

IDS, NUMBERS = [f"id{at}" for at in range(26)], [f"x{at}" for at in range(13)]
WIDTH, WORKERS, BATCH_SIZE = 16, 2, 4096
WIDTHS = (len(IDS) * WIDTH + len(NUMBERS), 256, 128, 1)
LEARNING_RATE, EPS, STD = 0.02, 1e-8, 0.01
OURS, LARGE = "sparktrain", "sparktrain, tables x 10"
PEERS = {"TorchRec": "plain", "TorchRec, pipelined": "pipelined"}


def write_log(folder: Path, rows: int, table_rows: int, exponent: float) -> float:
    """Write a Parquet file for each worker. Returns the loss of the best constant prediction."""
    rng = np.random.default_rng(0)
    shares = np.cumsum(np.arange(1.0, table_rows + 1) ** -exponent)
    columns = {name: rng.standard_normal(rows, np.float32) for name in NUMBERS}
    logits = sum(rng.normal(0, 0.2) * values for values in columns.values()) - 1
    for name in IDS:
        columns[name] = np.searchsorted(shares, rng.random(rows) * shares[-1]).astype(np.int32)
        logits += rng.normal(0, 0.3, table_rows)[columns[name]]
    columns["label"] = (rng.logistic(size=rows) < logits).astype(np.float32)
    table, each = pa.table(columns), -(-rows // WORKERS)
    folder.mkdir()
    for rank in range(WORKERS):
        pq.write_table(table.slice(rank * each, each), folder / f"{rank}.parquet")
    rate = float(columns["label"].mean())
    return float(-rate * np.log(rate) - (1 - rate) * np.log(1 - rate))


def fit(frame: DataFrame, table_rows: int, epochs: int) -> Figures:
    began = time.perf_counter()
    tables = {name: nn.Embedding(table_rows, WIDTH, std=STD) for name in IDS}
    trainer = st.Trainer(
        nn.Sequential(nn.Branches(tables | {"numbers": nn.Identity()}), harness.mlp(WIDTHS)),
        loss=nn.BCEWithLogitsLoss(),
        optimizer=optim.Adagrad(LEARNING_RATE, eps=EPS),
        strategy=st.RingAllReduce(workers=WORKERS),
    )
    features = {name: name for name in IDS} | {"numbers": NUMBERS}
    model = trainer.fit(
        frame, features=features, label="label", epochs=epochs, batch_size=BATCH_SIZE, verbose=False
    )
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "over_loop": seconds / sum(entry["seconds"] for entry in model.history),
        "loop": harness.loop_speed(model),
        "loss": model.history[-1]["loss"],
    }


def run_as_child(side: str, folder: str, table_rows: int, epochs: int) -> Figures:
    if side != OURS:
        from benchmarks import clicks_torchrec

        return clicks_torchrec.fit(folder, table_rows, epochs, pipelined=side == "pipelined")
    with harness.session() as spark:
        frame = spark.read.parquet(folder)
        tiny = frame.limit(BATCH_SIZE).selectExpr(
            *(f"{name} % 10 AS {name}" for name in IDS), *NUMBERS, "label"
        )
        fit(tiny, 10, 1)  # warms the JVM and the Python workers
        return fit(frame, table_rows, epochs) | {"driver": peak_mib()}


def peak_mib() -> float:
    """Of this process alone. `getrusage` would count its parent's memory before the exec."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) / 1024


def report(results: Mapping[str, Figures], constant_loss: float) -> None:
    peer = max((results[name]["loop"] for name in PEERS if name in results), default=None)
    header = ["", "loop, rows/s", "times TorchRec's", "ms a step", "last epoch's loss"]
    header += ["whole fit", "times its loop", "driver's peak"]
    rows = []
    for name, one in results.items():
        row = [name, f"{one['loop']:,.0f}", f"{one['loop'] / peer:.2f}" if peer else ""]
        row += [f"{BATCH_SIZE / one['loop'] * 1e3:.1f}", f"{one['loss']:.4f}"]
        if name in PEERS:
            row += ["", "", ""]
        else:
            row += [
                f"{one['seconds']:.1f} s",
                f"{one['over_loop']:.2f}",
                f"{one['driver']:.0f} MiB",
            ]
        rows.append(row)
    harness.print_table(header, rows)
    print(f"\nThe best constant prediction has a loss of {constant_loss:.4f}.")
    if LARGE in results:
        ratio = results[OURS]["loop"] / results[LARGE]["loop"]
        print(f"With tables ten times as large, a step takes {ratio:.2f} times as long.")


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    def contender(side: str, log: str, table_rows: int) -> partial[Figures]:
        flags = ["--child", side, str(scratch / log), "--table-rows", str(table_rows)]
        flags += ["--epochs", str(arguments.epochs)]
        return partial(commits.measure, harness.ROOT, "benchmarks.clicks", flags)

    usual = arguments.table_rows
    constant_loss = write_log(scratch / "usual", arguments.rows, usual, arguments.exponent)
    contenders = {OURS: contender(OURS, "usual", usual)}
    for name, side in PEERS.items():
        if side in arguments.peers:
            contenders[name] = contender(side, "usual", usual)
    if arguments.large:
        write_log(scratch / "large", arguments.rows, 10 * usual, arguments.exponent)
        contenders[LARGE] = contender(OURS, "large", 10 * usual)
    report(harness.alternate(contenders, arguments.runs), constant_loss)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--table-rows", type=int, default=400_000)
    parser.add_argument("--exponent", type=float, default=1.0, help="of Zipf's law")
    parser.add_argument("--large", action="store_true", help="also tables ten times as large")
    loops = list(PEERS.values())
    parser.add_argument("--peers", nargs="*", choices=loops, default=loops, help="maybe none")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(run_as_child(*arguments.child, arguments.table_rows, arguments.epochs)))
        return
    if arguments.peers and not importlib.util.find_spec("torchrec"):
        parser.error("TorchRec is not on PYTHONPATH. --help says how to install it.")
    if arguments.rows < 8 * BATCH_SIZE:
        parser.error(f"--rows must be at least {8 * BATCH_SIZE}, to leave some steps to time.")
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, Path(scratch))


if __name__ == "__main__":
    main()
