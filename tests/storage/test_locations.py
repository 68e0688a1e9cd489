"""A path means the file system that Spark would take it for."""

import contextlib
import os
import traceback
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.utils import infer_storage_options

import sparktrain as st
from sparktrain.cli.job import JobConfig
from sparktrain.ml import NeuralClassifier
from sparktrain.storage.folder import Folder
from tests.problems import bits, classes
from tests.runtime.fits import frame, trainer
from tests.storage.test_checkpoint import store_with
from tests.test_model import make


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stand_in(monkeypatch, scheme):
    """A file system in memory that reads a URI as those with a host do."""

    class StandIn(MemoryFileSystem):
        protocol, store, pseudo_dirs = scheme, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(infer_storage_options(path)["path"])

    monkeypatch.setitem(_registry, scheme, StandIn)
    return StandIn()


@contextlib.contextmanager
def default_file_system(spark, uri):
    spark.conf.set("fs.defaultFS", uri)
    try:
        yield
    finally:
        spark.conf.unset("fs.defaultFS")


def mounted(spark, folder):
    """The URI of a local folder on a file system that only this session's Hadoop has."""
    table = uuid.uuid4().hex
    spark.conf.set(f"fs.viewfs.mounttable.t{table}.link./data", f"file://{folder}")
    return f"viewfs://t{table}/data"


@pytest.mark.parametrize("kind", [str, Path])
def test_one_slash_after_the_scheme_reaches_that_file_system(kind, monkeypatch, tmp_path):
    stand_in(monkeypatch, "dbfs")
    make().save(kind("dbfs:/models/m"))
    assert fsspec.filesystem("dbfs").exists("/models/m/model.json")
    assert bits(st.load("dbfs:/models/m").weights) == bits(make().weights)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["s3:/bucket/m", Path("s3://bucket/m")])
def test_a_store_without_its_bucket_is_refused(path, tmp_path):
    for use in (make().save, st.load):
        with pytest.raises(st.StorageError, match="Write s3://bucket/m"):
            use(path)
    with pytest.raises(st.StorageError, match="local file"):
        st.Timeline().save(path)
    assert not list(tmp_path.iterdir())


def test_a_local_folder_may_still_have_a_colon_in_its_name(tmp_path):
    for path in ("./s3:/m", "run 12:30/m", f"file:{tmp_path}/plain/m"):
        make().save(path)
    assert {one.name for one in tmp_path.iterdir()} == {"s3:", "run 12:30", "plain"}


def test_a_job_file_keeps_a_scheme(tmp_path):
    (path := tmp_path / "job.toml").write_text('data = "hdfs:/rows"\nout = "dbfs:/m"')
    job = JobConfig.of(path)
    assert (job.data, job.out) == ("hdfs:/rows", "dbfs:/m")


@pytest.mark.parametrize(
    ("name", "value"),
    [("spark.submit.deployMode", "cluster"), ("spark.kubernetes.submitInDriver", "true")],
)
def test_the_drivers_disk_is_refused_in_deploy_mode_cluster(spark, tmp_path, name, value):
    unread = spark.range(4).selectExpr("double(raise_error('read')) AS features", "0 AS label")
    make().save("shipped")
    conf = spark.sparkContext._conf
    before = conf.get(name, "false")
    conf.set(name, value)
    try:
        for write in (
            make().save,
            make().to_onnx,
            st.Timeline().save,
            NeuralClassifier().save,
            NeuralClassifier().write().overwrite().save,
            lambda path: trainer().fit(unread, checkpoint=path),
        ):
            with pytest.raises(st.StorageError, match="is on the driver's own disk"):
                write(str(tmp_path / "lost"))
        st.load("shipped").save(f"file://{tmp_path}/mounted")
    finally:
        conf.set(name, before)
    assert sorted(os.listdir(tmp_path)) == ["mounted", "shipped"]


@pytest.mark.slow
def test_a_path_with_no_scheme_is_on_sparks_default_file_system(spark, tmp_path):
    (home := tmp_path / "far/user").mkdir(parents=True)
    root = mounted(spark, tmp_path / "far").removesuffix("/data")
    table = f"fs.viewfs.mounttable.{root.rpartition('/')[2]}"
    spark.conf.set(f"{table}.link./user", f"file://{home}")
    with default_file_system(spark, root):
        make(1).save("model")
        make(2).save(Path("/data/m"))
        assert bits(st.load("model").weights) == bits(make(1).weights)
        trainer().fit(frame(spark, classes(20)), checkpoint="../run", verbose=False)
    assert {str(x.parent.relative_to(tmp_path)) for x in tmp_path.rglob("*.json")} == {
        f"far/user/{spark.sparkContext.sparkUser()}/model",
        "far/m",
        "far/user/run/step-000000000001",
    }


def test_a_default_file_system_that_nobody_has_is_an_error(spark, tmp_path):
    with default_file_system(spark, "unheard://site/"):
        with pytest.raises(st.StorageError, match=r"(?s)unheard://site/m.*write file:///m\."):
            make().save("/m")
        make().save(f"file://{tmp_path}/m")


def test_sparks_file_system_comes_first_unless_there_are_options(spark, monkeypatch, tmp_path):
    python, path = stand_in(monkeypatch, "viewfs"), mounted(spark, tmp_path)
    make().save(f"{path}/by-spark")
    make().save(f"{path}/by-python", storage_options={})
    assert os.listdir(tmp_path) == ["by-spark"]
    assert python.ls("/data", detail=False) == ["/data/by-python"]


@pytest.mark.parametrize("uri", ["dbfs:/data/m", "wasbs://box@account.invalid/data/m"])
def test_a_scheme_that_only_spark_has(spark, tmp_path, uri):
    """Hadoop can serve any scheme from a mount table, as a platform does from its own storage."""
    scheme, table = urlsplit(uri).scheme, urlsplit(uri).netloc or "default"
    settings = {
        f"fs.{scheme}.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
        f"fs.{scheme}.impl.disable.cache": "true",
        f"fs.viewfs.mounttable.{table}.link./data": f"file://{tmp_path}",
    }
    try:
        for name, value in settings.items():
            spark.conf.set(name, value)
        make().save(uri)
        assert bits(st.load(uri).weights) == bits(st.load(tmp_path / "m").weights)
    finally:
        for name in settings:
            spark.conf.unset(name)


@pytest.mark.parametrize("name", ["fold[1]", "fold*", "fold?", "fold1?", "fold1#2", "**"])
@pytest.mark.parametrize("kind", ["disk", "hosted", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_path_is_no_pattern(request, monkeypatch, tmp_path, kind, name):
    stand_in(monkeypatch, "hosted")
    root = tmp_path if kind == "disk" else f"{kind}://bucket/{uuid.uuid4().hex}"
    options = request.getfixturevalue("s3") if kind == "s3" else None
    for folder, steps in (("fold1", [1, 2]), (name, [1, 2, 3, 4])):
        store_with(st.Checkpoint(f"{root}/{folder}", storage_options=options), *steps)
    for folder, steps in (("fold1", "12"), (name, "34")):
        _, *names = Folder(root, options).child(folder).names()
        assert "".join(name[-1] for name in names) == steps
        assert len(Folder(root, options).child(folder).child("slices").names()) == 2


def test_a_local_name_is_no_chain_of_file_systems(tmp_path):
    make().save("run::1")
    assert bits(st.load(tmp_path / "run::1").weights) == bits(make().weights)


@pytest.mark.parametrize(
    "uri",
    [
        "unheard://me:hunter2@host/run",
        "unheard://key:a/hunter2+b@bucket/run",
        "unheard://host/run?sig=hunter2&se=2030",
        "hosted://me:hunter2@host/run",
        "unheard:/me:hunter2@host/run",
    ],
)
def test_no_message_shows_a_password(monkeypatch, uri):
    def refuse(self, path, **_):
        raise PermissionError("login failed for me with hunter2")

    monkeypatch.setattr(type(stand_in(monkeypatch, "hosted")), "ls", refuse)
    for use in (make().save, make().to_onnx, st.load, st.Timeline().save):
        with pytest.raises(st.StorageError) as caught:
            use(uri)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_checkpoint_goes_by_the_session_of_its_dataframe(spark, tmp_path):
    other = spark.newSession()
    uri, df = mounted(other, tmp_path), frame(other, classes(20))
    frame(spark, classes(20))  # which makes the first session the active one again
    trainer(workers=1).fit(df, checkpoint=f"{uri}/run", verbose=False)
    assert (tmp_path / "run/step-000000000001/checkpoint.json").exists()
