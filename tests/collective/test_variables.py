import numpy as np
import pytest

import sparktrain as st
from tests.ranks import bytes_sent, run_ranks

# Six devices pass 1 to 6.
AGGREGATES = [("SUM", 21.0), ("MEAN", 3.5), ("ONLY_FIRST_REPLICA", 1.0)]


def update(group):
    return st.PerDevice([2.0 * group.rank + 1, 2.0 * group.rank + 2])


@pytest.mark.parametrize("synchronization", ["ON_WRITE", "ON_READ"])
@pytest.mark.parametrize(("aggregation", "aggregate"), AGGREGATES)
def test_updates_are_aggregated(aggregation, aggregate, synchronization):
    def work(group):
        variable = st.MirroredVariable(
            10.0, aggregation=aggregation, synchronization=synchronization, group=group, replicas=2
        )
        seen = [variable.read()]
        for method in (variable.assign_add, variable.assign, variable.assign_sub):
            method(update(group))
            seen.append(variable.read())
        variable.assign_add(4.0)
        return [*seen, variable.read()]

    assert run_ranks(3, work) == [[10, 10 + aggregate, aggregate, 0, 4]] * 3


@pytest.mark.parametrize("synchronization", ["ON_WRITE", "ON_READ"])
def test_only_the_synchronized_side_talks(synchronization):
    def work(group):
        variable = st.MirroredVariable(
            0.0, aggregation="SUM", synchronization=synchronization, group=group, replicas=2
        )
        variable.assign_add(update(group))
        written = bytes_sent(group)
        variable.read()
        return written > 0, bytes_sent(group) > written

    on_read = synchronization == "ON_READ"
    assert run_ranks(2, work) == [(not on_read, on_read)] * 2


def test_no_aggregation_refuses_several_replicas_but_takes_a_plain_value():
    def work(group):
        variable = st.MirroredVariable(1.0, group=group)
        with pytest.raises(st.ConfigurationError, match=r"2 replicas updated .* NONE"):
            variable.assign(st.PerDevice([5.0]))
        variable.assign_add(2.0)
        return variable.read()

    assert run_ranks(2, work) == [3, 3]


def test_a_variable_shares_no_memory_with_its_caller():
    first = np.zeros(2)
    variable = st.MirroredVariable(first)
    variable.assign_add(st.PerDevice([np.ones(2)]))
    variable.read()[:] = 9
    assert (first.tolist(), variable.read().tolist()) == ([0, 0], [1, 1])


def test_aggregations_have_tensorflows_numbers():
    names = [st.MirroredVariable(0.0, aggregation=at).aggregation.name for at in range(4)]
    assert names == ["NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.MirroredVariable(0.0, aggregation=4), "4 is not a VariableAggregation"),
        (lambda: st.MirroredVariable(0.0, synchronization="AUTO"), "ON_WRITE, ON_READ"),
        (lambda: st.MirroredVariable(0, aggregation="MEAN"), "MEAN of int64"),
        (lambda: st.MirroredVariable(0.0).assign(st.PerDevice([1.0, 2.0])), "the update has 2"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(st.ConfigurationError, match=message):
        make()
