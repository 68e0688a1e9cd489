"""What a model makes of an id that training never saw."""

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.columns import Encoding, RawEncoding
from sparktrain.data.vocabulary import UNKNOWN
from tests.data.ids.views import known
from tests.offline import dist_belief_offline, fit_offline, model_offline
from tests.problems import assert_close, bits
from tests.tabular.tables import model_of

USERS = np.arange(1200) % 60
RATINGS = {
    "user": pa.array([f"u{one}" for one in USERS]),
    "friends": pa.array(
        [[f"u{(one + 2 * at) % 60}" for at in range(1 + one % 5)] for one in USERS]
    ),
    "label": 10.0 + USERS % 2,
}
IDS = known(RATINGS["user"].to_pylist(), dropout=None)


def reading(*columns):
    features = {name: name for name in columns} if len(columns) > 1 else columns[0]
    return Encoding(features).with_vocabularies(dict.fromkeys([None, *columns], IDS))


def deep(first, layers=nn):
    return layers.Sequential(first, layers.Linear(16, 32), layers.ReLU(), layers.Linear(32, 1))


def of_torch(name, **options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return deep(getattr(torch.nn, name)(len(IDS), 16, **options), torch.nn)


NETWORKS = {
    "a table alone": ("user", 0.3, lambda: nn.Embedding(len(IDS), 1)),
    "deep": ("user", 0.02, lambda: deep(nn.Embedding(len(IDS), 16))),
    "bag": ("friends", 0.02, lambda: deep(nn.EmbeddingBag(len(IDS), 16, padding_idx=0))),
    "torch": ("user", 0.02, lambda: of_torch("Embedding")),
    "torch bag": ("friends", 0.02, lambda: of_torch("EmbeddingBag", padding_idx=0)),
}


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("name", NETWORKS)
def test_a_new_user_is_scored_as_an_average_one(name):
    column, rate, network = NETWORKS[name]
    spec = st.Trainer(network(), loss=nn.MSELoss(), optimizer=optim.Adam(rate)).spec
    model = model_offline(spec, RATINGS, features=reading(column), epochs=40)
    users = ["u0", "u1", "new"] if column == "user" else [["u0"], ["u1", "u3"], ["new", "too"]]
    even, odd, new = model.predict({column: users})[:, 0]
    assert (even, odd) == pytest.approx((10, 11), abs=0.2)
    assert new == pytest.approx(10.5, abs=0.4)


@pytest.mark.filterwarnings("ignore:No value of column")
def test_a_new_category_gets_the_share_of_each_class():
    shops = np.arange(2400) % 30
    model = model_of({"shop": shops.astype(str), "y": shops % 3}, epochs=30)
    assert model.predict_proba({"shop": "new"})[0] == pytest.approx([1 / 3] * 3, abs=0.12)
    assert model.predict({"shop": ["3", "4", "5"]}).tolist() == [0, 1, 2]


def both_inputs():
    tables = {"user": nn.Embedding(len(IDS), 1), "friends": nn.EmbeddingBag(len(IDS), 1)}
    options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(0.1), "dtype": "float64"}
    return nn.Branches(tables, join="sum"), options


def test_the_same_ids_are_hidden_on_any_workers_and_after_a_resume():
    network, options = both_inputs()
    spec, given = st.Trainer(network, **options).spec, {"features": reading("user", "friends")}
    whole = fit_offline(spec, RATINGS, epochs=2, **given).state.weights
    for name, first in spec.first_snapshot().state.weights.items():
        assert whole[name][UNKNOWN] != first[UNKNOWN]
    half = fit_offline(spec, RATINGS, **given)
    resumed = fit_offline(spec, RATINGS, epochs=2, start=half, **given)
    assert bits(resumed.state.weights) == bits(whole)
    in_parts = st.Trainer(network, micro_batch_size=17, **options).spec
    for other in (
        fit_offline(in_parts, RATINGS, epochs=2, workers=3, **given),
        dist_belief_offline(spec, RATINGS, epochs=2, workers=2, local_steps=1, **given),
    ):
        assert_close(other.state.weights, whole, 1e-10)


def test_collate_makes_its_labels_of_the_true_ids():
    seen = {"inputs": [], "labels": []}

    class Watching(nn.MSELoss):
        def __call__(self, outputs, labels):
            seen["labels"] += labels.ravel().tolist()
            return super().__call__(outputs, labels)

    def collate(batch):
        seen["inputs"] += batch["user"].tolist()
        return {"user": batch["user"], "same": batch["user"].astype(float)}

    network = nn.Branches({"user": nn.Embedding(len(IDS), 1)})
    spec = st.Trainer(network, loss=Watching(), optimizer=optim.SGD(0.1)).spec
    features = RawEncoding(["user"]).with_vocabularies({"user": IDS})
    fit_offline(spec, RATINGS, features=features, label="same", collate=collate)
    assert UNKNOWN in seen["inputs"]
    assert set(seen["labels"]) == set(range(2, len(IDS)))


def test_no_id_is_hidden_in_validation_and_no_padding_ever():
    seen = {True: [], False: []}

    def collate(batch):
        seen[batch.training].append(batch["friends"])
        return batch["friends"]

    spec = st.Trainer(nn.EmbeddingBag(len(IDS), 1), **both_inputs()[1]).spec
    features = RawEncoding(["friends"]).with_vocabularies({"friends": IDS})
    fit_offline(spec, RATINGS, features=features, collate=collate, validation=RATINGS)
    trained, validated = (np.concatenate(seen[training]) for training in (True, False))
    assert 0.02 < (trained == UNKNOWN).sum() / (trained > 0).sum() < 0.05
    assert UNKNOWN not in validated
    assert (trained == 0).sum() == (validated == 0).sum()
