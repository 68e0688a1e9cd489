"""The interface that every network implements.

A module only describes a network. To run, it is copied, and the copy's parameters are bound to
views of the flat buffers of a `Cache`, or to a fitted model's weights.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util import html
from sparktrain._util.arrays import Array, SparseBatch, VariableAggregation
from sparktrain._util.described import Described

Initializer: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]


class Parameter:
    """A trained array. In `forward` and `backward`, `value` holds it.

    `backward` writes the gradient, summed over the batch's rows, into `grad` (`grad[...] = `). For
    a `sparse` parameter it sets `grad` to the `SparseRows` that the batch touched.

    Args:
        init: The first value, or a function of a random generator and the shape that draws it.
    """

    value: Array
    grad: Any
    dtype: np.dtype | None = None  # of a frozen one that doesn't take the fit's
    used = True  # a network that skipped it clears this, and the step leaves it alone

    def __init__(
        self,
        shape: int | tuple[int, ...],
        init: ArrayLike | Initializer = 0.0,
        *,
        sparse: bool = False,
        trainable: bool = True,
    ) -> None:
        self.shape = tuple(int(length) for length in np.atleast_1d(shape))
        self.sparse, self.trainable = sparse, trainable
        self._init: ArrayLike | Initializer | None = init  # None once a model holds the values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def initializer(self) -> ArrayLike | Initializer | None:
        return self._init

    def shed_first_value(self) -> None:
        self._init = None


class Buffer:
    """State that isn't trained, such as a running mean. `forward` may change `value` in place.

    After each step, the replicas' changes are combined as `aggregation` says.
    """

    dtype: np.dtype | None = None  # of one that doesn't take the fit's

    def __init__(
        self,
        value: ArrayLike,
        *,
        aggregation: VariableAggregation | int | str = VariableAggregation.NONE,
    ) -> None:
        self.value: Array = np.array(value)
        self.aggregation = VariableAggregation(aggregation)  # type: ignore[arg-type]

    def first_value(self, dtype: np.dtype) -> Array:
        follows = self.dtype is None and self.value.dtype.kind == "f"
        return self.value.astype(dtype if follows else self.value.dtype)


class Edits(Protocol):
    """Hears of a forward pass that changes parameters. Each is known by its `value`."""

    def keep(self, value: Array) -> None:
        """It may be about to change."""

    def note(self, value: Array) -> None:
        """It may have changed."""

    def has_changed(self, value: Array) -> bool:
        """Whether it may have at any time, here or on another worker."""


class Context:
    """What all the modules of one replica share.

    Attributes:
        gpu: A device of torch, for the torch modules that want one.
        between_layers: If set, a network calls it after each layer, forward and backward, with
            the parameters whose gradient has just become final. It may raise to end the pass.
        step_stream: The numbers that name the current step, alike on all replicas.
        stream: Those, and the numbers that name this replica.
        places: Of the current rows, in the step's whole batch.
        group_sizes: If those are groups, how many of the network's rows each of them has.
        serves: Whether it only predicts, on inputs of one shape, for which plans pay too.
    """

    def __init__(self, dtype: np.dtype, *, threads: int = 1, gpu: Any = None) -> None:
        self.dtype, self.threads, self.gpu = dtype, threads, gpu
        self.training = False
        self.serves = False
        self.between_layers: Callable[[Iterable[Parameter]], None] | None = None
        self.step_stream: tuple[int, ...] = (0,)
        self.places = range(1)
        self.group_sizes: Array | None = None
        self.edits: Edits | None = None
        self.dropouts = 0  # the layers that have taken a number
        self.reseed(0)

    @property
    def follows_plans(self) -> bool:
        return self.training or self.serves

    def reseed(self, *stream: int) -> None:
        self.stream = stream
        self._rng: np.random.Generator | None = None
        self._seeds_drawn = 0

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            self._rng = np.random.default_rng(self.stream)
        return self._rng

    def next_seed(self) -> int:
        """A seed for another library's generator. Each micro-batch and module gets its own."""
        numbers = (*self.stream, self._seeds_drawn) if self._seeds_drawn else self.stream
        self._seeds_drawn += 1
        return hash(numbers) % 2**63


class Module(Described):
    """The base of layers and networks.

    A subclass keeps `Parameter`s, `Buffer`s and other modules as attributes, and defines `forward`
    and `backward`. Neither may change its argument. A module may be called once in a pass.
    """

    needs_input_gradient = True
    """False for a network's first layer, whose `backward` may return None."""

    replica_context: Context
    looks_up_rows = False  # whether `backward` can give its parameters `SparseRows`
    reports_layers = False  # whether it calls `Context.between_layers`

    def forward(self, x: Any) -> Any:
        """The outputs for a batch. Keep on `self` whatever `backward` will need."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x).")

    def backward(self, grad: Any) -> Any:
        """Given the gradient of the outputs, write the parameters' and return the input's."""
        raise NotImplementedError(f"{type(self).__name__} must define backward(grad).")

    @property
    def training(self) -> bool:
        """True in a training step; false in validation and prediction."""
        return self.replica_context.training

    @property
    def rng(self) -> np.random.Generator:
        """Random numbers that depend only on the seed, the step, the rank and the replica."""
        return self.replica_context.rng

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, member in self.direct_members():
            if isinstance(member, Module):
                yield from member.named_modules(f"{prefix}.{name}" if prefix else name)

    def named_parameters(self) -> dict[str, Parameter]:
        return self._named(Parameter)

    def named_buffers(self) -> dict[str, Buffer]:
        return self._named(Buffer)

    def __str__(self) -> str:
        lines = _outline(self)
        texts = ["  " * depth + f"{name}: " * bool(name) + title for depth, name, title, _ in lines]
        return "\n".join([*texts, f"{lines[0][-1]:,} parameters"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        rows = [
            ("    " * max(depth - 1, 0) + name, title, size or "")
            for depth, name, title, size in _outline(self)
        ]
        return html.table(("name", "layer", "parameters"), rows, texts=2)

    # What follows is how a fit works with a network. A user's module needs none of it.

    def outline_titles(self, name: str) -> Iterator[tuple[str, str]]:
        """Its lines in an outline, each with its name in the network."""
        has_layers = any(isinstance(member, Module) for _, member in self.direct_members())
        yield name, type(self).__name__ if has_layers else textwrap.shorten(repr(self), 100)

    def direct_members(self) -> Iterator[tuple[str, Any]]:
        for name, member in vars(self).items():
            if name in ("_arguments", "replica_context"):
                continue
            if isinstance(member, list | tuple):
                yield from ((f"{name}.{at}", item) for at, item in enumerate(member))
            else:
                yield name, member

    def replace_member(self, name: str, member: Any) -> None:
        attribute, _, index = name.partition(".")
        if index:
            items = list(getattr(self, attribute))
            items[int(index)] = member
            member = items
        setattr(self, attribute, member)

    def _named(self, kind: type) -> dict[str, Any]:
        return {
            f"{prefix}.{name}" if prefix else name: member
            for prefix, module in self.named_modules()
            for name, member in module.direct_members()
            if isinstance(member, kind)
        }

    def mark_as_first(self) -> None:
        """Note that the input is data, which needs no gradient."""
        self.needs_input_gradient = False

    def spare_gradient(self, wanted: Callable[[], slice]) -> None:
        """Note that `backward` need only get right the columns that `wanted()` gives."""

    def takes_sparse(self, name: str | None) -> bool:
        """Whether the input (the one called `name`, of several) may be a `SparseBatch`."""
        return False

    def takes_booleans(self) -> bool:
        """Whether a boolean input may stay one. If not, it becomes integers."""
        return False

    def computes_in_float16(self) -> bool:
        return False

    def inputs_used(self, names: Sequence[str]) -> Sequence[str]:
        """Those of these named inputs that it may read."""
        return names

    def table_names(self) -> list[str]:
        """Its own parameters that have a row for each id."""
        return []

    def tied_names(self) -> Mapping[str, str]:
        """For what it ties by itself: each further name, and the one that it is known by."""
        return {}

    def later_names(self) -> list[str]:
        """Its state that a stored model or checkpoint may lack, and which then starts anew."""
        return []

    def shed_first_values(self) -> None:
        """Drop first values that the snapshot now holds, so that they travel only once."""

    def keep_fitted(self, name: str, weights: Mapping[str, Array]) -> None:
        """Take what a fit's last weights hold for it beside parameters and buffers."""

    def on_bound(self) -> None:
        """Called once parameters, buffers and the context are in place."""

    def plan_steps(self) -> None:
        """Have training repeat bound calls where it can.

        A user's module doesn't pass this on, since it may change its layers between steps.
        """


def _outline(network: Module) -> list[tuple[int, str, str, int]]:
    """Each layer's depth, name and title, and the number of its weights."""
    parameters = network.named_parameters()

    def size_under(prefix: str) -> int:
        names = (name for name in parameters if not prefix or f"{name}.".startswith(f"{prefix}."))
        distinct = {id(parameters[name]): parameters[name] for name in names}
        return sum(parameter.size for parameter in distinct.values())

    return [
        (name.count(".") + bool(name), name.rpartition(".")[2], title, size_under(name))
        for prefix, module in network.named_modules()
        for name, title in module.outline_titles(prefix)
    ]


def reports_layers(network: Module) -> bool:
    """Whether anything can be known of a backward pass before its end."""
    return any(module.reports_layers for _, module in network.named_modules())


def shed_first_values(network: Module) -> None:
    for _, module in network.named_modules():
        module.shed_first_values()


def keep_fitted(network: Module, weights: Mapping[str, Array]) -> None:
    for name, module in network.named_modules():
        module.keep_fitted(name, weights)


def run_forward(network: Module, inputs: Any, forward: Callable[[Any], Any] | None = None) -> Any:
    """`forward`, with sparse or boolean inputs converted for a network that can't take them."""

    def fitting(name: str | None, value: Any) -> Any:
        if isinstance(value, SparseBatch):
            return value if network.takes_sparse(name) else value.to_dense()
        boolean = isinstance(value, np.ndarray) and value.dtype.kind == "b"
        return value.astype(np.int64) if boolean and not network.takes_booleans() else value

    forward = forward or network.forward
    if isinstance(inputs, dict):
        return forward({name: fitting(name, x) for name, x in inputs.items()})
    return forward(fitting(None, inputs))


def describe_input(x: Any) -> str:
    return f"inputs named {list(x)}" if isinstance(x, dict) else f"rows of shape {x.shape[1:]}"
