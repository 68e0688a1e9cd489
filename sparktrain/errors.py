"""Every error that sparktrain raises."""

from __future__ import annotations

from typing import Any


class SparkTrainError(Exception):
    """The base of all our errors. `model` is the last good state of a fit that had begun."""

    model: Any = None  # an `st.Model`


class ConfigurationError(SparkTrainError, ValueError):
    """An argument or a Spark setting that can't work."""


class DataError(SparkTrainError, ValueError):
    """Rows that can't be trained on or scored."""


class StorageError(SparkTrainError):
    """A model or checkpoint that can't be written or read."""


class DivergenceError(SparkTrainError):
    """A loss, gradient or update that is not finite. The step was not applied."""

    @classmethod
    def at(cls, what: str, step: int) -> DivergenceError:
        or_eps = ", give the optimizer an eps above 0" if what == "update" else ""
        return cls(
            f"The {what} was not finite at step {step}, so the fit stopped. Lower the learning "
            f"rate{or_eps}, or scale the features. The error's `model` has the last good weights."
        )


class WorkerError(SparkTrainError):
    """Code raised, or stopped responding, on a worker."""

    def __init__(
        self, message: str, *, rank: int | None = None, host: str = "", traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.rank, self.host, self.traceback = rank, host, traceback


class ClusterError(SparkTrainError):
    """The cluster lost a worker, or never gave us one."""


class CollectiveError(SparkTrainError):
    """A collective operation failed. `rank` is the rank at fault, where that is known."""

    def __init__(self, message: str, *, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveTimeoutError(CollectiveError):
    """A rank stayed silent past the deadline."""


class CollectiveMismatchError(CollectiveError):
    """Ranks called different operations, or the same one on different arrays."""
