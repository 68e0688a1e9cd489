"""An ONNX graph, built one operation at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import extra
from sparktrain._util.version import __version__
from sparktrain.errors import ConfigurationError

OPSET = 20  # the first with Gelu and RegexFullMatch
FLOAT = np.dtype(np.float32)  # onnxruntime lacks many operators for doubles
ROWS = "rows"
SAMPLE_ROWS = 3  # of a `Value`. torch would take a length of 0 or 1 for a constant
_ML = "ai.onnx.ml"
_IR_VERSION = 9
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for all but the arrays


class Value(NamedTuple):
    """A tensor of the graph, and a few rows such as it has, which tell its shape and its type."""

    name: str
    sample: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample.shape

    @property
    def dtype(self) -> np.dtype:
        return self.sample.dtype


class Bag(NamedTuple):
    """A sparse input: for each row, some columns and their values."""

    columns: str
    values: str
    sample: Any


class Graph:
    """Its methods take and give the names of tensors.

    Attributes:
        inputs: What each input holds, in words, by its name.
        outputs: Their names.
    """

    def __init__(self) -> None:
        self.onnx = extra("onnx", "onnx")
        self.inputs: dict[str, str] = {}
        self.outputs: list[str] = []
        self._graph = self.onnx.GraphProto(name="sparktrain")
        self._functions: list[Any] = []
        self._opsets = {"": OPSET}
        self._numbers = itertools.count()
        self._bytes = 0

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str], about: str) -> str:
        """`shape` is that of a row. Two parts of a model may ask for the same column."""
        declared = self._declare(name, dtype, shape)
        if name not in self.inputs:
            kind = "string" if np.dtype(dtype).kind == "O" else np.dtype(dtype).name
            self.inputs[name] = f"{kind} [{', '.join(map(str, [ROWS, *shape]))}]. {about}".strip()
            self._graph.input.append(declared)
            self._graph.input[-1].doc_string = about
        elif not any(x.name == name and x.type == declared.type for x in self._graph.input):
            raise ConfigurationError(
                f"The model reads column {name!r} in two ways, but an ONNX input has one type. "
                "Copy the column under another name before the fit."
            )
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int | None]) -> None:
        while name in self.inputs:
            name += "_"
        self._graph.node.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self._graph.output.append(self._declare(name, dtype, shape))
        self.outputs.append(name)

    def op(self, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(
        self, count: int, kind: str, *inputs: str | ArrayLike, **attributes: Any
    ) -> list[str]:
        """An array among the inputs becomes a constant, and a Python number one of 64 bits."""
        names = [one if isinstance(one, str) else self._constant(np.asarray(one)) for one in inputs]
        outputs = [self._new_name(kind) for _ in range(count)]
        node = self.onnx.helper.make_node(kind, names, outputs, name=outputs[0], **attributes)
        self._graph.node.append(node)
        return outputs

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=self._type(dtype))

    def with_axis(self, value: str, axis: int = 1) -> str:
        return self.op("Unsqueeze", value, integers(axis))

    def joined(self, values: Sequence[str], axis: int = 1) -> str:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def summed(self, value: str, axis: int, *, keep: bool = False) -> str:
        return self.op("ReduceSum", value, integers(axis), keepdims=int(keep))

    def look_up(self, value: str, table: Mapping[Any, int], default: int) -> str:
        """The keys are all strings or all integers, and there is at least one."""
        self._opsets[_ML] = 3
        keys = "keys_strings" if isinstance(next(iter(table)), str) else "keys_int64s"
        entries = {keys: list(table), "values_int64s": list(table.values())}
        self._count(sum(len(str(key)) + 8 for key in table))
        return self.op("LabelEncoder", value, domain=_ML, default_int64=default, **entries)

    def matches(self, text: str, pattern: str) -> str:
        self._count(len(pattern.encode()))
        return self.op("RegexFullMatch", text, pattern=pattern)

    def unless(self, is_bad: str, problem: str, value: str, dtype: DTypeLike) -> str:
        """Give `value`, or fail and name the `problem`. Only an index out of range can raise."""
        count = self.op("ReduceSum", self.cast(is_bad, np.int64), keepdims=0)
        zero = self.op("Gather", np.zeros(1, dtype), count)
        self._graph.node[-1].name = self._new_name(problem)
        return self.op("Add", value, zero)

    def include(self, model: Any, inputs: Sequence[str]) -> list[str]:
        """Add another model as a part of this one, on these inputs, and return its outputs."""
        part = self.onnx.compose.add_prefix(model, self._new_name("part") + "/")
        self._count(sum(one.ByteSize() for one in part.graph.initializer))
        for value, declared in zip(inputs, part.graph.input, strict=True):
            self._graph.node.append(
                self.onnx.helper.make_node("Identity", [value], [declared.name])
            )
        self._graph.node.extend(part.graph.node)
        self._graph.initializer.extend(part.graph.initializer)
        self._functions += part.functions
        self._opsets |= {one.domain: one.version for one in part.opset_import if one.domain}
        return [one.name for one in part.graph.output]

    def drop_unused(self) -> None:
        """One part of a network may need only some of the inputs."""
        needed = set(self.outputs)
        for at in reversed(range(len(self._graph.node))):
            if needed.intersection((node := self._graph.node[at]).output):
                needed.update(_names_read(node))
            else:
                del self._graph.node[at]
        for listed in (self._graph.input, self._graph.initializer):
            for at in reversed(range(len(listed))):
                if listed[at].name not in needed:
                    del listed[at]
        self.inputs = {name: about for name, about in self.inputs.items() if name in needed}

    def to_bytes(self, metadata: Mapping[str, str]) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in self._opsets.items()],
            functions=self._functions,
            ir_version=_IR_VERSION,
            producer_name="sparktrain",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        data: bytes = model.SerializeToString()
        self.onnx.checker.check_model(data)
        return data

    def _constant(self, array: Array) -> str:
        self._count(array.nbytes)
        name = self._new_name("constant")
        self._graph.initializer.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def _count(self, nbytes: int) -> None:
        self._bytes += nbytes
        if self._bytes > _MOST_BYTES:
            raise ConfigurationError(
                "The model is larger than the 2 GB that one ONNX file holds. Export one part of "
                "it with method=, or serve it with predict."
            )

    def _new_name(self, kind: str) -> str:
        return f"sparktrain/{kind}_{next(self._numbers)}"

    def _declare(self, name: str, dtype: DTypeLike, shape: Sequence[Any]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self._type(dtype), [ROWS, *shape])

    def _type(self, dtype: DTypeLike) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _names_read(node: Any) -> Iterator[str]:
    """Yield a node's inputs, and those of the branches of an If or the body of a Loop."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def floats(values: Any) -> Array:
    return np.asarray(values, FLOAT)
