import numpy as np
import pytest

import sparktrain as st


def test_every_slot_gets_a_rank_and_results_come_in_order(spark):
    def work(group):
        total = group.all_reduce(np.full(3, group.rank + 1.0), st.Reduction.SUM)
        return group.rank, group.size, total.tolist()

    assert st.run(spark, work) == [(rank, 4, [10.0] * 3) for rank in range(4)]


def test_a_function_may_use_a_broadcast(spark):
    names = spark.sparkContext.broadcast(["a", "b"])
    assert st.run(spark, lambda group: names.value[group.rank], workers=2) == ["a", "b"]
    names.destroy()
    assert st.run(spark, lambda group: group.rank, workers=1) == [0]


def test_the_first_cause_is_raised_and_not_its_effect_on_a_peer(spark):
    def work(group):
        if group.rank == 1:
            raise KeyError("missing")
        group.barrier()

    with pytest.raises(st.WorkerError, match=r"^KeyError: 'missing'\n  on rank 1"):
        st.run(spark, work, workers=2)


def test_a_result_too_large_for_spark_is_refused(spark):
    with pytest.raises(st.ConfigurationError, match=r"5.0 MiB, but spark.driver.maxResultSize"):
        st.run(spark, lambda group: bytes(5 * 2**20), workers=1)


def test_a_function_that_holds_the_session_is_refused_on_the_driver(spark):
    with pytest.raises(st.ConfigurationError, match="'spark', a SparkSession"):
        st.run(spark, lambda group: spark.version, workers=2)


def test_bad_arguments(spark):
    with pytest.raises(st.ConfigurationError, match="needs 5 task slots"):
        st.run(spark, print, workers=5)
    with pytest.raises(st.ConfigurationError, match="needs a function"):
        st.run(spark, 3)
