"""A table's categories and tags, looked up in the graph as the encoding looks them up."""

from __future__ import annotations

from sparktrain.data.keys import MISSING, UNKNOWN, KeyRule
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import FLOAT, Graph, floats, integers
from sparktrain.export.onnx.keys import KnownTexts, spellings
from sparktrain.tabular.encoding import FIRST_KNOWN, TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.spelling import Spelling

_UNKNOWN_SLOT, _MISSING_SLOT = FIRST_KNOWN + UNKNOWN, FIRST_KNOWN + MISSING
_PADDING = -1


def category(graph: Graph, encoding: TableEncoding, feature: Spec) -> str:
    """A column of its slots in the shared table."""
    op, name = graph.op, feature["name"]
    values = _known(encoding, feature)
    has_empty = values.has("")
    about = "" if has_empty else "The empty string is a missing value."
    text = graph.input(name, object, [], f"{_form(feature)}{about}")
    slots = values.found(graph, text, {} if has_empty else {"": _MISSING_SLOT})
    if "spelling" in feature:
        words = dict.fromkeys(["", *Spelling(**feature["spelling"]).missing], _MISSING_SLOT)
        folded = spellings(KeyRule(fold=True), trims=True, decomposes=False)
        slots = folded.found(graph, text, folded.patterns(words), slots)
    is_gap = op("Equal", slots, integers(_MISSING_SLOT))
    if encoding.strict:
        slots = graph.unless(is_gap, f"Column {name!r} has a missing value", slots, int)
    if not feature["missing"]:
        slots = op("Where", is_gap, integers(_UNKNOWN_SLOT), slots)
    return graph.with_axis(op("Add", slots, integers(encoding.first_slots[name])))


def tags(graph: Graph, encoding: TableEncoding, feature: Spec, first_row: int) -> tuple[str, str]:
    """Each tag's row in the table, and its factor. Copies of a tag share one factor."""
    op, name = graph.op, feature["name"]
    if (values := _known(encoding, feature)).has(""):
        raise ConfigurationError(
            f"In ONNX, '' pads the arrays of {name!r}, but the model knows that as a tag. Remove "
            "it from the arrays before the fit."
        )
    text = graph.input(name, object, [f"{name}_length"], "Tags, padded with the empty string.")
    slots = values.found(graph, text, {"": _PADDING})
    are_alike = op("Equal", graph.with_axis(slots, 1), graph.with_axis(slots, 2))
    copies = graph.summed(graph.cast(are_alike, FLOAT), 2)
    shares = op("Div", graph.cast(op("Greater", slots, integers(_PADDING)), FLOAT), copies)
    length = op("Sqrt", op("Max", graph.summed(shares, 1, keep=True), floats(1)))
    return op("Add", op("Max", slots, integers(0)), integers(first_row)), op("Div", shares, length)


def _form(feature: Spec) -> str:
    examples = {"boolean": "true", "date": "2024-01-31", "string": None, "binary": None}
    example = examples.get(feature.get("type", "string"), feature["values"][0])
    return f"As text, such as {example!r}. " if example else ""


def _known(encoding: TableEncoding, feature: Spec) -> KnownTexts:
    values = encoding.known(feature)
    return KnownTexts(
        feature["name"],
        feature["values"],
        values.rule,
        lambda texts: values.numbers(texts) + FIRST_KNOWN,
        _UNKNOWN_SLOT,
        decomposes=True,
        is_of_file="spelling" in feature,
    )
