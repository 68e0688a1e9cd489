"""Live progress of a fit: a bar in a terminal, plain lines in a log, and curves in a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from sparktrain._util import html
from sparktrain.report.callbacks import Callback, as_callback
from sparktrain.report.history import charts, describe

_LOG_SECONDS = 30.0
_REDRAW_SECONDS = 0.25
_MOST_NOTICES = 8


def observers_of(callbacks: Iterable[Any], *, verbose: bool) -> list[Callback]:
    """All that a fit tells of itself: its display of progress, and then the user's callbacks."""
    observers = [as_callback(one) for one in callbacks]
    if verbose:
        observers.insert(0, NotebookProgress() if in_notebook() else ConsoleProgress())
    return observers


class ConsoleProgress(Callback):
    """Writes to standard error: a bar in a terminal, or lines in a log."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._total: int | None = None
        self._written_at = time.monotonic()

    def on_start(self, settings: Mapping[str, Any]) -> None:
        from tqdm import tqdm

        self._total = settings["total_steps"]
        self.on_notice(_describe_start(settings))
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


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookProgress(Callback):
    """Shows a bar and curves as one output of a notebook's cell, which it draws again and again."""

    def __init__(self) -> None:
        from IPython.display import display

        self._notices: list[str] = []
        self._entries: list[Mapping[str, float]] = []
        self._step, self._status = 0, "Reading the data"
        self._total: int | None = None
        self._running: tuple[int, float] | None = None  # the latest step, and the loss so far
        self._began = self._drawn_at = time.monotonic()
        self._first_step = 0
        self._output = display(self._content(), raw=True, display_id=True)

    def on_start(self, settings: Mapping[str, Any]) -> None:
        self._step = settings["step"]
        self._total = settings["total_steps"]
        self._status = "Starting the workers"
        self.on_notice(_describe_start(settings))

    def on_progress(self, step: int, loss: float) -> None:
        if self._running is None:  # the pace leaves out the workers' start
            self._began, self._first_step = time.monotonic(), step
        self._step, self._running = step, (step, loss)
        self._status = f"step {step:,}"
        if self._total:
            self._status += f" of {self._total:,}"
            if step > self._first_step:
                pace = (time.monotonic() - self._began) / (step - self._first_step)
                self._status += f", at most {pace * max(self._total - step, 0):,.0f} s left"
        self._draw(now=False)

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._entries.append(entry)
        self._draw(now=len(self._entries) == 1)

    def on_notice(self, message: str) -> None:
        self._notices = [*self._notices, message][-_MOST_NOTICES:]
        self._draw(now=True)

    def on_end(self, model: Any) -> None:
        if model is None:
            self._status = f"Stopped at step {self._step:,}"
            self._total = self._total or 1
        else:
            self._entries, self._running = list(model.history), None
            self._step = self._total = int(self._entries[-1]["step"]) if self._entries else 0
            self._status = f"Finished at step {self._step:,}"
            self._notices.append(model.timeline.summary)
        self._draw(now=True)

    def _draw(self, *, now: bool) -> None:
        if now or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._output.update(self._content(), raw=True)
            self._drawn_at = time.monotonic()

    def _content(self) -> dict[str, str]:
        lines = [*map(describe, self._entries[-1:]), *self._notices]
        parts = [
            html.bar(self._step, self._total, self._status),
            charts(self._entries, self._running),
            *map(html.paragraph, lines),
        ]
        return {"text/html": "".join(parts), "text/plain": "\n".join([self._status, *lines])}


def _describe_start(settings: Mapping[str, Any]) -> str:
    workers = f"{settings['workers']} worker" + "s" * (settings["workers"] > 1)
    unit = "groups" if "group" in settings else "rows"
    return f"Training on {settings['rows']:,} {unit} with {workers}."
