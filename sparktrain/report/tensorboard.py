"""The callback that writes a fit to TensorBoard, through its own library."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from sparktrain._util.checks import extra
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import measured
from sparktrain.storage.locations import local_path, normalize
from sparktrain.storage.spark_defaults import require_lasting


class TensorBoard(Callback):
    """Writes each entry of the history as scalars, under "train" and "validation" in `log_dir`."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self.log_dir = normalize(log_dir)
        extra("tensorboard.summary", "tensorboard")
        self._writers: dict[str, Any] = {}

    def on_start(self, settings: Mapping[str, Any]) -> None:
        require_lasting(self.log_dir)
        self._writer("train")  # a folder that can't be written fails before the first step

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        for key, value in measured(entry).items():
            writer = self._writer("validation" if key.startswith("val_") else "train")
            writer.add_scalar(key.removeprefix("val_"), value, int(entry["step"]))
        for writer in self._writers.values():
            writer.flush()

    def on_end(self, model: Any) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _writer(self, run: str) -> Any:
        if run not in self._writers:
            summary = extra("tensorboard.summary", "tensorboard")
            folder = local_path(self.log_dir) or self.log_dir
            self._writers[run] = summary.Writer(os.path.join(folder, run))
        return self._writers[run]
