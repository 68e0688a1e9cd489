"""`Trainer`: what to train and how, checked before any job starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from sparktrain._util.checks import instance, number, one_of, optional_whole, whole
from sparktrain.arguments import (
    HISTORY_KEYS,
    check_labels,
    check_optimizer_type,
    checked_columns,
    checked_loss,
    checked_loss_weights,
    checked_metrics,
    new_rows,
)
from sparktrain.data.collate import Collator, RawBatch
from sparktrain.data.columns import Features, Label
from sparktrain.errors import ConfigurationError
from sparktrain.fingerprint.aspects import fingerprint_of
from sparktrain.fit.copies import own_copy
from sparktrain.fit.initial import carried_over
from sparktrain.fit.schedule import FitSchedule
from sparktrain.fit.spec import TrainingSpec
from sparktrain.metrics import Metric
from sparktrain.model import Model
from sparktrain.nn import Loss, Module
from sparktrain.nn.module import shed_first_values
from sparktrain.optim import Optimizer
from sparktrain.pytorch.module import TorchModule, is_torch_module
from sparktrain.pytorch.optimizer import holder_of, linked_to
from sparktrain.report.callbacks import Callback, as_callback
from sparktrain.report.notebook import NotebookProgress, in_notebook
from sparktrain.report.progress import ConsoleProgress
from sparktrain.report.reporter import Reporter
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames import vector_names
from sparktrain.runtime.spark.frames.padding import require_padding_left_out
from sparktrain.runtime.staging.staged import Source
from sparktrain.runtime.vocabularies import Vocabulary
from sparktrain.storage.checkpoint_format import Fingerprint
from sparktrain.storage.checkpoints import Checkpoint, CheckpointStore
from sparktrain.storage.locations import Location
from sparktrain.strategies.base import FitContext, Strategy
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.loop import Fit
from sparktrain.triggers import EveryEpoch, MaxEpochs, Trigger
from sparktrain.worker.buffers import buffer_rules

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


_MOST_COLLATED_ROWS = 256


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
        self._strategy = strategy and instance("strategy", strategy, Strategy, "st.RingAllReduce()")
        self._spec = TrainingSpec(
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
        self._spec.check()
        for one in self._spec.distinct_optimizers:
            if one.is_foreign:
                holder_of(self._spec, one)  # raises if there is none

    def fit(
        self,
        df: DataFrame,
        *,
        features: Features | Vocabulary | Mapping[str, Any] = "features",
        label: Label = "label",
        weight: str | None = None,
        collate: Callable[[RawBatch], Any] | None = None,
        epochs: int | None = None,
        until: Trigger | None = None,
        batch_size: int = 256,
        drop_last: bool = False,
        validation: DataFrame | None = None,
        validate: Trigger | None = None,
        checkpoint: Checkpoint | Location | None = None,
        initial: Model | None = None,
        callbacks: Sequence[Callback | Callable[[Mapping[str, float]], object]] = (),
        verbose: bool = True,
    ) -> Model:
        """Train on `df`, and return the fitted model.

        Args:
            features: A column, a list of columns joined into one input, or a mapping of named
                inputs, whose integers stay integers. A `Vocabulary` stands for a column of ids.
            label: A column, a mapping from outputs' names to columns, or None. Strings are classes.
            weight: A column of row weights.
            collate: Makes the network's input of a batch of the raw `features`, on the workers.
                It is saved with the model.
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
        self._spec.check_mapping()
        cluster = Cluster.of(df)
        if validation is not None:
            Cluster.of(validation, "validation")
        if collate is not None and not callable(collate):
            raise ConfigurationError(f"collate must be a function of a batch, not {collate!r}.")
        columns = checked_columns(df, features, label, weight, collates=collate is not None)
        source = Source(df, validation, columns)
        source.selected()
        check_labels(self._spec.objective, df, columns)
        require_padding_left_out(self._spec.network, df, columns.encoding)
        spec, collate = _own_copies(self._spec, collate)
        if isinstance(checkpoint, str | os.PathLike):
            checkpoint = Checkpoint(checkpoint)
        if checkpoint is not None:
            instance("checkpoint", checkpoint, Checkpoint, "'runs/first'")
        if validate is None:
            validate = EveryEpoch()
        schedule = FitSchedule(
            batch_size=whole("batch_size", batch_size),
            drop_last=one_of("drop_last", drop_last, (True, False)),
            until=_stop(epochs, until),
            validate=instance("validate", validate, Trigger, "triggers.EverySteps(100)"),
            checkpoint=checkpoint.every if checkpoint else None,
        )
        scores = _scores(spec, validated=validation is not None)
        _check_monitors([*schedule.monitors(), *spec.monitors()], scores)
        weights = None
        if initial is not None:
            instance("initial", initial, Model, "st.load(path)")
            old = initial.fitted.columns, initial.weights
            columns, weights = carried_over(spec, columns, new_rows(df), *old)
            source = Source(df, validation, columns)
        earlier = initial.fitted.parts.get(vector_names.PART, {}) if initial else {}
        names = vector_names.checked(df, columns.encoding.columns, earlier)
        snapshot = spec.first_snapshot(weights)
        shed_first_values(spec.root)
        # What collate makes of a row may be large, so scoring takes no more at once than training.
        rows_at_once = min(spec.micro_batch_size or batch_size, batch_size, _MOST_COLLATED_ROWS)
        collator = Collator(columns, spec.dtype, collate, rows_at_once if collate else None)
        shipping.serialize(spec)
        shipping.serialize(collator.for_workers())
        buffer_rules(spec)  # raises for a buffer that can't be combined

        observers = [as_callback(one) for one in callbacks]
        store = CheckpointStore(checkpoint) if checkpoint else None
        if verbose:
            observers.insert(0, NotebookProgress() if in_notebook() else ConsoleProgress())
        reporter = Reporter(observers)
        if isinstance(spec.network, TorchModule) and (idle := spec.network.trained_in_eval()):
            reporter.notice(
                f"{idle[0]!r} is in eval() and stays so, without dropout or batch statistics. If "
                "that isn't meant, call train() on the module first."
            )
        strategy = self._strategy
        if strategy is None:
            strategy, why = choose_strategy(cluster)
            reporter.notice(why)
        context = FitContext(cluster.notifying(reporter.notice), spec, schedule, frozenset(scores))
        fingerprint = Fingerprint()
        if store:
            given = None if initial is None else initial.weights
            parts = spec, schedule, strategy, collator, snapshot.state, given
            fingerprint = fingerprint_of(*parts, validated=validation is not None)
        fit = Fit(context, strategy, source, snapshot, store, reporter, collator, fingerprint)
        model = fit.run()
        model.fitted.parts.update({vector_names.PART: names} if names else {})
        return model


def _own_copies(spec: TrainingSpec, collate: Any) -> tuple[TrainingSpec, Any]:
    """The model must not change if the user goes on to change what it was made of."""
    parts = replace(spec), collate  # a new spec, which has worked out nothing from older parts
    try:
        return own_copy(parts)
    except Exception:
        shipping.serialize(parts)  # raises, and names what can't be pickled
        raise


def _stop(epochs: int | None, until: Trigger | None) -> Trigger:
    if until is None:
        return MaxEpochs(1 if epochs is None else epochs)
    instance("until", until, Trigger, "triggers.MaxSteps(1000)")
    return until if epochs is None else MaxEpochs(epochs) | until


def _scores(spec: TrainingSpec, *, validated: bool) -> list[str]:
    scores = spec.objective.names
    return scores + [f"val_{name}" for name in scores if validated]


def _check_monitors(monitors: Sequence[tuple[object, str]], scores: list[str]) -> None:
    """A trigger that watches a number which never comes would never fire."""
    for watcher, key in monitors:
        if key not in (*scores, *HISTORY_KEYS):
            raise ConfigurationError(
                f"{watcher!r} watches {key!r}, but this fit measures only {scores}. "
                "Pass validation=, add the metric, or set monitor=."
            )
