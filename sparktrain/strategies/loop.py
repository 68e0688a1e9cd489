"""One fit, on the driver: staging the data, running rounds, and recovering from lost workers."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.data.collate import Collator
from sparktrain.data.facts import column_facts
from sparktrain.data.shards.layout import TRAINING, DataLayout
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import ConfigurationError, DivergenceError
from sparktrain.fingerprint import aspects
from sparktrain.fingerprint.comparison import Comparison
from sparktrain.kernels import library
from sparktrain.model import Model
from sparktrain.nn.module import keep_fitted
from sparktrain.report.history import History
from sparktrain.report.reporter import Reporter
from sparktrain.runtime.failures import is_cut_off
from sparktrain.runtime.reports import warn_once
from sparktrain.runtime.restarts import Restarts
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.runtime.staging.staged import Source, Staged
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.training import Snapshot
from sparktrain.storage.checkpoint_format import Fingerprint, Saved
from sparktrain.storage.checkpoints import CheckpointStore
from sparktrain.strategies.base import Event, FitContext, ProgressUpdate, Staffing, Strategy, Update
from sparktrain.worker.timing import TimedSnapshot

logger = logging.getLogger(__name__)


class Fit:
    """Recovering, resuming and changing the worker count are one act: start from a snapshot."""

    def __init__(
        self,
        context: FitContext,
        strategy: Strategy,
        source: Source,
        snapshot: Snapshot,
        store: CheckpointStore | None,
        reporter: Reporter,
        collator: Collator,
        fingerprint: Fingerprint,
    ) -> None:
        """The facts in the `collator`'s columns are those of a model that the fit starts from."""
        self._collator, self._known_classes = collator, collator.columns.facts.classes
        self._warned: set[str] = set()
        self._context, self._strategy, self._source = context, strategy, source
        self._snapshot, self._store, self._reporter = snapshot, store, reporter
        self._driver = strategy.driver(context)
        self._fingerprint = fingerprint
        self._comparison: Comparison | None = None  # with the checkpoint that it resumes from
        self._resume_events: list[tuple[str, str]] = []
        self._rows: tuple[int, int] | None = None  # their number and hash, once they are read
        self._saved_step = 0
        self._staged: Staged | None = None
        self._cut: dict[str, int] | None = None
        self._batch_plan: BatchPlan | None = None
        self._most_workers = 1
        self._workers: int | None = None  # until the first attempt has them
        self._was_cut_off = False
        self._devices: str | None = None

    def run(self) -> Model:
        model = None
        try:
            with supervised(self._context.runtime), contextlib.ExitStack() as stack:
                if self._store:
                    stack.enter_context(self._store.locked(self._reporter.notice))
                    self._resume(self._store)
                self._train()
            model = self._model()
            return model
        except BaseException as error:
            self._attach_model(error)
            raise
        finally:
            self._release()
            self._reporter.end(model)

    def _resume(self, store: CheckpointStore) -> None:
        if not (saved := store.newest()):
            return
        self._comparison = comparison = Comparison(store, saved)
        comparison.check_start(self._fingerprint, self._context.spec, self._snapshot.state)
        state = self._context.spec.frozen_apart(saved.snapshot.state)  # as format 1 doesn't
        first = self._snapshot.state  # has what the checkpoint's release didn't store
        state = replace(
            state,
            weights=first.weights | state.weights,
            best=state.best and first.weights | state.best,
            frozen=first.frozen | state.frozen,
        )
        snapshot = Snapshot(saved.snapshot.progress, state)
        self._snapshot, best_notice = self._context.schedule.resumed(snapshot)
        message = f"Resuming from the checkpoint of step {self._step}."
        if self._context.schedule.finished(self._snapshot.progress):
            comparison.check_finished(self._fingerprint, self._step)
        else:
            self._snapshot.progress.signature = None  # the loss's code may have changed
            if changed := comparison.changed_settings(self._fingerprint):
                message += f" What has changed: {', '.join(one.aspect for one in changed)}."
        self._resume_events = [("resume", message)]
        if saved.history_loss:
            damage = f"A file in {store.location}/history is damaged or missing"
            self._resume_events.append(("history_loss", f"{damage}. Lost: {saved.history_loss}."))
            warnings.warn(self._resume_events[-1][1], stacklevel=4)
        if best_notice:
            self._resume_events.append(("best_restart", best_notice))
        self._fingerprint = aspects.following(self._fingerprint, saved.fingerprint)
        if self._fingerprint.first_format < 3:  # such a fit hid no ids, and goes on as it began
            self._collator = replace(self._collator, id_dropouts={})
        self._saved_step = self._step
        self._cut = saved.cut
        self._reporter.resume(len(saved.snapshot.progress.history), saved.events)

    def _train(self) -> None:
        self._most_workers = self._driver.most_workers()
        if self._context.runtime.uses_kernels and not any(library.compiled_files()):
            self._give_up_kernels(library.NOT_BUILT)
        restarts = Restarts(self._context.runtime.settings, "The fit", self._step)
        while True:
            try:
                self._attempt()
            except Exception as error:
                self._recover(error, restarts)
            else:
                if self._context.schedule.finished(self._snapshot.progress):
                    return

    def _attempt(self) -> None:
        data = self._stage()
        collator = self._collator.for_workers()
        self._driver.train(data, collator, self._snapshot, self._hear)

    def _hear(self, update: Update) -> None:
        self._was_cut_off = False
        if isinstance(update, Event):
            self._record(*update)
            return
        warn_once(update.warnings, self._warned)
        if isinstance(update, ProgressUpdate):
            self._announce_devices(update.devices)
            step, loss, first_entry, entries, *_ = update
            self._reporter.progress(step, loss, first_entry, entries)
        else:
            self._announce_devices(update.snapshot.progress.devices)
            self._accept(update)

    def _recover(self, error: Exception, restarts: Restarts) -> None:
        if isinstance(error, library.KernelsUnavailableError):
            self._give_up_kernels(str(error))
            return
        # A worker that has just died can't be reached either, so once is no proof.
        is_cut_off_again = self._was_cut_off and is_cut_off(error)
        self._was_cut_off = is_cut_off(error)
        if is_cut_off_again and (fallback := self._strategy.fallback()):
            why = f"which needs no links of its own. {error}"
            self._record("strategy", f"Going on by {fallback.name}, {why}")
            self._strategy, self._driver = fallback, fallback.driver(self._context)
            self._driver.most_workers()
            return
        restarts.allow(error, self._step)
        self._record("restart", f"Restarting from step {self._step}. {error}")
        if isinstance(error, RowsChangedError):
            self._release()

    def _give_up_kernels(self, why: str) -> None:
        """The two paths round differently, and all ranks must keep the same weights."""
        self._context.runtime.uses_kernels = False
        self._record("kernels", library.fallback_notice(why))

    def _stage(self) -> ShardedRows:
        context, spec = self._context, self._context.spec
        if self._staged is None:
            self._staged = Staged(
                context.runtime, self._source, self._most_workers, spec.seed, spec.dtype
            )
        with self._reporter.timeline.on_driver("reading the data"):
            if self._batch_plan and context.runtime.slots() == 0:
                # Executors that don't come back are no queue, in which reading would wait for long.
                self._driver.next_workers(self._batch_plan)
            stats = self._staged.materialize()
            self._batch_plan = plan = self._plan(stats[TRAINING])
            self._learn_facts(stats)
            self._adopt(stats)
            staffing = self._driver.next_workers(plan)
            layout = DataLayout(stats, plan, staffing.workers)
            self._announce_workers(layout, staffing)
            return self._staged.share_out(layout)

    def _plan(self, stats: DatasetStats) -> BatchPlan:
        schedule = self._context.schedule
        if schedule.drop_last and stats.rows < schedule.batch_size:
            raise ConfigurationError(
                f"drop_last=True leaves nothing to train on: there are {stats.rows} rows, and "
                f"batch_size is {schedule.batch_size}. Lower it, or leave out drop_last."
            )
        seed = self._context.spec.seed
        return BatchPlan(stats.rows, stats.row_bytes, schedule.batch_size, seed, schedule.drop_last)

    def _adopt(self, stats: list[DatasetStats]) -> None:
        """Make the snapshot's place in its epoch mean something for these rows."""
        classes = self._collator.columns.facts.classes
        self._fingerprint = aspects.with_rows(self._fingerprint, stats, classes)
        rows = stats[TRAINING].rows, stats[TRAINING].fingerprint
        schedule = self._context.schedule
        cut = {"batch_size": schedule.batch_size, "drop_last": schedule.drop_last}
        if self._rows is None and self._store and self._comparison:
            self._comparison.check_rows(self._fingerprint)
            self._announce_resume(self._store)
        if self._cut is None:
            self._restart_epoch("The checkpoint's release chose its batches another way")
        elif cut != self._cut or self._rows not in (None, rows):
            self._restart_epoch("The batch size, drop_last or the rows changed")
        self._rows, self._cut = rows, cut

    def _learn_facts(self, stats: list[DatasetStats]) -> None:
        """Classes keep their numbers from then on, even if the rows are read again."""
        known = self._known_classes if self._rows is None else self._collator.columns.facts.classes
        columns = self._collator.columns
        columns = replace(columns, facts=column_facts(stats, columns, known))
        self._collator = replace(self._collator, columns=columns)

    def _announce_resume(self, store: CheckpointStore) -> None:
        for event in self._resume_events:
            self._record(*event)
        if self._context.schedule.finished(self._snapshot.progress):
            warnings.warn(
                f"Nothing was trained: {store.location} holds this fit at step {self._step}, where "
                "it is finished already. To go on, raise epochs= or change until=.",
                stacklevel=8,
            )

    def _restart_epoch(self, why: str) -> None:
        progress = self._snapshot.progress
        if progress.epoch_step and not self._context.schedule.finished(progress):
            self._snapshot = self._snapshot.at_epoch_start()
            self._record(
                "epoch_restart",
                f"{why}, so epoch {progress.epoch + 1} starts its rows again. What was learned is "
                "kept.",
            )

    def _announce_workers(self, layout: DataLayout, staffing: Staffing) -> None:
        before, self._workers = self._workers, staffing.workers
        if before is None:
            self._announce_start(layout)
            if staffing.workers < staffing.target:
                self._record(
                    "resize",
                    f"Starting with {staffing.workers} of {staffing.target} workers. The fit grows "
                    "when task slots come free.",
                )
        elif staffing.workers != before:
            workers = "1 worker" if staffing.workers == 1 else f"{staffing.workers} workers"
            self._record("resize", f"Going on with {workers} instead of {before}.")

    def _announce_start(self, layout: DataLayout) -> None:
        spec, schedule = self._context.spec, self._context.schedule
        plan, workers = layout.plan, layout.workers
        if (busy := plan.busy_workers(workers)) < workers and plan.rows >= plan.batch_size:
            or_single_rows = "" if plan.drop_last else ", or allow single rows with drop_last=True"
            self._reporter.notice(
                f"A batch of {plan.batch_size} rows keeps only {busy} of {workers} workers busy. "
                f"Raise batch_size{or_single_rows}."
            )
        settings = {
            "strategy": self._strategy.name,
            "workers": workers,
            "rows": plan.rows,
            "batch_size": schedule.batch_size,
            "step": self._step,
            "total_steps": schedule.total_steps(self._snapshot.progress, plan.steps),
            "optimizer": repr(spec.optimizer),
            "loss": repr(spec.loss),
            "seed": spec.seed,
        }
        self._reporter.start(settings)

    def _announce_devices(self, devices: str | None) -> None:
        if devices and devices != self._devices:
            self._devices = devices
            self._reporter.notice(devices)

    def _accept(self, update: TimedSnapshot) -> None:
        self._snapshot = update.snapshot
        progress = self._snapshot.progress
        self._reporter.timeline.add(update.times)
        # A step that diverged delivers the one before once more, with a spoiled optimizer state.
        is_new = progress.step > self._saved_step
        if self._store and is_new and self._context.schedule.checkpoint_due(progress):
            saved = Saved(self._snapshot, self._fingerprint, self._cut, self._reporter.events)
            with self._reporter.timeline.on_driver("checkpoint"):
                self._store.write(saved)
            self._saved_step = progress.step
        self._reporter.progress(progress.step, progress.loss, 0, progress.history)

    def _attach_model(self, error: BaseException) -> None:
        if self._step or isinstance(error, DivergenceError):
            error.model = self._model()  # type: ignore[attr-defined]
        if self._step and isinstance(error, KeyboardInterrupt):
            self._reporter.notice(
                f"Interrupted. The model at step {self._step} is in sys.last_value.model."
            )

    def _record(self, kind: str, message: str) -> None:
        self._reporter.event(kind, self._step, message)

    def _release(self) -> None:
        staged, self._staged = self._staged, None
        if staged:
            # The session may be gone, and that error came first.
            with swallowed(logger, "releasing the staged rows", Exception):
                staged.close()

    def _model(self) -> Model:
        spec, final = self._context.spec, self._snapshot.final_weights
        keep_fitted(spec.root, final)
        parts: dict[str, Any] = {"network": spec.network, "loss": spec.loss}
        parts["metrics"] = spec.metrics if isinstance(spec.metrics, Mapping) else list(spec.metrics)
        optional = {"loss_weights": spec.loss_weights, "collate": self._collator.function}
        parts |= {name: part for name, part in optional.items() if part is not None}
        weights = {name: final[owner] for name, owner in spec.owners.items()}
        history = History(self._snapshot.progress.history, self._reporter.events)
        columns = self._collator.columns
        return Model(
            parts,
            weights,
            spec.dtype,
            replace(columns, encoding=columns.encoding.for_scoring()),
            history,
            self._reporter.timeline,
            signature=self._snapshot.progress.signature,
            rows_at_once=self._collator.rows_at_once,
        )

    @property
    def _step(self) -> int:
        return self._snapshot.progress.step
