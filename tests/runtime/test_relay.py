"""A relay and its driver on real sockets. The calls between them are plain ones, through JSON."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.runtime.failures import DriverLinkError, Failure
from sparktrain.runtime.link import relay as relays
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.link.driver_server import DriverServer
from tests.cluster.standalone import wait_until

CREDENTIALS = Credentials.create()


def make_server():
    listening = socket.create_server(("127.0.0.1", 0))
    return DriverServer((listening, listening.getsockname()), CREDENTIALS, ranks=2)


class Calls:
    """Loses the answers of as many calls as `losing` says."""

    losing = 0

    def __call__(self, function):
        answer = json.loads(json.dumps(function()))
        if answer and self.losing:
            self.losing -= 1
            raise ConnectionError("the answer was lost")
        return answer


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(relays, "_POLL_SECONDS", 0.01)


def dial(relay, rank):
    return contextlib.closing(DriverClient(relay.address, CREDENTIALS, rank, 7 + rank, 5.0))


def relay_threads():
    return [one for one in threading.enumerate() if one.name == "sparktrain-relay"]


def test_ranks_meet_and_are_recalled():
    with relays.Relay(Calls(), make_server, 60) as relay, dial(relay, 0) as a, dial(relay, 1) as b:
        with ThreadPoolExecutor() as pool:
            met = list(pool.map(lambda link: link.swap("peers", {"port": id(link)}), (a, b)))
        assert [[info["port"] for info in infos] for infos in met] == [[id(a), id(b)]] * 2
        relay.recalled = True
        wait_until(lambda: a.ask("alive", advanced=True)["recalled"])
        b.close()
        wait_until(lambda: relay.tasks[1].dropped_at)
        assert (relay.tasks[0].attempt, relay.tasks[0].dropped_at) == (7, None)
    assert relay_threads() == []


def test_every_event_arrives_once_and_in_order_though_answers_are_lost():
    calls, failure = Calls(), Failure("WorkerError", "no", 0, "host")
    with relays.Relay(calls, make_server, 60) as relay, dial(relay, 0) as link:
        for step in range(3):
            calls.losing = 2
            link.tell("progress", update=step)
            wait_until(lambda: not calls.losing)
        link.ask("end", failure=failure.encode())
        events = []
        while not relay.is_drained():
            events.append(relay.events.get())
    assert [*(event["update"] for event in events[:-1]), events[-1]] == [0, 1, 2, failure]


def test_on_a_dead_network_neither_end_waits_for_the_other(monkeypatch):
    monkeypatch.setattr(relays, "_START_SECONDS", 1.0)
    monkeypatch.setattr(relays, "_ANSWER_SECONDS", 0.5)
    is_up = threading.Event()

    def call(function):
        is_up.wait()
        return function()

    is_up.set()
    with relays.Relay(call, make_server, 0) as relay:
        is_up.clear()
    wait_until(lambda: len(relay_threads()) < 2)  # but for the poll that hangs
    with dial(relay, 0) as link, pytest.raises(DriverLinkError):
        link.connect()
    is_up.set()


def test_a_server_that_refuses_is_quoted():
    def refuse(function):
        raise PermissionError("Refused:\n  no Python here.")

    with pytest.raises(
        DriverLinkError, match=r"could not run a relay .*: Refused: no Python here$"
    ):
        relays.Relay(refuse, make_server, 60)
