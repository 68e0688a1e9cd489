"""How we hear of what a bound module does: its layers' progress, and its changes to parameters.

The user's own hooks on gradients are put off until the whole batch's gradient is known.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Context
from sparktrain.pytorch import torch
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.pytorch.tensors import (
    BoundParameter,
    as_real,
    as_rows,
    gradient_hooks,
    touched_rows,
)

_FIRST_PASS_BYTES = 64 * 2**20
_listeners: dict[int, Any] = {}  # by the id of each parameter that is watched: what to call


class _Deferred(NamedTuple):
    """A hook that does nothing when torch calls it. It keeps its place, so handles still work."""

    hook: Callable[[Any], Any]

    def __call__(self, _: Any) -> None:
        pass


def defer_hooks(parameters: Iterable[Any]) -> None:
    """A hook that clips a gradient must see the whole batch's, and a backward pass has a part."""
    for one in parameters:
        for hooks in filter(None, gradient_hooks(one)):
            hooks.update(
                {key: _Deferred(x) for key, x in hooks.items() if not isinstance(x, _Deferred)}
            )


def deferred_hooks(parameter: Any) -> list[list[Callable[[Any], Any]]]:
    """The user's hooks that run before its gradient is accumulated, and those that run after."""
    return [
        [one.hook for one in (hooks or {}).values() if isinstance(one, _Deferred)]
        for hooks in gradient_hooks(parameter)
    ]


def run_deferred_hooks(parameter: Any, gradient: Any) -> Any:
    """Run them as a backward pass would, and return the gradient that they leave."""
    before, after = deferred_hooks(parameter)
    with torch.no_grad():
        for hook in before:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        parameter.grad = gradient
        for hook in after:
            hook(parameter)
    gradient, parameter.grad = parameter.grad, None
    return gradient


class LayerHooks:
    """Stores gradients, and calls `Context.between_layers` after each layer and each gradient.

    That lets a replica give up when it is late, and send gradients during backward. Reentrant
    checkpointing runs several backward passes in one, each of which may add to a gradient. So the
    first pass only watches, and a gradient counts as final only if each was added to once.
    """

    def __init__(self, module: Any, trained: Sequence[BoundParameter], context: Context) -> None:
        self._module, self._trained, self._context = module, trained, context
        self._seen: set[str] = set()
        self._final: set[str] = set()
        self._is_attached = self._saw_whole_pass = self._adds_twice = False

    def attach_if_asked(self) -> None:
        """Hooks slow every pass, so there are none until a replica wants to hear of the layers."""
        if self._is_attached or not self._context.between_layers:
            return
        self._is_attached = True
        for layer in self._module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                layer.register_forward_hook(self._after_forward)
        for one in self._trained:
            hook = functools.partial(self._after_gradient, one)
            one.theirs.register_post_accumulate_grad_hook(hook)

    @contextlib.contextmanager
    def storing_gradients(self) -> Iterator[None]:
        """Wrap a backward pass, so that its gradients end up in ours."""
        self.attach_if_asked()
        self._seen, self._final = set(), set()
        try:
            yield
            for one in self._trained:
                if one.name not in self._final:
                    _store_gradient(one)
            self._saw_whole_pass = self._is_attached
        finally:
            # Also after a pass that was given up, since torch adds to what it finds.
            for one in self._trained:
                one.theirs.grad = None

    def _after_forward(self, *_: object) -> None:
        if self._context.between_layers:
            self._context.between_layers(())

    def _after_gradient(self, one: BoundParameter, _: object) -> None:
        if one.name in self._final:
            raise ConfigurationError(
                "The torch module added to a gradient that it had finished in earlier steps, as "
                "reentrant checkpointing may. Pass use_reentrant=False to torch's checkpoint."
            )
        self._adds_twice |= one.name in self._seen
        self._seen.add(one.name)
        if between_layers := self._context.between_layers:
            is_final = self._saw_whole_pass and not (self._adds_twice or one.ours.sparse)
            if is_final:
                _store_gradient(one)
                self._final.add(one.name)
            between_layers([one.ours] if is_final else ())


class EditWatcher:
    """Tells `Context.edits` before a parameter may change, and after it has.

    torch counts the changes in place, but not those through `.data`, so that attribute tells of
    its use. A parameter is kept before each pass once it has changed, and so are the small ones
    in the first pass.

    Args:
        suspects: The names of the parameters that are known to change.
        in_update: The code is set up once, and may hold on to a parameter's `.data`. So a
            parameter that has changed once counts as changed each time.
    """

    def __init__(
        self,
        parameters: Iterable[BoundParameter],
        context: Context,
        suspects: Iterable[str],
        *,
        in_update: bool = False,
    ) -> None:
        self._parameters = {one.name: one for one in parameters}
        self._context, self._in_update = context, in_update
        self._suspects = self._parameters.keys() & suspects
        self._touched: set[str] = set()
        self._modes_seen: set[bool] = set()
        self._tensors = [one.theirs for one in self._parameters.values()]
        self._classes = [(x, x.__class__, _watched_class(x.__class__)) for x in self._tensors]
        self._on_touch = {
            id(one.theirs): functools.partial(self._touch, one) for one in self._parameters.values()
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if (edits := self._context.edits) is None:
            yield
            return
        for name in self._suspects.union(self._small_ones()):
            edits.keep(self._parameters[name].ours.value)
        before = self._versions()
        self._touched = set(self._suspects if self._in_update else ())
        _listeners.update(self._on_touch)
        for tensor, _, watched in self._classes:
            tensor.__class__ = watched
        try:
            yield
        finally:
            for tensor, usual, _ in self._classes:
                tensor.__class__ = usual
                del _listeners[id(tensor)]
            for one, old, new in zip(
                self._parameters.values(), before, self._versions(), strict=True
            ):
                if old != new or one.name in self._touched:
                    one.write_back()
                    self._suspects.add(one.name)
                    edits.note(one.ours.value)

    def _versions(self) -> list[int]:
        return [one._version for one in self._tensors]

    def _small_ones(self) -> Iterator[str]:
        if self._context.training not in self._modes_seen:
            self._modes_seen.add(self._context.training)
            room = _FIRST_PASS_BYTES
            for one in sorted(self._parameters.values(), key=lambda one: one.storage.nbytes):
                if (room := room - one.storage.nbytes) >= 0:
                    yield one.name

    def _touch(self, one: BoundParameter) -> None:
        assert self._context.edits
        self._touched.add(one.name)
        self._context.edits.keep(one.ours.value)


def _store_gradient(parameter: BoundParameter) -> None:
    """Write torch's gradient into ours. A sparse parameter's rows go to the host."""
    ours, gradient = parameter.ours, parameter.theirs.grad
    ours.used = gradient is not None
    if ours.sparse:
        if gradient is not None:
            ours.grad = as_rows(gradient)
        return
    target = as_tensor(ours.grad)
    if gradient is None:
        target.zero_()
    elif gradient.is_sparse and gradient.sparse_dim() == 1:
        # On a GPU, index_add_ would sum a row that repeats in any order.
        sparse = (gradient.coalesce() if target.is_cuda else gradient).to(target)
        target.zero_().index_add_(0, *touched_rows(sparse))
    else:
        target.copy_(as_real(gradient.to_dense()))


@functools.cache
def _watched_class(kind: Any) -> Any:
    """A subclass that tells before its `.data` is read or set."""

    def read(self: Any) -> Any:
        _listeners.get(id(self), tuple)()
        return kind.data.__get__(self)

    def write(self: Any, value: Any) -> None:
        _listeners.get(id(self), tuple)()
        kind.data.__set__(self, value)

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        other = kind.__deepcopy__(self, memo)
        other.__class__ = kind
        return other

    members: dict[str, Any] = {"data": property(read, write), "__deepcopy__": deep_copy}
    if kind is torch.Tensor:  # as in TorchScript. What is computed of it mustn't get the subclass
        members["__torch_function__"] = torch.nn.Parameter.__torch_function__
    return type(kind)(kind.__name__, (kind,), members)
