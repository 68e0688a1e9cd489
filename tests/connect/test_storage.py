"""Paths, stages and the reasons for a job's end, with no JVM in this process."""

import pytest

import sparktrain as st
from sparktrain.ml import NeuralClassificationModel
from tests.ml.test_saving_stages import FIXTURES, layout, overwrite
from tests.problems import bits
from tests.runtime import test_failures
from tests.storage.test_locations import default_file_system, stand_in
from tests.test_model import make

pytestmark = pytest.mark.connect


def test_only_sparks_own_reason_makes_a_lost_worker(spark):
    test_failures.check_that_no_text_of_the_users_is_a_reason(spark)
    test_failures.check_that_a_killed_worker_is_lost(spark)


def test_a_path_with_no_scheme_is_on_the_servers_default_file_system(spark, monkeypatch):
    hdfs = stand_in(monkeypatch, "hdfs")
    with default_file_system(spark, "hdfs://127.0.0.1:9"):
        make().save("/models/m")
    assert hdfs.exists("/models/m/model.json")


def test_a_stage_replaces_a_model_and_then_itself(spark, tmp_path):
    stage = NeuralClassificationModel.load(str(FIXTURES / "stage-v1"))
    make().save(path := tmp_path / "fold[1]")
    for name in "ab":
        overwrite(stage, path, predictionCol=name)
    assert NeuralClassificationModel.load(str(path)).getPredictionCol() == "b"
    assert bits(st.load(path).weights) == bits(stage.model.weights)
    assert (layout(path), layout(path / "metadata")) == (["data", "metadata"], ["_SUCCESS", "part"])
