"""A torch module gives what plain PyTorch gives: after a fit, a resume, and a save and load."""

import copy
import functools
import io
import pickle
import random
import sys
import threading

import cloudpickle
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import sparktrain as st  # noqa: E402
from sparktrain import optim, triggers  # noqa: E402
from sparktrain.data.columns import Columns, Encoding  # noqa: E402
from sparktrain.fit.schedule import FitSchedule  # noqa: E402
from sparktrain.nn.module import keep_fitted  # noqa: E402
from sparktrain.worker.reducer import CommConfig  # noqa: E402
from tests.conftest import ROOT  # noqa: E402
from tests.offline import dist_belief_offline, fit_offline  # noqa: E402
from tests.pytorch import awkward, stored_module  # noqa: E402
from tests.pytorch.awkward import OPTIMIZERS, PARTS, WIDTH, network  # noqa: E402
from tests.pytorch.test_torch_optimizer import stored  # noqa: E402

RNG = np.random.default_rng(5)
TABLE = {"features": RNG.normal(size=(14, WIDTH)), "label": RNG.normal(size=(14, WIDTH))}
X, Y = map(torch.tensor, TABLE.values())
STEPS, RATE = 5, 0.1
RING, REPLICAS = {"workers": 3}, {"workers": 2, "comm": CommConfig(replicas=2)}
GRADIENTS, LOCAL_STEPS = {"workers": 2, "local_steps": 1}, {"workers": 1, "local_steps": 2}
WAYS = {"ring": RING, "replicas": REPLICAS, "gradients": GRADIENTS, "local steps": LOCAL_STEPS}


def sgd(module):
    return torch.optim.SGD(module.parameters(), RATE)


def trainer_of(module, make=None, **options):
    optimizer = st.TorchOptimizer(make) if make else optim.SGD(RATE)
    options = {"loss": torch.nn.MSELoss(), "dtype": "float64"} | options
    return st.Trainer(module, optimizer=optimizer, **options)


def shipped_spec(module, make=None, **options):
    return cloudpickle.loads(cloudpickle.dumps(trainer_of(module, make, **options).spec))


def fit(spec, way, **options):
    run = dist_belief_offline if "local_steps" in way else fit_offline
    return run(spec, TABLE, **{"epochs": STEPS, "validation": TABLE} | way | options)


def model_of(spec, snapshot):
    spec, final = copy.deepcopy(spec), snapshot.final_weights
    keep_fitted(spec.root, final)
    parts = {"network": spec.network, "loss": spec.loss, "metrics": []}
    weights, columns = (
        {x: final[x] for x in spec.owners},
        Columns(Encoding("features"), "label", None),
    )
    return st.Model(parts, weights, spec.dtype, columns, st.History([]))


def plain(module, make=None, steps=STEPS, x=X):
    optimizer = (make or sgd)(module)
    getattr(optimizer, "train", int)()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x).double(), Y).backward()
        optimizer.step()
    getattr(optimizer, "eval", int)()
    return module.eval()


def assert_as_in_pytorch(model, expected):
    """It has the same tensors, of the same types, and computes the same."""
    found, close = model.to_torch(), {"rtol": 1e-9, "atol": 1e-9}
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), **close)
    kinds = [
        [(vars(x).keys(), x.requires_grad) for x in one.parameters()] for one in (found, expected)
    ]
    assert kinds[0] == kinds[1]
    with torch.no_grad():
        torch.testing.assert_close(found(X), expected(X), **close)
        np.testing.assert_allclose(model.predict(TABLE["features"]), expected(X), **close)


def check(names, make, way, folder):
    spec, expected = shipped_spec(network(*names), make), plain(network(*names), make)
    whole = fit(spec, way)
    assert_as_in_pytorch(model_of(spec, whole), expected)
    wanted = torch.nn.functional.mse_loss(expected(X), Y).item()
    assert whole.progress.history[-1]["val_loss"] == pytest.approx(wanted, rel=1e-9)

    start = stored(fit(spec, way, epochs=2), folder / "run")
    others = way if "local_steps" in way else way | {"workers": 2}
    model = model_of(spec, fit(spec, others, start=start))
    assert_as_in_pytorch(model, expected)
    model.save(folder / "model")
    assert_as_in_pytorch(st.load(folder / "model", trust=True), expected)


@pytest.mark.parametrize("name", PARTS)
def test_each_part(name, tmp_path):
    check([name], None, RING, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_parts_together(seed, tmp_path, request):
    """In eight draws, each part has a turn with a torch optimizer, in another way of training."""
    way = list(WAYS.values())[seed % len(WAYS)]
    names = random.Random(0).sample(list(PARTS), len(PARTS))[seed::8]
    if way is GRADIENTS:  # whose workers' attributes are not averaged
        names = [name for name in names if name != "running_means"]
    if seed >= 4:
        request.getfixturevalue("as_gpu")
    check(names, OPTIMIZERS["rates_from_attributes"], way, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_is_exact_or_refused(name, way, tmp_path):
    refused = {
        "function_that_sets_weights": ("changes '0.average", [GRADIENTS, LOCAL_STEPS]),
        "hook_on_an_attribute": ("'0.temperature'", [REPLICAS, GRADIENTS, LOCAL_STEPS]),
        "hook_that_calls_eval": ("'0.temperature'", [REPLICAS, GRADIENTS, LOCAL_STEPS]),
        "with_modes": (r"train\(\) and eval\(\)", [GRADIENTS, LOCAL_STEPS]),
    }
    message, ways = refused.get(name, ("", []))
    if way in ways:
        with pytest.raises(st.ConfigurationError, match=f"{message}.* can't be exact"):
            fit(shipped_spec(network("averaged"), OPTIMIZERS[name]), way)
    else:
        check(["averaged"], OPTIMIZERS[name], way, tmp_path)


@pytest.mark.slow
def test_through_spark(spark, tmp_path):
    names = ["averaged", *(name for name in PARTS if name != "averaged")]
    rows = zip(*(column.tolist() for column in TABLE.values()), strict=True)
    df = spark.createDataFrame(rows, list(TABLE))

    make = OPTIMIZERS["hook_on_frozen_weights_and_buffers"]

    def fitted(epochs):
        trainer = trainer_of(network(*names), make, strategy=st.RingAllReduce(workers=2))
        return trainer.fit(df, epochs=epochs, checkpoint=tmp_path / "run", verbose=False)

    fitted(2)
    model, expected = fitted(STEPS), plain(network(*names), make)
    assert [event["step"] for event in model.history.events if event["kind"] == "resume"] == [2]
    model.save(tmp_path / "model")
    loaded = st.load(tmp_path / "model", trust=True)
    assert_as_in_pytorch(loaded, expected)
    scored = loaded.transform(df).collect()
    wanted = expected(torch.tensor([row.features for row in scored], dtype=torch.float64)).detach()
    np.testing.assert_allclose([row.prediction for row in scored], wanted, atol=1e-9)


def test_the_users_module_is_left_as_it_was():
    module = network("closure", "counter", "class_that_closes_over_its_layer", "averaged")
    before = {name: one.clone() for name, one in module.state_dict().items()}
    spec = trainer_of(module).spec
    back = model_of(spec, fit(spec, RING)).to_torch()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert (module[1].calls, back[1].calls) == (0, STEPS)
    assert all(isinstance(new, type(old)) for new, old in zip(back, module, strict=True))


def test_an_optimizers_function_may_hold_the_users_own_module():
    module, make = network("averaged"), OPTIMIZERS["hook_on_frozen_weights_and_buffers"]
    spec = shipped_spec(module, lambda _: make(module))
    assert_as_in_pytorch(model_of(spec, fit(spec, RING)), plain(module, make))


def test_a_hook_and_a_loss_share_what_both_close_over():
    def made():
        module, seen = network("closure"), {}
        module[0].register_forward_hook(
            lambda *call: seen.update(hidden=call[2] * module[0].side.bias)
        )
        return module, lambda out, y: torch.nn.functional.mse_loss(out + seen["hidden"], y)

    module, loss = made()
    spec = shipped_spec(module, loss=loss)
    module, loss = made()
    optimizer = sgd(module)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(module(X), Y).backward()
        optimizer.step()
    assert_as_in_pytorch(model_of(spec, fit(spec, {})), module)


def test_the_best_weights_come_with_their_attributes_and_outlast_a_resume(tmp_path):
    """The loss is lowest after the first step, before the hook has changed anything."""

    def make(module):
        def spoil(*_):
            if module[1].calls > 1:
                module[0].average.bias.data += 10
                module[0].temperature *= 100.5

        optimizer = sgd(module)
        optimizer.register_step_post_hook(spoil)
        return optimizer

    def schedule(epochs):
        until = triggers.MaxEpochs(epochs) | triggers.EarlyStopping(patience=9)
        return FitSchedule(batch_size=99, until=until)

    spec = shipped_spec(network("averaged", "counter"), make)
    start = stored(fit(spec, RING, schedule=schedule(3)), tmp_path)
    last = fit(spec, RING, schedule=schedule(4), start=start)
    assert last.progress.best_entry == 0
    assert_as_in_pytorch(model_of(spec, last), plain(network("averaged", "counter"), make, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_module_in_half_precision_computes_in_it(dtype):
    def made():
        module = network("closure").to(dtype)
        module[0].side.requires_grad_(False)
        return module

    spec = shipped_spec(made(), sgd)
    model, expected = model_of(spec, fit(spec, {})), plain(made(), x=X.to(dtype))
    found = model.to_torch()
    assert not found[2].bias.equal(made()[2].bias)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    wanted = found(X.to(dtype)).double().detach()
    np.testing.assert_array_equal(model.predict(TABLE["features"]), wanted)


def test_only_the_type_of_the_parameters_follows_the_fit():
    module = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH))
    module.register_buffer("precise", torch.tensor(1 + 1e-12, dtype=torch.float64))
    module.register_buffer("transient", torch.ones(1), persistent=False)
    for dtype in ("float32", "float64"):
        spec = shipped_spec(module, dtype=dtype)
        back = model_of(spec, fit(spec, RING)).to_torch()
        followers = back[0].weight, back[1].running_mean, back.transient
        assert {one.dtype for one in followers} == {getattr(torch, dtype)}
        assert back.precise.item() == 1 + 1e-12


def test_our_own_hooks_replace_none_of_the_users_in_a_new_process(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    layer = awkward.linear()
    layer.register_forward_hook(lambda *call: 2 * call[2])
    wrapped = st.TorchModule(layer)
    torch.utils.hooks.RemovableHandle.next_id = 0
    wrapped.blueprint.module.register_forward_hook(lambda *_: None)
    assert len(wrapped.blueprint.module._forward_hooks) == 2


def test_a_hook_that_reads_a_workers_own_rows_is_refused_on_several():
    def made():
        def note(self, x):
            self.last = x
            return x

        torch.manual_seed(0)
        layer = awkward.Layer(note)
        layer.inner.bias.register_hook(lambda gradient: gradient + layer.last.mean(0))
        return layer

    spec = shipped_spec(made())
    assert_as_in_pytorch(model_of(spec, fit(spec, {})), plain(made()))
    with pytest.raises(st.ConfigurationError, match=r"another 'inner.bias'.* can't be exact"):
        fit(spec, RING)


def test_a_hook_draws_numbers_that_depend_only_on_the_seed_and_the_step():
    """So all workers draw the same, whatever their passes drew before."""

    def fitted(draws):
        torch.manual_seed(0)
        layer = awkward.Layer(lambda self, x: x + 0 * torch.rand(draws).sum())
        layer.inner.bias.register_hook(torch.randn_like)
        return fit(shipped_spec(layer), {}).final_weights["inner.bias"]

    np.testing.assert_array_equal(fitted(1), fitted(100))


def on_one_memory():
    layer = awkward.Layer()
    layer.turned = torch.nn.Parameter(layer.inner.weight.t())
    return layer


def growing(self, x):
    self.seen = torch.cat([self.seen, x.detach()])
    return x


def replacing(self, x):
    self.inner.bias = torch.nn.Parameter(2 * self.inner.bias)
    return x


REFUSED = {
    "two tensors on the same memory": on_one_memory,
    "holds a lock": lambda: awkward.Layer(lock=threading.Lock()),
    "'seen' went from": lambda: awkward.Layer(growing, {"seen": torch.zeros(1, WIDTH).double()}),
    "replaced its parameter 'inner.bias'": lambda: awkward.Layer(replacing),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_live_on_our_memory_is_refused(message):
    with pytest.raises(st.ConfigurationError, match=message):
        fit(trainer_of(REFUSED[message]()).spec, {})


def unfreezing(module):
    optimizer = sgd(module)
    optimizer.register_step_post_hook(lambda *_: module.requires_grad_(True))
    return optimizer


def adding(module):
    module.slow = copy.deepcopy(module[0].inner)
    return sgd(module)


@pytest.mark.parametrize(
    ("make", "message"), [(unfreezing, "whether '0.average.weight' needs"), (adding, "adds 'slow")]
)
def test_an_optimizer_may_not_change_what_is_trained(make, message):
    with pytest.raises(st.ConfigurationError, match=message):
        fit(trainer_of(network("averaged"), make).spec, {})


def test_a_linked_function_of_format_2_gets_this_copy_of_the_network():
    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            return ("", "bias") if obj is layer.bias else None

    layer, file = awkward.linear(), io.BytesIO()
    Pickler(file).dump(functools.partial(torch.add, layer.bias))
    wrapped = st.TorchModule(layer)
    (loss := object.__new__(st.TorchLoss)).__setstate__({"_linked": file.getvalue()})
    assert loss.function_for(wrapped).args[0] is wrapped.blueprint.module.bias


def test_a_model_of_format_2_predicts_as_it_did(tmp_path, monkeypatch):
    """It has TorchScript, a parametrization, half precision, and sums of booleans."""
    for path in ("tests.backends", "tests.backends.stored_module"):  # as its pickle has them
        monkeypatch.setitem(sys.modules, path, stored_module)
    folder = ROOT / "tests/fixtures/model-v2-torch"
    given = dict(np.load(folder.with_suffix(".npz")))
    wanted = given.pop("outputs")
    model = st.load(folder, trust=True)
    model.save(tmp_path)
    for one in (model, st.load(tmp_path, trust=True)):
        np.testing.assert_allclose(one.predict(given), wanted, rtol=1e-12)
