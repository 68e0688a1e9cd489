"""A tensor on a GPU that numpy's functions work on, through numpy's own dispatch (NEP 13, 18).

So the optimizers, and all else that a step does with weights and gradients, are written once.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.pytorch import torch

_TAKE_NUMBERS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_NAMED_ALIKE = (
    *("absolute", "negative", "sign", "square", "sqrt", "reciprocal", "exp", "expm1", "log"),
    *("log1p", "tanh", "floor", "ceil", "maximum", "minimum", "copysign", "hypot", "isfinite"),
    *("greater", "greater_equal", "less", "less_equal", "not_equal", "logical_and", "logical_or"),
    *("logical_not", "bitwise_and", "bitwise_or"),
)
_UFUNCS = {"equal": "eq", "power": "pow", "invert": "bitwise_not"} | _TAKE_NUMBERS
_UFUNCS |= {name: name for name in _NAMED_ALIKE}


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Results stay on the device. `np.asarray` copies to the host, and assigning copies from it.

    What numpy offers beyond the element-wise basics runs on a copy on the host, with a warning.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def ravel(self) -> DeviceArray:
        return self.reshape(-1)

    def flatten(self) -> DeviceArray:
        return self.copy().ravel()

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone())

    def astype(self, dtype: Any) -> DeviceArray:
        return DeviceArray(self.tensor.to(_torch_dtype(dtype), copy=True))

    def take(self, indices: Array, axis: int) -> DeviceArray:
        return DeviceArray(self.tensor.index_select(axis, self._here(indices)))

    def fill(self, value: float) -> None:
        self.tensor.fill_(value)

    def sum(self, axis: int | None = None) -> Any:
        return self.tensor.sum().item() if axis is None else DeviceArray(self.tensor.sum(axis))

    def all(self) -> bool:
        return bool(self.tensor.all())

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __getitem__(self, index: Any) -> DeviceArray:
        return DeviceArray(self.tensor[self._here(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, np.ndarray) and (index is ... or isinstance(index, slice)):
            self.tensor[index].copy_(as_tensor(value))
        else:
            value = self._here(value)
            fitting = value.to(self.tensor.dtype) if hasattr(value, "to") else value
            self.tensor[self._here(index)] = fitting

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)):
            return getattr(np.asarray(self), name)
        return lambda *args, **kwargs: _on_host(getattr(np.ndarray, name), (self, *args), kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        host = np.empty(self.shape, dtype or self.dtype)
        as_tensor(host).copy_(self.tensor)
        return host

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (out,) = kwargs.get("out", (None,))
        name = _UFUNCS.get(ufunc.__name__)
        is_plain = method == "__call__" and kwargs.keys() <= {"out"}
        if not (name and is_plain) or isinstance(out, np.ndarray):
            return _on_host(getattr(ufunc, method), inputs, kwargs, ufunc.__name__)
        takes_numbers = ufunc.__name__ in _TAKE_NUMBERS
        operands = [self._here(x) if takes_numbers else self._operand(x) for x in inputs]
        if out is None:
            return DeviceArray(getattr(torch, name)(*operands))
        getattr(torch, name)(*operands, out=out.tensor)
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if own := getattr(type(self), f"_np_{function.__name__}", None):
            return own(self, *args, **kwargs)
        return _on_host(function, args, kwargs)

    def _here(self, value: Any) -> Any:
        """An array as a tensor on this device, and anything else as Python has it."""
        if isinstance(value, DeviceArray):
            return value.tensor
        if isinstance(value, np.ndarray) and value.ndim:
            return as_tensor(value).to(self.tensor.device, copy=True)
        return value.item() if isinstance(value, np.ndarray | np.generic) else value

    def _operand(self, value: Any) -> Any:
        if isinstance(value := self._here(value), torch.Tensor):
            return value
        return self.tensor.new_full((), value, dtype=torch.result_type(self.tensor, value))

    # Each of these stands for the function of numpy whose name it ends in.

    def _np_zeros(self, shape: Any, dtype: Any = float) -> Array:
        return device_zeros(self.tensor.device, shape, dtype)

    def _np_zeros_like(self, like: DeviceArray, dtype: Any = None, shape: Any = None) -> Array:
        return self._np_zeros(like.shape if shape is None else shape, dtype or like.dtype)

    _np_empty_like = _np_zeros_like

    def _np_full_like(self, like: DeviceArray, fill_value: float) -> DeviceArray:
        return DeviceArray(like.tensor.new_full(like.shape, fill_value))

    def _np_asarray(self, array: Array) -> Array:
        return upload(self.tensor.device, array)

    def _np_copyto(self, dst: Any, src: Any) -> None:
        as_tensor(dst).copy_(as_tensor(src))

    def _np_vdot(self, first: Any, second: Any) -> float:
        return float(self._here(first).reshape(-1).dot(self._here(second).reshape(-1)))

    _np_dot = _np_vdot  # the arrays of an optimizer are flat

    def _np_flatnonzero(self, array: DeviceArray) -> Array:
        return np.asarray(DeviceArray(array.tensor.reshape(-1).nonzero()[:, 0]))

    def _np_where(self, condition: Any, chosen: Any, other: Any) -> DeviceArray:
        return DeviceArray(torch.where(*map(self._here, (condition, chosen, other))))

    def _np_clip(self, array: Any, a_min: Any, a_max: Any, out: Any = None) -> Any:
        limits = (None if limit is None else self._operand(limit) for limit in (a_min, a_max))
        clipped = torch.clamp(self._here(array), *limits, out=None if out is None else out.tensor)
        return DeviceArray(clipped)


def device_zeros(device: Any, shape: Any, dtype: Any) -> Array:
    lengths = (shape,) if isinstance(shape, int) else shape
    return cast(Array, DeviceArray(torch.zeros(lengths, dtype=_torch_dtype(dtype), device=device)))


def pinned_zeros(length: int, dtype: Any) -> Array:
    """In memory of the host that a GPU copies from and to directly."""
    pinned = torch.cuda.is_available()
    zeros = torch.zeros(length, dtype=_torch_dtype(dtype), device="cpu", pin_memory=pinned)
    return np.asarray(zeros.numpy())


def upload(device: Any, array: Array) -> Array:
    return cast(Array, DeviceArray(as_tensor(array).to(device, copy=True)))


def as_tensor(array: Any) -> Any:
    """A tensor on the same memory, wherever that is."""
    if isinstance(array, DeviceArray):
        return array.tensor
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # a fitted model's arrays are read-only, and only read
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


@functools.cache
def _torch_dtype(dtype: Any) -> Any:
    return getattr(torch, np.dtype(dtype).name)


def _on_host(function: Callable[..., Any], args: Any, kwargs: Any, name: str = "") -> Any:
    warnings.warn(
        f"numpy's {name or function.__name__} has no twin on the GPU, so its arrays are copied to "
        "the host and back, which is slow. Write the optimizer in torch, for st.TorchOptimizer.",
        stacklevel=3,
    )
    copies: dict[int, tuple[DeviceArray, Array]] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(copied, value))
        if isinstance(value, DeviceArray):
            return copies.setdefault(id(value), (value, np.asarray(value)))[1]
        return value

    given = copied(args), {key: copied(value) for key, value in kwargs.items()}
    before = {key: host.tobytes() for key, (_, host) in copies.items()}
    result = function(*given[0], **given[1])
    for key, (array, host) in copies.items():
        if host.tobytes() != before[key]:
            array[...] = host
    return next((array for array, host in copies.values() if host is result), result)
