"""Modules made of other modules."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance, one_of
from sparktrain._util.groups import input_of_branch
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.activations import ActivationLayer, Identity, TakesActivation
from sparktrain.nn.embedding import JoinedLookups
from sparktrain.nn.module import Buffer, Module, Parameter, run_forward
from sparktrain.nn.plans import BuiltIn, can_plan, is_as_built, is_trained
from sparktrain.nn.recorder import Backward, Recorder


class Container(BuiltIn):
    """A module whose children have names. Each child is a copy of the module that was given."""

    shares_input = False  # whether each child gets its inputs as they are

    def __init__(self, children: Mapping[str, Module]) -> None:
        owners: dict[int, str] = {}
        for name, child in children.items():
            instance(f"Layer {name} of {type(self).__name__}", child, Module, "nn.Linear(4, 2)")
            if child.named_parameters() and owners.setdefault(id(child), name) != name:
                raise ConfigurationError(
                    f"Layers {owners[id(child)]} and {name} are the same {child!r}, but built-in "
                    "layers run once in a pass. Create it twice and, to share weights, set "
                    "`second.weight = first.weight`."
                )
        if not children:
            raise ConfigurationError(f"{type(self).__name__} needs at least one layer.")
        self._children = _copy_layers(children)
        # With the originals too, a network that is wrapped again and again would double each time.
        own = {id(child): self._children[name] for name, child in children.items()}
        args, kwargs = self._arguments
        self._arguments = _replace_layers(args, own), _replace_layers(kwargs, own)

    @property
    def named_layers(self) -> Mapping[str, Module]:
        return self._children

    def direct_members(self) -> Iterator[tuple[str, Any]]:
        return iter(self._children.items())

    def plan_steps(self) -> None:
        """The children's own plans are for when the whole has none, as for a sparse input."""
        super().plan_steps()
        if is_as_built(self):
            for child in self._children.values():
                child.plan_steps()


class Sequential(Container):
    """Layers applied in order. They are named "0", "1" and so on, or by keyword or a mapping."""

    reports_layers = True
    _stages: Sequence[Module] = ()  # the layers in training, where some have been joined in plans

    def __init__(self, *layers: Module | Mapping[str, Module], **named: Module) -> None:
        children: dict[str, Any] = {}
        for at, layer in enumerate(layers):
            children.update(layer if isinstance(layer, Mapping) else {str(at): layer})
        super().__init__(children | named)

    def record_passes(self, recorder: Recorder, x: Any) -> tuple[Any, Backward]:
        by_stages = self._stages and self.replica_context.follows_plans and not recorder.plans
        layers = self._stages if by_stages else list(self._children.values())
        recorded = []
        for layer, activation in _with_activations(layers, fuse=recorder.plans):
            if activation and isinstance(layer, TakesActivation):
                x, through = layer.record_passes(recorder, x, activation.activation_kind)
            else:
                x, through = recorder.layer(layer, x)
            recorded.append((layer, through))
            recorder.between_layers(self)

        def backward(grad: Any) -> Any:
            for layer, through in reversed(recorded):
                grad = through(grad)
                recorder.between_layers(self, layer)
                if not layer.needs_input_gradient or (grad is None and recorder.plans):
                    return None
            return grad

        return x, backward

    def plan_steps(self) -> None:
        """Between a user's own layers, or after a first one that gets an input with no plan."""
        super().plan_steps()
        if not is_as_built(self):
            return
        layers = list(self._children.values())
        if can_plan(self):
            runs = [layers[:1], layers[1:]]
        else:
            runs = [list(run) for _, run in itertools.groupby(layers, can_plan)]
        self._stages = [stage for run in runs for stage in self._as_stages(run)]

    def _as_stages(self, run: list[Module]) -> list[Module]:
        if len(run) < 2 or not can_plan(run[0]):
            return run
        # It must hold these very layers, which `__init__` would copy.
        stage = Sequential.__new__(Sequential)
        stage._children = {str(at): layer for at, layer in enumerate(run)}
        stage.replica_context = self.replica_context
        stage.needs_input_gradient = all(layer.needs_input_gradient for layer in run)
        BuiltIn.plan_steps(stage)
        return [stage]

    def mark_as_first(self) -> None:
        """Backward can stop at the first layer that is trained."""
        super().mark_as_first()
        layers = list(self._children.values())
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            if is_trained(layer):
                layer.mark_as_first()
                if following and isinstance(layer, Branches) and layer.has_untrained_columns():
                    following.spare_gradient(layer.trained_columns())
                return

    def spare_gradient(self, wanted: Callable[[], slice]) -> None:
        next(iter(self._children.values())).spare_gradient(wanted)

    def inputs_used(self, names: Sequence[str]) -> Sequence[str]:
        first = next(iter(self._children.values()))
        return first.inputs_used(names) if is_as_built(self) else names

    def takes_sparse(self, name: str | None) -> bool:
        return next(iter(self._children.values())).takes_sparse(name)

    def takes_booleans(self) -> bool:
        return next(iter(self._children.values())).takes_booleans()


class Residual(Container):
    """`body(x) + x`, or `body(x) + shortcut(x)`."""

    def __init__(self, body: Module, shortcut: Module | None = None) -> None:
        super().__init__({"body": body, "shortcut": Identity() if shortcut is None else shortcut})

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        y, through_body = recorder.layer(self._children["body"], x)
        kept, through_shortcut = recorder.layer(self._children["shortcut"], x)
        if y.shape != kept.shape:
            raise DataError(
                f"A Residual's body gives rows of shape {y.shape[1:]}, but its shortcut "
                f"{kept.shape[1:]}. Give it a shortcut= that makes them alike."
            )

        def backward(grad: Array) -> Array | None:
            one, other = through_body(recorder.lent(grad)), through_shortcut(grad)
            return None if one is None or other is None else recorder.combined(np.add, [one, other])

        return recorder.combined(np.add, [y, kept]), backward

    def mark_as_first(self) -> None:
        super().mark_as_first()
        for child in self._children.values():
            child.mark_as_first()


class Branches(Container):
    """Runs named branches side by side, and joins their outputs.

    A branch gets the input that has its name or, if there is none, all of the input. A group of
    inputs, such as a `TableEncoder` gives, that has the name of a branch goes to that one alone.

    Args:
        join: "concat" along the last axis, or the element-wise "product" or "sum". With None,
            the outputs are a dict by the branches' names, as for several tasks.
    """

    _edges: list[int]  # of the branches' columns in the last concatenation

    def __init__(self, branches: Mapping[str, Module], *, join: str | None = "concat") -> None:
        super().__init__(instance("branches", branches, Mapping, '{"user": nn.Embedding(100, 8)}'))
        self.join = one_of("join", join, ("concat", "product", "sum", None))

    def record_passes(self, recorder: Recorder, x: Any) -> tuple[Any, Backward]:
        is_named = isinstance(x, dict)
        outputs, lookups = {}, JoinedLookups(recorder)
        backwards: list[Backward] = []
        for at, (name, child) in enumerate(self._children.items()):
            own = input_of_branch(x, name, self._children)
            if self.join == "concat" and (stand_in := lookups.take(at, child, own)) is not None:
                outputs[name] = stand_in
                backwards.append(lambda grad: None)
                continue
            outputs[name], through = run_forward(child, own, partial(recorder.layer, child))
            backwards.append(through)
        if self.join is None:
            y, shares_of = outputs, lambda grad: [grad[name] for name in outputs]
        else:
            y, shares_of = self._join(recorder, list(outputs.values()), lookups)

        def backward(grad: Any) -> Array | None:
            shares = zip(backwards, shares_of(grad), strict=True)
            below = [through(share) for through, share in shares]
            if is_named or any(one is None for one in below):
                return None
            return recorder.combined(np.add, below)

        return y, backward

    def _join(
        self, recorder: Recorder, outputs: list[Array], lookups: JoinedLookups
    ) -> tuple[Any, Backward]:
        """The outputs as one, and what gives the gradient of each."""
        dtype, is_concat = self.replica_context.dtype, self.join == "concat"
        parts = [y[:, None] if y.ndim == 1 else y for y in outputs]
        parts = [y if y.dtype == dtype else recorder.copy(y, dtype) for y in parts]
        if len({y.shape[: -1 if is_concat else None] for y in parts}) > 1:
            shapes = dict(zip(self._children, (y.shape[1:] for y in outputs), strict=True))
            raise DataError(f"Rows of shapes {shapes} have no {self.join}. Resize or flatten some.")
        if is_concat:
            edges = list(itertools.accumulate((y.shape[-1] for y in parts), initial=0))
            joined = recorder.array((*parts[0].shape[:-1], edges[-1]), dtype)
            if lookups:
                lookups.record_forward(joined, edges)
                for at in (at for at in range(len(parts)) if at not in lookups):
                    recorder.call(np.copyto, joined[:, edges[at] : edges[at + 1]], parts[at])
            else:
                recorder.call(np.concatenate, parts, -1, joined)
            recorder.call(setattr, self, "_edges", edges)
        else:
            joined = recorder.combined(np.add if self.join == "sum" else np.multiply, parts)

        def shares_of(grad: Array) -> list[Array]:
            if is_concat:
                lookups.record_backward(grad)
                shares = [grad[..., start:stop] for start, stop in itertools.pairwise(edges)]
            elif self.join == "sum":
                shares = [*(recorder.lent(grad) for _ in parts[1:]), grad]
            else:
                others = (parts[:at] + parts[at + 1 :] for at in range(len(parts)))
                shares = [recorder.combined(np.multiply, [grad, *factors]) for factors in others]
            pairs = zip(shares, outputs, strict=True)
            return [share[:, 0] if y.ndim == 1 else share for share, y in pairs]

        return joined, shares_of

    def mark_as_first(self) -> None:
        super().mark_as_first()
        for child in self._children.values():
            child.mark_as_first()

    def has_untrained_columns(self) -> bool:
        return self.join == "concat" and not all(map(is_trained, self._children.values()))

    def trained_columns(self) -> Callable[[], slice]:
        """After a forward pass, it gives the joined columns whose gradient is of any use."""
        trained = [at for at, child in enumerate(self._children.values()) if is_trained(child)]

        def columns() -> slice:
            if self.needs_input_gradient:
                return slice(None)
            return slice(self._edges[trained[0]], self._edges[trained[-1] + 1])

        return columns

    def inputs_used(self, names: Sequence[str]) -> Sequence[str]:
        if not is_as_built(self):
            return names
        used: set[str] = set()
        for name, child in self._children.items():
            used.update([name] if name in names else child.inputs_used(names))
        return [name for name in names if name in used]

    def takes_sparse(self, name: str | None) -> bool:
        return True  # each branch decides for itself

    def takes_booleans(self) -> bool:
        return True


def _with_activations(
    layers: Sequence[Module], *, fuse: bool
) -> Iterator[tuple[Module, ActivationLayer | None]]:
    """Each layer, with the activation after it if one pass is to do both."""
    at = 0
    while at < len(layers):
        layer, following = layers[at], layers[at + 1] if fuse and at + 1 < len(layers) else None
        if isinstance(layer, TakesActivation) and isinstance(following, ActivationLayer):
            yield layer, following
            at += 2
        else:
            yield layer, None
            at += 1


def _replace_layers(arguments: Any, own: Mapping[int, Module]) -> Any:
    if isinstance(arguments, Mapping):
        return {name: _replace_layers(one, own) for name, one in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)(_replace_layers(one, own) for one in arguments)
    return own.get(id(arguments), arguments)


def _copy_layers(children: Mapping[str, Module]) -> dict[str, Module]:
    """Each child is copied by itself, but weights that were tied between children stay tied."""
    uses: dict[Parameter | Buffer, set[tuple[int, str]]] = {}
    first_child: dict[int, str] = {}
    for name, child in children.items():
        for _, module in child.named_modules():
            for member, one in module.direct_members():
                if isinstance(one, Parameter | Buffer):
                    uses.setdefault(one, set()).add((id(module), member))
            if module.named_parameters() and first_child.setdefault(id(module), name) != name:
                raise ConfigurationError(
                    f"Layers {first_child[id(module)]} and {name} hold the same "
                    f"{type(module).__name__}, but a container copies its layers, so they would "
                    "not share weights. Create it twice, and to share them, set "
                    "`second.weight = first.weight`."
                )
    tied = {id(one): copy.deepcopy(one) for one, places in uses.items() if len(places) > 1}
    return {name: copy.deepcopy(child, dict(tied)) for name, child in children.items()}
