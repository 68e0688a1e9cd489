"""Deploy mode cluster, with every optional line of the properties, dynamic allocation among them.

The first submission ends with its driver's pod deleted, and the second resumes its checkpoint.
"""

from types import SimpleNamespace

import pytest

import sparktrain as st
from tests.kubernetes.applications import (
    assert_like_a_calm_local_fit,
    kinds,
    settings_in,
    switched_on,
)
from tests.kubernetes.control_plane import NAMESPACE

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]
PROPERTIES = switched_on("spark.")
POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
# Spark 4.3 gives executors the address of the driver's pod, and Spark 3.5 the name of its service.
BY_SERVICE = {"spark.kubernetes.executor.useDriverPodIP": "false"}
# Soon, and yet not in the moment between two jobs of a fit.
SOON_IDLE = {"spark.dynamicAllocation.executorIdleTimeout": "15s", "spark.locality.wait": "0s"}


def starting_with(executors):
    return f"{PROPERTIES}spark.executor.instances {executors}\n"


@pytest.fixture(scope="module")
def first(submit, api, kubelet):
    seen, scenarios = SimpleNamespace(), ["growth", "drain", "resume"]
    with submit("first", "cluster", starting_with(1), scenarios) as application:
        seen.pods = application.training("growth")
        (seen.policy,) = api.request("GET", POLICIES)["items"]
        seen.growth = application.finish("growth")

        seen.drained = application.training("drain")[0]
        application.delete(seen.drained)
        application.notice("drain", "Leaving executor")
        seen.drain = application.finish("drain")
        application.wait(lambda: kubelet.containers[seen.drained].exit_code() is not None)

        application.training("resume")
        application.wait(lambda: list(kubelet.claim("runs").glob("checkpoint/*/checkpoint.json")))
        application.delete(application.driver)
        driver = kubelet.containers[application.driver]
        application.wait(lambda: driver.exit_code() is not None)
        seen.exit_code = driver.exit_code()
        (seen.settings,) = application.said("start", "settings")
    return seen


@pytest.fixture(scope="module")
def second(submit, kubelet, first):
    seen, scenarios = SimpleNamespace(), ["no-scheme", "memory", "resume"]
    with submit(
        "second", "cluster", starting_with(0), scenarios, BY_SERVICE | SOON_IDLE
    ) as application:
        seen.no_scheme = application.finish("no-scheme")

        seen.killed = application.training("memory")[0]
        kubelet.kill_for_memory(seen.killed)
        seen.memory = application.wait(lambda: application.said("memory", "outcome"))[0]

        seen.resume = application.finish("resume")
        application.wait(lambda: not application.executors_left())
        seen.resumed_on = application.with_ranks("resume")
        seen.phase_when_released = application.phase()
        application.stop()
        (seen.settings,) = application.said("start", "settings")
    return seen


def test_the_driver_runs_in_a_pod_behind_its_service_with_every_line(second):
    assert settings_in(starting_with(0)).items() <= second.settings.items()
    assert second.settings["spark.driver.host"].endswith(f"-driver-svc.{NAMESPACE}.svc")


def test_a_ring_gets_its_pods_from_dynamic_allocation(first):
    assert first.settings["spark.executor.instances"] == "1"
    assert len(first.pods) == 2
    assert kinds(first.growth) == []
    assert_like_a_calm_local_fit(first.growth["weights"])


def test_dynamic_allocation_takes_the_pods_back_after_a_fit(second):
    """The fixture waits for that, which a shuffle or a cache left behind would prevent."""
    assert second.resumed_on
    assert second.phase_when_released == "Running"


def test_sparks_own_network_policy_leaves_every_port_open_among_its_pods(first):
    (rule,) = first.policy["spec"]["ingress"]
    assert "ports" not in rule
    assert [list(one["podSelector"]["matchLabels"]) for one in rule["from"]] == [
        ["spark-app-selector"]
    ]


def test_with_decommissioning_a_deleted_pod_costs_no_step(first):
    """The fixture waits for the pod's end."""
    assert kinds(first.drain) == ["decommission"]
    assert_like_a_calm_local_fit(first.drain["weights"])


def test_a_second_submission_resumes_from_the_volume(first, second, kubelet):
    assert first.exit_code == 143
    assert kinds(second.resume) == ["resume"]
    assert 0 < second.resume["events"][0]["step"] < 100
    assert_like_a_calm_local_fit(st.load(kubelet.claim("runs") / "model", trust=True).weights)


def test_a_path_on_the_disk_of_the_drivers_pod_is_refused(second):
    assert "deploy mode cluster" in second.no_scheme["error"]


def test_a_pod_that_is_killed_for_memory_gives_the_setting_and_a_value(second):
    assert "OOMKilled" in second.memory["error"]
    assert "spark.executor.memoryOverhead=12g" in second.memory["error"]


def test_a_ring_gets_its_workers_from_the_pods_of_one_slot_that_spark_starts_then(second, kubelet):
    one_core = {"name": "SPARK_EXECUTOR_CORES", "value": "1"}
    specs = [kubelet.pods[pod]["spec"]["containers"][0] for pod in second.resumed_on]
    assert [one_core in spec["env"] for spec in specs] == [True, True]
