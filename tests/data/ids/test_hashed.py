"""The hash of ids: its stored values, its spread, and a model that reads ids through it."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli.app import app
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding
from sparktrain.data.hashed import HashedColumn, HashedIds
from sparktrain.data.in_memory import arrow_column
from sparktrain.export.requests import request_columns

MANY = 10**9


def numbers(*columns, buckets=MANY, collation="UTF8_BINARY"):
    table = {f"c{at}": arrow_column(one, "c") for at, one in enumerate(columns)}
    ids = HashedIds(buckets, (HashedColumn(collation=Collation(collation)),) * len(table))
    found = Encoding(list(table)).with_vocabularies({None: ids}).inputs(table, np.dtype("f4"))
    return found.to_pylist() if isinstance(found, pa.Array) else found.tolist()


def test_stored_models_keep_their_buckets():
    assert numbers(["", "a", "user-12345"]) == [910828088, 98002026, 905358532]
    assert numbers(["é" * 20, "7.50"]) == [162886688, 34876584]
    assert numbers(["2024-01-31", str(2**63)]) == [181270002, 816922727]
    assert numbers([0, 7, -1, 2**63 - 1]) == [399123244, 76317215, 966698130, 868510026]
    assert numbers(["clerk", None], [7, 7]) == [825344125, 481509523]
    assert numbers(["Émile"], collation="UNICODE_CI_AI") == numbers(["emile"]) == [358994920]


def test_the_buckets_are_those_of_the_manuals_query(spark):
    rows = [(at * 7919 - 50, "xé" * at, None if at % 3 else f"j{at}") for at in range(30)]
    keys = "n", "text", "text, n", "coalesce(job, ''), n"
    df = spark.createDataFrame(rows, "n long, text string, job string")
    found = df.selectExpr(*(f"2 + pmod(xxhash64({one}), {MANY} - 2)" for one in keys)).collect()
    n, text, job = map(list, zip(*rows, strict=True))
    ours = numbers(n), numbers(text), numbers(text, n), numbers(job, n)
    assert list(map(tuple, found)) == list(zip(*ours, strict=True))


@pytest.mark.parametrize(
    "spellings",
    [
        [7, 7.0, np.float32(7), np.uint8(7), Decimal("7.00"), "7", "007", " +7.0 ", "0" * 30 + "7"],
        [-12, -12.0, Decimal(-12), "-012"],
        [0, -0.0, False, "-0", "FALSE"],
        [1, True, "true"],
        [2**63 - 1, Decimal(2**63 - 1), str(2**63 - 1), np.uint64(2**63 - 1)],
        [np.uint64(2**63), Decimal(2**63), str(2**63)],
        [Decimal("0.50"), ".5", "0.5"],
        [datetime.date(2024, 1, 31), pd.Timestamp("2024-01-31"), "2024-01-31T00:00:00.000"],
        ["ab", "ab  "],
        [None, float("nan"), -(2**63), str(-(2**63))],
    ],
)
def test_an_id_has_one_bucket_in_any_type(spellings):
    alone = {numbers([one])[0] for one in spellings}
    assert len(alone) == 1
    assert (alone == {1}) == (spellings[0] is None)
    assert len({numbers([one], ["x"])[0] for one in spellings}) == 1


def test_a_bucket_does_not_depend_on_the_rest_of_the_batch():
    texts = ["a", "7", None, "-3", "true", "2.50", "x" * 70, "9" * 19, "2024-01-31 00:00", "Ab"]
    alone = [numbers([one])[0] for one in texts]
    assert len(set(alone)) == len(texts)
    assert numbers(texts) == numbers(pd.Categorical(texts)) == alone
    assert numbers(pa.array(texts, pa.large_string())[3:]) == alone[3:]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0.5, "must hold whole numbers"),
        (float("inf"), "must hold whole numbers"),
        (2.0**53, "may have rounded it"),
        (np.float32(2**24), "may have rounded it"),
        (pd.Timestamp("2024-01-31 10:00"), "is a timestamp"),
        (b"7", "is a binary"),
        ([[7]], "is a .*list"),
    ],
)
def test_what_is_no_id_is_refused(value, message):
    with pytest.raises(st.DataError, match=f"Column 'c0' .*{message}"):
        numbers([value])


def test_a_cross_tells_its_parts_apart():
    firsts, seconds = ["ab", "a", "c", "7", None, None], ["c", "bc", "ab", None, "7", None]
    assert len(set(numbers(firsts, seconds)) - {0, 1}) == len(firsts)


def test_arrays_lose_their_nulls_and_cross_in_all_pairs():
    a, b = numbers(["a", "b"])
    tags = [["a", None, "b"], None, [], ["b"]]
    assert numbers(tags) == [[a, b], [], [], [b]]
    a1, b1, a2, b2, b4 = numbers([*"ababb"], [1, 1, 2, 2, 4])
    assert numbers(tags, [1, 2, 3, 4]) == [[a1, b1], [], [], [b4]]
    assert numbers(tags, [[1, 2], [3], [3], []]) == [[a1, a2, b1, b2], [], [], []]
    assert numbers(["a", "b"], [[1, 2], [4]]) == [[a1, a2], [b4]]


@pytest.mark.parametrize("buckets", [1000, 1024])
def test_regular_ids_are_spread_as_by_chance(buckets):
    count = np.arange(40_000)
    texts = [f"user-{one}" for one in count.tolist()]
    for columns in [count], [count << 32], [count * buckets], [texts], [count // 200, count % 200]:
        sizes = np.bincount(numbers(*columns, buckets=buckets + 2), minlength=buckets + 2)
        assert (len(sizes), *sizes[:2]) == (buckets + 2, 0, 0)
        chi_squared = sizes[2:].var() / sizes[2:].mean() * buckets
        assert abs(chi_squared - buckets) < 4 * (2 * buckets) ** 0.5


ROWS = pd.DataFrame(
    {
        "user_id": pd.array([None if at % 7 == 6 else at % 7 for at in range(42)], "Int64"),
        "job": np.arange(42) % 2,
        "item": np.arange(42) % 3 - 1,
        "seen": [list(range(at % 4)) for at in range(42)],
        "label": np.arange(42) % 6 / 3,
    }
)
USER, PAIR = st.Hashed("user_id", buckets=50), st.Hashed(["job", "item"], buckets=40)
FEATURES = {"user": USER, "pair": PAIR, "seen": USER.reading("seen")}


def trainer_for(network=None, rate=0.3):
    tables = {name: nn.Embedding(len(FEATURES[name]), 1) for name in ("user", "pair")}
    tables["seen"] = nn.EmbeddingBag(len(USER), 1, padding_idx=0)
    network = network or nn.Branches(tables, join="sum")
    return st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD(rate), dtype="float64")


def fit(rows=ROWS, network=None, **options):
    return trainer_for(network).fit(rows, **{"features": FEATURES, "verbose": False} | options)


@pytest.fixture(scope="module")
def model():
    return fit(epochs=150)


def test_scoring_finds_the_rows_that_training_taught(model):
    wanted = model.predict(ROWS)
    np.testing.assert_allclose(wanted[:, 0], ROWS.label, atol=0.05)
    as_text = ROWS.assign(user_id=ROWS.user_id.astype("string"), item=ROWS.item * 1.0)
    records = pa.Table.from_pandas(ROWS).to_pylist()
    renamed = ROWS.rename(columns={"job": "role"})
    features = FEATURES | {"pair": PAIR.reading(["role", "item"])}
    for found in (
        model.predict(as_text),
        model.predict(pa.Table.from_pandas(ROWS)),
        np.concatenate([model.predict(one) for one in records]),
        model.predict({"user": ROWS.user_id, **ROWS[["job", "item", "seen"]]}),
        np.stack(model.transform(as_text).prediction),
        np.stack(model.transform(renamed, features=features).prediction),
    ):
        np.testing.assert_allclose(found, wanted)
    assert model.predict(records[0] | {"seen": None}) == wanted[0]
    with pytest.raises(st.ConfigurationError, match="features= has another"):
        model.transform(ROWS, features=FEATURES | {"user": st.Hashed("user_id", buckets=49)})
    with pytest.raises(st.ConfigurationError, match=r"from 2 column\(s\)"):
        model.transform(ROWS, features=FEATURES | {"pair": "job"})


def test_it_is_saved_without_code(model, tmp_path):
    model.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    for other in st.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert (other.predict(ROWS) == model.predict(ROWS)).all()
        assert repr(other.vocabularies) == repr(FEATURES)
    requested = request_columns(model.fitted.columns)
    assert [name for name, one in requested.items() if one.may_be_array] == ["seen"]
    assert requested["item"].is_verbatim


def test_onnx_has_the_same_buckets(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, (300, 6))
    ids[:100] %= 5
    ids[np.random.default_rng(1).random(ids.shape) < 0.2] = -(2**63)
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {"user": ids[:, 0], "pair": ids[:, 1:3], "seen": ids[:, 3:]}
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    rows = [[None if one == -(2**63) else one for one in row] for row in ids.tolist()]
    records = [{"user_id": x[0], "job": x[1], "item": x[2], "seen": x[3:]} for x in rows]
    np.testing.assert_allclose(found, model.predict(records), atol=1e-5)

    with pytest.raises(st.ConfigurationError, match="ONNX can't hash ids other than integers"):
        fit(ROWS.assign(job="clerk")).to_onnx(tmp_path / "text.onnx")
    crossed = fit(features=FEATURES | {"seen": st.Hashed(["job", "seen"], buckets=50)})
    with pytest.raises(st.ConfigurationError, match="ONNX can't cross arrays"):
        crossed.to_onnx(tmp_path / "arrays.onnx")
    record = {"user_id": 1, "job": 1, "item": 1}
    assert crossed.predict(record | {"seen": None}) == crossed.predict(record | {"seen": []})


def test_a_lone_cross_is_the_same_with_a_collate():
    plain = fit(network=nn.Embedding(len(PAIR), 1), features=PAIR)
    options = {"features": PAIR, "collate": lambda batch: batch["job_x_item"]}
    collated = fit(network=nn.Embedding(len(PAIR), 1), **options)
    assert list(plain.vocabularies) == list(collated.vocabularies) == ["job_x_item"]
    for one in plain, collated:
        assert one.predict({"job": 1, "item": 0}) == plain.predict(ROWS)[1]
        assert one.transform(ROWS, features=["job", "item"]).prediction[1] == plain.predict(ROWS)[1]
        with pytest.raises(st.DataError, match="takes a table with the columns"):
            one.predict([1, 0])


def test_another_fit_goes_on_only_with_the_same_buckets(model, tmp_path):
    as_text = ROWS.assign(job=ROWS.job.astype(str))
    still = trainer_for(rate=0).fit(as_text, features=FEATURES, initial=model, verbose=False)
    assert (still.predict(ROWS) == model.predict(ROWS)).all()
    fewer = FEATURES | {"pair": st.Hashed(["job", "item"], buckets=39)}
    for features, message in (
        (fewer, r"Use initial.vocabularies\['pair'\] in"),
        (FEATURES | {"user": st.Vocabulary.fit(ROWS, "user_id")}, "other numbers"),
        (FEATURES | {"pair": PAIR.reading(["item", "job"])}, "in the order"),
    ):
        with pytest.raises(st.ConfigurationError, match=message):
            fit(features=features, initial=model)

    fit(epochs=1, checkpoint=tmp_path)
    with pytest.raises(st.SparkTrainError, match="40 buckets"):
        fit(epochs=2, checkpoint=tmp_path, features=fewer)
    resumed = fit(as_text, epochs=2, checkpoint=tmp_path)
    assert (resumed.predict(ROWS) == fit(epochs=2).predict(ROWS)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.Hashed([], buckets=9), "a list of names to cross"),
        (lambda: st.Hashed("a", buckets=1e6), "buckets must be a whole number from 3"),
        (lambda: st.Hashed("a", buckets=2**63), "at most"),
        (lambda: PAIR.reading("job"), "Name as many"),
        (lambda: fit(label=USER), "label can't be Hashed"),
        (lambda: fit(network=nn.EmbeddingBag(50, 1), features=FEATURES["seen"]), "padding_idx=0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(st.ConfigurationError, match=message):
        make()


@pytest.mark.slow
def test_spark_trains_and_scores_as_pandas_does(spark):
    table = pa.Table.from_pandas(ROWS)
    schema = "user_id int, job long, item long, seen array<short>, label double"
    df = spark.createDataFrame(table.to_pylist(), schema).coalesce(2)
    df = df.withColumn("job", df.job.cast("decimal(9, 2)"))
    features = FEATURES | {"pair": PAIR.reading(["job", "user_id"])}  # so two inputs read that
    on_spark, local = (fit(rows, epochs=2, features=features) for rows in (df, ROWS))
    scored = on_spark.transform(df.withColumn("user_id", df.user_id.cast("string"))).collect()
    np.testing.assert_allclose([row.prediction for row in scored], local.predict(ROWS))


@pytest.mark.slow
def test_the_collation_of_the_fit_decides(spark, tmp_path):
    if spark.version < "4":
        pytest.skip("Spark has had collations since version 4.")
    df = spark.range(8).selectExpr("collate(concat('Ab', id), 'UTF8_LCASE') AS name", "id AS label")
    names, network = st.Hashed("name", buckets=1000), nn.Embedding(1000, 1)
    with pytest.raises(st.DataError, match="'a' and 'b' are to be hashed alike"):
        fit(df, network, features={"a": names, "b": names.reading("label")})
    fit(df, network, features=names).save(tmp_path)
    model = st.load(tmp_path)
    assert model.predict(["Ab1"]) == model.predict(["aB1"]) != model.predict(["ab2"])
    plain = df.toPandas()
    with pytest.raises(st.ConfigurationError, match="other numbers"):
        fit(plain, network, features=names, initial=model)
    later = fit(plain, network, features=model.vocabularies["name"], initial=model)
    assert later.predict(["Ab1"]) == later.predict(["aB1"])


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_column_may_be_a_number_and_part_of_a_cross_and_an_id_may_be_missing(tmp_path, kind):
    rows = pd.DataFrame({"hour": [13, 7, 13], "scaled": [0.5, 0.2, 0.9], "site": ["a", None, "b"]})
    ids = {"pair": st.Hashed(["hour", "site"], buckets=99), "site": st.Hashed("site", buckets=99)}
    layers = {x: nn.Embedding(99, 1) for x in ids} | dict.fromkeys(["hour", "raw"], nn.Identity())
    features = ids | {"hour": "scaled", "raw": "hour"}
    model = fit(rows.assign(label=1.0), nn.Branches(layers, join="sum"), features=features)
    expected = np.stack(model.transform(rows).prediction)
    np.testing.assert_allclose(model.predict(rows.iloc[0].to_dict()), expected[:1])
    model.save(tmp_path / "model")
    getattr(rows, f"to_{kind}")(tmp_path / f"rows.{kind}", index=False)
    words = f"predict {tmp_path}/model {tmp_path}/rows.{kind} --out {tmp_path}/out.parquet"
    result = CliRunner().invoke(app, words.split())
    assert result.exit_code == 0, result.stderr
    np.testing.assert_allclose(
        np.vstack(pd.read_parquet(tmp_path / "out.parquet").prediction), expected
    )
