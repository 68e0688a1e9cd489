"""Bytes that reach a disk only encrypted, under keys that never leave this process's memory.

Executors have no library for ciphers but pyarrow. So each page is a small Parquet file in that
format's own encryption, which is AES-GCM.
"""

from __future__ import annotations

import array
import uuid
from typing import IO

import pyarrow as pa

from sparktrain.errors import ConfigurationError

_PAGE_BYTES = 2**17
_COLUMN = _KEY = "page"


class EncryptedFile:
    """It is appended to, and read anywhere. The page that isn't full yet stays in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._cipher = file, _Cipher()
        self._edges = array.array("q", [0])  # of the pages in `file`
        self._tail = bytearray()
        self._last_read = -1, b""

    def append(self, data: bytes) -> int:
        for start in range(0, len(data), _PAGE_BYTES):
            self._tail += data[start : start + _PAGE_BYTES]
            if len(self._tail) >= _PAGE_BYTES:
                sealed = self._cipher.encrypt(bytes(self._tail[:_PAGE_BYTES]))
                self._file.seek(self._edges[-1])
                self._edges.append(self._edges[-1] + self._file.write(sealed))
                del self._tail[:_PAGE_BYTES]
        return len(data)

    def read(self, start: int, length: int) -> bytes:
        stop = start + length
        return b"".join(
            self._page(first // _PAGE_BYTES)[max(start - first, 0) : stop - first]
            for first in range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        )

    def _page(self, number: int) -> bytes | bytearray:
        if number == len(self._edges) - 1:
            return self._tail
        if number != self._last_read[0]:
            self._file.seek(self._edges[number])
            sealed = self._file.read(self._edges[number + 1] - self._edges[number])
            self._last_read = number, self._cipher.decrypt(sealed)
        return self._last_read[1]


class _Cipher:
    """Arrow draws the keys. We stand in for its key service, and give out tickets for them."""

    def __init__(self) -> None:
        try:
            from pyarrow.parquet import encryption
        except ImportError:
            raise ConfigurationError(
                "spark.io.encryption.enabled is on, but a worker's pyarrow was built without "
                "Parquet's encryption, which its rows need on disk. Install PyPI's build there."
            ) from None
        keys: dict[str, bytes] = {}

        class Keys(encryption.KmsClient):  # type: ignore[misc]
            """Keeps the keys that encrypt the pages' own keys."""

            def wrap_key(self, key: bytes, _: str) -> str:
                keys[ticket := uuid.uuid4().hex] = key
                return ticket

            def unwrap_key(self, ticket: str, _: str) -> bytes:
                return keys[ticket]

        self._factory = encryption.CryptoFactory(lambda _: Keys())
        self._service = encryption.KmsConnectionConfig()
        self._settings = encryption.EncryptionConfiguration(
            footer_key=_KEY, column_keys={_KEY: [_COLUMN]}, data_key_length_bits=256
        )

    def encrypt(self, page: bytes) -> memoryview:
        import pyarrow.parquet as pq

        keys = self._factory.file_encryption_properties(self._service, self._settings)
        pq.write_table(
            pa.Table.from_arrays([pa.array([page], pa.binary())], [_COLUMN]),
            sealed := pa.BufferOutputStream(),
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            encryption_properties=keys,
        )
        return memoryview(sealed.getvalue())

    def decrypt(self, sealed: bytes) -> bytes:
        import pyarrow.parquet as pq

        keys = self._factory.file_decryption_properties(self._service)
        file = pq.ParquetFile(pa.BufferReader(sealed), decryption_properties=keys)
        page: bytes = file.read(use_threads=False)[_COLUMN][0].as_py()
        return page
