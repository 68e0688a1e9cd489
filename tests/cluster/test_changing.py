"""The ring on a standalone cluster with dynamic allocation, whose hosts come and go."""

import contextlib
import re
import signal

import cloudpickle
import pytest

import sparktrain as st
from sparktrain import nn
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests import spies
from tests.cluster.standalone import Standalone, kill_tree, wait_until
from tests.problems import assert_close, classes, mlp
from tests.runtime.fits import Recorder, frame, trainer

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]
NEVER = 0  # as a cue's number of workers
SETTINGS = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.executor.cores": "1",
    "spark.executor.memory": "1g",  # all of a host's, so that it has one executor at a time
    "spark.decommission.enabled": "true",
    "spark.sparktrain.slotTimeout": "5s",
    "spark.sparktrain.snapshotInterval": "200ms",
    # Spark then copies the task of a ring of one, and the copy takes a slot that it could grow to.
    "spark.speculation": "true",
    "spark.speculation.minTaskRuntime": "1s",
    "spark.speculation.task.duration.threshold": "1s",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cloudpickle.register_pickle_by_value(spies)
        stack.callback(cloudpickle.unregister_pickle_by_value, spies)
        yield Standalone(stack, tmp_path_factory.mktemp("changing"), slots=1, workers=1)


@pytest.fixture(scope="module")
def spark(cluster):
    with cluster.session(SETTINGS) as session:
        yield session


class Script(Recorder):
    """Each cue is a number of workers, and what to do once so many have trained for a moment."""

    def __init__(self, folder, *cues):
        super().__init__()
        self.layer, self.hurry = spies.Paced(0.1, folder / "quick"), (folder / "quick").touch
        self.cues, self.sizes, self.reports = list(cues), [], 0

    def on_start(self, settings):
        self.sizes.append(settings["workers"])

    def on_notice(self, message):
        if resized := re.match(r"Going on with (\d+)", message):
            self.sizes.append(int(resized[1]))
            self.reports = 0

    def on_progress(self, step, loss):
        super().on_progress(step, loss)
        self.reports += 1
        if self.cues and self.cues[0][0] == self.sizes[-1] and self.reports > 5:
            self.cues.pop(0)[1]()
            if not self.cues:
                self.hurry()


def fit(spark, layer, *callbacks, workers=3, has_table=False):
    """A table is sharded, but for the calm fit's lone worker."""
    df, network, features = frame(spark, classes(600)), mlp(nn.Dropout(0.2), layer), "features"
    if has_table:
        df = df.selectExpr("*", "int(weight * 1000) % 97 AS id")
        table = nn.Embedding(97, 3, sharded=workers > 1)
        network = nn.Branches({"x": network, "id": table}, join="sum")
        features = {"x": "features", "id": "id"}
    options = {"epochs": 50, "batch_size": 30, "callbacks": callbacks, "verbose": False}
    fitting = trainer(network, workers=workers, dtype="float64")
    return fitting.fit(df, features=features, validation=df, **options)


def assert_like_a_calm_fit(spark, model, **options):
    calm = fit(spark, spies.Identity(), workers=1, **options)
    assert calm.history.events == []
    assert_close(model.weights, calm.weights, 1e-9)
    for name in ("loss", "val_loss", "rows"):
        ours, theirs = ([entry[name] for entry in one.history] for one in (model, calm))
        assert ours == pytest.approx(theirs, abs=1e-9)


def kinds(model):
    return [event["kind"] for event in model.history.events]


def test_from_no_executor_to_three_to_two_and_back(spark, cluster, tmp_path):
    assert (cluster.executors(), SparkRuntime(spark).slots()) == ([], 0)
    script = Script(
        tmp_path,
        (1, lambda: [cluster.start_worker() for _ in range(2)]),
        (3, lambda: kill_tree(cluster.workers[1])),
        (2, cluster.start_worker),
        (3, lambda: None),
    )
    model = fit(spark, script.layer, script, has_table=True)
    assert script.sizes in ([1, 3, 2, 3], [1, 2, 3, 2, 3])  # the two hosts may come far apart
    assert kinds(model) == ["resize"] * (len(script.sizes) - 2) + ["restart", "resize", "resize"]
    assert_like_a_calm_fit(spark, model, has_table=True)


def test_a_speculated_rank_does_no_harm(spark, tmp_path):
    def has_a_copy():
        stages = spark._jsc.sc().statusStore().activeStages()
        return stages.size() == 1 and stages.head().numActiveTasks() == 2

    script = Script(tmp_path, (1, lambda: wait_until(has_a_copy)))
    model = fit(spark, script.layer, script, workers=1)
    assert (script.cues, kinds(model)) == ([], [])
    assert_like_a_calm_fit(spark, model)


def test_an_executor_that_is_decommissioned_is_left_without_losing_a_step(spark, cluster, tmp_path):
    class HurriesOnceItLeaves(st.Callback):
        def on_notice(self, message):
            if message.startswith("Leaving executor"):
                script.hurry()

    wait_until(cluster.executors)
    leaving = cluster.executors()[0]
    script = Script(tmp_path, (3, lambda: leaving.send_signal(signal.SIGPWR)), (NEVER, None))
    model = fit(spark, script.layer, script, HurriesOnceItLeaves())
    # Whether it also shrinks depends on how soon Spark has another executor.
    assert [kind for kind in kinds(model) if kind != "resize"] == ["decommission"]
    assert not leaving.is_running()
    assert script.steps == sorted(script.steps)
    assert_like_a_calm_fit(spark, model)
