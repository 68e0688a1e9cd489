"""Getting task slots: waiting for executors, and holding slots as they come free.

A *standby* is an ordinary task that does nothing until the driver dismisses it. While it is
pending, it makes dynamic allocation ask for an executor. Once it runs, it proves a slot is ours.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import secrets
import time
from functools import partial

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.base import Runtime
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.jobs import Deadlines
from sparktrain.runtime.link.driver_client import Address, DriverClient
from sparktrain.runtime.task import Task, TaskRunner

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MOST_SOUGHT_SLOTS = 256
_SETTLE_SECONDS = 2.0  # slots tend to come together, so a count must stand this long
_IMPORT_SECONDS = 30.0
_WIND_DOWN_SECONDS = 1.0  # tasks that end by themselves leave their Python workers warm
_MOST_BACK_OFF_SECONDS = 5.0
_LEAST_NEGLECT_SECONDS = 5.0


class Standbys:
    """A job of standbys. It starts at once, and holds `count` slots until it is closed.

    It also lets them go if nobody asks after them for long, as while a callback waits for a job.

    Args:
        beside: The ranks that run already, which dynamic allocation counts too.
    """

    def __init__(self, runtime: Runtime, count: int, beside: int = 0) -> None:
        self.count = count
        self._timeout = runtime.settings.links.timeout
        self._held = 0
        self._changed_at = time.monotonic()
        patience = max(runtime.settings.slot_timeout, _LEAST_NEGLECT_SECONDS)
        # Spark asks for slots for only a share of the tasks, so the surplus ones just stay pending.
        tasks = math.ceil((count + beside) / runtime.allocation_ratio()) - beside
        credentials = Credentials.create()
        # A task that Spark runs twice holds two links.
        self._server = runtime.serve(credentials, room=2 * tasks, patience=patience)
        try:
            assert self._server.address
            stand_by = partial(_stand_by, self._server.address, credentials, self._timeout)
            self._job = runtime.start(
                runtime.empty_partitions(tasks),
                TaskRunner(stand_by, self._timeout),
                f"holding {count} task slots",
            )
        except BaseException:
            self._server.close()
            raise

    def held(self) -> int:
        """Count the slots that they hold. It raises if their job has failed."""
        for report in self._job.result() if self._job.done() else ():
            if report.failure:
                raise report.failure.to_error()
        if (held := min(self._server.count_heard(self._timeout), self.count)) != self._held:
            self._held = held
            self._changed_at = time.monotonic()
        return held

    def steady_seconds(self) -> float:
        """Return for how long `held` has been the same."""
        return time.monotonic() - self._changed_at

    def have_settled(self) -> bool:
        """Whether no more seem to be coming. One that has a slot may still be importing."""
        if (steady := self.steady_seconds()) < _SETTLE_SECONDS:
            return False
        activity = self._job.activity()
        return not activity or activity.running <= self._held or steady > _IMPORT_SECONDS

    def are_queued(self) -> bool:
        activity = self._job.activity()
        return activity.is_queued if activity else not self._held

    def close(self) -> None:
        with self._job:
            self._server.close()
            self._job.done(_WIND_DOWN_SECONDS)


def obtain_slots(runtime: Runtime, wanted: int, least: int, patience: float) -> int:
    """Hold `wanted` slots for a moment, or after `patience` at least `least`. Return how many.

    Jobs that each hold too few would wait for each other for ever. So one that gets no further
    lets its slots go, and comes back after a random while.
    """
    settings, began = runtime.settings, time.monotonic()
    deadlines = Deadlines(settings, runtime.notify, "holding slots", began, slots=least)
    has_told = not patience
    while True:
        with contextlib.closing(Standbys(runtime, wanted)) as standbys:
            while (held := standbys.held()) < wanted:
                waited, steady = time.monotonic() - began, standbys.steady_seconds()
                if waited > _SETTLE_SECONDS and not has_told:
                    has_told = True
                    _tell_of_wait(runtime, patience, wanted, held)
                if held >= least:
                    if waited >= patience and standbys.have_settled():
                        return held
                else:
                    deadlines.check_queued(waited)
                    if steady > settings.slot_timeout and _may_block(runtime, standbys, least):
                        break
                time.sleep(_POLL_SECONDS)
            else:
                return held
        most = min(settings.slot_timeout, _MOST_BACK_OFF_SECONDS)
        time.sleep(random.SystemRandom().uniform(0, most))  # users seed the shared generator


def await_executors(runtime: Runtime, wanted: int, seconds: float) -> None:
    """Wait until there may be `wanted` slots, or the time is up."""
    slots, deadline = runtime.most_slots(), time.monotonic() + seconds
    if slots is None or not runtime.platform.can_grow:
        return
    if slots < wanted and seconds > 0:
        _tell_of_wait(runtime, seconds, wanted, slots)
    while slots is not None and slots < wanted and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        slots = runtime.most_slots()


def first_slots(runtime: Runtime, wanted: int, least: int = 1) -> int | None:
    """Count the slots of a fixed cluster, once its executors have had their time to start."""
    patience = runtime.settings.slot_timeout
    began = time.monotonic()
    await_executors(runtime, wanted, patience - runtime.age())
    await_executors(runtime, least, patience - (time.monotonic() - began))
    return runtime.slots()


def default_slots(runtime: Runtime) -> int:
    """Return the slots for work that has no worker count. Standbys find what nothing tells."""
    platform, offered = runtime.platform, runtime.offered_slots()
    if platform.has_barrier and platform.can_link and offered == 1 and runtime.slots() is None:
        with swallowed(logger, "counting slots by standbys", DriverLinkError):
            return obtain_slots(runtime, runtime.most_slots() or _MOST_SOUGHT_SLOTS, 1, 0.0)
    return offered


def require_slots(runtime: Runtime, name: str, workers: int | None, least: int | None) -> int:
    """Return the workers that a job of ranks can start with. If `least` is None, it needs all."""
    platform = runtime.platform
    if platform.allocates_dynamically and not platform.can_link and workers != 1:
        raise ConfigurationError(
            f"While spark.dynamicAllocation.enabled is true, the ranks of {name} can meet only at "
            "the driver. Start Spark with it off, or set workers=1, or leave driverLink on, "
            "which under Spark Connect takes Spark 4."
        )
    wanted = workers or default_slots(runtime)
    if not platform.has_barrier:  # its tasks wait for each other
        return max(wanted, least or 1)
    if not platform.can_grow or least is None:  # none will come later
        least = workers or 1
    slots = first_slots(runtime, wanted, least)
    most = runtime.most_slots() if slots is None else slots
    if most is not None and most < least:
        fewer = f"Set workers={most}" if most else "Start executors"
        raise ConfigurationError(
            f"{name} needs {least} task slots at once, but this cluster has {most}. "
            f"{fewer}{', or use DistBelief' if platform.has_broadcasts else ''}."
        )
    if slots is None:
        return max(min(wanted, most or wanted), least)
    return min(count for count in (workers, slots) if count)


def _tell_of_wait(runtime: Runtime, seconds: float, wanted: int, slots: int) -> None:
    runtime.notify(f"Waiting up to {seconds:.0f} s for {wanted} task slots; there are {slots}.")


def _may_block(runtime: Runtime, standbys: Standbys, least: int) -> bool:
    """Whether they keep slots from a job that keeps slots from them, or one of them is frozen."""
    slots = runtime.slots()
    return (slots is None or slots >= least) and not standbys.are_queued()


def _stand_by(address: Address, credentials: Credentials, timeout: float, task: Task) -> None:
    """Hold the slot until the driver hangs up."""
    link = DriverClient(address, credentials, secrets.randbits(32), task.attempt, timeout)
    with contextlib.closing(link):
        link.connect()
        with contextlib.suppress(DriverLinkError):
            link.ask("stand by")
