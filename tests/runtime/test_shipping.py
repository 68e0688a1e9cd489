"""Getting code to the executors."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparktrain as st
from sparktrain import nn
from sparktrain._util import version as _version
from sparktrain.runtime.spark import shipping
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer

NOTEBOOK_CELL = """
class Doubles(nn.Module):
    def forward(self, x):
        return x * FACTOR

    def backward(self, grad):
        return grad * FACTOR
"""


def cell(factor):
    namespace = {"__name__": "__main__", "nn": nn, "FACTOR": factor}
    exec(NOTEBOOK_CELL, namespace)
    return namespace["Doubles"]()


def test_a_layer_from_a_notebook_trains(spark, strategy):
    fitting = trainer(mlp(cell(2.0)), strategy=strategy(workers=2))
    model = fitting.fit(frame(spark, classes(40)), epochs=2, verbose=False)
    assert model.history[1]["loss"] < model.history[0]["loss"]


def test_a_layer_that_captures_the_session_is_refused_by_name(spark):
    with pytest.raises(st.ConfigurationError, match="refers to 'FACTOR', a SparkSession"):
        trainer(mlp(cell(spark))).fit(frame(spark, classes(4)))


def test_code_that_differs_and_cannot_be_shipped_names_interpreter_and_versions(spark, monkeypatch):
    st.run(spark, lambda group: None, workers=1)  # ships the real one
    monkeypatch.setattr(_version, "source_digest", lambda: "other")
    monkeypatch.setattr(_version, "__version__", "9.9")
    with pytest.raises(st.ConfigurationError) as caught:
        st.run(spark, lambda group: None, workers=1)
    assert str(caught.value).startswith(sys.executable)
    assert caught.match(rf"has sparktrain {st.__version__} .* the driver's 9.9")


def test_the_first_jobs_of_a_process_can_start_together(spark, monkeypatch):
    monkeypatch.setattr(shipping, "_shipped_to", weakref.WeakSet())
    monkeypatch.setattr(shipping, "archive_name", lambda: "sparktrain-together.zip")
    together = threading.Barrier(4)

    def first_job(number):
        together.wait(60)
        return st.run(spark, lambda group: number, workers=1)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(first_job, range(4))) == [[0], [1], [2], [3]]
    assert sum("sparktrain-together.zip" in path for path in spark.sparkContext.listFiles) == 1
