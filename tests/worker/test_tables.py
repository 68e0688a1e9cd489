"""Tables that are summed as one keep their own rows."""

from dataclasses import replace

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain._util.arrays import SparseRows
from sparktrain.kernels import library
from sparktrain.optim.optimizer import Step
from sparktrain.worker.groups import FlatParameters, Update
from sparktrain.worker.step import ReplicaResult
from sparktrain.worker.tables.optimizer import RowOptimizer
from sparktrain.worker.tables.replicated import ReplicatedTables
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


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("width", [1, 3, 16, 37])
def test_rowwise_adagrad_keeps_the_mean_square_of_each_row(width, kernels, monkeypatch):
    """The oracle is FBGEMM's rule, written out."""
    if not kernels:
        monkeypatch.setattr(library, "active", lambda: None)
    rng, adagrad = np.random.default_rng(0), optim.Adagrad(0.1, 0.2, 0.3, 0.4, 0.05, rowwise=True)
    table = rng.normal(size=(6, width))
    expected, sums, optimizer = table.copy(), np.full(6, 0.4), RowOptimizer(adagrad, table)
    for number, rows in enumerate([[1, 4], [], [0, 1, 5]], 1):
        gradient = rng.normal(size=(len(rows), width))
        for row, given in zip(rows, gradient, strict=True):
            decayed = 0.5 * given + 0.3 * expected[row]
            sums[row] += np.mean(decayed**2)
            expected[row] -= 0.1 / (1 + 0.2 * (number - 1)) * decayed / (sums[row] ** 0.5 + 0.05)
        before, steps = table.copy(), {id(adagrad): Step(number, 0.1, None)}
        assert optimizer.update(SparseRows(rows, gradient), Update(None, 0.5, steps, None, True))
    np.testing.assert_allclose(table, expected, atol=1e-14)
    np.testing.assert_allclose(optimizer.slots["sum"], sums[:, None], atol=1e-14)
    optimizer.roll_back()
    assert table.tolist() == before.tolist()


def test_rowwise_adagrad_takes_a_torch_table_on_any_device(device):
    torch = pytest.importorskip("torch")
    table = {"features": np.arange(40) % 5, "label": np.arange(40) % 3}
    ours = spec_of(
        nn.Branches({"input": nn.Embedding(5, 3)}), optimizer=optim.Adagrad(0.1, rowwise=True)
    )
    first = torch.tensor(ours.first_value("input.weight"))
    theirs = st.TorchModule(torch.nn.Embedding.from_pretrained(first, freeze=False, sparse=True))
    expected, found = (
        fit_offline(spec, table, features={"input": "features"}, epochs=3).state
        for spec in (ours, replace(ours, network=theirs))
    )
    assert found.optimizer["weight"]["sum"].shape == (5, 1)
    np.testing.assert_allclose(found.weights["weight"], expected.weights["input.weight"])
