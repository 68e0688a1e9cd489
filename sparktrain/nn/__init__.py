"""Layers and losses, with PyTorch's names, argument order, defaults and formulas."""

from sparktrain.nn.activations import GELU, Identity, ReLU, Sigmoid, SiLU, Tanh
from sparktrain.nn.containers import Branches, Residual, Sequential
from sparktrain.nn.dropout import Dropout
from sparktrain.nn.embedding import Embedding, EmbeddingBag, Normal
from sparktrain.nn.gradient_check import check_gradient
from sparktrain.nn.images import AvgPool2d, Conv2d, MaxPool2d
from sparktrain.nn.in_batch import InBatchSoftmaxLoss
from sparktrain.nn.linear import CrossNetwork, FanInUniform, Linear
from sparktrain.nn.losses import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    L1Loss,
    Loss,
    MSELoss,
    PinballLoss,
    PoissonNLLLoss,
    TweedieLoss,
)
from sparktrain.nn.module import Buffer, Module, Parameter
from sparktrain.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from sparktrain.nn.shapes import Flatten, Unflatten

__all__ = [
    "GELU",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Branches",
    "Buffer",
    "Conv2d",
    "CrossEntropyLoss",
    "CrossNetwork",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "FanInUniform",
    "Flatten",
    "HuberLoss",
    "Identity",
    "InBatchSoftmaxLoss",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "Loss",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "Normal",
    "Parameter",
    "PinballLoss",
    "PoissonNLLLoss",
    "ReLU",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "TweedieLoss",
    "Unflatten",
    "check_gradient",
]
