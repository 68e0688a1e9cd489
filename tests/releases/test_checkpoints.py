"""Stored checkpoints of the Trainer and the estimators resume, and only in their own fits."""

import json
import shutil

import pytest

import sparktrain as st
from tests.conftest import ROOT
from tests.problems import assert_close
from tests.releases import resumable

pytest.importorskip("torch")


def stored(version, name, tmp_path):
    return shutil.copytree(ROOT / f"tests/fixtures/checkpoints-v{version}/{name}", tmp_path / "run")


# No release wrote format 3, and so nothing builds the networks that its tables had.
@pytest.mark.parametrize(
    ("version", "name"),
    [(n, name) for n in (2, 3, 4) for name in resumable.FITS if (n, name) != (3, "table")],
)
@pytest.mark.slow
def test_a_stored_checkpoint_resumes_to_the_same_weights(spark, tmp_path, version, name):
    path = stored(version, name, tmp_path)
    model = resumable.FITS[name](resumable.rows(spark), path, resumable.ALL_EPOCHS)
    assert [event["kind"] for event in model.history.events] == ["resume"]
    weights = json.loads((ROOT / f"tests/fixtures/checkpoints-v{version}/weights.json").read_text())
    assert_close(model.weights, weights[name], 1e-5)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_stored_checkpoint_refuses_other_torch_layers(spark, tmp_path, version):
    with pytest.raises(st.ConfigurationError, match=r"Tanh.* there, and .*ReLU.*strict=False"):
        resumable.of_torch(resumable.rows(spark), stored(version, "of_torch", tmp_path), 3, "ReLU")
