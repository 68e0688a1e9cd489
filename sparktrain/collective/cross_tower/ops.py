"""Reducing and broadcasting values across devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseRows, even_bounds
from sparktrain._util.checks import instance
from sparktrain.collective.algorithms import Span
from sparktrain.collective.cross_tower.packers import BucketByBytes, Packer, concatenate
from sparktrain.collective.cross_tower.values import (
    Device,
    Mirrored,
    PerDevice,
    Value,
    as_value,
    describe,
    sum_sparse,
)
from sparktrain.collective.engine import Engine, OpConfig
from sparktrain.collective.group import Group, checksum
from sparktrain.collective.options import (
    COMBINE,
    AllReduceOptions,
    Reduction,
    check_algorithm,
    check_compression,
    check_reducible,
)
from sparktrain.errors import ConfigurationError

Spread: TypeAlias = PerDevice | ArrayLike | SparseRows
Destination: TypeAlias = Device | Iterable[Device] | Mirrored | None
Devices: TypeAlias = tuple[Device, ...]
_Dense: TypeAlias = dict[int, PerDevice]  # the dense values of a batch, by their place in it


class CrossTowerOps(ABC):
    """Reductions and broadcasts over every replica of every rank of `group`.

    A plain array stands for a `PerDevice` of one replica. All ranks have as many replicas.
    """

    def __init__(self, group: Group) -> None:
        self.group = instance("group", group, Group, "the argument of the function given to st.run")

    def reduce(
        self,
        reduction: Reduction | str,
        value: Spread,
        destination: Destination = None,
        *,
        options: AllReduceOptions | None = None,
    ) -> Mirrored:
        """Combine `value` over all devices, onto `destination` (by default, those devices)."""
        return self.batch_reduce(reduction, [(value, destination)], options=options)[0]

    def batch_reduce(
        self,
        reduction: Reduction | str,
        pairs: Iterable[tuple[Spread, Destination]],
        *,
        options: AllReduceOptions | None = None,
        in_place: bool = False,
    ) -> list[Mirrored]:
        """`reduce` for each (value, destination).

        `in_place` gives up the first replica's arrays as working space. If they lie end to end in
        one buffer, nothing is then copied, and the results are views of it.
        """
        config = self.group.engine.config(options, reduction)
        values, destinations = [], []
        for value, destination in pairs:
            values.append(value if isinstance(value, PerDevice) else PerDevice([value]))
            destinations.append(self._devices(destination, len(values[-1].values)))
            _check(values[-1].values[0], config.reduction)
        layout = [(len(value.values), describe(value.values[0])) for value in values]
        config = config._replace(layout=checksum((layout, destinations)))
        parts = [[x for x in value.values if isinstance(x, SparseRows)] for value in values]
        sparse = iter(sum_sparse(self.group.engine, [some for some in parts if some], config))
        arrays = {at: value for at, value in enumerate(values) if not parts[at]}
        dense = self._reduce_dense(config, arrays, destinations, in_place)
        results = []
        for at, value in enumerate(values):
            total = next(sparse) if parts[at] else dense[at]
            if config.reduction is Reduction.MEAN:
                numbers = total.rows if isinstance(total, SparseRows) else total
                numbers /= self.group.size * len(value.values)
            results.append(self._mirror(total, destinations[at]))
        return results

    def broadcast(
        self,
        value: Spread,
        destination: Destination = None,
        *,
        options: AllReduceOptions | None = None,
    ) -> Mirrored:
        """Mirror the first device's value onto `destination`.

        The other ranks pass a value of the same dtype and shape, which is not read.
        """
        spread = value.values if isinstance(value, PerDevice) else (as_value(value),)
        first = spread[0]
        devices = self._devices(destination, len(spread))
        if isinstance(first, SparseRows):
            keep = slice(None if self.group.rank == 0 else 0)
            own = first.indices[keep], first.rows[keep]
            gathered = SparseRows(*(self.group.all_gather(x, options=options) for x in own))
            return self._mirror(gathered, devices)
        return self._mirror(self.group.broadcast(first.copy(), options=options), devices)

    @abstractmethod
    def _reduce_dense(
        self, config: OpConfig, values: _Dense, destinations: list[Devices], in_place: bool
    ) -> dict[int, Array]:
        """The combined `values`, not yet divided."""

    def _devices(self, destination: Destination, replicas: int) -> Devices:
        if destination is None:
            ranks = range(self.group.size)
            return tuple(Device(rank, replica) for rank in ranks for replica in range(replicas))
        if isinstance(destination, Mirrored):
            destination = destination.devices
        listed = list(destination) if isinstance(destination, Iterable) else []
        listed = [destination] if isinstance(destination, Device) else listed
        valid = (isinstance(one, Device) and 0 <= one.rank < self.group.size for one in listed)
        if not listed or not all(valid):
            raise ConfigurationError(
                "A destination is a Device, several of them or a Mirrored value, on ranks below "
                f"{self.group.size}, not {destination!r}."
            )
        return tuple(sorted(set(listed)))  # type: ignore[arg-type]

    def _mirror(self, value: Value, devices: Devices) -> Mirrored:
        here = any(device.rank == self.group.rank for device in devices)
        return Mirrored(value if here else None, devices)


class SingleDeviceReduceCrossTowerOps(CrossTowerOps):
    """Reduces each value to the first device of its destination, and broadcasts from there."""

    def _reduce_dense(
        self, config: OpConfig, values: _Dense, destinations: list[Devices], in_place: bool
    ) -> dict[int, Array]:
        return _through_one_device(self.group.engine, config, values, destinations)


class AllReduceCrossTowerOps(CrossTowerOps):
    """Reduces a batch with one destination by a fused all-reduce: pack, reduce, unpack, divide.

    Args:
        algorithm: "auto", "ring", "halving_doubling" or "hierarchical".
        packer: Which arrays travel together. The default is `BucketByBytes()`.
        compression: "bfloat16" rounds float32 and float64 arrays on the wire.
    """

    def __init__(
        self,
        group: Group,
        *,
        algorithm: str = "auto",
        packer: Packer | None = None,
        compression: str | None = None,
    ) -> None:
        super().__init__(group)
        self.algorithm = check_algorithm(algorithm)
        self.packer = check_packer(packer)
        self.compression = check_compression(compression)

    def batch_all_reduce(
        self,
        reduction: Reduction | str,
        values: Iterable[Spread],
        *,
        options: AllReduceOptions | None = None,
        in_place: bool = False,
    ) -> list[Mirrored]:
        """`batch_reduce`, with each value's own devices as its destination."""
        pairs = [(value, None) for value in values]
        return self.batch_reduce(reduction, pairs, options=options, in_place=in_place)

    def sharded_all_reduce(
        self, gradient: Array, weights: Array, sizes: Sequence[int]
    ) -> ShardedAllReduce:
        """The sum of a training step, in two halves with the optimizer between them.

        `gradient` and `weights` are flat buffers, each with arrays of `sizes` laid end to end.
        """
        # A step sums its loss before it writes to either buffer again, so no half need settle.
        config = self.group.engine.config()._replace(settles=False)
        packs, config = self._pack(gradient, sizes, config)
        return ShardedAllReduce(self.group.engine, gradient, weights, packs, config)

    def _reduce_dense(
        self, config: OpConfig, values: _Dense, destinations: list[Devices], in_place: bool
    ) -> dict[int, Array]:
        if len(set(destinations)) > 1:
            return _through_one_device(self.group.engine, config, values, destinations)
        by_dtype: dict[np.dtype, dict[int, Array]] = {}
        for at, value in values.items():
            local = _combine_replicas(config.reduction, value, in_place=in_place)
            by_dtype.setdefault(local.dtype, {})[at] = local
        totals = {}
        for arrays in by_dtype.values():
            flat = concatenate(list(arrays.values()), borrow=in_place)
            packs, packed = self._pack(flat, [array.size for array in arrays.values()], config)
            for start, stop in packs:
                self.group.engine.all_reduce(flat[start:stop], packed)
            for at, array in arrays.items():
                totals[at], flat = flat[: array.size].reshape(array.shape), flat[array.size :]
        return totals

    def _pack(
        self, flat: Array, sizes: Sequence[int], config: OpConfig
    ) -> tuple[list[Span], OpConfig]:
        """The packs of `flat`, and `config` with this object's algorithm and compression."""
        compressed = bool(self.compression) and flat.dtype.kind == "f" and flat.itemsize > 2
        # An operation's hint wins over this object's algorithm.
        algorithm = self.algorithm if config.algorithm == "auto" else config.algorithm
        config = config._replace(algorithm=algorithm, compressed=compressed)
        return self.packer.cut(sizes, flat.itemsize), config


class ShardedAllReduce:
    """Reduce-scatters a gradient, and all-gathers the weights, as in BigDL and ZeRO.

    After `reduce_scatter`, this rank's `owned` spans of the gradient hold the sums. It updates
    the same spans of the weights, and `all_gather` gives them to all ranks.

    Peers may still be reading a buffer when a half returns. It may be written again once any
    later operation of the group has finished.
    """

    def __init__(
        self, engine: Engine, gradient: Array, weights: Array, packs: list[Span], config: OpConfig
    ) -> None:
        self.packs, self.compressed, self._engine = packs, config.compressed, engine
        self.owned = self.owned_by(engine.rank)
        self._scatters = [engine.prepare("reduce_scatter", gradient[a:b], config) for a, b in packs]
        self._gathers = [engine.prepare("all_gather", weights[a:b], config) for a, b in packs]
        self._started: list[Future[object]] = []

    def owned_by(self, rank: int) -> list[Span]:
        """The rank's slice of each pack."""
        spans = []
        for start, stop in self.packs:
            edges = even_bounds(stop - start, self._engine.size)
            spans.append((start + edges[rank], start + edges[rank + 1]))
        return spans

    def start_from(self, final_from: int) -> None:
        """Begin, in the background, the next packs that lie wholly at or after `final_from`."""
        for at in range(len(self._started), len(self.packs)):
            if self.packs[at][0] < final_from:
                return
            self._started.append(self._engine.in_background(self._scatters[at]))

    def reduce_scatter(self) -> None:
        started, self._started = self._started, []
        for future in started:
            future.result()
        for scatter in self._scatters[len(started) :]:
            scatter()

    def all_gather(self) -> None:
        for gather in self._gathers:
            gather()


def check_packer(packer: Packer | None) -> Packer:
    return instance("packer", packer or BucketByBytes(), Packer, "st.ConcatenateAndSplit(2)")


def _check(value: Value, reduction: Reduction) -> None:
    sparse = isinstance(value, SparseRows)
    check_reducible((value.rows if isinstance(value, SparseRows) else value).dtype, reduction)
    if sparse and reduction not in (Reduction.SUM, Reduction.MEAN):
        raise ConfigurationError(
            f"Sparse values take SUM or MEAN, not {reduction.name}, which would depend on the rows "
            "that are left out. Make the value dense."
        )


def _through_one_device(
    engine: Engine, config: OpConfig, values: _Dense, destinations: list[Devices]
) -> dict[int, Array]:
    totals = {}
    for at, value in values.items():
        root = destinations[at][0].rank
        total = totals[at] = _combine_replicas(config.reduction, value, in_place=False).copy()
        engine.prepare("reduce", total.reshape(-1), config, root=root)()
        if destinations[at][-1].rank != root:
            engine.prepare("broadcast", total.reshape(-1), config, root=root)()
    return totals


def _combine_replicas(reduction: Reduction, value: PerDevice, *, in_place: bool) -> Array:
    first, *others = (part for part in value.values if isinstance(part, np.ndarray))
    total = first.copy() if others and not (in_place and first.flags.writeable) else first
    for other in others:
        COMBINE[reduction](total, other, out=total)
    return total
