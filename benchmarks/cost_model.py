"""docs/scaling.md's cost model beside shaped links: `python -m benchmarks.cost_model`, as root.

Its constants come from single processes, tiny messages and unshaped links, never from the runs
that it is checked against. Last, it prints its forecast from the same constants.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import sparktrain as st
from benchmarks import fashion, harness, shaped_links
from benchmarks.harness import REFERENCE_WIDTHS, alternate, print_table
from benchmarks.namespaces import Host, network
from benchmarks.rounds import Clock
from benchmarks.shaped_links import LINK_BYTES_PER_SECOND, shaped_ranks
from sparktrain import nn, optim, triggers
from tests.cluster.standalone import Standalone

RANKS, BATCH, LOCAL_STEPS = (2, 4, 8), 256, 32
NETWORKS = {"reference": REFERENCE_WIDTHS, "784-1024-1024-10": (784, 1024, 1024, 10)}
STATE = 3  # Adam's two slots travel with the weights


@dataclass(frozen=True)
class Network:
    """In seconds, on one core."""

    nbytes: int
    row: float  # forward and backward
    step: float  # what they cost with no rows
    update: float  # the optimizer, on all of the weights


@dataclass(frozen=True)
class Cluster:
    bandwidth: float  # bytes a second, each way
    latency: float  # of one exchange
    cores: float = math.inf
    job: float = 0.0
    task: float = 0.0  # what each task adds to a job
    byte: float = 0.0  # Spark's cost of a byte down to a task and one back


def ring_step(net: Network, cluster: Cluster, workers: int, batch: int) -> float:
    crowding = max(1, workers / cluster.cores)
    exchanges = math.ceil(math.log2(workers))
    exchanges += 2 * (workers - 1 if net.nbytes >= workers * 2**18 else exchanges)
    own = net.step + (net.row * batch + net.update) / workers + exchanges * cluster.latency
    return crowding * own + 2 * (workers - 1) / workers * net.nbytes / cluster.bandwidth


def dist_belief_round(
    net: Network, cluster: Cluster, workers: int, batch: int, steps: int
) -> float:
    crowding, state = max(1, workers / cluster.cores), STATE * net.nbytes
    own = steps * (net.step + net.row * batch / workers + net.update)
    moving = state * max(workers * cluster.byte, (workers + 1) / cluster.bandwidth)
    return crowding * own + cluster.job + workers * cluster.task + moving


def measure_network(widths: tuple[int, ...], runs: int) -> Network:
    with shaped_ranks(1) as alone:
        sizes = {str(rows): rows for rows in (32, 128)}
        train = partial(alone.run, shaped_links.train, widths=widths, steps=60, scored_rows=1)
        few, many = alternate(
            {name: partial(train, batch_size=rows) for name, rows in sizes.items()}, runs
        ).values()
    row = (many["compute"] - few["compute"]) / (128 - 32)
    nbytes = 4 * sum(one.size for one in harness.mlp(widths).named_parameters().values())
    return Network(nbytes, row, max(few["compute"] - 32 * row, 0), many["step"] - many["compute"])


def check_ring(nets: dict[str, Network], runs: int) -> tuple[Cluster, list[list[object]]]:
    with shaped_ranks(2) as ranks:
        tiny = partial(ranks.run, shaped_links.all_reduce, nbytes=64, calls=100)
        latency = alternate({"latency": tiny}, runs)["latency"]["seconds"]
    cluster, rows = Cluster(LINK_BYTES_PER_SECOND, latency, len(os.sched_getaffinity(0))), []
    for workers in RANKS:
        with shaped_ranks(workers) as ranks:
            step = {"batch_size": BATCH, "steps": 18, "scored_rows": 1, "overlap": False}
            train = partial(ranks.run, shaped_links.train, **step)
            fits = {name: partial(train, widths=NETWORKS[name]) for name in nets}
            for name, one in alternate(fits, runs).items():
                modelled = ring_step(nets[name], cluster, workers, BATCH)
                rows.append(compared(f"ring step, {name}", workers, one["step"], modelled))
    return cluster, rows


def check_dist_belief(net: Network, cluster: Cluster) -> tuple[Cluster, list[list[object]]]:
    with network(3) as hosts:
        words = [f"{host.namespace}={host.address}" for host in hosts]
        command = hosts[0].command(sys.executable, "-m", __spec__.name, "--drive", *words)
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
    constants, rounds = json.loads(output.splitlines()[-1])
    cluster, rows = replace(cluster, **constants), []
    for workers, seconds in zip(RANKS, rounds, strict=True):
        modelled = dist_belief_round(net, cluster, workers, BATCH, LOCAL_STEPS)
        rows.append(compared("DistBelief round, reference", workers, seconds, modelled))
    return cluster, rows


def drive(hosts: list[Host]) -> None:
    """In the driver's namespace: time bare jobs, then shape the links and time real rounds."""
    os.environ["SPARK_LOCAL_IP"] = hosts[0].address
    settings = {"spark.log.level": "OFF", "spark.executor.memory": "1g"}
    settings |= {f"spark.{one}.extraJavaOptions": "" for one in ("driver", "executor")}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        standalone = Standalone(stack, folder, hosts, slots=max(RANKS) // 2)
        spark = stack.enter_context(standalone.session(settings))
        x, y = (part[: BATCH * LOCAL_STEPS] for part in fashion.load("train"))
        frame = stack.enter_context(harness.cached(spark, x, y))

        def real_round(workers: int, rounds: int = 12) -> float:
            strategy = st.DistBelief(workers=workers, local_steps=LOCAL_STEPS)
            trainer = st.Trainer(
                harness.mlp(), loss=nn.CrossEntropyLoss(), optimizer=optim.Adam(), strategy=strategy
            )
            until, clock = triggers.MaxSteps(rounds * LOCAL_STEPS), Clock()
            trainer.fit(frame, until=until, batch_size=BATCH, callbacks=[clock], verbose=False)
            return clock.median_gap()

        real_round(max(RANKS))  # warms the JVMs and the Python workers
        floats = STATE * sum(one.size for one in harness.mlp().named_parameters().values())
        few, many, loaded = (bare_job(spark, *one) for one in ((2, 1), (8, 1), (8, floats)))
        task, byte = (many - few) / 6, (loaded - many) / (8 * 4 * floats)
        for host in hosts:
            host.shape(8 * LINK_BYTES_PER_SECOND)
            host.shape_inbound(8 * LINK_BYTES_PER_SECOND)
        constants = {"job": few - 2 * task, "task": task, "byte": byte}
        print(json.dumps([constants, list(map(real_round, RANKS))]))


def bare_job(spark, tasks: int, floats: int) -> float:
    context, seconds = spark.sparkContext, []
    state = [np.random.default_rng(0).random(floats, np.float32)]
    total = context.accumulator([np.zeros(floats, np.float32)], st.WeightAccumulator())
    rdd = context.parallelize(range(tasks), tasks)
    for _ in range(11):
        began, shared = time.perf_counter(), context.broadcast(state)
        rdd.foreach(lambda _, shared=shared: total.add(shared.value))
        shared.destroy()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def compared(what: str, workers: int, measured: float, modelled: float) -> list[object]:
    times = f"{measured * 1e3:.1f}", f"{modelled * 1e3:.1f}"
    return [what, workers, *times, f"{modelled / measured - 1:+.0%}"]


def forecast(nets: dict[str, Network], cluster: Cluster) -> None:
    """A core and a link of 10 Gbit/s for each worker, and 50 microseconds more for the wire."""
    cluster = replace(cluster, bandwidth=10e9 / 8, latency=cluster.latency + 50e-6, cores=math.inf)
    counts, rows = (2, 8, 32, 64, 128, 256), []
    for name, net in nets.items():
        for each in (128, 1024):
            alone = net.step + net.row * each + net.update
            ring = [ring_step(net, cluster, n, n * each) for n in counts]
            rounds = [dist_belief_round(net, cluster, n, n * each, 64) / 64 for n in counts]
            for strategy, steps in (("ring", ring), ("DistBelief", rounds)):
                gains = (f"{n * alone / step:.1f}" for n, step in zip(counts, steps, strict=True))
                rows.append([name, each, strategy, *gains])
    print_table(["forecast: times one worker's speed", "rows a worker", "", *counts], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--drive", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        return drive([Host(*word.split("=")) for word in arguments.drive])
    nets = {name: measure_network(widths, arguments.runs) for name, widths in NETWORKS.items()}
    cluster, steps = check_ring(nets, arguments.runs)
    cluster, rounds = check_dist_belief(nets["reference"], cluster)
    print(*nets.items(), cluster, sep="\n")
    print_table(["", "workers", "measured, ms", "model, ms", "error"], steps + rounds)
    forecast(nets, cluster)


if __name__ == "__main__":
    main()
