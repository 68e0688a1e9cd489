"""The all-to-all on every transport, and the links that it adds."""

import numpy as np
import pytest

from tests.collective.test_properties import TRANSPORTS, run
from tests.ranks import bytes_sent

everywhere = pytest.mark.parametrize(
    ("size", "transport"),
    [(1, "tcp"), *((size, transport) for size in (2, 3, 5) for transport in TRANSPORTS)],
)


def parcel(turn, source, target):
    """Up to four read-only arrays of any shape and dtype, which both ends can work out."""
    rng = np.random.default_rng([turn, source, target])
    shapes = [(), (0, 3), (1,), (7, 3), (rng.integers(90),)]
    arrays = [
        np.array(rng.integers(1, 99, shapes[rng.integers(5)]), rng.choice(["?", "e", "i", "d"]))
        for _ in range(rng.integers(5))
    ]
    for array in arrays:
        array.flags.writeable = False
    return arrays


@everywhere
def test_parcels_go_straight_to_their_ranks_in_the_order_of_the_calls(size, transport):
    def work(group):
        engine, ranks, rank = group.engine, range(size), group.rank
        outgoing = [[parcel(turn, rank, peer) for peer in ranks] for turn in range(6)]
        expected = [[parcel(turn, peer, rank) for peer in ranks] for turn in range(6)]
        incoming = [[list(map(np.zeros_like, arrays)) for arrays in turn] for turn in expected]
        for turn, pair in enumerate(zip(outgoing, incoming, strict=True)):
            if turn % 3:
                engine.all_to_all(*pair, engine.config())
            else:
                engine.in_background(lambda pair=pair: engine.all_to_all(*pair, engine.config()))
            group.barrier()
        np.testing.assert_equal(incoming, expected)
        before = bytes_sent(group)
        engine.all_to_all(outgoing[0], incoming[0], engine.config())
        due = sum(x.nbytes for peer in ranks if peer != rank for x in outgoing[0][peer])
        assert bytes_sent(group) - before == due

    run(size, transport, work)
