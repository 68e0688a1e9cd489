import math
import time

import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.progress import DeadlineState
from sparktrain.strategies.stragglers import Deadline
from sparktrain.worker.reducer import CommConfig
from tests.offline import fit_offline
from tests.problems import assert_close, classes, mlp, spec_of
from tests.spies import Identity


def test_the_deadline_follows_the_window():
    deadline = Deadline(st.DropStragglers(fraction=0.2, window=2, warmup=1), DeadlineState())
    assert deadline.seconds == math.inf
    assert deadline.accepts(0, 4, range(11))
    assert deadline.seconds == 8
    assert deadline.accepts(1, 4, [1] * 5)
    assert deadline.seconds == 8
    assert deadline.accepts(0, 4, [1] * 5)
    assert deadline.seconds == 1
    assert not deadline.accepts(2, 4, [9] * 5)
    assert deadline.seconds == 1.5


def test_the_ring_refuses_to_drop_its_only_replica():
    with pytest.raises(st.ConfigurationError, match="drops replicas, never ranks"):
        st.RingAllReduce(stragglers=st.DropStragglers())


class Slow(Identity):
    """Everyone takes 0.3 s in the warm-up, and the chosen (rank, replica)s 0.9 s afterward."""

    def __init__(self, devices):
        self.devices = devices

    def forward(self, x):
        if self.training:
            step, *device = self.replica_context.stream[2:]
            time.sleep(0.9 * (tuple(device) in self.devices) if step else 0.3)
        return x


def fit(layer, start=None, **limits):
    spec = TrainingSpec(network=mlp(layer), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    options = {"workers": 2, "batch_size": 40, "comm": CommConfig(replicas=2)}
    return fit_offline(spec, classes(80), start=start, limits=limits, **options)


POLICY = st.DropStragglers(fraction=0.1, max_fraction=0.25, warmup=1)


def test_the_ring_drops_a_slow_replicas_rows():
    (entry,) = fit(Slow({(1, 0)}), stragglers=POLICY).progress.history
    assert 5 < entry["dropped_rows"] < 15
    assert entry["rows"] + entry["dropped_rows"] == 80


def test_the_ring_waits_when_too_many_are_slow():
    waited = fit(Slow({(0, 0), (1, 0)}), stragglers=POLICY)
    assert waited.progress.history[0]["dropped_rows"] == 0
    assert_close(waited.state.weights, fit(Identity()).state.weights, 0)


def test_the_deadline_outlasts_rounds_that_are_shorter_than_the_warm_up():
    first = fit(Slow({(1, 0)}), stragglers=POLICY, most_steps=1)
    (entry,) = fit(Slow({(1, 0)}), first, stragglers=POLICY, most_steps=1).progress.history
    assert 5 < entry["dropped_rows"] < 15


class Monolith(nn.Module):
    """A network that tells of no layers."""

    def __init__(self):
        self.slow, self.linear = Slow({(1, 0)}), nn.Linear(5, 3)

    def forward(self, x):
        return self.linear.forward(self.slow.forward(x))

    def backward(self, grad):
        return self.linear.backward(grad)


def test_a_network_without_a_sequential_gives_up_after_its_forward_pass():
    options = {"workers": 2, "batch_size": 40, "comm": CommConfig(replicas=2)}
    last = fit_offline(spec_of(Monolith()), classes(80), limits={"stragglers": POLICY}, **options)
    assert 5 < last.progress.history[0]["dropped_rows"] < 15
