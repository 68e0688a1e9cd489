"""All-reduce of float32 on two ranks, beside gloo and Open MPI: `python -m benchmarks.collectives`.

All libraries run in the same two processes and take turns. `--algorithms` instead compares
sparktrain's algorithms with each other, which is where the rule behind "auto" comes from.
`--all-to-all` times that operation instead, with sizes that all ranks know, as in a training step.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import print_table
from sparktrain.collective import AllReduceOptions, engine
from sparktrain.collective.algorithms import ALGORITHMS
from sparktrain.collective.rendezvous.join import LinkSettings, join
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.kernels import library

KIB, MIB = 2**10, 2**20
SIZES = (4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 128 * MIB)
# Open MPI's launcher listens on the machine's real interfaces, unless there are none.
ONLY_LOOPBACK = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
OURS, BORN_SHARED = "sparktrain", "on group.zeros"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--algorithms", type=int, metavar="RANKS")
    parser.add_argument("--all-to-all", action="store_true")
    parser.add_argument("--transport", choices=("tcp", "sm"))
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        return be_a_rank(arguments)
    for transport in [arguments.transport] if arguments.transport else ["tcp", "sm"]:
        launch(transport, arguments.algorithms or 2)


def launch(transport: str, ranks: int) -> None:
    mpirun = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks), "--bind-to", "none"]
    mpirun += ["--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", f"self,{transport}"]
    mpirun += ["--mca", "btl_tcp_if_include", "lo"]
    # mpirun counts cores rather than hardware threads, and would make Open MPI yield as it waits.
    mpirun += ["--mca", "mpi_yield_when_idle", str(int(ranks > len(os.sched_getaffinity(0))))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--transport", transport]
        subprocess.run(
            [*ONLY_LOOPBACK, *mpirun, *rank, "--folder", folder], env=environment, check=True
        )


def be_a_rank(arguments: argparse.Namespace) -> None:
    from mpi4py import MPI

    library.require(True)
    world, shared = MPI.COMM_WORLD, arguments.transport == "sm"
    credentials, links = world.bcast(Credentials.create()), LinkSettings(shared_memory=shared)
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(
            join(world.rank, world.size, "127.0.0.1", credentials, links, world.allgather)
        )
        if arguments.algorithms:
            contenders = partial(algorithms, group)
        else:
            gloo = stack.enter_context(gloo_group(world, arguments.folder))
            contenders = partial(libraries, group, gloo, world, shared)
            if arguments.all_to_all:
                contenders = partial(all_to_alls, group, gloo, world)
        times = {
            size: race(contenders(size // 4), size, world, arguments.runs)
            for size in arguments.sizes
        }
    if world.rank == 0:
        print(f"\n{world.size} ranks, {'shared memory (gloo: TCP)' if shared else 'TCP'}:")
        if arguments.all_to_all:
            report(times, (world.size - 1) / world.size, speed_ratios)
        else:
            report(times, 2 * (world.size - 1) / world.size, partial(ratios, shared=shared))


@contextlib.contextmanager
def gloo_group(world, folder):
    from torch import distributed

    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, rank=world.rank, world_size=world.size)
    yield distributed
    distributed.destroy_process_group()


def libraries(group, gloo, world, shared, length):
    """Each contender's array, and a call that sums it in place."""
    import torch
    from mpi4py import MPI

    x = np.empty(length, np.float32)
    contenders = {
        OURS: (x, partial(group.all_reduce, x)),
        "gloo": (x, partial(gloo.all_reduce, torch.from_numpy(x))),
        "Open MPI": (x, partial(world.Allreduce, MPI.IN_PLACE, x)),
    }
    if shared:
        born_shared = group.zeros(length)
        contenders[BORN_SHARED] = born_shared, partial(group.all_reduce, born_shared)
    return contenders


def all_to_alls(group, gloo, world, length):
    """As `libraries`. Each call fills the array with the value that `race` expects of a sum."""
    import torch

    x = np.empty(length, np.float32)
    sent = np.full_like(x, world.size * (world.size + 1) / 2)
    outgoing, incoming = ([[part] for part in np.split(one, world.size)] for one in (sent, x))
    return {
        OURS: (x, partial(group.engine.all_to_all, outgoing, incoming, engine.OpConfig())),
        "gloo": (x, partial(gloo.all_to_all_single, torch.from_numpy(x), torch.from_numpy(sent))),
        "Open MPI": (x, partial(world.Alltoall, sent, x)),
    }


def algorithms(group, length):
    x = np.empty(length, np.float32)
    with mock.patch.object(engine, "_DIRECT_BYTES", 2**40):  # the layout keeps it apart from "auto"
        contenders = {
            "direct": (x, group.engine.prepare("all_reduce", x, engine.OpConfig(layout=1)))
        }
    for name in (*ALGORITHMS, "auto"):
        options = AllReduceOptions(communication_hint=name)
        contenders[name] = x, partial(group.all_reduce, x, options=options)
    return contenders


def race(contenders, nbytes, world, runs):
    """The median seconds of a call, on the slowest rank. Each contender's sum is checked first."""
    calls = min(max(32 * MIB // nbytes, 2), 100)
    seconds = {name: [] for name in contenders}
    for _ in range(runs):
        for name, (x, all_reduce) in contenders.items():
            x[:] = world.rank + 1
            all_reduce()
            if not x.min() == x.max() == world.size * (world.size + 1) / 2:
                raise SystemExit(f"{name} gave a wrong sum.")
            x[:] = 0  # stays finite however often it is summed
            world.Barrier()
            began = time.perf_counter()
            for _ in range(calls):
                all_reduce()
            seconds[name].append(max(world.allgather(time.perf_counter() - began)) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def report(times, traffic, compare):
    """`traffic` is how many times its array's bytes a rank sends."""
    rows = []
    for size, seconds in times.items():
        bus_bytes = size * traffic
        row = {"size": f"{size // MIB} MiB" if size >= MIB else f"{size / KIB:g} KiB"}
        for name, one in seconds.items():
            row[f"{name}, ms (GB/s)"] = f"{one * 1e3:.3g} ({bus_bytes / one / 1e9:.2f})"
        rows.append(row | (compare(size, seconds) if OURS in seconds else {}))
    print_table(list(rows[0]), [row.values() for row in rows])


def speed_ratios(size, seconds):
    others = (name for name in seconds if name != OURS)
    return {f"speed over {name}'s": f"{seconds[name] / seconds[OURS]:.2f}" for name in others}


def ratios(size, seconds, shared):
    to_gloo, large = seconds["gloo"] / seconds[OURS], size >= MIB
    if not shared:
        target = 5 if size <= 64 * KIB else 2 if size <= MIB else 1 / 1.15
        return {"speed over gloo's": judged(to_gloo, target)}
    to_mpi = seconds["Open MPI"] / seconds[BORN_SHARED]
    return {
        "speed over gloo's": judged(to_gloo, 3 * large),
        "group.zeros over Open MPI's": judged(to_mpi, large),
    }


def judged(figure: float, target: float) -> str:
    verdict = f" ({'meets' if figure >= target else 'MISSES'} {target:.2g})" if target else ""
    return f"{figure:.2f}{verdict}"


if __name__ == "__main__":
    main()
