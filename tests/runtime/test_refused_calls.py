"""A platform whose allow-list lets only PySpark itself call the JVM."""

import sys

import pytest
from py4j.java_gateway import JavaClass, JavaMember
from py4j.protocol import Py4JError

import sparktrain as st
from sparktrain.runtime.base import Platform
from sparktrain.runtime.spark.frames.folders import open_folder
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.problems import bits, classes
from tests.runtime.fits import another_job, frame, trainer


def refuse_private_calls(monkeypatch):
    """Returns the names of our functions that are refused, as they are."""
    refused = set()

    def guarded(call):
        def unless_ours(self, *arguments):
            caller = sys._getframe(1)
            if caller.f_globals["__name__"].startswith("sparktrain."):
                refused.add(caller.f_code.co_name)
                raise Py4JError("py4j.security.Py4JSecurityException: Method is not whitelisted")
            return call(self, *arguments)

        return unless_ours

    for kind in (JavaClass, JavaMember):
        monkeypatch.setattr(kind, "__call__", guarded(kind.__call__))
    monkeypatch.setattr(Platform, "shares_disk", False)
    return refused


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
@pytest.mark.slow
def test_a_fit_has_the_same_bits(spark, monkeypatch, kind):
    def fit():
        model = trainer(strategy=kind(workers=2)).fit(df, epochs=2, validation=df, verbose=False)
        return bits(model.weights), model.history[-1]["val_loss"], model.evaluate(df)

    df = frame(spark, classes(300))
    expected, cached = fit(), len(spark._jsc.getPersistentRDDs())
    refused = refuse_private_calls(monkeypatch)
    assert fit() == expected
    assert "hold_shuffle" in refused
    assert len(spark._jsc.getPersistentRDDs()) <= cached


@pytest.mark.slow
def test_slots_the_queue_and_folders_are_still_known(spark, configured, monkeypatch, tmp_path):
    refused = refuse_private_calls(monkeypatch)
    cluster = SparkRuntime(spark)
    assert (cluster.slots(), cluster.is_alive()) == (4, True)
    with (
        another_job(spark, tmp_path, 4),
        configured(queueTimeout="1s"),
        pytest.raises(st.ClusterError, match="No task slot was free"),
    ):
        trainer().fit(frame(spark, classes(10)), verbose=False)
    folder = open_folder(cluster, str(tmp_path / "out"))
    for rows in (3, 5):
        written = spark.range(rows).write
        folder.replace(folder.names(), lambda path, mode, to=written: to.parquet(path, mode))
        assert spark.read.parquet(str(tmp_path / "out")).count() == rows
    assert {"_scala_context", "hadoop_file_system"} <= refused
