"""What the commands do. Each returns its result for --json, with the "text" to print otherwise."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from sparktrain.cli.job import JobConfig
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.export.onnx.models import export_onnx
from sparktrain.files.contract import read_for_scoring, read_for_training
from sparktrain.files.conversion import labelled_rows
from sparktrain.files.output import LocalOutput, SparkOutput
from sparktrain.files.predictions import with_predictions
from sparktrain.files.roles import Roles, choose_roles
from sparktrain.files.source import Rows, read
from sparktrain.ml.options import Options
from sparktrain.ml.summary import Summary
from sparktrain.ml.table_fit import fit_table
from sparktrain.model import Model, load, with_fitted
from sparktrain.report.callbacks import Callback
from sparktrain.report.progress import ConsoleProgress
from sparktrain.report.tensorboard import TensorBoard
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import local_path
from sparktrain.tabular.fitted import FittedTable

Result = dict[str, Any]
_MOST_LISTED = 20
_SECONDS_BETWEEN_LINES = 2.0
_SHOWN = "epoch", "step", "loss", "val_loss", "rows_per_second"


def train(spark: LazySpark, job: JobConfig) -> Result:
    """Learn one column of a table from the others."""
    job.require("data", "initial" if job.initial else "label", "out")
    initial, folder = load(job.initial) if job.initial else None, Folder(job.out)
    if not (job.overwrite or folder.is_free()):
        raise StorageError(f"{job.out} is not empty. Give --overwrite, or another --out.")
    folder.check_writable()
    callbacks: list[Callback] = [] if job.json else [_BriefProgress()]
    callbacks += [TensorBoard(job.tensorboard)] if job.tensorboard else []
    if initial:
        source, roles = read_for_training(spark.reader, job, initial)
    else:
        source = read(spark.reader, job, [job.label, *job.features])
        zone = frame_of(spark.session.range(0) if spark.reader.is_wanted else source.rows).time_zone
        roles = choose_roles(source, zone)
    params = _params(roles, job) | {"callbacks": callbacks, "verbose": False, "initial": initial}
    rows, _ = labelled_rows(source, roles.conversion, [roles.label])

    rows = spark.place(rows, roles.conversion.time_zone)
    model = fit_table(rows, Options.of(**params), classifies=roles.task == "classification")
    inner = cast(FittedTable, model.fitted)
    model = with_fitted(
        model, inner.with_table(inner.table.with_spellings(roles.conversion.spellings))
    )
    model.save(job.out, overwrite=job.overwrite)

    summary, classes = Summary(model), model.classes
    task = f"{roles.task} into {len(classes)} classes" if classes else roles.task
    return {
        "text": f"{summary}\nSaved the model of {roles.label!r} ({task}) to {job.out}",
        "task": roles.task,
        "label": roles.label,
        "classes": classes,
        "columns": summary.columns,
        "metric": summary.metric,
        "score": summary.score,
        "baseline": summary.baseline,
        "scores": summary.scores,
        "out": job.out,
    }


def _params(roles: Roles, job: JobConfig) -> dict[str, Any]:
    if roles.task == "regression" and (job.class_weight or job.thresholds):
        raise ConfigurationError(
            f"--class-weight and --thresholds are for classes, but {roles.label!r} is taken for an "
            "amount. Leave them out, or give --task classification."
        )
    return job.params() | {
        "featuresCols": roles.features,
        "categoricalCols": roles.categorical,
        "textCols": roles.text,
        "labelCol": roles.label,
        "weightCol": roles.weight or None,
    }


class _BriefProgress(ConsoleProgress):
    """Shows the losses now and then, so that the summary after them stays on the screen."""

    _shown_at, _has_validated = -math.inf, False

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._has_validated |= "val_loss" in entry
        is_due = time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES
        if is_due and ("val_loss" in entry or not self._has_validated):
            self._shown_at = time.monotonic()
            super().on_epoch({name: entry[name] for name in _SHOWN if name in entry})

    def on_end(self, model: Any) -> None:
        super().on_end(None)  # the summary has the curves, the scores and the timeline


def evaluate(spark: LazySpark, job: JobConfig) -> Result:
    """Score a model on rows that have labels."""
    job.require("data")
    rows, count = _read_labelled(spark, job, model := load(job.model, trust=job.trust))
    scores = model.evaluate(rows, weight=None)
    text = "\n".join(f"{name:18} {value:.4f}" for name, value in scores.items())
    return {"text": text, "rows": count, **scores}


def importances(spark: LazySpark, job: JobConfig) -> Result:
    """List the columns by how much the loss rises when each is shuffled."""
    job.require("data")
    if not (model := load(job.model, trust=job.trust)).fitted.table:
        raise ConfigurationError("importances needs a model of a table, such as `train` makes.")
    rows, count = _read_labelled(spark, job, model)
    rises = model.importances(rows, weight=None)
    width = max(map(len, rises))
    text = "\n".join(f"{name:{width}} {rise:8.4f}" for name, rise in rises.items())
    return {"text": text, "rows": count, "importances": rises}


def _read_labelled(spark: LazySpark, job: JobConfig, model: Model) -> tuple[Rows, int]:
    source, conversion = read_for_scoring(spark.reader, job, model, labelled=True)
    labels = list(model.fitted.columns.label_columns.values())
    rows, count = labelled_rows(source, conversion, labels)
    return spark.place(rows, conversion.time_zone), count


def predict(spark: LazySpark, job: JobConfig) -> Result:
    """Write a table's rows with their predictions."""
    job.require("data", "out")
    if any(_resolve(x).is_relative_to(_resolve(job.out)) for x in (job.data, job.model)):
        raise ConfigurationError(f"--out {job.out} holds this command's own input. Name another.")
    model = load(job.model, trust=job.trust)
    is_local = not spark.reader.is_wanted and local_path(job.out) is not None
    output: LocalOutput | SparkOutput
    if is_local:
        output = LocalOutput(job.out, overwrite=job.overwrite)
    else:
        output = SparkOutput(spark.session, job.out, overwrite=job.overwrite)
    reader = replace(spark.reader, is_wanted=not is_local)
    source, conversion = read_for_scoring(reader, job, model, labelled=False)
    if is_local and is_spark(source.rows):
        output = SparkOutput(spark.session, job.out, overwrite=job.overwrite)
    elif not (is_local or is_spark(source.rows)):
        source = replace(source, rows=reader.frame_of(source.rows))
    scored, count = with_predictions(source, conversion, model)
    output.write(scored, source.options.format)
    return {"text": f"Wrote {count:,} predictions to {job.out}", "rows": count, "out": job.out}


def _resolve(location: str) -> Path:
    local = local_path(location)
    return Path(location) if local is None else Path(local).resolve()


def export(spark: LazySpark, job: JobConfig) -> Result:
    """Write a model as an ONNX file, such as --out model.onnx. It needs no Spark."""
    job.require("out")
    model, method = load(job.model, trust=job.trust), job.method or None
    inputs, outputs = export_onnx(model.fitted, job.out, method, None, overwrite=job.overwrite)
    lines = [f"{name}: {about}" for name, about in inputs.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"]
    text = "\n  ".join([f"Wrote {job.out}. It gives {', '.join(outputs)}, and takes:", *lines])
    return {"text": text, "inputs": inputs, "outputs": outputs, "out": job.out}


def doctor(spark: LazySpark, job: JobConfig) -> Result:
    """Check the cluster, and say which strategy will run."""
    from sparktrain.cli.doctor import examine  # and with it pyspark, which is slow to import

    return examine(spark.session)
