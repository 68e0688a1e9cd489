"""The file systems that fsspec knows, with Python's credentials."""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from sparktrain._util.logging import swallowed
from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.chunks import Chunk, new_temporary_file

logger = logging.getLogger(__name__)

# Some file systems would cut a path at these. A query such as ?key=value is theirs to read.
_URL_MARKS = re.compile(r"#|\?(?![\w.-]+=)")
_STAND_INS = {"#": "\ue000", "?": "\ue001"}
_OBJECT_STORES = {"s3", "gs", "abfs"}
_BLOCK_BYTES = 2**25  # S3 takes 10,000 blocks for a file


class Fsspec(FileSystem):
    def __init__(self, system: Any) -> None:
        self._system = system
        protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
        self.writes_whole = not _OBJECT_STORES.isdisjoint(protocols)

    @classmethod
    def at(cls, location: str, options: Mapping[str, Any]) -> tuple[Fsspec, str]:
        """The file system of a URI, and the path on it."""
        import fsspec

        url = _URL_MARKS.sub(lambda mark: _STAND_INS[mark[0]], location)
        # An instance that threads share would give one of them a listing that another had cached.
        system, path = fsspec.url_to_fs(url, **{"skip_instance_cache": True, **options})
        for mark, stand_in in _STAND_INS.items():
            path = path.replace(stand_in, mark)
        return cls(system), path.rstrip("/") or "/"

    def names(self, path: str) -> list[str]:
        self._system.invalidate_cache()
        # Hadoop marks a folder in an object store by an empty file, whose name ends with a slash.
        listed = (one for one in self._system.ls(path, detail=False) if one != f"{path}/")
        return [one.rstrip("/").rpartition("/")[2] for one in listed]

    def size(self, path: str) -> int:
        self._system.invalidate_cache()
        return int(self._system.size(path))

    def open(self, path: str) -> BinaryIO:
        self._system.invalidate_cache()
        with (
            new_temporary_file() as file,
            self._system.open(path, "rb", block_size=_BLOCK_BYTES) as source,
        ):
            shutil.copyfileobj(source, file, 2**22)
        return file

    def read(self, path: str) -> bytes:
        return bytes(self._system.cat_file(path))

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        if not self.writes_whole:  # an object store has no folders, and would make a bucket
            self._system.makedirs(path.rpartition("/")[0] or "/", exist_ok=True)
        with self._system.open(path, "wb", block_size=_BLOCK_BYTES) as file:
            try:
                for chunk in chunks:
                    file.write(chunk)
            except BaseException:
                if self.writes_whole:  # closing would publish what there is so far
                    with swallowed(logger, "giving up an upload", Exception):
                        file.discard()
                    file.closed = True
                raise

    def remove(self, path: str) -> None:
        self._system.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            # fsspec's `rm` would take the path for a pattern.
            found = self._system.find(path, withdirs=True, detail=True)
            for one in sorted(found, reverse=True):
                if found[one]["type"] != "directory":
                    self.remove_file(one)
                    continue
                with swallowed(logger, "removing a folder that went with its files", OSError):
                    self._system.rmdir(one)

    def remove_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(path)
