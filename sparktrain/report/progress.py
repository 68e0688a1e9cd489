"""Live progress on standard error: a bar in a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from sparktrain.report.callbacks import Callback
from sparktrain.report.history import describe

_LOG_SECONDS = 30.0


class ConsoleProgress(Callback):
    """A bar in a terminal, or lines in a log."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._total: int | None = None
        self._written_at = time.monotonic()

    def on_start(self, settings: Mapping[str, Any]) -> None:
        from tqdm import tqdm

        self._total = settings["total_steps"]
        self.on_notice(opening(settings))
        if sys.stderr.isatty():
            self._bar = tqdm(total=self._total, initial=settings["step"], unit="step", leave=False)

    def on_progress(self, step: int, loss: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update(step - self._bar.n)
        elif time.monotonic() - self._written_at > _LOG_SECONDS:
            self._write(
                f"step {step}{f' of {self._total}' if self._total else ''}  loss {loss:.4g}"
            )

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._write(describe(entry))

    def on_notice(self, message: str) -> None:
        self._write(f"sparktrain: {message}")

    def on_end(self, model: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if model is not None:
            self.on_notice(model.timeline.summary)

    def _write(self, line: str) -> None:
        self._written_at = time.monotonic()
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.write(line, file=sys.stderr)


def opening(settings: Mapping[str, Any]) -> str:
    workers = f"{settings['workers']} worker" + "s" * (settings["workers"] > 1)
    return f"Training on {settings['rows']:,} rows with {workers}."
