"""`Trainer`: what to train and how, checked before any job starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparktrain._util.checks import instance, number, one_of, optional_whole, whole
from sparktrain.data.collate import Collator, RawBatch
from sparktrain.data.columns import Columns, Features, Label
from sparktrain.data.hashed import Hashed
from sparktrain.data.shards.layout import TRAINING
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import ConfigurationError
from sparktrain.fingerprint.aspects import fingerprint_of
from sparktrain.fit.copies import own_copy
from sparktrain.fit.initial import NewRows, carry_over
from sparktrain.fit.schedule import FitSchedule
from sparktrain.fit.spec import TrainingSpec, check_optimizer_type
from sparktrain.metrics import Metric
from sparktrain.model import Model
from sparktrain.nn import Loss, Module
from sparktrain.nn.module import shed_first_values
from sparktrain.objective.checks import (
    HISTORY_KEYS,
    check_labels,
    checked_loss_weights,
    checked_metrics,
    with_unknown_labels_missed,
)
from sparktrain.optim import Optimizer
from sparktrain.pytorch.losses.loss import checked_loss
from sparktrain.pytorch.module import TorchModule, is_torch_module
from sparktrain.pytorch.optimizer import holder_of, linked_to
from sparktrain.report.callbacks import Callback
from sparktrain.report.progress import observers_of
from sparktrain.report.reporter import Reporter
from sparktrain.runtime.frame import frame_of
from sparktrain.runtime.pickling import serialize
from sparktrain.runtime.staging.columns import (
    checked_columns,
    require_padding_left_out,
    with_element_names,
)
from sparktrain.runtime.staging.staged import StagedRows
from sparktrain.runtime.vocabularies import Vocabulary
from sparktrain.state.weights import references
from sparktrain.storage.checkpoints import Checkpoint, CheckpointStore
from sparktrain.storage.locations import Location
from sparktrain.storage.state_store import StateStore
from sparktrain.strategies.base import FitContext, Strategy
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.loop import Fit, FitCheckpoints
from sparktrain.tabular.encoder import TableEncoder, require_own_layers, split_tables
from sparktrain.triggers import EveryEpoch, MaxEpochs, Trigger
from sparktrain.worker.buffers import buffer_rules

_MOST_COLLATED_ROWS = 256


class _Default(str):
    """A column's name that the caller didn't give. Staged rows have their own."""


_FEATURES, _LABEL = _Default("features"), _Default("label")


class Trainer:
    """Trains a network on a DataFrame. `fit` changes neither the trainer nor the network.

    Args:
        network: A module of `sparktrain.nn`, or a `TorchModule`.
        loss: One of `sparktrain.nn` or of torch, a function of tensors, or a `ModelLoss`. For
            several outputs, a mapping from their names to losses.
        optimizer: One for all parameters, or a mapping from names or patterns to optimizers. It
            may be a `TorchOptimizer`.
        metrics: A list or, for several outputs, a mapping from their names to lists.
        loss_weights: A factor for each named loss. By default, 1.
        strategy: `RingAllReduce` or `DistBelief`. By default, the ring where it can run.
        dtype: "float32" or "float64".
        seed: Sets the first weights, the order of the rows and dropout.
        frozen: Names of submodules or parameters that are not trained, or patterns of names.
        clip_value: Limits each element of the mean gradient.
        clip_norm: Limits the norm of the whole mean gradient, after `clip_value`.
        micro_batch_size: The most rows that a replica computes on at once.

    Attributes:
        spec: The other arguments than `strategy`, checked. It may change in any release.
    """

    def __init__(
        self,
        network: Module | Any,
        *,
        loss: Loss | Callable[..., Any] | Mapping[str, Loss | Callable[..., Any]],
        optimizer: Optimizer | Mapping[str, Optimizer],
        metrics: Sequence[Metric] | Mapping[str, Sequence[Metric]] = (),
        loss_weights: Mapping[str, float] | None = None,
        strategy: Strategy | None = None,
        dtype: DTypeLike = "float32",
        seed: int = 0,
        frozen: Sequence[str] = (),
        clip_value: float | None = None,
        clip_norm: float | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        if is_torch_module(network):
            network = TorchModule(network)
        instance("network", network, Module, "nn.Sequential(...) or st.TorchModule(module)")
        losses = checked_loss(loss, network)
        for one in optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]:
            check_optimizer_type(one)
        self.strategy = strategy and instance("strategy", strategy, Strategy, "st.RingAllReduce()")
        self.spec = TrainingSpec(
            network=network,
            loss=losses,
            optimizer=linked_to(network, optimizer),
            metrics=checked_metrics(metrics, losses),
            loss_weights=checked_loss_weights(loss_weights, losses),
            dtype=np.dtype(
                one_of("dtype", getattr(dtype, "__name__", str(dtype)), ("float32", "float64"))
            ),
            seed=whole("seed", seed, 0),
            frozen=(frozen,) if isinstance(frozen, str) else tuple(frozen),
            clip_value=None if clip_value is None else number("clip_value", clip_value),
            clip_norm=None if clip_norm is None else number("clip_norm", clip_norm),
            micro_batch_size=optional_whole("micro_batch_size", micro_batch_size),
        )
        self.spec.check()
        for one in self.spec.distinct_optimizers:
            if one.is_foreign:
                holder_of(self.spec, one)  # raises if there is none

    def fit(
        self,
        df: Any,
        *,
        features: Features | Vocabulary | Hashed | TableEncoder | Mapping[str, Any] = _FEATURES,
        label: Label | Vocabulary | Mapping[str, Any] = _LABEL,
        weight: str | None = None,
        collate: Callable[[RawBatch], Any] | None = None,
        epochs: int | None = None,
        until: Trigger | None = None,
        batch_size: int = 256,
        drop_last: bool = False,
        validation: Any = None,
        validate: Trigger | None = None,
        checkpoint: Checkpoint | Location | None = None,
        initial: Model | None = None,
        callbacks: Sequence[Callback | Callable[[Mapping[str, float]], object]] = (),
        verbose: bool = True,
    ) -> Model:
        """Train on `df`, and return the fitted model.

        Args:
            df: A Spark DataFrame; a pandas frame or an Arrow table, for which no JVM starts; or
                the rows of `stage`, which bring their columns and their validation rows along.
            features: A column, a list of columns joined into one input, or a mapping of named
                inputs, whose integers stay integers. A `Vocabulary` or a `Hashed` stands for ids,
                and a `TableEncoder` for its raw columns.
            label: A column, a mapping from outputs' names to columns, or None. Strings are classes,
                and so are the ids of a `Vocabulary`.
            weight: A column of row weights.
            collate: Makes the network's input of a batch of the raw `features`, on the workers.
                It is saved with the model. A `TableEncoder`'s columns bypass it.
            epochs: Stop after this many. With `until`, whichever comes first; with neither, 1.
            until: A trigger that stops the fit.
            batch_size: The rows of one step, over all workers.
            drop_last: Whether to leave out an epoch's last batch if it isn't full.
            validation: Rows to score on the workers, as "val_" entries of the history.
            validate: When to score them. By default after each epoch; always at the end.
            checkpoint: A path, a URI or a `Checkpoint`. If it holds this fit, the fit resumes.
            initial: A fitted model whose weights to start from. Its inputs are matched by name, and
                layers may have grown with a vocabulary or the classes.
            verbose: Whether to show progress.
        """
        self.spec.check_mapping()
        named = {"features": features, "label": label, "weight": weight, "validation": validation}
        if isinstance(checkpoint, str | os.PathLike):
            checkpoint = Checkpoint(checkpoint)
        schedule = _schedule(epochs, until, batch_size, drop_last, validate, checkpoint)
        if initial is not None:
            instance("initial", initial, Model, "st.load(path)")
        observers = observers_of(callbacks, verbose=verbose)
        with _rows_of_fit(self, df, named, collate, initial) as rows:
            return self._fit_on(rows, schedule, initial, checkpoint, Reporter(observers)).run()

    @contextlib.contextmanager
    def stage(
        self,
        df: Any,
        *,
        features: Features | Vocabulary | Hashed | TableEncoder | Mapping[str, Any] = "features",
        label: Label | Vocabulary | Mapping[str, Any] = "label",
        weight: str | None = None,
        collate: Callable[[RawBatch], Any] | None = None,
        validation: Any = None,
    ) -> Iterator[StagedRows]:
        """Read `df` once for many fits: `with trainer.stage(df) as rows: other.fit(rows)`.

        The arguments are those of `fit`. Any trainer with this one's seed and dtype can fit on the
        rows, until the block ends.
        """
        named = {"features": features, "label": label, "weight": weight, "validation": validation}
        with contextlib.closing(rows_to_stage(self, df, collate=collate, **named)) as rows:
            _read(rows, self.strategy)
            yield rows

    def _fit_on(
        self,
        rows: StagedRows,
        schedule: FitSchedule,
        initial: Model | None,
        checkpoint: Checkpoint | None,
        reporter: Reporter,
    ) -> Fit:
        """Check all that can be checked before the rows are read, and set the fit up."""
        frame, columns = rows.frames[0], rows.columns
        check_labels(self.spec.objective, frame.schema, columns)
        require_padding_left_out(self.spec.network, frame.schema, columns.encoding)
        require_own_layers(self.spec.network, columns.encoding)
        metrics = with_unknown_labels_missed(self.spec.metrics, columns)
        spec, collate = _own_copies(replace(self.spec, metrics=metrics), rows.collate)
        scores = _checked_scores(spec, schedule, validated=rows.has_validation)
        given = weights = None
        if initial is not None:
            given = references(initial.weights)
            new = NewRows(frame.schema.__contains__, partial(_new_labels, rows, self.strategy))
            columns, weights = carry_over(spec, columns, new, initial.fitted.columns, given)
        snapshot = spec.first_snapshot(weights)
        shed_first_values(spec.root)
        collator = _collator(spec, schedule, with_element_names(frame.schema, columns), collate)
        serialize(spec)
        serialize(collator.for_workers())
        buffer_rules(spec)  # raises for a buffer that can't be combined

        _notice_eval_mode(spec, reporter)
        runtime, strategy = frame.runtime.notifying(reporter.notice), self.strategy
        if strategy is None:
            strategy, why = choose_strategy(runtime)
            reporter.notice(why)
        checkpoints = None
        if checkpoint:
            parts = spec, schedule, strategy, collator, snapshot.state, given
            fingerprint = fingerprint_of(*parts, validated=rows.has_validation)
            with runtime.reading_paths():
                checkpoints = FitCheckpoints(CheckpointStore(checkpoint), fingerprint, schedule)
        kept = checkpoints.store if checkpoints else None
        store = StateStore(runtime.scratch_folder, runtime.warehouse_folder, kept)
        context = FitContext(runtime, spec, schedule, scores, store)
        return Fit(context, strategy, rows, collator, snapshot, checkpoints, reporter)


def rows_to_stage(
    trainer: Trainer,
    df: Any,
    *,
    features: Any = "features",
    label: Label = "label",
    weight: str | None = None,
    collate: Callable[[RawBatch], Any] | None = None,
    validation: Any = None,
    group: str | None = None,
) -> StagedRows:
    """`Trainer.stage`, but the first fit reads the rows, and the caller closes them.

    With a `group`, the rows that have the same value in that column are staged as one.
    """
    features, tables = split_tables(features)
    # A timestamp without a zone is on the clock of its encoder, as it will be in `predict`.
    zone = next((one.time_zone for one in tables.values() if one.clocks()), None)
    frames = [frame_of(df, time_zone=zone)]
    frames += [] if validation is None else [frame_of(validation, "validation", time_zone=zone)]
    schema, collates = frames[0].schema, bool(collate)
    columns = checked_columns(schema, features, label, weight, collates=collates, tables=tables)
    if group:
        frames, columns = [one.grouped(group) for one in frames], replace(columns, group=group)
    return StagedRows(frames, columns, trainer.spec.seed, trainer.spec.dtype, collate)


@contextlib.contextmanager
def _rows_of_fit(
    trainer: Trainer, df: Any, named: dict[str, Any], collate: Any, initial: Model | None
) -> Iterator[StagedRows]:
    """The rows that the user staged, or else the fit's own. `named` are its arguments for them."""
    if isinstance(df, StagedRows):
        _require_suitable(df, trainer.spec, named, collate, initial)
        yield replace(df, collate=collate or df.collate)
        return
    named = {name: str(x) if isinstance(x, _Default) else x for name, x in named.items()}
    with contextlib.closing(rows_to_stage(trainer, df, collate=collate, **named)) as rows:
        encoding = rows.columns.encoding
        encoding = encoding.in_order_of(initial.fitted.columns.encoding) if initial else encoding
        yield replace(rows, columns=replace(rows.columns, encoding=encoding))


def _require_suitable(
    rows: StagedRows, spec: TrainingSpec, named: dict[str, Any], collate: Any, initial: Model | None
) -> None:
    rows.require_open()
    if (rows.seed, rows.dtype) != (spec.seed, spec.dtype):
        raise ConfigurationError(
            f"These rows were staged with seed={rows.seed} and dtype={rows.dtype.name!r}, but this "
            f"trainer has seed={spec.seed} and dtype={spec.dtype.name!r}. Both decide the order of "
            "the rows, so stage them again with this trainer."
        )
    given = [name for name, x in named.items() if not (x is None or isinstance(x, _Default))]
    if named["label"] is None:
        given.append("label")
    if collate and not rows.collate:
        given.append("collate")
    if given:
        raise ConfigurationError(
            f"These rows were staged with the columns {rows.columns.names}, so {given[0]}= can't "
            "be chosen any more. Pass it to stage, and leave it out of fit."
        )
    encoding = rows.columns.encoding
    if initial and (ordered := encoding.in_order_of(initial.fitted.columns.encoding)) != encoding:
        raise ConfigurationError(
            f"These rows were staged with the inputs {list(encoding.sources)}, but initial= takes "
            f"them in the order {list(ordered.sources)}. Stage them in that order."
        )


def _read(rows: StagedRows, strategy: Strategy | None) -> DatasetStats:
    """Read the rows outside a fit's loop, and return the statistics of the training rows."""
    runtime = rows.frames[0].runtime
    workers = (strategy and strategy.workers) or runtime.offered_slots()
    with runtime.supervised():
        _, stats = runtime.retry("reading the data", lambda: rows.read(runtime, workers))
    return stats[TRAINING]


def _new_labels(
    rows: StagedRows, strategy: Strategy | None, column: str, known: Sequence[str], most: int
) -> list[str]:
    spellings = [*known, *_read(rows, strategy).classes.get(column, ())]
    collation = rows.frames[0].schema[column].collation
    return [label for label in collation.distinct(spellings) if label not in known][:most]


def _own_copies(spec: TrainingSpec, collate: Any) -> tuple[TrainingSpec, Any]:
    """Copy the user's objects, so that later changes to them don't reach the model."""
    if collate is not None and not callable(collate):
        raise ConfigurationError(f"collate must be a function of a batch, not {collate!r}.")
    parts = replace(spec), collate  # a new spec, which has worked out nothing from older parts
    try:
        return own_copy(parts)
    except Exception:
        serialize(parts)  # raises, and names what can't be pickled
        raise


def _schedule(
    epochs: int | None,
    until: Trigger | None,
    batch_size: int,
    drop_last: bool,
    validate: Trigger | None,
    checkpoint: Checkpoint | None,
) -> FitSchedule:
    if until is None:
        until = MaxEpochs(1 if epochs is None else epochs)
    else:
        instance("until", until, Trigger, "triggers.MaxSteps(1000)")
        until = until if epochs is None else MaxEpochs(epochs) | until
    if checkpoint is not None:
        instance("checkpoint", checkpoint, Checkpoint, "'runs/first'")
    validate = EveryEpoch() if validate is None else validate
    return FitSchedule(
        batch_size=whole("batch_size", batch_size),
        drop_last=one_of("drop_last", drop_last, (True, False)),
        until=until,
        validate=instance("validate", validate, Trigger, "triggers.EverySteps(100)"),
        checkpoint=checkpoint.every if checkpoint else None,
    )


def _checked_scores(
    spec: TrainingSpec, schedule: FitSchedule, *, validated: bool
) -> frozenset[str]:
    """The history's losses and metrics. A trigger that watches another would never fire."""
    names = spec.objective.names
    scores = names + [f"val_{name}" for name in names if validated]
    for watcher, key in [*schedule.monitors(), *spec.monitors()]:
        if key not in (*scores, *HISTORY_KEYS):
            raise ConfigurationError(
                f"{watcher!r} watches {key!r}, but this fit measures only {scores}. "
                "Pass validation=, add the metric, or set monitor=."
            )
    return frozenset(scores)


def _collator(
    spec: TrainingSpec, schedule: FitSchedule, columns: Columns, collate: Any
) -> Collator:
    """What `collate` makes of a row may be large, so scoring takes no more rows than training."""
    batch_size = schedule.batch_size
    rows_at_once = min(spec.micro_batch_size or batch_size, batch_size, _MOST_COLLATED_ROWS)
    return Collator(columns, spec.dtype, collate, rows_at_once if collate else None)


def _notice_eval_mode(spec: TrainingSpec, reporter: Reporter) -> None:
    if isinstance(spec.network, TorchModule) and (idle := spec.network.trained_in_eval()):
        reporter.notice(
            f"{idle[0]!r} is in eval() and stays so, without dropout or batch statistics. If "
            "that isn't meant, call train() on the module first."
        )
