"""The one rule for trying again."""

from __future__ import annotations

from sparktrain.errors import ClusterError
from sparktrain.runtime.failures import is_transient
from sparktrain.runtime.settings import Settings


class Restarts:
    """Work that lost a worker or a link starts again, up to `maxRestarts` times without progress.

    Args:
        what: The work, as the subject of a sentence.
    """

    def __init__(self, settings: Settings, what: str, step: int = 0) -> None:
        self._most, self._what = settings.max_restarts, what
        self._failures = 0
        self._reached = step

    def allow(self, error: Exception, step: int = 0) -> None:
        """Raises, unless the work may start again. It had come as far as `step`."""
        if not is_transient(error):
            raise error
        self._failures = 1 if step > self._reached else self._failures + 1
        self._reached = step
        if self._failures > self._most:
            raise ClusterError(
                f"{error}\n{self._what} gave up after {self._most} restarts without progress "
                "(spark.sparktrain.maxRestarts). The executors' logs may say more. If a "
                "batch or a UDF is only slow, raise spark.sparktrain.timeout."
            ) from None
