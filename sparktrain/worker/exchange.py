"""Trees of arrays from every rank to every rank, as plain bytes."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain.collective import Group

_LENGTH = struct.Struct("<q")


def exchanged(group: Group, tree: Any) -> list[Any]:
    """Each rank's `tree`, in the order of the ranks."""
    if group.size == 1:
        return [tree]
    own = trees.to_bytes(tree)
    data = group.all_gather(np.frombuffer(_LENGTH.pack(len(own)) + own, np.uint8)).data
    found, start = [], 0
    for _ in range(group.size):
        (length,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size
        found.append(trees.from_bytes(data[start : start + length]))
        start += length
    return found
