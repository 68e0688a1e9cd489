"""Ids and their numbers, in memory."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.columns import RawEncoding
from tests.conftest import ROOT
from tests.data.ids.views import FEATURES, IDS, VIEWS, known, towers
from tests.offline import model_offline

RECORDS = [
    {"user": "u3", "item": 104, "tags": ["b", "new"]},
    {"user": "nobody", "item": None, "tags": None},
]


def spec_of(network):
    return st.Trainer(network, loss=nn.InBatchSoftmaxLoss(), optimizer=optim.SGD(0.1)).spec


@pytest.fixture(scope="module")
def model():
    return model_offline(spec_of(towers()), VIEWS, features=FEATURES, label=None)


@settings(max_examples=30)
@given(some.data(), some.sampled_from([some.text(max_size=3), some.integers(-(2**63), 2**63 - 1)]))
def test_hashing_and_searching_both_find_what_a_dict_does(data, ids):
    first, second = (data.draw(some.lists(ids, min_size=n, unique=True)) for n in (17, 1))
    old = known(first)
    new = pickle.loads(pickle.dumps(known(second, old)))
    wanted = {one: at for at, one in enumerate([*sorted(first), *sorted({*second} - {*first})], 2)}
    asked = [first[0], first[-1], *second[:3], data.draw(ids), None]
    assert new.numbered(pa.array(asked * 9), "x")[: len(asked)].tolist() == [
        wanted.get(x, 1) for x in asked
    ]
    assert [new.numbered(pa.array([x]), "x")[0] for x in asked] == [wanted.get(x, 1) for x in asked]
    assert (new.in_order().to_pylist(), new.begins_with(old)) == (list(wanted), True)


def test_frequent_ids_come_first():
    assert known(list("abcbcc")).in_order().to_pylist() == ["c", "b", "a"]


def test_a_batch_with_no_known_id_gives_a_warning():
    with pytest.warns(UserWarning, match="column 'x' has no id.*which had 'u1'"):
        known(["u1"]).numbered(pa.array(["U1"] * 100), "x")


def test_a_changed_type_is_converted_only_where_that_is_exact():
    integers = known([7, 2**60])
    for values in (pa.array([7.0, np.nan]), pa.array(["7", None]), pa.array([7, 8], pa.int8())):
        assert integers.numbered(values, "x").tolist() == [2, 1]
    for ids, values in (
        (integers, [7.5]),
        (integers, [2.0**60]),
        (integers, ["x"]),
        (known(["07", "7"]), [7]),
    ):
        with pytest.raises(st.DataError, match="Column 'x'"):
            ids.numbered(pa.array(values), "x")


def test_a_tower_takes_raw_ids_in_any_form_and_needs_only_its_own(model):
    weights = model.weights
    item, tag = (
        IDS[x].numbered(pa.array([one]), x)[0] for x, one in (("item", 104), ("tags", "b"))
    )
    wanted = [
        weights["movie.item.weight"][item] + weights["movie.tags.weight"][[tag, 1]].mean(axis=0),
        weights["movie.item.weight"][1],
    ]
    frame = pd.DataFrame(RECORDS)
    for rows in (RECORDS, frame, frame[["item", "tags"]], frame.to_dict("list"), pa.table(frame)):
        np.testing.assert_allclose(model.predict(rows, method="movie"), wanted, rtol=1e-6)
    for record, vector in zip(RECORDS, wanted, strict=True):
        np.testing.assert_allclose(model.predict(record)["movie"], [vector], rtol=1e-6)
    with pytest.raises(st.DataError, match="'tags'"):
        model.predict({"item": 104}, method="movie")
    with pytest.raises(st.DataError, match="'tags' held arrays of ids"):
        model.predict({"item": [104, 105], "tags": ["a", "b"]}, method="movie")


def test_arrays_have_one_width_in_every_batch_and_collate_gets_them_so():
    def collate(batch):
        assert batch["tags"].shape[1] == 4
        return dict(batch)

    features = RawEncoding(list(IDS)).with_vocabularies(IDS)
    model = model_offline(
        spec_of(towers()), VIEWS, features=features, label=None, collate=collate, batch_size=2
    )
    assert model.history[-1]["step"] > 1


def test_vocabularies_are_saved_without_pickle(model, tmp_path):
    model.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".arrow"}
    loaded = st.load(tmp_path)
    assert loaded.vocabularies["tags"].values == ["a", "b", "c", "d"]
    np.testing.assert_array_equal(loaded.predict(RECORDS)["movie"], model.predict(RECORDS)["movie"])


def test_a_stored_model_with_vocabularies_stays_readable():
    stored = st.load(ROOT / "tests/fixtures/ids-v2")
    assert stored.vocabularies["user"].values == [f"u{at}" for at in range(7)]
    np.testing.assert_array_equal(
        stored.predict(RECORDS)["user"], stored.weights["user.weight"][[5, 1]]
    )
