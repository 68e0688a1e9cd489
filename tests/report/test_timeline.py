"""Where the time goes. Layers sleep, so that the answers don't depend on the machine's speed."""

import itertools
import json
import time

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.fit.spec import TrainingSpec
from sparktrain.report.verdict import verdict
from sparktrain.worker.timing import PHASES, PhaseTimes, Stopwatch
from tests.offline import fit_offline
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer
from tests.spies import Identity


class Dawdles(Identity):
    def __init__(self, rank, seconds):
        self.rank, self.seconds = rank, seconds

    def backward(self, grad):
        time.sleep(self.seconds * (self.replica_context.stream[3] == self.rank))
        return grad


def test_waiting_for_a_slow_rank_is_told_from_communication():
    spec = TrainingSpec(
        network=mlp(Dawdles(2, 0.05)), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1)
    )
    timeline = st.Timeline()
    options = {"workers": 3, "batch_size": 60}
    fit_offline(spec, classes(600), on_snapshot=lambda timed: timeline.add(timed.times), **options)
    *quick, slow = timeline.ranks
    assert sum(one["rows"] for one in timeline.ranks) == 600
    assert slow["compute"] >= 0.5
    assert all(one["waiting"] > one["communication"] + slow["waiting"] for one in quick)
    assert timeline.summary.startswith(f"Rank 2 ({slow['host']}) is slow")


@pytest.mark.slow
def test_a_fit_writes_a_trace_whose_spans_never_overlap(spark, strategy, tmp_path):
    df = frame(spark, classes(120))
    model = trainer(mlp(Dawdles(1, 0.05)), strategy=strategy(workers=2)).fit(
        df, batch_size=40, validation=df, checkpoint=tmp_path / "run", verbose=False
    )
    table = model.timeline.to_pandas()
    assert (table["rank"].tolist(), table["rows"].sum()) == ([0, 1], 120)
    assert table["compute"][1] >= 0.15
    assert (table[["loading", "compute", "communication", "validation"]] > 0).all(axis=None)

    model.timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {
        one["pid"]: one["args"]["name"].partition(" (")[0] for one in events if one["ph"] == "M"
    }
    assert sorted(names.values()) == ["driver", "rank 0", "rank 1"]
    spans = sorted((one for one in events if one["ph"] == "X"), key=lambda x: (x["tid"], x["ts"]))
    for one, following in itertools.pairwise(spans):
        assert one["tid"] != following["tid"] or one["ts"] + one["dur"] <= following["ts"]
    slow = [x["dur"] for x in spans if (names[x["pid"]], x["name"]) == ("rank 1", "compute")]
    assert len(slow) == 3
    assert min(slow) >= 49_000
    assert {"reading the data", "checkpoint"} <= {one["name"] for one in spans}

    model.save(tmp_path / "model")
    assert "no timings" in repr(st.load(tmp_path / "model").timeline)
    with pytest.raises(st.StorageError, match="No such file"):
        model.timeline.save(tmp_path / "missing" / "trace.json")


def test_a_long_fit_has_few_spans_which_cover_all_of_its_time():
    watch = Stopwatch(0)
    for step in range(100_000):
        watch.begin_step(step)
        watch.lap("compute")
    times = watch.take()
    assert len(times.spans) < 500
    assert all(one[2] == following[1] for one, following in itertools.pairwise(times.spans))
    assert np.isclose(times.spans[-1][2] - times.spans[0][1], times.total, atol=1e-4)
    assert "steps 97 to 128" in [span[0] for span in times.spans]


def worker(rank, host="a", rows=100, **seconds):
    return PhaseTimes(rank, host, rows, dict.fromkeys(PHASES, 0.0) | seconds, steps=1000)


@pytest.mark.parametrize(
    ("workers", "fit_seconds", "sentence"),
    [
        ([worker(at, compute=9, communication=1) for at in (0, 1)], 11, "more workers may help"),
        ([worker(at, compute=2, communication=8) for at in (0, 1)], 11, "at most 1.1 times"),
        ([worker(0, compute=0.4, optimizer=0.5)], 1, "only 0.4 ms, so more workers won't help"),
        ([worker(at, compute=1) for at in (0, 1)], 10, "took 90% of the fit's 10.0 s"),
        (
            [worker(at, "ab"[at // 2], compute=5, waiting=5) for at in range(4)]
            + [worker(4, "c", compute=10)],
            11,
            "Host c is slow: it took 2.0 times",
        ),
        (
            [worker(0, rows=10, compute=3, waiting=7), worker(1, rows=190, compute=10)],
            11,
            "Rank 1 trained on 19.0 times as many rows",
        ),
    ],
)
def test_the_summary_names_what_limited_the_fit(workers, fit_seconds, sentence):
    assert sentence in verdict(workers, fit_seconds)
