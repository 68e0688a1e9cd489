"""How a snapshot is laid out in a checkpoint's folder.

`state.safetensors` has the arrays, under the keys "weights/<name>", "best/<name>",
"optimizer/<slot>/<name>", "outer/<slot>/<name>", "outer/rounds", "totals" and, for optimizers of
torch, "foreign/<number>/<path>". `checkpoint.json` has the rest, but only the newest entries of the
history. The older ones are in pages that all checkpoints of the fit share, so that writing one
costs the same however long the fit has run. They also share one file of the frozen weights.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.state.progress import UNRECORDED, FitProgress
from sparktrain.state.training import Section, Snapshot, StateKey, TrainingState
from sparktrain.storage import migrations
from sparktrain.storage.folder import Folder, pack_arrays, unpack_arrays, with_nan, without_nan

FORMAT_VERSION = 3
_STATE = "state.safetensors"
_OUTER_ROUNDS = "outer/rounds"
_PAGE_ENTRIES = 64
_ABSENT = ".absent"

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


class FrozenWeights:
    """The file of a fit's frozen weights, which is named by its checksum and written once.

    Args:
        stores: False writes no file. The name is then a checksum of the arrays, with ".absent".
    """

    def __init__(self, folder: Folder, *, stores: bool = True) -> None:
        self._folder, self._stores = folder, stores
        self._name: str | None = None
        self._expected: str | None = None  # the name in a checkpoint that has no file

    def write(self, frozen: dict[str, Array]) -> str | None:
        if frozen and self._name is None and not self._stores:
            self._name = _absent_name(frozen)
        elif frozen and self._name is None:
            data = pack_arrays(frozen)
            self._folder.put(name := _checksum_name(data, "safetensors"), data)
            self._name = name
        return self._name

    def resume(self, name: str | None) -> dict[str, Array]:
        self._expected = name if name and name.endswith(_ABSENT) else None
        if name is None or self._expected:
            return {}
        data = self._folder.get(name.rpartition("/")[2])
        if _checksum_name(data, "safetensors") != name:
            raise self._folder.damaged(name)
        self._name = name
        return unpack_arrays(data)

    def matches(self, frozen: Mapping[str, Array]) -> bool:
        return self._expected is None or self._expected == _absent_name(frozen)


def write_checkpoint(
    folder: Folder, saved: Saved, pages: HistoryPages, frozen: FrozenWeights
) -> None:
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
        "frozen": frozen.write(saved.snapshot.state.frozen),
    }
    files = {_STATE: pack_arrays(flattened(saved.snapshot.state))}
    folder.write("checkpoint", FORMAT_VERSION, content, files)


def read_checkpoint(folder: Folder, pages: HistoryPages, frozen: FrozenWeights) -> Saved:
    manifest = _manifest(folder)
    state = _unflatten(unpack_arrays(folder.read(manifest, _STATE)))
    paged = pages.resume(manifest["history_page"])
    progress, loss = FitProgress.from_json(manifest["snapshot"], paged or ()), None
    if progress.best_entry == UNRECORDED and not state.best:
        progress.best_entry = None
    if paged is None:
        entries, gaps = pages.salvage(manifest["history_page"], progress.history, progress.step)
        _replace_history(progress, [*entries, *manifest["best"]])
        loss = f"the history's entries for steps {' and '.join(gaps)}"
    progress.history = with_nan(progress.history)
    snapshot = Snapshot(progress, replace(state, frozen=frozen.resume(manifest["frozen"])))
    fingerprint = Fingerprint(**manifest["fingerprint"])
    return Saved(snapshot, fingerprint, manifest["cut"], manifest["events"], loss)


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


def flattened(state: TrainingState) -> dict[str, Array]:
    arrays = {
        "/".join(filter(None, (key.section.value, key.slot, key.name))): array
        for key, array in state.items()
    }
    if state.outer_rounds:
        arrays[_OUTER_ROUNDS] = np.array(state.outer_rounds, np.int64)
    return arrays


def _unflatten(arrays: dict[str, Array]) -> TrainingState:
    rounds = int(arrays.pop(_OUTER_ROUNDS, 0))
    state = TrainingState.from_items((_parse_key(key), array) for key, array in arrays.items())
    return replace(state, outer_rounds=rounds)


def _parse_key(key: str) -> StateKey:
    section, _, name = key.partition("/")
    slot = ""
    if Section(section) in (Section.OPTIMIZER, Section.OUTER):
        slot, _, name = name.partition("/")
    return StateKey(Section(section), name, slot)


def _absent_name(arrays: Mapping[str, Array]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(name.encode())
        checksum.update(np.ascontiguousarray(arrays[name]).data)
    return f"{checksum.hexdigest()}{_ABSENT}"


def _page_name(data: bytes) -> str:
    return _checksum_name(data, "json")


def _checksum_name(data: bytes, suffix: str) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.{suffix}"
