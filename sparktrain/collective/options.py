"""What a caller can say about one collective operation."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from sparktrain._util.arrays import Array, Choice
from sparktrain._util.checks import instance, number, one_of
from sparktrain._util.described import Described
from sparktrain.collective.algorithms import ALGORITHMS
from sparktrain.errors import ConfigurationError


class Reduction(Choice):
    """How the ranks' values are combined, element by element."""

    SUM = 0
    MEAN = 1
    MIN = 2
    MAX = 3
    PRODUCT = 4


COMBINE: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.MEAN: np.add,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
    Reduction.PRODUCT: np.multiply,
}
TORCH_HINTS = ("nccl", "gloo")
_REDUCIBLE = frozenset(map(np.dtype, ("float16", "float32", "float64", "int32", "int64")))


def check_reducible(dtype: np.dtype, reduction: Reduction) -> None:
    if dtype not in _REDUCIBLE:
        raise ConfigurationError(
            f"Only float16, float32, float64, int32 and int64 can be reduced, not {dtype}. "
            "Convert the array with astype."
        )
    if reduction is Reduction.MEAN and dtype.kind != "f":
        raise ConfigurationError(
            f"The MEAN of {dtype} values is not an integer. Convert them to floats, or use SUM."
        )


def check_algorithm(name: str) -> str:
    return one_of("algorithm", name, ("auto", *ALGORITHMS))


def check_compression(compression: str | None) -> str | None:
    return one_of("compression", compression, (None, "bfloat16"))


class Handle:
    """An operation that runs in the background. Leave its array alone until it is done."""

    def __init__(self, future: Future[Array]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Array:
        """The reduced array, or the operation's error. The operation's own deadline applies."""
        return self._future.result()


@dataclass(frozen=True, kw_only=True)
class AllReduceOptions(Described):
    """Options of one collective operation.

    Args:
        communication_hint: "auto", "ring", "halving_doubling" or "hierarchical". In a fit, "nccl"
            and "gloo" send the gradients through `torch.distributed`. It is a preference: where
            they can't, they fall back to "auto" with a warning.
        timeout_seconds: How long to wait on a silent rank. None is the group's default, and 0
            is no limit.
        wait_for: Handles from `all_reduce_async` that must finish first.
    """

    communication_hint: str = "auto"
    timeout_seconds: float | None = None
    wait_for: Sequence[Handle] = ()

    def __post_init__(self) -> None:
        hint = str(self.communication_hint).lower()
        one_of("communication_hint", hint, ("auto", *ALGORITHMS, *TORCH_HINTS))
        if self.timeout_seconds is not None:
            number("timeout_seconds", self.timeout_seconds)
        instance("wait_for", self.wait_for, (list, tuple), "[group.all_reduce_async(x)]")
        for handle in self.wait_for:
            instance("Each of wait_for", handle, Handle, "group.all_reduce_async(x)")
        object.__setattr__(self, "communication_hint", hint)
        object.__setattr__(self, "wait_for", tuple(self.wait_for))
