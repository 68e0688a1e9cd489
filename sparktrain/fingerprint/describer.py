"""Any value as a small tree of texts, which is the same in every process.

A value is what pickle would send to the workers, and a user's function or class is its code and
all that the code reads. A library's code changes with its version, so it is known by its name.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import hashlib
import inspect
import json
import logging
import os
import random
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util import user_code
from sparktrain._util.described import Described
from sparktrain._util.user_code import is_users_module
from sparktrain.data.hashed import HashedIds
from sparktrain.data.vocabulary import KnownIds
from sparktrain.fingerprint import bytecode
from sparktrain.nn.module import Buffer, Module, Parameter
from sparktrain.pytorch.losses.loss import TorchLoss
from sparktrain.pytorch.module import TorchModule, is_torch_module
from sparktrain.pytorch.optimizer import TorchOptimizer, functions_of
from sparktrain.pytorch.tensors import gradient_hooks
from sparktrain.state.arrays import AnyArray, bytes_of
from sparktrain.storage.checkpoint_format import Tree

_MOST_CHARACTERS = 4000  # of a tree. Beyond them, its branches give way to their digests
_MOST_ITEMS = 32  # of a collection whose items are shown one by one
_NUMBERS = (type(None), bool, int, float, complex)
_PLAIN = {*_NUMBERS, str, bytes}
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_CACHED_FUNCTION = type(functools.cache(len))
_SPARK = ("py4j", "pyspark")
_SPARKS_VALUES = ("pyspark.ml.linalg", "pyspark.sql.types")
_KNOWN_BY_TYPE = (random.Random, np.random.Generator, np.random.RandomState, logging.Logger)
# `sharded` only says where a table's rows lie, and the outline has `rowwise`. An encoding's
# `typical` values serve only contributions.
_OPTIONS_LEFT_OUT = "sharded", "rowwise", "typical"
_BOOKKEEPING = {
    *("_abc_impl", "_arguments", "replica_context", "_folded"),
    *("_compiled_call_impl", "dynamo_ctx"),  # of torch.compile
    *("deprecation_warnings", "init_kwargs"),  # of a tokenizer
}


def digest(data: Any) -> str:
    return hashlib.sha256(
        data.encode(errors="replace") if isinstance(data, str) else data
    ).hexdigest()[:16]


def summary(tree: Tree) -> str:
    """A leaf's own text, or the digest of a larger tree."""
    return tree if isinstance(tree, str) else f"[{digest(json.dumps(tree, sort_keys=True))}]"


def of_array(array: AnyArray) -> str:
    checksum = hashlib.sha256()
    for chunk in bytes_of(array):
        checksum.update(chunk)
    return f"{array.dtype}{list(array.shape)} [{checksum.hexdigest()[:16]}]"


class Describer:
    """Describes the parts of a fit of `network`.

    Attributes:
        dropout_rates: The rates that it has met. They may change, so no tree has them.
        precisions: Each `TorchModule`'s `autocast`, which no tree has either.
    """

    def __init__(self, network: Module) -> None:
        self.dropout_rates: list[float] = []
        self.precisions: list[str | None] = []
        self._network = network
        # These hold on to the values, or a temporary one's id might be used again.
        self._seen: dict[int, tuple[Any, Tree]] = {}
        self._fitted: dict[int, Any] = {}  # the tensors whose values are in the fit's state
        self._torch_parts = 0
        self._keeps_modes = True

    def __call__(self, value: Any) -> Tree:
        if type(value) in _NUMBERS:
            return repr(value)
        if type(value) in _PLAIN:  # it may be a password
            return f"a text [{digest(value)}]"
        if id(value) not in self._seen:
            if is_torch_module(value) or _is_tensor(value):
                # A second reference to a layer is not the same as another layer like it.
                self._torch_parts += 1
                self._seen[id(value)] = value, f"torch's part {self._torch_parts} again"
                return _shorten(self._describe(value))
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, _shorten(self._describe(value))
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> Tree:
        if _is_tensor(value):
            return self._tensor(value)
        if is_torch_module(value):
            return self._layer(value)
        match value:
            case types.ModuleType():
                return f"the module {value.__name__}"
            case type():
                return self._class(value, is_called=True)
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return self._each({"method": value.__func__, "self": value.__self__})
            case staticmethod() | classmethod():
                return self(value.__func__)
            case property():
                return self(value.fget)
            case functools.cached_property():
                return self(value.func)
            case np.generic():
                return self(value.item())
            case np.dtype():
                return str(value)
            case np.ndarray() if type(value) in (np.ndarray, np.memmap):
                return self(value.tolist()) if value.dtype.hasobject else of_array(value)
            case pa.Array() | pa.ChunkedArray():
                return self._arrow(value)
            case KnownIds():
                return self._known_ids(value)
            case set() | frozenset():
                return self._unordered(value)
            case list() | tuple() if type(value) in (list, tuple):
                return self._items(value)
            case dict() | types.MappingProxyType() if type(value).__module__ == "builtins":
                return self._mapping(value)
            case Parameter() | Buffer():
                return self._state(value)
            case HashedIds():  # less its columns' types, which don't change a bucket
                return f"{value.buckets} buckets of {', '.join(value.collations)}"
            case TorchModule():
                return self._torch_module(value)
            case TorchLoss():
                return self._torch_loss(value)
            case TorchOptimizer():
                functions = functions_of(value, self._network)
                return self._each(dict(zip(("optimizer", "scheduler"), functions, strict=True)))
            case Described() if _package(type(value)) == "sparktrain":
                return self._built_in(value)
        return self._object(value)

    def _each(self, parts: Mapping[str, Any]) -> dict[str, Tree]:
        return {name: self(part) for name, part in parts.items()}

    def _items(self, items: list[Any] | tuple[Any, ...]) -> Tree:
        if len(items) > _MOST_ITEMS and _are_plain(items):
            return f"{len(items)} items [{digest(repr(items))}]"
        return {str(at): self(item) for at, item in enumerate(items)}

    def _unordered(self, items: Iterable[Any]) -> Tree:
        texts = sorted(repr(x) if type(x) in _PLAIN else summary(self(x)) for x in items)
        return f"{len(texts)} items [{digest(repr(texts))}]"

    def _mapping(self, mapping: Mapping[Any, Any]) -> Tree:
        """A large one is a table to look things up in, and may have been filled from a set."""
        if not _are_plain(mapping):
            return self._unordered(mapping.items())
        if len(mapping) <= _MOST_ITEMS:
            order = {"(order)": f"[{digest(repr(list(mapping)))}]"} if len(mapping) > 1 else {}
            return {str(key): self(x) for key, x in mapping.items()} | order
        keys = sorted(mapping, key=repr)
        return {"keys": self._items(keys), "values": self._items([mapping[key] for key in keys])}

    def _arrow(self, array: Any) -> Tree:
        """Describe it by its values, since its buffers may hold more."""
        if array.null_count or not len(array):
            return self(array.to_pylist())
        if pa.types.is_primitive(array.type):
            return of_array(array.to_numpy(zero_copy_only=False))
        if array.type not in (pa.string(), pa.large_string()) or isinstance(array, pa.ChunkedArray):
            return self(array.to_pylist())
        return f"{len(array)} texts [{digest(_joined(array))}]"

    def _known_ids(self, known: KnownIds) -> Tree:
        """As `_arrow` describes its two columns, but a piece at a time."""
        ids, numbers, count = hashlib.sha256(), hashlib.sha256(), known.table.count
        for at, piece in enumerate(known.table.pieces()):
            if known.are_integers:
                ids.update(piece["id"].to_numpy())
            else:
                ids.update(b"\0" if at else b"")
                ids.update(_joined(piece["id"]))
            numbers.update(piece["number"].to_numpy())
        kind = f"int64[{count}]" if known.are_integers else f"{count} texts"
        return {
            "ids": f"{kind} [{ids.hexdigest()[:16]}]",
            "numbers": f"int32[{count}] [{numbers.hexdigest()[:16]}]",
        } | self._each({x: getattr(known, x) for x in ("min_count", "rule", "as_read", "dropout")})

    def _function(self, function: types.FunctionType) -> Tree:
        code = function.__code__
        closure = {name: x for name, x in user_code.parts(function).items() if name != "__class__"}
        if not is_users_module(function.__globals__.get("__name__")):
            if "__wrapped__" in vars(function):
                return self(vars(function)["__wrapped__"])
            made_here = "<locals>" in function.__qualname__
            return {"name": function.__qualname__} | self._each(closure if made_here else {})
        defaults = user_code.defaults(function)
        tree: dict[str, Tree] = {"(code)": f"[{digest(bytecode.as_text(code))}] in {_PYTHON}"}
        tree |= {"(defaults)": self(defaults)} if defaults else {}
        return tree | self._each(bytecode.values_read(code, function.__globals__ | closure))

    def _class(self, kind: type, *, is_called: bool = False) -> Tree:
        """What a constructor has made of an instance shows in that, so its code doesn't count."""
        libraries = [base for base in kind.__mro__ if not is_users_module(base.__module__)]
        is_state = bytecode.state_test(kind)
        left_out = ["__repr__", *([] if is_called else ["__init__"])]
        members = {
            f"{base.__name__}.{name}": member
            for base in kind.__mro__
            if base not in libraries
            for name, member in vars(base).items()
            if inspect.isfunction(member) or not name.startswith("__")
            if name not in (*_BOOKKEEPING, *left_out) and not is_state(name, member)
        }
        if kind in libraries and not members:
            return kind.__name__
        return {"name": f"{kind.__name__}({libraries[0].__name__})"} | self._each(members)

    def _object(self, value: Any) -> Tree:
        kind = type(value)
        if kind.__name__ == "Broadcast" and _package(kind) in _SPARK:
            return self(value.value)
        is_handle = _package(kind) in _SPARK and not kind.__module__.startswith(_SPARKS_VALUES)
        if is_handle or isinstance(value, _KNOWN_BY_TYPE) or _is_torchs_handle(value):
            return kind.__name__
        if isinstance(value, _CACHED_FUNCTION):
            return self(value.__wrapped__)
        if _package(kind) == "tokenizers" and hasattr(value, "to_str"):
            return self._tokenizer(value)
        if (kind.__module__, kind.__name__) == ("sparktrain.model", "Model"):  # less its timings
            return self._each(
                {"weights": dict(value.weights), "columns": value.fitted.columns}
                | value.fitted.parts
            )
        if _package(kind) == "sparktrain" and dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return self._each({one.name: getattr(value, one.name) for one in fields})
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # a lock, a session or an open file, which no worker gets
            return kind.__name__
        if isinstance(reduced, str):
            return reduced
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        parts = {
            "(arguments)": [one for one in arguments or () if one is not kind],
            "(items)": list(items or ()),
            "(pairs)": dict(pairs or ()),
        }
        parts = {name: part for name, part in parts.items() if part}
        if type(state) is dict:
            parts |= _settings(
                kind, state if is_users_module(kind.__module__) else _portable(state)
            )
        elif state is not None:
            parts["(state)"] = state
        return {"(type)": self._class(kind)} | self._each(parts)

    def _tokenizer(self, tokenizer: Any) -> Tree:
        """transformers sets its padding and truncation anew in each call."""
        parts = json.loads(tokenizer.to_str())
        kept = {name: x for name, x in parts.items() if name not in ("padding", "truncation")}
        return self._each({name: json.dumps(x, sort_keys=True) for name, x in kept.items()})

    def _built_in(self, value: Described) -> Tree:
        """Describe it by its arguments and public attributes, which later releases keep."""
        args, kwargs = value._arguments
        bound = inspect.signature(type(value).__init__).bind_partial(value, *args, **kwargs)
        bound.apply_defaults()
        given = list(bound.arguments.items())[1:]
        parts = {name: x for name, x in given if not (_has_layers(x) or _is_empty(x))}
        parts |= {
            name: x for name, x in _settings(type(value), vars(value)).items() if name[0] != "_"
        }
        parts = {name: x for name, x in parts.items() if name not in _OPTIONS_LEFT_OUT}
        if isinstance(value, Module):
            layers = {name: x for name, x in value.direct_members() if isinstance(x, Module)}
            parts |= layers | ({"(order)": " ".join(layers)} if layers else {})
        tree = self._each(self._without_dropout(value, parts))
        shown = {name: repr(x) for name, x in parts.items() if isinstance(x, str)}
        return {"(type)": type(value).__name__} | tree | shown

    def _without_dropout(self, layer: Any, parts: dict[str, Any]) -> dict[str, Any]:
        is_dropout = "Dropout" in type(layer).__name__
        rates = [
            name
            for name, x in parts.items()
            if type(x) in (int, float) and ("dropout" in name or (is_dropout and name == "p"))
        ]
        self.dropout_rates += [parts[name] for name in rates]
        return {name: x for name, x in parts.items() if name not in rates}

    def _state(self, one: Parameter | Buffer) -> Tree:
        """First values that are given as an array may be random, and the checkpoint's win."""
        if isinstance(one, Buffer):
            return f"a buffer {list(one.value.shape)} by {one.aggregation.name}"
        is_rule = callable(one.initializer) or isinstance(one.initializer, int | float)
        kind = "a sparse parameter" if one.sparse else "a parameter"
        return {
            "shape": f"{kind} {list(one.shape)}",
            "init": self(one.initializer if is_rule else None),
        }

    def _torch_module(self, wrapper: TorchModule) -> Tree:
        module, held = wrapper.blueprint.module, dict(wrapper.direct_members())
        tensors = (*module.named_parameters(), *module.named_buffers())
        self._fitted |= {id(one): one for name, one in tensors if name in held}
        self.precisions.append(wrapper.autocast)
        before, self._keeps_modes = self._keeps_modes, module.training
        tree = self(module)
        self._keeps_modes = before
        kept = wrapper.blueprint.dtypes.kept
        return {"module": tree, "dtypes": self(sorted(kept.items()))} if kept else tree

    def _torch_loss(self, loss: TorchLoss) -> Tree:
        tree = self(loss.state or loss.function_for(self._network))
        if type(loss) is TorchLoss:
            return tree
        own = {name: x for name, x in vars(loss).items() if name[0] != "_"}
        return {"(type)": self._class(type(loss)), "(function)": tree} | self._each(own)

    def _layer(self, layer: Any) -> Tree:
        if isinstance(layer, sys.modules["torch"].jit.ScriptModule):
            code = re.sub(r"___torch_mangle_\d+\.", "", getattr(layer, "code", ""))
            return self._each({"(code)": code} | dict(layer.named_children()))
        parts = _settings(type(layer), vars(layer))
        if not self._keeps_modes:
            parts["training"] = True
        members: dict[str, Any] = {}
        for kind in ("_parameters", "_buffers", "_modules"):
            members |= parts.pop(kind)
        for name in list(parts):
            if f"{name}_orig" in members or f"{name}_v" in members:
                del parts[name]  # pruning or a norm computes it from those
            elif name[0] == "_" and isinstance(parts[name], dict | set) and "hooks" in name:
                parts[name] = _hooks(parts[name])
        # Which private attributes lie unused depends on the version of torch.
        unused = [name for name, x in parts.items() if name[0] == "_" and _is_empty(x)]
        parts = {name: x for name, x in parts.items() if name not in unused}
        order = {"(order)": " ".join(names)} if (names := layer._modules) else {}
        parts = members | self._without_dropout(layer, parts) | order
        return {"(type)": self._class(type(layer))} | self._each(parts)

    def _tensor(self, tensor: Any) -> Tree:
        torch = sys.modules["torch"]
        hooks = [one for some in gradient_hooks(tensor) for one in _hooks(some or {})]
        attached = self._each(vars(tensor) | ({"(hooks)": hooks} if hooks else {}))
        if id(tensor) in self._fitted or tensor.is_meta:
            return attached or "a tensor of the fit"
        values = tensor.detach().cpu().to_dense().resolve_conj().contiguous().reshape(-1)
        shown = f"{tensor.dtype}{list(tensor.shape)} [{digest(values.view(torch.uint8).numpy())}]"
        return {"(values)": shown} | attached if attached else shown


def _joined(texts: pa.Array) -> pa.Buffer:
    whole = pa.LargeListArray.from_arrays([0, len(texts)], texts.cast(pa.large_string()))
    return pc.binary_join(whole, pa.scalar("\0", pa.large_string()))[0].as_buffer()


def _shorten(tree: Tree) -> Tree:
    if isinstance(tree, str) or len(json.dumps(tree)) <= _MOST_CHARACTERS:
        return tree
    tree = {name: summary(branch) for name, branch in tree.items()}
    return tree if len(json.dumps(tree)) <= _MOST_CHARACTERS else summary(tree)


def _settings(kind: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """An object's attributes, without those that it gathers by being used."""
    is_state = bytecode.state_test(kind)
    return {
        name: value
        for name, value in attributes.items()
        if name not in _BOOKKEEPING and not is_state(name, value)
        if not isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
    }


def _portable(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Libraries note in their objects the `id` or `hash` of things, their version, and files."""
    return {
        str(name): value
        for name, value in attributes.items()
        if not re.fullmatch(r"_.*_(id|hash)|.*_version", str(name))
        if not (
            isinstance(value, str) and re.search("path|file", str(name)) and os.path.isabs(value)
        )
    }


def _hooks(hooks: Any) -> list[Any]:
    """Their keys count all the hooks of the process."""
    return list(hooks.values()) if isinstance(hooks, dict) else [len(hooks)] * bool(hooks)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _are_plain(items: Iterable[Any]) -> bool:
    return set(map(type, items)) <= _PLAIN


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | set | tuple) and not value)


def _has_layers(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_layers, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Module)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_torchs_handle(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        value, torch.Generator | torch.utils.hooks.RemovableHandle
    )
