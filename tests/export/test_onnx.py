"""onnxruntime computes what `predict` does."""

import copy
import datetime
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli.app import app
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding
from sparktrain.data.keys import KeyRule
from sparktrain.data.vocabulary import KnownIds
from sparktrain.export.onnx import layers
from sparktrain.model import with_fitted
from sparktrain.tabular.members import Members
from tests.conftest import ROOT
from tests.data.ids.views import FEATURES, VIEWS, extended, towers
from tests.export.orders import as_from_a_file, later_records, order_model, orders
from tests.offline import model_offline
from tests.tabular.tables import edited, model_of

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore:.*(training|rare values)")
FIXTURES = ROOT / "tests/fixtures"
RNG = np.random.default_rng(0)
FLAT, IMAGES = RNG.normal(size=(12, 6)), RNG.normal(size=(12, 2, 6, 7))
IDS = RNG.integers(5, size=(12, 3)) * (np.arange(12) > 0)[:, None]
CASES = [
    *((kind(), FLAT) for kind in (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Identity)),
    (nn.GELU("tanh"), FLAT),
    (nn.Dropout(), FLAT),
    (nn.Linear(7, 3, bias=False), IMAGES),
    (nn.BatchNorm1d(6), FLAT),
    (nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(2, affine=False)), IMAGES),
    (nn.BatchNorm2d(2), IMAGES),
    (nn.LayerNorm((6, 7)), IMAGES),
    (nn.LayerNorm(6, elementwise_affine=False), FLAT),
    (nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)), IMAGES),
    (nn.Conv2d(2, 3, 3, stride=2, padding=(1, 0), bias=False), IMAGES),
    (nn.MaxPool2d(3, 2, 1), IMAGES),
    (nn.AvgPool2d((2, 3), padding=(0, 1)), IMAGES),
    (nn.Sequential(nn.Flatten(1, 2), nn.Unflatten(1, (3, -1))), IMAGES),
    (nn.Residual(nn.Linear(6, 6)), FLAT),
    (nn.CrossNetwork(6, 2), FLAT),
    *(
        (nn.Branches({"a": nn.Tanh(), "b": nn.Linear(6, 6)}, join=x), FLAT)
        for x in ("concat", "sum", "product")
    ),
    (nn.Embedding(5, 2, padding_idx=0), IDS),
    (nn.EmbeddingBag(5, 2), IDS),
    *((nn.EmbeddingBag(5, 2, mode=x, padding_idx=0), IDS) for x in ("mean", "sum", "max")),
]


class Squares(nn.Loss):
    def __call__(self, outputs, labels):
        return ((outputs - 1) ** 2).reshape(len(outputs), -1).mean(axis=1), (outputs - 1) / outputs[
            0
        ].size


def fitted(network, table, features="x", dtype="float32", **options):
    spec = st.Trainer(network, loss=Squares(), optimizer=optim.SGD(0.1), dtype=dtype).spec
    return model_offline(spec, table, features=features, label=None, epochs=2, **options)


def session_of(model, folder, **options):
    model.to_onnx(folder / "model.onnx", overwrite=True, **options)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def assert_close(actual, wanted):
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("layer", "x"), CASES, ids=[repr(layer)[:40] for layer, _ in CASES])
def test_a_layer(layer, x, tmp_path):
    first = nn.Linear(x.shape[-1], x.shape[-1]) if x.dtype.kind == "f" else nn.Identity()
    model = fitted(nn.Branches({"x": nn.Sequential(first, layer)}), {"x": x}, {"x": "x"})
    given = x[:5].astype(np.float32) if x.dtype.kind == "f" else x[:5]
    session, wanted = session_of(model, tmp_path), model.predict({"x": given})
    assert_close(session.run(None, {"x": given})[0], wanted)
    assert_close(session.run(None, {"x": given[:0]})[0], wanted[:0])


def test_the_cases_have_every_built_in_layer():
    kinds = (getattr(nn, name) for name in nn.__all__)
    public = {x for x in kinds if isinstance(x, type) and issubclass(x, nn.Module)} - {nn.Module}
    assert public == {type(one) for layer, _ in CASES for _, one in layer.named_modules()}
    assert public <= {*layers._LEAVES, *layers._CONTAINERS}


def test_towers_take_raw_ids_and_each_can_be_written_alone(tmp_path):
    spec = st.Trainer(
        towers(), loss=nn.InBatchSoftmaxLoss(), optimizer=optim.SGD(), dtype="float64"
    ).spec
    model = model_offline(spec, VIEWS, features=FEATURES, label=None)
    wanted = model.predict({"user": ["u1", "new"], "item": [104, 5], "tags": [["b", "z"], []]})
    movie = {"item": np.array([104, 5]), "tags": np.array([["b", "z"], ["", ""]], object)}
    both = session_of(model, tmp_path).run(
        ["user_", "movie"], movie | {"user": np.array(["u1", "new"], object)}
    )
    assert_close(both, [wanted["user"], wanted["movie"]])
    assert_close(session_of(model, tmp_path, method="movie").run(None, movie)[0], wanted["movie"])


def test_a_negative_id_is_an_error_there_too(tmp_path):
    session = session_of(fitted(nn.Embedding(5, 2), {"x": IDS}), tmp_path)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"input": np.float32([[0, -1, 1]])})


def as_inputs(records, session):
    def value(one, kind):
        if "string" in kind:
            return "" if one is None else str(one)
        if isinstance(one, datetime.datetime):
            return (one - datetime.datetime(1970, 1, 1)).total_seconds()
        return (one - datetime.date(1970, 1, 1)).days if isinstance(one, datetime.date) else one

    def column(name, kind):
        if name == "tags":
            return np.array([[*(x[name] or ()), "", "", ""][:3] for x in records], object)
        return np.array(
            [value(x[name], kind) for x in records], object if "string" in kind else float
        )

    return {one.name: column(one.name, one.type) for one in session.get_inputs()}


def with_members(model):
    members = Members([model.network, copy.deepcopy(model.network)])
    weights = {
        f"members.{at}.{x}": w * (1 - at / 4) for at in range(2) for x, w in model.weights.items()
    }
    parts = model.fitted.parts | {"network": members}
    return st.Model(parts, weights, model.fitted.dtype, model.fitted.columns, model.history)


VARIANTS = {
    "typed": lambda model: model,
    "of a file": as_from_a_file,
    "members and thresholds": lambda model: with_fitted(
        model, with_members(model).fitted.with_thresholds([0.1, 0.5, 0.9])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_with_missing_values_unseen_categories_and_dates(variant, tmp_path):
    model, records = VARIANTS[variant](order_model()), later_records()
    session = session_of(model, tmp_path)
    empty = dict.fromkeys(records[0]) | {"shape": [0.0, 0.0]}
    for rows in (records, [empty]):
        labels, shares = session.run(["prediction", "probability"], as_inputs(rows, session))
        assert_close(shares, model.predict_proba(rows))
        assert labels.tolist() == model.predict(rows).tolist()
    no_rows = {name: x[:0] for name, x in as_inputs(records, session).items()}
    assert [x.shape for x in session.run(None, no_rows)] == [(0,), (0, 3)]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes


WORDS = [
    *("S\u00e3o Jos\u00e9", "\u0130zmir", "\u041e\u041e\u041e \u0420\u0443\u0439", "Kiel"),
    *("\u039f\u0394\u039f\u03a3", "Stra\u00dfe", "Vi\u1ec7t", "\uc11c\uc6b8", "\u30ac\u30b9"),
    *("caf\u00e9", "cafe\u0301", "a.b|[c]\\", "007", "-1.50", "0", "1", "1.0"),
    *("a b", "a\u00a0b", "\uff32io"),
]
OTHERS = ["7", "+07.0", "-1.5", "-.0", "01", "\u212aiel", "Vi\u00ea\u0323t", "axb", " N/A\t", " "]


def spelled_otherwise(words):
    changes = (
        str,
        str.lower,
        str.upper,
        str.title,
        str.swapcase,
        "\u00a0{}\t ".format,
        "{}x".format,
        "{}  ".format,
        lambda word: word.translate({32: 0x3000} | {x: x + 0xFEE0 for x in range(33, 127)}),
        lambda word: word.replace(" ", "\u00a0").replace("\u30ac", "\uff76\uff9e"),
    )
    changed = [change(word) for word in words for change in changes]
    forms = (unicodedata.normalize(form, x) for form in ("NFC", "NFD") for x in changed)
    return list(dict.fromkeys([*changed, *forms]))


READINGS = {
    "plain": {},
    "of a file": {"spelling": {"kind": "category"}},
    "char(n)": {"collation": ["UTF8_BINARY", True]},
    "lower case": {"collation": ["UTF8_LCASE", False]},
}


@pytest.mark.slow
@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("fold", [False, True])
def test_a_word_is_found_in_each_spelling_that_predict_finds(fold, reading, tmp_path):
    words = [*WORDS, None] * 3
    rows = {"word": words, "tags": [[x] for x in words], "label": np.arange(len(words)) % 21.0}
    model = model_of(rows, label="target", changes={"word": READINGS[reading]})
    table = model.fitted.table
    model = with_fitted(
        model,
        model.fitted.with_table(edited(table, fold=fold)),
    )
    given = spelled_otherwise([*WORDS, *OTHERS])
    rows = {"word": np.array(given, object), "tags": np.array(given[::-1], object)[:, None]}
    found = session_of(model, tmp_path).run(None, rows)[0]
    differs = np.abs(found - model.predict(rows)) > 1e-4
    assert not [(given[at], given[-1 - at]) for at in np.flatnonzero(differs)]


@pytest.mark.parametrize(
    ("rule", "ids", "given"),
    [
        (KeyRule(), WORDS, spelled_otherwise(WORDS)),
        (KeyRule(collation=Collation("UTF8_LCASE_RTRIM")), WORDS, spelled_otherwise(WORDS)),
        (KeyRule("decimal"), ["1.5", "-2", "0"], ["1.50", "-2.00", "0.00", "2", "15", "x"]),
        (KeyRule("boolean"), ["true", "false"], ["True", "FALSE", "1", "yes"]),
    ],
    ids=["plain", "collated", "decimals", "booleans"],
)
def test_an_id_is_found_in_each_spelling_that_predict_finds(rule, ids, given, tmp_path):
    empty = KnownIds.empty(of_integers=False, rule=rule)
    known = extended(empty, pa.array(ids), [1] * len(ids))
    features = Encoding("x").with_vocabularies({None: known})
    model = fitted(nn.Embedding(len(known), 2), {"x": pa.array(ids)}, features)
    found = session_of(model, tmp_path).run(None, {"input": np.array(given, object)})[0]
    assert len(np.unique(found, axis=0)) == len(ids) + 1
    assert_close(found, model.predict({"x": given}))


def test_what_predict_refuses_is_an_error_there_too(tmp_path):
    model, record = order_model(), later_records()[0] | {"amount": 1.0, "city": "Oslo"}
    record |= {"member": True, "day": datetime.date(2020, 1, 5), "tags": []}
    table = model.fitted.table
    model = with_fitted(
        model,
        model.fitted.with_table(edited(table, strict=True)),
    )
    session = session_of(model, tmp_path)
    assert_close(session.run(None, as_inputs([record], session))[1], model.predict_proba(record))
    for name, value in {"amount": None, "city": None, "shape": [0, np.inf]}.items():
        with pytest.raises(st.DataError, match=f"Column '{name}' has"):
            model.predict(record | {name: value})
        with pytest.raises(Exception, match=f"Column '{name}' has"):
            session.run(None, as_inputs([record | {name: value}], session))


def test_integers_and_timestamps_keep_the_digits_that_float32_lacks(tmp_path):
    steps = np.arange(60) % 6
    moments = pa.array(1_700_000_000 + steps, pa.timestamp("s"))
    rows = {"id": 2**60 + steps, "serial": 2**40 + steps, "at": moments, "label": steps * 1.0}
    model = model_of(rows, id="category", label="target")
    records = pa.table(rows).to_pylist()[:6]
    session, wanted = session_of(model, tmp_path), model.predict(pa.table(rows)[:6])
    assert np.diff(wanted).min() > 0.5
    assert_close(session.run(None, as_inputs(records, session))[0], wanted)


def test_a_network_whose_inputs_drown_in_float32_is_refused(tmp_path):
    model = fitted(nn.BatchNorm1d(6, momentum=1.0), {"x": FLAT + 1.7e9}, dtype="float64")
    with pytest.raises(st.ConfigurationError, match=r"values of 1.7e\+09 in .* differ only in"):
        session_of(model, tmp_path)


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_doubles_that_only_float64_tells_apart_are_refused_whatever_reads_them(offset, tmp_path):
    rows = FLAT.copy()
    rows[:, 0] += offset
    rows[:, 1] = 1.7e9  # a constant loses nothing
    model = fitted(nn.LayerNorm(6), {"x": rows}, dtype="float64")
    if offset:
        with pytest.raises(st.ConfigurationError, match=r"in \['x'\] differ only in digits"):
            session_of(model, tmp_path)
    else:
        assert len(session_of(model, tmp_path).get_inputs()) == 1


def test_a_regressor_gives_the_labels_units(tmp_path):
    model = order_model(orders() | {"label": pa.array(np.arange(240) / 100 + 5)}, label="target")
    session, records = session_of(model, tmp_path), later_records()
    assert_close(session.run(None, as_inputs(records, session))[0], model.predict(records))


def test_the_command_writes_a_table_model_of_the_release(tmp_path):
    words = ["export", str(FIXTURES / "stage-v1"), "--out", str(tmp_path / "model.onnx")]
    assert "day: float64 [rows]. Days since 1970" in CliRunner().invoke(app, words).stdout
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    records = [{"x": 0.1, "kind": "a", "day": datetime.date(2020, 1, 5)}]
    wanted = st.load(FIXTURES / "stage-v1").predict(records)
    assert session.run(None, as_inputs(records, session))[0].tolist() == wanted.tolist()
    again = CliRunner().invoke(app, words)
    assert (again.exit_code, "--overwrite" in again.stderr) == (2, True)


def test_a_model_without_shapes_takes_an_example(tmp_path):
    model = fitted(nn.Conv2d(2, 1, 3), {"x": IMAGES})
    columns = type(model.fitted.columns)(model.fitted.columns.encoding, None)
    model = st.Model(model.fitted.parts, model.weights, model.fitted.dtype, columns, model.history)
    with pytest.raises(st.ConfigurationError, match="example="):
        model.to_onnx(tmp_path / "model.onnx")
    session = session_of(model, tmp_path, example=IMAGES[:1])
    assert_close(session.run(None, {"input": np.float32(IMAGES)})[0], model.predict(IMAGES))


def test_what_onnx_cannot_express_is_refused_by_name(tmp_path):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    refused = {
        "Doubled": fitted(nn.Sequential(Doubled(6, 1)), {"x": FLAT}),
        "collate": fitted(nn.Linear(6, 1), {"x": FLAT}, collate=lambda batch: batch["x"]),
        "collation UNICODE_CI of column 'x'": model_of(
            {"x": ["a", "b"] * 3, "y": ["a", "b"] * 3}, changes={"x": {"collation": ["UNICODE_CI"]}}
        ),
        "text column 'note'": st.load(FIXTURES / "table-v2"),
    }
    for name, model in refused.items():
        with pytest.raises(st.ConfigurationError, match=f"ONNX can't express.*{name}"):
            model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_torch_modules_alone_inside_a_network_and_by_method(tmp_path):
    torch = pytest.importorskip("torch")

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = torch.nn.Embedding(5, 6), torch.nn.BatchNorm1d(6)

        def encode(self, ids):
            return self.table(ids).mean(dim=1)

        def forward(self, x, ids):
            return self.norm(x) * self.encode(ids)

    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    rows = {"ids": IDS[:5], "x": np.float32(FLAT[:5])}
    model = fitted(Ranker(), {"x": FLAT, "ids": IDS}, {"ids": "ids", "x": "x"}, "float64")
    assert_close(session_of(model, tmp_path).run(None, rows)[0], model.predict(rows))
    session = session_of(model, tmp_path, method="encode")
    assert_close(session.run(None, {"ids": rows["ids"]})[0], model.predict(rows, method="encode"))
    model = fitted(nn.Sequential(st.TorchModule(torch.nn.Linear(6, 2)), nn.Tanh()), {"x": FLAT})
    assert_close(
        session_of(model, tmp_path).run(None, {"input": rows["x"]})[0], model.predict(rows["x"])
    )
    with pytest.raises(st.ConfigurationError, match="can't write Branching"):
        session_of(fitted(Branching(6, 1), {"x": FLAT}), tmp_path)
