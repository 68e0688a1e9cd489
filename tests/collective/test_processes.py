"""Ranks as real processes: killed, stopped, or short of shared memory."""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import time

import numpy as np
import pytest

import sparktrain as st
from sparktrain.collective.rendezvous.join import LinkSettings, join
from sparktrain.collective.rendezvous.security import Credentials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def rank_main(rank, size, credentials, settings, pipe, work):
    def swap_infos(info):
        pipe.send(info)
        return pipe.recv()

    if work is sum_short_of_memory and rank == 1:
        limit_shared_memory(settings.segment_bytes == 4096)
    try:
        with join(rank, size, "127.0.0.1", credentials, settings, swap_infos) as group:
            work(group, pipe)
    except st.CollectiveError as error:
        pipe.send((type(error), error.rank))


def receive(pipe, seconds=60):
    assert pipe.poll(seconds)
    return pipe.recv()


@contextlib.contextmanager
def processes(size, work, **settings):
    context, shared = multiprocessing.get_context("forkserver"), Credentials.create()
    context.set_forkserver_preload([__name__])
    pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
    links = LinkSettings(**settings)
    ranks = [
        context.Process(target=rank_main, args=(rank, size, shared, links, theirs[rank], work))
        for rank in range(size)
    ]
    with contextlib.ExitStack() as stack:
        for process in ranks:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        peers = [receive(pipe) for pipe in pipes]
        for pipe in pipes:
            pipe.send(peers)
        yield ranks, list(pipes)


def sum_for_ever(group, pipe):
    arrays = np.zeros(400_000), group.zeros(400_000), np.zeros(3)
    group.barrier()
    pipe.send("running")
    while True:
        for x in arrays:
            group.all_reduce(x)


def mapped_files(process):
    with open(f"/proc/{process.pid}/maps") as maps:
        return [line.split(maxsplit=5)[5].strip() for line in maps if line.split()[1][3] == "s"]


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize(
    ("blow", "timeout", "error"),
    [(signal.SIGKILL, 300, st.CollectiveError), (signal.SIGSTOP, 2, st.CollectiveTimeoutError)],
)
def test_every_survivor_names_a_dead_or_frozen_rank(blow, timeout, error, shared_memory):
    with processes(6, sum_for_ever, timeout=timeout, shared_memory=shared_memory) as (ranks, pipes):
        assert [receive(pipe) for pipe in pipes] == ["running"] * 6
        time.sleep(0.1)
        # Memory with no name in any folder can't outlive its processes.
        files = {name for name in mapped_files(ranks[4]) if "gconv" not in name}
        assert files == ({"/memfd:sparktrain (deleted)"} if shared_memory else set())
        os.kill(ranks[4].pid, blow)
        del pipes[4]
        assert [receive(pipe, 2 + 5) for pipe in pipes] == [(error, 4)] * 5


def swap_for_ever(group, pipe):
    arrays = [np.zeros(100_000)] * group.size
    group.all_to_all(arrays)
    group.barrier()
    pipe.send("running")
    while True:
        group.all_to_all(arrays)


@pytest.mark.parametrize(
    ("blow", "timeout", "error", "shared_memory"),
    [
        (signal.SIGKILL, 300, st.CollectiveError, False),
        (signal.SIGKILL, 300, st.CollectiveError, True),
        pytest.param(signal.SIGSTOP, 2, st.CollectiveTimeoutError, True, marks=pytest.mark.slow),
    ],
)
def test_every_survivor_of_an_all_to_all_names_the_rank(blow, timeout, error, shared_memory):
    with processes(8, swap_for_ever, timeout=timeout, shared_memory=shared_memory) as (
        ranks,
        pipes,
    ):
        assert [receive(pipe) for pipe in pipes] == ["running"] * 8
        time.sleep(0.1)
        os.kill(ranks[4].pid, blow)
        del pipes[4]
        assert [receive(pipe, 2 + 5) for pipe in pipes] == [(error, 4)] * 7


def die_while_linking(group, pipe):
    if group.rank == 0:  # at its first caller, who sees no more than a firewall would show
        Credentials.admit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    group.all_to_all([[1]] * group.size)


def test_a_death_while_links_are_added_is_not_taken_for_a_firewall():
    with processes(8, die_while_linking) as (ranks, pipes):
        assert [receive(pipe) for pipe in pipes[1:]] == [(st.CollectiveError, 0)] * 7
        ranks[0].join(10)
        assert ranks[0].exitcode == -signal.SIGKILL


def wait_for_another_library(group, pipe):
    group.barrier()
    pipe.send("running")
    frozen, served = pipe.recv()
    if group.rank == frozen:
        os.kill(os.getpid(), signal.SIGSTOP)
    group.engine.mesh.await_other(lambda: group.rank == served, "gloo", None)
    group.barrier()


@pytest.mark.parametrize(("frozen", "served"), [(4, None), (4, 1), (None, None)])
def test_a_wait_for_another_library_names_only_a_frozen_rank(frozen, served):
    with processes(6, wait_for_another_library, timeout=2) as (_, pipes):
        assert [receive(pipe) for pipe in pipes] == ["running"] * 6
        for pipe in pipes:
            pipe.send((frozen, served))
        errors = [receive(pipe, 2 + 5) for rank, pipe in enumerate(pipes) if rank != frozen]
    assert {kind for kind, _ in errors} == {st.CollectiveTimeoutError}
    named = {rank for _, rank in errors}
    assert (None in named) if frozen is None else (named == {frozen})


def limit_shared_memory(enough_for_staging):
    resource.setrlimit(resource.RLIMIT_FSIZE, (65536 if enough_for_staging else 0,) * 2)


def sum_short_of_memory(group, pipe):
    x = group.zeros(300_000)
    x[:] = group.rank
    mesh = group.engine.mesh
    pipe.send((set(group.all_reduce(x).tolist()), mesh.topology.hosts, bool(mesh._regions)))


def test_a_rank_without_shared_memory_falls_back_to_tcp():
    with processes(3, sum_short_of_memory) as (_, pipes):
        hosts = ((0, 2), (1,))
        assert [receive(pipe) for pipe in pipes] == [({3}, hosts, r != 1) for r in range(3)]


def test_an_array_too_large_for_shared_memory_is_an_ordinary_one():
    with processes(3, sum_short_of_memory, segment_bytes=4096) as (_, pipes):
        hosts = ((0, 1, 2),)
        assert [receive(pipe) for pipe in pipes] == [({3}, hosts, r != 1) for r in range(3)]
