"""Neural collaborative filtering (He et al. 2017) on a million users: `python recommender.py`.

The clicks are made up: a user likes the items of one of ten genres. Only a few thousand users
are active, and a step sends and updates just the rows that it touches.
"""

import sys

from pyspark.sql import SparkSession

import sparktrain as st
from sparktrain import metrics, nn, optim

ITEMS = 1000


def network(users):
    def towers(join):
        tables = {"user": nn.Embedding(users, 8, std=0.1), "item": nn.Embedding(ITEMS, 8, std=0.1)}
        return nn.Branches(tables, join=join)

    mlp = nn.Sequential(towers("concat"), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU())
    return nn.Sequential(nn.Branches({"gmf": towers("product"), "mlp": mlp}), nn.Linear(16, 1))


def clicks(spark, users, rows, active=2000):
    df = spark.range(rows).selectExpr(
        f"pmod(hash(pmod(hash(id, 1), {active})), {users}) AS user",
        f"pmod(hash(id, 2), {ITEMS}) AS item",
    )
    return df.selectExpr("*", "int(user % 10 = item % 10) AS label")


def fit(df, users, **options):
    trainer = st.Trainer(
        network(users),
        loss=nn.BCEWithLogitsLoss(),
        optimizer=optim.Adam(0.02),
        metrics=[metrics.ROCAUC()],
        strategy=st.RingAllReduce(workers=2),
    )
    return trainer.fit(df, features={"user": "user", "item": "item"}, batch_size=1024, **options)


def main(users=1_000_000):
    spark = SparkSession.builder.getOrCreate()
    spark.conf.set("spark.sparktrain.sharedMemory", "false")  # over TCP, as between hosts
    train, test = clicks(spark, users, 300_000).randomSplit([0.9, 0.1], seed=0)
    model = fit(train, users, epochs=4, validation=test)
    print(f"Held-out ROC-AUC: {model.history[-1]['val_roc_auc']:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
