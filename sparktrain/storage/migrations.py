"""All that sparktrain knows of earlier releases. A stored file is brought up to date as it opens.

Release 0.1.0 wrote format 1 at first, and later format 2. Today's models are in format 3,
and checkpoints in format 4.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib
import importlib.abc
import io
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.described import built_in_classes, from_json, to_json
from sparktrain.data.columns import ColumnFacts, Encoding, RawEncoding
from sparktrain.fit.spec import TrainingSpec
from sparktrain.metrics import PRAUC, R2, ROCAUC, Metric
from sparktrain.metrics.summaries import Moments, ScoreCounts
from sparktrain.nn import Normal
from sparktrain.objective.objective import Objective, OutputSignature
from sparktrain.objective.totals import MetricTotals, Totals
from sparktrain.pytorch.losses.loss import ModelLoss, TorchLoss
from sparktrain.pytorch.module import TorchModule, is_torch_module, torch_modules
from sparktrain.pytorch.template import Template
from sparktrain.pytorch.tensors import tensor_at
from sparktrain.state.arrays import DrawnArray, load
from sparktrain.state.progress import UNRECORDED
from sparktrain.state.safetensors import list_arrays
from sparktrain.state.training import Section, Snapshot, StateKey, TrainingState
from sparktrain.storage.array_files import hold_file
from sparktrain.storage.folder import Folder
from sparktrain.storage.pickling import public_object
from sparktrain.worker.timing import PhaseTimes

_ABSENT, _FROZEN_FOLDER = ".absent", "frozen"
_OUTLINE = ("network", "loss", "optimizer", "list of metrics", "dtype", "seed", "training data")
_CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN = bool | int | float | str
_FLOATS = "float16", "bfloat16", "float32", "float64"
_ADDITIONS = "add", "add_", "__add__", "__radd__", "__iadd__"
_SURELY_BOOLEAN = "eq", "ne", "gt", "ge", "lt", "le", "bool", "invert", "logical_not", "to", "type"

# The modules that old pickles name: those that have gone, and those that have lost a name.
_GONE_MODULES = """
    _arrays _described _position backends backends.predictor backends.pytorch
    backends.pytorch.loss backends.pytorch.module backends.pytorch.optimizer checkpoint
    collective.packers collective.values collective.variables data.tabular fit.objective
    metrics.tabular ml.network ml.neural ml.neural_models nn.piecewise nn.torch_loss
    nn.torch_module report.trackers spark spark.accumulator spark.dist_belief spark.ring spark.run
    spark.vocabularies tabular.known tabular.metrics tabular.piecewise training
    training.predictor training.stopwatch training.stragglers training.triggers
"""
_CHANGED_MODULES = "collective.cross_tower", "export.mlflow", "nn.embedding", "tabular.members"
# Where their names are now, if they are not those of built-in or public classes.
_NEW_HOMES = "_util.arrays", "_util.described", "pyfunc", "ml"


class _Discarded:
    """What an old `Model` had worked out from its parts, and today's works out again."""

    def __init__(self, *arguments: object) -> None:
        pass


_RENAMED: dict[str, Any] = {
    "KnownValues": _Discarded,
    "Laps": PhaseTimes,
    "Predictor": _Discarded,
    "Traits": OutputSignature,
    "_Index": _Discarded,
    "_Normal": Normal,
    "_gone": None,  # the first value of a fitted parameter
}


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
    if version < 4:
        frozen = manifest["frozen"] or ""
        is_absent = frozen.endswith(_ABSENT)
        manifest["absent_frozen"] = frozen.removesuffix(_ABSENT) if is_absent else None
    return manifest


def checkpoint_state(root: Folder, name: str, manifest: dict[str, Any]) -> TrainingState:
    """Up to format 3 a checkpoint has one file of its own, and shares one of the frozen weights."""
    own = hold_file(root.child(name), **manifest["files"]["state.safetensors"])
    own.verify()  # before its header's names are believed
    arrays = list_arrays(own)
    rounds = arrays.pop("outer/rounds", None)
    state = TrainingState.from_items((_parse_key(key), array) for key, array in arrays.items())
    if (frozen := manifest["frozen"]) and not manifest["absent_frozen"]:
        file = hold_file(root.child(_FROZEN_FOLDER), frozen, frozen.partition(".")[0])
        state = replace(state, frozen=list_arrays(file))
    return replace(state, outer_rounds=0 if rounds is None else int(load(rounds)))


def _parse_key(key: str) -> StateKey:
    section, _, name = key.partition("/")
    slot = ""
    if Section(section) in (Section.OPTIMIZER, Section.OUTER):
        slot, _, name = name.partition("/")
    return StateKey(Section(section), name, slot)


def remove_outdated(root: Folder) -> None:
    """Remove what only checkpoints of format 2 and 3 shared."""
    if _FROZEN_FOLDER in root.names():
        folder = root.child(_FROZEN_FOLDER)
        if all(re.fullmatch(r"[0-9a-f]{64}\.safetensors", name) for name in folder.names()):
            folder.remove()


def first_state(first: TrainingState, first_format: int) -> TrainingState:
    """A fit that began before format 4 drew each of its frozen weights from a single stream."""
    drawn = {x: one.first for x, one in first.frozen.items() if isinstance(one, DrawnArray)}
    whole = {name: DrawnArray(replace(x, has_blocks=False)) for name, x in drawn.items()}
    return first if first_format >= 4 else replace(first, frozen=first.frozen | whole)


def checkpoint_snapshot(stored: Snapshot, first: TrainingState, spec: TrainingSpec) -> Snapshot:
    """A checkpoint's snapshot, with the fit's `first` values of all that it didn't store.

    Format 1 has the frozen weights among the others, and lacks a loss's own parameters.
    """
    state = spec.split_frozen(stored.state)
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


def first_format_of_table(first_format: int, outline: dict[str, Any]) -> int:
    """Format 2 doesn't say whether a table's fit began in format 1, whose networks had no gates."""
    return 1 if first_format == 2 and "Gates" not in outline["network"] else first_format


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
    if is_torch_module(function := loss.wrapped):
        return _of_module(function, constants=True)
    return None if function is loss else _of_code(function)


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


def model_state(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a `Model` that its user pickled, with today's objects in it."""
    if "_ready" not in state:  # only release 0.1.0 pickled its predictor
        return state
    columns, parts = state["_columns"], state["_parts"]
    encoding = from_json(to_json(columns.encoding))
    if type(encoding) not in (Encoding, RawEncoding):  # all of a table's parts are built in
        parts = {name: from_json(to_json(part)) for name, part in parts.items()}
    elif vocabularies := columns.encoding.vocabularies:
        encoding = encoding.with_vocabularies(vocabularies)
    columns = replace(columns, encoding=encoding, facts=ColumnFacts(**vars(columns.facts)))
    return {"_traits": None, "_rows_at_once": None} | state | {"_columns": columns, "_parts": parts}


def install() -> None:
    """Let any `pickle.load` find what earlier releases named, and bring its state up to date."""
    sys.meta_path.append(_GoneModules())
    for name in _CHANGED_MODULES:
        _forward_names(importlib.import_module(f"sparktrain.{name}"))
    _migrate_on_load(TorchModule, _torch_module_state)
    _migrate_on_load(TorchLoss, _torch_loss_state)


class _GoneModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes such a module, once a pickle asks for it."""

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        is_gone = package == "sparktrain" and path in _GONE_MODULES.split()
        return ModuleSpec(name, self, is_package=True) if is_gone else None

    def exec_module(self, module: types.ModuleType) -> None:
        _forward_names(module)


def _forward_names(module: types.ModuleType) -> None:
    """Look its missing names up among today's. Those that a pickle can hold are all distinct."""

    def find(name: str) -> Any:
        if name in _RENAMED:
            return _RENAMED[name]
        if not name.startswith("__"):  # every `from module import` asks for __path__
            if found := built_in_classes.get(name) or public_object(name):
                return found
            for home in _NEW_HOMES:
                if found := getattr(importlib.import_module(f"sparktrain.{home}"), name, None):
                    return found
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


def _migrate_on_load(kind: Any, migrate: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    restore = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))
    kind.__setstate__ = lambda self, state: restore(self, migrate(dict(state)))


def _torch_loss_state(state: dict[str, Any]) -> dict[str, Any]:
    if reduction := state.pop("_reduction", None):  # format 1 kept it apart
        state["_function"].reduction = reduction
    if isinstance(linked := state.get("_linked"), bytes):
        # Format 2 pickled the function alone, where a template pairs it with a count of hooks.
        paired = linked.removesuffix(pickle.STOP) + pickle.NEWFALSE + pickle.TUPLE2 + pickle.STOP
        state["_linked"] = paired, []
    return state


def _torch_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 hold the module itself, which computed all floats in the fit's dtype."""
    if "_template" not in state:
        module = _revived(state.pop("_module"), {})
        template = Template.of(module, {name: tensor_at(module, name) for name in state["_state"]})
        state = {"device": "auto", "_aliases": {}} | state
        state |= {
            "_template": template,
            "_dtypes": (_FLOATS, {}, None),
            "_arguments": ((template.data,), state["_arguments"][1]),
            "_has_gradient_hooks": False,
            "_counts_with_booleans": True,
        }
    # It stays set when such a model is saved again.
    counts = state.pop("_counts_with_booleans", False)
    # In format 3, only a module that had been fitted had "_changes".
    return {"_changes": {}} | state | {"_convert_flags": _as_flags if counts else None}


def _as_flags(tensor: Any) -> Any:
    """Such a module was fitted on booleans that are 0 and 1 wherever booleans won't do."""
    return tensor.as_subclass(_flags_type())


def _revived(layer: Any, made: dict[int, Any]) -> Any:
    """TorchScript lies as bytes in a stand-in, and a parametrized layer has its first class."""
    import torch
    from torch.nn.utils import parametrize

    if id(layer) in made:
        return made[id(layer)]
    if script := vars(layer).get("_sparktrain_script"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that TorchScript is deprecated
            made[id(layer)] = torch.jit.load(io.BytesIO(script))
        return made[id(layer)]
    made[id(layer)] = layer
    children = layer._modules
    for name, child in children.items():
        children[name] = child if child is None else _revived(child, made)
    if parametrize.is_parametrized(layer):
        parametrize._inject_new_class(layer)
        for name in layer.parametrizations:
            parametrize._inject_property(layer, name)
    return layer


@functools.cache
def _flags_type() -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    class Flags(torch.Tensor):  # type: ignore[misc]
        """Booleans, or else integers."""

        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            def called(dtype: Any) -> Any:
                given = tree_map_only(
                    cls, lambda x: x.as_subclass(torch.Tensor).to(dtype), (args, kwargs or {})
                )
                return func(*given[0], **given[1])

            name = getattr(func, "__name__", "")
            adds = name in _ADDITIONS and all(isinstance(one, cls) for one in args)
            with torch._C.DisableTorchFunctionSubclass():
                if adds or (name == "__getitem__" and isinstance(args[0], torch.nn.Parameter)):
                    return called(torch.int64)
                try:
                    result = called(torch.bool)
                except (RuntimeError, TypeError, IndexError):
                    return called(torch.int64)
                is_flag = torch.is_tensor(result) and result.dtype == torch.bool
                stays = is_flag and name.strip("_") not in _SURELY_BOOLEAN
                return result.as_subclass(cls) if stays else result

    return Flags
