"""Dropout."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain.kernels.activations import drop_out
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, unchanged


class Dropout(BuiltIn):
    """In training, zeroes each value with probability `p` and scales the rest by 1 / (1 - p).

    A row's mask depends on the seed, the step and its place in the batch, and not on the workers.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("Dropout's p", p, most=1)

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        if not (self.training and self.p):
            return x, unchanged
        if self.replica_context.group_sizes is not None:
            return self._record_by_group(recorder, x)
        dtype, stream = self.replica_context.dtype, np.empty(3, np.uint64)
        y = recorder.array(x.shape, dtype)
        recorder.call(self._name_stream, stream, x.size)
        recorder.call(drop_out, recorder.packed(x, dtype).ravel(), y.ravel(), stream, self.p)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad, dtype)
            recorder.call(drop_out, grad.ravel(), grad.ravel(), stream, self.p)
            return grad

        return y, backward

    def _record_by_group(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        """A group's rows share a mask: only a group knows its place, and the rows are compared."""
        dtype = self.replica_context.dtype
        mask, y = recorder.array(x.shape, dtype), recorder.array(x.shape, dtype)
        recorder.call(self._draw_by_group, mask)
        recorder.call(np.multiply, x, mask, y)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad, dtype)
            recorder.call(np.multiply, grad, mask, grad)
            return grad

        return y, backward

    def _draw_by_group(self, mask: Array) -> None:
        sizes, stream = self.replica_context.group_sizes, np.empty(3, np.uint64)
        assert sizes is not None
        drawn = np.ones((len(sizes), *mask.shape[1:]), mask.dtype)
        self._name_stream(stream, drawn.size)
        drop_out(drawn.ravel(), drawn.ravel(), stream, self.p)
        owners = np.searchsorted(np.cumsum(sizes), np.arange(len(mask)), "right")
        drawn.take(owners, 0, mask, "clip")  # a row that only fills the batch goes with the last

    def _name_stream(self, stream: Array, values: int) -> None:
        places = self.replica_context.places
        stream[0] = hash((*self.replica_context.step_stream, self._number)) % 2**64
        stream[1] = places.start
        stream[2] = -(-values // len(places))

    def on_bound(self) -> None:
        self.replica_context.dropouts += 1
        self._number = self.replica_context.dropouts
