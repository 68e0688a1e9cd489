"""Every optimizer goes through the same checks. A new one adds a row."""

import numpy as np
import pytest
from numpy.linalg import norm

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.collective.group import alone
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.worker.dense import ReplicatedDense
from sparktrain.worker.groups import FlatParameters, update_groups
from sparktrain.worker.reducer import Reducer
from sparktrain.worker.step import StepSums
from tests.offline import arrays, fit_offline
from tests.problems import assert_close, classes, mlp

# Each is compared with the class of the same name in torch.optim, given the same arguments.
OPTIMIZERS = [
    optim.SGD(),
    optim.SGD(0.1, 0.9),
    optim.SGD(0.1, 0.9, 0.3, 0.01),
    optim.SGD(0.1, momentum=0.5, nesterov=True, weight_decay=0.01),
    optim.Adam(),
    optim.Adam(0.01, (0.5, 0.9), 1e-3, 0.1),
    optim.AdamW(),
    optim.AdamW(0.01, weight_decay=0.2),
    optim.Adamax(),
    optim.Adamax(0.01, (0.5, 0.9), 1e-3, 0.1),
    optim.Adagrad(),
    optim.Adagrad(0.1, 0.01, 0.1, 0.5, 1e-3),
    optim.RMSprop(),
    optim.RMSprop(0.01, 0.9, 1e-3, 0.1, 0.5, True),
    optim.Adadelta(),
    optim.Adadelta(0.5, 0.8, 1e-3, 0.001),
]
FTRL, LARS, LAMB = (
    optim.FTRL(0.1, 1.0, 0.5, 0.2),
    optim.LARS(0.5, 0.9, 0.1),
    optim.LAMB(0.1, weight_decay=0.1),
)
SCHEDULE_FREE = optim.AdamWScheduleFree(0.1, (0.8, 0.9), 1e-3, 0.1, warmup_steps=4, l2=0.3)


def ftrl(w, gradients):
    z, n = 0, 0
    for g in gradients:
        z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / 0.1 * w, n + g**2
        w = np.where(abs(z) <= 0.5, 0, -(z - np.sign(z) * 0.5) / ((1 + np.sqrt(n)) / 0.1 + 0.2))
    return w


def lars(w, gradients):
    v = 0
    for g in gradients:
        v = 0.9 * v + 0.5 * 1e-3 * norm(w) / (norm(g) + 0.1 * norm(w)) * (g + 0.1 * w)
        w = w - v
    return w


def lamb(w, gradients):
    m, v = 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        r = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.1 * w
        w = w - 0.1 * norm(w) / norm(r) * r
    return w


def schedule_free(w, gradients):
    v, z, path = 0, w, []
    for t, g in enumerate(gradients, 1):
        g = g + 0.3 * w
        v = 0.9 * v + 0.1 * g**2
        z = z - 0.1 * min(t / 4, 1) * (g / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + 0.1 * w)
        path.append(z)
        w = 0.8 * np.average(path, axis=0, weights=range(1, t + 1)) + 0.2 * z
    return w


PAPERS = {FTRL: ftrl, LARS: lars, LAMB: lamb, SCHEDULE_FREE: schedule_free}


def stepping(optimizer, weights, gradients):
    """Updates `weights` in place, yielding the optimizer's state after each step."""
    network = nn.Linear(len(weights), 1, bias=False)
    spec = TrainingSpec(
        network=network, loss=nn.MSELoss(), optimizer=optimizer, dtype=weights.dtype
    )
    parameters = FlatParameters(spec)
    parameters.weights = weights
    dense = ReplicatedDense(spec, parameters, alone(), Reducer())
    for step, gradient in enumerate(gradients):
        parameters.gradient[:] = gradient
        sums = StepSums(step, 1.0, 0.0, 1.0, 1, 0.0, frozenset())
        assert update_groups(spec, [dense], sums, Rates((optimizer.lr,), None), list)
        yield {one.key.slot: one.values for one in dense.state()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_weights_and_state_equal_pytorchs(optimizer):
    torch = pytest.importorskip("torch")
    weights, *gradients = np.random.default_rng(0).normal(size=(41, 40_000))  # two blocks
    theirs = torch.tensor(weights, requires_grad=True)
    args, kwargs = optimizer._arguments
    twin = getattr(torch.optim, type(optimizer).__name__)([theirs], *args, **kwargs)
    for gradient in gradients:
        theirs.grad = torch.tensor(gradient)
        twin.step()
    *_, state = stepping(optimizer, weights, gradients)
    np.testing.assert_allclose(weights, theirs.detach().numpy(), rtol=0, atol=1e-12)
    for slot, values in state.items():
        np.testing.assert_allclose(values, twin.state[theirs][slot].numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_dead_units_state_never_turns_denormal(optimizer):
    weights, least = np.zeros(8, np.float32), np.finfo(np.float32).tiny
    gradients = [np.logspace(0, -10, 8)] + [0.0] * 1100
    for step, state in enumerate(stepping(optimizer, weights, gradients)):
        for values in (weights, *state.values()):
            assert not ((values != 0) & (np.abs(values) < least)).any(), f"at step {step}"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.SGD(-1), "lr must be a number of at least 0, not -1"),
        (lambda: optim.SGD(float("nan")), "not nan"),
        (lambda: optim.SGD(nesterov=True), "nesterov needs a momentum"),
        (lambda: optim.Adam(betas=0.9), "betas must be a pair"),
        (lambda: optim.Adam(betas=(0.9, 1)), "below 1, not 1"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(st.ConfigurationError, match=message):
        build()


@pytest.mark.parametrize("optimizer", PAPERS, ids=repr)
def test_weights_equal_the_papers_formula(optimizer):
    weights, *gradients = np.random.default_rng(0).normal(size=(11, 40_000))
    expected = PAPERS[optimizer](weights, gradients)
    list(stepping(optimizer, weights, gradients))
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *PAPERS], ids=repr)
def test_sharded_over_three_ranks_it_equals_itself(optimizer):
    spec = TrainingSpec(
        network=mlp(), loss=nn.CrossEntropyLoss(), optimizer=optimizer, dtype=np.dtype("f8")
    )
    one, three = (arrays(fit_offline(spec, classes(30), workers=n, epochs=4)) for n in (1, 3))
    assert_close(three, one, 1e-10)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *PAPERS], ids=repr)
def test_a_sparse_table_changes_in_touched_rows_only_or_is_refused(optimizer):
    options = {"loss": nn.MSELoss(), "optimizer": optimizer}
    if optimizer in (LARS, LAMB):
        with pytest.raises(st.ConfigurationError, match="can't update the sparse parameter"):
            st.Trainer(nn.Embedding(5, 1), **options)
        return
    spec = st.Trainer(nn.Embedding(5, 1), **options).spec
    table = {"ids": np.array([1, 3, 3]), "label": np.array([5.0, -5.0, -6.0])}
    fitted = fit_offline(spec, table, features="ids", workers=2, epochs=3).state.weights
    changed = fitted["weight"] != spec.first_snapshot().state.weights["weight"]
    assert changed.reshape(-1).tolist() == [False, True, False, True, False]
