"""Forming a group: each rank listens, all swap addresses, and each links to its O(log N) peers.

The other pairs are linked at the first all-to-all, if there is one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import queue
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from sparktrain._util.arrays import Array
from sparktrain._util.logging import swallowed
from sparktrain.collective.algorithms import Topology
from sparktrain.collective.group import Endpoint, Group, all_gather_trees
from sparktrain.collective.options import AllReduceOptions
from sparktrain.collective.rendezvous import addresses
from sparktrain.collective.rendezvous.connections import Listener, dial
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.collective.transport import shared_memory
from sparktrain.collective.transport.alarms import Alarms, UnreachableError
from sparktrain.collective.transport.links import (
    INLINE_BYTES,
    STAGING_SLOTS,
    SharedMemoryLink,
    SocketLink,
)
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.errors import CollectiveError, CollectiveTimeoutError
from sparktrain.kernels import library
from sparktrain.kernels.mailbox import CONTENTS_AT

logger = logging.getLogger(__name__)

PeerInfo: TypeAlias = dict[str, Any]  # how to reach a rank, as JSON
_Sockets: TypeAlias = dict[tuple[int, int], socket.socket]  # by peer and purpose
_Callers: TypeAlias = queue.SimpleQueue[tuple[int, int, socket.socket]]  # rank, purpose, socket
_Regions: TypeAlias = dict[int, shared_memory.Region]
_DATA, _ALARM = _PURPOSES = (0, 1)
_DIAL_SECONDS = 20.0


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    """How ranks connect to each other, and how long they wait."""

    timeout: float = 300.0
    shared_memory: bool = True
    ports: tuple[int, int] | None = None
    interface: str | None = None
    segment_bytes: int = 512 * 1024


def join(
    rank: int,
    size: int,
    host: str,
    credentials: Credentials,
    settings: LinkSettings,
    swap_infos: Callable[[PeerInfo], list[PeerInfo]],
) -> Group:
    """Join as `rank`, reachable at `host`. `swap_infos` returns every rank's info, in order."""
    if size == 1:
        return Group(Mesh.alone())
    regions: _Regions = {}
    with _linking(host, credentials, settings) as (info, admitted, sockets):
        logger.info("Rank %d of %d listens on %s port %d.", rank, size, info["host"], info["port"])
        peers = swap_infos(info)
        topology = _topology(rank, peers)
        sockets.update(_dial_lower(rank, topology.peers(), peers, credentials, settings))
        _await_callers(rank, topology.peers(), sockets, admitted, peers, settings.timeout)
        mesh = _mesh(topology, sockets, regions, peers, settings)
    logger.info("Rank %d is linked to ranks %s.", rank, sorted(topology.peers()))
    endpoint = Endpoint(
        info["host"], settings.interface, bool(settings.ports), bool(credentials.certificate)
    )
    group = Group(mesh, endpoint)
    if not topology.is_fully_linked:
        group.engine.link_remaining = functools.partial(
            _link_remaining, group, regions, peers, credentials, settings
        )
    return group


def _link_remaining(
    group: Group,
    regions: _Regions,
    peers: list[PeerInfo],
    credentials: Credentials,
    settings: LinkSettings,
    timeout: float | None,
) -> None:
    """Link every pair that has no link yet. All ranks call this together.

    Ranks listen anew, so that no port stays open in a group that never needs this. They wait for
    each other only in collective operations, which have the deadlines and the alarms.
    """
    rank, mesh, options = group.rank, group.engine.mesh, AllReduceOptions(timeout_seconds=timeout)
    remaining = set(range(group.size)) - {rank, *mesh.links}
    with _linking(peers[rank]["host"], credentials, settings) as (info, admitted, sockets):
        address = {key: info[key] for key in ("port", "local") if key in info}
        news = all_gather_trees(group, address, options)
        peers = [old | new for old, new in zip(peers, news, strict=True)]
        failure = None
        try:
            sockets.update(_dial_lower(rank, remaining, peers, credentials, settings))
        except UnreachableError as error:
            failure = error
        # A peer that has died refuses a call too, and then this says so.
        group.barrier(options=options)
        if failure:
            raise failure
        group.barrier(options=options)  # all callers have come, or this raises another's failure
        _await_callers(rank, remaining, sockets, admitted, peers, settings.timeout)
        links = _links(rank, sockets, regions, settings)
        mesh.add_links(links, {peer: sockets[peer, _ALARM] for peer in links})
    logger.info("Rank %d is now linked to all ranks.", rank)


@contextlib.contextmanager
def _linking(
    host: str, credentials: Credentials, settings: LinkSettings
) -> Iterator[tuple[PeerInfo, _Callers, _Sockets]]:
    """Listen for a while. Gives the address, the callers, and sockets that a failure closes."""
    admitted: _Callers = queue.SimpleQueue()
    sockets: _Sockets = {}
    info, servers = _listen(host, settings)
    listener = Listener(servers, credentials, lambda *caller: admitted.put(caller))
    try:
        yield info, admitted, sockets
    except BaseException:
        for sock in sockets.values():
            sock.close()
        raise
    finally:
        listener.close()
        while not admitted.empty():
            admitted.get()[-1].close()


def _listen(host: str, settings: LinkSettings) -> tuple[PeerInfo, list[socket.socket]]:
    if settings.interface:
        host = addresses.interface_address(settings.interface)
    servers = [addresses.listen(host, settings.ports)]
    info: PeerInfo = {
        "host": host,
        "port": servers[0].getsockname()[1],
        "hostname": socket.gethostname(),
        "machine": shared_memory.machine_id(),
        "memory": None,
    }
    if settings.shared_memory:
        info["memory"] = shared_memory.host_id(STAGING_SLOTS * settings.segment_bytes)
    if info["memory"]:
        # An abstract name is no file, and reaching it proves that a peer is on this host.
        info["local"] = f"\0sparktrain-{secrets.token_hex(16)}"
        servers.append(socket.create_server(info["local"], family=socket.AF_UNIX))
    return info, servers


def _topology(rank: int, peers: list[PeerInfo]) -> Topology:
    hosts: dict[object, list[int]] = {}
    for member, info in enumerate(peers):
        hosts.setdefault(info["memory"] or member, []).append(member)
    return Topology(rank, tuple(map(tuple, hosts.values())))


def _dial_lower(
    rank: int,
    wanted: set[int],
    peers: list[PeerInfo],
    credentials: Credentials,
    settings: LinkSettings,
) -> Iterator[tuple[tuple[int, int], socket.socket]]:
    """Of each pair, the higher rank dials."""
    for peer, purpose in itertools.product(sorted(wanted), _PURPOSES):
        if peer < rank:
            yield (peer, purpose), _dial(rank, peer, purpose, peers, credentials, settings)


def _dial(
    rank: int,
    peer: int,
    purpose: int,
    peers: list[PeerInfo],
    credentials: Credentials,
    settings: LinkSettings,
) -> socket.socket:
    info = peers[peer]
    timeout = min(settings.timeout, _DIAL_SECONDS)
    if info["memory"] and info["memory"] == peers[rank]["memory"]:
        with swallowed(logger, f"dialling rank {peer} on this host, before TCP", OSError):
            return dial(info["local"], credentials, rank, purpose, timeout)
    # Behind NAT, a rank's own address means nothing elsewhere, but the one that the driver saw may.
    errors = []
    for host in dict.fromkeys([info["host"], info.get("seen_at") or info["host"]]):
        try:
            return dial((host, info["port"]), credentials, rank, purpose, timeout)
        except OSError as error:
            errors.append(error)
    raise UnreachableError(
        f"Rank {rank} ({peers[rank]['host']}) could not reach rank {peer} on "
        f"{info['hostname']} at {info['host']} port {info['port']}: {errors[0]}. If the address is "
        "wrong, set spark.sparktrain.interface. If a firewall is in the way, open "
        "spark.sparktrain.portRange, or use DistBelief, or workers=1.",
        rank=peer,
    )


def _await_callers(
    rank: int,
    wanted: set[int],
    sockets: _Sockets,
    admitted: _Callers,
    peers: list[PeerInfo],
    timeout: float,
) -> None:
    deadline = time.monotonic() + timeout
    while missing := set(itertools.product(wanted, _PURPOSES)) - sockets.keys():
        try:
            peer, purpose, sock = admitted.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            peer = min(missing)[0]
            raise CollectiveTimeoutError(
                f"Rank {peer} ({peers[peer]['host']}) did not connect to rank {rank} "
                f"({peers[rank]['host']} port {peers[rank]['port']}) within {timeout:g} s. If a "
                "firewall is in the way, open spark.sparktrain.portRange, or use DistBelief, or "
                "workers=1.",
                rank=peer,
            ) from None
        if (peer, purpose) in missing:
            sockets[peer, purpose] = sock
        else:
            sock.close()


def _links(
    rank: int, sockets: _Sockets, regions: _Regions, settings: LinkSettings
) -> dict[int, SocketLink]:
    return {
        peer: SharedMemoryLink(sock, rank, peer, settings.segment_bytes, regions)
        if sock.family == socket.AF_UNIX
        else SocketLink(sock, rank, peer, settings.segment_bytes)
        for (peer, purpose), sock in sockets.items()
        if purpose == _DATA
    }


def _mesh(
    topology: Topology,
    sockets: _Sockets,
    regions: _Regions,
    peers: list[PeerInfo],
    settings: LinkSettings,
) -> Mesh:
    rank = topology.rank
    data = {peer: sockets[peer, _DATA] for peer in topology.peers()}
    local = {peer: sock for peer, sock in data.items() if sock.family == socket.AF_UNIX}
    mailboxes = _swap_mailboxes(rank, local, settings.timeout)
    links = _links(rank, sockets, regions, settings)
    for peer, (inbox, outbox) in mailboxes.items():
        links[peer].inbox, links[peer].outbox = inbox, outbox
    names = [info["host"] for info in peers]
    alarms = Alarms(rank, {peer: sockets[peer, _ALARM] for peer in links}, names)
    crowd = sum(info["machine"] == peers[rank]["machine"] for info in peers)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Mesh(
        topology,
        links,
        alarms,
        regions,
        timeout=settings.timeout,
        has_own_core=crowd <= (cores or 1),
    )


def _swap_mailboxes(
    rank: int, sockets: dict[int, socket.socket], timeout: float
) -> dict[int, tuple[Array, Array]]:
    """Our inbox in shared memory and the peer's, by peer. Without both, a pair uses its socket."""
    inboxes, pairs = {}, {}
    try:
        for peer, sock in sockets.items():
            sock.settimeout(timeout or None)
            inboxes[peer] = inbox = _new_inbox()
            socket.send_fds(sock, [b"m"], [inbox.descriptor] if inbox else [])
        for peer, sock in sockets.items():
            _, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
            for descriptor in descriptors:
                if inbox := inboxes[peer]:
                    pairs[peer] = inbox.bytes, shared_memory.map_for_writing(descriptor)
                os.close(descriptor)
    except OSError as error:
        raise CollectiveError(
            f"Rank {rank} lost rank {peer} while they were connecting: {error}.", rank=peer
        ) from None
    return pairs


def _new_inbox() -> shared_memory.Region | None:
    if library.active():
        with swallowed(logger, "allocating a mailbox", OSError):
            return shared_memory.Region(CONTENTS_AT + INLINE_BYTES)
    return None
