import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim
from tests.problems import mlp


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"network": "mlp"}, "network must be something like"),
        ({"loss": nn.MSELoss}, "loss must be something like"),
        ({"optimizer": "adam"}, "optimizer must be something like"),
        ({"strategy": "ring"}, "strategy must be something like"),
        ({"metrics": [metrics.Accuracy()] * 2}, "already has a 'accuracy'"),
        ({"dtype": "float16"}, "dtype must be one of 'float32', 'float64', not 'float16'"),
        ({"seed": -1}, "seed must be a whole number from 0 up, not -1"),
        ({"network": nn.ReLU()}, "no parameter to train"),
    ],
)
def test_bad_arguments_are_refused_at_once(wrong, message):
    arguments = {"network": mlp(), "loss": nn.CrossEntropyLoss(), "optimizer": optim.Adam()}
    with pytest.raises(st.ConfigurationError, match=message):
        st.Trainer(**arguments | wrong)
