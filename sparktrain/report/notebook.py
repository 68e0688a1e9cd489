"""Live progress in a notebook's cell: one output, which is drawn again as the fit goes on."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from sparktrain._util import html
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import charts, describe
from sparktrain.report.progress import opening

_REDRAW_SECONDS = 0.25
_MOST_NOTICES = 8


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookProgress(Callback):
    """A live bar and curves in a notebook's cell."""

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
        self.on_notice(opening(settings))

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
