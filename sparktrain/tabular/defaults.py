"""The network and the schedule of a fit on a table, from a few hundred rows to millions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn, optim, triggers
from sparktrain.storage import migrations
from sparktrain.storage.checkpoints import stored_fingerprint
from sparktrain.tabular import networks, views
from sparktrain.tabular.columns import CategoryColumn
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import Members, Mixture
from sparktrain.tabular.networks import Shape

BATCH_ROWS_PER_WORKER = 128
LEAST_ROWS_TO_VALIDATE = 60  # fewer can't say when to stop
_MOST_STEPS_A_CHECK = 1000
_MOST_CHECKS, _LEAST_COUNTED_STEPS = 300, 50
_MOST_HELD_OUT = 50_000
_MOST_BINS, _MOST_INPUTS = 32, 1024
_LEAST_FOLDS, _MOST_FOLDED_ROWS = 5, 10_000
_ENOUGH_MEMBERS, _MOST_PARAMETERS = 4, 250_000
_LARGE_ROWS = 10_000
_MOST_ROWS_FOR_VIEWS, _MOST_WORK_FOR_VIEWS = 100_000, 1e10  # work is rows times parameters
_ROWS_A_BIN = 30


class Sizes(NamedTuple):
    """What the user has said of the network. None leaves it to the defaults."""

    hidden: Sequence[int] | None = None
    dropout: float | None = None
    members: int | None = None


@dataclass(frozen=True)
class Defaults:
    """What suits a table of so many `rows`."""

    rows: int

    optimizer, rate = "AdamWScheduleFree", 1e-2
    patience, least_steps_a_check = 5, 30
    most_members, work_of_one_member = 6, 2.5e9
    most_auc_classes = 20
    exact_keys = scales_numbers = True
    keeps_copies_together = knows_seen_rows = grows_numbers = folds_widths = True
    counting_error = 0.0  # of the count of distinct rows
    always_apart_below = 0  # in a table of fewer rows, copies get their own keys however few

    def bins(self, numbers: int) -> int:
        """Each view takes as many of them as suit it."""
        return int(np.clip(_MOST_INPUTS / numbers, 1, _MOST_BINS))

    @property
    def embeds_levels(self) -> bool:
        return self.rows >= _LARGE_ROWS

    def network(self, encoding: TableEncoding, given: Sizes) -> nn.Module:
        shape = Shape((), given.dropout or 0.0, self._embedding_width, word_gain=0.4, members=1)
        chosen = views.SEVERAL
        size = _size(views.mixture(chosen, encoding, shape, given.hidden))
        if self.rows > _MOST_ROWS_FOR_VIEWS or self.rows * size > _MOST_WORK_FOR_VIEWS:
            chosen = views.LONE
            size = _size(views.mixture(chosen, encoding, shape, given.hidden))
        # With a small batch, a step's time goes with the parameters more than with the rows.
        most = max(_MOST_PARAMETERS // size, _ENOUGH_MEMBERS)
        shape = shape._replace(members=given.members or min(self.members(size), most))
        return views.mixture(chosen, encoding, shape, given.hidden)

    def members(self, parameters: int) -> int:
        """A small table gains the most from them, and pays the least."""
        affordable = math.sqrt(self.work_of_one_member / (self.rows * parameters))
        return int(np.clip(round(affordable), 1, self.most_members))

    def fold_share(self, members: int) -> float:
        """The share of the rows that each member leaves out."""
        return min(1 / max(members, _LEAST_FOLDS), _MOST_FOLDED_ROWS / members / self.rows)

    def checks(self, rows: int, batch: int) -> tuple[triggers.Trigger, int]:
        """When to validate, and the steps that a check counts for in the `limit`.

        Patience counts checks, so it means about the same at any size.
        """
        steps = math.ceil(rows / batch)
        if steps > _MOST_STEPS_A_CHECK:
            every = math.ceil(steps / math.ceil(steps / _MOST_STEPS_A_CHECK))
            return triggers.EverySteps(every), every
        epochs = math.ceil(self.least_steps_a_check / steps)
        return triggers.EveryEpoch(epochs), max(epochs * steps, _LEAST_COUNTED_STEPS)

    @property
    def _embedding_width(self) -> int:
        return 8 if self.rows >= _LARGE_ROWS else 4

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
    rate, least_steps_a_check = 5e-3, 50
    most_members, work_of_one_member = 5, 6e9

    def bins(self, numbers: int) -> int:
        return min(int(max(self.rows / (_ROWS_A_BIN * numbers), 4)), super().bins(numbers))

    def shape(self) -> Shape:
        return Shape((128, 64), 0.1, self._embedding_width, 0.7, gate_gain=5, has_shortcut=True)

    def network(self, encoding: TableEncoding, given: Sizes) -> nn.Module:
        layers = {
            name: x for name in ("hidden", "dropout") if (x := getattr(given, name)) is not None
        }
        shape = self.shape()._replace(**layers)
        count = given.members or self.members(_size(networks.network(encoding, shape)))
        plain = [networks.network(encoding, shape) for _ in range(count)]
        return Members(plain) if count > 1 else plain[0]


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


def optimizer_options(
    kind: type, defaults: Defaults, patience: int | None, *, goes_on: bool = False
) -> dict[str, Any]:
    """`patience` is None if no rows are held out. A warm start `goes_on` at a lower rate."""
    if kind is optim.AdamWScheduleFree:
        return {
            "lr": 2e-3 if goes_on else defaults.rate,
            "betas": (0.9, 0.995),
            "weight_decay": 0.03,
            "warmup_steps": 20,
        }
    factor = 0.4 if goes_on else 1.0
    options: dict[str, Any] = {"lr": 2e-3 * factor} if kind is optim.AdamW else {}
    if patience:
        waited = max(patience // 3, 1)
        options["schedule"] = optim.ReduceLROnPlateau(factor=0.5, patience=waited, threshold=1e-3)
    return options


def special_options(
    network: nn.Module, encoding: TableEncoding, rows: int, *, goes_on: bool
) -> dict[str, dict[str, float]]:
    """What differs in the default optimizer for some parameters, by the pattern of their names.

    Adam moves a rare value's row as far as a common one's, so ids are learned by heart before the
    other columns are learned at all. A strong decay keeps only what is confirmed again and again.

    A warm start has no penalties, since they would draw to zero all that only the old rows taught.
    """
    special = {}
    has_table = any(".categories." in name for name in network.named_parameters())
    if has_table and any(one.is_id for one in encoding.of_role(CategoryColumn)):
        special[networks.EMBEDDINGS] = {"weight_decay": 3.0}
    if isinstance(network, Mixture) and not goes_on:
        special |= {pattern: {"l2": x} for pattern, x in views.penalties(network, rows).items()}
    return special


def limit(epochs: int | None, steps_a_check: int, *, validated: bool) -> triggers.Trigger:
    most_checks = _MOST_CHECKS if validated else _MOST_CHECKS // 10
    return triggers.MaxEpochs(epochs) if epochs else triggers.MaxSteps(most_checks * steps_a_check)


def _size(network: nn.Module) -> int:
    return sum(one.size for one in network.named_parameters().values())
