"""Callbacks watch a fit from the driver. They only observe: triggers decide."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sparktrain.errors import ConfigurationError


class Callback:
    """Override what you need. A plain function in `callbacks=` stands for `on_epoch`."""

    def on_start(self, settings: Mapping[str, Any]) -> None:
        """The data is read. `settings` has "workers", "rows", "total_steps" (or None) and more."""

    def on_progress(self, step: int, loss: float) -> None:
        """A few times a second. After a restart, `step` may go back."""

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        """Once for each new entry of the history."""

    def on_notice(self, message: str) -> None:
        """Something that a person would want to know, such as a restart or a wait."""

    def on_end(self, model: Any) -> None:
        """The fit is over. `model` is the fitted `st.Model`, or None if it failed."""


class _Function(Callback):
    """A plain function in `callbacks=`."""

    def __init__(self, function: Callable[[Mapping[str, float]], object]) -> None:
        self._function = function

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._function(entry)


def as_callback(given: Any) -> Callback:
    if isinstance(given, Callback):
        return given
    if isinstance(given, type) or not callable(given):
        raise ConfigurationError(f"A callback is an st.Callback or a function, not {given!r}.")
    return _Function(given)
