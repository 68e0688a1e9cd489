"""A folder of files with a manifest.

The manifest is written last, and holds each file's checksum. So a folder is whole or it is
nothing, even on storage that can't rename. A journal is written first, by which the next write
clears up after one that was killed. Nothing here is pickled.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from sparktrain._util.logging import swallowed
from sparktrain._util.version import __version__
from sparktrain.errors import StorageError
from sparktrain.state.training import LARGE_BYTES
from sparktrain.storage.holds import MissingError
from sparktrain.storage.locations import Location, normalize
from sparktrain.storage.plain_folder import EARLIER_OWN, OWN, PlainFolder, is_own
from sparktrain.storage.plain_folder import Chunks as Chunks
from sparktrain.storage.systems.disk import Disk
from sparktrain.storage.systems.packed import packed_path

logger = logging.getLogger(__name__)

T = TypeVar("T")
_JOURNAL, _DRAFT = f"{OWN}journal", f"{OWN}draft-"
_JOURNALS = _JOURNAL, f"{EARLIER_OWN}journal"
_HADOOPS_OWN = re.compile(r"\..+\.crc")  # checksums, which only a local disk shows
_MOST_READS = 100


class NewerFormatError(StorageError):
    """A folder that a later release wrote."""


class _Listed(NamedTuple):
    name: str
    size: int


class Folder(PlainFolder):
    """A folder whose files are replaced together."""

    @classmethod
    def of_file(cls, location: Location) -> tuple[Folder, str]:
        """The folder that a file for other programs is in, and the file's name."""
        parent, slash, name = normalize(location).rpartition("/")
        return cls(parent + slash or ".", may_pack=False), name

    def is_free(self) -> bool:
        """Whether it holds nothing but what a write that was killed has left."""
        names = self.names()
        left = self._read_journal(names).get("new", ())
        return all(is_own(x) or x in left or _HADOOPS_OWN.fullmatch(x) for x in names)

    def check_writable(self) -> None:
        self.put(probe := f"{OWN}probe-{uuid.uuid4().hex}", b"")
        self.remove_file(probe)

    def write(
        self,
        kind: str,
        version: int,
        content: dict[str, Any],
        files: Mapping[str, bytes | Chunks],
        outdated: Collection[str] = (),
    ) -> None:
        """Write `files`, then the manifest. What was there stays whole until that moment.

        The caller holds a lock. The `outdated` names go with the old manifest's files.
        """
        name, present = f"{kind}.json", self.names()
        old = self._recover(name, present)
        prefix = f"{uuid.uuid4().hex[:8]}-" if {name, *_JOURNALS, *files} & {*present} else ""
        header = {
            "format": f"sparktrain.{kind}",
            "format_version": version,
            "written_by": __version__,
        }
        journal = {
            "new": [prefix + role for role in files],
            "old": [*(one.name for one in old.values()), *outdated],
            # Another process may have loaded the old model, and not have fetched these yet.
            "large": [one.name for one in old.values() if one.size > LARGE_BYTES],
        }
        try:
            self.put(_JOURNAL, json.dumps(journal).encode())
            listing = {}
            for role, data in files.items():
                like = self._like(old[role].name if role in old else name)
                listing[role] = {"name": prefix + role} | like.put(prefix + role, data)._asdict()
            self._require_all(journal["new"])
            manifest = without_nan(header | content | {"files": listing})
            text = json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode()
        except BaseException:
            self._clear_up_failure(name, journal, is_over=True)
            raise
        try:
            self.replace_file(name, text)
        except BaseException:
            self._clear_up_failure(name, journal, is_over=bool(self.local_path))
            raise
        with swallowed(logger, "clearing up, which the next write does too", StorageError):
            self._clear_up(journal, journal["new"], spares=not self.local_path)

    def read_consistently(self, read: Callable[[], T]) -> T:
        """Call `read`, and again if it failed while the folder was being replaced."""
        for _ in range(_MOST_READS):
            before = self.names()
            try:
                return read()
            except StorageError:
                if self.names() == before:
                    raise
        return read()

    def manifest(self, kind: str, newest_version: int) -> dict[str, Any]:
        name, present = f"{kind}.json", self.names()
        manifest = self._read_manifest(name, present)
        if not (manifest or name in present):
            raise StorageError(f"{self.location} holds no {kind}: it has no {name}.")
        if not isinstance(version := manifest.get("format_version"), int):
            raise StorageError(
                f"Could not read {self.location}/{name}: it is damaged, or no {kind} of sparktrain."
            )
        if version > newest_version:
            raise NewerFormatError(
                f"{self.location} has format version {version}, from sparktrain "
                f"{manifest.get('written_by')}; this is {__version__}. Upgrade it."
            )
        if manifest.pop("sha256", None) != _digest(manifest):
            raise self.damaged(name)
        return manifest

    def read(self, manifest: dict[str, Any], role: str) -> bytes:
        entry = manifest["files"][role]
        data = self.get(entry["name"].rpartition("/")[2])
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise self.damaged(entry["name"])
        return data

    def replace_file(self, name: str, data: bytes) -> None:
        """Replace a file so that the old one or the new is whole throughout.

        Where that takes more than one step, a whole draft comes first, to which `manifest` falls
        back. The caller holds a lock.
        """
        like, draft = self._like(name), _DRAFT + name
        if isinstance(disk := self._system, Disk):
            self.remove_file(draft)  # of a process that was killed
            try:
                like.put(draft, data)
                self._try("write to", lambda: disk.rename(self._at(draft), self._at(name)))
            except BaseException:
                self.discard(draft)
                raise
        # A job's files appear only when it has succeeded.
        elif self._system.writes_whole or (self.uses_jobs and name not in self.names()):
            like.put(name, data)
        else:
            like.put(draft, data)
            like.put(name, data)
            self.discard(draft)
        if not self.uses_jobs:
            self._try("write to", lambda: self._system.remove(packed_path(self._at(name))))

    def damaged(self, name: str) -> StorageError:
        return StorageError(f"{self.location}/{name} is damaged: its checksum does not match.")

    def _recover(self, manifest: str, present: Collection[str]) -> dict[str, _Listed]:
        """Finish or undo a write that was cut off, and list the files of the manifest."""
        if (draft := _DRAFT + manifest) in present:
            if not self._read_json(manifest, present) and self._read_json(draft, present):
                self._like(draft).put(manifest, self.get(draft))
            self.remove_file(draft)
            present = self.names()
        files = self._list_files(manifest, present)
        if journal := self._read_journal(present):
            self._clear_up(journal, [one.name for one in files.values()])
        return files

    def _require_all(self, names: Collection[str]) -> None:
        if not set(names) <= set(self.names()):
            raise StorageError(
                f"Another process cleared {self.location} while this one wrote to it, perhaps "
                "since this one was suspended. Try again."
            )

    def _clear_up_failure(
        self, manifest: str, journal: Mapping[str, list[str]], *, is_over: bool
    ) -> None:
        """Unless the write `is_over`, its manifest may yet arrive, and would need the new files."""
        with swallowed(logger, "clearing up, which the next write does too", StorageError):
            listed = {one.name for one in self._list_files(manifest, self.names()).values()}
            if is_over or listed >= set(journal["new"]):
                self._clear_up(journal, listed, spares=not self.local_path)

    def _clear_up(
        self, journal: Mapping[str, list[str]], listed: Collection[str], *, spares: bool = False
    ) -> None:
        """Remove a write's old files if the manifest has `listed` its new ones, or else those.

        Args:
            spares: Leave the large old files, and the journal with them, for the next write.
        """
        is_done, present = set(listed) >= set(journal["new"]), set(self.names())
        unwanted = present.intersection(journal["old" if is_done else "new"]) - set(listed)
        spared = unwanted.intersection(journal.get("large", ()) if spares and is_done else ())
        for name in unwanted - spared:
            self.child(name).remove()
        for name in () if spared else present.intersection(_JOURNALS):
            self.remove_file(name)

    def _list_files(self, manifest: str, present: Collection[str]) -> dict[str, _Listed]:
        """The files of a manifest, of whichever version, by their roles."""
        files = self._read_manifest(manifest, present).get("files", {})
        with swallowed(logger, "reading another's manifest", AttributeError, KeyError, TypeError):
            return {role: _Listed(x["name"], x.get("size", 0)) for role, x in files.items()}
        return {}

    def _read_manifest(self, name: str, present: Collection[str]) -> dict[str, Any]:
        """Empty if neither it nor its draft is whole."""
        if name not in present and _DRAFT + name not in present:
            return {}
        # The draft goes once the manifest is whole, which may happen between two of these reads.
        tries = (self._read_json(one, [one]) for one in (name, _DRAFT + name, name))
        return next(filter(None, tries), {})

    def _read_journal(self, present: Collection[str]) -> dict[str, Any]:
        return next(filter(None, (self._read_json(one, present) for one in _JOURNALS)), {})

    def _read_json(self, name: str, present: Collection[str]) -> dict[str, Any]:
        """Empty for a file that is absent or cut off. One that can't be read is an error."""
        if name in present:
            with (
                contextlib.suppress(MissingError),
                swallowed(logger, f"parsing {self.location}/{name}", ValueError, TypeError),
            ):
                return dict(json.loads(self.get(name)))
        return {}


def with_nan(entries: list[dict[str, Any]]) -> list[dict[str, float]]:
    """A history as it was before JSON, which has no NaN, made those into null."""
    return [{key: math.nan if x is None else x for key, x in entry.items()} for entry in entries]


def without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
