"""Patterns of names in `optimizer=` and `frozen=`."""

import pytest

import sparktrain as st
from sparktrain import nn, optim
from tests.problems import mlp, spec_of

FIRST, OTHER = optim.SGD(0.1), optim.SGD(0.2)


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [
        ("*.bias", ["0.bias", "2.bias"]),
        ("0.*", ["0.weight", "0.bias"]),
        ("[2-9]", ["2.weight", "2.bias"]),
        ("?.w*", ["0.weight", "2.weight"]),
    ],
)
def test_a_pattern_freezes_what_it_matches_and_all_inside_that(frozen, expected):
    assert list(spec_of(mlp(), frozen=[frozen]).untrained) == expected


def test_a_pattern_matches_the_networks_own_parameters_too():
    assert list(spec_of(nn.Linear(5, 3), frozen=["*.bias"]).untrained) == ["bias"]


def test_the_first_match_wins():
    spec = spec_of(mlp(), optimizer={"*.bias": FIRST, "*": OTHER})
    rates = {name: one.lr for name, one in spec.optimizers.items()}
    assert rates == {"0.weight": 0.2, "0.bias": 0.1, "2.weight": 0.2, "2.bias": 0.1}
    with pytest.raises(st.ConfigurationError, match="gets no parameter"):
        st.Trainer(mlp(), loss=nn.MSELoss(), optimizer={"*": OTHER, "*.bias": FIRST}).fit(None)


@pytest.mark.parametrize("options", [{"frozen": ["*.bais"]}, {"optimizer": {"*.bais": FIRST}}])
def test_a_pattern_that_matches_nothing_is_refused(options):
    with pytest.raises(st.ConfigurationError, match=r"bais', which holds no parameter.*0\.bias"):
        spec_of(mlp(), **options)
