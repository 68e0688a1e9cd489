"""What `train` does."""

from __future__ import annotations

from typing import Any

from sparktrain.cli.columns.conversion import Conversion
from sparktrain.cli.columns.initial import as_for_model
from sparktrain.cli.columns.roles import Roles, choose_roles
from sparktrain.cli.columns.unlabelled import labelled_rows
from sparktrain.cli.job import JobConfig
from sparktrain.cli.progress import BriefProgress
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError
from sparktrain.files.on_spark import as_frame
from sparktrain.files.source import read
from sparktrain.ml import NeuralClassifier, NeuralRegressor
from sparktrain.model import Model, with_fitted
from sparktrain.report.callbacks import Callback
from sparktrain.report.tensorboard import TensorBoard
from sparktrain.runtime.spark.frames.summaries import is_spark


def train(
    spark: LazySpark, job: JobConfig, initial: Model | None, *, progress: bool
) -> dict[str, Any]:
    callbacks: list[Callback] = [BriefProgress()] if progress else []
    if job.tensorboard:
        callbacks.append(TensorBoard(job.tensorboard))
    if initial:
        source, roles, conversion = as_for_model(spark, job, initial)
    else:
        source = read(spark, job, [job.label, *job.features])
        roles = choose_roles(source, job)
        zone = spark.session.conf.get("spark.sql.session.timeZone") or "UTC"
        conversion = Conversion({name: name for name in roles.columns}, roles.spellings, zone)
    params = _params(roles, job) | {"callbacks": callbacks, "verbose": False, "initial": initial}
    if initial and not job.case_sensitive:
        del params["caseSensitive"]
    rows, _ = labelled_rows(source, conversion, [roles.label], job)

    kind = NeuralClassifier if roles.task == "classification" else NeuralRegressor
    fitted = kind(**params).fit(rows if is_spark(rows) else as_frame(spark, rows))
    model = with_fitted(
        fitted.model,
        fitted.model.fitted.with_table(fitted.model.fitted.table.with_spellings(roles.spellings)),
    )
    model.save(job.out, overwrite=job.overwrite)

    summary, classes = fitted.summary, model.classes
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
        "caseSensitive": job.case_sensitive,
    }
