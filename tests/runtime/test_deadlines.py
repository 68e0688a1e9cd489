"""The rules for waiting, retrying and growing, by a clock that the tests set."""

import pytest

import sparktrain as st
from sparktrain.runtime.failures import Restarts
from sparktrain.runtime.jobs import Activity, Deadlines
from sparktrain.runtime.settings import Settings
from sparktrain.strategies.ring.membership import Growth

DEFAULTS = Settings.read({})
QUEUED, RUNNING = Activity(1, 0), Activity(1, 2, (5,))


def ends_at(activity_at, life_at=lambda now: 0, notices=None, **options):
    """The second at which a job is given up, and why."""
    deadlines = Deadlines(DEFAULTS, ([] if notices is None else notices).append, "x", 0, **options)
    for now in range(1, 20_000):
        deadlines.saw_life(life_at(now))
        try:
            deadlines.check(now, activity_at(now))
        except st.ClusterError as error:
            return now, str(error)
    return None


def test_a_queued_job_says_so_once_and_waits_for_the_queue_timeout():
    notices = []
    second, why = ends_at(lambda now: QUEUED, notices=notices)
    assert (second, notices) == (3601, ["Queued: waiting for a task slot."])
    assert "spark.sparktrain.queueTimeout" in why


def test_time_in_the_queue_is_not_quiet_and_each_turn_starts_the_queues_clock_again():
    assert ends_at(lambda now: QUEUED if now % 3500 else RUNNING) is None
    assert ends_at(lambda now: QUEUED if now < 3500 else RUNNING)[0] == 3500 + 3001


def test_a_long_round_is_no_time_in_the_queue():
    notices = []
    deadlines = Deadlines(DEFAULTS, notices.append, "x", 0)
    deadlines.saw_work(5000)
    deadlines.check(5001, QUEUED)  # as between the end of its last task and that of its stage
    assert notices == []


def test_a_quiet_job_gets_ten_timeouts_and_its_allowance():
    assert ends_at(lambda now: RUNNING) == (
        3002,
        "The job for x showed no sign of life for 3000 s.",
    )
    assert ends_at(lambda now: RUNNING, allowance=500)[0] == 3502


def test_either_sign_of_life_keeps_a_job_going():
    assert ends_at(lambda now: Activity(1, 2, (now // 2900,))) is None
    assert ends_at(lambda now: RUNNING, life_at=lambda now: now // 2900 * 2900) is None


def test_a_job_that_spark_says_nothing_of_may_have_been_queued():
    assert ends_at(lambda now: None)[0] == 3600 + 3001


def test_a_frozen_worker_is_looked_for_after_each_timeout_of_quiet():
    deadlines = Deadlines(DEFAULTS, print, "x", 0)
    deadlines.saw_life(100)
    assert [now for now in range(1000) if deadlines.search_is_due(now)] == [401, 702]


def test_progress_starts_the_count_of_restarts_again():
    restarts, lost = Restarts(DEFAULTS, "The fit"), st.ClusterError("lost")
    for step in (0, 0, 0, 5, 5, 5):
        restarts.allow(lost, step)
    with pytest.raises(st.ClusterError, match="lost\nThe fit gave up after 3 restarts"):
        restarts.allow(lost, 5)
    with pytest.raises(st.DataError):
        Restarts(DEFAULTS, "The fit").allow(st.DataError("bad"))


def test_slots_that_come_one_by_one_are_taken_together():
    growth = Growth(60)
    assert not growth.is_due(0, 0, 3)
    assert not growth.is_due(100, 1, 3)
    assert not growth.is_due(159, 2, 3)
    assert growth.is_due(160, 2, 3)
    assert Growth(60).is_due(0, 3, 3)


def test_an_executor_that_comes_and_goes_does_not_make_the_ring_flap():
    growth, grown = Growth(60), []
    for now in range(0, 3600, 10):
        if grown and grown[-1] == now - 10:
            growth.note_loss(now)
        elif not growth.is_paused(now) and growth.is_due(now, 1, 1):
            growth.note_growth(now)
            grown.append(now)
    assert grown == [0, 70, 200, 450, 940, 1910, 2880]


def test_a_loss_after_a_long_calm_does_not_hold_growth_back():
    growth = Growth(60)
    growth.note_growth(0)
    growth.note_loss(1000)
    assert not growth.is_paused(1000)
