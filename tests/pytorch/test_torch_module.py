import copy
import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.nn.binding import bind
from sparktrain.nn.module import Context
from sparktrain.worker.reducer import CommConfig
from tests.offline import fit_offline
from tests.problems import assert_close, bits, classes, spec_of

torch = pytest.importorskip("torch")


class Awkward(torch.nn.Module):
    """Two inputs, a sparse table, and tied, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(7, 5, sparse=True)
        self.first, self.twin, self.frozen, self.unused = (torch.nn.Linear(5, 5) for _ in range(4))
        self.twin.weight, self.head = self.first.weight, torch.nn.Linear(5, 3)
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([True, True, False, True, True]))

    def forward(self, numbers, ids):
        self.calls = self.calls + self.training
        hidden = torch.tanh(self.first(numbers) + self.table(ids)) * self.mask
        return self.head(self.twin(self.frozen(hidden)))


TABLE = classes(50) | {"ids": np.arange(50) % 6}
ROWS = pa.table(TABLE | {"features": list(TABLE["features"])})
FEATURES = {"ids": "ids", "numbers": "features"}
DENSE = ("first", "twin", "unused", "head")


def awkward_trainer(module, **options):
    optimizers = {name: optim.AdamW(0.01, weight_decay=0.1) for name in DENSE}
    return st.Trainer(
        st.TorchModule(module),
        loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
        optimizer=optimizers | {"table": optim.Adam(0.05)},
        dtype="float64",
        **options,
    )


def trained_alone(module, steps):
    module = copy.deepcopy(module)
    dense = [one for name, one in module.named_parameters() if name.startswith(DENSE)]
    optimizers = (
        torch.optim.AdamW(dense, 0.01, weight_decay=0.1),
        torch.optim.SparseAdam([module.table.weight], 0.05),
    )
    x, ids, y = (torch.tensor(TABLE[name]) for name in ("features", "ids", "label"))
    for _ in range(steps):
        module.zero_grad()
        torch.nn.functional.cross_entropy(
            module(x, ids), y, torch.arange(1.0, 4).double()
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
    return module.eval()


def arrays(module):
    return {name: one.numpy().astype(float) for name, one in module.state_dict().items()}


def test_it_matches_single_process_torch(device):
    module = Awkward().double()
    before, spec = arrays(module), awkward_trainer(module).spec
    fitted = fit_offline(spec, TABLE, features=FEATURES, workers=3, epochs=5)
    trained = spec.network.trained_module(fitted.final_weights)
    assert_close(arrays(trained), arrays(trained_alone(module, 5)), 1e-10)
    assert trained.twin.weight is trained.first.weight
    assert bits(arrays(module)) == bits(before)


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(None, id="without Spark"),
        pytest.param(st.RingAllReduce(workers=2), id="ring", marks=pytest.mark.slow),
        pytest.param(st.DistBelief(workers=2, local_steps=1), id="rounds", marks=pytest.mark.slow),
    ],
)
def test_it_is_saved_and_loaded(strategy, request, tmp_path):
    df, module = ROWS, Awkward().double()
    if strategy:
        df = request.getfixturevalue("spark").createDataFrame(ROWS.to_pylist())
    model = awkward_trainer(module, strategy=strategy).fit(
        df, features=FEATURES, epochs=3, verbose=False
    )
    expected = trained_alone(module, 3)
    model.save(tmp_path)
    assert bits(st.load(tmp_path).weights) == bits(model.weights)
    with pytest.raises(st.StorageError, match="trust=True"):
        st.load(tmp_path).to_torch()
    loaded = st.load(tmp_path, trust=True)
    assert_close(arrays(loaded.to_torch()), arrays(expected), 1e-10)
    outputs = expected(torch.tensor(TABLE["features"]), torch.tensor(TABLE["ids"])).detach()
    inputs = {"numbers": TABLE["features"], "ids": TABLE["ids"]}
    np.testing.assert_allclose(loaded.predict(inputs), outputs, atol=1e-10)
    assert loaded.evaluate(df)["loss"] < model.history[0]["loss"]
    assert pickle.loads((tmp_path / "code.pkl").read_bytes()).keys() == {"network", "loss"}


def test_dropout_repeats_and_batch_norm_is_mirrored():
    layers = (
        torch.nn.Linear(5, 8),
        torch.nn.BatchNorm1d(8),
        torch.nn.Dropout(),
        torch.nn.Linear(8, 3),
    )
    network = st.TorchModule(torch.nn.Sequential(*layers))
    spec = st.Trainer(network, loss=nn.CrossEntropyLoss(), optimizer=optim.Adam()).spec
    one, other = (fit_offline(spec, TABLE, batch_size=25).state.weights for _ in range(2))
    assert bits(one) == bits(other)
    assert one["1.num_batches_tracked"] == 2
    assert one["1.running_mean"].all()


def test_autocast_and_a_function_as_the_loss():
    module, fits = torch.nn.Linear(5, 3), []
    for autocast in (None, "bfloat16"):
        network, loss = st.TorchModule(module, autocast=autocast), torch.nn.functional.cross_entropy
        spec = st.Trainer(network, loss=loss, optimizer=optim.SGD(0.5)).spec
        fits.append(fit_offline(spec, TABLE, epochs=3).state.weights)
    assert bits(fits[0]) != bits(fits[1])
    assert_close(*fits, 0.01)


def test_it_can_be_one_layer_among_ours():
    inner = st.TorchModule(torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 2)))
    assert nn.check_gradient(nn.Sequential(nn.Linear(5, 4), inner), TABLE["features"][:4]) < 1e-7


class Doubled(st.TorchModule):
    def run(self, x, method=None):
        return 2 * super().run(x, method)


@pytest.mark.parametrize("among_ours", [False, True])
def test_a_subclass_may_change_how_the_module_is_run(among_ours):
    wrapped = Doubled(module := torch.nn.Linear(5, 3))
    assert wrapped.original() is module
    assert pickle.loads(pickle.dumps(wrapped)).original() is None
    network = nn.Sequential(wrapped) if among_ours else wrapped
    trainer = st.Trainer(network, loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    model = trainer.fit(ROWS, verbose=False)
    weight, bias = model.weights.values()
    expected = 2 * (TABLE["features"] @ weight.T + bias)
    np.testing.assert_allclose(model.predict(TABLE["features"]), expected, atol=1e-5)


def test_format_3_pickled_no_changes_of_a_module_that_was_never_fitted():
    state = (wrapped := st.TorchModule(torch.nn.Linear(5, 3))).__getstate__()
    del state["_changes"]
    (restored := object.__new__(st.TorchModule)).__setstate__(state)
    assert repr(restored) == repr(wrapped)


def test_parameters_are_views_and_weights_are_not_shipped_twice():
    network = st.TorchModule(torch.nn.Linear(500, 500))
    values = {"weight": np.zeros((500, 500), np.float32), "bias": np.zeros(500, np.float32)}
    bound = bind(network, Context(np.dtype("float32")), values)
    assert bound.bound.module.weight.data_ptr() == values["weight"].ctypes.data
    network.shed_first_values()
    assert len(pickle.dumps(network)) < 10_000


def test_each_micro_batch_and_each_module_has_its_own_dropout_mask():
    masks = []

    class Notes(torch.nn.Module):
        def forward(self, x):
            if self.training:
                masks.append(torch.nn.functional.dropout(torch.ones(2, 64)).numpy().tobytes())
            return x

    network = nn.Sequential(st.TorchModule(Notes()), st.TorchModule(Notes()), nn.Linear(5, 3))
    for _ in range(2):
        fit_offline(spec_of(network, micro_batch_size=2), classes(12), batch_size=6)
    assert len(set(masks[:12])) == 12
    assert masks[12:] == masks[:12]


@pytest.mark.parametrize("edits", [False, True])
def test_replicas_take_turns_only_if_forward_changes_their_shared_weights(edits):
    threads = []

    class Notes(torch.nn.Linear):
        def forward(self, x):
            threads.append(threading.current_thread().name)
            if edits:
                self.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    spec = spec_of(st.TorchModule(Notes(5, 3)))
    fit_offline(spec, TABLE, epochs=3, comm=CommConfig(replicas=2))
    at_once = [name.startswith("sparktrain-replica") for name in threads]
    assert at_once == [False] * 2 + [not edits] * 4


def with_large_base(seed=0):
    torch.manual_seed(seed)
    base = torch.nn.Sequential(torch.nn.Linear(5, 500), torch.nn.Linear(500, 500))
    module = torch.nn.Sequential(base.requires_grad_(False), torch.nn.Linear(500, 3))
    return st.Trainer(module, loss=nn.CrossEntropyLoss(), optimizer=optim.Adam())


def test_a_checkpoint_can_do_without_frozen_weights(tmp_path):
    def fit(trainer, epochs, **options):
        return trainer.fit(ROWS, epochs=epochs, verbose=False, **options)

    checkpoint = st.Checkpoint(tmp_path, frozen=False)
    fit(with_large_base(), 2, checkpoint=checkpoint)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000
    with pytest.raises(st.ConfigurationError, match="other frozen weights"):
        fit(with_large_base(seed=1), 4, checkpoint=checkpoint)
    resumed = fit(with_large_base(), 4, checkpoint=checkpoint)
    assert [event["kind"] for event in resumed.history.events] == ["resume"]
    assert bits(resumed.weights) == bits(fit(with_large_base(), 4).weights)
