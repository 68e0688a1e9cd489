"""A process may fork while one of its threads predicts."""

import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from tests.offline import model_offline

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
ROWS = {"x": np.eye(2)}


def model_with(collate):
    spec = st.Trainer(nn.Linear(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD()).spec
    return model_offline(spec, ROWS | {"label": np.ones(2)}, features=["x"], collate=collate)


def exit_code_of_a_child(is_right):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not is_right()))
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


WHILE_SCORING = {}  # a fit copies a closure, but not a function that it can import


def collate(batch):
    if threading.current_thread().name == "scoring":
        WHILE_SCORING["do"]()
    return batch["x"]


@pytest.mark.parametrize("seconds", [0.05, None], ids=["a short call", "a call that is stuck"])
def test_a_child_predicts_though_another_thread_was_predicting(seconds):
    entered, forked, calls = threading.Event(), threading.Event(), []

    def pause():
        entered.set()
        forked.wait(seconds)
        calls.append("ended")

    WHILE_SCORING["do"] = pause
    model = model_with(collate)
    wanted = model.predict(ROWS).tolist(), ["ended"] if seconds else []
    thread = threading.Thread(target=model.predict, args=[ROWS], name="scoring")
    thread.start()
    assert entered.wait(30)
    code = exit_code_of_a_child(lambda: (model.predict(ROWS).tolist(), calls) == wanted)
    forked.set()
    thread.join()
    assert code == 0
