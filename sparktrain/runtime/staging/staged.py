"""Reading the user's frames once, for one fit or for many."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparktrain._util.logging import swallowed
from sparktrain.data.collate import RawBatch
from sparktrain.data.columns import Columns
from sparktrain.data.shards.layout import DataLayout
from sparktrain.data.shards.splitting import bucket_count
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.base import Runtime
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.spark.frames.piece_cache import CacheStore
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.store import FileStore, ShardedRows, SplitTask, Store

logger = logging.getLogger(__name__)


@dataclass
class _Shared:
    """What the fits on the same rows share. They may run on several threads."""

    store: Store | None = None
    is_closed: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)


@dataclass(frozen=True, eq=False)
class StagedRows:
    """A fit's rows and their checked copy on disk, which `Trainer.stage` makes for many fits.

    Attributes:
        frames: The training rows, and the validation rows if there are any.
        seed: It orders the rows, as part of their keys.
        model_parts: What a model that is fitted on these rows keeps, beside its network.
        finish: Makes the result of a fit that has ended well, before its callbacks see it.
    """

    frames: Sequence[Frame]
    columns: Columns
    seed: int
    dtype: np.dtype
    collate: Callable[[RawBatch], Any] | None = None
    model_parts: Mapping[str, Any] = field(default_factory=dict)
    finish: Callable[[Any], Any] | None = None
    _shared: _Shared = field(default_factory=_Shared, repr=False)

    def __post_init__(self) -> None:
        if len({frame.is_local for frame in self.frames}) > 1:
            raise ConfigurationError(
                "The data and validation must both be Spark DataFrames, or both be in memory. "
                "Convert one, with spark.createDataFrame or toPandas."
            )
        for frame in self.frames:
            frame.schema.readable(self.columns.names)

    def __repr__(self) -> str:
        return f"StagedRows({self.columns.names}, seed={self.seed}, dtype={self.dtype.name!r})"

    @property
    def has_validation(self) -> bool:
        return len(self.frames) > 1

    def require_open(self) -> None:
        if self._shared.is_closed:
            raise ConfigurationError(
                "These staged rows were removed at the end of their `with` block. Fit inside the "
                "block, or stage them again."
            )

    def read(self, runtime: Runtime, most_workers: int) -> tuple[Store, list[DatasetStats]]:
        """Read whatever isn't staged yet, or was lost. Each frame gives its statistics."""
        with self._shared.lock:
            self.require_open()
            if self._shared.store is None:
                buckets = bucket_count(most_workers)
                split = SplitTask(self.columns, self.seed, self.dtype, buckets)
                parts = [frame.partitions(self.columns.names) for frame in self.frames]
                if isinstance(runtime, SparkRuntime) and not runtime.platform.shares_disk:
                    self._shared.store = CacheStore(runtime, parts, split)
                else:
                    self._shared.store = FileStore(runtime, parts, split)
            store: Store = self._shared.store
            stats = store.fill(runtime)
        for what, one in zip(("training", "validation"), stats, strict=False):
            one.require_rows(what, self.columns)
        stats[-1].adopt_format(stats[0].format, self.columns)  # raises if their shapes differ
        return store, stats

    def discard(self, store: Store | None) -> None:
        """Have the frames read anew, unless another fit has replaced this copy already."""
        with self._shared.lock:
            if store and store is self._shared.store:
                self._shared.store = None
                # The session may be gone, and that error came first.
                with swallowed(logger, "releasing the staged rows", Exception):
                    store.close()

    def close(self) -> None:
        with self._shared.lock:
            self._shared.is_closed = True
            self.discard(self._shared.store)


class FitRows:
    """One fit's use of staged rows. What a layout needs is kept until the layout changes."""

    def __init__(self, staged: StagedRows) -> None:
        self.staged = staged
        self._store: Store | None = None
        self._sharded: ShardedRows | None = None
        self._resources = contextlib.ExitStack()

    def read(self, runtime: Runtime, most_workers: int) -> list[DatasetStats]:
        try:
            store, stats = self.staged.read(runtime, most_workers)
        except Exception:
            self.close()  # the next try makes a new copy
            raise
        if store is not self._store:
            self.close()
        self._store = store
        return stats

    def share_out(self, runtime: Runtime, layout: DataLayout) -> ShardedRows:
        assert self._store
        if self._sharded is None or self._sharded.layout != layout:
            self.close()
            self._sharded = self._store.share_out(runtime, layout, self._resources)
        return self._sharded

    def discard(self) -> None:
        self.close()
        self.staged.discard(self._store)

    def close(self) -> None:
        self._sharded = None
        with swallowed(logger, "releasing the shared-out rows", Exception):
            self._resources.close()
