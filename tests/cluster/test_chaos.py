import pytest

from tests.cluster.chaos import MOMENTS, chaos

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_a_kill_at_each_kind_of_moment_changes_no_bit(tmp_path):
    pauses = chaos(tmp_path, kills=len(MOMENTS), seed=0)
    assert [len(seconds) for seconds in pauses.values()] == [5, 2]
