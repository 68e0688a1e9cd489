"""A folder's files as rows of name, offset and bytes, which is how a Spark ML stage holds them."""

from __future__ import annotations

import contextlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa

from sparktrain.errors import StorageError
from sparktrain.storage.plain_folder import PlainFolder
from sparktrain.storage.systems import packed

Row: TypeAlias = tuple[str, int, bytes]
_COLUMNS = ["name", "offset", "data"]
_ROWS_IN_A_PART = 120  # so that one query can read a part


def write_rows(source: Path, target: PlainFolder) -> None:
    """Write the files of `source` as Parquet, a part at a time."""
    import pyarrow.parquet as pq

    rows = _rows_of(source)
    for number in itertools.count():
        if not (some := list(itertools.islice(rows, _ROWS_IN_A_PART))):
            return
        table = pa.table(list(zip(*some, strict=True)), names=_COLUMNS)
        pq.write_table(table, content := io.BytesIO(), use_dictionary=False, write_statistics=False)
        target.put(f"part-{number:05d}.parquet", content.getvalue())


def read_rows(folder: PlainFolder) -> Iterable[Row]:
    """The rows, which are read as they are asked for. It is an empty list if there are none."""

    def read(parts: list[str]) -> Iterator[Row]:
        for name in parts:
            with folder.hold(name)() as part:
                try:
                    yield from packed.rows_in(part, _COLUMNS)
                except ValueError as error:
                    raise StorageError(f"Could not read {folder.location}: {error}") from None

    parts = [name for name in folder.names() if name.startswith("part-")]
    return read(parts) if parts else []


@contextlib.contextmanager
def unpack_folder(rows: Iterable[Row]) -> Iterator[Path]:
    """Make the files again in a temporary folder. The rows come in any order."""
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        for name, offset, data in rows:
            try:
                (path := Path(folder, Path(name).name)).touch()
                with path.open("r+b") as file:
                    file.seek(offset)
                    file.write(data)
            except (OSError, TypeError, ValueError) as error:
                raise StorageError(f"Could not unpack a stage's file {name!r}: {error}") from None
        yield Path(folder)


def _rows_of(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            while data := file.read(packed.FRAGMENT_BYTES):
                yield path.name, file.tell() - len(data), data
