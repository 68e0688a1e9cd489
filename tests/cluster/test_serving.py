"""A logged model loads where only its own list of requirements is installed."""

import sys

import pytest

from tests.cluster.test_install import run
from tests.conftest import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

OWN_MODULE = """
def measured(texts):
    import threadpoolctl  # which nothing else there needs
    return [[float(len(text))] for text in texts]
"""
LOGGING = """
import mlflow, measuring, sparktrain as st
from sparktrain import nn, optim, pyfunc
from tests.offline import model_offline

spec = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD()).spec
rows = {"text": ["a", "bb"], "label": [1.0, 2.0]}
collate = lambda batch: measuring.measured(batch["text"])
model = model_offline(spec, rows, features=["text"], collate=collate)
mlflow.set_tracking_uri("sqlite:///runs.db")
with mlflow.start_run():
    mlflow.artifacts.download_artifacts(pyfunc.log_model(model).model_uri, dst_path="../logged")
print(model.predict({"text": "four"}))
"""
SERVING = """
import importlib.util, mlflow.pyfunc
assert not any(map(importlib.util.find_spec, ["sparktrain", "pyspark", "measuring"]))
print(mlflow.pyfunc.load_model("logged").predict({"text": "four"}))
"""


@pytest.mark.soak
def test_a_model_with_a_collate_loads_in_a_clean_environment(tmp_path):
    (author := tmp_path / "author").mkdir()
    (author / "measuring.py").write_text(OWN_MODULE)
    wanted = run(sys.executable, "-c", LOGGING, cwd=author, PYTHONPATH=str(ROOT)).stdout
    # The full mlflow is the skinny one and a server's libraries, which take minutes to install.
    listed = (
        (tmp_path / "logged/requirements.txt").read_text().replace("mlflow==", "mlflow-skinny==")
    )
    run(sys.executable, "-m", "venv", "--without-pip", "clean", cwd=tmp_path)
    python = tmp_path / "clean/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"
    run(*pip, *listed.split(), cwd=tmp_path)
    assert run(python, "-c", SERVING, cwd=tmp_path).stdout == wanted
