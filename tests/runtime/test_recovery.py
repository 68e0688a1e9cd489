"""Faults that a fit outlives, and what it leaves behind when it doesn't."""

import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest

import sparktrain as st
from sparktrain import nn
from sparktrain.collective.rendezvous.connections import hang_up
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.problems import bits, classes, mlp
from tests.runtime.fits import Recorder, another_job, frame, trainer
from tests.spies import Dies, Identity, Raises, Saboteur, Sleeps


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(100))


def fit(df, layer=None, *, kind=st.RingAllReduce, workers=2, **options):
    fitting = trainer(mlp(layer or Identity(), nn.Dropout()), strategy=kind(workers=workers))
    return fitting.fit(df, **{"epochs": 3, "batch_size": 20, "verbose": False} | options)


def result(model):
    return bits(model.weights), [(entry["loss"], entry["accuracy"]) for entry in model.history]


@pytest.fixture(scope="module")
def undisturbed(train):
    return result(fit(train))


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
def test_a_killed_python_worker_changes_no_bit(train, configured, tmp_path, kind):
    recorder = Recorder()
    with configured(snapshotInterval="1ms"):
        model = fit(train, Dies(1, 8, tmp_path / "fired"), kind=kind, callbacks=[recorder])
    (event,) = model.history.events
    assert (tmp_path / "fired").exists()
    assert event["kind"] == "restart"
    assert 0 < event["step"] < 8
    assert [entry["epoch"] for entry in recorder.entries] == [1, 2, 3]
    assert result(model) == result(fit(train, kind=kind))


class AlwaysDies(Saboteur):
    def sabotage(self, grad):
        os.kill(os.getpid(), signal.SIGKILL)


def test_restarts_without_progress_are_limited(train, configured):
    with configured(maxRestarts=1), pytest.raises(st.ClusterError, match="gave up after 1 restart"):
        fit(train, AlwaysDies(0, 1), workers=1)


def test_a_driver_link_that_cannot_open(train, undisturbed, monkeypatch):
    listen = SparkRuntime.listen
    monkeypatch.setattr(
        SparkRuntime, "listen", lambda self: (listen(self)[0], closed.getsockname())
    )
    with (
        socket.socket() as closed,
        pytest.warns(UserWarning, match="no link to the driver") as seen,
    ):
        closed.bind(("127.0.0.1", 0))
        assert result(fit(train)) == undisturbed
    assert sum("no link" in str(warning.message) for warning in seen) == 1


@pytest.mark.slow
def test_a_driver_link_that_always_drops(train, undisturbed, monkeypatch):
    monkeypatch.setattr(
        DriverServer, "_assemble", lambda self, _, link, sock, message: hang_up(sock)
    )
    recorder = Recorder()
    with pytest.warns(UserWarning, match="no link to the driver") as seen:
        assert result(fit(train, callbacks=[recorder])) == undisturbed
    assert sum("no link" in str(warning.message) for warning in seen) == 1
    assert [entry["epoch"] for entry in recorder.entries] == [1, 2, 3]


def large_fit(df):
    network = nn.Sequential(nn.Linear(5, 700), nn.Linear(700, 700), nn.Linear(700, 3))
    return trainer(network).fit(df, batch_size=50, verbose=False)


@pytest.fixture(scope="module")
def undisturbed_large(train):
    return result(large_fit(train))


@pytest.mark.slow
@pytest.mark.parametrize(("drops", "events"), [(1, []), (8, ["restart"])])
def test_a_model_too_large_to_go_unlinked_dials_again(
    train, undisturbed_large, monkeypatch, drops, events
):
    assemble, left = DriverServer._assemble, list(range(drops))

    def drop_at_first(self, assembler, link, sock, message):
        if left:
            left.pop()
            hang_up(sock)
        assemble(self, assembler, link, sock, message)

    monkeypatch.setattr(DriverServer, "_assemble", drop_at_first)
    model = large_fit(train)
    assert not left
    assert [event["kind"] for event in model.history.events] == events, model.history.events
    assert result(model) == undisturbed_large


@pytest.mark.slow
def test_tls_over_tcp_and_spilled_rows_change_no_bit(spark, configured):
    df = spark.range(3000).selectExpr("array_repeat(sin(id), 700) as features", "id % 3 as label")
    fitting = trainer(nn.Linear(700, 3))
    plain = fitting.fit(df, verbose=False)
    with configured(encryption=True, sharedMemory=False, memory="1m"):
        assert result(fitting.fit(df, verbose=False)) == result(plain)


def test_a_port_range_that_is_taken_is_a_prompt_error(train, configured):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with configured(portRange=f"{port}-{port}"), pytest.raises(st.ClusterError) as caught:
            fit(train)
    assert caught.match(f"Every port from {port} to {port} is taken")


def test_the_wait_for_busy_slots_has_a_limit(spark, configured, tmp_path):
    with (
        another_job(spark, tmp_path, 3),
        configured(queueTimeout="2s"),
        pytest.raises(st.ClusterError, match=r"2 task slots were not free at once within 2 s"),
    ):
        st.run(spark, lambda group: None, workers=2)


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
@pytest.mark.slow
def test_an_interrupt_cancels_only_our_job_and_keeps_the_model(
    spark, train, configured, tmp_path, kind
):
    interrupt = threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT))
    with another_job(spark, tmp_path, 1):
        with configured(snapshotInterval="1ms"), pytest.raises(KeyboardInterrupt) as caught:
            fit(train, Sleeps(1, 8), kind=kind, callbacks=[lambda _: interrupt.start()])
        assert caught.value.model.predict(classes(4)["features"]).shape == (4, 3)
        with configured(queueTimeout="10s"):
            assert st.run(spark, lambda group: group.rank, workers=3) == [0, 1, 2]


def belongings(spark):
    context = spark.sparkContext
    scratch = Path(spark.conf.get("spark.local.dir"))
    listening = (one for one in psutil.Process().net_connections() if one.status == "LISTEN")
    return {
        *(thread.name for thread in threading.enumerate() if "sparktrain" in thread.name),
        *(one.laddr for one in listening),
        *context._jsc.getPersistentRDDs().keys(),
        *(path for path in scratch.rglob("*") if path.is_file()),
        *Path("/dev/shm").glob("*"),
    }


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow
def test_a_fit_leaves_nothing(spark, store, train, kind, fails):
    before = belongings(spark)
    with pytest.raises(st.WorkerError) if fails else contextlib.nullcontext():
        fit(train, Raises(1, 3) if fails else None, kind=kind)
    deadline = time.monotonic() + 10  # Spark removes blocks in the background
    while belongings(spark) - before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert belongings(spark) - before == set()
