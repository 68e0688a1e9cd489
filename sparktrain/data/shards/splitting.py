"""Checking and hashing a table's rows, and splitting them into pieces by their keys."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.arrow import rounded_integers
from sparktrain.data.columns import Columns, Fields, Table, row_count
from sparktrain.data.ragged import common_shape, is_text, lengths, nominal_bytes
from sparktrain.data.shards.groups import as_groups, whole_groups
from sparktrain.data.shards.hashing import row_keys
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.sorting import grouped
from sparktrain.data.shards.stats import DatasetStats, ends
from sparktrain.kernels.rows import mix

_BUCKETS_PER_WORKER = 8  # two neighbours both read the bucket in which their shares meet
_LEAST_BUCKETS, _MOST_BUCKETS = 32, 2048
_PIECE_BYTES = 64 * 1024  # where Python's cost for each piece no longer counts
_MOST_WAITING_BYTES = 16 * 2**20
_MOST_RANGES = 1024  # of one input's elements, since every task reports them


def bucket_count(most_workers: int) -> int:
    """A power of two, so that a key's first bits are its bucket."""
    wanted = min(max(_BUCKETS_PER_WORKER * most_workers, _LEAST_BUCKETS), _MOST_BUCKETS)
    return 1 << (wanted - 1).bit_length()


class Splitter:
    """Makes *pieces*: some rows of one bucket each.

    Attributes:
        stats: Of the rows split so far.
    """

    def __init__(self, columns: Columns, seed: int, dtype: np.dtype, buckets: int) -> None:
        self.stats = DatasetStats.empty(buckets)
        self._columns, self._seed, self._dtype = columns, seed, dtype
        self._shift = np.uint64(65 - buckets.bit_length())
        self._enough_bytes = min(buckets * _PIECE_BYTES, _MOST_WAITING_BYTES)

    def pieces(self, tables: Iterable[Table]) -> Iterator[tuple[int, Rows]]:
        """Yield each piece with its bucket."""
        waiting, nbytes = [], 0
        for table in whole_groups(tables, self._columns.group):
            waiting.append(self._rows(table))
            nbytes += waiting[-1].nbytes
            if nbytes >= self._enough_bytes:
                yield from self._split(waiting)
                waiting, nbytes = [], 0
        if waiting:
            yield from self._split(waiting)

    def _rows(self, table: Table) -> Rows:
        columns = self._columns
        fields = as_groups(columns.read(table, self._dtype), table, columns).fields()
        keys, fingerprint = self._keys(fields)
        rows = Rows.from_fields(fields, keys, columns.own_dtypes(table))
        self.stats.include(self._describe(fields, rows, fingerprint), columns)
        return rows

    def _describe(self, fields: Fields, rows: Rows, fingerprint: int) -> DatasetStats:
        """The statistics of one table. Its buckets are counted when it is split."""
        stats = DatasetStats.empty(len(self.stats.buckets))
        stats.format, stats.fingerprint = rows.format, fingerprint
        stats.has_weight = bool(np.any(fields.get(("weight", None), True)))
        stats.nominal_bytes = len(rows) * rows.format.nominal_record_bytes
        stats.nominal_bytes += sum(map(nominal_bytes, rows.ragged))
        for (role, name), values in fields.items():
            if isinstance(values, pa.Array):
                if role == "input" and name in self._columns.encoding.vocabularies:
                    stats.longest[name or ""] = int(lengths(values).max())
                    continue
                (column,) = self._columns.sources(role, name)
                stats.shapes[column] = common_shape(values)
                if role == "label" and is_text(values.type):
                    stats.classes[column] = sorted(values.unique().to_pylist())
            elif role == "input" and _has_few_doubles(values):
                stats.ranges[name or ""] = ends(values.reshape(len(values), -1))
        return stats

    def _keys(self, fields: Fields) -> tuple[Array, int]:
        """Each row's key, and the rows' fingerprint."""
        # An integer label and the same number as a float are the same row.
        of_ids = self._columns.label_vocabularies
        labels = {x: one for x, one in fields.items() if x[0] == "label" and x[1] not in of_ids}
        floats = {x: v.astype(self._dtype) for x, v in labels.items() if isinstance(v, np.ndarray)}
        keys = row_keys((fields | floats).values(), row_count(fields), self._seed)
        fingerprint = int(keys.sum())
        for name, rounded in floats.items():
            if (exact := labels[name]).dtype.kind != "i":
                continue
            if (lost := rounded_integers(exact, rounded).reshape(len(keys), -1).any(axis=1)).any():
                # Rows with one key count as identical, so labels that round alike need other keys.
                keys[lost] = mix(keys[lost]) + row_keys([exact[lost]], lost.sum(), self._seed)
                warnings.warn(
                    f"Column {self._columns.sources(*name)[0]!r} has integers that {self._dtype} "
                    "can't hold exactly, so a loss on them rounds them. Scale them, or cast them "
                    "to a double.",
                    stacklevel=2,
                )
        return keys, fingerprint

    def _split(self, parts: list[Rows]) -> Iterator[tuple[int, Rows]]:
        """Identical rows become one record, so that no bucket is much larger than the others."""
        rows = Rows.joined(self.stats.row_format, parts)
        keys, firsts, copies = np.unique(rows.column("key"), return_index=True, return_counts=True)
        rows.records["copies"][firsts] = copies
        for bucket, positions in grouped((keys >> self._shift).astype(np.intp)):
            piece = rows.take(firsts[positions])
            self.stats.buckets.count(bucket, piece)
            self.stats.records += len(piece)
            self.stats.stored_bytes += piece.nbytes
            yield bucket, piece


def _has_few_doubles(values: object) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype != np.float64:
        return False
    return 0 < values.size <= _MOST_RANGES * len(values)
