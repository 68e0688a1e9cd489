"""Slots as Spark counts them, on executors that have GPUs in name."""

import json

import pytest

import sparktrain as st
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.cluster.sessions import own_session
from tests.problems import classes
from tests.runtime.fits import Recorder, frame, trainer

pytestmark = pytest.mark.cluster


def test_one_gpu_among_eight_cores_is_one_slot(tmp_path):
    discover = tmp_path / "discover"
    discover.write_text(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': ['0']})}'\n")
    discover.chmod(0o755)
    settings = {
        "spark.worker.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": str(discover),
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
        "spark.executor.instances": "1",
        "spark.executor.cores": "8",
        "spark.task.cpus": "0.5",
    }
    with own_session("local-cluster[1,8,1024]", settings) as spark:
        recorder, df = Recorder(), frame(spark, classes(8000)).coalesce(1)
        model = trainer(strategy=st.RingAllReduce()).fit(df, callbacks=[recorder], verbose=False)
        runtime = SparkRuntime(spark)
        assert (runtime.jvm.slots(), runtime.offered_slots()) == (1, 1)
    assert (recorder.settings["workers"], model.history.events) == (1, [])
