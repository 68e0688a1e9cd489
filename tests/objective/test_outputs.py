"""Several outputs and labels, and metrics of tokens and of probabilities."""

import collections

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch.nn import functional as F

import sparktrain as st
from sparktrain import metrics, nn
from tests.oracle import (
    RING_WAYS,
    WAYS,
    assert_same_weights,
    history_of,
    ours,
    spec_of,
    tensors,
    theirs,
)

ROWS = 25
RNG = np.random.default_rng(1)
TABLE = {
    "x": RNG.normal(size=(ROWS, 3)),
    "kind": RNG.integers(0, 3, ROWS),
    "total": RNG.normal(size=ROWS),
    "w": RNG.uniform(0, 2, ROWS),
}
X, KIND, TOTAL, W = tensors(TABLE).values()
LABELS = {"topic": "kind", "spend": "total"}
CLASS_WEIGHTS = torch.tensor([1.0, 4, 0.5], dtype=torch.float64)
Pair = collections.namedtuple("Pair", ["topic", "spend"])
FORMS = {
    "dict": lambda *both: dict(zip(LABELS, both, strict=True)),
    "tuple": lambda *both: both,
    "named tuple": Pair,
}


class TwoHeads(torch.nn.Module):
    def __init__(self, form="dict"):
        super().__init__()
        self.body, self.form = torch.nn.Linear(3, 4), form
        self.topic, self.spend = torch.nn.Linear(4, 3), torch.nn.Linear(4, 1)
        self.double()

    def forward(self, x):
        hidden = self.body(x).tanh()
        return FORMS[self.form](self.topic(hidden), self.spend(hidden))


def both(net):
    outputs = net(X)
    return outputs.values() if isinstance(outputs, dict) else outputs


@pytest.mark.filterwarnings("ignore:The objective needs the whole of each batch")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", FORMS)
def test_each_output_has_its_own_loss_count_weight_and_metrics(form, way):
    module = TwoHeads(form)
    losses = {
        "topic": torch.nn.CrossEntropyLoss(CLASS_WEIGHTS),
        "spend": lambda o, y: F.mse_loss(o, y).sqrt(),
    }
    snapshot = ours(
        module,
        losses,
        TABLE,
        label=LABELS,
        loss_weights={"spend": 5},
        metrics={"topic": [metrics.Accuracy()], "spend": [metrics.MAE()]},
        validation=TABLE,
        **WAYS[way],
    )

    def terms(net):
        topic, spend = both(net)
        return losses["topic"](topic, KIND), losses["spend"](spend[:, 0], TOTAL)

    trained, values = theirs(module, lambda net: terms(net)[0] + 5 * terms(net)[1])
    assert_same_weights(snapshot, trained)
    assert history_of(snapshot) == pytest.approx(values)
    first, last = snapshot.progress.history[0], snapshot.progress.history[-1]
    assert [first["topic_loss"], first["spend_loss"]] == pytest.approx(
        [x.item() for x in terms(module)]
    )
    topic, spend = both(trained)
    assert last["val_topic_loss"] == pytest.approx(terms(trained)[0].item())
    assert last["val_topic_accuracy"] == pytest.approx(
        (topic.argmax(1) == KIND).double().mean().item()
    )
    assert last["val_spend_mae"] == pytest.approx((spend[:, 0] - TOTAL).abs().mean().item())
    assert last["val_loss"] == pytest.approx(last["val_topic_loss"] + 5 * last["val_spend_loss"])


@pytest.mark.parametrize("way", WAYS)
def test_built_in_branches_are_several_outputs(way):
    heads = nn.Branches({"topic": nn.Linear(4, 3), "spend": nn.Linear(4, 1)}, join=None)
    network = nn.Sequential(body=nn.Linear(3, 4), squash=nn.Tanh(), heads=heads)
    losses = {"topic": nn.CrossEntropyLoss(), "spend": torch.nn.MSELoss()}
    snapshot = ours(
        network, losses, TABLE, label=LABELS, weight="w", loss_weights={"topic": 2}, **WAYS[way]
    )

    def renamed(weights):
        return {name.removeprefix("heads."): array for name, array in weights.items()}

    def loss_of(net):
        topic, spend = both(net)
        rows = 2 * F.cross_entropy(topic, KIND, reduction="none") + (spend[:, 0] - TOTAL) ** 2
        return rows @ W / W.sum()

    module = TwoHeads()
    module.load_state_dict(
        tensors(renamed(spec_of(network, losses).first_snapshot().final_weights))
    )
    wanted = theirs(module, loss_of)[0].state_dict()
    for name, array in renamed(snapshot.final_weights).items():
        np.testing.assert_allclose(array, wanted[name], 0, 1e-10)


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        self.log_scale = torch.nn.Parameter(torch.ones(()))
        self.double()

    def forward(self, x):
        left = self.left(x)
        return {
            "pair": (left, self.right(x)),
            "scale": self.log_scale.exp(),
            "size": left.square().mean(),
        }


@pytest.mark.parametrize("way", RING_WAYS)
def test_one_function_takes_all_outputs_and_labels(way):
    def loss(out, labels):
        left, right = out["pair"]
        matched = F.cross_entropy(out["scale"] * left @ right.T, torch.arange(len(left)))
        return matched + F.mse_loss(left[:, 0], labels["spend"]) + out["size"]

    module = Towers()
    if way == "single rows":
        with pytest.raises(
            st.ConfigurationError, match=r"'s.*' is one number, which may be that row's"
        ):
            ours(
                module,
                lambda out, labels: out["size"].mean(),
                TABLE,
                label=LABELS,
                **RING_WAYS[way],
            )
        return
    snapshot = ours(module, loss, TABLE, label=LABELS, **RING_WAYS[way])
    assert_same_weights(snapshot, theirs(module, lambda net: loss(net(X), {"spend": TOTAL}))[0])


def test_dist_belief_divides_each_loss_by_the_count_of_the_whole_batch():
    module = TwoHeads()
    losses = {"topic": torch.nn.CrossEntropyLoss(CLASS_WEIGHTS), "spend": torch.nn.MSELoss()}
    with pytest.warns(UserWarning, match="DistBelief"):
        snapshot = ours(module, losses, TABLE, label=LABELS, **WAYS["DistBelief"])

    def loss_of(net):
        topic, spend = both(net)
        return losses["topic"](topic, KIND) + losses["spend"](spend[:, 0], TOTAL)

    assert_same_weights(snapshot, theirs(module, loss_of)[0])


class Returning(torch.nn.Linear):
    def __init__(self, made_of):
        super().__init__(3, 1, dtype=torch.float64)
        self.made_of = made_of

    def forward(self, x):
        return self.made_of(super().forward(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["workers", "micro-batches"])
def test_objects_cannot_be_gathered_and_need_a_total_and_a_count(way):
    module = Returning(lambda mean: torch.distributions.Normal(mean, 1.0))
    options = {"label": "total"} | RING_WAYS[way]
    with pytest.raises(st.ConfigurationError, match=r"returns an object.*\(total, count\)"):
        ours(module, lambda out, y: -out.log_prob(y).mean(), TABLE, **options)
    snapshot = ours(module, lambda out, y: (-out.log_prob(y).sum(), len(y)), TABLE, **options)
    trained, _ = theirs(module, lambda net: -net(X).log_prob(TOTAL[:, None]).mean())
    assert_same_weights(snapshot, trained)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "extra",
    [
        torch.sum,
        torch.std,
        lambda x: x.mean().square(),
        lambda x: torch.cat([x, -x]),
        lambda x: x.T @ x,
    ],
)
def test_an_output_that_was_computed_across_a_parts_rows_is_refused_if_the_loss_reads_it(extra):
    module, options = Returning(lambda x: {"guess": x, "extra": extra(x)}), {"label": "total"}

    def error(out, y):
        return F.mse_loss(out["guess"][:, 0], y)

    with pytest.raises(st.ConfigurationError, match="'extra' is computed on each part"):
        ours(module, lambda o, y: error(o, y) + o["extra"].max(), TABLE, workers=2, **options)
    snapshot = ours(module, error, TABLE, workers=2, **options)
    assert_same_weights(snapshot, theirs(module, lambda net: error(net(X), TOTAL))[0])


@pytest.mark.filterwarnings("error")
def test_a_loss_that_reads_an_activation_of_the_network_needs_a_total_and_a_count():
    class Keeping(torch.nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            self.size = out.abs().sum()
            return out

    module = Keeping(3, 1).double()

    def total(net, out, y):
        return (out[:, 0] - y).square().sum() + net.size

    def mean(out, y):
        return total(module, out, y) / len(y)

    with pytest.raises(st.ConfigurationError, match=r"didn't return.*\(total, count\)"):
        ours(module, mean, TABLE, label="total", workers=2)
    whole = ours(module, mean, TABLE, label="total")
    parts = ours(
        module, lambda o, y: (total(module, o, y), len(y)), TABLE, label="total", workers=2
    )
    trained, _ = theirs(module, lambda net: total(net, net(X), TOTAL) / ROWS)
    assert_same_weights(whole, trained)
    assert_same_weights(parts, trained)


def test_a_plain_number_among_the_outputs_must_be_the_same_in_all_parts():
    def loss(out, y):
        return F.mse_loss(out[0][:, 0] / out[1], y)

    module = Returning(lambda x: (x, 2.0))
    snapshot = ours(module, loss, TABLE, label="total", workers=2)
    assert_same_weights(snapshot, theirs(module, lambda net: loss(net(X), TOTAL))[0])
    with pytest.raises(st.ConfigurationError, match="parts differ"):
        ours(Returning(lambda x: (x, len(x))), loss, TABLE, label="total", workers=2)


@pytest.mark.parametrize(
    "loss",
    [lambda o, y: F.mse_loss(o, y), lambda o, y: F.mse_loss(o.logits, y) - 0.5 * o.size_],
)
def test_a_function_gets_the_logits_of_an_object_with_its_other_tensors(loss):
    kind = collections.namedtuple("Result", ["logits", "size_"])
    module = Returning(lambda x: kind(x, -0.5 * x.square().mean()))
    snapshot = ours(module, loss, TABLE, label="total", workers=2)

    def loss_of(net):
        logits, size = net(X)
        logits.logits, logits.size_ = logits, size
        return loss(logits, TOTAL[:, None])

    assert_same_weights(snapshot, theirs(module, loss_of)[0])


def test_mistakes_in_names_are_explained():
    with pytest.raises(st.DataError, match=r"for 'tpoic', but the network's outputs are \['topic'"):
        ours(TwoHeads(), {"tpoic": nn.CrossEntropyLoss()}, TABLE, label="kind")
    with pytest.raises(st.DataError, match=r"takes one output.*loss=\{name"):
        ours(TwoHeads(), torch.nn.CrossEntropyLoss(), TABLE, label="kind")
    with pytest.raises(st.ConfigurationError, match="loss_weights names 'other'"):
        spec_of(TwoHeads(), {"topic": nn.CrossEntropyLoss()}, loss_weights={"other": 1})
    with pytest.raises(st.DataError, match="In column 'total', the label"):
        ours(TwoHeads(), {"topic": nn.CrossEntropyLoss()}, TABLE, label={"topic": "total"})


@pytest.mark.parametrize("way", ["one worker", "micro-batches", "DistBelief"])
@pytest.mark.parametrize(("classes_last", "ignored"), [(True, -100), (False, -100), (False, 9)])
def test_metrics_count_each_token_that_is_not_ignored(classes_last, ignored, way):
    x = RNG.normal(size=(ROWS, 5, 5))
    y = np.where(RNG.random((ROWS, 5)) < 0.6, RNG.integers(0, 3, (ROWS, 5)), ignored)
    module = (torch.nn.Linear(5, 3) if classes_last else torch.nn.Conv1d(5, 3, 1)).double()
    chosen = [metrics.Accuracy(), metrics.F1(), metrics.TopKAccuracy(2)]
    loss, table = (
        torch.nn.CrossEntropyLoss(ignore_index=ignored),
        {"x": x, "label": y, "w": TABLE["w"]},
    )
    (entry,) = ours(
        module, loss, table, weight="w", metrics=chosen, epochs=1, **WAYS[way]
    ).progress.history

    logits = module(torch.tensor(x)).detach().movedim(-1 if classes_last else 1, -1).numpy()
    kept = y != ignored
    logits, actual, weights = logits[kept], y[kept], np.repeat(TABLE["w"], kept.sum(1))
    assert entry["accuracy"] == pytest.approx(
        np.average(logits.argmax(1) == actual, weights=weights)
    )
    assert entry["top_2_accuracy"] == pytest.approx(
        np.average(logits.argmin(1) != actual, weights=weights)
    )
    assert entry["f1"] == pytest.approx(
        f1_score(actual, logits.argmax(1), average="macro", sample_weight=weights)
    )


@pytest.mark.filterwarnings("ignore:The objective needs the whole of each batch")
@pytest.mark.parametrize("way", ["workers", "DistBelief"])
@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (torch.nn.Sigmoid(), torch.nn.BCELoss()),
        (torch.nn.Sigmoid(), torch.nn.MSELoss()),
        (torch.nn.Hardsigmoid(), lambda o, y: F.binary_cross_entropy(o, y, reduction="none")),
    ],
)
def test_metrics_know_probabilities_from_logits(last, loss, way):
    module = torch.nn.Sequential(torch.nn.Linear(3, 1), last).double()
    table = {"x": TABLE["x"], "label": TABLE["kind"] % 2}
    chosen = [metrics.Accuracy(), metrics.ROCAUC()]
    snapshot = ours(module, loss, table, metrics=chosen, validation=table, **WAYS[way])
    module.load_state_dict(tensors(snapshot.final_weights))
    shares, entry = module(X).detach().numpy()[:, 0], snapshot.progress.history[-1]
    assert 0 < (shares > 0.5).mean() < 1
    assert entry["val_accuracy"] == pytest.approx(np.mean((shares > 0.5) == table["label"]))
    assert entry["val_roc_auc"] == pytest.approx(roc_auc_score(table["label"], shares))
