import json
import os
import re
import subprocess
import sys
import venv
from dataclasses import replace

import pandas as pd
import pyspark
import pytest
from pyspark.sql import SparkSession

from sparktrain.cli import doctor, pythons
from sparktrain.cli.doctor import examine
from sparktrain.cli.pythons import Findings, Python
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.conftest import ROOT


@pytest.fixture
def session(spark):
    """One whose settings go with the test."""
    return spark.newSession()


@pytest.fixture
def findings():
    return Findings()


def having(host="node", **versions):
    usual = {"Python": "3.11.7", "numpy": "2.1.0", "pyarrow": "18.0.0", "pyspark": "4.0.1"}
    return Python(host, "/bin/python", usual | versions, {}, sees_marker=True)


def test_a_sound_cluster_has_every_fact_and_no_finding(session):
    before = set(os.listdir())
    report = examine(session)
    assert (report["problems"], report["notes"], report["ignored_settings"]) == ([], [], {})
    assert report["executors"] == [report["driver"]]
    for name in ("Python", "numpy", "pyarrow", "pandas", "pyspark"):
        assert re.search(rf"{name} \d", report["driver"])
    assert report["spark_folder"] == f"file:{report['driver_folder']}"
    assert report["shared_folder"] is True
    assert report["time_zone"] in report["text"]
    assert report["text"].endswith("No problem found.")
    assert set(os.listdir()) == before
    json.dumps(report)


def test_it_tells_which_path_executors_take(session, monkeypatch):
    session.conf.set("spark.sparktrain.kernels", "true")
    assert re.search(r"kernels +compiled \((avx2|avx512|portable)\)", examine(session)["text"])
    monkeypatch.setattr("sparktrain.kernels.library.compiled_files", list)
    report = examine(session)
    assert report["kernels"] == "numpy"
    assert "python -m sparktrain.kernels" in report["notes"][0]
    session.conf.set("spark.sparktrain.kernels", "false")
    assert "spark.sparktrain.kernels is false" in examine(session)["kernels"]


def test_another_python_on_executors_is_a_problem_with_both_versions(session, monkeypatch):
    monkeypatch.setattr(session.sparkContext, "pythonVer", "3.1")  # which Spark sends with a task
    report = examine(session)
    (problem,) = report["problems"]
    assert re.search(rf"3(\.|, ){sys.version_info.minor}\b.* 3\.1\b", problem)
    assert "spark.pyspark.python" in problem
    assert f"Problem: {problem}" in report["text"]


def test_a_driver_whose_pandas_is_too_old_still_hears_of_its_executors(session, monkeypatch):
    monkeypatch.setattr(pd, "__version__", "0.9.1")
    report = examine(session)
    (problem,) = report["problems"]
    assert "has pandas 0.9.1" in problem
    assert "pandas 0.9.1" not in report["executors"][0]
    assert "Note: The driver has pandas 0.9.1, and executors have " in report["text"]


@pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="PySpark 3 gives no warning")
def test_pandas_3_is_only_a_note(findings, monkeypatch):
    monkeypatch.setattr(pd, "__version__", "3.0.0")
    pythons.check_driver(findings, having(), "4.0.1", is_connect=False)
    assert findings.problems == []
    assert ["pandas >= 3" in note for note in findings.notes] == [True]


@pytest.mark.parametrize(
    ("spark_version", "is_connect", "problems", "notes"),
    [("4.0.0-amzn-1", False, 0, 0), ("3.5.1", False, 1, 0), ("4.1.0", True, 0, 1)],
)
def test_pyspark_against_spark(findings, spark_version, is_connect, problems, notes):
    pythons.check_driver(findings, having(), spark_version, is_connect)
    assert (len(findings.problems), len(findings.notes)) == (problems, notes)
    for text in findings.problems + findings.notes:
        assert f"pyspark=={spark_version[:3]}.*" in text


def test_executors_libraries_are_problems_only_below_our_least(findings):
    old = [having(host, pyarrow="9.0.0") for host in ("b", "a", "a")]
    pythons.check_executors(findings, having(), [*old, having("c", numpy="1.26.4")])
    (problem,) = findings.problems
    assert problem.startswith("On a and 1 more, /bin/python has pyarrow 9.0.0. Install pyarrow 14")
    assert "numpy 2.1.0, and executors have 1.26.4 and 2.1.0" in findings.notes[0]


def test_executors_need_neither_pandas_nor_the_drivers_minor_versions(findings):
    pythons.check_executors(findings, having(pandas="2.3.0"), [having(numpy="2.3.1")])
    assert (findings.problems, findings.notes) == ([], [])


def test_the_least_versions_are_those_that_we_require():
    required = (ROOT / "pyproject.toml").read_text()
    for library, least in pythons.NEEDED_ON_EXECUTORS.items():
        assert f'"{library}>={least}"' in required


def test_a_core_setting_that_came_too_late_is_a_note(session, findings, monkeypatch):
    monkeypatch.setattr(SparkSession, "_instantiatedSession", session)
    late = {"spark.dynamicAllocation.enabled": "true", "spark.task.cpus": "1"}  # 1 is in force
    assert SparkSession.builder.config(map=late).getOrCreate() is session
    doctor.check_core_settings(findings, SparkRuntime(session))
    assert findings.facts["ignored_settings"] == {
        "spark.dynamicAllocation.enabled": {"session": "true", "context": "false"}
    }
    (note,) = findings.notes
    assert note.startswith("spark.dynamicAllocation.enabled is true in the session")


@pytest.mark.parametrize(("zone", "problems"), [("PST", 0), ("GMT+8", 0), ("SystemV/EST5", 1)])
def test_a_time_zone_is_tried_on_executors(session, findings, zone, problems):
    session.conf.set("spark.sql.session.timeZone", zone)
    doctor.check_time_zone(findings, SparkRuntime(session), tasks=1)
    assert len(findings.problems) == problems
    assert all(f"time zone, {zone}:" in problem for problem in findings.problems)


def test_a_default_file_system_that_is_not_the_drivers_disk(session, findings, tmp_path):
    session.conf.set("fs.defaultFS", "viewfs://site/")
    session.conf.set("fs.viewfs.mounttable.site.link./user", tmp_path.as_uri())
    doctor.check_default_folders(findings, SparkRuntime(session))
    assert findings.facts["spark_folder"].startswith("viewfs://site/user/")
    assert findings.notes == []  # models and checkpoints go there through Spark

    doctor.check_shared_folder(findings, [replace(having(), sees_marker=False)])
    assert (findings.facts["shared_folder"], findings.notes) == (False, [])


def test_a_default_file_system_that_does_not_open_is_a_note(session, findings):
    session.conf.set("fs.defaultFS", "unheard://of/")
    doctor.check_default_folders(findings, SparkRuntime(session))
    assert findings.facts["spark_folder"] is None
    assert ["unheard" in note for note in findings.notes] == [True]


def test_executors_that_do_not_see_the_drivers_folder(session, findings):
    with doctor.marker_file(findings) as marker:
        assert os.path.exists(marker)
    (row,) = pythons.descriptions(session, 1, marker).collect()  # the file is gone by now
    doctor.check_default_folders(findings, SparkRuntime(session))
    doctor.check_shared_folder(findings, [Python.of(row.text)])
    assert findings.facts["shared_folder"] is False
    assert ["does not see the driver's folder" in note for note in findings.notes] == [True]


@pytest.mark.cluster
def test_executors_without_numpy_and_pyarrow_are_named(tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    python = str(tmp_path / "empty/bin/python")
    done = subprocess.run(
        [sys.executable, "-m", "sparktrain", "doctor", "--master", "local[1]", "--json"],
        env=os.environ | {"PYSPARK_PYTHON": python},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert (done.returncode, done.stderr) == (1, "")
    numpy, pyarrow = json.loads(done.stdout)["problems"]
    assert f"{python} can't import numpy" in numpy
    assert f"{python} can't import pyarrow" in pyarrow
