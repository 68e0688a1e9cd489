"""Layers and losses against PyTorch's of the same name, in float64. A new one adds a row."""

import numpy as np
import pyarrow as pa
import pytest

from sparktrain import nn, optim
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.binding import TrainableNetwork, bind, first_values
from sparktrain.nn.module import Context
from sparktrain.objective.objective import Objective
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.scorer import Scorer
from sparktrain.pytorch.losses.loss import TorchLoss
from tests.offline import fit_offline
from tests.problems import assert_close

torch = pytest.importorskip("torch")
FLOAT64, IMAGES = np.dtype("float64"), (2, 3, 7, 8)


class CrossNetwork(torch.nn.ModuleList):
    """Equation 1 of Wang et al. 2021, which torch doesn't have."""

    def __init__(self, width, layers=3):
        super().__init__(torch.nn.Linear(width, width) for _ in range(layers))

    def forward(self, x0):
        x = x0
        for linear in self:
            x = x0 * linear(x) + x
        return x


def cross_network(*arguments):
    return lambda nn: getattr(nn, "CrossNetwork", CrossNetwork)(*arguments)


# How to build it from either library's `nn`, and the shape of its input.
LAYERS = {
    "Linear": (lambda nn: nn.Linear(4, 3), (6, 4)),
    "Linear without bias": (lambda nn: nn.Linear(4, 3, bias=False), (6, 4)),
    "Linear over the last axis": (lambda nn: nn.Linear(4, 3), (6, 2, 4)),
    "CrossNetwork": (cross_network(4), (6, 4)),
    "CrossNetwork over the last axis": (cross_network(4, 1), (6, 2, 4)),
    "ReLU": (lambda nn: nn.ReLU(), (6, 4)),
    "Dropout of nothing": (lambda nn: nn.Dropout(0.0), (6, 4)),
    "Dropout of everything": (lambda nn: nn.Dropout(1.0), (6, 4)),
    "Tanh": (lambda nn: nn.Tanh(), (6, 4)),
    "Sigmoid": (lambda nn: nn.Sigmoid(), (6, 4)),
    "SiLU": (lambda nn: nn.SiLU(), (6, 4)),
    "GELU": (lambda nn: nn.GELU(), (6, 4)),
    "GELU by tanh": (lambda nn: nn.GELU("tanh"), (6, 4)),
    "Flatten": (lambda nn: nn.Flatten(), IMAGES),
    "Flatten some": (lambda nn: nn.Flatten(1, 2), IMAGES),
    "Unflatten": (lambda nn: nn.Unflatten(1, (2, -1)), (3, 6)),
    "Conv2d": (lambda nn: nn.Conv2d(3, 4, 3), IMAGES),
    "Conv2d of one channel": (lambda nn: nn.Conv2d(1, 4, 3, padding=1), (40, 1, 30, 30)),
    "Conv2d with all options": (
        lambda nn: nn.Conv2d(3, 2, (3, 2), (2, 3), (3, 1), 2, 1, False),
        IMAGES,
    ),
    "Conv2d of the same size": (lambda nn: nn.Conv2d(3, 2, (4, 3), padding="same"), IMAGES),
    "MaxPool2d": (lambda nn: nn.MaxPool2d(2), IMAGES),
    "MaxPool2d that overlaps": (lambda nn: nn.MaxPool2d(3, 2, 1), IMAGES),
    "MaxPool2d of ties": (
        lambda nn: nn.Sequential(nn.Conv2d(3, 2, 1, padding=2), nn.MaxPool2d(2)),
        IMAGES,
    ),
    "AvgPool2d": (lambda nn: nn.AvgPool2d((3, 2), (2, 1), 1), IMAGES),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(4), (6, 4)),
    "BatchNorm1d of sequences": (lambda nn: nn.BatchNorm1d(4, 0.1, 0.5, False), (6, 4, 3)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(3), IMAGES),
    "LayerNorm": (lambda nn: nn.LayerNorm(4), (6, 2, 4)),
    "LayerNorm of two axes": (lambda nn: nn.LayerNorm((2, 4), bias=False), (6, 2, 4)),
    "Sequential": (
        lambda nn: nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.ReLU(), nn.Linear(5, 2))),
        (6, 4),
    ),
}


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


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
    "CrossEntropyLoss with weights and smoothing": (
        lambda nn: nn.CrossEntropyLoss(tensor(1, 2, 0.5, 3), label_smoothing=0.2),
        (6, 4),
        1,
        lambda r: r.integers(0, 4, 6),
    ),
    "BCEWithLogitsLoss": (
        lambda nn: nn.BCEWithLogitsLoss(),
        (6, 1),
        50,
        lambda r: r.random((6, 1)),
    ),
    "BCEWithLogitsLoss of several labels": (
        lambda nn: nn.BCEWithLogitsLoss(tensor(1, 2, 3), pos_weight=tensor(4, 0.5, 1)),
        (6, 3),
        1,
        lambda r: r.random((6, 3)).round(),
    ),
    "L1Loss": (lambda nn: nn.L1Loss(), (6, 3), 1, lambda r: r.normal(size=(6, 3))),
    "HuberLoss": (lambda nn: nn.HuberLoss(delta=0.7), (6, 3), 1, lambda r: r.normal(size=(6, 3))),
    "MSELoss": (lambda nn: nn.MSELoss(), (6, 3), 1, lambda r: r.normal(size=(6, 3))),
}


@pytest.mark.parametrize("case", LAYERS)
def test_layer(case):
    (build, shape), rng = LAYERS[case], np.random.default_rng(0)
    described, theirs = build(nn), build(torch.nn).double()
    values = first_values(described, 0, FLOAT64)
    values |= {name: rng.normal(size=x.shape) for name, x in described.named_parameters().items()}
    theirs.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    gradients = {name: np.full_like(values[name], np.nan) for name in described.named_parameters()}
    context = Context(FLOAT64)
    context.training = True
    ours = TrainableNetwork(described, context, values, gradients).module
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
    assert_close({"y": ours.forward(x), "x": ours.backward(grad), **gradients}, expected, 1e-10)
    assert_close(values, {name: one.numpy() for name, one in theirs.state_dict().items()}, 1e-12)
    context.training = False
    np.testing.assert_allclose(ours.forward(x), theirs.eval()(their_x).detach(), atol=1e-12)


@pytest.mark.parametrize("case", LAYERS)
def test_layer_in_float32(case):
    (build, shape), outputs = LAYERS[case], []
    for dtype in map(np.dtype, ("float32", "float64")):
        layer = bind(build(nn), Context(dtype), first_values(build(nn), 0, dtype))
        outputs.append(layer.forward(np.random.default_rng(0).normal(0, 3, shape).astype(dtype)))
    assert outputs[0].dtype == np.float32
    np.testing.assert_allclose(*outputs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("wrapped", [False, True], ids=["ours", "torch's"])
@pytest.mark.parametrize("case", LOSSES)
def test_loss(case, wrapped):
    (build, shape, scale, draw), rng = LOSSES[case], np.random.default_rng(0)
    outputs, labels = scale * rng.normal(size=shape), draw(rng)
    their_outputs = torch.tensor(outputs, requires_grad=True)
    their_loss = build(torch.nn)(their_outputs, torch.tensor(labels))
    their_loss.backward()

    loss = TorchLoss(build(torch.nn)) if wrapped else build(nn)
    scorer, forward = Scorer(Objective(loss), nn.Identity(), {}), ForwardPass(outputs)
    scorer.infer_signature(forward, batch := Batch(outputs, labels))
    total, weight = scorer.score(forward, batch, 1.0, len(outputs)).losses
    gradient = forward.gradients()
    assert_close(
        {"loss": total / weight, "gradient": gradient / weight},
        {"loss": their_loss.item(), "gradient": their_outputs.grad.numpy()},
        1e-12,
    )


class Towers(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.users = torch.nn.Embedding(9, 3, 0, sparse=sparse)
        self.items, self.body = torch.nn.Linear(5000, 3), torch.nn.Linear(4, 4)

    def forward(self, user, item, extra):
        joined = torch.cat([self.users(user) * self.items(item), extra[:, None]], 1)
        return joined + self.body(joined)


@pytest.mark.parametrize("sparse", [False, True])
def test_branches_embeddings_residuals_and_sparse_input(sparse):
    towers = {"user": nn.Embedding(9, 3, 0, sparse=sparse), "item": nn.Linear(5000, 3)}
    branches = nn.Branches({"both": nn.Branches(towers, join="product"), "extra": nn.Identity()})
    network, rng = nn.Sequential(branches, nn.Residual(nn.Linear(4, 4))), np.random.default_rng(0)
    item = rng.normal(size=(40, 5000)) * (rng.random((40, 5000)) < 0.0005)
    assert not item.any(axis=1).all()
    table = {
        "user": rng.integers(0, 9, 40),
        "extra": rng.normal(size=40),
        "label": rng.normal(size=(40, 4)),
    }
    vectors = [
        {"type": 0, "size": 5000, "indices": row.nonzero()[0], "values": row[row != 0]}
        for row in item
    ]
    spec = TrainingSpec(network=network, loss=nn.MSELoss(), optimizer=optim.SGD(0.1), dtype=FLOAT64)
    features = {name: name for name in ("user", "item", "extra")}
    fitted = fit_offline(
        spec, table | {"item": pa.array(vectors)}, features=features, workers=3, epochs=3
    )

    theirs, start = Towers(sparse).double(), first_values(network, 0, FLOAT64)
    names = dict(zip(start, theirs.state_dict(), strict=True))
    theirs.load_state_dict({names[name]: torch.tensor(value) for name, value in start.items()})
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        outputs = theirs(*map(torch.tensor, (table["user"], item, table["extra"])))
        torch.nn.functional.mse_loss(outputs, torch.tensor(table["label"])).backward()
        optimizer.step()
    expected = {name: theirs.state_dict()[twin].numpy() for name, twin in names.items()}
    assert_close(fitted.state.weights, expected, 1e-12)
