"""The driver's end of the links, for a driver that tasks can't dial, such as a Connect client.

A *relay* is a `DriverServer` on a machine that they can dial. The ranks meet there, and leave their
heartbeats, progress and failures, which the driver then polls for. No weights pass through it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.connections import Listener, dial
from sparktrain.collective.rendezvous.security import Credentials, read_into
from sparktrain.runtime.failures import TAG, DriverLinkError, Failure
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.link.linked_tasks import LinkedTasks, TaskState
from sparktrain.runtime.link.messages import Message

logger = logging.getLogger(__name__)

# Runs a function in some process on the relay's machine, and returns its result, which is JSON.
CallThere: TypeAlias = Callable[[Callable[[], Any]], Any]

_POLL_SECONDS, _FIRST_POLL_SECONDS = 1.0, 0.05
_START_SECONDS = 60.0  # a new process there imports first
_ANSWER_SECONDS = 10.0
_TIMES = "heard_at", "dropped_at", "copied_at"


class Relay(LinkedTasks):
    """The driver's copy of what a relay knows. One call runs the relay, and further ones poll it.

    Args:
        make_server: It is called on the relay's machine.
        lifetime: The seconds after which a relay that nobody polls ends, as when its driver dies.
    """

    def __init__(
        self, call: CallThere, make_server: Callable[[], DriverServer], lifetime: float
    ) -> None:
        super().__init__()
        self.address, self.tasks = None, {}
        self._call, self._post = call, _Post()
        self._events_taken = self._copies = self._heard = 0
        self._counting: float | None = None
        self._polling = threading.Lock()
        self._closed = threading.Event()
        self._error: Exception | None = None
        host = partial(_host, make_server, self._post, max(lifetime, _START_SECONDS))
        self._threads = _start_thread(self._keep_polling), _start_thread(partial(self._run, host))
        try:
            self._await_address()
        except BaseException:
            self.close()
            raise

    def is_drained(self) -> bool:
        if self.events.empty():
            self._try_poll()
        return self.events.empty()

    def count_heard(self, seconds: float) -> int:
        self._counting = seconds
        return self._heard

    def count_copies(self) -> int:
        return self._copies

    def close(self) -> None:
        """A call on a dead network is tried again for minutes, so only threads make them here."""
        self._closed.set()
        deadline = time.monotonic() + _ANSWER_SECONDS
        # A relay that was still starting hears of no end, and ends with its lifetime.
        for thread in self._threads if self.address else self._threads[:1]:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, host: Callable[[], None]) -> None:
        try:
            self._call(host)
        except Exception as error:  # a gateway may end a long call, and the relay then goes on
            logger.info("The call that runs the relay has failed: %s", error)
            self._error = error

    def _await_address(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.address:
            time.sleep(_FIRST_POLL_SECONDS / 5)
            if not self.address and (self._error or time.monotonic() > deadline):
                said = str(self._error or "it gave no answer")
                failure = Failure.find(said, TAG)  # as when its Python can't import us
                why = failure.message if failure else " ".join(said.split())[:300].rstrip(".")
                raise DriverLinkError(f"The server could not run a relay for the workers: {why}")

    def _keep_polling(self) -> None:
        while not self._closed.wait(_POLL_SECONDS if self.address else _FIRST_POLL_SECONDS):
            self._try_poll()
        self._try_poll()  # which ends the relay

    def _try_poll(self) -> None:
        """If polls keep failing, the tasks seem silent, and there is a deadline for that."""
        with self._polling, swallowed(logger, "polling the relay", Exception):
            request = {
                "taken": self._events_taken,
                "recalled": self.recalled,
                "counting": self._counting,
                "is_last": self._closed.is_set(),
            }
            self._counting = None
            if answer := self._call(partial(self._post.ask, request)):
                self._take(answer)

    def _take(self, answer: Message) -> None:
        shift = time.monotonic() - answer["now"]
        tasks = {}
        for number, state in answer["tasks"]:
            times = {name: state[name] + shift for name in _TIMES if state[name] is not None}
            tasks[number] = TaskState(**state | times)
        # Events first, since they may say why a task has gone.
        for event in answer["events"]:
            self.events.put(Failure.find(event) if isinstance(event, str) else event)
        self._events_taken += len(answer["events"])
        self.address, self.tasks = tuple(answer["address"]), tasks
        self._copies, self._heard = answer["copies"], answer.get("heard", self._heard)


@dataclass(frozen=True)
class _Post:
    """Where a poll finds the relay: a socket with no file, which only its machine can reach."""

    name: str = field(default_factory=lambda: f"\0sparktrain-{secrets.token_hex(16)}")
    credentials: Credentials = field(default_factory=Credentials.create)

    def ask(self, request: Message) -> Message | None:
        """None means that the relay is not there, or not yet."""
        with (
            contextlib.suppress(OSError),
            dial(self.name, self.credentials, 0, 0, _ANSWER_SECONDS) as sock,
        ):
            sock.sendall(b"".join(messages.encode(request)))
            return messages.read_message(partial(read_into, sock))
        return None


def _host(make_server: Callable[[], DriverServer], post: _Post, lifetime: float) -> None:
    """Be the relay, until the last poll."""
    polls: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
    with make_server() as server, contextlib.suppress(queue.Empty):
        listening = socket.create_server(post.name, family=socket.AF_UNIX)
        listener = Listener([listening], post.credentials, lambda *caller: polls.put(caller[2]))
        with contextlib.closing(listener):
            news, is_last = _News(server), False
            while not is_last:
                with polls.get(timeout=lifetime) as sock, contextlib.suppress(OSError):
                    request = messages.read_message(partial(read_into, sock))
                    is_last = request["is_last"]
                    sock.sendall(b"".join(messages.encode(news.answer(request))))


class _News:
    """It keeps each event until a poll says that it was taken, since an answer may be lost."""

    def __init__(self, server: DriverServer) -> None:
        self._server = server
        self._events: list[Any] = []
        self._dropped = 0

    def answer(self, request: Message) -> Message:
        server, names = self._server, [one.name for one in dataclasses.fields(TaskState)]
        server.recalled = request["recalled"]
        tasks = [
            (at, {x: getattr(one, x) for x in names}) for at, one in server.tasks.copy().items()
        ]
        del self._events[: request["taken"] - self._dropped]
        self._dropped = request["taken"]
        while not server.events.empty():
            if event := server.events.get():
                self._events.append(event.encode() if isinstance(event, Failure) else event)
        answer = {
            "address": server.address,
            "now": time.monotonic(),
            "tasks": tasks,
            "copies": server.count_copies(),
            "events": self._events,
        }
        if request["counting"] is not None:
            answer["heard"] = server.count_heard(request["counting"])
        return answer


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="sparktrain-relay", daemon=True)
    thread.start()
    return thread
