import pickle

import numpy as np
import pytest
from pyspark import AccumulatorParam

import sparktrain as st


def test_zero_is_the_identity_and_adding_is_in_place():
    param, value = st.WeightAccumulator(), [np.arange(3.0), np.ones((2, 2), np.float32)]
    assert isinstance(param, AccumulatorParam)
    left = param.zero(value)
    first = left[0]
    assert param.addInPlace(left, value) is left
    assert left[0] is first
    for ours, theirs in zip(pickle.loads(pickle.dumps(left)), value, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_zero_travels_as_its_shapes():
    sent = pickle.dumps(st.WeightAccumulator().zero([np.ones((1000, 1000))]))
    assert len(sent) < 200
    assert pickle.loads(sent)[0].shape == (1000, 1000)


def test_tasks_add_lists_of_arrays(spark):
    total = spark.sparkContext.accumulator([np.ones(2), np.zeros((1, 2))], st.WeightAccumulator())
    numbers = spark.sparkContext.parallelize(range(10), 3)
    numbers.foreach(lambda n: total.add([np.full(2, n), np.ones((1, 2))]))
    assert [array.tolist() for array in total.value] == [[46, 46], [[10, 10]]]


@pytest.mark.parametrize("update", [[np.ones(1)], [np.ones(2)] * 2, None, [np.array(["a", "b"])]])
def test_a_mismatch_shows_when_read_and_breaks_no_other_accumulator(spark, update):
    context = spark.sparkContext
    total, count = (
        context.accumulator([np.zeros(2)], st.WeightAccumulator()),
        context.accumulator(0),
    )
    context.parallelize([update, [np.ones(2)]], 2).foreach(total.add)
    with pytest.raises(st.SparkTrainError, match="sum is lost"):
        list(total.value)
    context.parallelize(range(4), 2).foreach(count.add)
    assert count.value == 6
