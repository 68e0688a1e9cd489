"""The manual's table with a torch head, served over HTTP, answers as `transform` does."""

import contextlib
import json
import socket
import sys
import threading
import urllib.request

import numpy as np
import pandas as pd
import pytest

import sparktrain as st
from sparktrain import pyfunc
from tests.conftest import ROOT
from tests.export.test_mlflow import bodies, post
from tests.tabular.test_encoder import fit, linear, transformed
from tests.tabular.test_types import ROWS
from tests.test_docs import examples

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # which each load lengthens


@contextlib.contextmanager
def serving(served):
    """The application that `mlflow models serve` runs. It yields a function that posts to it."""
    uvicorn = pytest.importorskip("uvicorn")
    pytest.importorskip("fastapi")
    from mlflow.pyfunc import scoring_server

    server = uvicorn.Server(uvicorn.Config(scoring_server.init(served), log_config=None))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(body):
        kind = "text/csv" if isinstance(body, str) else "application/json"
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        request = urllib.request.Request(url, data, {"Content-Type": kind})
        with opener.open(request, timeout=30) as answer:
            return json.load(answer)["predictions"]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/invocations"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield ask
        finally:
            server.should_exit = True
            thread.join(30)


def test_the_manuals_model_is_served(mlflow, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(mlflow, "set_tracking_uri", lambda uri: None)  # a new store takes seconds
    records = [
        {
            "age": None if at % 9 == 0 else 18 + at % 50,
            "job": "clerk" if at % 3 else "cook",
            "note": f"order {at} {'arrived' if at % 4 else 'is stuck'}",
        }
        for at in range(400)
    ]
    df = pd.DataFrame(records).assign(churned=["left", "stayed", "stayed", "stayed"] * 100)
    exec(examples(ROOT / "docs/encoder.md")[1], made := {"df": df})
    wanted, served = transformed(made["model"], df[:5]), made["served"]
    np.testing.assert_allclose(made["logits"], wanted[:1], atol=1e-5)
    assert served.metadata.get_input_schema().input_names() == ["age", "job", "note"]
    with serving(served) as ask:
        for body in bodies(records[:5]):
            np.testing.assert_allclose(ask(body), wanted, atol=1e-5)


def test_a_request_has_durations_as_text_and_structs_nested_or_flat(mlflow):
    table = st.TableEncoder.fit(ROWS, ["wait", "opens", "laps", "home"])
    model = fit(linear(table), table, ROWS, epochs=1)
    with mlflow.start_run():
        served = mlflow.pyfunc.load_model(pyfunc.log_model(model).model_uri)
    times = {"wait": "P1DT0.25S", "opens": "01:30:01.5", "laps": ["PT1M", "1:00:00"]}
    flat = {"home.city": "Rome", "home.lease.since": "2020-01-02", "home.lease.term": 1}
    nested = {"home": {"city": "Rome", "lease": {"since": "2020-01-02", "term": 1}}}
    for body in (*bodies([times | flat]), *list(bodies([times | nested]))[1:]):
        np.testing.assert_allclose(post(served, body), model.predict(ROWS[1:2]), atol=1e-5)
