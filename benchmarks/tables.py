"""The estimators' defaults beside boosted trees: `python -m benchmarks.tables FOLDER`.

FOLDER holds adult.data and adult.test (Becker and Kohavi 1996) and winequality-white.csv (Cortez et
al. 2009) from the UCI Machine Learning Repository. `--scoring` instead times `transform`.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import arrow_udf
from pyspark.sql.types import ArrayType, FloatType
from sklearn import datasets, ensemble, metrics

import sparktrain as st
from benchmarks import fashion, harness
from sparktrain import nn, optim, triggers
from sparktrain.ml import NeuralClassifier, NeuralRegressor


def tables(folder: Path) -> Iterator[tuple[str, str, pd.DataFrame, pd.DataFrame]]:
    def adult(name: str, skipped: int) -> pd.DataFrame:
        names = [*"abcdefghijklmn", "label"]
        options = {"skipinitialspace": True, "na_values": "?", "skiprows": skipped}
        rows = pd.read_csv(folder / name, names=names, **options)
        return rows.assign(label=rows.label.str.rstrip(".")).replace({np.nan: None})

    def fifths(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        return rows[rows.index % 5 != 0], rows[rows.index % 5 == 0]

    yield "Adult", "AUC", adult("adult.data", 0), adult("adult.test", 1)
    wine = pd.read_csv(folder / "winequality-white.csv", sep=";")
    yield "Wine", "RMSE", *fifths(wine.rename(columns={"quality": "label"}))
    digits = datasets.load_digits(as_frame=True).frame
    yield "digits", "accuracy", *fifths(digits.rename(columns={"target": "label"}))


def score(metric: str, model: object, x: pd.DataFrame, y: pd.Series) -> float:
    if metric == "AUC":
        return metrics.roc_auc_score(y, model.predict_proba(x)[:, 1])
    judge = metrics.root_mean_squared_error if metric == "RMSE" else metrics.accuracy_score
    return judge(y, model.predict(x))


def accuracy(spark: SparkSession, folder: Path) -> None:
    rows = []
    for name, metric, train, test in tables(folder):
        features, frame = list(train.columns.drop("label")), spark.createDataFrame(train)
        estimator = (NeuralRegressor if metric == "RMSE" else NeuralClassifier)(
            featuresCols=features
        )
        models = (estimator.setSeed(seed).fit(frame).model for seed in range(3))
        ours = [score(metric, model, test, test.label) for model in models]
        kinds = {
            one: pd.CategoricalDtype(train[one].dropna().unique())
            for one in features
            if train[one].dtype == object
        }
        regresses = metric == "RMSE"
        trees = (
            ensemble.HistGradientBoostingRegressor
            if regresses
            else ensemble.HistGradientBoostingClassifier
        )(random_state=0)
        trees.fit(train[features].astype(kinds), train.label)
        theirs = score(metric, trees, test[features].astype(kinds), test.label)
        rows.append(
            (name, metric, f"{statistics.mean(ours):.4f}", np.round(ours, 4), f"{theirs:.4f}")
        )
    harness.print_table(["", "metric", "mean", "by seed", "boosted trees"], rows)


def scoring(spark: SparkSession, runs: int) -> None:
    def in_torch():
        import torch

        from benchmarks import ddp

        torch.set_num_threads(1)
        module = ddp.mlp(harness.REFERENCE_WIDTHS).eval().requires_grad_(False)
        return lambda x: module(torch.from_numpy(x)).numpy()

    def timed(scored: DataFrame) -> harness.Figures:
        began = time.perf_counter()
        scored.select("prediction").write.format("noop").mode("overwrite").save()
        return {"rows/s": 60_000 / (time.perf_counter() - began)}

    with harness.cached(spark, *fashion.load("train")) as frame:
        trainer = st.Trainer(harness.mlp(), loss=nn.CrossEntropyLoss(), optimizer=optim.Adam())
        model = trainer.fit(frame.limit(256), until=triggers.MaxSteps(1), verbose=False)
        udf = predict_batch_udf(
            in_torch,
            return_type=ArrayType(FloatType()),
            batch_size=1024,
            input_tensor_shapes=[[784]],
        )
        idle = arrow_udf(lambda rows: pa.nulls(len(rows), pa.float32()), "float")
        contenders = {
            "predict_batch_udf": lambda: timed(frame.withColumn("prediction", udf("features"))),
            "transform": lambda: timed(model.transform(frame)),
            "a UDF that does nothing": lambda: timed(
                frame.withColumn("prediction", idle("features"))
            ),
        }
        speeds = {name: one["rows/s"] for name, one in harness.alternate(contenders, runs).items()}
    rows = [
        (name, f"{x:,.0f}", f"{x / speeds['predict_batch_udf']:.2f}") for name, x in speeds.items()
    ]
    harness.print_table(["", "rows/s", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--scoring", action="store_true")
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    with harness.session() as spark:
        if arguments.scoring:
            scoring(spark, arguments.runs)
        else:
            accuracy(spark, arguments.folder)


if __name__ == "__main__":
    main()
