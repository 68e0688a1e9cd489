"""All workers of a fit take one path: the compiled kernels, or their numpy twins."""

import os

import pytest
from pyspark import TaskContext

import sparktrain as st
from sparktrain import nn
from sparktrain.kernels import library
from tests.problems import assert_close, classes, mlp
from tests.runtime.fits import Recorder, arrow_table, frame, trainer

STEPS, WORKERS = 6, 2


class CountsPaths(nn.Module):
    """Counts the passes that each path has had. While `marker` exists, rank 1 has no library."""

    def __init__(self, marker=None):
        self.marker = marker
        self.passes = nn.Buffer([0, 0], aggregation="SUM")

    def forward(self, x):
        self.passes.value[int(bool(library.active()))] += self.training
        return x

    def backward(self, grad):
        return grad

    def __setstate__(self, state):
        vars(self).update(state)
        if self.marker and TaskContext.get():
            library._loaded = failing_on_rank_one(library._loaded, self.marker)


def failing_on_rank_one(load, marker):
    def loaded():
        fails = os.path.exists(marker) and TaskContext.get().partitionId() == 1
        return (None, "this executor has no library") if fails else load()

    return loaded


@pytest.fixture(scope="module")
def rows(spark):
    return frame(spark, classes(60))


@pytest.fixture
def fit(rows, spark):
    def run(strategy, kernels="true", marker=None, **options):
        body = nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2)
        network = nn.Sequential(*body, CountsPaths(marker), nn.Linear(8, 3))
        before = spark.conf.get("spark.sparktrain.kernels")
        spark.conf.set("spark.sparktrain.kernels", kernels)
        try:
            own = trainer(network, strategy=strategy, dtype="float64")
            model = own.fit(rows, epochs=STEPS, batch_size=60, verbose=False, **options)
        finally:
            spark.conf.set("spark.sparktrain.kernels", before)
        weights = dict(model.weights)
        in_numpy, compiled = weights.pop("4.passes") / WORKERS
        return weights, (in_numpy, compiled), [x["message"] for x in model.history.events]

    return run


def test_the_setting_chooses_the_path_and_only_rounding_differs(fit, strategy):
    compiled, steps, events = fit(strategy(workers=WORKERS))
    assert (steps, events) == ((0, STEPS), [])
    in_numpy, steps, events = fit(strategy(workers=WORKERS), kernels="false")
    assert (steps, events) == ((STEPS, 0), [])
    assert_close(in_numpy, compiled, 1e-10)


@pytest.mark.parametrize(
    "strategy",
    [
        st.RingAllReduce(workers=WORKERS, steps_per_round=2),
        st.DistBelief(workers=WORKERS, local_steps=2),
    ],
    ids=["ring", "DistBelief"],
)
@pytest.mark.slow
def test_one_worker_without_kernels_turns_all_to_numpy_for_good(
    fit, strategy, tmp_path, configured
):
    marker = tmp_path / "no library"

    class Breaks(Recorder):
        def on_epoch(self, entry):
            if entry["epoch"] == 2:
                marker.touch()

        def on_notice(self, message):
            marker.unlink(missing_ok=True)

    with configured(maxRestarts=0):
        weights, steps, (event,) = fit(strategy, marker=str(marker), callbacks=[Breaks()])
    assert "All workers compute in numpy" in event
    assert "this executor has no library" in event
    assert steps in [(STEPS - compiled, compiled) for compiled in range(2, STEPS)]
    assert_close(weights, fit(strategy)[0], 1e-10)


def test_a_copy_that_was_never_compiled_says_so(monkeypatch):
    monkeypatch.setattr(library, "compiled_files", list)
    fitting = trainer(mlp(CountsPaths()), workers=1)
    model = fitting.fit(arrow_table(classes(60)), epochs=STEPS, batch_size=60, verbose=False)
    (event,) = model.history.events
    assert tuple(model.weights["2.passes"]) == (STEPS, 0)
    assert "python -m sparktrain.kernels" in event["message"]
