"""A torch module as a part of the graph, by torch's own exporter."""

from __future__ import annotations

import warnings
from typing import Any

from sparktrain._util import trees
from sparktrain._util.checks import extra
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import OPSET, Graph, Value
from sparktrain.pytorch.inputs import Routing, routing
from sparktrain.pytorch.module import TorchModule
from sparktrain.pytorch.tensors import tensor_at


def torch_module(graph: Graph, layer: TorchModule, x: Any, method: str | None = None) -> Any:
    """Add a bound module, without half precision, and return the `Value`s of its outputs."""
    import torch

    extra("onnxscript", "onnx")
    state = layer.named_parameters() | layer.named_buffers()
    module = layer.trained_module({name: one.value for name, one in state.items()}, as_fitted=True)
    module = module.float() if layer.blueprint.dtypes.of_inputs else module
    function = module if method is None else tensor_at(module, method)
    named: dict[str, Value] = x if isinstance(x, dict) else {"": x}
    route = Routing([""], {})
    if isinstance(x, dict):
        route = routing(function, list(x), method)
    names = [*route.positional, *route.keywords.values()]

    def call(tensors: tuple[Any, ...]) -> Any:
        outputs = route.call(function, dict(zip(names, tensors, strict=True)))
        return getattr(outputs, "logits", outputs)

    class Flat(torch.nn.Module):  # type: ignore[misc]
        """Takes and gives plain tensors."""

        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(trees.leaves(call(tensors)))

    tensors = tuple(torch.tensor(named[name].sample) for name in names)
    with torch.no_grad():
        outputs = call(tensors)
    exported = _export(Flat().eval(), tensors, type(module).__name__)
    results = graph.include(exported, [named[name].name for name in names])
    pairs = zip(results, trees.leaves(outputs), strict=True)
    return trees.with_leaves(outputs, [Value(name, one.numpy()) for name, one in pairs])


def _export(module: Any, tensors: tuple[Any, ...], title: str) -> Any:
    import torch

    free = torch.export.Dim
    shapes = [{0: free.DYNAMIC} | dict.fromkeys(range(1, x.ndim), free.AUTO) for x in tensors]
    options = {"opset_version": OPSET, "dynamic_shapes": (tuple(shapes),), "verbose": False}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch's own calls
            return torch.onnx.export(module, tensors, dynamo=True, **options).model_proto
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ConfigurationError(
            f"torch's exporter can't write {title} as ONNX: {cause[:300]} Serve it with predict."
        ) from error
