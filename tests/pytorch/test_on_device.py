"""Weights, gradients, the loss and the optimizer's state stay on the device."""

import contextlib
import sys
import warnings

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.collective.group import alone
from sparktrain.data.columns import Batch
from sparktrain.strategies.build import build_cache
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions
from tests.offline import arrays, dist_belief_offline, fit_offline, step_on
from tests.optim.test_optimizers import OPTIMIZERS, PAPERS
from tests.problems import assert_close, mlp, torch_mlp
from tests.pytorch.modules import RECIPES, TABLE, network, torch, trainer_of
from tests.pytorch.traffic import Traffic

ROWS = 24


def bytes_of_a_step(spec, x, monkeypatch, parts=1):
    """What crosses in the third step of a lone worker."""
    traffic, start = Traffic(monkeypatch), spec.first_snapshot()
    labels = np.arange(len(x)) % 3
    batches = [Batch(x[at::parts], labels[at::parts], None) for at in range(parts)]
    cache = build_cache(spec, CommConfig(), alone(), Resources(1, ("0",)))
    with contextlib.closing(cache):
        cache.untrained.load_frozen(start.state.fill)
        cache.load(start.state.fill)
        rates = spec.rates(start.progress.position._replace(total_steps=10))
        for step in range(3):
            with traffic.counting():
                local = cache.compute(
                    [batches], StepOptions(step, 0, 1 / len(x), batch_rows=len(x))
                )
                cache.apply(local, cache.reduce(local), rates)
        crossed = traffic.bytes
        after = {one.key.name: one.values for one in cache.weight_slices()}
    assert any((after[name] != start.state.loaded().weights[name].ravel()).any() for name in after)
    return crossed


def wide(width):
    layers = torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 3)
    return torch.nn.Sequential(torch.nn.Linear(5, width).requires_grad_(False), *layers)


@pytest.mark.parametrize("parts", [1, 2, 6])
@pytest.mark.parametrize(
    "optimizer", [optim.AdamW(), optim.LAMB(), optim.SGD(0.1, 0.9), RECIPES["AdamW"]], ids=repr
)
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()], ids=repr)
def test_no_weight_crosses_in_a_step_of_one_worker(optimizer, parts, loss, as_gpu, monkeypatch):
    x, crossed = TABLE["features"][:ROWS], []
    for width in (16, 512):
        options = {"micro_batch_size": ROWS // parts, "clip_norm": 1.0, "clip_value": 0.5}
        spec = trainer_of(wide(width), optimizer, loss=loss, **options).spec
        crossed.append(bytes_of_a_step(spec, x, monkeypatch, parts))
    assert crossed[0] == crossed[1]
    assert x.nbytes <= crossed[0] < 3 * x.nbytes


def test_the_count_sees_weights_that_do_cross(as_gpu, monkeypatch):
    """Among built-in layers, a torch module's weights live on the host."""
    spec = trainer_of(nn.Sequential(st.TorchModule(wide(512)), nn.ReLU()), optim.Adam()).spec
    with pytest.warns(UserWarning, match="stay on the host"):
        assert bytes_of_a_step(spec, TABLE["features"][:ROWS], monkeypatch) > 2 * 512 * 512 * 8


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    "optimizer",
    [optim.Adam(), st.TorchOptimizer(lambda module: torch.optim.Adagrad(module.parameters()))],
    ids=repr,
)
def test_a_sparse_table_moves_only_its_touched_rows(optimizer, parts, as_gpu, monkeypatch):
    ids, row_bytes, crossed = np.arange(ROWS) * 2, 64 * 8, []
    for rows in (50, 20_000):
        table = torch.nn.Sequential(
            torch.nn.Embedding(rows, 64, sparse=True), torch.nn.Linear(64, 3)
        )
        spec = trainer_of(table, optimizer, micro_batch_size=ROWS // parts).spec
        crossed.append(bytes_of_a_step(spec, ids, monkeypatch, parts))
    assert crossed[0] == crossed[1]
    assert crossed[0] < 4 * ROWS * row_bytes


def on_both(spec, request, table=TABLE, fit=fit_offline, **options):
    """The same fit on the host, and on the CPU as a GPU."""
    on_host = fit(spec, table, **options)
    request.getfixturevalue("as_gpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # such as of a function that has no twin
        return on_host, fit(spec, table, **options)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *PAPERS], ids=repr)
def test_our_optimizers_have_the_same_weights_and_state_there(optimizer, request):
    spec = trainer_of(network(), optimizer, clip_value=0.1).spec
    on_host, on_device = on_both(spec, request, batch_size=8, epochs=6)
    assert_close(arrays(on_device), arrays(on_host), 1e-9)


def test_a_fit_moves_between_the_device_and_the_host(as_gpu):
    def spec(device):
        return trainer_of(st.TorchModule(network(), device=device), optim.AdamW(0.01)).spec

    snapshot = None
    for epochs, (device, workers) in enumerate([("auto", 1), ("cpu", 3), ("auto", 2)], 1):
        snapshot = fit_offline(
            spec(device), TABLE, epochs=2 * epochs, workers=workers, start=snapshot
        )
    assert_close(arrays(snapshot), arrays(fit_offline(spec("cpu"), TABLE, epochs=6)), 1e-12)


class Clipped(optim.Optimizer):
    """A user's, with functions that have a twin and one that has none."""

    def slots(self):
        return {"mean": 0.0}

    def update(self, weights, grad, state, step):
        state["mean"][:] = 0.5 * state["mean"] + np.where(grad > 0, 1.0, -0.5) * np.abs(grad) ** 0.5
        np.arctan(state["mean"], out=grad)
        weights -= step.lr * np.clip(grad, -0.3, None)


def test_a_users_optimizer_in_numpy_runs_there(request):
    spec = trainer_of(network(), Clipped(0.01)).spec
    on_host = fit_offline(spec, TABLE, epochs=4)
    request.getfixturevalue("as_gpu")
    with pytest.warns(UserWarning, match="arctan has no twin"):
        assert_close(arrays(fit_offline(spec, TABLE, epochs=4)), arrays(on_host), 1e-12)


TARGETS = {"label": np.abs(np.tanh(TABLE["features"][:, :3]))}
LOSSES = [
    (nn.CrossEntropyLoss(), {}),
    (nn.CrossEntropyLoss(weight=[1, 2, 5], label_smoothing=0.2), {}),
    (nn.BCEWithLogitsLoss(), TARGETS),
    (nn.BCEWithLogitsLoss(weight=[1, 2, 3], pos_weight=[3, 1, 0.5]), TARGETS),
    (nn.HuberLoss(delta=0.3), TARGETS),
    (nn.L1Loss(), TARGETS),
    (nn.MSELoss(), TARGETS),
]


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(("loss", "labels"), LOSSES, ids=[repr(loss) for loss, _ in LOSSES])
def test_our_losses_are_the_same_in_torch_as_in_numpy(loss, labels, weight, device):
    table, built_in = TABLE | labels, mlp()
    options = {"loss": loss, "micro_batch_size": 7}
    spec = trainer_of(built_in, optim.SGD(0.3), **options).spec
    twin = trainer_of(torch_mlp(spec.first_snapshot().state.weights), optim.SGD(0.3), **options)
    in_numpy, in_torch = (
        fit_offline(one, table, epochs=3, workers=2, weight=weight, validation=table)
        for one in (spec, twin.spec)
    )
    assert_close(arrays(in_torch), arrays(in_numpy), 1e-12)
    for key in ("loss", "val_loss"):
        expected = in_numpy.progress.history[-1][key]
        assert in_torch.progress.history[-1][key] == pytest.approx(expected, rel=1e-12)


def test_backward_flushes_denormals_and_leaves_the_thread_as_it_was():
    seen = []

    def loss(outputs, labels):
        if outputs.requires_grad:
            outputs.register_hook(lambda _: seen.append(sys.float_info.min / 2))
        return torch.nn.functional.cross_entropy(outputs, labels, reduction="sum"), len(labels)

    spec = trainer_of(network(), optim.SGD(), loss=loss).spec
    step_on(alone(), spec, Batch(TABLE["features"], TABLE["label"]), 1.0).close()
    assert seen[-1] == 0 < sys.float_info.min / 2


class Busy(torch.nn.Module):
    """An RNN, buffers, a table that `forward` rescales, and a sparse one."""

    def __init__(self):
        super().__init__()
        self.bounded = torch.nn.Embedding(4, 2, max_norm=0.5)
        self.sparse = torch.nn.Embedding(4, 3, sparse=True)
        self.rnn, self.norm = torch.nn.GRU(2, 3, batch_first=True), torch.nn.BatchNorm1d(3)

    def forward(self, x):
        ids = (x > 0).long() + 2 * (x.abs() > 1)
        return self.norm(self.rnn(self.bounded(ids))[0][:, -1]) + self.sparse(ids[:, 0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 3},
        {"workers": 2, "comm": CommConfig(replicas=2)},
        {"fit": dist_belief_offline, "workers": 2, "local_steps": 1},
        {"fit": dist_belief_offline, "workers": 2, "local_steps": 2},
    ],
    ids=["alone", "ring", "replicas", "gradients", "local SGD"],
)
def test_all_kinds_of_state_are_the_same_there(options, request):
    torch.manual_seed(0)
    spec = trainer_of(Busy(), optim.Adam(0.05), metrics=[metrics.Accuracy()]).spec
    on_host, on_device = on_both(
        spec, request, batch_size=24, epochs=2, validation=TABLE, **options
    )
    assert_close(arrays(on_device), arrays(on_host), 1e-7)
    for key in ("loss", "accuracy", "val_loss"):
        expected = on_host.progress.history[-1][key]
        assert on_device.progress.history[-1][key] == pytest.approx(expected, rel=1e-7)
