"""What a command's paths mean where Spark's default file system is not this machine's disk."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.cli import site
from sparktrain.cli.app import app
from sparktrain.files import output
from sparktrain.storage.spark_defaults import resolve
from tests.files.reading import opened

ROWS = 40
TABLE = pd.DataFrame({"x": [n / ROWS for n in range(ROWS)], "y": [n / 8 for n in range(ROWS)]})


def run_command(words, status=0):
    result = CliRunner().invoke(app, [*words.split(), "--json"])
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) | {"said": result.stderr}


def write_rows(name, table=TABLE):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    {
        ".csv": lambda: table.to_csv(path, index=False),
        ".jsonl": lambda: table.to_json(path, orient="records", lines=True),
        ".libsvm": lambda: path.write_text("".join(f"{y} 1:{x}\n" for x, y in table.values)),
        ".parquet": lambda: table.to_parquet(path),
    }[path.suffix]()


def write_model(name, epochs=1):
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    model = trainer.fit(TABLE, features=["x"], label="y", epochs=epochs, verbose=False)
    model.save(f"file://{Path(name).absolute()}")
    return model


def scored_rows(folder):
    return sum(pd.read_parquet(part)["prediction"].count() for part in folder.glob("part-*"))


@pytest.fixture
def home(spark, tmp_path, monkeypatch):
    """The folder in which Spark takes a relative path to be. The working folder is another."""
    (here := tmp_path / "here [1]").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HADOOP_CONF_DIR", "set")
    table = tmp_path.name.replace("_", "-")  # Hadoop keeps a file system for each name
    user = spark.sparkContext.sparkUser()
    (home := tmp_path / "user" / user).mkdir(parents=True)
    settings = {
        "fs.defaultFS": f"viewfs://{table}/",
        f"fs.viewfs.mounttable.{table}.link./user": home.parent.as_uri(),
    }
    for name, value in settings.items():
        spark.conf.set(name, value)
    yield home
    for name in settings:
        spark.conf.unset(name)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("rows.parquet", "rows.parquet"),
        ("rows.csv", "rows.csv"),
        ("rows.jsonl", "rows.jsonl"),
        ("rows.libsvm", "rows.libsvm"),
        ("table/year=2024/rows.parquet", "table"),
        ("12:00.parquet", "./12:00.parquet"),
        ("rows.parquet", "r*.parquet"),
    ],
)
def test_spark_reads_a_local_file_from_this_machine(home, monkeypatch, name, data):
    monkeypatch.setattr("sparktrain.files.folders.MOST_DRIVER_BYTES", 0)
    write_rows(name)
    write_rows(home / name, TABLE[:3])
    with opened(data, ["label" if name.endswith("libsvm") else "y"]) as source:
        assert source.rows.count() == ROWS


@pytest.mark.slow
def test_other_paths_are_on_the_default_file_system(home):
    write_rows(home / "table/rows.parquet")
    write_model(home / "model")
    run_command("predict model table --out scored")
    assert (scored_rows(home / "scored"), list(Path().iterdir())) == (ROWS, [])

    uri = resolve("scored").location
    assert "own input" in run_command(f"predict model scored --out {uri}", status=2)["error"]
    shutil.copytree(home / "scored", home / "table/scored")
    words = f"predict model table --out {uri.replace('/scored', '/table/scored')} --overwrite"
    assert "would be read as rows" in run_command(words, status=2)["error"]


def test_a_model_is_this_machines_only_if_the_default_file_system_has_none(home):
    write_rows("rows.csv")
    ours = write_model("model").evaluate(TABLE)["loss"]
    assert run_command("evaluate model rows.csv")["loss"] == pytest.approx(ours)
    theirs = write_model(home / "model", epochs=5).evaluate(TABLE)["loss"]
    result = run_command("evaluate model rows.csv")
    assert result["loss"] == pytest.approx(theirs) != ours
    assert "Reading the model at viewfs://" in result["said"]
    assert "Reading rows.csv from this machine's disk. For Spark's" in result["said"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_predictions_that_stay_on_an_executors_disk_replace_nothing(
    spark, tmp_path, monkeypatch, kind
):
    def write_and_lose_a_part(frame, kind, path, mode):
        write(frame, kind, path, mode)
        min(Path(path).glob("part-*")).unlink()

    monkeypatch.setattr("sparktrain.runtime.base.Platform.is_local", False)
    rows = spark.range(6, numPartitions=2).selectExpr("'a\\n\\\"b' AS note", "id AS prediction")
    write, out = output._write_by_spark, tmp_path / "scored"
    output.SparkOutput(spark, str(out), overwrite=True).write(rows, kind, 6)
    before = sorted(out.iterdir())
    monkeypatch.setattr(output, "_write_by_spark", write_and_lose_a_part)
    with pytest.raises(st.StorageError, match="Only 3 of 6 predictions have arrived"):
        output.SparkOutput(spark, str(out), overwrite=True).write(rows, kind, 6)
    assert sorted(out.iterdir()) == before


@pytest.mark.slow
def test_a_job_files_relative_paths_are_beside_it_and_a_flags_are_sparks(home):
    write_rows("job/rows.parquet")
    Path("job/job.toml").write_text(
        'data = "rows.parquet"\nlabel = "y"\nout = "unused"\ncheckpoint = "saved"\nepochs = 1\n'
        "workers = 1\n[network]\nhidden_layers = [2]\nmembers = 1\n"
    )
    run_command("train --config job/job.toml --out model")
    assert {path.name for path in Path("job").iterdir()} == {"rows.parquet", "job.toml", "saved"}
    assert [path.name for path in home.iterdir()] == ["model"]


def test_json_is_read_where_caching_is_refused(home, spark, monkeypatch):
    refused = []

    def refuse(*_):
        refused.append(True)
        raise RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported")

    monkeypatch.setattr(type(spark.range(0)), "cache", refuse)
    write_rows(home / "rows.jsonl")
    with opened("rows.jsonl", ["y"]) as source:
        assert (source.rows.count(), refused) == (ROWS, [True])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("spark-defaults.conf", "spark.ui.enabled false\nspark.master   yarn\n", True),
        ("spark-defaults.conf", "spark.master = local[2]\n# spark.master yarn\n", False),
        ("spark-defaults.conf", "spark.hadoop.fs.defaultFS=hdfs://name", True),
        ("spark-env.sh", "export HADOOP_CONF_DIR=${HADOOP_CONF_DIR:-/etc/hadoop/conf}", True),
        ("spark-env.sh", "# - HADOOP_CONF_DIR=, to point Spark at Hadoop", False),
        ("core-site.xml", "<property>\n  <name>fs.defaultFS</name>", True),
    ],
)
def test_a_sites_files_show_a_cluster_before_spark_starts(
    tmp_path, monkeypatch, name, text, expected
):
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    assert not site.is_elsewhere({})
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / name).write_text(text)
    assert site.is_elsewhere({}) == expected
