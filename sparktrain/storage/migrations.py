"""All that sparktrain knows of earlier releases. A stored file is brought up to date as it opens.

Release 0.1.0 wrote format 1 at first, and later format 2. Today's models and checkpoints are in
format 3.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import pkgutil
import re
import sys
import types
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.fit.spec import TrainingSpec
from sparktrain.metrics import PRAUC, R2, ROCAUC, Metric
from sparktrain.metrics.summaries import Moments, ScoreCounts
from sparktrain.objective.objective import Objective
from sparktrain.objective.totals import MetricTotals, Totals
from sparktrain.pytorch.losses.loss import ModelLoss, TorchLoss
from sparktrain.pytorch.module import is_torch_module, torch_modules
from sparktrain.state.progress import UNRECORDED
from sparktrain.state.training import Snapshot, TrainingState

_OUTLINE = ("network", "loss", "optimizer", "list of metrics", "dtype", "seed", "training data")
_CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN = bool | int | float | str


def checkpoint_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest of a checkpoint in any format, as today's format would have it."""
    version, progress = manifest["format_version"], manifest["snapshot"]
    if version < 2:
        progress["epoch_step"] = progress.pop("position")
        progress["best_entry"] = UNRECORDED
        # Its batch plan was another, so the epoch starts its rows again.
        manifest["cut"] = None
    if version < 3:
        details = manifest.pop("identity")
        outline = {aspect: details.pop(aspect) for aspect in _OUTLINE if aspect in details}
        manifest["fingerprint"] = {"outline": outline, "details": details, "first_format": version}
        manifest = {"history_page": None, "frozen": None, "best": []} | manifest
    return manifest


def checkpoint_snapshot(stored: Snapshot, first: TrainingState, spec: TrainingSpec) -> Snapshot:
    """A checkpoint's snapshot, with the fit's `first` values of all that it didn't store.

    Format 1 has the frozen weights among the others, and lacks a loss's own parameters.
    """
    state = spec.frozen_apart(stored.state)
    state = replace(
        state,
        weights=first.weights | state.weights,
        best=state.best and first.weights | state.best,
        frozen=first.frozen | state.frozen,
        totals=checkpoint_totals(stored, spec.objective),
    )
    return Snapshot(stored.progress, state)


def checkpoint_totals(snapshot: Snapshot, objective: Objective) -> Array | None:
    """Formats 1 and 2 hold the totals of the losses and the metrics as plain sums, end to end.

    Format 1 doesn't say where those of several metrics end, so they count from the resume on.
    """
    stored, signature = snapshot.state.totals, snapshot.progress.signature
    if stored is None or stored[0] == -np.inf:
        return stored
    losses, rest = np.split(stored, [len(objective.zeros().losses)])
    sizes, metrics = signature.metric_sizes if signature else [len(rest)], objective.all_metrics
    if len(sizes) != len(metrics) or not rest.any():
        return Totals(losses).to_array()
    sums = np.split(rest, np.cumsum(sizes)[:-1])
    return Totals(losses, list(map(_metric_totals, metrics, sums))).to_array()


def _metric_totals(metric: Metric, sums: Array) -> MetricTotals:
    if type(metric).totals is R2.totals:
        weight, (errors, labels, squares) = float(sums[0]), sums[1:].reshape(3, -1)
        mean = labels / (weight or 1)
        return Moments(weight, mean, 0 * mean, np.maximum(squares - labels * mean, 0), errors)
    if isinstance(metric, ROCAUC | PRAUC) and type(metric).totals is ROCAUC.totals:
        # Histograms, with bins that are even in asinh(score / 0.05) from -8 to 8.
        negative, positive = sums.reshape(-1, 2, bins := metric.bins).swapaxes(0, 1)
        centers = 0.05 * np.sinh(16 * (np.arange(bins) + 0.5) / bins - 8)
        return ScoreCounts.of(bins, np.broadcast_to(centers, negative.shape), negative, positive)
    return sums


def hides_ids(first_format: int) -> bool:
    """Whether a fit hides a few ids in each step. One that began earlier goes on as it began."""
    return first_format >= 3


def details_in_format_2(spec: TrainingSpec) -> dict[str, Any]:
    """All that such a checkpoint knows beyond its outline: the layers and the code of torch.

    A role is left out if any part of it can't be described today as it was then.
    """
    roles = {
        "network": [_of_module(one.blueprint.module) for one in torch_modules(spec.network)],
        "loss": [_of_loss(one) for one in spec.objective.losses.values()],
    }
    return {
        f"{role}'s {aspect}": "; ".join(one[aspect] for one in parts if one)
        for role, parts in roles.items()
        for aspect in ("layers", _CODE)
        if None not in parts
    }


def _of_loss(loss: object) -> dict[str, str] | None:
    if isinstance(loss, ModelLoss):
        return _of_code(loss.count)
    if not isinstance(loss, TorchLoss):
        return {}
    if is_torch_module(function := loss._function):
        return _of_module(function, constants=True)
    return None if function is None else _of_code(function)


def _of_module(module: Any, *, constants: bool = False) -> dict[str, str] | None:
    """`constants` adds each layer's plain attributes and buffers, as a loss has its settings."""
    titles, code = [], {}
    for layer in module.modules():
        kind = type(layer)
        if hasattr(layer, "original_name") or hasattr(layer, "parametrizations"):
            return None
        # The rate of dropout may change, as the rate of learning may.
        arguments = "" if "Dropout" in kind.__name__ else _ADDRESS.sub("", layer.extra_repr())
        if constants:
            plain = {x: v for x, v in vars(layer).items() if isinstance(v, _PLAIN) and x[0] != "_"}
            plain |= {x: v.flatten()[:64].tolist() for x, v in layer.named_buffers(recurse=False)}
            plain.pop("training", None)
            arguments += ", ".join(f"{name}={value!r}" for name, value in plain.items())
        titles.append(f"{kind.__name__}({arguments})")
        if _is_users(forward := getattr(kind, "forward", None)):
            code[kind.__name__] = _digest(forward)
    return {"layers": " ".join(titles), _CODE: str(code)}


def _of_code(function: Any) -> dict[str, str]:
    settings = []
    while isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        settings += [f"{name}={x!r}" for name, x in given if isinstance(x, _PLAIN)]
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    function = function if hasattr(function, "__code__") else type(function).__call__
    code = _digest(function) if _is_users(function) else ""
    return {"layers": f"{name}({', '.join(settings)})", _CODE: code}


def _is_users(function: Any) -> bool:
    """A library's code changes with its version, and is still the same layer."""
    code = getattr(function, "__code__", None) if isinstance(function, types.FunctionType) else None
    return code is not None and "-packages" not in code.co_filename


def _digest(function: Any) -> str:
    """Of what it does. Comments, line numbers and the names of variables don't count."""
    defaults = (function.__defaults__ or ()) + tuple((function.__kwdefaults__ or {}).values())
    text = _stable_text((function.__code__, defaults))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _stable_text(value: Any) -> str:
    """It is the same in every process, which the `repr` of a set or an object is not."""
    if isinstance(value, types.CodeType):
        # The docstring is a constant too, but no instruction uses it.
        instructions = (one for one in dis.get_instructions(value) if one.opcode in dis.hasconst)
        constants = tuple(value.co_consts[one.arg or 0] for one in instructions)
        return _stable_text((value.co_code, value.co_names, constants))
    if isinstance(value, tuple):
        return f"({', '.join(map(_stable_text, value))})"
    if isinstance(value, frozenset):
        return _stable_text(tuple(sorted(map(_stable_text, value))))
    if isinstance(value, _PLAIN | bytes | complex | slice):
        return repr(value)
    return type(value).__name__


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
    "fit.objective": {"Traits": "objective.objective:OutputSignature"},
    "metrics.tabular": {
        name: f"tabular.metrics:{name}" for name in ("CommonestClassAccuracy", "LabelUnitsRMSE")
    },
    "nn.embedding": {"_Normal": "nn.embedding:Normal"},
    "tabular.piecewise": {"PiecewiseLinear": "tabular.layers:PiecewiseLinear"},
    "nn.piecewise": {"PiecewiseLinear": "tabular.layers:PiecewiseLinear"},
    "nn.torch_loss": {"TorchLoss": "pytorch.losses.loss:TorchLoss"},
    "nn.torch_module": {
        "TorchModule": "pytorch.module:TorchModule",
        "_gone": "pytorch.module:_gone",
    },
    "report.trackers": {
        "MLflow": "pyfunc:MLflow",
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
    "backends.pytorch.hooks": "pytorch.hooks",
    "backends.pytorch.inputs": "pytorch.inputs",
    "backends.pytorch.links": "pytorch.links",
    "backends.pytorch.loss": "pytorch.losses.loss",
    "backends.pytorch.module": "pytorch.module",
    "backends.pytorch.optimizer": "pytorch.optimizer",
    "backends.pytorch.optimizer_state": "pytorch.optimizer_state",
    "backends.pytorch.tensors": "pytorch.tensors",
    "backends.predictor": "inference.predictor",
    "spark.vocabularies": "runtime.vocabularies",
    "data.row_format": "data.shards.row_format",
}


def install_old_names() -> None:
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
