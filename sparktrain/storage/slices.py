"""`slices/`: the files of arrays that a fit's checkpoints share."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Collection, Mapping

from sparktrain.errors import StorageError
from sparktrain.state.arrays import AnyArray, StoredArray
from sparktrain.state.files import StateFile
from sparktrain.state.index import Index, from_index, to_index
from sparktrain.state.training import LARGE_BYTES, Section, StateKey
from sparktrain.storage.array_files import SUFFIX, file_in, write_arrays
from sparktrain.storage.folder import Folder

_OURS = re.compile(rf"[0-9a-f]{{32}}[\w-]*({re.escape(SUFFIX)}|\.open)")


class SliceFolder:
    """Stores each file once, however many checkpoints refer to it.

    Attributes:
        token: It begins the names of the files that the running fit's `StateStore` puts here, and
            removes itself.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder, self.token = folder, uuid.uuid4().hex
        self._names: dict[str, str] = {}  # what each file that has been stored is called here
        self._frozen: dict[StateKey, StoredArray] = {}

    def open(self, index: Index) -> dict[StateKey, StoredArray]:
        present = set(self.folder.names())
        is_small = sum(one["size"] for one in index["files"].values()) <= LARGE_BYTES

        def find(name: str, size: int, sha256: str) -> StateFile:
            location = f"{self.folder.location}/{name}"
            if name not in present:
                raise StorageError(f"{location} is missing.")
            if is_small:
                return StateFile.in_memory(name, self.folder.get(name), sha256, location)
            return file_in(self.folder, name, size, sha256)

        return from_index(index, find)

    def resume(self, frozen: Mapping[str, StoredArray]) -> None:
        """Later checkpoints refer to these, though the fit may hold them in memory."""
        self._frozen = {StateKey(Section.FROZEN, name): x for name, x in frozen.items()}

    def store(self, arrays: Mapping[StateKey, AnyArray]) -> Index:
        """Write what isn't here yet. Once this returns, all of it is safe from a crash."""
        # The frozen weights get a file of their own, whatever else lies beside them elsewhere.
        frozen = {key: x for key, x in arrays.items() if key.section is Section.FROZEN}
        self._frozen |= self._write(frozen, but=self._frozen)
        stored = {key: x for key, x in arrays.items() if isinstance(x, StoredArray)} | self._frozen
        stored |= self._write(arrays, but=stored)
        return to_index({key: stored[key] for key in arrays}, self._name_here)

    def keep_only(self, names: Collection[str]) -> None:
        self._names = {own: here for own, here in self._names.items() if here in names}
        for name in self.folder.names():
            if name not in names and _OURS.fullmatch(name) and not name.startswith(self.token):
                self.folder.remove_file(name)

    def _write(
        self, arrays: Mapping[StateKey, AnyArray], but: Collection[StateKey]
    ) -> dict[StateKey, StoredArray]:
        if not (rest := {key: array for key, array in arrays.items() if key not in but}):
            return {}
        stored = write_arrays(self.folder, _new_name(), rest)
        (file,) = next(iter(stored.values())).files()
        self._names[file.name] = file.name
        return stored

    def _name_here(self, file: StateFile) -> str:
        if file.name not in self._names:
            self._names[file.name] = self._adopt(file)
        return self._names[file.name]

    def _adopt(self, file: StateFile) -> str:
        if file.location != f"{self.folder.location}/{file.name}":
            self.folder.put(name := _new_name(), file.chunks)
            return name
        if file.path:  # a rank wrote it, and could not know that it was to last
            try:
                with open(file.path, "rb") as opened:
                    os.fsync(opened.fileno())
            except OSError as error:
                raise StorageError(f"Could not write {file.location}: {error.strerror}.") from None
        return file.name


def _new_name() -> str:
    return uuid.uuid4().hex + SUFFIX
