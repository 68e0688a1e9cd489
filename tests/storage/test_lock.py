"""One fit at a time writes to a checkpoint folder."""

import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparktrain as st
from sparktrain.storage import lock
from sparktrain.storage.folder import Folder
from sparktrain.storage.lock import FolderLock

HOLDER = """
import sys
from sparktrain.storage import lock
from sparktrain.storage.folder import Folder

lock._BEAT_SECONDS = 0.1
with lock.FolderLock(Folder(sys.argv[1]), print):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.5)


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "disk":
        return Folder(tmp_path)
    return Folder(f"s3://bucket/{uuid.uuid4().hex}", request.getfixturevalue("s3"))


def test_of_several_that_come_at_once_one_gets_it(folder):
    arrived, tried = threading.Barrier(4, timeout=30), threading.Barrier(4, timeout=30)

    def attempt(_):
        arrived.wait()
        try:
            with FolderLock(folder, print):
                tried.wait()
                return "held"
        except st.StorageError as error:
            tried.wait()
            return str(error)[:11]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(attempt, range(4))) == [*["Another fit"] * 3, "held"]
    assert folder.names() == []


def test_a_folder_that_went_with_its_last_lock_is_empty(folder):
    folder.put(".lock", b"")
    assert folder.names() == [".lock"]
    folder.remove()
    assert folder.names() == []


@pytest.mark.parametrize(
    ("failing", "message"),
    [({0}, "Another fit"), ({1}, "Another fit"), (range(10**6), "timed out")],
)
def test_a_lock_that_could_not_be_read_holds(tmp_path, monkeypatch, failing, message):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.1)
    (live := tmp_path / ".lock-elsewhere-1-0").write_text("0")
    reads, get = [], Folder.get

    def flaky_get(self, name):
        reads.append(name)
        live.write_text(str(len(reads)))  # its holder's beat
        if len(reads) - 1 in failing:
            raise st.StorageError("timed out")
        return get(self, name)

    monkeypatch.setattr(Folder, "get", flaky_get)
    with pytest.raises(st.StorageError, match=message), FolderLock(Folder(tmp_path), print):
        pass
    assert len(reads) > min(failing)
    assert list(tmp_path.iterdir()) == [live]


def test_another_process_holds_it_until_it_is_killed(tmp_path):
    command, notices = [sys.executable, "-c", HOLDER, str(tmp_path)], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with (
            pytest.raises(st.StorageError, match="Another fit"),
            FolderLock(Folder(tmp_path), print),
        ):
            pass
        holder.kill()
    (left,) = tmp_path.iterdir()
    with FolderLock(Folder(tmp_path), notices.append):
        assert not left.exists()
    assert notices == []  # it did not wait


def test_a_lock_from_another_host_is_removed_once_it_is_stale(folder):
    folder.put(name := ".lock-elsewhere-1-0", b"silent")
    notices = []
    with FolderLock(folder, notices.append):
        assert name not in folder.names()
    assert "Waiting up to 1.5 s" in notices[0]


def test_a_holder_that_was_taken_for_dead_stops(folder, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 60)
    with FolderLock(folder, print) as held:
        folder.discard(*folder.names())
        held.check()  # nobody else wants the folder
        folder.put(".lock-elsewhere-1-0", b"")
        with pytest.raises(st.StorageError, match="Another fit"):
            held.check()
