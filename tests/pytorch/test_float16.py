"""Autocast to float16, with loss scaling."""

import functools

import pytest

import sparktrain as st
from sparktrain import optim
from sparktrain.worker import step
from tests.offline import arrays, dist_belief_offline, fit_offline
from tests.problems import assert_close, bits
from tests.pytorch.modules import TABLE, arrays_of, network, torch, trainer_of

FITS = {
    "ring": functools.partial(fit_offline, workers=2),
    "gradients": functools.partial(dist_belief_offline, workers=2, local_steps=1),
    "local SGD": functools.partial(dist_belief_offline, local_steps=2),
}


def spec_of(factor, autocast="float16"):
    """The loss is `factor` times as large, and the rate that much smaller."""

    def loss(outputs, labels):
        total = torch.nn.functional.cross_entropy(outputs, labels, reduction="sum")
        return factor * total, len(labels)

    module = st.TorchModule(network().float(), autocast=autocast)
    return trainer_of(module, optim.SGD(0.2 / factor), loss=loss, dtype="float32").spec


@pytest.mark.parametrize("factor", [1e-7, 1.0, 1e5], ids=["vanishing", "plain", "overflowing"])
@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_it_takes_the_steps_of_float32(fit, factor, device):
    expected = fit_offline(spec_of(factor, None), TABLE, epochs=4).final_weights
    assert_close(fit(spec_of(factor), TABLE, epochs=4).final_weights, expected, 2e-3)


def test_without_scaling_those_gradients_would_vanish(monkeypatch):
    monkeypatch.setattr(step, "_FIRST", 1.0)
    weights = fit_offline(spec_of(1e-7), TABLE, epochs=4).final_weights
    assert bits(weights) == bits(arrays_of(network().float()))


def test_the_scale_falls_and_grows_and_a_resume_keeps_it(monkeypatch):
    monkeypatch.setattr(step, "_GROWTH_STEPS", 2)
    spec = spec_of(1e5)
    start = fit_offline(spec, TABLE, epochs=3)
    assert start.progress.loss_scale < 2**8
    whole, resumed = (fit_offline(spec, TABLE, epochs=6, start=one) for one in (None, start))
    assert bits(arrays(resumed)) == bits(arrays(whole))
    assert fit_offline(spec_of(1e-3), TABLE, epochs=4).progress.loss_scale == 2**18


def test_a_gradient_that_no_scale_makes_finite_ends_the_fit():
    def loss(outputs, labels):
        return (outputs * 0).sqrt().mean()

    module = st.TorchModule(network().float(), autocast="float16")
    spec = trainer_of(module, optim.SGD(), loss=loss, dtype="float32").spec
    with pytest.raises(st.DivergenceError, match=r"gradient.*step 1"):
        fit_offline(spec, TABLE, workers=2)
