import json
import subprocess
import sys

import pytest

from tests.runtime.task_cpus import threads_in_reused_workers

pytest.importorskip("threadpoolctl")


def test_a_task_with_one_cpu_uses_one_thread(spark, tmp_path):
    assert threads_in_reused_workers(spark, tmp_path) == [1]


@pytest.fixture(scope="module")
def with_two_cpus(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, "-m", "tests.runtime.task_cpus", tmp_path_factory.mktemp("threads")],
        cwd=tmp_path_factory.mktemp("session"),
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.cluster
def test_a_task_with_two_cpus_uses_two_threads(with_two_cpus):
    assert with_two_cpus["threads"] == [2]


@pytest.mark.cluster
def test_slots_are_cores_over_task_cpus(with_two_cpus):
    assert "needs 4 task slots at once, but this cluster has 2" in with_two_cpus["refusal"]
