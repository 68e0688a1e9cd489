"""A tree of tensors and plain values as arrays of a snapshot, with no pickle.

Under a key, "outline" is JSON in UTF-8 that has the tree's form and its plain values, and
"length" has the length of that. Each tensor is an array that is named by its path in the tree.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.pytorch.tensors import as_real
from sparktrain.state.training import Fill, Section, StateKey, StateSlice

_CONTAINERS = {"list": list, "tuple": tuple}
# The types that numpy lacks travel as integers of their size.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
_CARRIERS |= {"complex64": "float32", "complex128": "float64"}  # with a last axis of two
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def tree_slices(key: str, tree: Any, section: Section = Section.FOREIGN) -> Iterator[StateSlice]:
    import torch

    tensors: dict[str, Any] = {}
    text = json.dumps(outlined(tree, key, tensors)).encode()
    yield _slice(section, f"{key}/length", np.array([len(text)], np.int64))
    yield _slice(section, f"{key}/outline", np.frombuffer(bytearray(text), np.uint8))
    for path, tensor in tensors.items():
        carrier = getattr(torch, _carrier(_dtype_name(tensor)))
        yield _slice(
            section, path, as_real(tensor.detach().to_dense()).view(carrier).numpy(force=True)
        )


def fetched_tree(key: str, fill: Fill, section: Section = Section.FOREIGN) -> Any:
    """With its tensors on the host. None if the stored state has nothing under `key`."""
    length = np.zeros(1, np.int64)
    fill([_slice(section, f"{key}/length", length)])
    if not length[0]:
        return None
    text = np.empty(length[0], np.uint8)
    fill([_slice(section, f"{key}/outline", text)])
    outline = json.loads(text.tobytes())
    arrays = {x["path"]: np.zeros(x["shape"], _carrier(x["dtype"])) for x in _tensors_in(outline)}
    fill([_slice(section, path, array) for path, array in arrays.items()])
    return _rebuilt(outline, arrays)


def outlined(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    """`value` as JSON. Its tensors are put into `tensors`."""
    import torch

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_known(_dtype_name(value)):
        tensors[path] = value
        shape = [*value.shape, 2] if value.is_complex() else list(value.shape)
        form = {"path": path, "shape": shape, "dtype": _dtype_name(value)}
        return form | {"kind": "tensor", "sparse": value.sparse_dim() if value.is_sparse else 0}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        items = [outlined(item, f"{path}/{key}", tensors) for key, item in value.items()]
        return {"kind": "dict", "keys": list(value), "items": items}
    if type(value) in _CONTAINERS.values():
        items = [outlined(item, f"{path}/{at}", tensors) for at, item in enumerate(value)]
        return {"kind": type(value).__name__, "items": items}
    raise ConfigurationError(
        f"The torch optimizer keeps a {type(value).__name__} at {path.partition('/')[2]!r}, which "
        "a snapshot can't hold. Its state may have tensors, numbers and strings, in lists, "
        "tuples and dicts."
    )


def _tensors_in(outline: Any) -> Iterator[dict[str, Any]]:
    if isinstance(outline, dict) and outline["kind"] == "tensor":
        yield outline
    elif isinstance(outline, dict):
        for item in outline["items"]:
            yield from _tensors_in(item)


def _rebuilt(outline: Any, arrays: Mapping[str, Array]) -> Any:
    import torch

    if not isinstance(outline, dict):
        return outline
    if outline["kind"] == "tensor":
        tensor, dtype = torch.from_numpy(arrays[outline["path"]]), getattr(torch, outline["dtype"])
        tensor = torch.view_as_complex(tensor) if dtype.is_complex else tensor.view(dtype)
        return tensor.to_sparse(outline["sparse"]) if outline["sparse"] else tensor
    items = [_rebuilt(item, arrays) for item in outline["items"]]
    if outline["kind"] == "dict":
        return dict(zip(outline["keys"], items, strict=True))
    return _CONTAINERS[outline["kind"]](items)


def _slice(section: Section, name: str, array: Array) -> StateSlice:
    return StateSlice.whole(StateKey(section, name), np.asarray(array, order="C"))


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_known(dtype: str) -> bool:
    return dtype in _DTYPES or dtype in _CARRIERS


def _carrier(dtype: str) -> str:
    if not _is_known(dtype):
        raise StorageError(f"The optimizer's stored state has tensors of the unknown {dtype!r}.")
    return _CARRIERS.get(dtype, dtype)
