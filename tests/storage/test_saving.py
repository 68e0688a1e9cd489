"""A folder holds one whole model at all times, whoever else writes to it or is killed."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparktrain as st
from sparktrain.storage.folder import Folder
from tests.conftest import ROOT
from tests.problems import bits
from tests.storage.test_checkpoint import store_with
from tests.test_model import make

MODELS = [make(seed) for seed in range(3)]


class Place:
    """Where models are saved, and which of them is there."""

    def __init__(self, path, options=None):
        self.path, self.options = path, options

    def save(self, number, *, overwrite=True):
        MODELS[number].save(self.path, overwrite=overwrite, storage_options=self.options)

    def holds(self):
        found = st.load(self.path, storage_options=self.options)
        return [bits(model.weights) for model in MODELS].index(bits(found.weights))

    def roles(self):
        return sorted(x.rpartition("-")[2] for x in Folder(self.path, self.options).names())


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return Place(tmp_path / "model")
    return Place(f"s3://bucket/{uuid.uuid4().hex}", request.getfixturevalue("s3"))


def meeting_before_the_weights(monkeypatch):
    """Two saves that nothing keeps apart then write their weights at the same moment."""
    both, put = threading.Barrier(2, timeout=0.3), Folder.put

    def put_together(self, name, data):
        if name.endswith("safetensors"):
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait()
        return put(self, name, data)

    monkeypatch.setattr(Folder, "put", put_together)


def test_two_overwrites_take_turns(place, monkeypatch):
    place.save(0)
    meeting_before_the_weights(monkeypatch)
    with ThreadPoolExecutor() as threads:
        list(threads.map(place.save, [1, 2]))
    assert place.holds() in (1, 2)
    assert place.roles() == ["model.json", "weights.safetensors"]


def test_of_two_first_saves_one_is_refused(place, monkeypatch):
    meeting_before_the_weights(monkeypatch)
    with ThreadPoolExecutor() as threads:
        saves = {x: threads.submit(place.save, x, overwrite=False) for x in (1, 2)}
    assert saves.pop(place.holds()).exception() is None
    assert "is not empty" in str(saves.popitem()[1].exception())


def test_a_load_that_is_overtaken_gives_the_new_model(place, monkeypatch):
    place.save(0)
    overtaking, get = [1, 2], Folder.get

    def get_too_late(self, name):
        if name.endswith("safetensors") and overtaking:
            place.save(overtaking.pop(0))
        return get(self, name)

    monkeypatch.setattr(Folder, "get", get_too_late)
    assert place.holds() == 2


def is_killed(action, call):
    """Run `action` in a process that gets SIGKILL at that one of its changes to the disk."""
    if not (child := os.fork()):
        calls = itertools.count()

        def counted(change, *arguments, **options):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments, **options)

        try:
            for name in ("fsync", "replace", "remove", "unlink", "rmdir"):
                setattr(os, name, functools.partial(counted, getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
class TestKills:
    """At each moment of a save in turn."""

    def test_overwrites_leave_a_model_and_the_next_clears_up(self, tmp_path):
        place, seen = Place(tmp_path), []
        place.save(0)
        for mine in ("20240101-weights.safetensors", "code.pkl"):
            (tmp_path / mine).touch()
        before = place.roles()
        for call in itertools.count():
            if not is_killed(lambda: place.save(1), call):
                break
            seen.append(place.holds())
            place.save(0)
            assert place.roles() == before
        assert seen == sorted(seen)
        assert set(seen) == {0, 1}

    def test_one_after_another_do_not_fill_the_disk(self, tmp_path):
        place = Place(tmp_path)
        place.save(0)
        kills = [is_killed(lambda: place.save(1), call % 8) for call in range(24)]
        assert sum(kills) > 8
        assert place.roles().count("weights.safetensors") <= 2

    @pytest.mark.parametrize("call", range(4))
    def test_a_first_save_can_be_made_again(self, tmp_path, call):
        place = Place(tmp_path)
        assert is_killed(lambda: place.save(1, overwrite=False), call)
        place.save(2, overwrite=False)
        assert (place.holds(), place.roles()) == (2, ["model.json", "weights.safetensors"])

    def test_a_model_takes_the_place_of_a_stage(self, tmp_path):
        stage = ROOT / "tests/fixtures/stage-v1"
        whole = [bits(st.load(stage).weights), bits(MODELS[1].weights)]
        for call in itertools.count():
            place = Place(shutil.copytree(stage, tmp_path / str(call)))
            if was_killed := is_killed(functools.partial(place.save, 1), call):
                assert bits(st.load(place.path).weights) in whole
                place.save(1)
            assert (place.holds(), place.roles()) == (1, ["model.json", "weights.safetensors"])
            if not was_killed:
                break
        assert call > 8

    def test_an_onnx_file_leaves_no_draft(self, tmp_path):
        pytest.importorskip("onnx")
        export = functools.partial(MODELS[0].to_onnx, tmp_path / "m.onnx", example=[[0.0] * 5])
        export()
        whole = (tmp_path / "m.onnx").read_bytes()
        for call in range(3):
            assert is_killed(lambda: export(overwrite=True), call)
            assert (tmp_path / "m.onnx").read_bytes() == whole
        export(overwrite=True)
        assert os.listdir(tmp_path) == ["m.onnx"]


def test_an_interrupt_just_after_the_manifest_keeps_the_new_model(place, monkeypatch):
    place.save(0)
    replace_file = Folder.replace_file

    def interrupted(*arguments):
        replace_file(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Folder, "replace_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        place.save(1)
    assert (place.holds(), place.roles()) == (1, ["model.json", "weights.safetensors"])


def test_a_pipeline_is_not_replaced(tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures/release-0.1.0/pipeline", tmp_path / "p")
    before = sorted(path.rglob("*"))
    with pytest.raises(st.StorageError, match=r"holds a pyspark\.ml\.pipeline\.PipelineModel"):
        Place(path).save(0)
    assert sorted(path.rglob("*")) == before


def make_private(folder, file_mode=0o600):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700 if path.is_dir() else file_mode)


def modes_in(folder):
    """Hadoop's checksums say nothing of their files."""
    paths = (path for path in (folder, *folder.rglob("*")) if path.suffix != ".crc")
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666])
def test_an_overwrite_keeps_the_mode(tmp_path, mode):
    pytest.importorskip("onnx")
    for model in MODELS[:2]:
        make_private(tmp_path, mode)
        model.save(tmp_path, overwrite=True)
        model.to_onnx(tmp_path / "m.onnx", example=[[0.0] * 5], overwrite=True)
    assert modes_in(tmp_path) == {0o700, mode}


def test_a_checkpoint_is_as_private_as_the_one_before(tmp_path):
    store_with(st.Checkpoint(tmp_path), 1)
    make_private(tmp_path)
    store_with(st.Checkpoint(tmp_path), 2, 3)
    assert modes_in(tmp_path) == {0o700, 0o600}


def test_pickling_a_users_code_imports_no_pyspark():
    code = (
        "import pickle, sys; from sparktrain import nn; from sparktrain.storage import pickling; "
        "pickle.loads(pickling.dumps([nn.ReLU(), lambda: 0])); sys.exit('pyspark' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
