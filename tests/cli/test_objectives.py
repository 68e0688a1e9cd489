"""A regressor's objectives, by flags and by job files."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain.cli.app import app

ROWS = pd.DataFrame({"x": np.arange(120) % 10, "years": np.arange(120) % 7 / 4})
ROWS["claims"] = ROWS.x // 3  # so few whole numbers would be taken for classes


@pytest.fixture
def run(tmp_path):
    def run(words, code=0):
        result = CliRunner().invoke(app, [*words.format(tmp_path).split(), "--json"])
        assert result.exit_code == code, result.stderr
        return result.stderr if code else json.loads(result.stdout)

    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    return run


def test_quantiles_get_a_column_each(run, tmp_path):
    flags = "--loss quantile --quantiles 0.25,0.9 --epochs 2"
    report = run(f"train {{0}}/rows.csv --label claims {flags} --out {{0}}/m")
    assert (report["loss"], report["metric"]) == ("quantile", "pinball")
    assert run("evaluate {0}/m {0}/rows.csv").keys() > {"pinball", "baseline_pinball", "coverage"}
    run("predict {0}/m {0}/rows.csv --out {0}/scored")
    scored = pd.concat(map(pd.read_csv, (tmp_path / "scored").glob("*.csv")))
    assert list(scored)[3:] == ["prediction", "quantile_0.25", "quantile_0.9"]
    np.testing.assert_allclose(scored.iloc[:, 4:], st.load(tmp_path / "m").predict(ROWS), 1e-6)


def test_a_job_file_names_an_offset_and_goes_on(run, tmp_path):
    job = 'data = "rows.csv"\nlabel = "claims"\nloss = "tweedie"\nvariance_power = 1.2\n'
    (tmp_path / "job.toml").write_text(job + 'offset = "Years"\nfeatures = ["x"]\nepochs = 2')
    first = run("train --config {0}/job.toml --out {0}/m")
    assert (first["columns"]["years"], first["metric"]) == ("offset", "tweedie_deviance")
    for words in ("--config {0}/job.toml", "{0}/rows.csv --epochs 1"):
        again = run(f"train {words} --initial {{0}}/m --out {{0}}/n --overwrite")
        assert again["columns"] == first["columns"]
        assert st.load(tmp_path / "n").fitted.table.label.power == 1.2
    assert run("evaluate {0}/n {0}/rows.csv")["tweedie_deviance"] > 0


def test_text_is_a_time_also_where_it_is_a_category_or_a_group(run, tmp_path):
    days = pd.date_range("2024-01-25", periods=12).strftime("%d.%m.%Y").repeat(10)
    ROWS.assign(day=days, quarter="2024Q1").to_parquet(tmp_path / "rows.parquet")
    train = "train {0}/rows.parquet --label claims --epochs 1 --overwrite --out {0}/m"
    for flags in ("--loss poisson", "--group day"):
        run(f"{train} {flags} --time day")
        events = st.load(tmp_path / "m").history.events
        assert any("the latest 20 rows by 'day as a time'" in x["message"] for x in events)
    assert "such as '2024Q1'" in run(f"{train} --time quarter", code=2)
    assert "leave out --loss" in run(f"{train} --initial {{0}}/m --loss mae", code=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss poisson --task classification", "--loss is for amounts"),
        ("--offset years", "--offset is for the loss 'poisson' or 'tweedie'"),
        ("--loss quantile --quantiles 0.9,0.1", "quantiles must rise"),
        ("--loss tweedie --variance-power 2", "In 36 of 120 rows, column 'claims' is out of range"),
    ],
)
def test_mistakes(run, flags, message):
    assert message in run(f"train {{0}}/rows.csv --label claims {flags} --out {{0}}/m", code=2)
