"""A worker's copies of the network, which run forward, the loss and backward on its rows."""

from __future__ import annotations

import itertools
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array, SparseRows, all_below
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.data.columns import Batch, Labels
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels.rows import merge_rows
from sparktrain.nn.binding import TrainableNetwork
from sparktrain.nn.embedding import RowSource
from sparktrain.nn.module import Context, Module, Parameter
from sparktrain.objective.objective import OutputSignature
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.scorer import Counts, Normalizers, Scorer
from sparktrain.objective.terms import EXACT_FORM
from sparktrain.objective.totals import Totals
from sparktrain.worker.buffers import Buffers
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.feeder import StepBatches
from sparktrain.worker.groups import FlatParameters
from sparktrain.worker.step import BatchesOf, OnFinal, ReplicaResult, StepOptions

T = TypeVar("T")
_COSTLY_BYTES = 16 * 2**20  # of a whole batch's outputs and labels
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
        values: Mapping[str, Array | RowSource],
        gradient: Array,
        number: int = 0,
    ) -> None:
        self.gradient = gradient
        self._spec, self._context, self._number = spec, context, number
        # Backward overwrites, so micro-batches need a buffer beside the one they add up in.
        self._written = np.zeros_like(gradient) if spec.micro_batch_size else gradient
        self._views = spec.views(self._written)
        gradients = {**self._views, **dict.fromkeys(spec.tables)}
        # A sharded table's layers add their gradient to its source.
        self._tables = [name for name in spec.tables if not isinstance(values[name], RowSource)]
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
        tables: dict[str, list[SparseRows]] = {name: [] for name in self._tables}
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
        merged = {name: self._merge(name, parts) for name, parts in tables.items()}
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
        self._context.group_sizes = self._batches[at].group_sizes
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
        for name in self._tables:
            parameter = self._network.parameters[name]
            if parameter.grad is not None:
                taken[name] = touched = parameter.grad
                # All ranks must send the same type, whatever a user's layer computed in.
                touched.rows = touched.rows.astype(self._spec.dtype, copy=False)
                # A user's layer may count from the end, and must never reach into the next table.
                if not all_below(touched.indices, len(parameter.value)):
                    touched.indices = np.arange(len(parameter.value))[touched.indices]
                parameter.grad = None
        return taken

    def _merge(self, name: str, parts: list[SparseRows]) -> SparseRows:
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


class Replicas:
    """Copies of the network that share the weights, each with its own thread and gradient.

    Args:
        sources: What stands in for each sharded table.
        threads: The number that each replica may use.
        gpus: Each replica's device, or None.
        may_edit: Whether a forward pass might change the weights.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        label_columns: Mapping[Any, str],
        group: Group,
        parameters: FlatParameters,
        buffers: Buffers,
        edits: ParameterEdits,
        *,
        sources: Mapping[str, RowSource],
        threads: int,
        gpus: Sequence[Any],
        may_edit: bool,
    ) -> None:
        self._group, self._buffers, self._edits = group, buffers, edits
        self._replicas: list[Replica] = []
        for number, (own_buffers, gpu) in enumerate(zip(buffers.views, gpus, strict=True)):
            context = Context(spec.dtype, threads=threads, gpu=gpu)
            context.edits = edits
            gradient = np.zeros_like(parameters.gradient) if number else parameters.gradient
            values: dict[str, Any] = {**parameters.views, **own_buffers, **sources}
            self._replicas.append(Replica(spec, label_columns, context, values, gradient, number))
        self._scorer = self._replicas[0].scorer
        self._scorer.peers = group
        # Threads that change shared weights would race. Only a pass shows whether a module does.
        self._may_edit, self._has_edited = may_edit, False
        self._threads = ThreadPoolExecutor(len(self), "sparktrain-replica")

    @property
    def networks(self) -> list[Module]:
        return [one.network for one in self._replicas]

    def __len__(self) -> int:
        return len(self._replicas)

    @property
    def signature(self) -> OutputSignature | None:
        return self._scorer.signature

    def adopt(self, signature: OutputSignature) -> None:
        """Take the signature that another worker has found."""
        for replica in self._replicas:
            replica.scorer.adopt(signature)

    def compute(
        self, batches: StepBatches, options: StepOptions, on_final: OnFinal | None
    ) -> list[ReplicaResult]:
        """Leave the sum of all replicas' dense gradients in the flat buffer. All ranks call it."""
        first, *others = self._replicas
        first.begin(batches[0], options)
        place = options.first_place
        for replica, (before, own) in zip(others, itertools.pairwise(batches), strict=True):
            place += sum(batch.size for batch in before)
            replica.begin(own, options._replace(first_place=place))
        if self.signature is None and not self._agree_on_signature(batches):
            return [replica.compute() for replica in self._replicas]

        on_final = None if others else on_final
        # With the whole batch in one pass, a lone loss has nothing to gather.
        is_whole = bool(batches[0]) and batches[0][0].size == options.batch_rows
        is_alone = is_whole and self._group.size == 1 and not self._scorer.objective.has_terms
        if self._scorer.needs_counts and not is_alone:
            results = self._compute_together(batches, options, on_final)
        else:
            results = self._on_each(lambda number: self._replicas[number].compute(on_final))
        if any(batches):
            self._has_edited |= bool(self._edits.names)
            self._may_edit = self._has_edited
        for replica in others:
            first.gradient += replica.gradient
        return results

    def check_labels(self, labels: Iterable[Labels]) -> None:
        """Check all the labels that there are, so that no batch's need be."""
        for some in labels:
            assert self.signature  # any labels come after the first step
            self._scorer.check(some, self.signature.judged_shapes)
        for replica in self._replicas:
            replica.scorer.checks_labels = False

    def validate(self, batches: BatchesOf, on_progress: Callable[[], None]) -> Totals:
        if self.signature is None or self._scorer.needs_counts:
            return self._replicas[0].validate(batches(0, 1), on_progress)

        def validate_part(number: int) -> Totals:
            return self._replicas[number].validate(batches(number, len(self)), on_progress)

        return sum(self._on_each(validate_part), self._scorer.zeros())

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _agree_on_signature(self, batches: StepBatches) -> bool:
        """Adopt the signature of the largest first pass. Return False if no rank had rows."""
        rows = batches[0][0].size if batches[0] else 0
        own = json.dumps(asdict(self._replicas[0].infer_signature())) if rows else ""
        rows, text = max(all_gather_trees(self._group, (rows, own)), key=lambda pair: pair[0])
        if rows:
            self.adopt(OutputSignature(**json.loads(text)))
        return bool(rows)

    def _compute_together(
        self, batches: StepBatches, options: StepOptions, on_final: OnFinal | None
    ) -> list[ReplicaResult]:
        """All parts of the step go forward, on all ranks, before any goes backward."""
        if options.patience < math.inf:
            warnings.warn(
                "No straggler is dropped within a step whose parts depend on each other, as they "
                f"do with several losses, or a function of the whole batch. {EXACT_FORM}",
                stacklevel=1,
            )
        # Threads would draw from torch's one generator in another order the second time.
        repeats = any(len(own) > 1 for own in batches)
        counts = self._on_each(lambda number: self._replicas[number].count(), in_turn=repeats)
        by_rank = all_gather_trees(self._group, [one for own in counts for one in own])
        everyone = [Counts(*one) for own in by_rank for one in own]
        if self._group.size > 1:
            _warn_if_costly(everyone)
        found = self._scorer.normalizers(everyone, options.batch_rows) if everyone else []
        from_ours = itertools.islice(found, sum(map(len, by_rank[: self._group.rank])), None)
        ours = [[next(from_ours) for _ in own] for own in batches]
        if repeats:
            self._buffers.roll_back()
            self._edits.roll_back()
            for replica in self._replicas:
                replica.rewind()
        return self._on_each(
            lambda number: self._replicas[number].compute(on_final, ours[number]), in_turn=repeats
        )

    def _on_each(self, work: Callable[[int], T], *, in_turn: bool = False) -> list[T]:
        if in_turn or self._may_edit or len(self._replicas) == 1:
            return list(map(work, range(len(self._replicas))))

        def quietly(number: int) -> T:
            with np.errstate(all="ignore"):  # a step checks for non-finite values itself
                return work(number)

        return list(self._threads.map(quietly, range(len(self))))


def _warn_if_costly(counts: list[Counts]) -> None:
    if sum(leaf.nbytes for leaf in trees.leaves(counts)) > _COSTLY_BYTES:
        warnings.warn(
            "The loss is given the whole batch, so every step gathers the outputs of all "
            f"workers, which are more than {_COSTLY_BYTES // 2**20} MiB. {EXACT_FORM}",
            stacklevel=1,
        )
