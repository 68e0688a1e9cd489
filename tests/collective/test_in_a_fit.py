"""Each way to communicate changes a real fit's traffic, and not its result beyond rounding."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.collective.engine import Engine
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import bfloat16
from sparktrain.worker import reducer
from sparktrain.worker.reducer import CommConfig
from tests.offline import fit_offline
from tests.problems import bits, spec_of
from tests.spies import Identity

FEATURES = np.random.default_rng(0).normal(size=(192, 20))
TABLE = {"features": FEATURES, "label": FEATURES[:, :3].argmax(axis=1)}
BUCKETS = st.BucketByBytes(8192)


class Fit(NamedTuple):
    weights: np.ndarray
    computed_on: np.ndarray
    traffic: dict  # frames and bytes, by sender and receiver
    overlapped: bool

    def sent(self, between=lambda sender, receiver: True):
        return sum(nbytes for pair, (_, nbytes) in self.traffic.items() if between(*pair))


def fit(dtype="float64", hosts="abab", **comm):
    layers = [nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3)]
    spec = TrainingSpec(
        network=nn.Sequential(*layers),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.SGD(0.05, momentum=0.9),
        dtype=np.dtype(dtype),
    )
    traffic, ends = {}, []

    def on_end(cache):
        engine = cache.group.engine
        for peer, link in engine.mesh.links.items():
            traffic[engine.rank, peer] = link.frames_sent, link.bytes_sent
        ends.append((cache.parameters.weights.copy(), engine._background is not None))

    options = {"workers": 4, "batch_size": 32, "hosts": hosts, "on_end": on_end}
    weights = fit_offline(spec, TABLE, comm=CommConfig(**comm), **options).state.weights
    assert len({held.tobytes() for held, _ in ends}) == 1
    flat = np.concatenate([weights[name].reshape(-1) for name in spec.spans])
    return Fit(flat, ends[0][0], traffic, all(overlapped for _, overlapped in ends))


def assert_same_result_by_other_traffic(fits):
    for one, other in itertools.combinations(fits, 2):
        assert one.traffic != other.traffic
        np.testing.assert_allclose(one.weights, other.weights, rtol=0, atol=1e-13)


def test_algorithms():
    ring, halving, hierarchical = (
        fit(algorithm=name) for name in ("ring", "halving_doubling", "hierarchical")
    )
    assert_same_result_by_other_traffic([ring, halving, hierarchical])

    def between_hosts(sender, receiver):
        return sender % 2 != receiver % 2

    assert hierarchical.sent(between_hosts) < 0.5 * ring.sent(between_hosts)
    hinted = fit(options=st.AllReduceOptions(communication_hint="hierarchical"))
    assert np.array_equal(hinted.weights, hierarchical.weights)


def test_packers():
    packers = st.NoPacking(), st.ConcatenateAndSplit(2), st.AggregateSmallTensors(1024, 2), BUCKETS
    assert_same_result_by_other_traffic([fit(packer=packer) for packer in (None, *packers)])


def test_compression_computes_on_rounded_weights_and_keeps_a_precise_master():
    plain, compressed = fit("float32"), fit("float32", compression="bfloat16")
    assert 0.5 < compressed.sent() / plain.sent() < 0.52
    np.testing.assert_allclose(compressed.weights, plain.weights, atol=3e-3)
    rounded = bfloat16.decode(bfloat16.encode(compressed.weights))
    assert np.array_equal(compressed.computed_on, rounded)
    assert np.mean(compressed.weights != rounded) > 0.99


@pytest.mark.parametrize("compression", [None, "bfloat16"])
def test_overlap_changes_no_bit(compression):
    on, off = (fit(packer=BUCKETS, overlap=x, compression=compression) for x in (True, False))
    assert (on.overlapped, off.overlapped) == (True, False)
    assert on.weights.tobytes() == off.weights.tobytes()


@pytest.mark.parametrize(("slow_below", "overlapped"), [(1e15, True), (1e-3, False)])
def test_overlap_starts_by_itself_on_a_slow_link(monkeypatch, slow_below, overlapped):
    monkeypatch.setattr(reducer, "_SLOW_BYTES_PER_SECOND", slow_below)
    assert fit(packer=BUCKETS).overlapped == overlapped


def test_placement_changes_no_bit_of_a_fit(monkeypatch):
    monkeypatch.setattr("sparktrain.collective.algorithms._RING_SLICE_BYTES", 64)
    assert len({fit(hosts=hosts).weights.tobytes() for hosts in ("aaaa", "abab", "abcd")}) == 1


class LargeBuffer(Identity):
    def __init__(self):
        self.level = nn.Buffer(np.zeros(140_000), aggregation="MEAN")

    def forward(self, x):
        self.level.value += np.sin(np.arange(140_000) * x.sum()) * self.training
        return x


class LargeTotals(metrics.Metric):
    def totals(self, outputs, labels, weights):
        return np.sin(np.arange(140_000) * outputs.sum())

    def result(self, totals):
        return zlib.crc32(totals.tobytes())


def fit_with_everything(**options):
    """A sparse table, and a buffer and totals that are large enough for any algorithm."""
    network = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), LargeBuffer(), nn.Linear(4, 3))
    table = {"features": np.arange(64) % 9, "label": np.arange(64) % 3}
    spec = spec_of(network, metrics=[LargeTotals()], optimizer=optim.SGD(0.1))
    return fit_offline(spec, table, workers=4, batch_size=32, validation=table, **options)


def test_placement_changes_no_bit_of_buffers_or_of_metrics():
    def result(hosts):
        last = fit_with_everything(hosts=hosts)
        entry = last.progress.history[0]
        return bits(last.state.weights), entry["large_totals"], entry["val_large_totals"]

    assert result("aaaa") == result("abab") == result("aabb") == result("abcd")


def test_the_options_reach_every_collective_of_a_fit(monkeypatch):
    options, seen, bind = st.AllReduceOptions(timeout_seconds=77), [], Engine._bind

    def noting(self, operation, method, flat, length, config, *others):
        seen.append((operation, config.timeout))
        return bind(self, operation, method, flat, length, config, *others)

    monkeypatch.setattr(Engine, "_bind", noting)
    fit_with_everything(comm=CommConfig(options=options))
    assert {name for name, _ in seen} >= {"all_gather", "all_reduce", "barrier", "reduce_scatter"}
    assert {given for _, given in seen} == {77}
