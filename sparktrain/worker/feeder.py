"""A worker's rows of a step, cut into the micro-batches of its replicas and collated."""

from __future__ import annotations

import itertools
import logging
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import even_bounds, even_spans
from sparktrain._util.logging import swallowed
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Batch, Labels, by_name, from_names
from sparktrain.data.shards.rows import RowFormat, Rows
from sparktrain.data.shards.shard import Shard
from sparktrain.fit.spec import TrainingSpec

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

logger = logging.getLogger(__name__)

# For each replica, its micro-batches. One that has no rows has none.
StepBatches: TypeAlias = list[list[Batch]]

_TRAINING_STREAM, _VALIDATION_STREAM = 4, 5
_SCORING_ROWS = 512
_ORPHAN_SECONDS = 0.1


class StepRows(NamedTuple):
    """A worker's rows of a step, and the place of their first in the step's whole batch."""

    rows: Rows
    step: int
    first_place: int


class Feeder:
    """With a core to spare, a helper process collates the next step while this one computes.

    A thread would not do: it would share the interpreter's lock, and the global generators that
    are seeded for each batch. Make the feeder before the `Cache`, so that the helper, which is a
    fork, keeps no copy of that.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        collator: Collator,
        row_format: RowFormat,
        *,
        replicas: int = 1,
        cpus: int = 1,
    ) -> None:
        self.collator = collator
        self._spec, self._format, self._replicas = spec, row_format, replicas
        self._helper: _HelperProcess | None = None
        self._asked_for: tuple[int, int] | None = None
        if collator.function and cpus > replicas:
            self._helper = _HelperProcess(self._answer)

    @property
    def works_ahead(self) -> bool:
        return self._helper is not None

    def batches(self, given: StepRows, following: StepRows | None = None) -> StepBatches:
        """Collate the `given` rows. `following` is what the next call will probably be given."""
        batches = self._from_helper(given) or self._make(given)
        if self._helper and following:
            self._asked_for = following.step, following.first_place
            place = np.array(self._asked_for, "<i8").tobytes()
            self._helper.ask(b"".join([place, *following.rows.to_bytes()]))
        return batches

    def validation_batches(self, shard: Shard, replica: int, replicas: int) -> Iterator[Batch]:
        size = self.collator.rows_at_once or self._spec.micro_batch_size or _SCORING_ROWS
        for block, rows in enumerate(shard):
            for start, stop in even_spans(0, len(rows), size)[replica::replicas]:
                stream = self._spec.seed, _VALIDATION_STREAM, block, start
                yield self.collator.labelled(rows.take(np.arange(start, stop)).batch(), stream)

    def labels(self, shards: Iterable[Shard], on_progress: Callable[[], None]) -> Iterator[Labels]:
        """Yield all labels as numbers. This needs a fit without `collate`, which may make them."""
        for shard in shards:
            for rows in shard:
                yield self.collator.numbered(rows.labels())
                on_progress()

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper = None

    def _make(self, given: StepRows) -> StepBatches:
        batches: StepBatches = []
        whole = given.rows.batch()
        for own in micro_batches(len(given.rows), self._replicas, self._spec.micro_batch_size):
            batches.append([])
            for start, stop in own:
                part = whole if stop - start == len(given.rows) else whole.rows(slice(start, stop))
                stream = self._spec.seed, _TRAINING_STREAM, given.step, given.first_place + start
                batches[-1].append(self.collator.labelled(part, stream, training=True))
        return batches

    def _from_helper(self, given: StepRows) -> StepBatches | None:
        asked_for, self._asked_for = self._asked_for, None
        if not (self._helper and asked_for):
            return None
        if (answer := self._helper.answer()) is None:
            # If collate raised there, it will raise again here, with its traceback.
            logger.warning("The helper process failed, so the worker now collates by itself.")
            self.close()
            return None
        if asked_for != (given.step, given.first_place):
            return None
        return [[_plain_batch(batch) for batch in own] for own in trees.from_bytes(answer)]

    def _answer(self, request: bytes) -> bytes:
        step, first_place = np.frombuffer(request, "<i8", 2).tolist()
        rows = Rows.from_bytes(self._format, memoryview(request)[16:])
        return trees.to_bytes(self._make(StepRows(rows, step, first_place)))


def micro_batches(rows: int, replicas: int, most_rows: int | None) -> list[list[tuple[int, int]]]:
    """For each replica, the span of rows of each of its micro-batches."""
    busy = min(replicas, max(rows // 2, 1))  # batch statistics need two rows
    edges = [*even_bounds(rows, busy), *[rows] * (replicas - busy)]
    return [even_spans(start, stop, most_rows or rows) for start, stop in itertools.pairwise(edges)]


def _plain_batch(sent: Batch) -> Batch:
    inputs, labels = from_names(by_name(sent.inputs)), from_names(by_name(sent.labels))
    return Batch(inputs, labels, sent.weights, sent.collated_rows)


class _HelperProcess:
    """A fork that runs `work` on one request at a time, and never outlives its parent.

    Only bytes pass between the two. The worker's watchdog is the deadline of `answer`.
    """

    def __init__(self, work: Callable[[bytes], bytes]) -> None:
        from multiprocessing import Pipe

        self._pipe, theirs = Pipe()
        parent = os.getpid()
        with warnings.catch_warnings():  # of threads, none of whose locks `work` takes
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if not self.pid:
            self._pipe.close()
            _serve(work, theirs, parent)
        theirs.close()
        self.close = weakref.finalize(self, _end, self.pid, self._pipe, parent)

    def ask(self, request: bytes) -> None:
        with swallowed(logger, "asking the helper process", OSError):  # `answer` will tell
            self._pipe.send_bytes(request)

    def answer(self) -> bytes | None:
        """Wait for the result of `work`. Return None if that raised, or the process died."""
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            return None


def _serve(work: Callable[[bytes], bytes], pipe: Connection, parent: int) -> NoReturn:
    try:
        # It holds copies of the parent's sockets, which peers must see closed if that is killed.
        threading.Thread(target=_exit_if_orphaned, args=(parent,), daemon=True).start()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # the threads of its pool were not forked
        while True:
            pipe.send_bytes(work(pipe.recv_bytes()))
    finally:
        os._exit(0)


def _exit_if_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_SECONDS)
    os._exit(0)


def _end(pid: int, pipe: Connection, parent: int) -> None:
    if os.getpid() != parent:  # a later helper has collected its copy of this object
        return
    pipe.close()
    with swallowed(logger, "ending the helper process", OSError, level=logging.DEBUG):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
