"""The two towers of a fitted network, for `top_k`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from sparktrain.data.columns import RawEncoding
from sparktrain.errors import ConfigurationError
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.nn import Branches, Sequential
from sparktrain.nn.plans import is_as_built
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.ranking.request import Tower

_VECTOR = "sparktrain vector"
_USUAL_WIDTH = 512  # of the towers of a network that gives only their score


def towers_of(fitted: FittedNetwork, names: Sequence[str] | None) -> list[Tower]:
    """The query's and then the candidate's."""
    return [partial(_with_vectors, fitted, name) for name in _tower_names(fitted, names)]


def vector_bytes(fitted: FittedNetwork) -> int:
    """About how large a tower's vector is, going by the network's outputs."""
    shapes = fitted.signature.shapes.values() if fitted.signature else ()
    width = max((math.prod(shape[1:]) for shape in shapes), default=1)
    return (width if width > 1 else _USUAL_WIDTH) * fitted.dtype.itemsize


def _with_vectors(fitted: FittedNetwork, tower: str, frame: Frame) -> Any:
    return fitted.transform(frame, None, _VECTOR, tower, None, "error")


def _tower_names(fitted: FittedNetwork, given: Sequence[str] | None) -> Sequence[str]:
    """Only built-in layers show which of their parts makes an output, so others must be named."""
    encoding = fitted.columns.encoding
    if None in encoding.tables or (isinstance(encoding, RawEncoding) and len(encoding.sources) > 1):
        raise ConfigurationError(
            "top_k runs each tower on its own columns, but this model encodes or collates "
            f"{encoding.columns[:10]} together. Fit two towers on named inputs, such as a "
            "Vocabulary or a TableEncoder for each."
        )
    if given is not None:
        if not (isinstance(given, list | tuple) and [*map(type, given)] == [str, str]):
            raise ConfigurationError(
                f"towers must name the query's and then the candidate's, such as ('user', 'item'), "
                f"not {given!r}."
            )
        return given
    prefix, layer = "", fitted.network
    while isinstance(layer, Sequential) and is_as_built(layer) and len(layer.named_layers) == 1:
        ((name, layer),) = layer.named_layers.items()
        prefix += f"{name}."
    is_apart = isinstance(layer, Branches) and is_as_built(layer) and layer.join is None
    if not (isinstance(layer, Branches) and is_apart and len(layer.named_layers) == 2):
        raise ConfigurationError(
            "top_k needs two towers, as in nn.Branches({'user': ..., 'item': ...}, join=None), "
            f"but the network is another {type(layer).__name__}. Name the methods or submodules "
            "that give a query's and a candidate's vector, as in towers=('user', 'item')."
        )
    return [prefix + name for name in layer.named_layers]
