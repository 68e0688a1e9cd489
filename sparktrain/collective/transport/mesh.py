"""Running a plan over one rank's links, with a deadline on every wait."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.logging import swallowed
from sparktrain.collective.algorithms import Plan, Topology
from sparktrain.collective.transport.alarms import Alarms
from sparktrain.collective.transport.compiled_plan import CompiledPlan
from sparktrain.collective.transport.headers import AlarmMessage, Call, Signal
from sparktrain.collective.transport.links import (
    Parcel,
    Payload,
    SharedMemoryLink,
    SocketLink,
    Transfer,
    Wait,
)
from sparktrain.collective.transport.shared_memory import Region
from sparktrain.errors import CollectiveError, CollectiveMismatchError, CollectiveTimeoutError

logger = logging.getLogger(__name__)

# Waking from a sleep costs more than most waits last, so a rank with a core of its own spins.
_SPIN_SECONDS = 0.003
_TICK_SECONDS = 0.05  # how fast news of who holds whom up goes from rank to rank
_ECHO_TICKS = 20
_FINISHED: Wait = (-1, 0)
_SEND, _RECEIVE = range(2)
_Jobs = dict[int, tuple[int, Transfer]]  # each with its peer


class Mesh:
    """One rank's links. After any failure they are closed, and every later call raises it."""

    def __init__(
        self,
        topology: Topology,
        links: dict[int, SocketLink],
        alarms: Alarms,
        regions: dict[int, Region],
        *,
        timeout: float,
        has_own_core: bool,
    ) -> None:
        self.topology, self.links, self.timeout = topology, links, timeout
        self.shares_memory = any(isinstance(link, SharedMemoryLink) for link in links.values())
        self.busy = False
        self._alarms, self._regions = alarms, regions
        self._has_own_core = has_own_core
        self._failure: BaseException | None = None
        self._kept_alive_at = time.monotonic()

    @classmethod
    def alone(cls) -> Mesh:
        return cls(Topology(0, ((0,),)), {}, Alarms(0, {}, [""]), {}, timeout=0, has_own_core=False)

    def add_links(self, links: dict[int, SocketLink], alarms: dict[int, socket.socket]) -> None:
        self._alarms.add(alarms)
        self.links |= links

    def allocate(self, nbytes: int) -> Array:
        """Zeroed bytes: shared, if a peer could read them there and the host has room."""
        if self.shares_memory and nbytes:
            with swallowed(logger, "allocating shared memory", OSError):
                region = self._regions[len(self._regions) + 1] = Region(nbytes)
                return region.bytes
        return np.zeros(nbytes, np.uint8)

    def locate(self, flat: Array) -> tuple[int, int]:
        """The shared region that holds `flat`, or 0, and where in it."""
        if flat.nbytes > 256:
            for number, region in self._regions.items():
                if (offset := region.offset_of(flat)) is not None:
                    return number, offset
        return 0, 0

    def run(
        self,
        plan: Plan | CompiledPlan,
        payload: Payload,
        combine: np.ufunc,
        timeout: float | None,
        *,
        spin: bool,
    ) -> None:
        if self._failure:
            raise self._failure
        limit = self.timeout if timeout is None else timeout
        spin = spin and self._has_own_core
        self.busy = True
        try:
            if isinstance(plan, CompiledPlan):
                plan = plan.follow(payload.call, combine, _SPIN_SECONDS * spin)
            if plan:
                self._follow(plan, payload, combine, limit, spin)
            if payload.region and payload.settles:
                jobs = {peer: (peer, link.settle()) for peer, link in self.links.items()}
                while jobs:
                    self._advance(jobs, payload.call, limit, spin)
        except BaseException as error:
            self.close(error)
            raise
        finally:
            self.busy = False

    def all_to_all(
        self,
        outgoing: Sequence[Parcel],
        incoming: Sequence[Parcel],
        timeout: float | None,
        *,
        spin: bool,
    ) -> None:
        """Swap parcels with all ranks at once, so that a late peer holds up no other's."""
        if self._failure:
            raise self._failure
        limit = self.timeout if timeout is None else timeout
        rank, size = self.topology.rank, self.topology.size
        jobs: _Jobs = {}
        # Each rank starts with its own neighbour, or all would crowd on rank 0. Even an empty
        # parcel has a frame: that is how a rank that expects more finds out.
        for step in range(1, size):
            peer = (rank + step) % size
            parcel = outgoing[peer]
            jobs[step] = peer, self.links[peer].send(parcel, ((0, parcel.nbytes),))
        jobs[0] = rank, _copy(rank, outgoing[rank], incoming[rank])
        for step in range(1, size):
            peer = (rank - step) % size
            parcel = incoming[peer]
            jobs[-step] = peer, self.links[peer].receive(parcel, ((0, parcel.nbytes),), None)
        self.busy = True
        try:
            while jobs:
                self._advance(jobs, outgoing[rank].call, limit, spin and self._has_own_core)
        except BaseException as error:
            self.close(error)
            raise
        finally:
            self.busy = False

    def keep_alive(self) -> None:
        """Between operations: ask waiting ranks for more time, and hear whether one has failed."""
        now = time.monotonic()
        if now - self._kept_alive_at >= _beat(self.timeout):
            self._kept_alive_at = now
            self._alarms.tell(AlarmMessage(Signal.WORKING, self.topology.rank, f"{now:020.3f}"))
            self._listen()

    def await_other(self, done: Callable[[], bool], library: str, timeout: float | None) -> None:
        """Wait for an operation of another library, with our deadline and our alarms."""
        limit = self.timeout if timeout is None else timeout
        began = listened = time.monotonic()
        waited = 0.0
        self.busy = True
        try:
            while not done():
                now = time.monotonic()
                if now - listened >= _beat(limit) / 4:
                    # A pause of our own doesn't count: after it, a peer's old notes seem new.
                    waited += min(now - listened, _beat(limit))
                    listened = now
                    self._call_the_roll(library, waited, limit)
                time.sleep(min((now - began) / 20, _TICK_SECONDS))
        finally:
            self.busy = False

    @contextlib.contextmanager
    def blaming_peers(self, library: str) -> Iterator[None]:
        """An error of another library is mostly the echo of a peer's, which the alarms name."""
        try:
            yield
        except RuntimeError as error:
            for _ in range(_ECHO_TICKS):
                self._listen()
                time.sleep(_TICK_SECONDS)
            raise CollectiveError(
                f"{library} failed on rank {self.topology.rank}: {error} To do without it, set "
                'communication_hint="ring".'
            ) from None

    def interrupt(self, error: BaseException) -> None:
        """From another thread: make a wait in progress raise `error`."""
        self._failure = self._failure or error

    def close(self, error: BaseException | None = None) -> None:
        self._failure = self._failure or error or CollectiveError("The group is closed.")
        self._alarms.close(error)
        while self.links:
            self.links.popitem()[1].close()
        self._regions.clear()

    def _call_the_roll(self, library: str, waited: float, limit: float) -> None:
        """The library can't say whom it waits for. Waiting ranks speak up, so it is who doesn't."""
        self._listen()
        rank, patience = self.topology.rank, 3 * _beat(limit)
        silent = self._alarms.silent(since=time.monotonic() - patience)
        self._alarms.blame(rank if silent is None or waited < patience else silent, patience)
        if limit and waited >= limit and silent is not None:
            raise self._timed_out(silent, library, limit)
        # The patience lets word come from a rank that has a link to the silent one.
        if limit and waited >= limit + patience:
            raise CollectiveTimeoutError(
                f"Rank {rank} waited {limit:g} s for {library}. If a firewall is in the way of its "
                'ports, set communication_hint="ring".'
            )

    def _timed_out(self, culprit: int, operation: str, limit: float) -> CollectiveTimeoutError:
        return CollectiveTimeoutError(
            f"{self._alarms.name(culprit).capitalize()} was silent for {limit:g} s while rank "
            f"{self.topology.rank} waited in {operation}. If it is only slow, raise "
            "timeout_seconds or spark.sparktrain.timeout.",
            rank=culprit,
        )

    def _listen(self) -> None:
        for peer in list(self.links):  # the background may be adding links, or closing them
            self._alarms.listen(peer)

    def _follow(
        self, plan: Plan, payload: Payload, combine: np.ufunc, limit: float, spin: bool
    ) -> None:
        """Sends go in order, and so do receives. Each stays within its exchange's lead."""
        done, count = [0, 0], len(plan)
        jobs: _Jobs = {}
        while min(done) < count:
            for side in (_SEND, _RECEIVE):
                at = done[side]
                if side in jobs or at == count or done[1 - side] < at - plan[at].lead:
                    continue
                if (transfer := plan[at].receive if side else plan[at].send) is None:
                    done[side] += 1
                elif side == _SEND:
                    jobs[side] = (
                        transfer.peer,
                        self.links[transfer.peer].send(payload, transfer.spans),
                    )
                else:
                    link = self.links[transfer.peer]
                    config = combine if plan[at].combines else None
                    jobs[side] = transfer.peer, link.receive(payload, transfer.spans, config)
            if jobs:
                for side in self._advance(jobs, payload.call, limit, spin):
                    done[side] += 1

    def _advance(self, jobs: _Jobs, call: bytes, limit: float, spin: bool) -> list[int]:
        """Advance all `jobs` in turn until some end. Removes those, and returns their keys."""
        ended: list[int] = []
        while not ended:
            waits: list[tuple[int, Wait]] = []
            for key, (peer, progress) in jobs.items():
                try:
                    wait = next(progress, _FINISHED)
                except OSError:
                    raise self._alarms.explain(peer) from None
                if wait is _FINISHED:
                    ended.append(key)
                elif wait:
                    waits.append((peer, wait))
            if len(waits) == len(jobs):
                self._await(waits, call, limit, spin)
        for key in ended:
            del jobs[key]
        return ended

    def _await(self, waits: list[tuple[int, Wait]], call: bytes, limit: float, spin: bool) -> None:
        events: dict[int, int] = {}
        for _, (descriptor, event) in waits:
            events[descriptor] = events.get(descriptor, 0) | event
        poller = select.poll()
        for descriptor, event in events.items():
            poller.register(descriptor, event)
        began = time.perf_counter()
        while not poller.poll(0):
            if not spin or time.perf_counter() - began > _SPIN_SECONDS:
                self._sleep(poller, waits[-1][0], call, limit)
                break
            os.sched_yield()

    def _sleep(self, poller: select.poll, peer: int, call: bytes, limit: float) -> None:
        """Block until a link is ready, listening for alarms and telling peers who holds us up."""
        alarms = self._alarms.descriptors()
        for descriptor in alarms:
            poller.register(descriptor, select.POLLIN)
        beat = _beat(limit)
        tick = min(beat, _TICK_SECONDS)
        began = told = time.monotonic()
        blamed = None
        while True:
            ready = [descriptor for descriptor, _ in poller.poll(tick * 1000)]
            if any(descriptor not in alarms for descriptor in ready):
                if blamed is not None:
                    self._alarms.blame(blamed, 0)
                return
            for descriptor in ready:
                self._alarms.listen(alarms[descriptor])
                if alarms[descriptor] in self._alarms.left:
                    poller.unregister(descriptor)
            if self._failure:
                raise self._failure
            now, culprit = time.monotonic(), self._alarms.culprit(peer)
            if limit and now - max(began, self._alarms.work_heard_at) >= limit:
                raise self._timed_out(culprit, Call.decode(call).operation, limit)
            if now - told >= (beat if culprit == blamed else tick):
                self._alarms.blame(culprit, 3 * beat)
                told, blamed = now, culprit


def _copy(rank: int, source: Parcel, target: Parcel) -> Transfer:
    """A rank's own parcel, as a job that runs once its first frames are on their way."""
    if source.nbytes != target.nbytes:
        raise CollectiveMismatchError(
            f"In all_to_all, rank {rank} sent itself {source.nbytes} bytes, but expected "
            f"{target.nbytes}.",
            rank=rank,
        )
    at = 0
    for piece in source.pieces(0, source.nbytes):
        at = target.absorb(at, piece, None)
    yield from ()


def _beat(timeout: float) -> float:
    """How often a rank shows signs of life."""
    return min(timeout / 10, 1.0) if timeout else 1.0
