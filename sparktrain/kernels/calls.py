"""Calling C safely: a signature says what a function takes, and every call is checked against it.

A parameter is "int", "float", or an array such as "out real[rows, width] or None". There "real"
is float32 or float64, the same in the whole call, and "out" marks an array that is written. Axes
with the same name have the same length. "int64[count] < rows" holds indices into that axis.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, all_below
from sparktrain.kernels import library

Call: TypeAlias = Callable[[], Any]  # with all its arguments bound

_SCALARS: dict[str | None, Any] = {"int": ctypes.c_int64, "float": ctypes.c_double, None: None}
_BITS = {np.dtype(np.float32): "32", np.dtype(np.float64): "64"}
_ARRAY = re.compile(r"(out )?(\w+)\[([\w, ]+)\](?: < (\w+))?( or None)?")


class SignatureError(TypeError):
    """Arguments that C must not see."""


class _ArrayParameter(NamedTuple):
    name: str
    is_written: bool
    dtype: np.dtype | None  # None for "real"
    axes: tuple[str, ...]
    indexes: str | None
    is_optional: bool

    @classmethod
    def parse(cls, name: str, text: str) -> _ArrayParameter:
        if not (match := _ARRAY.fullmatch(text)):
            raise ValueError(f"{text!r} describes no parameter.")
        out, kind, axes, indexes, optional = match.groups()
        dtype = None if kind == "real" else np.dtype(kind)
        return cls(name, bool(out), dtype, tuple(axes.split(", ")), indexes, bool(optional))


class _Checked(NamedTuple):
    """The arguments of one call, or the first of them."""

    values: list[Any]  # as C takes them
    indices: list[tuple[Array, str]]  # each array of them, and the axis that it indexes
    lengths: dict[str, int]  # of the axes
    real: np.dtype | None

    def check_indices(self) -> None:
        for ids, axis in self.indices:
            if not all_below(ids, self.lengths[axis]):
                raise IndexError(f"An index is outside an axis of length {self.lengths[axis]}.")


class NativeFunction:
    """A function of the library."""

    def __init__(self, name: str, parameters: Mapping[str, str], returns: str | None) -> None:
        self.name, self._returns = name, _SCALARS[returns]
        self.parameters = {
            key: _SCALARS.get(text) or _ArrayParameter.parse(key, text)
            for key, text in parameters.items()
        }
        self._in_order = list(self.parameters.values())
        axes = [axis for one in self._in_order for axis in getattr(one, "axes", ())]
        fixed = {axis: int(axis) for axis in axes if axis.isdecimal()}
        self._named = [axis for axis in dict.fromkeys(axes) if axis not in fixed]
        self._no_arguments = _Checked([], [], fixed, None)

    def bind(self, *arguments: Any) -> Call:
        """Check the arguments once. Only the values of indices are checked at each call."""
        checked = self._check(self._no_arguments, arguments)
        call = self._bind_checked(checked, arguments)

        def checking_first() -> Any:
            checked.check_indices()
            return call()

        return checking_first if checked.indices else call

    def partial(self, *first: Any) -> Callable[..., Any]:
        """Check the first arguments once, and the others at each call."""
        known = self._check(self._no_arguments, first)

        def call(*others: Any) -> Any:
            checked = self._check(known, others)
            checked.check_indices()
            return self._bind_checked(checked, first + others)()

        return call

    def _bind_checked(self, checked: _Checked, arguments: Sequence[Any]) -> Call:
        if not (loaded := library.active()):
            raise library.KernelsUnavailableError(f"{self.name} has no twin, and kernels are off.")
        if len(arguments) != len(self._in_order):
            raise SignatureError(f"{self.name} takes {list(self.parameters)}.")
        bits = "" if checked.real is None else _BITS[checked.real]
        function = loaded.function(self.name + bits)
        function.restype = self._returns
        lengths = [ctypes.c_int64(checked.lengths[axis]) for axis in self._named]
        call = functools.partial(function, *checked.values, *lengths)
        vars(call)["arguments"] = arguments  # C has only their addresses
        return call

    def _check(self, known: _Checked, arguments: Sequence[Any]) -> _Checked:
        """`arguments` follow those that are `known`."""
        values, indices = known.values.copy(), known.indices.copy()
        lengths, real = known.lengths.copy(), known.real
        for parameter, given in zip(self._in_order[len(values) :], arguments, strict=False):
            if not isinstance(parameter, _ArrayParameter):
                values.append(parameter(given))
                continue
            name, is_written, dtype, axes, indexes, is_optional = parameter
            if given is None and is_optional:
                values.append(None)
                continue
            if not isinstance(given, np.ndarray) or given.ndim != len(axes):
                raise SignatureError(f"{self.name} needs {name} as an array with axes {axes}.")
            if dtype is None:
                dtype = real = given.dtype if real is None else real
            flags = given.flags
            if given.dtype != dtype or not flags.c_contiguous or is_written > flags.writeable:
                raise SignatureError(f"{self.name} needs {name} packed, as {dtype}, and its own.")
            for axis, length in zip(axes, given.shape, strict=True):
                if lengths.setdefault(axis, length) != length:
                    raise SignatureError(f"{self.name} has {lengths}, but {name} {given.shape}.")
            if indexes:
                indices.append((given, indexes))
            values.append(_address(given))
        if real is not None and real not in _BITS:
            raise SignatureError(f"{self.name} takes float32 or float64, not {real}.")
        return _Checked(values, indices, lengths, real)


class Kernel(NativeFunction):
    """A function of the library, or its `twin` in a process that doesn't use the library."""

    def __init__(
        self, twin: Callable[..., Any], parameters: Mapping[str, str], returns: str | None
    ) -> None:
        in_order = {name: parameters[name] for name in inspect.signature(twin).parameters}
        super().__init__(twin.__name__, in_order, returns)
        self.twin = twin

    def __call__(self, *arguments: Any) -> Any:
        """For arrays that are new each time. What C can't take is the twin's, as are its errors."""
        if not library.active():
            return self.twin(*arguments)
        try:
            checked = self._check(self._no_arguments, arguments)
            checked.check_indices()
        except (SignatureError, IndexError):
            return self.twin(*arguments)
        return self._bind_checked(checked, arguments)()

    def _bind_checked(self, checked: _Checked, arguments: Sequence[Any]) -> Call:
        if library.active():
            return super()._bind_checked(checked, arguments)
        return functools.partial(self.twin, *arguments)


def kernel(returns: str | None = None, /, **parameters: str) -> Callable[[Any], Kernel]:
    """Makes a numpy function the twin of the C function that has its name."""
    return lambda twin: Kernel(twin, parameters, returns)


def _address(array: Array) -> Any:
    if array.flags.writeable and array.size:  # the quickest way, where it works
        return ctypes.byref(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return ctypes.c_void_p(array.ctypes.data)
