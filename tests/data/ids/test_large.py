"""Many columns in one pass, and vocabularies that lie in files."""

import copy
import datetime
import pickle
import shutil
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain.data.collation import Collation
from sparktrain.data.keys import KeyRule
from sparktrain.data.vocabulary import KnownIds
from sparktrain.fingerprint.describer import Describer
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.id_files import extend_ids
from sparktrain.runtime.spark.frames.id_counts import IdCounter
from sparktrain.storage import model_format
from sparktrain.storage.folder import Folder
from tests.data.ids.large import (
    by_frequency,
    check_large_vocabularies,
    fit_labels,
    forbid_whole_copies,
    treat_as_large,
)

USERS = pd.DataFrame({"user": [f"u{at * 7 % 400}" for at in range(400)], "label": np.arange(400.0)})
MIXED = {
    "user": ["b", "a", "b", None],
    "item": [7, 7, None, -1],
    "whole": [2.0, float("nan"), 2.0, 1.0],
    "price": [Decimal("10.50"), Decimal("9.00"), None, None],
    "flag": [True, True, False, None],
    "day": [datetime.date(2024, 1, 2)] * 3 + [datetime.date(2024, 1, 1)],
    "tags": [["y", None, "x"], None, [], ["y"]],
    "seen": [[3], [3, 1], None, [2]],
}
VALUES = {
    "user": ["b", "a"],
    "item": [7, -1],
    "whole": [2, 1],
    "price": ["10.5", "9"],
    "flag": ["true", "false"],
    "day": ["2024-01-02", "2024-01-01"],
    "tags": ["y", "x"],
    "seen": [3, 1, 2],
}


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.table])
def test_a_list_of_columns_gives_each_its_own_vocabulary(frame):
    df = frame(MIXED)
    found = st.Vocabulary.fit(df, list(MIXED))
    assert {one.column: one.values for one in found.values()} == VALUES
    assert all(
        found[x].known.to_bytes() == st.Vocabulary.fit(df, x).known.to_bytes() for x in found
    )
    with pytest.raises(st.DataError, match="No id occurs 2 or more times in column 'price'"):
        st.Vocabulary.fit(df, list(MIXED), min_count=2)
    for wrong in ([], ["user", 1], {"user"}):
        with pytest.raises(st.ConfigurationError, match="a name or a list of names"):
            st.Vocabulary.fit(df, wrong)


@pytest.mark.slow
def test_spark_reads_its_rows_once_for_all_columns(spark):
    rows = spark.sparkContext.accumulator(0)
    source = spark.sparkContext.parallelize(zip(*MIXED.values(), strict=True), 2)
    df = spark.createDataFrame(
        source.map(lambda row: rows.add(1) or row),
        "user string, item int, whole float, price decimal(6, 2), flag boolean, day date, "
        "tags array<string>, seen array<bigint>",
    )
    wanted = VALUES
    if hasattr(F, "collate"):
        spellings = "array(user, upper(user), if(item = -1, 'c', NULL))"
        df = df.selectExpr("*", f"transform({spellings}, x -> collate(x, 'UTF8_LCASE')) AS names")
        wanted = VALUES | {"names": ["B", "A", "c"]}
    found = st.Vocabulary.fit(df, df.columns)
    assert {name: one.values for name, one in found.items()} == wanted
    assert rows.value == 4


@pytest.mark.slow
def test_large_vocabularies_on_spark(spark, monkeypatch, tmp_path):
    check_large_vocabularies(spark, monkeypatch, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(F, "collate"), reason="Spark 4 has collations")
def test_the_spellings_of_an_id_meet_in_one_range_and_a_lost_range_is_noticed(spark, monkeypatch):
    treat_as_large(monkeypatch)
    df = spark.range(1000, numPartitions=2).selectExpr(
        "collate(concat(if(id < 600, 'e', '\xc9'), id % 600), 'UNICODE_CI_AI') AS user"
    )
    stream, lost = IdCounter._stream, [1]

    def with_a_gap_at_first(*arguments):
        task = lost.pop() if lost else -1
        return (row for row in stream(*arguments) if row["task"] != task)

    monkeypatch.setattr(IdCounter, "_stream", with_a_gap_at_first)
    with pytest.warns(UserWarning, match="Restarting.*lost a part of its cache"):
        users = st.Vocabulary.fit(df, "user", min_count=2)
    assert sorted(users.values) == sorted(f"e{at}" for at in range(400))


@pytest.mark.parametrize("spell", [int, "\xe9{}".format, lambda x: "x" * (x % 3)])
def test_a_file_has_the_numbers_that_memory_has(spell, monkeypatch):
    rng = np.random.default_rng(0)
    first, later = ([spell(x) for x in (rng.zipf(1.2, 900) % n).tolist()] for n in (500, 2000))
    frames = [pa.table({"id": ids}) for ids in (first, later)]
    small = st.Vocabulary.fit(frames[0], "id")
    described = Describer(None)(small.known)
    assert described["ids"] == Describer(None)(small.known.ids)  # as checkpoints have it
    assert described["numbers"] == Describer(None)(small.known.numbers)

    treat_as_large(monkeypatch)
    large = st.Vocabulary.fit(frames[0], "id")
    assert large.known.table.file and not small.known.table.file
    assert b"".join(map(bytes, large.known.table.file.chunks())) == small.known.to_bytes()
    assert large.values == by_frequency(first)
    assert Describer(None)(large.known) == described
    assert pickle.loads(pickle.dumps(large)).values == large.values
    assert copy.deepcopy(large).known is large.known

    more = large.extend(frames[1])
    assert more.values == by_frequency(later, large.values)
    assert more.known.begins_with(large.known) and more.known.begins_with(small.known)
    assert large.known.begins_with(more.known) == (len(more) == len(large))
    numbers = more.known.numbered(frames[1]["id"].combine_chunks(), "id")
    assert [more.values[number - 2] for number in numbers] == later


def test_new_ids_are_merged_in_by_their_keys(monkeypatch):
    treat_as_large(monkeypatch)
    empty = KnownIds.empty(of_integers=False, rule=KeyRule(collation=Collation("UTF8_LCASE")))
    users = st.Vocabulary("id", empty)
    for letters in ("aC", "ABd"):
        users = users.extend(pa.table({"id": [f"{x}{at}" for x in letters for at in range(90)]}))
    assert users.known.ids.to_pylist() == sorted(users.values, key=str.lower)
    assert [one[0] for one in users.values[::90]] == ["a", "C", "B", "d"]


def test_writing_a_file_holds_only_pieces():
    """Arrow's own peak can't be reset, so its memory is looked at whenever a piece is asked for."""
    peaks, before = [], pa.total_allocated_bytes()

    class Counts:
        def __iter__(self):
            for start in range(0, 2_000_000, 20_000):
                peaks.append(pa.total_allocated_bytes() - before)
                ids = np.arange(start, start + 20_000)
                yield pa.record_batch([ids, ids % 3 + 1], ["id", "rows"])

    empty, runtime = KnownIds.empty(of_integers=True), frame_of(USERS).runtime
    tracemalloc.start()
    try:
        known = extend_ids(empty, Counts(), "id", runtime)
        peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert max(peaks) < known.table.nbytes / 8
    assert known.numbered(pa.array([2, 5, 1, -1]), "id").tolist() == [2, 3, 666_668, 1]


def test_a_model_opens_its_vocabulary_only_for_an_id(monkeypatch, tmp_path):
    treat_as_large(monkeypatch)
    forbid_whole_copies(monkeypatch)
    model = fit_labels(USERS, st.Vocabulary.fit(USERS, "user", dropout=0))
    for name in ("whole", "damaged"):
        model.save(tmp_path / name)
    path = tmp_path / "damaged" / "vocabulary-0.arrow"
    path.write_bytes(path.read_bytes().replace(b"u399", b"u39x"))
    whole, damaged = st.load(tmp_path / "whole"), st.load(tmp_path / "damaged")
    shutil.rmtree(tmp_path / "whole")
    assert len(damaged.vocabularies["user"]) == 402
    assert whole.vocabularies["user"].known.dropout == 0
    np.testing.assert_allclose(whole.predict(USERS)[:, 0], USERS.label, 1e-5)
    for use in (lambda: damaged.predict(["u1"]), lambda: damaged.save(tmp_path / "copy")):
        with pytest.raises(st.StorageError, match=r"vocabulary-0.arrow is damaged"):
            use()


def test_inputs_that_differ_in_collation_share_a_file(tmp_path):
    plain = st.Vocabulary.fit(USERS, "user").known
    given = {("input", "seen"): plain, ("label", None): plain.read_as(Collation(padded=True))}
    folder, files = Folder(str(tmp_path)), {}
    entries = model_format._add_vocabularies(given, files)
    folder.write("model", 3, {"vocabularies": entries}, files)
    found = model_format._open_vocabularies(folder, folder.manifest("model", 3))
    assert list(files) == ["vocabulary-0.arrow"]
    assert {x: y.as_read for x, y in found.items()} == {x: y.as_read for x, y in given.items()}


def test_a_fit_resumes_and_goes_on_with_a_large_vocabulary(monkeypatch, tmp_path):
    fit_labels(USERS, st.Vocabulary.fit(USERS, "user", dropout=0), checkpoint=tmp_path)
    treat_as_large(monkeypatch)
    users = st.Vocabulary.fit(USERS, "user", dropout=0)
    model = fit_labels(USERS, users, checkpoint=tmp_path, epochs=2)
    other = st.Vocabulary.fit(pd.concat([USERS, USERS[-1:]]), "user", dropout=0)
    with pytest.raises(st.SparkTrainError, match="features"):
        fit_labels(USERS, other, checkpoint=tmp_path, epochs=3)
    with pytest.raises(st.ConfigurationError, match="other numbers than in initial"):
        fit_labels(USERS, other, initial=model)
    later = USERS.assign(user="v" + USERS.user)
    model = fit_labels(later, users.extend(later), initial=model)
    np.testing.assert_allclose(model.predict(["u7", "vu14"])[:, 0], [1, 2], 1e-5)


def test_onnx_takes_a_mapped_vocabulary_up_to_its_limit(monkeypatch, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    treat_as_large(monkeypatch)
    model = fit_labels(USERS, st.Vocabulary.fit(USERS, "user", dropout=0))
    model.to_onnx(path := tmp_path / "model.onnx")
    (found,) = runtime.InferenceSession(path).run(None, {"input": np.array(["u14"], object)})
    assert found.item() == pytest.approx(2)
    monkeypatch.setattr("sparktrain.export.onnx.models._MOST_IDS", 399)
    with pytest.raises(st.ConfigurationError, match="at most 399 ids"):
        model.to_onnx(tmp_path / "other.onnx")
