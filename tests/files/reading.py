"""Reading a file as the commands do, with no fit. Only what Spark must read starts it."""

import contextlib
from dataclasses import asdict

from sparktrain.cli.job import JobConfig
from sparktrain.cli.session import LazySpark
from sparktrain.files.contract import conversion_for
from sparktrain.files.roles import choose_roles
from sparktrain.files.source import read
from sparktrain.runtime.frame import is_spark
from sparktrain.tabular.columns import Column, Rules


def written(tmp_path, text, encoding="utf-8", name="data.csv"):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@contextlib.contextmanager
def opened(path, names, **flags):
    """The last of `names` is the label."""
    own = {"data": str(path), "label": names[-1], "features": ",".join(names[:-1]) or None}
    job = JobConfig.of(**own | flags)
    with contextlib.ExitStack() as resources:
        yield read(LazySpark(job, resources).reader, job, names)


def roles(path, names, **flags):
    with opened(path, names, **flags) as source:
        return choose_roles(source, "UTC")


def rows(path, names, **flags):
    """As `train` hands them to the estimator."""
    with opened(path, names, **flags) as source:
        return as_tuples(choose_roles(source, "UTC").conversion.of_rows(source.rows))


def stored_columns(path, names, **flags):
    """What a model that was trained on this file knows of how to read its columns."""
    spellings = roles(path, names, **flags).conversion.spellings
    stored = [{"name": x, "role": y.kind, "spelling": asdict(y)} for x, y in spellings.items()]
    of_days = [[0, 20_000], [0, 6], [1, 366]]
    edges = {"date": {"edges": of_days}, "timestamp": {"edges": [*of_days, [0, 23]]}}
    return [Column.from_json(one | edges.get(one["role"], {}), Rules()) for one in stored]


def scored_rows(path, columns, time_zone="UTC", **flags):
    with opened(path, [column.name for column in columns], **flags) as source:
        return as_tuples(conversion_for(columns, source, time_zone).of_rows(source.rows))


def as_tuples(table):
    if is_spark(table):
        return list(map(tuple, table.collect()))
    return [tuple(row.values()) for row in table.to_pylist()]
