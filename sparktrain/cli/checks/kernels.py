"""Whether executors can load the compiled kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparktrain.cli.checks.findings import Findings
from sparktrain.kernels import library
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.passes import run_job


def check_kernels(findings: Findings, cluster: Cluster, tasks: int) -> None:
    if not cluster.uses_kernels:
        findings.facts["kernels"] = "numpy, since spark.sparktrain.kernels is false"
        return
    if any(library.compiled_files()):
        with shipping.task(cluster, _paths) as task:
            seeds = cluster.spark.range(tasks, numPartitions=tasks)
            paths = seeds.mapInArrow(task, "instruction_set string, obstacle string")
            rows = run_job(cluster, "checking the kernels", paths.collect)
        obstacle = next((row.obstacle for row in rows if row.obstacle), None)
    else:
        rows, obstacle = [], library.NOT_BUILT
    if obstacle:
        findings.facts["kernels"] = "numpy"
        findings.notes.append(library.fallback_notice(obstacle))
    else:
        instruction_sets = sorted({row.instruction_set for row in rows})
        findings.facts["kernels"] = f"compiled ({', '.join(instruction_sets)})"


def _paths(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    loaded = library.active()
    for _ in batches:
        columns = [[loaded.instruction_set if loaded else ""], [library.obstacle() or ""]]
        yield pa.record_batch(columns, ["instruction_set", "obstacle"])
