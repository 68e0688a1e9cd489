"""The record of a fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

_COUNTS = ("epoch", "step", "rows", "seconds", "rows_per_second")


class History(Sequence[Mapping[str, float]]):
    """A mapping an epoch, and one more wherever the fit validated or stopped within an epoch.

    `events` lists what else happened, such as restarts, each with a
    "kind", a "step" and a "message".
    """

    def __init__(
        self, entries: Iterable[Mapping[str, float]], events: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self._entries = [dict(entry) for entry in entries]
        self.events = [dict(event) for event in events]

    @overload
    def __getitem__(self, index: int) -> Mapping[str, float]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Mapping[str, float]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._entries == list(other)

    def __repr__(self) -> str:
        return "\n".join(map(describe, self._entries)) or "History([])"


def describe(entry: Mapping[str, float]) -> str:
    scores = "  ".join(
        f"{name} {value:.4g}" for name, value in entry.items() if name not in _COUNTS
    )
    speed = f"{entry['rows_per_second']:,.0f} rows/s"
    return f"epoch {entry['epoch']}  step {entry['step']}  {scores}  {speed}"
