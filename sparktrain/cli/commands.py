"""What the commands do. Each returns its result for --json, with the "text" to print otherwise."""

from __future__ import annotations

import glob
import math
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from sparktrain.cli.job import JobConfig
from sparktrain.cli.paths import holds
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.export.onnx.models import export_onnx
from sparktrain.files import sharing
from sparktrain.files.contract import read_for_scoring, read_for_training
from sparktrain.files.conversion import labelled_rows
from sparktrain.files.options import say
from sparktrain.files.output import LocalOutput, SparkOutput
from sparktrain.files.predictions import with_predictions
from sparktrain.files.roles import Roles, choose_roles, with_group, with_time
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
from sparktrain.storage.spark_defaults import resolve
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
    if group := job.group or (initial and initial.fitted.columns.group):
        if told := job.objective_flags:
            raise ConfigurationError(f"A ranker has its own loss, so leave out {told[0]}.")
        roles = with_group(source, roles, group)
    elif job.k:
        raise ConfigurationError("--k is for a ranker. Give --group, or leave it out.")
    roles = with_time(source, roles) if job.time else roles
    params = _params(roles, job) | {"callbacks": callbacks, "verbose": False, "initial": initial}
    rows, _ = labelled_rows(source, roles.conversion, [roles.label])

    rows = spark.place(rows, roles.conversion.time_zone)
    model = fit_table(rows, Options.of(**params), classifies=roles.task == "classification")
    inner = cast(FittedTable, model.fitted)
    model = with_fitted(
        model, inner.with_table(inner.table.with_spellings(roles.conversion.spellings))
    )
    model.save(job.out, overwrite=job.overwrite)

    summary, classes, written = Summary(model), model.classes, resolve(job.out).location
    task = f"{roles.task} into {len(classes)} classes" if classes else roles.task
    objective = inner.table.label.params
    task += f" by the {objective['loss']} loss" if objective.get("loss", "mse") != "mse" else ""
    return {
        "text": f"{summary}\nSaved the model of {roles.label!r} ({task}) to {written}",
        "task": roles.task,
        "label": roles.label,
        "classes": classes,
        "loss": objective.get("loss"),
        "quantiles": objective.get("quantiles"),
        "columns": summary.columns,
        "metric": summary.metric,
        "score": summary.score,
        "baseline": summary.baseline,
        "scores": summary.scores,
        "out": job.out,
    }


def _params(roles: Roles, job: JobConfig) -> dict[str, Any]:
    if roles.task != "classification" and (job.class_weight or job.thresholds):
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
        "offsetCol": roles.offset or None,
        "groupCol": roles.group or None,
        "timeCol": roles.time or None,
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
    width = max(18, *map(len, scores))
    text = "\n".join(f"{name:{width}} {value:.4f}" for name, value in scores.items())
    return {"text": text, "rows": count, **scores}


def importances(spark: LazySpark, job: JobConfig) -> Result:
    """List the columns by how much the loss rises when each is shuffled."""
    job.require("data")
    if not (model := load(job.model, trust=job.trust)).encoders:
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
    here = local_path(job.data)
    is_data_here = bool(here and (os.path.exists(here) or glob.glob(here)))
    data = f"file://{os.path.abspath(here)}" if here and is_data_here else job.data
    if holds(job.out, data) or holds(job.out, job.model):
        raise ConfigurationError(f"--out {job.out} holds this command's own input. Name another.")
    model = load(job.model, trust=job.trust)
    output = _open_output(spark, job, is_data_here=is_data_here)
    is_local = isinstance(output, LocalOutput)
    reader = replace(spark.reader, is_wanted=spark.reader.is_wanted or not is_local)
    source, conversion = read_for_scoring(reader, job, model, labelled=False)
    if is_local and is_spark(source.rows):
        output = _open_for_executors(spark, job)
    elif not (is_local or is_spark(source.rows)):
        source = replace(source, rows=reader.frame_of(source.rows))
    scored, count = with_predictions(source, conversion, model, explains=job.contributions)
    if isinstance(output, SparkOutput):
        output.write(scored, source.options.format, count)
    else:
        output.write(scored, source.options.format)
    text = f"Wrote {count:,} predictions to {resolve(job.out).location}"
    return {"text": text, "rows": count, "out": job.out}


def _open_output(
    spark: LazySpark, job: JobConfig, *, is_data_here: bool
) -> LocalOutput | SparkOutput:
    """On a cluster the driver writes to its own disk, unless the rows turn out to need Spark."""
    out = resolve(job.out)
    if local_path(out.location) is None:
        return SparkOutput(spark.session, job.out, overwrite=job.overwrite)
    out.require_lasting()
    if spark.reader.is_wanted:
        runtime = spark.reader.runtime
        is_servers = runtime.is_connect and not is_data_here
        if is_servers:
            say(f"The data is the Connect server's, so {job.out} is a path on that server too.")
        if is_servers or sharing.runs_here(runtime):
            return SparkOutput(spark.session, job.out, overwrite=job.overwrite)
    return LocalOutput(job.out, overwrite=job.overwrite)


def _open_for_executors(spark: LazySpark, job: JobConfig) -> SparkOutput:
    """Open a folder of this machine. Each executor would write to its own, and report success."""
    folder = Path(str(local_path(job.out))).absolute()
    if host := sharing.host_apart_from(spark.reader.runtime, folder):
        raise StorageError(
            f"--out {job.out} is on this machine's disk, which the executor on {host} does not "
            "see. Give a URI that executors reach, such as hdfs:///scored or s3a://bucket/scored."
        )
    return SparkOutput(spark.session, f"file://{folder}", overwrite=job.overwrite)


def export(spark: LazySpark, job: JobConfig) -> Result:
    """Write a model as an ONNX file, such as --out model.onnx. It needs no Spark."""
    job.require("out")
    model, method = load(job.model, trust=job.trust), job.method or None
    inputs, outputs = export_onnx(model.fitted, job.out, method, None, overwrite=job.overwrite)
    lines = [f"{name}: {about}" for name, about in inputs.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"]
    written = resolve(job.out).location
    text = "\n  ".join([f"Wrote {written}. It gives {', '.join(outputs)}, and takes:", *lines])
    return {"text": text, "inputs": inputs, "outputs": outputs, "out": job.out}


def doctor(spark: LazySpark, job: JobConfig) -> Result:
    """Check the cluster, and say which strategy will run."""
    from sparktrain.cli.doctor import examine  # which no other command needs

    outputs = {"out": job.out, "checkpoint": job.checkpoint}
    return examine(spark.session, **{name: path for name, path in outputs.items() if path})
