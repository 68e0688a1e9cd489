"""A loss module's buffers and attributes change as they would in a plain loop."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.oracle import STEPS, WAYS, ours, theirs
from tests.pytorch.test_torch_optimizer import stored

RNG = np.random.default_rng(0)
TABLE = {"x": RNG.normal(size=(23, 3)), "label": RNG.normal(size=(23, 1))}
X, Y = map(torch.tensor, TABLE.values())


class Normalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("usual", torch.ones((), dtype=torch.float64))

    def forward(self, out, y):
        error = F.mse_loss(out, y)
        self.usual.lerp_(error.detach(), 0.5)
        return error / self.usual


class Centered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.ones(1, dtype=torch.float64))

    def forward(self, out, y):
        errors = (out - self.center - y).square()
        self.center = (self.center + out.detach().mean(0)) / 2
        return errors.mean()


class Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, out, y):
        self.calls += 1
        return F.mse_loss(out, y) + self.calls / 4 * out.square().mean()


@pytest.mark.filterwarnings("ignore:The objective needs the whole")
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("kind", [Normalized, Centered, Annealed])
def test_it_changes_once_in_a_step_and_outlasts_a_resume(kind, way, tmp_path):
    module, loss = torch.nn.Linear(3, 1).double(), kind()
    start = stored(ours(module, kind(), TABLE, epochs=STEPS - 1, validation=TABLE, **way), tmp_path)
    weights = ours(module, kind(), TABLE, start=start, validation=TABLE, **way).final_weights
    trained, _ = theirs(module, lambda net: loss(net(X), Y))
    for name, wanted in (trained.state_dict() | loss.state_dict(prefix="loss.")).items():
        np.testing.assert_allclose(weights[name], wanted, 0, 1e-10, err_msg=name)
