"""Seeded kills in the middle of writing a large state: `python -m tests.cluster.kills 100`.

Each kill is a SIGKILL, of a worker or of the driver. The fit must then end with a calm fit's bits,
and leave nothing but its checkpoints. In every third, a table is sharded. With `--spark`,
workers die on two real executors.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

import sparktrain as st
from sparktrain import triggers
from sparktrain.strategies.ring import files
from tests.problems import bits
from tests.spies import Identity, signal_once
from tests.state import treat_as_large
from tests.state.fits import (
    COLUMNS,
    frame,
    hide_store,
    leftovers,
    manifests,
    network,
    rows,
    trainer,
)

WORKER, DRIVER, COMMIT = "a worker", "the driver, as a worker writes", "the driver, as it commits"
IDS = 700  # so few that there are new bases as well as patches
_CHUNKS, _OPERATIONS = 170, 130  # fewer than a worker writes in a fit, and than the driver makes


class KillsInWrite(Identity):
    """Once a rank has written so many chunks, it kills itself or the driver."""

    def __init__(self, folder, victim=None, rank=0, chunks=0):
        self.folder, self.victim, self.rank, self.chunks = str(folder), victim, rank, chunks

    def forward(self, x):
        if self.training and self.replica_context.stream[2] == 0:
            self._arm(
                self.victim in (WORKER, DRIVER) and self.replica_context.stream[3] == self.rank
            )
        return x

    def _arm(self, is_armed):
        pour, written = getattr(files._pour, "original", files._pour), itertools.count()
        fired = Path(self.folder, "fired")

        def after_chunk():
            if next(written) == self.chunks and not fired.exists():
                fired.touch()
                os.kill(os.getpid() if self.victim == WORKER else os.getppid(), signal.SIGKILL)

        def killing(chunks, write):
            return pour(chunks, lambda *part: (write(*part), after_chunk()))

        files._pour, killing.original = killing if is_armed else pour, pour


def kill_in_commit(folder, operations):
    """Die before one of this process's changes to the checkpoints' folder."""
    made = itertools.count()

    def hear(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_ours = (changes or writes) and str(arguments[0]).startswith(f"{folder}/run/s")
        if is_ours and next(made) == operations:
            signal_once(folder / "fired", signal.SIGKILL)

    sys.addaudithook(hear)


def fit(data, validation, sharded, layer, checkpoint=None):
    return trainer(network(layer, ids=IDS, sharded=sharded), workers=2).fit(
        data,
        validation=validation,
        validate=triggers.EverySteps(5),
        until=triggers.EarlyStopping(patience=99),
        epochs=3,
        checkpoint=checkpoint,
        **COLUMNS,
    )


def survive(seed, data, folder, calm, victims):
    """Strike once, and return the victim and the step from which the fit went on."""
    rng = random.Random(seed)
    victim = victims[seed % len(victims)]
    layer = KillsInWrite(folder, victim, rng.randrange(2), rng.randrange(_CHUNKS))
    every = triggers.EverySteps(rng.choice([1, 2]))
    checkpoint = st.Checkpoint(folder / "run", every=every, keep=rng.choice([1, 2]))

    def doomed():
        if victim == COMMIT:
            kill_in_commit(folder, rng.randrange(_OPERATIONS))
        fit(*data, layer, checkpoint)

    with pytest.MonkeyPatch.context() as patched:
        treat_as_large(patched)
        if rng.random() < 0.4:
            hide_store(patched)
        if victim != WORKER:
            (driver := multiprocessing.get_context("fork").Process(target=doomed)).start()
            driver.join(120)
            assert driver.exitcode == -signal.SIGKILL
        committed = [one["snapshot"]["step"] for one in manifests(checkpoint.path)]
        model = fit(*data, layer, checkpoint)
    events = [(event["kind"], event["step"]) for event in model.history.events]
    assert (folder / "fired").exists()
    if victim == WORKER:
        assert [kind for kind, _ in events] == ["restart"]
    else:
        assert events == [("resume", step) for step in committed[-1:]]
    assert bits(model.weights) == calm
    assert (leftovers(checkpoint.path), len(manifests(checkpoint.path))) == (set(), checkpoint.keep)
    assert len(list(checkpoint.path.glob("step-*"))) == checkpoint.keep
    return victim, events[0][1] if events else 0


def survive_all(seeds, spark=None):
    """Return how many kills each victim has had."""
    data = rows(ids=IDS), rows(64, ids=IDS, seed=1)
    data = [frame(spark, one) for one in data] if spark else data
    calm = {x: bits(fit(*data, x, KillsInWrite("")).weights) for x in (False, True)}
    victims, counts = [WORKER] if spark else [WORKER, DRIVER, WORKER, COMMIT], collections.Counter()
    for seed in seeds:
        sharded = seed % 3 == 0
        with tempfile.TemporaryDirectory() as folder:
            victim, step = survive(seed, [*data, sharded], Path(folder), calm[sharded], victims)
        print(f"seed {seed}: killed {victim}, and went on from step {step}", flush=True)
        counts[victim] += 1
    return counts


if __name__ == "__main__":
    from tests.cluster import kills  # so that workers can import the layer
    from tests.cluster.sessions import own_session

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--spark", action="store_true")
    given = parser.parse_args()
    with own_session("local-cluster[2,1,1024]") if given.spark else nullcontext() as spark:
        print(dict(kills.survive_all(range(given.kills), spark)))
