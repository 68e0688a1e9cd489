"""Collective operations between the ranks of a job, for the trainer and for `st.run`."""

from sparktrain._util.arrays import SparseRows, VariableAggregation
from sparktrain.collective.cross_tower.ops import (
    AllReduceCrossTowerOps,
    CrossTowerOps,
    SingleDeviceReduceCrossTowerOps,
)
from sparktrain.collective.cross_tower.packers import (
    AggregateSmallTensors,
    BucketByBytes,
    ConcatenateAndSplit,
    NoPacking,
)
from sparktrain.collective.cross_tower.values import Device, Mirrored, PerDevice
from sparktrain.collective.cross_tower.variables import MirroredVariable, VariableSynchronization
from sparktrain.collective.group import Group
from sparktrain.collective.options import AllReduceOptions, Handle, Reduction

__all__ = [
    "AggregateSmallTensors",
    "AllReduceCrossTowerOps",
    "AllReduceOptions",
    "BucketByBytes",
    "ConcatenateAndSplit",
    "CrossTowerOps",
    "Device",
    "Group",
    "Handle",
    "Mirrored",
    "MirroredVariable",
    "NoPacking",
    "PerDevice",
    "Reduction",
    "SingleDeviceReduceCrossTowerOps",
    "SparseRows",
    "VariableAggregation",
    "VariableSynchronization",
]
