"""Collations, char padding and changed types on real DataFrames, with Spark as the oracle."""

import random
import sys
import unicodedata
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.collation import Collation
from sparktrain.ml import NeuralClassifier
from sparktrain.runtime.frame import frame_of

needs_collations = pytest.mark.skipif(not hasattr(F, "collate"), reason="Spark 4 has them")
NAMES = [
    *("UTF8_BINARY_RTRIM", "UTF8_LCASE", "UNICODE", "UNICODE_CI", "UNICODE_AI"),
    "UNICODE_CI_AI_RTRIM",
]
OF_LANGUAGES = "de_CI_AI", "en_CI", "fr_AI", "it", "nl_CI", "pt_CI_AI"
# Each group's members are equal under some collations, and not under others.
ALIKE = [
    ["a", "A", "\xe1", "a\u0301", "\xc4", "\uff41", "\xaa", "ae", "\xe6"],
    ["i", "I", "\u0130", "\u0131", "i\u0307", "ij", "\u0133"],
    ["\u03c3", "\u03c2", "\u03a3"],
    ["o", "\xf8", "\xd8", "\u01ff"],
    ["l", "\u0142", "l\xb7", "\u0140"],
    ["\u0438", "\u0439", "\u0438\u0306", "\u0419", "\u0451", "\u0435"],
    ["\u304b", "\u30ab", "\u304c", "\uff76", "\u30f5"],
    ["2", "\u0662", "\xb2", "\u2461"],
    ["\u0915", "\u0915\u0941", "\u0958"],
    ["\u0e40\u0e01", "\u0e01\u0e40", "\uac00", "\u1100\u1161"],
    ["", " ", "  ", "\xa0", "\t", "\xad", "\u200b", "\x01"],
]


def assert_groups_as_spark_does(spark, texts, names):
    df = spark.createDataFrame(list(enumerate(texts)), "at int, text string").coalesce(1)
    firsts = (f"min(at) OVER (PARTITION BY collate(text, '{x}')) AS {x}" for x in names)
    rows = df.selectExpr("at", *firsts).collect()
    for name in names:
        places = {}
        keys = Collation(name).keys(pa.array(texts)).to_pylist()
        ours = [places.setdefault(key, at) for at, key in enumerate(keys)]
        wrong = [(x.at, x[name], ours[x.at]) for x in rows if x[name] != ours[x.at]]
        assert not wrong, (name, ascii([[texts[at] for at in one] for one in wrong[:5]]))


@needs_collations
def test_keys_are_equal_where_spark_says_so(spark):
    rng = random.Random(0)
    words = [rng.choices(ALIKE, k=rng.randint(1, 2)) for _ in range(150)]
    texts = ["".join(map(rng.choice, word)) for word in words for _ in range(8)]
    assert_groups_as_spark_does(spark, [*(x for group in ALIKE for x in group), *texts], NAMES)


@needs_collations
def test_a_sharp_s_is_what_spark_takes_it_for(spark):
    """Not under UNICODE_AI, where ICU's comparison and its sort keys contradict each other."""
    words = "stra\xdfe", "strasse", "STRASSE", "STRA\u1e9eE"
    names, pairs = ("UTF8_LCASE", "UNICODE_CI", "UNICODE_CI_AI"), list(combinations(words, 2))
    tests = (f"collate('{a}', '{name}') = '{b}'" for name in names for a, b in pairs)
    keys = (Collation(name).keys(pa.array(pair)) for name in names for pair in pairs)
    assert [a == b for a, b in keys] == list(spark.sql(f"SELECT {', '.join(tests)}").first())


@needs_collations
@pytest.mark.soak
def test_every_character_has_the_key_that_spark_gives_it(spark):
    characters = map(chr, range(sys.maxunicode))
    texts = [x for x in characters if unicodedata.category(x) not in ("Cn", "Co", "Cs")]
    texts = [x for x in texts if not unicodedata.name(x, "").startswith(("CJK UNI", "HANGUL SYL"))]
    assert_groups_as_spark_does(spark, texts, [*NAMES, *OF_LANGUAGES])


def as_char(df, name, length):
    """As a table's char(n) column is read."""
    declared = {"__CHAR_VARCHAR_TYPE_STRING": f"char({length})"}
    return df.withColumn(name, F.rpad(name, length, " ")).withMetadata(name, declared)


def test_a_char_column_of_a_table_is_known_to_be_padded(spark, tmp_path):
    spark.sql(f"CREATE TABLE padded (a char(4), b varchar(4)) USING parquet LOCATION '{tmp_path}'")
    try:
        assert [x.collation.padded for x in frame_of(spark.table("padded")).schema] == [True, False]
    finally:
        spark.sql("DROP TABLE padded")


@pytest.fixture(scope="module")
def orders(spark):
    """A drink and its label come in several spellings each."""
    return spark.range(120, numPartitions=1).selectExpr(
        "collate(array('Caf\xe9', 'CAFE', 'tea', 'Tea')[id % 4], 'UNICODE_CI_AI') AS drink",
        "collate(if(id % 4 < 2, if(id % 3 = 0, 'Bar', 'bar'), 'home'), 'UTF8_LCASE') AS label",
        "cast(100 + int(id % 4 / 2) AS decimal(12, 2)) AS shop",
        "array(collate(if(id % 2 = 0, 'hot', 'hot '), 'UTF8_BINARY_RTRIM')) AS tags",
    )


@needs_collations
@pytest.mark.slow
def test_a_vocabulary_and_a_trainers_labels_follow_their_columns(orders, tmp_path):
    drinks = st.Vocabulary.fit(orders, "drink", min_count=60)  # which no one spelling reaches
    shops = st.Vocabulary.fit(orders, "shop")
    assert (drinks.values, shops.values) == (["CAFE", "Tea"], ["100", "101"])
    later = orders.selectExpr("if(shop = 100, 'cafe', 'Mate') AS drink", "double(shop + 1) AS shop")
    assert drinks.extend(later).values == ["CAFE", "Tea", "Mate"]
    assert shops.extend(later).values == ["100", "101", "102"]

    tables = {name: nn.Embedding(4, 2, std=0.01) for name in ("drink", "shop")}
    trainer = st.Trainer(
        nn.Branches(tables, join="sum"),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.Adam(0.5),
        strategy=st.RingAllReduce(workers=1),
    )
    features = {"drink": drinks, "shop": shops}
    trainer.fit(orders, features=features, epochs=8, verbose=False).save(tmp_path)
    model = st.load(tmp_path)
    assert model.classes == ["Bar", "home"]
    wanted = model.predict({"drink": ["CAFE", "Tea"], "shop": ["100", "101"]})
    assert wanted.argmax(axis=1).tolist() == [0, 1]
    given = {"drink": ["cafe\u0301", "TEA"], "shop": [100, 101.0]}
    np.testing.assert_array_equal(model.predict(given), wanted)
    plain = orders.selectExpr(
        "string(binary(drink)) AS drink", "int(shop)", "upper(label) AS label"
    )
    padded = as_char(as_char(plain, "drink", 9), "label", 6)
    assert model.evaluate(padded) == pytest.approx(model.evaluate(orders))


@pytest.mark.slow
def test_vocabularies_of_floats_booleans_and_dates_grow_by_other_types(spark):
    df = spark.range(6).selectExpr(
        "if(id = 0, double('nan'), id % 2) AS x", "id < 9 AS flag", "date'2024-01-01' AS day"
    )
    later = df.selectExpr("'02' AS x", "0 AS flag", "timestamp(day + 1) AS day")
    found = [st.Vocabulary.fit(df, name).extend(later).values for name in df.columns]
    assert found == [[1, 0, 2], ["true", "0"], ["2024-01-01", "2024-01-02"]]


@needs_collations
@pytest.mark.slow
def test_an_estimator_follows_its_columns(orders):
    options = {"members": 1, "hiddenLayers": [], "epochs": 15, "verbose": False}
    fitted = NeuralClassifier(featuresCols=["drink", "tags"], **options).fit(orders)
    assert fitted.classes == ["bar", "home"]
    assert [one.values for one in fitted.model.fitted.table.all_features] == [
        ["Caf\xe9", "tea"],
        ["hot "],
    ]
    assert fitted.predict({"drink": "cafe", "tags": ["hot"]}).tolist() == ["bar"]
    assert fitted.transform(orders).where("label = prediction").count() == 120
    assert "UTF8_LCASE" in dict(fitted.transform(orders.drop("label")).dtypes)["prediction"]
    plain = orders.withColumn("label", F.expr("string(binary(lower(label)))"))
    padded = as_char(plain.withColumn("drink", F.expr("string(binary(drink))")), "drink", 9)
    assert fitted.transform(as_char(padded, "label", 6)).where("label = prediction").count() == 120


@needs_collations
def test_a_collation_of_a_language_with_its_own_rules_is_refused(spark):
    df = spark.range(9).selectExpr("collate(string(id), 'sv_CI') AS name", "double(id) AS x")
    trainer = st.Trainer(nn.Linear(1, 9), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    for fit in (
        lambda: st.Vocabulary.fit(df, "name"),
        lambda: trainer.fit(df, features="x", label="name"),
        lambda: NeuralClassifier(featuresCols=["name"], labelCol="x").fit(df),
        lambda: NeuralClassifier(featuresCols=["x"], labelCol="name").fit(df),
    ):
        with pytest.raises(st.DataError, match="'name' has the collation sv_CI"):
            fit()
