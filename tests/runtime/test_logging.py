"""A fit logs through `logging`, and only when asked."""

import logging
import subprocess
import sys

import pytest

import sparktrain as st
from tests.problems import classes, mlp
from tests.ranks import run_ranks
from tests.runtime.fits import arrow_table, trainer
from tests.spies import Saboteur


class LosesWorkerOnce(Saboteur):
    has_fired = False

    def sabotage(self, grad):
        if LosesWorkerOnce.has_fired:
            return grad
        LosesWorkerOnce.has_fired = True
        raise st.ClusterError("A worker was lost.")


def test_rounds_restarts_and_checkpoints_are_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "sparktrain"):
        trainer(mlp(LosesWorkerOnce(0, 2)), workers=1).fit(
            arrow_table(classes(60)), batch_size=20, checkpoint=tmp_path / "run", verbose=False
        )
    assert caplog.text.count("Starting a round of the ring at step 0, on 1 workers.") == 2
    assert "Restarting from step 0." in caplog.text
    assert "Wrote the checkpoint" in caplog.text


def test_the_rendezvous_is_logged(caplog):
    with caplog.at_level(logging.INFO, "sparktrain"):
        run_ranks(2, lambda group: group.barrier())
    assert "Rank 1 of 2 listens on 127.0.0.1" in caplog.text
    assert "Rank 0 is linked to ranks [1]." in caplog.text


@pytest.mark.parametrize("set_up", ["", "logging.basicConfig()"])
def test_an_ignored_error_is_shown_only_by_a_program_that_asks(set_up):
    script = f"""
import logging
from sparktrain._util.logging import swallowed
{set_up}
with swallowed(logging.getLogger("sparktrain.fit"), "dividing", Exception, level=logging.ERROR):
    1 / 0
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ("Ignored an error while dividing: ZeroDivisionError" in run.stderr) == bool(set_up)
