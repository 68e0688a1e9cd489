"""The index of stored arrays: plain data that says where each part lies.

A rank describes its part of a snapshot by one, and a checkpoint's manifest has that of the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from sparktrain.state.arrays import Extent, Patch, StoredArray
from sparktrain.state.files import StateFile
from sparktrain.state.training import StateKey

Index: TypeAlias = dict[str, Any]
# Given a file's name, size and checksum.
FindFile: TypeAlias = Callable[[str, int, str], StateFile]


def to_index(
    arrays: Mapping[StateKey, StoredArray], name_of: Callable[[StateFile], str] = attrgetter("name")
) -> Index:
    names = {file: name_of(file) for array in arrays.values() for file in array.files()}
    return {
        "files": {name: {"size": x.size, "sha256": x.sha256} for x, name in names.items()},
        "arrays": [
            {
                "key": [key.section.value, key.name, key.slot],
                "shape": list(array.shape),
                "dtype": array.dtype.name,
                "extents": [[names[one.file], *one[1:]] for one in array.extents],
                "patches": [[names[one.file], *one[1:]] for one in array.patches],
                "hands": array.hands,
            }
            for key, array in arrays.items()
        ],
    }


def from_index(index: Mapping[str, Any], find: FindFile) -> dict[StateKey, StoredArray]:
    """It raises ValueError, TypeError or KeyError for anything that `to_index` can't have made."""
    files = {name: find(name, x["size"], x["sha256"]) for name, x in index["files"].items()}
    arrays = {}
    for entry in index["arrays"]:
        dtype = np.dtype(entry["dtype"])
        if dtype.kind not in "biufc":
            raise ValueError(f"an array has the type {dtype}")
        arrays[StateKey.from_json(entry["key"])] = StoredArray(
            tuple(map(int, entry["shape"])),
            dtype,
            tuple(Extent(files[name], *map(int, rest)) for name, *rest in entry["extents"]),
            tuple(Patch(files[name], *map(int, rest)) for name, *rest in entry["patches"]),
            int(entry.get("hands", 1)),
        )
    return arrays
