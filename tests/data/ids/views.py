"""Who saw which item, and two towers that learn it, with no Spark."""

from collections import Counter

import numpy as np
import pyarrow as pa

from sparktrain import nn
from sparktrain.data.columns import Encoding
from sparktrain.data.vocabulary import KnownIds
from sparktrain.runtime.id_files import extend_ids
from sparktrain.runtime.local.runtime import LocalRuntime

_TAGS = [[], ["a"], None, ["b", "a", "b"], ["c", None], ["a", "b", "c", "d"]]
VIEWS = {
    "user": pa.array([f"u{at % 7}" for at in range(30)]),
    "item": pa.array([100 + at * at % 11 for at in range(30)]),
    "tags": pa.array([_TAGS[at % 6] for at in range(30)]),
    "views": np.arange(30) % 4 + 1.0,
    "weight": np.arange(30) % 3 / 2,
}


def extended(earlier, ids, rows):
    counts = earlier.sort_counts([earlier.unseen(ids, pa.array(rows), "x")])
    return extend_ids(earlier, counts, "x", LocalRuntime())


def known(values, earlier=None, dropout=0.0):
    """By default no id is hidden in training, so that plain PyTorch takes the same steps."""
    counts = Counter(one for one in values if one is not None)
    of_integers = isinstance(next(iter(counts)), int)
    earlier = earlier or KnownIds.empty(of_integers=of_integers, dropout=dropout)
    return extended(earlier, pa.array(counts), list(counts.values()))


IDS = {name: known(VIEWS[name].to_pylist()) for name in ("user", "item")}
IDS["tags"] = known(VIEWS["tags"].flatten().to_pylist())
FEATURES = Encoding({name: name for name in IDS}).with_vocabularies(IDS)


def towers(mode="mean", more=0, **options):
    def table(name, kind=nn.Embedding, **own):
        return kind(len(IDS[name]) + more, 4, **own, **options)

    movie = {
        "item": table("item"),
        "tags": table("tags", nn.EmbeddingBag, mode=mode, padding_idx=0),
    }
    return nn.Branches({"user": table("user"), "movie": nn.Branches(movie, join="sum")}, join=None)
