"""A small fit with all that a state can hold: tables, dense layers, buffers and frozen weights."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.state.files import StateFile
from sparktrain.storage.state_store import StoreAddress
from sparktrain.strategies.ring import files

IDS = 6000
COLUMNS = {"features": {"user": "user", "item": "item"}, "batch_size": 32, "verbose": False}


def rows(count=256, ids=IDS, seed=0):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(ids, size=count), rng.integers(50, size=count)
    return pa.table({"user": user, "item": item, "label": np.sin(user) + item % 3})


def frame(spark, table=None):
    listed = (rows() if table is None else table).to_pylist()
    return spark.createDataFrame(listed, "user long, item long, label double")


def network(*extra, ids=IDS, width=8, sharded=None):
    user = nn.Embedding(ids, width, sharded=sharded)
    tables = nn.Branches({"user": user, "item": nn.Embedding(50, 4)})
    return nn.Sequential(tables, nn.Linear(width + 4, 6), nn.ReLU(), *extra, nn.Linear(6, 1))


def trainer(layers=None, *, workers=1, steps_per_round=None, **options):
    defaults = {
        "loss": nn.MSELoss(),
        "optimizer": optim.Adam(0.02),
        "metrics": [metrics.MAE()],
        "frozen": ["1.bias"],
        "dtype": "float64",
        "strategy": st.RingAllReduce(workers=workers, steps_per_round=steps_per_round),
    }
    return st.Trainer(layers or network(), **defaults | options)


def manifests(folder):
    paths = sorted(Path(folder).glob("step-*/checkpoint.json"))
    return [json.loads(path.read_text()) for path in paths]


def leftovers(folder):
    """The slices that no checkpoint needs."""
    needed = {name for one in manifests(folder) for name in one["index"]["files"]}
    return {path.name for path in Path(folder, "slices").iterdir()} - needed


def hide_store(monkeypatch):
    """The ranks don't see the driver's disk, as on a cluster that has no shared mount."""

    def address(self):
        return StoreAddress, ("/nowhere", self.prefix)

    def file(self):
        return StateFile, (self.name, self.size, self.sha256), {"is_verified": self.is_verified}

    monkeypatch.setattr(StoreAddress, "__reduce_ex__", lambda self, _: address(self), raising=False)
    monkeypatch.setattr(StateFile, "__reduce__", file)


class SlowsWrites(nn.Module):
    """On one rank, each chunk of a snapshot takes a while. It notes the steps taken meanwhile."""

    def __init__(self, seconds, folder, rank=0):
        self.seconds, self.folder, self.rank = seconds, str(folder), rank

    def forward(self, x):
        if not self.training:
            return x
        step, rank = self.replica_context.stream[2:4]
        if rank == self.rank and not hasattr(files._pour, "original"):
            pour, seconds = files._pour, self.seconds

            def slowly(chunks, write):
                return pour(chunks, lambda *part: (write(*part), time.sleep(seconds)))

            files._pour, slowly.original = slowly, pour
        if any(thread.name == "sparktrain-snapshot" for thread in threading.enumerate()):
            Path(self.folder, f"step-{step}").touch()
        return x

    def backward(self, grad):
        return grad


def count_loads(monkeypatch, folder):
    """Each time that a rank sorts its rows, or reads its labels, leaves a file in `folder`."""

    def reduce(loader, _):
        return _NotingLoader, (*vars(loader).values(), str(folder))

    monkeypatch.setattr(ShardLoader, "__reduce_ex__", reduce, raising=False)
    return lambda kind: sorted(x.name.split("-")[1] for x in Path(folder).glob(f"{kind}-*"))


class _NotingLoader:
    def __init__(self, *fields):
        self._loader, self._folder = ShardLoader(*fields[:-1]), fields[-1]

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def __call__(self, batches, rank, on_progress):
        _note(self._folder, "sorted", rank)
        return self._watched(self._loader(batches, rank, on_progress))

    def restore(self, file, on_progress):
        return self._watched(self._loader.restore(file, on_progress))

    def _watched(self, shards):
        """Only the check of labels goes through a whole shard of training rows."""
        kind, folder = type(shards[0]), self._folder

        def blocks(shard):
            _note(folder, "scanned", "any")
            return kind.__iter__(shard)

        shards[0].__class__ = type("Watched", (kind,), {"__iter__": blocks})
        return shards


def _note(folder, kind, rank):
    Path(folder, f"{kind}-{rank}-{time.time_ns()}").touch()
