"""Layers and losses, with PyTorch's names, argument order, defaults and formulas."""

from sparktrain.nn.activations import ReLU
from sparktrain.nn.containers import Sequential
from sparktrain.nn.dropout import Dropout
from sparktrain.nn.linear import Linear
from sparktrain.nn.losses import CrossEntropyLoss, Loss, MSELoss
from sparktrain.nn.module import Buffer, Module, Parameter

__all__ = [
    "Buffer",
    "CrossEntropyLoss",
    "Dropout",
    "Linear",
    "Loss",
    "MSELoss",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
]
