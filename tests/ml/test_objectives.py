"""The regressor's objectives: what each learns, refuses and serves."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit

import sparktrain as st
from sparktrain.ml import NeuralRegressionModel, NeuralRegressor
from sparktrain.model import with_fitted
from sparktrain.report.callbacks import Callback

QUICK = {"featuresCols": ["x"], "hiddenLayers": [16], "batchSize": 128, "verbose": False}
OBJECTIVES = {
    "huber": {"loss": "huber", "epsilon": 0.5, "members": 1},
    "quantiles": {"loss": "quantile", "quantiles": [0.1, 0.9], "members": 3},
    "one quantile": {"loss": "quantile", "quantiles": [0.8], "members": 1},
    "poisson": {"loss": "poisson", "offsetCol": "offset", "labelCol": "count", "members": 2},
    "tweedie": {"loss": "tweedie", "variancePower": 1.2, "labelCol": "count", "members": 1},
}


def table(rows, seed):
    """The noise of `label` grows with `x`, and `count` has the rate `exp(2 * x) / 100`."""
    rng = np.random.default_rng(seed)
    x, exposure = rng.uniform(0, 1, rows), rng.uniform(10, 300, rows)
    columns = {"x": x, "offset": np.log(exposure), "w": rng.uniform(0.5, 2, rows)}
    columns["label"] = 100 + 6 * x + (0.2 + x) * rng.normal(size=rows)
    return pd.DataFrame(columns | {"count": rng.poisson(exposure * np.exp(2 * x) / 100)})


ROWS, NEW = table(1200, 0), table(3000, 1)


def regressor(**params):
    return NeuralRegressor(**QUICK | {"epochs": 12, "learningRate": 0.02} | params)


@pytest.fixture(scope="module")
def stages():
    return {x: regressor(**own, weightCol="w").fit(ROWS) for x, own in OBJECTIVES.items()}


def test_scores_and_baselines_are_scikit_learns(stages):
    sk = pytest.importorskip("sklearn.metrics")

    def pinball(label, predicted, **weights):
        pairs = zip((0.1, 0.9), predicted.T, strict=True)
        return np.mean([sk.mean_pinball_loss(label, x, alpha=q, **weights) for q, x in pairs])

    def quantiles(*levels):
        found = np.quantile(ROWS.label.repeat((1000 * ROWS.w).round()), levels)
        return np.tile(found, (len(NEW), 1))

    rate = ROWS.w @ ROWS["count"] / (ROWS.w @ np.exp(ROWS.offset))
    cases = {
        "huber": ("mae", sk.mean_absolute_error, NEW.label, quantiles(0.5)),
        "quantiles": ("pinball", pinball, NEW.label, quantiles(0.1, 0.9)),
        "poisson": (
            *("poisson_deviance", sk.mean_poisson_deviance),
            *(NEW["count"], rate * np.exp(NEW.offset)),
        ),
    }
    for name, (metric, oracle, labels, constant) in cases.items():
        stage = stages[name]
        scores, summary = stage.model.evaluate(NEW), stage.summary
        wanted = [oracle(labels, x, sample_weight=NEW.w) for x in (stage.predict(NEW), constant)]
        np.testing.assert_allclose([scores[metric], scores[f"baseline_{metric}"]], wanted, 1e-4)
        assert summary.metric == metric
        assert summary.score < 0.8 * summary.baseline


def test_a_count_is_its_rate_times_its_exposure(stages):
    predicted = stages["poisson"].predict(NEW)
    errors = np.log(predicted) - (NEW.offset + 2 * NEW.x - np.log(100))
    assert np.abs(errors).mean() < 0.15
    doubled = stages["poisson"].predict(NEW.assign(offset=NEW.offset + np.log(2)))
    np.testing.assert_allclose(doubled, 2 * predicted, 1e-5)


def test_quantiles_have_their_shares_of_new_rows_below_them(stages):
    low, high = stages["quantiles"].predict(NEW).T
    scores = stages["quantiles"].model.evaluate(NEW, weight=None)
    assert scores["coverage"] == pytest.approx(NEW.label.between(low, high).mean(), abs=1e-3)
    assert 0.75 < scores["coverage"] < 0.85
    assert (high - low)[NEW.x > 0.8].mean() > 1.5 * (high - low)[NEW.x < 0.2].mean()
    assert 0.7 < np.mean(NEW.label < stages["one quantile"].predict(NEW)) < 0.9
    median = stages["quantiles"].transform(NEW).prediction
    assert 0.43 < np.mean(NEW.label < median) < 0.57


@pytest.mark.parametrize("time", [None, "w"])
def test_intervals_that_training_left_far_off_are_calibrated_before_a_callback_sees_them(time):
    class Keep(Callback):
        def on_end(self, model):
            self.model = model

    options = {"validationFraction": 0.4, "timeCol": time, "callbacks": [kept := Keep()]}
    stage = regressor(loss="quantile", members=1, learningRate=0, epochs=1, **options).fit(ROWS)
    assert stage.model.fitted.table.label.shifts
    assert kept.model is stage.model
    assert 0.75 < stage.model.evaluate(NEW)["coverage"] < 0.85


def onnx_predictions(model, rows, folder):
    runtime = pytest.importorskip("onnxruntime")
    model.to_onnx(path := folder / "model.onnx", overwrite=True)
    session = runtime.InferenceSession(path)
    return session.run(None, {x.name: rows[x.name].to_numpy() for x in session.get_inputs()})[0]


def test_quantiles_do_not_cross_whatever_the_weights_and_the_shifts(stages, tmp_path):
    fitted, rng = stages["quantiles"].model.fitted, np.random.default_rng(0)
    weights = {x: 3 * rng.normal(size=w.shape).astype(w.dtype) for x, w in fitted.weights.items()}
    label = replace(fitted.table.label, shifts=[2.0, 0.0, -1.0])
    wild = replace(fitted.with_table(fitted.table.with_label(label)), weights=weights)
    stage, rows = NeuralRegressionModel(), pd.DataFrame({"x": [*NEW.x, 1e300, -1e300]})
    stage.model = with_fitted(stages["quantiles"].model, wild)
    assert (np.diff(stage.model.fitted.outputs(rows)) < 0).any()
    scored = stage.transform(rows)
    low, high = np.stack(scored.quantiles).T
    assert scored.prediction.between(low, high).all()
    assert (np.diff(onnx_predictions(stage.model, rows, tmp_path)) >= 0).all()


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_way_to_score_gives_the_same(stages, name, tmp_path):
    stage, rows = stages[name], NEW[:20]
    wanted = stage.predict(rows)
    assert wanted.shape == ((20, 2) if name == "quantiles" else (20,))
    stage.model.save(tmp_path / "model")
    model = st.load(tmp_path / "model")
    assert model.evaluate(rows) == stage.model.evaluate(rows)
    found = [
        stage.transform(rows)["quantiles" if name == "quantiles" else "prediction"].tolist(),
        model.transform(rows).prediction.tolist(),
        [model.predict(record)[0] for record in rows.to_dict("records")],
        onnx_predictions(model, rows, tmp_path),
    ]
    np.testing.assert_allclose(found, [wanted] * len(found), 1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_warm_start_begins_with_the_old_answers(stages, name):
    rows = NEW[:300].assign(label=NEW.label + 3, count=NEW["count"] * 2)
    options = {"learningRate": 0, "epochs": 1, "validationFraction": 0, "verbose": False}
    options["offsetCol"] = OBJECTIVES[name].get("offsetCol", "").upper()
    new = NeuralRegressor(initial=stages[name], **options).fit(rows)
    np.testing.assert_allclose(new.predict(NEW), stages[name].predict(NEW), 1e-4)
    assert new.getLoss() == OBJECTIVES[name]["loss"]


@pytest.mark.parametrize("name", ["quantiles", "poisson"])
def test_a_warm_start_follows_a_label_into_other_units(stages, name):
    rows = NEW[:600].assign(label=NEW.label / 1000, count=NEW["count"] / 1000)
    options = {"learningRate": 0, "epochs": 1, "validationFraction": 0, "verbose": False}
    new = NeuralRegressor(initial=stages[name], **options).fit(rows)
    np.testing.assert_allclose(new.predict(NEW), stages[name].predict(NEW) / 1000, 0.15)


@pytest.mark.parametrize("loss", ["mae", "huber", "quantile"])
def test_outliers_do_not_wreck_a_robust_objective(loss):
    rows = ROWS.assign(label=ROWS.label.where(ROWS.index % 100 > 0, 1e9))
    rows["held"] = ROWS.index % 4 == 1
    rows.loc[[1, 2], "label"] = -1e60
    stage = regressor(loss=loss, members=1, validationIndicatorCol="held").fit(rows)
    assert np.abs(stage.transform(NEW).prediction - (100 + 6 * NEW.x)).mean() < 0.4
    losses = [entry["val_loss"] for entry in stage.model.history if "val_loss" in entry]
    assert len(set(losses)) == len(losses) > 1  # or else early stopping is blind


def test_a_warm_start_keeps_the_shifts_that_it_has_too_few_rows_for(stages):
    rows, old = NEW[:100].assign(held=NEW.index[:100] < 20), stages["quantiles"]
    new = NeuralRegressor(initial=old, validationIndicatorCol="held", epochs=1).fit(rows)
    before, after = (np.array(x.model.fitted.table.label.shifts) for x in (old, new))
    assert before.all()
    assert (before == after).tolist() == [True, False, True]


def test_a_fit_resumes_to_the_same_calibrated_model(tmp_path):
    def fit(epochs, **options):
        return regressor(**OBJECTIVES["quantiles"], epochs=epochs, **options).fit(ROWS[:300])

    fit(2, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="Nothing was trained"):
        np.testing.assert_array_equal(fit(2, checkpoint=tmp_path).predict(NEW), fit(2).predict(NEW))
    with pytest.raises(st.SparkTrainError, match="checkpoints of another fit"):
        regressor(loss="mae", members=3, epochs=2, checkpoint=tmp_path).fit(ROWS[:300])


@pytest.mark.parametrize(
    ("params", "column", "value", "message"),
    [
        ({"loss": "poisson"}, "count", -1, r"2 of 50 rows, column 'count' .* \[x=0.25, count=-1"),
        ({"loss": "tweedie", "variancePower": 2}, "count", 0, "above 0 if the power is 2"),
        ({"loss": "mae"}, "count", np.inf, r"count=inf\]. Labels must be finite"),
        ({"loss": "poisson", "offsetCol": "offset"}, "offset", 365, "offset=365.* logarithm"),
        ({"loss": "poisson", "offsetCol": "offset"}, "offset", -np.inf, "2 of 50 .* offset=-inf"),
        ({"loss": "poisson", "offsetCol": "offset"}, "offset", np.nan, "2 of 50 .* 'offset'"),
    ],
)
def test_a_row_that_is_out_of_range_is_named(params, column, value, message):
    rows = ROWS[:50].assign(count=1.0)
    rows.loc[[7, 30], ["x", column]] = 0.25, value
    with pytest.raises(st.DataError, match=message):
        regressor(labelCol="count", **params).fit(rows)


def test_scoring_refuses_what_is_out_of_range(stages):
    model = stages["poisson"].model
    with pytest.raises(st.DataError, match="has the label -1"):
        model.evaluate(NEW.assign(count=-1))
    with pytest.raises(st.DataError, match="a missing offset"):
        model.predict({"x": 0.5, "offset": None})
    rows = pd.DataFrame({"x": [0.5] * 2, "offset": [1, 365]})
    with pytest.warns(UserWarning, match="the offset 365"):
        scored = model.transform(rows, on_invalid="null")
    assert scored.prediction.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("initial", "params", "message"),
    [
        (None, {"loss": "gamma"}, "loss must be one of 'mse'"),
        (None, {"quantiles": [0.5]}, "quantiles is for the loss 'quantile'"),
        (None, {"loss": "mae", "offsetCol": "offset"}, "'poisson' or 'tweedie'"),
        (None, {"loss": "tweedie", "variancePower": 3}, "variancePower must be"),
        (None, {"loss": "poisson", "metric": "pinball"}, "metric must be one of"),
        (None, {"loss": "poisson", "offsetCol": "x"}, "there is no other feature"),
        ("huber", {"loss": "mse"}, "loss is 'mse', but the initial model has 'huber'"),
        ("quantiles", {"quantiles": [0.2, 0.8]}, r"the initial model has \[0.1, 0.9\]"),
        ("tweedie", {"offsetCol": "offset"}, "a feature of only one"),
    ],
)
def test_params_that_do_not_fit_are_refused(stages, initial, params, message):
    with pytest.raises(st.ConfigurationError, match=message):
        regressor(initial=stages.get(initial), **params).fit(ROWS)


def test_an_offset_stays_beside_an_array_under_another_name():
    rows = ROWS[:100].assign(features=[[x, 1 - x] for x in ROWS.x[:100]])
    own = OBJECTIVES["poisson"] | {"featuresCols": None, "featuresCol": "features", "epochs": 1}
    stage = regressor(**own).fit(rows)
    wanted, renamed = stage.predict(rows), rows.rename(columns={"features": "other"})
    np.testing.assert_allclose(stage.setFeaturesCol("other").transform(renamed).prediction, wanted)


@pytest.mark.slow
def test_on_spark_a_row_that_is_out_of_range_is_named(spark):
    df = spark.range(9, numPartitions=2).selectExpr("id AS x", "id - 1 AS label")
    with pytest.raises(st.DataError, match=r"In 1 of 9 rows, .* \[x=0, label=-1\]"):
        regressor(loss="poisson").fit(df)


@pytest.mark.slow
def test_on_spark_quantiles_are_calibrated_and_come_as_a_vector(spark):
    df = spark.createDataFrame(ROWS).coalesce(1)
    stage = regressor(**OBJECTIVES["quantiles"], learningRate=0, epochs=1, numWorkers=1).fit(df)
    assert all(stage.model.fitted.table.label.shifts)
    assert 0.74 < stage.model.evaluate(NEW)["coverage"] < 0.88
    scored = [row.quantiles.toArray() for row in stage.transform(df).collect()]
    np.testing.assert_allclose(scored, stage.predict(ROWS), 1e-5)


@pytest.mark.soak
def test_on_spark_a_tuner_and_three_workers_give_what_pandas_gives(spark, stages, tmp_path):
    df = spark.createDataFrame(ROWS)
    on_three = regressor(**OBJECTIVES["poisson"], weightCol="w", numWorkers=3).fit(df)
    assert on_three.model.fitted.table.label == stages["poisson"].model.fitted.table.label
    np.testing.assert_allclose(on_three.predict(NEW), stages["poisson"].predict(NEW), 0.05)

    stage = regressor(**OBJECTIVES["quantiles"], weightCol="w", quantilesCol="interval")
    grid = [{stage.learningRate: rate} for rate in (0, 0.02)]
    tuner = TrainValidationSplit(
        estimator=stage, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), seed=0
    )
    tuner.fit(df).bestModel.save(path := str(tmp_path / "stage"))
    scored = NeuralRegressionModel.load(path).transform(df).collect()
    wanted = stages["quantiles"].predict(ROWS)
    np.testing.assert_allclose([row.interval.toArray() for row in scored], wanted, 1e-3)
