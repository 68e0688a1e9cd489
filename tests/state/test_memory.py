"""L4: a fit that can't fit is refused, with what a worker needs and what it has."""

from types import SimpleNamespace

import pytest
from pyspark.sql import functions

import sparktrain as st
from sparktrain import optim
from sparktrain.runtime import memory
from sparktrain.runtime.base import Places
from sparktrain.strategies.ring.membership import Membership
from tests.runtime.fits import Recorder
from tests.state.fits import COLUMNS, frame, network, rows, trainer

TERABYTES = {"layers": network(ids=2**34, width=16, sharded=False), "optimizer": optim.Adagrad(0.1)}
REFUSAL = r"needs 4096.0 GiB of memory \(2048.0 GiB of weights.*but has [\d.]+ GiB: the machine"


def unreadable(spark):
    return frame(spark).withColumn("label", functions.raise_error("a row was read").cast("double"))


@pytest.mark.parametrize("strategy", [None, st.RingAllReduce(workers=2), st.DistBelief()], ids=repr)
def test_a_table_that_no_worker_can_hold_is_refused_before_any_row_is_read(
    spark, tmp_path, strategy
):
    with pytest.raises(st.ConfigurationError, match=REFUSAL):
        trainer(**TERABYTES, strategy=strategy).fit(
            unreadable(spark), checkpoint=tmp_path, **COLUMNS
        )


def test_it_is_refused_without_spark_too():
    with pytest.raises(st.ConfigurationError, match=REFUSAL):
        trainer(**TERABYTES).fit(rows(), **COLUMNS)


@pytest.fixture
def small_machine(monkeypatch):
    """As the driver hears of it, it holds two workers of the tests' fit, which needs 1.1 MiB."""
    monkeypatch.setattr(memory, "_LEAST_PLANNED_BYTES", 0)
    limits = [memory.Limit(3 * 2**20, "here", "the machine")]
    monkeypatch.setattr(memory.MemoryPlan, "_limits", limits)


def test_workers_that_share_a_machine_must_fit_together(spark, small_machine):
    with pytest.raises(st.ConfigurationError, match=r"3 MiB for 3 workers. Put at most 2 there"):
        trainer(workers=3).fit(unreadable(spark), **COLUMNS)


def test_a_default_worker_count_is_what_fits(spark, small_machine):
    recorder, options = Recorder(), COLUMNS | {"batch_size": 2000}
    trainer(strategy=None).fit(frame(spark, rows(4000)), callbacks=[recorder], **options)
    assert recorder.settings["workers"] == 2


def test_the_workers_of_an_executor_share_its_container():
    """Two pods of 8 GiB on large machines, and workers of 3 GiB."""
    limits = [
        memory.Limit(2**40, "node", "the machine"),
        memory.Limit(2**33, "pod", "its pod", True),
    ]
    cluster = SimpleNamespace(places=lambda: Places(3, 2), empty_partitions=range)
    cluster.map = lambda *_: [limits]
    plan = memory.MemoryPlan(cluster, memory.Demand(3 * 2**30, 0, 0, 0))
    assert plan.most_workers(8) == 4
    plan.require(4)
    with pytest.raises(st.ConfigurationError, match=r"its pod allows 8\.0 GiB for 3 workers"):
        plan.require(5)


def test_ranks_check_their_own_machines_before_they_allocate(monkeypatch):
    """The driver has heard of a larger one."""
    monkeypatch.setattr(memory.MemoryPlan, "_limits", [memory.Limit(2**60, "other", "another")])
    with pytest.raises(st.ConfigurationError, match=REFUSAL + r".* for 2 workers"):
        trainer(**TERABYTES, workers=2).fit(rows(), **COLUMNS)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_counts(tmp_path, monkeypatch, name):
    groups = "0::/pod/worker\n" if name == "memory.max" else "4:memory:/pod/worker\n3:cpu:/\n"
    (tmp_path / "own").write_text(groups)
    folder, _, file = name.rpartition("/")
    for group, text in {"pod": "1000\n", "pod/worker": "max\n"}.items():
        (tmp_path / folder / group).mkdir(parents=True)
        (tmp_path / folder / group / file).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert [one.nbytes for one in memory.own_limits() if "container" in one.source] == [1000]


def test_sharded_tables_need_executors_and_not_slots():
    """Pods of 3 GiB with 4 slots each, and tables of 10 GiB. Then one pod is lost."""
    cluster = SimpleNamespace(places=lambda: Places(4, 4), empty_partitions=range)
    cluster.map = lambda *_: [[memory.Limit(3 * 2**30, "pod", "its pod", True)]]
    plan = memory.MemoryPlan(cluster, memory.Demand(0, 0, 0, 0, 10 * 2**30))
    assert (plan.fewest_workers(16), plan.most_workers(5)) == (4, 4)
    assert (plan.holds_tables(16), plan.fewest_workers(16, headroom=1.5)) == (True, 4)
    cluster.places = lambda: Places(3, 3)
    assert not plan.holds_tables(16)


@pytest.mark.parametrize(("executors", "workers"), [([2, 2, 2, 3], 3), ([2], None)])
def test_a_ring_waits_for_the_memory_of_lost_executors(executors, workers):
    """Of four executors, the tables need three. Those that are left have slots enough."""
    counts = [4]
    cluster = SimpleNamespace(empty_partitions=range, slots=lambda: 8, most_slots=lambda: 8)
    cluster.places = lambda: Places(*[counts.pop(0) if counts[1:] else counts[0]] * 2)
    cluster.map = lambda *_: [[memory.Limit(2**32, "pod", "its pod", True)]]
    cluster.settings = SimpleNamespace(slot_timeout=60 if workers else 0.3)
    cluster.platform = SimpleNamespace(allocates_dynamically=False, is_spark=True)
    plan = memory.MemoryPlan(cluster, memory.Demand(0, 0, 0, 0, 10 * 2**30))
    membership = Membership(cluster, 4, 1, plan)
    membership._expected = 4
    assert membership.choose(None, linked=False) == 4
    counts[:] = executors
    if workers:
        assert (membership.choose(None, linked=False), membership.lacks_workers) == (3, False)
    else:
        with pytest.raises(st.ClusterError, match="too little memory for the sharded tables"):
            membership.choose(None, linked=False)
