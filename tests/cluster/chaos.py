"""Seeded faults at every phase of a fit, on a standalone cluster: `python -m tests.cluster.chaos`.

No fit may hang, and each must end with the bits of a calm one. One that went on with another number
of workers must end within 1e-9 of it.
"""

import _thread
import argparse
import collections
import contextlib
import itertools
import random
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

import sparktrain as st
from sparktrain import nn
from sparktrain.ml import NeuralClassifier
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.cluster.faults import KINDS, Faults
from tests.cluster.standalone import Standalone, wait_until
from tests.conftest import ROOT
from tests.problems import assert_close, bits, classes
from tests.runtime.fits import frame, trainer

WORKERS = 4
HANG_SECONDS = 600
SETTINGS = {
    "spark.executorEnv.PYTHONPATH": str(ROOT),
    "spark.python.daemon.module": "tests.warm_daemon",
    "spark.executor.cores": "2",
    # Else the frame's partitions follow the executors, and with them the rounding of `evaluate`.
    "spark.default.parallelism": str(WORKERS),
    "spark.log.level": "OFF",
    "spark.sparktrain.snapshotInterval": "50ms",
    "spark.sparktrain.timeout": "6s",
    "spark.sparktrain.maxRestarts": "10",  # all of a fit's faults may come before its first step
}
ALLOCATIONS = {"static": {}, "dynamic": {"spark.dynamicAllocation.enabled": "true"}}


def built_in():
    return nn.Sequential(nn.Linear(5, 300), nn.ReLU(), nn.Dropout(0.1), nn.Linear(300, 3))


def in_torch():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3)
    return st.TorchModule(torch.nn.Sequential(*layers))


def by_trainer(make_network, strategy):
    def fit(df, may_resize):
        slot_timeout = "2s" if may_resize else "120s"
        df.sparkSession.conf.set("spark.sparktrain.slotTimeout", slot_timeout)
        return trainer(make_network(), strategy=strategy, dtype="float64").fit(
            df, epochs=3, batch_size=50, validation=df, verbose=False
        )

    return fit


def by_estimator(df, may_resize):
    """It trains in float32, where another number of workers would not come within 1e-9."""
    df.sparkSession.conf.set("spark.sparktrain.slotTimeout", "120s")
    columns = ["features", "weight"]
    size = {"numWorkers": WORKERS, "strategyOptions": {"min_workers": WORKERS}}
    estimator = NeuralClassifier(featuresCols=columns, epochs=3, batchSize=50, **size)
    return estimator.fit(df).model


RING = st.RingAllReduce(workers=WORKERS)
DIST_BELIEF = st.DistBelief(workers=WORKERS, local_steps=40)
FITS = {
    "the ring": by_trainer(built_in, RING),
    "DistBelief": by_trainer(built_in, DIST_BELIEF),
    "an estimator": by_estimator,
    "torch in the ring": by_trainer(in_torch, RING),
    "torch in DistBelief": by_trainer(in_torch, DIST_BELIEF),
}


@contextlib.contextmanager
def deadline():
    timer = threading.Timer(HANG_SECONDS, _thread.interrupt_main)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def outcome(name, df, *, may_resize=False):
    """The model, and its losses with that of an evaluation."""
    wait_until(lambda: has_all_slots(SparkRuntime(df.sparkSession)))
    with deadline(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Restarting the job")
        model = FITS[name](df, may_resize)
        losses = [entry[key] for entry in model.history for key in ("loss", "val_loss")]
        return model, [*losses, model.evaluate(df)["loss"]]


def has_all_slots(cluster):
    return cluster.platform.allocates_dynamically or cluster.slots() == WORKERS


def compare(calm, disturbed):
    (calm_model, calm_losses), (model, losses) = calm, disturbed
    if any(event["kind"] == "resize" for event in model.history.events):
        assert_close(model.weights, calm_model.weights, 1e-9)
        np.testing.assert_allclose(losses, calm_losses, rtol=0, atol=1e-9)
        return "within 1e-9"
    assert bits(model.weights) == bits(calm_model.weights), "the weights differ"
    assert losses == calm_losses, f"the losses are {losses}, not {calm_losses}"
    return "the same bits"


def disturbed_fits(cluster, spark, names, count, per_fit, rng):
    """Yields the name, the `Faults` and the verdict of each fit, up to `count` faults."""
    df, calm, moments = frame(spark, classes(4000)), {}, {}
    kinds = itertools.cycle(KINDS)
    for name in itertools.cycle(names):
        if name not in calm:
            with Faults(cluster, rng) as counting:
                calm[name] = outcome(name, df)
            moments[name] = counting.seen
        chosen = list(itertools.islice(kinds, min(per_fit, count)))
        began = time.monotonic()
        with Faults(cluster, rng, chosen, moments[name]) as faults:
            disturbed = outcome(name, df, may_resize=rng.random() < 0.5)
        verdict = compare(calm[name], disturbed)
        events = ", ".join(event["kind"] for event in disturbed[0].history.events) or "no event"
        print(f"  {name}: {verdict} after {time.monotonic() - began:.0f} s ({events})", flush=True)
        yield name, faults, verdict
        count -= len(faults.fired)
        if not count:
            return


def chaos(folder, faults, seed, per_fit=4, allocations=tuple(ALLOCATIONS), names=tuple(FITS)):
    """Returns how many faults there were of each kind, phase, fit, allocation and verdict."""
    rng, tally = random.Random(seed), collections.defaultdict(collections.Counter)
    pauses = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        cluster = Standalone(stack, folder, python=sys.executable)
        for at, allocation in enumerate(allocations):
            print(f"With {allocation} allocation:")
            count = len(range(at, faults, len(allocations)))
            with cluster.session(SETTINGS | ALLOCATIONS[allocation]) as spark:
                fits = disturbed_fits(cluster, spark, names, count, per_fit, rng)
                for name, struck, verdict in fits:
                    for kind, seconds in struck.pauses:
                        pauses[kind].append(seconds)
                    for kind, phase in struck.fired:
                        facts = {"kind": kind, "phase": phase, "fit": name}
                        facts |= {"allocation": allocation, "verdict": verdict}
                        for aspect, value in facts.items():
                            tally[aspect][value] += 1
    for aspect, counts in tally.items():
        print(f"By {aspect}: {', '.join(f'{value} {n}' for value, n in counts.most_common())}.")
    for kind, seconds in pauses.items():
        spread = f"median {np.median(seconds):.1f} s, at most {max(seconds):.1f} s"
        print(f"From {kind} until training went on, {len(seconds)} times: {spread}.")
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-fit", type=int, default=4)
    parser.add_argument("--allocations", nargs="+", choices=ALLOCATIONS, default=list(ALLOCATIONS))
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS), dest="names")
    with tempfile.TemporaryDirectory() as scratch:
        chaos(Path(scratch), **vars(parser.parse_args()))
