"""A folder behaves alike on every file system. `tests/connect` and S3A run these checks too."""

import contextlib
import errno
import hashlib
import io
import os
import random
import tracemalloc
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparktrain as st
from sparktrain.storage import folder as folders
from sparktrain.storage.folder import Folder
from sparktrain.storage.systems import failures, frames
from sparktrain.storage.systems.disk import Disk
from sparktrain.storage.systems.frames import Frames
from sparktrain.storage.systems.hadoop import Hadoop
from tests.problems import bits
from tests.runtime.test_refused_calls import refuse_private_calls
from tests.storage.test_locations import mounted
from tests.storage.test_saving import MODELS, Place, make_private, modes_in

NOISE = random.Random(0).randbytes(700_000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0, 0, 0))


@pytest.fixture(params=["disk", "s3", "hadoop"])
def folder(request, tmp_path):
    if request.param == "s3":
        return Folder(f"s3://bucket/{uuid.uuid4().hex}", request.getfixturevalue("s3"))
    if request.param == "hadoop":
        return Folder(mounted(request.getfixturevalue("spark"), tmp_path) + "/a b[1]%20")
    return Folder(tmp_path)


def reusing_one_buffer(data, size=100_000):
    buffer = bytearray(size)
    for at in range(0, len(data), size):
        piece = data[at : at + size]
        buffer[: len(piece)] = piece
        yield memoryview(buffer)[: len(piece)]


def check_files(folder):
    written = folder.put("big", lambda: reusing_one_buffer(NOISE))
    assert written == (len(NOISE), hashlib.sha256(NOISE).hexdigest())
    folder.child("inner").put("empty", b"")
    assert folder.names() == ["big", "inner"]
    assert (folder.size("big"), folder.child("inner").get("empty")) == (len(NOISE), b"")
    held = folder.hold("big")
    folder.remove_file("big")
    with held() as file:
        assert os.pread(file.fileno(), len(NOISE) + 1, 0) == NOISE
    with pytest.raises(st.StorageError, match="it has no big"):
        folder.get("big")
    folder.remove()
    assert folder.names() == []


def test_files_are_written_held_and_removed(folder):
    check_files(folder)


def test_an_error_of_the_chunks_passes_through_and_leaves_nothing(folder):
    tries = []

    def chunks():
        tries.append(1)
        yield NOISE
        raise TimeoutError("the source's own")

    with pytest.raises(TimeoutError, match="the source's own"):
        folder.put("x", chunks)
    assert (tries, folder.names()) == ([1], [])


def put_part(folder, name, fragments):
    table = pa.table(list(zip(*fragments, strict=True)), names=["offset", "data"])
    pq.write_table(table, content := io.BytesIO())
    folder.child("file=x").put(name, content.getvalue())


def test_a_packed_file_counts_as_a_plain_one(folder):
    put_part(folder, "part-0", [(4, b"ef"), (0, b"ab")])
    with pytest.raises(st.StorageError, match="lacks the bytes from 2 to 4"):
        folder.get("x")
    put_part(folder, "part-1", [(2, b"cd"), (0, b"ab")])
    folder.child("file=x").put("_SUCCESS", b"")
    assert (folder.names(), folder.size("x"), folder.get("x")) == (["x"], 6, b"abcdef")
    held = folder.hold("x")
    folder.remove_file("x")
    with held() as file:
        assert (file.read(), folder.names()) == (b"abcdef", [])
    folder.child("file=x").put("part-0", b"PAR1 but no more")
    with pytest.raises(st.StorageError, match="a part is damaged"):
        folder.get("x")


def test_a_large_file_outlasts_one_overwrite_by_another_process(folder, monkeypatch):
    monkeypatch.setattr(folders, "LARGE_BYTES", 10)
    monkeypatch.setattr("sparktrain.storage.plain_folder.rescue_holds", lambda _: None)

    def write():
        folder.write("thing", 1, {}, {"large": NOISE, "small": b"s"})

    write()
    early, late = folder.hold("large"), folder.hold("large")
    write()
    assert "small" not in folder.names()
    with early() as file:
        assert file.read() == NOISE
    write()
    assert sum(name.endswith("large") for name in folder.names()) == (1 if folder.local_path else 2)
    if not folder.local_path:
        with pytest.raises(st.StorageError, match="Load the model again"):
            late()


def test_hadoops_marks_for_folders_are_no_files(s3):
    system, name = fsspec.filesystem("s3", **s3), uuid.uuid4().hex
    for key in (f"{name}/", f"{name}/inner/", f"{name}/inner/empty/"):
        system.call_s3("put_object", Bucket="bucket", Key=key)
    folder = Folder(f"s3://bucket/{name}", s3)
    assert folder.names() == ["inner"]
    folder.child("inner").remove()
    assert folder.is_free()


def fail(monkeypatch, kind, method, errors):
    """The next calls raise these. Returns those that have yet to be raised."""
    left, real = list(errors), getattr(kind, method)

    def failing(self, *arguments):
        if left:
            raise left.pop(0)
        return real(self, *arguments)

    monkeypatch.setattr(kind, method, failing)
    return left


@pytest.mark.parametrize("method", ["names", "write", "open", "rename", "remove"])
def test_a_passing_failure_is_tried_again(tmp_path, monkeypatch, method):
    place = Place(tmp_path)
    place.save(0)
    errors = [ConnectionResetError(), TimeoutError(), OSError(errno.ESTALE, "stale")]
    left = fail(monkeypatch, Disk, method, errors)
    place.save(1)
    assert (left, place.holds(), place.roles()) == ([], 1, ["model.json", "weights.safetensors"])


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (TimeoutError(), 4),
        (PermissionError(), 1),
        (OSError(errno.ENOSPC, "full"), 1),
        (ValueError("no such region"), 1),
        (failures.from_java("org.apache.hadoop.ipc.StandbyException: not active"), 4),
        (failures.from_java("org.apache.hadoop.hdfs.protocol.DSQuotaExceededException: full"), 1),
    ],
)
def test_only_a_passing_failure_is_tried_again(tmp_path, monkeypatch, error, tries):
    left = fail(monkeypatch, Disk, "write", [error] * 9)
    with pytest.raises(st.StorageError, match=f"Could not write to {tmp_path}"):
        Folder(tmp_path).put("x", b"")
    assert 9 - len(left) == tries


def test_a_large_file_is_never_whole_in_memory(tmp_path):
    folder, count = Folder(tmp_path), 200
    put_part(folder, "part-0", [(at * 2**18, NOISE[: 2**18]) for at in range(count)])
    tracemalloc.start()
    try:
        with folder.hold("x")() as file:
            folder.put("copy", lambda: iter(lambda: file.read(2**20), b""))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert folder.size("copy") == count * 2**18 > 4 * peak


class Killed(BaseException):
    """From then on nothing reaches storage."""


@contextlib.contextmanager
def killed_in(kind, ending, tear):
    """The write of the file whose name has this ending does `tear` instead, and is the last."""
    write, is_dead = kind.write, []

    def dying(self, path, chunks):
        if not is_dead and not path.endswith(ending):
            return write(self, path, chunks)
        if not is_dead:
            tear(self, write, path, b"".join(chunks))
            patch.setattr(kind, "remove", lambda *_: None)
            is_dead.append(True)
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(kind, "write", dying)
        yield


def check_kills(path, kind, tear):
    place = Place(path)
    place.save(0)
    for ending, number, whole in [("draft-model.json", 1, 0), ("/model.json", 1, 1)]:
        with killed_in(kind, ending, tear):
            place.save(number)
        assert place.holds() == whole
    with killed_in(kind, "draft-model.json", tear):  # the draft that it relies on is not reused
        place.save(2)
    assert place.holds() == 1
    place.save(2)
    assert (place.holds(), place.roles()) == (2, ["model.json", "weights.safetensors"])


def test_a_manifest_that_is_cut_off_leaves_a_whole_model(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("sparktrain.storage.lock._has_died_here", lambda _: True)

    def tear(system, write, path, data):
        write(system, path, [data[:99]])

    check_kills(mounted(spark, tmp_path) + "/m", Hadoop, tear)


def test_an_overwrite_through_hadoop_keeps_the_mode(spark, tmp_path):
    place = Place(mounted(spark, tmp_path) + "/m")
    place.save(0)
    make_private(tmp_path)
    place.save(1)
    assert modes_in(tmp_path) == {0o700, 0o600}
    Place(tmp_path / "m").save(2)
    assert place.holds() == 2  # though Hadoop had a checksum of the manifest before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_its_own_line_to_the_jvm(spark, tmp_path):
    folder = Folder(mounted(spark, tmp_path))
    for name in "ab":
        folder.put(name, name.encode())
    if not (child := os.fork()):
        try:
            os._exit(any(folder.get("a") != b"a" for _ in range(10)))
        finally:
            os._exit(1)
    assert all(folder.get("b") == b"b" for _ in range(10))
    assert os.waitpid(child, 0)[1] == 0


def check_large_files_by_frames(folder, disk, monkeypatch):
    """`disk` is the same folder. Its plain files take several queries, splits and separators."""
    monkeypatch.setattr(frames, "QUERY_BYTES", 2**19)
    monkeypatch.setattr(frames, "_LONGEST_LINE", 50_000)
    for name, data in {
        "noise": NOISE + b"=",
        "zeros": b"==" + NOISE + bytes(60_000) + b"x",
    }.items():
        disk.put(name, data)
        assert folder.get(name) == data
    disk.put("neither", NOISE + b"x" * 60_000)
    with pytest.raises(st.StorageError, match="Read it in a classic session"):
        folder.get("neither")
    folder.put("noise", NOISE[::-1])
    assert folder.get("noise") == disk.get("noise") == NOISE[::-1]


@contextlib.contextmanager
def small_splits(spark):
    spark.conf.set("spark.sql.files.maxPartitionBytes", "200000")
    try:
        yield
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")


@pytest.mark.slow
def test_a_jvm_that_refuses_its_calls_leaves_dataframes(spark, tmp_path, monkeypatch):
    root = mounted(spark, tmp_path)
    refused = refuse_private_calls(monkeypatch)
    folder = Folder(f"{root}/files")
    assert refused and isinstance(folder._system, Frames)
    check_files(folder)
    with small_splits(spark):
        check_large_files_by_frames(folder, Folder(tmp_path / "files"), monkeypatch)
    MODELS[0].save(f"{root}/m")
    assert bits(st.load(tmp_path / "m").weights) == bits(MODELS[0].weights)
