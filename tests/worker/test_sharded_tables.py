"""Ranks that each hold a hand of the tables step as one that holds them whole. No Spark."""

import copy
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from sparktrain import DivergenceError, TorchModule, nn, optim
from sparktrain.collective import BucketByBytes
from sparktrain.data.columns import Batch
from sparktrain.objective.objective import LOSS
from sparktrain.state.training import Section, TrainingState
from sparktrain.strategies.build import build_cache
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions
from sparktrain.worker.tables import dealing
from sparktrain.worker.tables.sharded import ShardedTables
from tests.problems import assert_close, bits, spec_of
from tests.ranks import bytes_sent, run_ranks

IDS = 11


def network(mode="mean"):
    """`item` shares its table with a bag, for which 0 is padding, and its ids with `wide`."""
    item, seen = nn.Embedding(IDS, 3), nn.EmbeddingBag(IDS, 3, mode=mode, padding_idx=0)
    seen.weight = item.weight
    by_item = nn.Branches({"deep": item, "wide": nn.Embedding(IDS, 1, padding_idx=4)})
    few = {"a": nn.Embedding(2, 3), "narrow": nn.Embedding(2, 2), "as it is": nn.Identity()}
    few = nn.Branches(few | {"b": nn.Embedding(2, 3), "c": nn.Embedding(2, 3)})
    tables = nn.Branches({"item": by_item, "seen": seen, "few": few})
    return nn.Sequential(tables, nn.Linear(19, 3))


def batch_of(rng, rows, ids=IDS):
    inputs = {"item": rng.integers(ids, size=rows), "seen": rng.integers(ids, size=(rows, 3))}
    return Batch(inputs | {"few": rng.integers(2, size=rows)}, rng.integers(3, size=rows))


def cache_on(group, spec, *, is_sharded, **comm):
    start, names = spec.first_snapshot().state, list(spec.routes) * is_sharded
    tables = ShardedTables(spec, names, group, start, lambda: None) if names else None
    cache = build_cache(spec, CommConfig(**comm), group, Resources(), sharded=tables)
    cache.untrained.load_frozen(start.fill)
    cache.load(start.fill)
    return cache


def train(cache, steps, after_step=lambda: None):
    """`steps` has this rank's micro-batches of each."""
    rates = cache.spec.rates(cache.spec.first_snapshot().progress.position)
    for step, (own, following) in enumerate(zip(steps, [*steps[1:], None], strict=True)):
        looks_ahead = following is not None and step != 2  # so that both ways are tried
        cache.fetch([own], [following] if looks_ahead else None)
        local = cache.compute([own], StepOptions(step, cache.group.rank, 1.0))
        cache.apply(local, cache.reduce(local), rates)
        after_step()


def whole_state(caches):
    """Put together the ranks' slices and their hands."""
    shares = [cache.track_tables(()) for cache in caches]
    found = dict(TrainingState.from_slices(x for one in caches for x in one.slices()).items())
    for share in (share for own in shares for share in own if share.hand.size > 1):
        for key, rows in share.arrays.items():
            whole = found.setdefault(key, np.full((share.hand.table_rows, rows.shape[1]), np.nan))
            whole[share.hand.rank :: share.hand.size] = rows
    return {str(key): array for key, array in found.items()}


@settings(max_examples=25)
@given(
    seed=some.integers(0, 2**32),
    size=some.integers(2, 4),
    ids=some.sampled_from([1, 3, IDS]),
    mode=some.sampled_from(["mean", "sum", "max"]),
    optimizer=some.sampled_from(
        [
            optim.AdamW(0.1, weight_decay=0.3),
            optim.Adagrad(0.1, weight_decay=0.1, rowwise=True),
            optim.Adadelta(weight_decay=0.1),
        ]
    ),
    options=some.sampled_from(
        [
            {},
            {"clip_norm": 0.3, "clip_value": 0.1},
            {"frozen": ("0.item.wide", "0.few.a", "0.few.c")},
        ]
    ),
)
def test_any_steps_give_the_state_of_whole_tables(seed, size, ids, mode, optimizer, options):
    """A rank may have no rows, or no row of a table. With decay, an update of any other shows."""
    spec = spec_of(network(mode), optimizer=optimizer, micro_batch_size=4, **options)
    rng = np.random.default_rng(seed)

    def micro_batches(least):
        return [batch_of(rng, rng.integers(1, 5), ids) for _ in range(rng.integers(least, 3))]

    steps = [
        [micro_batches(least=rank == step % size) for rank in range(size)] for step in range(4)
    ]

    def on_rank(group):
        cache = cache_on(group, spec, is_sharded=group.size > 1)
        train(cache, [x[group.rank] if group.size > 1 else [*chain(*x)] for x in steps])
        return cache

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(dealing, "_PORTION_VALUES", 16)
        sharded, whole = run_ranks(size, on_rank), run_ranks(1, on_rank)
    assert all(not set(spec.routes) & set(cache.parameters.views) for cache in sharded)
    assert_close(whole_state(sharded), whole_state(whole), 1e-12)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_each_distinct_row_travels_once_and_all_that_can_go_early(shared_memory, monkeypatch):
    """Rank 0 borrows 40 rows of rank 1 in each step, of which 10 were in the step before."""
    width, spec = 256, spec_of(nn.Sequential(nn.Embedding(400, 256), nn.Linear(256, 3)))
    ids = [np.repeat(np.arange(30 * step, 30 * step + 40) * 2 + 1, 25) for step in range(3)]
    batches = [[Batch(one, one % 3)] for one in ids]

    def rows_sent(group):
        cache, counts = cache_on(group, spec, is_sharded=True), []
        steps = batches if group.rank == 0 else [[]] * 3
        rates = spec.rates(spec.first_snapshot().progress.position)
        for step in range(2):
            before = bytes_sent(group)
            cache.fetch([steps[step]], [steps[step + 1]])
            group.barrier()  # which waits for the background
            counts.append((bytes_sent(group) - before) // (8 * width))
            local = cache.compute([steps[step]], StepOptions(step, group.rank, 1.0))
            cache.apply(local, cache.reduce(local), rates)
        return counts

    assert run_ranks(2, rows_sent, shared_memory=shared_memory) == [[0, 0], [40 + 30, 10 + 30]]


def test_validation_goes_on_until_every_rank_has_run_out_and_spoils_no_step():
    spec, rng = spec_of(network()), np.random.default_rng(0)
    steps = [[[batch_of(rng, 4)] for _ in range(3)] for _ in range(3)]
    held_out = [[batch_of(rng, 5) for _ in range(count)] for count in (0, 3, 1)]

    def losses(group, is_sharded):
        cache, found = cache_on(group, spec, is_sharded=is_sharded), []

        def validate():
            totals = cache.validate(lambda *_: held_out[group.rank], lambda: None)
            found.append(totals.item(LOSS))

        train(cache, [one[group.rank] for one in steps], validate)
        return found

    sharded, whole = (run_ranks(3, lambda group, x=x: losses(group, x)) for x in (True, False))
    assert len(set(whole[1])) == 3
    np.testing.assert_allclose(sharded, whole, rtol=1e-12)


def test_ranks_need_not_agree_on_sending_during_backward():
    spec, rng = spec_of(network()), np.random.default_rng(0)
    steps = [[[batch_of(rng, 4)] for _ in range(2)] for _ in range(2)]

    def state(overlaps):
        def on_rank(group):
            comm = {"overlap": overlaps[group.rank], "packer": BucketByBytes(8)}
            train(
                cache := cache_on(group, spec, is_sharded=True, **comm),
                [x[group.rank] for x in steps],
            )
            return cache

        return bits(whole_state(run_ranks(2, on_rank)))

    assert state([True, False]) == state([False, False])


def test_a_row_that_overflows_on_one_rank_undoes_the_step_on_all():
    """No dense weight travels here, which could carry the news."""
    spec = spec_of(nn.Embedding(4, 3), optimizer=optim.SGD(1e307))
    ids = np.array([0, *[1] * 99])

    def hand_after_step(group):
        cache = cache_on(group, spec, is_sharded=True)
        with np.errstate(all="ignore"), pytest.raises(DivergenceError, match="update"):
            cache.fetch([[Batch(ids, ids)]])
            local = cache.compute([[Batch(ids, ids)]], StepOptions(0, group.rank, 1.0))
            sums = cache.reduce(local)._replace(weight=1.0)
            cache.apply(local, sums, spec.rates(spec.first_snapshot().progress.position))
        return cache

    assert (
        whole_state(run_ranks(2, hand_after_step)).popitem()[1].tolist()
        == spec.first_value("weight").tolist()
    )


def test_hooks_on_a_torch_modules_gradients_leave_the_tables_their_own():
    torch = pytest.importorskip("torch")
    head = torch.nn.Linear(19, 3)
    head.weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    tables = network().named_layers["0"]
    spec = spec_of(
        nn.Sequential(tables, TorchModule(head)), optimizer=optim.SGD(0.5), clip_norm=0.1
    )
    rng = np.random.default_rng(0)
    steps = [[[batch_of(rng, 4)] for _ in range(2)] for _ in range(2)]

    def state(is_sharded):
        def on_rank(group):
            cache = cache_on(group, copy.deepcopy(spec), is_sharded=is_sharded)
            train(cache, [one[group.rank] for one in steps])
            return cache

        return whole_state(run_ranks(2, on_rank))

    assert_close(state(True), state(False), 1e-12)


def test_a_rank_draws_only_its_share_of_the_first_weights(monkeypatch):
    monkeypatch.setattr(dealing, "_PORTION_VALUES", 120)
    spec = spec_of(nn.Embedding(360, 3))
    start = spec.first_snapshot().state

    def values_read(group):
        asked = []

        def fill(slices):
            asked.extend(len(x.values) for x in slices if x.key.section is Section.WEIGHTS)
            start.fill(slices)

        ShardedTables(spec, ["weight"], group, start, lambda: None).load(fill)
        return sum(asked)

    assert run_ranks(3, values_read) == [378, 351, 351]
