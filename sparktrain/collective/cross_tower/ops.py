"""Reducing and broadcasting values across devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseRows
from sparktrain._util.checks import instance
from sparktrain.collective.algorithms import Span
from sparktrain.collective.bfloat16 import check_compression
from sparktrain.collective.cross_tower.packers import BucketByBytes, Packer, concatenated
from sparktrain.collective.cross_tower.sharded import ShardedAllReduce
from sparktrain.collective.cross_tower.sparse import sum_sparse
from sparktrain.collective.cross_tower.values import (
    Device,
    Mirrored,
    PerDevice,
    Value,
    as_value,
    describe,
)
from sparktrain.collective.engine import OpConfig
from sparktrain.collective.group import Group, checksum
from sparktrain.collective.options import (
    COMBINE,
    AllReduceOptions,
    Reduction,
    check_algorithm,
    check_reducible,
)
from sparktrain.errors import ConfigurationError

Spread: TypeAlias = PerDevice | ArrayLike | SparseRows
Destination: TypeAlias = Device | Iterable[Device] | Mirrored | None
Devices: TypeAlias = tuple[Device, ...]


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
        config = self.group.op_config(options, reduction)
        values, destinations = [], []
        for value, destination in pairs:
            values.append(value if isinstance(value, PerDevice) else PerDevice([value]))
            destinations.append(self._devices(destination, len(values[-1].values)))
            _check(values[-1].values[0], config.reduction)
        layout = [(len(value.values), describe(value.values[0])) for value in values]
        config = config._replace(layout=checksum((layout, destinations)))
        results = self._batch_reduce(config, values, destinations, in_place)
        return [self._mirror(*pair) for pair in zip(results, destinations, strict=True)]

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
            own = SparseRows(first.indices[keep], first.rows[keep])
            result: Value = self._gather(own, self.group.op_config(options))
        else:
            result = self.group.broadcast(first.copy(), options=options)
        return self._mirror(result, devices)

    @abstractmethod
    def _batch_reduce(
        self, config: OpConfig, values: list[PerDevice], destinations: list[Devices], in_place: bool
    ) -> list[Value]: ...

    def _through_one_device(self, config: OpConfig, value: PerDevice, devices: Devices) -> Value:
        if isinstance(value.values[0], SparseRows):
            return self._reduce_sparse(config, [value])[0]
        engine, root = self.group.engine, devices[0].rank
        result = _combine_replicas(config.reduction, value, in_place=False).copy()
        engine.reduce(result.reshape(-1), root, config)
        if devices[-1].rank != root:
            engine.broadcast(result.reshape(-1), root, config)
        return self._finish(config, result, value)

    def _reduce_sparse(self, config: OpConfig, values: Sequence[PerDevice]) -> list[SparseRows]:
        parts = [[part for part in one.values if isinstance(part, SparseRows)] for one in values]
        sums = sum_sparse(self.group.engine, parts, config)
        for total, value in zip(sums, values, strict=True):
            self._finish(config, total.rows, value)
        return sums

    def _gather(self, value: SparseRows, config: OpConfig) -> SparseRows:
        gather = self.group._all_gather
        return SparseRows(gather(value.indices, config), gather(value.rows, config))

    def _finish(self, config: OpConfig, total: Array, value: PerDevice) -> Array:
        if config.reduction is Reduction.MEAN:
            total /= self.group.size * len(value.values)
        return total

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

    def _batch_reduce(
        self, config: OpConfig, values: list[PerDevice], destinations: list[Devices], in_place: bool
    ) -> list[Value]:
        pairs = zip(values, destinations, strict=True)
        return [self._through_one_device(config, *pair) for pair in pairs]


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
        config = self.group.op_config()._replace(settles=False)
        packs, config = self._packed(gradient, sizes, config)
        return ShardedAllReduce(self.group.engine, gradient, weights, packs, config)

    def _batch_reduce(
        self, config: OpConfig, values: list[PerDevice], destinations: list[Devices], in_place: bool
    ) -> list[Value]:
        if len(set(destinations)) > 1:
            pairs = zip(values, destinations, strict=True)
            return [self._through_one_device(config, *pair) for pair in pairs]
        sparse = {at: x for at, x in enumerate(values) if isinstance(x.values[0], SparseRows)}
        sums = self._reduce_sparse(config, list(sparse.values()))
        results: dict[int, Value] = dict(zip(sparse, sums, strict=True))
        by_dtype: dict[np.dtype, dict[int, Array]] = {}
        for at, value in enumerate(values):
            if at not in sparse:
                local = _combine_replicas(config.reduction, value, in_place=in_place)
                by_dtype.setdefault(local.dtype, {})[at] = local
        for arrays in by_dtype.values():
            flat = concatenated(list(arrays.values()), borrow=in_place)
            packs, packed = self._packed(flat, [array.size for array in arrays.values()], config)
            for start, stop in packs:
                self.group.engine.all_reduce(flat[start:stop], packed)
            for at, array in arrays.items():
                total = flat[: array.size].reshape(array.shape)
                flat = flat[array.size :]
                results[at] = self._finish(config, total, values[at])
        return [results[at] for at in range(len(values))]

    def _packed(
        self, flat: Array, sizes: Sequence[int], config: OpConfig
    ) -> tuple[list[Span], OpConfig]:
        """The packs of `flat`, and `config` with this object's algorithm and compression."""
        compressed = bool(self.compression) and flat.dtype.kind == "f" and flat.itemsize > 2
        config = config._replace(algorithm=self.algorithm, compressed=compressed)
        return self.packer.cut(sizes, flat.itemsize), config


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


def _combine_replicas(reduction: Reduction, value: PerDevice, *, in_place: bool) -> Array:
    first, *others = (part for part in value.values if isinstance(part, np.ndarray))
    total = first.copy() if others and not (in_place and first.flags.writeable) else first
    for other in others:
        COMBINE[reduction](total, other, out=total)
    return total
