"""Kills in the middle of writes. They run in a process of their own, which may fork."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "kills", [pytest.param(4, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.soak)]
)
@pytest.mark.timeout(1200)
def test_each_kill_resumes_to_a_calm_fits_bits(kills):
    command = [sys.executable, "-m", "tests.cluster.kills", str(kills)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("killed the driver") == result.stdout.count("killed a") == kills / 2
