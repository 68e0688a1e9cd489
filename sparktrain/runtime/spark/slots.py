"""Getting task slots: waiting for executors, and holding slots as they come free.

A *standby* is an ordinary task that does nothing until the driver dismisses it. While it is
pending, it makes dynamic allocation ask for an executor. Once it runs, it proves a slot is ours.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparktrain.errors import ConfigurationError
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link.heartbeats import Heartbeats, Pulse
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import SparkJob
from sparktrain.runtime.spark.waiting import Deadlines

_POLL_SECONDS = 0.1
_SETTLE_SECONDS = 2.0  # slots tend to come together, so a count must stand this long
_WIND_DOWN_SECONDS = 1.0  # tasks that end by themselves leave their Python workers warm
_MOST_BACK_OFF_SECONDS = 5.0
_LEAST_NEGLECT_SECONDS = 5.0


class Standbys:
    """A job of `count` standbys. It starts at once, and holds their slots until it is closed.

    It also lets them go if nobody asks after them for long, as while a callback waits for a job.
    """

    def __init__(self, cluster: Cluster, count: int) -> None:
        self.count = count
        self._held = 0
        self._changed_at = time.monotonic()
        self._asked_at = time.monotonic()
        self._closing = threading.Event()
        with contextlib.ExitStack() as stack:
            task = stack.enter_context(shipping.task(cluster, _stand_by))
            tasks = cluster.spark.range(count, numPartitions=count)
            action = tasks.mapInArrow(task, "answered boolean").collect
            # A task that Spark runs twice holds two links.
            self._heartbeats = Heartbeats(cluster, most_links=2 * count)
            properties = self._heartbeats.properties
            self._job = SparkJob(cluster, f"holding {count} task slots", action, None, properties)
            stack.enter_context(self._job)
            stack.callback(self._job.done, _WIND_DOWN_SECONDS)
            stack.callback(self._heartbeats.close)
            keeper = threading.Thread(
                target=self._dismiss_if_neglected,
                args=[max(cluster.settings.slot_timeout, _LEAST_NEGLECT_SECONDS)],
                name="sparktrain-standbys",
                daemon=True,
            )
            keeper.start()
            stack.callback(keeper.join)
            stack.callback(self._closing.set)
            self._resources = stack.pop_all()

    def held(self) -> int:
        """The slots that they hold. Raises if their job has failed."""
        self._asked_at = time.monotonic()
        if self._job.done() and not all(row.answered for row in self._job.result()):
            raise DriverLinkError("The tasks that were to hold slots have no link to the driver")
        if (held := min(len(self._heartbeats.alive()), self.count)) != self._held:
            self._held = held
            self._changed_at = time.monotonic()
        return held

    def steady_seconds(self) -> float:
        """For how long `held` has been the same."""
        return time.monotonic() - self._changed_at

    def are_queued(self) -> bool:
        activity = self._job.activity()
        return activity.is_queued if activity else not self._held

    def close(self) -> None:
        self._resources.close()

    def _dismiss_if_neglected(self, seconds: float) -> None:
        while not self._closing.wait(1.0):
            if time.monotonic() - self._asked_at > seconds:
                self._heartbeats.close()
                return


def obtain_slots(cluster: Cluster, wanted: int, least: int, patience: float) -> int:
    """How many slots were just ours: all that are `wanted`, or after `patience` at least `least`.

    Jobs that each hold too few would wait for each other for ever. So one that gets no further
    lets its slots go, and comes back after a random while.
    """
    settings, began = cluster.settings, time.monotonic()
    deadlines = Deadlines(settings, cluster.notify, "holding slots", began, slots=least)
    while True:
        with contextlib.closing(Standbys(cluster, wanted)) as standbys:
            while (held := standbys.held()) < wanted:
                waited, steady = time.monotonic() - began, standbys.steady_seconds()
                if held >= least:
                    if waited >= patience and steady >= _SETTLE_SECONDS:
                        return held
                else:
                    deadlines.check_queued(waited)
                    if steady > settings.slot_timeout and _may_block(cluster, standbys, least):
                        break
                time.sleep(_POLL_SECONDS)
            else:
                return held
        most = min(settings.slot_timeout, _MOST_BACK_OFF_SECONDS)
        time.sleep(random.SystemRandom().uniform(0, most))  # users seed the shared generator


def await_executors(cluster: Cluster, wanted: int, seconds: float) -> int | None:
    """The cluster's slots, once there are `wanted` or the time is up."""
    slots, deadline = cluster.slots(), time.monotonic() + seconds
    if slots is None or cluster.is_local or cluster.is_connect:
        return slots
    if slots < wanted and seconds > 0:
        cluster.notify(f"Waiting up to {seconds:.0f} s for {wanted} task slots; there are {slots}.")
    while slots is not None and slots < wanted and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        slots = cluster.slots()
    return slots


def first_slots(cluster: Cluster, wanted: int, least: int = 1) -> int | None:
    """The slots of a cluster without dynamic allocation, once its executors have had their time."""
    patience = cluster.settings.slot_timeout
    began = time.monotonic()
    slots = await_executors(cluster, wanted, patience - cluster.age())
    if slots is not None and slots < least:
        return await_executors(cluster, least, patience - (time.monotonic() - began))
    return slots


def check_ranks_can_run(cluster: Cluster, name: str) -> None:
    if cluster.allocates_dynamically and not cluster.can_link:
        way_out = "use a classic session" if cluster.is_connect else "leave driverLink on"
        raise ConfigurationError(
            f"While spark.dynamicAllocation.enabled is true, the ranks of {name} can meet only at "
            f"the driver. Start Spark with it off, or {way_out}."
        )


def require_slots(cluster: Cluster, name: str, workers: int | None, least: int | None) -> int:
    """The workers that a job of ranks can start with here. `least` is None if it needs them all."""
    check_ranks_can_run(cluster, name)
    wanted = workers or cluster.offered_slots()
    if cluster.allocates_dynamically:
        return max(wanted, least or 1)
    if cluster.is_local or cluster.is_connect or least is None:  # none will come later
        least = workers or 1
    slots = first_slots(cluster, wanted, least)
    if slots is None and workers is None:
        raise ConfigurationError(f"Spark Connect can't count task slots. Give {name} workers=.")
    if slots is not None and slots < least:
        fewer = f"Set workers={slots}" if slots else "Start executors"
        raise ConfigurationError(
            f"{name} needs {least} task slots at once, but this cluster has {slots}. "
            f"{fewer}, or use DistBelief."
        )
    return min(count for count in (workers, slots) if count)


def _may_block(cluster: Cluster, standbys: Standbys, least: int) -> bool:
    """Whether they keep slots from a job that keeps slots from them, or one of them is frozen."""
    return (cluster.slots() or 0) >= least and not standbys.are_queued()


def _stand_by(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    yield pa.record_batch([pa.array([Pulse(insists=True).run()])], ["answered"])
