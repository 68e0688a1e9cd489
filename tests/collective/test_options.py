"""Hints, deadlines, background operations, and ranks that disagree."""

import itertools
import threading
import time

import numpy as np
import pytest

import sparktrain as st
from tests.ranks import on_ranks, run_ranks

transports = pytest.mark.parametrize("shared_memory", [False, True])


def hinted(hint):
    return st.AllReduceOptions(communication_hint=hint)


@pytest.mark.parametrize(("hint", "peers"), [("ring", 1), ("halving_doubling", 5)])
def test_a_hint_beats_the_algorithm_of_the_ops(hint, peers):
    def work(group):
        ops = st.AllReduceCrossTowerOps(group, algorithm="hierarchical")
        ops.reduce("SUM", np.ones(80), options=hinted(hint))
        return sum(link.bytes_sent > 0 for link in group.engine.mesh.links.values())

    assert run_ranks(8, work) == [peers] * 8


def test_nccl_falls_back_with_a_notice_outside_a_fit():
    options = st.AllReduceOptions(communication_hint="NCCL")
    with pytest.warns(UserWarning, match="'nccl' carries only the gradients of a fit"):
        assert run_ranks(2, lambda group: group.all_reduce(np.ones(1), options=options)) == [2, 2]


@pytest.mark.parametrize(
    "bad", [{"communication_hint": "rings"}, {"timeout_seconds": -1}, {"wait_for": [3]}]
)
def test_bad_options_are_refused(bad):
    with pytest.raises(st.ConfigurationError, match=next(iter(bad))):
        st.AllReduceOptions(**bad)


@pytest.mark.parametrize("hint", ["auto", "ring", "hierarchical"])
def test_a_timeout_names_the_silent_rank_and_fails_all_at_once(hint):
    """Only rank 0 has a deadline, and it has no link to the silent rank."""
    failed = threading.Barrier(8, timeout=20)

    def work(group):
        options = st.AllReduceOptions(
            communication_hint=hint, timeout_seconds=0 if group.rank else 1.0
        )
        try:
            if group.rank != 5:
                group.all_reduce(np.ones(64), options=options)
        finally:
            failed.wait()
        group.barrier()

    for error in on_ranks(8, work):
        assert isinstance(error, st.CollectiveTimeoutError)
        assert error.rank == 5
        assert "Rank 5 (127.0.0.1) was silent for 1 s" in str(error)


def test_zero_is_no_limit_and_none_is_the_groups():
    def work(group):
        group.engine.mesh.timeout = 0.2
        time.sleep(0.5 * group.rank)
        group.barrier(options=st.AllReduceOptions(timeout_seconds=0))
        time.sleep(1.0 * group.rank)
        group.all_reduce(np.ones(1))

    assert "silent for 0.2 s while rank 0 waited in all_reduce" in str(on_ranks(2, work)[0])


def test_a_rank_that_shows_progress_is_waited_for():
    def work(group):
        for _ in range(30 * (group.rank == 3)):
            time.sleep(0.05)
            group.engine.mesh.keep_alive()
        return group.all_reduce(np.ones(1))

    assert run_ranks(4, work, timeout=0.8) == [4] * 4


@transports
def test_background_operations_run_in_order_while_the_caller_goes_on(shared_memory):
    queued = threading.Event()

    def work(group):
        assert group.rank == 0 or queued.wait(10)
        x = np.ones(50_000)
        first = group.all_reduce_async(x)
        second = group.all_reduce_async(x, "PRODUCT", options=st.AllReduceOptions(wait_for=[first]))
        assert group.rank or not first.done()
        queued.set()
        group.all_reduce(x)
        assert second.done()
        assert second.wait() is x
        return set(x.tolist())

    assert run_ranks(2, work, shared_memory=shared_memory) == [{8}] * 2


def test_wait_for_holds_an_operation_behind_another_groups():
    handles, started = [], threading.Event()

    def slow(group):
        time.sleep(0.3 * group.rank)
        handles.append(group.all_reduce_async(np.ones(1)))
        started.set()

    def waiting(group):
        group.barrier(options=st.AllReduceOptions(wait_for=handles[:1]))
        return handles[0].done()

    other = threading.Thread(target=run_ranks, args=(2, slow))
    other.start()
    assert started.wait(10)
    assert run_ranks(1, waiting) == [True]
    other.join()


def test_a_handle_raises_its_operations_error():
    errors = on_ranks(2, lambda group: group.all_reduce_async(np.ones(1 + group.rank)).wait())
    assert [type(error) for error in errors] == [st.CollectiveMismatchError] * 2


CALLS = {
    "8 x float64, direct, SUM": lambda group: group.all_reduce(np.ones(8)),
    "9 x float64": lambda group: group.all_reduce(np.ones(9)),
    "8 x int64": lambda group: group.all_reduce(np.ones(8, np.int64)),
    "MAX": lambda group: group.all_reduce(np.ones(8), "MAX"),
    "(0 x float64": lambda group: group.all_reduce(np.ones(0)),
    "900000 x float32": lambda group: group.all_reduce(group.zeros(900_000)),
    "ring": lambda group: group.all_reduce(np.ones(8), options=hinted("ring")),
    "hierarchical": lambda group: group.all_reduce(np.ones(8), options=hinted("hierarchical")),
    "reduce_scatter": lambda group: group.reduce_scatter(np.ones(8)),
    "all_gather": lambda group: group.all_gather(np.ones(8)),
    "root 0": lambda group: group.broadcast(np.ones(8)),
    "root 1": lambda group: group.broadcast(np.ones(8), 1),
    "barrier": lambda group: group.barrier(),
}


@pytest.mark.parametrize(
    ("size", "shared_memory"),
    [(2, True), (3, False), pytest.param(5, True, marks=pytest.mark.slow)],
)
def test_any_two_different_calls_raise_with_both(size, shared_memory):
    for at, (usual, odd) in enumerate(itertools.combinations(CALLS, 2)):

        def work(group, usual=usual, odd=odd, odd_rank=at % size):
            CALLS[odd if group.rank == odd_rank else usual](group)
            group.barrier()  # the root of a broadcast need hear from nobody

        for error in on_ranks(size, work, shared_memory=shared_memory):
            assert isinstance(error, st.CollectiveMismatchError), (usual, odd, error)
            assert usual in str(error)
            assert odd in str(error)


def sparse(group, reduction="SUM"):
    return st.AllReduceCrossTowerOps(group).reduce(reduction, st.SparseRows([1], [[1.0]]))


@pytest.mark.parametrize(
    "work",
    [
        lambda group: group.all_gather(np.ones((2, 2 + group.rank))),
        lambda group: group.all_gather(np.ones(2, ("float32", "int32")[group.rank])),
        lambda group: st.AllReduceCrossTowerOps(group).reduce(
            "SUM", np.ones(((2, 3), (3, 2))[group.rank])
        ),
        lambda group: st.AllReduceCrossTowerOps(group).reduce("SUM", 1.0, st.Device(group.rank)),
        lambda group: sparse(group, ("SUM", "MEAN")[group.rank]),
    ],
)
def test_shapes_destinations_and_sparse_reductions_must_agree(work):
    assert [type(error) for error in on_ranks(2, work)] == [st.CollectiveMismatchError] * 2


@transports
def test_a_rank_that_returns_early_is_named(shared_memory):
    def work(group):
        if group.rank != 2:
            group.all_reduce(group.zeros(500_000))

    results = on_ranks(4, work, shared_memory=shared_memory)
    assert results.pop(2) is None
    assert all("Rank 2 finished while" in str(error) for error in results)


def test_a_farewell_gets_through_a_pile_of_unread_notes():
    gone = threading.Event()

    def work(group):
        if group.rank == 0:
            for _ in range(2000):
                group.engine.mesh._alarms.blame(1, 1)
            group.engine.close(KeyError("colour"))
            return gone.set()
        assert gone.wait(10)
        group.barrier()

    assert "KeyError on rank 0" in str(on_ranks(2, work)[1])


def test_a_ranks_own_error_reaches_the_others_and_every_later_call():
    def work(group):
        if group.rank == 1:
            raise KeyError("colour")
        with pytest.raises(st.CollectiveError):
            group.barrier()
        group.all_reduce(np.ones(1))

    errors = on_ranks(5, work)
    assert isinstance(errors.pop(1), KeyError)
    assert {str(error) for error in errors} == {"KeyError on rank 1 (127.0.0.1): 'colour'"}
