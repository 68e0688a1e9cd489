"""Losses in torch, as terms of an objective. Internal."""

from sparktrain.objective.runner import runner_for
from sparktrain.pytorch.losses.runner import TorchRunner
from sparktrain.pytorch.module import TorchModule

runner_for.register(TorchModule, TorchRunner)
