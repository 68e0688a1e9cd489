"""`top_k` for Spark DataFrames, as a lazy query over a grid.

Queries and candidates are each cut into blocks, and a *cell* of the grid is one block of each. A
task holds a cell's candidates, streams its queries past them, and emits each query's best k. A
window then keeps the best k of all cells.

The query reads each frame once (but for the spellings of a collated key), and the rows' columns
travel with their vectors. Joining them back would take a cache, or a second reading, which need
not give the same rows.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain._util.blas import blas_threads
from sparktrain.data.collation import Collation
from sparktrain.data.schema import Field
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.frame_batches import BATCH_BYTES, real_rows
from sparktrain.runtime.outbox import hold_back
from sparktrain.runtime.ranking import search
from sparktrain.runtime.ranking.request import RANK, SCORE, Request, Side
from sparktrain.runtime.ranking.search import CandidateBlock
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, varying_bytes
from sparktrain.runtime.spark.frames.dataframes import partition_keys, quoted
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.spark.versions import arrow_calls
from sparktrain.runtime.task import current_resources

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import DataType

_BLOCK_BYTES = 64 * 2**20  # of the candidates that a task holds
# Each block of queries gets a copy of all candidates, which pays only with enough queries.
_FEWEST_QUERIES, _MOST_QUERIES = 1024, 2**18
_MOST_TASKS = 4096
_UNHASHABLE = re.compile(r"\b(map|variant|geometry|geography)\b")  # in the name of a type

# The user's columns travel as q0, q1 and so on for a query, and as c0 and so on for a candidate.
_QUERY, _CANDIDATE = "q", "c"
_QUERY_ID, _CANDIDATE_ID = ["q_hash", "q_copy"], ["c_hash", "c_copy"]
_FOR_SEARCH = "cell", "is_query", "vector", "key", "excluded", "is_carrier"


class _Grid(NamedTuple):
    """How many blocks there are of each side."""

    queries: int
    candidates: int


class _KeyColumn(NamedTuple):
    """A column that exclusions are matched by, on both sides in one type.

    Attributes:
        name: That of `excluded`.
    """

    name: str
    own: Column
    excluded: Column
    kind: DataType
    is_collated: bool


@arrow_calls()
def top_k_on_spark(request: Request) -> DataFrame:
    """It counts both sides now, to size the blocks. All else is lazy."""
    from pyspark.sql import functions as F
    from pyspark.sql.types import DoubleType, StructField, StructType

    runtime = SparkRuntime(request.queries.frame.data.sparkSession)
    queries = _identified(request.queries, _QUERY)
    candidates = _identified(request.candidates, _CANDIDATE)
    if request.exclude is not None:
        queries, candidates = _with_exclusions(request, request.exclude, queries, candidates)
    grid = _choose_grid(request, runtime)
    cells = _query_cells(queries, grid, _names(request.queries, _QUERY)).unionByName(
        _candidate_cells(candidates, grid), allowMissingColumns=True
    )
    ties = [*(f"{_CANDIDATE}{at}" for at in request.candidates.sortable), *_CANDIDATE_ID]
    tasks = min(grid.queries * grid.candidates, _MOST_TASKS)
    task_of_cell = F.expr(f"array({', '.join(map(str, partition_keys(tasks)))})[cell % {tasks}]")
    cells = cells.repartition(tasks, task_of_cell).sortWithinPartitions("cell", "is_query", *ties)

    kept = [StructField(x.name, x.dataType) for x in cells.schema if x.name not in _FOR_SEARCH]
    task = runtime.function(_CellSearch([field.name for field in kept], request.k))
    schema = StructType([*kept, StructField(SCORE, DoubleType())])
    return _merged(request, in_bounded_batches(runtime, cells).mapInArrow(task, schema), ties)


def _names(side: Side, prefix: str) -> list[str]:
    return [f"{prefix}{at}" for at in range(len(side.names))]


def _choose_grid(request: Request, runtime: SparkRuntime) -> _Grid:
    from pyspark.sql import functions as F

    data = request.candidates.frame.data
    with runtime.supervised():
        queries = request.queries.frame.count()
        ((candidates, nbytes),) = data.agg(F.count("*"), F.sum(varying_bytes(data))).collect()
    nbytes = (nbytes or 0) + candidates * (request.vector_bytes + 8 * len(data.columns))
    blocks = math.ceil(max(candidates / search.BLOCK_ROWS, nbytes / _BLOCK_BYTES, 1))
    for_all_slots = min(runtime.offered_slots() / blocks, queries / _FEWEST_QUERIES)
    return _Grid(math.ceil(max(for_all_slots, queries / _MOST_QUERIES, 1)), blocks)


def _identified(side: Side, prefix: str) -> DataFrame:
    """Its rows with their vectors, and with a hash and a copy's number that tell them apart.

    Those follow from a row's values and not from its place, so a task that Spark repeats after a
    lost executor gives the same ones.
    """
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    rows: DataFrame = side.with_vectors().toDF(*_names(side, prefix), "vector")
    named = zip(_names(side, prefix), side.frame.schema, strict=True)
    fields = {name: x for name, x in named if not _UNHASHABLE.search(x.type_name)}
    # The order within an array, as from collect_list, may change when a task is repeated.
    hashed = [F.sort_array(x) if _is_flat_array(one) else F.col(x) for x, one in fields.items()]
    copies = Window.partitionBy(f"{prefix}_hash").orderBy(F.xxhash64(*fields, "vector"))
    rows = rows.withColumn(f"{prefix}_hash", F.xxhash64(*hashed or [F.col("vector")]))
    return rows.withColumn(f"{prefix}_copy", F.row_number().over(copies))


def _is_flat_array(field: Field) -> bool:
    return field.depth == 1 and field.element_kind != "struct" and not field.is_vector


def _with_exclusions(
    request: Request, exclude: Frame, queries: DataFrame, candidates: DataFrame
) -> tuple[DataFrame, DataFrame]:
    """Give each candidate a "key", and each query the keys that are "excluded" for it."""
    from pyspark.sql import functions as F

    of_query = _key_columns(request.queries, _QUERY, exclude)
    of_candidate = _key_columns(request.candidates, _CANDIDATE, exclude)
    pairs = exclude.data.select(*(one.excluded for one in (*of_query, *of_candidate)))
    for one in of_candidate:
        if one.is_collated:
            plain = request.candidates.frame.data.toDF(*_names(request.candidates, _CANDIDATE))
            pairs = pairs.unionByName(_respelled(pairs, one, plain))
    excluded = F.collect_set(_joined_bytes([F.col(one.name) for one in of_candidate]))
    lists = pairs.groupBy(*(one.name for one in of_query)).agg(excluded.alias("excluded"))
    # Without the hint, Spark may broadcast the lists, which takes them through the driver.
    queries = queries.join(lists.hint("merge"), [x.own == F.col(x.name) for x in of_query], "left")
    return (
        queries.drop(*(one.name for one in of_query)),
        candidates.withColumn("key", _joined_bytes([one.own for one in of_candidate])),
    )


def _key_columns(side: Side, prefix: str, exclude: Frame) -> list[_KeyColumn]:
    """Strings take the side's collation. Numbers take the wider type, so 7 and 7.0 are alike."""
    from pyspark.sql import functions as F

    columns, fields = [], list(side.frame.schema)
    for key in side.keys:
        field, name, theirs = fields[key.place], f"{prefix}{key.place}", F.col(quoted(key.excluded))
        own = side.frame.data.select(quoted(field.name))
        common = own if field.kind == "string" else own.union(exclude.data.select(theirs))
        kind, alias = common.schema[0].dataType, f"{name}_key"
        ours, theirs = F.col(name).cast(kind), theirs.cast(kind)
        if field.collation.padded or exclude.schema[key.excluded].collation.padded:  # a char(n)
            ours, theirs = F.rtrim(ours), F.rtrim(theirs)
        is_collated = field.collation.name != Collation().name
        columns.append(_KeyColumn(alias, ours, theirs.alias(alias), kind, is_collated))
    return columns


def _respelled(pairs: DataFrame, key: _KeyColumn, candidates: DataFrame) -> DataFrame:
    """The exclusions, with each of the candidates' spellings that their collation finds equal."""
    from pyspark.sql import functions as F

    spellings = candidates.select(key.own.cast("binary").alias("spelling")).distinct()
    spelling = F.col("spelling").cast(key.kind)
    joined = pairs.join(spellings.hint("merge"), F.col(key.name) == spelling)
    return joined.withColumn(key.name, spelling).drop("spelling")


def _joined_bytes(columns: Sequence[Column]) -> Column:
    """Bytes that are the same only for the same values, and a null if any of them is one."""
    from pyspark.sql import functions as F

    def join(first: Column, second: Column) -> Column:
        return F.concat(F.hex(first).cast("binary"), F.lit(b":"), second)

    return functools.reduce(join, (x.cast("string").cast("binary") for x in columns))


def _block(identity: Sequence[str], blocks: int) -> Column:
    from pyspark.sql import functions as F

    return F.pmod(F.xxhash64(*identity), F.lit(blocks)).cast("int")


def _each_block(blocks: int) -> Column:
    from pyspark.sql import functions as F

    return F.explode(F.sequence(F.lit(0), F.lit(blocks - 1)))


def _query_cells(queries: DataFrame, grid: _Grid, names: Sequence[str]) -> DataFrame:
    """A copy of each query for each block of candidates. Only the first carries its columns."""
    from pyspark.sql import functions as F

    is_carrier = F.col("other") == 0
    columns = {name: F.when(is_carrier, F.col(name)) for name in names}
    columns["cell"] = _block(_QUERY_ID, grid.queries) * grid.candidates + F.col("other")
    columns |= {"is_query": F.lit(True), "is_carrier": is_carrier}
    copies = queries.withColumn("other", _each_block(grid.candidates))
    return copies.withColumns(columns).drop("other")


def _candidate_cells(candidates: DataFrame, grid: _Grid) -> DataFrame:
    from pyspark.sql import functions as F

    cell = F.col("other") * grid.candidates + _block(_CANDIDATE_ID, grid.candidates)
    copies = candidates.withColumn("other", _each_block(grid.queries))
    return copies.withColumns({"cell": cell, "is_query": F.lit(False)}).drop("other")


def _merged(request: Request, found: DataFrame, ties: Sequence[str]) -> DataFrame:
    """A query's first row has its own columns and no score. The best of each cell follow."""
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    order = Window.partitionBy(*_QUERY_ID).orderBy(F.desc_nulls_first(SCORE), *ties)
    so_far = order.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    sides = request.queries, request.candidates
    columns = [F.first(name).over(so_far) for name in _names(request.queries, _QUERY)]
    columns += map(F.col, _names(request.candidates, _CANDIDATE))
    names = [name for side in sides for name in side.names]
    fields = [field for side in sides for field in side.frame.data.schema]
    ranked = found.select(
        *(
            column.alias(name, metadata=field.metadata)
            for column, name, field in zip(columns, names, fields, strict=True)
        ),
        (F.row_number().over(order) - 1).alias(RANK),
        SCORE,
    )
    return ranked.where(F.col(RANK).between(1, request.k))


@dataclass(frozen=True)
class _CellSearch:
    """The task that gets cells in turn, each with its candidates in order and then its queries.

    Attributes:
        kept: The columns that it emits before the score. A row has nulls in the other side's.
    """

    kept: list[str]
    k: int

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with blas_threads(current_resources().cpus):
            return hold_back(self._search_cells(batches))

    def _search_cells(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        runs = (run for batch in real_rows(batches) for run in _runs(batch))
        for _, cell in itertools.groupby(runs, lambda run: run["cell"][0].as_py()):
            candidates = block = None
            for is_query, parts in itertools.groupby(cell, lambda run: run["is_query"][0].as_py()):
                if not is_query:
                    candidates = pa.Table.from_batches(parts).combine_chunks().to_batches()[0]
                    block = CandidateBlock(candidates["vector"], _optional(candidates, "key"))
                    continue
                for queries in parts:
                    if queries["is_carrier"][0].as_py():
                        yield self._rows(queries, {SCORE: pa.nulls(len(queries), pa.float64())})
                    if block is not None:
                        yield from self._best(queries, candidates, block)

    def _best(
        self, queries: pa.RecordBatch, candidates: pa.RecordBatch, block: CandidateBlock
    ) -> Iterator[pa.RecordBatch]:
        candidates = candidates.select(self.kept)
        step = max(BATCH_BYTES * len(candidates) // candidates.nbytes, 1)
        for pairs in block.search(queries["vector"], _optional(queries, "excluded"), self.k):
            for start in range(0, len(pairs.scores), step):
                some = pairs.take(slice(start, start + step))
                own = {name: queries[name].take(some.queries) for name in _QUERY_ID}
                yield self._rows(candidates.take(some.candidates), own | {SCORE: some.scores})

    def _rows(self, batch: pa.RecordBatch, own: dict[str, pa.Array | Array]) -> pa.RecordBatch:
        names = [*self.kept, SCORE]
        return pa.record_batch([own[x] if x in own else batch[x] for x in names], names)


def _runs(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch wherever the cell or the side changes."""
    marks = 2 * batch["cell"].to_numpy() + batch["is_query"].to_numpy(zero_copy_only=False)
    edges = [0, *(np.flatnonzero(np.diff(marks)) + 1), len(batch)]
    return (batch[start:stop] for start, stop in itertools.pairwise(edges))


def _optional(batch: pa.RecordBatch, name: str) -> pa.Array | None:
    return batch[name] if name in batch.schema.names else None
