"""A two-tower recommender on raw ids, histories and tags: `python two_towers.py ml-100k/`.

The folder has MovieLens-100k as the `recbole` package ships it (Harper and Konstan 2015).
"""

import sys

from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain import nn, optim


def read(spark, folder):
    reader = spark.read.options(sep="\t", header=True)
    views = reader.csv(f"{folder}/ml-100k.inter", "user int, item int, rating float, time double")
    columns = "item int, title string, year string, tags string"
    movies = reader.csv(f"{folder}/ml-100k.item", columns)
    return views, movies.withColumn("tags", F.split("tags", " "))


def around(count):
    """The user's views just before and after this one, without the one that is to be predicted."""
    in_time = Window.partitionBy("user").orderBy("time", "item")
    spans = in_time.rowsBetween(-count, -1), in_time.rowsBetween(1, count)
    return F.concat(*(F.collect_list("item").over(span) for span in spans))


def training_rows(views, movies):
    # A user's other movies are no negatives. Labels have one length, so the row's own fills it up.
    matches = F.concat(F.array("item"), around(64), F.array_repeat("item", 128))
    columns = {
        "history": around(8),
        "matches": F.slice(matches, 1, 129),
        "popularity": F.count("*").over(Window.partitionBy("item")),
    }
    return views.withColumns(columns).join(movies.select("item", "tags"), "item")


def viewers(views):
    return views.groupBy("user").agg(F.sort_array(F.collect_list("item")).alias("history"))


def fit(rows, width=64, decay=3.0, temperature=1.0, epochs=8):
    ids = st.Vocabulary.fit(rows, ["user", "item", "tags"])
    ids["history"] = ids["item"].reading("history")

    table = {"embedding_dim": width, "std": 0.01, "sparse": False}  # so that all rows decay
    user, item = (nn.Embedding(len(ids[name]), **table) for name in ("user", "item"))
    history, tags = (
        nn.EmbeddingBag(len(ids[name]), padding_idx=0, **table) for name in ("history", "tags")
    )
    viewer = nn.Sequential(
        nn.Branches({"user": user, "history": history}, join="sum"),
        nn.LayerNorm(width, elementwise_affine=False),
    )
    movie = nn.Branches({"item": item, "tags": tags}, join="sum")
    trainer = st.Trainer(
        nn.Branches({"viewer": viewer, "movie": movie}, join=None),
        loss=nn.InBatchSoftmaxLoss(
            temperature, correct_popularity=True, remove_accidental_hits=True
        ),
        optimizer=optim.AdamW(0.005, weight_decay=decay, schedule=optim.WarmupLR(0.05)),
    )
    label = {"popularity": "popularity", "matches": "matches"}
    return trainer.fit(rows, features=ids, label=label, epochs=epochs, batch_size=512)


if __name__ == "__main__":
    views, movies = read(SparkSession.builder.getOrCreate(), sys.argv[1])
    model = fit(training_rows(views, movies))
    best = model.top_k(viewers(views), movies, k=10, exclude=views)
    for row in best.where("user = 196").orderBy("rank").collect():
        print(row.title)
