"""Triggers say when to stop, validate or checkpoint. Join them with `&` and `|`."""

from sparktrain.training.triggers import (
    EarlyStopping,
    EveryEpoch,
    EverySteps,
    MaxEpochs,
    MaxScore,
    MaxSteps,
    MaxTime,
    MinLoss,
    Trigger,
)

__all__ = [
    "EarlyStopping",
    "EveryEpoch",
    "EverySteps",
    "MaxEpochs",
    "MaxScore",
    "MaxSteps",
    "MaxTime",
    "MinLoss",
    "Trigger",
]
