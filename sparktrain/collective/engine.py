"""Collective operations on flat arrays: choosing a plan, and running calls in order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from sparktrain._util.arrays import Array, even_bounds
from sparktrain.collective import algorithms, bfloat16
from sparktrain.collective.algorithms import Plan, Topology
from sparktrain.collective.options import COMBINE, DEFAULT_OPTIONS, AllReduceOptions, Reduction
from sparktrain.collective.transport.compiled_plan import CompiledPlan
from sparktrain.collective.transport.headers import SEQUENCE_BYTES, Call
from sparktrain.collective.transport.links import Payload
from sparktrain.collective.transport.mesh import Mesh
from sparktrain.errors import CollectiveError

T = TypeVar("T")
# Bound to its array, with all planning done. A training step runs the same ones again and again.
Operation: TypeAlias = Callable[[], object]

# Up to this many bytes over all ranks, each rank fetches every array and sums them by itself,
# which takes half the exchanges.
_DIRECT_BYTES = 128 * 1024
KEPT_DIRECT = 32  # of these, prepared, for a caller that repeats them
_PASS_LENGTH = 512 * 1024  # the elements of each slice in one pass of a large ring


class OpConfig(NamedTuple):
    """Everything about an operation but its name and its array."""

    reduction: Reduction = Reduction.SUM
    options: AllReduceOptions = DEFAULT_OPTIONS
    algorithm: str = "auto"
    compressed: bool = False
    by_placement: bool = True  # whether "auto" may depend on which ranks share a host
    layout: int = 0
    # False is a promise that the array stays as it is until a later operation has finished, so
    # that this one need not wait to hear that peers are done reading it.
    settles: bool = True


PLAIN = OpConfig()


class Engine:
    """Plans a rank's collective operations, numbers them, and runs them over its links."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.rank, self.size = mesh.topology.rank, mesh.topology.size
        self._sequence = 0
        self._plan = functools.lru_cache(maxsize=1024)(functools.partial(_plan, mesh.topology))
        self._kept_direct = functools.lru_cache(maxsize=KEPT_DIRECT)(self._direct)
        self._background: ThreadPoolExecutor | None = None
        self._background_thread: int | None = None
        self._last_queued: Future[object] | None = None

    def own_slice(self, length: int) -> slice:
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def all_reduce(self, flat: Array, config: OpConfig = PLAIN) -> None:
        if small := self.small_all_reducer(flat, config):
            small(flat)
        else:
            self.all_reducer(flat, config)()

    def small_all_reducer(self, flat: Array, config: OpConfig) -> Callable[[Array], object] | None:
        """For any flat array of this kind, if it is small enough to be copied."""
        if config.options.wait_for or not self._is_direct(flat, config):
            return None
        return self._kept_direct("all_reduce", flat.dtype, len(flat), config)

    def reduce_scatter(self, flat: Array, config: OpConfig = PLAIN) -> None:
        self.scatterer(flat, config)()

    def all_gather(
        self, flat: Array, config: OpConfig = PLAIN, bounds: tuple[int, ...] = ()
    ) -> None:
        self.gatherer(flat, config, bounds)()

    def reduce(self, flat: Array, root: int, config: OpConfig = PLAIN) -> None:
        self._prepare("reduce", "tree", flat, config, root=root)()

    def broadcast(self, flat: Array, root: int, config: OpConfig = PLAIN) -> None:
        self._prepare("broadcast", "tree", flat, config, root=root)()

    def barrier(self, config: OpConfig = PLAIN) -> None:
        nothing = np.empty(0, np.int64)
        prepare = self._direct if config.options.wait_for else self._kept_direct
        prepare("barrier", nothing.dtype, 0, config)(nothing)

    def all_reducer(self, flat: Array, config: OpConfig) -> Operation:
        if config.compressed:
            return _in_turn(self.scatterer(flat, config), self.gatherer(flat, config))
        if self._is_direct(flat, config):
            return functools.partial(
                self._direct("all_reduce", flat.dtype, len(flat), config), flat
            )
        return self._prepare("all_reduce", self._method(flat, config), flat, config)

    def scatterer(self, flat: Array, config: OpConfig) -> Operation:
        """Afterward this rank's slice holds the result, and the rest of `flat` is spent."""
        return self._prepare("reduce_scatter", self._method(flat, config), flat, config)

    def gatherer(self, flat: Array, config: OpConfig, bounds: tuple[int, ...] = ()) -> Operation:
        """Fills `flat` with each rank's slice of it."""
        if config.compressed and self.size == 1:
            return functools.partial(bfloat16.round_in_place, flat)
        return self._prepare("all_gather", self._method(flat, config), flat, config, bounds=bounds)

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
        self._kept_direct.cache_clear()  # they hold shared memory

    def _named(self, config: OpConfig) -> str:
        hint = config.options.communication_hint
        return hint if hint in algorithms.ALGORITHMS else config.algorithm

    def _method(self, flat: Array, config: OpConfig) -> str:
        if (named := self._named(config)) != "auto":
            return named
        return algorithms.choose(flat.nbytes, self.mesh.topology, by_placement=config.by_placement)

    def _is_direct(self, flat: Array, config: OpConfig) -> bool:
        is_small = flat.nbytes * self.size <= _DIRECT_BYTES
        return is_small and not config.compressed and self._named(config) == "auto"

    def _direct(
        self, operation: str, dtype: np.dtype, length: int, config: OpConfig
    ) -> Callable[[Array], object]:
        """For any flat array of this kind."""
        if self.size == 1:
            return lambda flat: self._take_turn(config)
        table = np.empty((self.size, length), dtype)
        gather = self._prepare(operation, "direct", table.reshape(-1), config, length=length)
        own = table[self.rank]
        first, second, *others = table
        combine = COMBINE[config.reduction]
        waits = config.options.wait_for

        def run(flat: Array) -> None:
            if self._last_queued or waits:
                self._take_turn(config)
            own[...] = flat
            gather()
            combine(first, second, out=flat)
            for other in others:
                combine(flat, other, out=flat)

        return run

    def _take_turn(self, config: OpConfig) -> bool:
        """Wait for whatever must come first. True on the caller's thread, false in background."""
        for handle in config.options.wait_for:
            handle.wait()
        if self._background and threading.get_ident() == self._background_thread:
            return False
        if self._last_queued:
            queued, self._last_queued = self._last_queued, None
            queued.result()
        return True

    def _prepare(
        self,
        operation: str,
        method: str,
        flat: Array,
        config: OpConfig,
        *,
        root: int = 0,
        bounds: tuple[int, ...] = (),
        length: int | None = None,
    ) -> Operation:
        if self.size == 1:
            return functools.partial(self._take_turn, config)
        kind = flat.dtype.kind.encode(), flat.itemsize, len(flat) if length is None else length
        call = Call(
            0, operation, method, config.reduction, config.compressed, *kind, root, config.layout
        )
        unnumbered = call.encode()[SEQUENCE_BYTES:]
        payload = Payload(flat, config.compressed, config.settles, *self.mesh.locate(flat))
        plan = self._plan(operation, method, len(flat), root, bounds)
        combine = COMBINE[config.reduction]
        timeout = config.options.timeout_seconds

        way: Plan | CompiledPlan = plan

        def run() -> None:
            nonlocal way
            foreground = self._take_turn(config)
            if payload.call and way is plan and self.mesh.links:  # its second run
                way = CompiledPlan(plan, payload, self.mesh.links)
            self._sequence += 1
            payload.call = self._sequence.to_bytes(SEQUENCE_BYTES, "little") + unnumbered
            self.mesh.run(way, payload, combine, timeout, spin=foreground)

        return run


def _in_turn(*operations: Operation) -> Operation:
    def run() -> None:
        for operation in operations:
            operation()

    return run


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
    return algorithms.announced(plan, topology, symmetric=method not in ("tree", "hierarchical"))
