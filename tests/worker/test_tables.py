"""Tables that are summed as one keep their own rows."""

import numpy as np
import pytest

from sparktrain import nn
from sparktrain._util.arrays import SparseRows
from sparktrain.collective.group import alone
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import ReplicaResult
from sparktrain.worker.tables import ReplicatedTables
from tests.problems import spec_of
from tests.ranks import run_ranks

SHAPES = {"a": (5, 2), "b": (3, 3), "c": (4, 2), "d": (1, 2)}
SPEC = spec_of(nn.Branches({name: nn.Embedding(*shape) for name, shape in SHAPES.items()}))


def gradients(seed):
    """Some have no rows, and ids may count from the end."""
    rng, found = np.random.default_rng(seed), {}
    for name, (rows, width) in SHAPES.items():
        ids = rng.integers(-rows, rows, rng.integers(7))
        found[f"{name}.weight"] = SparseRows(ids, rng.normal(size=(len(ids), width)))
    return found


def summed(group, by_replica):
    parameters = FlatParameters(SPEC)
    results = [ReplicaResult(1, None, tables, frozenset(), 0.0, False) for tables in by_replica]
    ReplicatedTables(SPEC, parameters, group).reduce(results)
    return parameters.row_gradients


def test_the_sums_are_those_of_dense_gradients():
    def work(group):
        return summed(group, [gradients(2 * group.rank + replica) for replica in range(2)])

    for sums in run_ranks(3, work):
        for name, shape in SHAPES.items():
            expected = np.zeros(shape)
            for part in (gradients(seed)[f"{name}.weight"] for seed in range(6)):
                np.add.at(expected, part.indices, part.rows)
            total = sums[f"{name}.weight"]
            assert total.indices.tolist() == np.flatnonzero(expected[:, 0]).tolist()
            np.testing.assert_allclose(total.rows, expected[total.indices], atol=1e-12)


def test_an_id_past_a_table_does_not_reach_the_next():
    wrong = gradients(0) | {"a.weight": SparseRows([5], np.ones((1, 2)))}
    with pytest.raises(IndexError):
        summed(alone(), [wrong])
