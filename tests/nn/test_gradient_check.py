import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn

X = np.random.default_rng(0).normal(size=(5, 4))


class Scales(nn.Module):
    def __init__(self, error=None):
        self.scale, self.error = nn.Parameter(4, 2.0), error

    def forward(self, x):
        self.x = x
        return x * self.scale.value

    def backward(self, grad):
        if self.error != "'scale'":
            self.scale.grad[...] = (grad * self.x).sum(axis=0)
        return grad if self.error == "the input" else grad * self.scale.value


def test_right_gradients_pass():
    sides = nn.Branches({"a": Scales(), "b": nn.Tanh()}, join="sum")
    assert nn.check_gradient(nn.Sequential(nn.Dropout(), nn.Residual(sides)), X) < 1e-8
    assert nn.check_gradient(nn.Embedding(4, 2), [1, 1, 3]) < 1e-8
    assert nn.check_gradient(nn.HuberLoss(), X, X[::-1]) < 1e-8


@pytest.mark.parametrize("error", ["'scale'", "the input"])
def test_a_wrong_gradient_is_named(error):
    with pytest.raises(st.ConfigurationError, match=f"gives {error} the gradient"):
        nn.check_gradient(Scales(error), X)
