"""A fit with one worker runs in the calling thread, which has torch's state as the user set it."""

import copy
import functools
import threading

import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from tests.problems import bits
from tests.pytorch.modules import RECIPES, TABLE, arrays_of, network, torch, trainer_of

ROWS = pa.table({"features": list(TABLE["features"]), "label": TABLE["label"]})
MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "another default device": lambda: torch.device("meta"),
}
FACTORS = torch.tensor([1.0, 2.0, 3.0])


def scaled_loss(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs * FACTORS, labels)


def torchs_state():
    is_cast = (FACTORS[None] @ FACTORS[:, None]).dtype != FACTORS.dtype
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), is_cast
    return *modes, torch.get_num_threads(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    ("loss", "optimizer", "autocast"),
    [
        (nn.CrossEntropyLoss(), optim.Adam(0.05), None),
        (torch.nn.CrossEntropyLoss(), RECIPES["AdamW"], None),
        (scaled_loss, optim.SGD(0.5), "bfloat16"),
    ],
    ids=["ours", "torch's", "own autocast"],
)
def test_the_callers_modes_change_no_result_and_stay(loss, optimizer, autocast, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # which is not the fit's number
    module = network(torch.nn.Dropout(0.1)).float()
    wrapped, before = st.TorchModule(module, autocast=autocast), copy.deepcopy(module)
    trainer = trainer_of(wrapped, optimizer, loss=loss, dtype="float32")

    def results():
        model = trainer.fit(ROWS, epochs=2, batch_size=16, verbose=False)
        scores = model.predict(TABLE["features"]).tolist(), model.evaluate(ROWS)
        return bits(model.weights), bits(arrays_of(model.to_torch())), scores

    expected = results()
    for name, mode in MODES.items():
        torch.manual_seed(1)
        with mode():
            state = torchs_state()
            assert results() == expected, name
            assert torchs_state() == state, name
    assert bits(arrays_of(module)) == bits(arrays_of(before))
    assert all(one.grad is None for one in module.parameters())


class Stops(torch.nn.Module):
    def forward(self, x):
        raise LookupError(threading.get_ident())


def test_an_error_of_the_module_is_raised_in_the_calling_thread_and_changes_nothing():
    trainer = trainer_of(network(Stops()), optim.SGD())
    with torch.no_grad():
        state = torchs_state()
        with pytest.raises(LookupError, match=str(threading.get_ident())):
            trainer.fit(ROWS, verbose=False)
        assert torchs_state() == state


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_gpus_random_state_and_the_current_gpu_stay():
    trainer = trainer_of(network(torch.nn.Dropout(0.1)), optim.SGD())
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        states = [one.tolist() for one in torch.cuda.get_rng_state_all()]
        trainer.fit(ROWS, verbose=False)
        assert torch.cuda.current_device() == last
        assert [one.tolist() for one in torch.cuda.get_rng_state_all()] == states
