"""Hosts on one machine: network namespaces on a private switch, with links of a set speed.

Needs root and iproute2. The switch has a namespace of its own, so the machine's interfaces and
routes are never touched.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str) -> list[str]:
        """A command line that runs `words` on this host."""
        return ["ip", "netns", "exec", self.namespace, *words]

    def shape(self, bits_per_second: float) -> None:
        """Limit what it sends."""
        _shape(self.namespace, INTERFACE, bits_per_second)

    def shape_inbound(self, bits_per_second: float) -> None:
        """Limit what the switch passes to it, which matters where several hosts send to one."""
        switch, _, at = self.namespace.rpartition("-")
        _shape(switch, f"port{at}", bits_per_second)

    def bytes_sent(self) -> int:
        """The kernel's count for the host's interface, headers included."""
        shown = _run(f"ip -n {self.namespace} -json -stats link show {INTERFACE}")
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def network(count: int, bits_per_second: float | None = None) -> Iterator[list[Host]]:
    """`count` hosts that reach only each other. Each sends at most `bits_per_second`."""
    switch = f"sparktrain-{secrets.token_hex(3)}"
    hosts = [Host(f"{switch}-{at}", f"10.213.0.{at + 1}") for at in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add name switch up type bridge")
        for at, host in enumerate(hosts):
            _plug_in(host, switch, f"port{at}")
            if bits_per_second:
                host.shape(bits_per_second)
        yield hosts


def _plug_in(host: Host, switch: str, port: str) -> None:
    inside = f"ip -n {host.namespace}"
    _run(f"{inside} link add {INTERFACE} type veth peer name {port} netns {switch}")
    _run(f"ip -n {switch} link set {port} master switch up")
    _run(f"{inside} address add {host.address}/24 dev {INTERFACE}")
    _run(f"{inside} link set {INTERFACE} up")
    _run(f"{inside} link set lo up")


def _shape(namespace: str, interface: str, bits_per_second: float) -> None:
    bucket = f"tbf rate {bits_per_second:.0f}bit burst 128kb latency 50ms"
    _run(f"tc -n {namespace} qdisc replace dev {interface} root {bucket}")


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed, and needs root: {done.stderr.strip()}")
    return done.stdout
