"""A network as a list of its layers, for people to read."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sparktrain._html import table

if TYPE_CHECKING:
    from sparktrain.nn.module import Module


class Line(NamedTuple):
    depth: int
    name: str
    layer: str
    parameters: int


def outline(network: Module) -> list[Line]:
    sizes = {f"{name}.": one.size for name, one in network.named_parameters().items()}
    return [
        Line(
            name.count(".") + bool(name),
            name.rpartition(".")[2],
            layer,
            sum(size for key, size in sizes.items() if not name or key.startswith(f"{name}.")),
        )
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
