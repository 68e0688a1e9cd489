"""A state that the ranks write gives the very fit of one that the driver holds. No JVM starts."""

import errno
import gc
import os
import pickle
import shutil
import signal
import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from sparktrain.state.weights import LazyWeights
from sparktrain.storage import state_store
from sparktrain.storage.folder import Folder
from sparktrain.storage.slices import SliceFolder
from sparktrain.strategies.ring import files
from tests.conftest import ROOT
from tests.problems import assert_close, bits
from tests.spies import Dies, Identity, Poisons, Raises
from tests.state import treat_as_large
from tests.state.fits import (
    COLUMNS,
    IDS,
    SlowsWrites,
    hide_store,
    leftovers,
    manifests,
    network,
    rows,
    trainer,
)

EVERY_STEP = triggers.EverySteps(1)


def in_memory(fit):
    """What a fit gives while the driver holds its state, which the tests against PyTorch cover."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("sparktrain.strategies.ring.strategy.LARGE_BYTES", 2**40)
        return fit()


def scores(model):
    return [{x: y for x, y in entry.items() if "second" not in x} for entry in model.history]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder := tmp_path / "scratch"))
    folder.mkdir()
    return folder


@pytest.mark.parametrize(
    ("workers", "is_mounted"),
    [(1, True), pytest.param(3, True, marks=pytest.mark.slow), (2, False)],
)
def test_a_written_state_resumes_to_the_bits_of_one_in_memory(
    large, scratch, tmp_path, monkeypatch, workers, is_mounted
):
    if not is_mounted:
        hide_store(monkeypatch)
    fitting = trainer(network(nn.BatchNorm1d(6)), workers=workers)
    # The loss on these falls at first, and then rises.
    halved = rows().set_column(2, "label", [rows()["label"].to_numpy() / 2])
    options = COLUMNS | {"validation": halved, "validate": triggers.EverySteps(3)}

    def fit(epochs, **more):
        until = triggers.EarlyStopping(patience=99)
        return fitting.fit(rows(), epochs=epochs, until=until, **options, **more)

    checkpoint = st.Checkpoint(tmp_path / "run", every=triggers.EverySteps(2))
    fit(3, checkpoint=checkpoint)
    resumed, calm = fit(6, checkpoint=checkpoint), in_memory(lambda: fit(6))
    assert isinstance(resumed.weights, LazyWeights)
    assert (bits(resumed.weights), scores(resumed)) == (bits(calm.weights), scores(calm))
    assert 3 < min(calm.history, key=lambda x: x.get("val_loss", 9))["step"] < 48
    assert (len(manifests(checkpoint.path)), leftovers(checkpoint.path)) == (2, set())
    assert list(scratch.iterdir()) == []


@pytest.mark.slow
def test_a_checkpoint_of_three_workers_resumes_on_two_and_in_memory(large, tmp_path):
    calm = in_memory(lambda: trainer().fit(rows(), epochs=3, **COLUMNS))
    options = COLUMNS | {"checkpoint": tmp_path}
    trainer(workers=3).fit(rows(), epochs=1, **options)
    writers = {
        name.split("-")[3] for name in manifests(tmp_path)[-1]["index"]["files"] if "-" in name
    }
    trainer(workers=2).fit(rows(), epochs=2, **options)
    resumed = in_memory(lambda: trainer().fit(rows(), epochs=3, **options))
    assert writers == {"0", "1", "2"}
    assert [event["step"] for event in resumed.history.events] == [8, 16]
    assert_close(resumed.weights, calm.weights, 1e-10)


def written_by_checkpoint(folder):
    """The bytes of the slices that each checkpoint has added."""
    seen, added = set(), []
    for listed in (one["index"]["files"] for one in manifests(folder)):
        added.append(sum(file["size"] for name, file in listed.items() if name not in seen))
        seen.update(listed)
    return added


def test_a_checkpoint_writes_the_rows_that_changed_also_after_a_resume(large, tmp_path):
    """L3: 256 of 25,600 rows change."""
    fitting, table = trainer(network(ids=25_600)), rows(ids=25_600)
    for epochs in (2, 4):
        fitting.fit(table, epochs=epochs, checkpoint=st.Checkpoint(tmp_path, keep=9), **COLUMNS)
    whole, *later = written_by_checkpoint(tmp_path)
    assert whole > 25_600 * 8 * 8 * 3
    assert len(later) == 3
    assert max(later) < 0.02 * whole


def test_keep_bounds_the_disk_while_every_row_changes(large, tmp_path):
    sizes = []

    def measure(entry):
        sizes.append(sum(x.stat().st_size for x in os.scandir(tmp_path / "slices") if x.is_file()))

    checkpoint = st.Checkpoint(tmp_path, every=EVERY_STEP, keep=2)
    fitting, table = trainer(network(ids=200, width=64)), rows(ids=200)
    model = fitting.fit(table, epochs=8, checkpoint=checkpoint, callbacks=[measure], **COLUMNS)
    calm = in_memory(lambda: fitting.fit(table, epochs=8, **COLUMNS))
    whole = 3 * sum(array.nbytes for array in calm.weights.values())
    assert whole < max(sizes) < 5 * whole  # two that are kept, and two that are under way
    assert bits(model.weights) == bits(calm.weights)


@pytest.mark.parametrize(("memory", "goes_on"), [("1g", True), ("1m", False)])
def test_training_goes_on_during_a_write_which_still_holds_its_own_step(
    large, tmp_path, monkeypatch, memory, goes_on
):
    """It waits only where a copy of the dense layers would take too much memory."""
    monkeypatch.setattr(files, "_pour", files._pour)
    monkeypatch.setenv(
        "SPARKTRAIN_SETTINGS", f"{os.environ['SPARKTRAIN_SETTINGS']} memory={memory}"
    )
    wide = nn.Linear(6, 2**13), nn.Linear(2**13, 6)
    fitting = trainer(network(*wide, SlowsWrites(0.02, tmp_path)), optimizer=optim.Adam(1e-3))
    checkpoint = st.Checkpoint(tmp_path / "run", keep=9)
    fitting.fit(rows(), epochs=2, checkpoint=checkpoint, **COLUMNS)
    assert len(list(tmp_path.glob("step-*"))) in (range(3, 9) if goes_on else [0])
    shutil.rmtree(tmp_path / "run/step-000000000016")
    with pytest.warns(UserWarning, match="Nothing was trained"):
        relaxed = st.Checkpoint(tmp_path / "run", strict=False)
        first = fitting.fit(rows(), epochs=1, checkpoint=relaxed, **COLUMNS)
    assert bits(first.weights) == bits(in_memory(lambda: fitting.fit(rows(), **COLUMNS)).weights)


@pytest.mark.slow
def test_a_lost_worker_restarts_from_the_written_state_and_leaves_nothing(large, scratch, tmp_path):
    def fit(**options):
        dying = network(Dies(1, 21, tmp_path / "died"))
        return trainer(dying, workers=2).fit(rows(), epochs=4, **COLUMNS, **options)

    model = fit(checkpoint=st.Checkpoint(tmp_path / "run", every=triggers.EverySteps(4)))
    (restart,) = model.history.events
    assert (restart["kind"], restart["step"] in (12, 16, 20)) == ("restart", True)
    assert bits(model.weights) == bits(in_memory(fit).weights)
    assert (leftovers(tmp_path / "run"), list(scratch.iterdir())) == (set(), [])


@pytest.mark.parametrize(("layer", "step"), [(Poisons(0, 12), 11), (Raises(0, 9), 8)])
def test_a_fit_that_fails_leaves_its_model_and_the_checkpoint_under_way(
    large, tmp_path, layer, step
):
    fitting = trainer(network(layer))
    with pytest.raises((st.DivergenceError, ZeroDivisionError)) as caught:
        fitting.fit(rows(), epochs=2, checkpoint=tmp_path, **COLUMNS)
    assert [one["snapshot"]["step"] for one in manifests(tmp_path)] == [8]
    shutil.rmtree(tmp_path)
    calm = in_memory(lambda: fitting.fit(rows(), until=triggers.MaxSteps(step), **COLUMNS))
    assert bits(caught.value.model.weights) == bits(calm.weights)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_passing_failure_of_a_write_is_tried_again_and_a_full_disk_is_named(
    large, tmp_path, monkeypatch, code
):
    """L6."""
    calls, write_at = [], files.write_at

    def failing(*arguments):
        calls.append(threading.current_thread().name)
        if len(calls) == 30:
            raise OSError(code, os.strerror(code))
        return write_at(*arguments)

    monkeypatch.setattr(files, "write_at", failing)
    options = COLUMNS | {"epochs": 4, "checkpoint": tmp_path}
    if code == errno.ENOSPC:
        with pytest.raises(st.StorageError, match=r"slices: No space left.*three times"):
            trainer().fit(rows(), **options)
        assert leftovers(tmp_path) == set()
    model = trainer().fit(rows(), **options)
    assert calls[29] == "sparktrain-snapshot"
    assert bits(model.weights) == bits(trainer().fit(rows(), epochs=4, **COLUMNS).weights)


@pytest.mark.slow
def test_the_driver_tries_again_to_write_what_a_link_brings(large, monkeypatch):
    failures, write_at = [OSError(errno.EIO, "for a moment")], state_store.write_at

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return write_at(*arguments)

    hide_store(monkeypatch)
    monkeypatch.setattr(state_store, "write_at", failing)
    model = trainer(workers=2).fit(rows(), **COLUMNS)
    assert (failures, model.history.events) == ([], [])
    assert_close(model.weights, trainer().fit(rows(), **COLUMNS).weights, 1e-10)


@pytest.mark.parametrize("interrupts", [1, 2])
def test_ctrl_c_during_a_commit_costs_neither_the_checkpoint_nor_the_model(
    large, tmp_path, monkeypatch, interrupts
):
    store, sent, ended = SliceFolder.store, [], threading.Event()

    def interrupted(self, arrays):
        for _ in range(interrupts if manifests(tmp_path) and not sent else 0):
            time.sleep(0.3)  # until the fit waits for this
            sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        ended.wait(0.3 * len(sent))
        return store(self, arrays)

    monkeypatch.setattr(SliceFolder, "store", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    options = COLUMNS | {"checkpoint": st.Checkpoint(tmp_path, keep=1)}
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            trainer().fit(rows(), epochs=2, **options)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
    for thread in (one for one in threading.enumerate() if one.name == "sparktrain-storage"):
        thread.join()
    assert len(sent) == interrupts
    assert bits(caught.value.model.weights) == bits(
        trainer().fit(rows(), epochs=2, **COLUMNS).weights
    )
    resumed = trainer().fit(rows(), epochs=3, **options)
    assert resumed.history.events[0]["step"] == (16 if interrupts == 1 else 8)
    assert leftovers(tmp_path) == set()


@pytest.mark.slow
def test_a_diverged_fit_waits_for_its_slowest_writer(large, tmp_path):
    slow = SlowsWrites(0.1, tmp_path, rank=1)
    with pytest.raises(st.DivergenceError) as caught:
        trainer(network(Poisons(0, 6), slow), workers=2).fit(rows(), **COLUMNS)
    calm = trainer(network(Identity(), Identity())).fit(
        rows(), until=triggers.MaxSteps(5), **COLUMNS
    )
    assert_close(caught.value.model.weights, calm.weights, 1e-10)


def test_ranks_never_start_from_a_damaged_file_that_nobody_has_checked(large, tmp_path):
    model = trainer().fit(rows(), checkpoint=tmp_path, **COLUMNS)
    with next(tmp_path.glob("slices/*base-weights*")).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(st.StorageError, match=r"base-weights\.safetensors is damaged"):
        trainer(workers=2).fit(rows(), initial=model, **COLUMNS)


def test_a_checkpoint_takes_nothing_over_from_an_initial_model(large, tmp_path):
    """Its files hold the frozen table too, and lay in the same folder."""
    options = COLUMNS | {"checkpoint": st.Checkpoint(tmp_path / "run", frozen=False)}
    initial = trainer(optimizer=optim.SGD(0.1)).fit(rows(), **options)
    shutil.rmtree(tmp_path / "run")
    trainer(optimizer=optim.SGD(0.1), frozen=["0.user"]).fit(rows(), initial=initial, **options)
    assert sum(x.stat().st_size for x in (tmp_path / "run/slices").iterdir()) < IDS * 8


def test_frozen_weights_from_a_small_checkpoint_score_at_their_true_size(tmp_path):
    fitting = trainer(network(ids=40_000), frozen=["0.user"], steps_per_round=5)
    fitting.fit(rows(), checkpoint=tmp_path, **COLUMNS)
    resumed = fitting.fit(rows(), epochs=2, checkpoint=tmp_path, **COLUMNS)
    calm = fitting.fit(rows(), epochs=2, **COLUMNS)
    assert np.array_equal(resumed.predict(rows()), calm.predict(rows()))


@pytest.mark.slow
def test_checkpoints_on_s3_get_each_file_once(large, s3, tmp_path, monkeypatch):
    sizes, put = [], Folder.put

    def counting(folder, name, data):
        written = put(folder, name, data)
        sizes.extend([written.size] * folder.location.startswith("s3:"))
        return written

    monkeypatch.setattr(Folder, "put", counting)
    checkpoint = st.Checkpoint(f"s3://bucket/{tmp_path.name}", storage_options=s3)
    trainer().fit(rows(), epochs=2, checkpoint=checkpoint, **COLUMNS)
    model = trainer().fit(rows(), epochs=4, checkpoint=checkpoint, **COLUMNS)
    Folder(checkpoint.path, s3).remove()
    assert bits(model.weights) == bits(trainer().fit(rows(), epochs=4, **COLUMNS).weights)
    assert 1 < sum(sizes) / (IDS * 8 * 8 * 3) < 1.4


def test_slices_are_as_private_as_the_checkpoint_before(large, tmp_path):
    trainer().fit(rows(), checkpoint=tmp_path, **COLUMNS)
    for path in (x for x in tmp_path.rglob("*") if x.is_file()):
        path.chmod(0o600)
    trainer().fit(rows(), epochs=3, checkpoint=tmp_path, **COLUMNS)
    assert {x.stat().st_mode & 0o777 for x in tmp_path.rglob("*") if x.is_file()} == {0o600}


def test_a_model_outlasts_its_checkpoint_and_its_folder(large, tmp_path):
    checkpoint = st.Checkpoint(tmp_path / "run", keep=1)
    early = trainer().fit(rows(), checkpoint=checkpoint, **COLUMNS)
    late = trainer().fit(rows(), epochs=3, checkpoint=checkpoint, **COLUMNS)
    shutil.rmtree(checkpoint.path)
    early.save(tmp_path / "model")
    loaded, again = st.load(tmp_path / "model"), st.load(tmp_path / "model")
    again.save(tmp_path / "model", overwrite=True)
    late.save(tmp_path / "model", overwrite=True)
    calm = in_memory(lambda: trainer().fit(rows(), **COLUMNS))
    for model in (early, loaded, again, pickle.loads(pickle.dumps(loaded))):
        assert bits(model.weights) == bits(calm.weights)
        assert np.array_equal(model.predict(rows()), calm.predict(rows()))
    assert bits(st.load(tmp_path / "model").weights) == bits(late.weights) != bits(early.weights)
    with pytest.raises(ValueError, match="read-only"):
        loaded.weights["0.user.weight"][0] = 0


def test_a_model_on_s3_opens_without_its_weights(large, s3, tmp_path):
    model, path = trainer().fit(rows(), **COLUMNS), f"s3://bucket/{tmp_path.name}"
    model.save(path, storage_options=s3)
    loaded = st.load(path, storage_options=s3)
    another_process = pytest.importorskip("s3fs").S3FileSystem(**s3)
    another_process.rm_file(f"{path}/weights.safetensors")
    assert list(loaded.weights) == list(model.weights)
    with pytest.raises(st.StorageError, match="Load the model again"):
        loaded.predict(rows())


def test_a_model_that_is_dropped_closes_its_files(large):
    before = len(os.listdir("/dev/fd"))
    trainer().fit(rows(), epochs=2, **COLUMNS).predict(rows())
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1), optim.FTRL(0.1)], ids=repr)
@pytest.mark.parametrize(("ids", "dtype"), [(IDS, "float64"), (IDS + 500, "float32")])
def test_a_fit_starts_from_a_model_that_is_never_loaded(tmp_path, optimizer, ids, dtype):
    def fit(**options):
        initial = st.load(tmp_path / "model")
        fitting = trainer(network(ids=ids), optimizer=optimizer, dtype=dtype)
        return fitting.fit(rows(ids=ids), initial=initial, **COLUMNS, **options)

    trainer().fit(rows(), **COLUMNS).save(tmp_path / "model")
    calm = fit(epochs=2)
    fit(checkpoint=tmp_path / "small")
    with pytest.MonkeyPatch.context() as patched:
        treat_as_large(patched)
        fit(checkpoint=tmp_path / "large")
        for folder in ("large", "small"):
            assert bits(fit(epochs=2, checkpoint=tmp_path / folder).weights) == bits(calm.weights)


def test_frozen_weights_stay_out_of_the_checkpoints_if_asked(large, tmp_path):
    fitting = trainer(frozen=["0.user"])
    checkpoint = st.Checkpoint(tmp_path, frozen=False)
    fitting.fit(rows(), checkpoint=checkpoint, **COLUMNS)
    model = fitting.fit(rows(), epochs=2, checkpoint=checkpoint, **COLUMNS)
    assert sum(x.stat().st_size for x in (tmp_path / "slices").iterdir()) < IDS * 8
    calm = in_memory(lambda: fitting.fit(rows(), epochs=2, **COLUMNS))
    assert bits(model.weights) == bits(calm.weights)


def test_an_earlier_format_resumes_with_the_frozen_weights_that_it_drew(tmp_path):
    """Its table has more than one block, and the checkpoint has only a checksum of it."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v3-drawn", tmp_path / "run")
    layers = nn.Sequential(nn.Embedding(2**18 + 1, 16), nn.Linear(16, 1))
    fitting = st.Trainer(layers, loss=nn.MSELoss(), optimizer=optim.SGD(0.01), frozen=["0"])
    checkpoint = st.Checkpoint(tmp_path / "run", frozen=False)
    table = pa.table({"user": np.arange(256) * 1000, "label": np.arange(256.0) * 1000 % 3})
    for epochs in (2, 3):
        model = fitting.fit(table, features="user", epochs=epochs, checkpoint=checkpoint)
    drawn = np.random.default_rng([0, *b"0.weight"]).standard_normal((2**18 + 1, 16), np.float32)
    assert [x["step"] for x in model.history.events if x["kind"] == "resume"] == [1, 2]
    assert np.array_equal(model.weights["0.weight"], drawn)


def test_stored_slices_and_patches_of_two_ranks_resume(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v4-patched", tmp_path / "run")
    fitting, table = trainer(network(ids=150, width=2)), rows(32, ids=150)
    model = fitting.fit(table, epochs=3, checkpoint=tmp_path / "run", **COLUMNS)
    assert any(one["patches"] for one in manifests(tmp_path / "run")[0]["index"]["arrays"])
    assert model.history.events[0]["step"] == 2
    assert_close(model.weights, fitting.fit(table, epochs=3, **COLUMNS).weights, 1e-10)


def test_the_driver_holds_no_weights(tmp_path):
    """L3 at its true threshold: a table of 64 MiB with Adam, on two processes."""
    fitting = trainer(network(ids=2**20), workers=2)
    tracemalloc.start()
    try:
        model = fitting.fit(rows(ids=2**20), epochs=2, checkpoint=tmp_path / "run", **COLUMNS)
        model.save(tmp_path / "model")
        predicted = st.load(tmp_path / "model").predict(rows(ids=2**20))
        assert np.array_equal(predicted, model.predict(rows(ids=2**20)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 32 * 2**20
