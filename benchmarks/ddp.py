"""The peer: TorchDistributor with DDP on gloo and fused Adam, each rank reading its Parquet file.

It is written to be fast: tensors stay in memory, and there is no DataLoader.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame

from benchmarks.harness import Figures


def fit(
    frame: DataFrame,
    module: torch.nn.Module,
    test: tuple[np.ndarray, np.ndarray],
    *,
    epochs: int,
    batch_size: int = 256,
    workers: int = 2,
) -> Figures:
    def train(files: list[str]) -> tuple[dict, float]:

        import pyarrow.parquet as pq
        import torch.distributed as dist

        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        dist.init_process_group("gloo")
        table = pq.read_table(files[dist.get_rank()])
        x = torch.tensor(table["features"].combine_chunks().flatten().to_numpy())
        x, y = x.reshape(len(table), -1), torch.tensor(table["label"].to_numpy())
        del table
        dist.all_reduce(rows := torch.tensor(len(x)), dist.ReduceOp.MIN)
        model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        began = time.perf_counter()
        for _ in range(epochs):
            for batch in torch.randperm(len(x))[: int(rows)].split(batch_size // workers):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        speed = epochs * workers * int(rows) / (time.perf_counter() - began)
        dist.destroy_process_group()
        return module.state_dict(), speed

    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        parts = frame if frame.rdd.getNumPartitions() == workers else frame.repartition(workers)
        parts.write.parquet(f"{folder}/rows")
        files = sorted(map(str, Path(folder, "rows").glob("*.parquet")))
        distributor = TorchDistributor(num_processes=workers, local_mode=False, use_gpu=False)
        distributor.logger.setLevel(logging.ERROR)
        weights, speed = distributor.run(train, files)
    seconds = time.perf_counter() - began
    trained = copy.deepcopy(module).eval()
    trained.load_state_dict(weights)
    with torch.no_grad():
        guesses = torch.cat([trained(part).argmax(1) for part in torch.tensor(test[0]).split(512)])
    accuracy = float((guesses.numpy() == test[1]).mean())
    return {"seconds": seconds, "loop": speed, "accuracy": accuracy}


def mlp(widths: tuple[int, ...]) -> torch.nn.Module:
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU(inplace=True)]
    return torch.nn.Sequential(*layers[:-1])
