"""Layers and losses against PyTorch's of the same name, in float64. A new one adds a row."""

import numpy as np
import pytest

from sparktrain import nn
from sparktrain.nn.module import Context, bind, first_values
from tests.problems import assert_close

torch = pytest.importorskip("torch")
FLOAT64 = np.dtype("float64")

# How to build it from either library's `nn`, and the shape of its input.
LAYERS = {
    "Linear": (lambda nn: nn.Linear(4, 3), (6, 4)),
    "Linear without bias": (lambda nn: nn.Linear(4, 3, bias=False), (6, 4)),
    "Linear over the last axis": (lambda nn: nn.Linear(4, 3), (6, 2, 4)),
    "ReLU": (lambda nn: nn.ReLU(), (6, 4)),
    "Dropout of nothing": (lambda nn: nn.Dropout(0.0), (6, 4)),
    "Dropout of everything": (lambda nn: nn.Dropout(1.0), (6, 4)),
    "Sequential": (
        lambda nn: nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.ReLU(), nn.Linear(5, 2))),
        (6, 4),
    ),
}

# The same, the shape and scale of the outputs, and how to draw labels.
LOSSES = {
    "CrossEntropyLoss": (
        lambda nn: nn.CrossEntropyLoss(),
        (6, 4),
        1,
        lambda r: r.integers(0, 4, 6),
    ),
    "CrossEntropyLoss of huge logits": (
        lambda nn: nn.CrossEntropyLoss(),
        (6, 4),
        1000,
        lambda r: r.integers(0, 4, 6),
    ),
    "MSELoss": (lambda nn: nn.MSELoss(), (6, 3), 1, lambda r: r.normal(size=(6, 3))),
}


@pytest.mark.parametrize("case", LAYERS)
def test_layer(case):
    (build, shape), rng = LAYERS[case], np.random.default_rng(0)
    described, theirs = build(nn), build(torch.nn).double()
    values = first_values(described, 0, FLOAT64)
    theirs.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    gradients = {name: np.full_like(values[name], np.nan) for name in described.named_parameters()}
    context = Context(FLOAT64)
    context.training = True
    ours = bind(described, context, values, gradients)
    for _, module in ours.named_modules():
        module.needs_input_gradient = True

    x = rng.normal(size=shape)
    their_x = torch.tensor(x, requires_grad=True)
    their_y = theirs(their_x)
    grad = rng.normal(size=their_y.shape)
    their_y.backward(torch.tensor(grad))
    x.flags.writeable = grad.flags.writeable = False  # a layer may not change its arguments

    expected = {"y": their_y.detach().numpy(), "x": their_x.grad.numpy()}
    expected |= {name: one.grad.numpy() for name, one in theirs.named_parameters()}
    assert_close({"y": ours.forward(x), "x": ours.backward(grad), **gradients}, expected, 1e-12)


@pytest.mark.parametrize("case", LOSSES)
def test_loss(case):
    (build, shape, scale, draw), rng = LOSSES[case], np.random.default_rng(0)
    outputs, labels = scale * rng.normal(size=shape), draw(rng)
    their_outputs = torch.tensor(outputs, requires_grad=True)
    their_loss = build(torch.nn)(their_outputs, torch.tensor(labels))
    their_loss.backward()
    losses, gradient = build(nn)(outputs, labels)
    assert_close(
        {"loss": losses.mean(), "gradient": gradient / len(labels)},
        {"loss": their_loss.item(), "gradient": their_outputs.grad.numpy()},
        1e-12,
    )
