"""What a table's network learns from, and how its members train."""

import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain._util.arrays import SparseBatch
from sparktrain.fit.routes import Route, table_routes
from sparktrain.ml import NeuralRegressor
from sparktrain.nn.binding import bind, first_values
from sparktrain.nn.module import Context
from sparktrain.tabular import networks, views
from sparktrain.tabular.columns.text import hashed_words
from sparktrain.tabular.defaults import Defaults, SecondDefaults, Sizes
from sparktrain.tabular.members import FOLD, Members, WithFolds, loss_for
from sparktrain.tabular.networks import Shape
from tests.offline import fit_offline
from tests.problems import assert_close
from tests.tabular.tables import arrow, edited, encoding_of, model_of

RNG = np.random.default_rng(0)
MIXED = {
    "amount": [None, *RNG.normal(size=59)],
    "kind": RNG.choice(["a", "b", "c"], 60).tolist(),
    "note": [" ".join(RNG.choice(["late", "again", "ok", ""], 3)) for _ in range(59)] + [None],
    "tags": [RNG.choice(["x", "y", "z"], n % 3).tolist() for n in range(59)] + [None],
    "y": RNG.choice(["no", "yes", "maybe"], 60).tolist(),
}
# Where rare values are common, training hides no category, and so takes the plain gradient.
ENCODING = edited(encoding_of(MIXED, note="text"), {"kind": {"rare_share": 1.0}})
SHAPE = SecondDefaults(60).shape()._replace(hidden=[5], dropout=0)


def buckets(text):
    return hashed_words(pa.array([text], pa.string()), 2**16, np.dtype("f4")).columns.tolist()


def test_words_are_hashed_as_saved_models_expect():
    assert buckets("Prize") == [zlib.crc32(b"prize") % 2**16]
    assert buckets("free prize") == [35777, 49608, 54556]
    assert buckets("FREE,  \uff50rize.") == buckets("free prize") != buckets("prize free")
    assert len(buckets("\u6771\u4eac")) == len(buckets("\u00a35")) == 3
    assert buckets("caf\u00e9") == buckets("cafe\u0301") != buckets("cafe")
    assert buckets(None) == buckets(" .. ") == []


def test_text_and_tags_are_learned_from_and_saved(tmp_path):
    def table(rows):
        is_urgent, is_new = RNG.random((2, rows)) < 0.5
        words = (" ".join(f"w{n}" for n in RNG.integers(0, 30, 4)) for _ in range(rows))
        notes = [
            text + " URGENT!" * one for text, one in zip(words, is_urgent.tolist(), strict=True)
        ]
        tags = [["shop", "new"] if one else ["shop", None] for one in is_new]
        return {"note": notes, "tags": tags, "y": is_urgent + 2 * is_new}

    model_of(table(2000), epochs=5, note="text").save(tmp_path)
    assert st.load(tmp_path).evaluate(table(200))["accuracy"] > 0.98


def weights_after(network, loss, table, features, *, steps=4, start=None, **options):
    trainer = st.Trainer(network, loss=loss, optimizer=optim.SGD(0.1), dtype="float64")
    snapshot = trainer.spec.first_snapshot()
    snapshot.state.weights.update(start or {})
    first = dict(snapshot.state.weights)
    options |= {"features": features, "label": "y", "epochs": steps, "start": snapshot}
    return first, fit_offline(trainer.spec, table, **options).state.weights


def lone_view(name, hidden, members=1):
    view = views.SEVERAL[name]._replace(column_dropout=0)
    return views.mixture({name: view}, ENCODING, Shape((), 0, 2, members=members), hidden)


@pytest.mark.parametrize(
    "network",
    [networks.network(ENCODING, SHAPE), lone_view("robust", [5, 4]), lone_view("smooth", [])],
    ids=["format 2", "robust", "smooth and linear"],
)
def test_the_gradient_is_the_slope_of_the_loss(network):
    loss = nn.CrossEntropyLoss()
    first, _ = weights_after(network, loss, arrow(MIXED), ENCODING, steps=1)
    start = {name: RNG.normal(0, 0.1, one.shape) for name, one in first.items()}
    _, stepped = weights_after(network, loss, arrow(MIXED), ENCODING, steps=1, start=start)
    model = model_of(MIXED, epochs=1, note="text")

    def loss_at(name, change):
        weights, parts = start | {name: start[name] + change}, {"network": network, "loss": loss}
        moved = st.Model(
            parts | {"metrics": []}, weights, np.dtype("f8"), model.fitted.columns, None
        )
        return moved.evaluate(MIXED)["loss"]

    for name, before in start.items():
        direction = RNG.normal(size=before.shape)
        slope = (loss_at(name, 1e-7 * direction) - loss_at(name, -1e-7 * direction)) / 2e-7
        assert ((before - stepped[name]) / 0.1 * direction).sum() == pytest.approx(
            slope, 1e-5, 1e-8
        ), name


class Diluted(nn.CrossEntropyLoss):
    """The mean is over all rows, of which a member has three quarters."""

    def __call__(self, outputs, labels):
        return tuple(0.75 * one for one in super().__call__(outputs, labels))


@pytest.mark.parametrize("workers", [1, 3])
def test_each_member_of_a_stack_trains_as_if_alone_on_the_rows_outside_its_fold(workers):
    folds, loss = np.arange(60) % 4, loss_for(ENCODING.label, 3)
    table, stack = arrow(MIXED | {FOLD: folds}), lone_view("smooth", [5, 4], members=3)
    first, together = weights_after(stack, loss, table, WithFolds(ENCODING), workers=workers)

    def of_second(weights):
        axes = {name: int(".inputs." in name) for name in weights if name != "blend"}
        return {name: np.split(weights[name], 3, axis)[1] for name, axis in axes.items()}

    own = {name: column.filter(pa.array(folds != 1)) for name, column in table.items()}
    lone = lone_view("smooth", [5, 4])
    _, alone = weights_after(lone, Diluted(), own, ENCODING, start=of_second(first))
    assert alone.pop("blend") == 0
    assert_close(of_second(together), alone, 1e-12)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_blend_follows_the_slope_of_the_loss_on_the_rows_left_out(workers):
    chosen = {name: views.SEVERAL[name] for name in ("fine", "smooth", "selective")}
    network = views.mixture(chosen, ENCODING, Shape((), 0, 2, members=2), [5])
    table, features = arrow(MIXED | {FOLD: np.arange(60) % 2}), WithFolds(ENCODING)
    start = {"blend": np.array([0.1, -0.1, 0.0])}
    loss, options = loss_for(ENCODING.label, 6), {"steps": 1, "start": start, "workers": workers}
    first, stepped = weights_after(network, loss, table, features, **options)
    dtype = np.dtype("f8")
    inputs, labels = features.inputs(table, dtype), features.labels(table["y"], "y", dtype)

    def held_out_loss(change):
        bound = bind(network, Context(dtype), first | {"blend": start["blend"] + change})
        return nn.CrossEntropyLoss()(bound.forward(inputs), labels)[0].mean()

    slopes = [(held_out_loss(step) - held_out_loss(-step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert min(map(abs, slopes)) > 1e-4
    np.testing.assert_allclose((start["blend"] - stepped["blend"]) / 0.1, slopes, rtol=1e-5)


def test_three_workers_drop_the_columns_that_one_does():
    network, loss = (
        Defaults(60).network(ENCODING, Sizes([4], members=2)),
        loss_for(ENCODING.label, 8),
    )
    one, three = (
        weights_after(network, loss, arrow(MIXED), ENCODING, workers=n)[1] for n in (1, 3)
    )
    assert_close(one, three, 1e-12)


def test_each_plain_member_trains_as_if_alone_on_the_rows_outside_its_fold():
    folds, members = np.arange(60) % 4, [networks.network(ENCODING, SHAPE) for _ in range(3)]
    table, loss = arrow(MIXED | {FOLD: folds}), loss_for(ENCODING.label, 3)
    first, together = weights_after(Members(members), loss, table, WithFolds(ENCODING), workers=3)

    def of_second(weights):
        prefix = "members.1."
        return {x.removeprefix(prefix): weights[x] for x in weights if x.startswith(prefix)}

    own = {name: column.filter(pa.array(folds != 1)) for name, column in table.items()}
    _, alone = weights_after(members[1], Diluted(), own, ENCODING, start=of_second(first))
    assert_close(of_second(together), alone, 1e-12)


@pytest.mark.parametrize(
    ("class_weight", "share"), [(None, 0.2), ("balanced", 0.5), ({"rare": 12}, 0.75)]
)
def test_class_weights_set_the_odds(class_weight, share):
    table = {"x": ["a", "b"] * 100, "y": ["rare"] * 40 + ["usual"] * 160}
    model = model_of(table, class_weight=class_weight, epochs=100)
    assert model.predict_proba({"x": ["a"]})[0, 0] == pytest.approx(share, abs=0.04)


def test_a_class_weight_for_no_class_is_refused():
    with pytest.raises(st.ConfigurationError, match="label 'Yes', but the classes are"):
        loss_for(ENCODING.label, 1, {"Yes": 2})


@pytest.mark.slow
def test_the_defaults_find_a_few_telling_columns_among_many():
    from sklearn.ensemble import HistGradientBoostingRegressor

    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1500, 30))).add_prefix("x")
    rows["label"] = 3 * (rows.x0 > 0.5) + rows.x1 + rng.normal(0, 0.3, 1500)
    train, test = rows[:500], rows[500:]
    model = NeuralRegressor(featuresCols=list(rows)[:-1], verbose=False).fit(train).model
    trees = HistGradientBoostingRegressor().fit(train.iloc[:, :-1], train.label)
    of_trees = np.sqrt(np.mean((trees.predict(test.iloc[:, :-1]) - test.label) ** 2))
    assert model.evaluate(test)["rmse"] < 1.15 * of_trees  # a lone step is what trees do best
    shares = dict(zip(model.network.named_layers, model.weights["blend"], strict=True))
    assert shares["selective"] > shares["smooth"]


@pytest.mark.filterwarnings("ignore:.*rare values")
def test_a_new_value_of_a_short_list_scores_near_the_mean():
    rows = pd.DataFrame({"kind": list("abcd") * 250, "x": np.arange(1000) % 7})
    rows["label"] = rows.kind.map({"a": 10, "b": 11, "c": 12, "d": 20}) + rows.x
    stage = NeuralRegressor(featuresCols=["kind", "x"], members=2, verbose=False).fit(rows)
    known, new = stage.predict({"kind": ["d", "e"], "x": [0, 0]})
    assert (known, new) == (pytest.approx(20, abs=0.3), pytest.approx(13.25, abs=2.5))


def test_text_stays_sparse_beside_a_short_list(monkeypatch):
    model = model_of(MIXED, epochs=1, note="text")
    monkeypatch.setattr(SparseBatch, "to_dense", lambda _: pytest.fail("It was made dense."))
    assert len(model.predict(MIXED)) == 60


def test_the_table_of_a_view_with_no_indicators_can_be_sharded():
    network = views.mixture(views.LONE, ENCODING, Shape((), 0, word_width=2, members=1))
    assert table_routes(network) == {"wide.inputs.categories.0.weight": [Route(("categories",))]}


@pytest.mark.parametrize("hidden", [None, []])
def test_a_row_is_validated_alike_whether_or_not_the_others_have_a_fold(hidden):
    network, dtype = Defaults(60).network(ENCODING, Sizes(hidden, members=4)), np.dtype("f8")
    first = first_values(network, 0, dtype)
    weights = {name: RNG.normal(0, 0.2, one.shape) for name, one in first.items()}
    bound, inputs = bind(network, Context(dtype), weights), ENCODING.inputs(arrow(MIXED), dtype)
    folds = RNG.integers(0, 3, 60)  # the last member has no row
    outputs = bound.forward(inputs | {"fold": folds})
    beside_none = bound.forward(inputs | {"fold": np.append(folds[:-1], -1)})
    np.testing.assert_allclose(outputs[:-1], beside_none[:-1], rtol=1e-10)
    np.testing.assert_allclose(beside_none[-1], bound.forward(inputs)[-1], rtol=1e-10)
