"""What the commands do that take a saved model. Small local files need no Spark for it."""

from __future__ import annotations

from typing import Any

from sparktrain.cli.columns.contract import conversion_for, specs_of
from sparktrain.cli.columns.conversion import Conversion
from sparktrain.cli.columns.unlabelled import labelled_rows
from sparktrain.cli.job import JobConfig
from sparktrain.cli.output import LocalOutput, Output
from sparktrain.cli.predicting import Predicting, with_outputs
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.export.onnx.models import export_onnx
from sparktrain.files.on_spark import as_frame
from sparktrain.files.source import Rows, Source, read
from sparktrain.model import Model
from sparktrain.runtime.spark.frames.summaries import is_spark
from sparktrain.storage.locations import local_path

_MOST_LISTED = 20


def evaluate(spark: LazySpark, job: JobConfig, model: Model) -> dict[str, Any]:
    rows, count = _labelled(spark, job, model)
    scores = model.evaluate(rows, weight=None)
    text = "\n".join(f"{name:18} {value:.4f}" for name, value in scores.items())
    return {"text": text, "rows": count, **scores}


def importances(spark: LazySpark, job: JobConfig, model: Model) -> dict[str, Any]:
    if not model.fitted.table:
        raise ConfigurationError("importances needs a model of a table, such as `train` makes.")
    rows, count = _labelled(spark, job, model)
    rises = model.importances(rows, weight=None)
    width = max(map(len, rises))
    text = "\n".join(f"{name:{width}} {rise:8.4f}" for name, rise in rises.items())
    return {"text": text, "rows": count, "importances": rises}


def predict(spark: LazySpark, job: JobConfig, model: Model) -> dict[str, Any]:
    is_local = _needs_no_spark(spark, model) and local_path(job.out) is not None
    output = LocalOutput(job) if is_local else Output(spark.session, job)
    source, conversion = _read(spark, job, model, labelled=False)
    if isinstance(output, LocalOutput) and is_spark(source.rows):
        output = Output(spark.session, job)
    if isinstance(output, Output):
        source = source.on(spark)
    if model.fitted.table:
        predicting = Predicting(conversion, model.fitted.predictor, model.fitted.table)
        _refuse_taken(predicting.schema.names, source)
        scored, count = predicting.added_to(source.rows)
    else:
        _refuse_taken(["prediction"], source)
        scored, count = with_outputs(source.rows, conversion, model), source.rows.count()
    output.write(scored, source.options.format)
    return {"text": f"Wrote {count:,} predictions to {job.out}", "rows": count, "out": job.out}


def export(job: JobConfig, model: Model, method: str | None) -> dict[str, Any]:
    inputs, outputs = export_onnx(model.fitted, job.out, method, None, overwrite=job.overwrite)
    lines = [f"{name}: {about}" for name, about in inputs.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"]
    text = "\n  ".join([f"Wrote {job.out}. It gives {', '.join(outputs)}, and takes:", *lines])
    return {"text": text, "inputs": inputs, "outputs": outputs, "out": job.out}


def _needs_no_spark(spark: LazySpark, model: Model) -> bool:
    """A cluster's manager counts a job that never starts its session as failed."""
    return bool(model.fitted.table) and not spark.is_elsewhere


def _read(
    spark: LazySpark, job: JobConfig, model: Model, *, labelled: bool
) -> tuple[Source, Conversion]:
    specs, table = specs_of(model, labelled=labelled), model.fitted.table
    width = int(table.features[0].to_json().get("width", 0)) if table else 0
    source = read(spark, job, [spec["name"] for spec in specs], width)
    return source, conversion_for(specs, source, table.time_zone if table else "UTC")


def _labelled(spark: LazySpark, job: JobConfig, model: Model) -> tuple[Rows, int]:
    source, conversion = _read(spark, job, model, labelled=True)
    labels = list(model.fitted.columns.label_columns.values())
    rows, count = labelled_rows(source, conversion, labels, job)
    return rows if is_spark(rows) or _needs_no_spark(spark, model) else as_frame(spark, rows), count


def _refuse_taken(added: list[str], source: Source) -> None:
    for name in set(map(str.lower, added)).intersection(map(str.lower, source.kinds)):
        raise DataError(f"{source.options.data} already has a column {name!r}. Rename it.")
