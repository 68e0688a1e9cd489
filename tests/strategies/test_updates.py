import itertools
import pickle

import numpy as np

import sparktrain as st
from sparktrain.objective.totals import Totals
from sparktrain.strategies.distbelief.updates import (
    RoundUpdates,
    Term,
    TermKey,
    UpdateDelivery,
    WorkerUpdate,
)

KEY = TermKey(Term.GRADIENT)
TERMS = [1e16, 1.0, -1e16, 3.0]  # their sum depends on the order


def update(rank, size=1):
    terms = {KEY: np.full(size, TERMS[rank])}
    return WorkerUpdate(1, rank, rows=2, totals=Totals(np.full(2, 0.5)), terms=terms)


def test_any_order_of_arrival_gives_the_sum_in_rank_order():
    for order in itertools.permutations(range(4)):
        updates = RoundUpdates()
        total = updates.open(4)
        updates.extend(map(update, order))
        assert (total.terms[KEY].item(), total.rows, total.weight) == (3.0, 8, 2.0)


def test_missing_late_and_doubled_updates_are_not_added():
    updates, delivery = RoundUpdates(), UpdateDelivery()
    total = updates.open(4)
    for rank in (3, 1, 3):
        in_task = delivery.addInPlace(delivery.zero(updates), [update(rank)])
        delivery.addInPlace(updates, pickle.loads(pickle.dumps(in_task)))
    updates.close(total)
    updates.extend([update(0)])
    assert (total.terms[KEY].item(), total.missing) == (4.0, [0, 2])


def test_a_mismatch_is_recorded_and_not_raised():
    updates = RoundUpdates()
    total = updates.open(2)
    updates.extend([update(0), update(1, size=2)])
    assert isinstance(total.error, st.CollectiveMismatchError)
    assert "rank 1" in str(total.error)
    assert "shape (2,)" in str(total.error)
