"""The columns of `train --initial`: the model has settled their roles, and how they are read."""

from __future__ import annotations

from sparktrain.cli.columns.contract import conversion_for
from sparktrain.cli.columns.conversion import Conversion
from sparktrain.cli.columns.roles import Roles
from sparktrain.cli.job import JobConfig
from sparktrain.cli.notices import say, some_columns
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError
from sparktrain.files.source import Source, read
from sparktrain.model import Model
from sparktrain.tabular.columns import IgnoredColumn
from sparktrain.tabular.columns.base import Json as Spec
from sparktrain.tabular.encoding import TableEncoding


def as_for_model(
    spark: LazySpark, job: JobConfig, model: Model
) -> tuple[Source, Roles, Conversion]:
    if not (table := model.fitted.table):
        raise ConfigurationError("--initial needs a model of a table, such as `train` makes.")
    label = table.label.to_json() | {"name": job.label or table.label.name}
    weight = job.weight or model.fitted.columns.weight or ""
    specs = [*(x.to_json() for x in table.used), label]
    if weight and weight not in table.columns:
        specs.append({"name": weight, "role": "number"})
    source = read(
        spark, job, [x["name"] for x in specs], int(table.features[0].to_json().get("width", 0))
    )
    task = "regression" if table.classes is None else "classification"
    if job.task not in ("", task):
        raise ConfigurationError(f"--task is {job.task}, but the initial model is for {task}.")
    _check_flags(source, job, table)
    retried = _retried(source, job, table)
    conversion = conversion_for([*retried, *specs], source, table.time_zone)
    _name_new_columns(source, job, table, conversion)
    features = [*table.columns, *(one["name"] for one in retried)]
    roles = Roles(label["name"], weight, task, features, [], [], conversion.spellings)
    return source, roles, conversion


def _retried(source: Source, job: JobConfig, table: TableEncoding) -> list[Spec]:
    """The columns that the model ignores and the file has. They may say something by now."""
    left_out = set(map(source.find, job.ignore))
    chosen = set(map(source.find, job.features)) or source.kinds.keys()
    kinds = {name.lower(): source.kinds[name] for name in chosen - left_out}
    return [
        one
        for one in (x.to_json() for x in table.of_role(IgnoredColumn))
        if (kind := kinds.get(one["name"].lower()))
        if "spelling" in one or kind == one.get("type")
    ]


def _check_flags(source: Source, job: JobConfig, table: TableEncoding) -> None:
    """A job file that made the initial model may be used again as it is."""
    roles = {source.find(one.name): one.role for one in table.used}
    ignored = {one["name"].lower() for one in (x.to_json() for x in table.of_role(IgnoredColumn))}
    allowed = {
        "features": set(roles.values()),
        "ignore": {None},
        "categorical": {"category", "tags"},
        "numeric": {"number"},
        "text": {"text"},
    }
    for flag, fitting in allowed.items():
        for name in map(source.find, getattr(job, flag)):
            is_label = name == source.find(job.label or table.label.name)
            if roles.get(name) not in fitting and not (is_label or name.lower() in ignored):
                taken = f"takes it for a {roles[name]}" if name in roles else "does not have it"
                raise ConfigurationError(
                    f"--{flag} lists {name!r}, but the initial model {taken}. Leave it out of "
                    f"--{flag}, or train without --initial."
                )


def _name_new_columns(
    source: Source, job: JobConfig, table: TableEncoding, conversion: Conversion
) -> None:
    known = {
        *conversion.columns,
        *map(source.find, job.ignore),
        *(x.name for x in table.features),
    }
    if not job.features and (new := [name for name in source.kinds if name not in known]):
        say(f"The initial model lacks {some_columns(new)}, so nothing is learned from that.")
