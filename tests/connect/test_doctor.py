import contextlib

import pytest

from sparktrain.cli.doctor import connect as checks
from sparktrain.cli.doctor import examine
from sparktrain.cli.doctor.findings import Findings
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.connect.servers import Gateway, connect

pytestmark = pytest.mark.connect


def test_doctor_needs_no_context(spark, configured):
    with configured(timeout="20s", queueTimeout="60s"):  # doctor sets these, and this unsets them
        report = examine(spark)
    assert report["problems"] == []
    assert report["executors"] == [report["driver"]]
    assert (report["cache"], report["relay"], "links" in report) == (True, True, True)
    assert "ignored_settings" not in report
    # The server runs in another folder than this client.
    (note,) = report["notes"]
    assert report["spark_folder"] in note
    assert report["driver_folder"] in note


def test_it_names_what_a_server_refuses(address):
    findings = Findings()
    with contextlib.ExitStack() as stack:
        gateway = Gateway(stack, address, "cache", "python")
        runtime = SparkRuntime(stack.enter_context(connect(gateway.address)))
        checks.check_cache(findings, runtime)
        assert checks.check_relay(findings, runtime)  # they meet in a barrier job
        runtime.platform = runtime.platform._replace(allocates_dynamically=True)
        assert not checks.check_relay(findings, runtime)
    assert gateway.refused == {"cache", "python"}
    assert (findings.facts, findings.problems) == ({"cache": False, "relay": False}, [])
    cache, relay, alone = findings.notes
    assert "refuses to cache" in cache
    assert "only between rounds. " in relay
    assert "only one worker trains" in alone
