"""Tables that are summed as one keep their own rows."""

import numpy as np
import pytest

from sparktrain import nn
from sparktrain._util.arrays import SparseRows
from sparktrain.worker.groups import FlatParameters
from sparktrain.worker.step import ReplicaResult
from sparktrain.worker.tables import ReplicatedTables
from tests.offline import dist_belief_offline, fit_offline
from tests.problems import bits, spec_of
from tests.ranks import run_ranks

SHAPES = {"a": (5, 2), "b": (3, 3), "c": (4, 2), "d": (1, 2)}
SPEC = spec_of(nn.Branches({name: nn.Embedding(*shape) for name, shape in SHAPES.items()}))


def gradients(seed):
    """Some have no rows."""
    rng, found = np.random.default_rng(seed), {}
    for name, (rows, width) in SHAPES.items():
        ids = rng.integers(0, rows, rng.integers(7))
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


class Shifted(nn.Embedding):
    """Adds `shift` to the id of every other row of its gradient."""

    shift = 0

    def backward(self, grad):
        super().backward(grad)
        self.weight.grad.indices[::2] += self.shift


def fit_shifted(fit, shift, **options):
    first = Shifted(5, 3)
    first.shift = shift
    spec = spec_of(nn.Branches({"a": first, "b": nn.Embedding(5, 3)}, join="sum"))
    table = {"ids": np.arange(40) % 5, "label": np.arange(40) % 3}
    return fit(spec, table, features={"a": "ids", "b": "ids"}, workers=2, epochs=3, **options)


@pytest.mark.parametrize(
    ("fit", "options"), [(fit_offline, {}), (dist_belief_offline, {"local_steps": 1})]
)
def test_ids_may_count_from_the_end(fit, options):
    from_end, plain = (fit_shifted(fit, shift, **options).state.weights for shift in (-5, 0))
    assert bits(from_end) == bits(plain)


def test_an_id_past_a_table_does_not_reach_the_next():
    with pytest.raises(IndexError):
        fit_shifted(fit_offline, 5)
