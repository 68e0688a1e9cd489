"""How columns are fitted, stored and folded."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain._util.described import from_json, to_json
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.columns import Column, Rules, feature_for, label_for
from sparktrain.tabular.columns.base import Count
from sparktrain.tabular.defaults import Defaults
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.fitting.summaries import Summarizer
from sparktrain.tabular.records import RecordEncoder
from tests.conftest import ROOT
from tests.export.orders import orders
from tests.tabular.tables import edited, encoding_of, summaries_of

FLOAT = np.dtype("f4")
PASTED, WIDE = "New\u00a0York", "\uff2f\uff53\uff41\uff4b\uff41"
GAS, NARROW_GAS = "\u30ac\u30b9", "\uff76\uff9e\uff7d"


def summarizer_of(table):
    *features, label = frame_of(table).schema
    columns = [*map(feature_for, features), label_for(label, classifies=True)]
    return Summarizer(columns, Rules(), Defaults(len(table)), 1000)


def test_the_summaries_of_batches_add_up_to_those_of_the_whole():
    table = pa.table(orders())
    summarizer, whole = summarizer_of(table), table.to_batches()[0].columns
    first, second = (batch.columns for batch in table.to_batches(170))
    totals = summarizer.merge(summarizer.totals(second), summarizer.totals(first))
    rows = Counter()
    for at, *fields in (*summarizer.counts(first), *summarizer.counts(second)):
        for key, spelling, count in zip(*(x.to_pylist() for x in fields), strict=True):
            rows[at, key, spelling] += count
    counts = [Count(*key, count) for key, count in rows.items()]
    found, wanted = summarizer.finish(totals, counts, whole), summarizer.of_whole(whole)
    assert [one.column for one in found] == [one.column for one in wanted]


def test_a_fresh_column_has_the_keys_in_the_order_that_fingerprints_hold():
    table = pa.table(orders() | {"same": [1] * 240}).select([0, 1, 3, 6, 7, 8, 10, 9])
    summaries = summarizer_of(table).of_whole(table.to_batches()[0].columns)
    assert [" ".join(one.column.to_json()) for one in summaries] == [
        "name type role missing edges distinct center scale range",
        "name type role width center scale",
        "name type role missing values rare_share",
        "name type role missing edges distinct",
        "name type zoned role missing edges distinct",
        "name type role missing values rare_share",
        "name type role missing why",
        "name role type missing classes counts commonest",
    ]


@pytest.mark.parametrize("folder", ["table-v2", "models-v3/table"])
def test_stored_columns_are_written_as_they_were_read(folder):
    manifest = json.loads((ROOT / "tests/fixtures" / folder / "model.json").read_text())
    read = from_json(stored := manifest["columns"]["encoding"])
    assert to_json(TableEncoding.of(read.all_features, read.label, read.rules)) == stored


def test_a_label_has_its_params_last_and_a_warm_start_drops_them():
    *_, summary = summaries_of({"x": range(40), "y": [0, 1] * 20})
    stored = replace(summary.column.with_thresholds([1, 2]), metric="f1").to_json()
    assert list(stored)[-2:] == ["thresholds", "metric"]
    assert Column.from_json(stored, Rules()).grow(summary).to_json() == summary.column.to_json()


def test_features_names_the_columns_as_for_any_encoding():
    assert encoding_of({"x": range(40), "same": [1] * 40, "y": [0, 1] * 20}).features == ["x"]


def test_a_role_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(st.StorageError, match=r"role 'polygon'.*Upgrade"):
        Column.from_json({"name": "x", "role": "polygon"}, Rules())


def towns(values, **options):
    return encoding_of({"x": values * 4, "y": [0, 1] * 2 * len(values)}, **options)


def slots(encoding, values):
    """It checks that records get the same."""
    found = encoding.inputs({"x": pa.array(values)}, FLOAT)["categories"].ravel().tolist()
    encoder = RecordEncoder(encoding, FLOAT)
    assert [encoder.inputs({"x": value})["categories"].item() for value in values] == found
    return found


@pytest.mark.filterwarnings("ignore:.*known from training")
@pytest.mark.parametrize("swapped", [False, True])
def test_folding_overlooks_other_spaces_and_widths(swapped):
    usual, other = ["new york", "Osaka", GAS], [PASTED, WIDE, NARROW_GAS]
    trained, scored = (other, usual) if swapped else (usual, other)
    encoding = towns(trained, fold=True)
    assert sorted(slots(encoding, trained)) == [2, 3, 4]
    assert slots(encoding, scored) == slots(encoding, trained)
    assert slots(towns(trained), scored) == [0, 0, 0]
    assert slots(towns(["102", "5"], fold=True), ["10\u00b2"]) == [0]


def test_training_counts_such_spellings_as_one_value():
    values = [PASTED, "New York", "NEW YORK", WIDE, "Osaka", "osaka", "Lyon"]
    (feature,) = towns(values, fold=True).all_features
    assert feature.values == ["new york", "osaka", "lyon"]
    *_, label = summaries_of({"x": range(14), "y": values * 2}, fold=True)
    assert label.column.counts == [2, 6, 6]


def test_a_model_that_knows_two_such_spellings_keeps_them_apart():
    known = {"x": {"values": ["new york", PASTED.lower(), WIDE.lower(), "osaka"]}}
    encoding = edited(towns(["a", "b"], fold=True), known)
    assert slots(encoding, ["New York", PASTED, WIDE, "Osaka"]) == [2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*known from training")
def test_a_fit_from_an_older_checkpoint_folds_as_it_began():
    table = pa.table({"x": ["New York", PASTED] * 9 + [WIDE, "Osaka", "osaka"], "y": [0, 1, 1] * 7})
    rules = Rules(fold=True, fold_widths=False)
    summarizer = Summarizer(summarizer_of(table).columns, rules, Defaults(21), 1000)
    feature, label = (x.column for x in summarizer.of_whole(table.to_batches()[0].columns))
    encoding = TableEncoding.of([feature], label, rules).with_label(replace(label, metric="f1"))
    assert slots(encoding, ["New York", PASTED, "Osaka", WIDE]) == [2, 3, 4, 0]
