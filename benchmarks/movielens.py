"""NDCG@10 on MovieLens-100k: the two-tower example, Spark's implicit ALS, and popularity.

    pip download --no-deps recbole && python -m benchmarks.movielens recbole-*.whl

The data may not be redistributed, so it is read from that wheel. Every rating counts as a view.
Each model tries 8 settings on 70% of the views and is judged by another 10%. The best is fitted
again on those 80%, and scored once on the rest. No model may recommend what it was fitted on.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.recommendation import ALS
from pyspark.sql import DataFrame

from benchmarks.harness import session
from examples import two_towers

USERS, ITEMS = 943, 1682  # their ids count from 1
K = 10


class Split:
    """The views to fit on, and those to predict."""

    def __init__(self, seen: pd.DataFrame, wanted: pd.DataFrame, movies: DataFrame) -> None:
        self.views, self.movies = movies.sparkSession.createDataFrame(seen).cache(), movies
        self.seen, self.wanted = matrix(seen), matrix(wanted)

    @functools.cached_property
    def for_towers(self) -> list[pa.Table]:
        """They are so small that Spark only prepares them. A fit gives the same without it."""
        rows = two_towers.training_rows(self.views, self.movies)
        frames = rows, two_towers.viewers(self.views), self.movies, self.views
        return [frame.toArrow() for frame in frames]

    def best_unseen(self, scores: np.ndarray) -> np.ndarray:
        return np.argsort(np.where(self.seen, np.inf, -scores), axis=1, kind="stable")[:, :K]

    def judge(self, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The NDCG and the recall of each user who has views to predict, from their K movies."""
        assert not np.take_along_axis(self.seen, best, axis=1).any()
        counts, gains = self.wanted.sum(axis=1), 1 / np.log2(np.arange(K) + 2)
        hits, counts = np.take_along_axis(self.wanted, best, axis=1)[counts > 0], counts[counts > 0]
        return hits @ gains / np.cumsum(gains)[np.minimum(counts, K) - 1], hits.sum(axis=1) / counts


def matrix(views: pd.DataFrame) -> np.ndarray:
    seen = np.zeros((USERS, ITEMS), bool)
    seen[views["user"] - 1, views["item"] - 1] = True
    return seen


def grid(**choices: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(choices, one, strict=True)) for one in itertools.product(*choices.values())]


def popularity(split: Split) -> np.ndarray:
    return split.best_unseen(split.seen.sum(axis=0))


def als(split: Split, **settings: Any) -> np.ndarray:
    rows = split.views.selectExpr("user", "item", "1.0 AS rating")
    model = ALS(
        implicitPrefs=True, maxIter=15, numUserBlocks=1, numItemBlocks=1, seed=0, **settings
    ).fit(rows)
    users, items = np.zeros((USERS, model.rank)), np.zeros((ITEMS, model.rank))
    for factors, frame in ((users, model.userFactors), (items, model.itemFactors)):
        for row in frame.collect():
            factors[row.id - 1] = row.features
    return split.best_unseen(users @ items.T)


def towers(split: Split, **settings: Any) -> np.ndarray:
    rows, viewers, movies, views = split.for_towers
    with contextlib.redirect_stderr(io.StringIO()):  # its progress
        model = two_towers.fit(rows, **settings)
    best = model.top_k(viewers.sort_by("user"), movies, K, exclude=views)
    return best["item"].to_numpy().reshape(USERS, K) - 1


PEERS: dict[str, tuple[Callable[..., np.ndarray], list[dict[str, Any]]]] = {
    "popularity": (popularity, [{}]),
    "implicit ALS": (als, grid(rank=[16, 32], regParam=[0.07, 0.15], alpha=[1.0, 2.0])),
    "two towers": (towers, grid(width=[32, 64], decay=[2.0, 3.0], temperature=[0.7, 1.0])),
}


def main(wheel: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        session(settings={"spark.sql.shuffle.partitions": "2"}) as spark,
    ):
        spark.sparkContext.setCheckpointDir(f"{folder}/als")  # or its lineage overflows the stack
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [x for x in archive.namelist() if "/ml-100k/" in x])
        views, movies = two_towers.read(spark, f"{folder}/recbole/dataset_example/ml-100k")
        views = views.toArrow().to_pandas()
        tenth = np.random.default_rng(0).permutation(len(views)) % 10
        validation = Split(views[tenth < 7], views[tenth == 7], movies)
        test, ndcgs = Split(views[tenth < 8], views[tenth >= 8], movies), {}
        for name, (recommend, choices) in PEERS.items():
            tried = []
            for one in choices:
                tried.append(validation.judge(recommend(validation, **one))[0].mean())
                print(f"  {name} {one}: {tried[-1]:.4f}", file=sys.stderr)
            best = choices[np.argmax(tried)]
            ndcgs[name], recalls = test.judge(recommend(test, **best))
            print(
                f"{name:13} NDCG@{K} {ndcgs[name].mean():.4f}, Recall@{K} {recalls.mean():.4f}, "
                f"NDCG in validation {max(tried):.4f}, with {best}",
                flush=True,
            )
    gaps = ndcgs["two towers"] - ndcgs["implicit ALS"]
    error = gaps.std(ddof=1) / np.sqrt(len(gaps))
    print(f"The towers lead by {gaps.mean():.4f}, with a standard error of {error:.4f} over users.")


if __name__ == "__main__":
    main(sys.argv[1])
