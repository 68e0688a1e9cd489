"""A torch module trains and predicts as its author meant it."""

import pickle
import re
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import sparktrain as st
from sparktrain import optim
from sparktrain.inference.predictor import Predictor
from sparktrain.storage import pickling
from tests.oracle import (
    WAYS,
    assert_same_weights,
    ours,
    spec_of,
    tensors,
    theirs,
)

ROWS = 24
RNG = np.random.default_rng(2)
TABLE = {
    "x": RNG.normal(size=(ROWS, 3)) + 2,
    "ids": RNG.integers(0, 20, ROWS),
    "flag": RNG.random(ROWS) < 0.5,
    "mask": RNG.random((ROWS, 3)) < 0.5,
    "label": RNG.normal(size=ROWS),
}
T = tensors(TABLE)
MSE = torch.nn.MSELoss()


class Custom(torch.nn.Module):
    """A linear head after `compute(self, *inputs)`."""

    def __init__(self, compute, **members):
        super().__init__()
        self.compute, self.head = compute, torch.nn.Linear(3, 1)
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, first, second=None):
        inputs = [first] if second is None else [first, second]
        return self.head(self.compute(self, *inputs))


def assert_as_in_torch(module, inputs=("x",), oracle=None, given=T, **options):
    features = {f"input {at}": name for at, name in enumerate(inputs)}
    snapshot = ours(module, MSE, TABLE, features=features, **options)
    arguments = [given[name] for name in inputs]
    trained, _ = theirs(
        oracle or module,
        lambda net: MSE(net(*arguments).reshape(-1), T["label"]),
        copied=oracle is None,
    )
    assert_same_weights(snapshot, trained)
    return snapshot


def assigning(self, x):
    self.head.weight.data = self.head.weight.data.clamp(-0.1, 0.1)
    return x


def in_place(self, x):
    with torch.no_grad():
        self.head.weight.div_(self.head.weight.norm())
    return x


def teacher():
    def follow(self, x):
        if self.training:
            self.slow.weight.data.lerp_(self.fast.weight.data, 0.5)
        return self.fast(x) + self.slow(x)

    fast = torch.nn.Linear(3, 3, bias=False)
    slow = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
    slow.load_state_dict(fast.state_dict())  # so that the first step changes nothing
    return Custom(follow, fast=fast, slow=slow)


def table(**options):
    return torch.nn.Embedding(20, 3, **options)


EDITING = {
    "max_norm": lambda: (Custom(lambda s, ids: s.table(ids), table=table(max_norm=0.5)), ["ids"]),
    "sparse max_norm": lambda: (
        Custom(lambda s, ids: s.table(ids), table=table(max_norm=0.5, sparse=True)),
        ["ids"],
    ),
    "functional max_norm": lambda: (
        Custom(lambda s, ids: F.embedding(ids, s.table.weight, max_norm=0.5), table=table()),
        ["ids"],
    ),
    "frozen max_norm": lambda: (
        Custom(lambda s, ids: s.table(ids), table=table(max_norm=0.5).requires_grad_(False)),
        ["ids"],
    ),
    "assigning data": lambda: (Custom(assigning), ["x"]),
    "in place": lambda: (Custom(in_place), ["x"]),
}


@pytest.mark.parametrize("way", ["one worker", "workers", "micro-batches", "DistBelief"])
@pytest.mark.parametrize("case", EDITING)
def test_forward_may_change_parameters(case, way):
    module, inputs = EDITING[case]()
    features = {"first": inputs[0]}
    snapshot = ours(module, MSE, TABLE, features=features, validation=TABLE, **WAYS[way])
    trained, _ = theirs(module, lambda net: MSE(net(T[inputs[0]])[:, 0], T["label"]))
    assert_same_weights(snapshot, trained, 1e-6)  # max_norm overshoots by 1e-7 each time


@pytest.mark.parametrize(
    "way", [{"workers": 3}, {"workers": 2, "local_steps": 1}, {"local_steps": 4}]
)
def test_a_frozen_parameter_that_forward_changes_reaches_the_model_and_outlasts_a_restart(way):
    module = teacher()
    whole = assert_as_in_torch(module, **way)
    assert not np.allclose(whole.final_weights["slow.weight"], module.slow.weight)
    assert_as_in_torch(module, start=ours(module, MSE, TABLE, epochs=2, **way), **way)


def test_predicting_changes_neither_the_model_nor_later_predictions():
    def drifting(self, x):
        self.calls += 1
        self.head.bias.data += 1
        return x + self.calls

    module = Custom(drifting)
    module.register_buffer("calls", torch.zeros((), dtype=torch.float64))
    weights = spec_of(module, MSE).first_snapshot().final_weights
    before = {name: array.copy() for name, array in weights.items()}
    predictor = Predictor(st.TorchModule(module), weights, np.dtype("float64"))
    first, second = predictor(TABLE["x"]), predictor(TABLE["x"])
    np.testing.assert_equal(weights, before)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, module(T["x"]).detach())


@pytest.mark.parametrize("way", WAYS)
def test_a_submodule_in_eval_stays_there_through_validations(way):
    backbone = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout()).eval()
    module = Custom(lambda s, x: s.backbone(x), backbone=backbone)
    assert st.TorchModule(module).trained_in_eval() == ["backbone"]
    assert_as_in_torch(module, validation=TABLE, **WAYS[way])


def test_a_module_that_is_all_in_eval_trains():
    module = Custom(lambda s, x: s.norm(x), norm=torch.nn.BatchNorm1d(3))
    oracle = pickle.loads(pickling.dumps(module))
    assert_as_in_torch(module.eval(), oracle=oracle)


@pytest.mark.parametrize("way", [{"workers": 4}, {"replicas": 3}, {"workers": 4, "local_steps": 1}])
def test_running_statistics_are_weighted_by_rows(way):
    rows = {name: values[:7] for name, values in TABLE.items()}
    module = Custom(lambda s, x: s.norm(x), norm=torch.nn.BatchNorm1d(3, momentum=1.0))
    weights = ours(module, MSE, rows, epochs=1, **way).final_weights
    np.testing.assert_allclose(weights["norm.running_mean"], rows["x"].mean(0))
    assert weights["norm.num_batches_tracked"] == 1


@pytest.mark.parametrize("way", ["workers", "DistBelief"])
def test_a_boolean_buffer_is_state(way):
    def toggling(self, x):
        self.odd.logical_not_()
        return x if self.odd else -x

    module = Custom(toggling)
    module.register_buffer("odd", torch.tensor(False))
    options = {key: value for key, value in WAYS[way].items() if key != "micro_batch_size"}
    assert assert_as_in_torch(module, **options).final_weights["odd"]


BOOLEANS = {
    "masked_fill": (lambda s, x, mask: x.masked_fill(mask, 0), "mask"),
    "inverted": (lambda s, x, mask: x * ~mask, "mask"),
    "where": (lambda s, x, flag: torch.where(flag[:, None], x, -x), "flag"),
    "said to be booleans": (lambda s, x, mask: x * (mask.bool() + mask.bool().flip(1)), "mask"),
    "added": (lambda s, x, mask: x * (mask + mask.flip(1)), "mask"),
    "selecting": (lambda s, x, mask: x.index_put([mask], x[mask] * 2), "mask"),
}
ERRORS = {
    "subtracted": (lambda s, x, mask: x * (1 - mask), "mask"),
    "looked up": (lambda s, x, flag: x + s.table(flag.unsqueeze(1))[:, 0], "flag"),
    "indexing a table": (lambda s, x, flag: x + s.table.weight[flag], "flag"),
    "negated": (lambda s, x, mask: x * -mask, "mask"),
}


@pytest.mark.parametrize("case", BOOLEANS)
def test_booleans_arrive_as_booleans(case):
    compute, name = BOOLEANS[case]
    assert_as_in_torch(Custom(compute, table=table()), ["x", name])


@pytest.mark.parametrize("case", ERRORS)
def test_what_fails_on_booleans_raises_the_error_of_pytorch(case):
    compute, name = ERRORS[case]
    module = Custom(compute, table=table())
    with pytest.raises((RuntimeError, IndexError, TypeError)) as plain:
        module(T["x"], T[name])
    with pytest.raises(plain.type, match=re.escape(str(plain.value))):
        ours(module, MSE, TABLE, features={"first": "x", "second": name})


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 1).double()

    def forward(self, values, mask):
        return self.head(values * ~mask)


def scripted(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(module)


@pytest.mark.parametrize("wrap", [lambda module: module, scripted])
def test_an_input_goes_to_the_argument_of_its_name_and_the_others_in_order(wrap):
    module = Masked()
    snapshot = ours(wrap(module), MSE, TABLE, features={"mask": "mask", "value": "x"})
    trained, _ = theirs(module, lambda net: MSE(net(T["x"], T["mask"])[:, 0], T["label"]))
    assert_same_weights(snapshot, trained)
    with pytest.raises(st.DataError, match="no argument left for the input 'third'"):
        ours(wrap(module), MSE, TABLE, features={"mask": "mask", "value": "x", "third": "x"})


def test_an_input_that_only_kwargs_takes_is_refused_if_those_are_never_read():
    class Ignoring(torch.nn.Linear):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            return super().forward(input_ids)

    class Reading(torch.nn.Linear):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            return super().forward(input_ids * kwargs["mask"])

    features = {"input_ids": "x", "mask": "mask"}
    with pytest.raises(st.DataError, match=r"The input 'mask' is no argument.*'attention_mask'"):
        ours(Ignoring(3, 1), MSE, TABLE, features=features)
    with pytest.warns(UserWarning, match=r"The input 'mask' is no argument.*'attention_mask'"):
        ours(Reading(3, 1), MSE, TABLE, features=features)


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nn.utils.weight_norm(layer)


@pytest.mark.parametrize(
    "wrap",
    [
        old_weight_norm,
        torch.nn.utils.parametrizations.weight_norm,
        torch.nn.utils.parametrizations.orthogonal,
        scripted,
    ],
)
def test_parametrizations_and_torchscript_travel_train_and_come_back(wrap):
    module = Custom(lambda s, x: s.inner(x), inner=wrap(torch.nn.Linear(3, 3).double()))
    network = pickle.loads(pickling.dumps(st.TorchModule(module)))
    snapshot = assert_as_in_torch(network, oracle=module, workers=2, micro_batch_size=5)
    back = network.trained_module(snapshot.final_weights)
    torch.testing.assert_close(back(T["x"]), module(T["x"]))
    assert back.state_dict().keys() == module.state_dict().keys()


@pytest.mark.parametrize("way", ["one worker", "micro-batches"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_large_dense_table_gets_its_dense_gradient(tied, way, monkeypatch):
    monkeypatch.setattr("sparktrain.pytorch.bound._LARGE_TABLE", 1)

    def look_up(self, ids):
        sparse.add(self.table.sparse)
        return self.table(ids) + self.table.weight.mean(0) if tied else self.table(ids)

    sparse = set()
    module = Custom(look_up, table=table(padding_idx=int(TABLE["ids"][0])))
    assert_as_in_torch(module, ["ids"], **WAYS[way])
    assert sparse == {True, False}  # ours, and the oracle's


def test_a_tied_weight_answers_to_each_of_its_names():
    module = Custom(
        lambda s, x: s.second(s.first(x)), first=torch.nn.Linear(3, 3), second=torch.nn.Linear(3, 3)
    )
    module.second.weight = module.first.weight
    assert spec_of(module, MSE, frozen=["second"]).untrained == ["first.weight", "second.bias"]
    slow, fast = optim.SGD(0.1), optim.SGD(1.0)
    chosen = {"head": slow, "first.bias": slow, "second": fast}
    assert spec_of(module, MSE, optimizer=chosen).optimizers["first.weight"] is fast


@pytest.mark.parametrize("outputs", [1, 2])
def test_squeeze_on_a_single_row_loses_no_axis(outputs):
    class Squeezing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    module, loss = Squeezing(3, outputs).double(), lambda o, y: o.square()
    snapshot = ours(module, loss, TABLE, micro_batch_size=1)
    trained, _ = theirs(module, lambda net: net(T["x"]).square().mean())
    assert_same_weights(snapshot, trained)
    predictor = Predictor(st.TorchModule(module), snapshot.final_weights, np.dtype("float64"))
    np.testing.assert_allclose(predictor(TABLE["x"][:1]), trained(T["x"]).detach()[:1])


@pytest.mark.parametrize("way", [{}, {"local_steps": 2}])
def test_a_module_sees_only_the_batches_of_the_fit(way, tmp_path):
    def recording(self, x):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{len(x)},{self.training} ")
        return x

    ours(Custom(recording), lambda o, y: F.mse_loss(o, y), TABLE, epochs=1, batch_size=10, **way)
    assert (tmp_path / "log").read_text().split() == ["10,True", "10,True", "4,True"]
