"""Finding the output and the label that a loss or a metric is meant for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.errors import DataError

IGNORED = -100  # the label of a token that doesn't count, as PyTorch has it


def main_output(outputs: Any) -> Any:
    """The only output, or the one named "logits". None if there is no such output."""
    if trees.is_leaf(outputs):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    if trees.is_leaf(logits := getattr(outputs, "logits", logits)):
        return logits
    found = trees.leaves(outputs)
    return found[0] if len(found) == 1 else None


def required_main_output(outputs: Any, user: object) -> Any:
    if (found := main_output(outputs)) is None:
        names = [name for name, _ in trees.named_leaves(outputs)]
        returned = f"the outputs {names}" if names else f"a {type(outputs).__name__}"
        raise DataError(
            f"{user} takes one output, but the network returned {returned}. Say which is meant, "
            "as in loss={name: ...} and metrics={name: [...]}, or use a function of all of them."
        )
    return found


def output_named(outputs: Any, name: str, names: Sequence[str]) -> Any:
    """The output for one of `names`. A plain tuple's are taken by number, or else in order."""
    if not name or trees.is_leaf(outputs):
        return outputs
    members = trees.members(outputs) or {}
    found = dict(trees.named_leaves(outputs)) | {str(key): x for key, x in members.items()}
    if name in found:
        return found[name]
    if 0 in members and len(members) == len(names):
        return members[names.index(name)]
    raise DataError(
        f"There is a loss or a metric for {name!r}, but the network's outputs are "
        f"{list(map(str, members))}. Name one of those."
    )


def select_output(outputs: Any, select: str | None) -> Any:
    """The one array that a user asks for by its name, or by there being no other."""
    named = dict(trees.named_leaves(outputs))
    if trees.is_leaf(outputs) and select in (None, "logits"):
        return outputs
    found = main_output(outputs) if select is None else named.get(str(select))
    if found is None:
        which = f"the outputs {list(named)}" if "" not in named else "only one output"
        raise DataError(f"The network has {which}, and select= is {select!r}. Have it name one.")
    return found


def label_named(labels: Any, name: str) -> Any:
    """A lone label serves every output."""
    return labels.get(name) if name and isinstance(labels, dict) else labels


def column_named(columns: Mapping[Any, str], name: str) -> str | None:
    """Find the column of the label that `label_named` gives."""
    return next((column for own, column in columns.items() if not own or own == name), None)


def no_row_axis(length: int, rows: int) -> DataError:
    return DataError(
        f"weight= gives each of {rows} rows a weight, but the outputs' first axis has length "
        f"{length}. Keep the rows on that axis, or weigh them in the loss."
    )


def with_row_axis(outputs: Any, shapes: Mapping[str, Sequence[int]]) -> Any:
    """The outputs for a single row, with the first axis that `squeeze()` may have taken."""

    def lacks_it(name: str, leaf: Any) -> bool:
        if name in shapes:
            return bool(leaf.ndim < len(shapes[name]))
        return tuple(leaf.shape[:1]) != (1,) and (leaf.ndim > 0 or name != "loss")

    named = list(trees.named_leaves(outputs))
    if not any(lacks_it(*pair) for pair in named):
        return outputs
    return trees.with_leaves(outputs, [x[None] if lacks_it(name, x) else x for name, x in named])


def class_axis(outputs: Sequence[int], labels: Sequence[int]) -> int | None:
    """For the shapes of a row of tokens: 1 as in PyTorch's losses, -1, or None if unclear."""
    first, last = tuple(outputs[1:]) == tuple(labels), tuple(outputs[:-1]) == tuple(labels)
    return None if first == last else 1 if first else -1


def as_logits(outputs: Array, squashed_by: str | None) -> Array:
    """Undo the "sigmoid" or the "softmax" that made probabilities of them, if one did."""
    if squashed_by is None:
        return outputs
    chances = outputs.astype(np.float64)
    logits = np.log(np.maximum(chances, 1e-300))
    if squashed_by == "sigmoid" or outputs[0].size == 1:
        logits -= np.log(np.maximum(1 - chances, 1e-300))
    return np.asarray(logits)


def centered(logits: Array) -> Array:
    """One logit per class, summing to zero: Spark's binary evaluator ranks by the second alone."""
    logits = logits.reshape(len(logits), -1).astype(np.float64)
    logits = logits * [0, 1] if logits.shape[1] == 1 else logits
    return logits - logits.mean(axis=1, keepdims=True)


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
