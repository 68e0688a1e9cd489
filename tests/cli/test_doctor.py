import importlib.util
import json
import os
import re
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyspark
import pytest
from pyspark.sql import SparkSession

from sparktrain.cli.doctor import examine, folders, pythons, settings, trials
from sparktrain.cli.doctor.findings import Findings
from sparktrain.cli.doctor.pythons import Python
from sparktrain.runtime.spark.runtime import SparkRuntime
from tests.cli.test_paths import run_command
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


@pytest.mark.slow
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
    settings.check_core_settings(findings, SparkRuntime(session))
    assert findings.facts["ignored_settings"] == {
        "spark.dynamicAllocation.enabled": {"session": "true", "context": "false"}
    }
    (note,) = findings.notes
    assert note.startswith("spark.dynamicAllocation.enabled is true in the session")


@pytest.mark.parametrize(("zone", "problems"), [("PST", 0), ("GMT+8", 0), ("SystemV/EST5", 1)])
def test_a_time_zone_is_tried_on_executors(session, findings, zone, problems):
    session.conf.set("spark.sql.session.timeZone", zone)
    trials.check_time_zone(findings, SparkRuntime(session), tasks=1)
    assert len(findings.problems) == problems
    assert all(f"time zone, {zone}:" in problem for problem in findings.problems)


def test_a_default_file_system_that_is_not_the_drivers_disk(session, findings, tmp_path):
    session.conf.set("fs.defaultFS", "viewfs://site/")
    session.conf.set("fs.viewfs.mounttable.site.link./user", tmp_path.as_uri())
    folders.check_default_folders(findings, SparkRuntime(session))
    assert findings.facts["spark_folder"].startswith("viewfs://site/user/")
    assert findings.notes == []  # models and checkpoints go there through Spark

    folders.check_shared_folder(findings, [replace(having(), sees_marker=False)])
    assert (findings.facts["shared_folder"], findings.notes) == (False, [])


def test_a_default_file_system_that_does_not_open_is_a_note(session, findings):
    session.conf.set("fs.defaultFS", "unheard://of/")
    folders.check_default_folders(findings, SparkRuntime(session))
    assert findings.facts["spark_folder"] is None
    assert ["unheard" in note for note in findings.notes] == [True]


def test_executors_that_do_not_see_the_drivers_folder(session, findings):
    with folders.marker_file(findings) as marker:
        assert os.path.exists(marker)
    (row,) = pythons.descriptions(session, 1, marker).collect()  # the file is gone by now
    folders.check_default_folders(findings, SparkRuntime(session))
    folders.check_shared_folder(findings, [Python.of(row.text)])
    assert findings.facts["shared_folder"] is False
    assert ["does not see the driver's folder" in note for note in findings.notes] == [True]


def test_torch_on_the_driver_alone_is_a_note(findings):
    assert Python.here().has_torch == bool(importlib.util.find_spec("torch"))
    driver = replace(having("driver"), has_torch=True)
    pythons.check_executors(findings, driver, [driver])
    assert findings.notes == []
    pythons.check_executors(findings, driver, [driver, having("bare")])
    assert ["Python on bare has not" in note for note in findings.notes] == [True]


@pytest.mark.slow
def test_a_server_of_too_old_a_release_is_a_problem(session, monkeypatch):
    monkeypatch.setattr(SparkSession, "version", "3.4.1")
    assert "needs Spark 3.5 or 4, but this is Spark 3.4.1" in examine(session)["problems"][-1]


YARN, PODS = "master=yarn", "master=k8s://https://127.0.0.1:6443"
ROOMY = f"{YARN} executor.memoryOverhead=2g"
POLLED = f"{ROOMY} nodemanager.resource.memory.enforced=false"


@pytest.mark.parametrize(
    ("given", "problem", "note"),
    [
        ("master=spark://host:7077 executor.cores=8", "", ""),
        (f"{YARN} executor.cores=4", "384 MiB outside its heap for 4 task slots.*Overhead=5g", ""),
        (f"{PODS} executor.cores=8 executor.memory=8g", "819 MiB .*Overhead=10g", ""),
        (f"{YARN} executor.cores=4 executor.memoryOverhead=5g", "", ""),
        (f"{YARN} executor.cores=4 task.cpus=4", "", "for 1 task slot, which suits a small fit"),
        (f"{YARN} sparktrain.memory=128m", "", ""),
        (f"{YARN} executor.pyspark.memory=1g", "", ""),
        (f"{PODS} executor.memory=4g kubernetes.memoryOverheadFactor=0.4", "", ""),
        (f"{YARN} executor.memory=4g kubernetes.memoryOverheadFactor=0.4", "", "409 MiB"),
        (f"{POLLED} executor.cores=2 sparktrain.memory=512m", "6.3 GiB of virtual.*head=3g", ""),
        (f"{POLLED} executor.cores=2 sparktrain.memory=512m executor.memoryOverhead=3g", "", ""),
        (f"{POLLED} nodemanager.vmem-pmem-ratio=1", "3.0 GiB of virtual", ""),
        (f"{POLLED} nodemanager.vmem-pmem-ratio=1 nodemanager.vmem-check-enabled=false", "", ""),
        (f"{ROOMY} nodemanager.vmem-pmem-ratio=1", "", ""),
        (f"{ROOMY} decommission.enabled=true shuffle.service.enabled=true", "", "does nothing"),
        (f"{ROOMY} decommission.enabled=true", "", ""),
        (f"{PODS} sparktrain.memory=1m kubernetes.allocation.recoveryMode.enabled=true", "", "one"),
        ("master=spark://host:7077 decommission.enabled=true shuffle.service.enabled=true", "", ""),
    ],
)
def test_settings_that_spark_accepts(findings, given, problem, note):
    pairs = dict(pair.split("=") for pair in given.split())
    conf = {f"spark.{name}": value for name, value in pairs.items()}
    hadoop = {"yarn.nodemanager.resource.memory.enforced": "true"}
    hadoop |= {f"yarn.{name}": value for name, value in pairs.items()}
    settings.check_setup(findings, settings.Setup(conf, hadoop.get))
    for expected, found in ((problem, findings.problems), (note, findings.notes)):
        assert [bool(re.search(expected, one)) for one in found] == [True] * bool(expected), found


@pytest.mark.parametrize("name", ["yarn", "kubernetes"])
def test_our_own_properties_give_no_finding(findings, name):
    text = (ROOT / f"conf/{name}.properties").read_text()
    conf = {"spark.master": "k8s://host"} | dict(re.findall(r"(?m)^#?(spark\.\S+) +(.+)$", text))
    hadoop = {"yarn.nodemanager.resource.memory.enforced": "false"}
    settings.check_setup(findings, settings.Setup(conf, hadoop.get))
    assert (findings.problems, findings.notes) == ([], [])


def test_hadoops_settings_are_the_sessions(session):
    session.conf.set(name := "yarn.nodemanager.vmem-pmem-ratio", " 5 ")
    hadoop = settings.setup_of(SparkRuntime(session)).hadoop
    assert (hadoop(name, "2.1"), hadoop("unheard.of", "usual")) == ("5", "usual")


@pytest.mark.slow
def test_a_path_that_cannot_be_written_is_a_problem(spark, configured, tmp_path):
    (tmp_path / "file").write_text("in the way")
    with configured(timeout="20s", queueTimeout="60s"):  # doctor sets these, and this unsets them
        words = f"doctor --out {tmp_path}/model --checkpoint {tmp_path}/file/run"
        report = run_command(words, status=1)
    assert [problem.split()[0] for problem in report["problems"]] == ["--checkpoint:"]
    assert (report["out"], list(tmp_path.glob("model/*"))) == (f"{tmp_path}/model", [])


def test_a_path_that_does_not_outlast_the_driver(spark, findings, tmp_path, monkeypatch):
    paths = {"out": f"{tmp_path}/model", "checkpoint": f"file://{tmp_path}/volume/run"}
    folders.check_outputs(findings, paths)
    assert (findings.problems, findings.notes) == ([], [])

    monkeypatch.chdir(tmp_path)
    spark.sparkContext._conf.set("spark.submit.deployMode", "cluster")
    try:
        folders.check_outputs(findings, paths)
        monkeypatch.setattr(Path, "is_mount", lambda path: path.name in ("", "volume"))
        folders.check_outputs(mounted := Findings(), paths)
    finally:
        spark.sparkContext._conf.set("spark.submit.deployMode", "client")
    assert ["goes when the job ends" in problem for problem in findings.problems] == [True]
    assert ["not on a mounted volume" in note for note in findings.notes] == [True]
    assert (mounted.problems, mounted.notes) == (findings.problems, [])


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
