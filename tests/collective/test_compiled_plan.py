"""Prepared operations that run again and again give what a single call gives."""

import time

import numpy as np
import pytest

import sparktrain as st
from sparktrain.collective.engine import OpConfig
from sparktrain.collective.transport import mesh
from sparktrain.collective.transport.compiled_plan import CompiledPlan, _Move
from tests.ranks import on_ranks, run_ranks


@pytest.fixture
def endings(monkeypatch):
    """For each use of a compiled plan, whether it reached the end of its plan."""
    seen, follow = [], CompiledPlan.follow

    def noting(self, *arguments):
        seen.append(not (left := follow(self, *arguments)))
        return left

    monkeypatch.setattr(CompiledPlan, "follow", noting)
    monkeypatch.setattr(mesh, "_SPIN_SECONDS", 0.2)
    return seen


@pytest.mark.parametrize(
    ("length", "hosts"), [(5, "aaa"), (40_001, "aaa"), (1024, "abc"), (1024, "aab")]
)
@pytest.mark.parametrize("algorithm", ["auto", "ring", "halving_doubling"])
@pytest.mark.parametrize("size", [2, 3])
def test_repeats_have_the_bits_of_single_calls(endings, size, algorithm, length, hosts):

    def work(group):
        group.engine.mesh._has_own_core = True
        shared, config = (
            group.zeros(length, "float32"),
            OpConfig(algorithm=algorithm, settles=False),
        )
        again = group.engine.prepare("all_reduce", shared, config)
        for turn in range(5):
            shared[:] = plain = np.random.default_rng([turn, group.rank]).random(length, "float32")
            time.sleep(0.3 * (turn == 3 and group.rank == 1))  # the others leave the plan
            again()
            group.engine.all_reduce(plain, OpConfig(algorithm=algorithm))
            assert shared.tobytes() == plain.tobytes()

    run_ranks(size, work, hosts=hosts)
    assert False in endings
    assert True in endings or (size == 3 and algorithm != "ring")  # there, spans wrap around


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("fault", ["disagrees", "raises", "stalls"])
def test_a_fault_in_a_repeat_is_named(endings, fault, hosts):
    def work(group):
        group.engine.mesh._has_own_core = True
        again = group.engine.prepare("all_reduce", np.ones(4), OpConfig())
        for _ in range(3):
            again()
        if group.rank == 0:
            again()
        elif fault == "raises":
            raise ZeroDivisionError("rank 1's own complaint")
        elif fault == "stalls":
            time.sleep(2)
        else:
            group.all_reduce(np.ones(4), st.Reduction.MAX)

    named = {"disagrees": "MAX", "raises": "own complaint", "stalls": "silent for 1 s"}
    assert named[fault] in str(on_ranks(2, work, hosts=hosts, timeout=1)[0])
    assert endings.count(True) == 4


def count_up(group, turns=20):
    group.engine.mesh._has_own_core = True
    for turn in range(turns):
        summed = group.all_reduce(np.arange(1024, dtype="float32") * turn + group.rank)
        assert summed.tolist() == (np.arange(1024) * turn * 2 + 1).tolist()


def test_with_kernels_ranks_on_a_host_repeat_without_their_socket(
    endings, uses_kernels, monkeypatch
):
    by_socket, send = [], _Move._send
    monkeypatch.setattr(_Move, "_send", lambda *call: by_socket.append(1) or send(*call))
    monkeypatch.setattr(mesh, "_SPIN_SECONDS", 20)
    run_ranks(2, count_up)
    assert endings == [True] * 2 * 19
    assert len(by_socket) == (0 if uses_kernels else 2 * 19)


def test_a_rank_without_a_mailbox_is_reached_by_socket(endings):
    def work(group):
        if group.rank:
            (link,) = group.engine.mesh.links.values()
            link.inbox = link.outbox = None
        count_up(group)

    run_ranks(2, work)
    assert True in endings


class Stingy:
    """A socket that takes only part of what it is given."""

    def __init__(self, sock):
        self._socket = sock

    def send(self, data):
        return self._socket.send(data[:1000])

    def __getattr__(self, name):
        return getattr(self._socket, name)


def test_a_frame_that_was_sent_in_part_is_finished(endings):
    def work(group):
        if group.rank:
            (link,) = group.engine.mesh.links.values()
            link.socket = Stingy(link.socket)
        count_up(group)

    run_ranks(2, work, shared_memory=False)
    assert endings.count(False) >= 19


def test_a_repeated_all_reduce_is_not_mistaken_for_a_like_one():
    def work(group):
        for turn in range(3):
            for reduction, expected in (("sum", 3), ("max", 2), ("mean", 1.5)):
                for dtype in ("float32", "float64"):
                    whole = np.full((2, 6), (group.rank + 1) * turn, dtype)
                    for array in (whole.copy(), whole.T.copy(), whole.copy().T, whole[:, ::2]):
                        assert group.all_reduce(array, reduction) is array
                        assert (array == expected * turn).all()
        with pytest.raises(st.ConfigurationError, match="read-only"):
            group.all_reduce(np.frombuffer(bytes(12 * 8)), "sum")

    run_ranks(2, work)
