"""What each release stored opens, and what it computed is computed still."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from pyspark.ml import PipelineModel

import sparktrain as st
from sparktrain.ml import NetworkEstimator
from tests.problems import assert_close
from tests.releases import RELEASES, programs


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    return RELEASES[release]


@pytest.fixture
def results(stored):
    return json.loads((stored / "results.json").read_text())


@pytest.fixture(scope="module")
def df(spark):
    return programs.rows(spark)


def assert_same_fit(model, recorded):
    assert_close(model.weights, recorded["weights"], 1e-10)
    losses = {str(entry["step"]): entry["loss"] for entry in model.history}
    assert_close({step: losses[step] for step in recorded["losses"]}, recorded["losses"], 1e-10)


@pytest.mark.parametrize("name", ["own-layer", "tied", "torch", "notebook"])
def test_a_model_with_pickled_code_predicts_as_before(stored, results, name, tmp_path):
    if name == "torch":
        pytest.importorskip("torch")
    if name == "notebook" and list(sys.version_info[:2]) != results["python"]:
        pytest.skip("pickled bytecode is for one version of Python")
    model = st.load(stored / f"model-{name}", trust=True)
    model.save(tmp_path)
    for one in (model, st.load(tmp_path, trust=True)):
        np.testing.assert_allclose(one.predict(programs.X), results["predictions"][name], 1e-12)


@pytest.mark.slow
def test_a_logged_model_predicts_as_before(stored, results, monkeypatch):
    pyfunc = pytest.importorskip("mlflow.pyfunc")
    monkeypatch.setattr(sys, "path", list(sys.path))
    outputs = pyfunc.load_model(str(stored / "mlflow")).predict(programs.X)
    np.testing.assert_allclose(outputs, results["predictions"]["own-layer"], 1e-12)


def test_a_model_that_its_user_pickled_predicts_as_before(stored, results):
    model = pickle.loads((stored / "model.pickle").read_bytes())
    first_row = {"features": [[-1.0, 0.0, 0.0]], "weight": [1], "kind": ["1"]}
    assert model.predict_proba(first_row)[0, 1] == pytest.approx(results["pipeline"][0][0], 1e-5)
    assert model.timeline.ranks[0]["rows"] > 0


@pytest.mark.slow
def test_a_pipeline_transforms_as_before(stored, results, df, configured):
    with configured(trust=True):
        rows = PipelineModel.load(str(stored / "pipeline")).transform(df).head(8)
    found = [[row.probability[1], row.odds[1]] for row in rows]
    np.testing.assert_allclose(found, results["pipeline"], atol=1e-6)


@pytest.mark.parametrize(
    ("folder", "name"), [("estimator", "own layer"), ("estimator-torch", "torch")]
)
@pytest.mark.slow
def test_an_estimator_with_pickled_code_fits_as_before(
    stored, results, df, configured, folder, name
):
    if name == "torch":
        pytest.importorskip("torch")
    with configured(trust=True):
        estimator = NetworkEstimator.load(str(stored / folder))
    fitted = estimator.setParams(epochs=6, batchSize=256, weightCol="weight", numWorkers=1).fit(df)
    assert_same_fit(fitted.model, results["full batch"][name])


@pytest.mark.parametrize("strategy", programs.STRATEGIES)
@pytest.mark.slow
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(
    release, stored, results, df, tmp_path, strategy
):
    path = shutil.copytree(stored / f"checkpoint-{strategy}", tmp_path / "run")
    model = programs.resumed_fit(df, strategy, path)
    events = [(event["kind"], event["step"]) for event in model.history.events]
    assert events == [("resume", 6), ("epoch_restart", 6)]
    why = "chose its batches another way" if release == "bb0b9a7" else "The batch size"
    assert why in model.history.events[1]["message"]
    assert_same_fit(model, results["resumed"][strategy])


@pytest.mark.slow
def test_an_estimators_checkpoint_resumes_with_that_releases_defaults(
    stored, results, df, tmp_path
):
    path = shutil.copytree(stored / "checkpoint-table", tmp_path / "run")
    model = programs.table_fit(df, path, 4)
    assert model.history.events[0]["kind"] == "resume"
    assert_close(model.weights, results["resumed"]["table"]["weights"], 1e-5)


@pytest.mark.parametrize(
    "name", [x for x in programs.FULL_BATCH if x not in ("own layer", "torch")]
)
@pytest.mark.slow
def test_a_full_batch_fit_gives_the_same_weights(df, name):
    """The other two are fitted by the stored estimators."""
    model = programs.full_batch_fit(df, name)
    for stored in RELEASES.values():
        assert_same_fit(
            model, json.loads((stored / "results.json").read_text())["full batch"][name]
        )
