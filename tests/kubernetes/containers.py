"""Containers without an engine: namespaces, and a root folder made of read-only mounts."""

import contextlib
import itertools
import os
import shlex
import subprocess
from pathlib import Path

import psutil

GATEWAY = "10.244.0.1"
USER = 185  # as in Spark's images
_numbers = itertools.count(2)


def make_network():
    """The bridge that joins the containers to each other, and to the API server."""
    assert os.getpid() == 1, "These tests need namespaces of their own. Run `make test-kubernetes`."
    _run("mount -t tmpfs tmpfs /run")  # where `ip netns` keeps its names
    _run("ip link set lo up")
    _run("ip link add name pods up type bridge")
    # Or else the bridge's hardware address would change with its ports.
    _run("ip link set pods address 02:00:00:00:00:01")
    _run(f"ip address add {GATEWAY}/24 dev pods")


class Container:
    """It has its own address, host name, processes and files, and doesn't run as root."""

    def __init__(self, name, folder):
        number = next(_numbers)
        self.name, self.address = name, f"{GATEWAY.removesuffix('.1')}.{number}"
        self.folder, self.root, self.log = folder, folder / "root", folder / "log"
        self._network, self._process = f"pod{number}", None
        self.root.mkdir(parents=True)
        self.log.touch()
        inside = f"ip -n {self._network}"
        _run(f"ip netns add {self._network}")
        _run(f"ip link add {self._network} type veth peer name eth0 netns {self._network}")
        _run(f"ip link set {self._network} master pods up")
        _run(f"{inside} address add {self.address}/24 dev eth0")
        _run(f"{inside} link set eth0 up")
        _run(f"{inside} link set lo up")

    def start(self, command, environment, layers, volumes, hosts):
        """`layers` and `volumes` map its paths to ours, and it can't write to the layers."""
        own_files = {
            "hosts": "".join(
                f"{address} {name}\n"
                for name, address in (
                    {"localhost": "127.0.0.1", self.name: self.address} | hosts
                ).items()
            ),
            "passwd": f"spark:x:{USER}:0::/nonexistent:/bin/false\n",
        }
        for name, text in own_files.items():
            (self.folder / name).write_text(text)
        layers = layers | {f"/etc/{name}": self.folder / name for name in own_files}
        for name in ("tmp", "work"):
            writable(self.root / name)
        steps = [
            ["hostname", self.name[:63]],
            *(self._mount(path, source, "--bind", "-r") for path, source in layers.items()),
            *(self._mount(path, source, "--bind") for path, source in volumes.items()),
            self._mount("/dev", "/dev", "--bind"),
            self._mount("/dev/shm", "shm", "-t", "tmpfs", "-o", "size=64m"),
            self._mount("/proc", "proc", "-t", "proc"),
            self._mount("/sys", "sys", "-t", "sysfs", "-r"),
        ]
        variables = (f"{name}={value}" for name, value in environment.items())
        enter = "exec", "chroot", f"--userspec={USER}:0", str(self.root)
        steps.append([*enter, "env", "-i", "--chdir=/work", *variables, *command])
        script = "\n".join(map(shlex.join, steps))
        apart = "unshare --mount --uts --ipc --pid --fork --kill-child"
        with self.log.open("w") as log:
            self._process = psutil.Popen(
                [*f"ip netns exec {self._network} {apart} sh -ec".split(), script],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def exit_code(self):
        """None while it runs."""
        return self._process.poll()

    def signal(self, number):
        """Signal its first process. When that ends, the kernel kills the others."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in self._process.children():
                first.send_signal(number)

    def execute(self, command):
        """Start a further command inside it."""
        (first,) = self._process.children()
        enter = f"nsenter --target {first.pid} --pid --mount --root --wd".split()
        return subprocess.Popen([*enter, *command])

    def listening(self):
        """What `ss` says of its listening TCP sockets, one a line."""
        return _run(f"ip netns exec {self._network} ss -Hltnp").splitlines()

    def unplug(self):
        """From now on its peers get no answer, not even a reset."""
        _run(f"ip link set {self._network} down")

    def _mount(self, path, source, *options):
        target = self.root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_file():
            target.touch()
        else:
            target.mkdir(exist_ok=True)
        return ["mount", *options, str(source), str(target)]


def writable(folder):
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)
    return folder


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, f"`{command}` failed: {done.stderr}"
    return done.stdout
