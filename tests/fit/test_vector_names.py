"""`initial=` and the names of a Vector's elements."""

import pytest
from pyspark.ml.feature import VectorAssembler

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.ml import NeuralRegressor


@pytest.fixture
def assembled(spark):
    df = spark.range(50).selectExpr("rand(1) AS a", "rand(2) AS b", "rand(3) AS c")
    df = df.selectExpr("*", "3 * a - b AS label")
    return lambda *names: VectorAssembler(inputCols=list(names), outputCol="features").transform(df)


def test_an_element_may_be_renamed_but_not_moved(assembled, tmp_path):
    trainer = st.Trainer(nn.Linear(2, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    trainer.fit(assembled("a", "b"), verbose=False).save(tmp_path)
    first = st.load(tmp_path)
    with pytest.raises(
        st.ConfigurationError, match=r"'b' has the place 0, but for initial it had 1"
    ):
        trainer.fit(assembled("b", "a"), initial=first)
    second = trainer.fit(assembled("a", "c"), initial=first, verbose=False)
    with pytest.raises(st.ConfigurationError, match="'c' has the place 0"):
        trainer.fit(assembled("c", "b"), initial=second)


@pytest.mark.slow
def test_an_estimator_refuses_elements_that_have_moved(assembled):
    first = NeuralRegressor(epochs=1, members=1, verbose=False).fit(assembled("a", "b"))
    with pytest.raises(st.ConfigurationError, match="'b' has the place 0"):
        NeuralRegressor(initial=first).fit(assembled("b", "a"))
