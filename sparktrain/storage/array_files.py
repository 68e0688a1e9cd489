"""Files of arrays in a `Folder`. They are written a chunk at a time, and read when needed."""

from __future__ import annotations

import os
from collections.abc import Mapping

from sparktrain.state.arrays import AnyArray, StoredArray
from sparktrain.state.files import StateFile
from sparktrain.state.safetensors import Layout
from sparktrain.state.training import LARGE_BYTES, StateKey
from sparktrain.storage.folder import Folder

SUFFIX = ".safetensors"
MAPPED_IDS_BYTES = 4 * 2**20  # a larger vocabulary lies in a file, since a model may have dozens


def write_arrays(
    folder: Folder, name: str, arrays: Mapping[StateKey, AnyArray]
) -> dict[StateKey, StoredArray]:
    layout = Layout({str(key): array for key, array in arrays.items()})
    stored = layout.stored_in(file_in(folder, name, *folder.put(name, layout.chunks)))
    return {key: stored[str(key)] for key in arrays}


def file_in(folder: Folder, name: str, size: int, sha256: str) -> StateFile:
    """A file whose name is its own for good. Nothing is read, and nothing keeps it from going."""
    location = f"{folder.location}/{name}"
    if folder.local_path and os.path.isfile(path := os.path.join(folder.local_path, name)):
        return StateFile(name, size, sha256, path, location=location)
    return StateFile(name, size, sha256, opener=lambda: folder.hold(name)(), location=location)


def hold_file(
    folder: Folder, name: str, sha256: str, size: int | None = None, *, is_lazy: bool = False
) -> StateFile:
    """A file that may be replaced or removed at any time.

    A small one is read at once, unless it `is_lazy`.
    """
    name = name.rpartition("/")[2]
    size = folder.size(name) if size is None else size
    location, lasting_name = f"{folder.location}/{name}", sha256[:32] + SUFFIX
    if size <= LARGE_BYTES and not is_lazy:
        return StateFile.in_memory(lasting_name, folder.get(name), sha256, location)
    file = StateFile(lasting_name, size, sha256, opener=folder.hold(name), location=location)
    if folder.local_path and os.fstat(file.hold().fileno()).st_size != size:
        raise file.damaged()
    return file
