"""An encoding and a network that grow by the values of new rows."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.ml.initial import Initial
from sparktrain.tabular.columns import Column
from sparktrain.tabular.defaults import Defaults, SecondDefaults, Sizes
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.fitting.summaries import Summarizer
from tests.export.orders import later_records, order_model, orders
from tests.tabular.tables import arrow, model_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(training|rare values)")


def widened(model, table, most=1000, **roles):
    """The model from which an estimator would start on this table."""
    table, old = arrow(table), model.fitted.table
    columns = [
        Column.from_json({"name": one.name, "role": roles[one.name], "type": one.kind}, old.rules)
        if one.name in roles and one.role == "ignored"
        else one.for_new_rows(one.name, one.kind)
        for one in old.all_features
    ]
    kind = "string" if table["label"].type == pa.string() else "number"
    columns.append(old.label.for_new_rows("label", kind))
    summarizer = Summarizer(columns, old.rules, Defaults(len(table["label"])), 2000)
    initial = Initial(model, classifies=old.classes is not None)
    *summaries, of_label = summarizer.of_whole(list(table.values()))
    features, label = initial.grown_features(summaries, most), old.label.grow(of_label)
    return initial.grown(TableEncoding.of(features, label, old.rules))


def grown(model, most=1000, **columns):
    table = orders() | {name: pa.array(values * 80) for name, values in columns.items()}
    return widened(model, table, most)


@pytest.fixture(scope="module", autouse=True, params=["views", "no hidden layer", "format 2"])
def kind_of_network(request):
    usual = Defaults.network
    builders = {
        "views": usual,
        "no hidden layer": lambda self, table, given: usual(self, table, given._replace(hidden=[])),
        "format 2": lambda _, table, given: SecondDefaults(100).network(
            table, Sizes(given.hidden, members=1)
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Defaults, "network", builders[request.param])
        yield


@pytest.fixture(scope="module")
def model(kind_of_network):
    return order_model()


def test_it_starts_with_the_old_answers_and_has_rows_for_the_new_values(model):
    new = grown(model, city=["Lima", "Oslo", "Lima"], shop=[9, None, 7], tags=[["x"], ["a"], []])
    records = later_records()
    single = [one for one in records if one["tags"] != ["x", "a", "y"]]  # two unknown tags were one
    np.testing.assert_allclose(new.predict_proba(single), model.predict_proba(single), atol=1e-6)
    added = {"city": ["Lima"], "shop": ["9"], "tags": ["x"]}
    for before, after in zip(
        model.fitted.table.all_features, new.fitted.table.all_features, strict=True
    ):
        if name := before.name in added and before.name:
            assert after.values == before.values + added[name]
        else:
            assert after == before


def test_a_full_column_keeps_its_values(model):
    new = grown(model, most=2, city=["Lima", "Oslo", "Lima"])
    assert new.fitted.table.all_features == model.fitted.table.all_features


def test_a_new_class_takes_its_place_in_the_order(model):
    new, records = grown(model, label=["lowest", "mid", "mid"]), later_records()
    assert (new.classes, new.fitted.table.label.counts) == (
        ["high", "low", "lowest", "mid"],
        [0, 0, 80, 160],
    )
    shares = new.predict_proba(records)[:, [0, 1, 3]]
    np.testing.assert_allclose(
        shares / shares.sum(axis=1)[:, None], model.predict_proba(records), atol=1e-6
    )


def test_labels_of_another_type_keep_their_classes_and_add_none():
    model = order_model(orders() | {"label": pa.array(["01", "02"] * 120)})
    assert grown(model, label=[1, 2, 2]).classes == ["01", "02"]
    with pytest.raises(st.DataError, match="labels that training didn't have"):
        grown(model, label=[1, 2, 3])


def assert_same_answers(new, old, rows):
    np.testing.assert_allclose(new.fitted.outputs(rows), old.fitted.outputs(rows), atol=2e-5)


def are_told_apart(model, table):
    """Whether all rows reach the network as different inputs."""
    inputs = model.fitted.table.inputs(arrow(table), np.dtype("f4"))
    return len(np.unique(np.hstack(list(inputs.values())), axis=0)) == len(table["x"])


def test_numbers_dates_and_gaps_beyond_the_old_ones_change_no_answer(model):
    later = datetime.datetime(2023, 5, 5, 5)
    columns = {"count": [-40, None, 90], "amount": [1e3, 2e3, -5.0], "at": [later, None, later]}
    new = grown(model, **columns, day=[later.date()] * 3)
    assert_same_answers(new, model, later_records()[:40])
    assert_same_answers(new, model, later_records()[0] | {"count": None, "amount": 1e3})
    count, at = (
        next(x for x in new.fitted.table.all_features if x.name == y) for y in ("count", "at")
    )
    assert (count.edges[0][0], count.edges[0][-1], count.missing) == (-40, 90, True)
    assert at.edges[0][-1] == pytest.approx(19482 + 5 / 24)


@pytest.mark.parametrize(
    ("then", "now", "role"),
    [
        ([5.0], [1.0, 5.0, 9.0], "number"),
        ([5.0, None], [1.0, 2.0, 5.0], "number"),
        ([0.0, 100.0], list(np.linspace(40, 60, 30)), "number"),
        ([[0.0, 3.0], [1.0, 3.0]], [[20.0, 3.0], [30.0, 3.0], [30.0, 500.0]], "vector"),
        ([f"id {n}" for n in range(120)], ["a", "b"], "category"),
        ([[f"id {n}"] for n in range(120)], [["a"], ["b"]], "tags"),
    ],
    ids=["constant", "constant with gaps", "one bin", "vector", "ids", "tags"],
)
def test_a_column_gets_room_for_what_it_now_holds(then, now, role):
    def table(values):
        other = np.arange(120) % 7.0
        return {"x": values * (120 // len(values)), "other": other, "label": other + 50}

    old = model_of(table(then), epochs=5, x=role, label="target")
    rows = table(now)
    new = widened(old, rows | {"label": rows["label"] * 3}, x=role)
    np.testing.assert_allclose(new.predict(table(then)), old.predict(table(then)), atol=1e-4)
    assert new.fitted.table.label.center == pytest.approx(3 * old.fitted.table.label.center)
    assert new.fitted.table.all_features[0].role == role
    if role != "tags":
        assert are_told_apart(new, {"x": now, "other": [0.0] * len(now)})
    if role == "number":
        assert len(new.fitted.table.all_features[0].edges[0]) > 2


def test_a_vector_in_other_units_is_refused(model):
    with pytest.raises(st.DataError, match=r"Element 1 of column 'shape' is .* times as large"):
        grown(model, shape=[[0.0, 1e4], [1.0, 2e4], [0.0, 0.0]])


def test_a_code_for_a_missing_number_widens_nothing():
    table = {"x": np.arange(120) % 9.0, "label": np.arange(120.0)}
    spelling = {"x": {"spelling": {"kind": "number", "missing": ["-999"]}}}
    old = model_of(table, epochs=1, changes=spelling, label="target")
    (feature,) = widened(
        old, table | {"x": np.where(table["x"], table["x"], -999)}
    ).fitted.table.all_features
    assert (feature.edges[0][0], feature.missing) == (0, True)


@pytest.mark.slow
def test_a_year_of_daily_fits_needs_few_bins():
    def day(number):
        return {"x": number + np.arange(240) / 240, "label": np.arange(240.0)}

    model = first = model_of(day(0), epochs=1, label="target")
    for number in range(1, 366):
        model = widened(model, day(number))
    (edges,) = model.fitted.table.all_features[0].edges
    assert edges[-1] > 365.99 and len(edges) < 256
    np.testing.assert_allclose(model.predict(day(0)), first.predict(day(0)), atol=0.01)


def test_a_short_list_that_has_become_ids_is_refused(request):
    def table(values):
        return {"x": [f"v{n % values}" for n in range(5005)], "label": np.arange(5005.0)}

    old = model_of(table(3), epochs=1, label="target")
    assert len(widened(old, table(1000)).fitted.table.all_features[0].values) == 1000
    if "format 2" not in request.node.name:
        with pytest.raises(st.DataError, match="may grow to 1,000, but it now has 1,001"):
            widened(old, table(1001), most=2000)
