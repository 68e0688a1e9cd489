"""Spark's file systems by way of DataFrames: under Connect, or if the JVM's calls are refused.

Every file that it writes is packed. Listing and removing need no task slot, unless a folder has
dozens of subfolders.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import logging
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO
from urllib.parse import unquote

from sparktrain._util.logging import swallowed
from sparktrain.storage.locations import escape_pattern
from sparktrain.storage.systems import packed
from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.chunks import Chunk, new_temporary_file
from sparktrain.storage.systems.failures import RefusedError, from_java
from sparktrain.storage.systems.sessions import is_connect

logger = logging.getLogger(__name__)

QUERY_BYTES = 2**25  # the most that one query moves
# A large plain file is read as lines that end with one of these. Most weights have plenty of the
# first, and zeros have only the second.
_SEPARATORS = b"=", b"\0"
_LONGEST_LINE = 2**22
_QUERY_SECONDS = 3600.0


class Frames(FileSystem):
    """Its paths are URIs."""

    uses_jobs = True

    def __init__(self, session: Any) -> None:
        self._session = session

    @property
    def can_remove(self) -> bool:
        """Spark ML's call for it came to Connect with Spark 4."""
        return not is_connect(self._session) or hasattr(_connect_messages(), "Fetch")

    def names(self, path: str) -> list[str]:
        """Spark shows only files, and none whose name or folder begins with `.` or `_`."""
        with self._querying():
            files = self._files(path, recursiveFileLookup=True, ignoreMissingFiles=True)
            found = [_segments(uri) for uri in files.inputFiles()]
        depth = len(_segments(path))
        return list({unquote(one[min(depth, len(one) - 1)]) for one in found})

    def size(self, path: str) -> int:
        with self._querying():
            return sum(length for (length,) in self._files(path).select("length").collect())

    def packed_size(self, path: str) -> int:
        with self._querying():
            ends = self._packed(packed.packed_path(path)).selectExpr("offset + length(data)")
            if not (rows := ends.collect()):
                raise FileNotFoundError(path)
        return int(max(rows)[0])

    def open(self, path: str) -> BinaryIO:
        with self._querying():
            # Spark would hold a whole file on the heap, and passes over a long one unread.
            rows = self._files(path).where(f"length <= {QUERY_BYTES}").select("content").collect()
        if rows or not (size := self.size(path)):
            return packed.assemble((0, content) for (content,) in rows)
        for separator in _SEPARATORS:
            if file := self._open_by_lines(path, size, separator):
                return file
        raise RefusedError(
            f"DataFrames can't read {path} in pieces, since it repeats a few bytes for megabytes. "
            "Read it in a classic session, or with storage_options="
        )

    def open_packed(self, path: str) -> BinaryIO:
        return packed.assemble(self._fragments(packed.packed_path(path)))

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        fragments, mode = packed.cut(chunks), "overwrite"
        while rows := list(itertools.islice(fragments, QUERY_BYTES // packed.FRAGMENT_BYTES // 2)):
            with self._querying():
                frame = self._session.createDataFrame(rows, packed.SCHEMA).coalesce(1)
                _write_packed(frame, packed.packed_path(path), mode)
            mode = "append"
        self.remove(path)  # a plain file of that name would be read instead

    def add_lines(self, folder: str, lines: Sequence[str]) -> None:
        with self._querying():
            frame = self._session.createDataFrame([(line,) for line in lines], "value string")
            writer = frame.coalesce(1).write.options(maxRecordsPerFile=1, compression="none")
            writer.mode("append").text(folder)

    def remove(self, path: str) -> None:
        """It uses the call with which Spark ML's own writers overwrite."""
        if not self.can_remove:
            raise RefusedError("under Spark Connect, only Spark 4 can remove a file. Upgrade it")
        with self._querying():
            if is_connect(self._session):
                self._session.client.execute_command(_removal(path))
            else:
                writer = importlib.import_module("pyspark.ml.util").MLWriter()
                writer.session(self._session)._handleOverwrite(path)

    @contextlib.contextmanager
    def _querying(self) -> Iterator[None]:
        """Give this thread's queries a deadline, and raise Python's errors for Spark's."""
        tag, is_late = f"sparktrain-{uuid.uuid4().hex}", threading.Event()
        add_tag, remove_tag, cancel = _tagging(self._session)

        def give_up() -> None:
            is_late.set()
            cancel(tag)

        timer = threading.Timer(_QUERY_SECONDS, give_up)
        timer.daemon = True
        try:
            add_tag(tag)
            timer.start()
            yield
        except Exception as error:
            if is_late.is_set():
                raise RefusedError(
                    f"Spark did not end a query within {_QUERY_SECONDS:g} s. It needs a free task "
                    "slot, so stop other jobs, or pass storage_options= to use fsspec"
                ) from None
            if not type(error).__module__.startswith(("pyspark.", "py4j.")):
                raise
            raise from_java(f"{type(error).__name__}: {error}") from None
        finally:
            timer.cancel()
            with swallowed(logger, "removing a tag from a session that may be gone", Exception):
                remove_tag(tag)

    def _files(self, path: str, **options: Any) -> Any:
        return self._session.read.format("binaryFile").options(**options).load(escape_pattern(path))

    def _packed(self, folder: str) -> Any:
        return self._session.read.schema(packed.SCHEMA).parquet(escape_pattern(folder))

    def _fragments(self, folder: str) -> Iterator[packed.Fragment]:
        """In order. The first query also learns where the rest lie, so a small file takes one."""
        with self._querying():
            frame = self._packed(folder)
            later = frame.where(f"offset >= {QUERY_BYTES}").selectExpr("offset", "NULL AS data")
            rows = frame.where(f"offset < {QUERY_BYTES}").union(later).collect()
        if not rows:  # a write that was cut off
            raise FileNotFoundError(folder)
        starts = {at - at % QUERY_BYTES for at, _ in rows} - {0}
        yield from sorted((at, data) for at, data in rows if at < QUERY_BYTES)
        for start in sorted(starts):
            with self._querying():
                rows = frame.where(
                    f"offset >= {start} AND offset < {start + QUERY_BYTES}"
                ).collect()
            yield from sorted(map(tuple, rows))

    def _open_by_lines(self, path: str, size: int, separator: bytes) -> BinaryIO | None:
        """Have Spark pack a copy, since no query can read just a part of a plain file.

        Returns:
            None if a line was too long, which Spark's reader skips.
        """
        warehouse = self._session.conf.get("spark.sql.warehouse.dir")
        scratch = f"{warehouse.rstrip('/')}/sparktrain-copy-{uuid.uuid4().hex}"
        try:
            with self._querying():
                _write_packed(self._pieces(path, separator), scratch, "error")
                lengths = self._packed(scratch).selectExpr("length(data)").collect()
            if sum(length for (length,) in lengths) not in (size, size + 1):
                return None
            with new_temporary_file() as file:
                file.writelines(data for _, data in self._fragments(scratch))
                file.truncate(size)  # the last line need not have had a separator
            return file
        finally:
            with swallowed(logger, "removing the copy of a file", Exception):
                self.remove(scratch)

    def _pieces(self, path: str, separator: bytes) -> Any:
        """A file's bytes as fragments. Their offsets are in order, but have gaps between splits."""
        most = packed.FRAGMENT_BYTES

        def join(batches: Iterable[Any]) -> Iterator[Any]:  # it goes to executors by value
            import pyarrow as pa
            import pyarrow.compute as pc

            ends: dict[int, int] = {}
            for batch in batches:
                for split in pc.unique(batch["split"]).to_pylist():
                    lines = batch["line"].filter(pc.equal(batch["split"], split))
                    lists = pa.ListArray.from_arrays([0, len(lines)], lines)
                    data = pc.binary_join(lists, pa.scalar(separator, lines.type))[0].as_py()
                    data += separator
                    start = ends.get(split, split << 16)  # with room for a split's last line
                    ends[split] = start + len(data)
                    for at in range(0, len(data), most):
                        yield pa.record_batch([[start + at], [data[at : at + most]]], names)

        names = ["offset", "data"]
        longest = {"mapreduce.input.linerecordreader.line.maxlength": _LONGEST_LINE}
        reader = self._session.read.options(lineSep=separator.decode(), **longest)
        lines = reader.text(escape_pattern(path)).selectExpr(
            "_metadata.file_block_start AS split", "binary(value) AS line"
        )
        return lines.mapInArrow(join, packed.SCHEMA)


def _tagging(session: Any) -> tuple[Any, Any, Any]:
    """The calls that add a tag to a thread's jobs, remove it, and cancel the jobs that have it."""
    if is_connect(session):
        return session.addTag, session.removeTag, session.interruptTag
    context = session.sparkContext
    return context.addJobTag, context.removeJobTag, context.cancelJobsWithTag


def _write_packed(frame: Any, folder: str, mode: str) -> None:
    frame.write.mode(mode).options(**packed.WRITER_OPTIONS).parquet(folder)


def _segments(uri: str) -> list[str]:
    """Those of its path. Hadoop writes file:///a as file:/a."""
    rest = uri.partition(":")[2]
    return list(filter(None, rest.split("/")[3 if rest.startswith("//") else 0 :]))


def _connect_messages() -> Any:
    return sys.modules["pyspark.sql.connect.proto"]


def _removal(path: str) -> Any:
    """PySpark's own wrapper would send it to the thread's active session, and a lock's has none."""
    arguments = [{"param": {"string": path}}, {"param": {"boolean": True}}]
    fetch = {
        "obj_ref": {"id": importlib.import_module("pyspark.ml.util").ML_CONNECT_HELPER_ID},
        "methods": [{"method": "handleOverwrite", "args": arguments}],
    }
    return _connect_messages().Command(ml_command={"fetch": fetch})
