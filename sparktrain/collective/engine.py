"""Collective operations on flat arrays: choosing a plan, and running calls in order."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from sparktrain._util.arrays import Array, even_bounds
from sparktrain.collective import algorithms
from sparktrain.collective.algorithms import Plan, Topology
from sparktrain.collective.options import (
    COMBINE,
    TORCH_HINTS,
    AllReduceOptions,
    Reduction,
    check_reducible,
)
from sparktrain.collective.transport.compiled_plan import CompiledPlan
from sparktrain.collective.transport.headers import SEQUENCE_BYTES, Call, encode_all_to_all
from sparktrain.collective.transport.links import Parcel, Payload
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.errors import CollectiveError
from sparktrain.kernels import bfloat16

T = TypeVar("T")
# Bound to its array, with all planning done. A training step runs the same ones again and again.
Operation: TypeAlias = Callable[[], object]

# Up to this many bytes over all ranks, each rank fetches every array and sums them by itself,
# which takes half the exchanges.
_DIRECT_BYTES = 128 * 1024
_KEPT_DIRECT = 32  # of these, prepared, for a caller that repeats them
_PASS_LENGTH = 512 * 1024  # the elements of each slice in one pass of a large ring


class OpConfig(NamedTuple):
    """Everything about an operation but its name and its array."""

    reduction: Reduction = Reduction.SUM
    algorithm: str = "auto"
    timeout: float | None = None
    compressed: bool = False
    layout: int = 0
    # False is a promise that the array stays as it is until a later operation has finished, so
    # that this one need not wait to hear that peers are done reading it.
    settles: bool = True


class Engine:
    """Plans a rank's collective operations, numbers them, and runs them over its links."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.rank, self.size = mesh.topology.rank, mesh.topology.size
        # Whoever formed the group sets this, if some pairs of ranks have no link yet.
        self.link_remaining: Callable[[float | None], None] | None = None
        self._defaults = OpConfig()
        self._by_placement = True  # whether "auto" may depend on which ranks share a host
        self._sequence = 0
        self._plan = functools.lru_cache(maxsize=1024)(functools.partial(_plan, mesh.topology))
        self._direct = functools.lru_cache(maxsize=_KEPT_DIRECT)(self._prepare_direct)
        self._background: ThreadPoolExecutor | None = None
        self._background_thread: int | None = None
        self._last_queued: Future[object] | None = None

    def set_up_for_fit(self, options: AllReduceOptions) -> None:
        """Make `options` the default. Where ranks run must never change the order of a sum."""
        self._defaults, self._by_placement = _config(options), False

    def config(
        self, options: AllReduceOptions | None = None, reduction: Reduction | str = Reduction.SUM
    ) -> OpConfig:
        """The settings of an operation. It first waits for the handles that `options` name."""
        config = self._defaults
        if options is not None:
            if options.communication_hint in TORCH_HINTS:
                warnings.warn(
                    f"{options.communication_hint!r} carries only the gradients of a fit. This "
                    "operation uses 'auto'.",
                    stacklevel=3,
                )
            for handle in options.wait_for:
                handle.wait()
            config = _config(options)
        return config if reduction is config.reduction else _with_reduction(config, reduction)

    def all_reduce(self, flat: Array, config: OpConfig) -> None:
        if direct := self._direct("all_reduce", flat.dtype, len(flat), config):
            direct(flat)
        else:
            self.prepare("all_reduce", flat, config)()

    def barrier(self, config: OpConfig) -> None:
        self._meet("barrier", config)

    def all_to_all(
        self,
        outgoing: Sequence[Sequence[Array]],
        incoming: Sequence[Sequence[Array]],
        config: OpConfig,
    ) -> None:
        """Send the packed arrays `outgoing[r]` to rank r, and fill `incoming[r]` from it.

        Each pair of ranks must agree on how many bytes go each way, but not on how those are cut
        into arrays. When this returns, `outgoing` may be overwritten.
        """
        foreground = self._background is None or self._take_turn()
        if self.link_remaining:
            self._link_all(self.link_remaining, config)
        sent, due = [Parcel(arrays) for arrays in outgoing], [Parcel(arrays) for arrays in incoming]
        self._sequence += 1
        for parcel in (*sent, *due):
            parcel.call = encode_all_to_all(self._sequence, parcel.nbytes, config.layout)
        self.mesh.all_to_all(sent, due, config.timeout, spin=foreground)

    def prepare(
        self,
        operation: str,
        flat: Array,
        config: OpConfig,
        *,
        root: int = 0,
        bounds: tuple[int, ...] = (),
    ) -> Operation:
        """One of `headers.OPERATIONS` on `flat`, whose slices have these `bounds`, or even ones.

        After "reduce_scatter" this rank's slice holds the result, and the rest of `flat` is spent.
        "all_gather" fills `flat` with each rank's slice of it.
        """
        if operation == "all_reduce":
            if direct := self._direct(operation, flat.dtype, len(flat), config):
                return functools.partial(direct, flat)
            if config.compressed:
                halves = [self.prepare(x, flat, config) for x in ("reduce_scatter", "all_gather")]
                return lambda: [half() for half in halves]
        if self.size == 1:
            rounds = config.compressed and operation == "all_gather"
            return functools.partial(bfloat16.round_in_place, flat) if rounds else self._take_turn
        method = "tree" if operation in ("reduce", "broadcast") else config.algorithm
        if method == "auto":
            topology = self.mesh.topology
            method = algorithms.choose(flat.nbytes, topology, by_placement=self._by_placement)
        return self._bind(operation, method, flat, len(flat), config, root, bounds)

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Queue `work`. Operations run in the order of their calls, queued or not."""
        if self._background is None:
            self._background = ThreadPoolExecutor(1, "sparktrain-collective")
            self._background_thread = self._background.submit(threading.get_ident).result()
        future = self._background.submit(work)
        self._last_queued = future  # type: ignore[assignment]
        return future

    def close(self, error: BaseException | None = None) -> None:
        if self._background:
            if error:
                self.mesh.interrupt(CollectiveError(f"{type(error).__name__}: {error}"))
            self._background.shutdown(cancel_futures=error is not None)
        self.mesh.close(error)
        self._direct.cache_clear()  # they hold shared memory
        self.link_remaining = None

    def _meet(self, operation: str, config: OpConfig) -> None:
        """Return once every rank has come to `operation`."""
        nothing = np.empty(0, np.int64)
        direct = self._direct(operation, nothing.dtype, 0, config._replace(algorithm="auto"))
        assert direct
        direct(nothing)

    def _link_all(self, link: Callable[[float | None], None], config: OpConfig) -> None:
        # Under this name, so that a rank that made another call is told the right one.
        self._meet("all_to_all", OpConfig(timeout=config.timeout))
        try:
            link(config.timeout)
        except BaseException as error:
            self.mesh.close(error)
            raise
        self.link_remaining = None

    def _prepare_direct(
        self, operation: str, dtype: np.dtype, length: int, config: OpConfig
    ) -> Callable[[Array], object] | None:
        """The direct way to reduce any flat array of this kind, or None if that is not the way."""
        check_reducible(dtype, config.reduction)
        is_small = length * dtype.itemsize * self.size <= _DIRECT_BYTES
        if not is_small or config.compressed or config.algorithm != "auto":
            return None
        if self.size == 1:
            return lambda flat: self._last_queued and self._take_turn()
        table = np.empty((self.size, length), dtype)
        gather = self._bind(operation, "direct", table.reshape(-1), length, config)
        own = table[self.rank]
        first, second, *others = table
        combine = COMBINE[config.reduction]

        def run(flat: Array) -> None:
            if self._last_queued:  # it may be using the same table, or still writing `flat`
                self._take_turn()
            own[...] = flat
            gather()
            combine(first, second, out=flat)
            for other in others:
                combine(flat, other, out=flat)

        return run

    def _take_turn(self) -> bool:
        """Wait for what is queued. True on the caller's thread, and false in the background."""
        if threading.get_ident() == self._background_thread:
            return False
        if self._last_queued:
            queued, self._last_queued = self._last_queued, None
            queued.result()
        return True

    def _bind(
        self,
        operation: str,
        method: str,
        flat: Array,
        length: int,
        config: OpConfig,
        root: int = 0,
        bounds: tuple[int, ...] = (),
    ) -> Operation:
        """`length` is that of the caller's array, for the ranks to compare."""
        kind = flat.dtype.kind.encode(), flat.itemsize, length
        call = Call(
            0, operation, method, config.reduction, config.compressed, *kind, root, config.layout
        )
        unnumbered = call.encode()[SEQUENCE_BYTES:]
        payload = Payload(flat, config.compressed, config.settles, *self.mesh.locate(flat))
        plan = self._plan(operation, method, len(flat), root, bounds)
        combine = COMBINE[config.reduction]
        way: Plan | CompiledPlan = plan

        def run() -> None:
            nonlocal way
            foreground = self._background is None or self._take_turn()
            if payload.call and way is plan and self.mesh.links:  # its second run
                way = CompiledPlan(plan, payload, self.mesh.links)
            self._sequence += 1
            payload.call = self._sequence.to_bytes(SEQUENCE_BYTES, "little") + unnumbered
            self.mesh.run(way, payload, combine, config.timeout, spin=foreground)

        return run


def _config(options: AllReduceOptions) -> OpConfig:
    hint = options.communication_hint
    algorithm = hint if hint in algorithms.ALGORITHMS else "auto"
    return OpConfig(algorithm=algorithm, timeout=options.timeout_seconds)


@functools.lru_cache(maxsize=_KEPT_DIRECT)  # this takes as long as a small all-reduce
def _with_reduction(config: OpConfig, reduction: Reduction | str) -> OpConfig:
    return config._replace(reduction=Reduction(reduction))  # type: ignore[arg-type]


def _plan(
    topology: Topology, operation: str, method: str, length: int, root: int, bounds: tuple[int, ...]
) -> Plan:
    bounds = bounds or even_bounds(length, topology.size)
    if method == "tree":
        inward = algorithms.reduce_to(root, topology, length)
    else:
        scatter = algorithms.ALGORITHMS["halving_doubling" if method == "direct" else method]
        inward = scatter(topology, bounds)
    plan = inward if "reduce" in operation and method != "direct" else []
    if operation not in ("reduce", "reduce_scatter"):
        ring = method == "ring"
        plan = plan + (
            algorithms.ring_gather(topology, bounds) if ring else algorithms.backward(inward)
        )
    if method == "ring" and len(plan) > 1 and (passes := length // (_PASS_LENGTH * topology.size)):
        plan = algorithms.in_lanes(plan, passes)
    return algorithms.announce(plan, topology, symmetric=method not in ("tree", "hierarchical"))
