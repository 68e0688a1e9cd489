"""Deploy mode cluster with conf/yarn.properties, and its lines for dynamic allocation."""

import getpass

import pytest

from tests.problems import assert_close, bits
from tests.yarn.applications import DYNAMIC, ENVIRONMENT, Application, properties

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def application(hadoop, driver_environment, tmp_path_factory):
    """It starts with no executor."""
    text = properties(*ENVIRONMENT, *DYNAMIC, without=["spark.executor.instances"])
    folder = tmp_path_factory.mktemp("cluster")
    with Application(hadoop, folder, text, driver_environment, "--deploy-mode cluster") as one:
        yield one


def has_checkpoint(hadoop, folder):
    steps = (name for name in hadoop.names(folder) if name.startswith("step"))
    return any("checkpoint.json" in hadoop.names(f"{folder}/{name}") for name in steps)


def test_the_second_attempt_of_the_master_resumes(application, hadoop, calm):
    assert application.call("executors") == {}
    paths = {"checkpoint": "run/checkpoints", "save": "run/model"}
    folder = f"/user/{getpass.getuser()}/run/checkpoints"
    with application.crawling_fit("master", **paths) as (_, result):
        application.wait_for(lambda: has_checkpoint(hadoop, folder), "a checkpoint")
        hadoop.kill_container(application.attempts()[0]["containerId"])
        assert [name for name in hadoop.names(folder) if "lock" in name]
    (event,) = result()["events"]
    assert (event["kind"], event["step"]) == ("resume", 100)
    assert len(application.attempts()) == 2
    assert "another process still writes" in (application.folder / "master/notices").read_text()
    assert_close(result()["weights"], calm, 1e-9)
    assert bits(application.call("load", "run/model")["weights"]) == bits(result()["weights"])


def test_the_ring_leaves_a_decommissioned_node_and_loses_no_step(application, hadoop, calm):
    notices = application.folder / "leaving" / "notices"
    with (
        application.crawling_fit("leaving") as (rank, result),
        hadoop.decommissioning(rank["node"]),
    ):
        application.wait_for(
            lambda: notices.exists() and "going away" in notices.read_text(), "the ring to leave"
        )
        notices.with_name("go").touch()
        assert [event["kind"] for event in result()["events"]] == ["decommission"]
    assert_close(result()["weights"], calm, 1e-9)


def test_the_application_ends_well(application):
    assert application.finish() == 0
    assert application.report()["finalStatus"] == "SUCCEEDED"
