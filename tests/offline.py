"""What a local fit can't do: many ranks in one process, any first snapshot, and DistBelief.

The ring's ranks are threads with sockets, so a test can look into each, and they start at once.
DistBelief's tasks run in turn, and all that passes between them and the driver is pickled.
"""

import collections
import contextlib
import copy
import math
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from sparktrain import DistBelief, Trainer
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Columns, Encoding, RawEncoding, by_name
from sparktrain.data.facts import column_facts
from sparktrain.data.in_memory import arrow_columns
from sparktrain.data.shards.blobs import encode_blocks
from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import BatchReader
from sparktrain.data.shards.spill import Space
from sparktrain.data.shards.splitting import Splitter, bucket_count
from sparktrain.fit.schedule import FitSchedule
from sparktrain.kernels import library
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.snapshots import SnapshotAssembler, snapshot_message
from sparktrain.runtime.local.frame import LocalFrame
from sparktrain.runtime.task import Task, warn_once
from sparktrain.strategies.build import build_cache
from sparktrain.strategies.distbelief.compression import MirroredState
from sparktrain.strategies.distbelief.strategy import Downpour
from sparktrain.strategies.distbelief.task import RoundRequest, RoundTask
from sparktrain.strategies.distbelief.updates import RoundUpdates
from sparktrain.strategies.ring.round import RingRound, RingRoundSpec
from sparktrain.strategies.ring.snapshots import SentSnapshots
from sparktrain.triggers import MaxEpochs
from sparktrain.worker.feeder import Feeder
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions
from sparktrain.worker.timing import Stopwatch
from tests.ranks import on_ranks


def staged(table, columns, spec):
    """A mapping of column names to arrays, as its statistics and its pieces."""
    plain = {name: x for name, x in table.items() if not isinstance(x, pa.Array)}
    splitter = Splitter(columns, spec.seed, spec.dtype, bucket_count(1))
    pieces = list(splitter.pieces([table | arrow_columns(plain, list(plain))]))
    return splitter.stats, pieces


def shared_out(parts, workers, batch_size, seed=0, *, drop_last=False, space=Space(2**30)):  # noqa: B008
    """The `DataLayout` of some results of `staged`, and each rank's shards."""
    stats = [one for one, _ in parts]
    plan = BatchPlan(stats[0].rows, stats[0].row_bytes, batch_size, seed, drop_last)
    layout, arriving = DataLayout(stats, plan, workers), [[] for _ in range(workers)]
    readers = layout.readers()
    for part, (one, pieces) in enumerate(parts):
        for bucket, rows in pieces:
            slot = part * len(one.buckets) + bucket
            for rank in readers[slot]:
                arriving[rank].append(Piece(slot, b"".join(rows.to_bytes())))
    return layout, [layout.load(rank, x, space, lambda: None) for rank, x in enumerate(arriving)]


def readers_of(layout, shards):
    return [BatchReader(x, own[0]) for x, own in zip(layout.training_shares, shards, strict=True)]


def arrays(snapshot):
    """All of a snapshot's arrays, by their keys in a checkpoint."""
    found = {str(key): array for key, array in snapshot.state.loaded().items()}
    rounds = snapshot.state.outer_rounds
    return found | ({"outer/rounds": np.array(rounds)} if rounds else {})


def datasets(spec, tables, features, weight, workers, schedule, label="label", collate=None):
    """The layout, each rank's shards, and the collator."""
    if not isinstance(features, Encoding):
        features = RawEncoding(features) if collate else Encoding(features)
    made = [name for name in by_name(label).values() if name not in tables[0]]
    columns = Columns(features, label, weight, made)
    parts = [staged(one, columns, spec) for one in tables if one]
    columns = replace(columns, facts=column_facts([stats for stats, _ in parts], columns))
    layout, shards = shared_out(
        parts, workers, schedule.batch_size, spec.seed, drop_last=schedule.drop_last
    )
    return layout, shards, Collator(columns, spec.dtype, collate)


class RecordingDriver:
    def __init__(self, start):
        self.fill, self.messages = start.state.fill, []
        self.entries = len(start.progress.history)

    def tick(self):
        pass

    def is_recalled(self):
        return False

    def show(self, progress):
        pass

    def deliver(self, progress, slices, times):
        message = snapshot_message(None if times.rank else progress, self.entries, times)
        self.messages.append(b"".join(messages.encode(message, slices)))
        self.entries = len(progress.history)


def fit_offline(spec, table, **options):
    """The last snapshot of one round of the ring. Takes the options of `errors_offline`."""
    errors, snapshot = errors_offline(spec, table, **options)
    if errors := [error for error in errors if error is not None]:
        raise min(errors, key=lambda error: type(error).__name__ == "PeerRaisedError")
    return snapshot


def model_offline(spec, table, **options):
    """The model of an ordinary local fit on a mapping of columns. `options` are those of `fit`."""
    trainer = Trainer(spec.network, loss=spec.loss, optimizer=spec.optimizer)
    trainer.spec = spec
    rows = pa.table(arrow_columns(table, list(table)))
    zone = next((kind.tz for kind in rows.schema.types if getattr(kind, "tz", None)), None)
    return trainer.fit(LocalFrame(rows, zone), verbose=False, **options)


def errors_offline(
    spec,
    table,
    *,
    workers=1,
    cpus=1,
    features="features",
    label="label",
    collate=None,
    weight=None,
    batch_size=256,
    epochs=1,
    schedule=None,
    validation=None,
    start=None,
    comm=None,
    limits=None,
    on_end=None,
    on_snapshot=lambda timed: None,
    **links,
):
    """Each rank's exception or None, and the last snapshot that all ranks delivered, if any.

    `limits` are fields of `RingRoundSpec`. `on_end(cache)` is called on each rank that finishes.
    """
    schedule = schedule or FitSchedule(batch_size=batch_size, until=MaxEpochs(epochs))
    tables, comm = (table, validation), comm or CommConfig()
    layout, shards, collator = datasets(
        spec, tables, features, weight, workers, schedule, label, collate
    )
    row_format = layout.stats[0].row_format
    start = start or spec.first_snapshot()
    drivers = [RecordingDriver(start) for _ in range(workers)]

    def work(group):
        rank, progress = group.rank, start.progress.copy()
        own = RingRoundSpec(schedule=copy.deepcopy(schedule), plan=layout.plan, **limits or {})
        own = replace(own, edited_frozen=start.state.frozen.keys() & start.state.weights.keys())
        own = replace(own, totals_size=0 if start.state.totals is None else len(start.state.totals))
        feeder = Feeder(spec, collator, row_format, replicas=comm.replicas, cpus=cpus)
        cache = build_cache(spec, comm, group, Resources(), collator.columns.label_columns)
        with contextlib.closing(feeder), contextlib.closing(cache):
            driver, stopwatch = drivers[rank], Stopwatch(rank)
            snapshots = SentSnapshots(cache, driver, stopwatch)
            RingRound(
                cache, feeder, own, progress, shards[rank], driver, snapshots, stopwatch
            ).run()
        if on_end:
            on_end(cache)

    errors = on_ranks(workers, work, **links)
    assembler, last = SnapshotAssembler(start, workers, 2**30, None), None
    for parts in zip(*(driver.messages for driver in drivers), strict=False):
        *_, timed = map(assembler.add, parts)
        on_snapshot(timed)
        last = timed.snapshot
    return errors, last


def step_on(group, spec, batch, scale):
    """A rank's `Cache` after the first step, which is on `batch`."""
    cache, start = build_cache(spec, CommConfig(), group, Resources()), spec.first_snapshot()
    cache.untrained.load_frozen(start.state.fill)
    cache.load(start.state.fill)
    local = cache.compute([[batch] if batch.size else []], StepOptions(0, group.rank, scale))
    cache.apply(local, cache.reduce(local), spec.rates(start.progress.position))
    return cache


class InlineScheduler:
    """A scheduler of rounds whose tasks run when the loop waits, last rank first.

    Attributes:
        launched: The spec of every round.
    """

    def __init__(self, *, newest_first=False, loses=lambda spec, rank: False):
        """`loses` says of a task that it never reports."""
        self.newest_first, self.loses, self.launched = newest_first, loses, []
        self.updates, self.queue = RoundUpdates(), []

    def serve(self, task, blobs):
        self.task, self.blobs = task, blobs
        self.workers = [copy.deepcopy(task) for _ in range(task.layout.workers)]

    def launch(self, spec, mirrored, signature):
        self.launched.append(spec)
        blocks = self.task.blocks(spec, signature)
        total = self.updates.open(len(blocks))
        request = RoundRequest(total.number, spec, signature)
        self.queue.append((total, blocks, pickle.dumps((request, mirrored))))
        return total

    def prepare(self, spec):
        pass

    def has_ended(self, total, deadline):
        if total.error:
            raise total.error
        return total.ended < math.inf

    def wait(self):
        total, blocks, sent = self.queue.pop(-1 if self.newest_first else 0)
        for rank in reversed(range(total.workers)):
            request, mirrored = pickle.loads(sent)
            if not self.loses(request.spec, rank):
                blobs = (blob for block in blocks[rank] for blob in self.blobs[block])
                layers = [SimpleNamespace(value=layer.arrays) for layer in mirrored.layers]
                frozen = mirrored.frozen and SimpleNamespace(value=mirrored.frozen.arrays)
                shared = MirroredState(layers, frozen)
                update = self.workers[rank].run(request, shared, Task(rank, blobs, Resources()))
                self.updates.extend([pickle.loads(pickle.dumps(update))])
        self.updates.close(total)

    def take_times(self):
        return []


def dist_belief_snapshots(
    spec,
    table,
    *,
    features="features",
    label="label",
    collate=None,
    weight=None,
    batch_size=256,
    epochs=1,
    schedule=None,
    validation=None,
    start=None,
    scheduler=None,
    **options,
):
    """Yields the snapshot of each round. `options` are those of `DistBelief`."""
    strategy = DistBelief(**{"workers": 1} | options)
    schedule = schedule or FitSchedule(batch_size=batch_size, until=MaxEpochs(epochs))
    tables = table, validation
    layout, shards, collator = datasets(
        spec, tables, features, weight, strategy.workers, schedule, label, collate
    )
    task = RoundTask(
        spec=spec,
        replicas=strategy.replicas,
        layout=layout,
        collator=collator,
        memory=2**30,
        timeout=30,
        uses_kernels=bool(library.active()),
    )
    blobs = collections.defaultdict(list)
    for rank, own in enumerate(shards):
        for block, blob in encode_blocks(rank, own):
            blobs[block].append(blob)
    scheduler = scheduler or InlineScheduler()
    scheduler.serve(task, blobs)
    start = start or spec.first_snapshot()
    loop = Downpour(strategy, schedule, task, replace(start, state=start.state.loaded()), scheduler)
    for timed in loop.snapshots():
        warn_once(timed.warnings, set())
        yield timed.snapshot


def dist_belief_offline(spec, table, **options):
    """The last snapshot of `dist_belief_snapshots`."""
    *_, last = dist_belief_snapshots(spec, table, **options)
    return last
