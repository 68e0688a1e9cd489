"""A parameter that several layers hold gets the sum of their gradients, as in PyTorch."""

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NetworkEstimator
from sparktrain.worker.reducer import CommConfig
from tests.offline import dist_belief_offline, fit_offline
from tests.problems import assert_close, bits, classes, spec_of
from tests.runtime.fits import arrow_table, trainer

TABLE = classes(40)


class Twice(nn.Module):
    def __init__(self):
        self.a, self.between, self.b = nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.b.forward(self.between.forward(self.a.forward(x)))

    def backward(self, grad):
        return self.a.backward(self.between.backward(self.b.backward(grad)))


def tied_layers(library):
    first, second = library.Linear(5, 5), library.Linear(5, 5)
    second.weight = first.weight
    return library.Sequential(first, library.Tanh(), second, library.Linear(5, 3))


def tied_table(library):
    """A language model's table, which is its output layer too."""
    table, head = library.Embedding(3, 4), library.Linear(4, 3)
    head.weight = table.weight
    return library.Sequential(table, library.Flatten(), library.Tanh(), head)


def every_name(spec, snapshot):
    return {name: snapshot.state.weights[owner] for name, owner in spec.owners.items()}


def trained_by_torch(build, spec, x, steps):
    torch = pytest.importorskip("torch")
    theirs = build(torch.nn).double()
    start = every_name(spec, spec.first_snapshot())
    theirs.load_state_dict({name: torch.tensor(value) for name, value in start.items()})
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = theirs(torch.tensor(x))
        torch.nn.functional.cross_entropy(outputs, torch.tensor(TABLE["label"])).backward()
        optimizer.step()
    return {name: value.numpy() for name, value in theirs.state_dict().items()}


def test_a_module_that_ties_its_layers_passes_the_gradient_check():
    assert nn.check_gradient(Twice(), TABLE["features"][:4]) < 1e-7


@pytest.mark.parametrize(
    ("fit", "options", "micro_batch_size"),
    [
        (fit_offline, {}, None),
        (fit_offline, {"comm": CommConfig(replicas=2)}, 3),
        (fit_offline, {"comm": CommConfig(overlap=True, packer=st.BucketByBytes(8))}, None),
        (dist_belief_offline, {"local_steps": 1}, None),
    ],
)
@pytest.mark.parametrize("build", [tied_layers, tied_table])
def test_training_equals_pytorchs(build, fit, options, micro_batch_size):
    x = TABLE["features"] if build is tied_layers else (np.arange(40) + TABLE["label"]) % 3
    spec = spec_of(build(nn), micro_batch_size=micro_batch_size)
    last = fit(spec, TABLE | {"features": x}, workers=3, epochs=5, **options)
    assert_close(every_name(spec, last), trained_by_torch(build, spec, x, 5), 1e-10)


def test_two_tables_that_are_tied_stay_sparse():
    def fitted(sparse):
        user, item = nn.Embedding(9, 3, sparse=sparse), nn.Embedding(9, 3, sparse=sparse)
        item.weight = user.weight
        network = nn.Branches({"user": user, "item": item}, join="product")
        spec = spec_of(network, optimizer=optim.SGD(0.5))
        assert spec.tables == ["item.weight"] * sparse
        table = TABLE | {"user": np.arange(40) % 5, "item": np.arange(40) % 7}
        features = {"user": "user", "item": "item"}
        return fit_offline(spec, table, features=features, workers=2, epochs=3).state.weights

    assert_close(fitted(True), fitted(False), 1e-12)


def test_a_second_name_that_is_only_read_adds_nothing():
    class Named(Twice):
        def __init__(self):
            super().__init__()
            self.kernels, self.first = [self.a.weight], self.a

    assert nn.check_gradient(Named(), TABLE["features"][:4]) < 1e-7


def test_it_is_frozen_if_any_of_its_names_is():
    spec = spec_of(tied_layers(nn), frozen=["0"])
    before, after = spec.first_snapshot(), fit_offline(spec, TABLE)
    changed = {
        name for name, x in after.state.weights.items() if (x != before.state.weights[name]).any()
    }
    assert changed == {"2.bias", "3.weight", "3.bias"}


def test_two_optimizers_for_it_are_refused():
    optimizers = {"0": optim.SGD(0.1), "2": optim.Adam(), "3": optim.Adam()}
    with pytest.raises(st.ConfigurationError, match=r"'0.weight' is tied to '2.weight', but"):
        spec_of(tied_layers(nn), optimizer=optimizers).check_mapping()
    spec_of(tied_layers(nn), optimizer=optimizers | {"0": optim.Adam()}).check_mapping()


def test_one_layer_in_two_blocks_is_refused():
    block, other = Twice(), Twice()
    other.a = other.b = block.a
    with pytest.raises(st.ConfigurationError, match=r"hold the same Linear.*second.weight = first"):
        nn.Sequential(block, other)


def test_it_is_counted_once_and_stays_tied_when_saved(tmp_path):
    df = arrow_table(TABLE)
    model = trainer(tied_layers(nn), workers=1).fit(df, verbose=False)
    assert str(model.network).endswith("53 parameters")
    model.save(tmp_path)
    loaded = st.load(tmp_path)
    assert bits(loaded.weights) == bits(model.weights)
    again = trainer(loaded.network, workers=1).fit(df, initial=loaded, verbose=False).weights
    assert (again["0.weight"] == again["2.weight"]).all()
    assert (again["0.weight"] != model.weights["0.weight"]).all()


def test_an_estimator_stays_tied_when_saved(tmp_path):
    NetworkEstimator(trainer(tied_layers(nn))).save(path := str(tmp_path / "estimator"))
    layers = NetworkEstimator.load(path).trainer.spec.network.named_parameters()
    assert layers["0.weight"] is layers["2.weight"]
