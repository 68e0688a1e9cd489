"""How many workers the ring has, as executors come and go."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ClusterError
from sparktrain.runtime.base import Runtime
from sparktrain.runtime.failures import NoSlotsError
from sparktrain.runtime.jobs import Deadlines, Job
from sparktrain.runtime.memory import Demand, MemoryPlan
from sparktrain.runtime.slots import Standbys, await_executors, obtain_slots, require_slots
from sparktrain.strategies.base import workers_for

logger = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 10.0  # in which a new standby that has a slot will have dialled
_POLL_SECONDS = 0.2
_MOST_DOUBLINGS = 4
_HEADROOM = 1.5  # over its sharded tables, for a worker's rows, snapshots and JVM


class Growth:
    """Each change of size costs a shuffle and a new round, so it must not come too often.

    Slots that come one by one are taken together, after `patience`. After a growth that did not
    last, the next one waits for `patience` too, and twice as long after each further one. The
    caller gives the time, so that tests can set it.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._first_held_at: float | None = None
        self._grew_at = -math.inf
        self._resumes_at = -math.inf
        self._setbacks = 0

    def is_paused(self, now: float) -> bool:
        return now < self._resumes_at

    def is_due(self, now: float, held: int, missing: int) -> bool:
        """Whether to grow now, by the `held` slots of the `missing` ones."""
        if not held:
            self._first_held_at = None
            return False
        if self._first_held_at is None:
            self._first_held_at = now
        return held >= missing or now - self._first_held_at >= self._patience

    def note_growth(self, now: float) -> None:
        self._first_held_at = None
        self._grew_at = now

    def back_off(self, now: float) -> None:
        """Pause after a growth that failed before it began."""
        self.note_growth(now)
        self.note_loss(now)

    def note_loss(self, now: float) -> None:
        """The ring has fewer workers than it had, or than it was to grow to."""
        self._first_held_at = None
        if now - self._grew_at > self._patience * 2**_MOST_DOUBLINGS:
            self._setbacks = 0
            return
        self._resumes_at = now + self._patience * 2 ** min(self._setbacks, _MOST_DOUBLINGS)
        self._setbacks += 1


class Membership:
    """Chooses the size of each attempt, and says when a round should end so that it can change.

    Attributes:
        leaving: The executor whose decommissioning has ended the latest round, if one has.
    """

    _plan: BatchPlan

    def __init__(
        self,
        runtime: Runtime,
        workers: int | None,
        min_workers: int,
        memory: MemoryPlan | None = None,
    ) -> None:
        """`memory` keeps a worker count to those that the machines have room for."""
        self._memory = memory or MemoryPlan(runtime, Demand(0, 0, 0, 0))
        self._runtime, self._asked, self._min_workers = runtime, workers, min_workers
        self._growth = Growth(runtime.settings.slot_timeout)
        self._workers = 0
        self._least = min_workers  # or fewer, where the data is too small for so many
        self._expected = 0  # the slots that we had, or held, a moment ago
        self._grown_from: int | None = None  # until the larger ring has worked
        self._chosen_at = 0.0
        self._looked_at = 0.0  # when we last learned that no more slots are to be had
        self._short_since: float | None = None  # of the attempts in a row that got no slots
        self._is_contended = False
        self._standbys: Standbys | None = None
        self.leaving: str | None = None

    def most_workers(self) -> int:
        self._expected = require_slots(
            self._runtime, "RingAllReduce", self._asked, self._min_workers
        )
        return self._asked or max(self._runtime.offered_slots(), self._expected, self._min_workers)

    def choose(self, plan: BatchPlan, *, linked: bool) -> int:
        """Wait for the slots of the next attempt, and return how many there are."""
        self._plan = plan
        self._await_memory()
        target = self._target(self._expected)
        if self._runtime.platform.allocates_dynamically:
            # Our own standbys bring executors, so a default that followed them would never stop.
            self._asked = target
        self._least = min(max(self._min_workers, self._memory.fewest_workers(target)), target)
        wanted = max(min(self._expected, target), self._least)
        workers = self._obtain(wanted, linked=linked)
        # On fewer machines, so many workers may crowd one that fewer would not.
        workers = max(self._memory.most_workers(workers), min(workers, self._least))
        self._chosen_at = self._looked_at = time.monotonic()
        if workers < wanted and self._workers:
            self._growth.note_loss(self._chosen_at)
        self._grown_from = self._workers if 0 < self._workers < workers else None
        self._workers = self._expected = workers
        self._is_contended = False
        self.leaving = None
        return workers

    @property
    def target(self) -> int:
        """The workers that the fit would like to have."""
        return self._target(self._workers)

    @property
    def lacks_workers(self) -> bool:
        """Whether it might grow."""
        return self._most_in_reach() > self._workers

    @property
    def may_shrink(self) -> bool:
        return self._workers > self._least

    def worked(self) -> None:
        self._grown_from = None
        self._short_since = None

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Go around an attempt. If a ring that has just grown fails, it shrinks again."""
        try:
            yield
        except Exception:
            self.leaving = None  # an executor that has died takes no tasks either
            if self._grown_from:
                self._expected = self._grown_from
                self._growth.note_loss(time.monotonic())
            raise

    def fell_short(self, *, has_waited: bool = True) -> None:
        """The ranks did not all get a slot: other jobs hold some, or executors have gone."""
        runtime, now = self._runtime, time.monotonic()
        self._is_contended = has_waited or self._short_since is not None
        if self._short_since is None:
            self._short_since = self._chosen_at
            return
        # Standbys get slots one by one, which doesn't prove that so many are ever free together.
        self._expected = self._workers // 2
        self._growth.back_off(now)
        queued = Deadlines(runtime.settings, logger.info, "the ring", now, slots=self._workers)
        queued.check_queued(now - self._short_since)

    def recalls(self, job: Job[Any], copies: int) -> bool:
        """Whether the round that `job` runs should end at the next step."""
        self.leaving = None if self._runtime.platform.is_local else job.find_leaving_executor()
        return self.leaving is not None or self._holds_more(copies)

    def is_changing(self) -> bool:
        """After a round: whether the next one is to have other workers."""
        now, most = time.monotonic(), self._most_in_reach()
        # Standbys are of no use in a round that is brief, or that has no link.
        is_due = now - self._looked_at >= self._runtime.settings.slot_timeout
        if self._expected <= self._workers < most and is_due and not self._growth.is_paused(now):
            self._grow_to(most)
            self._is_contended = True
        return self.leaving is not None or self._expected > self._workers

    def dismiss_standbys(self) -> None:
        standbys, self._standbys = self._standbys, None
        if standbys:
            standbys.close()

    def _target(self, slots: int) -> int:
        if self._asked:
            return self._asked
        slots = max(slots, self._runtime.offered_slots(), self._min_workers)
        usual = workers_for(self._runtime.platform, self._plan, slots)
        return self._memory.most_workers(max(usual, self._memory.fewest_workers(slots, _HEADROOM)))

    def _most_in_reach(self) -> int:
        most = self.target
        if most <= self._workers or self._runtime.platform.allocates_dynamically:
            return most
        slots = self._runtime.most_slots()
        most = most if slots is None else min(most, slots or self._workers)
        return self._memory.most_workers(most)

    def _await_memory(self) -> None:
        """The executors that are left may have slots enough, but too little memory."""
        deadline = time.monotonic() + self._runtime.settings.slot_timeout
        # A default target follows the executors, so it is asked for anew.
        while self._workers and not self._memory.holds_tables(self._target(self._expected)):
            if time.monotonic() > deadline:
                raise NoSlotsError(
                    "The executors that are left have too little memory for the sharded tables, "
                    "and no others came in time. Raise spark.sparktrain.slotTimeout."
                )
            time.sleep(_POLL_SECONDS)

    def _obtain(self, wanted: int, *, linked: bool) -> int:
        runtime, slots = self._runtime, self._runtime.slots()
        # Then only standbys can tell what there is to be had.
        is_open_ended = slots is None or runtime.platform.allocates_dynamically
        if not runtime.platform.is_spark or ((slots or 0) >= wanted and not self._is_contended):
            return wanted
        # A lost executor may well come back at once, and then the fit keeps its very bits.
        has_waited = self.leaving or (self._is_contended and is_open_ended)
        patience = 0.0 if has_waited else runtime.settings.slot_timeout
        if slots is None or is_open_ended:
            return obtain_slots(runtime, wanted, self._least, patience) if linked else wanted
        if slots >= wanted:
            return obtain_slots(runtime, wanted, self._least, 0.0) if linked else wanted
        awaited = wanted if patience else self._least
        await_executors(runtime, awaited, runtime.settings.slot_timeout)
        if (slots := runtime.slots()) is None:  # too few are left to be counted
            return self._obtain(wanted, linked=linked)
        if self._min_workers <= slots < self._least:
            raise NoSlotsError(
                f"Only {slots} task slots came back in time, and the sharded tables need the "
                f"memory of {self._least} workers. Raise spark.sparktrain.slotTimeout."
            )
        if slots < self._least:
            raise NoSlotsError(
                f"Only {slots} task slots came back in time, and min_workers is "
                f"{self._min_workers}. Lower it, or raise spark.sparktrain.slotTimeout."
            )
        return min(wanted, slots)

    def _holds_more(self, copies: int) -> bool:
        """Speculated `copies` of ranks get slots before the standbys do, and so count as held."""
        runtime, now = self._runtime, time.monotonic()
        missing = self._most_in_reach() - self._workers
        if missing <= 0 or self._growth.is_paused(now):
            self.dismiss_standbys()
            return False
        if self._standbys is None or self._standbys.count < missing:
            self.dismiss_standbys()
        try:
            self._standbys = self._standbys or Standbys(runtime, missing, beside=self._workers)
            held = min(self._standbys.held() + copies, missing)
        except ClusterError as error:  # which is no reason to stop a ring that works
            logger.info("The standbys failed: %s", error)
            self._growth.back_off(now)
            return False
        if self._standbys.steady_seconds() >= _ARRIVAL_SECONDS:
            self._looked_at = now
        elif not held:  # those that replace earlier ones must not start the wait for the rest again
            return False
        if not self._growth.is_due(now, held, missing):
            return False
        self._grow_to(self._workers + held)
        return True

    def _grow_to(self, workers: int) -> None:
        self._expected = workers
        self._growth.note_growth(time.monotonic())
