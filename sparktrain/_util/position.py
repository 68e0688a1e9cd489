"""Where a fit stands, which is all that triggers and learning-rate schedules see of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Entry: TypeAlias = Mapping[str, float]


class TrainingPosition(NamedTuple):
    """Where a fit stands. It is the same on all ranks, and in a fit that was resumed.

    Attributes:
        step: The steps that are finished.
        epoch: The epochs that are finished.
        history: The entries so far. Don't change them.
        epoch_step: The steps finished in the current epoch, so 0 at an epoch's end.
        previous_step: `step` when triggers were last asked. DistBelief asks once per round.
        seconds: The time spent training.
        judged_from: The first entry of the history that `EarlyStopping` looks at.
        total_steps: The steps of the whole fit at most, or None if nothing limits them.
    """

    step: int
    epoch: int = 0
    history: Sequence[Entry] = ()
    epoch_step: int = 0
    previous_step: int = 0
    seconds: float = 0.0
    judged_from: int = 0
    total_steps: int | None = None


class HistoryFolder:
    """A mixin for rules that are asked at every step, and would read the whole history anew."""

    # What the last call began from, how far it read, the entry that it ended on, and its result.
    _folded: tuple[Any, int, Entry, Any] | None = None

    def _fold(
        self, history: Sequence[Entry], start: int, first: T, take: Callable[[T, int, Entry], T]
    ) -> T:
        """`first`, after `take` with each entry from `start` on. Only new entries are read."""
        done, value = start, first
        if folded := self._folded:
            origin, length, last, result = folded
            if origin == (start, first) and length <= len(history) and history[length - 1] is last:
                done, value = length, result
        if done < len(history):
            for at in range(done, len(history)):
                value = take(value, at, history[at])
            self._folded = (start, first), len(history), history[-1], value
        return value
