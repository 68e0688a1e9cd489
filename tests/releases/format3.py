"""Stores small models with all that format 3 adds: `python -m tests.releases.format3 FOLDER`."""

import json
import sys
from pathlib import Path

import torch
from pyspark.sql import SparkSession
from torch.nn.utils.parametrize import register_parametrization

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NeuralRegressor

RECORDS = [{"town": "LYON", "x": 0.5}, {"town": "s\xe8te", "x": -1.0}, {"town": "Albi", "x": 2.0}]


class Counting(torch.nn.Module):
    """It has a hook, a parametrization, a complex buffer and an attribute that training changes."""

    def __init__(self):
        super().__init__()
        self.head = register_parametrization(torch.nn.Linear(1, 1), "weight", torch.nn.Tanh())
        self.head.register_forward_hook(self.shifted)
        self.register_buffer("turn", torch.tensor(3 + 4j), persistent=False)
        self.steps = 0

    def shifted(self, layer, inputs, output):
        return output + self.steps

    def forward(self, x):
        self.steps += self.training
        return self.head(x.reshape(-1, 1)) * self.turn.abs()


def models(spark):
    town = "collate(array('Lyon', 'lyon', 'S\xc8TE')[id % 3], 'UTF8_LCASE') AS town"
    df = spark.range(60).selectExpr(town, "sin(id) AS x", "int(id % 3 / 2) + sin(id) AS label")
    towns, bend = st.Vocabulary.fit(df, "town"), nn.GELU()
    bend.approximate = "tanh"
    options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(0.01)}
    ids = st.Trainer(nn.Sequential(nn.Embedding(len(towns), 1), bend), **options)
    table = NeuralRegressor(featuresCols=["town", "x"], hiddenLayers=[2], epochs=2)
    return {
        "ids": ids.fit(df, features=towns, epochs=2),
        "torch": st.Trainer(Counting(), **options).fit(df, features="x", epochs=2),
        "table": table.setParams(validationFraction=0.2).fit(df).model,
    }


def main(folder):
    answers = {}
    for name, model in models(SparkSession.builder.master("local[2]").getOrCreate()).items():
        model.save(folder / name)
        answers[name] = model.predict(RECORDS).tolist()
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    from tests.releases import format3  # so that the pickle names the class, and has no bytecode

    format3.main(Path(sys.argv[1]))
