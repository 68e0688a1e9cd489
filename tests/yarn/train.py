"""The driver of every application: `train.py FOLDER` runs the functions that tests ask for there.

An application takes long to start, so each serves several tests. A request that has no reply yet
is run again by the application's next attempt, as a script would be.
"""

import contextlib
import importlib.util
import io
import json
import mmap
import os
import pickle
import socket
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain import nn, optim

ROWS, IDS, CRAWLS_FROM = 1000, 600_000, 110


class Spy(nn.Module):
    """Passes all on. From the second epoch, the first rank crawls until there is a file `go`."""

    def __init__(self, folder=None, hoards=None):
        self.folder, self.hoards = folder, hoards

    def forward(self, x):
        return x

    def backward(self, grad):
        step, rank = self.replica_context.stream[2:4]
        if self.hoards and rank == 0:
            hoard(*self.hoards)
        if self.folder and step >= CRAWLS_FROM and rank == 0:
            folder = Path(self.folder)
            if not (folder / "go").exists():
                (folder / "draft").write_text(json.dumps(whereabouts()))
                (folder / "draft").rename(folder / "rank")
                time.sleep(1)
        return grad


def whereabouts():
    return {"container": os.environ["CONTAINER_ID"], "node": os.environ["NM_HOST"]}


def hoard(kind, megabytes):
    """Hold memory until YARN kills the container."""
    # A small machine would refuse so many addresses if they could be written to.
    access = mmap.PROT_READ | mmap.PROT_WRITE * (kind == "physical")
    with mmap.mmap(-1, megabytes * 2**20, mmap.MAP_PRIVATE, access) as memory:
        if kind == "physical":
            for at in range(0, len(memory), mmap.PAGESIZE):
                memory[at] = 1
        time.sleep(120)


class Notices(st.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_notice(self, message):
        if self.folder:
            with Path(self.folder, "notices").open("a") as file:
                print(message, file=file)


def rows(spark, width=5, count=ROWS):
    """The same bits with Spark and without."""
    if spark:
        features = f"transform(sequence(1, {width}), k -> (id * k * 37 + k) % 10007 / 10007D)"
        return spark.range(count, numPartitions=2).selectExpr(
            f"{features} AS features", "id % 3 AS label"
        )
    ids, k = np.arange(count), np.arange(1, width + 1)
    features = (ids[:, None] * k * 37 + k) % 10007 / 10007
    return pa.table({"features": list(features), "label": ids % 3})


def write_rows(spark, path):
    rows(spark).write.parquet(path)


def fit(spark, *, workers=2, data=None, checkpoint=None, save=None, crawls_in=None, hoards=None):
    trainer = st.Trainer(
        nn.Sequential(nn.Linear(5, 8), nn.ReLU(), Spy(crawls_in, hoards), nn.Linear(8, 3)),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.Adam(0.01),
        strategy=st.RingAllReduce(workers=workers),
        dtype="float64",
    )
    frame = spark.read.parquet(data) if data else rows(spark)
    options = {"checkpoint": checkpoint, "callbacks": [Notices(crawls_in)], "verbose": False}
    model = trainer.fit(frame, epochs=3, batch_size=10, **options)
    if save:
        model.save(save, overwrite=True)
    return summary(model)


def load(spark, path):
    return summary(st.load(path, trust=True))


def summary(model):
    weights = {name: np.array(array) for name, array in model.weights.items()}
    return {"weights": weights, "events": list(model.history.events)}


class FindsSpills(Spy):
    """Counts the bytes of the nameless files that its worker has open in Spark's local folders."""

    def __init__(self):
        self.spilled = nn.Buffer(0.0, aggregation="MEAN")

    def backward(self, grad):
        self.spilled.value[...] = 0
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if "/appcache/" in (path := os.readlink(link)) and path.endswith("(deleted)"):
                    self.spilled.value += link.stat().st_size
        return grad


def fit_wide_rows(spark, *, workers=2):
    """They have 80 MB."""
    trainer = st.Trainer(
        nn.Sequential(nn.Linear(500, 3), FindsSpills()),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.SGD(0.001),
        strategy=st.RingAllReduce(workers=workers),
        dtype="float64",
    )
    return summary(trainer.fit(rows(spark, 500, 20_000), batch_size=200, verbose=False))


def id_rows(spark):
    if spark:
        return spark.range(2000, numPartitions=2).selectExpr(
            "id * 250 AS features", "id % 7 / 7D AS label"
        )
    return pa.table({"features": np.arange(2000) * 250, "label": np.arange(2000) % 7 / 7})


def fit_table(spark, epochs, *, ids=IDS, workers=2, checkpoint=None, save=None):
    """The table has 38 MB, and Adagrad's state as much."""
    trainer = st.Trainer(
        nn.Sequential(nn.Embedding(ids, 8), nn.Linear(8, 1)),
        loss=nn.MSELoss(),
        optimizer=optim.Adagrad(0.1),
        strategy=st.RingAllReduce(workers=workers),
        dtype="float64",
    )
    options = {"batch_size": 200, "checkpoint": checkpoint, "verbose": False}
    model = trainer.fit(id_rows(spark), epochs=epochs, **options)
    if save:
        model.save(save, overwrite=True)
    return summary(model) | {"predictions": model.predict(np.arange(2000) * 250)}


def score_table(spark, path):
    scored = st.load(path).transform(id_rows(spark)).select("features", "prediction").collect()
    return np.array([row.prediction for row in sorted(scored)])


def survey_executor(spark):
    def survey(batches):
        names = "numpy", "pyarrow", "pandas", "fsspec", "cloudpickle", "cryptography", "tests"
        found = {
            "python": sys.executable,
            "modules": [name for name in names if importlib.util.find_spec(name)],
            "sparktrain": importlib.util.find_spec("sparktrain").origin,
            "path": sys.path,
        }
        yield pa.record_batch([pa.array([json.dumps(found)])], ["found"])

    return json.loads(spark.range(1, numPartitions=1).mapInArrow(survey, "found string").first()[0])


def command_line(spark, words):
    from sparktrain.cli.app import main

    sys.argv = ["sparktrain", *words.split(), "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main()
    return json.loads(output.getvalue())


def application_id(spark):
    return spark.sparkContext.applicationId


def configure(spark, **settings):
    for name, value in settings.items():
        spark.conf.set(f"spark.sparktrain.{name}", value)


def executors(spark):
    """For each executor so far, None while it runs, and then Spark's reason for its end."""
    listed = spark.sparkContext._jsc.sc().statusStore().executorList(False)
    every = (listed.apply(at) for at in range(listed.size()))
    return {
        one.id(): None if one.isActive() else one.removeReason().get()
        for one in every
        if one.id() != "driver"
    }


def answer(spark, request):
    function, arguments, keywords = pickle.loads(request.read_bytes())
    try:
        reply = pickle.dumps((globals()[function](spark, *arguments, **keywords), None))
    except Exception as error:
        is_ours = isinstance(error, st.SparkTrainError)
        sent = type(error)(str(error)) if is_ours else RuntimeError(repr(error))
        reply = pickle.dumps((traceback.format_exc(), sent))
    request.with_suffix(".draft").write_bytes(reply)
    request.with_suffix(".draft").rename(request.with_suffix(".reply"))


def serve(folder):
    from pyspark.sql import SparkSession

    if container := os.environ.get("CONTAINER_ID"):
        # On one host, a lock's holder is seen to be dead at once. Attempts seldom share a host.
        socket.gethostname = lambda: container
    spark = SparkSession.builder.getOrCreate()
    while not (folder / "end").exists():
        for request in folder.glob("*.request"):
            if not request.with_suffix(".reply").exists():
                answer(spark, request)
        time.sleep(0.1)
    spark.stop()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
