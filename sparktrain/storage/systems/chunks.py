"""Moving a file's bytes a little at a time."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias, cast

Chunk: TypeAlias = bytes | memoryview


@contextlib.contextmanager
def new_temporary_file() -> Iterator[BinaryIO]:
    """A file with no name, to be filled. If that succeeds, it stays open and is rewound."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(prefix="sparktrain-"))
        yield cast(BinaryIO, file)
        file.flush()
        file.seek(0)
        stack.pop_all()
