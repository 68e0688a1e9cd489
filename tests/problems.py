"""Small data sets and networks, and PyTorch's result on them."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim


def classes(rows, seed=0):
    """Five features, three classes that can be learned, and row weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5))
    return {"features": x, "label": x[:, :3].argmax(axis=1), "weight": rng.uniform(0.1, 3, rows)}


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), *middle, nn.Linear(8, 3))


def spec_of(network=None, **options):
    """The `TrainingSpec` of a trainer for `classes`, in float64."""
    defaults = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam(0.01), "dtype": "float64"}
    return st.Trainer(network or mlp(), **defaults | options).spec


def torch_mlp(weights):
    """`mlp()` in PyTorch and float64, with these weights."""
    torch = pytest.importorskip("torch")
    layers = torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    network = torch.nn.Sequential(*layers).double()
    network.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    return network


def torch_fit(start, table, optimizer, steps, *, weighted=False):
    """The weights of `mlp()` after full-batch steps with PyTorch's twin of `optimizer`."""
    torch = pytest.importorskip("torch")
    network, twin = torch_mlp(start), getattr(torch.optim, type(optimizer).__name__)
    args, kwargs = optimizer._arguments
    theirs = twin(network.parameters(), *args, **kwargs)
    return torch_steps(network, theirs, table, steps, weighted=weighted)


def torch_steps(
    network, optimizer, table, steps, *, weighted=False, clip_norm=None, scheduler=None
):
    """The weights after full-batch steps of PyTorch alone, on cross-entropy."""
    torch = pytest.importorskip("torch")
    x, y, weights = (torch.tensor(table[name]) for name in ("features", "label", "weight"))
    weights = weights if weighted else torch.ones_like(weights)
    for _ in range(steps):
        optimizer.zero_grad()
        losses = torch.nn.functional.cross_entropy(network(x), y, reduction="none")
        (losses @ weights / weights.sum()).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(network.parameters(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {name: value.numpy() for name, value in network.state_dict().items()}


def scores(outputs, labels, weights=None):
    """Cross-entropy and accuracy, computed plainly."""
    losses = np.log(np.exp(outputs).sum(axis=1)) - outputs[np.arange(len(labels)), labels]
    hits = outputs.argmax(axis=1) == labels
    return {
        "loss": np.average(losses, weights=weights),
        "accuracy": np.average(hits, weights=weights),
    }


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            actual[name], expected[name], rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )


def bits(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}
