"""Every optimizer goes through the same checks. A new one adds a row."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.optim.optimizer import Moment
from sparktrain.training.recipe import Recipe
from sparktrain.training.updater import Updater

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
]


def stepping(optimizer, weights, gradients):
    """Updates `weights` in place, yielding the optimizer's state after each step."""
    network = nn.Linear(len(weights), 1, bias=False)
    recipe = Recipe(network=network, loss=nn.MSELoss(), optimizer=optimizer, dtype=weights.dtype)
    buffer = np.empty_like(weights)
    updater = Updater(recipe, weights, buffer, {}, [(0, len(weights))])
    for step, gradient in enumerate(gradients):
        buffer[:] = gradient
        updater.step(Moment(step), 1.0, {}, (), lambda numbers: None)
        yield {piece.key.split("/")[1]: piece.values for piece in updater.state_pieces(tables=True)}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_weights_and_state_equal_pytorchs(optimizer):
    torch = pytest.importorskip("torch")
    weights, *gradients = np.random.default_rng(0).normal(size=(41, 20_000))  # two blocks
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
