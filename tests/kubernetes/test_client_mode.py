"""Deploy mode client, with the properties as they stand but for the image's name."""

import re
from types import SimpleNamespace

import pytest

from tests.kubernetes.applications import (
    assert_like_a_calm_local_fit,
    kinds,
    settings_in,
    switched_on,
)

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]
PROPERTIES = switched_on("spark.kubernetes.container.image")


@pytest.fixture(scope="module")
def seen(submit, kubelet):
    seen = SimpleNamespace()
    with submit("notebook", "client", PROPERTIES, ["calm", "deletion"]) as application:
        seen.pods = application.training("calm")
        pods = application.driver, *seen.pods
        seen.sockets = [kubelet.containers[pod].listening() for pod in pods]
        seen.calm = application.finish("calm")

        seen.victim = application.training("deletion")[-1]
        application.delete(seen.victim)
        application.wait(lambda: kubelet.containers[seen.victim].exit_code() is not None)
        seen.deletion = application.finish("deletion")
        (seen.settings,) = application.said("start", "settings")
    return seen


def test_a_ring_across_pods_computes_what_a_local_fit_does(seen):
    assert len(seen.pods) == 2
    assert kinds(seen.calm) == []
    assert_like_a_calm_local_fit(seen.calm["weights"])


def test_the_properties_apply(seen, kubelet):
    assert settings_in(PROPERTIES).items() <= seen.settings.items()
    (container,) = kubelet.pods[seen.victim]["spec"]["containers"]
    assert container["resources"]["limits"]["memory"] == "8Gi"


def test_python_listens_to_other_pods_only_on_the_ports_of_the_range(seen):
    addresses = [line.split()[3] for pod in seen.sockets for line in pod if '"python' in line]
    ports = [int(one.rpartition(":")[2]) for one in addresses if not re.match(r"127\.", one)]
    assert ports
    assert all(40000 <= port <= 40100 for port in ports)


def test_a_deleted_pod_costs_a_restart_and_no_bit(seen, kubelet):
    assert kubelet.containers[seen.victim].exit_code() == 143
    assert kinds(seen.deletion) == ["restart"]
    assert_like_a_calm_local_fit(seen.deletion["weights"])
    assert seen.deletion["weights"] == seen.calm["weights"]
