"""A Spark ML stage's folder holds one whole stage at all times."""

import errno
import functools
import itertools
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyspark.ml import PipelineModel

import sparktrain as st
from sparktrain.files.output import LocalOutput, SparkOutput
from sparktrain.ml import NeuralClassificationModel, NeuralClassifier
from sparktrain.storage import stage_files
from sparktrain.storage.folder import Folder
from sparktrain.storage.systems.disk import Disk
from tests.conftest import ROOT
from tests.problems import bits
from tests.storage.test_locations import mounted
from tests.storage.test_saving import make_private, modes_in
from tests.test_model import make

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def stage(spark):
    return NeuralClassificationModel.load(str(FIXTURES / "stage-v1"))


def overwrite(stage, path, **params):
    stage.copy().setParams(**params).write().overwrite().save(str(path))


def layout(path):
    return sorted(name.partition("-")[0] for name in os.listdir(path) if name[0] != ".")


@pytest.mark.slow
def test_a_kill_at_any_moment_of_an_overwrite_leaves_a_stage(stage, tmp_path, monkeypatch):
    path = shutil.copytree(FIXTURES / "stage-v1", tmp_path / "stage")
    moments = []

    def photographed(disk, change, *arguments):
        """A kill runs no clean-up, so it leaves what a copy shows."""
        moments.append(shutil.copytree(path, tmp_path / str(len(moments))))
        for lock in moments[-1].glob("*-lock-*"):  # whose process would be gone
            lock.unlink()
        return change(disk, *arguments)

    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(Disk, name, functools.partialmethod(photographed, getattr(Disk, name)))
        overwrite(stage, path, predictionCol="new")
    columns = []
    for moment in moments:
        assert bits(st.load(moment).weights) == bits(stage.model.weights)
    for moment in moments:
        columns.append(NeuralClassificationModel.load(str(moment)).getPredictionCol())
    assert [name for name, _ in itertools.groupby(columns)] == ["prediction", "new"]
    overwrite(stage, moments[2])
    assert layout(path) == layout(moments[2]) == ["data", "metadata"]
    assert layout(moments[2] / "metadata") == ["part"]


def test_an_overwrite_that_fails_leaves_the_folder_as_it_was(stage, tmp_path, monkeypatch):
    stage.save(str(tmp_path))
    before, write = sorted(tmp_path.rglob("*")), Disk.write

    def on_a_full_disk(disk, path, chunks):
        write(disk, path, chunks)
        if path.endswith(".parquet"):
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Disk, "write", on_a_full_disk)
    with pytest.raises(st.StorageError, match="full"):
        overwrite(stage, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_two_overwrites_at_once_replace_a_plain_model(stage, tmp_path):
    make().save(tmp_path)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: overwrite(stage, tmp_path, predictionCol=name), "ab"))
    assert NeuralClassificationModel.load(str(tmp_path)).getPredictionCol() in "ab"
    assert bits(st.load(tmp_path).weights) == bits(stage.model.weights)
    assert layout(tmp_path) == ["data", "metadata"]


def test_a_stage_stays_private_and_its_path_is_no_pattern(stage, tmp_path):
    NeuralClassifier().save(str(tmp_path / "fold1"))
    stage.save(str(path := tmp_path / "fold[1]"))
    make_private(path)
    overwrite(stage, path, checkpoint="sftp://me:hunter2@host/run")
    assert modes_in(path) == {0o700, 0o600}
    assert NeuralClassificationModel.load(str(path)).getCheckpoint() == "sftp://me:***@host/run"


def test_a_stage_that_was_overwritten_stays_readable(stage):
    loaded = NeuralClassificationModel.load(path := str(FIXTURES / "stage-v2"))
    assert bits(loaded.model.weights) == bits(st.load(path).weights) == bits(stage.model.weights)


def test_a_stages_files_pass_through_memory_a_part_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(stage_files, "_ROWS_IN_A_PART", 4)
    (source := tmp_path / "source").mkdir()
    (source / "weights").write_bytes(data := os.urandom(2**25 + 1))
    tracemalloc.start()
    try:
        stage_files.write_rows(source, folder := Folder(tmp_path / "data"))
        with stage_files.unpack_folder(stage_files.read_rows(folder)) as copy:
            assert tracemalloc.get_traced_memory()[1] < len(data) / 4
            assert (copy / "weights").read_bytes() == data
    finally:
        tracemalloc.stop()


def test_a_pipeline_goes_where_only_spark_can_write(spark, stage, tmp_path):
    # Spark 3.5 writes a pipeline's own files with the context's settings, and not the session's.
    context = SimpleNamespace(conf=spark.sparkContext._jsc.hadoopConfiguration())
    PipelineModel([stage]).save(path := f"{mounted(context, tmp_path)}/pipeline")
    assert bits(PipelineModel.load(path).stages[0].model.weights) == bits(stage.model.weights)


def test_predictions_stay_private(spark, tmp_path):
    out = str(tmp_path)
    LocalOutput(out, overwrite=True).write(pa.table({"prediction": [1]}), "parquet")
    make_private(tmp_path)
    SparkOutput(spark, out, overwrite=True).write(
        spark.range(3).selectExpr("id AS prediction"), "parquet"
    )
    assert modes_in(tmp_path) == {0o700, 0o600}
    LocalOutput(out, overwrite=True).write(pa.table({"prediction": [1]}), "parquet")
    assert modes_in(tmp_path) == {0o700, 0o600}
