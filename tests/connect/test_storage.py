"""Paths, stages and the reasons for a job's end, with no JVM in this process."""

import hashlib
import os
import threading
import time
import uuid

import numpy as np
import psutil
import pytest
from pyspark.ml import PipelineModel

import sparktrain as st
from sparktrain.ml import NeuralClassificationModel
from sparktrain.storage import lock
from sparktrain.storage.folder import Folder
from sparktrain.storage.lock import FolderLock
from sparktrain.storage.systems import frames, packed
from sparktrain.storage.systems.frames import Frames
from tests.cluster import s3a
from tests.cluster.standalone import wait_until
from tests.ml.test_saving_stages import FIXTURES, layout, overwrite
from tests.problems import bits
from tests.runtime import test_failures
from tests.storage import test_systems
from tests.storage.test_locations import default_file_system, mounted, stand_in
from tests.test_model import make

pytestmark = pytest.mark.connect


def test_only_sparks_own_reason_makes_a_lost_worker(spark):
    test_failures.check_that_no_text_of_the_users_is_a_reason(spark)
    test_failures.check_that_a_killed_worker_is_lost(spark)


def test_a_path_with_no_scheme_is_on_the_servers_default_file_system(spark, tmp_path):
    with default_file_system(spark, mounted(spark, tmp_path)):
        make().save("/data/m")
    assert bits(st.load(tmp_path / "m").weights) == bits(make().weights)


def test_a_file_system_that_the_server_lacks_is_pythons(spark, monkeypatch):
    python = stand_in(monkeypatch, "dbfs")
    make().save("dbfs:/m")
    assert python.exists("/m/model.json")


def test_an_onnx_file_is_never_packed(spark, tmp_path):
    with pytest.raises(st.StorageError, match="DataFrames can't write a plain file"):
        make().to_onnx(f"{mounted(spark, tmp_path)}/m.onnx", example=[[0.0] * 5])
    assert not list(tmp_path.iterdir())


def test_files_on_the_servers_disk(spark, tmp_path, monkeypatch):
    folder = Folder.on_spark(spark, f"file:{tmp_path}/a b[1]%20")
    assert (folder.uses_jobs, folder.local_path) == (True, None)
    test_systems.check_files(folder)
    rows = spark.createDataFrame([("x", 1, b"b"), ("x", 0, b"a")], f"file string, {packed.SCHEMA}")
    rows.write.partitionBy("file").mode("append").parquet(folder.spark_path)
    assert (folder.names(), folder.get("x")) == (["x"], b"ab")
    with test_systems.small_splits(spark):
        test_systems.check_large_files_by_frames(folder, Folder(folder.spark_path), monkeypatch)


def test_a_manifest_that_is_cut_off_leaves_a_whole_model(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_has_died_here", lambda _: True)
    monkeypatch.setattr(lock, "_TOKENS", 2)

    def tear(system, write, path, data):
        system.remove(packed.packed_path(path))  # as Spark's overwrite begins

    test_systems.check_kills(f"{mounted(spark, tmp_path)}/m", Frames, tear)


def test_a_lock_holds_while_no_slot_is_free(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_TOKENS", 8)
    far, here = Folder(f"{mounted(spark, tmp_path)}/run"), Folder(tmp_path / "run")

    def occupy(batches):
        (tmp_path / f"busy-{os.getpid()}").touch()
        while not (tmp_path / "free").exists():
            time.sleep(0.05)
        yield from batches

    def refused_with(words):
        with monkeypatch.context() as patch:
            patch.setattr(lock, "_held_here", set())  # as for another process
            with pytest.raises(st.StorageError, match=words), FolderLock(here, print):
                pass

    def tokens():
        return len(list(tmp_path.glob("run/*/part-*")))

    job = threading.Thread(target=spark.range(0, 4, 1, 4).mapInArrow(occupy, "id long").collect)
    with FolderLock(far, print):
        job.start()
        try:
            wait_until(lambda: len(list(tmp_path.glob("busy-*"))) == 4)
            refused_with("Another fit")
            wait_until(lambda: tokens() == 1)
            refused_with("had no task slot")
        finally:
            (tmp_path / "free").touch()
            job.join()
        wait_until(lambda: tokens() > 1)
        refused_with("Another fit")
    wait_until(lambda: not here.names())


def test_a_dead_holders_lock_is_removed(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.1)
    far, here = Folder(mounted(spark, tmp_path)), Folder(tmp_path)
    here.put(plain := "sparktrain-temp-lock-elsewhere-1-0", b"silent")
    far.child(f"{plain}_tokens").add_lines(["a", "b"])
    with FolderLock(far, print):
        assert not any("elsewhere" in name for name in here.names())


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_gigabyte_passes_through_the_default_heap(spark, tmp_path):
    far, here = Folder(mounted(spark, tmp_path)), Folder(tmp_path)
    weights = np.random.default_rng(0).normal(size=2**22).astype("float32").data
    process, peaks = psutil.Process(), []
    before = process.memory_info().rss

    def chunks():
        for _ in range(64):
            peaks.append(process.memory_info().rss)
            yield weights

    for name, writer in {"packed": far, "plain": here}.items():
        written, checksum = writer.put(name, chunks), hashlib.sha256()
        with far.hold(name)() as file:
            peaks.append(process.memory_info().rss)
            while chunk := file.read(2**22):
                checksum.update(chunk)
        assert written == (2**30, checksum.hexdigest())
    assert max(peaks) - before < 400 * 2**20


class TestS3A:
    """With credentials that only the server's Hadoop has."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def gate(cls, spark, s3):
        with s3a.gate_for(spark) as gate:
            yield gate

    def test_a_fit_outlasts_a_failed_upload_and_resumes(self, spark, s3, gate, caplog):
        s3a.check_a_fit_resumes(spark, s3, gate, caplog, ".parquet")

    def test_a_model_opens_with_either_credentials(self, s3):
        s3a.check_models_cross_systems(s3)


def test_a_stage_replaces_a_model_and_then_itself(spark, tmp_path):
    stage = NeuralClassificationModel.load(str(FIXTURES / "stage-v1"))
    make().save(path := tmp_path / "fold[1]")
    for name in "ab":
        overwrite(stage, path, predictionCol=name)
    assert NeuralClassificationModel.load(str(path)).getPredictionCol() == "b"
    assert bits(st.load(path).weights) == bits(stage.model.weights)
    assert (layout(path), layout(path / "metadata")) == (["data", "metadata"], ["_SUCCESS", "part"])
    PipelineModel([stage]).save(path := f"{mounted(spark, tmp_path)}/pipeline")
    assert bits(PipelineModel.load(path).stages[0].model.weights) == bits(stage.model.weights)


def test_a_write_that_gets_no_slot_has_a_deadline(spark, tmp_path, monkeypatch):
    def hold(batches):
        (tmp_path / f"holding-{uuid.uuid4().hex}").touch()
        deadline = time.monotonic() + 60
        while not (tmp_path / "stop").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        yield from batches

    folder = Folder.on_spark(spark, f"file://{tmp_path}/folder")
    other = threading.Thread(
        target=spark.range(4, numPartitions=4).mapInArrow(hold, "id long").collect
    )
    other.start()
    wait_until(lambda: len(list(tmp_path.glob("holding-*"))) == 4)
    monkeypatch.setattr(frames, "_QUERY_SECONDS", 2)
    try:
        with pytest.raises(st.StorageError, match=r"within 2 s\. It needs a free task slot"):
            folder.put("file", b"data")
    finally:
        (tmp_path / "stop").touch()
        other.join()
