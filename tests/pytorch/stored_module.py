"""The class that the pickle in tests/fixtures/model-v2-torch names."""

import torch
from torch.nn.utils.parametrize import register_parametrization


class Stored(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.script = torch.jit.script(torch.nn.Linear(2, 2))
        self.head = register_parametrization(torch.nn.Linear(2, 1), "weight", torch.nn.Tanh())
        self.rough = torch.nn.Parameter(torch.tensor([0.1, 0.7]).half(), requires_grad=False)
        self.register_buffer("third", torch.tensor(1 / 3).bfloat16(), persistent=False)

    def forward(self, x, mask):
        hidden = self.script(x).masked_fill(mask, 1) * (1 - mask) + (mask + mask.flip(1))
        return self.head(hidden + self.rough / 3 + self.third / 7)
