"""What DistBelief does beyond the suite that it shares with the ring."""

import gc
import os
import time
from pathlib import Path

import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.strategies.distbelief.updates import RoundUpdates
from tests.problems import assert_close, bits, classes, mlp, spec_of
from tests.runtime.fits import Recorder, frame, trainer
from tests.spies import Counts, Identity, Stalls
from tests.strategies.local_sgd import averaged_replicas

TABLE = classes(240)


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, TABLE)


def fit(df, network=None, *, epochs=1, batch_size=20, until=None, callbacks=(), **options):
    strategy = st.DistBelief(**{"workers": 2, "local_steps": 4} | options)
    return trainer(network, strategy=strategy, dtype="float64").fit(
        df, epochs=epochs, until=until, batch_size=batch_size, callbacks=callbacks, verbose=False
    )


@pytest.mark.slow
@pytest.mark.oldest
def test_local_steps_equal_pytorch_replicas_that_are_averaged(train):
    """An epoch has rounds of 5, 5 and 2 steps."""
    outer = optim.SGD(0.7, 0.9, nesterov=True)
    options = {"workers": 3, "local_steps": 5, "batch_size": 20, "epochs": 2}
    model = fit(train, outer_optimizer=outer, **options)
    assert_close(model.weights, averaged_replicas(spec_of(), TABLE, outer=outer, **options), 1e-10)


@pytest.mark.slow
@pytest.mark.oldest
def test_more_workers_than_slots_count_each_row_once(train):
    model = fit(train, mlp(Counts()), workers=6, local_steps=6)
    assert (model.weights["2.rows"], model.weights["2.steps"]) == (240, 12)
    assert [(entry["step"], entry["rows"]) for entry in model.history] == [(12, 240)]


class LogsCaches(Identity):
    """Leaves a file for each Cache that is built. With `forgets`, no task finds one."""

    def __init__(self, folder, forgets):
        self.folder, self.forgets = str(folder), forgets

    def forward(self, x):
        from sparktrain.runtime.spark import tasks

        if self.training and not hasattr(self, "seen"):
            self.seen = Path(self.folder, f"{os.getpid()}-{time.time_ns()}").touch()
        if self.forgets:
            tasks.forget()
        return x


def caches_alive(_):
    from sparktrain.worker.cache import Cache

    gc.collect()
    return sum(isinstance(thing, Cache) for thing in gc.get_objects())


@pytest.mark.slow
def test_caches_are_reused_and_released_and_change_no_bit(spark, train, tmp_path_factory):
    models, built = [], []
    for forgets in (True, False):
        folder = tmp_path_factory.mktemp("caches")
        models.append(fit(train, mlp(LogsCaches(folder, forgets), nn.Dropout()), local_steps=2))
        built.append([path.name.split("-")[0] for path in folder.iterdir()])
    assert bits(models[0].weights) == bits(models[1].weights)
    assert len(built[0]) == 12
    assert len(built[1]) == len(set(built[1])) < 12
    assert spark.sparkContext.parallelize(range(8), 8).map(caches_alive).sum() == 0


@pytest.mark.slow
@pytest.mark.oldest
def test_broadcasts_are_destroyed_as_the_fit_goes(spark, train):
    def files():
        return len(os.listdir(spark.sparkContext._temp_dir))

    before, seen = files(), []
    fit(train, epochs=4, local_steps=6, callbacks=[lambda _: seen.append(files())])
    assert max(seen) <= before + 1
    assert files() == before


@pytest.mark.slow
def test_staleness_is_bounded_and_recorded(train):
    model = fit(train, epochs=6, local_steps=6, staleness=2, warm_start_steps=3)
    assert max(entry["staleness"] for entry in model.history) == 2
    assert [entry["rows"] for entry in model.history] == [240] * 6
    assert model.history[-1]["loss"] < 0.8 * model.history[0]["loss"]


@pytest.mark.slow
def test_bfloat16_changes_the_result_only_by_rounding(train):
    options = {"network": nn.Linear(5, 3), "until": triggers.MaxSteps(4)}
    exact, rounded = fit(train, **options), fit(train, compression="bfloat16", **options)
    assert bits(exact.weights) != bits(rounded.weights)
    assert_close(rounded.weights, exact.weights, 0.005)


@pytest.mark.slow
def test_a_stalled_task_is_abandoned(train, tmp_path, monkeypatch):
    late, extend, stalled = [], RoundUpdates.extend, tmp_path / "stalled"

    def noting_late_updates(self, updates):
        late.extend(one.rank for one in updates if one.round not in self._open)
        extend(self, updates)

    monkeypatch.setattr(RoundUpdates, "extend", noting_late_updates)

    class AwaitsTheLateUpdate(st.Callback):
        def on_epoch(self, entry):
            time.sleep(max(stalled.stat().st_mtime + 7 - time.time(), 0))

    policy = st.DropStragglers(fraction=0.01, max_fraction=0.5, warmup=1)
    network = mlp(Paces(), Stalls(1, 9, 5, stalled))
    model = fit(train, network, stragglers=policy, callbacks=[AwaitsTheLateUpdate()])
    (entry,) = model.history
    assert 30 < entry["dropped_rows"] == 240 - entry["rows"] < 50
    assert late == [1]


class Paces(Identity):
    """Slow in the warm-up, so that no healthy task is late after it. Slower still if `lasting`."""

    def __init__(self, lasting=False):
        self.lasting = lasting

    def forward(self, x):
        if self.training:
            time.sleep(0.1 if self.replica_context.stream[2] < 4 else 0.2 * self.lasting)
        return x


@pytest.mark.slow
def test_a_lasting_slowdown_drops_nothing(train):
    policy = st.DropStragglers(fraction=0.01, max_fraction=0.25, warmup=1)
    model = fit(train, mlp(Paces(lasting=True)), stragglers=policy)
    assert model.history[0]["dropped_rows"] == 0
    assert bits(model.weights) == bits(fit(train, mlp(Identity())).weights)


def test_a_model_too_large_for_sparks_results_is_refused_before_any_job(train):
    with pytest.raises(st.ConfigurationError, match=r"spark.driver.maxResultSize allows 4.0 MiB"):
        fit(train.where("assert_true(label < 0) IS NULL"), nn.Linear(5, 100_000))


def test_the_choice_is_explained(train):
    trainer(strategy=None).fit(train, callbacks=[recorder := Recorder()], verbose=False)
    assert recorder.settings["strategy"] == "RingAllReduce"
    assert recorder.notices == ["Using RingAllReduce: barrier jobs can run here."]


@pytest.mark.parametrize(
    "wrong",
    [{"local_steps": 0}, {"staleness": -1}, {"local_steps": 1, "outer_optimizer": optim.SGD()}],
)
def test_bad_options(wrong):
    with pytest.raises(st.ConfigurationError, match=next(iter(wrong))):
        st.DistBelief(**wrong)


def test_an_outer_schedule_may_not_watch_a_score_that_never_comes(train):
    outer = optim.SGD(1.0, schedule=optim.ReduceLROnPlateau())
    with pytest.raises(st.ConfigurationError, match="watches 'val_loss'"):
        fit(train, outer_optimizer=outer)
