"""Why conf/yarn.properties turns the shuffle service off. test_cluster.py tries that advice."""

import pytest

from tests.yarn.applications import DYNAMIC, Application, properties

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_spark_ignores_decommissioning_beside_the_shuffle_service(hadoop, tmp_path):
    """The master decides that as it starts, so no executor is needed."""
    text = properties(*DYNAMIC, without=["spark.executor.instances"])
    service = "--conf spark.shuffle.service.enabled=true"
    with Application(hadoop, tmp_path, text, None, service) as application:
        application.wait_for(
            lambda: "SPARK-39018" in hadoop.container_logs(application.id), "the master's warning"
        )
        log = hadoop.container_logs(application.id)
    assert (
        "Decommissioning is supported only when spark.shuffle.service.enabled is set to false"
        in log
    )
