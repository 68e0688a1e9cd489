"""How a snapshot is laid out in a checkpoint's folder.

`checkpoint.json` has an index of the arrays, which lie in `slices/`, and all else but the older
entries of the history. Those are in pages, in `history/`. All checkpoints of a fit share both
folders, so that writing one costs only what has changed.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from sparktrain.state.arrays import AnyArray, bytes_of, load
from sparktrain.state.index import Index
from sparktrain.state.progress import UNRECORDED, FitProgress
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.storage import migrations
from sparktrain.storage.folder import Folder, with_nan, without_nan
from sparktrain.storage.slices import SliceFolder

FORMAT_VERSION = 4
_PAGE_ENTRIES = 64

Tree: TypeAlias = "str | dict[str, Tree]"
Entries: TypeAlias = list[dict[str, float]]


@dataclass(frozen=True)
class Fingerprint:
    """What makes a fit this fit and no other, by aspect. `sparktrain.fingerprint` makes it.

    An aspect that it lacks is unknown: the rows are yet to be read, or its format didn't have it.

    Attributes:
        outline: If one of these differs, the checkpoint's state doesn't fit.
        details: If one of these differs, it is another fit, unless the user says otherwise.
        settings: These may change, as long as there is something left to train.
        first_format: The format version of the fit's first checkpoint.
        earlier_settings: The digests of the settings that the fit had before these.
    """

    outline: dict[str, Tree] = field(default_factory=dict)
    details: dict[str, Tree] = field(default_factory=dict)
    settings: dict[str, Tree] = field(default_factory=dict)
    first_format: int = FORMAT_VERSION
    earlier_settings: Sequence[str] = ()


class Saved(NamedTuple):
    """What a checkpoint holds."""

    snapshot: Snapshot
    fingerprint: Fingerprint
    cut: dict[str, int] | None  # what gives a step in an epoch its meaning, in today's batch plan
    events: list[dict[str, Any]]
    absent_frozen: str | None = None  # the `frozen_checksum` of weights that it doesn't hold
    history_loss: str | None = None  # what it was found to have lost, in words


class HistoryPages:
    """A history's older entries. A page is named by its checksum, and names the page before it.

    Attributes:
        last: The name of the newest page.
        entries: How many entries the pages hold.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.last: str | None = None
        self.entries = 0

    def extend(self, history: Entries) -> None:
        """Write each page that `history` has filled."""
        while len(history) - self.entries >= _PAGE_ENTRIES:
            entries = history[self.entries : self.entries + _PAGE_ENTRIES]
            data = json.dumps({"previous": self.last, "entries": without_nan(entries)}).encode()
            self._folder.put(_page_name(data), data)
            self.last = _page_name(data)
            self.entries += _PAGE_ENTRIES

    def resume(self, last: str | None) -> Entries | None:
        """The entries up to the page `last`, which later ones will follow. None if any is lost."""
        present = self._folder.names() if last else []
        pages, name = [], last
        while name:
            if name not in present or not (page := self._page(name)):
                return None
            pages.append(page)
            name = page["previous"]
        history = [entry for page in reversed(pages) for entry in page["entries"]]
        self.last, self.entries = last, len(history)
        return history

    def salvage(self, last: str, newer: Entries, step: int) -> tuple[Entries, list[str]]:
        """What whole pages have of the history up to `step`, and the steps of each gap in words.

        `newer` are the entries after the page `last`. The next write begins the pages anew.
        """
        self.last, self.entries = None, 0
        whole = {name: page for name in self._folder.names() if (page := self._page(name))}
        pages = [*whole.values(), {"previous": last, "entries": newer or [{"step": step + 1}]}]
        entries = [x for page in pages for x in page["entries"] if x["step"] <= step]
        orphans = (x for x in pages if x["previous"] and x["previous"] not in whole)
        gaps = []
        for end in sorted({page["entries"][0]["step"] for page in orphans}):
            start = max((x["step"] for x in entries if x["step"] < end), default=0)
            gaps += [f"{start + 1} to {end - 1}"] if end <= step + 1 else []
        return entries, gaps

    def _page(self, name: str) -> dict[str, Any] | None:
        data = self._folder.get(name)
        return json.loads(data) if _page_name(data) == name else None


def write_checkpoint(folder: Folder, saved: Saved, pages: HistoryPages, index: Index) -> None:
    """Write the manifest. The files that `index` names must be whole by now."""
    progress = saved.snapshot.progress
    pages.extend(progress.history)
    described = progress.to_json(pages.entries)
    # These describe this cluster, and the next may be another.
    del described["deadline"], described["devices"]
    best = progress.best_entry
    content = {
        "snapshot": described,
        "fingerprint": asdict(saved.fingerprint),
        "cut": saved.cut,
        "events": saved.events,
        "history_page": pages.last,
        # Early stopping goes on by this entry, even if its page is lost.
        "best": [] if best is None else [progress.history[best]],
        "absent_frozen": saved.absent_frozen,
        "outer_rounds": saved.snapshot.state.outer_rounds,
        "index": index,
    }
    folder.write("checkpoint", FORMAT_VERSION, content, {})


def read_checkpoint(root: Folder, name: str, pages: HistoryPages, slices: SliceFolder) -> Saved:
    """Its state has references, whose files have all been compared with their checksums."""
    manifest = _manifest(root.child(name))
    if "index" in manifest:
        state = TrainingState.from_items(slices.open(manifest["index"]).items())
        state = replace(state, outer_rounds=manifest["outer_rounds"])
    else:
        state = migrations.checkpoint_state(root, name, manifest)
    for file in state.files().values():
        file.verify()
    state = replace(state, totals=None if state.totals is None else load(state.totals))
    paged = pages.resume(manifest["history_page"])
    progress, loss = FitProgress.from_json(manifest["snapshot"], paged or ()), None
    if progress.best_entry == UNRECORDED and not state.best:
        progress.best_entry = None
    if paged is None:
        entries, gaps = pages.salvage(manifest["history_page"], progress.history, progress.step)
        _replace_history(progress, [*entries, *manifest["best"]])
        loss = f"the history's entries for steps {' and '.join(gaps)}"
    progress.history = with_nan(progress.history)
    fingerprint = Fingerprint(**manifest["fingerprint"])
    cut, events, absent = manifest["cut"], manifest["events"], manifest["absent_frozen"]
    return Saved(Snapshot(progress, state), fingerprint, cut, events, absent, loss)


def read_slice_names(folder: Folder) -> set[str]:
    return set(_manifest(folder).get("index", {}).get("files", ()))


def read_fingerprint(folder: Folder) -> Fingerprint:
    return Fingerprint(**_manifest(folder)["fingerprint"])


def _manifest(folder: Folder) -> dict[str, Any]:
    return migrations.checkpoint_manifest(folder.manifest("checkpoint", FORMAT_VERSION))


def _replace_history(progress: FitProgress, entries: Entries) -> None:
    """Make these the history, in which the entries after a gap have other places than before."""
    by_step = {entry["step"]: entry for entry in entries}
    progress.history = [by_step[step] for step in sorted(by_step)]
    progress.best_entry = None if progress.best_entry is None else UNRECORDED
    progress.judged_from = max(progress.judged_from - _PAGE_ENTRIES, 0)


def frozen_checksum(arrays: Mapping[str, AnyArray]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(name.encode())
        for chunk in bytes_of(arrays[name]):
            checksum.update(chunk)
    return checksum.hexdigest()


def _page_name(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.json"
