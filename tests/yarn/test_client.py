"""Deploy mode client with conf/yarn.properties: HDFS, the shipped environment, and faults."""

import getpass

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import sparktrain as st
from tests.conftest import ROOT
from tests.problems import assert_close, bits
from tests.yarn.applications import CLIENT, ENVIRONMENT, FIREWALL, Application, properties
from tests.yarn.hadoop import NODE_MB, NODES

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def application(hadoop, bare_environment, tmp_path_factory):
    text = properties(*FIREWALL, *ENVIRONMENT, *CLIENT)
    with Application(hadoop, tmp_path_factory.mktemp("client"), text, bare_environment) as one:
        yield one


def assert_restarted(result, calm, kinds=("restart",)):
    assert {event["kind"] for event in result["events"]} == set(kinds), result["events"]
    assert_close(result["weights"], calm, 1e-9)


def await_loss(application, reason):
    application.wait_for(lambda: reason in str(application.losses()), f"a loss by {reason!r}")


def test_hdfs_paths_with_and_without_a_scheme(application, hadoop, calm):
    application.call("write_rows", "rows")
    paths = {"checkpoint": "hdfs:///client/checkpoints", "save": "/client/model"}
    result = application.call("fit", data="rows", **paths)
    assert result["events"] == []
    assert_close(result["weights"], calm, 1e-9)

    assert "_SUCCESS" in hadoop.names(f"/user/{getpass.getuser()}/rows")
    assert sorted(hadoop.names("/client")) == ["checkpoints", "model"]
    assert not [name for name in hadoop.names("/client/checkpoints") if "lock" in name]
    loaded = application.call("load", f"{hadoop.uri}/client/model")
    assert bits(loaded["weights"]) == bits(result["weights"])


def test_executors_have_only_numpy_and_pyarrow(application):
    application.call("fit", workers=1)
    found = application.call("survey_executor")
    assert found["python"].endswith("/environment/bin/python")
    assert found["modules"] == ["numpy", "pyarrow"]
    assert ".zip/sparktrain/" in found["sparktrain"]
    in_checkout = [entry for entry in found["path"] if entry.startswith(str(ROOT))]
    assert all(entry.endswith(".jar") for entry in in_checkout)  # Spark's own, from .venv


def test_the_command_line_reads_a_local_file_and_saves_to_hdfs(application, hadoop):
    table = pa.table({"x": np.arange(200) / 200, "y": np.arange(200) / 8})
    parquet.write_table(table, application.folder / "local.parquet")
    output = application.call("command_line", "train local.parquet --label y --epochs 1 --out cli")
    assert output.get("columns") == {"x": "number"}, output
    assert not (application.folder / "cli").exists()
    assert hadoop.names(f"/user/{getpass.getuser()}/cli")


def test_doctor_finds_no_problem(application):
    assert application.call("command_line", "doctor")["problems"] == []


def test_a_rank_dials_the_driver_within_the_port_range(application, hadoop):
    with application.crawling_fit("ports") as (rank, result):
        links = [x for one in hadoop.processes_of(rank["container"]) for x in one.net_connections()]
    result()
    assert any(link.raddr and 40000 <= link.raddr.port <= 40100 for link in links)


def test_a_killed_container(application, hadoop, calm):
    with application.crawling_fit("killed") as (rank, result):
        hadoop.kill_container(rank["container"])
    assert_restarted(result(), calm)
    await_loss(application, rank["container"])


def test_a_preempted_container(application, hadoop, calm):
    with application.crawling_fit("preempted") as (rank, result):
        hadoop.resize(rank["node"], 3072, preempt=True)  # which leaves room for the master
        hadoop.await_end_of(rank["container"])
        hadoop.resize(rank["node"], NODE_MB)
    assert_restarted(result(), calm)
    await_loss(application, f"{rank['container']} on host: {rank['node']} was preempted")


def test_a_container_that_is_killed_for_virtual_memory(application):
    with pytest.raises(st.ClusterError) as caught:
        application.call("fit", hoards=("virtual", 12 * 1024))
    assert caught.match(r"of virtual memory, where its container allows 16\.8 GB")
    assert caught.match(r"memoryOverhead=\d+g or more, or have yarn.nodemanager.vmem-check-enabled")


def test_a_lost_node(application, hadoop, calm):
    """Five ranks need both executors, and the other node has no room for a second."""
    (victim,) = set(NODES) - {application.attempts()[-1]["nodeId"].partition(":")[0]}
    application.wait_for(
        lambda: list(application.call("executors").values()).count(None) == 2, "two executors"
    )
    application.call("configure", slotTimeout="5s")
    with application.crawling_fit("lost", workers=5) as (_, result):
        hadoop.kill_node(victim)
    assert_restarted(result(), calm, ("restart", "resize"))
    assert "Going on with 4 workers instead of 5." in [x["message"] for x in result()["events"]]
