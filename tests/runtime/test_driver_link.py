"""Both ends of a rank's link to the driver, over real sockets."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sparktrain.collective.rendezvous.connections import hang_up
from sparktrain.collective.rendezvous.join import LinkSettings, UnreachableError, join
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.report.reporter import Reporter
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.link.snapshots import SnapshotAssembler, snapshot_message
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Section, Snapshot, StateKey, StateSlice, TrainingState
from sparktrain.worker.timing import Stopwatch
from tests.runtime.fits import Recorder

CREDENTIALS, W = Credentials.create(), StateKey(Section.WEIGHTS, "w")
WEIGHTS = np.arange(3e6)


@pytest.fixture
def linked():
    """A server for two ranks, and what dials it."""
    listening = socket.create_server(("127.0.0.1", 0))
    address, start = listening.getsockname(), Snapshot(FitProgress(), TrainingState({"w": WEIGHTS}))
    server = DriverServer(
        (listening, address),
        CREDENTIALS,
        ranks=2,
        assembler=SnapshotAssembler(start, 2, 10**8, None),
    )
    with contextlib.ExitStack() as stack:

        def dial(rank, attempt=0):
            client = DriverClient(address, CREDENTIALS, rank, attempt, 0.5)
            stack.enter_context(contextlib.closing(client)).connect()
            return client

        stack.callback(server.close)
        yield server, dial


def drop_once(server, rank, drops):
    def drop():
        if not drops:
            drops.append(hang_up(server.tasks[rank].socket))

    return drop


def deliver(client, rank, values, on_progress=lambda: None):
    half = len(values) // 2
    own = StateSlice(W, values.shape, rank * half, values[rank * half :][:half])
    client.deliver(snapshot_message(None, 0, Stopwatch(rank).take()), [own], on_progress)


def test_a_fetch_that_is_cut_short_is_repeated(linked):
    server, dial = linked
    values, drops = np.zeros_like(WEIGHTS), []
    dial(0).fetch([StateSlice.whole(W, values)], drop_once(server, 0, drops))
    assert drops
    np.testing.assert_array_equal(values, WEIGHTS)


@pytest.mark.parametrize("lost", ["the bytes", "the receipt"])
def test_a_part_of_a_snapshot_counts_once(linked, monkeypatch, lost):
    server, dial = linked
    clients, drops, assemble = [dial(0), dial(1)], [], server._assemble
    drop = drop_once(server, 0, drops)
    if lost == "the receipt":
        monkeypatch.setattr(server, "_assemble", lambda *given: (assemble(*given), drop()))
    for values in (WEIGHTS + 1, WEIGHTS + 2):
        deliver(clients[0], 0, values, drop if lost == "the bytes" else lambda: None)
        assert drops
        assert server.events.empty()
        deliver(clients[1], 1, values)
        np.testing.assert_array_equal(
            server.events.get_nowait().snapshot.state.weights["w"], values
        )


def test_a_rank_that_is_blocked_in_sending_learns_of_a_drop_at_once(linked, monkeypatch):
    server, dial = linked
    drop, assemble = drop_once(server, 0, []), server._assemble
    monkeypatch.setattr(
        server, "_assemble", lambda *given: (time.sleep(0.3), drop(), assemble(*given))
    )
    began = time.monotonic()
    deliver(dial(0), 0, WEIGHTS)
    assert time.monotonic() - began < 8  # its own time-out is 10 s


def test_a_copy_of_a_task_never_begins(linked):
    server, dial = linked
    first = dial(0)
    with ThreadPoolExecutor() as pool:
        copy = pool.submit(dial, 0, 1)
        with pytest.raises(TimeoutError):
            copy.result(1.5)
        assert server.tasks[0].copied_at
        first.ask("end", failure="")
        assert server.tasks[0].is_finished
        server.close()
        with pytest.raises(DriverLinkError):
            copy.result(10)


def test_entries_after_a_lost_message_wait_for_the_snapshot():
    recorder, entries = Recorder(), [{"epoch": epoch} for epoch in (1, 2, 3)]
    reporter = Reporter([recorder])
    reporter.progress(1, 0.0, 0, entries[:1])
    reporter.progress(3, 0.0, 2, entries[2:])
    reporter.progress(3, 0.0, 0, entries)
    assert recorder.entries == entries


@pytest.mark.parametrize("translated", [True, False])
def test_ranks_behind_nat_are_dialled_where_the_driver_saw_them(linked, translated):
    _, dial = linked

    def rank(number):
        client = dial(number)

        def swap(info):
            peers = client.swap("peers", info | {"host": "127.0.0.9"})  # nothing listens there
            return [one if translated else one | {"seen_at": "127.0.0.9"} for one in peers]

        settings = LinkSettings(timeout=1, shared_memory=False)
        with join(number, 2, "127.0.0.1", CREDENTIALS, settings, swap) as group:
            return group.all_reduce(np.ones(1)).item()

    with ThreadPoolExecutor() as pool:
        first, second = (pool.submit(rank, number) for number in (0, 1))
    if translated:
        assert (first.result(), second.result()) == (2, 2)
    else:
        assert isinstance(second.exception(), UnreachableError)
