"""Tensors as our arrays, and back: one at a time, or a whole tree of them in a snapshot.

A tree is stored with no pickle. Under its key, "outline" is JSON in UTF-8 that has the tree's form
and its plain values, and "length" has the length of that. Each tensor is named by its path.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.nn.module import Parameter
from sparktrain.pytorch import torch
from sparktrain.state.training import Fill, Section, StateKey, StateSlice

# For each type that a snapshot can hold, the type of numpy that carries it.
_CARRIERS = {
    **{name: name for name in ("bool", "uint8", "int8", "int16", "int32", "int64")},
    **{name: name for name in ("float16", "float32", "float64")},
    "bfloat16": "int16",
    "float8_e4m3fn": "int8",
    "float8_e5m2": "int8",
    "complex64": "float32",
    "complex128": "float64",  # with a last axis of two
}


class BoundParameter(NamedTuple):
    """A parameter as we know it and as the module does. `storage` is our value, as a tensor."""

    name: str
    ours: Parameter
    theirs: Any
    storage: Any
    is_copy: bool = False  # whether the module's has memory of its own

    def write_back(self) -> None:
        """Have our value follow the module's, which may have changed."""
        if self.theirs.data_ptr() != self.storage.data_ptr():  # a copy, or `.data` was assigned
            copy_back(self.name, self.theirs, self.storage)
            if not self.is_copy:
                self.theirs.data = self.storage


def copy_back(name: str, theirs: Any, storage: Any) -> None:
    value = None if theirs is None else as_real(theirs.detach())
    if value is None or value.shape != storage.shape:
        raise ConfigurationError(
            f"A parameter or a persistent buffer must keep its shape, but {name!r} went from "
            f"{list(storage.shape)} to {value if value is None else list(value.shape)}. Give it "
            "its final shape from the start, or register it with persistent=False."
        )
    storage.copy_(value)


def tensor_at(module: Any, name: str) -> Any:
    """The tensor, submodule or method with this dotted name. "" names the module itself."""
    return operator.attrgetter(name)(module) if name else module


def transient_buffers(layer: Any) -> set[str]:
    """The names of the layer's own buffers that aren't persistent."""
    return layer._non_persistent_buffers_set


def gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    """Those that run before and after its gradient is accumulated. Each is a dict or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def storages(tensors: Iterable[Any]) -> set[int]:
    """The addresses of their memory, which their views share."""
    return {one.untyped_storage().data_ptr() for one in tensors if not one.is_sparse}


def byte_span(tensor: Any) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_real(tensor: Any) -> Any:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_array(tensor: Any) -> Array:
    """A copy in a type that can be summed and stored: float32 for less, and pairs for complex."""
    tensor = as_real(tensor.detach().cpu())
    half = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if half else tensor).numpy())


def as_theirs(storage: Any, dtype: str | None, device: Any, *, copy: bool = False) -> Any:
    """`storage` itself, unless the module's tensor has another type or device."""
    wanted = getattr(torch, dtype) if dtype else storage.dtype
    if wanted.is_complex:
        return torch.view_as_complex(storage.to(device, wanted.to_real(), copy=True))
    return storage.to(device, wanted, copy=copy)


def touched_rows(gradient: Any) -> tuple[Any, Any]:
    """The numbers and the values of the rows that a table's gradient has. A row may repeat."""
    sparse = gradient if gradient.is_sparse else gradient.to_sparse(1)
    return sparse._indices()[0], sparse._values()


def as_rows(gradient: Any) -> SparseRows:
    indices, rows = (one.cpu() for one in touched_rows(gradient))
    return SparseRows(indices.numpy(), rows.numpy() if rows.element_size() > 2 else as_array(rows))


def tree_slices(key: str, tree: Any, section: Section = Section.FOREIGN) -> Iterator[StateSlice]:
    """A tree of tensors and plain values, as arrays of a snapshot."""
    tensors: dict[str, Any] = {}
    text = json.dumps(outline_of(tree, key, tensors)).encode()
    yield _slice(section, f"{key}/length", np.array([len(text)], np.int64))
    yield _slice(section, f"{key}/outline", np.frombuffer(bytearray(text), np.uint8))
    for path, tensor in tensors.items():
        carrier = getattr(torch, _CARRIERS[dtype_name(tensor)])
        carried = as_real(tensor.detach().to_dense()).view(carrier)
        yield _slice(section, path, carried.numpy(force=True))


def load_tree(key: str, fill: Fill, section: Section = Section.FOREIGN) -> Any:
    """The tree that is stored under `key`, with its tensors on the host, or else None."""
    length = np.zeros(1, np.int64)
    fill([_slice(section, f"{key}/length", length)])
    if not length[0]:
        return None
    text = np.empty(length[0], np.uint8)
    fill([_slice(section, f"{key}/outline", text)])
    outline = json.loads(text.tobytes())
    arrays: dict[str, Array] = {}
    _build_tree(outline, lambda leaf: arrays.setdefault(leaf["path"], _allocate(leaf)))
    fill([_slice(section, path, array) for path, array in arrays.items()])
    return _build_tree(outline, lambda leaf: _stored_tensor(leaf, arrays[leaf["path"]]))


def outline_of(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    """`value` as JSON. Its tensors are put into `tensors`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (torch.Tensor, torch.nn.Parameter) and dtype_name(value) in _CARRIERS:
        tensors[path] = value
        shape = [*value.shape, 2] if value.is_complex() else list(value.shape)
        form = {"path": path, "shape": shape, "dtype": dtype_name(value)}
        return form | {"kind": "tensor", "sparse": value.sparse_dim() if value.is_sparse else 0}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        items = [outline_of(item, f"{path}/{key}", tensors) for key, item in value.items()]
        return {"kind": "dict", "keys": list(value), "items": items}
    if type(value) in (list, tuple):
        items = [outline_of(item, f"{path}/{at}", tensors) for at, item in enumerate(value)]
        return {"kind": type(value).__name__, "items": items}
    raise ConfigurationError(
        f"The torch optimizer keeps a {type(value).__name__} at {path.partition('/')[2]!r}, which "
        "a snapshot can't hold. Its state may have tensors, numbers and strings, in lists, "
        "tuples and dicts."
    )


def _build_tree(outline: Any, make_leaf: Callable[[dict[str, Any]], Any]) -> Any:
    if not isinstance(outline, dict):
        return outline
    if outline["kind"] == "tensor":
        return make_leaf(outline)
    items = [_build_tree(item, make_leaf) for item in outline["items"]]
    if outline["kind"] == "dict":
        return dict(zip(outline["keys"], items, strict=True))
    return tuple(items) if outline["kind"] == "tuple" else items


def _allocate(leaf: dict[str, Any]) -> Array:
    if (dtype := leaf["dtype"]) not in _CARRIERS:
        raise StorageError(f"The optimizer's stored state has tensors of the unknown {dtype!r}.")
    return np.zeros(leaf["shape"], _CARRIERS[dtype])


def _stored_tensor(leaf: dict[str, Any], array: Array) -> Any:
    tensor, dtype = torch.from_numpy(array), getattr(torch, leaf["dtype"])
    tensor = torch.view_as_complex(tensor) if dtype.is_complex else tensor.view(dtype)
    return tensor.to_sparse(leaf["sparse"]) if leaf["sparse"] else tensor


def _slice(section: Section, name: str, array: Array) -> StateSlice:
    return StateSlice.whole(StateKey(section, name), np.asarray(array, order="C"))
