"""`Group`: the ranks of one job, and the operations that they run together."""

from __future__ import annotations

import copy
import math
import struct
import warnings
import zlib
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.collective.engine import KEPT_DIRECT, Engine, OpConfig
from sparktrain.collective.options import (
    TORCH_HINTS,
    AllReduceOptions,
    Handle,
    Reduction,
    check_reducible,
)
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.errors import CollectiveMismatchError, ConfigurationError

_LENGTH = struct.Struct("<q")


class Endpoint(NamedTuple):
    """Where a rank is reached, and under what rules, for a library that has sockets of its own."""

    host: str = "localhost"
    interface: str | None = None
    has_port_range: bool = False
    is_encrypted: bool = False


class Group:
    """The ranks of one job. `st.run` hands one to your function; it is not built directly.

    Every rank must make the same calls in the same order, from one thread. All ranks end an
    operation with the same bits. After a failure on any rank, every call raises.
    """

    def __init__(self, mesh: Mesh, endpoint: Endpoint | None = None) -> None:
        self.engine, self.endpoint = Engine(mesh), endpoint or Endpoint()
        self._defaults = OpConfig()
        # Small all-reduces that have been checked and prepared, by dtype, size and reduction.
        self._repeats: dict[Hashable, Callable[[Array], object]] = {}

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
        if options is not None or type(array) is not np.ndarray or not array.flags.carray:
            return self._all_reduce(array, self._reducing(array, reduction, options))
        kind = array.dtype, array.size, reduction
        if (repeat := self._repeats.get(kind)) is None:
            config = self._reducing(array, reduction, None)
            repeat = self.engine.small_all_reducer(array.ravel(), config)
            if not repeat or config.reduction is Reduction.MEAN:
                return self._all_reduce(array, config)
            if len(self._repeats) == KEPT_DIRECT:
                self._repeats.clear()
            self._repeats[kind] = repeat
        repeat(array.ravel())
        return array

    def all_reduce_async(
        self,
        array: Array,
        reduction: Reduction | str = Reduction.SUM,
        *,
        options: AllReduceOptions | None = None,
    ) -> Handle:
        """Start `all_reduce` in the background. Operations still run in the order called."""
        config = self._reducing(array, reduction, options)
        return Handle(self.engine.in_background(lambda: self._all_reduce(array, config)))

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
        config = self._reducing(array, reduction, options)
        flat = np.ascontiguousarray(array).reshape(-1)
        self.engine.reduce_scatter(flat, config)
        own = flat[self.engine.own_slice(len(flat))]
        if config.reduction is Reduction.MEAN:
            own /= self.size
        return own

    def all_gather(self, array: ArrayLike, *, options: AllReduceOptions | None = None) -> Array:
        """All ranks' arrays, joined in rank order along the first axis, whose length may vary."""
        return self._all_gather(array, self.op_config(options))

    def broadcast(
        self, array: Array, root: int = 0, *, options: AllReduceOptions | None = None
    ) -> Array:
        """Overwrite every rank's array with that of `root`, and return `array`."""
        if root not in range(self.size):
            raise ConfigurationError(f"root must be a rank below {self.size}, not {root!r}.")
        flat = np.asarray(_plain(_writable(array))).ravel()
        self.engine.broadcast(flat, root, self.op_config(options))
        return _written_back(array, flat)

    def barrier(self, *, options: AllReduceOptions | None = None) -> None:
        """Return once every rank has called it."""
        self.engine.barrier(self.op_config(options))

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike = "float32") -> Array:
        """An array that ranks on this host reduce without copying. It lives with the group."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.engine.mesh.allocate(nbytes).view(dtype).reshape(shape)

    def with_defaults(self, options: AllReduceOptions, *, by_placement: bool) -> Group:
        """The same ranks and links, with these settings for each operation that has none."""
        view = copy.copy(self)
        view._defaults = OpConfig(options=options, by_placement=by_placement)
        view._repeats = {}
        return view

    def op_config(
        self, options: AllReduceOptions | None = None, reduction: Reduction | str = Reduction.SUM
    ) -> OpConfig:
        """The settings of one operation on this group."""
        if options is None and reduction is self._defaults.reduction:
            return self._defaults
        if options and options.communication_hint in TORCH_HINTS:
            warnings.warn(
                f"{options.communication_hint!r} carries only the gradients of a fit. This "
                "operation uses 'auto'.",
                stacklevel=4,
            )
        return self._defaults._replace(
            reduction=Reduction(reduction),  # type: ignore[arg-type]
            options=options or self._defaults.options,
        )

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._repeats.clear()  # they hold shared memory
        self.engine.close(error)

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def _reducing(
        self, array: Array, reduction: Reduction | str, options: AllReduceOptions | None
    ) -> OpConfig:
        config = self.op_config(options, reduction)
        check_reducible(_writable(array).dtype, config.reduction)
        return config

    def _all_gather(self, array: ArrayLike, config: OpConfig) -> Array:
        array = _plain(np.atleast_1d(array))
        row = array.shape[1:]
        shapes = np.zeros((self.size, 3), np.int64)
        shapes[self.rank] = len(array), math.prod(row), checksum(row)
        self.engine.all_gather(shapes.reshape(-1), config)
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
        self.engine.all_gather(gathered.reshape(-1), config, bounds)
        return gathered

    def _all_reduce(self, array: Array, config: OpConfig) -> Array:
        flat = np.asarray(array).ravel()
        self.engine.all_reduce(flat, config)
        if config.reduction is Reduction.MEAN:
            flat /= self.size
        return _written_back(array, flat)


def alone() -> Group:
    """A group of one, which opens no socket."""
    return Group(Mesh.alone())


def all_gather_trees(group: Group, tree: Any) -> list[Any]:
    """Each rank's tree of arrays and plain values, in rank order. Nothing is pickled."""
    if group.size == 1:
        return [tree]
    own = trees.to_bytes(tree)
    data = group.all_gather(np.frombuffer(_LENGTH.pack(len(own)) + own, np.uint8)).data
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


def _written_back(array: Array, flat: Array) -> Array:
    """`flat` is a view of an array that is packed, and a copy of any other."""
    if not array.flags.c_contiguous:
        array[...] = flat.reshape(array.shape)
    return array
