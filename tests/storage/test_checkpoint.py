"""Checkpoints on a disk and on S3, below the Spark layer."""

import math
import os
import shutil
import uuid

import numpy as np
import pytest
from safetensors.numpy import load_file

import sparktrain as st
from sparktrain import triggers
from sparktrain.fingerprint.aspects import outline_of
from sparktrain.fit.schedule import FitSchedule
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.storage.checkpoint_format import Fingerprint, Saved, read_slice_names
from sparktrain.storage.checkpoints import CheckpointStore
from sparktrain.storage.folder import Folder
from sparktrain.storage.migrations import checkpoint_snapshot
from tests.conftest import ROOT
from tests.offline import arrays, fit_offline
from tests.problems import assert_close, bits, classes, spec_of


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return st.Checkpoint(tmp_path)
    options = request.getfixturevalue("s3")
    return st.Checkpoint(f"s3://bucket/{uuid.uuid4().hex}", storage_options=options)


def saved(step, history=(), best=None):
    progress = FitProgress(step=step, history=list(history), best_entry=best)
    weights = {"w": np.full(3, step)}
    state = TrainingState(weights, best={} if best is None else {"w": np.full(3, best)})
    return Saved(Snapshot(progress, state), Fingerprint(), {}, [])


def store_with(place, *steps):
    store = CheckpointStore(place)
    for step in steps:
        store.write(saved(step))
    return store, Folder(place.path, place.storage_options)


def newest(store):
    return store.newest().snapshot.state.loaded().weights["w"][0]


def slice_of(folder, step):
    (name,) = read_slice_names(folder.child(f"step-{step:012d}"))
    return name


def test_only_the_newest_are_kept(place):
    store, folder = store_with(place, 9, 10, 11)
    assert folder.names() == ["slices", "step-000000000010", "step-000000000011"]
    assert set(folder.child("slices").names()) == {slice_of(folder, 10), slice_of(folder, 11)}
    assert newest(store) == 11


@pytest.mark.parametrize("part", ["slice", "manifest"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(place, part):
    def damage(step, data):
        if part == "slice":
            folder.child("slices").put(slice_of(folder, step), data)
        else:
            folder.child(f"step-{step:012d}").put("checkpoint.json", data)

    store, folder = store_with(place, 1, 2)
    damage(2, b'{"cut off')
    with pytest.warns(UserWarning, match="Resuming from step-000000000001"):
        assert newest(store) == 1
    damage(1, b"")
    with pytest.raises(st.StorageError, match="No older checkpoint is whole"):
        store.newest()


def test_a_write_cut_before_its_manifest_is_passed_over_and_can_be_redone(place):
    store, folder = store_with(place, 1)
    folder.child("step-000000000002").put("state.safetensors", b"half")
    assert newest(store) == 1
    store.write(saved(2))
    assert newest(store) == 2


@pytest.mark.parametrize(("version", "step", "epochs"), [(1, 4, 2), (2, 196, 70)])
def test_each_format_version_resumes(tmp_path, version, step, epochs):
    shutil.copytree(ROOT / f"tests/fixtures/checkpoint-v{version}", tmp_path / "run")
    store = CheckpointStore(st.Checkpoint(tmp_path / "run"))
    old = store.newest()
    assert outline_of(spec_of()).items() <= old.fingerprint.outline.items()
    assert old.fingerprint.first_format == version
    assert (old.snapshot.progress.step, old.snapshot.progress.epoch_step) == (step, 1)
    stored = load_file(next((tmp_path / "run").glob(f"*{step}/state.safetensors")))
    assert bits(arrays(old.snapshot)) == bits(stored)
    assert (old.cut is None) == (version == 1)
    options = {"workers": 2, "batch_size": 20, "epochs": epochs}
    start = checkpoint_snapshot(old.snapshot, spec_of().first_snapshot().state, spec_of())
    resumed = fit_offline(spec_of(), classes(60), start=start, **options)
    assert {entry["epoch"] for entry in resumed.progress.history} == set(range(1, epochs + 1))
    if version > 1:  # format 1 had another batch plan
        calm = fit_offline(spec_of(), classes(60), **options)
        assert_close(arrays(resumed), arrays(calm), 1e-10)


def test_frozen_weights_are_written_once_and_checked(tmp_path):
    first, listed = spec_of(frozen=["0"]).first_snapshot(), []
    for steps in ([1, 2], [3]):
        store = CheckpointStore(st.Checkpoint(tmp_path, keep=1))
        store.newest()
        for step in steps:
            store.write(Saved(Snapshot(FitProgress(step=step), first.state), Fingerprint(), {}, []))
            listed.append(set((tmp_path / "slices").iterdir()))
    (frozen,) = set.intersection(*listed)
    (trained,) = listed[-1] - {frozen}
    assert load_file(frozen).keys() == {"frozen/0.weight", "frozen/0.bias"}
    assert load_file(trained).keys() == {"weights/2.weight", "weights/2.bias"}
    state = store.newest().snapshot.state.loaded()
    assert bits(state.frozen | state.weights) == bits(first.final_weights)
    frozen.write_bytes(frozen.read_bytes()[:-1] + b"x")
    with pytest.raises(st.StorageError, match=f"{frozen.name} is damaged"):
        store.newest()


def history(length):
    return [{"step": at, "loss": math.nan if at == 3 else 1 / (1 + at)} for at in range(length)]


def test_the_bytes_written_do_not_grow_with_the_history(tmp_path, monkeypatch):
    written, put = [], Folder.put

    def counting(self, name, data):
        result = put(self, name, data)
        written[-1] += result.size
        return result

    store = CheckpointStore(st.Checkpoint(tmp_path))
    monkeypatch.setattr(Folder, "put", counting)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for epochs in range(1, 641):
        written.append(0)
        store.write(saved(epochs, history(epochs)))
    assert sum(written[-128:]) < 1.1 * sum(written[:128])


def test_a_long_history_is_whole_after_resuming_twice(place):
    for before, after in ((0, 150), (150, 200)):
        store = CheckpointStore(place)
        found = store.newest()
        assert (len(found.snapshot.progress.history) if found else 0) == before
        store.write(saved(after, history(after)))
    assert repr(CheckpointStore(place).newest().snapshot.progress.history) == repr(history(200))


def page_with(folder, step):
    (page,) = (x for x in (folder / "history").iterdir() if f'"step": {step},' in x.read_text())
    return page


@pytest.mark.parametrize("is_gone", [False, True])
@pytest.mark.parametrize(
    ("hit", "lost"), [([1], "1 to 64"), ([70], "65 to 128"), ([1, 192], "1 to 64 and 129 to 192")]
)
def test_a_damaged_page_costs_only_its_own_entries(tmp_path, hit, lost, is_gone):
    whole = history(201)[1:]
    CheckpointStore(st.Checkpoint(tmp_path)).write(saved(200, whole))
    for page in [page_with(tmp_path, step) for step in hit]:
        page.unlink() if is_gone else page.write_bytes(b"x" + page.read_bytes()[1:])
    found = (store := CheckpointStore(st.Checkpoint(tmp_path))).newest()
    assert found.history_loss == f"the history's entries for steps {lost}"
    left = [x for at, x in enumerate(whole) if at // 64 not in [(step - 1) // 64 for step in hit]]
    assert repr(found.snapshot.progress.history) == repr(left)

    store.write(saved(201, left))
    later = CheckpointStore(st.Checkpoint(tmp_path)).newest()
    assert (later.history_loss, repr(later.snapshot.progress.history)) == (None, repr(left))


def test_the_best_weights_outlast_the_page_of_their_entry(tmp_path):
    entries = [{"step": step, "val_loss": abs(step - 10)} for step in range(1, 71)]
    CheckpointStore(st.Checkpoint(tmp_path)).write(saved(70, entries, best=9))
    page_with(tmp_path, 10).write_text("")
    found = CheckpointStore(st.Checkpoint(tmp_path)).newest().snapshot
    schedule = FitSchedule(batch_size=1, until=triggers.EarlyStopping(patience=99))
    resumed, notice = schedule.resumed(found)
    assert resumed.progress.history[resumed.progress.best_entry] == entries[9]
    assert (resumed.state.loaded().best["w"][0], notice) == (9, None)


def test_a_checkpoint_shows_no_password():
    assert "hunter2" not in repr(st.Checkpoint("ftp://ann:hunter2@localhost/run"))
