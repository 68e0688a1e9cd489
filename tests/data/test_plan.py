"""The batch plan alone. A row is its ordinal."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as some

from sparktrain.data.columns import Batch
from sparktrain.data.shards.plan import (
    LEAST_BAND_BYTES,
    WINDOW_BANDS,
    BatchPlan,
    EpochOrder,
    ValidationShare,
)
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import BatchReader, Shard
from sparktrain.data.shards.sorting import grouped


def plan_of(rows, batch_size, turns=3, seed=0, drop_last=False):
    """With rows so large that a band has `turns` of each stratum."""
    row_bytes = LEAST_BAND_BYTES // (turns * min(batch_size, rows))
    return BatchPlan(rows, row_bytes, batch_size, seed, drop_last)


def reader_of(share):
    ordinals = np.arange(share.ordinals.start, share.ordinals.stop)
    rows = Rows.from_fields(Batch(ordinals, ordinals).fields(), ordinals, {})
    shard = Shard(rows.format)
    for block, positions in grouped(share.block_of(ordinals)):
        shard.add(block, rows.view(positions))
    assert [shard.block_rows[x] for x in range(share.blocks)] == list(
        map(share.block_rows, range(share.blocks))
    )
    return BatchReader(share, shard)


def epoch(plan, workers=1, number=0):
    """For each step, the rows of each worker."""
    readers = list(map(reader_of, plan.shares(workers)))
    return [[x.rows(number, step).labels().tolist() for x in readers] for step in range(plan.steps)]


def whole(steps):
    return [[row for own in step for row in own] for step in steps]


@some.composite
def plans(draw):
    batch_size = draw(some.integers(1, 12) | some.integers(1, 5000))
    rows = draw(some.integers(1, 9 * batch_size))
    drop_last = draw(some.booleans()) and rows >= batch_size
    return plan_of(
        rows, batch_size, draw(some.integers(1, 3)), draw(some.integers(0, 9)), drop_last
    )


@pytest.mark.slow
@pytest.mark.oldest
@settings(max_examples=60)
@given(plans(), some.integers(1, 9) | some.integers(1, 1024))
@example(plan_of(20_003, 4096, 1), 1024)
@example(plan_of(2 * 2048 + 2047, 2048), 1024)
@example(plan_of(3000, 1024, drop_last=True), 1024)
@example(plan_of(259, 256), 4)
@example(plan_of(257, 256), 4)
@example(plan_of(3, 256), 4)
def test_any_workers_share_the_same_batches_evenly(plan, workers):
    steps, shares = epoch(plan, workers), plan.shares(workers)
    assert whole(steps) == whole(epoch(plan))

    used = [row for step in whole(steps) for row in step]
    full, rest = divmod(plan.rows, plan.batch_size)
    rest *= not plan.drop_last
    assert list(map(len, whole(steps))) == [plan.batch_size] * full + [rest] * bool(rest)
    assert len(set(used)) == len(used)
    assert set(used) <= set(range(plan.rows))

    busy = plan.busy_workers(workers)
    for number, step in enumerate(steps):
        sizes = np.array(list(map(len, step)))
        assert np.ptp(sizes[:busy]) <= (1 if number < plan.full_steps else 5)
        assert plan.drop_last or sizes.sum() == 1 or 1 not in sizes
        places = [place for share in shares for place in share.places(number)]
        assert places == list(range(sizes.sum()))
        assert [len(share.places(number)) for share in shares] == sizes.tolist()
    assert all(len(share.held) <= len(share.strata) + 2 for share in shares)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [2, 2, 0, 0]), (True, [1, 1, 1, 1])])
def test_only_drop_last_gives_workers_single_rows(drop_last, sizes):
    assert list(map(len, epoch(plan_of(8, 4, drop_last=drop_last), 4)[0])) == sizes


def test_drop_last_leaves_out_other_rows_each_epoch():
    plan = plan_of(105, 10, drop_last=True)
    used = [{row for step in whole(epoch(plan, 2, x)) for row in step} for x in range(4)]
    assert [len(rows) for rows in used] == [100] * 4
    assert len(set.union(*used)) == 105


def test_a_batch_depends_on_seed_epoch_and_step_alone():
    plan = plan_of(500, 20)
    in_turn, jumping = whole(epoch(plan, number=3)), reader_of(plan.shares(1)[0])
    for step in (17, 2, 24, 2):
        assert jumping.rows(3, step).labels().tolist() == in_turn[step]
        jumping.rows(4, step)
    assert set(in_turn[0]) != set(whole(epoch(plan, number=4))[0])
    assert set(in_turn[0]) != set(whole(epoch(plan_of(500, 20, seed=1), number=3))[0])


def test_a_row_meets_rows_of_other_strata_alike():
    plan, met = plan_of(80, 2, turns=4), np.zeros(80)
    reader = reader_of(plan.shares(1)[0])
    for number in range(400):
        batches = (reader.rows(number, step).labels() for step in range(plan.steps))
        met[next(second for first, second in batches if first == 0)] += 1
    assert met[40:].all()
    assert met.max() < 50


def test_batches_never_change_since_checkpoints_depend_on_them():
    assert whole(epoch(plan_of(14, 3, turns=1, seed=5), number=2)) == [
        [3, 5, 12],
        [2, 6, 13],
        [1, 8, 10],
        [4, 7, 11],
        [0, 9],
    ]


def test_a_step_draws_from_few_blocks_and_names_them():
    plan = plan_of(507, 20, turns=2)
    (share,), order = plan.shares(1), EpochOrder(plan, 0)
    for step, rows in enumerate(whole(epoch(plan))):
        named = order.blocks_of_steps(range(step, step + 1))
        assert len(named) <= WINDOW_BANDS + 1 < plan.bands
        assert set(share.block_of(np.array(rows))) <= set(named)


@pytest.mark.parametrize("rows", [10**6, 10**9, 10**11])
def test_a_window_stays_small_however_many_rows_there_are(rows):
    plan = BatchPlan(rows, 3140, 256, 0)
    assert plan.window_bands * plan.turns(0) * 256 * 3140 <= 128 * 2**20


def test_validation_rows_are_shared_evenly_in_bounded_blocks():
    shares = ValidationShare.shares(100, LEAST_BAND_BYTES // 8, 3)
    sizes = [list(map(share.block_rows, range(share.blocks))) for share in shares]
    assert sizes == [[8, 8, 8, 8, 1], [8, 8, 8, 8, 1], [8, 8, 8, 8, 2]]
