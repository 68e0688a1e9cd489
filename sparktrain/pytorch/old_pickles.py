"""A `TorchModule` from a pickle that has no template, as in models of formats 1 and 2."""

from __future__ import annotations

import functools
import io
import pickle
import warnings
from typing import Any

from sparktrain.pytorch.template import Template
from sparktrain.pytorch.tensors import tensor_at

_FLOATS = "float16", "bfloat16", "float32", "float64"
_ADDITIONS = "add", "add_", "__add__", "__radd__", "__iadd__"
_SURELY_BOOLEAN = "eq", "ne", "gt", "ge", "lt", "le", "bool", "invert", "logical_not", "to", "type"


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """It computes as it did when it was stored, with all its floats in the fit's dtype."""
    module = _revived(state.pop("_module"), {})
    template = Template.of(module, {name: tensor_at(module, name) for name in state["_state"]})
    return state | {
        "device": state.get("device", "auto"),
        "_template": template,
        "_dtypes": (_FLOATS, {}, None),
        "_arguments": ((template.data,), state["_arguments"][1]),
        "_counts_with_booleans": True,
    }


def migrated_link(linked: Any) -> Any:
    """Format 2 pickled the function alone, where a template pairs it with a count of hooks."""
    if not isinstance(linked, bytes):
        return linked
    return linked.removesuffix(pickle.STOP) + pickle.NEWFALSE + pickle.TUPLE2 + pickle.STOP, []


def as_flags(tensor: Any) -> Any:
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
    for name, child in layer._modules.items():
        layer._modules[name] = child if child is None else _revived(child, made)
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
