"""`Group`: the ranks of one job, and the operations that they run together."""

from __future__ import annotations

import functools
import math
import struct
import zlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.collective.engine import Engine
from sparktrain.collective.options import (
    AllReduceOptions,
    Handle,
    Reduction,
    check_reducible,
)
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.errors import CollectiveMismatchError, ConfigurationError

_LENGTH = struct.Struct("<q")
_ANNOUNCEMENT = np.dtype([("rows", "<i8"), ("kind", "S120")])  # of an array, in all_to_all
_MEAN = Reduction.MEAN  # an enum's members are slow to look up


class Endpoint(NamedTuple):
    """Where a rank is reached, and under what rules, for a library that has sockets of its own."""

    host: str = "localhost"
    interface: str | None = None
    has_port_range: bool = False
    is_encrypted: bool = False


class Group:
    """The ranks of one job. `st.run` hands one to your function; it is not built directly.

    Every rank must make the same calls in the same order, from one thread. Ranks that get the
    same result get the same bits. After a failure on any rank, every call raises.
    """

    def __init__(self, mesh: Mesh, endpoint: Endpoint | None = None) -> None:
        self.engine, self.endpoint = Engine(mesh), endpoint or Endpoint()

    @property
    def rank(self) -> int:
        return self.engine.rank

    @property
    def size(self) -> int:
        return self.engine.size

    def all_reduce(
        self,
        array: Array,
        reduction: Reduction | str = Reduction.SUM,
        *,
        options: AllReduceOptions | None = None,
    ) -> Array:
        """Combine all ranks' arrays in place, and return `array`."""
        config = self.engine.config(options, reduction)
        is_packed = type(array) is np.ndarray and array.flags.carray
        flat = array.ravel() if is_packed else np.asarray(_writable(array)).ravel()
        self.engine.all_reduce(flat, config)
        if config.reduction is _MEAN:
            flat /= self.size
        return array if is_packed else _write_back(array, flat)

    def all_reduce_async(
        self,
        array: Array,
        reduction: Reduction | str = Reduction.SUM,
        *,
        options: AllReduceOptions | None = None,
    ) -> Handle:
        """Start `all_reduce` in the background. Operations still run in the order called."""
        check_reducible(_writable(array).dtype, Reduction(reduction))  # type: ignore[arg-type]
        work = functools.partial(self.all_reduce, array, reduction, options=options)
        return Handle(self.engine.in_background(work))

    def reduce_scatter(
        self,
        array: Array,
        reduction: Reduction | str = Reduction.SUM,
        *,
        options: AllReduceOptions | None = None,
    ) -> Array:
        """This rank's slice of the combined, flattened arrays. `array` is used as scratch space.

        Of n elements, rank r gets those from `n * r // size` up to `n * (r + 1) // size`.
        """
        config = self.engine.config(options, reduction)
        check_reducible(_writable(array).dtype, config.reduction)
        flat = np.ascontiguousarray(array).reshape(-1)
        self.engine.prepare("reduce_scatter", flat, config)()
        own = flat[len(flat) * self.rank // self.size : len(flat) * (self.rank + 1) // self.size]
        if config.reduction is _MEAN:
            own /= self.size
        return own

    def all_gather(self, array: ArrayLike, *, options: AllReduceOptions | None = None) -> Array:
        """All ranks' arrays, joined in rank order along the first axis, whose length may vary."""
        config, array = self.engine.config(options), _plain(np.atleast_1d(array))
        row = array.shape[1:]
        shapes = np.zeros((self.size, 3), np.int64)
        shapes[self.rank] = len(array), math.prod(row), checksum(row)
        self.engine.prepare("all_gather", shapes.reshape(-1), config)()
        for rank in np.flatnonzero(shapes[:, 2] != checksum(row)):
            raise CollectiveMismatchError(
                f"Ranks disagree in all_gather: a row has shape {row} on rank {self.rank}, but "
                f"another shape, of {shapes[rank, 1]} elements, on rank {rank}.",
                rank=int(rank),
            )
        edges = [0, *np.cumsum(shapes[:, 0]).tolist()]
        gathered = np.empty((edges[-1], *row), array.dtype)
        gathered[edges[self.rank] : edges[self.rank + 1]] = array
        bounds = tuple(edge * math.prod(row) for edge in edges)
        self.engine.prepare("all_gather", gathered.reshape(-1), config, bounds=bounds)()
        return gathered

    def all_to_all(
        self, arrays: Iterable[ArrayLike], *, options: AllReduceOptions | None = None
    ) -> list[Array]:
        """Send `arrays[r]` to rank r, and return what each rank sent to this one, in rank order.

        The arrays may differ in the length of their first axis, but not in dtype or other axes.
        """
        config = self.engine.config(options)
        sent = [_plain(np.ascontiguousarray(array)) for array in arrays]
        if len(sent) != self.size:
            raise ConfigurationError(
                f"all_to_all takes one array for each of the {self.size} ranks, not {len(sent)}. "
                "For a rank that gets nothing, pass an array with no rows."
            )
        kinds = list(dict.fromkeys((array.dtype, array.shape[1:]) for array in sent))
        described = [f"{dtype} rows of shape {row}" for dtype, row in kinds]
        if len(kinds) > 1:
            raise ConfigurationError(
                f"The arrays of all_to_all may differ only in their first axis, but one has "
                f"{described[0]}, and another {described[1]}. Send each kind in its own call."
            )
        ours = np.array([(len(array), described[0]) for array in sent], _ANNOUNCEMENT)
        theirs = np.empty_like(ours)
        self.engine.all_to_all(
            [[one] for one in ours[:, None]], [[one] for one in theirs[:, None]], config
        )
        for rank in np.flatnonzero(theirs["kind"] != ours["kind"]):
            raise CollectiveMismatchError(
                f"Ranks disagree in all_to_all: rank {self.rank} has {described[0]}, but rank "
                f"{rank} has {theirs['kind'][rank].decode(errors='replace')}.",
                rank=int(rank),
            )
        dtype, row = kinds[0]
        received = [np.empty((rows, *row), dtype) for rows in theirs["rows"].tolist()]
        self.engine.all_to_all([[one] for one in sent], [[one] for one in received], config)
        return received

    def broadcast(
        self, array: Array, root: int = 0, *, options: AllReduceOptions | None = None
    ) -> Array:
        """Overwrite every rank's array with that of `root`, and return `array`."""
        if root not in range(self.size):
            raise ConfigurationError(f"root must be a rank below {self.size}, not {root!r}.")
        config = self.engine.config(options)
        flat = np.asarray(_plain(_writable(array))).ravel()
        self.engine.prepare("broadcast", flat, config, root=root)()
        return _write_back(array, flat)

    def barrier(self, *, options: AllReduceOptions | None = None) -> None:
        """Return once every rank has called it."""
        self.engine.barrier(self.engine.config(options))

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike = "float32") -> Array:
        """An array that ranks on this host reduce without copying. It lives with the group."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.engine.mesh.allocate(nbytes).view(dtype).reshape(shape)

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.engine.close(error)

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"


def alone() -> Group:
    """A group of one, which opens no socket."""
    return Group(Mesh.alone())


def all_gather_trees(group: Group, tree: Any, options: AllReduceOptions | None = None) -> list[Any]:
    """Each rank's tree of arrays and plain values, in rank order. Nothing is pickled."""
    if group.size == 1:
        return [tree]
    own = trees.to_bytes(tree)
    framed = np.frombuffer(_LENGTH.pack(len(own)) + own, np.uint8)
    data = group.all_gather(framed, options=options).data
    found, start = [], 0
    for _ in range(group.size):
        (length,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size
        found.append(trees.from_bytes(data[start : start + length]))
        start += length
    return found


def checksum(description: object) -> int:
    return zlib.crc32(repr(description).encode())


def _writable(array: Array) -> Array:
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        got = "a read-only one" if isinstance(array, np.ndarray) else type(array).__name__
        raise ConfigurationError(
            f"This operation works in place, so it needs a writable numpy array, not {got}. "
            "Pass np.array(value)."
        )
    return array


def _plain(array: Array) -> Array:
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise ConfigurationError(f"Only numbers and booleans can be sent, not {array.dtype}.")
    return array


def _write_back(array: Array, flat: Array) -> Array:
    """`flat` is a view of an array that is packed, and a copy of any other."""
    if not array.flags.c_contiguous:
        array[...] = flat.reshape(array.shape)
    return array
