"""What one fit tells its callbacks and the log, and what it keeps for its model."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparktrain.report.callbacks import Callback
from sparktrain.report.timeline import Timeline
from sparktrain.storage.locations import redact

logger = logging.getLogger(__name__)


class Reporter:
    """Passes the news of a fit on to its callbacks, each entry of the history once.

    Attributes:
        events: For `History.events`.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.events: list[dict[str, Any]] = []
        self.timeline = Timeline()
        self._callbacks = callbacks
        self._entries_reported = 0

    def resume(self, entries: int, events: Iterable[dict[str, Any]]) -> None:
        """An earlier run of this fit has reported these."""
        self._entries_reported = entries
        self.events += events

    def start(self, settings: Mapping[str, Any]) -> None:
        logger.info("Starting a fit: %s", settings)
        for callback in self._callbacks:
            callback.on_start(settings)

    def progress(
        self, step: int, loss: float, first_entry: int, entries: Sequence[Mapping[str, float]]
    ) -> None:
        """`entries` continue the history from index `first_entry`."""
        # After a restart, workers make entries again that have been reported already.
        fresh = entries[max(self._entries_reported - first_entry, 0) :]
        if first_entry > self._entries_reported:  # some were lost, and come with the next snapshot
            fresh = []
        self._entries_reported += len(fresh)
        for callback in self._callbacks:
            callback.on_progress(step, loss)
            for entry in fresh:
                callback.on_epoch(dict(entry))

    def notice(self, message: str) -> None:
        message = redact(message)
        logger.info("%s", message)
        for callback in self._callbacks:
            callback.on_notice(message)

    def event(self, kind: str, step: int, message: str) -> None:
        self.events.append({"kind": kind, "step": step, "message": redact(message)})
        self.notice(message)

    def end(self, model: Any) -> None:
        """A callback that fails now, as on an upload, must not cost the model or hide a cause."""
        for callback in self._callbacks:
            try:
                callback.on_end(model)
            except Exception as error:
                warnings.warn(f"{type(callback).__name__}.on_end failed: {error!r}", stacklevel=4)
