"""PySpark's own checks decide which pandas and pyarrow are too old."""

import re
import sys
import warnings

import pandas as pd
import pyarrow as pa
import pyspark
import pytest

import sparktrain as st
from sparktrain.runtime.spark.versions import arrow_calls, driver_problems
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
