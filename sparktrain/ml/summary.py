"""What a fit made of a table, and how good it is."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence

from sparktrain._util import html
from sparktrain.model import Model
from sparktrain.report.history import charts
from sparktrain.triggers import EarlyStopping

ALL_ROWS = "all_rows"  # the event after which a fit has trained on its held-out rows too
_BARS = "▁▂▃▄▅▆▇█"
_MOST_LINES = 12  # more columns than that are listed by role
_MOST_NAMES = 160  # in characters, for one role
_TITLES = {"roc_auc": "AUC"}
_CONSTANT_SCORES = {"roc_auc": 0.5, "r2": 0.0}


class Summary:
    """Print it, or read its parts.

    Attributes:
        columns: What each feature column was taken for.
        history: The curves.
        entry: The entry of the history at which the model's weights were taken. With `timeCol`,
            they went on from there with all rows.
        metric: The estimator's `metric`. By default "accuracy", that of a regressor's objective,
            "ndcg", or for a network of your own "loss".
        score: That metric for those weights: on the held-out rows, if there were any.
        baseline: The same for always answering with the commonest class, or the best constant,
            or for a ranker's rows in random order.
        scores: Those that are printed, by name. For imbalanced labels the first is "roc_auc".
    """

    def __init__(self, model: Model) -> None:
        table, self.history, self._timeline = model.fitted.table, model.history, model.timeline
        self.columns = {one.name: one.describe() for one in table.all_features} if table else {}
        chosen = table.label.metric if table else None
        usual = table.label.default_metric if table else "loss"
        self.metric = chosen or usual
        self._titles, self._no_skill = _TITLES, "always the same answer"
        if model.fitted.columns.group:
            self._titles, self._no_skill = {"ndcg": f"NDCG@{table.label.k}"}, "in random order"
        self._checks = [entry for entry in self.history if "val_loss" in entry]
        self._prefix = "val_" if self._checks else ""
        self.entry = _best(self._checks, chosen or "loss") or (self._checks or self.history)[-1]
        leading = "roc_auc" if table and table.label.is_imbalanced and not chosen else self.metric
        known = (name for name in (leading, usual) if self._prefix + name in self.entry)
        self.scores = {name: self.entry[self._prefix + name] for name in known}
        self.score, self.baseline = self.scores[self.metric], self._baseline(self.metric)

    def __repr__(self) -> str:
        lines = self._roles()
        for key in ("loss", "val_loss")[: 1 + bool(self._checks)]:
            lines.append(f"{key:8}  {_curve([one[key] for one in self._checks or self.history])}")
        return "\n".join([*lines, *self._conclusion()])

    def _repr_html_(self) -> str:
        roles = html.table(("column", "taken for"), self.columns.items(), texts=2)
        conclusion = map(html.paragraph, self._conclusion())
        return "".join([roles if self.columns else "", charts(self.history), *conclusion])

    def _roles(self) -> list[str]:
        if len(self.columns) <= _MOST_LINES:
            width = max(map(len, self.columns), default=0)
            return [f"{name:{width}}  {role}" for name, role in self.columns.items()]
        by_role: dict[str, list[str]] = {}
        for name, role in self.columns.items():
            by_role.setdefault(role.partition(",")[0], []).append(name)
        listed = (
            f"{role} ({len(names):,}): {textwrap.shorten(', '.join(names), _MOST_NAMES)}"
            for role, names in by_role.items()
        )
        return [textwrap.fill(line, 100, subsequent_indent="  ") for line in listed]

    def _conclusion(self) -> list[str]:
        where = "Held-out" if self._checks else "Training"
        scores = " and ".join(map(self._beside_baseline, self.scores))
        epochs = f"epoch {self.entry['epoch']} of {(self._checks or self.history)[-1]['epoch']}"
        return [
            *[self._timeline.summary] * bool(self._timeline.ranks),
            f"{where} {scores}, at {epochs}.",
            *(event["message"] for event in self.history.events if event["kind"] == ALL_ROWS),
        ]

    def _beside_baseline(self, metric: str) -> str:
        baseline = self._baseline(metric)
        beside = "" if baseline is None else f" ({self._no_skill}: {baseline:.4g})"
        return f"{self._titles.get(metric, metric)} {self.scores[metric]:.4g}{beside}"

    def _baseline(self, metric: str) -> float | None:
        return self.entry.get(f"{self._prefix}baseline_{metric}", _CONSTANT_SCORES.get(metric))


def _best(checks: Sequence[Mapping[str, float]], metric: str) -> Mapping[str, float] | None:
    """Return the entry whose weights early stopping has restored."""
    key = f"val_{metric}"
    measured = [entry for entry in checks if not math.isnan(entry[key])]
    choose = min if EarlyStopping(key).mode == "min" else max
    return choose(measured, key=lambda entry: entry[key], default=None)


def _curve(values: Sequence[float]) -> str:
    shown = values[:: len(values) // 40 + 1]
    least, most = min(values), max(values)
    bars = (_BARS[round((x - least) / (most - least or 1) * 7)] for x in shown if x == x)
    return f"{values[0]:.4g} {''.join(bars)} {values[-1]:.4g}"
