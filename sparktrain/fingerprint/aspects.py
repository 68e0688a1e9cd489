"""A fit's fingerprint: all that shapes its result.

What is left out may always change: the workers and their links, devices, callbacks and the like.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparktrain.data.collate import Collator
from sparktrain.data.shards.layout import TRAINING
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.fingerprint.describer import Describer, of_array, summary
from sparktrain.fit.schedule import FitSchedule
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.arrays import AnyArray
from sparktrain.state.training import TrainingState
from sparktrain.storage.checkpoint_format import Fingerprint, Tree

NONE = "None"
VALIDATION = "validation data"
BUFFERS = "buffers"
UNTIL = "epochs or until"
# The options of a strategy that say only where a step is computed, and how its sums travel.
_PLUMBING = (
    "_arguments",
    *("workers", "min_workers", "replicas", "steps_per_round"),
    *("algorithm", "packer", "options", "overlap"),
)


def fingerprint_of(
    spec: TrainingSpec,
    schedule: FitSchedule,
    strategy: Any,
    collator: Collator,
    first: TrainingState,
    initial: Mapping[str, AnyArray] | None,
    *,
    validated: bool,
) -> Fingerprint:
    """Describe all that is known without a job. The checkpoints hold the frozen weights."""
    describe, columns = Describer(spec.network), collator.columns
    details: dict[str, Tree] = {
        "network": describe(spec.network),
        "tied weights": describe(sorted(_ties(spec))),
        BUFFERS: of_arrays({name: first.weights[name] for name in spec.buffers}),
        "loss": describe(spec.loss),
        "loss_weights": describe(spec.objective.weights),
        "metrics": describe(spec.metrics),
        "collate": describe(collator.function),
        "features": {
            "columns": repr(columns.encoding.sources),
            "encoding": describe(columns.encoding),
        },
        "label": repr(columns.label),
        "weight": repr(columns.weight),
        "initial": NONE if initial is None else f"weights {summary(of_arrays(initial))}",
    }
    if columns.label_vocabularies:
        details["label"] = {
            "columns": details["label"],
            "vocabularies": describe(columns.label_vocabularies),
        }
    if not validated:
        details[VALIDATION] = NONE
    options = {x: describe(one) for x, one in vars(strategy).items() if x not in _PLUMBING}
    settings: dict[str, Tree] = {
        "optimizer": describe(spec.optimizer),
        "clip_value": repr(spec.clip_value),
        "clip_norm": repr(spec.clip_norm),
        "dropout": describe(describe.dropout_rates.copy()),
        "autocast": repr(describe.precisions),
        "batch_size": repr(schedule.batch_size),
        "micro_batch_size": repr(spec.micro_batch_size),
        "drop_last": repr(schedule.drop_last),
        UNTIL: describe(schedule.until),
        "validate": describe(schedule.validate) if validated else NONE,
        "strategy": {"(type)": strategy.name, **options},
    }
    return Fingerprint(outline_of(spec), details, settings)


def with_rows(
    ours: Fingerprint, stats: Sequence[DatasetStats], classes: Mapping[str, Sequence[str]]
) -> Fingerprint:
    rows = [f"{one.rows} rows with fingerprint {one.fingerprint:016x}" for one in stats]
    details: dict[str, Tree] = {VALIDATION: rows[-1]} if len(rows) > 1 else {}
    if listed := list(classes.values()):
        # They are in sorted order, unless they came from the model in `initial=`.
        text = str(listed)
        details["order of classes"] = f"{text[:200]}, {zlib.crc32(text.encode()):x}"
    outline = ours.outline | {"training data": rows[TRAINING]}
    return replace(ours, outline=outline, details=ours.details | details)


def after_resume(ours: Fingerprint, stored: Fingerprint) -> Fingerprint:
    """The fingerprint of a fit that goes on from the stored one."""
    earlier = {*stored.earlier_settings, summary(stored.settings)} - {summary(ours.settings)}
    return replace(ours, first_format=stored.first_format, earlier_settings=sorted(earlier))


def outline_of(spec: TrainingSpec) -> dict[str, Tree]:
    """Checkpoints of every format hold these very texts."""
    names = [name for name in spec.owners if name not in spec.later_names]
    shapes = {name: one.shape for name, one in spec.parameters.items()}
    shapes |= {name: one.value.shape for name, one in spec.buffers.items()}
    layers = (type(module).__name__ for _, module in spec.network.named_modules())
    arrays = (f"{name} {list(shapes[spec.owners[name]])}" for name in names)
    optimizers = (
        f"{name}: {_optimizer_of(spec, spec.owners[name])}"
        for name in names
        if spec.owners[name] in spec.optimizers
    )
    losses = (
        f"{name}: {type(loss).__name__}" if name else type(loss).__name__
        for name, loss in spec.objective.losses.items()
    )
    return {
        "network": f"{' '.join(layers)}; {', '.join(arrays)}",
        "loss": ", ".join(losses),
        "optimizer": ", ".join(optimizers),
        "list of metrics": str(spec.objective.metric_names),
        "dtype": spec.dtype.name,
        "seed": str(spec.seed),
    }


def of_arrays(arrays: Mapping[str, AnyArray]) -> dict[str, Tree]:
    return {name: of_array(array) for name, array in arrays.items()}


def _optimizer_of(spec: TrainingSpec, name: str) -> str:
    """State that is kept by rows has another shape, so a resume can't change that."""
    optimizer = spec.optimizers[name]
    is_by_rows = name in spec.tables and bool(optimizer.row_slots)
    return type(optimizer).__name__ + " by rows" * is_by_rows


def _ties(spec: TrainingSpec) -> list[tuple[str, str]]:
    return [(name, owner) for name, owner in spec.owners.items() if name != owner]
