"""Executors of Spark's default size, 1 GiB of heap and 384 MiB more, which YARN holds them to.

Allocation is dynamic, so the ranks are ordinary tasks, whose loss fails no job of Spark's.
"""

import contextlib
import re

import numpy as np
import psutil
import pytest

import sparktrain as st
from tests.problems import assert_close
from tests.yarn import train
from tests.yarn.applications import CLIENT, DYNAMIC, ENVIRONMENT, Application, properties

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
SIZES = [f"spark.executor.{name}" for name in ("cores", "memory", "memoryOverhead")]


@pytest.fixture(scope="module")
def application(hadoop, bare_environment, tmp_path_factory):
    text = properties(*ENVIRONMENT, *CLIENT, *DYNAMIC, without=SIZES)
    two = [f"--conf spark.dynamicAllocation.{bound}Executors=2" for bound in ("min", "max")]
    folder = tmp_path_factory.mktemp("memory")
    with Application(
        hadoop, folder, text, bare_environment, *two, checks_virtual_memory=False
    ) as one:
        yield one


@pytest.fixture(scope="module")
def calm_table():
    return train.fit_table(None, 2, workers=1)


def test_the_default_overhead_does_for_a_small_fit(application, calm):
    result = application.call("fit")
    assert result["events"] == []
    assert_close(result["weights"], calm, 1e-9)


def test_doctor_finds_that_they_would_not_pass_the_check_of_virtual_memory(application):
    """The driver's yarn-site.xml leaves that check on, though these nodes have it off."""
    report = application.call("command_line", "doctor")
    assert "YARN kills an executor at" in str(report["problems"])


def test_rows_that_spill(application):
    application.call("configure", memory="16m")
    result = application.call("fit_wide_rows")
    expected = train.fit_wide_rows(None, workers=1)["weights"]
    assert result["events"] == []
    assert result["weights"].pop("1.spilled") > 30e6
    assert expected.pop("1.spilled") == 0
    assert_close(result["weights"], expected, 1e-9)


@pytest.fixture(scope="module")
def large(application):
    """A fit of one epoch, and the result of one that goes on from it, and saves over its model."""
    paths = {"checkpoint": "hdfs:///large/checkpoints", "save": "hdfs:///large/model"}
    application.call("fit_table", 1, **paths)
    return application.call("fit_table", 2, **paths)


def test_a_large_state_on_hdfs_resumes_and_overwrites_its_model(
    application, hadoop, large, calm_table
):
    assert [event["kind"] for event in large["events"]] == ["resume"]
    assert_close(large["weights"], calm_table["weights"], 1e-9)
    assert hadoop.size("/large/checkpoints/slices") > 2**26
    assert_close(application.call("load", "/large/model")["weights"], large["weights"], 0)


@pytest.mark.usefixtures("large")
def test_executors_map_a_large_model(application, hadoop, calm_table):
    predictions = application.call("score_table", "/large/model")
    np.testing.assert_allclose(predictions.ravel(), calm_table["predictions"].ravel(), atol=1e-6)
    mapped = []
    for process in hadoop.processes_of("container_"):
        with contextlib.suppress(psutil.NoSuchProcess):
            mapped += [x.size for x in process.memory_maps() if "/sparktrain-" in x.path]
    assert max(mapped) > 2**25
    assert application.losses() == []


def test_a_state_that_no_container_can_hold_is_refused(application):
    with pytest.raises(st.ConfigurationError) as caught:
        application.call("fit_table", 1, ids=32_000_000)
    assert caught.match(r"needs 1\.9 GiB .* its container of YARN .* allows 1\.4 GiB")
    assert application.losses() == []


def test_a_container_that_is_killed_for_memory_ends_the_fit(application):
    with pytest.raises(st.ClusterError) as caught:
        application.call("fit", hoards=("physical", 1400))
    assert caught.match(r"of physical memory, where its container allows 1\.4 GB")
    assert re.search(r"spark\.executor\.memoryOverhead=[1-3]g or more", str(caught.value))
    (loss,) = application.losses()
    assert "exceeding physical memory limits" in loss
