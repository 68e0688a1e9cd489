"""Reading from autograd's graph what a loss or an output was computed from."""

from __future__ import annotations

from typing import Any

from sparktrain._util import trees

_OF_LOSSES = {1: "mean", 2: "sum"}  # torch's codes for `reduction=`
_ADDING = ("AddBackward", "SubBackward", "RsubBackward", "NegBackward", "ToCopyBackward")
_SCALING = ("MulBackward", "DivBackward")
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Reshape", "Select", "ToCopy", "Clamp")


def squashed_by(tensor: Any) -> str | None:
    """The function that made probabilities of it, if one did."""
    node = getattr(tensor, "grad_fn", None)
    while node and type(node).__name__.startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}.get(type(node).__name__)


def reduction_over_rows(number: Any, rows: int) -> str | None:
    """Returns "mean" or "sum" where the graph proves it, and otherwise None."""
    return _reduction(getattr(number, "grad_fn", None), rows)


def was_squeezed(number: Any) -> bool:
    """Whether it is a single row's value, which `squeeze()` left with no axis."""
    nodes = [getattr(number, "grad_fn", None)]
    while nodes:
        name = type(node := nodes.pop()).__name__
        if name.startswith("Squeeze"):
            return True
        if node and not name.startswith(("Mean", "Sum")):
            nodes += [source for source, _ in node.next_functions]
    return False


def other_sources(result: Any, outputs: Any, began: Any) -> tuple[list[Any], bool]:
    """The parameters that `result` comes from, and whether from anything computed before `began`.

    The search ends at `outputs`.
    """
    parameters, is_older = [], False
    seen = {leaf.grad_fn for leaf in trees.leaves(outputs)}
    nodes = [getattr(leaf, "grad_fn", None) for leaf in trees.leaves(result)]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            parameters.append(node.variable)
        elif node._sequence_nr() < began._sequence_nr():
            is_older = True
        else:
            nodes += [source for source, _ in node.next_functions]
    return parameters, is_older


def _reduction(node: Any, rows: int) -> str | None:
    name = type(node).__name__
    if name.startswith(("MeanBackward", "SumBackward")):
        kind = "mean" if name.startswith("Mean") else "sum"
        return kind if node._saved_self_sym_sizes[:1] == (rows,) else None
    if hasattr(node, "_saved_reduction"):
        kind_of_loss = _OF_LOSSES.get(node._saved_reduction)
        # The mean of a loss of classes divides by a count of its own.
        return None if name.startswith("Nll") and kind_of_loss == "mean" else kind_of_loss
    if not name.startswith(_ADDING + _SCALING):
        return None
    sources = [source for source, _ in node.next_functions]
    kinds = {_reduction(source, rows) for source in sources if source}
    if name.startswith(_SCALING):
        # A constant factor leaves a mean a mean, but a sum's may be one over a count.
        by_constant = sum(map(bool, sources)) == 1 and (sources[0] or name.startswith("Mul"))
        return "mean" if by_constant and kinds == {"mean"} else None
    return kinds.pop() if len(kinds) == 1 else None
