"""Optimizers, with PyTorch's names, argument order, defaults and formulas."""

from sparktrain.optim.adagrad import Adagrad
from sparktrain.optim.adam import Adam, AdamW
from sparktrain.optim.optimizer import Optimizer
from sparktrain.optim.schedules import ExponentialLR
from sparktrain.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "ExponentialLR", "Optimizer"]
