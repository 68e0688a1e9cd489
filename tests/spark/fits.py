"""Short ways to make a DataFrame and to fit on it."""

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
