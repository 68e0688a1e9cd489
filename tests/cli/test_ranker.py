"""A ranker, from a file to its scores."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain.cli.app import app

AT = np.arange(120)
ROWS = pd.DataFrame({"Query": np.array(["NA", "07", "7", *"abcdefghi"])[AT % 12], "x": AT % 7})
ROWS["grade"] = ROWS.x // 3


def test_it_trains_goes_on_evaluates_and_predicts(tmp_path):
    def run(words, code=0):
        result = CliRunner().invoke(app, [*words.format(tmp_path).split(), "--json"])
        assert result.exit_code == code, result.stderr
        return result.stderr if code else json.loads(result.stdout)

    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    train = "train {0}/rows.csv --label grade --epochs 1 --validation-fraction 0 --out {0}/"
    for flags in ("m --group query --k 3", "n --initial {0}/m"):
        report = run(train + flags)
        assert (report["task"], report["metric"], [*report["columns"]]) == (
            "ranking",
            "ndcg",
            ["x"],
        )
    model = st.load(tmp_path / "m")
    assert model.history[-1]["rows"] == 12
    assert run("evaluate {0}/m {0}/rows.csv")["ndcg"] == pytest.approx(model.evaluate(ROWS)["ndcg"])
    assert [*run("importances {0}/m {0}/rows.csv")["importances"]] == ["x"]

    ROWS[["x"]].to_csv(tmp_path / "new.csv", index=False)
    run("predict {0}/m {0}/new.csv --out {0}/scored")
    scored = pd.concat(map(pd.read_csv, (tmp_path / "scored").glob("*.csv")))
    np.testing.assert_allclose(scored.prediction, model.predict(ROWS), atol=1e-6)

    assert "leave out --loss" in run(train + "o --group query --loss mae", 2)
    assert "Give --group" in run(train + "o --k 3", 2)
    ROWS.assign(Query=ROWS.Query.where(AT > 0)).to_csv(tmp_path / "rows.csv", index=False)
    assert "Every row needs a group" in run(train + "o --group query", 2)
