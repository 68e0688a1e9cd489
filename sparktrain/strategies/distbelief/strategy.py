"""`DistBelief`: training in ordinary jobs, through broadcasts and an accumulator."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from sparktrain._util.checks import instance, optional_whole, whole
from sparktrain.collective.bfloat16 import check_compression
from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ConfigurationError
from sparktrain.optim.checking import check_optimizer
from sparktrain.optim.optimizer import Optimizer
from sparktrain.runtime.slots import first_slots
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.training import Snapshot
from sparktrain.strategies.base import FitContext, OnUpdate, Staffing, Strategy, workers_for
from sparktrain.strategies.distbelief.block_store import BlockStore
from sparktrain.strategies.distbelief.compression import WIRE_BITS
from sparktrain.strategies.distbelief.loop import Downpour, DownpourOptions
from sparktrain.strategies.distbelief.scheduler import SparkRoundScheduler
from sparktrain.strategies.distbelief.task import RoundTask
from sparktrain.strategies.stragglers import DropStragglers


@dataclass(frozen=True, kw_only=True)
class DistBelief(Strategy):
    """Each round, the driver broadcasts the weights and sums what the workers learned.

    Its workers need not run together, or reach each other (Dean et al. 2012).

    Args:
        workers: By default the task slots, or fewer for little data. It may exceed the slots.
        local_steps: The steps that each worker takes by itself in a round. With 1, gradients are
            summed and the fit equals the ring's.
        outer_optimizer: Applies the workers' mean change, as if it were minus a gradient. By
            default the change is added as it is.
        staleness: How many further rounds may be in flight, on older weights.
        warm_start_steps: The first steps, which one worker takes alone on whole batches.
        replicas: Copies of the network in a worker, each on its own thread.
        compression: "bfloat16" halves the traffic.
        stragglers: A `DropStragglers`.
    """

    workers: int | None = None
    local_steps: int = 64
    outer_optimizer: Optimizer | None = None
    staleness: int = 0
    warm_start_steps: int = 0
    replicas: int = 1
    compression: str | None = None
    stragglers: DropStragglers | None = None

    def __post_init__(self) -> None:
        optional_whole("workers", self.workers)
        whole("local_steps", self.local_steps)
        whole("staleness", self.staleness, 0)
        whole("warm_start_steps", self.warm_start_steps, 0)
        whole("replicas", self.replicas)
        check_compression(self.compression)
        if self.stragglers is not None:
            instance("stragglers", self.stragglers, DropStragglers, "st.DropStragglers()")
        if self.outer_optimizer is not None:
            instance("outer_optimizer", self.outer_optimizer, Optimizer, "optim.SGD(0.7, 0.9)")
            if self.outer_optimizer.is_foreign:
                raise ConfigurationError(
                    "outer_optimizer must be one of sparktrain.optim, such as optim.SGD(0.7, 0.9)."
                )
            check_optimizer(self.outer_optimizer)
            if self.local_steps == 1:
                raise ConfigurationError(
                    "With local_steps=1 the trainer's own optimizer steps on the driver. Leave out "
                    "outer_optimizer, or raise local_steps."
                )

    def driver(self, context: FitContext) -> DistBeliefDriver:
        if self.outer_optimizer and self.outer_optimizer.schedule:
            schedule = self.outer_optimizer.schedule
            for key in sorted(set(schedule.monitors()) - context.scores):
                raise ConfigurationError(
                    f"outer_optimizer's {schedule!r} watches {key!r}, but this fit measures only "
                    f"{sorted(context.scores)}. Pass validation=, add the metric, or set monitor=."
                )
        return DistBeliefDriver(self, context)


class DistBeliefDriver:
    """A `StrategyDriver`. It cuts the staged rows into blocks, and runs `Downpour` on them."""

    def __init__(self, options: DistBelief, context: FitContext) -> None:
        if not isinstance(context.runtime, SparkRuntime):
            raise ConfigurationError(
                "DistBelief needs Spark's broadcasts and accumulators, and these rows are not in "
                "Spark. Use RingAllReduce, or pass spark.createDataFrame(rows)."
            )
        self._options, self._context, self._runtime = options, context, context.runtime
        self._most_workers = 1

    def most_workers(self) -> int:
        runtime, wanted = self._runtime, self._options.workers
        if not runtime.platform.has_broadcasts:
            raise ConfigurationError(
                "DistBelief needs broadcasts and accumulators, which Spark Connect lacks. Use "
                "RingAllReduce, or a classic session."
            )
        self._check_size(wanted or 1)
        self._most_workers = wanted or runtime.offered_slots()
        if not (wanted or runtime.platform.allocates_dynamically):
            self._most_workers = first_slots(runtime, self._most_workers) or 1
        return self._most_workers

    def next_workers(self, plan: BatchPlan) -> Staffing:
        """They never change, since their tasks take turns on whatever slots there are."""
        workers = self._options.workers or workers_for(
            self._runtime.platform, plan, self._most_workers
        )
        return Staffing(workers, workers)

    def train(
        self, data: ShardedRows, collator: Collator, start: Snapshot, on_update: OnUpdate
    ) -> None:
        context, settings = self._context, self._runtime.settings
        if context.schedule.finished(start.progress):
            return
        self._check_size(data.layout.workers)
        with contextlib.ExitStack() as stack:
            store = BlockStore(self._runtime, context.spec, data, collator, stack)
            task = RoundTask(
                spec=context.spec,
                replicas=self._options.replicas,
                layout=data.layout,
                collator=collator,
                labels_checked=store.labels_checked,
                memory=settings.memory,
                timeout=settings.links.timeout,
                uses_kernels=self._runtime.uses_kernels,
                most_update_bytes=self._runtime.result_limit()[0] / data.layout.workers,
            )
            scheduler = SparkRoundScheduler(self._runtime, store, task)
            stack.callback(scheduler.release_caches)
            stack.callback(scheduler.close)
            options = DownpourOptions(*(getattr(self._options, x) for x in DownpourOptions._fields))
            loop = Downpour(options, context.schedule, task, start, scheduler)
            for snapshot in loop.snapshots():
                on_update(snapshot)

    def _check_size(self, workers: int) -> None:
        """Of the dense parameters. A task checks the rows that it touched of sparse ones."""
        options, spec = self._options, self._context.spec
        size, limit = spec.state_size(), self._runtime.result_limit()[0]
        steps_locally = options.local_steps > 1 or options.warm_start_steps
        nbytes = size.dense + size.dense_optimizer if steps_locally else size.dense
        compressed = nbytes * WIRE_BITS // (8 * spec.dtype.itemsize)
        nbytes = compressed if options.compression else nbytes

        ways_out = {
            f"workers={limit // max(nbytes, 1)}": nbytes <= limit,
            'compression="bfloat16"': compressed * workers <= limit,
            "RingAllReduce, whose updates don't pass through Spark": True,
        }
        self._runtime.check_result_size(
            nbytes * workers,
            f"With {workers} workers, each DistBelief round would return",
            "use " + " or ".join(way for way, fits in ways_out.items() if fits),
        )
