"""What TensorBoard and MLflow read back, through their own libraries, from local files."""

import datetime
import importlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from sklearn.preprocessing import StandardScaler

import sparktrain as st
from sparktrain import pyfunc
from sparktrain.export.requirements import needs_of
from sparktrain.ml import NetworkEstimator, NeuralClassifier
from tests.conftest import ROOT
from tests.ml.test_ranker import FEATURES, ranker, searches
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer
from tests.spies import Identity, Raises

TABLE = classes(60)
ROWS = pd.DataFrame(TABLE | {"features": list(TABLE["features"])})


def fit(network, *callbacks):
    options = {"epochs": 3, "batch_size": 20, "validation": ROWS, "verbose": False}
    return trainer(network, workers=1).fit(ROWS, callbacks=callbacks, **options)


def curve(model, key):
    return [(entry["step"], pytest.approx(entry[key])) for entry in model.history]


def test_tensorboard_reads_the_history(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    model = fit(mlp(), st.TensorBoard(tmp_path))
    for run, key in (("train", "loss"), ("validation", "val_loss")):
        (path,) = (tmp_path / run).iterdir()
        found = [
            (event.step, value.tensor.float_val[0])
            for event in events.EventFileLoader(str(path)).Load()
            for value in event.summary.value
            if value.tag == "loss"
        ]
        assert found == curve(model, key)


@pytest.mark.slow
def test_mlflow_gets_the_fit_and_its_model_loads_as_a_pyfunc(mlflow):
    model = fit(mlp(Identity()), callback := st.MLflow())
    run = mlflow.get_run(callback.run_id)
    assert (run.info.status, run.data.params["batch_size"]) == ("FINISHED", "20")
    logged = mlflow.MlflowClient().get_metric_history(callback.run_id, "val_accuracy")
    assert sorted({(one.step, one.value) for one in logged}) == curve(model, "val_accuracy")
    loaded, x = mlflow.pyfunc.load_model(callback.model_uri), TABLE["features"]
    for rows in (x, pd.DataFrame({"features": list(x)})):
        np.testing.assert_array_equal(loaded.predict(rows), model.predict(x))


@pytest.mark.slow
def test_mlflow_serves_a_ranker_without_its_groups_and_times(mlflow):
    rows = searches().assign(day=lambda x: x["query"].str[3:].astype(int))
    fitted = ranker(timeCol="day", callbacks=[callback := st.MLflow()]).fit(rows)
    served = mlflow.pyfunc.load_model(callback.model_uri).predict(rows[FEATURES])
    np.testing.assert_array_equal(served, fitted.predict(rows))
    assert "val_ndcg" in mlflow.get_run(callback.run_id).data.metrics
    logged = mlflow.MlflowClient().get_metric_history(callback.run_id, "loss")  # of both phases
    assert sorted({(one.step, one.value) for one in logged}) == curve(fitted, "loss")


@pytest.mark.slow
def test_mlflow_uses_an_active_run_and_marks_its_own_as_failed(mlflow):
    with mlflow.start_run() as run:
        mlflow.log_param("batch_size", "the user's own")
        fit(mlp(), callback := st.MLflow(log_model=False))
        assert mlflow.active_run().info.run_id == callback.run_id == run.info.run_id
    with pytest.raises(ZeroDivisionError):
        fit(mlp(Raises(0, 2)), callback)
    assert (mlflow.get_run(callback.run_id).info.status, callback.model_uri) == ("FAILED", None)
    assert mlflow.active_run() is None


SERVER = """
import datetime, sys
sys.modules["pyspark"] = None  # as if it weren't installed
import mlflow, pandas
rows = pandas.DataFrame({"x": [0.1, 0.9], "kind": ["a", "b"], "day": datetime.date(2020, 1, 5)})
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(rows).tolist())
print(sys.modules["sparktrain"].__file__)
"""


@pytest.mark.slow
def test_a_model_logged_by_hand_is_served_from_its_own_files(mlflow, tmp_path):
    model = st.load(ROOT / "tests/fixtures/stage-v1")
    with mlflow.start_run():
        uri = pyfunc.log_model(model).model_uri
    folder = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path))
    printed = subprocess.check_output(
        [sys.executable, "-c", SERVER, folder], text=True, timeout=120
    )
    labels, source = printed.splitlines()[-2:]
    rows = pd.DataFrame({"x": [0.1, 0.9], "kind": ["a", "b"], "day": datetime.date(2020, 1, 5)})
    assert labels == str(model.predict(rows).tolist())
    assert source.startswith(str(tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*training")
def test_a_signature_names_the_columns_and_leaves_their_types_to_the_model(mlflow):
    model = st.load(ROOT / "tests/fixtures/stage-v1")
    with mlflow.start_run():
        info = pyfunc.log_model(model)
    assert info.signature.inputs.input_names() == ["x", "kind", "day"]
    served = mlflow.pyfunc.load_model(info.model_uri)
    record = {"x": 1, "kind": None, "day": "2020-01-05"}
    texts = {"x": ["0.1", "0.9"], "kind": ["a", "b"], "day": ["2020-01-05"] * 2}
    for rows in (
        record,
        [record, record | {"x": None}],
        texts,
        pd.DataFrame([record | {"kind": np.nan}]),
    ):
        assert served.predict(rows).tolist() == model.predict(rows).tolist()
        shares = served.predict(rows, params={"probabilities": True})
        assert list(shares) == model.classes
        np.testing.assert_allclose(shares, model.predict_proba(rows), atol=1e-6)


def test_an_estimators_run_has_its_params_and_scores_and_each_trial_has_one(mlflow):
    df, tracker = pd.concat([ROWS] * 2), st.MLflow(log_model=False)
    estimator = NeuralClassifier(hiddenLayers=[4], members=1, epochs=2, callbacks=[tracker])
    summary = estimator.fit(df).summary
    logged = mlflow.get_run(tracker.run_id).data
    assert (logged.params["estimator"], logged.params["hiddenLayers"]) == (
        "NeuralClassifier",
        "[4]",
    )
    assert logged.metrics["best_val_accuracy"] == summary.score
    with mlflow.start_run() as parent:
        list(estimator.fitMultiple(df, [{estimator.seed: seed} for seed in (1, 2)]))
    children = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert sorted(children["params.seed"]) == ["1", "2"]


@pytest.mark.slow
def test_a_tuners_runs_are_nested_though_it_fits_on_other_threads(spark, mlflow):
    estimator = NetworkEstimator(
        trainer(workers=1), epochs=1, callbacks=[st.MLflow(log_model=False)]
    )
    tuner = TrainValidationSplit(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=[{estimator.seed: seed} for seed in (1, 2)],
        evaluator=RegressionEvaluator(),
        parallelism=2,
    )
    with mlflow.start_run(experiment_id=mlflow.create_experiment("tuning")) as parent:
        tuner.fit(frame(spark, TABLE))
    runs = mlflow.search_runs([parent.info.experiment_id], output_format="list")
    parents = [run.data.tags.get("mlflow.parentRunId") for run in runs]
    assert parents == [*[parent.info.run_id] * 3, None]  # the third is the fit of the best


@pytest.mark.slow
def test_a_checkpoints_password_reaches_neither_mlflow_nor_the_log(mlflow, capsys):
    place = "memory://ann:hunter2@runs/fit?token=hunter2"
    options = {"epochs": 1, "verbose": True, "callbacks": [tracker := st.MLflow(log_model=False)]}
    NetworkEstimator(trainer(workers=1), checkpoint=place, **options).fit(ROWS)
    params = mlflow.get_run(tracker.run_id).data.params
    assert "@runs/fit" in params["checkpoint"]
    assert "hunter2" not in f"{params} {capsys.readouterr()}"


def test_needs_are_found_in_closures_in_imports_and_in_the_users_own_modules(tmp_path, monkeypatch):
    source = "def clean(text):\n    import psutil, absent_one\n    from .payroll import rules\n"
    (tmp_path / "cleaning.py").write_text(source)
    (tmp_path / "payroll").mkdir()  # which that import doesn't mean
    monkeypatch.syspath_prepend(tmp_path)
    clean, scaler = importlib.import_module("cleaning").clean, StandardScaler()

    def collate(batch):
        import tqdm

        return tqdm, clean(scaler)

    needs = needs_of([collate])
    assert {"psutil", "scikit-learn", "tqdm", "numpy"} <= set(needs.libraries)
    assert not {"pyspark", "torch", "pytest"} & set(needs.libraries)
    assert {path.split("/")[0] for path in needs.sources} == {"sparktrain", "cleaning.py"}
    assert [x for x in needs.pip_requirements(["TQDM>=4"]) if "tqdm" in x.lower()] == ["TQDM>=4"]


def test_a_callback_that_fails_at_the_end_does_not_cost_the_model():
    class Fails(st.Callback):
        def on_end(self, model):
            raise OSError("the server is down")

    with pytest.warns(UserWarning, match="Fails.on_end failed.*server is down"):
        assert len(fit(mlp(), Fails()).history) == 3
