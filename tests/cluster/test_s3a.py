"""S3 through a classic session's Hadoop, with credentials that Python lacks."""

import pytest

from sparktrain.storage.folder import Folder
from tests.cluster import s3a
from tests.cluster.sessions import own_session
from tests.storage.test_saving import MODELS
from tests.storage.test_systems import check_files

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("gate")]


@pytest.fixture(scope="module")
def spark():
    with own_session("local[2]") as session:
        yield session


@pytest.fixture(scope="module")
def gate(spark, s3):
    with s3a.gate_for(spark) as gate:
        yield gate


def test_files(s3):
    check_files(Folder(s3a.new_places(s3)[0].path))


def test_a_fit_outlasts_a_failed_upload_and_resumes(spark, s3, gate, caplog):
    s3a.check_a_fit_resumes(spark, s3, gate, caplog, "checkpoint.json")


def test_a_model_opens_with_either_credentials(s3):
    s3a.check_models_cross_systems(s3)


def test_a_stage(s3):
    s3a.check_a_stage(s3)


def test_an_onnx_file_is_a_plain_one(s3):
    hadoop, python = s3a.new_places(s3)
    with s3a.without_fsspec():
        MODELS[0].to_onnx(f"{hadoop.path}/m.onnx", example=[[0.0] * 5])
    assert Folder(python.path, s3).child("m.onnx").names() == ["m.onnx"]
