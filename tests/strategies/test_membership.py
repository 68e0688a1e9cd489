"""A ring that shares its cluster. Local mode stands in for dynamic allocation here."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, triggers
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.ml.fit import strategy_for
from sparktrain.ml.options import Options
from sparktrain.runtime import slots
from sparktrain.runtime.base import Platform
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.strategies.ring import membership
from tests.problems import assert_close, bits, classes, mlp
from tests.runtime.fits import Recorder, another_job, frame, trainer
from tests.spies import Dies, Identity, Paced, Raises


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(600))


@pytest.fixture
def no_barrier(monkeypatch):
    monkeypatch.setattr(Platform, "allocates_dynamically", True)


def fit(df, layer, strategy, *callbacks):
    fitting = trainer(mlp(layer), strategy=strategy, dtype="float64")
    return fitting.fit(
        df, epochs=20, batch_size=30, validation=df, callbacks=callbacks, verbose=False
    )


@pytest.fixture(scope="module")
def calm(train):
    return fit(train, Identity(), st.RingAllReduce(workers=3))


def messages(model):
    return [event["message"].partition(".")[0] for event in model.history.events]


@pytest.mark.parametrize(
    ("barrier", "steps_per_round"),
    [(True, None), (False, None), pytest.param(True, 4, marks=pytest.mark.slow)],
    ids=["barrier", "no barrier", "brief rounds"],
)
def test_it_starts_on_the_free_slot_and_grows_without_losing_a_step(
    spark, train, calm, configured, tmp_path, monkeypatch, barrier, steps_per_round
):
    class FreesSlots(Recorder):
        def on_progress(self, step, loss):
            super().on_progress(step, loss)
            other.close()

        def on_notice(self, message):
            if message.startswith("Going on with 3"):
                (tmp_path / "quick").touch()

    monkeypatch.setattr(Platform, "allocates_dynamically", not barrier)
    recorder = FreesSlots()
    with contextlib.ExitStack() as other, configured(slotTimeout="2s"):
        other.enter_context(another_job(spark, tmp_path, 3))
        ring = st.RingAllReduce(workers=3, steps_per_round=steps_per_round)
        model = fit(train, Paced(0.1 / (steps_per_round or 1), tmp_path / "quick"), ring, recorder)
    assert messages(model)[-1] == "Going on with 3 workers instead of 1"
    assert {event["kind"] for event in model.history.events} == {"resize"}
    assert 0 < model.history.events[-1]["step"] < 400
    assert recorder.steps == sorted(recorder.steps)
    assert_close(model.weights, calm.weights, 1e-9)
    for name in ("loss", "val_loss", "rows"):
        ours, theirs = ([entry[name] for entry in one.history] for one in (model, calm))
        assert ours == pytest.approx(theirs, abs=1e-9)


@pytest.mark.slow
def test_a_resumed_torch_fit_grows_with_all_of_its_state(
    spark, train, configured, no_barrier, tmp_path
):
    import torch

    def one_cycle(optimizer, total_steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total_steps)

    class Paces(torch.nn.Module):
        def forward(self, x):
            time.sleep(0.05 if (tmp_path / "slow").exists() else 0)
            return x

    class Stops(st.Callback):
        def on_epoch(self, entry):
            if entry["epoch"] == 3:
                raise KeyboardInterrupt

    class FreesSlots(st.Callback):
        def on_progress(self, step, loss):
            other.close()

        def on_notice(self, message):
            if message.startswith("Going on with 3"):
                (tmp_path / "slow").unlink()

    def fit_torch(workers, **options):
        torch.manual_seed(0)
        layers = torch.nn.Linear(5, 8), Paces(), torch.nn.Tanh(), torch.nn.Linear(8, 3)
        fitting = trainer(
            st.TorchModule(torch.nn.Sequential(*layers)),
            optimizer=st.TorchOptimizer(
                lambda module: torch.optim.AdamW(module.parameters()), scheduler=one_cycle
            ),
            workers=workers,
            dtype="float64",
            frozen=["0.bias"],
            micro_batch_size=8,
        )
        options |= {"validation": train, "until": triggers.EarlyStopping(patience=20)}
        return fitting.fit(train, weight="weight", epochs=12, batch_size=30, **options)

    with pytest.raises(KeyboardInterrupt):
        fit_torch(1, checkpoint=tmp_path / "run", callbacks=[Stops()])
    (tmp_path / "slow").touch()
    with contextlib.ExitStack() as other, configured(slotTimeout="2s"):
        other.enter_context(another_job(spark, tmp_path, 3))
        model = fit_torch(3, checkpoint=tmp_path / "run", callbacks=[FreesSlots()])
    assert messages(model)[0].startswith("Resuming")
    assert messages(model)[-1] == "Going on with 3 workers instead of 1"
    calm = fit_torch(1)
    assert_close(model.weights, calm.weights, 1e-9)
    losses, calm_losses = ([entry["loss"] for entry in one.history] for one in (model, calm))
    assert losses == pytest.approx(calm_losses, abs=1e-9)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("workers", [1, 3])
def test_a_killed_rank_without_a_barrier(train, calm, no_barrier, tmp_path, workers):
    model = fit(train, Dies(0, 30, tmp_path / "fired"), st.RingAllReduce(workers=workers))
    assert [event["kind"] for event in model.history.events] == ["restart"]
    assert_close(model.weights, calm.weights, 0 if workers == 3 else 1e-9)


@pytest.mark.slow
def test_a_callbacks_own_job_gets_the_slots_of_the_ranks_and_the_standbys(
    spark, train, calm, configured, no_barrier
):
    counts = []

    def runs_a_job(entry):
        if entry["epoch"] == 1:
            counts.append(spark.range(7).count())

    with configured(slotTimeout="1s", snapshotInterval="1ms"):
        model = fit(train, Paced(0.004), st.RingAllReduce(workers=8), runs_a_job)
    assert counts == [7]
    assert "restart" not in [event["kind"] for event in model.history.events]
    assert_close(model.weights, calm.weights, 1e-9)


class TestDecisions:
    """`Membership` on a cluster whose slots the tests set."""

    plan = BatchPlan(10**6, 8, 512, 0, False)

    @pytest.fixture
    def cluster(self, spark, configured, monkeypatch):
        monkeypatch.setattr(Platform, "can_grow", True)
        monkeypatch.setattr(SparkRuntime, "slots", lambda self: self.count)
        monkeypatch.setattr(membership, "obtain_slots", lambda _, wanted, *rest: wanted)
        with configured(slotTimeout="1ms", queueTimeout="1s"):
            cluster = SparkRuntime(spark)
            cluster.count = 4
            yield cluster

    def started(self, cluster, workers=None, least=1):
        ring = membership.Membership(cluster, workers, least)
        ring.most_workers()
        assert ring.choose(self.plan, linked=True) == 4
        return ring

    def test_a_default_does_not_follow_the_executors_that_it_brings(self, cluster, no_barrier):
        ring = self.started(cluster)
        cluster.count = 40
        assert ring.target == 4

    def test_a_default_is_never_less_than_min_workers(self, cluster, no_barrier):
        ring = membership.Membership(cluster, None, 8)
        assert (ring.most_workers(), ring.choose(self.plan, linked=True)) == (8, 8)

    def test_a_growth_that_fails_is_undone(self, cluster):
        ring = self.started(cluster)
        cluster.count = 6
        time.sleep(0.01)
        assert ring.is_changing()
        assert ring.choose(self.plan, linked=True) == 6
        with pytest.raises(st.ClusterError), ring.noting_failure():
            raise st.ClusterError
        assert ring.choose(self.plan, linked=True) == 4

    def test_slots_that_are_never_free_together(self, cluster):
        ring, sizes = self.started(cluster, least=2), []
        for _ in range(3):
            ring.fell_short()
            sizes.append(ring.choose(self.plan, linked=True))
        assert sizes == [4, 2, 2]
        time.sleep(1)
        with pytest.raises(st.ClusterError, match="2 task slots were not free at once within 1 s"):
            ring.fell_short()

    def test_an_executor_that_died_is_waited_for_unlike_one_that_leaves(self, cluster):
        notices, ring = [], self.started(cluster)
        cluster.count, cluster.notify, ring.leaving = 2, notices.append, "1"
        with pytest.raises(st.ClusterError), ring.noting_failure():
            raise st.ClusterError
        assert ring.choose(self.plan, linked=True) == 2
        assert notices == ["Waiting up to 0 s for 4 task slots; there are 2."]


def test_errors_and_results_without_a_barrier(spark, train, no_barrier):
    assert st.run(spark, lambda group: group.all_reduce(np.ones(1)).item()) == [4] * 4
    with pytest.raises(st.WorkerError, match="the layer's own complaint"):
        fit(train, Raises(1, 3), st.RingAllReduce(workers=2))


def test_two_jobs_that_each_hold_half_of_the_slots_take_turns(
    spark, configured, no_barrier, monkeypatch
):
    """FIFO scheduling never splits slots so, and so each one's first standbys are only two."""
    split, standbys, begun = threading.Barrier(2), slots.Standbys, threading.local()

    def half_at_first(cluster, count):
        if getattr(begun, "done", False):
            return standbys(cluster, count)
        begun.done = True
        half = standbys(cluster, 2)
        while half.held() < 2:
            threading.Event().wait(0.05)
        split.wait(60)
        return half

    monkeypatch.setattr(slots, "Standbys", half_at_first)
    with configured(slotTimeout="1s", queueTimeout="40s"), ThreadPoolExecutor() as pool:
        claims = [pool.submit(slots.obtain_slots, SparkRuntime(spark), 3, 3, 0) for _ in range(2)]
        assert [claim.result() for claim in claims] == [3, 3]


@pytest.mark.slow
def test_two_fits_that_each_need_most_slots_both_end(train, calm, configured, no_barrier):
    ring = st.RingAllReduce(workers=3, min_workers=3)
    with configured(slotTimeout="1s"), ThreadPoolExecutor() as pool:
        fits = [pool.submit(fit, train, Paced(0.003), ring) for _ in range(2)]
        assert [bits(one.result().weights) for one in fits] == [bits(calm.weights)] * 2


@pytest.fixture
def firewall(monkeypatch, configured):
    """Every rank is given addresses of its peers at which nothing listens."""
    swap, closed = DriverServer._swap, {"host": "127.0.0.9", "seen_at": "127.0.0.9"}
    monkeypatch.setattr(DriverServer, "_swap", lambda *given: swap(*given[:-1], given[-1] | closed))
    monkeypatch.setattr("sparktrain.runtime.ranks._CAUSE_SECONDS", 0.5)
    with configured(sharedMemory=False):
        yield


@pytest.mark.slow
def test_ranks_that_cannot_reach_each_other(spark, firewall, configured):
    df = frame(spark, classes(2000))
    model = trainer(strategy=None).fit(df, until=triggers.MaxSteps(8), verbose=False)
    assert [event["kind"] for event in model.history.events] == ["restart", "strategy"]
    assert "Going on by DistBelief" in model.history.events[1]["message"]
    assert "Rank 1 (127.0.0.9) could not reach rank 0" in model.history.events[1]["message"]
    own = trainer(strategy=st.DistBelief()).fit(df, until=triggers.MaxSteps(8), verbose=False)
    assert bits(model.weights) == bits(own.weights)
    with configured(maxRestarts=1), pytest.raises(st.ClusterError, match="or use DistBelief"):
        trainer(nn.Linear(5, 3)).fit(df, verbose=False)


def test_an_estimator_chooses_as_a_fit_does(spark, no_barrier, configured):
    def chosen(**params):
        return strategy_for(SparkRuntime(spark), Options(**params), 4096, 10**6)

    ring = chosen(strategyOptions={"replicas": 2, "min_workers": 2})
    assert (ring.name, ring.workers) == ("RingAllReduce", 4)
    assert ring.fallback() == st.DistBelief(workers=4, replicas=2)
    assert chosen(strategy="ring").fallback() is None
    assert chosen(strategyOptions={"local_steps": 8}).name == "DistBelief"
    assert chosen(strategyOptions={"stragglers": st.DropStragglers()}).name == "DistBelief"
    with configured(driverLink=False):
        assert chosen().name == "DistBelief"
        with pytest.raises(st.ConfigurationError, match="leave driverLink on"):
            st.run(spark, print)
