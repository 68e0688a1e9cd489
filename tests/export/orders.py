"""A table with a column of every role, and rows that it never had."""

import datetime

import numpy as np
import pyarrow as pa

from sparktrain.model import with_fitted
from tests.tabular.tables import edited, model_of

_START = datetime.datetime(2019, 12, 20)


def orders(rows=240, seed=0):
    rng = np.random.default_rng(seed)

    def some(values, gaps=0.0):
        return [
            None if rng.random() < gaps else values[at]
            for at in rng.integers(len(values), size=rows)
        ]

    amounts = rng.lognormal(size=rows)
    return {
        "amount": np.where(rng.random(rows) < 0.1, np.nan, amounts),
        "shape": pa.array(rng.normal(size=(rows, 2)).tolist()),
        "count": pa.array(some(range(12))),
        "city": pa.array(some(["Oslo", "Malm\u00f6", "New York"], 0.1)),
        "shop": pa.array(some([7, 8, 2**60])),
        "member": pa.array(some([True, False], 0.1)),
        "day": pa.array(some([_START.date() + datetime.timedelta(n) for n in range(500)], 0.1)),
        "at": pa.array(some([_START + datetime.timedelta(hours=5 * n) for n in range(900)])),
        "tags": pa.array(some([[], ["a"], ["b", "a", "b"], ["c", "d"]], 0.1)),
        "label": pa.array(np.array(["low", "mid", "high"])[np.digitize(amounts, [0.7, 1.5])]),
    }


ROLES = {"shape": "vector", "shop": "category", "day": "date"}
_ODD = [
    {"amount": np.inf, "count": None, "city": "Lima", "shop": 9, "tags": ["x", "a", "y"]},
    {"amount": -1e9, "count": 99, "city": "Malmo\u0308", "shop": None, "at": None},
    {
        "city": " OSLO ",
        "day": datetime.date(1900, 12, 31),
        "at": datetime.datetime(2000, 12, 31, 23, 59),
    },
    {"city": "MALM\u00d6", "day": datetime.date(2020, 12, 31), "amount": -999.0, "tags": ["A "]},
    {"city": "n/A", "day": datetime.date(2100, 3, 1), "shape": [1e9, 0.0]},
]


def later_records():
    records = pa.table(orders(40, seed=1)).to_pylist()
    return [*records, *(records[0] | odd for odd in _ODD)]


def order_model(table=None, **roles):
    """Its "count" has levels, as in a large table."""
    table = table or orders()
    changes = {"count": {"levels": list(map(float, range(12)))}}
    return model_of(table, epochs=10, changes=changes, **ROLES | roles)


def as_from_a_file(model):
    """As the command line leaves it: with spellings, and without regard to case."""
    spellings = {
        "amount": {"spelling": {"kind": "number", "missing": ["na", "-999"]}},
        "city": {"spelling": {"kind": "category"}},
    }
    table = edited(model.fitted.table, spellings, fold=True)
    return with_fitted(model, model.fitted.with_table(table))
