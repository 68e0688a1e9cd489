"""`top_k` against brute force, with blocks of a few rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.runtime.ranking import local, search
from sparktrain.runtime.spark.frames import top_k as on_spark

RNG = np.random.default_rng(0)
VIEWS = pd.DataFrame({"user": RNG.choice(list("abcdefgh"), 120), "item": RNG.integers(0, 30, 120)})
VIEWS["price"] = VIEWS["item"] % 3 / 2
# Null and unknown ids have one vector, so they tie. Each side has a row twice.
USERS = pd.DataFrame({"user": [*"abcdefgha", None, "new", "newer"], "name": list("ABCDEFGHAXYZ")})
ITEMS = pd.DataFrame({"item": pd.array([*range(39, -1, -1), 7, None], "Int64")})
ITEMS["price"], ITEMS["name"] = (ITEMS["item"].fillna(0) % 3 / 2).astype(float), "thing"
SEEN = pd.DataFrame(
    [
        *VIEWS[["user", "item"]].itertuples(index=False),
        *(("b", item) for item in range(38)),  # which leaves fewer than k
        *[("new", 30), ("new", 33), (None, 1), ("c", 99), ("nobody", 2)],
    ],
    columns=["user", "item"],
).assign(time=0)
NAMES = ["user", "query_name", "item", "price", "candidate_name", "rank", "score"]


def fitted(network, dtype="float32", **options):
    features = {name: st.Vocabulary.fit(VIEWS, name) for name in ("user", "item")}
    trainer = st.Trainer(
        network, loss=nn.InBatchSoftmaxLoss(), optimizer=optim.Adam(0.05), dtype=dtype
    )
    features |= {"price": ["price"]}
    return trainer.fit(VIEWS, features=features, label=None, epochs=2, verbose=False, **options)


def two_towers(user=None):
    product = nn.Branches({"item": nn.Embedding(32, 5), "price": nn.Linear(1, 5)}, join="sum")
    return nn.Branches({"user": user or nn.Embedding(10, 5), "product": product}, join=None)


@pytest.fixture(scope="module")
def model():
    return fitted(two_towers())


def shrink_blocks(monkeypatch):
    monkeypatch.setattr(search, "BLOCK_ROWS", 15)
    monkeypatch.setattr(search, "_TILE_SCORES", 40)
    monkeypatch.setattr(local, "_QUERY_ROWS", 5)
    monkeypatch.setattr(on_spark, "_MOST_QUERIES", 6)
    monkeypatch.setattr(on_spark, "_MOST_TASKS", 2)


@pytest.fixture
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def brute_force(model, k, seen=SEEN, towers=("user", "product")):
    """Each row's user, item, rank and score."""
    queries = model.predict(USERS, method=towers[0]).astype(float)
    candidates = model.predict(ITEMS, method=towers[1]).astype(float)
    excluded = {(x["user"], x["item"]) for x in records(seen.dropna())}
    rows = []
    for user, query in zip((x["user"] for x in records(USERS)), queries, strict=True):
        scored = [
            (-sum(query * candidate), -1 if x["item"] is None else x["item"], x["item"])
            for x, candidate in zip(records(ITEMS), candidates, strict=True)
            if (user, x["item"]) not in excluded
        ]
        rows += [(user, x[2], at, -x[0]) for at, x in enumerate(sorted(scored)[:k], 1)]
    return rows


def assert_same(found, expected):
    found = [(x["user"], x["item"], x["rank"], x["score"]) for x in found]
    assert [row[:3] for row in found] == [row[:3] for row in expected]
    np.testing.assert_allclose([x[3] for x in found], [x[3] for x in expected], atol=1e-5)


def check_on_spark(spark, monkeypatch):
    """The tests of Spark Connect call this too."""
    from pyspark.ml.linalg import Vectors

    shrink_blocks(monkeypatch)
    model = fitted(two_towers())
    kinds = "user string, name string", "item long, price double, name string"
    users, items = map(spark.createDataFrame, map(records, (USERS, ITEMS)), kinds)
    seen = spark.createDataFrame(records(SEEN.astype({"item": float})), "user string, item double")
    taste = spark.createDataFrame([(Vectors.dense(1, 2), {"a": [1]})], ["the.taste", "notes"])
    users, items = (x.coalesce(1).crossJoin(taste.coalesce(1)) for x in (users, items))
    best = model.top_k(users, items, 6, exclude=seen.coalesce(1))
    rows = sorted(best.collect(), key=lambda x: (str(x.user), x["rank"]))
    assert_same(rows, sorted(brute_force(model, 6), key=lambda x: (str(x[0]), x[2])))
    for role in ("query", "candidate"):
        assert all(x[f"{role}_the.taste"] == Vectors.dense(1, 2) for x in rows)
        assert all(x[f"{role}_notes"] == {"a": [1]} for x in rows)
    assert {(x.user, x.query_name) for x in rows} == {tuple(x.values()) for x in records(USERS)}


@pytest.mark.slow
def test_on_spark(spark, monkeypatch):
    check_on_spark(spark, monkeypatch)


class Counted(nn.Identity):
    """Writes a byte for each row that it is given."""

    def __init__(self, path):
        self.path = path

    def forward(self, x):
        with open(self.path, "ab") as file:
            file.write(bytes(len(x)))
        return super().forward(x)


@pytest.mark.soak
def test_a_tower_runs_once_a_row_and_nothing_is_broadcast(spark, small_blocks, tmp_path, capsys):
    calls = tmp_path / "calls"
    model = fitted(two_towers(nn.Sequential(nn.Embedding(10, 5), Counted(calls))))
    calls.unlink()
    # Its rows differ each time that Spark computes them.
    users = spark.range(12, numPartitions=1).selectExpr(
        "if(id < 5, 'a', 'b') AS user", "java_method('java.util.UUID', 'randomUUID') AS visit"
    )
    items = spark.range(40, numPartitions=1).selectExpr("id AS item", "id % 2 AS price")
    seen = items.selectExpr("explode(array('a', 'b')) AS user", "item", "price").where("item > 1")
    best = model.top_k(users, items, 3, exclude=seen, exclude_on=seen.columns)
    rows = best.collect()
    assert len({x.visit for x in rows}) == 12
    assert sorted(x.item for x in rows) == [0] * 12 + [1] * 12
    assert calls.stat().st_size == 12
    best.explain()
    assert "Broadcast" not in capsys.readouterr().out
    assert model.top_k(users, items.limit(0)).collect() == []


@pytest.mark.soak
def test_exclusions_follow_a_collation(spark, model):
    if spark.version < "4":
        pytest.skip("collations came with Spark 4")
    users = spark.sql("SELECT user COLLATE UTF8_LCASE AS user FROM VALUES 'a' AS t(user)")
    items = spark.sql(
        "SELECT item, 0 AS price, code COLLATE UTF8_LCASE AS code "
        "FROM VALUES (1, 'x'), (2, 'X'), (3, 'y') AS t(item, code)"
    )
    seen = spark.sql("SELECT * FROM VALUES ('A', 'x'), ('a', 'z') AS t(user, code)")
    best = model.top_k(users, items, exclude=seen)
    assert [(x.user, x.code) for x in best.collect()] == [("a", "y")]

    padded = {"__CHAR_VARCHAR_TYPE_STRING": "char(3)"}  # as a table's column has it
    items = items.selectExpr("item", "price", "rpad(string(item), 3) AS code", "array(2, 1) AS all")
    seen = seen.selectExpr("user", "'2' AS code")
    best = model.top_k(users, items.withMetadata("code", padded), exclude=seen)
    assert sorted(x.item for x in best.collect()) == [1, 3]


@pytest.mark.parametrize("k", [1, 6, 100])
def test_pandas_frames(model, small_blocks, k):
    best = model.top_k(USERS.set_axis([3] * len(USERS)), ITEMS, k, exclude=SEEN)
    assert list(best) == NAMES
    assert best["item"].dtype == "Int64"
    assert_same(records(best), brute_force(model, k))


@pytest.mark.parametrize("kind", [pa.Table, pa.RecordBatch])
def test_arrow_keeps_its_kind(model, kind):
    best = model.top_k(kind.from_pandas(USERS), pa.table(ITEMS))
    assert (type(best), best.schema.names) == (kind, NAMES)
    assert_same(best.to_pylist(), brute_force(model, 10, SEEN[:0]))


def test_a_result_serves_as_the_exclusions_for_the_next_page(model):
    users, items = USERS.dropna().drop_duplicates(), ITEMS.dropna().drop_duplicates()
    first = model.top_k(users, items, 3).astype({"item": float})
    second = model.top_k(users, items, 3, exclude=first, exclude_on=["user", "query_name", "item"])
    assert list(second["item"]) == list(model.top_k(users, items, 6).query("rank > 3")["item"])


def test_empty_frames(model):
    for users, items in ((USERS[:0], ITEMS), (USERS, pd.DataFrame(columns=list(ITEMS)))):
        best = model.top_k(users, items, exclude=SEEN)
        assert (list(best), len(best)) == (NAMES, 0)
    nothing = pd.DataFrame({"user": [], "item": []})
    assert model.top_k(USERS, ITEMS, exclude=nothing).equals(model.top_k(USERS, ITEMS))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_that_differ_only_by_rounding_rank_as_one_at_a_time(dtype):
    base = RNG.normal(size=33)
    near = base * (1 + np.finfo(dtype).eps * RNG.integers(-2, 3, (300, 33)))
    candidates = np.concatenate([near, near, RNG.normal(size=(701, 33))]).astype(dtype)
    queries = (base + RNG.normal(size=(9, 33))).astype(dtype)
    block = search.CandidateBlock(pa.array(list(candidates)), None)
    (found,) = block.search(pa.array(list(queries)), None, 7)
    scores = (queries[:, None].astype(float) * candidates).sum(axis=2)
    assert found.candidates.tolist() == np.argsort(-scores, kind="stable")[:, :7].ravel().tolist()


def test_a_torch_module_names_its_towers(tmp_path):
    torch = pytest.importorskip("torch")

    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = torch.nn.Embedding(10, 5), torch.nn.Embedding(32, 5)

        def taste(self, user):
            return self.users(user).tanh()

        def product(self, item, price):
            return self.items(item) + price

        def forward(self, user, item, price):
            return self.taste(user), self.product(item, price)

    fitted(st.TorchModule(Towers())).save(tmp_path)
    model, towers = st.load(tmp_path, trust=True), ("taste", "product")
    best = model.top_k(USERS, ITEMS, 4, exclude=SEEN, towers=towers)
    assert_same(records(best), brute_force(model, 4, towers=towers))
    with pytest.raises(st.ConfigurationError, match=r"another TorchModule.*towers=\("):
        model.top_k(USERS, ITEMS)

    model = fitted(two_towers(st.TorchModule(torch.nn.Embedding(10, 5))))
    assert_same(records(model.top_k(USERS, ITEMS, 4, exclude=SEEN)), brute_force(model, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"queries": ["a"]}, "queries must be a Spark DataFrame"),
        ({"towers": "user"}, "towers must name"),
        ({"towers": ("user", "shop")}, "no method or submodule 'shop'"),
        ({"queries": ITEMS, "candidates": USERS}, "no column 'user'"),
        ({"queries": USERS.assign(query_name=1)}, "several columns 'query_name'"),
        ({"candidates": ITEMS.assign(price=1e30)}, "candidate's vector holds NaN or overflows"),
        ({"exclude": SEEN[["user"]]}, "which candidate a row is about"),
        ({"exclude": SEEN.drop(columns="time").assign(price=5)}, "alike only in name"),
        ({"exclude": SEEN, "exclude_on": list(SEEN)}, "exclude_on lists 'time'"),
        ({"exclude": SEEN.astype(str)}, "'item' is a .*string in exclude"),
    ],
)
def test_a_mistake_is_named(model, changes, message):
    with pytest.raises((st.ConfigurationError, st.DataError), match=message):
        model.top_k(**{"queries": USERS, "candidates": ITEMS} | changes)
