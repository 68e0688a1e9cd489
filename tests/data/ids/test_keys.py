"""One key for each id or category, in vocabularies and tables alike, with no Spark."""

import datetime
import pickle
import struct
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data import kinds
from sparktrain.data.keys import KeyRule
from sparktrain.data.vocabulary import KnownIds
from tests.data.ids.views import FEATURES, IDS, VIEWS, extended, known, towers
from tests.offline import model_offline
from tests.tabular.tables import encoding_of, model_of

DAYS = [datetime.date(2024, 1, 30), datetime.date(2024, 1, 31)]
AS_INTEGERS = [
    *(pa.array([1, 0], kind) for kind in ("int8", "uint64", "float32", "float64")),
    *(pa.array(map(Decimal, (1, 0)), pa.decimal128(38, scale)) for scale in (0, 2, 18)),
    pa.array(["1", "0"]),
    pa.array(["+01.00", "-0"], pa.large_string()),
    pa.array([True, False]),
    pa.array([1, 0]).dictionary_encode(),
    pa.array(pd.Categorical([1.0, 0.0])),
]
AS_DAYS = [
    pa.array(DAYS),
    pa.array(np.array(DAYS, "datetime64[ns]")),
    pa.array(pd.to_datetime(DAYS, utc=True).tz_convert("Asia/Tokyo")),
    pa.array(["2024-01-30", "2024-01-31"]),
    pa.array(["2024-01-30T00:00:00.000Z", "2024-01-31T09:00:00+09:00"]),
]


def vocabulary_of(column):
    kind = kinds.of_arrow(column.type)
    empty = KnownIds.empty(of_integers=kind in ("integer", "float", "double"), rule=KeyRule(kind))
    ids = pickle.loads(pickle.dumps(extended(empty, column, [2, 1])))
    return lambda values: ids.numbered(values, "x").tolist()


def category_of(column):
    table = {"x": column.take([0, 0, 1] * 4), "y": [0, 1] * 6}
    encoding = encoding_of(table, x="category")
    return lambda values: encoding.inputs({"x": values}, np.dtype("f4"))["categories"][
        :, 0
    ].tolist()


@pytest.mark.parametrize("fitted_on", [vocabulary_of, category_of])
@pytest.mark.parametrize("forms", [AS_INTEGERS, AS_DAYS], ids=["integers", "days"])
def test_any_type_in_training_finds_the_same_values_in_any_other(fitted_on, forms):
    for trained in forms:
        is_text = trained.type in (pa.string(), pa.large_string())
        if pa.types.is_timestamp(trained.type):  # which no vocabulary or category is fitted on
            continue
        numbers = fitted_on(trained)
        for scored in forms:
            if is_text and scored.type in (pa.string(), pa.large_string()) and scored != trained:
                continue  # two strings are told apart as they are spelled
            assert numbers(scored) == [2, 3], (trained, scored)
            assert [*numbers(scored[:1]), *numbers(scored[1:])] == [2, 3], (trained, scored)


@pytest.mark.parametrize("fitted_on", [vocabulary_of, category_of])
@pytest.mark.parametrize(
    ("trained", "scored", "problem"),
    [
        (["007", "7"], [7], "are the same"),
        (["north", "south"], [1], "can't hold 'north'"),
        ([Decimal(2**53), Decimal(1)], [2.0**53], "round"),
        ([2**24 + 1, 2**24], np.float32([2**24]), "round"),
        ([1, 2], DAYS, "the type date"),
    ],
)
def test_what_is_ambiguous_or_lossy_is_refused(fitted_on, trained, scored, problem):
    with pytest.raises(st.DataError, match=f"Column 'x'.*{problem}"):
        fitted_on(pa.array(trained))(pa.array(scored))


def test_arrays_of_ids_follow_the_same_rule():
    for ids in (known([7, 8]), known(["07", "08"])):
        given = pa.array([[8.0, np.nan, 9.0], None, [7.0]])
        assert ids.numbered(given, "x").to_pylist() == [[3, 1], [], [2]]
    too_large = pa.array([[Decimal(2**70), None, Decimal(7)]])
    assert known([7]).numbered(too_large, "x").to_pylist() == [[1, 2]]


def test_new_ids_of_another_type_are_spelled_as_the_old_ones_or_refused():
    assert known(["7", "+8", "8.0"], known([7])).in_order().to_pylist() == [7, 8]
    assert known([7, 8], known(["7"])).in_order().to_pylist() == ["7", "8"]
    with pytest.raises(st.DataError, match="how a new id is spelled"):
        known([7, 8], known(["007"]))
    with pytest.raises(st.DataError, match="an id that int64 can't hold"):
        known([Decimal(2**70)], known([7]))


def test_a_few_ids_are_found_among_many_in_another_type():
    ids = known([f"{at:07}" for at in range(0, 240_000, 2)])
    assert ids.numbered(pa.array([0, 5, 239_998, None]), "x").tolist() == [2, 1, 120_001, 1]
    assert ids.numbered(pa.array(["0000004"]), "x").tolist() == [4]


@pytest.fixture(scope="module")
def two_towers():
    trainer = st.Trainer(towers(), loss=nn.InBatchSoftmaxLoss(), optimizer=optim.SGD(0.1))
    return model_offline(trainer.spec, VIEWS, features=FEATURES, label=None)


@pytest.fixture(scope="module")
def shops():
    table = {"shop": [1, 2] * 20, "name": ["a", "b"] * 20, "size": np.arange(40.0)}
    return model_of(table | {"y": [0, 1] * 20}, epochs=1, shop="category")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("large", [2**63, 2**70, -(2**70)])
def test_an_integer_beyond_64_bits_is_an_unknown_id_or_a_large_amount(two_towers, shops, large):
    def vector(item):
        return two_towers.predict([{"item": x, "tags": []} for x in (item, 104)], method="movie")

    np.testing.assert_array_equal(vector(large), vector(None))
    given = {"shop": large, "name": "a", "size": large}
    same = {"shop": 99, "name": "a", "size": float(large)}
    for more in ([], [{"shop": 1, "name": "b", "size": 0.5}]):
        wanted = shops.predict_proba([same, *more])
        np.testing.assert_array_equal(shops.predict_proba([given, *more]), wanted)

    trainer = st.Trainer(nn.Linear(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    line = model_offline(trainer.spec, {"a": [1], "b": [2], "label": [1.0]}, features=["a", "b"])
    for rows in ([[large, 1]], {"a": large, "b": 1}, pd.DataFrame({"a": [large], "b": [1]})):
        np.testing.assert_array_equal(line.predict(rows), line.predict([[float(large), 1]]))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("large", [2**63, 2**70, 10**400], ids=["63", "70", "1329"])
def test_an_integer_that_has_no_reading_is_a_data_error(two_towers, shops, large):
    trainer = st.Trainer(
        nn.Branches({"id": nn.Embedding(3, 1)}), loss=nn.MSELoss(), optimizer=optim.SGD(0.1)
    )
    plain = model_offline(trainer.spec, {"id": [1], "label": [1.0]}, features={"id": "id"})
    for rows in ({"id": large}, {"id": [large] * 2}, [{"id": large}, {"id": 1}]):
        with pytest.raises(st.DataError):
            plain.predict(rows)
    with pytest.raises(st.DataError, match="'user'"):
        two_towers.predict({"user": large}, method="user")
    with pytest.raises(st.DataError, match="'name'"):
        shops.predict({"shop": 1, "name": large, "size": 1})


def test_a_torch_table_gets_plain_ids_as_integers_in_any_type():
    torch = pytest.importorskip("torch")
    trainer = st.Trainer(torch.nn.Embedding(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    model = model_offline(trainer.spec, {"id": [1], "label": [1.0]}, features={"input": "id"})
    for ids in ([1.0, 0.0], [Decimal("1.00"), Decimal(0)]):
        np.testing.assert_array_equal(model.predict({"id": ids}), model.weights["weight"][::-1])


@pytest.mark.filterwarnings("ignore:Column 'label' holds numbers as strings")
def test_digits_as_string_labels_are_the_same_classes_as_integers():
    trainer = st.Trainer(nn.Linear(1, 3), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    table = {"features": [0.0] * 3, "label": ["1", "2", "10"]}
    numbered = model_offline(trainer.spec, table).fitted.predictor.collator.numbered
    assert numbered(np.array([1, 2, 10])).tolist() == [0, 2, 1]
    with pytest.raises(st.DataError, match=r"the labels \[0\]"):
        numbered(np.array([0, 1]))


def test_a_table_refuses_ids_that_float32_may_have_rounded():
    table = nn.Embedding(2**24 + 2, 1)
    table._check_ids(np.float32([5]), np.array([5]))
    with pytest.raises(st.DataError, match="as float32"):
        table._check_ids(np.float32([2**24 + 1]), np.array([2**24]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_long_unknown_strings_are_not_kept(shops):
    def score(at):
        shops.predict({"shop": 1, "name": f"{at:9}" + "x" * 100_000, "size": 1.0})

    for at in range(12):  # which are examined for a warning
        score(-at)
    tracemalloc.start()
    try:
        for at in range(150):
            score(at)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1_000_000


def damaged(model, folder, old, new):
    """A saved model with other bytes in its users' vocabulary, and a checksum that fits them."""
    users, to_bytes = IDS["user"], KnownIds.to_bytes
    assert users.to_bytes().count(old) == 1

    def changed(ids):
        return to_bytes(ids).replace(old, new) if ids is users else to_bytes(ids)

    with mock.patch.object(KnownIds, "to_bytes", changed):
        model.save(folder)
    return folder


def test_a_vocabulary_with_bad_offsets_is_a_storage_error(two_towers, tmp_path):
    offsets = struct.pack("<3q", 2, 4, 6), struct.pack("<3q", 2, 2**40, 6)
    script = "import sys, sparktrain as st; st.load(sys.argv[1]).vocabularies['user'].values"
    command = [sys.executable, "-c", script, damaged(two_towers, tmp_path, *offsets)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "StorageError: A vocabulary's file" in done.stderr) == (1, True)


@pytest.mark.parametrize("wrong", [2, -1, 2**30])
def test_a_vocabulary_with_bad_numbers_is_a_storage_error(two_towers, tmp_path, wrong):
    numbers = struct.pack("<3i", 2, 3, 4), struct.pack("<3i", 2, wrong, 4)
    with pytest.raises(st.StorageError, match="A vocabulary's file is damaged"):
        st.load(damaged(two_towers, tmp_path, *numbers))
