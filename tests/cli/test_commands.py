import contextlib
import csv
import json
import resource
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli.app import app
from tests.tabular import test_encoder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    lines = [
        f"{n:04},{n % 10},{'ab'[n % 3 == 0]},{'Yes' if n % 10 > 4 or n % 3 == 0 else 'No'}"
        for n in range(300)
    ]
    (folder / "rows.csv").write_text("\n".join(["id,the.x,kind,Good", *lines]))
    return folder


@pytest.fixture(scope="module")
def command(folder):
    def run(words):
        result = CliRunner().invoke(app, words.format(folder).split())
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def trained(command):
    result = command(
        "train {0}/rows.csv --label good --ignore id --epochs 25 --out {0}/model --json"
    )
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_train(trained):
    assert trained["columns"] == {"the.x": "number", "kind": "category, 2 values"}
    assert (trained["task"], trained["classes"], trained["score"]) == (
        "classification",
        ["No", "Yes"],
        1,
    )


def test_evaluate_overlooks_letter_case_and_names_unknown_labels(command, folder, trained):
    text = (folder / "rows.csv").read_text()
    (folder / "upper.csv").write_text(text.upper())
    scores = json.loads(command("evaluate {0}/model {0}/upper.csv --json").stdout)
    assert (scores["rows"], scores["accuracy"]) == (300, 1)
    (folder / "dots.csv").write_text(text.replace("Yes", "Yes."))
    result = command("evaluate {0}/model {0}/dots.csv")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "has the labels ['Yes.']" in result.stderr
    (folder / "new.csv").write_text(text.replace(",a,", ",c,").replace(",b,", ",d,"))
    assert "No value of column 'kind'" in command("evaluate {0}/model {0}/new.csv").stderr


def test_predict_keeps_the_rows_and_overwrites_only_if_asked(command, folder, trained):
    words = "predict {0}/model {0}/rows.csv --out {0}/scored"
    assert command(words).exit_code == 0
    (part,) = (folder / "scored").glob("*.csv")
    rows = list(csv.DictReader(part.read_text().splitlines()))
    assert [row["id"] for row in rows] == [f"{n:04}" for n in range(300)]
    assert all(
        row["prediction"] == row["Good"] and float(row[f"probability_{row['Good']}"]) > 0.5
        for row in rows
    )
    assert (command(words).exit_code, part.exists()) == (2, True)
    assert command(f"{words} --overwrite").exit_code == 0


def predictions(folder):
    """Each row's names and values, in order, with the probabilities rounded."""
    (part,) = folder.glob("part-0*")
    if part.suffix == ".parquet":
        rows = pq.read_table(part).to_pylist()
    else:
        lines = part.read_bytes().decode().splitlines(keepends=True)
        rows = csv.DictReader(lines) if part.suffix == ".csv" else map(json.loads, lines)
    return [
        [(key, round(float(x), 5) if "probability" in key else x) for key, x in row.items()]
        for row in rows
    ]


def test_cells_go_out_as_they_came_in_but_no_formula_runs(by_either, command, folder, trained):
    notes = ["=1+1", "@x", "-1.234,5", "+5%", " a ", 'two\rlines "q"', "NA", "", "'=2", "-x"]
    with (folder / "cells.csv").open("w", newline="") as file:
        rows = [("=note", "KIND", "the.x"), *((note, "ev", "$3.0") for note in notes)]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    result = command(f"predict {{0}}/model {{0}}/cells.csv --out {{0}}/cells-{by_either} --json")
    assert json.loads(result.stdout)["rows"] == len(notes), result.stderr
    assert "No value of column 'kind' is known from training, such as 'ev'" in result.stderr
    found = predictions(folder / f"cells-{by_either}")
    expected = ["'=1+1", "'@x", *notes[2:-1], "'-x"]
    assert [row[:3] for row in found] == [
        [("'=note", note), ("KIND", "ev"), ("the.x", "$3.0")] for note in expected
    ]


@pytest.mark.slow
def test_spark_scores_as_the_driver_does(spark, command, folder, trained, monkeypatch):
    text = (folder / "rows.csv").read_text().replace("0001,1,a,No", "0001,1,a,")
    (folder / "gap.csv").write_text(text.replace("0002,2,a,No", '0002,"2,0",c,Yes'))
    words = "evaluate {0}/model {0}/gap.csv --json --skip-unlabelled"
    by_driver = command(words)
    monkeypatch.setattr("sparktrain.files.folders.MOST_DRIVER_BYTES", 0)
    by_spark = command(words)
    assert json.loads(by_spark.stdout) == pytest.approx(json.loads(by_driver.stdout))
    assert json.loads(by_spark.stdout)["rows"] == 299
    assert by_spark.stderr == by_driver.stderr
    assert "Skipped 1 rows" in by_spark.stderr
    assert "such as 'c'" in by_spark.stderr


@pytest.mark.slow
def test_spark_trains_as_the_driver_does(spark, command, folder):
    lines = [
        f"${n % 17}.5M,{'abc'[n % 3]},2024-03-10 {n % 24:02}:30,Aug-{60 + n % 40},{n % 17}.5"
        for n in range(200)
    ]
    (folder / "mixed.csv").write_text("\n".join(["gross,kind,at,since,y", *lines]))
    (folder / "small.toml").write_text("[network]\nhidden_layers = [4]\nmembers = 2")
    words = "train {0}/mixed.csv --config {0}/small.toml --label y --epochs 2 --workers 1 --json"
    reports = [
        json.loads(command(f"{words} {flags}").stdout)
        for flags in ("--out {0}/here", "--out {0}/there --master local")
    ]
    kinds = {name: role.split(",")[0] for name, role in reports[0]["columns"].items()}
    assert kinds == {"gross": "number", "kind": "category", "at": "timestamp", "since": "date"}
    assert reports[0]["columns"] == reports[1]["columns"]
    here, there = st.load(folder / "here"), st.load(folder / "there")
    for ours, theirs in zip(here.fitted.table.used, there.fitted.table.used, strict=True):
        assert ours == theirs
    for name, weight in here.weights.items():
        assert weight == pytest.approx(there.weights[name], abs=1e-4), name


def test_parquet_from_pandas_is_trained_on_and_scored(command, folder):
    frame = pd.DataFrame({"n": np.arange(60, dtype="uint8"), "kind": pd.Categorical([*"ab"] * 30)})
    frame = frame.assign(at=pd.date_range("2024-03-10", periods=60, freq="h"), y=frame.n > 30)
    frame.to_parquet(folder / "typed.parquet")
    result = command("train {0}/typed.parquet --label y --epochs 1 --out {0}/typed --json")
    assert json.loads(result.stdout)["classes"] == [False, True], result.stderr
    assert command("predict {0}/typed {0}/typed.parquet --out {0}/typed-scored").exit_code == 0
    assert command("predict {0}/typed {0}/typed.parquet --out {0}/typed.csv").exit_code == 0
    assert dict(predictions(folder / "typed.csv")[1])["at"] == "2024-03-10T01:00:00.000"
    scored = pd.read_parquet(folder / "typed-scored")
    assert scored["at"].tolist() == frame["at"].tolist()
    assert scored["prediction"].tolist() == list(st.load(folder / "typed").predict(frame))


def test_typed_values_are_written_as_text_that_others_can_read(command, folder, trained):
    extra = {"f": pa.array([0.1, np.nan], pa.float32()), "b": [b"ab", None]}
    pq.write_table(pa.table({"the.x": [1, 2], "kind": ["a", "b"], **extra}), folder / "f.parquet")
    for out, tenth in (("f.csv", "0.1"), ("f.jsonl", 0.1)):
        assert command(f"predict {{0}}/model {{0}}/f.parquet --out {{0}}/{out}").exit_code == 0
        first, second = map(dict, predictions(folder / out))
        assert (first["f"], first["b"], second["f"]) == (tenth, "YWI=", "NaN")


def test_importances(command, trained):
    rises = json.loads(command("importances {0}/model {0}/rows.csv --json").stdout)["importances"]
    assert list(rises) == ["the.x", "kind"]
    assert min(rises.values()) > 0.1


def test_a_small_file_needs_no_spark(folder, trained):
    script = f"""
import sys
sys.modules["pyspark"] = None
from sparktrain.cli.app import app
words = "train {folder}/rows.csv --label good --epochs 1 --out {folder}/quick"
assert not app(words.split(), standalone_mode=False)
for words in (["evaluate"], ["importances"], ["predict", "--out", "{folder}/alone"]):
    assert not app([*words, "{folder}/model", "{folder}/rows.csv"], standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert len(predictions(folder / "alone")) == 300


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["shared[1]", "shared.parquet", "shared.jsonl"])
def test_overwrite_replaces_only_earlier_predictions(
    spark, command, folder, trained, name, monkeypatch
):
    (out := folder / name / "notes").mkdir(parents=True)
    (out / "old.txt").write_text("mine")
    (out.parent / "part-one.csv").write_text("also mine")
    mine, parts, tables = contents(out.parent), [], []
    for hadoop in ("", "set", ""):  # the driver writes, then Spark, then the driver
        monkeypatch.setenv("HADOOP_CONF_DIR", hadoop)
        result = command(f"predict {{0}}/model {{0}}/rows.csv --out {{0}}/{name} --overwrite")
        assert result.exit_code == 0, result.stderr
        parts += out.parent.glob("part-0*")
        tables.append(predictions(out.parent))
    assert tables[0] == tables[1]
    assert contents(out.parent).keys() == {*mine, parts[-1], out.parent / "_SUCCESS"}
    assert mine.items() <= contents(out.parent).items()
    assert not list(out.parent.glob("_sparktrain*"))


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("file://{0}/input", "{0}/input", "own input"),
        ("{0}/input", "file:{0}/input", "own input"),
        ("{0}/input", "{0}/input/rows.csv", "is a file"),
        ("{0}/input", "{0}/table", "a table that is not predictions"),
    ],
)
def test_overwrite_never_deletes_an_input_or_another_table(
    command, folder, trained, data, out, message
):
    (folder / "input").mkdir(exist_ok=True)
    (folder / "input" / "rows.csv").write_text((folder / "rows.csv").read_text())
    (folder / "table").mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": [1]}), folder / f"table/part-00000-{'0' * 36}.parquet")
    before = contents(folder)
    result = command(f"predict {{0}}/model {data} --out {out} --overwrite")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert contents(folder) == before


@contextlib.contextmanager
def own_full_disk(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_earlier_predictions_outlive_a_write_that_fails(
    command, folder, trained, full_disk, monkeypatch
):
    words = "predict {0}/model {0}/rows.csv --out {0}/kept --overwrite"
    assert command(words).exit_code == 0
    before = contents(folder / "kept")
    for hadoop, limited in (("", own_full_disk), ("set", full_disk)):
        monkeypatch.setenv("HADOOP_CONF_DIR", hadoop)
        with limited(8000):
            said = command(words).stderr
        assert "File too large" in said
        assert contents(folder / "kept") == before


@pytest.mark.slow
def test_a_large_file_with_every_flag_for_tables(spark, command, folder, monkeypatch):
    pytest.importorskip("tensorboard")
    labels = ["AA", "Aa", "=1+1", "NA"]
    lines = [
        f"{n % 4}.{n:03},5;{n % 24}:00;word{n % 4} {n};{n};{labels[n % 4]}" for n in range(200)
    ]
    (folder / "wide.csv").write_text("\n".join(["sum;at;note;row;y", *lines]).replace("\n0.", "\n"))
    monkeypatch.setattr("sparktrain.files.folders.MOST_DRIVER_BYTES", 0)
    flags = "--text note --case-sensitive --class-weight NA=2,Aa=1 --thresholds 1,1,1,2"
    result = command(
        f"train {{0}}/wide.csv --label y {flags} --metric accuracy --tensorboard {{0}}/curves "
        "--epochs 25 --out {0}/wide --json"
    )
    report, label = json.loads(result.stdout), st.load(folder / "wide").fitted.table.label
    assert (report["classes"], report["columns"]["note"][:4]) == (sorted(labels), "text")
    assert (label.thresholds, label.metric) == ([1, 1, 1, 2], "accuracy")
    assert "Leave it out with --ignore" in result.stderr
    assert list((folder / "curves").rglob("events*"))
    assert command("predict {0}/wide {0}/wide.csv --out {0}/wide-scored").exit_code == 0
    rows = list(map(dict, predictions(folder / "wide-scored")))
    assert [row["prediction"] for row in rows] == ["AA", "Aa", "'=1+1", "NA"] * 50
    assert {"probability_AA", "probability_Aa"} < rows[0].keys()


@pytest.mark.slow
def test_a_job_file_with_a_flag_over_it(spark, command, folder):
    (folder / "job.toml").write_text(
        'data = "rows.csv"\nlabel = "the.x"\nout = "amounts"\nepochs = 1\ntask = "classification"\n'
        '[network]\nhidden_layers = [3]\nmembers = 1\n[optimizer]\nname = "sgd"\nlr = 0.1\n'
        '[strategy]\nname = "DistBelief"\nlocal_steps = 16\n'
    )
    result = command("train --config {0}/job.toml --task regression")
    assert "Held-out rmse" in result.stdout, result.stderr
    assert st.load(folder / "amounts").weights["fine.head.body.3.weight"].shape == (1, 1, 3)


@pytest.mark.parametrize(
    ("words", "job", "message"),
    [
        ("train {0}/rows.csv --label good --out {0}/model", "", "is not empty. Give --overwrite"),
        ("train {0}/rows.csv --label god --out {0}/x", "", "Did you mean 'Good'"),
        ("train {0}/nothing.csv --label good --out {0}/x", "", "does not exist"),
        ("train {0}/rows.csv --out {0}/x", "", "Give --label"),
        ("train --config {0}/bad.toml", "epoch = 3", "unknown key 'epoch'. Did you mean 'epochs'"),
        ("train --config {0}/bad.toml", "[network]\nlayers = [3]", "Did you mean 'hidden_layers'"),
        ("train --config {0}/bad.toml", "[network]\nhidden_layers = 3", "must be a list"),
        ("train --config {0}/bad.toml", 'epochs = "3"', "epochs must be a whole number"),
        ("train --config {0}/bad.toml", "epochs 3", "Could not read the job file"),
        ("train --config {0}/bad.toml", 'class_weight = "even"', "must be balanced, or weights"),
        ("train {0}/rows.csv --thresholds 0.5,half", "", "must be a number from 0 up, not 'half'"),
        ("train {0}/rows.csv --delimiter ;;", "", "must be one character"),
        ("train {0}/rows.csv --encoding base64", "", "--encoding base64 is unknown"),
        ("train {0}/rows.csv --label good --text id --numeric id --out {0}/x", "", "Choose one"),
        (
            "train {0}/rows.csv --label id --task regression --thresholds 1 --out {0}/x",
            "",
            "are for",
        ),
        ("predict {0}/model {0}/rows.csv --out {0} --overwrite", "", "own input"),
        ("evaluate {0}/x {0}/rows.csv", "", "holds no model"),
    ],
)
def test_a_mistake_is_one_line(command, folder, trained, words, job, message):
    (folder / "bad.toml").write_text(job)
    result = command(words)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "line", "problem"),
    [
        ("long.csv", lambda: "1," + "x" * 40 * 2**20, "is over 32 MiB long"),
        (
            "deep.jsonl",
            lambda: '{"a": ' + "[" * 900 + "]" * 900 + "}",
            "nests values more than 100",
        ),
    ],
    ids=["long", "deep"],
)
def test_a_line_that_would_kill_spark_is_refused(command, folder, name, line, problem):
    brackets_in_text = json.dumps({"a": '\\"' + "[" * 900, "b": [[0]] * 200})
    (folder / name).write_text(f"{brackets_in_text}\n{line()}\n")
    result = command(f"train {{0}}/{name} --label a --out {{0}}/never")
    assert result.exit_code == 2
    assert f"Line 2 of {folder / name} {problem}" in result.stderr


def test_a_model_of_raw_text_gets_the_text_as_it_is_in_the_file(command, folder):
    texts = ["N/A", "007", "", "  a, b  ", "some more words"]
    rows = [(text, "long" if len(text) > 5 else "short") for text in texts]
    trainer = st.Trainer(nn.Linear(1, 2), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    model = trainer.fit(
        df := pa.table({"note": texts, "size": [size for _, size in rows]}),
        features=["note"],
        label="size",
        collate=lambda batch: [[float(len(text.strip()))] for text in batch["note"]],
        verbose=False,
    )
    model.save(folder / "notes")
    with (folder / "notes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Note", "size"), *rows])
    result = command("evaluate {0}/notes {0}/notes.csv --trust --json")
    assert json.loads(result.stdout)["loss"] == pytest.approx(model.evaluate(df)["loss"])
    assert command("predict {0}/notes {0}/notes.csv --trust --out {0}/noted").exit_code == 0
    outputs = [json.loads(dict(row)["prediction"]) for row in predictions(folder / "noted")]
    assert outputs == pytest.approx(model.predict({"note": texts}))


@pytest.mark.parametrize("ignored", ["", "--ignore day"])
def test_time_holds_out_the_latest_spelled_dates(command, tmp_path, ignored):
    def train(days, more):
        lines = [f"{x:%d.%m.%Y},{n},{n % 7}" for x in days for n in range(5)]
        (tmp_path / "days.csv").write_text("\n".join(["Day,x,y", *lines]))
        flags = f"--label y --task regression --time day --epochs 1 {ignored} {more}"
        result = command(f"train {tmp_path}/days.csv {flags}")
        assert result.exit_code == 0, result.stderr
        return result.stdout

    days = pd.date_range("2024-01-20", periods=23)
    assert "the latest 15 rows by 'Day'" in train(days[:20], f"--out {tmp_path}/a")
    (tmp_path / "job.toml").write_text('time = "x"')
    again = f"--initial {tmp_path}/a --out {tmp_path}/b --config {tmp_path}/job.toml"
    assert "the latest 10 rows by 'Day'" in train(days[:22], again)


def test_predict_adds_contributions(command, folder, trained):
    result = command("predict {0}/model {0}/rows.csv --contributions --out {0}/why.parquet")
    assert result.exit_code == 0, result.stderr
    rows = pq.read_table(folder / "why.parquet").to_pandas()
    parts = rows[["base_value", "contribution_the.x", "contribution_kind"]]
    odds = rows.probability_Yes / rows.probability_No
    np.testing.assert_allclose(parts.sum(axis=1), np.log(odds), atol=1e-4)


def test_a_parquet_file_may_have_durations_and_structs(command, folder):
    at = np.arange(40)
    home = [{"city": "ab"[one % 2], "rooms": one % 5} for one in range(40)]
    rows = pa.table({"wait": at.astype("timedelta64[s]"), "home": home, "y": at / 2})
    pq.write_table(rows, folder / "nested.parquet")
    result = command("train {0}/nested.parquet --label y --epochs 1 --out {0}/nested --json")
    assert list(json.loads(result.stdout)["columns"]) == ["wait", "home.city", "home.rooms"]
    command("predict {0}/nested {0}/nested.parquet --out {0}/nested-scores.parquet")
    scores = pq.read_table(folder / "nested-scores.parquet")["prediction"]
    np.testing.assert_allclose(scores, st.load(folder / "nested").predict(rows), rtol=1e-6)


def test_a_trainers_encoder_reads_a_text_file(command, folder):
    model = test_encoder.fit(test_encoder.mixed_network(), test_encoder.MIXED, epochs=1)
    model.save(folder / "encoded")
    test_encoder.LATER.to_csv(folder / "people.csv", index=False)
    scores = json.loads(command("evaluate {0}/encoded {0}/people.csv --json").stdout)
    assert scores["loss"] == pytest.approx(model.evaluate(test_encoder.LATER)["loss"])
