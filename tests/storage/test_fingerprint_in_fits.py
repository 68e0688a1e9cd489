"""Change one thing in a fit: then its checkpoint is refused, or that thing is on the short list.

Every argument of `Trainer`, `fit`, `Checkpoint`, the strategies and the estimators is classified
here, with the values to try. A fit is stopped as soon as it says that it resumes.
"""

import inspect
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as values

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from sparktrain.ml import NetworkEstimator, NeuralClassifier, NeuralRegressor

REFUSED = "refused"
GOES_ON = "resumes, but is not handed the finished model"
FREE = "changes nothing"


class ResumedError(Exception):
    pass


class StopsOnResuming(st.Callback):
    def on_notice(self, message):
        if message.startswith("Resuming"):
            raise ResumedError


def outcome(fit):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fit()
    except ResumedError:
        return FREE
    except st.ConfigurationError as error:
        for words, kind in (("another fit. Its", REFUSED), ("with other settings", GOES_ON)):
            if words in str(error):
                return kind
        raise
    raise AssertionError("The fit didn't find its checkpoint.")


def among(*options):
    return values.sampled_from(options)


def network(bend=nn.Tanh, rate=0.1, join="sum"):
    ends = nn.Branches({"p": nn.Linear(3, 2), "q": nn.Linear(3, 2)}, join=join)
    body = nn.Sequential(nn.Linear(2, 3), bend(), nn.Dropout(rate), ends)
    return nn.Branches({"y": body}, join=None)


def stacking(names, factor=1.0):
    return lambda batch: factor * np.stack([batch[name] for name in names], axis=1)


@pytest.fixture(scope="module")
def rows():
    at = np.arange(80)
    numbers = {"a": np.sin(at), "b": np.cos(at), "y": at % 2, "z": at % 3 % 2, "w": 1 + at % 3}
    others = {"held": at % 5 == 0, "size": np.where(at % 4, "small one", "Big one")}
    return pd.DataFrame(numbers | others | {"v": [[one, 1] for one in range(80)]})


@pytest.fixture(scope="module")
def in_spark(spark, rows):
    """For DistBelief. A checkpoint of either kind of rows resumes on the other."""
    return spark.createDataFrame(rows).coalesce(1).localCheckpoint()


RATES, COUNTS = values.floats(0.11, 0.9), values.integers(2, 9)
# By argument: what a change of it means, and other values. Those of `LATE` are made of the rows.
TRAINER = {
    "network": (REFUSED, among(network(join="product"), network(nn.ReLU))),
    "network, dropout": (GOES_ON, RATES.map(lambda rate: network(rate=rate))),
    "loss": (REFUSED, RATES.map(lambda x: {"y": nn.CrossEntropyLoss([1, x])})),
    "optimizer": (GOES_ON, RATES.map(optim.Adam)),
    "optimizer, schedule": (GOES_ON, COUNTS.map(lambda n: optim.Adam(schedule=optim.StepLR(n)))),
    "optimizer, kind": (REFUSED, among(optim.SGD(0.1), optim.AdamW())),
    "metrics": (REFUSED, among({"y": [metrics.F1(average="macro")]}, {"y": [metrics.Accuracy()]})),
    "loss_weights": (REFUSED, RATES.map(lambda x: {"y": x})),
    "strategy": (GOES_ON, among(st.DistBelief(workers=1))),
    "dtype": (REFUSED, among("float64")),
    "seed": (REFUSED, COUNTS),
    "frozen": (REFUSED, among(["y.0"], ["*.bias"])),
    "clip_value": (GOES_ON, RATES),
    "clip_norm": (GOES_ON, RATES),
    "micro_batch_size": (GOES_ON, COUNTS),
}
FIT = {
    "df": (REFUSED, COUNTS.map(lambda n: lambda df, _: df.head(70 + n))),
    "df, order": (FREE, among(lambda df, _: df.sort_values("a"))),
    "features": (REFUSED, among(["a", "b", "w"], {"a": "b", "b": "a"})),
    "label": (REFUSED, among({"y": "z"})),
    "weight": (REFUSED, among("w")),
    "collate": (REFUSED, among(stacking("ba")) | RATES.map(lambda x: stacking("ab", x))),
    "epochs": (GOES_ON, among(1)),
    "until": (GOES_ON, COUNTS.map(lambda n: triggers.EarlyStopping(patience=n))),
    "batch_size": (GOES_ON, COUNTS),
    "drop_last": (GOES_ON, among(True)),
    "validation": (REFUSED, among(lambda df, _: df[df.a > 0], lambda df, _: None)),
    "validate": (GOES_ON, COUNTS.map(triggers.EverySteps)),
    "initial": (REFUSED, among(lambda _, model: model)),
    "callbacks": (FREE, among([print, StopsOnResuming()])),
    "verbose": (FREE, among(True)),
}
LATE = ("df", "validation", "initial")
CHECKPOINT = {
    "every": (FREE, COUNTS.map(triggers.EverySteps)),
    "keep": (FREE, COUNTS),
    "strict": (FREE, among(False)),
    "frozen": (FREE, among(False)),
    "storage_options": (FREE, among({"auto_mkdir": True})),
}
RING = {
    "workers": (FREE, among(2)),
    "min_workers": (FREE, among(1)),
    "replicas": (FREE, COUNTS),
    "steps_per_round": (FREE, COUNTS),
    "algorithm": (FREE, among("ring")),
    "packer": (FREE, among(st.NoPacking())),
    "compression": (GOES_ON, among("bfloat16")),
    "options": (FREE, among(st.AllReduceOptions(communication_hint="ring"))),
    "overlap": (FREE, among(False)),
    "stragglers": (GOES_ON, among(st.DropStragglers())),
}
DIST_BELIEF = {name: RING[name] for name in ("workers", "replicas", "compression", "stragglers")}
DIST_BELIEF |= dict.fromkeys(("local_steps", "staleness", "warm_start_steps"), (GOES_ON, COUNTS))
DIST_BELIEF["outer_optimizer"] = GOES_ON, RATES.map(optim.SGD)
TABLES = {
    st.Trainer: TRAINER,
    st.Trainer.fit: FIT,
    st.Checkpoint: CHECKPOINT,
    st.RingAllReduce: RING,
    st.DistBelief: DIST_BELIEF,
}

ESTIMATOR = {
    "featuresCol": (FREE, among("v")),  # while featuresCols is set
    "featuresCols": (REFUSED, among(["b", "a"])),
    "labelCol": (REFUSED, among("z")),
    "weightCol": (REFUSED, among("w")),
    "predictionCol": (FREE, among("out")),
    "probabilityCol": (FREE, among("out")),
    "rawPredictionCol": (FREE, among("out")),
    "validationFraction": (REFUSED, values.floats(0.4, 0.6)),
    "validationIndicatorCol": (REFUSED, among("held")),
    "handleInvalid": (FREE, among("skip")),  # while no row is skipped
    "epochs": (GOES_ON, among(1)),
    "patience": (GOES_ON, values.integers(6, 9)),
    "batchSize": (GOES_ON, COUNTS),
    "learningRate": (GOES_ON, RATES),
    "numWorkers": (FREE, among(2)),
    "strategy": (GOES_ON, among("DistBelief")),
    "strategyOptions": (GOES_ON, among({"compression": "bfloat16"})),
    "initial": (REFUSED, among(lambda _, model: model)),
    "seed": (REFUSED, COUNTS),
    "verbose": (FREE, among(True)),
    "callbacks": (FREE, among([print, StopsOnResuming()])),
}
TABLE = {
    "categoricalCols": (REFUSED, among(["w"])),
    "textCols": (REFUSED, among(["size"])),
    "timeCol": (REFUSED, among("b")),
    "contributionsCol": (FREE, among("why")),
    "metric": (REFUSED, among("accuracy")),
    "members": (REFUSED, among(2, 3)),
    "maxCategories": (REFUSED, among(1)),
    "caseSensitive": (REFUSED, among(False)),
    "hiddenLayers": (REFUSED, COUNTS.map(lambda n: [n, 2])),
    "dropout": (GOES_ON, RATES),
    "optimizer": (REFUSED, among("SGD", "Adam")),
    "optimizerOptions": (GOES_ON, RATES.map(lambda x: {"weight_decay": x})),
}
CLASSES = {
    "classWeight": (REFUSED, RATES.map(lambda x: {0: x, 1: 1})),
    "thresholds": (REFUSED, RATES.map(lambda x: [x, 0.1])),
}
AMOUNTS = {  # tried on a fit with the `SETTING` that each needs
    "loss": (REFUSED, among("mae", "poisson")),
    "quantiles": (REFUSED, among([0.2, 0.8])),
    "quantilesCol": (FREE, among("out")),
    "epsilon": (REFUSED, among(2.0)),
    "variancePower": (REFUSED, among(1.2)),
    "offsetCol": (REFUSED, among("b")),
}
SETTING = {
    "quantiles": "quantile",
    "epsilon": "huber",
    "variancePower": "tweedie",
    "offsetCol": "poisson",
}
ESTIMATORS = {
    NetworkEstimator: ESTIMATOR,
    NeuralRegressor: ESTIMATOR | TABLE | AMOUNTS,
    NeuralClassifier: ESTIMATOR | TABLE | CLASSES,
}
few = settings(max_examples=2, phases=[Phase.generate])


def test_every_argument_is_classified():
    the_folder = {"checkpoint", "path"}
    for function, table in TABLES.items():
        arguments = inspect.signature(function).parameters.keys() - the_folder - {"self"}
        assert arguments == {name.partition(",")[0] for name in table}
    for estimator, table in ESTIMATORS.items():
        assert {param.name for param in estimator().params} - the_folder == table.keys()


def fit(rows, path, changes, kind=st.RingAllReduce):
    strategy = kind(**{"workers": 1, "replicas": 2} | changes.get(kind, {}))
    arguments = {"network": network(), "loss": {"y": nn.CrossEntropyLoss()}}
    arguments |= {"optimizer": optim.Adam(), "metrics": {"y": [metrics.F1()]}, "strategy": strategy}
    options = {"df": rows, "features": ["a", "b"], "label": {"y": "y"}, "collate": stacking("ab")}
    options |= {"epochs": 2, "batch_size": 40, "validation": rows, "verbose": False}
    options["callbacks"] = [StopsOnResuming()]
    options["checkpoint"] = st.Checkpoint(path, **changes.get(st.Checkpoint, {}))
    trainer = st.Trainer(**arguments | changes.get(st.Trainer, {}))
    return trainer.fit(**options | changes.get(st.Trainer.fit, {}))


@pytest.fixture(scope="module")
def finished(in_spark, tmp_path_factory):
    """By strategy, the folder of a finished fit, and its model."""
    folders = {kind: tmp_path_factory.mktemp("run") for kind in (st.RingAllReduce, st.DistBelief)}
    return {kind: (path, fit(in_spark, path, {}, kind)) for kind, path in folders.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "name"), [(f, name) for f in TABLES for name in TABLES[f]])
@few
@given(data=values.data())
def test_one_change_in_a_trainers_fit(rows, in_spark, finished, function, name, data):
    rows = in_spark if function is st.DistBelief or name == "strategy" else rows
    kind = st.DistBelief if function is st.DistBelief else st.RingAllReduce
    (path, model), (meaning, others) = finished[kind], TABLES[function][name]
    argument, value = name.partition(",")[0], data.draw(others)
    change = {argument: value(rows, model) if argument in LATE else value}
    assert outcome(lambda: fit(rows, path, {function: change}, kind)) == meaning


@pytest.mark.slow
def test_the_whole_short_list_may_change_while_there_is_more_to_train(in_spark, finished, tmp_path):
    changes = {
        st.Trainer: {"network": network(rate=0.3), "clip_value": 1, "clip_norm": 1}
        | {"optimizer": optim.Adam(0.1, (0.5, 0.6), schedule=optim.StepLR(1))}
        | {"micro_batch_size": 4, "strategy": st.DistBelief(workers=1, compression="bfloat16")},
        st.Trainer.fit: {"epochs": 3, "until": triggers.EarlyStopping(), "batch_size": 30}
        | {"drop_last": True, "validate": triggers.EverySteps(1), "callbacks": []},
    }
    path = shutil.copytree(finished[st.RingAllReduce][0], tmp_path / "run")
    history = fit(in_spark, path, changes).history
    assert (history.events[0]["kind"], history[-1]["epoch"]) == ("resume", 3)


def estimator_fit(kind, rows, path, **changes):
    if kind is NetworkEstimator:
        trainer = st.Trainer(nn.Linear(2, 2), loss=nn.CrossEntropyLoss(), optimizer=optim.Adam())
        estimator = NetworkEstimator(trainer, featuresCols=["a", "b"])
    else:
        estimator = kind(featuresCols=["a", "w", "size"], hiddenLayers=[2], members=1)
    estimator.setParams(labelCol="y", epochs=2, validationFraction=0.2, numWorkers=1)
    estimator.setParams(checkpoint=str(path), callbacks=[StopsOnResuming()])
    return estimator.setParams(**changes).fit(rows)


@pytest.fixture(scope="module")
def finished_stages(rows, tmp_path_factory):
    folders = {
        kind: tmp_path_factory.mktemp("run") for kind in (NetworkEstimator, NeuralClassifier)
    }
    return {kind: (path, estimator_fit(kind, rows, path)) for kind, path in folders.items()}


@pytest.mark.slow
def test_a_table_in_other_partitions_is_the_same_fit(rows, in_spark, tmp_path):
    options = {"labelCol": "b", "featuresCols": ["a", "v", "size"], "members": 2}
    estimator_fit(NeuralRegressor, rows, tmp_path, **options)
    shuffled = in_spark.repartition(3, "b")
    assert outcome(lambda: estimator_fit(NeuralRegressor, shuffled, tmp_path, **options)) == FREE


@pytest.mark.slow
@pytest.mark.parametrize("name", AMOUNTS)
@settings(few, max_examples=1)
@given(data=values.data())
def test_one_change_in_a_regressors_objective(rows, tmp_path_factory, name, data):
    path, setting = tmp_path_factory.mktemp("run"), {"loss": SETTING.get(name, "mse")}
    estimator_fit(NeuralRegressor, rows, path, **setting)
    meaning, others = AMOUNTS[name]
    change = setting | {name: data.draw(others)}
    assert outcome(lambda: estimator_fit(NeuralRegressor, rows, path, **change)) == meaning


# The Params that all estimators share are tried on the one that needs the fewest jobs.
@pytest.mark.parametrize(
    ("kind", "name"),
    [(NetworkEstimator, x) for x in ESTIMATOR] + [(NeuralClassifier, x) for x in TABLE | CLASSES],
)
@pytest.mark.slow
@settings(few, max_examples=1)
@given(data=values.data())
def test_one_change_in_an_estimators_fit(rows, in_spark, finished_stages, kind, name, data):
    rows = in_spark if name == "strategy" else rows
    (path, model), (meaning, others) = finished_stages[kind], ESTIMATORS[kind][name]
    value = data.draw(others)
    change = {name: value(rows, model) if name in LATE else value}
    assert outcome(lambda: estimator_fit(kind, rows, path, **change)) == meaning
