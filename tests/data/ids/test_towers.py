"""`EmbeddingBag` and `InBatchSoftmaxLoss` take PyTorch's steps, on any number of workers."""

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.vocabulary import padded
from tests.data.ids.views import FEATURES, IDS, VIEWS, towers
from tests.offline import model_offline

torch = pytest.importorskip("torch")
oracle = pytest.importorskip("tests.oracle")


class Towers(torch.nn.Module):
    def __init__(self, mode="mean", more=0):
        super().__init__()
        self.user = torch.nn.Embedding(len(IDS["user"]) + more, 4)
        self.movie = torch.nn.Module()
        self.movie.item = torch.nn.Embedding(len(IDS["item"]), 4)
        self.movie.tags = torch.nn.EmbeddingBag(len(IDS["tags"]), 4, mode=mode, padding_idx=0)
        self.double()

    def forward(self, user, item, tags):
        return self.user(user), self.movie.item(item) + self.movie.tags(tags)


def loss_of(module, matches=None):
    inputs = FEATURES.inputs(VIEWS, np.dtype(float))
    inputs["tags"] = padded(inputs["tags"], 1)
    users, movies = module(**oracle.tensors(inputs))
    logits = users @ movies.T / 0.5 - torch.tensor(VIEWS["views"]).log()
    if matches is not None:
        is_hit = (matches[:, :, None] == matches[:, 0]).any(axis=1) & ~np.eye(30, dtype=bool)
        assert 0 < is_hit.mean() < 0.9
        logits = logits.masked_fill(torch.tensor(is_hit), -np.inf)
    each = torch.nn.functional.cross_entropy(logits, torch.arange(30), reduction="none")
    return each @ torch.tensor(VIEWS["weight"]) / VIEWS["weight"].sum()


def assert_takes_torchs_steps(network, module, **way):
    loss = nn.InBatchSoftmaxLoss(temperature=0.5, correct_popularity=True)
    first = oracle.spec_of(network, loss).first_snapshot().state.weights
    module.load_state_dict(oracle.tensors(first))
    options = {"features": FEATURES, "label": "views", "weight": "weight"}
    snapshot = oracle.ours(network, loss, VIEWS, **options, **way)
    trained, losses = oracle.theirs(module, loss_of)
    oracle.assert_same_weights(snapshot, trained)
    np.testing.assert_allclose([one["loss"] for one in snapshot.progress.history], losses)


@pytest.mark.parametrize("way", oracle.RING_WAYS)
def test_the_negatives_are_the_whole_global_batch(way):
    assert_takes_torchs_steps(towers(), Towers(), **oracle.RING_WAYS[way])


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
def test_each_mode_of_a_bag(mode, sparse, monkeypatch):
    monkeypatch.setattr("sparktrain.nn.in_batch._BLOCK_SCORES", 1)  # several blocks
    assert_takes_torchs_steps(towers(mode, sparse=sparse), Towers(mode))


@pytest.mark.parametrize(("workers", "others"), [(1, 0), (3, 2)])
def test_accidental_hits_are_no_negatives(workers, others, monkeypatch):
    monkeypatch.setattr("sparktrain.nn.in_batch._BLOCK_SCORES", 1)  # several blocks
    # Some are in no row, and all are too large for a float32 to tell apart.
    matches = 2**40 + np.random.default_rng(0).integers(0, [9, *[14] * others], (30, 1 + others))
    loss = nn.InBatchSoftmaxLoss(0.5, correct_popularity=True, remove_accidental_hits=True)
    module, first = Towers(), oracle.spec_of(towers(), loss).first_snapshot().state.weights
    module.load_state_dict(oracle.tensors(first))
    rows = VIEWS | {"matches": matches if others else matches[:, 0]}
    label = {"popularity": "views", "matches": "matches"}
    options = {"features": FEATURES, "label": label, "weight": "weight", "workers": workers}
    snapshot = oracle.ours(towers(), loss, rows, **options)
    trained, _ = oracle.theirs(module, lambda module: loss_of(module, matches))
    oracle.assert_same_weights(snapshot, trained)


def test_wrong_matches_are_named():
    rows = pa.table({"x": [1.0, 2.0], "label": [1.5, 2.5]})
    network = nn.Branches({"a": nn.Linear(1, 2), "b": nn.Linear(1, 2)}, join=None)
    for both, message in ((True, "takes two labels"), (False, "Cast the ids to long")):
        loss = nn.InBatchSoftmaxLoss(correct_popularity=both, remove_accidental_hits=True)
        with pytest.raises((st.ConfigurationError, st.DataError), match=message):
            st.Trainer(network, loss=loss, optimizer=optim.SGD(0.1)).fit(rows, features="x")


def test_a_torch_module_takes_vocabularies_and_the_loss():
    assert_takes_torchs_steps(st.TorchModule(Towers()), Towers(), workers=2)


def test_a_torch_tower_gets_the_input_of_its_name_and_never_another():
    spec = oracle.spec_of(Towers(), nn.InBatchSoftmaxLoss())
    model = model_offline(spec, VIEWS, features=FEATURES, label=None)
    vector = model.predict({"item": 104, "user": "u0", "tags": []}, method="user")
    np.testing.assert_array_equal(vector, model.weights["user.weight"][2:3])
    with pytest.raises(st.DataError, match="'user'"):
        model.predict({"item": 104}, method="user")


@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
def test_a_batch_of_empty_bags_gives_zeros(mode):
    spec = oracle.spec_of(towers(mode), nn.InBatchSoftmaxLoss())
    model = model_offline(spec, VIEWS, features=FEATURES, label=None)
    assert model.predict([{"tags": []}], method="movie.tags").tolist() == [[0] * 4]


def test_the_negatives_are_the_whole_batch_under_dist_belief_too():
    with pytest.warns(UserWarning, match="can't see each other's rows"):
        assert_takes_torchs_steps(towers(), Towers(), workers=2, local_steps=1)


def test_wrong_outputs_and_frequencies_are_named():
    with pytest.raises(st.DataError, match="join=None"):
        nn.InBatchSoftmaxLoss()(np.ones((3, 8)), None)
    with pytest.raises(st.DataError, match="the least is 0"):
        nn.InBatchSoftmaxLoss(correct_popularity=True)((np.ones((2, 8)),) * 2, np.arange(2))
