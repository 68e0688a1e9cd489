"""The encoding of all of a table's numbers as a few arrays, to apply to every column at once."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.tabular.encoding import QUANTILE_ROLES, TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.spelling import Spelling


class NumberArrays:
    """For a matrix with the columns of "quantiles": one for a number, and several for a date.

    A value's place among its edges is the sum of the shares of its bins that lie below it.

    Attributes:
        lows: The bins' lower edges, with a row for each column.
        widths: Those of the bins. A column that has fewer is filled up with infinite ones.
        gap_places: The place of each column's missing values.
        scaled: The columns that also go into "scaled", with their features.
        levelled: Those that also go into "categories".
    """

    def __init__(self, encoding: TableEncoding) -> None:
        self.features = encoding.with_role(*QUANTILE_ROLES)
        columns = [(one, edges) for one in self.features for edges in one["edges"]]
        bins = max((len(edges) - 1 for _, edges in columns), default=0)
        self.lows = np.zeros((len(columns), max(bins, 1)))
        self.widths = np.full(self.lows.shape, np.inf)
        for at, (_, edges) in enumerate(columns):
            self.lows[at, : len(edges) - 1] = edges[:-1]
            self.widths[at, : len(edges) - 1] = np.diff(edges)
        self.least, self.most = (np.array([x[at] for _, x in columns], float) for at in (0, -1))
        self.gap_places = np.array(
            [-1 if one["missing"] else (len(x) - 1) / 2 for one, x in columns]
        )
        self.scaled = {at: one for at, (one, _) in enumerate(columns) if "center" in one}
        self.levelled = {at: one for at, (one, _) in enumerate(columns) if "levels" in one}
        self.centers, self.scales = (self._of_scaled(key, 0) for key in ("center", "scale"))
        self.ranges = self._of_scaled("range", 0), self._of_scaled("range", 1)

    def _of_scaled(self, key: str, at: int) -> Array:
        return np.array([one[key][at] for one in self.scaled.values()], float)


def missing_codes(feature: Spec) -> list[float]:
    """The numbers, such as -999, that stood for a missing value in the training file."""
    return Spelling(**feature["spelling"]).missing_numbers if "spelling" in feature else []
