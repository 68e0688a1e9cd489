"""Torch modules and optimizers, and what plain PyTorch makes of them. Workers import this."""

import copy
import os
import signal
from pathlib import Path

import pytest

import sparktrain as st
from sparktrain import nn
from tests.problems import classes, torch_steps

torch = pytest.importorskip("torch")

TABLE = classes(48)


def network(*middle):
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 8), torch.nn.LayerNorm(8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers, *middle).double()


def grouped_adamw(module):
    matrices = [one for one in module.parameters() if one.ndim > 1]
    others = [one for one in module.parameters() if one.ndim <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.03}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)


def one_cycle(optimizer, total_steps):
    """It changes the betas too."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1], total_steps=total_steps)


def adafactor(module):
    return torch.optim.Adafactor(module.parameters(), lr=0.05, weight_decay=0.1)


RECIPES = {
    "AdamW": st.TorchOptimizer(grouped_adamw, scheduler=one_cycle),
    "Adafactor": st.TorchOptimizer(adafactor),
}


def trainer_of(module, optimizer, **options):
    defaults = {"loss": nn.CrossEntropyLoss(), "dtype": "float64"}
    module = module if isinstance(module, nn.Module) else st.TorchModule(module)
    return st.Trainer(module, optimizer=optimizer, **defaults | options)


def arrays_of(module):
    return {name: one.numpy() for name, one in module.state_dict().items()}


def plain_loop(module, recipe, steps, *, table=TABLE, **options):
    """`torch_steps` on a copy of `module`, with what a `TorchOptimizer` makes."""
    module = copy.deepcopy(module)
    optimizer = recipe.optimizer(module)
    scheduler = recipe.scheduler and recipe.scheduler(optimizer, steps)
    return torch_steps(module, optimizer, table, steps, scheduler=scheduler, **options)


class DiesOnce(torch.nn.Module):
    """Kills the first process that reaches its `call`th pass, and leaves a file to say so."""

    def __init__(self, call, path):
        super().__init__()
        self.left, self.path = call, str(path)

    def forward(self, x):
        self.left -= 1
        if not self.left:
            try:
                Path(self.path).touch(exist_ok=False)
            except FileExistsError:
                return x
            os.kill(os.getpid(), signal.SIGKILL)
        return x
