"""The peer of `benchmarks.clicks`: TorchRec's sharded tables on gloo, with Adagrad in backward.

It is written to be fast. Its planner places the tables, no id's bounds are checked, and all batches
are made before the clock starts, which is only after the first steps.
"""

from __future__ import annotations

import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from benchmarks.clicks import (
    BATCH_SIZE,
    EPS,
    IDS,
    LEARNING_RATE,
    NUMBERS,
    STD,
    WIDTH,
    WIDTHS,
    WORKERS,
)
from benchmarks.harness import Figures

CPU = torch.device("cpu")
UNTIMED_STEPS = 3  # in these DDP makes its buckets, and the pipeline traces the network


@dataclass
class Batch(Pipelineable):
    """A rank's rows of one step. They are on the CPU, and stay there."""

    ids: torchrec.KeyedJaggedTensor
    numbers: torch.Tensor
    labels: torch.Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> Batch:
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        """A CPU has no streams."""


class Network(torch.nn.Module):
    """It returns the loss and an output, as TorchRec's pipelines expect."""

    def __init__(self, table_rows: int) -> None:
        super().__init__()
        bound = STD * 3**0.5  # a uniform draw with our standard deviation
        configs = [
            torchrec.EmbeddingBagConfig(
                name=name,
                num_embeddings=table_rows,
                embedding_dim=WIDTH,
                feature_names=[name],
                weight_init_min=-bound,
                weight_init_max=bound,
            )
            for name in IDS
        ]
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        layers = [
            layer
            for pair in itertools.pairwise(WIDTHS)
            for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))
        ]
        self.mlp = torch.nn.Sequential(*layers[:-1])

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.mlp(torch.cat([self.tables(batch.ids).values(), batch.numbers], 1))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def fit(folder: str, table_rows: int, epochs: int, *, pipelined: bool) -> Figures:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(
            train, (folder, scratch, table_rows, epochs, pipelined), WORKERS
        )
        return json.loads(Path(scratch, "figures").read_text())


def train(
    rank: int, folder: str, scratch: str, table_rows: int, epochs: int, pipelined: bool
) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=WORKERS)
    batches = read_batches(f"{folder}/{rank}.parquet")
    model, optimizer = shard(Network(table_rows))
    steps = (pipelined_steps if pipelined else plain_steps)(model, optimizer, batches * epochs)
    losses = list(itertools.islice(steps, UNTIMED_STEPS))
    dist.barrier()
    began = time.perf_counter()
    losses += steps
    speed = (len(losses) - UNTIMED_STEPS) * BATCH_SIZE / (time.perf_counter() - began)
    dist.all_reduce(loss := torch.stack(losses[-len(batches) :]).mean() / WORKERS)
    if rank == 0:
        Path(scratch, "figures").write_text(json.dumps({"loop": speed, "loss": float(loss)}))
    dist.destroy_process_group()


def read_batches(path: str) -> list[Batch]:
    table, size = pq.read_table(path), BATCH_SIZE // WORKERS
    ids, numbers, labels = (
        torch.from_numpy(np.stack([table[name].to_numpy() for name in names]))
        for names in (IDS, NUMBERS, ["label"])
    )
    dist.all_reduce(count := torch.tensor(len(table) // size), dist.ReduceOp.MIN)
    lengths = torch.ones(len(IDS) * size, dtype=torch.int32)
    batches = []
    for start in range(0, int(count) * size, size):
        rows = slice(start, start + size)
        jagged = torchrec.KeyedJaggedTensor.from_lengths_sync(IDS, ids[:, rows].flatten(), lengths)
        batches.append(Batch(jagged, numbers[:, rows].T.contiguous(), labels[:, rows].T.clone()))
    return batches


def shard(network: Network) -> tuple[DistributedModelParallel, torch.optim.Optimizer]:
    """The sharded network, and the optimizer of its MLP."""
    settings = {"lr": LEARNING_RATE, "eps": EPS}
    _apply_optimizer_in_backward(torch.optim.Adagrad, network.tables.parameters(), dict(settings))
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"bounds_check_mode": BoundsCheckMode.NONE}
    )
    model = DistributedModelParallel(network, device=CPU, sharders=[sharder])
    dense = [one for _, one in in_backward_optimizer_filter(model.named_parameters())]
    return model, torch.optim.Adagrad(dense, fused=True, **settings)


def plain_steps(
    model: DistributedModelParallel, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> Iterator[torch.Tensor]:
    for batch in batches:
        optimizer.zero_grad()
        loss, output = model(batch)
        loss.backward()
        optimizer.step()
        yield output


def pipelined_steps(
    model: DistributedModelParallel, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> Iterator[torch.Tensor]:
    """The next batch's ids travel while this one computes."""
    pipeline, source = TrainPipelineSparseDist(model, optimizer, CPU), iter(batches)
    for _ in batches:
        yield pipeline.progress(source)
