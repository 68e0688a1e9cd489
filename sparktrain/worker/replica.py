"""One copy of the network in a worker: forward, loss and backward on its part of a batch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels.rows import merge_rows
from sparktrain.nn.binding import TrainableNetwork
from sparktrain.nn.module import Context, Module, Parameter
from sparktrain.objective.objective import OutputSignature
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.scorer import Counts, Normalizers, Scorer
from sparktrain.objective.totals import Totals
from sparktrain.worker.step import OnFinal, ReplicaResult, StepOptions

_DROPOUT_STREAM = 3


class _LateError(Exception):
    """Ends a pass whose deadline has gone by."""


class Replica:
    """Computes on `values`, and leaves the dense parameters' gradient in the flat `gradient`.

    A step is `begin` and `compute`. Between them may come `infer_signature`, in the first step, and
    `count`, for an objective that must know of the whole batch before any part goes backward.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        label_columns: Mapping[Any, str],
        context: Context,
        values: Mapping[str, Array],
        gradient: Array,
        number: int = 0,
    ) -> None:
        self.gradient = gradient
        self._spec, self._context, self._number = spec, context, number
        # Backward overwrites, so micro-batches need a buffer beside the one they add up in.
        self._written = np.zeros_like(gradient) if spec.micro_batch_size else gradient
        self._views = spec.views(self._written)
        gradients = {**self._views, **dict.fromkeys(spec.tables)}
        self._network = TrainableNetwork(spec.root, context, values, gradients)
        self.scorer = Scorer(spec.objective, self._network.module, label_columns)
        self._held: ForwardPass | None = None  # of the first micro-batch, if it has gone forward
        self._dense = {name: self._network.parameters[name] for name in spec.spans}
        self._deadline = math.inf
        self._on_final: OnFinal | None = None
        self._final: set[Parameter] = set()
        self._pending: list[str] = []  # the dense parameters that `_on_final` has not heard of

    @property
    def network(self) -> Module:
        return self._network.module

    def begin(self, batches: Sequence[Batch], options: StepOptions) -> None:
        """Take the micro-batches of a step."""
        self._batches, self._options = batches, options
        self.scorer.begin_step()
        self.rewind()

    def rewind(self) -> None:
        """Make the step's forward passes draw the same random numbers again."""
        self._held, self._held_seconds = None, 0.0
        context = self._context
        context.training, context.between_layers = True, None
        context.step_stream = self._spec.seed, _DROPOUT_STREAM, self._options.step
        context.reseed(*context.step_stream, self._options.rank, self._number)

    def infer_signature(self) -> OutputSignature:
        began = time.perf_counter()
        self._held = self._forward(0, 0)
        self._held_seconds = time.perf_counter() - began
        return self.scorer.infer_signature(self._held, self._batches[0])

    def count(self) -> list[Counts]:
        """Go forward only. A lone micro-batch's pass is held for `compute`."""
        counts, done = [], 0
        for at, batch in enumerate(self._batches):
            forward = self._forward(at, done)
            counts.append(self.scorer.count(forward, batch, self._options.batch_rows))
            self._held = forward if len(self._batches) == 1 else None
            done += batch.size
            del forward  # so that two graphs are never in memory
        return counts

    def compute(
        self, on_final: OnFinal | None = None, normalizers: Sequence[Normalizers] = ()
    ) -> ReplicaResult:
        """Leave the scaled gradient of the loss's total in `gradient`.

        Once out of patience it gives up at the next layer, and keeps only the micro-batches that
        were finished. After `count` it never does, since the others count on all of them.
        """
        began = time.perf_counter() - self._held_seconds
        self._watch(began + (math.inf if normalizers else self._options.patience), on_final)
        done, late = 0, False
        totals = self.scorer.zeros()
        tables: dict[str, list[SparseRows]] = {name: [] for name in self._spec.tables}
        unused = frozenset(self._dense)
        for at, batch in enumerate(self._batches):
            try:
                totals += self._pass(at, done, normalizers[at] if normalizers else None)
            except _LateError:
                self._take_sparse_gradients()  # or the next pass might pass them off as its own
                late = True
                break
            done += batch.size
            unused &= {name for name, parameter in self._dense.items() if not parameter.used}
            for name, touched in self._take_sparse_gradients().items():
                tables[name].append(touched)
        if not done:
            self.gradient.fill(0)
        merged = {name: self._merged(name, parts) for name, parts in tables.items()}
        return ReplicaResult(done, totals, merged, unused, time.perf_counter() - began, late)

    def validate(self, batches: Iterable[Batch], on_progress: Callable[[], None]) -> Totals:
        self._context.training, self._context.between_layers = False, None
        return self.scorer.validate(batches, on_progress)

    def _watch(self, deadline: float, on_final: OnFinal | None) -> None:
        self._deadline, self._on_final = deadline, on_final
        if on_final:
            self._final, self._pending = set(), list(self._dense)
        if on_final or deadline < math.inf:
            self._context.between_layers = self._between_layers

    def _forward(self, at: int, rows_before: int) -> ForwardPass:
        held, self._held = self._held, None
        if held:
            return self.scorer.with_row_axis(held, self._batches[at])
        first_place = self._options.first_place + rows_before
        self._context.places = range(first_place, first_place + self._batches[at].size)
        return self.scorer.forward(self._batches[at])

    def _pass(self, at: int, rows_before: int, normalizers: Normalizers | None) -> Totals:
        options, forward = self._options, self._forward(at, rows_before)
        if self._context.between_layers:  # a network may have no layers that it tells of
            self._between_layers(())
        batch = self._batches[at]
        totals = self.scorer.score(forward, batch, options.scale, options.batch_rows, normalizers)
        forward.backward(self._network.backward)
        if self._written is not self.gradient:
            np.add(self.gradient if at else 0, self._written, out=self.gradient)
        return totals

    def _take_sparse_gradients(self) -> dict[str, SparseRows]:
        taken = {}
        for name in self._spec.tables:
            parameter = self._network.parameters[name]
            if parameter.grad is not None:
                taken[name] = touched = parameter.grad
                # All ranks must send the same type, whatever a user's layer computed in.
                touched.rows = touched.rows.astype(self._spec.dtype, copy=False)
                parameter.grad = None
        return taken

    def _merged(self, name: str, parts: list[SparseRows]) -> SparseRows:
        if len(parts) == 1:
            return parts[0]
        rows = np.empty((0, *self._spec.parameters[name].shape[1:]), self._spec.dtype)
        return merge_rows([SparseRows(np.empty(0, np.int64), rows), *parts])

    def _between_layers(self, finished: Iterable[Parameter]) -> None:
        if time.perf_counter() > self._deadline:
            raise _LateError
        if not self._on_final:
            return
        self._final.update(finished)
        while self._pending and self._is_final(self._pending[-1]):
            start, _ = self._spec.spans[self._pending.pop()]
            self._on_final(start)

    def _is_final(self, name: str) -> bool:
        """A tied parameter never is, since its layers hold only stand-ins for it."""
        parameter = self._dense[name]
        return parameter in self._final and parameter.grad is self._views[name]
