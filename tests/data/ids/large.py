"""Vocabularies that count as large at any size, and what they must hold."""

from collections import Counter

import numpy as np

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.vocabulary import KnownIds
from sparktrain.runtime.spark.frames.id_counts import IdCounter

_SIZES = {
    "runtime.id_files.MAPPED_IDS_BYTES": 0,
    "storage.model_format.MAPPED_IDS_BYTES": 0,
    "data.id_table.PIECE_BYTES": 500,
    "runtime.id_files.PIECE_BYTES": 500,
    "runtime.local.frame.BATCH_BYTES": 700,
    "runtime.spark.frames.id_counts._FETCHED_BYTES": 12_000,
}


def treat_as_large(monkeypatch):
    for name, size in _SIZES.items():
        monkeypatch.setattr(f"sparktrain.{name}", size)


def forbid_whole_copies(monkeypatch):
    to_bytes = KnownIds.to_bytes

    def of_no_ids(known):
        assert not known.table.count
        return to_bytes(known)

    monkeypatch.setattr(KnownIds, "to_bytes", of_no_ids)


def by_frequency(values, known=()):
    """The ids in the order of their numbers."""
    counts = Counter(one for one in values if one is not None and one not in known)
    return [*known, *sorted(counts, key=lambda one: (-counts[one], one))]


def fit_labels(df, users, **options):
    """One step gives each id its label."""
    trainer = st.Trainer(
        nn.Embedding(len(users), 1, std=0),
        loss=nn.MSELoss(),
        optimizer=optim.SGD(200),
        strategy=st.RingAllReduce(workers=1),
    )
    return trainer.fit(df, features=users, batch_size=400, verbose=False, **options)


def check_large_vocabularies(spark, monkeypatch, folder):
    """Spark sorts them, the driver fetches them in parts, and executors map their files."""
    treat_as_large(monkeypatch)
    monkeypatch.delattr(IdCounter, "_sort_here")
    df = spark.range(400, numPartitions=2).selectExpr(
        "concat('\xfc', id * 7 % 400) AS user",
        "array(id * id % 301 - 150, id % 7) AS items",
        "double(id) AS label",
    )
    rows = df.collect()
    users, items = st.Vocabulary.fit(df, ["user", "items"], dropout=0).values()
    assert users.values == by_frequency(row.user for row in rows)
    assert items.values == by_frequency(item for row in rows for item in row["items"])

    forbid_whole_copies(monkeypatch)
    fit_labels(df, users).save(folder)
    model = st.load(folder)
    scored = model.transform(df).collect()
    np.testing.assert_allclose([x.prediction[0] for x in scored], [x.label for x in scored], 1e-5)
    assert model.evaluate(df)["loss"] < 1e-6
    later = spark.range(900, numPartitions=2).selectExpr("concat('\xfc', id * id % 1601) AS user")
    more = model.vocabularies["user"].extend(later)
    assert more.values == by_frequency((row.user for row in later.collect()), users.values)
