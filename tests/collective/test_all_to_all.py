"""The all-to-all on every transport, and the links that it adds."""

import ssl
import threading
import time

import numpy as np
import pytest

import sparktrain as st
from sparktrain.collective.algorithms import Topology
from sparktrain.collective.rendezvous import addresses, join
from sparktrain.collective.transport.alarms import UnreachableError
from sparktrain.collective.transport.links import SharedMemoryLink
from tests.collective.test_properties import TRANSPORTS, run
from tests.ranks import bytes_sent, on_ranks, run_ranks

everywhere = pytest.mark.parametrize(
    ("size", "transport"),
    [
        (1, "tcp"),
        *((size, transport) for size in (2, 3, 8) for transport in TRANSPORTS),
        (5, "mixed"),
    ],
)


def parcel(turn, source, target):
    """Up to four read-only arrays of any shape and dtype, which both ends can work out."""
    rng = np.random.default_rng([turn, source, target])
    shapes = [(), (0, 3), (1,), (7, 3), (rng.integers(90),)]
    arrays = [
        np.array(rng.integers(1, 99, shapes[rng.integers(5)]), rng.choice(["?", "e", "i", "d"]))
        for _ in range(rng.integers(5))
    ]
    for array in arrays:
        array.flags.writeable = False
    return arrays


@everywhere
def test_parcels_go_straight_to_their_ranks_in_the_order_of_the_calls(size, transport):
    def work(group):
        engine, ranks, rank = group.engine, range(size), group.rank
        outgoing = [[parcel(turn, rank, peer) for peer in ranks] for turn in range(6)]
        expected = [[parcel(turn, peer, rank) for peer in ranks] for turn in range(6)]
        incoming = [[list(map(np.zeros_like, arrays)) for arrays in turn] for turn in expected]
        for turn, pair in enumerate(zip(outgoing, incoming, strict=True)):
            if turn % 3:
                engine.all_to_all(*pair, engine.config())
            else:
                engine.in_background(lambda pair=pair: engine.all_to_all(*pair, engine.config()))
            group.barrier()
        np.testing.assert_equal(incoming, expected)
        before = bytes_sent(group)
        engine.all_to_all(outgoing[0], incoming[0], engine.config())
        due = sum(x.nbytes for peer in ranks if peer != rank for x in outgoing[0][peer])
        assert bytes_sent(group) - before == due

    run(size, transport, work)


def swap_ranks(group, **options):
    received = group.all_to_all([[group.rank]] * group.size, **options)
    assert np.concatenate(received).tolist() == list(range(group.size))


@pytest.mark.parametrize(("size", "transport"), [(1, "tcp"), (2, "tls"), (5, "mixed")])
def test_each_rank_gets_its_rows_without_knowing_how_many(size, transport):
    def rows(source, target):  # not packed, and sometimes none
        count = (source + 2 * target) % 4 * 11
        return (np.arange(count * 6, dtype=np.float32) + source).reshape(2, 3, count).T

    def work(group):
        return group.all_to_all(rows(group.rank, target) for target in range(size))

    for target, received in enumerate(run(size, transport, work)):
        assert [one.dtype for one in received] == [np.float32] * size
        np.testing.assert_equal(received, [rows(source, target) for source in range(size)])


@pytest.mark.parametrize("transport", ["tcp", "tls", "shared"])
def test_parcels_larger_than_any_buffer_may_be_cut_differently_and_then_overwritten(transport):
    values = np.random.default_rng(0).integers(2**62, size=600_000)

    def work(group):
        ours, theirs = values + group.rank, np.zeros((2, len(values)), np.int64)
        outgoing = [np.split(ours, [3, 70_000])] * 2
        incoming = [np.split(row, [65_536, 500_001]) for row in theirs]
        group.engine.all_to_all(outgoing, incoming, group.engine.config())
        ours[:] = 0
        return theirs

    for received in run_ranks(2, work, **TRANSPORTS[transport](2)):
        assert np.array_equal(received, [values, values + 1])


def test_a_late_rank_holds_up_no_other_pair():
    received, deadline = np.zeros((3, 3, 1)), time.monotonic() + 20

    def work(group):
        while group.rank == 1 and not (received[0, 2] and received[2, 0]):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        incoming = [[row] for row in received[group.rank]]
        group.engine.all_to_all([[np.ones(1)]] * 3, incoming, group.engine.config())

    run_ranks(3, work)
    assert received.all()


@pytest.mark.parametrize("transport", ["tcp", "shared"])
@pytest.mark.parametrize(
    ("source", "sent", "due"), [(0, 0, 8), (0, 8, 0), (0, 9000, 9001), (2, 9, 8)]
)
def test_a_disagreement_on_bytes_reaches_every_rank(source, sent, due, transport):
    def work(group):
        outgoing, incoming = ([[np.zeros(4, np.uint8)] for _ in range(3)] for _ in range(2))
        if group.rank == source:
            outgoing[2] = [np.zeros(sent, np.uint8)]
        if group.rank == 2:
            incoming[source] = [np.zeros(due, np.uint8)]
        group.engine.all_to_all(outgoing, incoming, group.engine.config())
        group.barrier()

    for error in on_ranks(3, work, segment_bytes=64, **TRANSPORTS[transport](3)):
        assert isinstance(error, st.CollectiveMismatchError)
        assert f"{sent} bytes" in str(error)
        assert str(due) in str(error)


@pytest.mark.parametrize("size", [3, 8])
def test_another_operation_is_a_disagreement(size):
    def work(group):
        return group.all_gather([1]) if group.rank == 1 else swap_ranks(group)

    for error in on_ranks(size, work):
        assert isinstance(error, st.CollectiveMismatchError)
        assert "all_to_all(" in str(error)
        assert "all_gather(" in str(error)


@pytest.mark.parametrize(
    ("odd", "shown"),
    [(np.zeros((1, 2, 3), np.int64), "int64 rows of"), (np.zeros((1, 3, 2)), "shape (3, 2)")],
)
def test_rows_of_another_kind_are_a_disagreement(odd, shown):
    def work(group):
        group.all_to_all([odd if group.rank == 1 else np.zeros((1, 2, 3))] * 3)

    for error in on_ranks(3, work):
        assert isinstance(error, st.CollectiveMismatchError)
        assert shown in str(error)
        assert "float64 rows of shape (2, 3)" in str(error)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([[1]], "each of the 2 ranks, not 1"),
        ([[1], [1.5]], "int64 rows of shape .., and another float64"),
        ([["a"], ["b"]], "Only numbers and booleans"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    with pytest.raises(st.ConfigurationError, match=message):
        run_ranks(2, lambda group: group.all_to_all(arrays))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_silent_rank_is_named_within_the_timeout_of_the_call(is_first):
    others_failed = threading.Barrier(8, timeout=20)

    def work(group):
        if not is_first:
            swap_ranks(group)
        group.barrier()
        try:
            if group.rank != 3:
                swap_ranks(group, options=st.AllReduceOptions(timeout_seconds=0.8))
        finally:
            others_failed.wait()

    errors = on_ranks(8, work)
    del errors[3]
    assert [(type(error), error.rank) for error in errors] == [(st.CollectiveTimeoutError, 3)] * 7


def test_small_groups_are_fully_linked_from_the_start():
    for size in range(1, 40):
        topology = Topology(0, tuple((rank,) for rank in range(size)))
        assert topology.is_fully_linked == (len(topology.peers()) == size - 1)
        assert topology.is_fully_linked or size > 7


@pytest.mark.parametrize("transport", ["tls", "shared"])
def test_the_first_call_adds_links_like_the_others_and_leaves_no_port_open(transport, monkeypatch):
    servers, listen, ports = [], addresses.listen, (21_000, 21_999)

    def spy(host, allowed):
        assert allowed == ports
        servers.append(server := listen(host, allowed))
        return server

    def work(group):
        group.all_reduce(np.zeros(3))
        before = len(group.engine.mesh.links)
        for _ in range(2):
            swap_ranks(group)
        links = group.engine.mesh.links.values()
        if transport == "tls":
            return before, sum(isinstance(link.socket, ssl.SSLSocket) for link in links)
        return before, sum(isinstance(link, SharedMemoryLink) for link in links)

    monkeypatch.setattr(addresses, "listen", spy)
    assert run_ranks(8, work, ports=ports, **TRANSPORTS[transport](8)) == [(5, 7)] * 8
    assert [server.fileno() for server in servers] == [-1] * 16


def test_a_firewall_between_two_ranks_is_reported_by_all(monkeypatch):
    dial = join.dial

    def refuse(address, credentials, rank, purpose, timeout):
        if rank == 3:
            raise ConnectionRefusedError("refused")
        return dial(address, credentials, rank, purpose, timeout)

    def work(group):
        group.barrier()
        if group.rank == 3:
            monkeypatch.setattr(join, "dial", refuse)
        swap_ranks(group)

    for error in on_ranks(8, work, shared_memory=False):
        assert (type(error), error.rank) == (UnreachableError, 0)
        assert "Rank 3 (127.0.0.1) could not reach rank 0" in str(error)
