import pytest

from tests.cluster.chaos import chaos
from tests.cluster.faults import KINDS

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def test_each_kind_of_fault_leaves_the_calm_result(tmp_path):
    names = ["DistBelief", "torch in the ring", "an estimator"]
    tally = chaos(tmp_path, faults=9, seed=0, per_fit=3, allocations=["dynamic"], names=names)
    assert (set(tally["kind"]), set(tally["fit"])) == (set(KINDS), set(names))
