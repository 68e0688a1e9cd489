"""Checkpoints: snapshots on storage. Only the driver touches them."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance, one_of, whole
from sparktrain.errors import StorageError
from sparktrain.storage.checkpoint_format import (
    Fingerprint,
    FrozenWeights,
    HistoryPages,
    Saved,
    read_checkpoint,
    read_fingerprint,
    write_checkpoint,
)
from sparktrain.storage.folder import (
    Folder,
    NewerFormatError,
)
from sparktrain.storage.locations import Location, redact
from sparktrain.storage.lock import FolderLock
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
        storage_options: Passed to fsspec's file system.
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


class CheckpointStore:
    """The checkpoints of one fit, which reads and writes them inside `locked`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = Folder(checkpoint.path, checkpoint.storage_options)
        self._keep, self.strict = checkpoint.keep, checkpoint.strict
        self._pages = HistoryPages(self._folder.child("history"))
        self._frozen = FrozenWeights(self._folder.child("frozen"), stores=checkpoint.frozen)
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
            folder = self._folder.child(name)
            if "checkpoint.json" not in folder.names():  # its write was cut off
                continue
            try:
                saved = read_checkpoint(folder, self._pages, self._frozen)
            except NewerFormatError:
                raise
            except StorageError as error:
                problems.append(str(error))
                continue
            if problems:
                warnings.warn(f"{problems[0]} Resuming from {name} instead.", stacklevel=2)
            return saved
        if problems:
            raise StorageError(
                f"{problems[0]} No older checkpoint is whole. Use an empty folder to start anew."
            )
        return None

    def write(self, saved: Saved) -> None:
        name = f"step-{saved.snapshot.progress.step:012d}"
        if self._lock:
            self._lock.check()
        for previous in _names(self._folder)[-1:]:
            self._folder.child(previous).keep_modes()
        write_checkpoint(self._folder.child(name), saved, self._pages, self._frozen)
        logger.info("Wrote the checkpoint %s/%s.", self.location, name)
        # Any with a later step are damaged ones that this fit fell back from.
        for old in [one for one in _names(self._folder) if one <= name][: -self._keep]:
            self._folder.child(old).remove()

    def has_frozen(self, given: Mapping[str, Array]) -> bool:
        """Whether the checkpoint that `newest` gave has its own, or the checksum of these."""
        return self._frozen.matches(given)


def stored_fingerprint(path: Location) -> Fingerprint | None:
    """That of the fit whose checkpoints a folder holds."""
    folder = Folder(path)
    for name in reversed(_names(folder)):
        with contextlib.suppress(StorageError):  # the fit itself will say what is damaged
            return read_fingerprint(folder.child(name))
    return None


def _names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if re.fullmatch(r"step-\d{12}", name)]
