"""The text and HTML forms, and the plots."""

import math
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.ml import NeuralClassifier
from tests.problems import mlp

HOSTILE = '<img src=x onerror="alert(1)">&amp;</table>'
OUR_TAGS = {"div", "p", "path", "polyline", "progress", "svg", "text"}
OUR_TAGS |= {"table", "tbody", "td", "th", "thead", "tr"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def assert_shown_as_text(html):
    page = Page(html)
    assert set(page.tags) <= OUR_TAGS
    assert HOSTILE in "".join(page.texts)


def entries(count):
    return [
        {"epoch": at, "step": 10 * at, "loss": 1 / at, "mae": 2 / at, "rows_per_second": 5.0}
        | ({} if at % 2 else {"val_loss": 3 / at})
        for at in range(1, count + 1)
    ]


def test_column_names_that_hold_html_are_shown_as_text():
    df = pa.table({HOSTILE: range(40), f"{HOSTILE}y": [0, 1] * 20})
    fitted = NeuralClassifier(featuresCols=[HOSTILE], labelCol=f"{HOSTILE}y", epochs=1).fit(df)
    for shown in (fitted, fitted.summary, fitted.model):
        assert_shown_as_text(shown._repr_html_())


def test_other_names_are_shown_as_text():
    assert_shown_as_text(nn.Sequential({HOSTILE: nn.Linear(1, 1)})._repr_html_())
    entry = {"epoch": 1, "step": 1, HOSTILE: 0.5, "rows_per_second": 1.0}
    assert_shown_as_text(st.History([entry])._repr_html_())
    assert_shown_as_text(st.History([], [{"message": HOSTILE}])._repr_html_())


def test_a_network_lists_its_layers_and_counts_its_parameters():
    network = nn.Sequential(body=mlp(), head=nn.Linear(3, 1, bias=False))
    assert str(network).splitlines() == [
        "Sequential",
        "  body: Sequential",
        "    0: Linear(5, 8)",
        "    1: ReLU()",
        "    2: Linear(8, 3)",
        "  head: Linear(3, 1, bias=False)",
        "78 parameters",
    ]
    assert [text for text in Page(network._repr_html_()).texts if text.isdigit()] == [
        *("78", "75", "48", "27", "3")
    ]


def test_a_torch_module_lists_its_own_layers():
    torch = pytest.importorskip("torch")
    network = st.TorchModule(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()))
    assert str(network).splitlines() == [
        "TorchModule(Sequential)",
        "  0: Linear(in_features=2, out_features=3, bias=True)",
        "  1: Tanh",
        "9 parameters",
    ]


@pytest.mark.parametrize("losses", [[], [1.0], [2.0, 2.0], [math.nan], [1.0, math.inf, 0.5]])
def test_odd_curves_are_drawn_with_finite_numbers(losses):
    history = st.History(one | {"loss": x} for one, x in zip(entries(3), losses, strict=False))
    drawing = history._repr_html_().partition("<table")[0]
    assert "nan" not in drawing
    assert "inf" not in drawing
    assert ("<svg" in drawing) == bool(losses)


def test_a_long_history_makes_a_short_page():
    assert len(st.History(entries(20_000))._repr_html_()) < 40_000


def test_to_pandas_has_a_row_an_entry():
    table = st.History(entries(4)).to_pandas()
    assert table.step.tolist() == [10, 20, 30, 40]
    assert table.val_loss.isna().tolist() == [True, False, True, False]


def test_plot_draws_training_and_validation_curves():
    pytest.importorskip("matplotlib").use("agg")
    history = st.History(entries(4))
    loss, mae = history.plot().axes
    assert (loss.get_title(), mae.get_title()) == ("loss", "mae")
    assert loss.lines[1].get_xydata().tolist() == [[20, 1.5], [40, 0.75]]
    assert [len(panel.lines) for panel in history.plot("rows_per_second", "val_loss").axes] == [
        1,
        2,
    ]
    with pytest.raises(st.ConfigurationError, match=r"no 'auc'.*'mae'"):
        history.plot("auc")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(st.ConfigurationError, match="extra 'plot'"):
        st.History(entries(1)).plot()


def test_a_log_gets_plain_lines(capsys):
    df = pa.table({"features": np.arange(20) / 20, "label": np.arange(20) / 10})
    trainer = st.Trainer(
        nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1), metrics=[metrics.MAE()]
    )
    model = trainer.fit(df, epochs=2)
    *_, first, second, last = (text := capsys.readouterr().err).splitlines()
    assert [first, second] == repr(model.history).splitlines()
    assert last == f"sparktrain: {model.timeline.summary}"
    assert not {"\r", "\x1b"} & set(text)
    assert repr(model).splitlines()[0] == "Model of label from features, in float32"
