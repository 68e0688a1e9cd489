"""Each kind of parameter group says who holds what, and `Cache` only loops over them."""

import collections

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.state.training import Section
from sparktrain.worker.reducer import CommConfig
from tests.offline import arrays, errors_offline, fit_offline
from tests.problems import assert_close, bits, classes, spec_of

IDS = {"features": np.arange(60)[:, None] % 9, "label": np.arange(60) % 3}


def torch_sgd(rate):
    torch = pytest.importorskip("torch")
    return st.TorchOptimizer(lambda module: torch.optim.SGD(module.parameters(), rate, 0.9))


def built_in():
    layers = nn.Embedding(9, 4), nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 3)
    return spec_of(nn.Sequential(*layers))


def of_torch():
    layers = pytest.importorskip("torch").nn
    module = layers.Sequential(layers.Linear(1, 4), layers.BatchNorm1d(4), layers.Linear(4, 3))
    return spec_of(module, optimizer=torch_sgd(0.1))


@pytest.mark.parametrize(("make_spec", "is_sharded"), [(built_in, True), (of_torch, False)])
def test_each_element_of_the_state_has_one_owner(make_spec, is_sharded):
    by_rank, spec = {}, make_spec()
    last = fit_offline(
        spec,
        IDS,
        workers=3,
        on_end=lambda cache: by_rank.update({cache.group.rank: cache.slices()}),
    )
    owners = collections.Counter(
        (key, start + at)
        for slices in by_rank.values()
        for key, _, start, values in slices
        for at in range(len(values))
    )
    state = [(key, x) for key, x in last.state.items() if key.section is not Section.TOTALS]
    assert owners == {(key, at): 1 for key, array in state for at in range(array.size)}
    for rank in (1, 2):
        assert bool(by_rank[rank]) == is_sharded
        assert {one.key.name for one in by_rank[rank]} <= spec.spans.keys()


@pytest.mark.parametrize("algorithm", ["ring", "halving_doubling", "hierarchical"])
def test_a_whole_gradient_is_summed_where_peers_read_it(algorithm):
    """Its slices are large enough to be read in shared memory, and not sent."""
    layers = pytest.importorskip("torch").nn
    module = layers.Sequential(layers.Linear(5, 4000), layers.Tanh(), layers.Linear(4000, 3))
    spec, options = spec_of(module, optimizer=torch_sgd(1e-3)), {"batch_size": 9, "epochs": 2}
    three = fit_offline(
        spec, classes(90), workers=3, comm=CommConfig(algorithm=algorithm), **options
    )
    assert_close(arrays(three), arrays(fit_offline(spec, classes(90), **options)), 1e-10)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_diverged_update_leaves_no_mark_on_an_unused_parameter(workers):
    """A rank tells of a divergence through its first weight, which no update saves if unused."""
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(5, 3))
    module.unused = torch.nn.Parameter(torch.ones(2))
    table = classes(20) | {"features": np.zeros((20, 5))}
    spec = spec_of(module, optimizer=optim.Adam(eps=0))
    errors, last = errors_offline(spec, table, workers=workers)
    assert [type(error) for error in errors] == [st.DivergenceError] * workers
    assert bits(last.state.weights) == bits(spec.first_snapshot().state.weights)


def test_the_warning_of_an_overlap_without_effect_points_at_the_fit():
    strategy = st.RingAllReduce(overlap=True)
    trainer = st.Trainer(
        nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1), strategy=strategy
    )
    with pytest.warns(UserWarning, match="overlap=True has no effect") as warned:
        trainer.fit(pa.table({"features": [0.0, 1.0], "label": [0.0, 1.0]}), verbose=False)
    assert warned[0].filename == __file__
