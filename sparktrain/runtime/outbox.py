"""Holding back a task's output until it has read all of its input.

With much data under way in both directions, a task's TCP connection to the JVM can stall for good.
Each side's full buffer drops the other's packets, and with them the acknowledgements that would
let it send again. With one direction at a time, that can't happen.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparktrain.data.shards.spill import Space, SpillFile

_IN_MEMORY_BYTES = 8 * 2**20

_encrypts = False


def note_encryption(is_on: bool) -> None:
    """Note `spark.io.encryption.enabled`, which a task can't read by itself."""
    global _encrypts
    _encrypts = is_on


def scratch_space(memory: int, rank: int) -> Space:
    directories = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
    return Space(memory, directories[rank % len(directories)] or None, _encrypts)


def open_outbox() -> SpillFile:
    return SpillFile(scratch_space(0, os.getpid()), in_memory_bytes=_IN_MEMORY_BYTES)


def hold_back(outputs: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Compute all the batches now, and return an iterator that reads them back."""
    outbox = open_outbox()
    extents = [(x.schema, outbox.append([memoryview(x.serialize())])) for x in outputs]
    return (pa.ipc.read_record_batch(pa.py_buffer(outbox.read(*at)), x) for x, at in extents)
