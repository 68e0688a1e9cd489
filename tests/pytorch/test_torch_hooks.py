"""A torch module can send its gradient during backward, and give up when it is late."""

import time

import pytest

import sparktrain as st
from sparktrain.collective.group import alone
from sparktrain.data.columns import Batch
from sparktrain.strategies.build import build_cache
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions
from tests.offline import fit_offline
from tests.problems import bits, classes, spec_of

torch = pytest.importorskip("torch")

TABLE = classes(60)
BATCH = Batch(TABLE["features"], TABLE["label"])


def layers(*middle):
    torch.manual_seed(0)
    first, last = torch.nn.Linear(5, 8), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(first, torch.nn.Tanh(), *middle, last)


def fit(module, overlap):
    overlapped = []
    last = fit_offline(
        spec_of(st.TorchModule(module)),
        TABLE,
        workers=2,
        batch_size=10,
        comm=CommConfig(overlap=overlap, packer=st.BucketByBytes(64)),
        on_end=lambda cache: overlapped.append(cache.group.engine._background is not None),
    )
    return bits(last.state.weights), all(overlapped)


def test_overlap_happens_and_changes_no_bit():
    (on, overlapped), (off, otherwise) = (fit(layers(), overlap) for overlap in (True, False))
    assert (overlapped, otherwise) == (True, False)
    assert on == off


class Recomputes(torch.nn.Module):
    """Reentrant checkpointing adds to the gradient of `shared` in two backward passes."""

    def __init__(self):
        super().__init__()
        self.below, self.shared = layers(), torch.nn.Linear(3, 3)

    def forward(self, x):
        x = self.below(x)
        for _ in range(2):
            if self.training:
                x = torch.utils.checkpoint.checkpoint(self.shared, x, use_reentrant=True)
        return x


def test_a_gradient_that_is_added_to_twice_is_not_sent_early():
    pytest.importorskip("torch.utils.checkpoint")
    module = Recomputes()
    assert fit(module, True) == fit(module, False)


class Dawdles(torch.nn.Module):
    """Takes long once, on the way up or on the way down."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x):
        self.pause("forward")
        x = x.clone()
        x.register_hook(lambda _: self.pause("backward"))
        return x

    def pause(self, way):
        if way == self.way:
            self.way = None
            time.sleep(0.6)


@pytest.mark.parametrize("way", ["forward", "backward"])
def test_a_late_replica_gives_up_and_leaves_nothing_behind(way):
    def gradients(way):
        spec = spec_of(st.TorchModule(layers(Dawdles(way))))
        cache = build_cache(spec, CommConfig(), alone(), Resources())
        cache.load(spec.first_snapshot().state.fill)
        for patience in (0.5, 60):
            local = cache.compute([[BATCH]], StepOptions(0, 0, 1.0, patience))
            yield local.rows, cache.parameters.gradient.copy()

    (rows, given_up), (_, afterward) = gradients(way)
    assert rows == 0
    assert not given_up.any()
    *_, (_, expected) = gradients(None)
    assert expected.any()
    assert afterward.tobytes() == expected.tobytes()
