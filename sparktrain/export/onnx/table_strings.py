"""A table's categories and tags, looked up in the graph as the encoding looks them up."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import FLOAT, Graph, floats, integers
from sparktrain.export.onnx.patterns import Spellings
from sparktrain.tabular import known, raw
from sparktrain.tabular.encoding import FIRST_KNOWN, TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.text.profiles import present

Answers = Callable[[Iterable[str]], dict[str, int]]

_UNKNOWN_SLOT, _MISSING_SLOT = (one + FIRST_KNOWN for one in (known.UNKNOWN, known.MISSING))
_PADDING = -1
_TRUTHS = "true", "false", "True", "False", "TRUE", "FALSE", "1", "0"
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])0*([0-9]*)(?:\.(?=[0-9])([0-9]*?)0*)?")


def category(graph: Graph, encoding: TableEncoding, feature: Spec) -> str:
    """A column of its slots in the shared table."""
    op, name = graph.op, feature["name"]
    has_empty = "" in feature["values"]
    about = "" if has_empty else "The empty string is a missing value."
    text = graph.input(name, object, [], f"{_form(feature)}{about}")
    slots = _slots(graph, encoding, feature, text, {} if has_empty else {"": _MISSING_SLOT})
    if "spelling" in feature:
        words = dict.fromkeys(["", *Spelling(**feature["spelling"]).missing], _MISSING_SLOT)
        spellings = _spellings(folds=True, trims=True, decomposes=False)
        slots = spellings.found(graph, text, spellings.patterns(words), slots)
    is_gap = op("Equal", slots, integers(_MISSING_SLOT))
    if encoding.strict:
        slots = graph.unless(is_gap, f"Column {name!r} has a missing value", slots, int)
    if not feature["missing"]:
        slots = op("Where", is_gap, integers(_UNKNOWN_SLOT), slots)
    return graph.with_axis(op("Add", slots, integers(encoding.first_slots[name])))


def tags(graph: Graph, encoding: TableEncoding, feature: Spec, first_row: int) -> tuple[str, str]:
    """Each tag's row in the table, and its factor. Copies of a tag share one factor."""
    op, name = graph.op, feature["name"]
    if "" in feature["values"]:
        raise ConfigurationError(
            f"In ONNX, '' pads the arrays of {name!r}, but the model knows that as a tag. Remove "
            "it from the arrays before the fit."
        )
    text = graph.input(name, object, [f"{name}_length"], "Tags, padded with the empty string.")
    slots = _slots(graph, encoding, feature, text, {"": _PADDING})
    are_alike = op("Equal", graph.with_axis(slots, 1), graph.with_axis(slots, 2))
    copies = graph.summed(graph.cast(are_alike, FLOAT), 2)
    shares = op("Div", graph.cast(op("Greater", slots, integers(_PADDING)), FLOAT), copies)
    length = op("Sqrt", op("Max", graph.summed(shares, 1, keep=True), floats(1)))
    return op("Add", op("Max", slots, integers(0)), integers(first_row)), op("Div", shares, length)


def _form(feature: Spec) -> str:
    examples = {"boolean": "true", "date": "2024-01-31", "string": None, "binary": None}
    example = examples.get(feature.get("type", "string"), feature["values"][0])
    return f"As text, such as {example!r}. " if example else ""


def _slots(
    graph: Graph, encoding: TableEncoding, feature: Spec, text: str, special: dict[str, int]
) -> str:
    """The encoding's own answers for some texts, and for all that are spelled like them."""

    def answers(texts: Iterable[str]) -> dict[str, int]:
        numbers = encoding.known(feature).numbers(pa.array(texts := list(texts), pa.string()))
        pairs = zip(texts, numbers.tolist(), strict=True)
        return {one: at + FIRST_KNOWN for one, at in pairs if at >= 0}

    values, is_spelled = feature["values"], "spelling" in feature
    slots = answers([*values, *_TRUTHS, *(f"{x}.0" for x in values if x.lstrip("-").isdecimal())])
    found = graph.looked_up(text, slots | special, _UNKNOWN_SLOT)
    if feature.get("type", "string") not in ("string", "binary"):
        return found
    options = {"folds": encoding.fold, "trims": encoding.fold or is_spelled}
    loose = _spellings(**options, decomposes=True)
    if is_spelled:  # a file's 007 may have been saved again as 7
        found = loose.found(graph, text, dict(_number_patterns(values, answers)), found)
    varied = {x: at for x, at in slots.items() if loose.has_others(x)}
    patterns = loose.patterns(varied)
    found = loose.found(graph, text, patterns, found)
    reached = set(patterns.values())
    if shadowed := {x: at for x, at in varied.items() if at not in reached}:
        exact = _spellings(**options, decomposes=False)  # training had both forms of an accent
        found = exact.found(graph, text, exact.patterns(shadowed), found)
    return found


def _number_patterns(values: list[str], answers: Answers) -> Iterator[tuple[str, int]]:
    """All ways to write each number that only one of the values means."""
    numbers = [found.groups("") for found in map(_NUMBER.fullmatch, values) if found]
    others = {
        f"{sign or '+'}0{whole}.{part}0": (sign, whole, part) for sign, whole, part in numbers
    }
    for other, slot in answers(others).items():
        sign, whole, part = others[other]
        if whole or part:
            yield f"{sign or '[+]?'}0*{whole}" + (rf"\.{part}0*" if part else r"(?:\.0+)?"), slot
        else:
            yield r"[+-]?0*\.?0+", slot


@functools.cache
def _spellings(*, folds: bool, trims: bool, decomposes: bool) -> Spellings:
    def key(text: pa.Array) -> pa.Array:
        return raw.folded(text) if folds else present(text, ()).fill_null("") if trims else text

    return Spellings(key, decomposes=decomposes)
