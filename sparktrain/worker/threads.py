"""A worker's replicas, each on a thread. They run built-in layers and torch modules alike."""

from __future__ import annotations

import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from sparktrain._util import trees
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.data.columns import Labels
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.module import Context, Module
from sparktrain.objective.objective import OutputSignature
from sparktrain.objective.scorer import Counts, Normalizers
from sparktrain.objective.terms import EXACT_FORM
from sparktrain.objective.totals import Totals
from sparktrain.worker.buffers import Buffers
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.feeder import StepBatches
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.replica import Replica
from sparktrain.worker.step import BatchesOf, OnFinal, ReplicaResult, StepOptions

T = TypeVar("T")
_COSTLY_BYTES = 16 * 2**20  # of a whole batch's outputs and labels


class ThreadedReplicas:
    """Copies of the network that share the weights, each with its own thread and gradient."""

    def __init__(
        self,
        spec: TrainingSpec,
        label_columns: Mapping[Any, str],
        group: Group,
        parameters: FlatParameters,
        buffers: Buffers,
        edits: ParameterEdits,
        threads: int,
        gpus: Sequence[Any],
        may_edit: bool,
    ) -> None:
        """`threads` is the number for each replica, and `gpus` has each one's device or None."""
        self._group, self._buffers, self._edits = group, buffers, edits
        self._replicas: list[Replica] = []
        for number, (own_buffers, gpu) in enumerate(zip(buffers.views, gpus, strict=True)):
            context = Context(spec.dtype, threads=threads, gpu=gpu)
            context.edits = edits
            gradient = np.zeros_like(parameters.gradient) if number else parameters.gradient
            values = parameters.views | own_buffers
            self._replicas.append(Replica(spec, label_columns, context, values, gradient, number))
        self._scorer = self._replicas[0].scorer
        self._scorer.peers = group
        # Threads that change shared weights would race. Only a pass shows whether a module does.
        self._has_edited = False
        self._may_edit = may_edit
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
        for replica in self._replicas:
            replica.scorer.adopt(signature)

    def compute(
        self, batches: StepBatches, options: StepOptions, on_final: OnFinal | None
    ) -> list[ReplicaResult]:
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
        """All take those of the rank whose first pass had the most rows. False if none had any."""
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
        normalizers = iter(
            self._scorer.normalizers(everyone, options.batch_rows) if everyone else ()
        )
        normalizers = itertools.islice(
            normalizers, sum(map(len, by_rank[: self._group.rank])), None
        )
        ours: list[list[Normalizers]] = [[next(normalizers) for _ in own] for own in batches]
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
