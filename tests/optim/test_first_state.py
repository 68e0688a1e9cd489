"""An optimizer builds on the weights that it is given."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from tests.offline import dist_belief_offline, fit_offline
from tests.problems import assert_close

X = np.random.default_rng(0).normal(size=(24, 2))
IDS = np.arange(24) % 3
# A network, the weights with which it is right, and its rows.
DENSE = nn.Linear(2, 1, bias=False), [[3.0, -1.0]], {"features": X, "label": X @ [3, -1]}
SPARSE = nn.Embedding(4, 1), [[2.0], [0], [-2], [5]], {"features": IDS, "label": 2.0 - 2 * IDS}
OPTIMIZERS = [
    optim.FTRL(),
    optim.FTRL(0.1, beta=0.5, l1=0.3, l2=2.0),
    optim.FTRL(schedule=optim.ExponentialLR(0.5, unit="step")),
    optim.AdamWScheduleFree(1e-4),
]


def local_steps(*args, **options):
    return dist_belief_offline(*args, local_steps=2, **options)


def with_outer_ftrl(*args, **options):
    return local_steps(*args, outer_optimizer=optim.FTRL(), **options)


def spec_of(network, optimizer):
    return st.Trainer(network, loss=nn.MSELoss(), optimizer=optimizer, dtype="float64").spec


@pytest.mark.parametrize("fit", [fit_offline, local_steps, with_outer_ftrl])
@pytest.mark.parametrize(("network", "right", "table"), [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_weights_that_are_right_stay_so(optimizer, network, right, table, fit):
    spec, weights = spec_of(network, optimizer), {"weight": np.array(right)}
    last = fit(spec, table, workers=2, batch_size=6, start=spec.first_snapshot(weights))
    assert last.progress.step == 4
    assert_close(last.state.weights, weights, 1e-3)


def test_ftrl_goes_on_from_given_weights_as_adagrad_does():
    """Without penalties, the two are one algorithm."""
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    ftrl, adagrad = (
        fit_offline(spec_of(module, one), DENSE[2], epochs=5).state.weights
        for one in (optim.FTRL(0.1, beta=0.5), optim.Adagrad(0.1, eps=0.5))
    )
    assert_close(ftrl, adagrad, 1e-12)


@pytest.mark.parametrize("fit", [fit_offline, local_steps])
@pytest.mark.parametrize("in_state", [True, False])
def test_a_torch_optimizer_that_copies_the_weights_as_it_is_made(fit, in_state):
    torch = pytest.importorskip("torch")

    class Anchored(torch.optim.Optimizer):
        """Dual averaging around the first weights."""

        def __init__(self, module):
            super().__init__(module.parameters(), {"lr": 0.1})
            self.anchor = module.weight.detach().clone()
            if in_state:
                self.state[module.weight]["anchor"] = self.anchor

        def step(self):
            (weight,) = self.param_groups[0]["params"]
            state = self.state[weight]
            state["sum"] = state.get("sum", 0) + weight.grad
            weight.data.copy_(state.get("anchor", self.anchor) - 0.1 * state["sum"])

    _, right, table = DENSE
    spec = spec_of(torch.nn.Linear(2, 1, bias=False), st.TorchOptimizer(lambda x: Anchored(x)))
    start = spec.first_snapshot(weights := {"weight": np.array(right)})
    assert_close(
        fit(spec, table, workers=2, batch_size=6, start=start).state.weights, weights, 1e-9
    )
