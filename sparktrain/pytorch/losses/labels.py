"""A label takes the shape and the type that each operation of a loss function needs of it.

A column has no say in whether its labels are `(n,)` or `(n, 1)`, or integers or floats. Nor can the
outputs decide it: with outputs `(n, 1)`, `out - y` needs the one shape and `out[:, 0] - y` the
other. So it is decided where a label meets the outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from sparktrain._util import trees
from sparktrain.errors import DataError
from sparktrain.objective.outputs import IGNORED


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSSES_OF_CLASSES = _names("cross_entropy nll_loss multi_margin_loss")
_LOSSES_OF_VALUES = _names(
    """binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multilabel_soft_margin_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss"""
)
_BROADCASTING = _LOSSES_OF_VALUES | _names(
    """add addcdiv addcmul and atan2 broadcast_tensors clamp clip copysign cosine_similarity dist
    div divide eq fmax fmin fmod ge greater greater_equal gt hypot iand ior isclose le lerp less
    less_equal logaddexp logical_and logical_or logical_xor lt masked_fill max maximum min minimum
    mul multiply ne not_equal or pairwise_distance pow remainder rsub special_xlog1py special_xlogy
    sub subtract true_divide where xlogy xor"""
)
_TAKING_FLOATS = _LOSSES_OF_VALUES | _names(
    """bmm cdist cosine_similarity dot einsum inner lerp linalg_norm linalg_vector_norm log_softmax
    matmul mean mm mv norm quantile softmax std var"""
)
_INDICES_FIRST = _names("bincount embedding one_hot")
_INDICES_LATER = _names("gather getitem index_select take_along_dim")
_OF_THE_FIRST = _INDICES_LATER | _names("expand_as masked_select reshape_as to type_as view_as")


class _Origin(NamedTuple):
    """What a tensor was computed from."""

    outputs: bool  # or else from labels alone
    expanded: bool = False  # the function gave it a further axis, and so means to broadcast it


class LabelFitter:
    """Follows one call of a loss function. Untracked tensors, such as constants, stay as they are.

    Attributes:
        seen: What the function passed to torch's own losses, for the metrics to know.
    """

    def __init__(self, outputs: list[Any], labels: Any, dtype: Any, *, opaque: bool) -> None:
        """With `opaque`, outputs lie inside an object, so an untracked tensor is taken for one."""
        from torch.utils.weak import WeakIdKeyDictionary

        self.seen: dict[str, Any] = {}
        self._outputs, self._dtype = outputs, dtype
        self._untracked = _Origin(outputs=True) if opaque else None
        self._origins = WeakIdKeyDictionary()
        self._origins.update((leaf, _Origin(outputs=True)) for leaf in outputs)
        self._origins.update((leaf, _Origin(outputs=False)) for leaf in trees.leaves(labels))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with _mode_class()(self._operate):
            return function(*arguments)

    def _operate(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(operation, "__name__", "").strip("_")
        tensors = _tensors([*args, *kwargs.values()])
        origins = [(x, self._origins.get(x, self._untracked)) for x in tensors]
        tracked = [(tensor, origin) for tensor, origin in origins if origin]
        if name in ("cross_entropy", "nll_loss"):
            self.seen["ignored"] = kwargs.get("ignore_index", IGNORED)
        elif name == "binary_cross_entropy":
            self.seen["takes_probabilities"] = True

        partners = [tensor for tensor, origin in tracked if origin.outputs and not origin.expanded]
        for label, origin in tracked:
            if origin.outputs:
                continue
            fitted = self._cast(name, label, args)
            if name in _LOSSES_OF_VALUES:  # none of these is meant to broadcast
                fitted = self._align(fitted, [x for x, other in tracked if other.outputs])
            elif name in _BROADCASTING and not origin.expanded:
                fitted = self._align(fitted, partners)
            if fitted is not label:
                args = _replace(args, label, fitted)
                kwargs = {key: _replace(value, label, fitted) for key, value in kwargs.items()}

        result = operation(*args, **kwargs)
        if name == "broadcast_tensors":
            for tensor, (_, own) in zip(result, origins, strict=True):
                self._origins[tensor] = own
        elif name in _OF_THE_FIRST and origins and origins[0][1]:
            self._track(result, tracked[:1])
        elif tracked:
            self._track(result, tracked)
        return result

    def _cast(self, name: str, label: Any, args: tuple[Any, ...]) -> Any:
        is_first = bool(args) and label is args[0]
        if name in _LOSSES_OF_CLASSES and label is args[1]:
            if label.shape == args[0].shape:  # probabilities
                return label.to(args[0].dtype)
            return class_numbers(label.squeeze(-1) if label.ndim == args[0].ndim else label)
        if name in (_INDICES_FIRST if is_first else _INDICES_LATER) and label.is_floating_point():
            return class_numbers(label)
        if name in _TAKING_FLOATS and not (label.is_floating_point() or label.is_complex()):
            return label.to(self._dtype)
        return label

    def _align(self, label: Any, partners: list[Any]) -> Any:
        """Reshape a label so that its rows meet those of what was computed from the outputs."""
        for partner in partners:
            if label.shape == (*partner.shape, 1) and partner.ndim:
                return label.squeeze(-1)
            # Any other wide tensor may hold pairs of rows, and the label be meant for its columns.
            has_rows = partner.shape[-1:] == (1,) or any(partner is x for x in self._outputs)
            if partner.shape[:-1] == label.shape and label.ndim and has_rows:
                return label.unsqueeze(-1)
        return label

    def _track(self, result: Any, sources: list[tuple[Any, _Origin]]) -> None:
        axes = max(tensor.ndim for tensor, _ in sources)
        widest = [origin for tensor, origin in sources if tensor.ndim == axes]
        outputs, expanded = any(x.outputs for x in widest), all(x.expanded for x in widest)
        for tensor in _tensors([result]):
            is_expanded = tensor.ndim > axes or (tensor.ndim == axes and expanded)
            self._origins[tensor] = _Origin(outputs, is_expanded)


def class_numbers(labels: Any) -> Any:
    if labels.is_floating_point() and (labels != labels.floor()).any():
        raise DataError("The loss takes whole numbers as labels, but some have fractions.")
    return labels.long()


def _tensors(values: Any) -> list[Any]:
    import torch

    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _replace(value: Any, old: Any, new: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replace(member, old, new) for member in value)
    return new if value is old else value


@functools.cache
def _mode_class() -> Any:
    import torch

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, operate: Callable[..., Any]) -> None:
            super().__init__()
            self._operate = operate

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._operate(func, tuple(args), kwargs or {})

    return Mode
