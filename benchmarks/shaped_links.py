"""Ranks on 1 Gbit/s links: `python -m benchmarks.shaped_links`, as root.

Each rank is a process in a network namespace of its own. It measures the share of a link that an
all-reduce fills, what bfloat16 gains and costs in a fit, and how much time overlap hides.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from functools import cache as cached
from functools import partial

import numpy as np

from benchmarks import fashion
from benchmarks.collectives import MIB, judged
from benchmarks.harness import REFERENCE_WIDTHS, alternate, mlp, print_table
from benchmarks.namespaces import network
from sparktrain import nn, optim
from sparktrain.collective.rendezvous.join import LinkSettings, join
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.inference.predictor import Predictor
from sparktrain.kernels import library
from sparktrain.strategies.build import build_cache
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions

LINK_BYTES_PER_SECOND = 1e9 / 8
DEEP_WIDTHS = (784, *[1024] * 6, 10)
data = cached(fashion.load)


class Ranks:
    """A process on each host, which runs this module's functions on request."""

    def __init__(self, hosts, stack):
        self.hosts = hosts
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        secret, self._processes = Credentials.create().secret.hex(), []
        for rank, host in enumerate(hosts):
            command = host.command(sys.executable, "-m", __spec__.name, "--serve")
            process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(process.kill)
            self._processes.append(process)
            say([rank, len(hosts), host.address, secret], process.stdin)
        self._ask(self._answers())

    def run(self, work, **arguments):
        """The largest of each figure over the ranks, and the least that an interface sent."""
        before = [host.bytes_sent() for host in self.hosts]
        answers = self._ask([work.__name__, arguments])
        sent = min(host.bytes_sent() - was for host, was in zip(self.hosts, before, strict=True))
        return {key: max(one[key] for one in answers) for key in answers[0]} | {"sent": sent}

    def _ask(self, request):
        for process in self._processes:
            say(request, process.stdin)
        return self._answers()

    def _answers(self):
        return [json.loads(process.stdout.readline()) for process in self._processes]


@contextlib.contextmanager
def shaped_ranks(count):
    with network(count, 8 * LINK_BYTES_PER_SECOND) as hosts, contextlib.ExitStack() as stack:
        yield Ranks(hosts, stack)


def say(message, file=sys.stdout):
    print(json.dumps(message), file=file, flush=True)


def serve():
    def swap_infos(info):
        say(info)
        return json.loads(input())

    rank, size, address, secret = json.loads(input())
    credentials = Credentials(bytes.fromhex(secret))
    if size == 1:  # it meets nobody, but the caller expects its info
        swap_infos({})
    library.require(True)
    with join(rank, size, address, credentials, LinkSettings(timeout=60), swap_infos) as group:
        say("joined")
        for name, arguments in map(json.loads, sys.stdin):
            say(globals()[name](group, **arguments))


def all_reduce(group, nbytes, calls):
    x = np.ones(nbytes // 4, np.float32)
    group.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        group.all_reduce(x)
    seconds = (time.perf_counter() - began) / calls
    if not x.min() == x.max() == group.size**calls:
        raise SystemExit("The sum is wrong.")
    return {"seconds": seconds}


def train(group, widths, batch_size, steps, lr=1e-3, seed=0, scored_rows=None, **comm):
    """The trainer's own step on Fashion-MNIST, with Adam, timed in its parts."""
    spec = TrainingSpec(
        network=mlp(widths), loss=nn.CrossEntropyLoss(), optimizer=optim.Adam(lr), seed=seed
    )
    (x, y), rng = data("train"), np.random.default_rng(seed)
    epochs = -(-steps * batch_size // len(x))
    order = np.concatenate([rng.permutation(len(x)) for _ in range(epochs)])
    with contextlib.closing(build_cache(spec, CommConfig(**comm), group, Resources())) as cache:
        cache.load(spec.first_snapshot().state.fill)
        parts, backward = [], timed_backward(cache.replicas._replicas[0]._network)
        group.barrier()
        began = time.perf_counter()
        for step in range(steps):
            rows = order[step * batch_size : (step + 1) * batch_size][group.rank :: group.size]
            started = time.perf_counter()
            options = StepOptions(step, group.rank, 1 / batch_size)
            local = cache.compute([[Batch(x[rows], y[rows])]], options)
            sums = cache.reduce(local)
            parts.append([backward[1] - backward[0], time.perf_counter() - backward[1]])
            cache.apply(local, sums, Rates((lr,), None))
            parts[-1] += backward[1] - started, time.perf_counter() - started
        seconds = time.perf_counter() - began
        x, y = (column[:scored_rows] for column in data("test"))
        predictor = Predictor(spec.network, cache.parameters.views, spec.dtype)
        accuracy = np.mean(predictor(x).argmax(axis=1) == y)
    medians = np.median(parts[steps // 3 :], axis=0).tolist()
    timed = dict(zip(("backward", "reduce", "compute", "step"), medians, strict=True))
    return {"seconds": seconds, "accuracy": float(accuracy), **timed}


def timed_backward(network):
    """A list that holds when the last backward pass began and ended."""
    moments, backward = [], network.backward

    def timed(gradient):
        began = time.perf_counter()
        backward(gradient)
        moments[:] = began, time.perf_counter()

    network.backward = timed
    return moments


def bandwidth(runs):
    nbytes, calls = 16 * MIB, 4
    with shaped_ranks(4) as ranks:
        measure = partial(ranks.run, all_reduce, nbytes=nbytes, calls=calls)
        figures = alternate({"ring": measure}, runs)["ring"]
    payload = nbytes * 2 * 3 / 4
    share = payload / figures["seconds"] / LINK_BYTES_PER_SECOND
    header = "4 ranks, 16 MiB", "ms", "share of the link", "interface's bytes over the payload"
    counted = f"{figures['sent'] / calls / payload:.3f}"
    print_table(
        header, [("all-reduce", f"{figures['seconds'] * 1e3:.1f}", judged(share, 0.9), counted)]
    )


def compression(runs):
    compare_compression(runs, "the reference network", REFERENCE_WIDTHS, 256, 1000)
    # Here the link takes four fifths of a float32 step.
    compare_compression(runs, "784-1024-1024-10", (784, 1024, 1024, 10), 16, 250, 1e-4, target=1.7)


def compare_compression(runs, title, widths, batch_size, steps, lr=1e-3, target=0):
    fit = {"widths": widths, "batch_size": batch_size, "steps": steps, "lr": lr}
    fits = {"float32": [], "bfloat16": []}
    with shaped_ranks(2) as ranks:
        for seed in range(runs):
            for name, scheme in (("float32", None), ("bfloat16", "bfloat16")):
                fits[name].append(ranks.run(train, compression=scheme, seed=seed, **fit))
                print(f"seed {seed}, {name}: {fits[name][-1]}", file=sys.stderr, flush=True)

    def middle(name, key, average=statistics.median):
        return average(one[key] for one in fits[name])

    rows = [
        [
            name,
            f"{middle(name, 'seconds'):.2f}",
            f"{middle(name, 'sent') / MIB:.0f}",
            f"{middle(name, 'accuracy', statistics.mean):.4f}",
            judged(
                middle("float32", "seconds") / middle(name, "seconds"), target * (name != "float32")
            ),
        ]
        for name in fits
    ]
    header = (
        f"{title}, batch {batch_size}",
        "s",
        "MiB sent",
        "mean accuracy (within 0.005)",
        "speed",
    )
    print_table(header, rows)


def overlap(runs):
    step = {"widths": DEEP_WIDTHS, "batch_size": 1024, "steps": 9, "scored_rows": 100}
    with shaped_ranks(2) as ranks:
        ways = {"off": False, "default": None}
        figures = alternate(
            {name: partial(ranks.run, train, overlap=way, **step) for name, way in ways.items()},
            runs,
        )
    off, rows = figures["off"], []
    for name, one in figures.items():
        saved = off["backward"] + off["reduce"] - one["backward"] - one["reduce"]
        hidden = judged(saved / min(off["backward"], off["reduce"]), 0.5 * (name != "off"))
        rows.append([name, f"{one['backward'] * 1e3:.1f}", f"{one['reduce'] * 1e3:.1f}", hidden])
    header = "overlap", "backward, ms", "reduce-scatter after it, ms", "share of the shorter hidden"
    print_table(header, rows)


def main():
    parts = ["bandwidth", "compression", "overlap"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve()
    measure = bandwidth, compression, overlap
    for part in arguments.only:
        measure[parts.index(part)](arguments.runs)


if __name__ == "__main__":
    main()
