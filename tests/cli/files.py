"""Reading a file as the commands do, with no fit. Only what Spark must read starts it."""

import contextlib
from dataclasses import asdict

from sparktrain.cli.columns.contract import conversion_for
from sparktrain.cli.columns.conversion import Conversion
from sparktrain.cli.columns.roles import choose_roles
from sparktrain.cli.job import JobConfig
from sparktrain.cli.session import LazySpark
from sparktrain.files.source import read
from sparktrain.runtime.spark.frames.summaries import is_spark


def written(tmp_path, text, encoding="utf-8", name="data.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@contextlib.contextmanager
def opened(path, names, **flags):
    """The source and the job. The last of `names` is the label."""
    own = {"data": str(path), "label": names[-1], "features": ",".join(names[:-1]) or None}
    job = JobConfig.of(None, **own | flags)
    with contextlib.ExitStack() as resources:
        yield read(LazySpark("", {}, resources, log=False), job, names), job


def roles(path, names, **flags):
    with opened(path, names, **flags) as (source, job):
        return choose_roles(source, job)


def rows(path, names, **flags):
    """As `train` hands them to the estimator."""
    with opened(path, names, **flags) as (source, job):
        chosen = choose_roles(source, job)
        sources = dict(zip(names, chosen.columns, strict=True))
        spellings = {x: chosen.spellings[y] for x, y in sources.items() if y in chosen.spellings}
        return as_tuples(Conversion(sources, spellings, "UTC").of_rows(source.rows))


def stored_specs(path, names, **flags):
    """What a model that was trained on this file knows of how to read its columns."""
    spellings = roles(path, names, **flags).spellings
    return [
        {"name": x, "role": one.kind, "spelling": asdict(one), "edges": [[0, 20_000], [0, 23]]}
        for x, one in spellings.items()
    ]


def scored_rows(path, specs, time_zone="UTC", **flags):
    with opened(path, [spec["name"] for spec in specs], **flags) as (source, _):
        return as_tuples(conversion_for(specs, source, time_zone).of_rows(source.rows))


def as_tuples(table):
    if is_spark(table):
        return list(map(tuple, table.collect()))
    return [tuple(row.values()) for row in table.to_pylist()]
