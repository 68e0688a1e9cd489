"""The views that each member of a table's model blends.

No one network suits every table: some have a few telling columns with sharp steps, and others many
faint and smooth ones. Small networks that err in different ways together beat a large one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparktrain.tabular import networks
from sparktrain.tabular.columns.base import FIRST_KNOWN
from sparktrain.tabular.columns.categories import MOST_PLAIN_VALUES
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import BLEND_GAIN, Mixture
from sparktrain.tabular.networks import Shape

_LEAST_ROWS = 400  # the penalties stop growing here, or a tiny table would teach nothing
_BLEND_PENALTY = 0.3


class View(NamedTuple):
    """One way to look at a table. What it shares with a `Shape` means the same.

    Attributes:
        most_bins: For a number. The encoding's are taken several at a time, if it has more.
        penalty: On the squares of the weights, against the sum of all rows' losses.
        gate_penalty: On those of the columns' factors. With both, a useless column drops out.
        most_one_hot: A category with more values has an embedding.
    """

    hidden: Sequence[int]
    most_bins: int
    penalty: float
    gate_penalty: float = 0.0
    most_one_hot: int = MOST_PLAIN_VALUES
    bin_gain: float = 0.7
    gate_gain: float = 8.0
    column_dropout: float = 0.0
    is_smooth: bool = False


SEVERAL = {
    "fine": View((32, 32), 32, 0.3, 0.5),
    "smooth": View((64, 64), 1, 0.2, most_one_hot=0, bin_gain=0.3, is_smooth=True),
    "selective": View((32, 32), 16, 6, 2),
    "robust": View((64, 32), 8, 1, 1, most_one_hot=12, gate_gain=15, column_dropout=0.08),
}
# Many rows keep a network from learning noise, and then one larger network learns fastest.
LONE = {"wide": View((128, 64), 32, 0.5, 1, most_one_hot=0, bin_gain=0.5)}


def mixture(
    views: Mapping[str, View],
    encoding: TableEncoding,
    shape: Shape,
    hidden: Sequence[int] | None = None,
) -> Mixture:
    """`shape` has what all views share. `hidden` replaces their own layers."""
    counts, slots = networks.bin_counts(encoding), encoding.sizes("categories")

    def shape_for(view: View) -> Shape:
        return shape._replace(
            hidden=view.hidden if hidden is None else hidden,
            strides={run: math.ceil(x / view.most_bins) for run, x in counts.items()},
            one_hot=frozenset(x for x in slots if slots[x] - FIRST_KNOWN <= view.most_one_hot),
            bin_gain=view.bin_gain,
            gate_gain=view.gate_gain,
            column_dropout=view.column_dropout,
            is_smooth=view.is_smooth,
        )

    stacks = {name: networks.network(encoding, shape_for(view)) for name, view in views.items()}
    return Mixture(stacks, shape.members)


def penalties(network: Mixture, rows: int) -> dict[str, float]:
    """The optimizer's `l2`, by the pattern of the parameters' names."""
    totals = {"*blend": _BLEND_PENALTY * BLEND_GAIN**2}
    for name in network.named_layers:
        view = (SEVERAL | LONE)[name]
        totals[f"*{name}.first.gates"] = view.gate_penalty * view.gate_gain**2
        totals[f"*{name}.[fh]*"] = view.penalty  # the rest of "first", and "head" if it has one
    return {pattern: total / max(rows, _LEAST_ROWS) for pattern, total in totals.items()}
