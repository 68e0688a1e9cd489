"""`TorchOptimizer` takes the steps of plain PyTorch."""

import copy
import shutil

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from sparktrain.storage import migrations
from sparktrain.storage.checkpoint_format import Fingerprint, Saved
from sparktrain.storage.checkpoints import CheckpointStore
from sparktrain.worker.reducer import CommConfig
from tests.conftest import ROOT
from tests.offline import arrays, dist_belief_offline, dist_belief_snapshots, fit_offline
from tests.problems import assert_close, bits, mlp
from tests.pytorch.modules import (
    RECIPES,
    TABLE,
    arrays_of,
    network,
    plain_loop,
    torch,
    trainer_of,
)

schedulers = torch.optim.lr_scheduler


def spec_of(optimizer, module=None, **options):
    return trainer_of(module or network(), optimizer, **options).spec


def after_steps(spec, steps, total, **options):
    """A snapshot from the middle of a fit."""
    return fit_offline(spec, TABLE, epochs=total, limits={"most_steps": steps}, **options)


def stored(snapshot, folder):
    CheckpointStore(st.Checkpoint(folder)).write(Saved(snapshot, Fingerprint(), {}, []))
    return CheckpointStore(st.Checkpoint(folder)).newest().snapshot


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_it_equals_plain_pytorch_and_resumes_on_other_workers(recipe, workers, device, tmp_path):
    spec, expected = spec_of(recipe), plain_loop(network(), recipe, 12)
    assert_close(fit_offline(spec, TABLE, epochs=12, workers=workers).final_weights, expected, 1e-9)
    start = stored(after_steps(spec, 5, 12, workers=workers), tmp_path)
    assert start.progress.step == 5
    resumed = fit_offline(spec, TABLE, epochs=12, workers=workers % 3 + 1, start=start)
    assert_close(resumed.final_weights, expected, 1e-9)


def test_a_stored_checkpoint_of_format_2_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v2-torch", tmp_path / "run")
    start, recipe = CheckpointStore(st.Checkpoint(tmp_path / "run")).newest(), RECIPES["AdamW"]
    spec = spec_of(recipe)
    start = migrations.checkpoint_snapshot(start.snapshot, spec.first_snapshot().state, spec)
    resumed = fit_offline(spec, TABLE, epochs=12, start=start)
    assert_close(resumed.final_weights, plain_loop(network(), recipe, 12), 1e-9)


ALL_OF_TORCH = {
    "ASGD": {},
    "Adadelta": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"amsgrad": True, "foreach": True},
    "AdamW": {"fused": True},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}


@pytest.mark.parametrize("name", ALL_OF_TORCH)
def test_each_optimizer_of_torch_resumes_with_its_state(name, tmp_path):
    kind, settings = getattr(torch.optim, name), ALL_OF_TORCH[name]
    recipe = st.TorchOptimizer(lambda module: kind(module.parameters(), lr=0.02, **settings))
    spec = spec_of(recipe)
    resumed = fit_offline(spec, TABLE, epochs=8, start=stored(after_steps(spec, 3, 8), tmp_path))
    assert_close(resumed.final_weights, plain_loop(network(), recipe, 8), 1e-9)


def test_with_weights_clipping_micro_batches_and_replicas(device):
    recipe = RECIPES["AdamW"]
    spec = spec_of(recipe, clip_norm=0.05, micro_batch_size=5)
    comm = CommConfig(replicas=2)
    fitted = fit_offline(spec, TABLE, epochs=9, workers=2, weight="weight", comm=comm)
    expected = plain_loop(network(), recipe, 9, weighted=True, clip_norm=0.05)
    assert_close(fitted.final_weights, expected, 1e-9)


@pytest.mark.parametrize(("workers", "local_steps"), [(3, 1), (1, 4)])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_dist_belief_in_its_exact_forms(recipe, workers, local_steps, device):
    spec, options = spec_of(recipe), {"epochs": 10, "workers": workers, "local_steps": local_steps}
    snapshots = list(dist_belief_snapshots(spec, TABLE, **options))
    assert_close(snapshots[-1].final_weights, plain_loop(network(), recipe, 10), 1e-9)
    resumed = dist_belief_offline(spec, TABLE, start=snapshots[1], **options)
    assert bits(arrays(resumed)) == bits(arrays(snapshots[-1]))


def test_a_worker_that_only_sends_gradients_makes_one_optimizer_for_all_rounds():
    made = []

    def counted(module):
        made.append(torch.optim.Adam(module.parameters()))
        return made[-1]

    spec = spec_of(st.TorchOptimizer(counted))
    dist_belief_offline(spec, TABLE, epochs=5, workers=2, local_steps=1)
    assert len(made) == 3  # the driver's, and each worker's


def test_local_sgd_averages_its_moments_as_those_of_our_own():
    options = {"workers": 3, "local_steps": 2, "batch_size": 12, "epochs": 4}
    theirs = st.TorchOptimizer(lambda module: torch.optim.Adam(module.parameters(), 0.03))
    fits = [
        dist_belief_offline(spec_of(one), TABLE, **options) for one in (theirs, optim.Adam(0.03))
    ]
    assert_close(*(one.final_weights for one in fits), 1e-9)


def test_rounds_that_overlap_learn():
    options = {"workers": 3, "local_steps": 2, "staleness": 1, "batch_size": 12, "epochs": 15}
    history = dist_belief_offline(spec_of(RECIPES["AdamW"]), TABLE, **options).progress.history
    assert history[-1]["loss"] < history[0]["loss"] / 2


def test_a_resumed_fit_takes_the_rate_that_the_code_now_has():
    def at(rate):
        return spec_of(
            st.TorchOptimizer(lambda module: torch.optim.Adam(module.parameters(), rate))
        )

    start = fit_offline(at(0.1), TABLE, epochs=2)
    still = fit_offline(at(0.0), TABLE, epochs=4, start=start)
    assert still.progress.step == 4
    assert bits(still.state.weights) == bits(start.state.weights)


class Unusual(torch.optim.Optimizer):
    """State in its group, in lists, in bfloat16 and as plain numbers, and a step that assigns."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for one in group["params"]:
            state = self.state[one]
            state["recent"] = [*state.get("recent", [])[-2:], one.grad]
            state["rough"] = (state.get("rough", 0) + one.grad).bfloat16()
            state["norm"] = state.get("norm", 1.0) + one.grad.norm().item()
            change = (sum(state["recent"]) + state["rough"]) / state["norm"] / group["count"]
            one.data = one.data - group["lr"] * change


def test_unusual_state_is_stored_without_pickle(device, tmp_path):
    recipe = st.TorchOptimizer(lambda module: Unusual(module.parameters()))
    spec = spec_of(recipe)
    start = stored(after_steps(spec, 4, 8), tmp_path)
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".json", ".safetensors"}
    resumed = fit_offline(spec, TABLE, epochs=8, start=start)
    assert_close(resumed.final_weights, plain_loop(network(), recipe, 8), 1e-9)


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(30, 4, sparse=True), torch.nn.Linear(4, 3)
        self.unused = torch.nn.Linear(2, 2)

    def forward(self, ids):
        return self.head(self.table(ids.long().reshape(-1)))


def sparse_adam(module):
    return torch.optim.SparseAdam(module.table.parameters(), 0.05)


def dense_adamw(module):
    return torch.optim.AdamW([*module.head.parameters(), *module.unused.parameters()], 0.02)


@pytest.mark.parametrize("dense", [st.TorchOptimizer(dense_adamw), optim.AdamW(0.02)], ids=repr)
def test_a_sparse_table_an_unused_layer_and_two_optimizers(dense, device):
    module, table = Lookup().double(), TABLE | {"features": np.arange(48) % 11}
    spec = spec_of({"table": st.TorchOptimizer(sparse_adam), "*": dense}, module)
    start = fit_offline(spec, table, epochs=3, workers=2)
    fitted = fit_offline(spec, table, epochs=6, workers=3, start=start)
    optimizers = sparse_adam(module), dense_adamw(module)
    for _ in range(6):
        module.zero_grad()
        outputs = module(torch.tensor(table["features"]))
        torch.nn.functional.cross_entropy(outputs, torch.tensor(table["label"])).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(fitted.final_weights, arrays_of(module), 1e-9)


def test_a_hook_of_one_optimizer_may_assign_to_the_weights_of_another(device):
    def first(module):
        return torch.optim.SGD(module[0].parameters(), 0.1)

    def second(module):
        def shrink(*_):
            module[0].weight.data = 0.9 * module[0].weight.data

        optimizer = torch.optim.SGD(module[1:].parameters(), 0.1)
        optimizer.register_step_post_hook(shrink)
        return optimizer

    module = network()
    spec = spec_of({"0": st.TorchOptimizer(first), "*": st.TorchOptimizer(second)}, module)
    fitted, optimizers = fit_offline(spec, TABLE, epochs=4), (first(module), second(module))
    for _ in range(4):
        module.zero_grad()
        outputs = module(torch.tensor(TABLE["features"]))
        torch.nn.functional.cross_entropy(outputs, torch.tensor(TABLE["label"])).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(fitted.final_weights, arrays_of(module), 1e-9)


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, outputs, labels):
        return torch.nn.functional.cross_entropy(outputs * self.scale, labels)


def test_it_trains_the_parameters_of_the_loss_too(device):
    module, loss = network(), Tempered().double()
    recipe = st.TorchOptimizer(lambda module: torch.optim.Adam(module.parameters(), 0.05))
    fitted = fit_offline(spec_of(recipe, module, loss=loss), TABLE, epochs=5, workers=2)
    optimizer = torch.optim.Adam([*module.parameters(), loss.scale], 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        loss(module(torch.tensor(TABLE["features"])), torch.tensor(TABLE["label"])).backward()
        optimizer.step()
    weights = dict(fitted.final_weights)
    (name,) = weights.keys() - module.state_dict().keys()
    assert weights.pop(name) == pytest.approx(loss.scale.item(), abs=1e-9)
    assert_close(weights, arrays_of(module), 1e-9)


def test_frozen_parameters_stay_though_the_optimizer_is_given_them(device):
    module, recipe = network(), RECIPES["AdamW"]
    fitted = fit_offline(spec_of(recipe, module, frozen=["0.*"]), TABLE, epochs=5, workers=2)
    twin = copy.deepcopy(module)
    twin[0].requires_grad_(False)
    assert_close(fitted.final_weights, plain_loop(twin, recipe, 5), 1e-9)


def test_parameters_that_it_is_not_given_are_named():
    recipe = st.TorchOptimizer(lambda module: torch.optim.SGD(module[0].parameters(), 0.1))
    with pytest.warns(UserWarning, match="was not given '1.weight', '1.bias', '3.weight'"):
        fit_offline(spec_of(recipe), TABLE)


def test_an_update_that_is_not_finite_is_undone(device):
    recipe = st.TorchOptimizer(
        lambda module: torch.optim.SGD(module.parameters(), 0.1),
        scheduler=lambda one, _: schedulers.LambdaLR(one, lambda step: np.inf if step == 2 else 1),
    )
    with pytest.raises(st.DivergenceError, match="step 3"):
        fit_offline(spec_of(recipe), TABLE, epochs=5, workers=2)


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["helper"] = object()


REFUSED = {
    "must return an optimizer of torch": st.TorchOptimizer(lambda module: None),
    "parameters of another module": st.TorchOptimizer(lambda module: sgd(network())),
    "needs no closure": st.TorchOptimizer(lambda module: torch.optim.LBFGS(module.parameters())),
    "keeps a object": st.TorchOptimizer(lambda module: KeepsAnObject(module.parameters())),
    "needs a score": st.TorchOptimizer(
        sgd, scheduler=lambda one, _: schedulers.ReduceLROnPlateau(one)
    ),
    "must return a scheduler": st.TorchOptimizer(sgd, scheduler=lambda one, _: None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_in_the_first_step(message):
    with pytest.raises(st.ConfigurationError, match=message):
        fit_offline(spec_of(REFUSED[message]), TABLE, epochs=2)


def test_a_scheduler_that_needs_the_length_of_a_fit_without_one():
    schedule = FitSchedule(batch_size=48, until=triggers.MaxTime(5))
    with pytest.raises(st.ConfigurationError, match="total_steps is None"):
        fit_offline(spec_of(RECIPES["AdamW"]), TABLE, schedule=schedule)


def test_the_state_of_another_optimizer_is_refused():
    start = fit_offline(spec_of(RECIPES["Adafactor"]), TABLE)
    with pytest.raises(st.ConfigurationError, match="state of Adafactor, but this fit has SGD"):
        fit_offline(spec_of(st.TorchOptimizer(sgd)), TABLE, epochs=2, start=start)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.TorchOptimizer(torch.optim.Adam), "needs a function of the module"),
        (lambda: st.TorchOptimizer(sgd(network())), "needs a function of the module"),
        (lambda: st.TorchOptimizer(sgd, scheduler=schedulers.StepLR), "must be a function"),
        (lambda: spec_of(sgd(network())), "pass a function that makes one"),
        (lambda: spec_of(st.TorchOptimizer(sgd), mlp()), "needs a torch module"),
        (lambda: st.DistBelief(outer_optimizer=st.TorchOptimizer(sgd)), "sparktrain.optim"),
    ],
)
def test_mistakes_are_refused_on_the_driver(make, message):
    with pytest.raises(st.ConfigurationError, match=message):
        make()


def test_built_in_layers_around_the_module_join_its_optimizer():
    mixed = nn.Sequential(st.TorchModule(network()), nn.Linear(3, 3))
    theirs = st.TorchOptimizer(lambda module: torch.optim.Adam(module.parameters(), 0.01))
    fits = (fit_offline(spec_of(one, mixed), TABLE, epochs=4) for one in (theirs, optim.Adam(0.01)))
    assert_close(*(one.final_weights for one in fits), 1e-9)
