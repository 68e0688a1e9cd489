"""The buckets of integer ids, by the arithmetic of `data.xxhash`.

Sums and products wrap around alike with a sign or without, and onnxruntime has long had them for
int64. It shifts only uint64.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.hashed import NULL_ID, HashedIds
from sparktrain.data.vocabulary import FIRST_ID, PADDING, UNKNOWN
from sparktrain.data.xxhash import PRIMES, SEED
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import Graph

_P1, _P2, _P3, _P4, _P5 = (np.array(prime).view(np.int64) for prime in PRIMES)
_NULL = "-2**63"


def hashed_input(graph: Graph, name: str, ids: HashedIds, columns: Sequence[str]) -> str:
    """Declare an input of ids, and return their numbers. A cross has its columns side by side."""
    is_cross, are_arrays = len(columns) > 1, any(one.is_array for one in ids.columns)
    if not ids.are_integers or (is_cross and are_arrays):
        problem = "cross arrays" if ids.are_integers else "hash ids other than integers"
        raise ConfigurationError(
            f"ONNX can't {problem}, as the input {name!r} does with {list(columns)}. Serve the "
            "model with predict or MLflow, or use a Vocabulary."
        )
    hashes: str | Array = np.array(SEED)
    if is_cross:
        about = f"The ids of the columns {', '.join(columns)}, with {_NULL} for a null."
        given = graph.input(name, np.int64, [len(columns)], about)
        for at in range(len(columns)):
            one = graph.op("Gather", given, at, axis=1)
            of_null, of_id = _hash_of_nothing(graph, hashes), _hash(graph, hashes, one)
            hashes = graph.op("Where", graph.op("Equal", one, NULL_ID), of_null, of_id)
        return _numbers(graph, hashes, ids)
    if are_arrays:
        given = graph.input(name, np.int64, [f"{name}_length"], f"Ids, padded with {_NULL}.")
    else:
        given = graph.input(name, np.int64, [], f"An id, or {_NULL} for a null.")
    numbers = _numbers(graph, _hash(graph, hashes, given), ids)
    is_null = graph.op("Equal", given, NULL_ID)
    return graph.op("Where", is_null, PADDING if are_arrays else UNKNOWN, numbers)


def _numbers(graph: Graph, hashes: str | Array, ids: HashedIds) -> str:
    return graph.op("Add", graph.op("Mod", hashes, len(ids) - FIRST_ID), FIRST_ID)


def _hash(graph: Graph, seeds: str | Array, words: str) -> str:
    mixed = graph.op("Mul", _rotated(graph, graph.op("Mul", words, _P2), 31), _P1)
    hashes = graph.op("BitwiseXor", graph.op("Add", seeds, _P5 + 8), mixed)
    return _finished(graph, graph.op("Add", graph.op("Mul", _rotated(graph, hashes, 27), _P1), _P4))


def _hash_of_nothing(graph: Graph, seeds: str | Array) -> str:
    return _finished(graph, graph.op("Add", seeds, _P5))


def _finished(graph: Graph, hashes: str) -> str:
    def folded(bits: str, by: int) -> str:
        return graph.op("BitwiseXor", bits, _shifted(graph, bits, by, "RIGHT"))

    hashes = graph.op("Mul", folded(hashes, 33), _P2)
    return folded(graph.op("Mul", folded(hashes, 29), _P3), 32)


def _rotated(graph: Graph, bits: str, by: int) -> str:
    halves = _shifted(graph, bits, by, "LEFT"), _shifted(graph, bits, 64 - by, "RIGHT")
    return graph.op("BitwiseOr", *halves)


def _shifted(graph: Graph, bits: str, by: int, direction: str) -> str:
    unsigned = graph.cast(bits, np.uint64)
    return graph.cast(graph.op("BitShift", unsigned, np.uint64(by), direction=direction), np.int64)
