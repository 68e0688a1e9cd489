"""A network as a list of its layers, for people to read."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sparktrain._util.html import table

if TYPE_CHECKING:
    from sparktrain.nn.module import Module


class Line(NamedTuple):
    """One layer of an outline."""

    depth: int
    name: str
    layer: str
    parameters: int


def outline(network: Module) -> list[Line]:
    parameters = network.named_parameters()

    def size_under(prefix: str) -> int:
        names = (name for name in parameters if not prefix or f"{name}.".startswith(f"{prefix}."))
        distinct = {id(parameters[name]): parameters[name] for name in names}
        return sum(parameter.size for parameter in distinct.values())

    return [
        Line(name.count(".") + bool(name), name.rpartition(".")[2], layer, size_under(name))
        for prefix, module in network.named_modules()
        for name, layer in module._titles(prefix)
    ]


def as_text(network: Module) -> str:
    lines = outline(network)
    texts = ["  " * one.depth + f"{one.name}: " * bool(one.name) + one.layer for one in lines]
    return "\n".join([*texts, f"{lines[0].parameters:,} parameters"])


def as_html(network: Module) -> str:

    rows = [
        ("    " * max(one.depth - 1, 0) + one.name, one.layer, one.parameters or "")
        for one in outline(network)
    ]
    return table(("name", "layer", "parameters"), rows, texts=2)
