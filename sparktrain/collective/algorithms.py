"""The algorithms, as plain data: who sends which part of an array to whom, and in what order.

A *slice* is the part of the array that one rank owns; `bounds` holds the slices' edges. A *span*
is any run of elements. In one *exchange* a rank sends to one peer while it receives from another.

An algorithm is written as a reduce-scatter only. Played backward, with copies in place of sums,
it is an all-gather. Each slice is summed once and then copied, so all ranks get the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Span: TypeAlias = tuple[int, int]
Bounds: TypeAlias = Sequence[int]


class Transfer(NamedTuple):
    """The spans of an array that go to one peer, or come from it."""

    peer: int
    spans: tuple[Span, ...]


class Exchange(NamedTuple):
    """One stage of a plan: a send and a receive at once. `combines` reduces what arrives."""

    send: Transfer | None
    receive: Transfer | None
    combines: bool = False
    lead: int = 0  # how many of the exchanges before it may be unfinished when it starts


Plan: TypeAlias = list[Exchange]


@dataclass(frozen=True)
class Topology:
    """One rank's view of the group. `hosts` lists the ranks that can share memory."""

    rank: int
    hosts: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def neighbours(self) -> tuple[int, ...]:
        return next(host for host in self.hosts if self.rank in host)

    @property
    def leaders(self) -> list[int]:
        return [host[0] for host in self.hosts]

    @property
    def is_fully_linked(self) -> bool:
        """Whether each rank's `peers` are all the others, wherever ranks run."""
        distances = {min(skip, self.size - skip) for _, skip in _halvings(self.size)}
        return len(distances) == self.size // 2

    def peers(self) -> set[int]:
        """Every rank that some plan pairs this one with: O(log N) of them."""
        found: set[int] = set()
        for members in (range(self.size), self.neighbours):
            at = members.index(self.rank)
            for _, skip in _halvings(len(members)):
                found |= {members[(at + skip) % len(members)], members[at - skip]}
        if self.rank in self.leaders:
            at = self.leaders.index(self.rank)
            found |= {self.leaders[at - 1], self.leaders[(at + 1) % len(self.hosts)]}
        return found - {self.rank}


def ring(topology: Topology, bounds: Bounds) -> Plan:
    """N - 1 exchanges with the two neighbours, each of one slice: the least traffic."""
    return _ring([(rank,) for rank in range(topology.size)], topology.rank, bounds)


def ring_gather(topology: Topology, bounds: Bounds) -> Plan:
    """Gather the same way around as `ring`: TCP slows down in a direction that has been idle."""
    return backward(_ring([(rank,) for rank in range(topology.size)], topology.rank, bounds, -1))


def halving_doubling(topology: Topology, bounds: Bounds) -> Plan:
    """ceil(log2 N) exchanges, each handing over half of the slices that the rank still carries.

    Distances are taken around a circle, so N need not be a power of two.
    """
    rank, size = topology.rank, topology.size

    def transfer(peer: int, first: int, count: int) -> Transfer:
        return Transfer(peer % size, _spans(((first + i) % size for i in range(count)), bounds))

    return [
        Exchange(
            transfer(rank + skip, rank + skip, carried - skip),
            transfer(rank - skip, rank, carried - skip),
            combines=True,
        )
        for carried, skip in _halvings(size)
    ]


def hierarchical(topology: Topology, bounds: Bounds) -> Plan:
    """Sum inside each host, run a ring between the hosts' leaders, and hand the slices back."""
    rank, local = topology.rank, topology.neighbours
    plan = _tree(local, rank, lambda _: ((0, bounds[-1]),))
    if rank in topology.leaders:
        plan += _ring(topology.hosts, topology.leaders.index(rank), bounds)
    return plan + backward(_tree(local, rank, lambda below: _spans(below, bounds)))


ALGORITHMS = {"ring": ring, "halving_doubling": halving_doubling, "hierarchical": hierarchical}


def reduce_to(root: int, topology: Topology, length: int) -> Plan:
    """Sum the whole array up a binomial tree. Backward, it is a broadcast."""
    members = [(root + i) % topology.size for i in range(topology.size)]
    return _tree(members, topology.rank, lambda _: ((0, length),))


def backward(plan: Plan) -> Plan:
    return [Exchange(exchange.receive, exchange.send) for exchange in reversed(plan)]


def in_lanes(plan: Plan, passes: int) -> Plan:
    """A ring's plan, run on one part of every slice after another, two parts at a time.

    One part is on the wire while the rank waits for the other, so the link never idles. And a part
    is gathered while its sum is still in the cache.
    """

    def part(transfer: Transfer | None, at: int) -> Transfer | None:
        def edge(span: Span, at: int) -> int:
            return span[0] + (span[1] - span[0]) * at // (2 * passes)

        return transfer and transfer._replace(
            spans=tuple((edge(span, at), edge(span, at + 1)) for span in transfer.spans)
        )

    return [
        Exchange(part(one.send, at), part(one.receive, at), one.combines, lead=1)
        for first in range(0, 2 * passes, 2)
        for one in plan
        for at in (first, first + 1)
    ]


def announce(plan: Plan, topology: Topology, *, symmetric: bool) -> Plan:
    """Make `plan` open with a frame to the previous rank.

    Ranks that disagree may follow different plans and wait on each other for good. If every plan
    opens in the same way, some pair of neighbours is sure to see the difference. A `symmetric`
    plan, one that has the same shape on all ranks, may open that way by itself.
    """
    before, after = ((topology.rank + step) % topology.size for step in (-1, 1))
    if symmetric and plan[0].send and plan[0].send.peer == before:
        return plan
    return [Exchange(Transfer(before, ((0, 0),)), Transfer(after, ((0, 0),))), *plan]


def choose(nbytes: int, topology: Topology, *, by_placement: bool) -> str:
    """The rule behind "auto". docs/benchmarks.md has the measurements."""
    if nbytes < topology.size * _RING_SLICE_BYTES:
        return "halving_doubling"
    if by_placement and 1 < len(topology.hosts) < topology.size:
        return "hierarchical"
    return "ring"


_RING_SLICE_BYTES = 256 * 1024


def _halvings(size: int) -> Iterator[tuple[int, int]]:
    while size > 1:
        half = (size + 1) // 2
        yield size, half
        size = half


def _spans(ranks: Iterable[int], bounds: Bounds) -> tuple[Span, ...]:
    spans: list[Span] = []
    for rank in sorted(ranks):
        start = spans.pop()[0] if spans and spans[-1][1] == bounds[rank] else bounds[rank]
        spans.append((start, bounds[rank + 1]))
    return tuple(spans)


def _ring(stations: Sequence[Sequence[int]], at: int, bounds: Bounds, way: int = 1) -> Plan:
    """A ring of stations. The first rank of each ends with the sums of its station's slices."""
    count = len(stations)

    def transfer(peer: int, station: int) -> Transfer:
        peer, station = (at + way * peer) % count, (at + way * station) % count
        return Transfer(stations[peer][0], _spans(stations[station], bounds))

    return [
        Exchange(transfer(-1, turn), transfer(1, turn + 1), combines=True)
        for turn in range(1, count)
    ]


def _tree(
    members: Sequence[int], rank: int, spans_of: Callable[[list[int]], tuple[Span, ...]]
) -> Plan:
    """Fold toward `members[0]`. `spans_of` is given the ranks that a sender speaks for."""
    below = [[member] for member in members]
    plan: Plan = []
    for carried, skip in _halvings(len(members)):
        for child in range(skip, carried):
            parent = child - skip
            if members[child] == rank:
                plan.append(Exchange(Transfer(members[parent], spans_of(below[child])), None))
            elif members[parent] == rank:
                plan.append(Exchange(None, Transfer(members[child], spans_of(below[child])), True))
            below[parent] += below[child]
    return plan
