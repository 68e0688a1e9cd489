"""What needs a session with settings of its own: encryption, an event log, and a wrong one."""

import json
import ssl

import pytest

import sparktrain as st
from sparktrain.collective.rendezvous.security import Credentials
from tests.cli.test_paths import run_command
from tests.cluster.sessions import own_session
from tests.problems import classes
from tests.runtime.fits import frame, trainer

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]


def test_sparks_encryption_turns_ours_on_and_the_log_has_descriptions_but_no_secret(
    tmp_path, monkeypatch
):
    secrets, create = [], Credentials.create

    def remember(**options):
        secrets.append((made := create(**options)).secret)
        return made

    def encrypted(group):
        return [isinstance(x.socket, ssl.SSLSocket) for x in group.engine.mesh.links.values()]

    monkeypatch.setattr(Credentials, "create", remember)
    settings = {
        "spark.authenticate": "true",
        "spark.network.crypto.enabled": "true",
        "spark.sparktrain.sharedMemory": "false",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
        "spark.eventLog.dir": str(tmp_path),
    }
    with own_session("local[2]", settings) as spark:
        assert st.run(spark, encrypted) == [[True], [True]]
        for kind in (st.RingAllReduce, st.DistBelief):
            trainer(strategy=kind(workers=2)).fit(frame(spark, classes(20)), verbose=False)
    (log,) = (path.read_text() for path in tmp_path.glob("local-*"))
    jobs = [event for event in map(json.loads, log.splitlines()) if "JobStart" in event["Event"]]
    assert len(jobs) > 5
    assert all(
        job["Properties"]["spark.job.description"].startswith("sparktrain: ") for job in jobs
    )
    assert len(secrets) == 2
    assert not any(secret.hex() in log or repr(secret)[2:-1] in log for secret in secrets)


def test_doctor_says_why_spark_refuses_dynamic_allocation_that_would_lose_shuffles(tmp_path):
    with own_session("local[1]"):  # or the job's settings would become the JVM's
        pass
    (tmp_path / "job.toml").write_text(
        "[spark]\nui.enabled = false\ndynamicAllocation.enabled = true\n"
        "dynamicAllocation.shuffleTracking.enabled = false\n"
    )
    words = f"doctor --config {tmp_path}/job.toml --master local-cluster[1,1,1024]"
    assert "shuffleTracking.enabled" in run_command(words, status=1)["error"]
