"""Faults that strike a `Standalone` cluster at chosen moments of whatever the driver is doing."""

import collections
import contextlib
import re
import socket
import threading
import time
from unittest import mock

import psutil

from sparktrain.report.reporter import Reporter
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.spark.jobs import SparkJob
from sparktrain.strategies.distbelief.updates import RoundUpdates

KINDS = "SIGKILL", "SIGSTOP", "a lost executor", "a dropped link"
# The start of each job is a phase too, by the job's description.
PHASES = {
    "rendezvous": (DriverServer, "_swap"),
    "a snapshot's transfer": (DriverServer, "_assemble"),
    "training": (Reporter, "progress"),
    "an update's arrival": (RoundUpdates, "extend"),
}
_MOST_DELAY = 0.6  # from the start of a job


class Faults(contextlib.ExitStack):
    """Strikes once with each of `kinds`, at one of the `moments` that a calm fit has `seen`.

    A fault that finds no victim at its moment waits for the first one.

    Attributes:
        seen: How often each phase has come.
        fired: The kind and the phase of each fault that has struck.
        pauses: The kind of each fault that alone made training restart, and the seconds it cost.
    """

    def __init__(self, cluster, rng, kinds=(), moments=None):
        super().__init__()
        self.seen, self.fired, self.pauses = collections.Counter(), [], []
        self._unanswered, self._has_restarted = [], False
        self._cluster = cluster
        self._sockets, self._threads, self._stopped = [], [], []
        self._phase, self._ended = None, threading.Event()
        self._planned = collections.defaultdict(list)
        for kind in kinds:
            phase = rng.choice(sorted(moments))
            occasion = rng.randrange(moments[phase])
            delay = 0 if phase in PHASES else rng.uniform(0, _MOST_DELAY)
            self._planned[phase, occasion].append((kind, delay, rng.random()))

    def __enter__(self):
        self.callback(self._end)
        for phase, (owner, method) in PHASES.items():
            self._before(owner, method, lambda *_, phase=phase: self._reach(phase))
        self._before(SparkJob, "__init__", self._start_job)
        self._before(Reporter, "event", self._note_event)
        self._before(Reporter, "progress", self._note_progress)
        self._before(DriverServer, "_admit", lambda *arguments: self._sockets.append(arguments[-1]))
        return self

    def _before(self, owner, method, hook):
        original = getattr(owner, method)

        def hooked(*arguments, **keywords):
            hook(*arguments)
            return original(*arguments, **keywords)

        self.enter_context(mock.patch.object(owner, method, hooked))

    def _start_job(self, job, jvm, description, *_):
        if not description.startswith("looking for frozen"):  # which a calm fit may not do again
            self._reach(re.sub(r" from step \d+| \d+", "", description))

    def _note_event(self, reporter, kind, step, message):
        self._has_restarted |= kind == "restart" and step > 0

    def _note_progress(self, *_):
        if self._has_restarted:
            if len(self._unanswered) == 1:
                ((kind, struck_at),) = self._unanswered
                self.pauses.append((kind, time.monotonic() - struck_at))
            self._unanswered, self._has_restarted = [], False

    def _reach(self, phase):
        self._phase = phase
        self.seen[phase] += 1
        for kind, delay, draw in self._planned.pop((phase, self.seen[phase] - 1), ()):
            thread = threading.Thread(target=self._strike, args=(kind, delay, draw))
            self._threads.append(thread)
            thread.start()
            thread.join(0 if delay else 0.5)

    def _strike(self, kind, delay, draw):
        while not self._ended.wait(delay):
            delay = 0.02
            with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
                victims = self._victims(kind)
                victim = victims[int(draw * len(victims))]
                if kind == "a dropped link":
                    victim.shutdown(socket.SHUT_RDWR)
                elif kind == "SIGSTOP":
                    victim.suspend()
                    self._stopped.append(victim)
                else:
                    victim.kill()
                self.fired.append((kind, self._phase))
                if kind != "a dropped link":
                    self._unanswered.append((kind, time.monotonic()))
                print(f"    {kind} in {self._phase}", flush=True)
                return

    def _victims(self, kind):
        if kind == "a dropped link":
            return [sock for sock in self._sockets if sock.fileno() != -1]
        if kind == "a lost executor":
            return self._cluster.executors()
        return [one for one in self._cluster.python_workers() if one not in self._stopped]

    def _end(self):
        self._ended.set()
        for thread in self._threads:
            thread.join()
        for process in self._stopped:  # so that none is left behind, or strikes the next fit
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
