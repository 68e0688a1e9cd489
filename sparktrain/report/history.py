"""The record of a fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from sparktrain._util import html
from sparktrain._util.checks import extra
from sparktrain.errors import ConfigurationError

_COUNTS = ("epoch", "step", "rows", "seconds", "rows_per_second")
_MOST_CHARTS = 3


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

    def to_pandas(self) -> Any:
        """A pandas frame with a row an entry, and NaN where an entry lacks a key."""
        import pandas

        return pandas.DataFrame(self._entries)

    def plot(self, *names: str) -> Any:
        """A matplotlib figure with a panel for the loss and each metric, or for each of `names`."""
        known = _scores(self)
        names = tuple(name.removeprefix("val_") for name in names)
        if not self._entries:
            raise ConfigurationError("The history is empty, so there is nothing to plot.")
        for name in set(names) - {*known, *_COUNTS}:
            raise ConfigurationError(f"The history has no {name!r}. It has {known}.")
        pyplot = extra("matplotlib.pyplot", "plot")
        names = names or tuple(known)
        size = {"figsize": (4 * len(names), 3), "layout": "constrained"}
        figure, (panels,) = pyplot.subplots(1, len(names), squeeze=False, **size)
        for name, panel in zip(names, panels, strict=True):
            for label, curve in zip(
                ("training", "validation"), _curves(self, name).values(), strict=True
            ):
                if curve:
                    panel.plot(*zip(*curve, strict=True), marker=".", label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("step")
            panel.legend()
        if "inline" in pyplot.get_backend():  # or a notebook would show it twice
            pyplot.close(figure)
        return figure

    def __repr__(self) -> str:
        return "\n".join(map(describe, self._entries)) or "History([])"

    def _repr_html_(self) -> str:
        keys = list(dict.fromkeys(key for entry in self._entries for key in entry))
        rows = ([entry.get(key, "") for key in keys] for entry in self._entries)
        events = (html.paragraph(event["message"]) for event in self.events)
        return "".join([charts(self._entries), html.table(keys, rows), *events])


def charts(entries: Sequence[Mapping[str, float]], running: tuple[int, float] | None = None) -> str:
    """The curves of the loss and the first metrics. `running` is a step and the loss up to it."""
    if running and not (entries and entries[-1]["step"] >= running[0]):
        entries = [*entries, {"step": running[0], "loss": running[1]}]
    names = [name for name in _scores(entries) if not name.startswith("baseline_")]
    return f"<div>{''.join(html.chart(_curves(entries, x)) for x in names[:_MOST_CHARTS])}</div>"


def _scores(entries: Iterable[Mapping[str, float]]) -> list[str]:
    names = dict.fromkeys(name.removeprefix("val_") for entry in entries for name in entry)
    return [name for name in names if name not in _COUNTS]


def _curves(entries: Sequence[Mapping[str, float]], name: str) -> dict[str, html.Curve]:
    return {
        key: [(entry["step"], entry[key]) for entry in entries if key in entry]
        for key in (name, f"val_{name}")
    }


def describe(entry: Mapping[str, float]) -> str:
    parts = [f"{name} {entry[name]}" for name in ("epoch", "step") if name in entry]
    parts += [f"{name} {value:.4g}" for name, value in entry.items() if name not in _COUNTS]
    speed = entry.get("rows_per_second")
    return "  ".join(parts if speed is None else [*parts, f"{speed:,.0f} rows/s"])


def measured(entry: Mapping[str, float]) -> dict[str, float]:
    return {key: float(value) for key, value in entry.items() if key != "step"}
