"""What one DistBelief worker does in one round: a pure function of the broadcast and its blocks."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array, difference
from sparktrain.data.shards.blobs import BlockId
from sparktrain.data.shards.layout import TRAINING, DataLayout
from sparktrain.data.shards.plan import BatchPlan, EpochOrder
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import BatchReader, Shard
from sparktrain.fit.spec import Rates
from sparktrain.kernels.rows import merge_rows
from sparktrain.objective.objective import WEIGHT
from sparktrain.state.training import Section, StateKey, TrainingState
from sparktrain.strategies.distbelief.compression import (
    Rounded,
    SomeRows,
    changed_rows,
    compress_state,
)
from sparktrain.strategies.distbelief.updates import Term, TermKey, WorkerUpdate
from sparktrain.worker.buffers import buffer_rules, differ
from sparktrain.worker.cache import Cache
from sparktrain.worker.edits import edit_term
from sparktrain.worker.feeder import Feeder, StepBatches, StepRows
from sparktrain.worker.step import LocalGradient, LossScale, StepOptions, StepSums
from sparktrain.worker.timing import Stopwatch


@dataclass(frozen=True, kw_only=True)
class LocalRoundSpec:
    """What all workers are told of a round, which lies within one epoch."""

    step: int  # the steps before it
    epoch: int
    epoch_step: int
    rates: tuple[Rates, ...]  # for each of its steps
    outer_rate: float = 1.0
    sends_gradient: bool = False  # the driver takes the step, and the workers none
    alone: bool = False  # one worker trains on all shards' rows
    warms_up: bool = False  # it lies within `warm_start_steps`
    compressed: bool = False
    patience: float = math.inf  # in seconds, for all of its steps

    @property
    def steps(self) -> int:
        return len(self.rates)

    @property
    def epoch_steps(self) -> range:
        return range(self.epoch_step, self.epoch_step + self.steps)

    def rows(self, plan: BatchPlan) -> int:
        return plan.rows_before(self.epoch_steps.stop) - plan.rows_before(self.epoch_step)

    def blocks(self, layout: DataLayout) -> list[list[BlockId]]:
        """List the blocks that each of its workers draws from."""
        numbers = EpochOrder(layout.plan, self.epoch).blocks_of_steps(self.epoch_steps)
        by_rank = [
            [BlockId(TRAINING, rank, block) for block in numbers if share.block_rows(block)]
            for rank, share in enumerate(layout.training_shares)
        ]
        return [list(itertools.chain(*by_rank))] if self.alone else by_rank

    def batches(self, layout: DataLayout, shards: dict[int, Shard]) -> Iterator[StepRows]:
        """Read each step's rows from one rank's shard or, for a worker that is alone, from all."""
        readers = [BatchReader(layout.training_shares[rank], x) for rank, x in shards.items()]
        row_format = layout.stats[TRAINING].row_format
        for at, step in enumerate(self.epoch_steps):
            rows = Rows.joined(row_format, [reader.rows(self.epoch, step) for reader in readers])
            yield StepRows(rows, self.step + at, readers[0].share.places(step).start)


class LocalRound:
    """Local SGD (Stich 2019): steps on this worker's rows alone, and then what they changed.

    It overwrites all state in `cache` that it reads, so the cache's past changes no bit.
    """

    def __init__(
        self,
        cache: Cache,
        feeder: Feeder,
        start: TrainingState,
        spec: LocalRoundSpec,
        layout: DataLayout,
        stopwatch: Stopwatch,
    ) -> None:
        self._cache, self._start, self._spec, self._stopwatch = cache, start, spec, stopwatch
        self._feeder, self._plan = feeder, layout.plan
        self._workers = 1 if spec.alone else layout.workers
        self._is_first = False  # whether it has had the first row of a batch
        self._scale = 1 / spec.rows(layout.plan)  # keeps sums near the size of one term
        self._shapes = {cache.spec.parameters[name].shape for name in cache.spec.optimizers}
        self._loss_scale = LossScale(cache.spec)  # anew, since the last round's is not at hand
        load(cache, start)
        stopwatch.interlude("loading")

    def run(
        self, update: WorkerUpdate, batches: Iterator[StepRows], tick: Callable[[], None]
    ) -> None:
        """Train on `batches`, and fill in `update`."""
        spec = self._spec
        began = time.perf_counter()
        finished = 0
        following = next(batches, None)
        while rows := following:
            following = next(batches, None)
            self._stopwatch.begin_step(spec.step + finished)
            self._stopwatch.lap("loading")
            patience = spec.patience - (time.perf_counter() - began)
            if patience <= 0:
                break
            local = self._step(rows, following, finished, update.rank, patience)
            for replica in local.replicas:
                update.totals += replica.totals
            update.rows += local.rows
            tick()
            if local.late_replicas:
                break
            finished += 1

        update.late = finished < spec.steps
        update.seconds = (time.perf_counter() - began) * spec.steps / max(finished, 1)
        if update.rows:
            weight = update.rows if spec.sends_gradient else update.totals.item(WEIGHT)
            share = weight * self._scale
            learned = self._gradient(local) if spec.sends_gradient else self._changes(share)
            update.terms = learned | self._edits(share) | self._buffers(share)
        self._cache.discard()

    def _step(
        self, rows: StepRows, following: StepRows | None, at: int, rank: int, patience: float
    ) -> LocalGradient:
        cache, spec, step = self._cache, self._spec, self._spec.epoch_step + at
        batches = self._feeder.batches(rows, following)
        self._stopwatch.lap("collate" if self._feeder.collator.function else "loading")
        scale = self._scale if spec.sends_gradient else 1 / max(len(rows.rows), 1)
        batch_rows = self._plan.rows_before(step + 1) - self._plan.rows_before(step)
        options = StepOptions(rows.step, rank, scale, patience, rows.first_place, batch_rows)
        local, sums = self._compute(batches, options)
        if not at:
            self._is_first = bool(local.rows) and not rows.first_place
        if spec.sends_gradient:
            cache.buffers.commit([replica.rows for replica in local.replicas], local.rows)
        else:
            assert sums
            cache.apply(local, sums, spec.rates[at], self._stopwatch)
        self._stopwatch.end_step(local.rows)
        return local

    def _compute(
        self, batches: StepBatches, options: StepOptions
    ) -> tuple[LocalGradient, StepSums | None]:
        """There are no sums of a gradient that is only sent, unless it may have overflowed."""
        while True:
            local = self._cache.compute(batches, self._loss_scale.apply(options))
            self._stopwatch.lap("compute")
            if self._spec.sends_gradient and not self._loss_scale.is_on:
                return local, None
            sums = self._cache.reduce(local)
            if self._loss_scale.accepts(sums):
                return local, sums
            self._cache.discard()

    def _gradient(self, local: LocalGradient) -> dict[TermKey, Any]:
        spec, unused = self._cache.spec, local.unused
        factor = self._loss_scale.factor
        dense = np.asarray(self._cache.parameters.gradient) / factor
        terms: dict[TermKey, Any] = {
            TermKey(Term.GRADIENT): self._compress(dense),
            TermKey(Term.USED): np.array([name not in unused for name in spec.spans], np.int64),
        }
        for name in spec.tables:
            parts = [replica.tables[name] for replica in local.replicas]
            terms[TermKey(Term.TABLE, name)] = merged = merge_rows(parts)
            merged.rows /= factor
        return terms

    def _changes(self, share: float) -> dict[TermKey, Any]:
        ended: dict[StateKey, Array] = {}
        terms: dict[TermKey, Any] = {}
        for key, shape, _, values in self._cache.slices():
            if key.section is Section.FOREIGN:
                terms |= self._torch_state(key.name, values.reshape(shape), share)
            elif key.name in self._cache.spec.optimizers:
                ended[key] = values.reshape(shape)
        began = dict(self._start.items())
        touched = {}
        for name in self._cache.spec.tables:
            changed = [changed_rows(began[key], x) for key, x in ended.items() if key.name == name]
            rows = touched[name] = functools.reduce(np.union1d, changed)
            terms[TermKey(Term.TOUCHED, name)] = SomeRows(rows, np.full(len(rows), share))
        for key, after in ended.items():
            if key.name in touched:
                rows = touched[key.name]
                own = self._change(key, began[key][rows], after[rows], share)
                terms |= {term: SomeRows(rows, values) for term, values in own.items()}
            else:
                terms |= self._change(key, began[key], after, share)
        return terms

    def _change(
        self, key: StateKey, before: Array, after: Array, share: float
    ) -> dict[TermKey, Any]:
        """The weights' change, or the optimizer's state itself, which averages to no less than 0.

        A stale change of a running average, added to a newer one, could make it negative.
        """
        section, name, slot = key
        if section is Section.WEIGHTS:
            change = difference(after, before)
            change *= share
            return {TermKey(Term.WEIGHT_CHANGE, name): self._compress(change)}
        if not self._spec.compressed:
            return {TermKey(Term.STATE, name, slot): after * share}
        remainder, kept = compress_state(before, after, share)
        return {
            TermKey(Term.STATE, name, slot): remainder,
            TermKey(Term.STATE_KEPT, name, slot): kept,
        }

    def _torch_state(self, path: str, state: Array, share: float) -> dict[TermKey, Any]:
        """One worker's momentum would pull all toward its rows, so moments are averaged.

        The mean of anything else, such as a count or a basis, need not be a valid state.
        """
        if share and state.ndim and state.dtype.kind == "f" and state.shape in self._shapes:
            return {
                TermKey(Term.MOMENT, path): state * share,
                TermKey(Term.MOMENT_SHARE, path): np.array([share]),
            }
        return {TermKey(Term.TORCH_STATE, path): state.copy()} if self._is_first else {}

    def _edits(self, share: float) -> dict[TermKey, Any]:
        """Return forward's edits. After local steps, a trained parameter's are in its change."""
        terms = self._cache.edits.terms(share)
        for name in self._cache.edits.lasting if share and not self._spec.sends_gradient else ():
            values = np.asarray(self._cache.parameters.views[name]).reshape(-1)
            terms[name] = edit_term(np.arange(len(values)), values, share)
        return {TermKey(Term.EDIT, name): term for name, term in terms.items()}

    def _buffers(self, share: float) -> dict[TermKey, Any]:
        terms = {}
        for name, rule in buffer_rules(self._cache.spec).items():
            before = self._start.weights[name]
            after = np.asarray(self._cache.buffers.views[0][name])
            if differ(before, after):
                rule.check_change([name], self._workers)
                update = rule.update(before, after)
                if (term := rule.term(update, share, is_first=self._is_first)) is not None:
                    terms[TermKey(Term.BUFFER, name)] = term
        attributes = self._cache.untrained.attributes
        for key, shape, _, values in attributes.slices() if attributes and self._is_first else ():
            terms[TermKey(Term.BUFFER, key.name)] = values.reshape(shape).copy()
        return terms

    def _compress(self, array: Array) -> Array | Rounded:
        return Rounded.of(array) if self._spec.compressed else array


def load(cache: Cache, start: TrainingState) -> None:
    cache.edits.lasting.update(start.weights.keys() & cache.spec.untrained)
    cache.load(start.fill)
