"""The fitted model and its folder, with no Spark."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import metrics, nn
from sparktrain._util.described import built_in_classes
from sparktrain.data.columns import Columns, Encoding
from sparktrain.nn.binding import first_values
from tests.conftest import ROOT
from tests.problems import bits, classes, mlp
from tests.spies import Identity

X = classes(600)["features"]
VERSION_1 = ROOT / "tests" / "fixtures" / "model-v1"


def make(seed=0, network=None, features="features"):
    network, dtype = network or mlp(nn.Dropout(0.5)), np.dtype("float32")
    parts = {"network": network, "loss": nn.CrossEntropyLoss(), "metrics": [metrics.Accuracy()]}
    history = st.History([{"epoch": 1, "loss": 0.1 + seed, "val_loss": float("nan")}])
    columns = Columns(Encoding(features), "label")
    return st.Model(parts, first_values(network, seed, dtype), dtype, columns, history)


def plain_outputs(weights, x):
    hidden = np.maximum(x @ weights["0.weight"].T + weights["0.bias"], 0)
    return hidden @ weights["3.weight"].T + weights["3.bias"]


@pytest.fixture
def saved(tmp_path):
    make().save(tmp_path / "model")
    return tmp_path / "model"


def test_predict_takes_arrays_lists_and_tables():
    model, frame = make(features=list("abcde")), pd.DataFrame(X, columns=list("abcde"))
    outputs = model.predict(X)
    np.testing.assert_allclose(outputs, plain_outputs(model.weights, X), atol=1e-6)
    for form in (X.tolist(), frame[list("edcba")], pa.table(frame), dict(frame)):
        np.testing.assert_array_equal(model.predict(form), outputs, strict=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :4], "takes rows of 5 values"),
        (X[:0], "no rows"),
        (pa.table({"features": X.tolist()})[:0], "no rows"),
        (X * np.nan, "a NaN"),
        ([[1, 2], [3]], "same length"),
        ({"other": [1]}, "needs the column 'features'"),
    ],
)
def test_predict_refuses_bad_input(x, message):
    with pytest.raises(st.DataError, match=message):
        make().predict(x)


def test_weights_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        make().weights["0.bias"][0] = 1


def test_a_folder_holds_strict_json_and_safetensors(saved):
    assert sorted(os.listdir(saved)) == ["model.json", "weights.safetensors"]
    manifest = json.loads((saved / "model.json").read_text(), parse_constant=pytest.fail)
    assert (manifest["format"], manifest["format_version"]) == ("sparktrain.model", 3)
    loaded = st.load(saved)
    assert (bits(loaded.weights), repr(loaded)) == (bits(make().weights), repr(make()))
    assert loaded.history[0]["loss"] == 0.1
    assert np.isnan(loaded.history[0]["val_loss"])


def test_a_new_process_loads_and_predicts_without_spark_or_what_windows_lacks(saved):
    script = """
import os, select, socket, sys
sys.modules.update(dict.fromkeys(["pyspark", "py4j", "fcntl", "resource", "termios"]))
del os.fork, select.poll, socket.AF_UNIX
import sparktrain as st
print(st.load(sys.argv[1]).predict([[1, 2, 3, 4, 5]]).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, saved], timeout=60)
    assert json.loads(printed) == make().predict([[1, 2, 3, 4, 5]]).tolist()


def test_a_new_process_knows_the_layers_of_a_tables_model():
    script = "import sys, sparktrain as st; print(st.load(sys.argv[1]))"
    command = [sys.executable, "-c", script, VERSION_1.with_name("table-v2")]
    assert "PiecewiseLinear" in subprocess.check_output(command, text=True, timeout=60)


def test_format_version_1_stays_readable():
    model = st.load(VERSION_1)
    np.testing.assert_allclose(
        model.predict([[1, 2, 3, 4, 5]]), [[-0.946187, 1.201537, -0.568768]], atol=1e-5
    )
    assert [entry["epoch"] for entry in model.history] == [1, 2]


def test_format_version_2_stays_readable():
    model = st.load(VERSION_1.with_name("model-v2"))
    outputs = model.predict([[1.0], [-1.0]])
    np.testing.assert_allclose(outputs["size"][:, 0], [2, -2], atol=0.01)
    assert model.predict_proba([[1.0], [-1.0]], select="sign").argmax(1).tolist() == [1, 0]
    assert model.classes == {"sign": ["minus", "plus"]}


@pytest.mark.filterwarnings("ignore:.*not known from training")
@pytest.mark.parametrize("name", ["ids", "torch", "table"])
def test_format_version_3_stays_readable(name):
    pytest.importorskip("torch")
    from tests.releases.format3 import RECORDS

    folder = VERSION_1.with_name("models-v3")
    answers = json.loads((folder / "answers.json").read_text())
    model = st.load(folder / name, trust=name == "torch")
    np.testing.assert_allclose(model.predict(RECORDS), answers[name], rtol=1e-5, atol=1e-6)


def test_overwriting_must_be_asked_for_and_spares_other_files(saved):
    with pytest.raises(st.StorageError, match="overwrite=True"):
        make(1).save(saved)
    (saved / "notes.txt").touch()
    for seed in (1, 2):
        make(seed).save(saved, overwrite=True)
        assert bits(st.load(saved).weights) == bits(make(seed).weights)
        assert len(os.listdir(saved)) == 3
    assert (saved / "notes.txt").exists()


@pytest.mark.parametrize("writes", range(4), ids=["lock", "journal", "weights", "manifest"])
def test_a_failed_save_leaves_the_old_model(saved, monkeypatch, writes):
    before, allowed = sorted(os.listdir(saved)), iter(range(writes))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(st.StorageError, match="No space left"):
        make(1).save(saved, overwrite=True)
    assert sorted(os.listdir(saved)) == before
    assert bits(st.load(saved).weights) == bits(make().weights)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda data: data[:-4], "weights.safetensors is damaged"),
        ("weights.safetensors", lambda data: data[:-4] + b"1234", "is damaged"),
        ("model.json", lambda data: data.replace(b"ReLU", b"Tanh"), "model.json is damaged"),
        ("model.json", lambda data: data[:50], "Could not read"),
        (
            "model.json",
            lambda data: data.replace(b'"format_version": 3', b'"format_version": 4'),
            "has format version 4, .* Upgrade",
        ),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(saved, name, damage, message):
    (saved / name).write_bytes(damage((saved / name).read_bytes()))
    with pytest.raises(st.StorageError, match=message):
        st.load(saved)


def test_a_layer_from_a_later_release_is_named(saved, monkeypatch):
    monkeypatch.delitem(built_in_classes, "Dropout")
    with pytest.raises(st.StorageError, match=r"'Dropout'.* Upgrade"):
        st.load(saved)


def test_missing_files(saved):
    (saved / "weights.safetensors").unlink()
    with pytest.raises(st.StorageError, match=r"weights\.safetensors"):
        st.load(saved)
    shutil.rmtree(saved)
    with pytest.raises(st.StorageError, match="holds no model"):
        st.load(saved)


def test_an_authors_own_layer_runs_only_when_trusted(tmp_path):
    model = make(network=mlp(Identity()))
    model.save(tmp_path)
    untrusted = st.load(tmp_path)
    assert bits(untrusted.weights) == bits(model.weights)
    with pytest.raises(st.StorageError, match="trust=True"):
        untrusted.predict(X)
    np.testing.assert_array_equal(st.load(tmp_path, trust=True).predict(X), model.predict(X))
