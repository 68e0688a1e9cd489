"""What passes through the driver: frozen weights once, and of a table only the touched rows."""

import pickle

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.fit.schedule import FitSchedule
from sparktrain.state.training import Section, StateKey
from sparktrain.strategies.distbelief.compression import TableMirror, overlay
from tests.offline import InlineScheduler, RecordingDriver, arrays, dist_belief_offline, fit_offline
from tests.problems import assert_close, bits, classes, spec_of

IDS = 50_000
TABLE_BYTES = IDS * 4 * 8
RNG = np.random.default_rng(0)
CLICKS = {"ids": RNG.integers(0, 150, 400) * 300, "label": RNG.integers(0, 3, 400)}
OPTIONS = {"features": "ids", "workers": 2, "batch_size": 20, "epochs": 2}


def looking_up(optimizer, *, sparse=True):
    network = nn.Sequential(nn.Embedding(IDS, 4, sparse=sparse), nn.Flatten(), nn.Linear(4, 3))
    return spec_of(network, optimizer=optimizer)


class Weighing(InlineScheduler):
    """Notes the bytes of each layer that is new, and of each update."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.seen = [], [], set()
        extend = self.updates.extend
        self.updates.extend = lambda x: (self.up.append(len(pickle.dumps(x))), extend(x))

    def launch(self, spec, mirrored, signature):
        new = {*mirrored.layers, mirrored.frozen} - {None, *self.seen}
        self.seen |= new
        self.down.append(sum(len(pickle.dumps(layer.arrays)) for layer in new))
        return super().launch(spec, mirrored, signature)


@pytest.mark.parametrize(
    "options",
    [{"local_steps": 1}, {"local_steps": 4}, {"local_steps": 4, "compression": "bfloat16"}],
    ids=str,
)
def test_a_table_travels_whole_only_once(options):
    scale = Weighing()
    dist_belief_offline(looking_up(optim.Adam(0.01)), CLICKS, scheduler=scale, **OPTIONS, **options)
    assert scale.down[0] > TABLE_BYTES / 2
    assert max(scale.down[1:] + scale.up) < TABLE_BYTES / 50


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("outer", [None, optim.SGD(0.7, 0.9)], ids=str)
@pytest.mark.parametrize("compression", [None, "bfloat16"])
def test_touched_rows_average_as_a_whole_table_does(outer, compression):
    """Adagrad leaves alone a row whose gradient is zero, so the dense table is an oracle."""
    options = OPTIONS | {"local_steps": 3, "outer_optimizer": outer, "compression": compression}
    sparse, dense = (
        dist_belief_offline(
            looking_up(optim.Adagrad(0.1, initial_accumulator_value=0.1), sparse=x),
            CLICKS,
            **options,
        )
        for x in (True, False)
    )
    assert_close(arrays(sparse), arrays(dense), 0.01 if compression else 1e-12)


def test_summed_gradients_on_a_table_are_the_rings():
    spec, options = looking_up(optim.Adam(0.01)), OPTIONS | {"validation": CLICKS}
    last, ring = (
        dist_belief_offline(spec, CLICKS, local_steps=1, **options),
        fit_offline(spec, CLICKS, **options),
    )
    assert_close(arrays(last), arrays(ring), 1e-10)
    assert last.progress.history[-1]["val_loss"] == pytest.approx(
        ring.progress.history[-1]["val_loss"]
    )


def test_a_mirrors_layers_stay_few_and_add_up_to_the_table():
    key, mirror, table = (
        StateKey(Section.WEIGHTS, "t"),
        TableMirror(compressed=False),
        np.zeros((300, 2)),
    )
    rng, earlier, bases = np.random.default_rng(0), [], set()
    for _ in range(200):
        table = table.copy()
        table[rng.integers(0, 300, 3)] += 1
        layers = mirror.layers({key: table})
        assert all(layer.retired != (layer in layers) for layer in [*earlier, *layers])
        assert len(layers) <= 18
        np.testing.assert_array_equal(overlay(x.arrays for x in layers).weights["t"], table)
        earlier = layers
        bases.add(layers[0])
    assert 1 < len(bases) < 10


def frozen_spec():
    return spec_of(
        nn.Sequential(nn.Linear(5, 5000), nn.Linear(5000, 40), nn.Linear(40, 3)), frozen=["0", "1"]
    )


def test_dist_belief_sends_frozen_weights_once():
    scale, spec = Weighing(), frozen_spec()
    last = dist_belief_offline(
        spec, classes(60), scheduler=scale, workers=2, batch_size=10, local_steps=2
    )
    assert scale.down[0] > spec.state_size().frozen > 100 * max(scale.down[1:] + scale.up)
    assert last.final_weights.keys() == spec.parameters.keys()


def test_the_ring_never_sends_frozen_weights_back(monkeypatch):
    sent, deliver = [], RecordingDriver.deliver

    def noting(self, progress, slices, times):
        sent.extend(one.key.name for one in slices)
        deliver(self, progress, slices, times)

    monkeypatch.setattr(RecordingDriver, "deliver", noting)
    spec = frozen_spec()
    schedule = FitSchedule(
        batch_size=30, until=triggers.EarlyStopping("loss") | triggers.MaxEpochs(2)
    )
    last = fit_offline(spec, classes(60), workers=2, schedule=schedule)
    assert set(sent) == {"2.weight", "2.bias", ""}
    first, final = spec.first_snapshot().state.loaded(), last.state.loaded()
    assert bits(final.frozen) == bits(first.frozen) != {}


def test_a_round_that_touches_too_many_rows_is_refused():
    class Narrow(InlineScheduler):
        def serve(self, task, blobs):
            task.most_update_bytes = 1000
            super().serve(task, blobs)

    with pytest.raises(st.ConfigurationError, match=r"touched so many rows.*Lower local_steps"):
        dist_belief_offline(looking_up(optim.Adam()), CLICKS, scheduler=Narrow(), **OPTIONS)
