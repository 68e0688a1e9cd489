"""The module paths that pickles of earlier releases name, and what they are today.

A model's `code.pkl`, a saved estimator and a `Model` that its user pickled all hold such paths.
Whoever moves or renames a class that one of them can name adds it here.
"""

from __future__ import annotations

import pkgutil
import sys
import types
from typing import Any

# By the old module: each old name, and its home as "module:name" below `sparktrain`.
MOVED: dict[str, dict[str, str]] = {
    "checkpoint": {"Checkpoint": "storage.checkpoints:Checkpoint"},
    "collective.cross_tower": {
        name: f"collective.cross_tower.ops:{name}"
        for name in ("AllReduceCrossTowerOps", "CrossTowerOps", "SingleDeviceReduceCrossTowerOps")
    },
    "collective.packers": {
        name: f"collective.cross_tower.packers:{name}"
        for name in ("AggregateSmallTensors", "BucketByBytes", "ConcatenateAndSplit", "NoPacking")
    },
    "collective.values": {
        name: f"collective.cross_tower.values:{name}"
        for name in ("Device", "Mirrored", "PerDevice")
    },
    "collective.variables": {
        name: f"collective.cross_tower.variables:{name}"
        for name in ("MirroredVariable", "VariableSynchronization")
    },
    "data.tabular": {"TableEncoding": "tabular.encoding:TableEncoding"},
    "metrics.tabular": {
        name: f"tabular.metrics:{name}" for name in ("CommonestClassAccuracy", "LabelUnitsRMSE")
    },
    "nn.piecewise": {"PiecewiseLinear": "tabular.piecewise:PiecewiseLinear"},
    "nn.torch_loss": {"TorchLoss": "pytorch.loss:TorchLoss"},
    "nn.torch_module": {
        "TorchModule": "pytorch.module:TorchModule",
        "_gone": "pytorch.module:_gone",
    },
    "report.trackers": {
        "MLflow": "export.mlflow:MLflow",
        "TensorBoard": "report.tensorboard:TensorBoard",
    },
    "spark.accumulator": {
        "WeightAccumulator": "strategies.distbelief.accumulator:WeightAccumulator"
    },
    "spark.dist_belief": {"DistBelief": "strategies.distbelief.strategy:DistBelief"},
    "spark.ring": {"RingAllReduce": "strategies.ring.strategy:RingAllReduce"},
    "training": {},
    "training.predictor": {"Predictor": "inference.predictor:Predictor"},
    "training.stopwatch": {"Laps": "worker.timing:PhaseTimes"},
    "training.stragglers": {"DropStragglers": "strategies.stragglers:DropStragglers"},
    "training.triggers": {
        name: f"triggers:{name}"
        for name in (
            *("EarlyStopping", "EveryEpoch", "EverySteps", "MaxEpochs", "MaxScore", "MaxSteps"),
            *("MaxTime", "MinLoss", "Trigger", "_All", "_Any"),
        )
    },
}
# Modules that moved whole.
RENAMED = {
    "_arrays": "_util.arrays",
    "_described": "_util.described",
    "_position": "_util.position",
    "_trees": "_util.trees",
    "backends.pytorch.device_array": "pytorch.device_array",
    "backends.pytorch.devices": "pytorch.devices",
    "backends.pytorch.distributed": "pytorch.distributed",
    "backends.pytorch.edits": "pytorch.edits",
    "backends.pytorch.functions": "pytorch.functions",
    "backends.pytorch.hooks": "pytorch.hooks",
    "backends.pytorch.inputs": "pytorch.inputs",
    "backends.pytorch.links": "pytorch.links",
    "backends.pytorch.loss": "pytorch.loss",
    "backends.pytorch.module": "pytorch.module",
    "backends.pytorch.optimizer": "pytorch.optimizer",
    "backends.pytorch.optimizer_state": "pytorch.optimizer_state",
    "backends.pytorch.tensors": "pytorch.tensors",
    "backends.pytorch.terms": "pytorch.terms",
    "backends.pytorch.tree_storage": "pytorch.tree_storage",
    "backends.pytorch.twins": "pytorch.twins",
    "backends.predictor": "inference.predictor",
    "fit.objective": "objective.objective",
    "spark.vocabularies": "runtime.vocabularies",
    "data.row_format": "data.shards.row_format",
}


def install() -> None:
    """Make the old paths importable. A name is looked up only when a pickle asks for it."""
    for old, homes in (
        {name: {} for name in ("backends", "backends.pytorch", "spark", *RENAMED)} | MOVED
    ).items():
        path = f"sparktrain.{old}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = _finder(path, homes)
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, module)


def _finder(path: str, homes: dict[str, str]) -> Any:
    def find(name: str) -> Any:
        if (new := RENAMED.get(path.removeprefix("sparktrain."))) and not name.startswith("__"):
            return pkgutil.resolve_name(f"sparktrain.{new}:{name}")
        if name not in homes:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"sparktrain.{homes[name]}")

    return find
