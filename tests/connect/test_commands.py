"""The command line from the `pyspark-client` package, on a machine with no Java."""

import json
import sys
from pathlib import Path

import pytest

from tests.cli.test_paths import ROWS, scored_rows, write_rows
from tests.cluster.test_install import run
from tests.conftest import ROOT

pytestmark = [pytest.mark.connect, pytest.mark.timeout(400)]
CLIENT = Path(sys.prefix, "client")  # see the Makefile


def test_it_trains_and_predicts_with_the_clients_own_files(spark, tmp_path):
    def command(words):
        return run(
            *(sys.executable, "-m", "sparktrain", *words.split(), "--json"),
            cwd=tmp_path,
            PYTHONPATH=f"{CLIENT}:{ROOT}",
            SPARK_REMOTE=f"sc://{spark.client._builder.endpoint}",
            JAVA_HOME="/nowhere",
        )

    assert (CLIENT / "pyspark").is_dir(), "`make test-connect` installs it"
    write_rows(tmp_path / "rows.parquet")
    trained = command("train rows.parquet --label y --epochs 1 --workers 1 --out model")
    assert json.loads(trained.stdout)["columns"] == {"x": "number"}
    command("predict model rows.parquet --out here")
    write_rows(tmp_path / "rows.jsonl")
    command("predict model *.jsonl --out there.parquet")  # which the server reads and writes
    assert scored_rows(tmp_path / "here") == scored_rows(tmp_path / "there.parquet") == ROWS
