"""The network and the schedule of a fit on a table, from a few hundred rows to millions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain import optim, triggers
from sparktrain.storage import migrations
from sparktrain.storage.checkpoints import stored_fingerprint
from sparktrain.tabular.columns import CategoryColumn
from sparktrain.tabular.networks import Shape

BATCH_ROWS_PER_WORKER = 128
LEAST_ROWS_TO_VALIDATE = 60  # fewer can't say when to stop
_STEPS_A_CHECK = 50, 1000
_MOST_CHECKS = 300
_MOST_HELD_OUT = 50_000
_ROWS_A_BIN, _LEAST_BINS, _MOST_BINS, _MOST_INPUTS = 30, 4, 32, 1024
_MOST_MEMBERS, _MOST_FOLDED_ROWS = 5, 10_000
_WORK_OF_ONE_MEMBER = 6e9  # rows times parameters
_LARGE_ROWS = 10_000
_MANY_VALUES = 40


@dataclass(frozen=True)
class Defaults:
    """What suits a table of so many `rows`."""

    rows: int

    hidden = 128, 64
    optimizer = "AdamWScheduleFree"
    patience = 5
    most_auc_classes = 20
    exact_keys = scales_numbers = True
    keeps_copies_together = knows_seen_rows = grows_numbers = folds_widths = True
    counting_error = 0.0  # of the count of distinct rows
    always_apart_below = 0  # in a table of fewer rows, copies get their own keys however few

    def bins(self, numbers: int) -> int:
        """More rows support finer bins, and more columns fewer."""
        supported = max(self.rows / (_ROWS_A_BIN * numbers), _LEAST_BINS)
        return int(np.clip(min(supported, _MOST_INPUTS / numbers), 1, _MOST_BINS))

    @property
    def embeds_levels(self) -> bool:
        return self.rows >= _LARGE_ROWS

    def members(self, parameters: int) -> int:
        """A small table gains the most from them, and pays the least."""
        affordable = math.sqrt(_WORK_OF_ONE_MEMBER / (self.rows * parameters))
        return int(np.clip(round(affordable), 1, _MOST_MEMBERS))

    def fold_share(self, members: int) -> float:
        """The share of the rows that each member leaves out."""
        return min(1 / max(members, _MOST_MEMBERS), _MOST_FOLDED_ROWS / members / self.rows)

    def shape(self) -> Shape:
        return Shape(
            hidden=self.hidden,
            dropout=0.1,
            embedding_width=8 if self.rows >= _LARGE_ROWS else 4,
            bin_gain=0.7,
            gate_gain=5,
            has_shortcut=True,
        )

    def batch_size(self) -> int:
        """About the square root of the rows, as a power of two."""
        return int(np.clip(2 ** round(math.log2(self.rows) / 2), 32, 4096))

    def held_out_fraction(self) -> float:
        if self.rows < LEAST_ROWS_TO_VALIDATE:
            return 0.0
        return min(0.1 if self.rows > 1000 else 0.15, _MOST_HELD_OUT / self.rows)


class SecondDefaults(Defaults):
    """Those with which a fit goes on from checkpoints of format 2."""

    knows_seen_rows = grows_numbers = folds_widths = False
    counting_error = 0.05


class FirstDefaults(SecondDefaults):
    """Those with which a fit goes on from checkpoints of format 1."""

    counting_error, always_apart_below = 0.02, 100_000
    optimizer = "AdamW"
    patience = 12
    most_auc_classes = 2
    exact_keys = scales_numbers = False
    keeps_copies_together = False

    def bins(self, numbers: int) -> int:
        return int(np.clip(min(self.rows / _ROWS_A_BIN, _MOST_INPUTS) / numbers, 1, _MOST_BINS))

    def members(self, parameters: int) -> int:
        return 1

    def shape(self) -> Shape:
        return Shape(hidden=(256, 128), dropout=0.2 if self.rows < 200_000 else 0.0)


def defaults_for(rows: int, checkpoint: str | None, *, builds: bool) -> Defaults:
    """A fit that resumes keeps the defaults of the format in which it began.

    `builds` says that the fit builds its own network, and takes none from a model or a trainer.
    """
    stored = stored_fingerprint(checkpoint) if checkpoint else None
    if stored is None:
        return Defaults(rows)
    began = stored.first_format
    if builds:
        began = migrations.first_format_of_table(began, stored.outline)
    return {1: FirstDefaults, 2: SecondDefaults}.get(began, Defaults)(rows)


def optimizer_options(kind: type, patience: int | None, *, goes_on: bool = False) -> dict[str, Any]:
    """`patience` is None if no rows are held out. A warm start `goes_on` at a lower rate."""
    factor = 0.4 if goes_on else 1.0
    if kind is optim.AdamWScheduleFree:
        return {
            "lr": 5e-3 * factor,
            "betas": (0.9, 0.995),
            "weight_decay": 0.03,
            "warmup_steps": 20,
        }
    options: dict[str, Any] = {"lr": 2e-3 * factor} if kind is optim.AdamW else {}
    if patience:
        waited = max(patience // 3, 1)
        options["schedule"] = optim.ReduceLROnPlateau(factor=0.5, patience=waited, threshold=1e-3)
    return options


def embedding_options(kind: type, categories: Sequence[CategoryColumn]) -> dict[str, Any]:
    """What differs for the categories' table.

    Adam moves a rare value's row as far as a common one's, so ids are learned by heart before the
    other columns are learned at all. A strong decay keeps only what is confirmed again and again.
    """
    has_ids = any(len(one.values) > _MANY_VALUES for one in categories)
    return {"weight_decay": 3.0} if has_ids and kind is optim.AdamWScheduleFree else {}


def steps_a_check(rows: int, batch: int) -> tuple[triggers.Trigger, int]:
    """When to validate. Patience counts these, so it means about the same at any size."""
    steps = math.ceil(rows / batch)
    if steps > _STEPS_A_CHECK[1]:
        every = math.ceil(steps / math.ceil(steps / _STEPS_A_CHECK[1]))
        return triggers.EverySteps(every), every
    epochs = math.ceil(_STEPS_A_CHECK[0] / steps)
    return triggers.EveryEpoch(epochs), epochs * steps


def limit(epochs: int | None, steps_a_check: int, *, validated: bool) -> triggers.Trigger:
    most_checks = _MOST_CHECKS if validated else _MOST_CHECKS // 10
    return triggers.MaxEpochs(epochs) if epochs else triggers.MaxSteps(most_checks * steps_a_check)
