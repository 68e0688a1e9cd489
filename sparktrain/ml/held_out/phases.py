"""A fit in two phases: it stops early on held-out rows, and then goes on with all rows.

Going on from the best weights costs a quarter of a refit, and on tables that drift its error is
about as low. To callbacks and in the history, the two phases are one fit.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparktrain.ml.fit import EstimatorFit
from sparktrain.ml.held_out.split import Split
from sparktrain.ml.summary import ALL_ROWS, Summary
from sparktrain.model import Model
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import History
from sparktrain.report.progress import observers_of
from sparktrain.report.reporter import Reporter
from sparktrain.storage.checkpoints import InterimCheckpoint
from sparktrain.storage.folder import Folder
from sparktrain.trainer import Trainer

_SHARE_OF_EPOCHS = 0.25  # of those that led to the best weights
_FOLDER = "all-rows-from-step-"


def train_in_two_phases(
    fit: EstimatorFit,
    trainers: tuple[Trainer, Trainer],
    split: Split,
    features: Any,
    **schedule: Any,
) -> Model:
    """`EstimatorFit.train` by the first trainer, and on `split.all_rows` by the second."""
    assert split.all_rows
    relay = _Relay(fit)
    quiet = replace(fit, options=replace(fit.options, callbacks=[relay], verbose=False))
    with relay.ending():
        interim = InterimCheckpoint(fit.checkpoint) if fit.checkpoint else None
        first = quiet.train(trainers[0], split, features, **schedule, checkpoint=interim)
        best = Summary(first).entry
        epochs = _epochs_after(best["epoch"])
        relay.go_on_from(
            first,
            f"The held-out score is that of {split.held_out}, before they were trained on. The "
            f"weights of epoch {best['epoch']} then went on with all rows, for "
            f"{epochs} more epoch{'s' * (epochs > 1)}.",
        )
        folder = _own_folder(fit.checkpoint, int(best["step"])) if fit.checkpoint else None
        last = quiet.train(
            trainers[1], split.all_rows, features, epochs=epochs, initial=first, checkpoint=folder
        )
        return relay.finish(last)


def _epochs_after(best_epoch: float) -> int:
    """They are whole ones, so that every row is learned from."""
    return math.ceil(best_epoch * _SHARE_OF_EPOCHS)


def _own_folder(checkpoint: str, best_step: int) -> str:
    """A first phase that was given more epochs may have found other weights than it did before."""
    root, name = Folder(checkpoint), f"{_FOLDER}{best_step}"
    for other in root.names():
        if other.startswith(_FOLDER) and other != name:
            root.child(other).remove()
    return f"{checkpoint.rstrip('/')}/{name}"


class _Relay(Callback):
    """Tells the user's callbacks of one start and one end, with steps and epochs that count on."""

    def __init__(self, fit: EstimatorFit) -> None:
        verbose = fit.options.verbose is not False
        self._callbacks = observers_of(fit.options.callbacks or (), verbose=verbose)
        self._epoch_steps = math.ceil(fit.examples / fit.batch_size)
        self._first: Model | None = None
        self._result: Model | None = None
        self._offsets: dict[str, Any] = {"epoch": 0, "step": 0}
        self._message = ""

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._first:
                so_far = getattr(error, "model", None)
                error.model = self._joined(so_far) if so_far else self._first  # type: ignore[attr-defined]
            raise
        finally:
            Reporter(self._callbacks).end(self._result)

    def go_on_from(self, first: Model, message: str) -> None:
        self._first, self._message = first, message
        self._offsets = {name: first.history[-1][name] for name in self._offsets}
        self.on_notice("Going on from the best weights, with the held-out rows too.")

    def finish(self, last: Model) -> Model:
        self._result = self._joined(last)
        return self._result

    def on_start(self, settings: Mapping[str, Any]) -> None:
        if self._first:
            return
        if total := settings["total_steps"]:
            epochs = math.ceil(total / max(settings["rows"] // settings["batch_size"], 1))
            total += _epochs_after(epochs) * self._epoch_steps
        for callback in self._callbacks:
            callback.on_start({**settings, "total_steps": total})

    def on_progress(self, step: int, loss: float) -> None:
        for callback in self._callbacks:
            callback.on_progress(step + self._offsets["step"], loss)

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        for callback in self._callbacks:
            callback.on_epoch(self._counted_on(entry))

    def on_notice(self, message: str) -> None:
        for callback in self._callbacks:
            callback.on_notice(message)

    def _counted_on(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {
            x: one + self._offsets[x] if x in self._offsets else one for x, one in record.items()
        }

    def _joined(self, last: Model) -> Model:
        """The second phase's model, with the history and the timeline of both."""
        assert self._first
        before, after = self._first.history, last.history
        between = {"kind": ALL_ROWS, "step": 0, "message": self._message}
        events = [*before.events, *map(self._counted_on, [between, *after.events])]
        last.history = History([*before, *map(self._counted_on, after)], events)
        last.timeline = self._first.timeline.followed_by(last.timeline)
        return last
