"""PySpark's own checks decide which pandas and pyarrow are too old."""

import re
import sys
import warnings

import pandas as pd
import pyarrow as pa
import pyspark
import pytest

import sparktrain as st
from sparktrain.runtime.spark import installation
from sparktrain.runtime.spark.versions import arrow_calls, driver_problems
from tests.conftest import ROOT
from tests.problems import classes
from tests.runtime.fits import frame, trainer

IS_SPARK_3 = pyspark.__version__.startswith("3.")


def use_arrow(spark):
    return spark.range(1).mapInArrow(lambda batches: batches, "id long")


@pytest.mark.parametrize("library", [pd, pa], ids=["pandas", "pyarrow"])
def test_a_library_that_is_too_old_is_named_with_a_version_that_works(spark, monkeypatch, library):
    name = library.__name__
    monkeypatch.setattr(library, "__version__", "0.9.1")
    with pytest.raises(st.ConfigurationError) as raised, arrow_calls():
        use_arrow(spark)
    message = str(raised.value)
    assert f"PySpark {pyspark.__version__} needs {name} " in message
    assert f"has {name} 0.9.1" in message
    assert driver_problems() == [message]

    least = re.search(rf"pip install '{name}>=(.+)'", message)[1]
    monkeypatch.setattr(library, "__version__", least)
    assert driver_problems() == []
    with arrow_calls():
        use_arrow(spark)


def test_a_missing_pandas_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    (problem,) = driver_problems()
    assert "can't import it" in problem
    assert "pip install 'pandas>=" in problem


@pytest.mark.skipif(not IS_SPARK_3, reason="only PySpark 3 needs distutils")
def test_a_python_without_distutils_is_told_to_install_setuptools(monkeypatch):
    monkeypatch.setitem(sys.modules, "distutils.version", None)
    (problem,) = driver_problems()
    assert "pip install setuptools" in problem


def test_another_failed_import_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(pd, "__version__", "0.9.1")
    with pytest.raises(ModuleNotFoundError, match="no_such_module"), arrow_calls():
        import no_such_module  # noqa: F401


@pytest.mark.skipif(IS_SPARK_3, reason="PySpark 3 gives no warning")
def test_the_warning_about_pandas_3_is_left_out_of_our_calls_alone(spark, monkeypatch):
    monkeypatch.setattr(pd, "__version__", "3.0.0")
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        with arrow_calls():
            use_arrow(spark)
            with pytest.raises(FutureWarning):
                warnings.warn("something else", FutureWarning, stacklevel=1)
        with pytest.raises(FutureWarning, match="pandas"):
            use_arrow(spark)


def test_a_fit_and_scoring_explain_it_too(spark, monkeypatch):
    df = frame(spark, classes(10))
    model = trainer().fit(df, verbose=False)
    monkeypatch.setattr(pd, "__version__", "0.9.1")
    for call in (trainer().fit, model.evaluate):
        with pytest.raises(st.ConfigurationError, match=r"has pandas 0\.9\.1"):
            call(df)
    monkeypatch.setattr(pa, "__version__", "0.9.1")
    with pytest.raises(st.ConfigurationError, match=r"has pyarrow 0\.9\.1"):
        model.transform(df)


@pytest.mark.parametrize("version", ["3.4.4", "5.0.0.dev1"])
def test_a_pyspark_that_pip_would_have_refused_is_refused_by_a_fit(spark, monkeypatch, version):
    df = frame(spark, classes(10))
    monkeypatch.setattr(pyspark, "__version__", version)
    with pytest.raises(st.ConfigurationError, match=f"3.5 or 4, but this is PySpark {version}"):
        trainer().fit(df)


def test_the_releases_that_run_are_those_of_the_extra():
    installation.require_release("Spark", "3.5.1-amzn-0")
    (major, minor), (unknown, _) = installation.LEAST_RELEASE, installation.FIRST_UNKNOWN_RELEASE
    extra = f'spark = ["pyspark>={major}.{minor},<{unknown}"]'
    assert extra in (ROOT / "pyproject.toml").read_text()


def test_the_machines_spark_is_found_by_its_launcher(tmp_path, monkeypatch):
    for folder in ("spark/bin", "spark/jars", "links"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "spark/bin/spark-submit").touch(0o755)
    monkeypatch.delenv("SPARK_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "links"))
    assert installation.spark_home() is None
    (tmp_path / "links/spark-submit").symlink_to(tmp_path / "spark/bin/spark-submit")
    assert installation.spark_home() == tmp_path / "spark"
