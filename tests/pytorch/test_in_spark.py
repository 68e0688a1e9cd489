"""A torch optimizer through real kills and checkpoints."""

import pytest

import sparktrain as st
from tests.problems import assert_close
from tests.pytorch.modules import (
    RECIPES,
    TABLE,
    DiesOnce,
    network,
    plain_loop,
    trainer_of,
)
from tests.runtime.fits import Recorder, frame

GLOO = st.AllReduceOptions(communication_hint="gloo")


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, TABLE)


class Interrupted(Exception):
    pass


def interrupt_after_epoch_8(entry):
    if entry["epoch"] == 8:
        raise Interrupted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *(
            (name, st.RingAllReduce(workers=workers, steps_per_round=6))
            for name in RECIPES
            for workers in (1, 2, 3)
        ),
        ("AdamW", st.RingAllReduce(workers=2, steps_per_round=6, options=GLOO)),
        ("AdamW", st.DistBelief(workers=2, local_steps=1)),
    ],
    ids=lambda one: one if isinstance(one, str) else f"{type(one).__name__}-{one.workers}",
)
def test_it_equals_plain_pytorch_through_a_kill_and_a_resume(
    name, strategy, train, configured, tmp_path
):
    recipe, folder = RECIPES[name], tmp_path / "checkpoints"
    trainer = trainer_of(network(DiesOnce(5, tmp_path / "fired")), recipe, strategy=strategy)
    options = {"epochs": 14, "checkpoint": folder, "verbose": False}
    with configured(snapshotInterval="1ms"), pytest.raises(Interrupted):
        trainer.fit(train, callbacks=[interrupt_after_epoch_8], **options)
    model = trainer.fit(train, callbacks=[recorder := Recorder()], **options)
    restart, resume = model.history.events
    assert (restart["kind"], resume["kind"]) == ("restart", "resume")
    assert 0 < restart["step"] < resume["step"] < 14
    assert_close(model.weights, plain_loop(network(), recipe, 14), 1e-9)
    assert sum("on the CPU" in notice for notice in recorder.notices) == 1
    assert any("gloo" in notice for notice in recorder.notices) == ("gloo" in repr(strategy))
