"""Checkpoints: snapshots that are kept. The driver commits each by writing its manifest."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from sparktrain._util.checks import instance, one_of, whole
from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.storage import migrations
from sparktrain.storage.checkpoint_format import (
    Fingerprint,
    HistoryPages,
    Saved,
    frozen_checksum,
    read_checkpoint,
    read_fingerprint,
    read_slice_names,
    write_checkpoint,
)
from sparktrain.storage.folder import (
    Folder,
    NewerFormatError,
)
from sparktrain.storage.locations import Location, redact
from sparktrain.storage.lock import FolderLock
from sparktrain.storage.slices import SliceFolder
from sparktrain.triggers import EveryEpoch, Trigger

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """Where and when a fit saves its state. Running the same fit again resumes from it.

    Args:
        path: A folder, as a path or a URI.
        every: When to write. The end of the fit is always written.
        keep: How many of the newest to keep.
        strict: Whether to refuse the checkpoint of a fit with other layers, code, columns, frozen
            weights or validation rows, even if its state has the right shapes.
        frozen: Whether to store the frozen weights, once for all checkpoints. Without them, a fit
            resumes only if it is given the very same ones, as a pretrained model's are.
        storage_options: If given, the folder is reached by fsspec with these, and not by Spark.
    """

    path: Location
    _: KW_ONLY
    every: Trigger = field(default_factory=EveryEpoch)
    keep: int = 2
    strict: bool = True
    frozen: bool = True
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        instance("every", self.every, Trigger, "triggers.EverySteps(1000)")
        whole("keep", self.keep)
        one_of("strict", self.strict, (True, False))
        one_of("frozen", self.frozen, (True, False))

    def __repr__(self) -> str:
        options = (f"{x}={getattr(self, x)!r}" for x in ("every", "keep", "strict", "frozen"))
        return f"Checkpoint({redact(self.path)!r}, {', '.join(options)})"


class InterimCheckpoint(Checkpoint):
    """That of a fit which another follows. To find it finished is no cause for a warning."""


class CheckpointStore:
    """The checkpoints of one fit, which reads and writes them inside `locked`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = Folder(checkpoint.path, checkpoint.storage_options)
        self._keep, self.strict = checkpoint.keep, checkpoint.strict
        self.is_interim = isinstance(checkpoint, InterimCheckpoint)
        self._pages = HistoryPages(self._folder.child("history"))
        self.slices = SliceFolder(self._folder.child("slices"))
        self._stores_frozen = checkpoint.frozen
        self._absent_frozen: str | None = None
        self._needs: dict[str, set[str]] = {}  # the slices of each checkpoint, as far as known
        self._cut_off: set[str] = set()  # the checkpoints whose writing a kill has ended
        self._lock: FolderLock | None = None
        self._folder.check_writable()

    @property
    def location(self) -> str:
        return self._folder.location

    def locked(self, notify: Callable[[str], None]) -> FolderLock:
        self._lock = FolderLock(self._folder, notify)
        return self._lock

    def newest(self) -> Saved | None:
        """The newest whole checkpoint. It is an error if there are some, and all are damaged."""
        problems = []
        for name in reversed(_names(self._folder)):
            if "checkpoint.json" not in self._folder.child(name).names():
                self._cut_off.add(name)
                continue
            try:
                saved = read_checkpoint(self._folder, name, self._pages, self.slices)
            except NewerFormatError:
                raise
            except StorageError as error:
                problems.append(str(error))
                continue
            if problems:
                warnings.warn(f"{problems[0]} Resuming from {name} instead.", stacklevel=2)
            self.slices.resume(saved.snapshot.state.frozen)
            self._stores_frozen |= bool(saved.snapshot.state.frozen)
            self._folder.child(name).keep_modes()
            return saved
        if problems:
            raise StorageError(
                f"{problems[0]} No older checkpoint is whole. Use an empty folder to start anew."
            )
        return None

    def write(self, saved: Saved) -> None:
        name = f"step-{saved.snapshot.progress.step:012d}"
        for previous in _names(self._folder)[-1:]:
            self._folder.child(previous).keep_modes()
        state = saved.snapshot.state
        if state.frozen and not self._stores_frozen:
            self._absent_frozen = self._absent_frozen or frozen_checksum(state.frozen)
            state = replace(state, frozen={})
            saved = saved._replace(absent_frozen=self._absent_frozen)
        index = self.slices.store(state.arrays())
        self._check_lock()
        self._cut_off.discard(name)
        # Before the manifest is written, which may succeed though it raises.
        self._needs[name] = set(index["files"])
        write_checkpoint(self._folder.child(name), saved, self._pages, index)
        logger.info("Wrote the checkpoint %s/%s.", self.location, name)
        self._check_lock()
        # Any with a later step are damaged ones that this fit fell back from.
        earlier = [one for one in _names(self._folder) if one <= name]
        kept = [one for one in earlier if one not in self._cut_off][-self._keep :]
        for old in sorted(set(earlier) - set(kept)):
            self._folder.child(old).remove()
            self._needs.pop(old, None)
        self.clear_up()

    def keeps(self, slice_name: str) -> bool:
        """Whether a checkpoint that this fit has written needs the file."""
        return any(slice_name in names for names in self._needs.values())

    def clear_up(self) -> None:
        """Remove the slices that no checkpoint needs, such as those that a killed fit has left."""
        with swallowed(logger, "clearing up, which the next checkpoint does too", StorageError):
            self._needs = {name: self._slices_of(name) for name in _names(self._folder)}
            self.slices.keep_only(set().union(*self._needs.values()))
            if all(self._needs.values()):  # none is of an earlier format
                migrations.remove_outdated(self._folder)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _slices_of(self, name: str) -> set[str]:
        """It raises for a manifest that can't be read, which may be only for now."""
        if name in self._needs:
            return self._needs[name]
        folder = self._folder.child(name)
        return read_slice_names(folder) if "checkpoint.json" in folder.names() else set()


def stored_fingerprint(path: Location) -> Fingerprint | None:
    """That of the fit whose checkpoints a folder holds."""
    folder = Folder(path)
    for name in reversed(_names(folder)):
        with contextlib.suppress(StorageError):  # the fit itself will say what is damaged
            return read_fingerprint(folder.child(name))
    return None


def _names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if re.fullmatch(r"step-\d{12}", name)]
