"""Objects as a user pickles them: `python -m tests.releases.pickled FILE`, in a release's tree."""

import os
import pickle
import sys
from pathlib import Path

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NeuralRegressor

COLUMNS = {
    "town": ["Lyon", "Osaka", "Quito"] * 20,
    "note": ["late again", "on time"] * 30,
    "size": [float(at % 7) for at in range(60)],
}


def record(spark):
    import torch

    df = spark.createDataFrame(list(zip(*COLUMNS.values(), strict=True)), list(COLUMNS))
    towns = st.Vocabulary.fit(df, "town")
    of_ids = nn.Sequential(nn.Embedding(len(towns), 2), nn.Linear(2, 2))
    classifier = {"loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam()}
    of_torch = st.Trainer(torch.nn.Linear(1, 2), **classifier)
    table = NeuralRegressor(labelCol="size", textCols=["note"], hiddenLayers=[2], members=2)
    models = [
        st.Trainer(of_ids, **classifier).fit(df, features=towns, label="note"),
        of_torch.fit(df, features=["size"], label="note"),
        table.setParams(featuresCols=["town", "note"], epochs=1).fit(df).model,
    ]
    return towns, [(model, model.predict(COLUMNS).tolist()) for model in models]


if __name__ == "__main__":
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    builder = SparkSession.builder.master("local[1]").config("spark.sql.shuffle.partitions", 1)
    Path(sys.argv[1]).write_bytes(pickle.dumps(record(builder.getOrCreate())))
