"""What a fit takes over from the model that it starts from, with no Spark."""

from dataclasses import replace

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.columns import ColumnFacts, Columns, Encoding, RawEncoding
from sparktrain.fit.initial import NewRows, carry_over
from tests.data.ids.views import known

torch = pytest.importorskip("torch")

ITEMS = known(list("abcde"))  # 7 rows
MORE_ITEMS = known(list("fg"), ITEMS)  # 9 rows
X = np.random.default_rng(0).normal(size=(5, 3))


def spec_of(network, loss=None, seed=0):
    loss = loss or nn.MSELoss()
    return st.Trainer(network, loss=loss, optimizer=optim.SGD(0.1), dtype="float64", seed=seed).spec


def columns_of(features, label="y", classes=None, **vocabularies):
    encoding = features if isinstance(features, Encoding) else Encoding(features)
    facts = ColumnFacts(classes={label: classes} if classes else {})
    return Columns(encoding.with_vocabularies(vocabularies), label, facts=facts)


def model_of(spec, columns, weights=None):
    if weights is None:
        rng, first = np.random.default_rng(1), spec.first_snapshot().final_weights
        weights = {x: np.array(y + rng.random(y.shape), y.dtype) for x, y in first.items()}
    weights = {name: weights[owner] for name, owner in spec.owners.items()}
    return st.Model({"network": spec.network}, weights, spec.dtype, columns, st.History([]))


def going_on(old, spec, columns, present=("a", "b", "c"), labels=()):
    rows = NewRows(present.__contains__, lambda column, known, most: list(labels[:most]))
    return model_of(spec, *carry_over(spec, columns, rows, old.fitted.columns, old.weights))


class Difference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 1)

    def forward(self, left, right=None):
        return self.head((left[:, 0] - left[:, 1] if right is None else left - right)[:, None])


def test_named_inputs_come_in_the_order_that_they_had():
    spec = spec_of(Difference())
    old = model_of(spec, columns_of({"p": "a", "q": "b"}))
    new = going_on(old, spec, columns_of({"q": "b", "p": "renamed"}))
    inputs = {"p": X[:, 0], "q": X[:, 1]}
    np.testing.assert_array_equal(new.predict(inputs), old.predict(inputs))
    old = model_of(spec, columns_of(RawEncoding(["a", "b"])))
    new = going_on(old, spec, columns_of(RawEncoding(["b", "a"])))
    assert new.fitted.columns.encoding.columns == ["a", "b"]


def test_a_lone_column_may_have_been_renamed():
    old = model_of(spec := spec_of(nn.Linear(3, 1)), columns_of("gone"))
    np.testing.assert_array_equal(going_on(old, spec, columns_of("a")).predict(X), old.predict(X))


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (columns_of(["a", "b"]), columns_of(["b", "a"]), r"order \['a', 'b'\].*List them"),
        (columns_of(["a", "b"]), columns_of(["a", "c"]), "Columns are matched by name"),
        (columns_of("a"), columns_of("b"), "Columns are matched by name"),
        (columns_of({"p": "a", "q": "b"}), columns_of({"p": "b", "q": "a"}), "another input"),
        (columns_of({"p": "a", "q": "b"}), columns_of({"p": "a", "r": "b"}), "Inputs are matched"),
        (columns_of("a", {"p": "y", "q": "z"}), columns_of("a", {"p": "z", "q": "y"}), "label"),
        (columns_of({"p": "a"}), columns_of({"p": "a"}, p=ITEMS), "as they are"),
        (columns_of({"p": "a"}, p=ITEMS), columns_of({"p": "a"}), r"\['p'\].extend"),
        (columns_of({"p": "a"}, p=ITEMS), columns_of({"q": "a"}, q=known(list("eabcde"))), "ids"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(then, now, message):
    spec = spec_of(Difference())
    with pytest.raises(st.ConfigurationError, match=message):
        going_on(model_of(spec, then), spec, now)


class Catalogue(torch.nn.Module):
    def __init__(self, size, tied):
        super().__init__()
        self.items, self.head = torch.nn.Embedding(size, 4), torch.nn.Linear(4, size)
        if tied:
            self.head.weight = self.items.weight
        self.after = torch.nn.Parameter(torch.randn(size, size))
        self.register_buffer("popularity", torch.rand(1, size))

    def forward(self, item):
        return self.head(self.items(item)) + self.after[item] + self.popularity


def built_in_catalogue(size, tied):
    bag, head = nn.Branches({"item": nn.EmbeddingBag(size, 4)}), nn.Linear(4, size)
    if tied:
        head.weight = bag.named_parameters()["item.weight"]
    return nn.Sequential(bag, head, nn.BatchNorm1d(size))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("network", [Catalogue, built_in_catalogue])
def test_all_that_follows_a_vocabulary_grows_with_it(network, tied):
    old = model_of(spec_of(network(7, tied)), columns_of({"item": "a"}, item=ITEMS))
    spec = spec_of(network(9, tied), seed=1)
    new = going_on(old, spec, columns_of({"item": "a"}, item=MORE_ITEMS))
    rows = {"item": list("abcde")}
    np.testing.assert_allclose(new.predict(rows)[:, :7], old.predict(rows), atol=1e-12)
    for name, fresh in spec.first_snapshot().final_weights.items():
        if fresh.shape[:1] == (9,):
            np.testing.assert_array_equal(new.weights[name][7:], fresh[7:])


def test_a_table_of_plain_ids_grows_with_its_head():
    old = model_of(spec_of(Catalogue(3, False)), columns := columns_of({"item": "a"}))
    new, rows = going_on(old, spec_of(Catalogue(5, False)), columns), {"item": np.arange(3)}
    np.testing.assert_allclose(new.predict(rows)[:, :3], old.predict(rows), atol=1e-12)
    with pytest.raises(st.ConfigurationError, match="another network"):
        going_on(old, spec_of(Catalogue(2, False)), columns)


def test_a_table_that_two_vocabularies_share_end_to_end_may_not_grow():
    features = {"p": "a", "q": "b"}
    old = model_of(spec_of(nn.Embedding(14, 2)), columns_of(features, p=ITEMS, q=ITEMS))
    with pytest.raises(st.ConfigurationError, match="several vocabularies"):
        going_on(old, spec_of(nn.Embedding(16, 2)), columns_of(features, p=MORE_ITEMS, q=ITEMS))


def classifier(hidden, outputs, loss=nn.CrossEntropyLoss):
    return spec_of(nn.Sequential(nn.Linear(3, hidden), nn.Linear(hidden, outputs)), loss())


@pytest.mark.parametrize("classes", [None, ["m", "z"]])
def test_an_output_layer_grows_with_the_classes(classes):
    old = model_of(classifier(2, 2), columns_of("a", classes=classes))
    new = going_on(old, classifier(2, 3), columns_of("a"), labels=["a"])
    assert new.classes == (classes and ["m", "z", "a"])
    np.testing.assert_array_equal(new.predict(X)[:, :2], old.predict(X))


@pytest.mark.parametrize(
    ("spec", "classes", "message"),
    [
        (classifier(3, 3), None, "another network"),
        (classifier(2, 1), None, "another network"),
        (classifier(2, 3, nn.MSELoss), None, "another network"),
        (classifier(2, 4), ["m", "z"], "one more output for each new label"),
    ],
)
def test_a_layer_that_changes_for_no_reason_is_refused(spec, classes, message):
    old = model_of(classifier(2, 2), columns_of("a", classes=classes))
    with pytest.raises(st.ConfigurationError, match=message):
        going_on(old, spec, columns_of("a"), labels=["a"])


def test_weights_that_differ_cannot_be_tied():
    old = model_of(spec_of(built_in_catalogue(3, False)), columns := columns_of({"item": "a"}))
    with pytest.raises(st.ConfigurationError, match="is tied to"):
        going_on(old, spec_of(built_in_catalogue(3, True)), columns)


class DualAveraging(optim.Optimizer):
    def slots(self):
        return {"sum": 0.0}

    def update(self, weights, grad, state, step):
        state["sum"] += grad
        weights[:] = -step.lr * state["sum"]


def test_an_optimizer_that_would_wipe_out_the_weights_is_refused():
    old = model_of(spec := spec_of(nn.Linear(3, 1)), columns := columns_of("a"))
    with pytest.raises(st.ConfigurationError, match="would wipe out"):
        going_on(old, replace(spec, optimizer=DualAveraging(0.1)), columns)
