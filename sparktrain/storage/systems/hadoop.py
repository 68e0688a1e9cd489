"""Hadoop's file systems in the JVM of a classic session, with that session's credentials.

Bytes go by a temporary file, since py4j would send them as text.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from typing import Any, BinaryIO

from sparktrain.storage.systems.base import Chunk, FileSystem


class Hadoop(FileSystem):
    def __init__(self, spark: Any, location: str) -> None:
        self._at = spark._jvm.org.apache.hadoop.fs.Path
        conf = spark._jsparkSession.sessionState().newHadoopConf()
        self._system = self._at(location).getFileSystem(conf)

    def names(self, path: str) -> list[str]:
        self._require(path)
        return [one.getPath().getName() for one in self._system.listStatus(self._at(path))]

    def size(self, path: str) -> int:
        self._require(path)
        return int(self._system.getFileStatus(self._at(path)).getLen())

    def open(self, path: str) -> BinaryIO:
        self._require(path)
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            copy = os.path.join(folder, "copy")
            self._system.copyToLocalFile(False, self._at(path), self._at(f"file://{copy}"), True)
            return open(copy, "rb")

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            with open(copy := os.path.join(folder, "copy"), "wb") as file:
                file.writelines(chunks)
            self._system.copyFromLocalFile(False, True, self._at(f"file://{copy}"), self._at(path))

    def remove(self, path: str) -> None:
        self._system.delete(self._at(path), True)

    def _require(self, path: str) -> None:
        if not self._system.exists(self._at(path)):
            raise FileNotFoundError(path)
