"""Short ways to make a DataFrame and to fit on it."""

import contextlib
import time
from pathlib import Path

import pyarrow as pa
from pyspark import InheritableThread

import sparktrain as st
from sparktrain import metrics, nn, optim
from tests.problems import mlp


def frame(spark, table):
    """The rows of `tests.problems.classes`, held by the JVM."""
    import pandas as pd

    rows = pd.DataFrame(table | {"features": list(table["features"])})
    before = spark.conf.get("spark.sql.execution.arrow.pyspark.enabled")
    spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    try:
        return spark.createDataFrame(rows, "features array<double>, label long, weight double")
    finally:
        spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", before)


def arrow_table(table):
    """The same rows for a fit without Spark."""
    return pa.table(table | {"features": list(table["features"])})


def trainer(network=None, *, workers=2, steps_per_round=None, **options):
    defaults = {
        "loss": nn.CrossEntropyLoss(),
        "optimizer": optim.Adam(0.01),
        "metrics": [metrics.Accuracy()],
        "strategy": st.RingAllReduce(workers=workers, steps_per_round=steps_per_round),
    }
    return st.Trainer(network or mlp(), **defaults | options)


class Recorder(st.Callback):
    def __init__(self):
        self.settings, self.steps, self.entries, self.ended = {}, [], [], []
        self.notices = []

    def on_notice(self, message):
        self.notices.append(message)

    def on_start(self, settings):
        self.settings = dict(settings)

    def on_progress(self, step, loss):
        self.steps.append(step)

    def on_epoch(self, entry):
        self.entries.append(entry)

    def on_end(self, model):
        self.ended.append(model)


@contextlib.contextmanager
def another_job(spark, folder, tasks):
    """Holds `tasks` slots, and must end well."""
    results, stop = [], folder / "stop"

    def hold(number):
        Path(folder, f"holding-{number}").touch()
        deadline = time.monotonic() + 90
        while not stop.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return number

    job = spark.sparkContext.parallelize(range(tasks), tasks).map(hold)
    thread = InheritableThread(lambda: results.extend(job.collect()))
    thread.start()
    while len(list(folder.glob("holding-*"))) < tasks:
        time.sleep(0.05)
    try:
        yield
    finally:
        stop.touch()
        thread.join()
    assert results == list(range(tasks))
