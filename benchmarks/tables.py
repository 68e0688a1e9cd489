"""The estimators' defaults beside CatBoost's and LightGBM's: `python -m benchmarks.tables`.

`real_tables` lists the tables. By default these are the ones that the defaults were not chosen on.
An error is the RMSE, or 1 - AUC.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession
from sklearn import metrics

from benchmarks import commits, harness, real_tables
from sparktrain.ml import NeuralClassifier, NeuralRegressor

_LARGE_ROWS = 10_000  # from here on, one fifth has enough rows to test on

# Takes the features, the labels and whether those are classes. Gives a function of other features.
Learner = Callable[[pd.DataFrame, pd.Series, bool], Callable[[pd.DataFrame], np.ndarray]]


def catboost(x: pd.DataFrame, y: pd.Series, classifies: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    filled = dict.fromkeys(x.select_dtypes(exclude="number"), "missing")
    kind = CatBoostClassifier if classifies else CatBoostRegressor
    model = kind(cat_features=list(filled), verbose=False, allow_writing_files=False)
    predict = _predicting(model.fit(x.fillna(filled), y), classifies)
    return lambda rows: predict(rows.fillna(filled))


def lightgbm(x: pd.DataFrame, y: pd.Series, classifies: bool) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    def typed(rows: pd.DataFrame) -> pd.DataFrame:
        categories = dict.fromkeys(x.select_dtypes(exclude="number"), "category")
        return rows.astype(categories).set_axis(range(x.shape[1]), axis=1)

    model = (LGBMClassifier if classifies else LGBMRegressor)(verbose=-1)
    predict = _predicting(model.fit(typed(x), y), classifies)
    return lambda rows: predict(typed(rows))


def sparktrain(spark: SparkSession, x: pd.DataFrame, y: pd.Series, classifies: bool) -> Any:
    estimator = (NeuralClassifier if classifies else NeuralRegressor)(featuresCols=list(x))
    return _predicting(estimator.fit(spark.createDataFrame(x.assign(label=y))).model, classifies)


def _predicting(model: Any, classifies: bool) -> Any:
    return model.predict_proba if classifies else model.predict


def error(labels: pd.Series, predicted: np.ndarray) -> float:
    if predicted.ndim == 1:
        return metrics.root_mean_squared_error(labels, predicted)
    scores = predicted[:, 1] if predicted.shape[1] == 2 else predicted
    return 1 - metrics.roc_auc_score(labels, scores, multi_class="ovr")


def measured(learner: Learner, names: Sequence[str], folder: Path, fold: int) -> harness.Figures:
    figures = {}
    for name in names:
        train, test = real_tables.split(real_tables.load(name, folder), fold)
        began = time.perf_counter()
        predict = learner(
            train.drop(columns="label"), train.label, real_tables.SOURCES[name].classifies
        )
        figures[f"{name} seconds"] = time.perf_counter() - began
        figures[f"{name} error"] = error(test.label, predict(test.drop(columns="label")))
    return figures


def measured_on_spark(names: Sequence[str], folder: Path, fold: int) -> harness.Figures:
    commits.check_imported()
    with harness.session() as spark:
        spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        measured(partial(sparktrain, spark), ["CPS1985"], folder, fold)  # warms the workers
        return measured(partial(sparktrain, spark), names, folder, fold)


def compared(
    names: Sequence[str], folder: Path, folds: int, against: str
) -> dict[str, harness.Figures]:
    """Each contender's means over the folds, in each of which all take their turn."""
    small = [name for name in names if len(real_tables.load(name, folder)) < _LARGE_ROWS]

    def in_process(tree: Path, tables: Sequence[str], fold: int) -> harness.Figures:
        arguments = [str(folder.resolve()), "--only-fold", str(fold), "--tables", *tables]
        return commits.measure(tree, "benchmarks.tables", arguments)

    with commits.checkout(against) as tree:
        contenders: dict[str, Callable[[Sequence[str], int], harness.Figures]] = {
            "sparktrain": partial(in_process, harness.ROOT),
            against: partial(in_process, tree),
            "CatBoost": lambda tables, fold: measured(catboost, tables, folder, fold),
            "LightGBM": lambda tables, fold: measured(lightgbm, tables, folder, fold),
        }
        runs: dict[str, list[harness.Figures]] = {name: [] for name in contenders}
        for fold in range(folds if small else 1):
            for name, contender in contenders.items():
                print(f"Fold {fold + 1}: {name}", file=sys.stderr)
                runs[name].append(contender(small if fold else names, fold))
                print(json.dumps(runs[name][-1]), file=sys.stderr)
    return {name: pd.DataFrame(figures).mean().to_dict() for name, figures in runs.items()}


def report(results: dict[str, harness.Figures], names: Sequence[str], folder: Path) -> None:
    """Errors are ratios to CatBoost's. Over several tables, ratios are a geometric mean."""
    theirs = results["CatBoost"]

    def cells(tables: Sequence[str]) -> list[str]:
        def cell(figures: harness.Figures) -> str:
            ratios = (figures[f"{x} error"] / theirs[f"{x} error"] for x in tables)
            seconds = sum(figures[f"{x} seconds"] for x in tables)
            return f"{statistics.geometric_mean(ratios):.3f} in {seconds:.1f} s"

        return list(map(cell, results.values()))

    rows = [
        [x, f"{len(real_tables.load(x, folder)):,}", f"{theirs[f'{x} error']:.4g}", *cells([x])]
        for x in names
    ]
    groups = {"tuned on": real_tables.TUNING, "unseen": real_tables.UNSEEN}
    for title, group in groups.items():
        if tables := [name for name in names if name in group]:
            rows.append([f"{title} ({len(tables)})", "", "", *cells(tables)])
    harness.print_table(["table", "rows", "CatBoost's error", *results], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "has adult.data, adult.test and winequality-white.csv, if those tables are asked for"
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help=about)
    names = list(real_tables.SOURCES)
    parser.add_argument("--tables", nargs="+", choices=names, default=list(real_tables.UNSEEN))
    parser.add_argument("--folds", type=int, choices=range(1, 6), default=3, help="of small tables")
    parser.add_argument("--against", default="59c6341", help="a commit, by default the release")
    parser.add_argument("--only-fold", type=int, help="print only our figures for it, as JSON")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.only_fold is not None:
        print(json.dumps(measured_on_spark(given.tables, given.folder, given.only_fold)))
    else:
        results = compared(given.tables, given.folder, given.folds, given.against)
        report(results, given.tables, given.folder)


if __name__ == "__main__":
    main()
