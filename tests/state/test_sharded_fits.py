"""Fits whose tables are dealt out among processes, beside one worker's whole tables."""

import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.inference import stored_rows
from sparktrain.runtime import memory
from sparktrain.strategies.ring.membership import Membership
from sparktrain.strategies.sharding import choose_sharded
from sparktrain.worker.tables.lookup import Lookup
from tests.problems import assert_close, bits, spec_of
from tests.spies import Identity, Poisons
from tests.state.fits import hide_store, leftovers, manifests

BUCKETS, TAGS = 3001, 40
FEATURES = {
    "user": st.Hashed("user", buckets=BUCKETS),
    "pair": st.Hashed(["user", "item"], buckets=BUCKETS),
    "tags": st.Hashed("tags", buckets=TAGS),
}
OPTIONS = {"features": FEATURES, "weight": "trust", "batch_size": 32, "verbose": False}


def clicks(count=200, seed=0):
    rng = np.random.default_rng(seed)
    user, item = rng.zipf(1.3, count) % 500, rng.integers(20, size=count)
    return pa.table(
        {
            "user": [f"user {one}" for one in user],
            "item": item,
            "tags": [rng.integers(99, size=one % 4).tolist() for one in item],
            "trust": rng.random(count),
            "label": np.sin(user) + item % 3,
        }
    )


def frame(spark, count=200):
    schema = "user string, item long, tags array<long>, trust double, label double"
    return spark.createDataFrame(clicks(count).to_pylist(), schema)


def network(sharded, *rest, buckets=BUCKETS):
    tables = {
        "user": nn.Embedding(buckets, 4, sharded=sharded),
        "pair": nn.Embedding(BUCKETS, 2, sharded=sharded),
        "tags": nn.EmbeddingBag(TAGS, 4, padding_idx=0, sharded=sharded),
    }
    return nn.Sequential(
        nn.Branches(tables), *rest or [nn.Linear(10, 5), nn.Tanh(), nn.Linear(5, 1)]
    )


def trainer(layers, workers=1, steps_per_round=None, **options):
    defaults = {
        "loss": nn.MSELoss(),
        "optimizer": optim.Adagrad(0.1, rowwise=True),
        "dtype": "float64",
        "clip_norm": 0.5,
        "strategy": st.RingAllReduce(workers=workers, steps_per_round=steps_per_round),
    }
    return st.Trainer(layers, **defaults | options)


def hands(folder):
    arrays = manifests(folder)[-1]["index"]["arrays"]
    return {one["hands"] for one in arrays if one["key"][1].startswith("0.")}


def test_three_workers_that_resume_on_two_agree_with_whole_tables(tmp_path, monkeypatch):
    options = OPTIONS | {
        "validation": clicks(70, seed=1),
        "until": triggers.EarlyStopping(patience=9),
    }
    whole = trainer(network(False)).fit(clicks(), epochs=4, **options)
    options |= {"checkpoint": st.Checkpoint(tmp_path / "run", every=triggers.EverySteps(3))}
    with monkeypatch.context() as over_tcp:  # where rows travel a step ahead
        over_tcp.setenv("SPARKTRAIN_SETTINGS", "sharedMemory=false", prepend=" ")
        trainer(network(True), 3, micro_batch_size=4).fit(clicks(), epochs=2, **options)
    assert hands(tmp_path / "run") == {3}
    assert any(one["patches"] for one in manifests(tmp_path / "run")[-1]["index"]["arrays"])
    model = trainer(network(True), 2).fit(clicks(), epochs=4, **options)
    assert (model.history.events[0]["kind"], leftovers(tmp_path / "run")) == ("resume", set())
    assert_close(model.weights, whole.weights, 1e-9)
    for key in ("loss", "val_loss"):
        assert [x[key] for x in model.history] == pytest.approx([x[key] for x in whole.history])
    model.save(tmp_path / "model")
    assert bits(st.load(tmp_path / "model").weights) == bits(model.weights)


@pytest.mark.slow
def test_a_resume_may_shard_the_tables_or_join_them(tmp_path):
    for epochs, sharded in enumerate([False, True, True, False], 1):
        options = OPTIONS | {"epochs": epochs, "checkpoint": tmp_path}
        model = trainer(network(sharded), 2).fit(clicks(), **options)
        assert hands(tmp_path) == {1 + sharded}
        assert "sharded" not in str(model.history.events)
    whole = trainer(network(False)).fit(clicks(), epochs=4, **OPTIONS)
    assert_close(model.weights, whole.weights, 1e-9)
    with pytest.raises(st.ConfigurationError, match="by rows"):
        trainer(network(True), optimizer=optim.Adagrad(0.1)).fit(clicks(), **options)


class DiesInAnExchange(Identity):
    """Once, rank 1 dies in step 9 when it has sent its rows' gradients to only one of its peers."""

    def __init__(self, path):
        self.path = str(path)

    def backward(self, grad):
        if self.replica_context.stream[2:4] == (8, 1) and not os.path.exists(self.path):
            sum_gradients = Lookup.sum_gradients

            def half_of_it(mesh, outgoing, *_, **__):
                for _ in mesh.links[0].send(outgoing[0], ((0, outgoing[0].nbytes),)):
                    pass
                Path(self.path).write_text(str(outgoing[0].nbytes))
                os.kill(os.getpid(), signal.SIGKILL)

            def doomed(lookup):
                lookup._engine._take_turn()
                Mesh.all_to_all = half_of_it
                return sum_gradients(lookup)

            Lookup.sum_gradients = doomed
        return grad


@pytest.mark.slow
def test_a_kill_in_the_middle_of_an_exchange_changes_no_bit(spark, configured, tmp_path):
    df, fired = frame(spark), tmp_path / "fired"
    layers = network(True, DiesInAnExchange(fired), nn.Linear(10, 1))
    checkpoint = st.Checkpoint(tmp_path / "run", every=triggers.EverySteps(3))
    with configured(sharedMemory="false"):
        model = trainer(layers, 3).fit(df, epochs=2, checkpoint=checkpoint, **OPTIONS)
    assert int(fired.read_text()) > 0
    assert [one["kind"] for one in model.history.events] == ["restart"]
    assert "from step 0" not in model.history.events[0]["message"]
    assert bits(model.weights) == bits(trainer(layers, 3).fit(df, epochs=2, **OPTIONS).weights)


@pytest.mark.slow
def test_ranks_with_no_link_and_no_mount_keep_their_own_hands(spark, configured, monkeypatch):
    hide_store(monkeypatch)
    monkeypatch.setattr("sparktrain.runtime.base.Platform.is_local", False)
    df = frame(spark)
    with configured(driverLink="false"):
        model = trainer(network(True), 2, steps_per_round=5).fit(df, epochs=2, **OPTIONS)
    assert_close(model.weights, trainer(network(False)).fit(df, epochs=2, **OPTIONS).weights, 1e-9)


@pytest.mark.slow
def test_a_table_feeds_torch_and_goes_on_from_a_smaller_model():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    head = st.TorchModule(torch.nn.Sequential(torch.nn.Linear(10, 1)))
    optimizers = {
        "0": optim.Adam(0.05),
        "1": st.TorchOptimizer(lambda module: torch.optim.AdamW(module.parameters(), 0.01)),
    }
    first = trainer(network(False, head), optimizer=optimizers).fit(clicks(), **OPTIONS)
    sharded, whole = (
        trainer(network(x, head, buckets=4000), 1 + x, optimizer=optimizers, frozen=["0.pair"]).fit(
            clicks(seed=2), initial=first, **OPTIONS
        )
        for x in (True, False)
    )
    assert_close(sharded.weights, whole.weights, 1e-9)
    assert not np.allclose(
        sharded.weights["0.user.weight"][:BUCKETS], first.weights["0.user.weight"]
    )


@pytest.mark.slow
def test_a_bad_id_is_the_layers_error_and_a_divergence_keeps_the_last_good_rows():
    bad = clicks().set_column(0, "user", pa.array([3] * 199 + [BUCKETS]))
    options = OPTIONS | {"features": FEATURES | {"user": "user"}}
    with pytest.raises(st.DataError, match=f"from 0 to 3000, but got {BUCKETS}"):
        trainer(network(True), 2).fit(bad, **options)
    with pytest.raises(st.DivergenceError) as caught:
        trainer(network(True, Poisons(1, 4), nn.Linear(10, 1)), 2).fit(clicks(), **OPTIONS)
    calm = trainer(network(False, Identity(), nn.Linear(10, 1)))
    calm = calm.fit(clicks(), until=triggers.MaxSteps(3), **OPTIONS)
    assert_close(caught.value.model.weights, calm.weights, 1e-9)


def test_tables_too_large_to_map_are_read_by_rows(large, monkeypatch, tmp_path):
    trainer(network(True)).fit(clicks(), **OPTIONS).save(tmp_path)
    rows = clicks(600)
    mapped = st.load(tmp_path).predict(rows)
    monkeypatch.setattr(stored_rows, "LARGE_BYTES", 0)
    monkeypatch.setattr(stored_rows, "own_limits", lambda: [memory.Limit(2**16, "", "")])
    monkeypatch.delattr("sparktrain.state.files.StateFile.map")
    np.testing.assert_array_equal(st.load(tmp_path).predict(rows), mapped)


class Wraps(Identity):
    def __init__(self, inner):
        self.inner = inner


class Shifts(nn.Embedding):
    def forward(self, x):
        return super().forward(x + 1)


def huge(**options):
    return nn.Embedding(10**6, 8, **options)


def tied(first, second):
    second.weight = first.weight
    return nn.Branches({"a": first, "b": second})


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda **x: huge(sparse=False, **x), "its gradient is dense"),
        (lambda **x: tied(huge(**x), nn.Linear(8, 10**6)), "its gradient is dense"),
        (lambda **x: Wraps(huge(**x)), "aren't known before the forward pass"),
        (lambda **x: nn.Sequential(Identity(), huge(**x)), "no layer before it"),
        (lambda **x: tied(huge(**x), Shifts(10**6, 8)), "aren't known before the forward pass"),
    ],
)
def test_a_table_that_cannot_be_sharded_stays_whole_unless_it_asks(make, why):
    assert choose_sharded(spec_of(make()), None, is_large=True) == ()
    with pytest.raises(st.ConfigurationError, match=f"has sharded=True, but .*{why}"):
        choose_sharded(spec_of(make(sharded=True)), None, is_large=True)


def test_size_decides_for_the_tables_that_do_not():
    def chosen(first, **options):
        tables = {"a": first, "b": nn.Embedding(9, 2), "c": huge(sharded=False)}
        return choose_sharded(spec_of(nn.Branches(tables)), None, **{"is_large": True} | options)

    assert chosen(huge()) == ("a.weight", "b.weight")
    assert chosen(huge(), is_large=False) == chosen(nn.Embedding(9, 2)) == ()
    assert chosen(nn.Embedding(9, 2, sharded=True)) == ("a.weight",)
    with pytest.raises(st.ConfigurationError, match="one has sharded=True and another"):
        chosen(tied(huge(sharded=True), huge(sharded=False)))


@pytest.mark.parametrize(
    ("strategy", "sharded", "message"),
    [
        (st.DistBelief(), True, "sharded=True, but DistBelief"),
        (st.DistBelief(), None, r"rowwise=True\) doesn't work with DistBelief"),
        (st.RingAllReduce(replicas=2), True, "sharded=True, but a worker has several replicas"),
    ],
)
def test_what_needs_whole_tables_is_refused_by_name(strategy, sharded, message):
    with pytest.raises(st.ConfigurationError, match=message):
        trainer(network(sharded), strategy=strategy).fit(clicks(), **OPTIONS)


def test_a_ring_has_at_least_the_workers_that_its_tables_need(spark, monkeypatch):
    """The tables take 194 kB, each worker has 70, and so few rows would get one worker."""
    monkeypatch.setattr(memory, "_LEAST_PLANNED_BYTES", 0)
    monkeypatch.setattr(memory.MemoryPlan, "_limits", [memory.Limit(70_000, "", "its limit")])

    def stop(membership, wanted, **_):
        raise InterruptedError(wanted, membership._least)

    monkeypatch.setattr(Membership, "_obtain", stop)
    df = frame(spark, 40)
    with pytest.raises(InterruptedError) as caught:
        trainer(network(True), None).fit(df, **OPTIONS)
    assert caught.value.args == (4, 3)
    with pytest.raises(st.ConfigurationError, match=r"of sharded tables, which .* more workers"):
        trainer(network(True), 2).fit(df, **OPTIONS)
