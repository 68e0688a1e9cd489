"""A local S3 server that answers only one key, which only a session's Hadoop is given."""

import contextlib
import os
import threading
import uuid

import pytest

import sparktrain as st
from sparktrain import triggers
from sparktrain.ml import NeuralClassificationModel
from sparktrain.storage.folder import Folder
from sparktrain.storage.systems.python import Fsspec
from tests.ml.test_saving_stages import FIXTURES, overwrite
from tests.problems import bits, classes
from tests.runtime.fits import frame, trainer
from tests.storage.test_saving import Place

KEY = "dummy-of-hadoop"


class Gate:
    """In front of moto, whose buckets the fixture `s3` reaches too.

    Attributes:
        outages: For each of these endings, one upload of such a file is answered with an error.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self._moto, self.outages = DomainDispatcherApplication(create_backend_app), []

    def __call__(self, request, respond):
        if f"Credential={KEY}/" not in request.get("HTTP_AUTHORIZATION", ""):
            return self._refuse(respond, "403 Forbidden", "AccessDenied")
        is_upload = request["REQUEST_METHOD"] == "PUT"
        if is_upload and self.outages and request["PATH_INFO"].endswith(self.outages[0]):
            self.outages.pop(0)
            return self._refuse(respond, "503 Service Unavailable", "SlowDown")
        return self._moto(request, respond)

    def _refuse(self, respond, status, code):
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


@contextlib.contextmanager
def gate_for(spark):
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Handler(WSGIRequestHandler):
        def handle_expect_100(self):
            return True  # werkzeug answers it too, and Java's client takes only one answer

    if "s3a" not in os.environ.get("SPARK_DIST_CLASSPATH", ""):
        pytest.skip("needs the jars for S3A, which the Makefile fetches and names")
    server = make_server("127.0.0.1", 0, gate := Gate(), threaded=True, request_handler=Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "endpoint": f"http://127.0.0.1:{server.server_port}",
        "endpoint.region": "eu-west-1",
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": KEY,
        "secret.key": "dummy",
        "bucket.forbidden.access.key": "another-dummy",
        "input.stream.type": "classic",
        # Hadoop tries nothing again, so that a failure reaches sparktrain.
        "attempts.maximum": "0",
        "retry.limit": "0",
        "retry.throttle.limit": "0",
    }
    for name, value in settings.items():
        spark.conf.set(f"fs.s3a.{name}", value)
    try:
        yield gate
    finally:
        server.shutdown()


@contextlib.contextmanager
def without_fsspec():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fsspec, "at", lambda *_: pytest.fail("Python has no credentials"))
        yield


def new_places(s3):
    """One folder as Hadoop reaches it, and as Python does."""
    name = uuid.uuid4().hex
    return Place(f"s3a://bucket/{name}"), Place(f"s3://bucket/{name}", s3)


def check_a_fit_resumes(spark, s3, gate, caplog, outage):
    (hadoop, python), df = new_places(s3), frame(spark, classes(40))

    def fit(epochs, **options):
        return trainer().fit(df, epochs=epochs, batch_size=20, verbose=False, **options)

    gate.outages = [outage]
    with without_fsspec():
        checkpoint = st.Checkpoint(hadoop.path, every=triggers.EveryEpoch(), keep=1)
        fit(1, checkpoint=checkpoint)
        resumed = fit(2, checkpoint=checkpoint)
        assert bits(resumed.weights) == bits(fit(2).weights)
    assert gate.outages == [] and "Trying again" in caplog.text
    assert "resume" in str(resumed.history.events).lower()
    names = Folder(python.path, s3).names()
    assert names == ["slices", "step-000000000004"], names


def check_models_cross_systems(s3):
    hadoop, python = new_places(s3)
    python.save(0)
    with without_fsspec():
        assert hadoop.holds() == 0
        hadoop.save(1)
        with pytest.raises(st.StorageError, match=r"with its credentials.*storage_options=\{\}"):
            st.load("s3a://forbidden/model")
    assert (python.holds(), python.roles()) == (1, ["model.json", "weights.safetensors"])
    python.save(2)
    assert (hadoop.holds(), hadoop.roles()) == (2, ["model.json", "weights.safetensors"])


def check_a_stage(s3):
    hadoop, python = new_places(s3)
    stage = NeuralClassificationModel.load(str(FIXTURES / "stage-v1"))
    with without_fsspec():
        overwrite(stage, hadoop.path, predictionCol="new")
        assert NeuralClassificationModel.load(hadoop.path).getPredictionCol() == "new"
    assert bits(st.load(python.path, storage_options=s3).weights) == bits(stage.model.weights)
