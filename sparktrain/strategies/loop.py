"""One fit, on the driver: staging the data, running rounds, and recovering from lost workers."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparktrain.data.collate import Collator
from sparktrain.data.columns import Columns
from sparktrain.data.facts import column_facts
from sparktrain.data.shards.layout import TRAINING, DataLayout
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import ConfigurationError, DivergenceError
from sparktrain.fingerprint import aspects
from sparktrain.fingerprint.comparison import Comparison
from sparktrain.fit.schedule import FitSchedule
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.model import Model
from sparktrain.nn.module import keep_fitted
from sparktrain.report.history import History
from sparktrain.report.reporter import Reporter
from sparktrain.runtime.failures import Restarts, is_cut_off
from sparktrain.runtime.staging.staged import FitRows, StagedRows
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.runtime.task import warn_once
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Snapshot
from sparktrain.storage import migrations
from sparktrain.storage.checkpoint_format import Fingerprint, Saved
from sparktrain.storage.checkpoints import CheckpointStore
from sparktrain.storage.state_store import StateStore
from sparktrain.strategies.base import Event, FitContext, ProgressUpdate, Staffing, Strategy, Update


class FitCheckpoints:
    """The checkpoints of one fit: the one that it resumes from, and those that it writes."""

    def __init__(
        self, store: CheckpointStore, fingerprint: Fingerprint, schedule: FitSchedule
    ) -> None:
        self.store, self.fingerprint, self._schedule = store, fingerprint, schedule
        self._cut = {"batch_size": schedule.batch_size, "drop_last": schedule.drop_last}
        self._saved_step = 0
        # A resume is certain, and is told of, only once the rows have been compared too.
        self._comparison: Comparison | None = None
        self._events: list[Event] = []

    def resume(self, spec: TrainingSpec, first: Snapshot, reporter: Reporter) -> Snapshot:
        """The snapshot to start from, which is `first` if there is no checkpoint."""
        saved = self.store.newest()
        self.store.clear_up()
        if not saved:
            return first
        state = migrations.first_state(first.state, saved.fingerprint.first_format)
        self._comparison = comparison = Comparison(self.store, saved)
        comparison.check_start(self.fingerprint, spec, state)
        snapshot = migrations.checkpoint_snapshot(saved.snapshot, state, spec)
        snapshot, best_notice = self._schedule.resumed(snapshot)
        self._saved_step = step = snapshot.progress.step
        message = f"Resuming from the checkpoint of step {step}."
        if self._schedule.finished(snapshot.progress):
            comparison.check_finished(self.fingerprint, step)
        else:
            snapshot.progress.signature = None  # the loss's code may have changed
            if changed := comparison.changed_settings(self.fingerprint):
                message += f" What has changed: {', '.join(one.aspect for one in changed)}."
        self._events = [Event("resume", message)]
        if saved.history_loss:
            damage = f"A file in {self.store.location}/history is damaged or missing"
            self._events.append(Event("history_loss", f"{damage}. Lost: {saved.history_loss}."))
            warnings.warn(self._events[-1].message, stacklevel=5)
        if best_notice:
            self._events.append(Event("best_restart", best_notice))
        if saved.cut != self._cut:
            why = "The batch size or drop_last changed, or the checkpoint's release chose its "
            why += "batches another way"
            snapshot, restart = _restart_epoch(snapshot, self._schedule, why)
            self._events += restart
        self.fingerprint = aspects.after_resume(self.fingerprint, saved.fingerprint)
        reporter.resume(len(saved.snapshot.progress.history), saved.events)
        return snapshot

    def check_rows(
        self, stats: list[DatasetStats], columns: Columns, progress: FitProgress
    ) -> list[Event]:
        """Add the rows to the fingerprint. The first time, return the events of a resume."""
        self.fingerprint = aspects.with_rows(self.fingerprint, stats, columns.facts.classes)
        comparison, self._comparison = self._comparison, None
        if not comparison:
            return []
        comparison.check_rows(self.fingerprint)
        if self._schedule.finished(progress) and not self.store.is_interim:
            warnings.warn(
                f"Nothing was trained: {self.store.location} holds this fit at step "
                f"{progress.step}, where it is finished already. To go on, raise epochs= or change "
                "until=.",
                stacklevel=7,
            )
        return self._events

    def write_if_due(self, snapshot: Snapshot, reporter: Reporter, store: StateStore) -> None:
        """Training goes on while the checkpoint of a large state is committed, one at a time."""
        # A step that diverged delivers the one before once more, with a spoiled optimizer state.
        is_new = snapshot.progress.step > self._saved_step
        if is_new and self._schedule.checkpoint_due(snapshot.progress):
            saved = Saved(snapshot, self.fingerprint, self._cut, list(reporter.events))
            with reporter.timeline.on_driver("checkpoint"):
                store.wait()
                if snapshot.state.files():
                    store.later(lambda: self.store.write(saved))
                else:
                    self.store.write(saved)
            self._saved_step = snapshot.progress.step


class Fit:
    """Recovering, resuming and changing the worker count are one act: start from a snapshot."""

    def __init__(
        self,
        context: FitContext,
        strategy: Strategy,
        rows: StagedRows,
        collator: Collator,
        snapshot: Snapshot,
        checkpoints: FitCheckpoints | None,
        reporter: Reporter,
    ) -> None:
        """The facts in the `collator`'s columns are those of a model that the fit starts from."""
        self._context, self._strategy, self._driver = context, strategy, strategy.driver(context)
        self._rows, self._collator, self._snapshot = FitRows(rows), collator, snapshot
        self._checkpoints, self._reporter = checkpoints, reporter
        self._layout: DataLayout | None = None  # of the latest attempt
        self._was_cut_off = False
        self._warned: set[str] = set()
        self._devices: str | None = None
        self._shown = 0, 0.0  # the step and the loss that this attempt has come to

    def run(self) -> Model:
        model, store = None, self._context.store
        try:
            with self._context.runtime.supervised(), contextlib.ExitStack() as stack:
                stack.callback(self._rows.close)
                if self._checkpoints:
                    stack.enter_context(self._checkpoints.store.locked(self._reporter.notice))
                stack.callback(lambda: store.close(self._snapshot.final_weights.values()))
                stack.callback(lambda: self._driver.close())  # a fallback replaces it
                most_workers = self._driver.most_workers()
                if self._checkpoints:
                    self._resume(self._checkpoints)
                self._snapshot = self._driver.prepare(self._snapshot)
                self._train(most_workers)
                store.wait()
                store.hold(self._snapshot.final_weights.values())
            finish = self._rows.staged.finish
            model = finish(self._model()) if finish else self._model()
            return model
        except BaseException as error:
            self._attach_model(error)
            raise
        finally:
            self._reporter.end(model)

    def _resume(self, checkpoints: FitCheckpoints) -> None:
        self._snapshot = checkpoints.resume(self._context.spec, self._snapshot, self._reporter)
        if not migrations.hides_ids(checkpoints.fingerprint.first_format):
            self._collator = replace(self._collator, id_dropouts={})

    def _train(self, most_workers: int) -> None:
        if self._context.runtime.uses_kernels and not any(library.compiled_files()):
            self._give_up_kernels(library.NOT_BUILT)
        restarts = Restarts(self._context.runtime.settings, "The fit", self._step)
        while True:
            self._shown = 0, 0.0
            try:
                data = self._stage(most_workers)
                collator = self._collator.for_workers()
                self._driver.train(data, collator, self._snapshot, self._on_update)
            except Exception as error:
                self._recover(error, restarts)
            else:
                if self._context.schedule.finished(self._snapshot.progress):
                    return

    def _stage(self, most_workers: int) -> ShardedRows:
        """Read the rows, find workers, and share the rows out among them."""
        runtime = self._context.runtime
        with self._reporter.timeline.on_driver("reading the data"):
            if self._layout and runtime.slots() == 0:
                # Executors that don't come back are no queue, in which reading would wait for long.
                self._driver.next_workers(self._layout.plan)
            stats = self._rows.read(runtime, most_workers)
            plan = _batch_plan(stats[TRAINING], self._context)
            self._adopt(stats)
            staffing = self._driver.next_workers(plan)
            self._announce(plan, staffing)
            self._layout = DataLayout(stats, plan, staffing.workers)
            return self._rows.share_out(runtime, self._layout)

    def _adopt(self, stats: list[DatasetStats]) -> None:
        """Learn the columns' facts, and make the place in the epoch hold for these rows."""
        columns = self._collator.columns
        columns = replace(columns, facts=column_facts(stats, columns))
        self._collator = replace(self._collator, columns=columns)
        if self._checkpoints:
            self._record(*self._checkpoints.check_rows(stats, columns, self._snapshot.progress))
        if self._layout and not self._layout.stats[TRAINING].has_rows_of(stats[TRAINING]):
            schedule, why = self._context.schedule, "The rows changed"
            self._snapshot, restart = _restart_epoch(self._snapshot, schedule, why)
            self._record(*restart)

    def _announce(self, plan: BatchPlan, staffing: Staffing) -> None:
        workers, target = staffing
        if self._layout:
            if workers != (before := self._layout.workers):
                now = "1 worker" if workers == 1 else f"{workers} workers"
                self._record(Event("resize", f"Going on with {now} instead of {before}."))
            return
        if (busy := plan.busy_workers(workers)) < workers and plan.rows >= plan.batch_size:
            or_single_rows = "" if plan.drop_last else ", or allow single rows with drop_last=True"
            self._reporter.notice(
                f"A batch of {plan.batch_size} rows keeps only {busy} of {workers} workers busy. "
                f"Raise batch_size{or_single_rows}."
            )
        self._reporter.start(self._settings(plan, workers))
        if workers < target:
            grows = "The fit grows when task slots come free."
            self._record(Event("resize", f"Starting with {workers} of {target} workers. {grows}"))

    def _settings(self, plan: BatchPlan, workers: int) -> dict[str, Any]:
        spec, schedule = self._context.spec, self._context.schedule
        return {
            "strategy": self._strategy.name,
            "workers": workers,
            "rows": plan.rows,
            "batch_size": schedule.batch_size,
            "step": self._step,
            "total_steps": schedule.total_steps(self._snapshot.progress, plan.steps),
            "optimizer": repr(spec.optimizer),
            "loss": repr(spec.loss),
            "seed": spec.seed,
        } | ({"group": group} if (group := self._collator.columns.group) else {})

    def _on_update(self, update: Update) -> None:
        self._was_cut_off = False
        self._context.store.check()
        if isinstance(update, Event):
            self._record(update)
            return
        warn_once(update.warnings, self._warned)
        if isinstance(update, ProgressUpdate):
            self._announce_devices(update.devices)
            self._shown = update.step, update.loss
            self._reporter.progress(update.step, update.loss, update.first_entry, update.entries)
            return
        self._snapshot, progress = update.snapshot, update.snapshot.progress
        self._announce_devices(progress.devices)
        self._reporter.timeline.add(update.times)
        if self._checkpoints:
            self._checkpoints.write_if_due(self._snapshot, self._reporter, self._context.store)
        self._context.store.sweep(self._snapshot.state)
        # The ranks have gone on while they wrote a large one.
        step, loss = (
            self._shown if self._shown[0] > progress.step else (progress.step, progress.loss)
        )
        self._reporter.progress(step, loss, 0, progress.history)

    def _announce_devices(self, devices: str | None) -> None:
        if devices and devices != self._devices:
            self._devices = devices
            self._reporter.notice(devices)

    def _recover(self, error: Exception, restarts: Restarts) -> None:
        """Get ready for another attempt, or raise."""
        if isinstance(error, library.KernelsUnavailableError):
            self._give_up_kernels(str(error))
            return
        # A worker that has just died can't be reached either, so once is no proof.
        is_cut_off_again = self._was_cut_off and is_cut_off(error)
        self._was_cut_off = is_cut_off(error)
        if is_cut_off_again and (fallback := self._strategy.fallback()):
            self._fall_back(fallback, error)
            return
        restarts.allow(error, self._step)
        self._record(Event("restart", f"Restarting from step {self._step}. {error}"))
        if isinstance(error, RowsChangedError):
            self._rows.discard()

    def _fall_back(self, fallback: Strategy, error: Exception) -> None:
        try:
            driver = fallback.driver(self._context)
            driver.most_workers()
        except ConfigurationError as refusal:  # of a strategy that the user never chose
            raise error from refusal
        how = "with one worker" if fallback.name == self._strategy.name else f"by {fallback.name}"
        self._record(Event("strategy", f"Going on {how}, which needs no links of its own. {error}"))
        self._driver.close()
        self._strategy, self._driver = fallback, driver
        self._snapshot = driver.prepare(self._snapshot)

    def _give_up_kernels(self, why: str) -> None:
        """The two paths round differently, and all ranks must keep the same weights."""
        self._context.runtime.uses_kernels = False
        self._record(Event("kernels", library.fallback_notice(why)))

    def _record(self, *events: Event) -> None:
        for kind, message in events:
            self._reporter.event(kind, self._step, message)

    def _attach_model(self, error: BaseException) -> None:
        if self._step or isinstance(error, DivergenceError):
            error.model = self._model()  # type: ignore[attr-defined]
        if self._step and isinstance(error, KeyboardInterrupt):
            self._reporter.notice(
                f"Interrupted. The model at step {self._step} is in sys.last_value.model."
            )

    def _model(self) -> Model:
        spec, final = self._context.spec, self._snapshot.final_weights
        keep_fitted(spec.root, final)
        parts: dict[str, Any] = {"network": spec.network, "loss": spec.loss}
        parts["metrics"] = spec.metrics if isinstance(spec.metrics, Mapping) else list(spec.metrics)
        optional = {"loss_weights": spec.loss_weights, "collate": self._collator.function}
        parts |= {name: part for name, part in optional.items() if part is not None}
        parts |= self._rows.staged.model_parts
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


def _batch_plan(stats: DatasetStats, context: FitContext) -> BatchPlan:
    batch_size, drop_last = context.schedule.batch_size, context.schedule.drop_last
    if drop_last and stats.rows < batch_size:
        raise ConfigurationError(
            f"drop_last=True leaves nothing to train on: there are {stats.rows} rows, and "
            f"batch_size is {batch_size}. Lower it, or leave out drop_last."
        )
    return BatchPlan(stats.rows, stats.row_bytes, batch_size, context.spec.seed, drop_last)


def _restart_epoch(
    snapshot: Snapshot, schedule: FitSchedule, why: str
) -> tuple[Snapshot, list[Event]]:
    """Go back to the start of an epoch whose remaining batches are no longer known."""
    progress = snapshot.progress
    if not progress.epoch_step or schedule.finished(progress):
        return snapshot, []
    again = f"epoch {progress.epoch + 1} starts its rows again. What was learned is kept."
    return snapshot.at_epoch_start(), [Event("epoch_restart", f"{why}, so {again}")]
