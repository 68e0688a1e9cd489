"""The one way in which a user's torch module is copied: it is pickled whole, without its weights.

`copy.deepcopy` and torch's own pickling won't do. They drop the hooks and the class of a parameter,
refuse parametrizations and TorchScript, and leave a closure over `self` on the original.

Classes, and functions that don't reach the module, are not in the pickle. They lie beside it, and
all copies share them. Whoever pickles the `Template` decides how they travel.
"""

from __future__ import annotations

import builtins
import copy
import functools
import gc
import io
import operator
import pickle
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain._util import user_code
from sparktrain._util.user_code import reaches
from sparktrain.errors import ConfigurationError
from sparktrain.pytorch import torch
from sparktrain.pytorch.tensors import byte_span, gradient_hooks, tensor_at

_Name: TypeAlias = tuple[str, str]

_CACHED_FUNCTION = type(functools.cache(len))
_FUNCTIONS = types.FunctionType | _CACHED_FUNCTION
_ALWAYS_SHARED = type | types.ModuleType | types.CodeType
_VALUES = bool | int | float | str | bytes | None


class Template(NamedTuple):
    """What copies of a module are built from. It never changes."""

    data: bytes
    shared: list[Any]  # what `data` refers to by number

    @classmethod
    def of(
        cls, module: Any, left_out: Mapping[str, Any], outside: Mapping[int, _Name] | None = None
    ) -> Template:
        """Pickle a module, or a function that uses one.

        Args:
            left_out: The tensors whose data `build` will be given, by name.
            outside: By their ids, the names of whole objects that `build` will be given.
        """
        # The first pass finds what the module holds, and the second which functions reach that.
        first = _Writer(module, left_out, outside or {}, held={})
        first.write()
        return _Writer(module, left_out, outside or {}, held=first.written).write()

    def build(
        self,
        tensors: Mapping[str, Any],
        device: Any = "cpu",
        outside: Callable[[_Name], Any] | None = None,
    ) -> Any:
        """A new module on the memory of `tensors`. Those that are not given are empty."""
        module, hooks_made = _Reader(self, tensors, device, outside).load()
        # torch numbers a process's hooks, and a new one would replace another of its number.
        handles = torch.utils.hooks.RemovableHandle
        handles.next_id = max(handles.next_id, hooks_made)
        return module


class _Reader(pickle.Unpickler):
    """A pickle names these methods, so stored models depend on their names and arguments."""

    def __init__(
        self, template: Template, tensors: Mapping[str, Any], device: Any, outside: Any
    ) -> None:
        super().__init__(io.BytesIO(template.data))
        self._shared, self._tensors, self._device = template.shared, tensors, device
        self._outside = outside

    def persistent_load(self, pid: int | str | _Name) -> Any:
        if isinstance(pid, tuple):
            return self._outside(pid)
        return self._shared[pid] if isinstance(pid, int) else getattr(self, pid)

    def given(self, kind: type, name: str, dtype: Any, requires_grad: bool) -> Any:
        data = self._tensors[name].data if name in self._tensors else torch.empty(0, dtype=dtype)
        return _leaf(kind, data, requires_grad)

    def constant(self, kind: type, data: Any, requires_grad: bool, was_on_gpu: bool) -> Any:
        own = data.to(self._device if was_on_gpu else "cpu", copy=True)
        return _leaf(kind, own, requires_grad)

    def view(self, base: Any, shape: Any, strides: Any, offset: int, is_leaf: bool) -> Any:
        base = base.detach() if is_leaf else base
        if not base.numel():
            return base
        with torch.enable_grad():
            return base.as_strided(shape, strides, base.storage_offset() + offset)

    def fill_tensor(self, tensor: Any, state: tuple[Any, ...]) -> None:
        attributes, hooks, later_hooks = state
        vars(tensor).update(attributes)
        if hooks is not None:
            tensor._backward_hooks = hooks
        if later_hooks is not None:
            tensor._post_accumulate_grad_hooks = later_hooks

    def layer(self, kind: type, methods: dict[str, Any] | None, parametrized: list[str]) -> Any:
        from torch.nn.utils import parametrize

        if methods is not None:
            kind = type(kind)(kind.__name__, (kind,), methods)
        layer: Any = object.__new__(kind)
        if parametrized:
            parametrize._inject_new_class(layer)
        for name in parametrized:
            parametrize._inject_property(layer, name)
        return layer

    def fill_layer(self, layer: Any, state: tuple[Any, ...]) -> None:
        attributes, methods = state
        getattr(layer, "__setstate__", vars(layer).update)(attributes)
        for name, method in methods.items():
            setattr(_own_class(layer), name, method)

    def script(self, data: bytes, names: dict[str, str]) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that TorchScript is deprecated
            script = torch.jit.load(io.BytesIO(data), self._device)
        for inner, name in names.items():
            if name in self._tensors:
                tensor_at(script, inner).data = self._tensors[name]
        return script

    def part(self, script: Any, name: str) -> Any:
        return tensor_at(script, name)

    def function(self, code: types.CodeType, scope: dict[str, Any], cells: Any) -> Any:
        scope["__builtins__"] = builtins
        return types.FunctionType(code, scope, closure=cells)

    def fill_function(self, function: Any, state: tuple[Any, ...]) -> None:
        used, attributes, _ = state  # the last are submodules, which only need importing
        function.__globals__.update(used)
        for name, value in attributes.items():
            setattr(function, name, value)

    def cached(self, function: Any, options: dict[str, Any]) -> Any:
        return functools.lru_cache(**options)(function)

    def fill_cell(self, cell: types.CellType, contents: list[Any]) -> None:
        (cell.cell_contents,) = contents


_STEPS = {id(one): name for name, one in vars(_Reader).items() if callable(one)}


class _Writer(pickle.Pickler):
    """Copies the functions that reach anything in `held`, and shares all others.

    Attributes:
        written: What it has copied that can be changed, by id.
    """

    def __init__(
        self,
        module: Any,
        left_out: Mapping[str, Any],
        outside: Mapping[int, _Name],
        held: Container[int],
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=4)
        self._module, self._left_out, self._held = module, left_out, held
        self._names = {id(tensor): name for name, tensor in left_out.items()}
        layers = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        self._outside, self._parts = outside, {*map(id, layers), *self._names, *outside}
        self._methods: dict[type, dict[str, Any]] = {}
        self._shared: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._in_scripts: dict[int, tuple[Any, str, Any]] = {}
        for layer in layers:
            if isinstance(layer, torch.jit.ScriptModule) and id(layer) not in self._in_scripts:
                _, *inner = layer.named_modules()
                for name, part in (*inner, *layer.named_parameters(), *layer.named_buffers()):
                    self._in_scripts.setdefault(id(part), (layer, name, part))
        self.written: dict[int, Any] = dict.fromkeys(self._parts)
        self._latest = module

    def write(self) -> Template:
        try:
            self.dump((self._module, torch.utils.hooks.RemovableHandle.next_id))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigurationError(
                f"{type(self._module).__name__} holds a {type(self._latest).__name__}, which can't "
                f"be sent to the workers: {error}. Keep sessions, DataFrames, locks and open files "
                "out of code that runs there."
            ) from error
        return Template(self._file.getvalue(), self._shared)

    def persistent_id(self, obj: Any) -> int | str | _Name | None:
        if id(obj) in _STEPS:
            return _STEPS[id(obj)]
        if id(obj) in self._outside:
            return self._outside[id(obj)]
        if id(obj) in self._numbers or isinstance(obj, _ALWAYS_SHARED):
            return self._share(obj)
        if isinstance(obj, _FUNCTIONS):
            return None if reaches(obj, self._held) else self._share(obj)
        if isinstance(obj, dict | list | set | np.ndarray) or type(obj).__dictoffset__:
            self.written[id(obj)] = obj
        return None

    def reducer_override(self, obj: Any) -> Any:
        self._latest = obj
        if isinstance(obj, torch.Tensor) and _is_ordinary(obj):
            # The hooks of a tensor that is no leaf belong to a pass that is over.
            state = dict(vars(obj)), *(gradient_hooks(obj) if obj.is_leaf else (None, None))
            return *self._tensor(obj), state, None, None, _Reader.fill_tensor
        if id(obj) in self._in_scripts:
            return _Reader.part, self._in_scripts[id(obj)][:2]
        if isinstance(obj, torch.jit.ScriptModule):
            return self._script(obj)
        if isinstance(obj, types.FunctionType):
            return self._function(obj)
        if isinstance(obj, types.CellType):
            contents = self._share_unrelated(gc.get_referents(obj))
            return types.CellType, (), contents or None, None, None, _Reader.fill_cell
        if isinstance(obj, types.MethodType):  # by its name, it might be another function
            return types.MethodType, (obj.__func__, obj.__self__)
        if type(obj) is weakref.ref and obj() is not None:
            return weakref.ref, (obj(),)
        if isinstance(obj, _CACHED_FUNCTION):
            return _Reader.cached, (obj.__wrapped__, obj.cache_parameters())
        return self._instance(obj) if hasattr(obj, "__dict__") else NotImplemented

    def _share(self, obj: Any) -> int:
        if id(obj) not in self._numbers:
            self._numbers[id(obj)] = len(self._shared)
            self._shared.append(obj)
        return self._numbers[id(obj)]

    def _share_unrelated(self, used: list[Any]) -> list[Any]:
        """Share what doesn't reach the module, since a loss may use it as well as a hook does."""
        for one in used:
            if not isinstance(one, _VALUES) and not reaches(one, self._held):
                self._share(one)
        return used

    def _tensor(self, tensor: Any) -> tuple[Any, ...]:
        if id(tensor) in self._in_scripts:
            return _Reader.part, self._in_scripts[id(tensor)][:2]
        learns = tensor.requires_grad and tensor.is_leaf
        if id(tensor) in self._names:
            return _Reader.given, (type(tensor), self._names[id(tensor)], tensor.dtype, learns)
        for base in self._left_out.values():
            if _lies_in(tensor, base):
                offset = tensor.storage_offset() - base.storage_offset()
                place = tuple(tensor.shape), tensor.stride(), offset
                return _Reader.view, (base, *place, tensor.is_leaf)
        with torch._C.DisableTorchFunctionSubclass():
            self._share(data := tensor.detach().to("cpu", copy=True))
        return _Reader.constant, (type(tensor), data, learns, not tensor.is_cpu)

    def _instance(self, layer: Any) -> Any:
        """An object whose methods reach the module, as through a global, gets a subclass."""
        if (kind := _own_class(layer)) not in self._methods:
            found = user_code.users_methods(kind).items() if self._held else ()
            self._methods[kind] = {name: x for name, x in found if reaches(x, self._parts)}
        methods = self._methods[kind]
        parametrized = list(layer.parametrizations) if kind is not type(layer) else []
        if not (methods or parametrized):
            return NotImplemented
        state = getattr(kind, "__getstate__", vars)(layer), methods
        made = kind, {"__module__": kind.__module__} if methods else None, parametrized
        return _Reader.layer, made, state, None, None, _Reader.fill_layer

    def _script(self, script: Any) -> tuple[Any, ...]:
        tensors = (*script.named_parameters(), *script.named_buffers())
        names = {inner: self._names[id(one)] for inner, one in tensors if id(one) in self._names}
        with warnings.catch_warnings(), torch.no_grad(), io.BytesIO() as file:
            warnings.simplefilter("ignore")
            hollow = copy.deepcopy(script)
            for inner in names:
                tensor_at(hollow, inner).data = tensor_at(hollow, inner).new_empty(0)
            torch.jit.save(hollow, file)
            # The tensors are listed for the sake of their hooks and attributes.
            state = [one for _, one in tensors]
            return _Reader.script, (file.getvalue(), names), state, None, None, operator.is_

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        used, known = user_code.used_globals(function), function.__globals__
        self._share_unrelated([*used.values(), *user_code.defaults(function)])
        place = {"__name__": known.get("__name__"), "__package__": known.get("__package__")}
        scope = self._scopes.setdefault(id(known), place)
        names = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__"
        attributes = {name: getattr(function, name) for name in names} | vars(function)
        state = used, attributes, _submodules(function)
        made = function.__code__, scope, function.__closure__
        return _Reader.function, made, state, None, None, _Reader.fill_function


def _leaf(kind: type, data: Any, requires_grad: bool) -> Any:
    """A tensor of this class on the memory of `data`. The class's own constructor isn't run."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def _is_ordinary(tensor: Any) -> bool:
    """Whether we pickle it. The others, such as quantized ones, pickle themselves."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or tensor.is_quantized or tensor.is_nested)


def _lies_in(tensor: Any, base: Any) -> bool:
    if tensor.layout != base.layout or tensor.dtype != base.dtype or not tensor.numel():
        return False
    start, end = byte_span(tensor)
    return base.is_contiguous() and base.data_ptr() <= start and end <= byte_span(base)[1]


def _own_class(instance: Any) -> Any:
    """Its class, apart from any subclass that torch has made for a parametrization."""
    from torch.nn.utils import parametrize

    is_layer = isinstance(instance, torch.nn.Module)
    return parametrize.type_before_parametrizations(instance) if is_layer else type(instance)


def _submodules(function: types.FunctionType) -> list[types.ModuleType]:
    """The modules that it names as attributes, which another process may not have imported."""
    names = {name for code in user_code.blocks(function.__code__) for name in code.co_names}
    used = {**user_code.used_globals(function), **user_code.parts(function)}.values()
    found = [one for one in used if isinstance(one, types.ModuleType)]
    for package in found:  # which grows
        found += filter(None, (sys.modules.get(f"{package.__name__}.{x}") for x in sorted(names)))
    return list(dict.fromkeys(found))
